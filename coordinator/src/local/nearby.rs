//! How other commands find this user's recordings on this machine, from any folder.
//!
//! Each recording has a private folder, with a link to its result and, while it runs, a ticket.
//! "Running" means that a lock is held. The kernel drops that with the process, so a run that was
//! killed is simply not running, and blocks nothing.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_results::layout::CONTROL_TICKET;
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_shared::files::create_private_folder;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::ticket::Role;

/// How many ended recordings `list` and `fetch` still know.
const REMEMBERED: usize = 50;

const RESULT_LINK: &str = "result";

/// Holds the agents' spools and the agents' ticket.
const SCRATCH: &str = "agents";

fn is_private(folder: &Path) -> bool {
    let me = rustix::process::geteuid().as_raw();
    folder
        .symlink_metadata()
        .is_ok_and(|found| found.is_dir() && found.uid() == me && found.mode() & 0o077 == 0)
}

pub fn runtime_folder() -> Result<PathBuf> {
    // After `su` or `sudo -E` the variable may name another user's folder.
    let me = rustix::process::geteuid().as_raw();
    let is_mine =
        |base: &PathBuf| base.is_absolute() && base.metadata().is_ok_and(|found| found.uid() == me);
    let folder = match std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(is_mine) {
        Some(base) => base.join("fleetprof"),
        // Not TMPDIR, which batch systems set afresh for each job.
        None => format!("/tmp/fleetprof-{me}").into(),
    };
    create_private_folder(&folder).context("set XDG_RUNTIME_DIR to a private folder of yours")?;
    ensure!(
        is_private(&folder),
        "{} is not yours alone; remove it, or set XDG_RUNTIME_DIR to a private folder of yours",
        folder.display()
    );
    Ok(folder)
}

/// Locks a file or folder for as long as the returned handle lives.
pub fn hold(path: &Path) -> Result<File> {
    let locked = File::open(path).and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot lock {}", path.display()))
}

pub fn is_held(path: &Path) -> bool {
    // A shared lock, so that two commands which only look do not take each other for the holder.
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[derive(Clone)]
pub struct Entry {
    pub id: RecordingId,
    folder: PathBuf,
}

impl Entry {
    /// Oldest first.
    pub fn all() -> Result<Vec<Self>> {
        let entry = |found: fs::DirEntry| {
            let made = found.path().join(RESULT_LINK).symlink_metadata().ok()?.modified().ok()?;
            Some((
                made,
                Self { id: found.file_name().to_str()?.parse().ok()?, folder: found.path() },
            ))
        };
        let mut all: Vec<_> =
            fs::read_dir(runtime_folder()?)?.flatten().filter_map(entry).collect();
        all.sort_by_key(|(made, _)| *made);
        Ok(all.into_iter().map(|(_, entry)| entry).collect())
    }

    /// The entry is running for as long as the returned handle lives.
    pub fn create(id: &RecordingId, result: &Path) -> Result<(Self, File)> {
        let ended = Self::all()?.into_iter().rev().filter(|entry| !entry.is_running());
        ended.skip(REMEMBERED).for_each(|entry| entry.remove());
        let entry = Self { id: id.clone(), folder: runtime_folder()?.join(id.as_str()) };
        create_private_folder(&entry.scratch())?;
        let lock = hold(&entry.folder)?;
        symlink(fs::canonicalize(result)?, entry.folder.join(RESULT_LINK))?;
        Ok((entry, lock))
    }

    pub fn is_running(&self) -> bool {
        is_held(&self.folder)
    }

    /// It appears once the recording is armed.
    pub fn ticket(&self) -> PathBuf {
        self.folder.join(Role::Operator.ticket_file())
    }

    pub fn scratch(&self) -> PathBuf {
        self.folder.join(SCRATCH)
    }

    pub fn result(&self) -> PathBuf {
        fs::read_link(self.folder.join(RESULT_LINK)).unwrap_or_default()
    }

    /// `None` if the result has been deleted or replaced.
    pub fn manifest(&self) -> Option<Manifest> {
        let is_running = self.is_running();
        let ours = |folder: &Path| {
            Manifest::read(folder).ok().filter(|manifest| manifest.recording == self.id.as_str())
        };
        let manifest = ours(&self.result()).or_else(|| ours(&self.folder))?;
        Some(if is_running { manifest } else { as_abandoned(manifest) })
    }

    /// Keeps the last word of a recording whose result folder is about to go.
    pub fn remember(&self, manifest: &Manifest) -> Result<()> {
        manifest.write(&self.folder)
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// A `record` that ends in any other way takes its ticket out of the result folder.
pub fn was_killed(result: &Path) -> bool {
    let ticket = result.join(CONTROL_TICKET);
    ticket.exists() && !is_held(&ticket)
}

/// The truth about a manifest that no process is keeping up.
pub fn as_abandoned(manifest: Manifest) -> Manifest {
    if manifest.state.is_over() {
        return manifest;
    }
    Manifest {
        state: State::Failed,
        error: Some("its `fleetprof record` was killed, or gave up".into()),
        ..manifest
    }
}
