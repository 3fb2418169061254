//! What a recording looks like from outside.

use fleetprof_results::manifest::State;
use fleetprof_shared::messages::CommandState;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::problem::OWN_FAILURE;
use fleetprof_shared::time::{FleetTime, nanos};
use fleetprof_shared::timeline::{Gate, Timeline};

use super::Recording;
use super::machine::Ending;
use super::member::Member;
use crate::api::{NodeStatus, Overview};

const UPCOMING: usize = 6;

impl Recording {
    pub fn state(&self, now: FleetTime) -> State {
        match &self.timeline {
            _ if self.has_wrapped_up() => self.final_state(),
            _ if self.has_ended(now) => State::Finalizing,
            Some(timeline) if now < timeline.start() => State::Scheduled,
            Some(timeline) if timeline.gate_at(now) == Gate::On => State::Running,
            Some(_) => State::Paused,
            None => State::Scheduled,
        }
    }

    pub fn final_state(&self) -> State {
        match self.failure {
            _ if self.ending == Ending::Published => State::Finished,
            _ if self.cancelled => State::Cancelled,
            Some(_) => State::Failed,
            None => State::Finished,
        }
    }

    pub fn discards_raw_log(&self) -> bool {
        self.plan.output.discard_raw && self.ending == Ending::Published && !self.is_stuck()
    }

    /// Nothing more will happen, unless an absent node returns.
    pub fn is_settled(&self, now: FleetTime) -> bool {
        let end = self.end().unwrap_or(now);
        let has_business = |member: &Member| member.has_business(now, end, self.plan.grace);
        let is_done = || !self.tables_are_stale && !self.members.iter().any(has_business);
        let is_at_rest = self.has_wrapped_up() && !self.wrapping_up && !self.awaits_launcher();
        is_at_rest && (self.is_stuck() || is_done())
    }

    /// Whether the node has handed over all that it ever will.
    pub fn is_done_with(&self, name: &NodeName) -> bool {
        self.members.iter().any(|member| member.name == *name && member.outcome.all_stored)
    }

    /// The first failure among the commands. With none, it is our failure if we do not know
    /// how one ended, or if none ran.
    pub fn exit_status(&self) -> u8 {
        if let Some(status @ 1..) = self.launcher_status.filter(|_| self.plan.target.is_job()) {
            return status;
        }
        if let Some(failure) = &self.failure {
            return failure.exit_status();
        }
        if !self.plan.target.is_launch() {
            return 0;
        }
        let failure = |member: &Member| {
            let when = match (member.outcome.command, member.clock.last_knot()) {
                (CommandState::Exited { at, .. }, Some(knot)) => knot.to_fleet(at),
                _ => self.created,
            };
            member.outcome.exit_code().filter(|code| *code != 0).map(|code| (when, code as u8))
        };
        // A node that was lost while its command was held may have launched it since.
        let is_unknown = |member: &Member| match member.outcome.command {
            CommandState::Held => member.armed.is_some() && !self.cancelled,
            command => matches!(command, CommandState::Running | CommandState::Unknown),
        };
        let has_run =
            |member: &Member| matches!(member.outcome.command, CommandState::Exited { .. });
        match self.members.iter().filter_map(failure).min_by_key(|(when, _)| *when) {
            Some((_, status)) => status,
            None if self.members.iter().any(is_unknown) => OWN_FAILURE,
            None if !self.cancelled && !self.members.iter().any(has_run) => OWN_FAILURE,
            None => 0,
        }
    }

    pub(super) fn blockage(&self) -> Option<&String> {
        let of_output = || self.members.iter().find_map(|member| member.output_blockage.as_ref());
        self.log_blockage.as_ref().or(self.table_blockage.as_ref()).or_else(of_output)
    }

    pub fn overview(&self, now: FleetTime) -> Overview {
        let count = |wanted: fn(&Member) -> bool| {
            self.members.iter().filter(|member| wanted(member)).count()
        };
        Overview {
            state: self.state(now),
            now,
            start: self.timeline.as_ref().map(Timeline::start),
            end: self.end(),
            nodes: self.members.len(),
            nodes_present: count(|member| member.is_ready() || member.outcome.all_stored),
            samples: self.members.iter().map(|member| member.samples).sum(),
            lost_samples: self.members.iter().map(|member| member.lost_samples).sum(),
            commands_running: count(Member::is_running_command)
                + usize::from(self.awaits_launcher()),
            upcoming: self.upcoming(now),
            finalization: None,
            blockage: self.blockage().cloned(),
            failure: self.failure.clone(),
            exit_status: self.is_settled(now).then(|| self.exit_status()),
        }
    }

    fn upcoming(&self, now: FleetTime) -> Vec<(FleetTime, String)> {
        let Some(timeline) = &self.timeline else { return Vec::new() };
        let (start, end) = (timeline.start(), timeline.end().unwrap_or(FleetTime::NEVER));
        let windows = timeline.from(now).windows();
        let switches =
            windows.iter().flat_map(|window| [(window.start, "resume"), (window.end, "pause")]);
        let last = (end, if self.cancel_at.is_some_and(|at| at <= end) { "cancel" } else { "end" });
        let all = [(start, "start")]
            .into_iter()
            .chain(switches.filter(|(at, _)| start < *at && *at < end))
            .chain([last]);
        let ahead = all.filter(|(at, _)| now < *at && *at < FleetTime::NEVER);
        ahead.take(UPCOMING).map(|(at, what)| (at, what.to_owned())).collect()
    }

    /// Without the processes, which only the nodes know.
    pub fn node_statuses(&self, id: &RecordingId, now: FleetTime) -> Vec<NodeStatus> {
        let recording_state = self.state(now);
        let status = |member: &Member| NodeStatus {
            recording: id.to_string(),
            recording_state,
            node: member.name.to_string(),
            state: match () {
                () if member.outcome.refusal.is_some() => "missing".into(),
                () if member.outcome.all_stored => "finished".into(),
                () if !member.is_online() => "offline".into(),
                () if !member.is_ready() => "arming".into(),
                () => recording_state.to_string(),
            },
            reason: member
                .outcome
                .refusal
                .as_ref()
                .map(|problem| problem.message.clone())
                .or(member.outcome.trouble.clone())
                .or(member.outcome.unmatched.clone()),
            samples: member.samples,
            lost_samples: member.lost_samples,
            clock_error_ns: member
                .clock
                .last_knot()
                .map(|knot| nanos(knot.error_at(knot.node + now.since(knot.fleet)))),
            command_running: member.is_running_command(),
            exit_code: member.outcome.exit_code().map(i64::from),
            processes: Vec::new(),
        };
        self.members.iter().map(status).collect()
    }
}
