//! Read-only views of the state machine, for the runner, the manifest and operators.

use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::problem::OWN_FAILURE_STATUS;
use fleetprof_core::time::{FleetTime, nanos};
use fleetprof_core::timeline::{SamplingState, Timeline};
use fleetprof_results::manifest::{Manifest, RecordingState};
use fleetprof_shared::protocol::messages::CommandState;

use super::RecordingMachine;
use super::node::RecordingNode;
use crate::api::{NodeStatus, RecordingOverview};

const MAX_UPCOMING: usize = 6;

impl RecordingMachine {
    pub fn nodes(&self) -> &[RecordingNode] {
        &self.nodes
    }

    pub fn names(&self) -> &[NodeName] {
        &self.names
    }

    pub fn index_of(&self, name: &NodeName) -> Option<usize> {
        self.indices.get(name).copied()
    }

    /// The start time, once it is chosen.
    pub fn start(&self) -> Option<FleetTime> {
        self.timeline.as_ref().map(Timeline::start)
    }

    pub fn is_wrapping_up(&self) -> bool {
        self.wrapping_up
    }

    pub fn is_log_blocked(&self) -> bool {
        self.log_error.is_some()
    }

    pub fn state(&self, now: FleetTime) -> RecordingState {
        match self.timeline.as_ref().filter(|timeline| timeline.start() <= now) {
            _ if self.has_result.is_some() => self.final_state(),
            _ if self.has_ended(now) => RecordingState::Finalizing,
            None => RecordingState::Scheduled,
            Some(line) if line.state_at(now) == SamplingState::On => RecordingState::Running,
            Some(_) => RecordingState::Paused,
        }
    }

    /// The state that the recording ends in, unless something goes wrong first.
    pub fn final_state(&self) -> RecordingState {
        match self.has_result == Some(true) || !self.is_discarding() {
            true => RecordingState::Finished,
            false if self.cancelled => RecordingState::Cancelled,
            false => RecordingState::Failed,
        }
    }

    pub fn discards_raw_log(&self) -> bool {
        self.plan.output.discard_raw && self.has_result == Some(true) && self.failure.is_none()
    }

    /// Whether nothing more will happen, unless an absent node returns. The runner can then stop.
    pub fn is_done(&self, now: FleetTime) -> bool {
        let end = self.end().unwrap_or(now);
        let has_work = |node: &RecordingNode| node.has_work_left(now, end, self.plan.grace);
        let has_no_work = || !self.tables_are_stale && !self.nodes.iter().any(has_work);
        let is_at_rest = self.has_result.is_some() && !self.wrapping_up && !self.awaits_launcher();
        is_at_rest && (self.has_failed_after_result() || has_no_work())
    }

    pub fn has_all_data_from(&self, name: &NodeName) -> bool {
        self.index_of(name).is_some_and(|index| self.nodes[index].outcome.all_stored)
    }

    /// The status of the command that failed first. If none failed, it is fleetprof's own failure
    /// status when a command's status is unknown, no command ran, or the target was missed.
    pub fn exit_status(&self) -> u8 {
        if let Some(status @ 1..) = self.launcher_status.filter(|_| self.plan.target.is_job()) {
            return status;
        }
        if let Some(failure) = &self.failure {
            return failure.exit_status();
        }
        let otherwise = self.missed_target().map_or(0, |problem| problem.exit_status());
        if !self.plan.target.is_launch() {
            return otherwise;
        }
        let failure = |node: &RecordingNode| {
            let when = match (node.outcome.command, node.clock.last_sync_point()) {
                (CommandState::Exited { at, .. }, Some(point)) => point.to_fleet(at),
                _ => self.created,
            };
            node.outcome.exit_code().filter(|code| *code != 0).map(|code| (when, code as u8))
        };
        // A node that was lost while its command was held may have launched it since.
        let is_unknown = |node: &RecordingNode| match node.outcome.command {
            CommandState::Held => node.armed.is_some() && !self.cancelled,
            command => matches!(command, CommandState::Running | CommandState::Unknown),
        };
        let ran =
            |node: &RecordingNode| matches!(node.outcome.command, CommandState::Exited { .. });
        match self.nodes.iter().filter_map(failure).min_by_key(|(when, _)| *when) {
            Some((_, status)) => status,
            None if self.nodes.iter().any(is_unknown) => OWN_FAILURE_STATUS,
            None if !self.cancelled && !self.nodes.iter().any(ran) => OWN_FAILURE_STATUS,
            None => otherwise,
        }
    }

