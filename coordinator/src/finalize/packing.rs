//! Keeps binaries with a result, in `binaries/`, so that it needs no cache and no node.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_results::layout::{binaries_folder, create_file, create_folder};
use fleetprof_shared::batch::{Content, files_of, names_in};
use fleetprof_shared::digest::{Digest, Hasher};
use fleetprof_shared::files::path_of_descriptor;

use super::names::Shelves;
use crate::raw_log::{LogReader, NodeRecord, Record};

/// Follows the log for the binaries and debug files that nodes offer.
#[derive(Default)]
pub struct Packer {
    log: Option<LogReader>,
    seen: HashSet<Content>,
    /// Each with its path on the node.
    unpacked: Vec<(String, Content)>,
}

impl Packer {
    /// Returns those that are in none of the caches.
    pub fn pack(&mut self, result: &Path, caches: &[PathBuf]) -> Result<Vec<(String, Content)>> {
        let log = match &mut self.log {
            Some(log) => log,
            unopened => unopened.insert(LogReader::open(result)?),
        };
        while let Some(record) = log.next_before(u64::MAX)? {
            let Record::Node(_, NodeRecord::Batch { bytes, .. }) = record else { continue };
            let (modules, _) = names_in(&bytes).unwrap_or_default();
            let new = files_of(&modules).filter(|(_, content)| self.seen.insert(*content));
            self.unpacked.extend(new.map(|(path, content)| (path.to_owned(), content)));
        }
        let (shelves, mut missing) = (Shelves::new(result, caches, Vec::new()), Vec::new());
        for (shown, content) in &self.unpacked {
            match shelves.path_of(*content) {
                Some(path) => keep(&path, result, &content.digest.to_string())?,
                None => missing.push((shown.clone(), *content)),
            }
        }
        self.unpacked.clone_from(&missing);
        Ok(missing)
    }
}

/// For a file from a search folder, which may have to be found by its name again.
pub fn pack_found_file(result: &Path, path: &Path) -> Result<Digest> {
    let mut hasher = Hasher::default();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    let (digest, name) = (hasher.finish(), path.file_name().unwrap_or_default().to_string_lossy());
    keep(path, result, &format!("{digest}-{name}")).map(|()| digest)
}

/// For a file that its node can no longer be asked for.
pub fn pack_unless_cached(
    result: &Path,
    caches: &[PathBuf],
    content: Content,
    open: impl FnOnce() -> Option<Arc<File>>,
) -> Result<()> {
    let is_missing = Shelves::new(result, caches, Vec::new()).path_of(content).is_none();
    let Some(file) = is_missing.then(open).flatten() else { return Ok(()) };
    keep(&path_of_descriptor(&*file), result, &content.digest.to_string())
}

fn keep(path: &Path, result: &Path, name: &str) -> Result<()> {
    let folder = binaries_folder(result);
    let (kept, staged) = (folder.join(name), folder.join("copy.staged"));
    let copy = || {
        create_folder(&folder)?;
        // A copy and not a link, since the cache is private and a search folder is the user's.
        io::copy(&mut File::open(path)?, &mut create_file(&staged)?)?;
        fs::rename(&staged, &kept)
    };
    if kept.exists() {
        Ok(())
    } else {
        copy().with_context(|| format!("cannot copy {} to {}", path.display(), folder.display()))
    }
}
