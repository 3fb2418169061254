//! The folder of an agent that came for one recording.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fleetprof_shared::clock::boot_id;
use tempfile::TempDir;

/// A younger folder may be about to be locked.
const SETTLING: Duration = Duration::from_secs(60);

pub struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    /// Also removes those that killed agents have left. Only this kernel's locks can be relied on, so
    /// the name has its boot ID, for hosts that share one file system.
    pub fn create() -> Result<Self> {
        let prefix = format!("fleetprof-agent-{}-", String::from_iter(boot_id().chars().take(8)));
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).permissions(PermissionsExt::from_mode(0o700));
        let folder = builder
            .tempdir()
            .or_else(|error| builder.tempdir_in("/dev/shm").map_err(|_| error))
            .context(
                "cannot make a folder for the spool; set TMPDIR to one that you can write to",
            )?;
        let lock = File::open(folder.path())?;
        if let Some(parent) = folder.path().parent().filter(|_| lock.try_lock().is_ok()) {
            sweep(parent, &prefix);
        }
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn sweep(parent: &Path, prefix: &str) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && let Ok(found) = entry.metadata()
            && found.is_dir()
            && found.uid() == rustix::process::geteuid().as_raw()
            && found.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > SETTLING))
            && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_an_old_folder_of_ours_that_no_agent_holds_is_swept() {
        let parent = tempfile::tempdir().unwrap();
        let [_, held, ..] = ["a-left", "a-held", "a-new", "b-other"].map(|name| {
            fs::create_dir_all(parent.path().join(name).join("spool")).unwrap();
            let folder = File::open(parent.path().join(name)).unwrap();
            if name != "a-new" {
                folder.set_modified(SystemTime::now() - 2 * SETTLING).unwrap();
            }
            folder
        });
        held.try_lock().unwrap();
        sweep(parent.path(), "a-");
        let is_kept = |name| parent.path().join(name).exists();
        assert_eq!(
            ["a-left", "a-held", "a-new", "b-other"].map(is_kept),
            [false, true, true, true]
        );
    }
}
