//! What a blocked thread's system call waits for: its file, the holder of its mutex, its timeout.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fleetprof_core::batch::{BlockingCall, Pid, Tid};
use fleetprof_core::event_syntax::parse_number;
use fleetprof_core::time::nanos;
use libc::*;
use rustix::time::{ClockId, clock_gettime};

use crate::host::memory::{TaskFile, open_task_file};
use crate::host::proc::{innermost_id, status, threads_of};

/// Where glibc keeps a mutex's owner and a read-write lock's writer, from the word that is waited on.
const MUTEX_OWNER: u64 = 8;
const WRITER_OFFSETS: [u64; 2] = [12, 16];

/// Which argument of a call has its file or its timeout.
#[derive(Clone, Copy)]
enum Argument {
    None,
    Descriptor,
    Path(usize),
    Milliseconds(usize),
    /// A pointer to seconds, and to parts of a second that are this many nanoseconds long.
    Interval(usize, u64),
    /// A length that is not known, but bounded.
    SomeTimeout,
}

fn describe(number: c_long) -> (&'static str, Argument) {
    use Argument::*;
    #[expect(non_upper_case_globals)]
    match number {
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_recvfrom
        | SYS_recvmsg | SYS_getdents64 => ("read", Descriptor),
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_sendto
        | SYS_sendmsg => ("write", Descriptor),
        SYS_fsync | SYS_fdatasync => ("sync", Descriptor),
        SYS_flock | SYS_fcntl => ("lock", Descriptor),
        SYS_ioctl => ("ioctl", Descriptor),
        SYS_accept | SYS_accept4 => ("accept", Descriptor),
        SYS_connect => ("connect", Descriptor),
        SYS_openat | SYS_openat2 => ("open", Path(1)),
        SYS_newfstatat | SYS_statx | SYS_faccessat => ("stat", Path(1)),
        SYS_wait4 | SYS_waitid => ("wait", None),
        SYS_nanosleep => ("sleep", Interval(0, 1)),
        SYS_clock_nanosleep => ("sleep", Interval(2, 1)),
        SYS_rt_sigsuspend => ("pause", None),
        SYS_rt_sigtimedwait => ("pause", Interval(2, 1)),
        SYS_futex => ("futex", Interval(3, 1)),
        SYS_ppoll => ("poll", Interval(2, 1)),
        SYS_pselect6 => ("poll", Interval(4, 1)),
        SYS_epoll_pwait => ("poll", Milliseconds(3)),
        SYS_epoll_pwait2 => ("poll", Interval(3, 1)),
        // After a stop, only calls that have a timeout go on this way.
        SYS_restart_syscall => ("other", SomeTimeout),
        #[cfg(target_arch = "x86_64")]
        SYS_open => ("open", Path(0)),
        #[cfg(target_arch = "x86_64")]
        SYS_stat | SYS_lstat | SYS_access => ("stat", Path(0)),
        #[cfg(target_arch = "x86_64")]
        SYS_pause => ("pause", None),
        #[cfg(target_arch = "x86_64")]
        SYS_poll => ("poll", Milliseconds(2)),
        #[cfg(target_arch = "x86_64")]
        SYS_select => ("poll", Interval(4, 1000)),
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => ("poll", Milliseconds(3)),
        _ => ("other", None),
    }
}

struct Call {
    pid: Pid,
    tid: Tid,
    number: c_long,
    arguments: [u64; 6],
    memory: File,
}

/// `None` if the thread is in no system call, or the agent may not trace it.
pub fn blocking_call(pid: Pid, tid: Tid) -> Option<BlockingCall> {
    // This comes first, or the arguments could point into a setuid program that was run since.
    let memory = open_task_file(pid, tid, TaskFile::Memory)?;
    let line = std::io::read_to_string(open_task_file(pid, tid, TaskFile::Syscall)?).ok()?;
    let numbers: Vec<u64> = line.split_whitespace().map(parse_number).collect::<Option<_>>()?;
    let (&[number], rest) = numbers.split_first_chunk()?;

    let call = Call { pid, tid, number: number as c_long, arguments: *rest.first_chunk()?, memory };
    let (name, argument) = describe(call.number);
    let (name, awaited) = call.awaited().map_or((name, None), |(name, tid)| (name, Some(tid)));
    let timeout_ns = call.timeout(argument).map(|timeout| nanos(timeout) as u64);
    Some(BlockingCall { name: name.into(), file: call.file(argument), awaited, timeout_ns })
}

