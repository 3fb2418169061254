//! Values over ranges of addresses, where a new range cuts into the old ones.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct RangeMap<T> {
    /// By start: the end, and the value.
    ranges: BTreeMap<u64, (u64, T)>,
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self { ranges: BTreeMap::new() }
    }
}

impl<T: Clone> RangeMap<T> {
    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.ranges.insert(range.start, (range.end, value));
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.ranges.values().map(|(_, value)| value)
    }

    pub fn remove(&mut self, Range { start, end }: Range<u64>) {
        while let Some((&old_start, (old_end, old))) =
            self.ranges.range(..end).next_back().filter(|(_, (old_end, _))| *old_end > start)
        {
            let (old_end, old) = (*old_end, old.clone());
            self.ranges.remove(&old_start);
            if old_end > end {
                self.ranges.insert(end, (old_end, old.clone()));
            }
            if old_start < start {
                self.ranges.insert(old_start, (start, old));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn get(&self, address: u64) -> Option<&T> {
        self.with_range(address).map(|(_, value)| value)
    }

    pub fn with_range(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (start, (end, value)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some((*start..*end, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_range_cuts_into_the_old_ones() {
        let mut map = RangeMap::default();
        for (range, value) in [(100..200, 'a'), (200..300, 'b'), (120..130, 'c'), (190..250, 'd')] {
            map.insert(range, value);
        }
        map.remove(260..270);
        let found =
            [99, 119, 120, 130, 249, 250, 260, 270, 300].map(|at| *map.get(at).unwrap_or(&'-'));
        assert_eq!(String::from_iter(found), "-acadb-b-");
    }
}
