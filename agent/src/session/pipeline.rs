//! The thread that turns rounds of records into sealed batches.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fleetprof_shared::batch::{Account, Batch, Reading, SEGMENT_BATCHES, SEGMENT_ENTRIES};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::{NodeTime, Span, push_merged};

use super::Session;
use super::data_budget::{DataBudget, Spent};
use super::retention::Retention;
use super::rounds::{Round, RoundReceiver};
use crate::activity::Activity;
use crate::machine::CpuMeter;
use crate::perf::{Change, Sorter};
use crate::spool::{Sealer, Unsealed};
use crate::stacks::{Scope, StackBuilder};
use crate::target::Family;

/// Rounds are up to 240 ms apart, so a batch is sealed at least once a second.
const SEAL_AFTER: Duration = Duration::from_millis(750);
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
    warnings_given: BTreeSet<String>,
    account: Account,
    sealer: Sealer,
    /// `None` under `--keep-last`, where the limit is the size of the ring.
    budget: Option<DataBudget>,
    is_full: bool,
    /// The samples taken since the last batch, and how far they were thinned.
    points: usize,
    one_in: u32,
    retention: Option<Retention>,
    sealed_at: NodeTime,
    listed_at: NodeTime,
    cpu: CpuMeter,
}

impl Pipeline {
    pub fn new(
        session: Arc<Session>,
        incarnation: u32,
        budget: DataBudget,
        scope: Scope,
        activity: Option<Activity>,
    ) -> Self {
        Self {
            retention: session.keep_last.map(|keep| Retention::new(keep, &session)),
            budget: session.keep_last.is_none().then_some(budget),
            is_full: false,
            points: 0,
            one_in: 1,
            session,
            activity,
            readings: Vec::new(),
            throttled: Vec::new(),
            standby: Vec::new(),
            warnings_given: BTreeSet::new(),
            sorter: Sorter::default(),
            stacks: StackBuilder::new(scope),
            account: Account::default(),
            sealer: Sealer::new(incarnation),
            sealed_at: node_now(),
            listed_at: NodeTime::default(),
            cpu: CpuMeter::default(),
        }
    }

    pub fn run(mut self, rounds: RoundReceiver) {
        for round in rounds {
            self.take(round);
            let until = self.account.until;
            if self.is_due(until) {
                self.seal(None);
                self.session.state().sealed_until = until;
                self.turn_ring();
            }
        }
        self.apply_until(NodeTime::NEVER);
        self.stacks.finish();
        let vacated_at = self.session.state().vacated_at;
        self.seal(vacated_at);
        self.sealer.close(&self.session.spool);

        let Some(launched) = self.session.state().launched else { return };
        // The command may be yet to exec, or be a setuid program that the kernel stopped following.
        let command =
            (!self.session.state().progress.command.is_over()).then(|| (launched, node_now()));
        let survivors = Family::of(self.stacks.alive().chain(command));
        self.session.state().survivors = Some(survivors);
        self.session.end_survivors_if_asked();
    }

    fn is_due(&self, until: NodeTime) -> bool {
        let (seal_by, waiting) = (self.session.state().seal_by, self.stacks.waiting_samples());
        let gap = self.budget.as_ref().map_or(SEAL_AFTER, |budget| budget.gap.max(SEAL_AFTER));
        until.since(self.sealed_at) >= gap
            || waiting >= SEAL_AT_SAMPLES
            || self.stacks.dictionary_entries() > SEGMENT_ENTRIES
            || self.budget.as_ref().is_some_and(|budget| budget.is_pressed_by(waiting))
            || (self.sealed_at < seal_by && seal_by <= until)
    }

    fn take(&mut self, round: Round) {
        let Round { records, found, readings, throttled, catches, gap_end, account, .. } = round;
        self.stacks.programs.add(round.news);
        round.standby.into_iter().for_each(|span| push_merged(&mut self.standby, span));
        self.points += records.iter().filter(|it| matches!(it.change, Change::Sampled(_))).count();
        self.one_in = round.one_in;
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
        let key = self.sealer.next_key();
        if retention.turn(&self.session, key, self.sealed_at) && key.sequence > 0 {
            self.start_segment();
            self.warnings_given.clear();
            self.stacks.programs.allow_more_rows();
        }
    }

    fn start_segment(&mut self) {
        self.stacks.start_segment();
        self.sealer.start_segment();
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
        batch.markers.gating.standby = std::mem::take(&mut self.standby);
        // With a batch that has the thinned samples, and so not after the last.
        self.account.warnings.extend(self.budget.as_ref().and_then(DataBudget::warning));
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
        let next = Account { until: self.account.until, ..Account::default() };
        batch.account = std::mem::replace(&mut self.account, next);
        if !self.is_full {
            self.store(batch);
        }
    }

    fn store(&mut self, batch: Batch) {
        let (spool, samples) = (&self.session.spool, batch.samples.len());
        spool.offer(self.sealer.next_key(), &batch.modules, self.stacks.take_named_files());
        let length = |spans: &[Span<NodeTime>]| spans.iter().map(|it| it.end.since(it.start)).sum();
        let spent = Spent {
            bytes: 0,
            rows: samples + batch.markers.regions.len(),
            points: std::mem::take(&mut self.points),
            sampled_for: Duration::max(
                length(&batch.account.covered),
                length(&batch.markers.gating.standby),
            ),
            age: self.session.age(),
            one_in: self.one_in,
        };
        let room = self.budget.as_ref().map_or(u64::MAX, DataBudget::room);
        match self.sealer.seal(spool, batch, room) {
            Ok(bytes) => self.note_stored(samples, Spent { bytes, ..spent }),
            Err(Unsealed::Lost(error)) => {
                self.session.report_trouble(format!("{error:#}"));
                self.retention.iter_mut().for_each(|ring| ring.troubled_at = Some(self.sealed_at));
                self.session.state().progress.lost_samples += samples as u64;
                self.stacks.start_segment();
            }
            Err(Unsealed::TooLarge) => {
                self.is_full = true;
                self.budget.iter().for_each(|budget| self.session.halt(&budget.reason_to_stop()));
            }
        }
    }

    fn note_stored(&mut self, samples: usize, spent: Spent) {
        if let Some(budget) = &mut self.budget {
            budget.spend(spent, self.session.sampling_left());
            self.session.state().one_in = budget.one_in;
        }
        if self.sealer.next_key().sequence == SEGMENT_BATCHES
            || self.stacks.dictionary_entries() > SEGMENT_ENTRIES
        {
            self.start_segment();
        }
        let progress = &mut self.session.state().progress;
        progress.samples += samples as u64;
        progress.unmatched.take_if(|_| samples > 0);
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
