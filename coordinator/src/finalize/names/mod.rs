//! Names for the frames in binaries. Each binary is parsed once, and each frame is named once.

mod binary;
mod debug_info;
mod demangle;
mod journal;
mod shelves;
mod stubs;
mod symbols;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use fleetprof_shared::batch::{Binary, FileOffset};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use shelves::Shelves;

use super::parallel;
use super::progress::Progress;
use binary::Sources;
use journal::{Journal, Remembered};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Naming {
    /// Where the function begins if the unwind tables say, so that without a name its samples still
    /// stay together. Otherwise the frame's own offset.
    pub start: FileOffset,
    /// Innermost first, and never empty. All but the last are inlined.
    pub calls: Vec<Call>,
}

impl Naming {
    fn nothing(offset: FileOffset) -> Self {
        Self { start: offset, calls: vec![Call::default()] }
    }

    fn richness(&self) -> impl Ord + use<> {
        let count = |has: fn(&Call) -> bool| self.calls.iter().filter(|call| has(call)).count();
        (
            count(|call| call.function.is_some()),
            count(|call| call.line.is_some()),
            std::cmp::Reverse(self.start),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BinaryId(u32);

struct Entry {
    key: String,
    /// With the debug files of all the nodes that have it.
    binary: Binary,
    /// Opened at the first frame.
    sources: Option<Sources>,
    /// The files that were at hand when it was.
    files_then: usize,
    remembered: Remembered,
}

pub struct Names {
    shelves: Shelves,
    entries: Vec<Entry>,
    ids: FxHashMap<String, BinaryId>,
    journal: Journal,
    /// Frames have been named without a file that another node has since supplied.
    pub could_do_better: bool,
}

impl Names {
    pub fn open(result: &Path, shelves: Shelves) -> Result<Self> {
        let journal = Journal::open(result)?;
        Ok(Self {
            shelves,
            entries: Vec::new(),
            ids: FxHashMap::default(),
            journal,
            could_do_better: false,
        })
    }

    /// The same file is the same binary, in whichever folder a node keeps it.
    pub fn declare(&mut self, binary: &Binary) -> BinaryId {
        let key = match (&binary.content, &binary.identity.build_id) {
            (Ok(content), _) => content.digest.to_string(),
            (Err(cause), id) => {
                format!("{} {} {cause}", binary.file_name(), id.as_deref().unwrap_or("-"))
            }
        };
        let id = *self.ids.entry(key).or_insert_with_key(|key| {
            let remembered = self.journal.take_earlier(key);
            self.entries.push(Entry {
                key: key.clone(),
                binary: binary.clone(),
                sources: None,
                files_then: 0,
                remembered,
            });
            BinaryId(self.entries.len() as u32 - 1)
        });
        let entry = &mut self.entries[id.0 as usize];
        for file in &binary.debug_files {
            if !entry.binary.debug_files.iter().any(|(_, known)| *known == file.1) {
                entry.binary.debug_files.push(file.clone());
            }
        }
        self.could_do_better |=
            entry.sources.is_some() && entry.files_at_hand(&self.shelves) > entry.files_then;
        id
    }

    /// Works on several binaries at once.
    pub fn name_all(
        &mut self,
        frames: &[(BinaryId, FileOffset)],
        progress: &Progress,
    ) -> Result<Vec<Naming>> {
        let mut offsets = vec![Vec::new(); self.entries.len()];
        frames.iter().for_each(|(id, offset)| offsets[id.0 as usize].push(*offset));
        let jobs = self
            .entries
            .iter_mut()
            .zip(offsets)
            .enumerate()
            .filter(|(_, (_, offsets))| !offsets.is_empty());
        let named = parallel::map(jobs.collect(), |(index, (entry, offsets))| {
            let name = |offset| (entry.name(offset, &self.shelves), progress.named_a_frame()).0;
            (BinaryId(index as u32), offsets.into_iter().map(name).collect::<Vec<_>>().into_iter())
        });
        let mut named: FxHashMap<_, _> = named.into_iter().collect();
        let next = |(id, offset): &(BinaryId, FileOffset)| {
            let naming = named.get_mut(id).and_then(Iterator::next).expect("each frame was named");
            self.journal.add_frame(&self.entries[id.0 as usize].key, *offset, &naming)?;
            Ok(naming)
        };
        frames.iter().map(next).collect()
    }

    pub fn warnings(&self, id: BinaryId) -> Vec<String> {
        self.entries[id.0 as usize].warnings().into_iter().chain(self.shelves.warning()).collect()
    }

    /// The files on this machine that gave names, or could.
    pub fn files(&self) -> BTreeSet<PathBuf> {
        let declared = self.entries.iter().flat_map(|entry| entry.binary.files());
        let used = self
            .entries
            .iter()
            .flat_map(|entry| &entry.sources)
            .flat_map(|sources| sources.used.clone());
        declared.filter_map(|(_, content)| self.shelves.path_of(content)).chain(used).collect()
    }

    pub fn publish(mut self) -> Result<()> {
        for entry in &self.entries {
            self.journal.add_warnings(&entry.key, &entry.warnings())?;
        }
        self.journal.publish()
    }
}

impl Entry {
    fn files_at_hand(&self, shelves: &Shelves) -> usize {
        self.binary.files().filter(|(_, content)| shelves.path_of(*content).is_some()).count()
    }

    fn name(&mut self, offset: FileOffset, shelves: &Shelves) -> Naming {
        if self.sources.is_none() {
            self.files_then = self.files_at_hand(shelves);
        }
        // The parsers are not ours, and one that trips over a file must not cost the recording.
        let attempt = catch_unwind(AssertUnwindSafe(|| {
            let sources = self.sources.get_or_insert_with(|| Sources::open(&self.binary, shelves));
            sources.name(offset, &self.binary, shelves)
        }));
        let fresh = attempt.unwrap_or_else(|_| {
            let sources = self.sources.get_or_insert_default();
            sources.warn(self.binary.file_name(), &anyhow!("it or its debug file is damaged"));
            Naming::nothing(offset)
        });
        let earlier = self.remembered.frames.get(&offset);
        earlier.filter(|earlier| earlier.richness() > fresh.richness()).cloned().unwrap_or(fresh)
    }

    /// That the binary is not on this machine is no news, if its names were found before.
    fn warnings(&self) -> Vec<String> {
        let Some(sources) = &self.sources else { return Vec::new() };
        match &self.remembered.warnings {
            Some(earlier) if sources.used.is_empty() => earlier.clone(),
            _ => sources.warnings.values().cloned().collect(),
        }
    }
}
