//! Brings the bucket's copy of one result up to date. While the copy has a manifest, it is whole.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use fleetprof_results::manifest::MANIFEST;
use fleetprof_results::tables;
use fleetprof_shared::problem::Problem;

use super::ledger::{Ledger, Stamp};
use crate::api::ResultFile;
use crate::server::files_of;

/// Smaller files cost less to send again after a crash than to note one by one.
const NOTEWORTHY_BYTES: u64 = 1 << 20;

/// Each call blocks, and gives up within minutes.
pub trait Bucket: Send + Sync {
    /// Changes nothing. A usage problem is one that waiting will not mend.
    fn check(&self, prefix: &str) -> Result<(), Problem>;

    /// The object appears whole or not at all.
    fn put(&self, key: &str, content: &mut dyn Read, size: u64) -> Result<()>;

    /// It is no error if there is no such object.
    fn delete(&self, key: &str) -> Result<()>;
}

pub struct Upload<'a> {
    pub bucket: &'a dyn Bucket,
    pub result: &'a Path,
    pub prefix: &'a str,
    pub ledger: Ledger,
    pub uploaded_bytes: &'a AtomicU64,
}

impl Upload<'_> {
    /// Gives the version of the manifest that was published, or `None` if the tables changed
    /// meanwhile. `is_steady` says that they are not being replaced just now.
    pub fn run(mut self, is_steady: impl Fn() -> bool) -> Result<Option<Stamp>> {
        let outcome = self.send_all(is_steady);
        let noted = self.ledger.write(self.result);
        outcome.and_then(|stamp| noted.map(|()| stamp))
    }

    fn send_all(&mut self, is_steady: impl Fn() -> bool) -> Result<Option<Stamp>> {
        let files = files_of(self.result)?;
        let (manifest, data) = files.split_last().context("a result has a manifest")?;
        let is_new = |file: &&ResultFile| self.ledger.stamp(&file.path) != Some(Stamp::from(*file));
        let new = Vec::from_iter(data.iter().filter(is_new));
        let is_gone = |path: &&String| !files.iter().any(|file| file.path == **path);
        let gone = Vec::from_iter(self.ledger.objects.keys().filter(is_gone).cloned());

        if self.ledger.objects.contains_key(MANIFEST) && new.len() + gone.len() > 0 {
            self.note_doubt([MANIFEST])?;
            self.delete(MANIFEST)?;
        }
        self.note_doubt(new.iter().map(|file| file.path.as_str()))?;
        for file in new {
            self.send(file, self.open(file)?)?;
        }
        gone.iter().try_for_each(|path| self.delete(path))?;

        // Opened before the look, so that what is sent is the manifest of these very tables.
        let opened = self.open(manifest)?;
        if !is_steady() || without_logs(&files_of(self.result)?) != without_logs(&files) {
            return Ok(None);
        }
        self.note_doubt([MANIFEST])?;
        self.send(manifest, opened)?;
        Ok(Some(manifest.into()))
    }

    fn note_doubt<'a>(&mut self, paths: impl IntoIterator<Item = &'a str>) -> Result<()> {
        self.ledger.objects.extend(paths.into_iter().map(|path| (path.to_owned(), None)));
        self.ledger.write(self.result)
    }

    fn open(&self, file: &ResultFile) -> Result<File> {
        let path = self.result.join(&file.path);
        File::open(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn send(&mut self, file: &ResultFile, mut content: File) -> Result<()> {
        let sent =
            self.bucket.put(&format!("{}{}", self.prefix, file.path), &mut content, file.size);
        sent.with_context(|| format!("cannot upload {}", file.path))?;
        self.uploaded_bytes.fetch_add(file.size, Ordering::Relaxed);
        self.ledger.objects.insert(file.path.clone(), Some(file.into()));
        if file.size >= NOTEWORTHY_BYTES { self.ledger.write(self.result) } else { Ok(()) }
    }

    fn delete(&mut self, path: &str) -> Result<()> {
        let deleted = self.bucket.delete(&format!("{}{path}", self.prefix));
        deleted.with_context(|| format!("cannot delete the earlier {path}"))?;
        self.ledger.objects.remove(path);
        Ok(())
    }
}

/// Logs grow for as long as a launched command runs, and its end rewrites the manifest.
fn without_logs(files: &[ResultFile]) -> Vec<&ResultFile> {
    let is_log = |path: &str| path.split_once('/').is_some_and(|it| !tables::NAMES.contains(&it.0));
    files.iter().filter(|file| !is_log(&file.path)).collect()
}

#[cfg(test)]
mod tests;
