//! One recording on this node. It outlives connections, and runs on five threads:
//!
//! - `drain` follows the timeline and empties the rings. It never waits on disk or network.
//! - `scout` opens each newly mapped file at once.
//! - `greeter` finds the shared memory of each program that loads the ITT library.
//! - `pipeline` orders, unwinds, interns and spools.
//! - `target` lets the command go and is the only one to wait for it, or else keeps looking for
//!   what to attach to, or lets a job's ranks in.

mod arm;
mod command;
mod counted;
mod coverage;
mod drain;
mod edges;
mod gearbox;
mod launcher;
mod pipeline;
mod ranks;
mod readings;
mod registry;
mod retention;
mod rounds;
mod watch;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::digest::Digest;
use fleetprof_shared::messages::{Armed, CommandState, ProcessInfo, Progress, Pull, Pulled};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::steering::Steering;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::UnboundedSender;

pub use arm::{Settings, Tenure};
pub use registry::Sessions;

use crate::perf::{Marker, Record};
use crate::spool::Spool;
use crate::target::{Family, Findings};

pub struct Session {
    id: RecordingId,
    pub armed: Armed,
    spool: Spool,
    keep_last: Option<Duration>,
    /// Held only for moments, never across I/O.
    state: Mutex<State>,
    /// Held while the command's family is being ended.
    ending: Mutex<()>,
    /// Wakes the drain thread.
    wake: OwnedFd,
    nudges: UnboundedSender<RecordingId>,
}

#[derive(Default)]
struct State {
    steering: Option<Arc<Steering>>,
    /// Stop now, whatever the timeline says.
    halted: bool,
    released: bool,
    progress: Progress,
    processes: Vec<ProcessInfo>,
    binaries: FxHashMap<Digest, Arc<File>>,
    /// The processes that were still running when sampling ended.
    survivors: Option<Family>,
    killed: bool,
    /// The command, or under `--multiple-runs` its latest run.
    launched: Option<Pid>,
    /// For the next round.
    found: Vec<Pid>,
    instrumented: Vec<Pid>,
    markers: Vec<Record>,
    warnings: Vec<String>,
    vacated_at: Option<NodeTime>,
    /// A snapshot wants the batches up to here, and can have those up to there.
    seal_by: NodeTime,
    sealed_until: NodeTime,
}

impl Session {
    fn new(
        id: RecordingId,
        armed: Armed,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
    ) -> Result<Self> {
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            id,
            armed,
            spool,
            keep_last: None,
            state: Mutex::default(),
            ending: Mutex::default(),
            wake,
            nudges,
        })
    }

    /// What an earlier run of the agent left: batches to pull, but nothing running.
    fn recover(
        id: RecordingId,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
    ) -> Result<Option<Self>> {
        let Some(begun) = spool.load_begun()? else {
            spool.delete();
            return Ok(None);
        };
        let session = Self::new(id, begun.armed, spool, nudges)?;
        session.state().progress = Progress {
            command: if begun.command.is_over() { begun.command } else { CommandState::Unknown },
            drained: true,
            trouble: Some("its agent was restarted".into()),
            ..Progress::default()
        };
        Ok(Some(session))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn steer(self: &Arc<Self>, steering: Steering) {
        let kill = steering.kill;
        self.state().steering = Some(Arc::new(steering));
        self.wake_drain();
        if kill && self.state().survivors.is_some() {
            let session = self.clone();
            std::thread::spawn(move || session.end_survivors_if_asked());
        }
    }

    pub fn halt(&self, reason: &str) {
        let mut state = self.state();
        state.halted = true;
        if !state.progress.drained {
            state.progress.trouble.get_or_insert_with(|| reason.to_owned());
        }
        self.wake_drain();
    }

    fn take_findings(&self, findings: Findings) {
        let mut state = self.state();
        state.progress.unmatched.take_if(|_| findings.has_matched);
        if std::mem::replace(&mut state.progress.is_vacant, findings.is_vacant)
            != findings.is_vacant
        {
            self.nudge();
        }
        state.warnings.extend(findings.warnings);
        state.markers.extend(findings.reopened_at.map(|at| Record::marker(at, Marker::Reopened)));
        if !findings.found.is_empty() {
            state.found.extend(findings.found);
            self.wake_drain();
        }
    }

    fn has_ended(&self) -> bool {
        let state = self.state();
        let is_over = |it: &Arc<Steering>| it.timeline.has_ended(it.knot.to_fleet(node_now()));
        state.halted || state.steering.as_ref().is_some_and(is_over)
    }

    fn wake_drain(&self) {
        // The only failure is a full counter, which wakes it just as well.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Reads the disk. If that fails the node stays undrained, and the next pull tries again.
    pub fn pull(&self, pull: Pull) -> Pulled {
        let mut pulled = Pulled { progress: self.state().progress.clone(), ..Pulled::default() };
        let served = match self.keep_last.is_none() || pulled.progress.drained {
            true => self.spool.serve_batches(pull.acknowledged, &mut pulled),
            false => Ok(()),
        };
        if let Err(error) = served.and_then(|()| self.spool.serve_output(pull, &mut pulled)) {
            pulled.progress.drained = false;
            pulled.progress.trouble = Some(format!("its spool could not be read: {error:#}"));
        }
        pulled
    }

    pub fn has_begun(&self) -> bool {
        self.state().progress.command != CommandState::Held
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        self.state().processes.clone()
    }

    /// Only files that this recording's batches name can be had.
    pub fn binary(&self, digest: Digest) -> Option<Arc<File>> {
        self.state().binaries.get(&digest).cloned()
    }

    pub fn is_drained(&self) -> bool {
        self.state().progress.drained
    }

    /// Only this shows that the coordinator has the last pull, which no later one acknowledges.
    pub fn is_released(&self) -> bool {
        self.state().released
    }

    /// It will not be released while that runs.
    pub fn has_only_its_command_left(&self) -> bool {
        let Progress { drained, command, .. } = self.state().progress;
        drained && !command.is_over() && self.spool.is_empty()
    }

    fn report_trouble(&self, trouble: String) {
        tracing::warn!(recording = %self.id, "{trouble}");
        self.state().progress.trouble.get_or_insert(trouble);
    }

    /// Tells the coordinator, if it is listening, not to wait for its next regular pull.
    fn nudge(&self) {
        let _ = self.nudges.send(self.id.clone());
    }

    fn end_survivors_if_asked(&self) {
        let _ending = lock(&self.ending);
        let mut state = self.state();
        // An agent that is stopped early has ended its sampling, but not the recording.
        let is_due =
            |steering: &Arc<Steering>| steering.kill && steering.directive(node_now()).finished;
        let asked = state.steering.as_ref().is_some_and(is_due);
        if let Some(survivors) = state.survivors.take_if(|_| asked) {
            state.killed = true;
            drop(state);
            survivors.end();
        }
    }
}
