//! The program's side of an arena. Nothing here waits, allocates or can panic, whatever the arena
//! holds, so it is safe in a signal handler and after a fork.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::call::LONGEST_OFFSET;
use crate::*;

/// An arena that has been full for this long has lost its agent.
const ABANDONED_AFTER_NS: u64 = 10_000_000_000;

const FETCH_AHEAD_WORDS: usize = 24;

/// The chunk that a thread wrote to last, and its claim. It fits in a thread-specific pointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor(pub u64);

impl Arena {
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.header.is_watched.load(Relaxed) != 0
    }

    /// Adds a call to the thread's chunk, if that is still its own and has room.
    #[inline]
    pub fn append(&self, cursor: Cursor, pid: u32, call: Call, now: u64) -> bool {
        let chunk = &self.chunks.0[cursor.0 as usize % CHUNKS];
        let seen = chunk.head.load(Acquire);
        let (head, offset) = (Head::unpack(seen), now.wrapping_sub(chunk.base.load(Relaxed)));
        // It is busy if a signal handler has interrupted this thread's own call.
        let is_usable = head.claim == (cursor.0 >> 32) as u32
            && head.claim != 0
            && !head.is_busy
            && Caller::unpack(chunk.owner.load(Relaxed)).pid == pid
            && usize::from(head.length) + call.kind.words() <= CHUNK_WORDS
            && offset <= LONGEST_OFFSET;
        let busy = Head { is_busy: true, ..head }.pack();
        if !is_usable || chunk.head.compare_exchange(seen, busy, Acquire, Relaxed).is_err() {
            return false;
        }
        chunk.commit(head, call, offset);
        true
    }

    /// Starts a chunk with the call, or else counts it as lost.
    #[cold]
    pub fn begin_chunk(&self, caller: impl Fn() -> Caller, call: Call, now: u64) -> Option<Cursor> {
        let Some(index) = self.claim_chunk() else {
            self.lose(now);
            return None;
        };
        let (chunk, claim) =
            (self.chunks.0.get(index)?, self.counters.claims.fetch_add(1, Relaxed).wrapping_add(1));
        let head = Head { claim: claim.max(1), is_busy: false, length: 0 };
        chunk.owner.store(caller().pack(), Relaxed);
        chunk.base.store(now, Relaxed);
        chunk.commit(head, call, 0);
        Some(Cursor(u64::from(head.claim) << 32 | index as u64))
    }

    /// The lowest that is free, so that few pages are ever touched.
    fn claim_chunk(&self) -> Option<usize> {
        self.taken.iter().enumerate().find_map(|(place, word)| {
            let set_lowest = |bits: u64| Some(bits | bits.checked_add(1)?);
            let before = word.fetch_update(AcqRel, Relaxed, set_lowest).ok()?;
            Some(place * 64 + before.trailing_ones() as usize)
        })
    }

    fn lose(&self, now: u64) {
        let Counters { lost, lost_from, lost_until, .. } = &self.counters;
        lost.fetch_add(1, Relaxed);
        lost_until.fetch_max(now, Relaxed);
        let earlier = |from| (from == 0 || now < from).then_some(now);
        if lost_from
            .fetch_update(Release, Relaxed, earlier)
            .is_err_and(|from| now.saturating_sub(from) > ABANDONED_AFTER_NS)
        {
            self.header.is_watched.store(0, Relaxed);
        }
    }

    pub fn add_name(&self, text: &[u8]) -> Name {
        let text = text.get(..LONGEST_NAME).unwrap_or(text);
        let needed = 1 + text.len().div_ceil(8) as u32;
        let grow = |used: u32| {
            used.checked_add(needed).filter(|end| *end <= NAME_WORDS as u32 - Name::FIRST)
        };
        let Ok(used) = self.counters.name_words_used.fetch_update(Relaxed, Relaxed, grow) else {
            return Name::OVERFLOW;
        };
        let pack = |bytes: &[u8]| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
        let values = core::iter::once(text.len() as u64).chain(text.chunks(8).map(pack));
        let words = self.names.iter().skip((used + Name::FIRST) as usize);
        words.zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        Name(used + Name::FIRST)
    }

    pub fn note_thread_name(&self, thread: Caller, name: Name) {
        let place = self.counters.threads_named.fetch_add(1, Relaxed) as usize % THREAD_NAMES;
        self.thread_names[place].name.store(name.0.into(), Relaxed);
        self.thread_names[place].thread.store(thread.pack(), Release);
    }

    /// Returns its index. Once all are used, that of a process which `has_gone` is taken over.
    pub fn claim_slot(&self, pid: u32, has_gone: impl Fn(u32) -> bool) -> usize {
        let (shared, own) = (PROCESS_SLOTS - 1, u64::from(pid));
        let next = |used: u32| (used < PROCESS_SLOTS as u32).then(|| used + 1);
        let fresh = self.counters.slots_used.fetch_update(Relaxed, Relaxed, next);
        let (Ok(fresh) | Err(fresh)) = fresh.map(|it| it as usize).map_err(|_| shared);
        let is_free = |index: &usize| {
            let before = self.slots[*index].pid.load(Relaxed);
            (*index == fresh || before == own || (before != 0 && has_gone(before as u32)))
                && self.slots[*index].pid.compare_exchange(before, own, Relaxed, Relaxed).is_ok()
        };
        // Each starts its search at another place, so that it seldom passes many that are in use.
        let start = if fresh < shared { fresh } else { pid as usize };
        let found = (0..shared).map(|step| (start + step) % shared).find(is_free);
        found.inspect(|index| self.slots[*index].latest.store(0, Relaxed)).unwrap_or(shared)
    }
}

impl Chunk {
    #[inline]
    fn commit(&self, head: Head, call: Call, offset: u64) {
        let (length, words) = (usize::from(head.length), call.kind.words());
        for (word, value) in self.words.iter().skip(length).zip(call.encode(offset)).take(words) {
            word.store(value, Relaxed);
        }
        fetch_for_writing(self.words.as_ptr().wrapping_add(length + FETCH_AHEAD_WORDS).cast());
        self.head.store(Head { length: (length + words) as u16, ..head }.pack(), Release);
    }
}

/// The agent's core had these lines last, and the next call's atomic would wait for each.
#[inline]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
fn fetch_for_writing(_place: *const u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is only a hint, and no address makes it fault.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) _place, options(nostack, preserves_flags));
    }
}
