//! A recording outlives its agent. The next one serves the spool, and attaches to the target again.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::boot_id;
use fleetprof_shared::messages::{Armed, Assignment, CommandState, Progress, Pulled};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::{Attach, Target};
use tokio::sync::mpsc::UnboundedSender;

use super::Session;
use super::watch::outlast;
use crate::proc::is_alive_since;
use crate::spool::{Begun, Spool};
use crate::target::Family;

pub(super) const RESTARTED: &str = "its agent was restarted";
const STOPPED: &str = "its agent was stopped";

impl Session {
    /// What an earlier run of the agent left: batches to pull, but nothing running.
    pub(super) fn recover(
        id: RecordingId,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
    ) -> Result<Option<Self>> {
        let Some(begun) = spool.load_begun()? else {
            spool.delete();
            return Ok(None);
        };
        let session = Self::new(id, begun.armed.clone(), spool, nudges)?;
        session.state().progress = Progress {
            command: if begun.command.is_over() { begun.command } else { CommandState::Unknown },
            drained: true,
            trouble: Some(RESTARTED.into()),
            ..Progress::default()
        };
        session.state().interrupted = (!begun.command.is_over()).then_some(begun);
        Ok(Some(session))
    }

    /// For a session that was armed to carry on from `before`.
    pub(super) fn take_over(&self, before: &Begun, Assignment { so_far, .. }: &Assignment) {
        let mut state = self.state();
        state.launched = before.launched;
        state.progress = Progress {
            command: before.launched.map_or(CommandState::Attached, |_| CommandState::Running),
            samples: so_far.samples,
            lost_samples: so_far.lost_samples,
            trouble: Some(RESTARTED.into()),
            ..Progress::default()
        };
    }

    /// For one that samples no more. Its command must still be waited for, and perhaps ended.
    pub(super) fn keep_watch_on_command(self: &Arc<Self>, before: &Begun) -> Result<()> {
        let is_running =
            |pid: &Pid| before.armed.boot_id == boot_id() && is_alive_since(*pid, before.armed_at);
        let Some(pid) = before.launched.filter(is_running) else { return Ok(()) };
        let (session, since) = (self.clone(), before.armed_at);
        self.state().survivors = Some(Family::of([(pid, since)].into_iter()));
        self.state().progress.command = CommandState::Running;
        let watch = move || session.conclude(outlast(&session, pid, since));
        Ok(std::thread::Builder::new().name("target".into()).spawn(watch).map(drop)?)
    }

    /// `has_successor` is for an agent that may be started again.
    pub fn stop_with_agent(&self, has_successor: bool) {
        let mut state = self.state();
        let Progress { drained, command, .. } = state.progress;
        state.is_suspended = has_successor && !drained && !command.is_over();
        drop(state);
        self.halt(STOPPED);
    }

    /// The coordinator must see an outage, and not the end of this node's part.
    pub(super) fn hide_suspension(&self, pulled: &mut Pulled) {
        if !self.state().is_suspended {
            return;
        }
        pulled.progress.drained = false;
        if pulled.progress.command == CommandState::Detached {
            pulled.progress.command = CommandState::Attached;
        }
        // Only the next pull acknowledges them.
        if !pulled.batches.is_empty() {
            self.nudge();
        }
    }
}

impl Begun {
    /// What there is to attach to now. A launched command is never launched again.
    pub(super) fn remaining_target(&self, assignment: &Assignment) -> Result<Target> {
        ensure!(self.armed.boot_id == boot_id(), "the machine has been started again");
        ensure!(!assignment.collection.multiple_runs, "its later runs were never begun");
        let mut pids = match &assignment.target {
            Target::Launch { .. } => vec![self.launched.context("its command is not known")?.0],
            Target::Attach(Attach::Pids(pids)) => pids.clone(),
            other => return Ok(other.clone()),
        };
        pids.retain(|pid| is_alive_since(Pid(*pid), self.armed_at));
        ensure!(!pids.is_empty(), "its target has exited");
        Ok(Target::Attach(Attach::Pids(pids)))
    }

    /// Readings name their events by place, so those must be as they were.
    pub(super) fn check_events(&self, now: &Armed) -> Result<()> {
        let [before, now] = [&self.armed, now]
            .map(|armed| armed.events.iter().map(|it| (&it.name, it.method, &it.module)));
        ensure!(before.eq(now), "its events are no longer the same");
        Ok(())
    }
}
