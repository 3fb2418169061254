//! Reads facts about other processes from `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::time::Duration;

use fleetprof_core::batch::{Pid, Tid};
use fleetprof_core::clock::node_now;
use fleetprof_core::elf::FileOffset;
use fleetprof_core::sync::lock;
use fleetprof_core::time::NodeTime;
use fleetprof_stacks::{FileIdentity, Mapping, MemoryMap, MemoryRegion, ProcInfo};
use procfs::FromRead;
use procfs::process::{Process, Stat, StatFlags, Status, all_processes};
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};

/// How the paths of shared memory begin. Open MPI falls back to its folder in `/tmp`.
const SHARED_MEMORY: [&str; 6] =
    ["/dev/shm/", "/SYSV", "/memfd:", "/dev/zero", "/anon_hugepage", "/tmp/ompi."];

/// A process's `stat`, or `None` once the process has exited.
pub fn live_stat(pid: Pid) -> Option<Stat> {
    Process::new(pid.0).ok()?.stat().ok().filter(is_alive)
}

/// The `stat` of every process, including zombies.
pub fn all_stats() -> impl Iterator<Item = Stat> {
    all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok())
}

pub fn threads_of(pid: Pid) -> impl Iterator<Item = Tid> {
    numbers_in(&format!("/proc/{}/task", pid.0)).map(Tid)
}

/// The CPUs on which a thread may run.
pub fn affinity(tid: Tid) -> Option<Vec<u16>> {
    let mask = sched_getaffinity(Some(rustix::process::Pid::from_raw(tid.0)?)).ok()?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu));
    Some(cpus.take(mask.count() as usize).map(|cpu| cpu as u16).collect())
}

/// A zombie that still has other threads is alive: only its main thread has exited.
pub fn is_alive(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}

