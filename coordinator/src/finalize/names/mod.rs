//! Names for the frames in binaries. Each binary is parsed once, and each frame is named once.

mod binary;
mod debug_info;
mod journal;
mod scopes;
mod search;
mod shelves;
mod stubs;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use fleetprof_shared::batch::{Binary, FileOffset};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use shelves::Shelves;

use super::parallel;
use super::progress::Progress;
use binary::Namer;
use journal::{Journal, Remembered};
use search::Search;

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

/// Binaries that stay parsed. Any other is parsed again at its next new frame.
const MOST_PARSED: usize = 256;

struct Entry {
    key: String,
    /// With the debug files of all the nodes that have it.
    binary: Binary,
    /// Begun at the first frame.
    search: Option<Search>,
    /// Until it has gone unused for too long, with the round of its last use.
    namer: Option<(Namer, u64)>,
    /// The files that were at hand when it was.
    files_then: usize,
    remembered: Remembered,
}

pub struct Names {
    shelves: Arc<Shelves>,
    entries: Vec<Entry>,
    ids: FxHashMap<String, BinaryId>,
    journal: Journal,
    rounds: u64,
    /// Frames have been named without a file that another node has since supplied.
    pub could_do_better: bool,
}

impl Names {
    pub fn open(result: &Path, shelves: Shelves) -> Result<Self> {
        let journal = Journal::open(result)?;
        Ok(Self {
            shelves: Arc::new(shelves),
            entries: Vec::new(),
            ids: FxHashMap::default(),
            journal,
            rounds: 0,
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
                search: None,
                namer: None,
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
            entry.search.is_some() && entry.files_at_hand(&self.shelves) > entry.files_then;
        id
    }

    /// Works on several binaries at once, and on several shares of a large one.
    pub fn name_all(
        &mut self,
        frames: &[(BinaryId, FileOffset)],
        progress: &Progress,
    ) -> Result<Vec<Naming>> {
        if frames.is_empty() {
            return Ok(Vec::new());
        }
        let wanted: BTreeSet<_> = frames.iter().map(|(id, _)| id.0 as usize).collect();
        self.rounds += 1;
        let entries = self.entries.iter_mut().enumerate().filter(|(id, _)| wanted.contains(id));
        let mut unparsed = Vec::new();
        for (_, entry) in entries {
            match &mut entry.namer {
                Some((_, used)) => *used = self.rounds,
                None => unparsed.push(entry),
            }
        }
        parallel::map(unparsed, |entry| entry.parse(&self.shelves, self.rounds));

        let mut jobs = BTreeMap::<_, Vec<usize>>::new();
        for (place, (id, offset)) in frames.iter().enumerate() {
            let opened = self.entries[id.0 as usize].opened();
            let share = opened.map(|(search, namer)| namer.share_of(*offset, search));
            jobs.entry((*id, share)).or_default().push(place);
        }
        let name = |place: usize| {
            let (id, offset) = frames[place];
            let naming = self.entries[id.0 as usize].name(offset);
            progress.named_a_frame();
            (place, naming)
        };
        let named = parallel::map(jobs.into_values().collect(), |places| {
            Vec::from_iter(places.into_iter().map(name))
        });
        let mut named: Vec<_> = named.into_iter().flatten().collect();
        named.sort_unstable_by_key(|(place, _)| *place);
        for ((id, offset), (_, naming)) in frames.iter().zip(&named) {
            self.journal.add_frame(&self.entries[id.0 as usize].key, *offset, naming)?;
        }
        self.drop_unused_namers();
        Ok(named.into_iter().map(|(_, naming)| naming).collect())
    }

    fn drop_unused_namers(&mut self) {
        let parsed = self.entries.iter_mut().map(|entry| &mut entry.namer);
        let mut parsed = Vec::from_iter(parsed.filter(|namer| namer.is_some()));
        parsed.sort_by_key(|namer| std::cmp::Reverse(namer.as_ref().map(|(_, used)| *used)));
        parsed.into_iter().skip(MOST_PARSED).for_each(|namer| *namer = None);
    }

    pub fn warnings(&self, id: BinaryId) -> Vec<String> {
        self.entries[id.0 as usize].warnings().into_iter().chain(self.shelves.warning()).collect()
    }

    /// The files on this machine that gave names, or could.
    pub fn files(&self) -> BTreeSet<PathBuf> {
        let declared = self.entries.iter().flat_map(|entry| entry.binary.files());
        let used = self.entries.iter().flat_map(|entry| &entry.search).flat_map(Search::used);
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

    fn parse(&mut self, shelves: &Arc<Shelves>, round: u64) {
        if self.search.is_none() {
            self.files_then = self.files_at_hand(shelves);
        }
        let search =
            self.search.get_or_insert_with(|| Search::new(self.binary.clone(), shelves.clone()));
        self.namer = Some((guarded(search, || Namer::open(search)).unwrap_or_default(), round));
    }

    fn opened(&self) -> Option<(&Search, &Namer)> {
        self.search.as_ref().zip(self.namer.as_ref().map(|(namer, _)| namer))
    }

    fn name(&self, offset: FileOffset) -> Naming {
        let fresh = self
            .opened()
            .and_then(|(search, namer)| guarded(search, || namer.name(offset, search)));
        let (fresh, earlier) =
            (fresh.unwrap_or_else(|| Naming::nothing(offset)), self.remembered.frames.get(&offset));
        earlier.filter(|earlier| earlier.richness() > fresh.richness()).cloned().unwrap_or(fresh)
    }

    /// That the binary is not on this machine is no news, if its names were found before.
    fn warnings(&self) -> Vec<String> {
        let Some(search) = &self.search else { return Vec::new() };
        self.remembered
            .warnings
            .clone()
            .filter(|_| search.used().is_empty())
            .unwrap_or_else(|| search.warnings())
    }
}

/// The parsers are not ours, and one that trips over a file must not cost the recording.
fn guarded<T>(search: &Search, parse: impl FnOnce() -> T) -> Option<T> {
    let warn = |_| {
        search
            .warn_of_damage(search.binary.file_name(), &anyhow!("it or its debug file is damaged"))
    };
    catch_unwind(AssertUnwindSafe(parse)).map_err(warn).ok()
}
