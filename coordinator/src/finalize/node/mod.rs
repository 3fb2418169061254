//! Replays one node's batches: converts them to fleet time, clips them to the windows, and counts.

mod rows;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use fleetprof_core::batch::{Batch, BatchKey, Markers, TIME_ROUNDING};
use fleetprof_core::clock::ClockMap;
use fleetprof_core::collection::{Collector, OFF_CPU};
use fleetprof_core::plan::StackMode;
use fleetprof_core::time::{Span, clip, push_merged};
use fleetprof_results::Text;
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::protocol::messages::Armed;
use rustc_hash::FxHashMap;

use super::coverage::{Coverage, FleetSpan, PlannedWindows, total_ns};
use super::markers::NodeMarkers;
use super::metrics::write_metrics;
use super::presence::RankPresence;
use super::readings::NodeReadings;
use super::segment::{SegmentIds, WeightKind};
use super::tables::StreamingTables;
use super::thread_states::write_thread_states;
use super::totals::NodeTotals;
use crate::store::raw_log::{NodeOutcome, NodeRecord, SelectedNode};

/// A record that reached its ring very late may be this much older than its batch.
const MAX_RECORD_DELAY: Duration = Duration::from_secs(10);

/// The kernel throttles for part of each tick, so spans closer than this are merged.
const THROTTLE_GAP: Duration = Duration::from_millis(250);

/// Beyond this backlog, times are extrapolated from the last sync point, with a wider error bound.
const MAX_WAITING_ROWS: usize = 4_000_000;

#[derive(Default)]
pub struct NodeReplay {
    index: usize,
    /// The counts so far. [`Self::row`] fills in the other columns.
    pub totals: NodeTotals,
    pub readings: NodeReadings,
    pub markers: NodeMarkers,
    pub presence: RankPresence,
    armed: Option<Armed>,
    outcome: NodeOutcome,
    clock: Option<ClockMap>,
    /// Batches that end after the last sync point, so their fleet times could still change.
    waiting: VecDeque<(BatchKey, Batch)>,
    waiting_rows: usize,
    segment: SegmentIds,
    covered: Coverage,
    throttled: Vec<FleetSpan>,
    absences: Vec<FleetSpan>,
    damage: Option<String>,
    /// The log ends before the recording did.
    pub is_cut_short: bool,
}

impl NodeReplay {
    pub fn new((index, node_count): (usize, usize), node: SelectedNode, stacks: StackMode) -> Self {
        let name = Text::from(node.name.as_str());
        let text = |text: String| (!text.is_empty()).then(|| text.into());
        let readings = NodeReadings::new(name.clone());
        let markers = NodeMarkers::new(name.clone(), (index, node_count));
        let mut this = Self { index, readings, markers, ..Self::default() };
        this.totals.row = NodeRow {
            node: name,
            node_index: index as i64,
            host: text(node.facts.host),
            labels: node.labels,
            cpu_model: text(node.facts.cpu_model),
            cpus: Some(node.facts.cpus.into()).filter(|count| *count > 0),
            kernel: text(node.facts.kernel),
            stacks: stacks.name().into(),
            ..NodeRow::default()
        };
        this
    }

    /// Applies a log record. Of a batch it counts only the size, and [`Self::queue_batch`] does the rest.
    pub fn apply(&mut self, record: &NodeRecord) {
        match record {
            NodeRecord::Armed(armed) => {
                let has_rebooted =
                    self.armed.as_ref().is_some_and(|old| old.boot_id != armed.boot_id);
                self.clock.take_if(|_| has_rebooted);
                (self.armed, self.readings.events) = (Some(armed.clone()), armed.events.clone());
                self.totals.polls_waits = armed.events.iter().any(|event| {
                    event.name == OFF_CPU && event.collector == Some(Collector::Hotspots)
                });
            }
            NodeRecord::SyncPoint(sync_point) => {
                self.clock.get_or_insert_with(|| ClockMap::new(*sync_point)).push(*sync_point);
                self.presence.note_sync_point(sync_point.fleet);
            }
            NodeRecord::Outcome(outcome) => {
                self.presence.note_all_stored(self.outcome.all_stored, outcome.all_stored);
                self.outcome = outcome.clone();
            }
            NodeRecord::Batch { bytes, .. } => self.totals.row.wire_bytes += bytes.len() as i64,
        }
    }

