//! Binaries pulled from nodes, once for the whole fleet. They are keyed by their content, because
//! a path means nothing across nodes and a build ID can be forged.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use fleetprof_shared::batch::Content;
use fleetprof_shared::digest::Hasher;
use fleetprof_shared::files::{create_private_folder, xdg_folder};
use fleetprof_shared::limits::BINARY_BYTES;
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::threads::{blocking, lock};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::fleet::NodeLink;
use crate::local::nearby::runtime_folder;

const FOLDER: &str = "binaries";

const CAPACITY: u64 = BINARY_BYTES;

/// A file used this lately may be one that finalization is about to open.
const IN_USE: Duration = Duration::from_secs(60);

const STALL_LIMIT: Duration = Duration::from_secs(60);

/// A node waits for another's copy of a file for this long, and a second more for each MiB.
const TURN_PATIENCE: Duration = Duration::from_secs(10);

pub struct BinaryCache {
    folder: PathBuf,
    /// Whoever holds a file's lock is fetching it, and the other nodes wait for that.
    fetching: Mutex<HashMap<Content, Weak<tokio::sync::Mutex<()>>>>,
    making_room: Mutex<()>,
}

impl BinaryCache {
    pub fn open_folder(folder: PathBuf) -> Result<Self> {
        create_private_folder(&folder)?;
        rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK)?;
        Ok(Self { folder, fetching: Mutex::default(), making_room: Mutex::default() })
    }

    /// Where `record` keeps one for this user: the first of these that it can write to.
    pub fn user_folders() -> impl Iterator<Item = PathBuf> {
        let in_home = xdg_folder("XDG_CACHE_HOME", ".cache").map(|base| base.join(FOLDER));
        in_home.into_iter().chain(runtime_folder().map(|base| base.join(".binaries")))
    }

    /// The caches that may have a result's files: this user's, and that of the standing coordinator
    /// whose state folder the result may be in.
    pub fn folders_near(result: &Path) -> Vec<PathBuf> {
        Self::user_folders().chain([result.join("../..").join(FOLDER)]).collect()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The file, if it is here and whole. It then counts as used.
    fn open(&self, content: Content) -> Option<File> {
        let file = File::open(self.folder.join(content.digest.to_string())).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (file.metadata().ok()?.len() == content.size).then_some(file)
    }

    pub async fn ensure(
        self: &Arc<Self>,
        link: &NodeLink,
        id: &RecordingId,
        content: Content,
    ) -> Result<()> {
        let turn = {
            let mut fetching = lock(&self.fetching);
            fetching.retain(|_, turn| turn.strong_count() > 0);
            let turn = fetching.get(&content).and_then(Weak::upgrade).unwrap_or_default();
            fetching.insert(content, Arc::downgrade(&turn));
            turn
        };
        let _turn =
            timeout(TURN_PATIENCE + Duration::from_secs(content.size >> 20), turn.lock()).await;
        ensure!(
            content.size <= CAPACITY,
            "it is larger than the whole cache, of {} GiB",
            CAPACITY >> 30
        );
        let cache = self.clone();
        let staged = blocking(move || {
            if cache.open(content).is_some() {
                return Ok(None);
            }
            let (_making_room, room) = (lock(&cache.making_room), CAPACITY - content.size);
            let left = evict(&cache.folder, room, SystemTime::now() - IN_USE)?;
            ensure!(left <= room, "the cache is full of files that are in use");
            let staged = tempfile::NamedTempFile::new_in(&cache.folder)?;
            // So that the next to make room counts all of it.
            staged.as_file().set_len(content.size)?;
            Ok(Some(staged.into_parts()))
        });
        let Some((file, staged)) = staged.await? else { return Ok(()) };

        let mut incoming = link.download(&AgentRequest::Binary(id.clone(), content.digest)).await?;
        let mut file =
            tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
        let (mut hasher, mut size) = (Hasher::default(), 0);
        while let Some(chunk) =
            timeout(STALL_LIMIT, incoming.read_chunk(usize::MAX, true)).await??
        {
            size += chunk.bytes.len() as u64;
            ensure!(size <= content.size, "it has grown since it was sampled");
            hasher.update(&chunk.bytes);
            file.write_all(&chunk.bytes).await?;
        }
        ensure!(
            size == content.size && hasher.finish() == content.digest,
            "it has changed since it was sampled"
        );
        file.flush().await?;
        let path = self.folder.join(content.digest.to_string());
        blocking(move || Ok(staged.persist(path)?)).await
    }
}

/// Deletes the files unused for longest, until the rest fit in `room`. Returns their size.
fn evict(folder: &Path, room: u64, unused_since: SystemTime) -> Result<u64> {
    let describe = |entry: std::io::Result<fs::DirEntry>| {
        let (path, metadata) =
            entry.and_then(|entry| Ok((entry.path(), entry.metadata()?))).ok()?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.filter_map(describe).collect();
    files.sort();
    let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
    for (used, size, path) in files {
        if total > room && used < unused_since && fs::remove_file(path).is_ok() {
            total -= size;
        }
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_first_and_those_in_use_stay() {
        let folder = tempfile::tempdir().unwrap();
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for used in [1, 2, 3, 9] {
            let file = File::create(folder.path().join(used.to_string())).unwrap();
            file.set_len(10).unwrap();
            file.set_modified(at(used)).unwrap();
        }
        let kept = || [1, 2, 3, 9].map(|used| folder.path().join(used.to_string()).exists());
        evict(folder.path(), 25, at(5)).unwrap();
        assert_eq!(kept(), [false, false, true, true]);
        evict(folder.path(), 0, at(5)).unwrap();
        assert_eq!(kept(), [false, false, false, true]);
    }
}
