//! The files that processes map, held open from first sight, and their debug files.
//!
//! A process is not trusted: its paths may lead anywhere, and its files may change.

mod debug_files;
mod held_file;
mod opener;
mod root;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use fleetprof_shared::batch::Binary;
use fleetprof_shared::digest::Digest;

pub use held_file::FileKey;
pub use opener::{Opener, Sighting};
pub use root::{Root, reopen_for_reading};

use super::unwind::UnwindTables;
use crate::perf::Mapping;
use debug_files::DebugFiles;
use held_file::HeldFile;

pub struct MappedFile {
    path: PathBuf,
    held: Result<HeldFile>,
    /// Where to look for debug files, even after the process has gone.
    root: Option<Arc<Root>>,
    /// These three are worked out at the first sample, which most libraries never get.
    debug_files: Option<DebugFiles>,
    tables: Option<Option<UnwindTables>>,
    described: Option<Binary>,
}

impl MappedFile {
    pub fn is_intact(&self) -> bool {
        self.held.as_ref().is_ok_and(HeldFile::is_unchanged)
    }

    pub fn is_missing(&self, mapping: &Mapping) -> bool {
        self.held.is_err() && self.path == mapping.original_path()
    }

    fn debug_files(&mut self) -> &DebugFiles {
        self.debug_files.get_or_insert_with(|| match &self.held {
            Ok(held) => DebugFiles::find(&held.elf, &self.path, self.root.take().as_deref()),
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

    /// The first call reads the files whole, for their digests, and adds them to `named`.
    pub fn describe(&mut self, named: &mut Vec<(Digest, Arc<File>)>) -> Binary {
        if let Some(described) = &self.described {
            return described.clone();
        }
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
        self.described.insert(described).clone()
    }
}
