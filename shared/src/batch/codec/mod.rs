//! A batch as bytes: a checksum, then a list of columns, each compressed on its own.

mod markers;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zstd::bulk::{Compressor, Decompressor};

use super::numbers::{self, Numbers, unzigzag, zigzag};
use super::{
    Account, Batch, Caller, LateName, Module, Reading, Sample, StackNode, StackStatus, Thread,
};
use crate::limits::UNPACKED_BYTES;
use crate::time::NodeTime;
use crate::wire;

/// Times travel in whole microseconds, which saves over a byte a sample and moves each by this.
pub const TIME_ROUNDING: Duration = Duration::from_nanos(500);

thread_local! {
    // Making one takes longer than most sections do.
    static PACKER: RefCell<Compressor<'static>> = RefCell::default();
    static UNPACKER: RefCell<Decompressor<'static>> = RefCell::default();
}

/// A section costs some 15 bytes, which a shorter column would not win back.
const WORTH_SPLITTING: usize = 256;

const MISMATCH: &str = "a batch's columns do not match";

/// Leaves room for those of later versions.
const MOST_SECTIONS: u64 = 1000;

/// A caller is a status below this, and otherwise this plus its step from the caller before it.
const FIRST_STEP: u64 = 16;

/// An absent section reads as empty, so that old batches stay readable as sections are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Section {
    Account,
    Events,
    Modules,
    Frames,
    StackCaller,
    StackFrame,
    Threads,
    SampleTime,
    SampleCpu,
    SampleThread,
    SampleEvent,
    SampleWeight,
    SampleStack,
    LateNames,
    SampleRunning,
    Readings,
    Occupancies,
    Throttled,
    Labels,
    TagResumed,
    TagFrame,
    TagFrameNumber,
    TagTask,
    RegionLabel,
    RegionNumber,
    RegionPid,
    RegionTid,
    RegionEnd,
    RegionLength,
    RegionCounted,
    Buckets,
    Gating,
    ThreadPods,
    ThreadRanks,
    ReadingRanks,
    Arrivals,
    VacatedAt,
    StackCallerTails,
    SampleTimeTails,
    SampleStackTails,
}

impl Section {
    /// If a batch has that section, this one has only the first byte of each number.
    fn tails(self) -> Option<Self> {
        match self {
            Self::StackCaller => Some(Self::StackCallerTails),
            Self::SampleTime => Some(Self::SampleTimeTails),
            Self::SampleStack => Some(Self::SampleStackTails),
            _ => None,
        }
    }
}

struct Sections<'a>(Vec<(Section, Cow<'a, [u8]>)>);

impl<'a> Sections<'a> {
    fn put<T: Serialize>(&mut self, section: Section, values: &[T]) -> Result<()> {
        if values.is_empty() { Ok(()) } else { self.put_bytes(section, &wire::encode(values)) }
    }

    /// For a field of another section's rows, which most recordings leave empty.
    fn put_if_any<T: Serialize>(
        &mut self,
        section: Section,
        values: impl Iterator<Item = Option<T>>,
    ) -> Result<()> {
        let values = Vec::from_iter(values);
        if values.iter().any(Option::is_some) { self.put(section, &values) } else { Ok(()) }
    }

    fn put_numbers(&mut self, section: Section, values: impl Iterator<Item = u64>) -> Result<()> {
        let bytes = numbers::encode(values);
        let Some(for_tails) = section.tails().filter(|_| bytes.len() >= WORTH_SPLITTING) else {
            return self.put_bytes(section, &bytes);
        };
        let [heads, tails] = numbers::split(&bytes);
        self.put_bytes(section, &heads).and_then(|()| self.put_bytes(for_tails, &tails))
    }

