//! The collector that Intel's static libittnotify loads into a profiled program. A call becomes a
//! timestamp in an [`Arena`], which is memory that an agent reads.
//!
//! `build.rs` compiles this crate as that shared library, with `--cfg standalone`. The agent links
//! it too, for the arena's layout and the library's bytes.

#![no_std]

mod arena;
mod call;
pub mod collector;
mod writer;

pub use arena::*;
pub use call::{Call, Kind, Name, State, Switched};
pub use writer::Cursor;

#[cfg(not(standalone))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library.so"));

/// Where libittnotify looks for a collector.
pub const LIBRARY_VARIABLE: &core::ffi::CStr = c"INTEL_LIBITTNOTIFY64";

/// `TICKET/BOOT` or `TICKET/BOOT/PARENT`, from an agent that launched the program. For as long as
/// that agent has a lock on byte `TICKET` of the library's file, it will greet a program that loads
/// it on the machine with that boot ID. With `PARENT`, it greets only children of that process.
pub const TICKET_VARIABLE: &core::ffi::CStr = c"FLEETPROF_MARKERS";

/// The longest that a program waits for the greeting.
pub const HANDSHAKE_LIMIT: core::time::Duration = core::time::Duration::from_secs(2);