    pub(super) fn storage_error(&self) -> Option<&String> {
        let of_output = || self.nodes.iter().find_map(|node| node.output_error.as_ref());
        self.log_error.as_ref().or(self.table_error.as_ref()).or_else(of_output)
    }

    pub fn overview(&self, now: FleetTime) -> RecordingOverview {
        let commands = self.nodes.iter().filter(|node| node.is_running_command()).count();
        let sampling = self.nodes.iter().filter(|node| node.is_online() && !node.is_finished());
        RecordingOverview {
            state: self.state(now),
            now,
            start: self.start(),
            end: self.end(),
            nodes: self.nodes.len(),
            nodes_present: self.nodes.iter().filter(|node| node.is_present()).count(),
            samples: self.nodes.iter().map(|node| node.samples).sum(),
            lost_samples: self.nodes.iter().map(|node| node.lost_samples).sum(),
            commands_running: commands + usize::from(self.awaits_launcher()),
            upcoming: self.upcoming(now),
            finalization: None,
            storage_error: self.storage_error().cloned(),
            health_reason: self.health_problem(now),
            quiet_ns: sampling.filter_map(|node| node.latest.quiet_ns).min(),
            failure: self
                .failure
                .clone()
                .or_else(|| self.has_result.and_then(|_| self.missed_target())),
            exit_status: self.is_done(now).then(|| self.exit_status()),
        }
    }

    /// Brings `saved` up to date. `is_over` says that the tables are in place, which the machine
    /// is told only after the manifest is written.
    pub fn updated_manifest(&self, now: FleetTime, saved: &Manifest, is_over: bool) -> Manifest {
        let RecordingOverview { state, failure, nodes, end, exit_status, .. } = self.overview(now);
        let failure = failure.or_else(|| is_over.then(|| self.missed_target())?);
        let start = self.timeline.as_ref().map(|timeline| self.plan.timing.result_start(timeline));
        Manifest {
            state: if is_over || saved.state.is_over() { self.final_state() } else { state },
            error: failure.map(|problem| problem.message),
            nodes,
            start_ns: start.map(|time| time.0),
            end_ns: end.map(|time| time.0),
            exit_status,
            ..saved.clone()
        }
    }

    /// The next few instants of the timeline, each with what happens then.
    fn upcoming(&self, now: FleetTime) -> Vec<(FleetTime, String)> {
        let Some(timeline) = &self.timeline else { return Vec::new() };
        let (start, end) = (timeline.start(), timeline.end().unwrap_or(FleetTime::NEVER));
        let windows = timeline.trimmed_before(now).windows().into_iter();
        let switches = windows.flat_map(|span| [(span.start, "resume"), (span.end, "pause")]);
        let switches = switches.filter(|(at, _)| start < *at && *at < end);
        let last = (end, if self.cancel_at.is_some_and(|at| at <= end) { "cancel" } else { "end" });
        let all = [(start, "start")].into_iter().chain(switches).chain([last]);
        let ahead = all.filter(|(at, _)| now < *at && *at < FleetTime::NEVER);
        ahead.take(MAX_UPCOMING).map(|(at, what)| (at, what.to_owned())).collect()
    }

    /// Leaves `processes` empty, since only the agents know those.
    pub fn node_statuses(&self, id: &RecordingId, now: FleetTime) -> Vec<NodeStatus> {
        let recording_state = self.state(now);
        let status = |(name, node): (&NodeName, &RecordingNode)| {
            let (outcome, point) = (&node.outcome, node.clock.last_sync_point());
            let reason = outcome.refusal_message().or(outcome.trouble.clone());
            let clock_error = point.map(|last| last.error_at(last.node + now.since(last.fleet)));
            NodeStatus {
                recording: id.to_string(),
                recording_state,
                node: name.to_string(),
                state: match outcome.refusal {
                    Some(_) => "missing".into(),
                    None if outcome.all_stored => "finished".into(),
                    None if !node.is_online() => "offline".into(),
                    None if !node.is_ready() => "arming".into(),
                    None => recording_state.to_string(),
                },
                reason: reason.or(outcome.unmatched.clone()).or(outcome.output_trouble.clone()),
                samples: node.samples,
                lost_samples: node.lost_samples,
                clock_error_ns: clock_error.map(nanos),
                command_running: node.is_running_command(),
                exit_code: outcome.exit_code().map(i64::from),
                processes: Vec::new(),
            }
        };
        self.names.iter().zip(&self.nodes).map(status).collect()
    }
}
