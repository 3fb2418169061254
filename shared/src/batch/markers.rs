//! What a batch says about the programs that call ITT. Single pauses and resumes are not in it.

use serde::{Deserialize, Serialize};

use super::{Pid, Tid};
use crate::time::{NodeTime, Span};

/// Of each kind, a node gives this many regions a row. Later ones are only counted, but for frames
/// that hold a sample.
pub const MOST_REGION_ROWS: u64 = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Markers {
    /// For this batch alone.
    pub labels: Vec<Label>,
    /// One for each sample, though plain ones at the end may be left out.
    pub tags: Vec<Tag>,
    pub regions: Vec<Region>,
    pub buckets: Vec<Bucket>,
    pub gating: Gating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RegionKind {
    Frame,
    Task,
    Region,
    Event,
    Marker,
}

impl RegionKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Frame => "frame",
            Self::Task => "task",
            Self::Region => "region",
            Self::Event => "event",
            Self::Marker => "marker",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Label {
    pub kind: RegionKind,
    pub domain: Option<String>,
    /// For a frame, its domain's.
    pub name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// Its process had asked for it, so it counts in standby too.
    pub is_resumed: bool,
    /// The label, and the region's number.
    pub frame: Option<(u32, u64)>,
    /// The label.
    pub task: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub label: u32,
    /// No other on the node has it.
    pub number: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub span: Span<NodeTime>,
    /// It is one of those in the buckets.
    pub is_counted: bool,
}

/// Regions with one label, whose durations have one [`bucket_of`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub label: u32,
    pub durations: Durations,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Durations {
    pub count: u64,
    pub total_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
}

impl Durations {
    pub fn one(ns: u64) -> Self {
        Self { count: 1, total_ns: ns, min_ns: ns, max_ns: ns }
    }

    pub fn add(&mut self, more: Self) {
        self.count = self.count.saturating_add(more.count);
        self.total_ns = self.total_ns.saturating_add(more.total_ns);
        (self.min_ns, self.max_ns) = (self.min_ns.min(more.min_ns), self.max_ns.max(more.max_ns));
    }
}

/// The least duration in the bucket. One is at most 2.5% wide, and round figures begin one.
pub fn bucket_of(ns: u64) -> u64 {
    let Some(unit) = ns.max(1).ilog10().checked_sub(2).map(|digits| 10u64.pow(digits)) else {
        return ns;
    };
    let step = match ns / unit {
        ..200 => 2,
        200..500 => 5,
        _ => 10,
    };
    ns - ns % (step * unit)
}

/// What the programs' pauses and resumes came to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gating {
    /// When the events were enabled for the sake of standby.
    pub standby: Vec<Span<NodeTime>>,
    /// From the first instant of standby at which a program was resumed, to the last.
    pub resumed_in_standby: Option<Span<NodeTime>>,
    /// For how long at least one was resumed, outside the operator's pauses.
    pub resumed_ns: u64,
    /// A program has paused, resumed or detached.
    pub is_steered: bool,
    pub paused_samples: u64,
    pub unsure_samples: u64,
    pub calls: u64,
    pub lost_calls: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_narrow_and_round_figures_begin_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for ns in (0..10_000).map(|_| random.u64(..) >> random.u32(..64)) {
            let least = bucket_of(ns);
            assert!(least <= ns && ns - least <= least / 40, "{ns} is in the bucket of {least}");
            assert_eq!(bucket_of(least), least);
        }
        for round in [10_000_000, 25_000_000, 50_000, 1_000_000_000] {
            assert!(bucket_of(round) == round && bucket_of(round - 1) < round);
        }
    }
}
