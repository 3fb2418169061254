//! Reads the counters at each edge of a window, and at intervals inside it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use fleetprof_shared::batch::{Count, Reading};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::collection::{EventInfo, Method};
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{NodeTime, Span};

use crate::collect::Measures;
use crate::perf::{Counts, Duty, Sources};

pub struct Readings {
    counted: Vec<usize>,
    /// Those whose share of the PMU is of interest.
    sampled: Vec<usize>,
    stopwatches: BTreeMap<usize, usize>,
    has_several_runs: bool,
    interval: Duration,
    /// By rank.
    last: BTreeMap<Option<u32>, Counts>,
    read_at: NodeTime,
    /// `None` outside windows.
    pub due: Option<NodeTime>,
    pub taken: Vec<Reading>,
}

impl Readings {
    pub fn new(measures: &Measures, interval: Duration) -> Self {
        let stopwatches = BTreeMap::from_iter(measures.stopwatches.iter().copied());
        let present =
            measures.events.iter().enumerate().filter(|(_, event)| event.absence.is_none());
        let slots = |is_sampled| {
            let is_it =
                move |(_, event): &(_, &EventInfo)| (event.method == Method::Sampled) == is_sampled;
            present.clone().filter(is_it).map(|(slot, _)| slot)
        };
        Self {
            counted: slots(false).collect(),
            sampled: slots(true).filter(|slot| stopwatches.contains_key(slot)).collect(),
            stopwatches,
            has_several_runs: measures.runs > 1,
            interval,
            last: BTreeMap::new(),
            read_at: NodeTime::default(),
            due: None,
            taken: Vec::new(),
        }
    }

    /// One reading ends an interval and begins the next, so that nothing falls between them.
    pub fn follow(&mut self, sources: &Mutex<Sources>, is_in_window: bool, crossed_edge: bool) {
        let is_due = self.due.is_some_and(|due| due <= node_now());
        if self.counted.is_empty() || !(crossed_edge || is_due) {
            return;
        }
        let mut counts = lock(sources).totals(|group| group.duty.channel().is_none()).by_rank;
        if counts.is_empty() {
            counts.insert(None, Counts::new());
        }
        let span = Span::new(self.read_at, node_now());
        for (&rank, now) in counts.iter().filter(|_| self.due.is_some()) {
            let before = self.last.remove(&rank).unwrap_or_default();
            for slot in &self.counted {
                let count = self.count_of(*slot, now).since(self.count_of(*slot, &before));
                // An event whose run is not now has not counted zero: it has not counted.
                if count != Count::default() || !self.has_several_runs {
                    self.taken.push(Reading { event: *slot as u32, span, count, rank });
                }
            }
        }
        let from = self
            .due
            .filter(|due| !crossed_edge && *due + self.interval > span.end)
            .unwrap_or(span.end);
        (self.last, self.read_at, self.due) =
            (counts, span.end, is_in_window.then(|| from + self.interval));
    }

    /// For how much of the time the sampled events were on the PMU, over the whole recording.
    pub fn read_shares(&mut self, sources: &Mutex<Sources>) {
        let (counts, now) =
            (lock(sources).totals(|group| group.duty == Duty::Samples).counts, node_now());
        for slot in &self.sampled {
            let count = self.count_of(*slot, &counts);
            let span = Span::new(now, now);
            self.taken.push(Reading { event: *slot as u32, span, count, rank: None });
        }
    }

    fn count_of(&self, slot: usize, counts: &Counts) -> Count {
        let of = |slot| counts.get(&slot).copied().unwrap_or_default();
        let enabled_ns =
            self.stopwatches.get(&slot).map_or(of(slot).enabled_ns, |it| of(*it).running_ns);
        Count { enabled_ns, ..of(slot) }
    }
}
