//! All that a pipeline shares with other threads: control and an inbox flow in, status flows out.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fleetprof_core::batch::Pid;
use fleetprof_core::clock::node_now;
use fleetprof_core::ids::RecordingId;
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::sync::lock;
use fleetprof_core::time::{NodeTime, Span, clip};
use fleetprof_core::timeline::SamplingState;
use fleetprof_shared::protocol::messages::ProcessInfo;
use fleetprof_stacks::Record;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::UnboundedSender;

use super::cpu_usage::CpuUsage;
use crate::host::node_files::NodeFiles;

const RESTARTED: &str = "its agent was restarted";

/// No lock here is held across disk or network I/O. `status` is locked before `control`.
pub struct PipelineHandle {
    pub id: RecordingId,
    control: Mutex<PipelineControl>,
    inbox: Mutex<Vec<TargetEvent>>,
    status: Mutex<PipelineStatus>,
    /// The CPU time that the kernel has accounted to the target. Only the ring reader adds to it.
    pub target_cpu_ns: AtomicU64,
    pub node_files: Arc<NodeFiles>,
    /// An eventfd that the ring reader polls with its rings. The reader resets it before reading
    /// the control and the inbox, so no wake-up is lost.
    pub(super) wake_fd: OwnedFd,
    pull_hints: UnboundedSender<RecordingId>,
}

/// What the pipeline's threads are to do. They act on the latest value.
#[derive(Clone, Default)]
pub struct PipelineControl {
    pub timeline: Option<Arc<NodeTimeline>>,
    /// Sampling is to stop now, whatever the timeline says.
    pub is_halted: bool,
    /// Set if the halt is because the job's last rank on this host has exited.
    pub last_rank_exit: Option<NodeTime>,
    /// A snapshot waits for everything up to this time to be sealed.
    pub seal_by: NodeTime,
    /// The thinning that the data limit calls for.
    pub one_in: u32,
    /// A runtime wants its samples unwound at once.
    pub is_urgent: bool,
}

/// A fact about the target that the rings do not carry. The ring reader adds it to a round.
pub enum TargetEvent {
    Warning(String),
    Synthetic(Record),
    /// A process that was already running when its events were opened.
    Found(Pid),
    /// A running process that turned out to have the ITT library mapped.
    Instrumented(Pid),
    /// The launched command's usage, read just before it was reaped.
    FinalUsage(Pid, CpuUsage),
    /// A new child, and its parent, which has lost its events.
    UnfollowedChild(Pid, Pid),
}

/// What the pipeline has produced so far.
#[derive(Default)]
pub struct PipelineStatus {
    pub samples: u64,
    pub lost_samples: u64,
    pub sealed_until: NodeTime,
    /// The last batch is in the spool, and the perf events are closed.
    pub all_sealed: bool,
    /// Why the node stopped early or has gaps.
    pub incomplete_reason: Option<String>,
    pub processes: Vec<ProcessInfo>,
    /// When the target was last seen to exchange data, if that is measured.
    pub traffic_at: Option<NodeTime>,
}

impl PipelineStatus {
    pub fn after_restart() -> Self {
        Self { incomplete_reason: Some(RESTARTED.into()), ..Self::default() }
    }
}

impl PipelineHandle {
    pub fn new(
        id: RecordingId,
        status: PipelineStatus,
        pull_hints: UnboundedSender<RecordingId>,
    ) -> io::Result<Arc<Self>> {
        let wake_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (control, inbox, target_cpu_ns, node_files) = Default::default();
        let status = Mutex::new(status);
        Ok(Arc::new(Self {
            id,
            control,
            inbox,
            status,
            target_cpu_ns,
            node_files,
            wake_fd,
            pull_hints,
        }))
    }

    pub fn control(&self) -> PipelineControl {
        lock(&self.control).clone()
    }

    pub fn set_timeline(&self, timeline: NodeTimeline) {
        lock(&self.control).timeline = Some(Arc::new(timeline));
        self.wake();
    }

    pub fn halt(&self, reason: &str) {
        // The status stays locked, so that the halt and its reason are only ever seen together.
        let mut status = self.status_mut();
        if !status.all_sealed {
            // The coordinator has heard of a restart already.
            status.incomplete_reason.take_if(|earlier| earlier == RESTARTED);
            status.incomplete_reason.get_or_insert_with(|| reason.to_owned());
        }
        lock(&self.control).is_halted = true;
        self.wake();
    }

