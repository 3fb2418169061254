//! The recordings that this agent holds.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use fleetprof_shared::files::create_private_folder;
use fleetprof_shared::limits::RECORDINGS;
use fleetprof_shared::messages::{Armed, Assignment};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Session, Settings, Tenure};
use crate::spool::{Begun, Spool};

pub struct Sessions {
    folder: PathBuf,
    pub settings: Settings,
    held: Mutex<BTreeMap<RecordingId, Arc<Session>>>,
    /// Lets one request at a time add or remove a session, without blocking those that only look.
    changing: Mutex<()>,
    nudges: UnboundedSender<RecordingId>,
    /// For an agent that serves one recording: it was released, or could not be armed.
    pub outcome: SetOnce<Result<(), Problem>>,
}

impl Sessions {
    /// Picks up the spools that an earlier run left. Also returns the sessions' nudges.
    pub fn open(
        folder: PathBuf,
        settings: Settings,
    ) -> Result<(Self, UnboundedReceiver<RecordingId>)> {
        create_private_folder(&folder)?;
        let (nudges, nudged) = unbounded_channel();
        let mut held = BTreeMap::new();
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            if let Some(Ok(id)) = entry.file_name().to_str().map(str::parse::<RecordingId>)
                && let Some(session) = Session::recover(
                    id.clone(),
                    Spool::open(entry.path(), settings.spool_bytes)?,
                    nudges.clone(),
                )?
            {
                held.insert(id, Arc::new(session));
            }
        }
        let (held, changing, outcome) = (Mutex::new(held), Mutex::default(), SetOnce::new());
        Ok((Self { folder, settings, held, changing, nudges, outcome }, nudged))
    }

    pub fn arm(&self, id: RecordingId, assignment: &Assignment) -> Result<Armed> {
        let armed = self.arm_once(id, assignment).map_err(Problem::from);
        Ok(armed.inspect_err(|problem| drop(self.outcome.set(Err(problem.clone()))))?)
    }

    fn arm_once(&self, id: RecordingId, assignment: &Assignment) -> Result<Armed> {
        let _changing = lock(&self.changing);
        if let Ok(session) = self.get(&id) {
            let interrupted = session.state().interrupted.take();
            if let Some(note) = interrupted
                && let Err(error) = self.resume(&id, assignment, note.clone())
            {
                tracing::info!(recording = %id, "not sampled again, because {error:#}");
                session.keep_watch_on_command(&note)?;
            }
            return Ok(session.armed.clone());
        }
        ensure!(
            lock(&self.held).len() < RECORDINGS,
            "its agent has {RECORDINGS} recordings, which is the limit; stop some of them"
        );
        ensure!(assignment.may_begin, "its agent no longer has this recording");
        ensure!(
            self.settings.allow_launch || !assignment.target.is_launch(),
            Problem::usage("its agent does not run commands; restart it with --allow-launch")
        );
        let armed = self.start(&id, assignment, None);
        let armed =
            armed.inspect_err(|_| drop(fs::remove_dir_all(self.folder.join(id.as_str()))))?;
        // Arguments may hold secrets, and the coordinator's audit log has them.
        let target = assignment.target.words().into_iter().next().unwrap_or_default();
        tracing::info!(recording = %id, "armed for {target:?}");
        Ok(armed)
    }

    fn resume(&self, id: &RecordingId, assignment: &Assignment, before: Begun) -> Result<()> {
        ensure!(assignment.may_resume, "its sampling has ended");
        let assignment =
            Assignment { target: before.remaining_target(assignment)?, ..assignment.clone() };
        self.start(id, &assignment, Some(before))?;
        tracing::info!(recording = %id, "sampling again");
        Ok(())
    }

    fn start(
        &self,
        id: &RecordingId,
        assignment: &Assignment,
        before: Option<Begun>,
    ) -> Result<Armed> {
        let ring_bytes = assignment.keep_last.map_or(u64::MAX, |_| assignment.limits.data_bytes);
        let spool = Spool::open(self.folder.join(id.as_str()), self.settings.spool_bytes)?
            .with_batches_up_to(ring_bytes);
        let session = Session::arm(
            id.clone(),
            assignment,
            &self.settings,
            spool,
            self.nudges.clone(),
            before,
        )?;
        lock(&self.held).insert(id.clone(), session.clone());
        Ok(session.armed.clone())
    }

    pub fn release(&self, id: &RecordingId) {
        let _changing = lock(&self.changing);
        let session = lock(&self.held).remove(id);
        if let Some(session) = session {
            session.halt("it was released");
            session.spool.delete();
            session.state().released = true;
            tracing::info!(recording = %id, "released");
        }
        let _ = self.outcome.set(Ok(()));
    }

    /// Lets the agent of a job go once its ranks have, though it was staying for later steps.
    pub fn await_no_more_steps(&self) {
        if let Tenure::Job(door) = &self.settings.tenure {
            door.awaits_more_steps.store(false, Ordering::Relaxed);
        }
    }

    pub fn get(&self, id: &RecordingId) -> Result<Arc<Session>> {
        let session = lock(&self.held).get(id).cloned();
        session.ok_or_else(|| anyhow::anyhow!("its agent does not have recording {id}"))
    }

    pub fn ids(&self) -> Vec<RecordingId> {
        lock(&self.held).keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        lock(&self.held).values().cloned().collect()
    }
}
