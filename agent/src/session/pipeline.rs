//! The thread that turns rounds of records into sealed batches.

use std::sync::Arc;
use std::time::Duration;

use fleetprof_shared::batch::{Account, BatchKey, Loss, Pid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::{NodeTime, push_merged};

use super::Session;
use super::drain::RoundReceiver;
use crate::machine::thread_cpu_ns;
use crate::perf::{Record, Sorter};
use crate::stacks::StackBuilder;
use crate::target::Family;

/// Rounds are up to 200 ms apart, so a batch is sealed at least once a second.
const SEAL_AFTER: Duration = Duration::from_millis(790);
const SEAL_AT_SAMPLES: usize = 100_000;

/// A segment ends at either limit. They bound the dictionaries' memory on both sides, and what
/// one damaged batch can cost.
const SEGMENT_BATCHES: u32 = 600;
const SEGMENT_ENTRIES: usize = 250_000;

pub struct Pipeline {
    session: Arc<Session>,
    launched: Pid,
    sorter: Sorter,
    stacks: StackBuilder,
    account: Account,
    key: BatchKey,
    sealed_at: NodeTime,
    cpu_reported_ns: u64,
}

impl Pipeline {
    pub fn new(
        session: Arc<Session>,
        launched: Pid,
        incarnation: u32,
        event: &'static str,
        weight: u64,
    ) -> Self {
        Self {
            session,
            launched,
            sorter: Sorter::default(),
            stacks: StackBuilder::new(launched, event, weight),
            account: Account::default(),
            key: BatchKey { incarnation, ..BatchKey::default() },
            sealed_at: node_now(),
            cpu_reported_ns: 0,
        }
    }

    pub fn run(mut self, rounds: RoundReceiver) {
        for round in rounds {
            self.apply(round.records, round.account.until);
            self.account.until = round.account.until;
            self.account.agent_cpu_ns += round.account.agent_cpu_ns;
            round
                .account
                .covered
                .into_iter()
                .for_each(|span| push_merged(&mut self.account.covered, span));
            round.account.losses.into_iter().for_each(|(loss, count)| self.count_loss(loss, count));
            if self.account.until.since(self.sealed_at) >= SEAL_AFTER
                || self.stacks.waiting_samples() >= SEAL_AT_SAMPLES
            {
                self.seal();
            }
        }
        self.apply(Vec::new(), NodeTime::NEVER);
        self.seal();

        let mut pids: Vec<_> =
            self.stacks.live_processes().iter().map(|process| Pid(process.pid)).collect();
        // The command may be yet to exec, or be a setuid program that the kernel stopped following.
        pids.extend((!self.session.state().progress.command.is_over()).then_some(self.launched));
        let survivors = Family::of(pids.into_iter());
        self.session.state().survivors = Some(survivors);
        self.session.end_survivors_if_asked();
    }

    fn apply(&mut self, records: Vec<Record>, horizon: NodeTime) {
        self.sorter.release(records, horizon).for_each(|record| self.stacks.apply(record));
        let processes = self.stacks.live_processes();
        self.session.state().processes = processes;
    }

    fn count_loss(&mut self, loss: Loss, count: u64) {
        if count == 0 {
            return;
        }
        match self.account.losses.iter_mut().find(|(kind, _)| *kind == loss) {
            Some((_, total)) => *total += count,
            None => self.account.losses.push((loss, count)),
        }
        if loss.counts_samples() {
            self.session.state().progress.lost_samples += count;
        }
    }

    fn seal(&mut self) {
        self.sealed_at = self.account.until;
        let mut batch = self.stacks.take_batch();
        if batch.samples.is_empty()
            && self.account.covered.is_empty()
            && self.account.losses.is_empty()
        {
            return;
        }
        let cpu_ns = thread_cpu_ns();
        self.account.agent_cpu_ns += cpu_ns - std::mem::replace(&mut self.cpu_reported_ns, cpu_ns);
        batch.account = self.account.clone();
        self.session.state().binaries.extend(self.stacks.take_named_files());

        let stored = batch.encode().and_then(|bytes| self.session.spool.store(self.key, &bytes));
        let samples = batch.samples.len() as u64;
        match &stored {
            Ok(()) => {
                self.account = Account { until: self.account.until, ..Account::default() };
                self.session.state().progress.samples += samples;
            }
            Err(error) => {
                // The span becomes a gap, and the losses wait for a batch that fits.
                self.session.report_trouble(format!("{error:#}"));
                self.account.covered.clear();
                self.count_loss(Loss::Spool, samples);
            }
        }
        self.key.sequence += 1;
        if stored.is_err()
            || self.key.sequence == SEGMENT_BATCHES
            || self.stacks.dictionary_entries() > SEGMENT_ENTRIES
        {
            self.stacks.start_segment();
            self.key = BatchKey { segment: self.key.segment + 1, sequence: 0, ..self.key };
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
