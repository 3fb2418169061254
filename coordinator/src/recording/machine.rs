//! The life of a recording: when it ends, and when its result is written.

use std::time::Duration;

use fleetprof_shared::plan::{Attach, Plan, Target};
use fleetprof_shared::problem::{OWN_FAILURE, Problem};
use fleetprof_shared::steering::Steering;
use fleetprof_shared::time::{FleetTime, Span};
use fleetprof_shared::timeline::{Edit, Timeline};

use super::member::{Member, Situation};
use super::{Action, Event};
use crate::raw_log::{Header, NodeRecord, Outcome, Record};

/// The time between pulls, and so between clock knots. It is half this while the recording is
/// young and the clocks' rates are not yet known. Past 500 nodes it grows with the fleet, to keep
/// the coordinator's work per second level.
const PACE: Duration = Duration::from_secs(1);
const YOUNG_FOR: Duration = Duration::from_secs(4);
const PACE_PER_NODE: Duration = Duration::from_millis(2);

/// How much of the past a node is told, to allow for its clock error.
const STEERING_HISTORY: Duration = Duration::from_secs(60);

/// The most time between clock knots while no window is near. A resume can come at any moment of a
/// pause, and its bound would suffer from an old knot, but none can come before the start.
const PAUSED_PROBE_GAP: Duration = Duration::from_secs(5);
const SCHEDULED_PROBE_GAP: Duration = Duration::from_secs(60);

/// Once a recording has an ending, no later trouble changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    NotYet,
    Published,
    WithoutResult,
}

#[derive(Debug)]
pub struct Recording {
    pub(super) plan: Plan,
    pub(super) created: FleetTime,
    pub(super) members: Vec<Member>,
    /// `None` while the nodes are being armed.
    pub(super) timeline: Option<Timeline>,
    /// Raised by every change that the nodes must hear of.
    pub(super) revision: u64,
    pub(super) cancel_at: Option<FleetTime>,
    pub(super) cancelled: bool,
    pub(super) failure: Option<Problem>,
    pub(super) ending: Ending,
    /// The exit status of a job's launcher.
    pub(super) launcher_status: Option<u8>,
    /// False once Slurm has said that the job of `--slurm-job` is over, or could not be asked.
    pub slurm_may_go_on: bool,
    /// A publish or discard is under way.
    pub(super) wrapping_up: bool,
    /// The log has something that the tables lack.
    pub(super) tables_are_stale: bool,
    /// Why the log cannot be written just now, and why the tables cannot.
    pub(super) log_blockage: Option<String>,
    pub(super) table_blockage: Option<String>,
    actions: Vec<Action>,
}

impl Recording {
    pub fn new(header: &Header, now: FleetTime) -> Self {
        Self {
            plan: header.plan.clone(),
            created: header.created,
            members: header.nodes.iter().map(|node| Member::new(node.name.clone(), now)).collect(),
            timeline: None,
            revision: 0,
            cancel_at: None,
            cancelled: false,
            failure: None,
            ending: Ending::NotYet,
            launcher_status: None,
            slurm_may_go_on: true,
            wrapping_up: false,
            tables_are_stale: true,
            log_blockage: None,
            table_blockage: None,
            actions: Vec::new(),
        }
    }

    /// Takes in a record that is already in the log.
    pub fn restore(&mut self, record: Record) {
        match record {
            Record::Started(timeline) => self.timeline = Some(timeline),
            Record::Edited(edit) => {
                self.timeline.iter_mut().for_each(|timeline| timeline.apply(edit))
            }
            Record::CancelAt(at) => {
                self.cancel_at = Some(self.cancel_at.map_or(at, |known| known.min(at)))
            }
            Record::Node(node, record) => {
                if let Some(member) = self.members.get_mut(node) {
                    member.restore(record);
                }
            }
            Record::KillOrdered => self.plan.kill = true,
            Record::Joined(node) => self.members.push(Member::new(node.name, self.created)),
            Record::LauncherExited(status) => self.launcher_status = Some(status),
            Record::Header(_) | Record::Marked { .. } => {}
        }
    }

