//! Parses the kernel's records from plain bytes, for the layouts that `group.rs` asks for.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use fleetprof_shared::batch::{FileOffset, Pid, Rank, Tid};
use fleetprof_shared::plan::StackMode;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;

use super::registers::{KERNEL_ORDER, Registers};
use super::{Layout, Purpose};

const RECORD_LOST: u32 = 2;
const RECORD_COMM: u32 = 3;
const RECORD_EXIT: u32 = 4;
const RECORD_THROTTLE: u32 = 5;
const RECORD_UNTHROTTLE: u32 = 6;
const RECORD_FORK: u32 = 7;
pub const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;
const RECORD_SWITCH: u32 = 14;
const RECORD_SWITCH_CPU_WIDE: u32 = 15;

const MISC_MODE_MASK: u16 = 7;
const MISC_KERNEL: u16 = 1;
const MISC_COMM_EXEC: u16 = 1 << 13;
const MISC_SWITCH_OUT: u16 = 1 << 13;
const MISC_SWITCH_PREEMPT: u16 = 1 << 14;

const REGISTERS_64_BIT: u64 = 2;

/// In a call chain, these say whose addresses follow. Every marker is above the last.
const CONTEXT_KERNEL: u64 = -128i64 as u64;
const CONTEXT_USER: u64 = -512i64 as u64;
const CONTEXT_LOWEST: u64 = -4095i64 as u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub time: NodeTime,
    pub pid: Pid,
    pub tid: Tid,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Sampled(Box<StackSample>),
    Mapped(Box<Mapping>),
    Renamed(String),
    Executed(String),
    Forked {
        parent: Pid,
        parent_thread: Tid,
    },
    Exited,
    Scheduled(Turn),
    /// Not from the kernel, and about no thread.
    Marked(Marker),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Turn {
    In {
        cpu: u16,
    },
    /// A thread that is preempted is still ready to run.
    Out {
        cpu: u16,
        is_preempted: bool,
    },
    /// It comes just before the switch out.
    Stack(Box<StackSample>),
    /// Its record has no pid.
    Woken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// Switches before this went unrecorded.
    Unsure,
    /// Some before this were lost.
    Lacking,
    /// A CPU had no events until now, so any process may have changed there unseen.
    Reopened,
    /// An edge of the timeline.
    Crossed(Gate),
    /// Whether the events are from here on enabled for standby alone.
    ForResumedOnly(bool),
    /// A `fleetprof exec` is about to become its program.
    Arrived(Pid, Option<Rank>),
}

impl Record {
    pub fn marker(time: NodeTime, marker: Marker) -> Self {
        Self { time, pid: Pid(0), tid: Tid(0), change: Change::Marked(marker) }
    }

