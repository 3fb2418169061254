//! The tables of format 1. Each also has a leading `recording` column. `docs/reference/tables.md` says what
//! each column means.
//!
//! Columns may be added, but never renamed, retyped or removed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use fleetprof_core::batch::KERNEL_MODULE;
use fleetprof_core::collection::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};
use serde::Serialize;

use crate::column::{Column, Text};

/// Events whose samples are intervals: the time is the start, and the weight is the length.
pub const WAIT_EVENTS: [&str; 2] = [OFF_CPU, RUN_QUEUE];

/// The values of an event's `status`.
pub const MEASURED: &str = "measured";
pub const ABSENT: &str = "absent";
pub const NEVER_RAN: &str = "never ran";

/// A caveat of an event, under `--multiple-runs`.
pub const CUT_SHORT: &str =
    "its run failed or was stopped, so it does not compare with those of other runs";

/// The `reason` of a stack dump's node whose agent left with the job's last rank there.
pub const NO_RANKS_LEFT: &str = "its ranks have all exited";

/// The `kind` of a metric whose value is a counter's increase.
pub const INCREASE: &str = "increase";

/// The values of a sample's `wait`.
pub const WAIT_KINDS: [&str; 6] = ["lock", "io", "sleep", "other", "unknown", "gil"];

pub trait Table: Sized + Send + 'static {
    const NAME: &str;

    /// A result may be older than the table, which then reads as empty.
    const OPTIONAL: bool;

    /// Each column's name, values, and whether it may hold nulls.
    fn to_columns(rows: &[Self]) -> Vec<(&'static str, ArrayRef, bool)>;

    /// A column that an older file lacks reads as its default.
    fn from_batch(batch: &RecordBatch) -> Result<Vec<Self>>;
}

macro_rules! tables {
    ($($name:literal, optional: $optional:literal => $row:ident { $($column:ident: $type:ty,)* })*) => {
        pub const NAMES: &[&str] = &[$($name),*];
        pub(crate) const ARE_OPTIONAL: &[bool] = &[$($optional),*];

        $(
            #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
            pub struct $row {
                $(pub $column: $type,)*
            }

            impl Table for $row {
                const NAME: &str = $name;
                const OPTIONAL: bool = $optional;

                fn to_columns(rows: &[Self]) -> Vec<(&'static str, ArrayRef, bool)> {
                    vec![$((
                        stringify!($column),
                        <$type>::build(rows.iter().map(|row| &row.$column)),
                        <$type>::NULLABLE,
                    )),*]
                }

                fn from_batch(batch: &RecordBatch) -> Result<Vec<Self>> {
                    let mut rows = vec![Self::default(); batch.num_rows()];
                    $(if let Some(array) = batch.column_by_name(stringify!($column)) {
                        for (index, row) in rows.iter_mut().enumerate() {
                            row.$column = Column::read(array, index)
                                .context(concat!("its ", stringify!($column), " column has the wrong type"))?;
                        }
                    })*
                    Ok(rows)
                }
            }
        )*
    };
}

