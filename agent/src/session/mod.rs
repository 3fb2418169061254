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
mod cpu_budget;
mod data_budget;
mod drain;
mod edges;
mod gearbox;
mod launcher;
mod pipeline;
mod ranks;
mod readings;
mod registry;
mod replay;
mod restart;
mod retention;
mod rounds;
mod settings;
mod watch;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::{Armed, CommandState, ProcessInfo, Progress, Pull, Pulled};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::steering::Steering;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{NodeTime, Span, clip};
use fleetprof_shared::timeline::Gate;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::mpsc::UnboundedSender;

pub use registry::Sessions;
pub use replay::replay_rings;
pub use settings::{Settings, Tenure};

use crate::perf::{Marker, Record};
use crate::spool::{Begun, Spool};
use crate::target::{Family, Findings};

pub struct Session {
    id: RecordingId,
    pub armed: Armed,
    pub spool: Spool,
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
    /// The agent is stopping, and the next one is to carry on.
    is_suspended: bool,
    /// What the last agent left, until this one has tried to carry on from it.
    interrupted: Option<Begun>,
    /// How far to thin for the sake of the data limit.
    one_in: u32,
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
            // The coordinator has heard of a restart already.
            state.progress.trouble.take_if(|earlier| earlier == restart::RESTARTED);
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

    fn age(&self) -> Duration {
        let since_start =
            |it: &Arc<Steering>| it.knot.to_fleet(node_now()).since(it.timeline.start());
        self.state().steering.as_ref().map(since_start).unwrap_or_default()
    }

    /// What the timeline still has, if it has an end.
    fn sampling_left(&self) -> Option<Duration> {
        let steering = self.state().steering.clone()?;
        let rest = Span::new(steering.knot.to_fleet(node_now()), steering.timeline.end()?);
        let spans = [Gate::On, Gate::Standby].map(|gate| steering.timeline.spans(gate));
        Some(spans.iter().flat_map(|it| clip(it, rest)).map(|it| it.end.since(it.start)).sum())
    }

    fn wake_drain(&self) {
        // The only failure is a full counter, which wakes it just as well.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Reads the disk. If that fails the node stays undrained, and the next pull tries again.
    pub fn pull(&self, pull: Pull) -> Pulled {
        let mut pulled = Pulled { progress: self.state().progress.clone(), ..Pulled::default() };
        let served = match self.keep_last.is_none() || pulled.progress.drained {
            true if pull.is_full => {
                pulled.more_batches = !self.spool.is_empty();
                Ok(())
            }
            true => self.spool.serve_batches(pull.acknowledged, &mut pulled),
            false => Ok(()),
        };
        self.hide_suspension(&mut pulled);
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

    pub fn is_drained(&self) -> bool {
        self.state().progress.drained
    }

    /// Whether a stopping agent has no more to hand over. Only a release shows that the coordinator
    /// has the last pull, but none comes for a suspended recording, or while the command runs.
    pub fn is_handed_over(&self) -> bool {
        let state = self.state();
        let Progress { drained, command, .. } = state.progress;
        let stays = state.is_suspended || !command.is_over();
        state.released || (drained && stays && self.spool.is_empty())
    }

    /// The exit may end this agent, so it is not announced while children are still being ended.
    fn conclude(&self, command: CommandState) {
        let _ending = lock(&self.ending);
        self.state().progress.command = command;
        self.nudge();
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