impl Call {
    fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    /// Only links in `/proc` are read, since the file's own file system may be what is stuck.
    fn file(&self, argument: Argument) -> Option<String> {
        let link = |name: String| {
            fs::read_link(format!("/proc/{}/task/{}/{name}", self.pid.0, self.tid.0)).ok()
        };
        let descriptor = self.arguments[0] as c_int;
        let path = match argument {
            Argument::Descriptor => link(format!("fd/{descriptor}"))?,
            Argument::Path(index) => {
                let mut bytes = [0; PATH_MAX as usize];
                let length = self.memory.read_at(&mut bytes, self.arguments[index]).ok()?;
                let given = std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?;
                let is_at_folder = index == 1 && descriptor != AT_FDCWD;
                let folder =
                    link(if is_at_folder { format!("fd/{descriptor}") } else { "cwd".into() });
                folder.unwrap_or_default().join(&*given.to_string_lossy()).components().collect()
            }
            _ => return None,
        };
        Some(path.to_string_lossy().into_owned())
    }

    fn timeout(&self, argument: Argument) -> Option<Duration> {
        let (index, unit_ns) = match argument {
            Argument::Milliseconds(index) => {
                return u64::try_from(self.arguments[index] as c_int)
                    .ok()
                    .map(Duration::from_millis);
            }
            Argument::SomeTimeout => return Some(Duration::ZERO),
            Argument::Interval(index, unit_ns) if self.arguments[index] != 0 => (index, unit_ns),
            _ => return None,
        };
        let word = |offset| {
            self.bytes(self.arguments[index].wrapping_add(offset)).map_or(0, u64::from_ne_bytes)
        };
        let given = Duration::from_secs(word(0))
            .saturating_add(Duration::from_nanos(word(8).saturating_mul(unit_ns)));
        let now = self
            .clock_of_deadline()
            .and_then(|clock| Duration::try_from(clock_gettime(clock)).ok());
        Some(given.saturating_sub(now.unwrap_or_default()))
    }

    /// `None` if the call's timeout is a length, and not a point in time.
    fn clock_of_deadline(&self) -> Option<ClockId> {
        let [first, second] = [0, 1].map(|index| self.arguments[index] as c_int);
        let is_real_time = match self.number {
            number if number == SYS_clock_nanosleep && second & TIMER_ABSTIME != 0 => {
                first == CLOCK_REALTIME
            }
            number if number == SYS_futex && second & FUTEX_CMD_MASK != FUTEX_WAIT => {
                second & FUTEX_CLOCK_REALTIME != 0 || second & FUTEX_CMD_MASK == FUTEX_LOCK_PI
            }
            _ => return None,
        };
        Some(if is_real_time { ClockId::Realtime } else { ClockId::Monotonic })
    }

    /// The thread that a futex belongs to. A word counts only if it is the ID of one of the process's.
    fn awaited(&self) -> Option<(&'static str, Tid)> {
        (self.number == SYS_futex).then_some(())?;
        let (address, expected) = (self.arguments[0], self.arguments[2] as u32);
        let word = |offset| self.bytes(address.wrapping_add(offset)).map(u32::from_ne_bytes);
        let thread = |id: u32| own_thread(self.pid, id & FUTEX_TID_MASK);
        let operation = self.arguments[1] as c_int;
        let holder = match operation & FUTEX_CMD_MASK {
            FUTEX_LOCK_PI => thread(word(0)?),
            FUTEX_WAIT if expected == 2 => thread(word(MUTEX_OWNER)?),
            // The kernel clears a thread's ID at its exit, and wakes those that wait on it. A robust
            // mutex has its owner's ID there too, with a flag.
            _ if operation & FUTEX_PRIVATE_FLAG == 0 && expected > 3 => {
                return Some((
                    if expected & FUTEX_WAITERS == 0 { "join" } else { "mutex" },
                    thread(expected)?,
                ));
            }
            FUTEX_WAIT_BITSET if expected == 3 => {
                WRITER_OFFSETS.into_iter().find_map(|at| thread(word(at)?))
            }
            _ => None,
        };
        holder.map(|tid| ("mutex", tid))
    }
}

/// The thread that has this ID within the process's own pid namespace.
fn own_thread(pid: Pid, id: u32) -> Option<Tid> {
    let inner_id = |id| status(Pid(id)).and_then(|found| innermost_id(&found.nspid));
    let is_translated = id > 0 && inner_id(pid.0).is_some_and(|own| own != pid.0 as u32);
    threads_of(pid)
        .find(|tid| if is_translated { inner_id(tid.0) == Some(id) } else { tid.0 as u32 == id })
}
