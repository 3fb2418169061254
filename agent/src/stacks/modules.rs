//! Everything that a frame can be in: mapped files, and the functions that only this node can name.

use std::rc::Rc;

use fleetprof_shared::batch::{
    ANONYMOUS_MODULE, GeneratedCode, JIT_MODULE, KERNEL_MODULE, Module, Pid,
};
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::address_space::Place;
use super::files::{FileKey, MappedFile, NamedFile, Opener, Sighting};
pub use super::slots::ModuleId;
use super::slots::Slots;
use super::unwind::UnwindTables;
use crate::perf::{FileIdentity, Mapping};

/// Files that no process maps stay open for the next one, up to this many.
const MOST_IDLE_FILES: usize = 128;

/// Sweeps that a file stays for after its last use.
const SWEEPS_OF_GRACE: u64 = 2;

/// The names of generated functions are forgotten between segments, once there are so many.
const MOST_JIT_FUNCTIONS: usize = 100_000;

/// These take the first IDs.
const OPAQUE: [&str; 3] = [KERNEL_MODULE, "[unknown]", ANONYMOUS_MODULE];
pub const KERNEL: Place = Place::new(ModuleId::first_in(0), 0);
pub const UNKNOWN: Place = Place::new(ModuleId::first_in(1), 0);
/// What an address space has for memory that no ELF file backs.
pub const ANONYMOUS: ModuleId = ModuleId::first_in(2);

enum Entry {
    /// With the number of the sweep before its last use.
    File(Box<MappedFile>, u64),
    Other(Module),
}

pub struct Modules {
    all: Slots<Entry>,
    sweeps: u64,
    generated: u32,
    opener: Opener,
    /// Spares opening a file again for each process that maps it.
    by_identity: FxHashMap<FileIdentity, ModuleId>,
    by_key: FxHashMap<FileKey, ModuleId>,
    functions: FxHashMap<(&'static str, Rc<str>), ModuleId>,
    named_files: Vec<NamedFile>,
}

impl Default for Modules {
    fn default() -> Self {
        let mut all = Slots::default();
        OPAQUE.iter().for_each(|name| _ = all.add(Entry::Other(Module::Opaque((*name).into()))));
        Self {
            all,
            sweeps: 0,
            generated: 0,
            opener: Opener::default(),
            by_identity: FxHashMap::default(),
            by_key: FxHashMap::default(),
            functions: FxHashMap::default(),
            named_files: Vec::new(),
        }
    }
}

impl Modules {
    /// Holds the file open from now on. `relatives` are the process and then its ancestors.
    pub fn identify(&mut self, relatives: &[Pid], mapping: &Mapping, at: NodeTime) -> ModuleId {
        let id = self.find_or_open(relatives, mapping, at);
        if let Some(Entry::File(file, _)) = self.all.get(id) {
            self.opener.reconsider(file, relatives, mapping);
        }
        self.used(id)
    }

    fn find_or_open(&mut self, relatives: &[Pid], mapping: &Mapping, at: NodeTime) -> ModuleId {
        // Without the generation, btrfs gives different files of two snapshots one identity.
        let known = self.by_identity.get(&mapping.file).copied();
        let is_file = mapping.file.inode != 0;
        let trusted =
            known.filter(|_| mapping.is_vdso() || (is_file && mapping.file.generation.is_some()));
        if let Some(id) = trusted.filter(|id| self.file(*id).is_some_and(|file| file.is_intact())) {
            return id;
        }
        let id = match self.opener.open(relatives, mapping, at) {
            Sighting::Generated => return ANONYMOUS,
            Sighting::Found(key, file) => match self.by_key.get(&key) {
                Some(id) => *id,
                None => {
                    let file = self.opener.hold(relatives, mapping, Ok(file));
                    let id = self.add(file);
                    *self.by_key.entry(key).or_insert(id)
                }
            },
            Sighting::Missing(reason) => {
                match known.filter(|id| self.file(*id).is_some_and(|file| file.is_missing(mapping)))
                {
                    Some(id) => id,
                    None => {
                        let file = self.opener.hold(relatives, mapping, Err(reason));
                        self.add(file)
                    }
                }
            }
        };
        self.by_identity.insert(mapping.file, id);
        id
    }

