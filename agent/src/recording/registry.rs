//! The recordings that this agent holds. A recording outlives its agent: the next agent serves the
//! spool, and attaches to the target again.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use fleetprof_core::batch::Pid;
use fleetprof_core::clock::boot_id;
use fleetprof_core::collection::Collector;
use fleetprof_core::ids::RecordingId;
use fleetprof_core::limits::MAX_RECORDINGS;
use fleetprof_core::plan::{Attach, Target};
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_shared::os::files::create_private_folder;
use fleetprof_shared::protocol::messages::{Armed, Assignment, CommandState};
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::arm::arm;
use super::arm_dump::arm_dump;
use super::node_recording::NodeRecording;
use super::settings::{AgentMode, AgentSettings};
use super::supervisor::wait_for_orphan;
use crate::host::proc::is_alive_since;
use crate::pipeline::{PipelineHandle, PipelineStatus};
use crate::spool::{Spool, StartNote};
use crate::target::ProcessTree;

pub struct RecordingRegistry {
    folder: PathBuf,
    pub settings: AgentSettings,
    recordings: Mutex<BTreeMap<RecordingId, Arc<NodeRecording>>>,
    /// The notes of recordings that an earlier agent left running, until they are armed again. This
    /// lock also lets one request at a time add or remove a recording, without blocking lookups.
    interrupted: Mutex<BTreeMap<RecordingId, StartNote>>,
    pull_hints: UnboundedSender<RecordingId>,
    /// Set when a one-off agent is done: its recording was released, or could not be armed.
    pub outcome: SetOnce<Result<(), Problem>>,
}

impl RecordingRegistry {
    /// Recovers the spools that an earlier agent left. Also returns the recordings' pull hints.
    pub fn open(
        folder: PathBuf,
        settings: AgentSettings,
    ) -> Result<(Self, UnboundedReceiver<RecordingId>)> {
        create_private_folder(&folder)?;
        let (pull_hints, hint_receiver) = unbounded_channel();
        let (recordings, interrupted, outcome) = Default::default();
        let registry = Self { folder, settings, recordings, interrupted, pull_hints, outcome };
        for entry in fs::read_dir(&registry.folder)? {
            if let Some(Ok(id)) = entry?.file_name().to_str().map(str::parse) {
                registry.recover(id)?;
            }
        }
        Ok((registry, hint_receiver))
    }

    fn open_spool(&self, id: &RecordingId) -> Result<Spool> {
        Spool::open(self.folder.join(id.as_str()), self.settings.spool_bytes)
    }

    /// Adds a recording that an earlier agent left. It has batches to pull, but no threads.
    fn recover(&self, id: RecordingId) -> Result<()> {
        let spool = self.open_spool(&id)?;
        let Some(note) = spool.load_note()? else {
            spool.delete();
            return Ok(());
        };
        let status = PipelineStatus { all_sealed: true, ..PipelineStatus::after_restart() };
        let pipeline = PipelineHandle::new(id.clone(), status, self.pull_hints.clone())?;
        let recording = NodeRecording::new(note.armed.clone(), spool, pipeline);
        recording.target().command = note.command;
        if !note.command.is_over() {
            recording.target().command = CommandState::Unknown;
            lock(&self.interrupted).insert(id.clone(), note);
        }
        lock(&self.recordings).insert(id, Arc::new(recording));
        Ok(())
    }

    pub fn arm(&self, id: RecordingId, assignment: &Assignment) -> Result<Armed> {
        let armed = self.arm_once(id, assignment).map_err(Problem::from);
        Ok(armed.inspect_err(|problem| self.end_if_idle(Err(problem.clone())))?)
    }

    /// A stack dump comes and goes beside a one-off agent's recording.
    fn end_if_idle(&self, outcome: Result<(), Problem>) {
        if lock(&self.recordings).is_empty() {
            let _ = self.outcome.set(outcome);
        }
    }

    fn arm_once(&self, id: RecordingId, assignment: &Assignment) -> Result<Armed> {
        let mut interrupted = lock(&self.interrupted);
        if let Ok(recording) = self.get(&id) {
            if let Some(note) = interrupted.remove(&id)
                && let Err(error) = self.resume(&id, assignment, &note)
            {
                tracing::info!(recording = %id, "not sampled again, because {error:#}");
                watch_command(recording.clone(), &note)?;
            }
            return Ok(recording.armed.clone());
        }
        ensure!(
            lock(&self.recordings).len() < MAX_RECORDINGS,
            "its agent has {MAX_RECORDINGS} recordings, which is the limit; stop some of them"
        );
        ensure!(assignment.may_start, "its agent no longer has this recording");
        ensure!(
            self.settings.allow_launch || !assignment.target.is_launch(),
            Problem::usage("its agent does not run commands; restart it with --allow-launch")
        );
        let remove_spool = |_: &_| _ = fs::remove_dir_all(self.folder.join(id.as_str()));
        let armed = self.start(&id, assignment, None).inspect_err(remove_spool)?;
        // Only the first word is logged. Arguments may hold secrets, and the audit log has them.
        let target = assignment.target.masked().to_args().into_iter().next().unwrap_or_default();
        tracing::info!(recording = %id, "armed for {target:?}");
        Ok(armed)
    }

