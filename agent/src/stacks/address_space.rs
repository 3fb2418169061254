//! The executable mappings of one process. The kernel never reports an unmapping, so a mapping
//! lasts until another replaces it.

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

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// The module, and how far its addresses are above its offsets.
    regions: RangeMap<(ModuleId, u64)>,
}

impl AddressSpace {
    pub fn map(&mut self, mapping: &Mapping, module: ModuleId) {
        let bias = mapping.start.wrapping_sub(mapping.offset.0);
        self.regions.insert(mapping.start..mapping.end, (module, bias));
    }

    pub fn unmap(&mut self, addresses: Range<u64>) {
        self.regions.remove(addresses);
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.regions.values().map(|(module, _)| *module)
    }

    pub fn find(&self, address: u64) -> Option<Place> {
        let &(module, bias) = self.regions.get(address)?;
        Some(Place::new(module, address.wrapping_sub(bias)))
    }
}
