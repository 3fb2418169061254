//! The exchange with a node's agent: which call to send next, and what each reply changes.

use std::mem::take;
use std::time::Duration;

use fleetprof_core::clock::ClockSyncPoint;
use fleetprof_core::collection::Collector;
use fleetprof_core::limits::sanitize_peer_text;
use fleetprof_core::problem::Problem;
use fleetprof_core::time::FleetTime;
use fleetprof_shared::protocol::messages::{
    Armed, Assignment, CommandState, PullResponse, ReceivedTotals,
};

use super::super::events::{NodeCall, NodeEvent, NodeReply};
use super::{NodeContext, RecordingNode, Step};
use crate::store::raw_log::{NodeOutcome, NodeRecord};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Resending the timeline refreshes the node's sync point, and shows that it is not abandoned.
const TIMELINE_INTERVAL: Duration = Duration::from_secs(10);

/// A stack dump needs only a rough clock, so any round trip this fast ends a burst of probes.
const DUMP_TRIP: Duration = Duration::from_millis(20);

/// Caps a node's reported sample counts, so that their sum over any fleet cannot overflow.
const MAX_SAMPLES: u64 = 1 << 44;

impl RecordingNode {
    /// Returns the records for the raw log.
    pub fn handle_event(&mut self, event: NodeEvent, cx: NodeContext) -> Vec<NodeRecord> {
        match event {
            NodeEvent::Online(boot_id) => {
                (self.connected_boot, self.quiet_since) = (Some(boot_id), cx.now);
                (self.reconnected, self.is_given_up) = (true, false);
                self.may_rejoin = self.can_rejoin(cx.plan);
            }
            NodeEvent::Offline | NodeEvent::Gone => {
                if self.connected_boot.take().is_some() {
                    self.quiet_since = cx.now;
                }
                self.is_given_up |= matches!(event, NodeEvent::Gone);
                self.output_error = None;
            }
            NodeEvent::PullHint => self.pull_now(),
            NodeEvent::OutputError(error) => self.output_error = error,
            NodeEvent::TimelineSet(revision, received_at) => {
                let wait = if received_at.is_some() { TIMELINE_INTERVAL } else { RETRY_INTERVAL };
                (self.timeline_in_flight, self.timeline_due) = (false, cx.now + wait);
                if let Some((at, point)) = received_at.zip(self.clock.last_sync_point())
                    && self.confirmed.is_none_or(|(known, _)| known < revision)
                {
                    self.confirmed = Some((revision, point.to_fleet(at)));
                }
            }
            NodeEvent::Replied(reply) => {
                self.call_in_flight = false;
                let before = self.outcome.clone();
                let mut records = self.handle_reply(reply, cx);
                if self.outcome != before {
                    records.push(NodeRecord::Outcome(self.outcome.clone()));
                }
                records.iter().for_each(|record| self.usage.add(record));
                return self.hold_back_sync_points(records, cx);
            }
        }
        Vec::new()
    }

    fn handle_reply(&mut self, reply: NodeReply, cx: NodeContext) -> Vec<NodeRecord> {
        let has_sync_point = self.clock.last_sync_point().is_some();
        let mut records = Vec::new();
        match reply {
            NodeReply::Armed(armed) => records.extend(self.handle_armed(armed, cx)),
            NodeReply::Refused(problem) => {
                self.outcome.refusal = (!self.has_nothing_left()).then_some(problem);
                self.expects_new_agent = false;
                self.step = if self.may_rejoin { Step::Release } else { Step::Idle };
            }
            NodeReply::Probed(observation) => {
                self.round_trip = observation.fastest_trip;
                records.extend(self.clock.observe(observation).map(NodeRecord::SyncPoint));
                self.pull_next(cx);
            }
            NodeReply::Pulled(_) if self.usage.is_excessive(cx.plan) => {
                self.outcome.refusal = Some(Problem::failure("its agent ignored the --data-limit"));
                self.step = Step::Release;
            }
            NodeReply::Pulled(pulled) => records = self.handle_pulled(pulled, cx),
            NodeReply::Released => {
                self.step = Step::Idle;
                records.extend(self.rejoin(cx));
            }
            // One sync point is enough to place batches, so a failed probe must not delay pulls.
            NodeReply::Failed if self.step == Step::Probe && has_sync_point => self.pull_next(cx),
            NodeReply::Failed => self.due = cx.now + RETRY_INTERVAL,
        }
        records
    }

    fn handle_armed(&mut self, armed: Armed, cx: NodeContext) -> Option<NodeRecord> {
        let has_begun = self.outcome.command != CommandState::Held;
        let has_matched = has_begun && self.outcome.unmatched.is_none();
        self.may_have_uncounted |= self.armed.is_some() && !self.expects_new_agent;
        if take(&mut self.expects_new_agent) {
            let NodeOutcome { trouble, output_trouble, .. } = take(&mut self.outcome);
            self.outcome = NodeOutcome { trouble, output_trouble, ..NodeOutcome::default() };
            self.counted_before = (self.samples, self.lost_samples);
        }
        if self.outcome.command == CommandState::Held {
            self.latest.no_match_reason = armed.unmatched.as_deref().map(sanitize_peer_text);
            self.outcome.unmatched = self.latest.no_match_reason.clone().filter(|_| !has_matched);
        }
        // An agent that lost its saved state in a power cut has no boot ID, and knows less than us.
        let is_newer = |known: &Armed| *known != armed && !armed.boot_id.is_empty();
        let record = self.armed.as_ref().is_none_or(is_newer).then_some(NodeRecord::Armed(armed));
        record.iter().for_each(|record| self.replay(record.clone()));
        (self.pull_again, self.timeline_due) = (cx.ended, cx.now);
        self.probe_next(cx);
        record
    }

