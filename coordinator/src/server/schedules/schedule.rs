//! One schedule on the coordinator, and its file.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::digest::random_bytes;
use fleetprof_shared::files::write_private;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::{blocking, lock};
use fleetprof_shared::time::FleetTime;
use serde::{Deserialize, Serialize};
use tokio::sync::{MutexGuard, Notify};

use super::definition::Definition;
use super::history::History;
use super::timer::Timer;
use crate::api::new_recording_id;

#[derive(Serialize, Deserialize)]
struct Stored {
    definition: Definition,
    mark: u32,
    done_until_ns: FleetTime,
    #[serde(default)]
    history: History,
}

pub struct Progress {
    pub timer: Timer,
    pub history: History,
}

pub struct Schedule {
    pub definition: Definition,
    /// Ends the ID of each recording that it makes. A later schedule of the same name has another.
    mark: u32,
    path: PathBuf,
    pub progress: Mutex<Progress>,
    /// Held while it fires, saves or prunes, so that none of those follows its removal.
    is_removed: tokio::sync::Mutex<bool>,
    pub concluded: Notify,
}

impl Schedule {
    /// Its first instant is after `from`. `started` is when the coordinator did.
    pub fn new(
        folder: &Path,
        definition: Definition,
        from: FleetTime,
        started: FleetTime,
    ) -> Result<Self> {
        let mark = u32::from_le_bytes(random_bytes());
        let stored = Stored { definition, mark, done_until_ns: from, history: History::default() };
        Self::restore(folder, stored, started)
    }

    pub fn load(path: &Path, started: FleetTime) -> Result<Self> {
        let load = || {
            let stored = serde_json::from_slice(&std::fs::read(path)?)?;
            let schedule = Self::restore(path.parent().unwrap_or(path), stored, started)?;
            ensure!(schedule.path == path, "it is the schedule {}", schedule.definition.name);
            Ok(schedule)
        };
        load().map_err(|cause| {
            let (path, fix) =
                (path.display(), "restore it, or delete it and add the schedule again");
            Problem::failure(format!("{path} is damaged ({cause:#}); {fix}")).into()
        })
    }

    fn restore(folder: &Path, stored: Stored, started: FleetTime) -> Result<Self> {
        let Stored { definition, mark, done_until_ns, history } = stored;
        let timer = Timer::new(definition.check()?, done_until_ns, started);
        Ok(Self {
            path: folder.join(format!("{}.json", definition.name)),
            definition,
            mark,
            progress: Mutex::new(Progress { timer, history }),
            is_removed: false.into(),
            concluded: Notify::new(),
        })
    }

    /// `None` once it has been removed.
    pub async fn turn(&self) -> Option<MutexGuard<'_, bool>> {
        Some(self.is_removed.lock().await).filter(|is_removed| !**is_removed)
    }

    pub fn blocking_turn(&self) -> Option<MutexGuard<'_, bool>> {
        Some(self.is_removed.blocking_lock()).filter(|is_removed| !**is_removed)
    }

    pub async fn save(&self) -> Result<()> {
        let stored = {
            let Progress { timer, history } = &*lock(&self.progress);
            Stored {
                definition: self.definition.clone(),
                mark: self.mark,
                done_until_ns: timer.done_until(),
                history: history.clone(),
            }
        };
        let path = self.path.clone();
        blocking(move || write_private(&path, &serde_json::to_vec_pretty(&stored)?)).await
    }

    pub async fn remove(&self) -> Result<()> {
        let mut is_removed = self.is_removed.lock().await;
        if let Err(error) = tokio::fs::remove_file(&self.path).await
            && error.kind() != std::io::ErrorKind::NotFound
        {
            return Err(error).with_context(|| format!("cannot delete {}", self.path.display()));
        }
        *is_removed = true;
        Ok(())
    }

    pub fn new_recording_id(&self) -> RecordingId {
        let id = format!("{}-{:08x}", new_recording_id(), self.mark);
        id.parse().expect("digits and hyphens make an ID")
    }

    pub fn made(&self, id: &RecordingId) -> bool {
        id.as_str().ends_with(&format!("-{:08x}", self.mark))
    }

    /// The instant and recording of the firing that is under way.
    pub fn current(&self) -> Option<(FleetTime, RecordingId)> {
        let current = lock(&self.progress).history.current.clone()?;
        Some((current.due_ns, current.recording?))
    }
}
