//! What happens as the library loads: the arena is made, and an agent that is expected is waited for.
//! After any failure the program runs on as it would with no collector.

use core::ffi::c_uint;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::clock::Clock;
use super::host::Host;
use super::sys::{self, Descriptor, call};
use crate::{ARENA_NAME, Arena, HANDSHAKE_LIMIT, LIBRARY_VARIABLE, MAGIC, TICKET_VARIABLE};

const READ_WRITE: usize = 1 | 2;
const MAP_SHARED: usize = 1;
const MAP_PRIVATE_ANONYMOUS: usize = 2 | 0x20;
const MAP_FIXED: usize = 0x10;
const MADV_DONTDUMP: usize = 16;
const MADV_WIPEONFORK: usize = 18;
const MFD_CLOEXEC_SEALABLE: usize = 1 | 2;
const MFD_NOEXEC_SEAL: usize = 8;
const F_OFD_GETLK: usize = 36;
const F_DUPFD_CLOEXEC: usize = 1030;
const F_ADD_SEALS: usize = 1033;
const SEAL_SIZE_FOR_GOOD: usize = 1 | 2 | 4;
const F_WRLCK: i16 = 1;
const F_UNLCK: i16 = 2;
const RLIMIT_FSIZE: usize = 1;
const FUTEX_WAIT: usize = 0;

/// Programs count on getting the low numbers, most of all after closing their standard streams.
const LOWEST_DESCRIPTOR: usize = 100;

/// How soon a waiting program notices that its agent has died.
const LOOK_EVERY_NS: i64 = 20_000_000;

pub extern "C" fn on_load() {
    sys::keeping_errno(set_up);
}

fn set_up() -> Option<()> {
    let mut cursor_key: c_uint = 0;
    // SAFETY: it writes the key, and there is no destructor.
    (unsafe { sys::pthread_key_create(&mut cursor_key, core::ptr::null()) } == 0).then_some(())?;
    let (identity, arena, clock) = (wiped_by_fork()?, make_arena()?, Clock::find());
    let agent = ExpectedAgent::find().filter(ExpectedAgent::is_there);
    if let Some(agent) = &agent {
        arena.header.ticket.store(agent.ticket as u64, Relaxed);
        // So that nothing is missed even if the wait runs out.
        arena.header.is_watched.store(1, Relaxed);
    }
    arena.header.magic.store(MAGIC, Release);
    agent.inspect(|agent| agent.wait_for_greeting(arena, &clock));
    Host { arena, clock, identity, cursor_key, is_detached: AtomicBool::new(false) }.publish();
    Some(())
}

fn wiped_by_fork() -> Option<&'static AtomicU64> {
    // SAFETY: the page is new, zeroed, and never unmapped.
    unsafe {
        let page = call(sys::MMAP, [0, 8, READ_WRITE, MAP_PRIVATE_ANONYMOUS, usize::MAX]).ok()?;
        call(sys::MADVISE, [page, 8, MADV_WIPEONFORK]).ok()?;
        Some(&*(page as *const AtomicU64))
    }
}

/// Its descriptor stays open, since that is how an agent reaches it.
fn make_arena() -> Option<&'static Arena> {
    let (size, name, mut limits) = (size_of::<Arena>(), ARENA_NAME.as_ptr() as usize, [0u64; 2]);
    // SAFETY: each pointer is to a live value of the right type. The mapping is over a reservation
    // of our own, is aligned, zeroed and never unmapped, and its file cannot shrink.
    unsafe {
        // Growing a file past this limit would bring a signal.
        call(sys::PRLIMIT, [0, RLIMIT_FSIZE, 0, limits.as_mut_ptr() as usize]).ok()?;
        (limits[0] >= size as u64).then_some(())?;
        let create = |flags| call(sys::MEMFD_CREATE, [name, MFD_CLOEXEC_SEALABLE | flags]);
        let low = Descriptor(create(MFD_NOEXEC_SEAL).or_else(|_| create(0)).ok()?);
        call(sys::FTRUNCATE, [low.0, size]).ok()?;
        call(sys::FCNTL, [low.0, F_ADD_SEALS, SEAL_SIZE_FOR_GOOD]).ok()?;
        let high = call(sys::FCNTL, [low.0, F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR]).map(Descriptor);
        let file = high.unwrap_or(low);

        let padded = size + align_of::<Arena>();
        let reserved = call(sys::MMAP, [0, padded, 0, MAP_PRIVATE_ANONYMOUS, usize::MAX]).ok()?;
        let address = reserved.next_multiple_of(align_of::<Arena>());
        // After `mlockall`, a mapping that is accessible from the start would be filled at once.
        call(sys::MMAP, [address, size, 0, MAP_SHARED | MAP_FIXED, file.0]).ok()?;
        let _ = call(sys::MUNLOCK, [reserved, padded]);
        call(sys::MPROTECT, [address, size, READ_WRITE]).ok()?;
        let _ = call(sys::MADVISE, [address, size, MADV_DONTDUMP]);
        core::mem::forget(file);
        Some(&*(address as *const Arena))
    }
}

/// See [`TICKET_VARIABLE`].
struct ExpectedAgent {
    ticket: i64,
    library: Descriptor,
}

#[repr(C)]
struct FileLock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: i32,
}

/// A launcher may take the variables to other machines, and NFS shows the lock there too.
fn is_this_boot(expected: &[u8]) -> bool {
    let mut id = [0u8; 36];
    let read = Descriptor::open(c"/proc/sys/kernel/random/boot_id").and_then(|file| {
        // SAFETY: the buffer has that size.
        unsafe { call(sys::READ, [file.0, id.as_mut_ptr() as usize, id.len()]) }.ok()
    });
    read.is_none() || id.starts_with(expected)
}

impl ExpectedAgent {
    fn find() -> Option<Self> {
        let mut parts = sys::variable(TICKET_VARIABLE)?.to_bytes().split(|byte| *byte == b'/');
        let ticket = sys::parse_number(parts.next()?)?;
        is_this_boot(parts.next()?).then_some(())?;
        let is_ours = |parent| sys::parse_number(parent) == Some(sys::own_id(sys::GETPPID).into());
        parts.next().is_none_or(is_ours).then_some(())?;
        Some(Self { ticket, library: Descriptor::open(sys::variable(LIBRARY_VARIABLE)?)? })
    }

    fn is_there(&self) -> bool {
        let mut lock = FileLock { kind: F_WRLCK, whence: 0, start: self.ticket, length: 1, pid: 0 };
        // SAFETY: that is the layout of `struct flock`.
        let asked = unsafe { call(sys::FCNTL, [self.library.0, F_OFD_GETLK, &raw mut lock as _]) };
        asked.is_ok() && lock.kind != F_UNLCK
    }

    fn wait_for_greeting(&self, arena: &Arena, clock: &Clock) {
        let (began, greeted, timeout) = (clock.now(), &arena.header.is_greeted, [0, LOOK_EVERY_NS]);
        while greeted.load(Acquire) == 0 && clock.now() - began < HANDSHAKE_LIMIT.as_nanos() as u64
        {
            if !self.is_there() {
                return arena.header.is_watched.store(0, Relaxed);
            }
            let arguments = [greeted.as_ptr() as usize, FUTEX_WAIT, 0, timeout.as_ptr() as usize];
            // SAFETY: both pointers are to live values.
            let _ = unsafe { call(sys::FUTEX, arguments) };
        }
    }
}
