//! The executable mappings of one process. The kernel never reports an unmapping, so a mapping
//! lasts until another replaces it.

use std::collections::BTreeMap;

use fleetprof_shared::batch::FileOffset;

use super::binaries::BinaryId;

/// A position in a binary, the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub binary: BinaryId,
    pub offset: FileOffset,
}

impl Place {
    fn after(self, bytes: u64) -> Self {
        Self { offset: FileOffset(self.offset.0.wrapping_add(bytes)), ..self }
    }
}

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// By start address: the end address, and what is at the start.
    regions: BTreeMap<u64, (u64, Place)>,
}

impl AddressSpace {
    pub fn map(&mut self, start: u64, end: u64, place: Place) {
        while let Some((&old_start, &(old_end, old))) =
            self.regions.range(..end).next_back().filter(|(_, (old_end, _))| *old_end > start)
        {
            self.regions.remove(&old_start);
            if old_start < start {
                self.regions.insert(old_start, (start, old));
            }
            if old_end > end {
                self.regions.insert(end, (old_end, old.after(end - old_start)));
            }
        }
        self.regions.insert(start, (end, place));
    }

    pub fn find(&self, address: u64) -> Option<Place> {
        let (start, (end, place)) = self.regions.range(..=address).next_back()?;
        (address < *end).then(|| place.after(address - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mapping_cuts_into_the_old_ones() {
        let place = |binary, offset| Place { binary: BinaryId(binary), offset: FileOffset(offset) };
        let mut space = AddressSpace::default();
        space.map(100, 200, place(1, 0));
        space.map(200, 300, place(2, 1000));
        space.map(120, 130, place(3, 0));
        space.map(190, 250, place(4, 0));
        let found = [99, 119, 120, 130, 249, 250, 300].map(|address| space.find(address));
        let expected = [
            None,
            Some((1, 19)),
            Some((3, 0)),
            Some((1, 30)),
            Some((4, 59)),
            Some((2, 1050)),
            None,
        ];
        assert_eq!(found, expected.map(|at| at.map(|(binary, offset)| place(binary, offset))));
    }
}
