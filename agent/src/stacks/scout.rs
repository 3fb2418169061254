//! Takes hold of what a process maps as soon as its record arrives. Unwinding can fall behind, as
//! it does to hash a large binary, and by then a short process and its namespace may be gone.

use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use rustc_hash::{FxHashMap, FxHashSet};

use super::files::{FileKey, MappedFile, Opener, Sighting};
use super::names::MapFolder;
use super::processes::ANCESTORS;
use crate::perf::{Change, FileIdentity, Mapping, Record};

pub enum Catch {
    File(FileIdentity, FileKey, Box<MappedFile>),
    MapFolder(Pid, MapFolder),
}

#[derive(Default)]
pub struct Scout {
    opener: Opener,
    /// Emptied at the pace of the sweeps, so it has nothing that they have let go.
    held: FxHashSet<FileIdentity>,
    emptied_at: NodeTime,
    parents: FxHashMap<Pid, Pid>,
    /// The processes whose folder for a perf map has been taken.
    generating: FxHashSet<Pid>,
}

impl Scout {
    pub fn look_over(&mut self, records: &[Record]) -> Vec<Catch> {
        if node_now().since(self.emptied_at) >= super::SWEEP_EVERY {
            (self.held, self.emptied_at) = (FxHashSet::default(), node_now());
        }
        let mut sideband: Vec<_> =
            records.iter().filter(|record| record.pid.0 > 0 && record.is_sideband()).collect();
        sideband.sort_by_key(|record| record.time);
        let mut catches = Vec::new();
        for record @ Record { pid, tid, change, .. } in sideband {
            match change {
                Change::Mapped(mapping) => catches.extend(self.catch(record, mapping)),
                Change::Forked { parent, .. } if parent != pid => {
                    self.parents.insert(*pid, *parent);
                }
                Change::Executed(_) => drop(self.generating.remove(pid)),
                Change::Exited if pid.0 == tid.0 => {
                    self.parents.remove(pid);
                    self.generating.remove(pid);
                }
                _ => {}
            }
        }
        catches
    }

    fn catch(&mut self, record: &Record, mapping: &Mapping) -> Option<Catch> {
        if mapping.is_vdso() || self.held.contains(&mapping.file) {
            return None;
        }
        let line = std::iter::successors(Some(record.pid), |pid| self.parents.get(pid).copied());
        let relatives: Vec<_> = line.take(1 + ANCESTORS).collect();
        match self.opener.open(&relatives, mapping, record.time) {
            Sighting::Found(key, file) => {
                self.held.insert(mapping.file);
                Some(Catch::File(
                    mapping.file,
                    key,
                    self.opener.hold(&relatives, mapping, Ok(file)),
                ))
            }
            Sighting::Generated if self.generating.insert(record.pid) => {
                Some(Catch::MapFolder(record.pid, MapFolder::of(record.pid)?))
            }
            _ => None,
        }
    }
}