    /// Call after the last [`Self::restore`], saying whether the result had been finished.
    pub fn resume(&mut self, now: FleetTime, was_finished: bool) {
        self.ending = if was_finished { Ending::Published } else { Ending::NotYet };
        for member in &mut self.members {
            member.written_off = was_finished && !member.outcome.all_stored;
        }
        self.launcher_status.get_or_insert(OWN_FAILURE);
        if self.timeline.is_none() {
            self.fail(
                now,
                Problem::failure("the coordinator stopped before the recording had started"),
            );
        }
    }

    /// For a node that was selected, but on which no agent could be started.
    pub fn do_without(&mut self, node: usize, reason: String) {
        let outcome = Outcome { refusal: Some(Problem::failure(reason)), ..Outcome::default() };
        self.commit(Record::Node(node, NodeRecord::Outcome(outcome)));
    }

    /// Handles an event of one node, in time that does not depend on the size of the fleet.
    pub fn handle(&mut self, now: FleetTime, node: usize, event: Event) {
        let situation = self.situation(now, &self.plan);
        let records = self.members[node].handle(event, situation);
        records.into_iter().for_each(|record| self.append(Record::Node(node, record)));
        self.advance(now, node);
    }

    /// Acts on the passing of time and on the state of the fleet as a whole. Call it after each
    /// run of events, and every few tens of milliseconds.
    pub fn tick(&mut self, now: FleetTime) {
        if self.is_stuck() {
            return;
        }
        if self.timeline.is_none() && !self.is_discarding() {
            self.try_to_start(now);
        }
        if self.cancel_at.is_some_and(|at| at <= now) && self.can_be_cancelled() {
            self.cancelled = true;
        }
        if !self.has_ended(now) && self.commands_are_over(now) {
            for member in &mut self.members {
                member.written_off |= member.is_past_grace(now, self.plan.grace);
            }
            self.edit(Edit::End(now));
        }
        (0..self.members.len()).for_each(|node| self.advance(now, node));
        if self.tables_are_stale
            && !self.wrapping_up
            && self.has_ended(now)
            && !self.waits_for_nodes(now)
        {
            (self.tables_are_stale, self.wrapping_up) = (false, true);
            self.actions.push(if self.is_discarding() { Action::Discard } else { Action::Publish });
        }
    }

    /// While the log cannot be synced, nodes keep their batches and the result waits for them.
    pub fn log_synced(&mut self, now: FleetTime, outcome: Result<(), Problem>) {
        match outcome {
            Err(problem) if self.timeline.is_none() => self.fail(now, problem),
            outcome => self.log_blockage = outcome.err().map(|problem| problem.message),
        }
    }

    pub fn wrapped_up(&mut self, outcome: Result<(), Problem>) {
        self.wrapping_up = false;
        self.failure = self.failure.take().or(outcome.err());
        if self.ending == Ending::NotYet {
            self.ending =
                if self.is_discarding() { Ending::WithoutResult } else { Ending::Published };
        }
    }

    pub(super) fn has_wrapped_up(&self) -> bool {
        self.ending != Ending::NotYet
    }

    pub fn is_wrapping_up(&self) -> bool {
        self.wrapping_up
    }

    /// A disk that cannot be written may never be, so its wait can be given up.
    pub(super) fn can_be_cancelled(&self) -> bool {
        !self.has_wrapped_up() && (!self.wrapping_up || self.blockage().is_some())
    }

    /// The result is good, but can no longer be added to. Nodes are left holding what they have.
    pub(super) fn is_stuck(&self) -> bool {
        self.ending == Ending::Published && self.failure.is_some()
    }

