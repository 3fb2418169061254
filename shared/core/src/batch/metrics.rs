//! Readings of the machine and of the target's processes, besides samples.

use serde::{Deserialize, Serialize};

use super::target::Pid;
use crate::time::{NodeTime, Span};

/// The metrics that show whether a node's ranks exchange anything.
pub const SOCKET_TRAFFIC: &str = "traffic.socket_bytes";
pub const SHARED_MEMORY_TRAFFIC: &str = "traffic.shared_memory_changes";

/// The ranks that a launcher started on a node, and that have no process there now.
pub const ENDED_RANKS: &str = "job.ended_ranks";

/// Heartbeats and a store's polling stay below this many bytes a second.
pub const BULK_TRAFFIC_RATE: f64 = 65536.0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetricReading {
    /// A name from `docs/reference/tables.md`, which ends with its unit.
    pub metric: String,
    /// Which CPU, device, cgroup or setting was read, if there are several.
    pub subject: Option<String>,
    /// The process that was read. `None` for a metric of the whole node.
    pub pid: Option<Pid>,
    pub rank: Option<u32>,
    pub span: Span<NodeTime>,
    pub value: MetricValue,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MetricValue {
    /// How much a counter grew within the span.
    Increase(u64),
    /// This and `Text` are as of the span's end.
    Level(u64),
    Text(String),
}

impl MetricReading {
    pub(super) fn strings(&self) -> impl Iterator<Item = &String> {
        let text = if let MetricValue::Text(text) = &self.value { Some(text) } else { None };
        [&self.metric].into_iter().chain(&self.subject).chain(text)
    }
}
