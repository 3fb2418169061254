//! A table whose places are used again, but whose IDs are not: an old one finds nothing.

/// The place, and above it how many have had that place before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleId(u64);

const NO_PLACE: u32 = u32::MAX;

impl ModuleId {
    const fn new(place: u32, turn: u32) -> Self {
        Self((turn as u64) << 32 | place as u64)
    }

    pub const fn first_in(place: u32) -> Self {
        Self::new(place, 0)
    }

    /// For what needs no entry, but only a number.
    pub fn outside(number: u32) -> Self {
        Self::new(NO_PLACE, number)
    }

    pub fn number_outside(self) -> Option<u32> {
        (self.place() == NO_PLACE).then(|| self.turn())
    }

    pub fn number(self) -> u64 {
        self.0
    }

    fn place(self) -> u32 {
        self.0 as u32
    }

    fn turn(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

pub struct Slots<T> {
    slots: Vec<(ModuleId, Option<T>)>,
    free: Vec<ModuleId>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slots<T> {
    pub fn add(&mut self, value: T) -> ModuleId {
        let Some(old) = self.free.pop() else {
            let id = ModuleId::first_in(self.slots.len() as u32);
            self.slots.push((id, Some(value)));
            return id;
        };
        let id = ModuleId::new(old.place(), old.turn().wrapping_add(1));
        self.slots[id.place() as usize] = (id, Some(value));
        id
    }

    pub fn get(&mut self, id: ModuleId) -> Option<&mut T> {
        self.slots.get_mut(id.place() as usize).filter(|slot| slot.0 == id)?.1.as_mut()
    }

    pub fn remove(&mut self, id: ModuleId) {
        if self.get(id).is_some() {
            self.slots[id.place() as usize].1 = None;
            self.free.push(id);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (ModuleId, &T)> {
        self.slots.iter().filter_map(|(id, value)| Some((*id, value.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_never_finds_the_next_in_its_place() {
        let mut slots = Slots::default();
        let old = slots.add("old");
        slots.remove(old);
        let new = slots.add("new");
        slots.remove(old);
        assert_eq!((slots.get(old).copied(), slots.get(new).copied()), (None, Some("new")));
        assert_eq!(slots.slots.len(), 1);
    }
}
