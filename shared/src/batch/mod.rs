//! A batch is about one second of one node's samples.
//!
//! Batches form segments. Within a segment each batch adds to the dictionaries of those before
//! it, and an ID is an index into a dictionary. A new segment needs nothing from an earlier one.
//!
//! Spools and raw logs store these types by position. Never change or reorder a field or variant:
//! add a variant at the end, or a new section in `codec`.

mod checks;
mod codec;
mod markers;
mod numbers;

use serde::{Deserialize, Serialize};

pub use codec::{TIME_ROUNDING, account_in, names_in, pack_plain, unpack_plain};
pub use markers::*;

use crate::digest::Digest;
use crate::elf::Identity;
use crate::time::{NodeTime, Span, push_merged};

/// A segment ends at either limit. They bound the dictionaries' memory on both sides, and what
/// one damaged batch can cost.
pub const SEGMENT_BATCHES: u32 = 600;
pub const SEGMENT_ENTRIES: usize = 250_000;

/// With the recording and the node, names a batch. Batches are sealed in the order of their keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BatchKey {
    /// Counts the agent's starts.
    pub incarnation: u32,
    pub segment: u32,
    /// From zero in each segment.
    pub sequence: u32,
}

impl BatchKey {
    pub fn segment_start(self) -> Self {
        Self { sequence: 0, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub account: Account,
    pub events: Vec<String>,
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<StackNode>,
    pub threads: Vec<Thread>,
    pub samples: Vec<Sample>,
    pub late_names: Vec<LateName>,
    pub readings: Vec<Reading>,
    pub occupancies: Vec<Occupancy>,
    /// When the kernel kept throttling the sampling.
    pub throttled: Vec<Span<NodeTime>>,
    pub markers: Markers,
    /// In a job. Each segment repeats those of the segments before it.
    pub arrivals: Vec<Arrival>,
    /// When the job's last rank here had exited, after which there was nothing to miss.
    pub vacated_at: Option<NodeTime>,
}

/// A process's place among those that one launcher started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    /// How many there are in all, if the launcher says.
    pub size: Option<u32>,
}

/// From when a rank was profiled. `None` stands for the job's processes that have no rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub rank: Option<Rank>,
    pub at: NodeTime,
}

/// What a counter gained between two instants at which it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// Into the events that the node was armed with.
    pub event: u32,
    pub span: Span<NodeTime>,
    pub count: Count,
    /// It has a section of its own.
    #[serde(skip)]
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub value: u64,
    /// How long the target ran, and for how much of that the event was on the hardware.
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl Count {
    pub fn add(&mut self, more: Self) {
        *self = self.combine(more, u64::saturating_add);
    }

    pub fn since(self, before: Self) -> Self {
        self.combine(before, u64::saturating_sub)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            value: by(self.value, other.value),
            enabled_ns: by(self.enabled_ns, other.enabled_ns),
            running_ns: by(self.running_ns, other.running_ns),
        }
    }
}

/// For how much of a span 0, 1, 2... threads were on CPUs at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occupancy {
    /// With its name. `None` is for all of the target on the node.
    pub process: Option<(Pid, Option<String>)>,
    pub span: Span<NodeTime>,
    pub ns_by_threads: Vec<u64>,
}

/// What happened on the node since the previous batch, besides samples.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The batch has everything up to here.
    pub until: NodeTime,
    /// When the events were really enabled.
    pub covered: Vec<Span<NodeTime>>,
    pub losses: Vec<(Loss, u64)>,
    pub agent_cpu_ns: u64,
    /// The samples of [`Loss::Ring`] again, by CPU.
    pub ring_losses: Vec<(u16, u64)>,
    /// The nanoseconds of CPU time that the kernel counted for the target, in spans of `covered`.
    pub counted_cpu: Vec<(Span<NodeTime>, u64)>,
    /// Threads that exited. Each may have taken up to a period of unsampled time with it.
    pub exits: u64,
    /// How many truncated stacks would have been whole with each of [`STACK_SIZES`], but no less.
    pub cured_by_size: [u64; STACK_SIZES.len()],
    pub warnings: Vec<String>,
}

/// The values of `--stack-size` that may be suggested.
pub const STACK_SIZES: [u32; 6] = [8 << 10, 16 << 10, 24 << 10, 32 << 10, 48 << 10, 64 << 10];

impl Account {
    /// Takes in the account that follows this one.
    pub fn absorb(&mut self, next: Self) {
        self.until = self.until.max(next.until);
        next.covered.into_iter().for_each(|span| push_merged(&mut self.covered, span));
        next.losses.into_iter().for_each(|(loss, count)| tally(&mut self.losses, loss, count));
        self.agent_cpu_ns += next.agent_cpu_ns;
        for (cpu, count) in next.ring_losses {
            tally(&mut self.ring_losses, cpu, count);
        }
        self.counted_cpu.extend(next.counted_cpu);
        self.exits += next.exits;
        self.cured_by_size.iter_mut().zip(next.cured_by_size).for_each(|(sum, more)| *sum += more);
        self.warnings.extend(next.warnings);
    }

