//! One recording on this node, as the coordinator's requests see it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_core::batch::Pid;
use fleetprof_core::clock::node_now;
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::sync::lock;
use fleetprof_shared::protocol::messages::{
    Armed, CommandState, NodeProgress, PeekRequest, ProcessInfo, PullRequest, PullResponse,
};

use crate::pipeline::PipelineHandle;
use crate::spool::Spool;
use crate::target::ProcessTree;

/// A stalled pipeline costs a snapshot its last moments, and no more.
const SEAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The locks are taken in the order of the fields, and before the pipeline's.
pub struct NodeRecording {
    pub armed: Armed,
    pub spool: Arc<Spool>,
    pub(super) pipeline: Arc<PipelineHandle>,
    /// Under `--keep-last`, batches stay in the spool until sampling ends.
    pub(super) retains_batches: bool,
    phase: Mutex<Phase>,
    /// Held while the command's process tree is being terminated.
    terminating: Mutex<()>,
    target: Mutex<TargetStatus>,
}

#[derive(PartialEq)]
enum Phase {
    Active,
    /// The agent is stopping, and the next one is to carry on.
    Suspended,
    Released,
}

/// What has become of the target. The supervisor thread writes all but the last two fields.
#[derive(Default)]
pub struct TargetStatus {
    pub command: CommandState,
    /// The command, or under `--multiple-runs` its latest run.
    pub launched: Option<Pid>,
    pub no_match_reason: Option<String>,
    pub job_has_left: bool,
    /// The command's processes that were still running when sampling ended.
    pub survivors: Option<ProcessTree>,
    pub was_killed: bool,
}

impl NodeRecording {
    pub(super) fn new(armed: Armed, spool: Spool, pipeline: Arc<PipelineHandle>) -> Self {
        let (spool, phase) = (Arc::new(spool), Mutex::new(Phase::Active));
        let (terminating, target) = Default::default();
        Self { armed, spool, pipeline, retains_batches: false, phase, terminating, target }
    }

