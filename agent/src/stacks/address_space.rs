//! The executable mappings of one process. The kernel never reports an unmapping, so a mapping
//! lasts until another replaces it.

use std::cell::Cell;
use std::ops::Range;

use fleetprof_shared::batch::FileOffset;

use super::modules::ModuleId;
use super::range_map::RangeMap;
use crate::perf::Mapping;

/// A position in a module, the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub module: ModuleId,
    pub offset: FileOffset,
}

impl Place {
    pub const fn new(module: ModuleId, offset: u64) -> Self {
        Self { module, offset: FileOffset(offset) }
    }
}

/// The module, and how far its addresses are above its offsets.
type Region = (ModuleId, u64);

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    regions: RangeMap<Region>,
    /// The start, end and value of the region last found. A caller is usually in the same one.
    last: Cell<Option<(u64, u64, Region)>>,
}

impl AddressSpace {
    pub fn map(&mut self, mapping: &Mapping, module: ModuleId) {
        let bias = mapping.start.wrapping_sub(mapping.offset.0);
        self.regions.insert(mapping.start..mapping.end, (module, bias));
        self.last.set(None);
    }

    pub fn unmap(&mut self, addresses: Range<u64>) {
        self.regions.remove(addresses);
        self.last.set(None);
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.regions.values().map(|(module, _)| *module)
    }

    pub fn find(&self, address: u64) -> Option<Place> {
        if !self.last.get().is_some_and(|(start, end, _)| (start..end).contains(&address)) {
            let (range, region) = self.regions.with_range(address)?;
            self.last.set(Some((range.start, range.end, *region)));
        }
        let (.., (module, bias)) = self.last.get()?;
        Some(Place::new(module, address.wrapping_sub(bias)))
    }
}
