//! Parses the kernel's records from plain bytes, for the layouts that `events.rs` asks for.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use fleetprof_shared::batch::{FileOffset, Pid, Tid};
use fleetprof_shared::time::NodeTime;

const RECORD_LOST: u32 = 2;
const RECORD_COMM: u32 = 3;
const RECORD_EXIT: u32 = 4;
const RECORD_THROTTLE: u32 = 5;
const RECORD_FORK: u32 = 7;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;

const MISC_MODE_MASK: u16 = 7;
const MISC_KERNEL: u16 = 1;
const MISC_COMM_EXEC: u16 = 1 << 13;

/// rbp, rsp and rip, which the kernel writes in that order.
pub const REGISTER_MASK: u64 = 0b111 << 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub time: NodeTime,
    pub pid: Pid,
    pub tid: Tid,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Sampled(StackSample),
    Mapped(Mapping),
    Renamed(String),
    Executed(String),
    Forked { parent: Pid, parent_thread: Tid },
    Exited,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackSample {
    pub cpu: u16,
    pub in_kernel: bool,
    /// Where user code was, or where it entered the kernel.
    pub registers: Option<Registers>,
    /// From the stack pointer up. It holds the program's data, and never leaves this process.
    pub stack: Vec<u8>,
    /// The copy ended for lack of room, not at the top of the stack.
    pub stack_is_cut: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    pub frame_pointer: u64,
    pub stack_pointer: u64,
    pub instruction_pointer: u64,
}

/// Executable memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: FileOffset,
    pub file: FileIdentity,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    pub major: u32,
    pub minor: u32,
    /// Zero for memory that no file backs.
    pub inode: u64,
    pub generation: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    Record(Record),
    Lost(u64),
    Throttled,
    Irrelevant,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    fn i32(&mut self) -> Option<i32> {
        self.take().map(i32::from_ne_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_ne_bytes)
    }

    fn text(&self) -> Option<&[u8]> {
        Some(&self.0[..self.0.iter().position(|byte| *byte == 0)?])
    }
}

/// `body` follows the 8-byte header. Returns `None` if it is too short for its kind.
pub fn parse(kind: u32, misc: u16, body: &[u8], cpu: u16) -> Option<Parsed> {
    let mut fields = Fields(body);
    let (pid, tid, change) = match kind {
        RECORD_SAMPLE => return parse_sample(fields, misc, cpu).map(Parsed::Record),
        RECORD_LOST => return fields.u64().and(fields.u64()).map(Parsed::Lost),
        RECORD_THROTTLE => return Some(Parsed::Throttled),
        RECORD_MMAP2 => (fields.i32()?, fields.i32()?, Change::Mapped(parse_mapping(fields)?)),
        RECORD_COMM => {
            let (pid, tid) = (fields.i32()?, fields.i32()?);
            // The kernel cuts names at 15 bytes, even inside a character.
            let name = String::from_utf8_lossy(fields.text()?).into_owned();
            (
                pid,
                tid,
                if misc & MISC_COMM_EXEC == 0 {
                    Change::Renamed(name)
                } else {
                    Change::Executed(name)
                },
            )
        }
        RECORD_FORK | RECORD_EXIT => {
            let (pid, parent) = (fields.i32()?, Pid(fields.i32()?));
            let (tid, parent_thread) = (fields.i32()?, Tid(fields.i32()?));
            (
                pid,
                tid,
                if kind == RECORD_FORK {
                    Change::Forked { parent, parent_thread }
                } else {
                    Change::Exited
                },
            )
        }
        _ => return Some(Parsed::Irrelevant),
    };
    // `sample_id_all` puts the time at the end of every sideband record.
    let time = NodeTime(i64::from_ne_bytes(*body.last_chunk()?));
    Some(Parsed::Record(Record { time, pid: Pid(pid), tid: Tid(tid), change }))
}

fn parse_sample(mut fields: Fields<'_>, misc: u16, cpu: u16) -> Option<Record> {
    let (pid, tid, time) = (Pid(fields.i32()?), Tid(fields.i32()?), NodeTime(fields.u64()? as i64));
    let registers = match fields.u64()? {
        0 => None,
        _abi => Some(Registers {
            frame_pointer: fields.u64()?,
            stack_pointer: fields.u64()?,
            instruction_pointer: fields.u64()?,
        }),
    };
    let room = fields.u64()? as usize;
    let copy = fields.0.split_off(..room)?;
    // Past the used part lies whatever the ring held before.
    let used = if room == 0 { 0 } else { fields.u64()? as usize };
    let sample = StackSample {
        cpu,
        in_kernel: misc & MISC_MODE_MASK == MISC_KERNEL,
        registers,
        stack: copy.get(..used)?.to_vec(),
        stack_is_cut: used > 0 && used == room,
    };
    Some(Record { time, pid, tid, change: Change::Sampled(sample) })
}

fn parse_mapping(mut fields: Fields<'_>) -> Option<Mapping> {
    let (start, length, offset) = (fields.u64()?, fields.u64()?, FileOffset(fields.u64()?));
    let file = FileIdentity {
        major: fields.u32()?,
        minor: fields.u32()?,
        inode: fields.u64()?,
        generation: fields.u64()?,
    };
    let _protection_and_flags = fields.u64()?;
    let path = OsString::from_vec(fields.text()?.to_vec()).into();
    Some(Mapping { start, end: start.checked_add(length)?, offset, file, path })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(values: &[u64]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_ne_bytes()).collect()
    }

    const PID_7_TID_8: u64 = 8 << 32 | 7;

    fn sample_in(body: &[u8], misc: u16) -> StackSample {
        match parse(RECORD_SAMPLE, misc, body, 3) {
            Some(Parsed::Record(Record {
                pid: Pid(7),
                tid: Tid(8),
                change: Change::Sampled(sample),
                ..
            })) => sample,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_sample_keeps_only_the_used_part_of_its_stack() {
        let body = words(&[PID_7_TID_8, 99, 2, 0xb0, 0x50, 0x10, 24, 111, 222, 0xdead, 16]);
        let sample = sample_in(&body, 2);
        assert_eq!(sample.stack, words(&[111, 222]));
        assert_eq!(sample.registers.unwrap().instruction_pointer, 0x10);
        assert!(!sample.stack_is_cut && !sample.in_kernel);
        assert!((0..body.len()).all(|cut| parse(RECORD_SAMPLE, 2, &body[..cut], 3).is_none()));
    }

    #[test]
    fn a_sample_may_have_no_user_side() {
        let sample = sample_in(&words(&[PID_7_TID_8, 99, 0, 0]), MISC_KERNEL);
        assert!(sample.in_kernel && sample.registers.is_none() && sample.stack.is_empty());
    }

    #[test]
    fn a_name_cut_inside_a_character_is_still_text() {
        let body =
            [&words(&[PID_7_TID_8])[..], b"caf\xc3\0\0\0\0", &words(&[PID_7_TID_8, 42])].concat();
        let expected = Record {
            time: NodeTime(42),
            pid: Pid(7),
            tid: Tid(8),
            change: Change::Executed("caf\u{fffd}".into()),
        };
        assert_eq!(parse(RECORD_COMM, MISC_COMM_EXEC, &body, 0), Some(Parsed::Record(expected)));
    }
}
