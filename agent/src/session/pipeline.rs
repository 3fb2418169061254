//! The thread that turns rounds of records into sealed batches.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fleetprof_shared::batch::{Account, BatchKey, Loss, Reading, SEGMENT_BATCHES, SEGMENT_ENTRIES};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::{NodeTime, Span, push_merged};

use super::Session;
use super::retention::Retention;
use super::rounds::{Round, RoundReceiver};
use crate::activity::Activity;
use crate::machine::CpuMeter;
use crate::perf::Sorter;
use crate::stacks::{Scope, StackBuilder};
use crate::target::Family;

/// Rounds are up to 200 ms apart, so a batch is sealed at least once a second.
const SEAL_AFTER: Duration = Duration::from_millis(790);
const SEAL_AT_SAMPLES: usize = 100_000;

/// How often the list of processes for `status` is made.
const LIST_EVERY: Duration = Duration::from_millis(100);

/// A long recording may meet any number of processes, each with its own complaint.
const MOST_WARNINGS: usize = 20;

pub struct Pipeline {
    session: Arc<Session>,
    sorter: Sorter,
    stacks: StackBuilder,
    activity: Option<Activity>,
    readings: Vec<Reading>,
    throttled: Vec<Span<NodeTime>>,
    standby: Vec<Span<NodeTime>>,
    /// ITT calls in batches that the spool could not take.
    lost_calls: u64,
    warnings_given: BTreeSet<String>,
    account: Account,
    key: BatchKey,
    retention: Option<Retention>,
    sealed_at: NodeTime,
    listed_at: NodeTime,
    cpu: CpuMeter,
}

impl Pipeline {
    pub fn new(
        session: Arc<Session>,
        incarnation: u32,
        scope: Scope,
        activity: Option<Activity>,
    ) -> Self {
        Self {
            retention: session.keep_last.map(Retention::new),
            session,
            activity,
            readings: Vec::new(),
            throttled: Vec::new(),
            standby: Vec::new(),
            lost_calls: 0,
            warnings_given: BTreeSet::new(),
            sorter: Sorter::default(),
            stacks: StackBuilder::new(scope),
            account: Account::default(),
            key: BatchKey { incarnation, ..BatchKey::default() },
            sealed_at: node_now(),
            listed_at: NodeTime::default(),
            cpu: CpuMeter::default(),
        }
    }

    pub fn run(mut self, rounds: RoundReceiver) {
        for round in rounds {
            self.take(round);
            let (until, seal_by) = (self.account.until, self.session.state().seal_by);
            if until.since(self.sealed_at) >= SEAL_AFTER
                || self.stacks.waiting_samples() >= SEAL_AT_SAMPLES
                || (self.sealed_at < seal_by && seal_by <= until)
            {
                self.seal(None);
                self.session.state().sealed_until = until;
                self.turn_ring();
            }
        }
        self.apply_until(NodeTime::NEVER);
        self.stacks.finish();
        let vacated_at = self.session.state().vacated_at;
        self.seal(vacated_at);

        let Some(launched) = self.session.state().launched else { return };
        // The command may be yet to exec, or be a setuid program that the kernel stopped following.
        let command =
            (!self.session.state().progress.command.is_over()).then(|| (launched, node_now()));
        let survivors = Family::of(self.stacks.alive().chain(command));
        self.session.state().survivors = Some(survivors);
        self.session.end_survivors_if_asked();
    }

    fn take(&mut self, round: Round) {
        let Round { records, found, readings, throttled, catches, gap_end, account, .. } = round;
        self.stacks.programs.add(round.news);
        round.standby.into_iter().for_each(|span| push_merged(&mut self.standby, span));
        self.sorter.add(records);
        self.stacks.begin_round(self.sorter.upcoming(), catches, gap_end);
        found.iter().for_each(|pid| self.stacks.adopt(*pid));
        self.apply_until(account.until);
        if let Some(activity) = &mut self.activity {
            activity.advance_to(account.until, &mut self.stacks);
            if !found.is_empty() {
                activity.survey(self.sorter.upcoming(), &mut self.stacks, false);
            }
        }
        self.session.state().instrumented.extend(self.stacks.take_instrumented());
        self.readings.extend(readings);
        self.throttled.extend(throttled);
        if account.until.since(self.listed_at) >= LIST_EVERY {
            let processes = self.stacks.live_processes();
            (self.session.state().processes, self.listed_at) = (processes, account.until);
        }
        let lost = account.losses.iter().filter(|(loss, _)| loss.counts_samples());
        self.session.state().progress.lost_samples += lost.map(|(_, count)| count).sum::<u64>();
        self.account.absorb(account);
    }

