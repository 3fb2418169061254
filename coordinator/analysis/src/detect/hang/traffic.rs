//! Whether the members exchanged data, and for how long before a recording's end they did not.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use fleetprof_core::batch::{
    BULK_TRAFFIC_RATE, ENDED_RANKS, SHARED_MEMORY_TRAFFIC, SOCKET_TRAFFIC,
};
use fleetprof_results::tables::MetricRow;
use fleetprof_results::{ResultFolder, Text};

use crate::model::Profile;
use crate::model::metrics::METRIC_COLUMNS;
use crate::model::statistics::median;

const RDMA_TRAFFIC: &str = "infiniband.sent_bytes";

/// MPI itself sends nothing while it waits, so this many bytes a second are already messages.
const MESSAGE_RATE: f64 = 256.0;

/// How much of a recording's end is examined, at least and at most.
const MIN_TAIL_NS: i64 = 1_200_000_000;
const MAX_TAIL_NS: i64 = 4_000_000_000;

/// Ctrl-C reaches the job a moment before it ends the recording.
const INTERRUPT_SLACK_NS: i64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    None,
    /// No more than heartbeats may explain.
    Light,
    Heavy,
}

/// The few metrics that a verdict on a hang needs.
pub struct HangMetrics(Vec<MetricRow>);

fn rate(row: &MetricRow) -> f64 {
    row.value.unwrap_or(0) as f64 * 1e9 / (row.end_ns - row.start_ns).max(1) as f64
}

fn traffic_in(row: &MetricRow) -> Traffic {
    match &*row.metric {
        SHARED_MEMORY_TRAFFIC if rate(row) > 0.0 => Traffic::Heavy,
        SOCKET_TRAFFIC if rate(row) > BULK_TRAFFIC_RATE => Traffic::Heavy,
        SOCKET_TRAFFIC if rate(row) > MESSAGE_RATE => Traffic::Light,
        _ => Traffic::None,
    }
}

impl HangMetrics {
    pub fn read(result: &ResultFolder) -> Result<Self> {
        let mut rows = Vec::new();
        if result.has::<MetricRow>() {
            let is_wanted = |row: &MetricRow| {
                [SOCKET_TRAFFIC, SHARED_MEMORY_TRAFFIC, RDMA_TRAFFIC, ENDED_RANKS]
                    .contains(&&*row.metric)
            };
            result.for_each_row(&METRIC_COLUMNS, |row| rows.extend(Some(row).filter(is_wanted)))?;
        }
        Ok(Self(rows))
    }

    /// The traffic in `time`, and whether there may be more: a port's counters mix all programs.
    pub fn traffic(&self, time: &Range<i64>) -> (Traffic, bool) {
        let rows =
            || self.0.iter().filter(|row| row.start_ns < time.end && time.start < row.end_ns);
        let count = |metric: &str| rows().filter(|row| &*row.metric == metric).count();
        let has_gaps = count(SOCKET_TRAFFIC) == 0
            || count(SHARED_MEMORY_TRAFFIC) < count(SOCKET_TRAFFIC)
            || rows().any(|row| &*row.metric == RDMA_TRAFFIC && rate(row) > BULK_TRAFFIC_RATE);
        (rows().map(traffic_in).max().unwrap_or(Traffic::None), has_gaps)
    }

    /// Each node that has lost ranks, with their number.
    pub fn ended_ranks(&self) -> impl Iterator<Item = (&Text, i64)> {
        let rows = self.0.iter().filter(|row| &*row.metric == ENDED_RANKS);
        rows.filter_map(|row| Some((&row.node, row.value.filter(|count| *count > 0)?)))
    }

    /// The last seconds of a recording, if its target was quiet in them and did not then succeed.
    pub fn quiet_tail(&self, profile: &Profile) -> Option<Range<i64>> {
        // Traffic is read only while the target has processes.
        let mut last_readings = BTreeMap::<&Text, i64>::new();
        let is_own =
            |row: &&MetricRow| [SOCKET_TRAFFIC, SHARED_MEMORY_TRAFFIC].contains(&&*row.metric);
        for row in self.0.iter().filter(is_own) {
            let last = last_readings.entry(&row.node).or_default();
            *last = row.end_ns.max(*last);
        }
        let windows = profile.nodes().iter().flat_map(|node| &node.windows);
        let last_window = windows.max_by_key(|window| (window.end_ns, -window.start_ns))?;
        let alive_until = last_readings.values().copied().max().unwrap_or(0);
        let codes = profile.samples.nodes.iter().filter_map(|row| row.exit_code);
        let of_launcher =
            profile.result().manifest.exit_status.filter(|_| profile.plan.target.has_launcher());
        let end = match codes.chain(of_launcher.map(i64::from)).map(i64::abs).max() {
            // A command that --kill has ended counts as having succeeded.
            Some(0) if !profile.plan.kill => return None,
            _ if alive_until >= last_window.end_ns => alive_until - INTERRUPT_SLACK_NS,
            Some(0) => return None,
            Some(_) => median(last_readings.values().map(|ns| *ns as f64)) as i64,
            // A job that went on and finished then shows that it moved.
            None => last_window.end_ns,
        };
        let busy =
            self.0.iter().filter(|row| traffic_in(row) == Traffic::Heavy && row.start_ns < end);
        let quiet_since = busy.map(|row| row.end_ns).max().unwrap_or(0).max(last_window.start_ns);
        let start = quiet_since.max(end.min(alive_until) - MAX_TAIL_NS);
        (end.min(alive_until) - start >= MIN_TAIL_NS).then_some(start..end)
    }
}