    pub(super) fn target(&self) -> MutexGuard<'_, TargetStatus> {
        lock(&self.target)
    }

    pub(super) fn progress(&self) -> NodeProgress {
        let (target, pipeline) = (self.target(), self.pipeline.status());
        NodeProgress {
            command: target.command,
            all_sealed: pipeline.all_sealed,
            samples: pipeline.samples,
            lost_samples: pipeline.lost_samples,
            incomplete_reason: pipeline.incomplete_reason.clone(),
            output_trouble: None,
            no_match_reason: target.no_match_reason.clone().filter(|_| pipeline.samples == 0),
            job_has_left: target.job_has_left,
            quiet_ns: pipeline.traffic_at.map(|at| node_now().since(at).as_nanos() as u64),
        }
    }

    pub fn set_timeline(self: &Arc<Self>, timeline: NodeTimeline) {
        let kill = timeline.kill;
        self.pipeline.set_timeline(timeline);
        // The unwinder thread sets the survivors and then reads the timeline, so no kill is missed.
        if kill && self.target().survivors.is_some() {
            let recording = self.clone();
            std::thread::spawn(move || recording.kill_survivors_if_asked());
        }
    }

    /// Reads the disk. If that fails, `all_sealed` is withheld so that another pull follows.
    pub fn pull(&self, request: PullRequest) -> PullResponse {
        // The progress is read first, so `all_sealed` never comes without the last batch.
        let mut response = PullResponse { progress: self.progress(), ..PullResponse::default() };
        let mut served = Ok(());
        if !self.retains_batches || response.progress.all_sealed {
            if request.progress_only {
                response.has_more_batches = !self.spool.is_empty();
            } else {
                served = self.spool.serve_batches(request.acknowledged, &mut response);
            }
        }
        // The coordinator must see an outage, and not the end of this node's part.
        if *lock(&self.phase) == Phase::Suspended {
            response.progress.all_sealed = false;
            if response.progress.command == CommandState::Detached {
                response.progress.command = CommandState::Attached;
            }
            // Only the next pull acknowledges these batches.
            if !response.batches.is_empty() {
                self.pipeline.hint_pull();
            }
        }
        if let Err(error) = served.and_then(|()| self.spool.serve_output(request, &mut response)) {
            let reason = format!("its spool could not be read: {error:#}");
            (response.progress.all_sealed, response.progress.incomplete_reason) =
                (false, Some(reason));
        }
        response
    }

    /// Copies retained batches for a snapshot. Waits until the span is sealed, and reads the disk.
    pub fn peek(&self, request: PeekRequest) -> Result<PullResponse> {
        let (began, end) = (node_now(), request.span.end);
        self.spool.pin(request.span.start, began);
        let is_sealed = || self.is_all_sealed() || self.pipeline.status().sealed_until >= end;
        while request.after.is_none() && node_now().since(began) < SEAL_TIMEOUT && !is_sealed() {
            self.pipeline.request_seal(end);
            std::thread::sleep(Duration::from_millis(10));
        }
        let mut response = PullResponse::default();
        self.spool.peek(request, &mut response)?;
        response.progress = self.progress();
        // Once all is sealed, pulls take the batches away.
        ensure!(!response.progress.all_sealed, "it has stopped sampling");
        Ok(response)
    }

    pub fn has_started(&self) -> bool {
        self.target().command != CommandState::Held
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        self.pipeline.status().processes.clone()
    }

    /// With the command, which `processes` lacks until the pipeline has read of its start.
    pub(super) fn pids(&self) -> Vec<Pid> {
        let seen = self.processes().into_iter().map(|process| Pid(process.pid));
        let target = self.target();
        seen.chain(target.launched.filter(|_| !target.command.is_over())).collect()
    }

    pub fn is_all_sealed(&self) -> bool {
        self.pipeline.status().all_sealed
    }

    /// Stops sampling because the agent is exiting. A successor is an agent that may start later.
    pub fn stop_with_agent(&self, has_successor: bool) {
        let mut phase = lock(&self.phase);
        let NodeProgress { all_sealed, command, .. } = self.progress();
        if *phase == Phase::Active && has_successor && !all_sealed && !command.is_over() {
            *phase = Phase::Suspended;
        }
        self.pipeline.halt("its agent was stopped");
    }

    /// Whether a stopping agent has no more to hand over. Only a release shows that the coordinator
    /// has the last pull, but none comes for a suspended recording, or while the command runs.
    pub fn is_handed_over(&self) -> bool {
        let (phase, progress) = (lock(&self.phase), self.progress());
        let expects_release = *phase == Phase::Active && progress.command.is_over();
        *phase == Phase::Released
            || (progress.all_sealed && !expects_release && self.spool.is_empty())
    }

    pub(super) fn release(&self) {
        self.pipeline.halt("it was released");
        self.spool.delete();
        *lock(&self.phase) = Phase::Released;
    }

    pub(super) fn is_released(&self) -> bool {
        *lock(&self.phase) == Phase::Released
    }

    /// The command's end may end this agent, so it is not announced while survivors are being killed.
    pub(super) fn conclude(&self, command: CommandState) {
        let _terminating = lock(&self.terminating);
        self.target().command = command;
        self.pipeline.hint_pull();
    }

    pub(super) fn kill_survivors_if_asked(&self) {
        let (_terminating, mut target) = (lock(&self.terminating), self.target());
        // A halt is not enough: an agent that is stopped early has not ended the recording.
        let is_due = |node: Arc<NodeTimeline>| node.kill && node.directive(node_now()).is_finished;
        let is_asked = self.pipeline.control().timeline.is_some_and(is_due);
        if let Some(survivors) = target.survivors.take_if(|_| is_asked) {
            target.was_killed = true;
            drop(target);
            survivors.terminate();
        }
    }
}
