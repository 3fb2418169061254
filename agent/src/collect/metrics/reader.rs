//! Reads each source about once a second, and a costly one less often.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetprof_core::batch::{MetricReading, Tid};
use fleetprof_core::clock::node_now;
use fleetprof_core::sync::lock;
use fleetprof_core::time::NodeTime;
use itertools::Itertools;

use super::readings::Readings;
use super::source::{Machine, Source};
use super::target_process::TargetProcess;
use crate::collect::periodic::{Occasion, PeriodicReader};
use crate::host::machine::thread_cpu_ns;
use crate::host::proc::{affinity, process_clock_ns};

const INTERVAL: Duration = Duration::from_secs(1);

/// Intervals start at this and double, so that a short recording has a few readings of everything.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// How many processes that are no rank get metrics of their own.
const MAX_UNRANKED: usize = 4;

struct TimedSource {
    source: Box<dyn Source>,
    readings: Readings,
    due: NodeTime,
}

pub struct MetricReader {
    sources: Vec<TimedSource>,
    processes: Arc<Mutex<Vec<TargetProcess>>>,
    began: NodeTime,
    /// Kept for the last reading, when the target may have ended.
    cpus: Vec<u16>,
}

impl MetricReader {
    pub fn new(sources: Vec<Box<dyn Source>>, processes: Arc<Mutex<Vec<TargetProcess>>>) -> Self {
        let (readings, due) = (Readings::default, NodeTime::default());
        let timed = |source| TimedSource { source, readings: readings(), due };
        Self {
            sources: sources.into_iter().map(timed).collect(),
            processes,
            began: due,
            cpus: Vec::new(),
        }
    }

    fn machine(&mut self) -> Machine {
        let targets = lock(&self.processes).clone();
        let by_cpu_time = targets.iter().filter_map(|one| Some((process_clock_ns(one.pid)?, *one)));
        let by_cpu_time = by_cpu_time.sorted_by_key(|(ns, _)| Reverse(*ns)).map(|(_, one)| one);
        let (ranked, others): (Vec<_>, Vec<_>) = by_cpu_time.partition(|one| one.rank.is_some());
        let ranked = ranked.into_iter().unique_by(|process| process.rank);
        let busiest = Vec::from_iter(ranked.chain(others.into_iter().take(MAX_UNRANKED)));
        let cpus = busiest.iter().filter_map(|process| affinity(Tid(process.pid.0))).dedup();
        if !busiest.is_empty() {
            self.cpus = cpus.flatten().sorted().dedup().collect();
        }
        Machine {
            root: "/".into(),
            targets,
            busiest,
            cpus: self.cpus.clone(),
            ..Machine::default()
        }
    }
}

impl PeriodicReader for MetricReader {
    type Message = std::convert::Infallible;
    type Reading = MetricReading;

    fn receive(&mut self, message: Self::Message) -> NodeTime {
        match message {}
    }

    fn read(&mut self, occasion: Occasion, one_in: u32) -> (Vec<MetricReading>, NodeTime) {
        let (machine, now, mut all) = (self.machine(), node_now(), Vec::new());
        if occasion == Occasion::First {
            self.began = now;
            self.sources.iter_mut().for_each(|timed| timed.readings = Readings::starting_at(now));
        }
        let age = now.since(self.began).max(FIRST_INTERVAL);
        let interval = age.min(INTERVAL) * one_in;
        for TimedSource { source, readings, due } in &mut self.sources {
            if occasion == Occasion::Due && *due > now + interval / 2 {
                continue;
            }
            let cpu_before = thread_cpu_ns();
            readings.begin(now);
            source.read(&machine, readings);
            all.append(&mut readings.take());
            // A counter of a connection that opens late in a short run must still be read twice.
            let rest = Duration::from_nanos(thread_cpu_ns() - cpu_before) * source.rest_per_cost();
            *due = now + rest.min(age / 3);
            if occasion == Occasion::Last {
                source.rest();
            }
        }
        (all, now + interval)
    }
}
