//! A process as `/proc` shows it now, for when no record has described it.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;

use fleetprof_shared::batch::{FileOffset, Pid, Tid};
use fleetprof_shared::time::NodeTime;
use procfs::process::{Process, StatFlags};

use crate::perf::{FileIdentity, Mapping};
use crate::proc::start_time;

pub struct Snapshot {
    pub name: String,
    pub parent: Pid,
    pub began: NodeTime,
    pub is_kernel_thread: bool,
    /// The agent may not see its mappings.
    pub is_private: bool,
    pub threads: Vec<(Tid, Option<String>)>,
    pub mappings: Vec<Mapping>,
    /// The first thread can exit before the others, and then `/proc/PID` shows no memory.
    pub seen_through: Pid,
}

impl Snapshot {
    pub fn of(pid: Pid) -> Option<Self> {
        let process = Process::new(pid.0).ok()?;
        let stat = process.stat().ok()?;
        let thread = |task: procfs::process::Task| {
            let stat = task.stat().ok().filter(|stat| stat.state != 'Z')?;
            Some((Tid(task.tid), Some(stat.comm)))
        };
        let threads: Vec<_> = process.tasks().ok()?.flatten().filter_map(thread).collect();
        let seen_through = Pid(threads.first()?.0.0);
        // Not through procfs, which refuses the whole list over one path that is not UTF-8.
        let maps = fs::read(format!("/proc/{}/maps", seen_through.0));
        Some(Self {
            parent: Pid(stat.ppid),
            began: start_time(&stat),
            is_private: maps
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied),
            is_kernel_thread: stat.flags & StatFlags::PF_KTHREAD.bits() != 0,
            name: stat.comm,
            threads,
            mappings: executable_mappings(&maps.unwrap_or_default()).collect(),
            seen_through,
        })
    }
}

pub fn executable_mappings(maps: &[u8]) -> impl Iterator<Item = Mapping> {
    maps.split(|byte| *byte == b'\n').filter_map(executable_mapping)
}

fn executable_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = word()?.split_once('-')?;
    word().filter(|permissions| permissions.contains('x'))?;
    let (offset, (major, minor), inode) =
        (word()?, word()?.split_once(':')?, word()?.parse().ok()?);
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: FileOffset(hex(offset)?),
        file: FileIdentity {
            major: hex(major)? as u32,
            minor: hex(minor)? as u32,
            inode,
            generation: None,
        },
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_executable_lines_count_and_a_path_is_any_bytes() {
        let mapping =
            executable_mapping(b"10-2f r-xp 0a0 fe:01 77     /a b\xff (deleted)").unwrap();
        assert_eq!((mapping.end, mapping.offset.0, mapping.file.major), (0x2f, 0xa0, 0xfe));
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/a b\xff (deleted)");
        assert!(executable_mapping(b"10-2f rwxp 0 00:00 0 ").is_some());
        assert!(executable_mapping(b"10-2f rw-p 0 00:00 0 ").is_none());
    }
}
