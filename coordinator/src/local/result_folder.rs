//! Chooses and claims the folder for a result. Nothing that is there already is ever touched.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fleetprof_results::layout::{create_folder, raw_folder, subfolders};
use fleetprof_results::manifest::MANIFEST;
use fleetprof_shared::problem::Problem;

const PREFIX: &str = "fleetprof-";

/// Unless it is kept, dropping it takes away all that fleetprof put there.
pub struct ClaimedFolder {
    pub path: PathBuf,
    /// The folders that were made for it, innermost first.
    made: Vec<PathBuf>,
    kept: bool,
}

impl ClaimedFolder {
    /// The folder asked for, which must be new or empty, or else the next numbered one here.
    pub fn claim(asked: Option<&Path>) -> Result<Self> {
        if let Some(path) = asked {
            return Self::try_claim(path)?.with_context(|| {
                Problem::usage(format!(
                    "{} already exists, and results are never overwritten; choose another -o, which must be new or empty",
                    path.display()
                ))
            });
        }
        let first = numbered().last().map_or(1, |(number, _)| number + 1);
        for number in first..first + 1000 {
            if let Some(claimed) = Self::try_claim(Path::new(&format!("{PREFIX}{number:03}")))? {
                return Ok(claimed);
            }
        }
        bail!("cannot find a free folder name here; give -o DIR")
    }

    fn try_claim(path: &Path) -> Result<Option<Self>> {
        let is_free = match fs::read_dir(path) {
            Ok(mut entries) => entries.next().is_none(),
            Err(_) => path.symlink_metadata().is_err(),
        };
        if !is_free {
            return Ok(None);
        }
        let made =
            path.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
        // Of two commands that get this far at once, only one can make `raw`.
        let claimed = (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| create_folder(path))
            .and_then(|()| fs::DirBuilder::new().mode(0o700).create(raw_folder(path)));
        match claimed {
            Ok(()) => Ok(Some(Self { path: path.to_owned(), made, kept: false })),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            Err(error) => {
                bail!(Problem::usage(format!(
                    "cannot create {}: {error}; give -o a folder that you can write to",
                    path.display()
                )))
            }
        }
    }

    pub fn set_kept(&mut self, kept: bool) {
        self.kept = kept;
    }
}

impl Drop for ClaimedFolder {
    fn drop(&mut self) {
        if self.kept {
            // It is empty if the raw log was discarded.
            let _ = fs::remove_dir(raw_folder(&self.path));
            return;
        }
        // The command may have put files of its own here, so only ours are named.
        let _ = fs::remove_file(self.path.join(MANIFEST));
        for ours in subfolders() {
            let _ = fs::remove_dir_all(self.path.join(ours));
        }
        let _ = self.made.iter().try_for_each(fs::remove_dir);
    }
}

fn numbered() -> Vec<(u64, PathBuf)> {
    let number = |entry: fs::DirEntry| {
        let number: u32 = entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?;
        Some((number.into(), entry.file_name().into()))
    };
    let mut found: Vec<_> =
        fs::read_dir(".").into_iter().flatten().flatten().filter_map(number).collect();
    found.sort();
    found
}

/// The highest numbered result in the current folder.
pub fn newest() -> Option<PathBuf> {
    numbered().into_iter().map(|(_, path)| path).rfind(|path| path.join(MANIFEST).exists())
}
