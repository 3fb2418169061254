//! The shared memory. A process makes one as it loads the library, and its forks write to the same.
//!
//! It is all atomics, so that nothing one side writes is undefined behaviour for the other. Pages
//! that were never written take no memory. Any change to the layout needs a new [`MAGIC`].

use core::ffi::CStr;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The name of the memfd.
pub const ARENA_NAME: &CStr = c"fleetprof-markers";

/// Written last, once the arena is ready.
pub const MAGIC: u64 = u64::from_le_bytes(*b"fleetIT1");

/// Together they hold four million pauses and resumes.
pub const CHUNKS: usize = 4096;
pub const CHUNK_WORDS: usize = 1021;

pub const PROCESS_SLOTS: usize = 1024;
pub const THREAD_NAMES: usize = 4096;
pub const NAME_WORDS: usize = 1 << 18;
pub const LONGEST_NAME: usize = 256;

#[repr(C)]
pub struct Arena {
    pub header: Header,
    pub counters: Counters,
    /// A bit for each chunk that a thread has claimed.
    pub taken: [AtomicU64; CHUNKS / 64],
    pub slots: [ProcessSlot; PROCESS_SLOTS],
    /// The latest ones, for an agent that comes after they were given.
    pub thread_names: [ThreadName; THREAD_NAMES],
    /// Each is its length in bytes, and then its text. A [`crate::Name`] is an index.
    pub names: [AtomicU64; NAME_WORDS],
    pub chunks: Chunks,
}

/// Every call reads this, so it has a cache line that is seldom written.
#[repr(C, align(128))]
pub struct Header {
    pub magic: AtomicU64,
    /// That of the agent which is expected, or zero.
    pub ticket: AtomicU64,
    /// While it is zero, calls are not written down.
    pub is_watched: AtomicU32,
    /// The futex of the handshake.
    pub is_greeted: AtomicU32,
}

#[repr(C, align(128))]
pub struct Counters {
    pub claims: AtomicU32,
    pub slots_used: AtomicU32,
    pub threads_named: AtomicU32,
    pub name_words_used: AtomicU32,
    /// Calls that found no room, and the times of the first and last. The agent zeroes the first two.
    pub lost: AtomicU64,
    pub lost_from: AtomicU64,
    pub lost_until: AtomicU64,
}

/// What holds for a process, whatever calls were lost or came before the agent.
#[repr(C)]
pub struct ProcessSlot {
    /// Zero in the last slot, which is shared by all that found no other.
    pub pid: AtomicU64,
    /// A [`crate::Switched`].
    pub latest: AtomicU64,
}

#[repr(C)]
pub struct ThreadName {
    /// A [`Caller`].
    pub thread: AtomicU64,
    pub name: AtomicU64,
}

/// Aligned to the largest page, so that their memory can be given back.
#[repr(C, align(65536))]
pub struct Chunks(pub [Chunk; CHUNKS]);

/// One thread's calls, in order. The thread adds to it only while it is marked busy, and the agent
/// takes it back only while it is not, so neither ever waits for the other.
#[repr(C)]
pub struct Chunk {
    /// A [`Head`], or zero while the chunk is free.
    pub head: AtomicU64,
    /// A [`Caller`].
    pub owner: AtomicU64,
    /// Calls have their times as nanoseconds after this.
    pub base: AtomicU64,
    pub words: [AtomicU64; CHUNK_WORDS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// Tells this use of the chunk from others. Never zero.
    pub claim: u32,
    pub is_busy: bool,
    /// In words. Those are written for good.
    pub length: u16,
}

impl Head {
    pub fn pack(self) -> u64 {
        u64::from(self.claim) << 32 | u64::from(self.is_busy) << 16 | u64::from(self.length)
    }

    pub fn unpack(word: u64) -> Self {
        Self { claim: (word >> 32) as u32, is_busy: word >> 16 & 1 == 1, length: word as u16 }
    }
}

/// A thread, as its own pid namespace numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub pid: u32,
    pub tid: u32,
}

impl Caller {
    pub fn pack(self) -> u64 {
        u64::from(self.pid) << 32 | u64::from(self.tid)
    }

    pub fn unpack(word: u64) -> Self {
        Self { pid: (word >> 32) as u32, tid: word as u32 }
    }
}