    pub fn queue_batch(&mut self, key: BatchKey, batch: Result<Batch>) {
        match batch.and_then(|batch| batch.check_times().map(|()| batch)) {
            Ok(batch) => {
                self.waiting_rows += batch.size_in_samples();
                self.waiting.push_back((key, batch));
            }
            Err(error) => self.note_damage(&error),
        }
    }

    /// Writes the batches whose fleet times are final, or all of them if `at_end`.
    pub fn write_batches(
        &mut self,
        at_end: bool,
        planned: &PlannedWindows,
        tables: &mut StreamingTables,
    ) -> Result<()> {
        let Some(mut clock) = self.clock.take() else {
            while let Some((_, batch)) = self.next_waiting(|_| at_end) {
                self.count_lost_batch(&batch, &anyhow!("its clock was never measured"));
            }
            return Ok(());
        };
        let final_until = clock.last().node;
        while let Some((key, mut batch)) =
            self.next_waiting(|batch| at_end || batch.stats.until <= final_until)
        {
            let agent = (self.index, key.incarnation);
            self.presence.add(&batch, &clock, |id| tables.check_launcher(agent, id));
            // A launcher's counters are inherited by all its ranks, so they have no single rank.
            for reading in &mut batch.readings {
                reading.rank.take_if(|rank| self.presence.launcher_ranks.contains(rank));
            }
            if clock.to_fleet(batch.stats.until) < planned.horizon {
                // The batch is needed only for the dictionary entries that later batches use.
                let extended = self.segment.extend(agent, key, &batch, tables, &mut self.totals);
                extended.unwrap_or_else(|error| self.note_damage(&error));
                continue;
            }
            self.totals.add_batch(&batch);
            for span in &batch.target.absences {
                push_merged(&mut self.absences, clock.span_to_fleet(*span));
            }
            for span in &batch.throttled {
                let Span { start, end } = clock.span_to_fleet(*span);
                let previous = self.throttled.last().filter(|last| start < last.end + THROTTLE_GAP);
                let start = previous.map_or(start, |previous| previous.end);
                push_merged(&mut self.throttled, Span::new(start, end + TIME_ROUNDING));
            }
            self.readings.add(&batch, &clock, &planned.windows, tables)?;
            let extend = |()| self.segment.extend(agent, key, &batch, tables, &mut self.totals);
            match NodeMarkers::check(&batch).and_then(extend) {
                Ok(()) => {
                    self.covered.add(&batch, &clock, planned);
                    self.add_counted_cpu(&batch, &clock, planned);
                    self.totals.add_pauses(&batch.markers.pauses);
                    let regions = &mut tables.regions;
                    self.markers.add(key.incarnation, &batch.markers, &clock, planned, regions)?;
                    self.write_samples(&batch, &clock, tables);
                    let covered = (&clock, &planned.windows[..]);
                    write_metrics(&self.totals.row.node, &batch.metrics, covered, tables)?;
                    write_thread_states(
                        &self.totals.row.node,
                        &batch.thread_states,
                        covered,
                        tables,
                    )?;
                }
                Err(error) => self.count_lost_batch(&batch, &error),
            }
            clock.forget_before(batch.stats.until - MAX_RECORD_DELAY);
        }
        self.clock = Some(clock);
        Ok(())
    }

