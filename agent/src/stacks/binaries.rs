//! Every binary that the recording has seen mapped, held open from first sight.

use std::fs::File;
use std::sync::Arc;

use fleetprof_shared::batch::{FileOffset, Module, Pid};
use fleetprof_shared::digest::Digest;
use rustc_hash::FxHashMap;

use super::address_space::Place;
use super::held_file::HeldFile;
use super::unwind_tables::UnwindTables;
use crate::perf::{FileIdentity, Mapping};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId(pub u32);

/// Code that has no file to be named from. These take the first IDs.
const OPAQUE: [&str; 3] = ["[kernel]", "[unknown]", "[anonymous]"];
pub const KERNEL: Place = Place { binary: BinaryId(0), offset: FileOffset(0) };
pub const UNKNOWN: Place = Place { binary: BinaryId(1), offset: FileOffset(0) };
pub const ANONYMOUS: Place = Place { binary: BinaryId(2), offset: FileOffset(0) };

const VDSO: &str = "[vdso]";

struct Binary {
    path: String,
    file: anyhow::Result<HeldFile>,
    /// Read at the first sample, since most libraries never get one. The inner `None` is a failure.
    tables: Option<Option<UnwindTables>>,
    module: Option<Module>,
}

#[derive(Default)]
pub struct Binaries {
    all: Vec<Binary>,
    by_identity: FxHashMap<FileIdentity, BinaryId>,
    named_files: Vec<(Digest, Arc<File>)>,
}

impl Binaries {
    pub fn identify(&mut self, pid: Pid, mapping: &Mapping) -> BinaryId {
        // A 32-bit process has a vDSO that is not the same as ours.
        let is_vdso = mapping.path.as_os_str() == VDSO && mapping.start > u64::from(u32::MAX);
        if mapping.file.inode == 0 && !is_vdso {
            return ANONYMOUS.binary;
        }
        let known = self.by_identity.get(&mapping.file).copied();
        let state = known
            .and_then(|id| self.get(id))
            .map(|binary| binary.file.as_ref().map(HeldFile::is_unchanged));
        let failed_before = matches!(state, Some(Err(_)));
        if let (Some(id), Some(Ok(true))) = (known, state) {
            return id;
        }
        let file = if is_vdso { HeldFile::vdso() } else { HeldFile::open(pid, mapping) };
        if let Some(id) = known.filter(|_| failed_before && file.is_err()) {
            return id;
        }
        let id = BinaryId((OPAQUE.len() + self.all.len()) as u32);
        let path = mapping.path.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
        self.all.push(Binary { path, file, tables: None, module: None });
        self.by_identity.insert(mapping.file, id);
        id
    }

    fn get(&mut self, id: BinaryId) -> Option<&mut Binary> {
        self.all.get_mut((id.0 as usize).checked_sub(OPAQUE.len())?)
    }

    pub fn tables(&mut self, id: BinaryId) -> Option<&mut UnwindTables> {
        let Binary { file, tables, .. } = self.get(id)?;
        let read = || {
            UnwindTables::read(&file.as_ref().ok().filter(|held| held.is_unchanged())?.file).ok()
        };
        tables.get_or_insert_with(read).as_mut()
    }

    /// How batches refer to the binary. The first call reads the whole file, for its digest.
    pub fn module(&mut self, id: BinaryId) -> Module {
        let build_id = self.tables(id).and_then(|tables| tables.build_id.clone());
        let Some(index) = (id.0 as usize).checked_sub(OPAQUE.len()) else {
            return Module::Opaque(OPAQUE[id.0 as usize].to_owned());
        };
        let Binary { path, file, module, .. } = &mut self.all[index];
        let describe = || {
            let content = file.as_ref().map_err(|error| format!("{error:#}")).and_then(|held| {
                let content = held.content().map_err(|error| format!("{error:#}"))?;
                self.named_files.push((content.digest, held.file.clone()));
                Ok(content)
            });
            Module::Binary { path: path.clone(), build_id, content }
        };
        module.get_or_insert_with(describe).clone()
    }

    pub fn take_named_files(&mut self) -> Vec<(Digest, Arc<File>)> {
        std::mem::take(&mut self.named_files)
    }
}
