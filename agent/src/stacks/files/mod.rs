//! The files that processes map, held open from first sight, and their debug files.
//!
//! A process is not trusted: its paths may lead anywhere, and its files may change.

mod debug_files;
mod held_file;
mod opener;
mod root;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fleetprof_shared::batch::{Binary, Pid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::digest::Digest;
use fleetprof_shared::elf::Elf;

pub use held_file::FileKey;
pub use opener::{Opener, Sighting};
pub use root::{Root, reopen_for_reading};

use super::snapshot::Snapshot;
use super::unwind::UnwindTables;
use crate::perf::Mapping;
use crate::rights::Rights;
use debug_files::DebugFiles;
use held_file::HeldFile;

/// The ELF files that a running process has code from.
pub fn mapped_files(pid: Pid) -> impl Iterator<Item = (PathBuf, File)> {
    let mappings = Snapshot::of(pid).into_iter().flat_map(|snapshot| snapshot.mappings);
    mappings.filter(|mapping| !mapping.is_vdso()).filter_map(move |mapping| match Opener::default()
        .open(&[pid], &mapping, node_now())
    {
        Sighting::Found(_, file) => Some((mapping.original_path().to_owned(), file)),
        _ => None,
    })
}

pub fn open_regular_file(path: &Path) -> Option<File> {
    reopen_for_reading(&root::look_at(path)?).ok()
}

pub fn open_as_seen_by(process: Pid, path: &Path) -> Option<File> {
    Root::of(process)?.open_with(&Rights::of(process)?, path)?.ok()
}

pub fn separate_debug_file(binary: &Elf, path: &Path, process: Option<Pid>) -> Option<Elf> {
    let rights = process.map_or(Some(Rights::All), Rights::of)?;
    DebugFiles::find(binary, path, process.and_then(Root::of).as_ref(), &rights).separate().cloned()
}

pub type NamedFile = (Digest, Arc<File>);

pub struct MappedFile {
    path: PathBuf,
    held: Result<HeldFile>,
    /// Where to look for debug files, even after the process has gone.
    root: Option<Arc<Root>>,
    rights: Rights,
    /// These three are worked out at the first sample, which most libraries never get.
    debug_files: Option<DebugFiles>,
    tables: Option<Option<UnwindTables>>,
    described: Option<(Binary, Vec<NamedFile>)>,
}

impl MappedFile {
    pub fn is_intact(&self) -> bool {
        self.held.as_ref().is_ok_and(HeldFile::is_unchanged)
    }

    /// Whether a later process could map it.
    pub fn is_linked(&self) -> bool {
        self.held.as_ref().is_ok_and(|held| held.is_unchanged() && held.is_linked())
    }

    pub fn is_missing(&self, mapping: &Mapping) -> bool {
        self.held.is_err() && self.path == mapping.original_path()
    }

    fn debug_files(&mut self) -> &DebugFiles {
        self.debug_files.get_or_insert_with(|| match &self.held {
            Ok(held) => {
                DebugFiles::find(&held.elf, &self.path, self.root.take().as_deref(), &self.rights)
            }
            Err(_) => DebugFiles::default(),
        })
    }

    pub fn tables(&mut self) -> Option<&mut UnwindTables> {
        if self.tables.is_none() {
            let separate = self.debug_files().separate().cloned();
            let held = self.held.as_ref().ok().filter(|held| held.is_unchanged());
            self.tables = Some(held.map(|held| UnwindTables::read(held.elf.clone(), separate)));
        }
        self.tables.as_mut()?.as_mut()
    }

    /// With the files that it names. The first call reads them whole, for their digests.
    pub fn describe(&mut self) -> (Binary, Vec<NamedFile>) {
        if let Some(described) = &self.described {
            return described.clone();
        }
        let mut named = Vec::new();
        let mut offer = |held: &HeldFile| {
            held.content().inspect(|content| named.push((content.digest, held.elf.file.clone())))
        };
        let DebugFiles { found, warnings, .. } = self.debug_files();
        let debug_files = found.iter().filter_map(|(path, held)| {
            Some((path.to_string_lossy().into_owned(), offer(held).ok()?))
        });
        let (debug_files, warnings) = (debug_files.collect(), warnings.clone());
        let held = self.held.as_ref().map_err(|error| format!("{error:#}"));
        let described = Binary {
            path: self.path.to_string_lossy().into_owned(),
            identity: held.as_ref().map(|held| held.elf.identity.clone()).unwrap_or_default(),
            content: held.and_then(|held| offer(held).map_err(|error| format!("{error:#}"))),
            debug_files,
            warnings,
        };
        self.described.insert((described, named)).clone()
    }
}