    fn next_waiting(&mut self, is_due: impl Fn(&Batch) -> bool) -> Option<(BatchKey, Batch)> {
        let are_too_many = self.waiting_rows > MAX_WAITING_ROWS;
        let next = self.waiting.pop_front_if(|(_, batch)| are_too_many || is_due(batch))?;
        self.waiting_rows -= next.1.size_in_samples();
        Some(next)
    }

    fn note_damage(&mut self, error: &Error) {
        self.damage.get_or_insert_with(|| format!("{error:#}"));
    }

    fn count_lost_batch(&mut self, batch: &Batch, cause: &Error) {
        self.note_damage(cause);
        self.totals.add_lost_batch(batch);
    }

    /// A reading that straddles a window's edge is prorated by time.
    fn add_counted_cpu(&mut self, batch: &Batch, clock: &ClockMap, planned: &PlannedWindows) {
        for (span, cpu_ns) in &batch.stats.counted_cpu {
            let span = clock.span_to_fleet(*span);
            let inside =
                total_ns(clip(&planned.windows, span)) as f64 / total_ns([span]).max(1) as f64;
            let total = self.totals.row.counted_cpu_ns.get_or_insert(0);
            *total = total.saturating_add((*cpu_ns as f64 * inside) as i64);
        }
    }

    fn write_samples(&mut self, batch: &Batch, clock: &ClockMap, tables: &mut StreamingTables) {
        // Rounding must not move a sample beyond the span that its batch reports.
        let latest = batch.stats.until - Duration::from_nanos(2);
        let (mut kept, mut to_fleet, mut window) =
            (Vec::with_capacity(batch.samples.len()), clock.converter(), Span::default());
        let (Markers { tags, labels, .. }, covered) = (&batch.markers, &mut self.covered);
        for (index, sample) in batch.samples.iter().enumerate() {
            let (time, tag) = (to_fleet(sample.time.min(latest)), tags.get(index));
            let is_resumed = tag.is_some_and(|tag| tag.is_resumed);
            if let WeightKind::Blocked | WeightKind::Queued = self.segment.weight_kind(sample) {
                let span = Span::new(time, time + Duration::from_nanos(sample.weight));
                let resumed = Vec::from_iter(clip(&covered.standby, span).filter(|_| is_resumed));
                resumed.iter().for_each(|part| covered.note_resumed(part.start));
                for part in resumed.into_iter().chain(clip(&covered.windows, span)) {
                    kept.push((sample, part.start, part.end.0 - part.start.0, None));
                }
                continue;
            }
            if !window.contains(time) {
                let next = covered.windows.partition_point(|window| window.end <= time);
                window = covered.windows.get(next).copied().unwrap_or_default();
            }
            if !window.contains(time) {
                if !is_resumed || !covered.standby.iter().any(|span| span.contains(time)) {
                    continue;
                }
                covered.note_resumed(time);
            }
            kept.push((sample, time, sample.weight as i64, tag));
        }
        let leaves: Vec<_> = kept.iter().map(|(sample, ..)| self.segment.leaf_of(sample)).collect();
        let mut rows = kept.into_iter().zip(tables.stacks.assign_stack_ids(&leaves));
        while rows.len() > 0 {
            let ((group, texts), mut origins) = (tables.current_group(), FxHashMap::default());
            let fitting = rows.by_ref().take(group.remaining_rows());
            for ((sample, time, weight, tag), stack_id) in fitting {
                let origin = origins.entry((sample.thread, sample.event, sample.running));
                let origin =
                    origin.or_insert_with(|| group.origin_index_of(self.segment.origin_of(sample)));
                group.push(*origin, time.0, sample.cpu, weight, stack_id);
                let regions = tag.and_then(|tag| self.markers.enclosing(*tag, labels, texts));
                if let Some(regions) = regions {
                    group.set_last_regions(regions);
                }
                if self.segment.weight_kind(sample) == WeightKind::CpuTime {
                    let sampled = &mut self.totals.row.sampled_cpu_ns;
                    *sampled = sampled.saturating_add(weight);
                }
            }
        }
    }
}
