//! Encodes a [`Batch`] as sections, and decodes it.
//!
//! To add data to batches, add a [`sections::Section`] with the next ID, and extend its
//! `is_known`. Older coordinators skip the new section, and warn.

mod numbers;
mod sections;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{
    Batch, BatchStats, Caller, CounterReading, LateSymbol, Markers, Module, Pid, RankId, Region,
    Sample, SampleTag, StackNode, StackStatus, TargetFacts, Thread, Tid,
};
use crate::text::pluralize;
use crate::time::{NodeTime, Span};
use numbers::{DeltaCoder, Numbers, unzigzag, zigzag};
use sections::Section::*;
use sections::{Sections, check_size};

pub use sections::{pack_plain, unpack_plain};

/// Sample times are rounded to microseconds, which saves over a byte each and moves them this far.
pub const TIME_ROUNDING: Duration = Duration::from_nanos(500);

/// Caller values below this encode a [`StackStatus`]. Others are this plus the zigzag delta from
/// the previous caller's ID.
const FIRST_DELTA: u64 = 16;

/// Decodes only a batch's modules and late symbols.
pub fn decode_modules(bytes: &[u8]) -> Result<(Vec<Module>, Vec<LateSymbol>)> {
    let sections = Sections::parse(bytes)?;
    let (modules, late_symbols) = (sections.get(Modules)?, read_late_symbols(&sections)?);
    let partial = Batch { modules, late_symbols, ..Batch::default() };
    partial.check_limits().map(|()| (partial.modules, partial.late_symbols))
}

/// Decodes only the ranks that turned out to be launchers.
pub fn decode_launchers(bytes: &[u8]) -> Result<Vec<RankId>> {
    Sections::parse(bytes)?.get(Launchers)
}

/// Decodes only a batch's stats.
pub fn decode_stats(bytes: &[u8]) -> Result<BatchStats> {
    read_stats(&Sections::parse(bytes)?)
}

fn read_stats(sections: &Sections<'_>) -> Result<BatchStats> {
    sections.get(Stats)?.pop().context("a batch has no stats section")
}

/// A thread's pod and rank are not in its row, but in sections of their own.
fn thread_row(thread: &Thread) -> impl Serialize {
    (thread.pid, thread.tid, &thread.process, &thread.name, &thread.container)
}

fn read_threads(sections: &Sections<'_>) -> Result<Vec<Thread>> {
    let rows = sections.get(Threads)?;
    check_size::<Thread>(rows.len() as u64)?;
    let mut pods = sections.get(ThreadPods)?.into_iter();
    let mut ranks = sections.get(ThreadRanks)?.into_iter();
    let thread = |(pid, tid, process, name, container)| {
        let (pod, rank) = (pods.next().flatten(), ranks.next().flatten());
        Thread { pid, tid, process, name, container, pod, rank }
    };
    Ok(rows.into_iter().map(thread).collect())
}

/// A reading's rank is not in its row, but in a section of its own.
fn reading_row(reading: &CounterReading) -> impl Serialize {
    (reading.event, reading.span, reading.count)
}

fn read_readings(sections: &Sections<'_>) -> Result<Vec<CounterReading>> {
    let rows = sections.get(Readings)?;
    check_size::<CounterReading>(rows.len() as u64)?;
    let mut ranks = sections.get(ReadingRanks)?.into_iter();
    let reading =
        |(event, span, count)| CounterReading { event, span, count, rank: ranks.next().flatten() };
    Ok(rows.into_iter().map(reading).collect())
}

/// The previous sample time on each CPU, in microseconds. A busy CPU's deltas are nearly constant.
#[derive(Default)]
struct LastTimes(Vec<i64>);

impl LastTimes {
    fn on_cpu(&mut self, cpu: u16) -> &mut i64 {
        let cpu = usize::from(cpu);
        if self.0.len() <= cpu {
            self.0.resize(cpu + 1, 0);
        }
        &mut self.0[cpu]
    }
}

