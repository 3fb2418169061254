//! The three cubes of one event. A first pass over the samples ranks the frames, and a second fills them.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::axis::Axis;
use super::cube::{Cube, Packed};
use super::events::Event;
use super::members::Members;
use super::packing::{NAME_LENGTH, shortened};
use super::tree::{Key, Label, Sapling, Tree, Usage};
use crate::samples::{Batch, Field, Multiplexing, Samples, Stacks};

/// More would slow the page, whatever the budget allows.
const MOST_FRAMES: usize = 100_000;

/// The labels of the two frames that split all weight. The root has the first label.
const WORK: u32 = 1;
const WAITING: u32 = 2;

pub struct Part {
    pub name: &'static str,
    /// Of the event's budget.
    percent: usize,
    frames_per_slice: usize,
    /// What the page says of its folded frames.
    pub folding: &'static str,
}

/// In the order of [`Charts::paths`].
pub const PARTS: [Part; 3] = [
    Part { name: "activity", percent: 12, frames_per_slice: 1, folding: "" },
    Part {
        name: "functions",
        percent: 28,
        frames_per_slice: 8,
        folding: "functions count only as “other functions”",
    },
    Part {
        name: "stacks",
        percent: 60,
        frames_per_slice: 32,
        folding: "frames of the flame graph are folded into “(smaller calls)”, which a search cannot see into",
    },
];

pub struct Charts<'a> {
    stacks: &'a Stacks,
    members: &'a Members,
    axis: Axis,
    /// By stack.
    is_waiting: Vec<bool>,
    labels: Vec<Label>,
    /// By frame. The frames of one function share a label, whatever their offsets.
    label_places: Vec<u32>,
}

impl<'a> Charts<'a> {
    pub fn new(
        stacks: &'a Stacks,
        members: &'a Members,
        axis: Axis,
        is_waiting: Vec<bool>,
    ) -> Self {
        let mut labels = Vec::from(["", "work", "waiting"].map(|name| (name.into(), "".into())));
        let mut known = FxHashMap::default();
        let label_places = Vec::from_iter(stacks.frames.iter().map(|frame| {
            *known.entry((&frame.function, &frame.module)).or_insert_with(|| {
                let short = |name| shortened(name, NAME_LENGTH).into();
                labels.push((short(&frame.function), short(&frame.module)));
                labels.len() as u32 - 1
            })
        }));
        Self { stacks, members, axis, is_waiting, labels, label_places }
    }

    /// The time that each member covered, as a cube with no frames.
    pub fn coverage(&self, budget: usize) -> Result<Packed> {
        let tree = Tree::root_alone();
        let mut cube = Cube::new(tree, self.members.all.len(), self.axis.bins, budget, 1);
        for (member, place) in self.members.all.iter().zip(0..) {
            let parts = member.covered.iter().flat_map(|span| self.axis.spread(span));
            parts.for_each(|(bin, ns)| cube.add(place, bin, Key::ROOT, ns));
        }
        cube.pack(&self.labels)
    }

    /// One for each of [`PARTS`].
    pub fn of(&self, samples: &Samples, event: &Event, budget: usize) -> Result<Vec<Packed>> {
        let mut fields = vec![Field::Event, Field::Rank, Field::Stack, Field::Weight];
        let multiplexing = Multiplexing::of(samples)?;
        fields.extend(multiplexing.fields());
        let number = samples.number(&event.event);

        let begin = || vec![Usage::default(); self.stacks.count()];
        let mut usages = samples.fold(&fields, begin, |usage, batch| {
            for (row, member, weight) in self.rows(batch, &multiplexing, number) {
                usage[batch[Field::Stack][row] as usize].add(Usage::of(member, weight));
            }
        })?;
        let mut usage = usages.pop().unwrap_or_default();
        for more in usages {
            usage.iter_mut().zip(more).for_each(|(sum, more)| sum.add(more));
        }

        let (cubes, keys) = self.empty_cubes(&usage, budget);
        // One of each for all threads, so that memory does not grow with the cores.
        let cubes = Vec::from_iter(cubes.into_iter().map(Mutex::new));
        fields.push(Field::Time);
        samples.fold(&fields, Vec::new, |pieces, batch| {
            pieces.clear();
            for (row, member, weight) in self.rows(batch, &multiplexing, number) {
                let (time, stack) = (batch[Field::Time][row], batch[Field::Stack][row] as usize);
                let piece = |(bin, weight)| (member, bin, stack, weight);
                match event.is_wait() {
                    true => pieces
                        .extend(self.axis.spread(time..time.saturating_add(weight)).map(piece)),
                    false => pieces.push(piece((self.axis.bin(time), weight))),
                }
            }
            for (cube, keys) in cubes.iter().zip(&keys) {
                let mut cube = cube.lock().unwrap_or_else(PoisonError::into_inner);
                for &(member, bin, stack, weight) in &*pieces {
                    cube.add(member, bin, keys[stack], weight);
                }
            }
        })?;
        let cubes =
            cubes.into_iter().map(|it| it.into_inner().unwrap_or_else(PoisonError::into_inner));
        cubes.map(|cube| cube.pack(&self.labels)).collect()
    }

    /// The rows of one event, each with its member and weight.
    fn rows(
        &self,
        batch: &Batch,
        multiplexing: &Multiplexing,
        number: i64,
    ) -> impl Iterator<Item = (usize, u32, i64)> {
        let rows = (0..batch.rows()).filter(move |row| batch[Field::Event][*row] == number);
        rows.filter_map(|row| {
            let (node, weight) = (batch[Field::Node][row], multiplexing.weight(batch, row));
            let member = self.members.place(node, batch[Field::Rank][row])?;
            (weight > 0).then_some((row, member, weight))
        })
    }

    /// With each cube comes the key in it of every stack.
    fn empty_cubes(&self, usage: &[Usage], budget: usize) -> (Vec<Cube>, Vec<Vec<Key>>) {
        let mut saplings = [(); 3].map(|()| (Sapling::new(), vec![0; usage.len()]));
        for (stack, usage) in usage.iter().enumerate().filter(|(_, usage)| usage.weight > 0) {
            for ((sapling, leaves), path) in saplings.iter_mut().zip(self.paths(stack)) {
                leaves[stack] = sapling.add(path.into_iter(), *usage, self.is_waiting[stack]);
            }
        }
        let fleet = self.members.all.len();
        let planted = saplings.into_iter().zip(PARTS).map(|((sapling, leaves), part)| {
            let (tree, keys) = sapling.rank(fleet, MOST_FRAMES, |label| label <= WAITING);
            let budget = budget / 100 * part.percent;
            let cube = Cube::new(tree, fleet, self.axis.bins, budget, part.frames_per_slice);
            (cube, leaves.iter().map(|leaf| keys[*leaf as usize]).collect())
        });
        planted.unzip()
    }

    /// A stack's labels in each tree. As in the report, inlined code counts for the function that holds it.
    fn paths(&self, stack: usize) -> [Vec<u32>; 3] {
        let label = |place: &u32| self.label_places[*place as usize];
        let places = self.stacks.places(stack);
        let outer = places.iter().find(|place| !self.stacks.frames[**place as usize].inlined);
        let activity = if self.is_waiting[stack] { WAITING } else { WORK };
        [
            vec![activity],
            [activity].into_iter().chain(outer.or(places.last()).map(label)).collect(),
            places.iter().rev().map(label).collect(),
        ]
    }
}