tables! {
    "recordings", optional: false => RecordingRow {
        schedule: Option<Text>,
        start_ns: i64,
        end_ns: i64,
        state: Text,
        covered_node_ns: i64,
    }
    "samples", optional: false => SampleRow {
        node: Text,
        time_ns: i64,
        pid: i64,
        tid: i64,
        cpu: i64,
        process: Option<Text>,
        thread: Option<Text>,
        rank: Option<i64>,
        container: Option<Text>,
        pod: Option<Text>,
        event: Text,
        weight: i64,
        stack_id: i64,
        function: Text,
        module: Text,
        outer_function: Text,
        wait: Option<Text>,
        running_threads: Option<i64>,
        frame: Option<Text>,
        frame_region_id: Option<i64>,
        task: Option<Text>,
        task_domain: Option<Text>,
    }
    "stacks", optional: false => StackRow {
        stack_id: i64,
        functions: Vec<Text>,
        frame_ids: Vec<i64>,
        status: Text,
        unfolded_functions: Option<Vec<Text>>,
        unfolded_frame_ids: Option<Vec<i64>>,
    }
    "frames", optional: false => FrameRow {
        frame_id: i64,
        function: Text,
        module: Text,
        build_id: Option<Text>,
        file_offset: i64,
        file: Option<Text>,
        line: Option<i64>,
        inlined: bool,
        runtime: Option<Text>,
        symbol: Option<Text>,
    }
    "nodes", optional: false => NodeRow {
        node: Text,
        node_index: i64,
        status: Text,
        reason: Option<Text>,
        host: Option<Text>,
        labels: BTreeMap<String, String>,
        cpu_model: Option<Text>,
        cpus: Option<i64>,
        kernel: Option<Text>,
        kernel_visible: Option<bool>,
        frequency_hz: Option<i64>,
        clock_offset_ns: Option<i64>,
        clock_error_ns: Option<i64>,
        covered_ns: i64,
        samples: i64,
        lost_samples: i64,
        lost_sideband: i64,
        throttles: i64,
        truncated_samples: i64,
        broken_samples: i64,
        unnamed_samples: i64,
        wire_bytes: i64,
        agent_cpu_ns: i64,
        exit_code: Option<i64>,
        warnings: Vec<Text>,
        stacks: Text,
        doubtful_samples: i64,
        suggested_stack_bytes: Option<i64>,
        lost_samples_by_cpu: Vec<i64>,
        sampled_cpu_ns: i64,
        counted_cpu_ns: Option<i64>,
        exited_threads: i64,
        stackless_samples: i64,
        lost_switches: i64,
        thinned_waits: i64,
        resumed_ns: Option<i64>,
        paused_samples: i64,
        unsure_samples: i64,
        marker_calls: i64,
        lost_marker_calls: i64,
        job_size: Option<i64>,
        thinned_samples: i64,
        allowed_cpus: Option<i64>,
        python_samples: i64,
        unread_python_samples: i64,
        polled_waits: i64,
    }
    "windows", optional: false => WindowRow {
        node: Text,
        rank: Option<i64>,
        start_ns: i64,
        end_ns: i64,
        gated: bool,
    }
    "counters", optional: true => CounterRow {
        node: Text,
        rank: Option<i64>,
        event: Text,
        start_ns: i64,
        end_ns: i64,
        value: i64,
        enabled_ns: i64,
        running_ns: i64,
        pmu: Option<Text>,
    }
    "events", optional: true => EventRow {
        node: Text,
        event: Text,
        method: Text,
        collector: Option<Text>,
        status: Text,
        reason: Option<Text>,
        unit: Text,
        total: Option<i64>,
        enabled_ns: Option<i64>,
        running_ns: Option<i64>,
        pmu: Option<Text>,
        cpus: Vec<i64>,
        encoding: Option<Text>,
        module: Option<Text>,
        period: Option<i64>,
        frequency_hz: Option<i64>,
        group_id: Option<i64>,
        run: i64,
        flops_per_count: Option<i64>,
        caveats: Vec<Text>,
    }
    "concurrency", optional: true => ConcurrencyRow {
        node: Text,
        pid: Option<i64>,
        process: Option<Text>,
        start_ns: i64,
        end_ns: i64,
        threads: i64,
        duration_ns: i64,
    }
    "calls", optional: true => CallRow {
        node: Text,
        rank: Option<i64>,
        function: Text,
        module: Text,
        start_ns: i64,
        end_ns: i64,
        calls: i64,
    }
    "regions", optional: true => RegionRow {
        node: Option<Text>,
        pid: Option<i64>,
        tid: Option<i64>,
        kind: Text,
        name: Text,
        start_ns: i64,
        end_ns: i64,
        domain: Option<Text>,
        region_id: Option<i64>,
        counted: Option<bool>,
    }
    "region_times", optional: true => RegionTimeRow {
        node: Text,
        kind: Text,
        domain: Option<Text>,
        name: Text,
        min_ns: i64,
        max_ns: i64,
        count: i64,
        total_ns: i64,
    }
    "absences", optional: true => AbsenceRow {
        node: Text,
        start_ns: i64,
        end_ns: i64,
    }
    "metrics", optional: true => MetricRow {
        node: Text,
        rank: Option<i64>,
        pid: Option<i64>,
        metric: Text,
        subject: Option<Text>,
        start_ns: i64,
        end_ns: i64,
        kind: Text,
        value: Option<i64>,
        text: Option<Text>,
    }

    "threads", optional: true => ThreadRow {
        node: Text,
        pid: i64,
        tid: i64,
        parent_pid: Option<i64>,
        start_ns: i64,
        end_ns: i64,
        state: Text,
        wakeups: i64,
        system_call: Option<Text>,
        file: Option<Text>,
        awaited_tid: Option<i64>,
        timeout_ns: Option<i64>,
        loop_kind: Option<Text>,
    }
}

