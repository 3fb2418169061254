//! The process that has loaded the library, and its way to write a call down.

use core::ffi::c_uint;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use super::clock::Clock;
use super::sys::{self, GETPID, GETTID, KILL};
use crate::{Arena, Call, Caller, Cursor, Kind, Name, PROCESS_SLOTS, State, Switched};

const NO_SUCH_PROCESS: i32 = 3;

static HOST: AtomicPtr<Host> = AtomicPtr::new(core::ptr::null_mut());

pub struct Host {
    pub arena: &'static Arena,
    pub clock: Clock,
    /// The pid and the slot. It is in a page that every kind of fork zeroes.
    pub identity: &'static AtomicU64,
    /// Each thread's [`Cursor`].
    pub cursor_key: c_uint,
    pub is_detached: AtomicBool,
}

impl Host {
    pub fn publish(self) {
        let place = sys::malloc(size_of::<Self>()).cast::<Self>();
        if !place.is_null() {
            // SAFETY: the memory is new, and of that size.
            unsafe { place.write(self) };
            HOST.store(place, Release);
        }
    }

    /// `None` if the library could not be set up.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        // SAFETY: it is null, or was published and is never freed.
        unsafe { HOST.load(Acquire).as_ref() }
    }

    /// `None` unless calls are wanted.
    #[inline]
    pub fn watched() -> Option<&'static Self> {
        Self::get().filter(|host| host.arena.is_watched() && !host.is_detached.load(Relaxed))
    }

    #[inline]
    fn identity(&self) -> (u32, usize) {
        let word = match self.identity.load(Acquire) {
            0 => self.introduce(),
            known => known,
        };
        ((word >> 32) as u32, word as usize % PROCESS_SLOTS)
    }

    /// If two threads race here, one slot is left over until the process has gone.
    #[cold]
    fn introduce(&self) -> u64 {
        self.clock.learn_namespace();
        // SAFETY: signal 0 is not sent.
        let has_gone = |pid| unsafe { sys::call(KILL, [pid as usize, 0]) } == Err(NO_SUCH_PROCESS);
        let pid = sys::own_id(GETPID);
        let word = u64::from(pid) << 32 | self.arena.claim_slot(pid, has_gone) as u64;
        self.identity.compare_exchange(0, word, AcqRel, Acquire).err().unwrap_or(word)
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.identity();
        self.clock.now()
    }

    #[inline]
    pub fn write(&self, call: Call) {
        let (pid, _) = self.identity();
        self.write_at(pid, call, self.clock.now());
    }

    #[inline]
    fn write_at(&self, pid: u32, call: Call, now: u64) {
        // SAFETY: the key was created, and is never deleted.
        let cursor = Cursor(unsafe { sys::pthread_getspecific(self.cursor_key) } as u64);
        if !self.arena.append(cursor, pid, call, now) {
            self.begin_chunk(pid, call, now);
        }
    }

    #[cold]
    fn begin_chunk(&self, pid: u32, call: Call, now: u64) {
        let caller = || Caller { pid, tid: sys::own_id(GETTID) };
        if let Some(Cursor(word)) = self.arena.begin_chunk(caller, call, now) {
            // SAFETY: as above. If it fails, the next call begins another chunk.
            sys::keeping_errno(|| unsafe { sys::pthread_setspecific(self.cursor_key, word as _) });
        }
    }

    #[inline(always)]
    pub fn switch(&self, state: State) {
        if self.is_detached.load(Relaxed) {
            return;
        }
        let ((pid, slot), is_watched) = (self.identity(), self.arena.is_watched());
        let at = if is_watched { self.clock.now() } else { 0 };
        self.arena.slots[slot].latest.store(Switched { state, at }.pack(), Relaxed);
        let kind = match state {
            State::Paused => Kind::Pause,
            State::Resumed => Kind::Resume,
            State::Detached => {
                self.is_detached.store(true, Relaxed);
                Kind::Detach
            }
        };
        if is_watched {
            self.write_at(pid, Call::new(kind, Name::NONE), at);
        }
    }

    pub fn name_thread(&self, name: Name) {
        let (pid, _) = self.identity();
        self.arena.note_thread_name(Caller { pid, tid: sys::own_id(GETTID) }, name);
        if Self::watched().is_some() {
            self.write(Call::new(Kind::ThreadName, name));
        }
    }
}
