//! The commonest kind of rule, kept in one cache line. An agent wakes a few times a second to cold
//! caches, and the way through a binary's tables to a [`Rule`] has a miss at each turn.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::LARGEST_STACK;
use super::rule::{Base, Rule, Saved, StackCopy};
use crate::perf::{Register, Registers};
use crate::stacks::address_space::Place;

const SLOTS: usize = 4096;
const MOST_SAVED: usize = 14;
const WORD: i64 = 8;

/// The frame's base is a register plus a constant, and the caller's registers lie just below it.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Shortcut {
    place: Place,
    base: (Register, i32),
    /// Each register, and how many words below the base it is.
    saved: [(u8, u8); MOST_SAVED],
    count: u8,
    deepest: u8,
}

/// A new one takes the slot of an old one.
pub struct Shortcuts(Box<[Option<Shortcut>]>);

impl Default for Shortcuts {
    fn default() -> Self {
        Self(vec![None; SLOTS].into())
    }
}

fn slot_of(place: Place) -> usize {
    FxBuildHasher.hash_one(place) as usize % SLOTS
}

impl Shortcuts {
    pub fn note(&mut self, place: Place, rule: &Rule) {
        if let Some(shortcut) = Shortcut::of(place, rule) {
            self.0[slot_of(place)] = Some(shortcut);
        }
    }

    /// Makes `registers` the caller's. If anything is unusual it leaves them, and returns false.
    pub fn step(&self, place: Place, registers: &mut Registers, stack: StackCopy<'_>) -> bool {
        let shortcut = self.0[slot_of(place)].as_ref().filter(|it| it.place == place);
        shortcut.and_then(|shortcut| shortcut.step(registers, stack)).is_some()
    }
}

impl Shortcut {
    fn of(place: Place, rule: &Rule) -> Option<Self> {
        let Base::Offset(register, offset) = rule.base else { return None };
        let saves = |wanted| rule.saved.iter().any(|(register, _)| *register == wanted);
        if rule.is_signal
            || rule.loses_stack_pointer
            || saves(Registers::STACK)
            || !saves(Registers::INSTRUCTION)
        {
            return None;
        }
        let mut saved = [(0, 0); MOST_SAVED];
        for (index, (register, at)) in rule.saved.iter().enumerate() {
            let Saved::At(offset @ ..0) = *at else { return None };
            let words = (offset % WORD == 0).then_some(offset / -WORD)?;
            *saved.get_mut(index)? = (register.0.try_into().ok()?, words.try_into().ok()?);
        }
        Some(Self {
            place,
            base: (register, offset.try_into().ok()?),
            saved,
            count: rule.saved.len() as u8,
            deepest: saved.iter().map(|(_, words)| *words).max()?,
        })
    }

    fn step(&self, registers: &mut Registers, stack: StackCopy<'_>) -> Option<()> {
        let base = registers.get(self.base.0)?.wrapping_add_signed(self.base.1.into());
        (1..=LARGEST_STACK).contains(&base.wrapping_sub(registers.stack_pointer())).then_some(())?;
        let (_, words) = stack.bytes.get(..base.wrapping_sub(stack.start) as usize)?.as_rchunks();
        (words.len() >= usize::from(self.deepest)).then_some(())?;
        registers.set(Registers::STACK, base);
        for &(register, below) in &self.saved[..usize::from(self.count)] {
            let word = words[words.len() - usize::from(below)];
            registers.set(Register(register.into()), u64::from_ne_bytes(word));
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stacks::modules::UNKNOWN;

    #[test]
    fn a_shortcut_gives_what_its_rule_gives_or_else_changes_nothing() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let bytes = Vec::from_iter((0..256).map(|_| random.u8(..)));
        let stack = StackCopy { start: 0x1000, bytes: &bytes };
        let mut shortcuts = Shortcuts::default();
        for _ in 0..5000 {
            let from = [Registers::STACK, Registers::FRAME][random.usize(..2)];
            let saved = [Registers::INSTRUCTION, Registers::FRAME, Register(random.u16(..40))]
                .map(|register| (register, Saved::At(4 * random.i64(-16..2))));
            let rule = Rule::new(Base::Offset(from, random.i64(-16..300)), saved);
            let mut before = Registers::default();
            before.set(Registers::STACK, stack.start + random.u64(..64));
            before.set(Registers::FRAME, stack.start + random.u64(..300));

            let mut after = before;
            shortcuts.0[slot_of(UNKNOWN)] = None;
            shortcuts.note(UNKNOWN, &rule);
            assert!(!shortcuts.step(Place::new(UNKNOWN.module, 1), &mut after, stack));
            let has_stepped = shortcuts.step(UNKNOWN, &mut after, stack);
            let expected = if has_stepped { rule.caller(&before, stack) } else { Ok(before) };
            assert_eq!(Ok(after), expected, "{rule:?}");
            taken += usize::from(has_stepped);
        }
        assert!(taken > 100, "{taken}");
    }
}