impl Batch {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let (mut base, mut caller_ids) = (LastTimes::default(), DeltaCoder::default());
        let (samples, stacks) = (|| self.samples.iter(), || self.stacks.iter());
        let (threads, readings) = (|| self.threads.iter(), || self.readings.iter());
        let deltas = samples().map(|sample| {
            let micros = (sample.time + TIME_ROUNDING).0.div_euclid(1_000);
            zigzag(micros - std::mem::replace(base.on_cpu(sample.cpu), micros))
        });
        // Along a new branch, each caller's ID is one more than the last, so the deltas are small.
        let callers = stacks().map(|node| match node.caller {
            Caller::Root(status) => status as u64,
            Caller::Node(id) => FIRST_DELTA + caller_ids.encode(id.into()),
        });
        let mut sections = Sections::default();
        sections.put(Stats, std::slice::from_ref(&self.stats))?;
        sections.put(Events, &self.events)?;
        sections.put(Modules, &self.modules)?;
        sections.put(Frames, &self.frames)?;
        sections.put_column(StackCaller, callers)?;
        sections.put_column(StackFrame, stacks().map(|node| node.frame.into()))?;
        sections.put(Threads, &Vec::from_iter(threads().map(thread_row)))?;
        sections.put_column(SampleTime, deltas)?;
        sections.put_column(SampleCpu, samples().map(|sample| sample.cpu.into()))?;
        sections.put_column(SampleThread, samples().map(|sample| sample.thread.into()))?;
        sections.put_column(SampleEvent, samples().map(|sample| sample.event.into()))?;
        sections.put_column(SampleWeight, samples().map(|sample| sample.weight))?;
        sections.put_column(SampleStack, samples().map(|sample| sample.stack.into()))?;
        sections.put(LateSymbols, &self.late_symbols)?;
        let sources = self.late_symbols.iter().map(|late| late.source.as_ref());
        sections.put_if_any(LateSources, sources.collect())?;
        if samples().any(|sample| sample.running > 0) {
            sections.put_column(SampleRunning, samples().map(|sample| sample.running.into()))?;
        }
        sections.put(Readings, &Vec::from_iter(readings().map(reading_row)))?;
        sections.put(Concurrency, &self.concurrency)?;
        sections.put(Throttled, &self.throttled)?;
        encode_markers(&self.markers, &mut sections)?;
        sections.put_if_any(ThreadPods, threads().map(|thread| thread.pod.as_ref()).collect())?;
        sections.put_if_any(ThreadRanks, threads().map(|thread| thread.rank).collect())?;
        sections.put_if_any(ReadingRanks, readings().map(|reading| reading.rank).collect())?;
        sections.put(Arrivals, &self.arrivals)?;
        sections.put(LastRankExit, self.last_rank_exit.as_slice())?;
        sections.put(RankIds, &self.target.rank_ids)?;
        sections.put(RankStarts, &self.target.rank_starts)?;
        sections.put(Launchers, &self.target.launchers)?;
        sections.put(Absences, &self.target.absences)?;
        sections.put(AllowedCpus, self.target.allowed_cpus.as_slice())?;
        sections.put(UnfollowedTime, self.target.unfollowed_ns.as_slice())?;
        sections.put(Metrics, &self.metrics)?;
        sections.put(ThreadStates, &self.thread_states)?;
        Ok(sections.to_bytes())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let sections = Sections::parse(bytes)?;
        let (mut base, mut caller_ids) = (LastTimes::default(), DeltaCoder::default());
        let stacks = sections.rows([StackCaller, StackFrame], |[callers, frames]| {
            let caller = match callers.take::<u64>()? {
                status @ ..FIRST_DELTA => Caller::Root(*StackStatus::ALL.get(status as usize)?),
                delta => Caller::Node(caller_ids.decode(delta - FIRST_DELTA).try_into().ok()?),
            };
            Some(StackNode { caller, frame: frames.take()? })
        })?;
        let columns = [SampleTime, SampleCpu, SampleThread, SampleEvent, SampleWeight, SampleStack];
        let sample = |[deltas, cpus, threads, events, weights, stacks]: &mut [Numbers<'_>; 6]| {
            let cpu = cpus.take()?;
            let micros = base.on_cpu(cpu);
            *micros = micros.saturating_add(unzigzag(deltas.take()?));
            let time = NodeTime(micros.saturating_mul(1_000));
            let (thread, event) = (threads.take()?, events.take()?);
            let (weight, stack) = (weights.take()?, stacks.take()?);
            Some(Sample { time, cpu, thread, event, weight, stack, running: 0 })
        };
        let mut samples = sections.rows(columns, sample)?;
        let running = sections.rows([SampleRunning], |[counts]| counts.take())?;
        samples.iter_mut().zip(running).for_each(|(sample, count)| sample.running = count);
        let (threads, readings) = (read_threads(&sections)?, read_readings(&sections)?);
        let mut batch = Self {
            stats: read_stats(&sections)?,
            events: sections.get(Events)?,
            modules: sections.get(Modules)?,
            frames: sections.get(Frames)?,
            stacks,
            threads,
            samples,
            late_symbols: read_late_symbols(&sections)?,
            readings,
            concurrency: sections.get(Concurrency)?,
            throttled: sections.get(Throttled)?,
            markers: decode_markers(&sections)?,
            arrivals: sections.get(Arrivals)?,
            last_rank_exit: sections.get(LastRankExit)?.pop(),
            target: TargetFacts {
                rank_ids: sections.get(RankIds)?,
                rank_starts: sections.get(RankStarts)?,
                launchers: sections.get(Launchers)?,
                absences: sections.get(Absences)?,
                allowed_cpus: sections.get(AllowedCpus)?.pop(),
                unfollowed_ns: sections.get(UnfollowedTime)?.pop(),
            },
            metrics: sections.get(Metrics)?,
            thread_states: sections.get(ThreadStates)?,
        };
        if !sections.skipped.is_empty() {
            batch.stats.warnings.push(format!(
                "skipped {} from a newer agent; to include that data, upgrade, and run \
                 `fleetprof finalize`",
                pluralize(sections.skipped.len() as u64, "unknown batch section")
            ));
        }
        batch.check_limits().map(|()| batch)
    }
}

