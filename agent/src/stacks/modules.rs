//! Everything that a frame can be in: mapped files, and the functions that only this node can name.

use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use fleetprof_shared::batch::{ANONYMOUS_MODULE, GeneratedCode, KERNEL_MODULE, Module, Pid};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::address_space::Place;
use super::files::{FileKey, MappedFile, Opener, Sighting};
use super::unwind::UnwindTables;
use crate::perf::{FileIdentity, Mapping};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleId(u32);

/// These take the first IDs.
const OPAQUE: [&str; 3] = [KERNEL_MODULE, "[unknown]", ANONYMOUS_MODULE];
pub const KERNEL: Place = Place::new(ModuleId(0), 0);
pub const UNKNOWN: Place = Place::new(ModuleId(1), 0);
/// What an address space has for memory that no ELF file backs.
pub const ANONYMOUS: ModuleId = ModuleId(2);

enum Entry {
    File(Box<MappedFile>),
    Other(Module),
}

pub struct Modules {
    all: Vec<Entry>,
    opener: Opener,
    /// Spares opening a file again for each process that maps it.
    by_identity: FxHashMap<FileIdentity, ModuleId>,
    by_key: FxHashMap<FileKey, ModuleId>,
    functions: FxHashMap<(&'static str, Rc<str>), ModuleId>,
    named_files: Vec<(Digest, Arc<File>)>,
}

impl Default for Modules {
    fn default() -> Self {
        Self {
            all: OPAQUE.map(|name| Entry::Other(Module::Opaque(name.into()))).into(),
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
                    let id = self.add(Entry::File(file));
                    *self.by_key.entry(key).or_insert(id)
                }
            },
            Sighting::Missing(reason) => {
                match known.filter(|id| self.file(*id).is_some_and(|file| file.is_missing(mapping)))
                {
                    Some(id) => id,
                    None => {
                        let file = self.opener.hold(relatives, mapping, Err(reason));
                        self.add(Entry::File(file))
                    }
                }
            }
        };
        self.by_identity.insert(mapping.file, id);
        id
    }

    /// Takes in a file that was opened ahead of its record's turn.
    pub fn adopt(&mut self, identity: FileIdentity, key: FileKey, file: Box<MappedFile>) {
        let id = self.by_key.get(&key).copied().unwrap_or_else(|| self.add(Entry::File(file)));
        self.by_key.insert(key, id);
        self.by_identity.insert(identity, id);
    }

    pub fn function(&mut self, module: &'static str, name: &Rc<str>) -> ModuleId {
        let next = ModuleId(self.all.len() as u32);
        *self.functions.entry((module, name.clone())).or_insert_with(|| {
            self.all.push(Entry::Other(Module::Function {
                module: module.into(),
                name: name.to_string(),
            }));
            next
        })
    }

    pub fn new_generated_code(&mut self) -> (GeneratedCode, ModuleId) {
        let code = GeneratedCode(self.all.len() as u32);
        (code, self.add(Entry::Other(Module::Generated(code))))
    }

    fn add(&mut self, entry: Entry) -> ModuleId {
        self.all.push(entry);
        ModuleId(self.all.len() as u32 - 1)
    }

    fn file(&mut self, id: ModuleId) -> Option<&mut MappedFile> {
        match &mut self.all[id.0 as usize] {
            Entry::File(file) => Some(file),
            Entry::Other(_) => None,
        }
    }

    pub fn tables(&mut self, id: ModuleId) -> Option<&mut UnwindTables> {
        self.file(id)?.tables()
    }

    /// How batches refer to it.
    pub fn describe(&mut self, id: ModuleId) -> Module {
        match &mut self.all[id.0 as usize] {
            Entry::File(file) => Module::Binary(file.describe(&mut self.named_files).into()),
            Entry::Other(module) => module.clone(),
        }
    }

    /// The files that batches have named since the last call.
    pub fn take_named_files(&mut self) -> Vec<(Digest, Arc<File>)> {
        std::mem::take(&mut self.named_files)
    }
}
