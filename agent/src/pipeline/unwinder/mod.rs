//! The unwinder thread, which turns rounds of records into sealed batches.

mod limits;
mod unfollowed;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fleetprof_core::batch::{Batch, BatchStats, MAX_SEGMENT_BATCHES, MAX_SEGMENT_ENTRIES, Pid};
use fleetprof_core::clock::node_now;
use fleetprof_core::time::{NodeTime, Span, push_merged};
use fleetprof_shared::protocol::messages::ProcessInfo;
use fleetprof_stacks::{ProcessSummary, Record, RecordKind, StackScope};

use self::limits::{BatchCost, Retention};
use self::unfollowed::UnfollowedTime;
use super::handle::{PipelineHandle, TargetEvent};
use super::queue::{Round, RoundReceiver};
use crate::collect::Pace;
use crate::collect::markers::LiveStackBuilder;
use crate::collect::metrics::{Metrics, shows_traffic};
use crate::collect::polled_waits::PolledWaits;
use crate::collect::switches::ContextSwitchHandler;
use crate::host::LiveHost;
use crate::host::machine::CpuMeter;
use crate::perf::RecordSorter;
use crate::spool::{SealError, Sealer, Spool};

pub use self::limits::DataBudget;

/// Rounds are up to 240 ms apart, so a batch is sealed at least once a second.
const SEAL_INTERVAL: Duration = Duration::from_millis(750);
const MAX_BATCH_SAMPLES: usize = 100_000;

/// How often the process list for `status` is refreshed.
const PROCESS_LIST_INTERVAL: Duration = Duration::from_millis(100);

/// A long recording may see any number of processes, each with its own warning.
const MAX_WARNINGS: usize = 20;

/// What a recording collects besides the samples of its events.
#[derive(Default)]
pub struct Collectors {
    pub switches: Option<ContextSwitchHandler>,
    pub polled_waits: Option<PolledWaits>,
    pub metrics: Option<Metrics>,
}

/// Dropping this marks the pipeline as all sealed, so the owner can first act on [`Self::alive`].
pub struct UnwinderThread {
    handle: Arc<PipelineHandle>,
    spool: Arc<Spool>,
    host: Rc<LiveHost>,
    sorter: RecordSorter,
    stacks: LiveStackBuilder,
    switches: Option<ContextSwitchHandler>,
    polled_waits: Option<PolledWaits>,
    metrics: Option<Metrics>,
    sealer: Sealer,
    /// `None` under `--keep-last`, where the data limit bounds the retained batches instead.
    budget: Option<DataBudget>,
    retention: Option<Retention>,
    is_full: bool,
    /// What the rounds have brought for the next batch, apart from records.
    pending: Round,
    /// The samples that have arrived since the last batch.
    thinnable_rows: usize,
    unfollowed: UnfollowedTime,
    warnings_given: BTreeSet<String>,
    sealed_at: NodeTime,
    listed_at: NodeTime,
    cpu: CpuMeter,
}

impl UnwinderThread {
    pub fn new(
        handle: Arc<PipelineHandle>,
        spool: Arc<Spool>,
        incarnation: u32,
        scope: StackScope,
        Collectors { switches, polled_waits, metrics }: Collectors,
        budget: DataBudget,
        keep_last: Option<Duration>,
    ) -> Self {
        let host = Rc::new(LiveHost::new(&scope.origin));
        Self {
            retention: keep_last.map(|keep| Retention::new(keep, &handle)),
            handle,
            spool,
            sorter: RecordSorter::default(),
            stacks: LiveStackBuilder::new(scope, host.clone(), Default::default()),
            host,
            switches,
            polled_waits,
            metrics,
            sealer: Sealer::new(incarnation),
            budget: keep_last.is_none().then_some(budget),
            is_full: false,
            pending: Round { one_in: 1, ..Round::default() },
            thinnable_rows: 0,
            unfollowed: UnfollowedTime::default(),
            warnings_given: BTreeSet::new(),
            sealed_at: node_now(),
            listed_at: NodeTime::default(),
            cpu: CpuMeter::default(),
        }
    }

    /// Returns once the ring reader has ended and the last batch is in the spool.
    pub fn run(&mut self, rounds: RoundReceiver) {
        for round in rounds.into_rounds() {
            self.add_round(round);
            if self.is_due(self.pending.stats.until) {
                self.seal(None);
                self.handle.status_mut().sealed_until = self.sealed_at;
                self.apply_retention();
            }
        }
        self.metrics.iter_mut().for_each(Metrics::stop);
        self.polled_waits.iter_mut().for_each(PolledWaits::stop);
        self.apply_until(NodeTime::NEVER);
        self.stacks.finish();
        self.seal(self.handle.control().last_rank_exit);
        self.sealer.close(&self.spool);
    }

    /// The target's processes that no record has shown to exit, each with a time when it was alive.
    pub fn alive(&self) -> impl Iterator<Item = (Pid, NodeTime)> {
        self.stacks.alive()
    }