    fn handle_pulled(&mut self, pulled: PullResponse, cx: NodeContext) -> Vec<NodeRecord> {
        let PullResponse { progress, batches, has_more_batches, has_more_output, .. } = pulled;
        let mut records = Vec::new();
        for (key, bytes) in batches {
            if self.last_stored < Some(key) {
                (self.last_stored, self.quiet_since) = (Some(key), cx.now);
                records.push(NodeRecord::Batch { key, bytes });
            }
        }
        let (samples, lost) = self.counted_before;
        self.samples = self.samples.max(samples + progress.samples.min(MAX_SAMPLES));
        self.lost_samples = self.lost_samples.max(lost + progress.lost_samples.min(MAX_SAMPLES));
        self.output_is_stored = progress.command.is_over() && !has_more_output;
        self.may_rejoin &= progress.all_sealed;

        let outcome = &mut self.outcome;
        outcome.command = progress.command;
        progress.incomplete_reason.iter().for_each(|reason| outcome.add_trouble(reason));
        outcome.output_trouble = outcome.output_trouble.take().or(progress.output_trouble.clone());
        // A match is never forgotten, though a restarted agent does not know of it.
        outcome.unmatched = outcome.unmatched.take().and(progress.no_match_reason.clone());
        let is_last = !outcome.all_stored && progress.all_sealed && !has_more_batches;
        outcome.all_stored |= is_last;
        outcome.has_no_samples |= is_last && self.samples == 0 && !self.may_have_uncounted;
        self.latest = progress;

        // A node has not stalled while it waits for our disk, or still sends its command's output.
        let is_blocked = cx.is_log_blocked || self.output_error.is_some();
        if is_blocked || (self.outcome.all_stored && has_more_output) {
            self.quiet_since = cx.now;
        }
        self.pull_again |= !is_blocked && (has_more_batches || has_more_output);
        let is_old = |point: ClockSyncPoint| cx.now.since(point.fleet) >= cx.probe_interval;
        let wants_probe = !records.is_empty() || self.clock.last_sync_point().is_none_or(is_old);
        if is_last || (wants_probe && !self.outcome.all_stored) {
            self.probe_next(cx);
        } else {
            self.pull_next(cx);
        }
        records
    }

    fn has_nothing_left(&self) -> bool {
        self.outcome.all_stored && self.outcome.command.is_over()
    }

    fn probe_next(&mut self, cx: NodeContext) {
        match self.has_rebooted() {
            true => self.pull_next(cx),
            false => (self.step, self.due) = (Step::Probe, cx.now),
        }
    }

    fn pull_next(&mut self, cx: NodeContext) {
        (self.step, self.due) = match self.has_nothing_left() && self.output_is_stored {
            true => (Step::Release, cx.now),
            false => (Step::Pull, cx.now + cx.pull_interval),
        };
    }

    /// Returns the call that is due, if any. It is then in flight until [`NodeEvent::Replied`].
    pub fn poll_call(&mut self, index: usize, cx: NodeContext) -> Option<NodeCall> {
        if self.call_in_flight || !self.is_online() {
            return None;
        }
        if take(&mut self.reconnected) {
            let is_done =
                self.outcome.refusal.is_some() || matches!(self.step, Step::Release | Step::Idle);
            self.step = if is_done && !self.expects_new_agent { Step::Release } else { Step::Arm };
            self.due = cx.now;
        }
        let is_too_late = cx.ended && (self.armed.is_none() || self.expects_new_agent);
        if self.step != Step::Idle && (is_too_late || cx.never_started) {
            self.step = Step::Release;
        }
        let is_urgent = self.step == Step::Pull && take(&mut self.pull_again);
        let call = match self.step {
            _ if cx.now < self.due && !is_urgent => return None,
            Step::Arm => NodeCall::Arm(Box::new(self.assignment(index, cx))),
            Step::Probe if cx.plan.collection.has(Collector::Stacks) => {
                NodeCall::Probe(Some(DUMP_TRIP))
            }
            Step::Probe => NodeCall::Probe(self.clock.best_trip()),
            Step::Pull if cx.discarding => NodeCall::PullAndDrop(self.last_stored),
            Step::Pull => NodeCall::Pull(self.last_stored),
            Step::Release => NodeCall::Release,
            Step::Idle => return None,
        };
        self.call_in_flight = true;
        Some(call)
    }

    fn assignment(&self, index: usize, NodeContext { plan, ended, .. }: NodeContext) -> Assignment {
        let Self { samples, lost_samples, expects_new_agent, .. } = *self;
        Assignment {
            target: plan.target.clone(),
            sampling: plan.sampling,
            collection: plan.collection.clone(),
            node_index: index as u32,
            may_start: !ended && (self.outcome.command == CommandState::Held || expects_new_agent),
            keep_last: plan.timing.keep_last,
            next_incarnation: self.last_stored.map_or(0, |key| key.incarnation.saturating_add(1)),
            limits: plan.limits,
            may_resume: !ended && !self.outcome.all_stored,
            received: ReceivedTotals { samples, lost_samples, bytes: self.usage.batch_bytes },
        }
    }

    /// If the timeline is due, returns the sync point to send with it. It is then in flight until
    /// [`NodeEvent::TimelineSet`].
    pub fn poll_timeline(&mut self, now: FleetTime, revision: u64) -> Option<ClockSyncPoint> {
        let is_due = self.sent_revision < revision || now >= self.timeline_due;
        let is_following = !self.reconnected && matches!(self.step, Step::Probe | Step::Pull);
        if !is_due || !is_following || self.timeline_in_flight || !self.is_ready() {
            return None;
        }
        (self.timeline_in_flight, self.sent_revision) = (true, revision);
        self.clock.last_sync_point()
    }
}
