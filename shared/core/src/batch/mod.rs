//! A batch holds about one second of one node's data.
//!
//! Batches form segments. Within a segment, each batch appends to the dictionaries (events,
//! modules, frames, stacks, threads) of the batches before it, and an ID is an index into a
//! dictionary. A new segment starts with empty dictionaries.
//!
//! Spools and raw logs store these types by position, so never change or reorder a field or
//! variant. Put new data in a new section (see `codec`), which older coordinators skip. A new
//! variant goes last, and makes the whole batch unreadable to older coordinators.

mod checks;
mod codec;
mod markers;
mod metrics;
mod source;
mod stacks;
mod stats;
mod target;
mod thread_states;

use serde::{Deserialize, Serialize};

use crate::time::{NodeTime, Span};

pub use codec::{
    TIME_ROUNDING, decode_launchers, decode_modules, decode_stats, pack_plain, unpack_plain,
};
pub use markers::*;
pub use metrics::*;
pub use source::*;
pub use stacks::*;
pub use stats::*;
pub use target::*;
pub use thread_states::*;

/// A segment ends at either limit. The limits bound the dictionaries' memory on both sides, and the
/// data that one damaged batch can cost.
pub const MAX_SEGMENT_BATCHES: u32 = 600;
pub const MAX_SEGMENT_ENTRIES: usize = 250_000;

/// Identifies a batch within one node's part of a recording. Batches are sealed in key order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BatchKey {
    /// Increases each time the agent restarts.
    pub incarnation: u32,
    pub segment: u32,
    /// Starts at zero in each segment.
    pub sequence: u32,
}

impl BatchKey {
    pub fn segment_start(self) -> Self {
        Self { sequence: 0, ..self }
    }
}

/// A decoded batch. Its dictionaries hold only the entries that are new in this batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub stats: BatchStats,
    pub events: Vec<String>,
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<StackNode>,
    pub threads: Vec<Thread>,
    pub samples: Vec<Sample>,
    pub late_symbols: Vec<LateSymbol>,
    pub readings: Vec<CounterReading>,
    pub concurrency: Vec<ConcurrencyHistogram>,
    /// The spans in which the kernel kept throttling the sampling.
    pub throttled: Vec<Span<NodeTime>>,
    pub markers: Markers,
    /// When each of a job's ranks was first profiled. Each segment repeats the earlier arrivals.
    pub arrivals: Vec<RankArrival>,
    /// When the job's last rank on this node exited. No data is missing after that.
    pub last_rank_exit: Option<NodeTime>,
    pub target: TargetFacts,
    pub metrics: Vec<MetricReading>,
    pub thread_states: Vec<ThreadState>,
}

/// How much a counter increased between two reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterReading {
    /// Index into the events that the node was armed with.
    pub event: u32,
    pub span: Span<NodeTime>,
    pub count: CounterValue,
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CounterValue {
    pub value: u64,
    /// How long the target ran, and for how much of that time the event was on the PMU.
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl CounterValue {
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

/// For how long, within a span, 0, 1, 2... threads were on CPUs at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConcurrencyHistogram {
    /// The process and its name, or `None` for the whole target on this node.
    pub process: Option<(Pid, Option<String>)>,
    pub span: Span<NodeTime>,
    pub ns_by_threads: Vec<u64>,
}

/// An `off-cpu` or `run-queue` sample is a span that starts at `time` and lasts for `weight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub time: NodeTime,
    pub cpu: u16,
    pub thread: u32,
    pub event: u32,
    pub weight: u64,
    pub stack: u32,
    /// How many of the target's threads were on CPUs, or zero if concurrency was not tracked.
    pub running: u16,
}