    /// Takes in a file that was opened ahead of its record's turn.
    pub fn adopt(&mut self, identity: FileIdentity, key: FileKey, file: Box<MappedFile>) {
        let id = self.by_key.get(&key).copied().unwrap_or_else(|| self.add(file));
        self.by_key.insert(key, id);
        self.by_identity.insert(identity, id);
        self.used(id);
    }

    pub fn function(&mut self, module: &'static str, name: &Rc<str>) -> ModuleId {
        *self.functions.entry((module, name.clone())).or_insert_with(|| {
            let function = Module::Function { module: module.into(), name: name.to_string() };
            self.all.add(Entry::Other(function))
        })
    }

    pub fn new_generated_code(&mut self) -> (GeneratedCode, ModuleId) {
        self.generated += 1;
        (GeneratedCode(self.generated), ModuleId::outside(self.generated))
    }

    fn add(&mut self, file: Box<MappedFile>) -> ModuleId {
        self.all.add(Entry::File(file, self.sweeps))
    }

    fn used(&mut self, id: ModuleId) -> ModuleId {
        if let Some(Entry::File(_, used_in)) = self.all.get(id) {
            *used_in = self.sweeps;
        }
        id
    }

    fn file(&mut self, id: ModuleId) -> Option<&mut MappedFile> {
        match self.all.get(id)? {
            Entry::File(file, _) => Some(file),
            Entry::Other(_) => None,
        }
    }

    /// Lets go of files that have not been `mapped` lately: all that are deleted, and the oldest.
    pub fn sweep(&mut self, mapped: impl Iterator<Item = ModuleId>) {
        self.sweeps += 1;
        mapped.for_each(|id| _ = self.used(id));
        let idle = |(id, entry): (ModuleId, &Entry)| match entry {
            Entry::File(file, used_in) if used_in + SWEEPS_OF_GRACE < self.sweeps => {
                Some((file.is_linked(), *used_in, id))
            }
            _ => None,
        };
        let mut idle = Vec::from_iter(self.all.iter().filter_map(idle));
        idle.sort_by_key(|(is_linked, used_in, _)| std::cmp::Reverse((*is_linked, *used_in)));
        let kept = idle.partition_point(|(is_linked, ..)| *is_linked).min(MOST_IDLE_FILES);
        idle[kept..].iter().for_each(|(.., id)| self.all.remove(*id));
        self.by_key.retain(|_, id| self.all.get(*id).is_some());
        self.by_identity.retain(|_, id| self.all.get(*id).is_some());
    }

    pub fn start_segment(&mut self) {
        if self.functions.len() > MOST_JIT_FUNCTIONS {
            let generated = self.functions.extract_if(|(module, _), _| *module == JIT_MODULE);
            generated.for_each(|(_, id)| self.all.remove(id));
        }
    }

    pub fn tables(&mut self, id: ModuleId) -> Option<&mut UnwindTables> {
        self.file(id)?.tables()
    }

    /// How batches refer to it.
    pub fn describe(&mut self, id: ModuleId) -> Module {
        match (self.all.get(id), id.number_outside()) {
            (Some(Entry::File(file, _)), _) => {
                let (binary, files) = file.describe();
                self.named_files.extend(files);
                Module::Binary(binary.into())
            }
            (Some(Entry::Other(module)), _) => module.clone(),
            (None, Some(number)) => Module::Generated(GeneratedCode(number)),
            // Only the stack of a wait can outlast its module.
            (None, None) => self.describe(UNKNOWN.module),
        }
    }

    /// The files that batches have named since the last call.
    pub fn take_named_files(&mut self) -> Vec<NamedFile> {
        std::mem::take(&mut self.named_files)
    }
}
