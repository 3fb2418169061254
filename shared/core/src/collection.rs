//! What a plan asks to measure, and how each node resolved those events.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::problem::Problem;
use crate::text::{distinct, group_by_key, join_first};
use crate::time::in_nanos;

/// The events that have a fixed meaning in results. Their weights are nanoseconds.
pub const CPU_CLOCK: &str = "cpu-clock";
pub const OFF_CPU: &str = "off-cpu";
pub const RUN_QUEUE: &str = "run-queue";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Collector {
    Hotspots,
    Waits,
    Concurrency,
    Uarch,
    Flops,
    /// A stack dump: every thread's state and stacks. It takes the place of all other collectors.
    Stacks,
}

impl Collector {
    /// The collectors that take samples. The others only count.
    pub const SAMPLING: [Self; 4] = [Self::Hotspots, Self::Waits, Self::Concurrency, Self::Stacks];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Collection {
    pub collectors: Vec<Collector>,
    /// Event lists, in the syntax of [`crate::event_syntax`].
    pub sampled: Vec<String>,
    pub counted: Vec<String>,
    /// A fixed period for the `sampled` events, instead of a frequency.
    pub period: Option<u64>,
    #[serde(rename = "interval_ns", with = "in_nanos")]
    pub interval: Duration,
    /// The entries of the vendor's event tables that were requested, or have a similar name.
    pub vendor_events: Vec<VendorEvent>,
    /// The functions whose calls are counted, each as `[MODULE:]GLOB`.
    pub calls: Vec<String>,
    #[serde(rename = "most_functions")]
    pub max_functions: u32,
    pub multiple_runs: bool,
    /// With waits: watch the wake-ups of the whole node, even for a target on threads.
    pub all_wakeups: bool,
}

impl Default for Collection {
    fn default() -> Self {
        Self {
            collectors: vec![Collector::Hotspots],
            sampled: Vec::new(),
            counted: Vec::new(),
            period: None,
            interval: Duration::from_secs(1),
            vendor_events: Vec::new(),
            calls: Vec::new(),
            max_functions: 50,
            multiple_runs: false,
            all_wakeups: false,
        }
    }
}

impl Collection {
    pub fn has(&self, collector: Collector) -> bool {
        self.collectors.contains(&collector)
    }

    /// False if events are only counted.
    pub fn takes_samples(&self) -> bool {
        !self.sampled.is_empty() || Collector::SAMPLING.iter().any(|collector| self.has(*collector))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VendorEvent {
    pub name: String,
    /// `cpu` stands for every core PMU, and `a|b` for the first of them that a node has.
    pub pmu: String,
    pub terms: Vec<(String, u64)>,
    /// The name of the event table's file.
    pub table: String,
    /// The entry only refers to an architectural event, which none of the given tables defines.
    #[serde(default)]
    pub is_uncoded: bool,
    /// A filter register that the event needs, and for which the table has no value.
    pub unset_filter: Option<String>,
    /// What one count stands for, such as `64Bytes`.
    pub scale: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventMethod {
    #[default]
    Sampled,
    Counted,
    Calls,
}

impl EventMethod {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// One event on one PMU of one node, or why the node cannot measure it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EventInfo {
    /// The event's name or, for call counts, the function's.
    pub name: String,
    pub method: EventMethod,
    /// The event as the user wrote it. `None` if a collector chose it.
    pub asked: Option<String>,
    pub collector: Option<Collector>,
    pub pmu: Option<String>,
    /// The CPUs that have the PMU, if not all do.
    pub cpus: Vec<u16>,
    pub encoding: Option<String>,
    /// For call counts, the binary that contains the function.
    pub module: Option<String>,
    pub is_in_ns: bool,
    pub period: Option<u64>,
    pub frequency_hz: Option<u32>,
    /// Events of the same group are scheduled on the PMU together.
    pub group: Option<u32>,
    /// The run that measures the event under `--multiple-runs`, from zero.
    pub run: u32,
    pub flops_per_count: Option<u32>,
    pub caveats: Vec<String>,
    pub absence: Option<Problem>,
}

/// The outcome of one `doctor` check on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DoctorCheck {
    pub check: String,
    pub works: bool,
    /// What was found, or why it does not work.
    pub detail: String,
    /// The smallest change that would make the check pass.
    pub fix: Option<String>,
}

/// The check without which nothing can be recorded.
pub const BASIC_CHECK: &str = "hotspots";

/// Splits `MODULE:GLOB` or `GLOB`. Neither `::` nor the colon in `region at a.c:7` is a separator.
pub fn split_call_pattern(pattern: &str) -> (Option<&str>, &str) {
    let is_region = |start: &str| start.contains(" at ") && !start.contains('/');
    match pattern.split_once(':') {
        Some((module, glob)) if !glob.starts_with(':') && !is_region(module) => {
            (Some(module), glob)
        }
        _ => (None, pattern),
    }
}

/// One message for each distinct reason why events cannot be measured.
pub fn absence_messages<'a>(events: impl IntoIterator<Item = &'a EventInfo>) -> Vec<String> {
    let absent = events.into_iter().filter_map(|event| event.absence.as_ref().zip(Some(event)));
    let absences = absent.map(|(problem, event)| (&problem.message, &event.name));
    let line =
        |(reason, names)| format!("cannot measure {}: {reason}", join_first(&distinct(names), 6));
    group_by_key(absences).into_iter().map(line).collect()
}
