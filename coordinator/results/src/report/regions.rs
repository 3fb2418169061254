//! Frames, tasks and the like: how many, how long, and what ran in the slow frames.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::functions::HotFunction;
use super::histogram::{Histogram, count_below, straddles};
use super::{CPU_CLOCK, Inlined, slow_frames};
use crate::samples::Samples;
use crate::tables::{RegionRow, RegionTimeRow, SampleRow};
use crate::{ResultFolder, Text};

pub const FRAME: &str = "frame";
const TASK: &str = "task";

/// In frames a second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FrameRates {
    pub slow: f64,
    pub fast: f64,
}

impl Default for FrameRates {
    fn default() -> Self {
        Self { slow: 40.0, fast: 100.0 }
    }
}

impl FrameRates {
    /// A frame is fast if it is shorter than the first, and slow unless it is shorter than the second.
    pub fn limits_ns(self) -> [i64; 2] {
        [self.fast, self.slow].map(|rate| (1e9 / rate).round() as i64)
    }
}

#[derive(Debug, Serialize)]
pub struct Regions {
    pub thresholds: FrameRates,
    /// Frames first, and then by their total time.
    pub names: Vec<NamedRegions>,
    /// By `cpu-clock`.
    pub slow_frame_functions: Vec<HotFunction>,
}