    fn apply_until(&mut self, horizon: NodeTime) {
        while let Some(record) = self.sorter.next_until(horizon) {
            self.stacks.programs.replay_until(record.time);
            match &mut self.activity {
                Some(activity) => activity.apply(record, self.sorter.upcoming(), &mut self.stacks),
                None => self.stacks.apply(record, 0),
            }
        }
        self.stacks.programs.replay_until(horizon);
    }

    fn turn_ring(&mut self) {
        let Some(retention) = &mut self.retention else { return };
        if retention.turn(&self.session, self.key, self.sealed_at) && self.key.sequence > 0 {
            self.start_segment();
            self.warnings_given.clear();
            self.stacks.programs.allow_more_rows();
        }
    }

    fn start_segment(&mut self) {
        self.stacks.start_segment();
        self.key = BatchKey { segment: self.key.segment + 1, sequence: 0, ..self.key };
    }

    fn seal(&mut self, vacated_at: Option<NodeTime>) {
        self.sealed_at = self.account.until;
        self.activity.iter_mut().for_each(|activity| activity.settle(&mut self.stacks));
        let mut batch = self.stacks.take_batch(&mut self.account);
        self.activity
            .iter_mut()
            .for_each(|activity| activity.add_to(&mut batch, &mut self.account));
        batch.vacated_at = vacated_at;
        batch.readings = std::mem::take(&mut self.readings);
        batch.throttled = std::mem::take(&mut self.throttled);
        let gating = &mut batch.markers.gating;
        gating.standby = std::mem::take(&mut self.standby);
        gating.lost_calls = gating.lost_calls.saturating_add(std::mem::take(&mut self.lost_calls));
        let given = &mut self.warnings_given;
        self.account
            .warnings
            .retain(|text| given.len() < MOST_WARNINGS && given.insert(text.clone()));
        if batch.samples.is_empty()
            && batch.readings.is_empty()
            && batch.occupancies.is_empty()
            && batch.late_names.is_empty()
            && batch.arrivals.is_empty()
            && batch.vacated_at.is_none()
            && batch.markers == Default::default()
            && self.account.covered.is_empty()
            && self.account.losses.is_empty()
            && self.account.warnings.is_empty()
        {
            return;
        }
        self.account.agent_cpu_ns += self.cpu.since_last_ns();
        batch.account = self.account.clone();
        self.session.state().binaries.extend(self.stacks.take_named_files());

        let (spool, until) = (&self.session.spool, self.account.until);
        let stored = batch.encode().and_then(|bytes| spool.store(self.key, &bytes, until));
        let samples = batch.samples.len() as u64;
        match &stored {
            Ok(()) => {
                self.account = Account { until: self.account.until, ..Account::default() };
                let progress = &mut self.session.state().progress;
                progress.samples += samples;
                progress.unmatched.take_if(|_| samples > 0);
            }
            Err(error) => {
                // The span becomes a gap, and the losses wait for a batch that fits.
                self.session.report_trouble(format!("{error:#}"));
                self.retention.iter_mut().for_each(|ring| ring.troubled_at = Some(until));
                self.account.warnings.iter().for_each(|text| _ = self.warnings_given.remove(text));
                self.account.covered.clear();
                self.account.counted_cpu.clear();
                self.account.lose(Loss::Spool, samples);
                let gating = &batch.markers.gating;
                self.lost_calls = gating.lost_calls.saturating_add(gating.calls);
                self.session.state().progress.lost_samples += samples;
            }
        }
        self.key.sequence += 1;
        if stored.is_err()
            || self.key.sequence == SEGMENT_BATCHES
            || self.stacks.dictionary_entries() > SEGMENT_ENTRIES
        {
            self.start_segment();
        }
    }
}

/// However the thread ends, the coordinator must not be left waiting for it.
impl Drop for Pipeline {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.session.report_trouble("its agent hit a bug; see the agent's log".into());
        }
        self.session.state().progress.drained = true;
        self.session.nudge();
    }
}