    fn resume(&self, id: &RecordingId, assignment: &Assignment, note: &StartNote) -> Result<()> {
        let target = remaining_target(note, assignment)?;
        self.start(id, &Assignment { target, ..assignment.clone() }, Some(note.clone()))?;
        tracing::info!(recording = %id, "sampling again");
        Ok(())
    }

    fn start(
        &self,
        id: &RecordingId,
        assignment: &Assignment,
        note: Option<StartNote>,
    ) -> Result<Armed> {
        let max_bytes = assignment.keep_last.map_or(u64::MAX, |_| assignment.limits.data_bytes);
        let spool = self.open_spool(id)?.with_batches_up_to(max_bytes);
        let (samples, lost_samples) =
            (assignment.received.samples, assignment.received.lost_samples);
        let resumed = PipelineStatus { samples, lost_samples, ..PipelineStatus::after_restart() };
        let status = if note.is_some() { resumed } else { PipelineStatus::default() };
        let pipeline = PipelineHandle::new(id.clone(), status, self.pull_hints.clone())?;
        let recording = if assignment.collection.has(Collector::Stacks) {
            let watched = match &assignment.target {
                Target::Attach(Attach::Recording(watched)) => Some(self.get(watched)?),
                _ => None,
            };
            arm_dump(assignment, &self.settings, spool, pipeline, watched)?
        } else {
            arm(assignment, &self.settings, spool, pipeline, note)?
        };
        lock(&self.recordings).insert(id.clone(), recording.clone());
        Ok(recording.armed.clone())
    }

    pub fn release(&self, id: &RecordingId) {
        let mut interrupted = lock(&self.interrupted);
        interrupted.remove(id);
        let recording = lock(&self.recordings).remove(id);
        if let Some(recording) = recording {
            recording.release();
            tracing::info!(recording = %id, "released");
        }
        self.end_if_idle(Ok(()));
    }

    /// Lets a job's agent exit once its ranks have, instead of staying for later Slurm steps.
    pub fn await_no_more_steps(&self) {
        if let AgentMode::Job(socket) = &self.settings.mode {
            socket.awaits_more_steps.store(false, Ordering::Relaxed);
        }
    }

    pub fn get(&self, id: &RecordingId) -> Result<Arc<NodeRecording>> {
        let recording = lock(&self.recordings).get(id).cloned();
        recording.ok_or_else(|| anyhow::anyhow!("its agent does not have recording {id}"))
    }

    pub fn ids(&self) -> Vec<RecordingId> {
        lock(&self.recordings).keys().cloned().collect()
    }

    pub fn recordings(&self) -> Vec<Arc<NodeRecording>> {
        lock(&self.recordings).values().cloned().collect()
    }
}

/// For a recording that is not resumed. Its command must still be waited for, and perhaps killed.
fn watch_command(recording: Arc<NodeRecording>, note: &StartNote) -> Result<()> {
    let (is_same_boot, since) = (note.armed.boot_id == boot_id(), note.armed_at);
    if let Some(pid) = note.launched.filter(|pid| is_same_boot && is_alive_since(*pid, since)) {
        recording.target().survivors = Some(ProcessTree::new([(pid, since)].into_iter()));
        recording.target().command = CommandState::Running;
        let watch = move || recording.conclude(wait_for_orphan(&recording, pid, since));
        std::thread::Builder::new().name("supervisor".into()).spawn(watch)?;
    }
    Ok(())
}

/// What a resumed recording attaches to. A launched command is never launched again.
fn remaining_target(note: &StartNote, assignment: &Assignment) -> Result<Target> {
    ensure!(assignment.may_resume, "its sampling has ended");
    ensure!(note.armed.boot_id == boot_id(), "the machine has been started again");
    ensure!(!assignment.collection.multiple_runs, "its later runs were never begun");
    let mut pids = match &assignment.target {
        Target::Launch { .. } => vec![note.launched.context("its command is not known")?.0],
        Target::Attach(Attach::Pids(pids)) => pids.clone(),
        other => return Ok(other.clone()),
    };
    pids.retain(|pid| is_alive_since(Pid(*pid), note.armed_at));
    ensure!(!pids.is_empty(), "its target has exited");
    Ok(Target::Attach(Attach::Pids(pids)))
}