#[derive(Debug, Serialize)]
pub struct NamedRegions {
    pub kind: Text,
    pub domain: Option<Text>,
    pub name: Text,
    #[serde(flatten)]
    pub fleet: Times,
    /// Only the nodes that had any.
    pub nodes: BTreeMap<Text, Times>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Times {
    pub count: i64,
    pub total_ns: i64,
    pub min_ns: i64,
    pub p50_ns: i64,
    pub p90_ns: i64,
    pub p99_ns: i64,
    pub max_ns: i64,
    /// Of the samples that carry it, if any do.
    pub cpu_ns: Option<i64>,
    #[serde(flatten)]
    pub classes: Option<Classes>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Classes {
    pub slow: i64,
    pub good: i64,
    pub fast: i64,
    /// Past the cap on rows, the frames of a bucket that a threshold cuts are shared out.
    pub are_classes_estimated: bool,
}

/// The node, the kind, the domain and the name. A frame's name is its domain's.
type Key = (Text, Text, Option<Text>, Text);

impl Regions {
    pub(super) fn of(
        Samples { result, filter, .. }: &Samples,
        inlined: Inlined,
        thresholds: FrameRates,
    ) -> Result<Option<Self>> {
        let mut buckets = result.rows_if_any::<RegionTimeRow>()?;
        buckets.retain(|bucket| filter.keeps_node(&bucket.node));
        if buckets.is_empty() {
            return Ok(None);
        }
        let mut frames = Frames::read(result, &buckets, thresholds.limits_ns())?;
        frames.slow.retain(|frame| frame.node.as_ref().is_some_and(|it| filter.keeps_node(it)));
        let cpu = cpu_by_name(result)?;
        let slow_frame_functions = slow_frames::functions(result, inlined, &frames.slow)?;
        let times = |buckets: &[&RegionTimeRow]| {
            let (histogram, kind) = (Histogram::of(buckets.iter().copied()), &*buckets[0].kind);
            let keys = FxHashSet::from_iter(buckets.iter().map(|bucket| key_of(bucket)));
            let [p50_ns, p90_ns, p99_ns] = [50, 90, 99].map(|it| histogram.percentile(it));
            Times {
                count: histogram.sum(|bucket| bucket.count),
                total_ns: histogram.sum(|bucket| bucket.total_ns),
                min_ns: histogram.min_ns(),
                p50_ns,
                p90_ns,
                p99_ns,
                max_ns: histogram.max_ns(),
                cpu_ns: keys.iter().filter_map(|key| cpu.get(key).copied()).reduce(|a, b| a + b),
                classes: (kind == FRAME).then(|| frames.classes(buckets)),
            }
        };

        let mut groups = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for it in &buckets {
            let nodes = groups.entry((&it.kind, &it.domain, &it.name)).or_default();
            nodes.entry(&it.node).or_default().push(it);
        }
        let mut names =
            Vec::from_iter(groups.into_iter().map(|((kind, domain, name), nodes)| NamedRegions {
                kind: kind.clone(),
                domain: domain.clone(),
                name: name.clone(),
                fleet: times(&Vec::from_iter(nodes.values().flatten().copied())),
                nodes: nodes.into_iter().map(|(node, own)| (node.clone(), times(&own))).collect(),
            }));
        names.sort_by_key(|it| (&*it.kind != FRAME, Reverse((it.fleet.total_ns, it.fleet.count))));
        Ok(Some(Self { thresholds, names, slow_frame_functions }))
    }
}

fn key_of(it: &RegionTimeRow) -> Key {
    let domain = it.domain.clone().filter(|_| &*it.kind != FRAME);
    (it.node.clone(), it.kind.clone(), domain, it.name.clone())
}

/// What the rows of single frames add to the histograms.
struct Frames {
    limits_ns: [i64; 2],
    slow: Vec<RegionRow>,
    /// By node and name.
    cut: FxHashMap<(Text, Text), Vec<CutBucket>>,
}

/// A bucket that a limit cuts, and the durations found in it.
type CutBucket = (RegionTimeRow, Vec<i64>);

impl Frames {
    fn read(result: &ResultFolder, buckets: &[RegionTimeRow], limits_ns: [i64; 2]) -> Result<Self> {
        let mut this = Self { limits_ns, slow: Vec::new(), cut: FxHashMap::default() };
        let frames = || buckets.iter().filter(|bucket| &*bucket.kind == FRAME);
        for it in frames().filter(|it| limits_ns.iter().any(|limit| straddles(it, *limit))) {
            let cut = this.cut.entry((it.node.clone(), it.name.clone())).or_default();
            cut.push((it.clone(), Vec::new()));
        }
        if frames().all(|bucket| bucket.max_ns < limits_ns[1]) && this.cut.is_empty() {
            return Ok(this);
        }
        let columns = ["node", "pid", "kind", "name", "start_ns", "end_ns", "region_id", "counted"];
        result.each_row(&columns, |row: RegionRow| {
            let is_frame = &*row.kind == FRAME && row.counted == Some(true);
            let (Some(node), ns) =
                (row.node.clone().filter(|_| is_frame), row.end_ns - row.start_ns)
            else {
                return;
            };
            this.slow.extend((ns >= limits_ns[1]).then(|| row.clone()));
            for (bucket, found) in this.cut.get_mut(&(node, row.name)).into_iter().flatten() {
                found.extend((bucket.min_ns..=bucket.max_ns).contains(&ns).then_some(ns));
            }
        })?;
        Ok(this)
    }

    fn classes(&self, buckets: &[&RegionTimeRow]) -> Classes {
        let mut all = Classes::default();
        for bucket in buckets {
            let cut = self.cut.get(&(bucket.node.clone(), bucket.name.clone()));
            let found = cut.into_iter().flatten().find(|(it, _)| it == *bucket).map(|it| &it.1);
            let whole = found.filter(|found| found.len() as i64 == bucket.count);
            let [fast, not_slow] = self.limits_ns.map(|limit| match whole {
                Some(whole) => whole.iter().filter(|ns| **ns < limit).count() as i64,
                None => count_below(bucket, limit),
            });
            all.fast += fast;
            all.good += not_slow - fast;
            all.slow += bucket.count - not_slow;
            all.are_classes_estimated |= found.is_some() && whole.is_none();
        }
        all
    }
}

/// The CPU time of the samples that carry each name.
fn cpu_by_name(result: &ResultFolder) -> Result<FxHashMap<Key, i64>> {
    let (mut cpu, [frame, task]) = (FxHashMap::default(), [FRAME, TASK].map(Text::from));
    let columns = ["node", "event", "weight", "frame", "task", "task_domain"];
    result.each_row(&columns, |row: SampleRow| {
        let keys = [
            row.frame.map(|name| (row.node.clone(), frame.clone(), None, name)),
            row.task.map(|name| (row.node.clone(), task.clone(), row.task_domain, name)),
        ];
        let keys = keys.into_iter().flatten().filter(|_| &*row.event == CPU_CLOCK);
        keys.for_each(|key| *cpu.entry(key).or_default() += row.weight);
    })?;
    Ok(cpu)
}