    fn is_due(&self, until: NodeTime) -> bool {
        let (seal_by, waiting) = (self.handle.control().seal_by, self.stacks.pending_samples());
        let for_budget = self.budget.as_ref().map_or(Duration::ZERO, |budget| budget.seal_interval);
        until.since(self.sealed_at) >= SEAL_INTERVAL.max(for_budget)
            || waiting >= MAX_BATCH_SAMPLES
            || self.stacks.dictionary_entries() > MAX_SEGMENT_ENTRIES
            || self.budget.as_ref().is_some_and(|budget| budget.needs_early_seal(waiting))
            || (self.sealed_at < seal_by && seal_by <= until)
    }

    fn add_round(&mut self, round: Round) {
        let until = round.stats.until;
        let pace = Pace { is_sampling: round.is_sampling, one_in: round.one_in };
        self.polled_waits.iter_mut().for_each(|waits| waits.begin_round(pace));
        self.stacks.itt.add(round.itt_events);
        let is_sample = |record: &&Record| matches!(record.kind, RecordKind::Sample(_));
        self.thinnable_rows += round.records.iter().filter(is_sample).count();
        self.sorter.add(round.records);
        self.stacks.begin_round(self.sorter.upcoming(), round.prefetched, round.gap_end);
        if !round.unfollowed.is_empty() {
            // The kernel writes an exit record when it removes a process's events. Apply that first,
            // and then mark the process as alive again.
            self.apply_until(until);
            round.unfollowed.iter().for_each(|process| self.stacks.note_unfollowed(process));
        }
        self.stacks.add_running(&round.found);
        self.apply_until(until);
        self.unfollowed.add(&round.unsampled, &round.stats);
        self.pending.unsampled.extend(round.unsampled);
        // Unsampled time waits until the records of its span have been applied.
        for unsampled in self.pending.unsampled.extract_if(.., |time| time.span.end <= until) {
            self.stacks.add_unsampled(&unsampled, round.one_in);
        }
        self.stacks.check_presence(until);
        self.handle.set_urgent(self.stacks.is_urgent());
        if let Some(switches) = &mut self.switches {
            switches.advance_to(until, &mut self.stacks);
            if !round.found.is_empty() {
                switches.resync(self.sorter.upcoming(), &mut self.stacks, false);
            }
        }
        if let Some(waits) = &mut self.polled_waits {
            waits.end_round(until, !round.found.is_empty(), &mut self.stacks);
        }
        let instrumented = self.stacks.take_instrumented();
        self.handle.post(instrumented.into_iter().map(TargetEvent::Instrumented));
        if until.since(self.listed_at) >= PROCESS_LIST_INTERVAL {
            if self.switches.is_some() {
                self.stacks.read_allowed_cpus();
            }
            let processes = self.stacks.process_summaries();
            self.metrics.iter().for_each(|metrics| metrics.set_processes(&processes));
            let processes = processes.into_iter().map(process_info).collect();
            (self.handle.status_mut().processes, self.listed_at) = (processes, until);
        }
        self.metrics.iter_mut().for_each(|metrics| metrics.set_pace(pace));
        let lost = round.stats.losses.iter().filter(|(loss, _)| loss.counts_samples());
        self.handle.status_mut().lost_samples += lost.map(|(_, count)| count).sum::<u64>();
        round.standby.into_iter().for_each(|span| push_merged(&mut self.pending.standby, span));
        self.pending.readings.extend(round.readings);
        self.pending.throttled.extend(round.throttled);
        self.pending.stats.merge(round.stats);
        self.pending.one_in = round.one_in;
    }

    fn apply_until(&mut self, horizon: NodeTime) {
        while let Some(record) = self.sorter.next_until(horizon) {
            self.apply_readings(record.time);
            let waits = self.polled_waits.as_mut();
            let followed = waits.and_then(|waits| waits.before(&record, &mut self.stacks));
            match &mut self.switches {
                Some(switches) => switches.apply(record, self.sorter.upcoming(), &mut self.stacks),
                None => self.stacks.apply(record, 0),
            }
            if let Some((waits, followed)) = self.polled_waits.as_mut().zip(followed) {
                waits.after(followed, &mut self.stacks);
            }
        }
        self.apply_readings(horizon);
    }

    /// Applies what does not come through the rings.
    fn apply_readings(&mut self, horizon: NodeTime) {
        self.polled_waits.iter_mut().for_each(|waits| waits.apply_until(horizon, &mut self.stacks));
        self.stacks.itt.replay_until(horizon);
    }

    fn apply_retention(&mut self) {
        let Some(retention) = &mut self.retention else { return };
        let key = self.sealer.next_key();
        retention.evict(&self.handle, &self.spool, key, self.sealed_at);
        if retention.is_segment_due(self.sealed_at) && key.sequence > 0 {
            self.start_segment();
            self.warnings_given.clear();
            self.stacks.itt.reset_row_limit();
        }
    }

    fn start_segment(&mut self) {
        self.stacks.start_segment();
        self.sealer.start_segment();
    }

