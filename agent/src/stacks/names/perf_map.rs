//! A process's `/tmp/perf-PID.map`: lines of `START SIZE NAME`, in hex, that a JIT appends to.
//!
//! The lines have no times, so of those read so far, the last for an address wins.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::wall_shift_ns;
use fleetprof_shared::time::NodeTime;
use rustix::fs::{Mode, OFlags, openat};

use crate::stacks::files::{Root, reopen_for_reading};
use crate::stacks::range_map::RangeMap;

const CHUNK_BYTES: usize = 1 << 20;
const LARGEST_MAP: u64 = 512 << 20;
const LONGEST_NAME: usize = 1000;

/// How much of what was read last is checked to be still there, since a JVM rewrites its map.
const TAIL_BYTES: usize = 256;

/// File times come from a coarser clock than the process's start does.
const CLOCK_SLACK_NS: i64 = 50_000_000;

#[derive(Clone)]
pub struct Function {
    pub start: u64,
    pub name: Rc<str>,
}

/// Where a process's map would be.
pub struct MapFolder {
    /// The process's own `/tmp`, which this keeps readable after its namespace has gone.
    handle: File,
    file_name: String,
    owner: u32,
}

impl MapFolder {
    /// `None` if the process has gone.
    pub fn of(pid: Pid) -> Option<Self> {
        let status = crate::proc::status(pid)?;
        let own_pid = status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(pid.0);
        let handle = Root::of(pid)?.look_at("/tmp".as_ref())?;
        Some(Self { handle, file_name: format!("perf-{own_pid}.map"), owner: status.euid })
    }
}

pub struct PerfMap {
    folder: MapFolder,
    /// A file last written before this was left by another process with the same pid.
    began_ns: i64,
    read_up_to: u64,
    tail: Vec<u8>,
    pub functions: RangeMap<Function>,
}

impl PerfMap {
    /// The file need not exist yet.
    pub fn new(folder: MapFolder, began: NodeTime) -> Self {
        Self {
            folder,
            began_ns: began.0 + wall_shift_ns() - CLOCK_SLACK_NS,
            read_up_to: 0,
            tail: Vec::new(),
            functions: RangeMap::default(),
        }
    }

    pub fn has_entries(&self) -> bool {
        self.read_up_to > 0
    }

    /// Returns whether there was anything new. `warning` gets what is wrong with the file.
    pub fn read_more(&mut self, warning: &mut Option<String>) -> bool {
        let mut fault = None;
        let file = self.open().map_err(|cause| fault = Some(cause)).ok().flatten();
        let has_more = file.is_some_and(|file| self.read_from(&file, &mut fault));
        *warning = fault.map(|cause| format!("/tmp/{} {cause}", self.folder.file_name));
        has_more
    }

    fn open(&self) -> Result<Option<File>, &'static str> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = openat(&self.folder.handle, &self.folder.file_name, flags, Mode::empty())
            .map(File::from);
        let Some((found, handle)) =
            opened.ok().and_then(|file| file.metadata().ok().zip(Some(file)))
        else {
            return Ok(None);
        };
        match reopen_for_reading(&handle) {
            _ if found.mtime() * 1_000_000_000 + found.mtime_nsec() < self.began_ns => Ok(None),
            _ if found.uid() != self.folder.owner => {
                Err("is ignored, because it is not its process's user's")
            }
            _ if found.len() > LARGEST_MAP => Err("is larger than 512 MiB, so the rest is ignored"),
            Ok(file) => Ok(Some(file)),
            Err(_) => Err("is ignored, because it is not a regular file that the agent can read"),
        }
    }

    fn read_from(&mut self, file: &File, fault: &mut Option<&'static str>) -> bool {
        let mut tail = vec![0; self.tail.len()];
        let tail_at = self.read_up_to - tail.len() as u64;
        if file.read_exact_at(&mut tail, tail_at).is_err() || tail != self.tail {
            (self.read_up_to, self.tail) = (0, Vec::new());
        }
        let (before, length) = (self.read_up_to, file.metadata().map_or(0, |found| found.len()));
        while self.read_up_to < length {
            let mut chunk = vec![0; CHUNK_BYTES.min((length - self.read_up_to) as usize)];
            // An unfinished last line waits for its end, unless it is too long to be a line.
            let whole = file.read_exact_at(&mut chunk, self.read_up_to).ok().and_then(|()| {
                let last_break = chunk.iter().rposition(|byte| *byte == b'\n');
                last_break.map(|at| at + 1).or((chunk.len() == CHUNK_BYTES).then_some(CHUNK_BYTES))
            });
            let Some(lines) = whole.map(|whole| &chunk[..whole]) else { break };
            for line in
                lines.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
            {
                match parse(&String::from_utf8_lossy(line)) {
                    Some((end, function)) => self.functions.insert(function.start..end, function),
                    None => *fault = Some("has damaged lines, which are ignored"),
                }
            }
            self.read_up_to += lines.len() as u64;
            self.tail = lines[lines.len().saturating_sub(TAIL_BYTES)..].to_vec();
        }
        self.read_up_to > before
    }
}

fn parse(line: &str) -> Option<(u64, Function)> {
    let number = |word: &str| u64::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).ok();
    let (start, rest) = line.trim().split_once(char::is_whitespace)?;
    let (size, name) = rest.trim_start().split_once(char::is_whitespace)?;
    let (start, name) = (number(start)?, name.trim_start());
    let name = name[..name.floor_char_boundary(LONGEST_NAME)].into();
    Some((start.checked_add(number(size)?)?, Function { start, name }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_node_and_the_jvm_write_them() {
        let read =
            |line| parse(line).map(|(end, found)| (found.start, end, found.name.to_string()));
        assert_eq!(read("1f0 10 JS:*f a b.js:1\r"), Some((0x1f0, 0x200, "JS:*f a b.js:1".into())));
        assert_eq!(read("0x01f0 0x0010 void A.b()"), Some((0x1f0, 0x200, "void A.b()".into())));
        for damaged in ["1f0 10", "zz 10 f", "ffffffffffffffff 2 f"] {
            assert_eq!(read(damaged), None);
        }
    }
}
