//! A batch as bytes: a checksum, then a list of columns, each compressed on its own.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Batch, LateName, Module, Sample};
use crate::time::NodeTime;
use crate::wire;

/// Times travel in whole microseconds, which saves over a byte a sample and moves each by this.
pub const TIME_ROUNDING: Duration = Duration::from_nanos(500);

const ZSTD_LEVEL: i32 = 3;

/// An absent section reads as empty, so that old batches stay readable as sections are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Section {
    Account,
    Events,
    Modules,
    Frames,
    Stacks,
    Threads,
    SampleTime,
    SampleCpu,
    SampleThread,
    SampleEvent,
    SampleWeight,
    SampleStack,
    LateNames,
}

struct Sections(Vec<(Section, Vec<u8>)>);

impl Sections {
    fn put<T: Serialize>(&mut self, section: Section, values: &[T]) -> Result<()> {
        if !values.is_empty() {
            self.0.push((section, zstd::bulk::compress(&wire::encode(values), ZSTD_LEVEL)?));
        }
        Ok(())
    }

    fn get<T: DeserializeOwned>(&self, section: Section) -> Result<Vec<T>> {
        let Some((_, packed)) = self.0.iter().find(|(name, _)| *name == section) else {
            return Ok(Vec::new());
        };
        let mut bytes = Vec::new();
        zstd::Decoder::with_buffer(&packed[..])?
            .take(wire::LIMIT as u64)
            .read_to_end(&mut bytes)?;
        wire::decode(&bytes).with_context(|| format!("a batch has a bad {section:?} section"))
    }

    fn open(bytes: &[u8]) -> Result<Self> {
        Ok(Self(wire::decode(verify(bytes)?).context("a batch has sections of an unknown kind")?))
    }
}

/// Checks the checksum, and returns what it covers.
pub fn verify(bytes: &[u8]) -> Result<&[u8]> {
    let (checksum, body) = bytes.split_first_chunk().context("a batch is cut short")?;
    ensure!(u32::from_le_bytes(*checksum) == crc32fast::hash(body), "a batch fails its checksum");
    Ok(body)
}

/// What a batch says about names, without decoding the rest.
pub fn names_in(bytes: &[u8]) -> Result<(Vec<Module>, Vec<LateName>)> {
    let sections = Sections::open(bytes)?;
    Ok((sections.get(Section::Modules)?, sections.get(Section::LateNames)?))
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
        let mut base = TimeBase::default();
        let steps = self.column(|sample| {
            let micros = (sample.time + TIME_ROUNDING).0.div_euclid(1_000);
            micros - std::mem::replace(base.on(sample.cpu), micros)
        });
        let mut sections = Sections(Vec::new());
        sections.put(Section::Account, std::slice::from_ref(&self.account))?;
        sections.put(Section::Events, &self.events)?;
        sections.put(Section::Modules, &self.modules)?;
        sections.put(Section::Frames, &self.frames)?;
        sections.put(Section::Stacks, &self.stacks)?;
        sections.put(Section::Threads, &self.threads)?;
        sections.put(Section::SampleTime, &steps)?;
        sections.put(Section::SampleCpu, &self.column(|sample| sample.cpu))?;
        sections.put(Section::SampleThread, &self.column(|sample| sample.thread))?;
        sections.put(Section::SampleEvent, &self.column(|sample| sample.event))?;
        sections.put(Section::SampleWeight, &self.column(|sample| sample.weight))?;
        sections.put(Section::SampleStack, &self.column(|sample| sample.stack))?;
        sections.put(Section::LateNames, &self.late_names)?;
        let body = wire::encode(&sections.0);
        Ok([&crc32fast::hash(&body).to_le_bytes()[..], &body].concat())
    }

    fn column<T>(&self, field: impl FnMut(&Sample) -> T) -> Vec<T> {
        self.samples.iter().map(field).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let sections = Sections::open(bytes)?;
        let steps: Vec<i64> = sections.get(Section::SampleTime)?;
        let cpus: Vec<u16> = sections.get(Section::SampleCpu)?;
        let threads: Vec<u32> = sections.get(Section::SampleThread)?;
        let events: Vec<u32> = sections.get(Section::SampleEvent)?;
        let weights: Vec<u64> = sections.get(Section::SampleWeight)?;
        let stacks: Vec<u32> = sections.get(Section::SampleStack)?;
        let lengths = [cpus.len(), threads.len(), events.len(), weights.len(), stacks.len()];
        ensure!(lengths == [steps.len(); 5], "a batch has columns of different lengths");

        let mut base = TimeBase::default();
        let sample = |row: usize| {
            let micros = base.on(cpus[row]);
            *micros = micros.saturating_add(steps[row]);
            Sample {
                time: NodeTime(micros.saturating_mul(1_000)),
                cpu: cpus[row],
                thread: threads[row],
                event: events[row],
                weight: weights[row],
                stack: stacks[row],
            }
        };
        Ok(Self {
            account: sections.get(Section::Account)?.pop().context("a batch has no account")?,
            events: sections.get(Section::Events)?,
            modules: sections.get(Section::Modules)?,
            frames: sections.get(Section::Frames)?,
            stacks: sections.get(Section::Stacks)?,
            threads: sections.get(Section::Threads)?,
            samples: (0..steps.len()).map(sample).collect(),
            late_names: sections.get(Section::LateNames)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{Caller, FileOffset, Frame, Loss, Pid, StackNode, StackStatus, Thread, Tid};
    use crate::time::Span;

    fn batch(seed: u64) -> Batch {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut batch = Batch {
            events: vec!["cpu-clock".into()],
            modules: vec![Module::Opaque("[kernel]".into())],
            frames: vec![Frame { module: 0, offset: FileOffset(u64::MAX) }],
            stacks: vec![StackNode { caller: Caller::None(StackStatus::Truncated), frame: 0 }],
            threads: vec![Thread {
                pid: Pid(1),
                tid: Tid(-1),
                process: Some("é".into()),
                name: None,
                container: None,
            }],
            ..Batch::default()
        };
        batch.account.covered.push(Span::new(NodeTime(1), NodeTime(2)));
        batch.account.losses.push((Loss::Ring, 3));
        for _ in 0..random.usize(..300) {
            batch.samples.push(Sample {
                time: NodeTime(random.i64(0..1 << 55)),
                cpu: random.u16(..5),
                thread: random.u32(..),
                event: random.u32(..),
                weight: random.u64(..),
                stack: random.u32(..),
            });
        }
        batch
    }

    #[test]
    fn round_trips_but_for_the_stated_rounding() {
        for seed in 0..50 {
            let original = batch(seed);
            let mut decoded = Batch::decode(&original.encode().unwrap()).unwrap();
            for (got, sent) in decoded.samples.iter_mut().zip(&original.samples) {
                assert!(got.time.0.abs_diff(sent.time.0) <= TIME_ROUNDING.as_nanos() as u64);
                got.time = sent.time;
            }
            assert_eq!(decoded, original);
        }
    }

    #[test]
    fn every_flipped_byte_and_every_cut_is_noticed() {
        let bytes = batch(7).encode().unwrap();
        for place in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[place] ^= 0x40;
            assert!(Batch::decode(&damaged).is_err());
            assert!(Batch::decode(&bytes[..place]).is_err());
        }
    }
}
