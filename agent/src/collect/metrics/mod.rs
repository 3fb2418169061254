//! Metrics of the node and of the target's processes, which say why a member is slow.
//!
//! To add a source, write a module under `sources/` with a function like `pressure::read`, or a type
//! that implements [`source::Source`] if it keeps state. List it in `sources::all`, and its metrics in
//! `docs/reference/tables.md`. Whatever a source cannot read, it leaves out.

mod reader;
mod readings;
mod source;
mod sources;
mod target_process;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use fleetprof_core::batch::{
    BULK_TRAFFIC_RATE, Batch, BatchStats, MetricReading, MetricValue, SHARED_MEMORY_TRAFFIC,
    SOCKET_TRAFFIC,
};
use fleetprof_core::sync::lock;
use fleetprof_stacks::ProcessSummary;

use super::periodic::{Occasion, Pace, PeriodicReader, PeriodicThread};
use reader::MetricReader;
use target_process::TargetProcess;

pub struct Metrics {
    reader: PeriodicThread<MetricReader>,
    /// Shared rather than sent, so that an update does not wake the reader.
    processes: Arc<Mutex<Vec<TargetProcess>>>,
}

impl Metrics {
    pub fn start() -> Self {
        let processes = Arc::<Mutex<_>>::default();
        let reader =
            PeriodicThread::start("metrics", MetricReader::new(sources::all(), processes.clone()));
        Self { reader, processes }
    }

    pub fn set_processes(&self, processes: &[ProcessSummary]) {
        *lock(&self.processes) = targets(processes);
    }

    pub fn set_pace(&mut self, pace: Pace) {
        self.reader.set_pace(pace);
    }

    pub fn stop(&mut self) {
        self.reader.stop();
    }

    pub fn add_to(&self, batch: &mut Batch, stats: &mut BatchStats) {
        batch.metrics.extend(self.reader.take_readings());
        stats.agent_cpu_ns += self.reader.take_cpu_ns();
    }
}

fn targets(processes: &[ProcessSummary]) -> Vec<TargetProcess> {
    processes.iter().map(|&ProcessSummary { pid, rank, .. }| TargetProcess { pid, rank }).collect()
}

/// Measures the traffic of processes over one span, on the caller's thread.
pub struct TrafficMeter(MetricReader);

impl TrafficMeter {
    pub fn start(processes: &[ProcessSummary]) -> Self {
        let mut reader =
            MetricReader::new(sources::of_traffic(), Arc::new(targets(processes).into()));
        reader.read(Occasion::First, 1);
        Self(reader)
    }

    pub fn finish(mut self) -> Vec<MetricReading> {
        self.0.read(Occasion::Last, 1).0
    }
}

/// Whether a reading shows that the target has exchanged more than heartbeats.
pub fn shows_traffic(MetricReading { metric, span, value, .. }: &MetricReading) -> bool {
    let MetricValue::Increase(amount) = *value else { return false };
    let is_bulk = amount as f64 > BULK_TRAFFIC_RATE * span.end.since(span.start).as_secs_f64();
    (metric == SHARED_MEMORY_TRAFFIC && amount > 0) || (metric == SOCKET_TRAFFIC && is_bulk)
}