    pub fn halt_after_last_rank(&self) {
        let mut control = lock(&self.control);
        (control.is_halted, control.last_rank_exit) = (true, Some(node_now()));
        self.wake();
    }

    pub fn request_seal(&self, until: NodeTime) {
        let mut control = lock(&self.control);
        control.seal_by = control.seal_by.max(until);
        self.wake();
    }

    pub(super) fn set_thinning(&self, one_in: u32) {
        lock(&self.control).one_in = one_in;
    }

    pub(super) fn set_urgent(&self, is_urgent: bool) {
        if !std::mem::replace(&mut lock(&self.control).is_urgent, is_urgent) && is_urgent {
            self.wake();
        }
    }

    /// The ring reader takes `events` together, at its next round. [`Self::wake`] starts one now.
    pub fn post(&self, events: impl IntoIterator<Item = TargetEvent>) {
        lock(&self.inbox).extend(events);
    }

    pub(super) fn take_events(&self) -> Vec<TargetEvent> {
        std::mem::take(&mut lock(&self.inbox))
    }

    pub fn wake(&self) {
        // The only failure is a full counter, which wakes the ring reader just as well.
        let _ = rustix::io::write(&self.wake_fd, &1u64.to_ne_bytes());
    }

    pub fn status(&self) -> impl Deref<Target = PipelineStatus> {
        lock(&self.status)
    }

    pub(super) fn status_mut(&self) -> MutexGuard<'_, PipelineStatus> {
        lock(&self.status)
    }

    /// Logs `reason`, and reports it unless there is an earlier one.
    pub(super) fn mark_incomplete(&self, reason: String) {
        tracing::warn!(recording = %self.id, "{reason}");
        self.status_mut().incomplete_reason.get_or_insert(reason);
    }

    /// Says that the last batch is sealed. Call it as the sealing thread ends, even in a panic.
    pub(super) fn finish(&self) {
        if std::thread::panicking() {
            self.mark_incomplete("its agent hit a bug; see the agent's log".into());
        }
        self.status_mut().all_sealed = true;
        self.hint_pull();
    }

    /// Tells the coordinator, if it is listening, not to wait for its next regular pull.
    pub fn hint_pull(&self) {
        let _ = self.pull_hints.send(self.id.clone());
    }
}

impl PipelineControl {
    pub fn has_ended(&self) -> bool {
        let Some(node) = &self.timeline else { return self.is_halted };
        self.is_halted || node.timeline.has_ended(node.sync_point.to_fleet(node_now()))
    }

    pub fn time_since_start(&self) -> Duration {
        let Some(node) = &self.timeline else { return Duration::ZERO };
        node.sync_point.to_fleet(node_now()).since(node.timeline.start())
    }

    /// The sampling and standby time that is still planned. `None` if the timeline has no end.
    pub fn sampling_left(&self) -> Option<Duration> {
        let NodeTimeline { timeline, sync_point, .. } = self.timeline.as_deref()?;
        let rest = Span::new(sync_point.to_fleet(node_now()), timeline.end()?);
        let spans = [SamplingState::On, SamplingState::Standby].map(|state| timeline.spans(state));
        let left = spans.iter().flat_map(|spans| clip(spans, rest));
        Some(left.map(|span| span.end.since(span.start)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handle(status: PipelineStatus) -> Arc<PipelineHandle> {
        let (pull_hints, _) = tokio::sync::mpsc::unbounded_channel();
        PipelineHandle::new("test".parse().unwrap(), status, pull_hints).unwrap()
    }

    #[test]
    fn a_halt_wakes_the_reader_and_its_reason_replaces_only_that_of_a_restart() {
        let handle = handle(PipelineStatus::after_restart());
        let is_woken = || rustix::io::read(&handle.wake_fd, &mut [0; 8]).is_ok();
        assert!(!is_woken());
        handle.halt("first");
        handle.halt("second");
        assert!(is_woken() && handle.control().has_ended());
        assert_eq!(handle.status().incomplete_reason.as_deref(), Some("first"));
    }

    #[test]
    fn a_halt_after_the_last_batch_leaves_the_node_complete() {
        let handle = handle(PipelineStatus { all_sealed: true, ..PipelineStatus::default() });
        handle.halt("it was released");
        assert_eq!(handle.status().incomplete_reason, None);
    }
}