fn read_late_symbols(sections: &Sections<'_>) -> Result<Vec<LateSymbol>> {
    let mut symbols: Vec<LateSymbol> = sections.get(LateSymbols)?;
    let sources = sections.get(LateSources)?;
    symbols.iter_mut().zip(sources).for_each(|(symbol, source)| symbol.source = source);
    Ok(symbols)
}

fn encode_label(label: Option<u32>) -> u64 {
    label.map_or(0, |label| u64::from(label) + 1)
}

fn decode_label(number: u64) -> Option<u32> {
    number.checked_sub(1).map(|label| label as u32)
}

fn encode_markers(markers: &Markers, sections: &mut Sections<'_>) -> Result<()> {
    let Markers { labels, tags, regions, buckets, pauses } = markers;
    let [mut frame_numbers, mut numbers, mut ends] = <[DeltaCoder; 3]>::default();
    let (tags, regions) = (|| tags.iter(), || regions.iter());
    sections.put(Labels, labels)?;
    sections.put_column(TagResumed, tags().map(|tag| tag.is_resumed.into()))?;
    let frame_labels = tags().map(|tag| encode_label(tag.frame.map(|(label, _)| label)));
    sections.put_column(TagFrame, frame_labels)?;
    let frames =
        tags().map(|tag| tag.frame.map_or(0, |frame| frame_numbers.encode(frame.1 as i64)));
    sections.put_column(TagFrameNumber, frames)?;
    sections.put_column(TagTask, tags().map(|tag| encode_label(tag.task)))?;
    sections.put_column(RegionLabel, regions().map(|region| region.label.into()))?;
    let deltas = regions().map(|region| numbers.encode(region.number as i64));
    sections.put_column(RegionNumber, deltas)?;
    sections.put_column(RegionPid, regions().map(|region| (region.pid.0 as u32).into()))?;
    sections.put_column(RegionTid, regions().map(|region| (region.tid.0 as u32).into()))?;
    sections.put_column(RegionEnd, regions().map(|region| ends.encode(region.span.end.0)))?;
    let lengths =
        regions().map(|region| region.span.end.0.wrapping_sub(region.span.start.0) as u64);
    sections.put_column(RegionLength, lengths)?;
    sections.put_column(RegionCounted, regions().map(|region| region.is_counted.into()))?;
    sections.put(Buckets, buckets)?;
    sections.put(Pauses, Some(pauses).filter(|pauses| **pauses != Default::default()).as_slice())
}

fn decode_markers(sections: &Sections<'_>) -> Result<Markers> {
    let [mut frame_numbers, mut numbers, mut ends] = <[DeltaCoder; 3]>::default();
    let columns = [TagResumed, TagFrame, TagFrameNumber, TagTask];
    let tags = sections.rows(columns, |[resumed, frames, deltas, tasks]| {
        let (frame, delta) = (decode_label(frames.take()?), deltas.take()?);
        Some(SampleTag {
            is_resumed: resumed.take::<u8>()? != 0,
            frame: frame.map(|label| (label, frame_numbers.decode(delta) as u64)),
            task: decode_label(tasks.take()?),
        })
    })?;
    let columns =
        [RegionLabel, RegionNumber, RegionPid, RegionTid, RegionEnd, RegionLength, RegionCounted];
    let regions = sections.rows(columns, |[label, number, pid, tid, end, length, counted]| {
        let end = ends.decode(end.take()?);
        let start = end.wrapping_sub(length.take::<u64>()? as i64);
        Some(Region {
            label: label.take()?,
            number: numbers.decode(number.take()?) as u64,
            pid: Pid(pid.take::<u32>()? as i32),
            tid: Tid(tid.take::<u32>()? as i32),
            span: Span::new(NodeTime(start), NodeTime(end)),
            is_counted: counted.take::<u8>()? != 0,
        })
    })?;
    Ok(Markers {
        labels: sections.get(Labels)?,
        tags,
        regions,
        buckets: sections.get(Buckets)?,
        pauses: sections.get(Pauses)?.pop().unwrap_or_default(),
    })
}
