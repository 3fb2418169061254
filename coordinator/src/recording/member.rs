//! One node's part in a recording: arm, then probe and pull in turn, then release.

use std::time::Duration;

use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::clock::ClockFit;
use fleetprof_shared::messages::{Armed, Assignment, CommandState, Pulled, Totals};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::plan::Plan;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;

use super::held_knots::HeldKnots;
use super::usage::Usage;
use super::{Call, Event, Reply};
use crate::raw_log::{NodeRecord, Outcome};

const RETRY: Duration = Duration::from_millis(250);

/// Fresh steering keeps a node's margins small, and tells it that it is not abandoned.
const RESTEER: Duration = Duration::from_secs(10);

/// A node that is connected but hands over nothing gets at least this long after the end.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// Under `--keep-last`, knots are logged for this long after a batch, to enclose it.
const SHIPPING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Arm,
    Probe,
    Pull,
    Release,
    Rest,
}

/// What a member needs to know of the recording as a whole.
#[derive(Clone, Copy)]
pub(super) struct Situation<'a> {
    pub now: FleetTime,
    pub plan: &'a Plan,
    /// The time between pulls.
    pub pace: Duration,
    /// A pull that brings nothing is followed by a probe only if the last knot is this old.
    pub probe_gap: Duration,
    pub ended: bool,
    /// The data is unwanted, and nodes are followed only for their commands.
    pub discarding: bool,
    /// It ended without ever starting.
    pub called_off: bool,
    /// The log has no room, so pulls only inquire.
    pub is_blocked: bool,
}

#[derive(Debug)]
pub(super) struct Member {
    pub name: NodeName,
    pub armed: Option<Armed>,
    pub outcome: Outcome,
    pub clock: ClockFit,
    pub round_trip: Duration,
    pub samples: u64,
    pub lost_samples: u64,
    /// The newest revision of the timeline that it has, and when it got it.
    pub heard: Option<(u64, FleetTime)>,
    pub written_off: bool,
    /// The Slurm job has left it.
    pub is_vacant: bool,
    pub held_knots: HeldKnots,
    /// Why its command's output cannot be stored just now.
    pub output_blockage: Option<String>,
    /// The next agent to connect is a new one.
    expects_successor: bool,
    /// The samples, and those lost, of its earlier agents.
    counted_before: (u64, u64),
    stored: Option<BatchKey>,
    usage: Usage,
    /// The boot that is connected, while one is.
    connected_boot: Option<String>,
    /// When it went offline, or last handed over a batch.
    quiet_since: FleetTime,
    step: Step,
    due: FleetTime,
    calling: bool,
    reconnected: bool,
    /// The agent has more, or has said that something changed.
    pull_again: bool,
    output_is_stored: bool,
    steering: bool,
    steer_due: FleetTime,
    steered_revision: u64,
}

impl Member {
    pub fn new(name: NodeName, now: FleetTime) -> Self {
        Self {
            name,
            armed: None,
            outcome: Outcome::default(),
            clock: ClockFit::default(),
            round_trip: Duration::ZERO,
            samples: 0,
            lost_samples: 0,
            heard: None,
            written_off: false,
            is_vacant: false,
            held_knots: HeldKnots::default(),
            output_blockage: None,
            expects_successor: false,
            counted_before: (0, 0),
            stored: None,
            usage: Usage::default(),
            connected_boot: None,
            quiet_since: now,
            step: Step::Arm,
            due: now,
            calling: false,
            reconnected: false,
            pull_again: false,
            output_is_stored: false,
            steering: false,
            steer_due: now,
            steered_revision: 0,
        }
    }

    pub fn restore(&mut self, record: NodeRecord) {
        self.usage.add(&record);
        match record {
            NodeRecord::Armed(armed) => {
                // A node that rebooted before its command began is armed afresh, on a new clock.
                if self.armed.as_ref().is_some_and(|before| before.boot_id != armed.boot_id) {
                    (self.clock, self.held_knots) = Default::default();
                }
                self.armed = Some(armed);
            }
            NodeRecord::Knot(knot) => self.clock = ClockFit::after(knot),
            NodeRecord::Batch { key, .. } => self.stored = Some(key),
            NodeRecord::Outcome(outcome) => self.outcome = outcome,
        }
    }

    pub fn is_online(&self) -> bool {
        self.connected_boot.is_some()
    }

    /// It was armed, and has not refused since.
    pub fn takes_part(&self) -> bool {
        self.armed.is_some() && self.outcome.refusal.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.is_online() && self.takes_part() && self.clock.last_knot().is_some()
    }

    pub fn may_have_command_running(&self) -> bool {
        self.takes_part() && !self.outcome.command.is_over()
    }

    /// As far as can be seen now: an absent node's command may be running too.
    pub fn is_running_command(&self) -> bool {
        self.is_online() && self.outcome.command == CommandState::Running
    }

    fn has_nothing_left(&self) -> bool {
        self.outcome.all_stored && self.outcome.command.is_over()
    }

    pub fn is_past_grace(&self, now: FleetTime, grace: Duration) -> bool {
        !self.is_online() && (self.written_off || now >= self.quiet_since + grace)
    }