/// The CPU time of all of a process's threads. It needs no rights, and is far cheaper than `stat`.
#[expect(unsafe_code)]
pub fn process_clock_ns(pid: Pid) -> Option<u64> {
    // SAFETY: each call only fills in the plain value that it is given.
    unsafe {
        let (mut clock, mut time) = (0, std::mem::zeroed::<libc::timespec>());
        (libc::clock_getcpuclockid(pid.0, &mut clock) == 0
            // A raw system call, since a preloaded library such as faketime replaces libc's function.
            && libc::syscall(libc::SYS_clock_gettime, clock, &raw mut time) == 0)
            .then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

/// Decodes lossily, because the procfs crate rejects a name that is cut inside a character.
pub fn status(pid: Pid) -> Option<Status> {
    let bytes = fs::read(format!("/proc/{}/status", pid.0)).ok()?;
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// Picks, from the IDs in each nested pid namespace, the one that the task itself sees.
pub fn innermost_id(numbers: &Option<Vec<i32>>) -> Option<u32> {
    numbers.as_ref()?.last().map(|number| *number as u32)
}

/// When a process started, to within a clock tick and never too late.
pub fn start_time(stat: &Stat) -> NodeTime {
    let (now, uptime) = (node_now(), Duration::try_from(clock_gettime(ClockId::Boottime)));
    let started =
        Duration::from_secs_f64(stat.starttime as f64 / procfs::ticks_per_second() as f64);
    now - uptime.unwrap_or_default().saturating_sub(started)
}

/// Whether the process that had `pid` at `time` is still running.
pub fn is_alive_since(pid: Pid, time: NodeTime) -> bool {
    live_stat(pid).is_some_and(|stat| start_time(&stat) <= time)
}

/// The processes whose memory a thread is trying to read, and whether that thread is stuck.
pub(super) static MEMORY_TRIALS: Mutex<BTreeMap<Pid, bool>> = Mutex::new(BTreeMap::new());

/// Reads `cmdline` or `environ`. It is empty for a process on which the read is known to block.
pub fn read_from_memory(pid: Pid, file: &str) -> Vec<u8> {
    if lock(&MEMORY_TRIALS).get(&pid) == Some(&true) {
        return Vec::new();
    }
    fs::read(format!("/proc/{}/{file}", pid.0)).unwrap_or_default()
}

/// The variables that a process was given at its `exec`.
pub struct Environment(Vec<u8>);

impl From<Vec<u8>> for Environment {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Environment {
    /// `None` if the process has exited, belongs to another user, or is still inside `exec`.
    pub fn read(pid: Pid) -> Option<Self> {
        let bytes = read_from_memory(pid, "environ");
        (!bytes.is_empty()).then_some(Self(bytes))
    }

    #[cfg(test)]
    pub fn with(variables: &str) -> Self {
        Self(variables.replace(' ', "\0").into())
    }

    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        let mut variables = self.0.split(|byte| *byte == 0);
        variables.find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(name)?).ok()
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }
}

/// The process, followed by its ancestors.
pub fn lineage(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(pid), |pid| {
        Some(Pid(live_stat(*pid)?.ppid)).filter(|parent| parent.0 > 0)
    })
}

/// Whether this process is among the other's ancestors.
pub fn is_descendant(pid: Pid) -> bool {
    lineage(pid).skip(1).any(|ancestor| ancestor.0 as u32 == std::process::id())
}

/// The entries of a `/proc` folder that are numbers.
pub fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process's threads and executable mappings.
pub fn read_process(pid: Pid) -> Option<ProcInfo> {
    let process = read_process_without_maps(pid)?;
    // The procfs crate would reject the whole list over one path that is not UTF-8.
    let maps = fs::read(format!("/proc/{}/maps", process.seen_through.0));
    Some(ProcInfo {
        is_private: matches!(&maps, Err(error) if error.kind() == ErrorKind::PermissionDenied),
        mappings: executable_mappings(&maps.unwrap_or_default()).collect(),
        ..process
    })
}

/// Unlike its mappings, these can be read while a process holds the lock on its address space.
pub fn read_process_without_maps(pid: Pid) -> Option<ProcInfo> {
    let process = Process::new(pid.0).ok()?;
    let stat = process.stat().ok()?;
    let thread = |task: procfs::process::Task| {
        Some((Tid(task.tid), task.stat().ok().filter(|stat| stat.state != 'Z')?.comm))
    };
    let threads: Vec<_> = process.tasks().ok()?.flatten().filter_map(thread).collect();
    // Once the main thread has exited, `/proc/PID` shows no memory.
    let seen_through = Pid(threads.first()?.0.0);
    Some(ProcInfo {
        parent: Pid(stat.ppid),
        began: start_time(&stat),
        is_kernel_thread: stat.flags & StatFlags::PF_KTHREAD.bits() != 0,
        name: stat.comm,
        threads,
        seen_through,
        ..ProcInfo::default()
    })
}

/// The name of the file that a process runs.
pub fn program_name(pid: Pid) -> Option<String> {
    let path = fs::read_link(format!("/proc/{}/exe", pid.0)).ok()?;
    Some(path.file_name()?.to_string_lossy().into_owned())
}

pub fn read_memory_map(pid: Pid, tid: Tid) -> Option<MemoryMap> {
    let main_stack_top = Process::new(pid.0).ok()?.stat().ok()?.startstack;
    let maps = fs::read(format!("/proc/{}/task/{}/maps", pid.0, tid.0)).unwrap_or_default();
    Some(MemoryMap { regions: regions(&maps).collect(), main_stack_top })
}

pub fn executable_mappings(maps: &[u8]) -> impl Iterator<Item = Mapping> {
    regions(maps).filter(|region| region.is_executable).map(|region| region.mapping)
}

/// The writable mappings of shared memory. Those of devices and of files on disk are left out,
/// since reading them can have effects, or block.
pub fn shared_memory(maps: &[u8]) -> impl Iterator<Item = Mapping> {
    let is_shared = |line: &&[u8]| line.split(|byte| *byte == b' ').nth(1) == Some(b"rw-s");
    let shared = maps.split(|byte| *byte == b'\n').filter(is_shared).filter_map(parse_region);
    shared.map(|region| region.mapping).filter(|mapping| {
        let path = mapping.path.as_os_str().as_bytes();
        SHARED_MEMORY.iter().any(|start| path.starts_with(start.as_bytes()))
    })
}

fn regions(maps: &[u8]) -> impl Iterator<Item = MemoryRegion> {
    maps.split(|byte| *byte == b'\n').filter_map(parse_region)
}

fn parse_region(line: &[u8]) -> Option<MemoryRegion> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = word()?.split_once('-')?;
    let permissions = word()?;
    let [is_executable, is_writable] = ['x', 'w'].map(|flag| permissions.contains(flag));
    let (offset, (major, minor), inode) =
        (word()?, word()?.split_once(':')?, word()?.parse().ok()?);
    let (major, minor) = (hex(major)? as u32, hex(minor)? as u32);
    let file = FileIdentity { major, minor, inode, generation: None };
    let path = OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into();
    let (start, end, offset) = (hex(start)?, hex(end)?, FileOffset(hex(offset)?));
    let mapping = Mapping { start, end, offset, file, path };
    Some(MemoryRegion { mapping, is_executable, is_writable })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_executable_lines_count_and_a_path_is_any_bytes() {
        let executable_mapping = |line: &[u8]| executable_mappings(line).next();
        let mapping =
            executable_mapping(b"10-2f r-xp 0a0 fe:01 77     /a b\xff (deleted)").unwrap();
        assert_eq!((mapping.end, mapping.offset.0, mapping.file.major), (0x2f, 0xa0, 0xfe));
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/a b\xff (deleted)");
        assert!(executable_mapping(b"10-2f rwxp 0 00:00 0 ").is_some());
        assert!(executable_mapping(b"10-2f rw-p 0 00:00 0 ").is_none());
    }
}
