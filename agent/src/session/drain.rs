//! The thread that follows the timeline and empties the rings.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fleetprof_shared::batch::{Account, Loss};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::steering::{ABANDONED_AFTER, Directive, Launch};
use fleetprof_shared::time::{NodeTime, Span, push_merged};

use super::Session;
use crate::machine::thread_cpu_ns;
use crate::perf::{Change, Events, Record};

/// The longest sleep. It bounds how long a new binary goes unopened.
const ROUND: Duration = Duration::from_millis(200);

/// A record is stamped a moment before it reaches its ring.
const IN_FLIGHT: Duration = Duration::from_millis(5);

/// Samples are dropped, and counted, while this much waits for the pipeline.
const QUEUE_BYTES: usize = 128 << 20;

/// One pass over all the rings.
pub struct Round {
    pub records: Vec<Record>,
    pub account: Account,
    bytes: usize,
}

pub struct RoundSender(mpsc::Sender<Round>, Arc<AtomicUsize>);
pub struct RoundReceiver(mpsc::Receiver<Round>, Arc<AtomicUsize>);

pub fn queue() -> (RoundSender, RoundReceiver) {
    let ((sender, receiver), queued) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
    (RoundSender(sender, queued.clone()), RoundReceiver(receiver, queued))
}

impl Iterator for RoundReceiver {
    type Item = Round;

    fn next(&mut self) -> Option<Round> {
        let round = self.0.recv().ok()?;
        self.1.fetch_sub(round.bytes, Ordering::Relaxed);
        Some(round)
    }
}

pub struct Drain {
    session: Arc<Session>,
    events: Events,
    rounds: RoundSender,
    /// Present while the command is held.
    go: Option<mpsc::Sender<()>>,
    armed_at: NodeTime,
    /// While sampling: the start of the part that no round has reported yet.
    covering_since: Option<NodeTime>,
    /// Spans that have ended, but that no round has reported yet.
    covered: Vec<Span<NodeTime>>,
    just_switched: bool,
    cpu_reported_ns: u64,
}

impl Drain {
    pub fn new(
        session: Arc<Session>,
        mut events: Events,
        rounds: RoundSender,
        go: mpsc::Sender<()>,
    ) -> io::Result<Self> {
        // Sampling a held command costs nothing, and then a start needs no lead to be covered.
        events.set_sampling(true)?;
        let armed_at = node_now();
        Ok(Self {
            session,
            events,
            rounds,
            go: Some(go),
            armed_at,
            covering_since: Some(armed_at),
            covered: Vec::new(),
            just_switched: false,
            cpu_reported_ns: 0,
        })
    }

    pub fn run(mut self) {
        if let Err(error) = self.follow_timeline() {
            self.session.report_trouble(format!("its perf events failed: {error}"));
        }
        self.send_round(true);
    }

    fn follow_timeline(&mut self) -> io::Result<()> {
        loop {
            let now = node_now();
            let directive = self.directive(now);
            self.switch(directive.sample)?;
            if directive.launch != Launch::NotYet
                && let Some(go) = self.go.take()
            {
                if directive.launch == Launch::Late {
                    self.covering_since = self.covering_since.map(|since| since.max(now));
                }
                let _ = go.send(());
            }
            if directive.finished {
                return Ok(());
            }
            self.send_round(false);
            let patience = (now + directive.valid_for.min(ROUND)).since(node_now());
            self.events.wait(self.session.wake.as_fd(), patience)?;
            let _ = rustix::io::read(&self.session.wake, &mut [0; 8]);
        }
    }

    fn directive(&self, now: NodeTime) -> Directive {
        let (halted, steering) = {
            let state = self.session.state();
            (state.halted, state.steering.clone())
        };
        let idle = |finished: bool| Directive {
            sample: !finished,
            launch: Launch::NotYet,
            finished,
            valid_for: ROUND,
        };
        let directive = match &steering {
            _ if halted => return idle(true),
            Some(steering) => steering.directive(now),
            None => idle(now.since(self.armed_at) > ABANDONED_AFTER),
        };
        if directive.finished && steering.is_none_or(|steering| steering.timeline.end().is_none()) {
            let minutes = ABANDONED_AFTER.as_secs() / 60;
            self.session.report_trouble(format!(
                "it stopped after {minutes} minutes without its coordinator"
            ));
        }
        directive
    }

    fn switch(&mut self, on: bool) -> io::Result<()> {
        let changes = on != self.covering_since.is_some();
        if changes && let Some(since) = self.covering_since.take() {
            // Until the command is let go there is nothing to have covered.
            if self.go.is_none() {
                self.covered.push(Span::new(since, node_now()));
            }
        }
        // A fork that races with the ioctl can keep the old state, so each is given twice.
        if changes || self.just_switched {
            self.events.set_sampling(on)?;
        }
        if changes && on {
            self.covering_since = Some(node_now());
        }
        self.just_switched = changes;
        Ok(())
    }

    fn send_round(&mut self, is_last: bool) {
        let until = if is_last { node_now() } else { node_now() - IN_FLIGHT };
        let mut account =
            Account { until, covered: std::mem::take(&mut self.covered), ..Account::default() };
        if self.go.is_none()
            && let Some(since) = &mut self.covering_since
        {
            push_merged(&mut account.covered, Span::new(*since, until));
            *since = until.max(*since);
        }

        let room = QUEUE_BYTES.saturating_sub(self.rounds.1.load(Ordering::Relaxed));
        let (mut records, mut bytes, mut dropped) = (Vec::new(), 0, 0);
        let keep = |record: Record| {
            match &record.change {
                Change::Sampled(_) if bytes >= room => return dropped += 1,
                Change::Sampled(sample) => bytes += sample.stack.len(),
                // Without its sideband every later sample would be wrong, so it is never dropped.
                _ => {}
            }
            bytes += size_of::<Record>();
            records.push(record);
        };
        self.events.drain(keep, &mut account.losses);
        account.losses.push((Loss::Queue, dropped));
        if is_last {
            self.events.final_losses(&mut account.losses);
        }

        let cpu_ns = thread_cpu_ns();
        account.agent_cpu_ns = cpu_ns - std::mem::replace(&mut self.cpu_reported_ns, cpu_ns);
        self.rounds.1.fetch_add(bytes, Ordering::Relaxed);
        if self.rounds.0.send(Round { records, account, bytes }).is_err() {
            self.session.halt("its agent's pipeline failed");
        }
    }
}