    pub fn is_sideband(&self) -> bool {
        !matches!(self.change, Change::Sampled(_) | Change::Scheduled(_) | Change::Marked(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StackSample {
    pub cpu: u16,
    /// The event that was opened, whichever inherited copy took the sample.
    pub source: u64,
    /// Its place among the recording's events, and what the sample stands for in its unit.
    pub event: u32,
    pub weight: u64,
    /// Innermost first. Empty unless the sample fell in the kernel.
    pub kernel_chain: Vec<u64>,
    /// The instruction pointer, and then whatever the kernel found by following frame pointers.
    pub user_chain: Vec<u64>,
    /// Where 64-bit user code was, or where it entered the kernel.
    pub registers: Option<Registers>,
    /// From the stack pointer up. It holds the program's data, and never leaves this process.
    pub stack: Vec<u8>,
    /// The copy ended for lack of room, not at the top of the stack.
    pub stack_is_cut: bool,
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
    /// `None` from `/proc`, which does not give it.
    pub generation: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    Record(Record),
    Lost(u64),
    /// Sampling was held back from then on, or is let go then.
    Throttled {
        at: NodeTime,
        begins: bool,
    },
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
pub fn parse(
    kind: u32,
    misc: u16,
    body: &[u8],
    cpu: u16,
    layout_of: impl Fn(u64) -> Option<Layout>,
) -> Option<Parsed> {
    let mut fields = Fields(body);
    let (pid, tid, change) = match kind {
        RECORD_SAMPLE => return parse_sample(fields, misc, cpu, layout_of).map(Parsed::Record),
        RECORD_LOST => return fields.u64().and(fields.u64()).map(Parsed::Lost),
        RECORD_THROTTLE | RECORD_UNTHROTTLE => {
            return Some(Parsed::Throttled {
                at: NodeTime(fields.u64()? as i64),
                begins: kind == RECORD_THROTTLE,
            });
        }
        RECORD_MMAP2 => {
            (fields.i32()?, fields.i32()?, Change::Mapped(parse_mapping(fields)?.into()))
        }
        RECORD_SWITCH | RECORD_SWITCH_CPU_WIDE => {
            let mut own = Fields(body.last_chunk::<16>()?);
            let turn = match misc & MISC_SWITCH_OUT {
                0 => Turn::In { cpu },
                _ => Turn::Out { cpu, is_preempted: misc & MISC_SWITCH_PREEMPT != 0 },
            };
            (own.i32()?, own.i32()?, Change::Scheduled(turn))
        }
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

fn parse_sample(
    mut fields: Fields<'_>,
    misc: u16,
    cpu: u16,
    layout_of: impl Fn(u64) -> Option<Layout>,
) -> Option<Record> {
    let address = fields.u64()?;
    let (pid, tid, time) = (Pid(fields.i32()?), Tid(fields.i32()?), NodeTime(fields.u64()? as i64));
    let source = fields.u64()?;
    let Layout { purpose, weight, stacks, is_precise } = layout_of(source)?;
    let weight = weight.or_else(|| fields.u64())?;
    if let Purpose::Wakeup(offset) = purpose {
        let _size = fields.u32()?;
        let tid = Tid(Fields(fields.0.get(offset..)?).i32()?);
        return Some(Record { time, pid: Pid(0), tid, change: Change::Scheduled(Turn::Woken) });
    }
    let mut sample = Box::new(StackSample { cpu, source, weight, ..StackSample::default() });
    if stacks != StackMode::None {
        parse_chains(&mut fields, &mut sample)?;
    }
    let is_in_kernel = misc & MISC_MODE_MASK == MISC_KERNEL;
    if is_precise && !is_in_kernel {
        sample.kernel_chain.clear();
    }
    let chain = if is_in_kernel { &mut sample.kernel_chain } else { &mut sample.user_chain };
    match chain.first_mut() {
        Some(leaf) if is_precise => *leaf = address,
        Some(_) => {}
        // The kernel can run out of buffers for chains, and then gives an empty one.
        None => chain.push(address),
    }
    if stacks == StackMode::Dwarf {
        parse_user_state(fields, &mut sample)?;
    }
    let change = match purpose {
        Purpose::Event(event) => {
            sample.event = event;
            Change::Sampled(sample)
        }
        _ => Change::Scheduled(Turn::Stack(sample)),
    };
    Some(Record { time, pid, tid, change })
}

fn parse_chains(fields: &mut Fields<'_>, sample: &mut StackSample) -> Option<()> {
    let length = usize::try_from(fields.u64()?).ok()?.checked_mul(8)?;
    let (words, _) = fields.0.split_off(..length)?.as_chunks();
    let (mut addresses, mut context) = (words.iter().map(|word| u64::from_ne_bytes(*word)), 0);
    while let Some(address) = addresses.next() {
        match (address, context) {
            // After this anything may follow, since the chain is the program's data.
            (CONTEXT_USER, _) => sample.user_chain.extend(&mut addresses),
            (marker @ CONTEXT_LOWEST.., _) => context = marker,
            (address, CONTEXT_KERNEL) => sample.kernel_chain.push(address),
            _ => {}
        }
    }
    Some(())
}

fn parse_user_state(mut fields: Fields<'_>, sample: &mut StackSample) -> Option<()> {
    if let kind @ 1.. = fields.u64()? {
        let mut registers = Registers::default();
        for number in KERNEL_ORDER {
            registers.0[number] = fields.u64()?;
        }
        sample.registers = (kind == REGISTERS_64_BIT).then_some(registers);
    }
    let room = fields.u64()? as usize;
    let copy = fields.0.split_off(..room)?;
    // Past the used part lies whatever the ring held before.
    let used = if room == 0 { 0 } else { fields.u64()? as usize };
    (sample.stack, sample.stack_is_cut) = (copy.get(..used)?.to_vec(), used > 0 && used == room);
    Some(())
}

fn parse_mapping(mut fields: Fields<'_>) -> Option<Mapping> {
    let (start, length, offset) = (fields.u64()?, fields.u64()?, FileOffset(fields.u64()?));
    let file = FileIdentity {
        major: fields.u32()?,
        minor: fields.u32()?,
        inode: fields.u64()?,
        generation: Some(fields.u64()?),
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

    fn laid_out(stacks: StackMode) -> impl Fn(u64) -> Option<Layout> {
        move |_| {
            Some(Layout { purpose: Purpose::Event(0), weight: Some(2), stacks, is_precise: false })
        }
    }

    fn sample_in(body: &[u8], misc: u16, stacks: StackMode) -> Box<StackSample> {
        match parse(RECORD_SAMPLE, misc, body, 3, laid_out(stacks)) {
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
        let head = [0xf1, PID_7_TID_8, 99, 5, 6, CONTEXT_KERNEL, 0xf1, 0xf2, CONTEXT_USER, 8, !0];
        let registers: Vec<u64> =
            [REGISTERS_64_BIT].into_iter().chain(0..KERNEL_ORDER.len() as u64).collect();
        let body = words(&[&head[..], &registers, &[24, 111, 222, 0xdead, 16]].concat());
        let sample = sample_in(&body, MISC_KERNEL, StackMode::Dwarf);
        assert_eq!((&sample.stack, sample.stack_is_cut), (&words(&[111, 222]), false));
        let place = KERNEL_ORDER.iter().position(|it| *it == usize::from(Registers::INSTRUCTION.0));
        assert_eq!(Some(sample.registers.unwrap().instruction_pointer() as usize), place);
        assert_eq!((sample.kernel_chain, sample.user_chain), (vec![0xf1, 0xf2], vec![8, !0]));
        let parse_cut = |cut| parse(RECORD_SAMPLE, 2, &body[..cut], 3, laid_out(StackMode::Dwarf));
        assert!((0..body.len()).all(|cut| parse_cut(cut).is_none()));
    }

    #[test]
    fn a_sample_may_have_no_user_side_and_no_chain() {
        let body = words(&[0xf1, PID_7_TID_8, 99, 5, 0, 0, 0]);
        let sample = sample_in(&body, MISC_KERNEL, StackMode::Dwarf);
        assert!(sample.kernel_chain == [0xf1] && sample.registers.is_none());
        assert_eq!(sample_in(&body[..32], 2, StackMode::None).user_chain, [0xf1]);
    }

    #[test]
    fn a_precise_address_outranks_where_the_interrupt_landed() {
        let body =
            words(&[0x10, PID_7_TID_8, 99, 5, 5, CONTEXT_KERNEL, 0xf1, CONTEXT_USER, 0x18, 9]);
        let precise = |id| Some(Layout { is_precise: true, ..laid_out(StackMode::Fp)(id)? });
        let Some(Parsed::Record(Record { change: Change::Sampled(sample), .. })) =
            parse(RECORD_SAMPLE, 2, &body, 3, precise)
        else {
            panic!("it is no sample");
        };
        assert_eq!((sample.kernel_chain, sample.user_chain), (vec![], vec![0x10, 9]));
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
        assert_eq!(
            parse(RECORD_COMM, MISC_COMM_EXEC, &body, 0, |_| None),
            Some(Parsed::Record(expected))
        );
    }
}
