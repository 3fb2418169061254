//! The code that one process generates as it runs.

use std::cell::RefCell;
use std::rc::Rc;

use fleetprof_shared::batch::{GeneratedCode, JIT_MODULE, LateName};
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashSet;

use super::perf_map::{Function, MapFolder, PerfMap};
use crate::stacks::address_space::Place;
use crate::stacks::modules::{ModuleId, Modules};

/// Addresses of one process that wait for names. Later ones stay without.
const MOST_UNNAMED: usize = 250_000;

/// What naming has to tell the coordinator, in the next batch.
#[derive(Default)]
pub struct Notes {
    pub late_names: Vec<LateName>,
    pub warnings: Vec<String>,
}

pub struct Generated {
    map: Option<PerfMap>,
    /// A forked child goes on running what its parent generated.
    inherited: Option<Rc<RefCell<Generated>>>,
    /// Made at the first address that has no name.
    unnamed_code: Option<(GeneratedCode, ModuleId)>,
    unnamed: FxHashSet<u64>,
    has_warned: bool,
    refreshed_in_round: u64,
}

impl Generated {
    pub fn new(
        folder: Option<MapFolder>,
        began: NodeTime,
        inherited: Option<Rc<RefCell<Self>>>,
    ) -> Self {
        Self {
            map: folder.map(|folder| PerfMap::new(folder, began)),
            inherited,
            unnamed_code: None,
            unnamed: FxHashSet::default(),
            has_warned: false,
            refreshed_in_round: 0,
        }
    }

    /// Reads what the map has gained, at most once in a round.
    pub fn refresh(&mut self, round: u64, notes: &mut Notes) {
        if std::mem::replace(&mut self.refreshed_in_round, round) == round {
            return;
        }
        self.inherited.iter().for_each(|parent| parent.borrow_mut().refresh(round, notes));
        let Some(map) = &mut self.map else { return };
        let mut warning = None;
        let has_more = map.read_more(&mut warning);
        notes.warnings.extend(warning.filter(|_| !std::mem::replace(&mut self.has_warned, true)));
        if let Some((code, _)) = self.unnamed_code.filter(|_| has_more) {
            self.unnamed.retain(|&address| {
                let Some(function) = map.functions.get(address) else { return true };
                let (function_start, name) = (function.start, function.name.to_string());
                notes.late_names.push(LateName { code, address, function_start, name });
                false
            });
        }
    }

    pub fn awaits_names(&self) -> bool {
        !self.unnamed.is_empty()
    }

    pub fn has_map(&self) -> bool {
        self.map.as_ref().is_some_and(PerfMap::has_entries)
    }

    fn function_at(&self, address: u64) -> Option<Function> {
        let own = self.map.as_ref().and_then(|map| map.functions.get(address).cloned());
        own.or_else(|| self.inherited.as_ref()?.borrow().function_at(address))
    }

    /// Also says whether it is one of CPython's trampolines.
    pub fn place(&mut self, address: u64, modules: &mut Modules) -> (Place, bool) {
        if let Some(Function { start, name }) = self.function_at(address) {
            let place = Place::new(modules.function(JIT_MODULE, &name), address - start);
            return (place, name.starts_with("py::"));
        }
        self.unnamed.extend((self.unnamed.len() < MOST_UNNAMED).then_some(address));
        let (_, module) = self.unnamed_code.get_or_insert_with(|| modules.new_generated_code());
        (Place::new(*module, address), false)
    }
}
