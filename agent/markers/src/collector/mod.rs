//! What runs inside the profiled program. It starts no thread, handles no signal and prints nothing.

#![expect(unsafe_code)]

mod api;
mod binding;
mod clock;
mod handles;
mod host;
mod setup;
mod sys;

pub use binding::api_init;
pub use setup::on_load;

#[cfg(standalone)]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

#[cfg(standalone)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