    /// Ends the recording with no result. Commands that have begun are still waited for.
    pub fn fail(&mut self, now: FleetTime, problem: Problem) {
        self.failure.get_or_insert(problem);
        if self.timeline.as_ref().is_some_and(|timeline| !timeline.has_ended(now)) {
            self.edit(Edit::End(now));
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub(super) fn append(&mut self, record: Record) {
        if !self.is_discarding() {
            self.tables_are_stale = true;
            self.actions.push(Action::Append(record));
        }
    }

    /// Changes this state and the log alike, so that a restart finds the same.
    pub(super) fn commit(&mut self, record: Record) {
        self.append(record.clone());
        self.restore(record);
        self.revision += 1;
    }

    pub(super) fn edit(&mut self, edit: Edit) {
        self.commit(Record::Edited(edit));
    }

    pub(super) fn is_discarding(&self) -> bool {
        self.cancelled || self.failure.is_some()
    }

    pub(super) fn end(&self) -> Option<FleetTime> {
        self.timeline.as_ref()?.end()
    }

    pub fn has_ended(&self, now: FleetTime) -> bool {
        self.timeline.as_ref().map_or(self.is_discarding(), |timeline| timeline.has_ended(now))
    }

    fn situation<'a>(&self, now: FleetTime, plan: &'a Plan) -> Situation<'a> {
        let is_young = self.timeline.as_ref().is_none_or(|it| now < it.start() + YOUNG_FOR);
        let pace =
            (if is_young { PACE / 2 } else { PACE }).max(PACE_PER_NODE * self.members.len() as u32);
        let probe_gap = match &self.timeline {
            Some(timeline) if timeline.has_ended(now) => Duration::MAX,
            // Knots pile up in memory meanwhile.
            Some(_) if self.log_blockage.is_some() => SCHEDULED_PROBE_GAP,
            Some(timeline) if now + pace * 3 < timeline.start() => SCHEDULED_PROBE_GAP,
            Some(timeline)
                if !timeline.may_sample_during(Span::new(now - pace, now + pace * 3)) =>
            {
                PAUSED_PROBE_GAP
            }
            _ => Duration::ZERO,
        };
        Situation {
            now,
            plan,
            pace,
            probe_gap,
            ended: self.has_ended(now),
            discarding: self.is_discarding(),
            is_blocked: self.log_blockage.is_some(),
            called_off: self.timeline.is_none() && self.is_discarding(),
        }
    }

    fn advance(&mut self, now: FleetTime, node: usize) {
        if self.is_stuck() {
            return;
        }
        let situation = self.situation(now, &self.plan);
        let member = &mut self.members[node];
        if let Some((timeline, knot)) = self.timeline.as_ref().zip(member.clock.last_knot())
            && member.begin_steering(now, self.revision)
        {
            let steering = Steering {
                timeline: timeline.from(now - STEERING_HISTORY),
                knot,
                kill: self.plan.kill,
            };
            self.actions.push(Action::Steer { node, revision: self.revision, steering });
        }
        self.actions.extend(member.next_call(node, situation).map(|call| Action::Call(node, call)));
    }

    fn commands_are_over(&self, now: FleetTime) -> bool {
        let Some(timeline) = self.timeline.as_ref().filter(|timeline| timeline.start() < now)
        else {
            return false;
        };
        if self.plan.target.is_job() {
            return self.launcher_status.is_some();
        }
        if !self.slurm_may_go_on && self.slurm_job_has_left() {
            return true;
        }
        // With no word from any node and an end in sight, the nodes are trusted to get there.
        let in_the_dark =
            || self.members.iter().all(|member| !member.is_online() && !member.written_off);
        let unfinished = || self.members.iter().filter(|member| member.may_have_command_running());
        // Such a target has no end of its own, so an outage does not stand for one.
        if matches!(&self.plan.target, Target::Attach(target) if !matches!(target, Attach::Pids(_)))
        {
            return unfinished().all(|member| member.written_off);
        }
        unfinished().all(|member| member.is_past_grace(now, self.plan.grace))
            && !(timeline.end().is_some() && unfinished().next().is_some() && in_the_dark())
    }

    fn waits_for_nodes(&self, now: FleetTime) -> bool {
        let end = self.end().unwrap_or(now);
        let holds_up =
            |member: &Member| member.holds_up_result(now, end, self.plan.grace, self.plan.kill);
        !self.is_discarding() && self.members.iter().any(holds_up)
    }
}