    fn put_bytes(&mut self, section: Section, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.0.push((section, PACKER.with_borrow_mut(|it| it.compress(bytes))?.into()));
        }
        Ok(())
    }

    fn get<T: DeserializeOwned>(&self, section: Section) -> Result<Vec<T>> {
        match self.bytes(section)? {
            bytes if bytes.is_empty() => Ok(Vec::new()),
            bytes => {
                check_rows::<T>(wire::claimed_length(&bytes).unwrap_or(0))?;
                wire::decode(&bytes)
                    .with_context(|| format!("a batch has a bad {section:?} section"))
            }
        }
    }

    fn bytes(&self, section: Section) -> Result<Vec<u8>> {
        let Some((_, packed)) = self.0.iter().find(|(name, _)| *name == section) else {
            return Ok(Vec::new());
        };
        let bytes = unpacked_size(packed).and_then(|size| {
            UNPACKER.with_borrow_mut(|it| it.decompress(packed, size as usize)).ok()
        });
        bytes.with_context(|| format!("a batch's {section:?} section cannot be unpacked"))
    }

    fn numbers(&self, section: Section) -> Result<Vec<u8>> {
        let tails = section.tails().map(|tails| self.bytes(tails)).transpose()?;
        match (self.bytes(section)?, tails.filter(|tails| !tails.is_empty())) {
            (heads, Some(tails)) => numbers::join(&heads, &tails).context(MISMATCH),
            (whole, None) => Ok(whole),
        }
    }

    /// Makes a row from each set of numbers at one place in the columns.
    fn rows<T, const N: usize>(
        &self,
        columns: [Section; N],
        mut row: impl FnMut(&mut [Numbers<'_>; N]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let bytes =
            columns.iter().map(|column| self.numbers(*column)).collect::<Result<Vec<_>>>()?;
        let mut numbers = std::array::from_fn(|column| Numbers(&bytes[column]));
        let count = numbers[0].count();
        check_rows::<T>(count as u64)?;
        let mut rows = Vec::with_capacity(count);
        rows.extend((0..count).map_while(|_| row(&mut numbers)));
        let is_whole = rows.len() == count && numbers.iter().all(|rest| rest.0.is_empty());
        ensure!(is_whole, MISMATCH);
        Ok(rows)
    }

    fn close(&self) -> Vec<u8> {
        let body = wire::encode(&self.0);
        [&crc32fast::hash(&body).to_le_bytes()[..], &body].concat()
    }

    fn open(bytes: &'a [u8]) -> Result<Self> {
        let body = verify(bytes)?;
        ensure!(wire::claimed_length(body) <= Some(MOST_SECTIONS), "a batch has too many sections");
        let sections: Vec<(Section, &[u8])> = wire::decode_borrowed(body)
            .context("a batch has sections of an unknown kind, perhaps from a newer fleetprof")?;
        let sizes = sections.iter().filter_map(|(_, packed)| unpacked_size(packed));
        ensure!(sizes.fold(0, u64::saturating_add) <= UNPACKED_BYTES as u64, too_large());
        Ok(Self(sections.into_iter().map(|(name, bytes)| (name, bytes.into())).collect()))
    }
}

fn unpacked_size(packed: &[u8]) -> Option<u64> {
    zstd::zstd_safe::get_frame_content_size(packed).ok().flatten()
}

/// A row of a few bytes can take a hundred in memory.
fn check_rows<T>(count: u64) -> Result<()> {
    ensure!(count <= (UNPACKED_BYTES / size_of::<T>()) as u64, too_large());
    Ok(())
}

fn too_large() -> String {
    format!("a batch unpacks to more than the limit of {} MiB", UNPACKED_BYTES >> 20)
}

/// Checks the checksum, and returns what it covers.
fn verify(bytes: &[u8]) -> Result<&[u8]> {
    let (checksum, body) = bytes.split_first_chunk().context("a batch is cut short")?;
    ensure!(u32::from_le_bytes(*checksum) == crc32fast::hash(body), "a batch fails its checksum");
    Ok(body)
}

/// What a batch says about names, without decoding the rest.
pub fn names_in(bytes: &[u8]) -> Result<(Vec<Module>, Vec<LateName>)> {
    let sections = Sections::open(bytes)?;
    let (modules, late_names) =
        (sections.get(Section::Modules)?, sections.get(Section::LateNames)?);
    let names = Batch { modules, late_names, ..Batch::default() };
    names.check_limits().map(|()| (names.modules, names.late_names))
}

/// Likewise for its account.
pub fn account_in(bytes: &[u8]) -> Result<Account> {
    Sections::open(bytes)?.get(Section::Account)?.pop().context("a batch has no account")
}

/// For the fuzzer, whose guesses would get past neither the checksum nor the compression. `plain`
/// is a list of sections, each with its bytes as they are before that.
#[doc(hidden)]
pub fn pack_plain(plain: &[u8]) -> Result<Vec<u8>> {
    ensure!(wire::claimed_length(plain) <= Some(MOST_SECTIONS), "there are too many sections");
    let mut sections = Sections(Vec::new());
    for (section, bytes) in wire::decode_borrowed::<Vec<(Section, &[u8])>>(plain)? {
        sections.put_bytes(section, bytes)?;
    }
    Ok(sections.close())
}

#[doc(hidden)]
pub fn unpack_plain(batch: &[u8]) -> Result<Vec<u8>> {
    let sections = Sections::open(batch)?;
    let plain = sections.0.iter().map(|(section, _)| Ok((*section, sections.bytes(*section)?)));
    Ok(wire::encode(&plain.collect::<Result<Vec<_>>>()?))
}

/// The last time on each CPU, in microseconds. A busy CPU's steps are nearly constant.
#[derive(Default)]
struct TimeBase(Vec<i64>);

impl TimeBase {
    fn on(&mut self, cpu: u16) -> &mut i64 {
        let cpu = usize::from(cpu);
        if self.0.len() <= cpu {
            self.0.resize(cpu + 1, 0);
        }
        &mut self.0[cpu]
    }
}

impl Batch {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let (mut base, mut last_caller) = (TimeBase::default(), 0);
        let (samples, stacks) = (|| self.samples.iter(), || self.stacks.iter());
        let steps = samples().map(|sample| {
            let micros = (sample.time + TIME_ROUNDING).0.div_euclid(1_000);
            zigzag(micros - std::mem::replace(base.on(sample.cpu), micros))
        });
        // Down a new branch, each caller is the node after the last.
        let callers = stacks().map(|node| match node.caller {
            Caller::None(status) => status as u64,
            Caller::Node(id) => {
                FIRST_STEP + zigzag(i64::from(id) - std::mem::replace(&mut last_caller, id.into()))
            }
        });
        let mut sections = Sections(Vec::new());
        sections.put(Section::Account, std::slice::from_ref(&self.account))?;
        sections.put(Section::Events, &self.events)?;
        sections.put(Section::Modules, &self.modules)?;
        sections.put(Section::Frames, &self.frames)?;
        sections.put_numbers(Section::StackCaller, callers)?;
        sections.put_numbers(Section::StackFrame, stacks().map(|node| node.frame.into()))?;
        sections.put(Section::Threads, &self.threads)?;
        sections.put_numbers(Section::SampleTime, steps)?;
        sections.put_numbers(Section::SampleCpu, samples().map(|sample| sample.cpu.into()))?;
        sections
            .put_numbers(Section::SampleThread, samples().map(|sample| sample.thread.into()))?;
        sections.put_numbers(Section::SampleEvent, samples().map(|sample| sample.event.into()))?;
        sections.put_numbers(Section::SampleWeight, samples().map(|sample| sample.weight))?;
        sections.put_numbers(Section::SampleStack, samples().map(|sample| sample.stack.into()))?;
        sections.put(Section::LateNames, &self.late_names)?;
        if samples().any(|sample| sample.running > 0) {
            sections.put_numbers(Section::SampleRunning, samples().map(|it| it.running.into()))?;
        }
        sections.put(Section::Readings, &self.readings)?;
        sections.put(Section::Occupancies, &self.occupancies)?;
        sections.put(Section::Throttled, &self.throttled)?;
        sections.put_markers(&self.markers)?;
        sections.put_if_any(Section::ThreadPods, self.threads.iter().map(|it| it.pod.as_ref()))?;
        sections.put_if_any(Section::ThreadRanks, self.threads.iter().map(|it| it.rank))?;
        sections.put_if_any(Section::ReadingRanks, self.readings.iter().map(|it| it.rank))?;
        sections.put(Section::Arrivals, &self.arrivals)?;
        sections.put(Section::VacatedAt, self.vacated_at.as_slice())?;
        Ok(sections.close())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        use Section::*;
        let (sections, mut base, mut last_caller) =
            (Sections::open(bytes)?, TimeBase::default(), 0i64);
        let stacks = sections.rows([StackCaller, StackFrame], |[callers, frames]| {
            let caller = match callers.take::<u64>()? {
                status @ ..FIRST_STEP => Caller::None(*StackStatus::ALL.get(status as usize)?),
                step => {
                    last_caller = last_caller.checked_add(unzigzag(step - FIRST_STEP))?;
                    Caller::Node(last_caller.try_into().ok()?)
                }
            };
            Some(StackNode { caller, frame: frames.take()? })
        })?;
        let columns = [SampleTime, SampleCpu, SampleThread, SampleEvent, SampleWeight, SampleStack];
        let mut samples =
            sections.rows(columns, |[steps, cpus, threads, events, weights, stacks]| {
                let cpu = cpus.take()?;
                let micros = base.on(cpu);
                *micros = micros.saturating_add(unzigzag(steps.take()?));
                let time = NodeTime(micros.saturating_mul(1_000));
                Some(Sample {
                    time,
                    cpu,
                    thread: threads.take()?,
                    event: events.take()?,
                    weight: weights.take()?,
                    stack: stacks.take()?,
                    running: 0,
                })
            })?;
        let running = sections.rows([SampleRunning], |[counts]| counts.take())?;
        samples.iter_mut().zip(running).for_each(|(sample, count)| sample.running = count);
        let mut threads: Vec<Thread> = sections.get(Threads)?;
        threads.iter_mut().zip(sections.get(ThreadPods)?).for_each(|(it, pod)| it.pod = pod);
        threads.iter_mut().zip(sections.get(ThreadRanks)?).for_each(|(it, rank)| it.rank = rank);
        let mut readings: Vec<Reading> = sections.get(Readings)?;
        readings.iter_mut().zip(sections.get(ReadingRanks)?).for_each(|(it, rank)| it.rank = rank);
        let batch = Self {
            account: sections.get(Account)?.pop().context("a batch has no account")?,
            events: sections.get(Events)?,
            modules: sections.get(Modules)?,
            frames: sections.get(Frames)?,
            stacks,
            threads,
            samples,
            late_names: sections.get(LateNames)?,
            readings,
            occupancies: sections.get(Occupancies)?,
            throttled: sections.get(Throttled)?,
            markers: sections.markers()?,
            arrivals: sections.get(Arrivals)?,
            vacated_at: sections.get(VacatedAt)?.pop(),
        };
        batch.check_limits().map(|()| batch)
    }
}
