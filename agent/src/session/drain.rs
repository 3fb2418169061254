//! The thread that follows the timeline and empties the rings.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use fleetprof_shared::batch::{Account, Loss};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::steering::{ABANDONED_AFTER, Directive, Launch};
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{NodeTime, Span, push_merged};

use super::Session;
use super::counted::CountedTime;
use super::rounds::{Round, RoundSender};
use crate::machine::thread_cpu_ns;
use crate::perf::{Change, Record, Rings, Sources};

/// The longest sleep.
const ROUND: Duration = Duration::from_millis(200);

/// The sleep just after sideband. It bounds how long a new binary goes unopened, and how often a
/// storm of forks wakes us.
const SHORT_ROUND: Duration = Duration::from_millis(10);

/// A record is stamped a moment before it reaches its ring.
const IN_FLIGHT: Duration = Duration::from_millis(5);

pub struct Drain {
    session: Arc<Session>,
    rings: Rings,
    sources: Arc<Mutex<Sources>>,
    /// `None` where the count would include more than the target's own time.
    counted: Option<CountedTime>,
    rounds: RoundSender,
    /// Tells the target's thread of the start, and of the end by being dropped.
    go: mpsc::Sender<()>,
    has_begun: bool,
    has_fresh_sideband: bool,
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
        rings: Rings,
        sources: Arc<Mutex<Sources>>,
        counts_time: bool,
        rounds: RoundSender,
        go: mpsc::Sender<()>,
    ) -> io::Result<Self> {
        // Sampling is on until the timeline is known, so a start needs no lead to be covered.
        lock(&sources).set_sampling(true)?;
        let armed_at = node_now();
        Ok(Self {
            session,
            rings,
            sources,
            counted: counts_time.then(CountedTime::default),
            rounds,
            go,
            has_begun: false,
            has_fresh_sideband: false,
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
        let _ = self.switch(false);
        self.send_round(true);
    }

    fn follow_timeline(&mut self) -> io::Result<()> {
        loop {
            let now = node_now();
            let directive = self.directive(now);
            self.switch(directive.sample)?;
            if directive.launch != Launch::NotYet && !self.has_begun {
                if directive.launch == Launch::Late {
                    self.covering_since = self.covering_since.map(|since| since.max(now));
                }
                self.has_begun = true;
                self.counted.iter_mut().for_each(|counted| counted.begin(&self.sources));
                let _ = self.go.send(());
            }
            if directive.finished {
                return Ok(());
            }
            self.send_round(false);
            let round = if self.has_fresh_sideband { SHORT_ROUND } else { ROUND };
            let patience = (now + directive.valid_for.min(round)).since(node_now());
            self.rings.wait(self.session.wake.as_fd(), patience, !self.has_fresh_sideband)?;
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
            // Until the start there is nothing to have covered.
            if self.has_begun {
                self.covered.push(Span::new(since, node_now()));
            }
        }
        // A fork that races with the ioctl can keep the old state, so each is given twice.
        if changes || self.just_switched {
            lock(&self.sources).set_sampling(on)?;
        }
        if changes && on {
            self.covering_since = Some(node_now());
        }
        match self.counted.as_mut().filter(|_| self.has_begun) {
            Some(counted) if changes && on => counted.begin(&self.sources),
            Some(counted) if changes || (on && counted.is_due()) => counted.read(&self.sources),
            _ => {}
        }
        self.just_switched = changes;
        Ok(())
    }

    fn send_round(&mut self, is_last: bool) {
        let until = if is_last { node_now() } else { node_now() - IN_FLIGHT };
        let mut account =
            Account { until, covered: std::mem::take(&mut self.covered), ..Account::default() };
        if self.has_begun
            && let Some(since) = &mut self.covering_since
        {
            push_merged(&mut account.covered, Span::new(*since, until));
            *since = until.max(*since);
        }

        account
            .counted_cpu
            .extend(self.counted.iter_mut().flat_map(|time| time.readings.drain(..)));
        let found = {
            let mut state = self.session.state();
            account.warnings.append(&mut state.warnings);
            std::mem::take(&mut state.found)
        };

        self.has_fresh_sideband = false;
        let room = self.rounds.room();
        let (mut records, mut bytes, mut dropped) = (Vec::new(), 0, 0);
        let keep = |record: Record| {
            match &record.change {
                Change::Sampled(_) if bytes >= room => return dropped += 1,
                Change::Sampled(sample) => bytes += size_of_val(&**sample) + sample.stack.len(),
                // Without its sideband every later sample would be wrong, so it is never dropped.
                _ => self.has_fresh_sideband |= record.time > until,
            }
            bytes += size_of::<Record>();
            records.push(record);
        };
        let lacks_sideband = self.rings.drain(keep, &mut account);
        account.lose(Loss::Queue, dropped);
        if is_last {
            self.rings.final_losses(&lock(&self.sources).totals(), &mut account);
        }

        let cpu_ns = thread_cpu_ns();
        account.agent_cpu_ns = cpu_ns - std::mem::replace(&mut self.cpu_reported_ns, cpu_ns);
        if !self.rounds.send(Round {
            records,
            found,
            lacks_sideband,
            account,
            bytes,
            ..Round::default()
        }) {
            self.session.halt("its agent's pipeline failed");
        }
    }
}