    /// Whether a result whose recording ended at `end` should still wait for this node.
    pub fn holds_up_result(
        &self,
        now: FleetTime,
        end: FleetTime,
        grace: Duration,
        kill: bool,
    ) -> bool {
        let owes = !self.outcome.all_stored || (kill && !self.outcome.command.is_over());
        if !self.is_online() {
            return self.takes_part() && owes && !self.written_off && now < end + grace;
        }
        // The probe after the last pull closes the clock map.
        let busy = owes || self.step == Step::Probe;
        self.takes_part() && busy && !self.is_stalled(now, end, grace)
    }

    fn is_stalled(&self, now: FleetTime, end: FleetTime, grace: Duration) -> bool {
        // A pull can be long, when it has a large binary to fetch.
        let is_being_pulled = self.calling && self.step == Step::Pull;
        now >= self.quiet_since.max(end) + grace.max(STALLED_AFTER) && !is_being_pulled
    }

    /// Whether a recording that ended at `end` should stay alive for this node.
    pub fn has_business(&self, now: FleetTime, end: FleetTime, grace: Duration) -> bool {
        if !self.is_online() {
            return self.may_have_command_running() && !self.is_past_grace(now, grace);
        }
        let is_running = self.takes_part() && self.is_running_command();
        is_running
            || ((self.step != Step::Rest || self.reconnected) && !self.is_stalled(now, end, grace))
    }

    /// Makes the next pull, and so the next probe, come at once.
    pub fn hurry(&mut self) {
        self.pull_again = true;
    }

    /// Returns false while its present agent has work left, or a successor is on its way.
    pub fn expect_successor(&mut self) -> bool {
        let is_done = self.outcome.all_stored || self.outcome.refusal.is_some();
        is_done && !std::mem::replace(&mut self.expects_successor, true)
    }

    /// Returns what must go in the log.
    pub fn handle(&mut self, event: Event, situation: Situation<'_>) -> Vec<NodeRecord> {
        let now = situation.now;
        match event {
            Event::Online { boot_id } => {
                (self.connected_boot, self.quiet_since) = (Some(boot_id), now);
                (self.reconnected, self.written_off) = (true, false);
            }
            Event::Offline | Event::Gone => {
                if self.connected_boot.take().is_some() {
                    self.quiet_since = now;
                }
                self.written_off |= matches!(event, Event::Gone);
                self.output_blockage = None;
            }
            Event::Nudged => self.hurry(),
            Event::Steered { revision, heard_at } => {
                self.steering = false;
                self.steer_due = now + if heard_at.is_some() { RESTEER } else { RETRY };
                if let Some((at, knot)) = heard_at.zip(self.clock.last_knot())
                    && self.heard.is_none_or(|(known, _)| known < revision)
                {
                    self.heard = Some((revision, knot.to_fleet(at)));
                }
            }
            Event::Replied(reply) => {
                self.calling = false;
                let before = self.outcome.clone();
                let mut records = self.take_reply(reply, situation);
                records.extend(
                    (self.outcome != before).then(|| NodeRecord::Outcome(self.outcome.clone())),
                );
                records.iter().for_each(|record| self.usage.add(record));
                let is_shipping = self.stored.is_some() && now < self.quiet_since + SHIPPING;
                let has_shipped = is_shipping || self.outcome.all_stored;
                return self.held_knots.sift(records, has_shipped, situation);
            }
        }
        Vec::new()
    }

    fn take_reply(&mut self, reply: Reply, situation: Situation<'_>) -> Vec<NodeRecord> {
        let mut records = Vec::new();
        match reply {
            Reply::Armed(armed) => {
                if std::mem::take(&mut self.expects_successor) {
                    self.outcome =
                        Outcome { trouble: self.outcome.trouble.take(), ..Outcome::default() };
                    self.counted_before = (self.samples, self.lost_samples);
                }
                // An agent whose note was lost in a power cut knows less than we do.
                let is_news = |known: &Armed| *known != armed && !armed.boot_id.is_empty();
                if self.armed.as_ref().is_none_or(is_news) {
                    records.push(NodeRecord::Armed(armed.clone()));
                    self.restore(NodeRecord::Armed(armed));
                }
                (self.pull_again, self.steer_due) = (situation.ended, situation.now);
                self.probe_next(situation);
            }
            Reply::Refused(problem) => {
                self.outcome.refusal = (!self.has_nothing_left()).then_some(problem);
                (self.step, self.expects_successor) = (Step::Rest, false);
            }
            Reply::Probed(seen) => {
                self.round_trip = seen.fastest_trip;
                records.extend(self.clock.observe(seen).map(NodeRecord::Knot));
                self.pull_next(situation);
            }
            Reply::Pulled(_) if self.usage.is_excessive(situation.plan) => {
                self.outcome.refusal = Some(Problem::failure("its agent ignored the --data-limit"));
                self.step = Step::Release;
            }
            Reply::Pulled(pulled) => records = self.take_pull(pulled, situation),
            Reply::Released => self.step = Step::Rest,
            // Pulling must not wait on a clock that cannot be probed, once it has one knot.
            Reply::Failed if self.step == Step::Probe && self.clock.last_knot().is_some() => {
                self.pull_next(situation)
            }
            Reply::Failed => self.due = situation.now + RETRY,
        }
        records
    }