    fn seal(&mut self, last_rank_exit: Option<NodeTime>) {
        let Round { stats, readings, throttled, standby, .. } = &mut self.pending;
        self.sealed_at = stats.until;
        self.switches.iter_mut().for_each(|switches| switches.flush(&mut self.stacks));
        let polled_rows =
            self.polled_waits.as_mut().map_or(0, |waits| waits.flush(&mut self.stacks));
        let mut batch = self.stacks.take_batch(stats);
        self.switches.iter_mut().for_each(|switches| switches.add_to(&mut batch, stats));
        batch.last_rank_exit = last_rank_exit;
        batch.target.unfollowed_ns = self.unfollowed.take_ns();
        batch.readings = std::mem::take(readings);
        batch.throttled = std::mem::take(throttled);
        batch.markers.pauses.standby = std::mem::take(standby);
        stats.warnings.extend(self.unfollowed.report(&self.handle));
        // The warning goes with a batch that has thinned samples, and so never after the last.
        stats.warnings.extend(self.budget.as_ref().and_then(DataBudget::warning));
        let given = &mut self.warnings_given;
        stats.warnings.retain(|text| given.len() < MAX_WARNINGS && given.insert(text.clone()));
        if batch.samples.is_empty()
            && batch.readings.is_empty()
            && batch.concurrency.is_empty()
            && batch.late_symbols.is_empty()
            && batch.arrivals.is_empty()
            && batch.target == Default::default()
            && batch.last_rank_exit.is_none()
            && batch.markers == Default::default()
            && stats.covered.is_empty()
            && stats.losses.is_empty()
            && stats.warnings.is_empty()
        {
            return;
        }
        stats.agent_cpu_ns += self.cpu.since_last_ns() + self.host.polling.take_cpu_ns();
        stats.agent_cpu_ns += self.polled_waits.as_ref().map_or(0, PolledWaits::take_cpu_ns);
        self.polled_waits
            .iter_mut()
            .for_each(|waits| batch.thread_states.append(&mut waits.long_waits));
        if let Some(metrics) = &self.metrics {
            metrics.add_to(&mut batch, stats);
            let traffic = batch.metrics.iter().rfind(|reading| shows_traffic(reading));
            let mut status = self.handle.status_mut();
            status.traffic_at =
                traffic.map(|reading| reading.span.end).or(status.traffic_at).or(Some(stats.until));
        }
        let next = BatchStats { until: stats.until, ..BatchStats::default() };
        batch.stats = std::mem::replace(stats, next);
        if !self.is_full {
            self.store(batch, polled_rows);
        }
    }

    /// Polled waits are left out of the status, whose count shows whether the target runs.
    fn store(&mut self, batch: Batch, polled_rows: usize) {
        let (samples, files) =
            (batch.samples.len() - polled_rows, self.stacks.take_referenced_files());
        self.spool.offers.add(self.sealer.next_key(), &batch.modules, files);
        let length = |span: &Span<NodeTime>| span.end.since(span.start);
        let covered: Duration = batch.stats.covered.iter().map(length).sum();
        let cost = BatchCost {
            bytes: 0,
            rows: batch.samples.len() + batch.markers.regions.len(),
            thinnable_rows: std::mem::take(&mut self.thinnable_rows) + polled_rows,
            sampled_for: covered.max(batch.markers.pauses.standby.iter().map(length).sum()),
            age: self.handle.control().time_since_start(),
            one_in: self.pending.one_in,
        };
        let max_bytes = self.budget.as_ref().map_or(u64::MAX, DataBudget::bytes_left);
        match self.sealer.seal(&self.spool, batch, max_bytes) {
            Ok(bytes) => self.note_stored(samples, BatchCost { bytes, ..cost }),
            Err(SealError::Lost(error)) => {
                self.handle.mark_incomplete(format!("{error:#}"));
                self.retention.iter_mut().for_each(|kept| kept.last_gap = Some(self.sealed_at));
                self.handle.status_mut().lost_samples += samples as u64;
                self.stacks.start_segment();
            }
            Err(SealError::TooLarge) => {
                self.is_full = true;
                self.budget.iter().for_each(|budget| self.handle.halt(&budget.reason_to_stop()));
            }
        }
    }

    fn note_stored(&mut self, samples: usize, cost: BatchCost) {
        if let Some(budget) = &mut self.budget {
            budget.spend(cost, self.handle.control().sampling_left());
            self.handle.set_thinning(budget.one_in);
        }
        if self.sealer.next_key().sequence == MAX_SEGMENT_BATCHES
            || self.stacks.dictionary_entries() > MAX_SEGMENT_ENTRIES
        {
            self.start_segment();
        }
        let samples = samples.saturating_sub(self.stacks.take_unfollowed_rows());
        self.handle.status_mut().samples += samples as u64;
    }
}

fn process_info(ProcessSummary { pid, name, threads, rank }: ProcessSummary) -> ProcessInfo {
    ProcessInfo { pid: pid.0, name, threads, rank }
}

/// However the thread ends, the coordinator must not be left waiting for the last batch.
impl Drop for UnwinderThread {
    fn drop(&mut self) {
        self.handle.finish();
    }
}
