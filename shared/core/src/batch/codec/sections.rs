//! A batch's container: a CRC-32, then a list of numbered sections, each compressed on its own.

use std::borrow::Cow;
use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::bulk::{Compressor, Decompressor};

use super::numbers::{self, Numbers};
use crate::limits::MAX_UNPACKED_BYTES;
use crate::wire;

thread_local! {
    // Creating a zstd context takes longer than compressing most sections.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// A section costs about 15 bytes, which splitting a shorter column would not win back.
const MIN_SPLIT_BYTES: usize = 256;

/// Far above today's number, to allow for the sections of later releases.
const MAX_SECTIONS: u64 = 1000;

/// A reader skips an unknown section with a lower ID, and refuses a batch that has an unknown one
/// from here up. Use this range for a section without which the others would be misread.
const FIRST_REQUIRED_ID: u32 = 1 << 15;

const MISMATCH: &str = "a batch's columns do not match";

/// Section IDs, which are stored and so never change. An absent section reads as empty.
#[derive(Clone, Copy, Debug)]
pub enum Section {
    Stats = 0,
    Events = 1,
    Modules = 2,
    Frames = 3,
    StackCaller = 4,
    StackFrame = 5,
    Threads = 6,
    SampleTime = 7,
    SampleCpu = 8,
    SampleThread = 9,
    SampleEvent = 10,
    SampleWeight = 11,
    SampleStack = 12,
    LateSymbols = 13,
    SampleRunning = 14,
    Readings = 15,
    Concurrency = 16,
    Throttled = 17,
    Labels = 18,
    TagResumed = 19,
    TagFrame = 20,
    TagFrameNumber = 21,
    TagTask = 22,
    RegionLabel = 23,
    RegionNumber = 24,
    RegionPid = 25,
    RegionTid = 26,
    RegionEnd = 27,
    RegionLength = 28,
    RegionCounted = 29,
    Buckets = 30,
    Pauses = 31,
    ThreadPods = 32,
    ThreadRanks = 33,
    ReadingRanks = 34,
    Arrivals = 35,
    LastRankExit = 36,
    StackCallerTails = 37,
    SampleTimeTails = 38,
    SampleStackTails = 39,
    RankIds = 40,
    RankStarts = 41,
    Launchers = 42,
    Absences = 43,
    AllowedCpus = 44,
    UnfollowedTime = 45,
    LateSources = 46,
    Metrics = 47,
    ThreadStates = 48,
}

impl Section {
    fn is_known(id: u32) -> bool {
        id <= Self::ThreadStates as u32
    }

    /// The section for this column's continuation bytes. If a batch has it, the column itself holds
    /// only the first byte of each number.
    fn tails(self) -> Option<Self> {
        match self {
            Self::StackCaller => Some(Self::StackCallerTails),
            Self::SampleTime => Some(Self::SampleTimeTails),
            Self::SampleStack => Some(Self::SampleStackTails),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Sections<'a> {
    compressed: Vec<(u32, Cow<'a, [u8]>)>,
    /// The IDs of the unknown optional sections that [`Self::parse`] left out.
    pub skipped: Vec<u32>,
}

impl<'a> Sections<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (checksum, body) = bytes.split_first_chunk().context("a batch is cut short")?;
        ensure!(*checksum == crc32fast::hash(body).to_le_bytes(), "a batch fails its checksum");
        let mut sections = Self::default();
        for (id, bytes) in split(body)? {
            match id {
                _ if Section::is_known(id) => sections.compressed.push((id, bytes.into())),
                ..FIRST_REQUIRED_ID => sections.skipped.push(id),
                _ => bail!(
                    "a batch has the required section {id}, which needs a newer fleetprof; upgrade, \
                     and run `fleetprof finalize`"
                ),
            }
        }
        let sizes = sections.compressed.iter().filter_map(|(_, bytes)| unpacked_size(bytes));
        check_size::<u8>(sizes.fold(0, u64::saturating_add))?;
        Ok(sections)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = wire::encode(&self.compressed);
        [&crc32fast::hash(&body).to_le_bytes()[..], &body].concat()
    }

    pub fn put<T: Serialize>(&mut self, section: Section, rows: &[T]) -> Result<()> {
        if rows.is_empty() { Ok(()) } else { self.put_bytes(section as u32, &wire::encode(rows)) }
    }

    /// Adds an extra field of another section's rows, unless no row has a value for it.
    pub fn put_if_any<T: Serialize>(&mut self, id: Section, values: Vec<Option<T>>) -> Result<()> {
        if values.iter().any(Option::is_some) { self.put(id, &values) } else { Ok(()) }
    }

    pub fn put_column(&mut self, id: Section, values: impl Iterator<Item = u64>) -> Result<()> {
        let bytes = numbers::encode(values);
        let Some(for_tails) = id.tails().filter(|_| bytes.len() >= MIN_SPLIT_BYTES) else {
            return self.put_bytes(id as u32, &bytes);
        };
        let [heads, tails] = numbers::split(&bytes);
        self.put_bytes(id as u32, &heads)?;
        self.put_bytes(for_tails as u32, &tails)
    }

    pub fn put_bytes(&mut self, id: u32, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let compressed = COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(bytes))?;
            self.compressed.push((id, compressed.into()));
        }
        Ok(())
    }

    pub fn get<T: DeserializeOwned>(&self, section: Section) -> Result<Vec<T>> {
        let bytes = self.bytes(section)?;
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        check_size::<T>(wire::claimed_length(&bytes).unwrap_or(0))?;
        wire::decode(&bytes).with_context(|| format!("a batch has a bad {section:?} section"))
    }

    fn bytes(&self, section: Section) -> Result<Vec<u8>> {
        let found = self.compressed.iter().find(|(id, _)| *id == section as u32);
        let Some((_, bytes)) = found else { return Ok(Vec::new()) };
        decompress(bytes)
            .with_context(|| format!("a batch's {section:?} section cannot be unpacked"))
    }

    fn column(&self, section: Section) -> Result<Vec<u8>> {
        let tails = section.tails().map(|tails| self.bytes(tails)).transpose()?;
        match (self.bytes(section)?, tails.filter(|tails| !tails.is_empty())) {
            (heads, Some(tails)) => numbers::join(&heads, &tails).context(MISMATCH),
            (whole, None) => Ok(whole),
        }
    }

    /// Reads columns of equal length. `row` takes one number from each to make a row.
    pub fn rows<T, const N: usize>(
        &self,
        columns: [Section; N],
        mut row: impl FnMut(&mut [Numbers<'_>; N]) -> Option<T>,
    ) -> Result<Vec<T>> {
        let bytes: Vec<_> = columns.iter().map(|column| self.column(*column)).try_collect()?;
        let mut numbers = std::array::from_fn(|column| Numbers(&bytes[column]));
        let count = numbers[0].count();
        check_size::<T>(count as u64)?;
        let mut rows = Vec::with_capacity(count);
        rows.extend((0..count).map_while(|_| row(&mut numbers)));
        ensure!(rows.len() == count && numbers.iter().all(|rest| rest.0.is_empty()), MISMATCH);
        Ok(rows)
    }
}

fn split(body: &[u8]) -> Result<Vec<(u32, &[u8])>> {
    ensure!(wire::claimed_length(body) <= Some(MAX_SECTIONS), "a batch has too many sections");
    wire::decode_borrowed(body).context("a batch's list of sections is malformed")
}

fn unpacked_size(compressed: &[u8]) -> Option<u64> {
    zstd::zstd_safe::get_frame_content_size(compressed).ok().flatten()
}

fn decompress(compressed: &[u8]) -> Option<Vec<u8>> {
    let size = unpacked_size(compressed)? as usize;
    DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(compressed, size)).ok()
}

/// Limits the memory of `count` decoded rows: a few encoded bytes can become a hundred.
pub fn check_size<T>(count: u64) -> Result<()> {
    let (max_count, mib) = ((MAX_UNPACKED_BYTES / size_of::<T>()) as u64, MAX_UNPACKED_BYTES >> 20);
    ensure!(count <= max_count, "a batch unpacks to more than the limit of {mib} MiB");
    Ok(())
}

/// Makes a batch from a bincode list of IDs and uncompressed sections. For tests and the fuzzer,
/// whose mutations would otherwise get past neither the checksum nor the compression.
#[doc(hidden)]
pub fn pack_plain(plain: &[u8]) -> Result<Vec<u8>> {
    let mut sections = Sections::default();
    split(plain)?.into_iter().try_for_each(|(id, bytes)| sections.put_bytes(id, bytes))?;
    Ok(sections.to_bytes())
}

/// The inverse of [`pack_plain`].
#[doc(hidden)]
pub fn unpack_plain(batch: &[u8]) -> Result<Vec<u8>> {
    let sections = Sections::parse(batch)?.compressed;
    let plain = sections.iter().map(|(id, bytes)| Some((id, decompress(bytes)?)));
    Ok(wire::encode(&plain.collect::<Option<Vec<_>>>().context("a section cannot be unpacked")?))
}