impl NodeRow {
    /// The rows that came from perf events, and which the counts of losses and stacks are about.
    pub fn perf_samples(&self) -> i64 {
        self.samples - self.polled_waits
    }

    /// Unsampled time has no stack, and neither do some waits.
    pub fn samples_with_stacks(&self) -> i64 {
        self.perf_samples() - self.stackless_samples
    }

    /// The weight of one sample of CPU time.
    pub fn period_ns(&self) -> i64 {
        1_000_000_000 / self.frequency_hz.unwrap_or(1000).clamp(1, 1_000_000_000)
    }

    /// The share of whole stacks, rounded down to 0.001 so that 100% means all. DWARF mode only.
    pub fn whole_stack_share(&self) -> Option<f64> {
        let with_stacks = self.samples_with_stacks();
        let whole =
            with_stacks - self.truncated_samples - self.broken_samples - self.doubtful_samples;
        (with_stacks > 0 && &*self.stacks == "dwarf")
            .then(|| (whole * 1000 / with_stacks) as f64 / 1000.0)
    }
}

impl FrameRow {
    pub fn is_in_kernel(&self) -> bool {
        &*self.module == KERNEL_MODULE
    }

    /// Whether the frame's time goes to its caller by default. A JIT's inlined methods keep their
    /// own, because what it inlines changes from one second to the next.
    pub fn counts_for_caller(&self) -> bool {
        self.inlined && self.runtime.is_none()
    }

    /// `FILE:LINE` without the folder, which differs between builds. A source file that is a module
    /// keeps the folders of that name.
    pub fn short_position(&self) -> Option<String> {
        let (path, line) = self.file.as_deref().zip(self.line)?;
        let is_module = self.runtime.is_some() && path.ends_with(&*self.module);
        let name = if is_module { &*self.module } else { path.rsplit('/').next()? };
        Some(format!("{name}:{line}"))
    }
}

/// Code without a symbol is named `MODULE+0xOFFSET`.
pub fn is_unsymbolized(function: &str, module: &str) -> bool {
    function.strip_prefix(module).is_some_and(|rest| rest.starts_with("+0x"))
}

/// Whether the weights of an event's samples are nanoseconds, rather than counts.
pub fn is_time(event: &str, rows: &[EventRow]) -> bool {
    event == CPU_CLOCK
        || WAIT_EVENTS.contains(&event)
        || rows.iter().any(|row| &*row.event == event && &*row.unit == "ns")
}

impl EventRow {
    pub fn is_sampled(&self) -> bool {
        &*self.method == "sampled"
    }

    /// Whether this is the event of waits that were polled, and not traced.
    pub fn is_polled_wait(&self) -> bool {
        WAIT_EVENTS.contains(&&*self.event) && self.collector.as_deref() == Some("hotspots")
    }

    pub fn is_measured(&self) -> bool {
        &*self.status == MEASURED
    }

    /// The share of the target's time for which the event was on the PMU, from 0 to 1.
    pub fn share_measured(&self) -> Option<f64> {
        let (enabled, running) = self.enabled_ns.zip(self.running_ns)?;
        Some(share_measured(enabled, running))
    }
}

/// Rounds shares above 0.999 to 1, because the two times may come from different events.
pub fn share_measured(enabled_ns: i64, running_ns: i64) -> f64 {
    let share = running_ns as f64 / enabled_ns as f64;
    if enabled_ns == 0 || share > 0.999 { 1.0 } else { share }
}