    pub fn lose(&mut self, loss: Loss, count: u64) {
        tally(&mut self.losses, loss, count);
    }
}

fn tally<K: PartialEq>(totals: &mut Vec<(K, u64)>, key: K, count: u64) {
    match totals.iter_mut().find(|(known, _)| *known == key) {
        Some((_, total)) => *total += count,
        None if count > 0 => totals.push((key, count)),
        None => {}
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// Samples that the kernel could not put in a ring.
    Ring,
    /// Samples that the agent had no room to queue.
    Queue,
    /// Samples in batches that the spool could not take.
    Spool,
    /// Mapping, name, fork and exit records that the kernel could not put in a ring.
    Sideband,
    /// Times that the kernel throttled the sampling.
    Throttle,
    /// Records of switches and wake-ups that found no room.
    Switch,
    /// Waits that were timed, but whose own stack was not taken.
    Thinned,
    /// Samples that were passed over to keep within a limit. Others' weights stand for them.
    Spared,
}

impl Loss {
    pub fn counts_samples(self) -> bool {
        matches!(self, Self::Ring | Self::Queue | Self::Spool)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Module {
    Binary(Box<Binary>),
    /// Code of which nothing more is known. All its frames are one frame.
    Opaque(String),
    /// A function of the kernel or of a JIT, which only the node can name. Offsets are within it.
    Function {
        module: String,
        name: String,
    },
    /// One process's generated code that has no name yet. Offsets are addresses, and a later
    /// batch of the same incarnation may name them.
    Generated(GeneratedCode),
}

/// All that there is to pull for these modules, each with its path on the node.
pub fn files_of(modules: &[Module]) -> impl Iterator<Item = (&str, Content)> {
    let binaries = modules.iter().filter_map(|module| match module {
        Module::Binary(binary) => Some(binary),
        _ => None,
    });
    binaries.flat_map(|binary| binary.files())
}

pub const KERNEL_MODULE: &str = "[kernel]";
pub const JIT_MODULE: &str = "[jit]";
pub const ANONYMOUS_MODULE: &str = "[anonymous]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GeneratedCode(pub u32);

/// A JVM writes its perf map only when asked to, or as it exits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LateName {
    pub code: GeneratedCode,
    pub address: u64,
    pub function_start: u64,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Binary {
    /// Only for people to read. A path is never a key.
    pub path: String,
    pub identity: Identity,
    /// What to pull for names, or why there is nothing to pull.
    pub content: Result<Content, String>,
    /// The debug files that the node has for it, each with its path.
    pub debug_files: Vec<(String, Content)>,
    /// About debug files that were found and rejected.
    pub warnings: Vec<String>,
}

impl Binary {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Everything that there is to pull.
    pub fn files(&self) -> impl Iterator<Item = (&str, Content)> {
        let own = self.content.iter().map(|content| (self.path.as_str(), *content));
        own.chain(self.debug_files.iter().map(|(path, content)| (path.as_str(), *content)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub digest: Digest,
    pub size: u64,
}

/// A place in a file. For a caller this is the last byte of the call, not the return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileOffset(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub module: u32,
    pub offset: FileOffset,
}

/// Stacks form a tree, so a stack is the ID of its innermost node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackNode {
    pub caller: Caller,
    pub frame: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Caller {
    Node(u32),
    /// The unwinding ended here, in this way.
    None(StackStatus),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StackStatus {
    /// It reaches the thread's first frame.
    Complete,
    /// It is deeper than the part of the stack that was copied.
    Truncated,
    /// It stops at code that could not be unwound.
    Broken,
    /// It follows frame pointers alone, which skip the caller of any function that keeps none.
    Doubtful,
    /// No callers were asked for.
    LeafOnly,
    /// It belongs to a wait whose stack was not seen.
    Unknown,
}

impl StackStatus {
    /// In the order of their numbers in a batch.
    pub const ALL: [Self; 6] = [
        Self::Complete,
        Self::Truncated,
        Self::Broken,
        Self::Doubtful,
        Self::LeafOnly,
        Self::Unknown,
    ];
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Pid(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tid(pub i32);

/// A thread under one set of names. A change to any makes a new entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
    pub process: Option<String>,
    pub name: Option<String>,
    pub container: Option<String>,
    /// These two have sections of their own.
    #[serde(skip)]
    pub pod: Option<String>,
    #[serde(skip)]
    pub rank: Option<u32>,
}

/// For `off-cpu` and `run-queue` it is a span, which begins at `time` and lasts for `weight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub time: NodeTime,
    pub cpu: u16,
    pub thread: u32,
    pub event: u32,
    pub weight: u64,
    pub stack: u32,
    /// How many of the target's threads were on CPUs. Zero if that was not followed.
    pub running: u16,
}