    fn take_pull(&mut self, pulled: Pulled, situation: Situation<'_>) -> Vec<NodeRecord> {
        let mut records = Vec::new();
        for (key, bytes) in pulled.batches {
            if self.stored < Some(key) {
                (self.stored, self.quiet_since) = (Some(key), situation.now);
                records.push(NodeRecord::Batch { key, bytes });
            }
        }
        let progress = pulled.progress;
        // Small enough to add up over any fleet.
        let [samples, lost] = [progress.samples, progress.lost_samples].map(|it| it.min(1 << 44));
        self.samples = self.samples.max(self.counted_before.0 + samples);
        self.lost_samples = self.lost_samples.max(self.counted_before.1 + lost);
        self.is_vacant = progress.is_vacant;
        match situation.is_blocked || self.output_blockage.is_some() {
            true => self.quiet_since = situation.now,
            false => self.pull_again |= pulled.more_batches || pulled.more_output,
        }
        self.output_is_stored = progress.command.is_over() && !pulled.more_output;
        self.outcome.command = progress.command;
        progress.trouble.into_iter().for_each(|trouble| self.outcome.add_trouble(trouble));
        self.outcome.unmatched = progress.unmatched;
        let is_last = !self.outcome.all_stored && progress.drained && !pulled.more_batches;
        self.outcome.all_stored |= is_last;
        let knot_is_old = self
            .clock
            .last_knot()
            .is_none_or(|knot| situation.now.since(knot.fleet) >= situation.probe_gap);
        if is_last || (!self.outcome.all_stored && (knot_is_old || !records.is_empty())) {
            self.probe_next(situation);
        } else {
            self.pull_next(situation);
        }
        records
    }

    fn probe_next(&mut self, situation: Situation<'_>) {
        // After a reboot the node's clock is not the one that stamped its samples.
        if self.armed.as_ref().map(|armed| &armed.boot_id) == self.connected_boot.as_ref() {
            (self.step, self.due) = (Step::Probe, situation.now);
        } else {
            self.pull_next(situation);
        }
    }

    fn pull_next(&mut self, situation: Situation<'_>) {
        (self.step, self.due) = match self.has_nothing_left() && self.output_is_stored {
            true => (Step::Release, situation.now),
            false => (Step::Pull, situation.now + situation.pace),
        };
    }

    pub fn next_call(&mut self, index: usize, situation: Situation<'_>) -> Option<Call> {
        if self.calling || !self.is_online() {
            return None;
        }
        if std::mem::take(&mut self.reconnected) {
            let is_done =
                self.outcome.refusal.is_some() || matches!(self.step, Step::Release | Step::Rest);
            (self.step, self.due) = (
                if is_done && !self.expects_successor { Step::Release } else { Step::Arm },
                situation.now,
            );
        }
        let missed_it = situation.ended && (self.armed.is_none() || self.expects_successor);
        if self.step != Step::Rest && (missed_it || situation.called_off) {
            self.step = Step::Release;
        }
        let is_urgent = self.step == Step::Pull && std::mem::take(&mut self.pull_again);
        if situation.now < self.due && !is_urgent {
            return None;
        }
        let call = match self.step {
            Step::Arm => Call::Arm(Box::new(Assignment {
                target: situation.plan.target.clone(),
                sampling: situation.plan.sampling,
                collection: situation.plan.collection.clone(),
                node_index: index as u32,
                may_begin: !situation.ended
                    && (self.outcome.command == CommandState::Held || self.expects_successor),
                keep_last: situation.plan.timing.keep_last,
                next_incarnation: self.stored.map_or(0, |key| key.incarnation.saturating_add(1)),
                limits: situation.plan.limits,
                may_resume: !situation.ended && !self.outcome.all_stored,
                so_far: Totals {
                    samples: self.samples,
                    lost_samples: self.lost_samples,
                    bytes: self.usage.batch_bytes,
                },
            })),
            Step::Probe => Call::Probe(self.clock.best_trip()),
            Step::Pull => Call::Pull { acknowledged: self.stored, keep: !situation.discarding },
            Step::Release => Call::Release,
            Step::Rest => return None,
        };
        self.calling = true;
        Some(call)
    }

    /// Whether an edit of the timeline would reach it now.
    fn is_steerable(&self) -> bool {
        self.is_ready() && !self.reconnected && matches!(self.step, Step::Probe | Step::Pull)
    }

    /// Whether to send `revision` now. If so, it counts as in flight.
    pub fn begin_steering(&mut self, now: FleetTime, revision: u64) -> bool {
        let wanted = self.steered_revision < revision || now >= self.steer_due;
        let begins = wanted && !self.steering && self.is_steerable();
        if begins {
            (self.steering, self.steered_revision) = (true, revision);
        }
        begins
    }
}
