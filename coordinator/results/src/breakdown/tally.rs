//! Adds one or two sets of samples into a tree, and chooses the rows to show.
//!
//! A flat list is a tree of one level. Weights by node are added in a second pass, for the chosen
//! rows alone, so that memory does not grow with nodes times stacks.

use std::collections::{BTreeMap, BinaryHeap};

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::labels::{Labels, Origin};
use super::{Heading, Layout, Shape};
use crate::Text;
use crate::samples::{Batch, Field, NULL, Samples, Sum};
use crate::tables::WAIT_EVENTS;

const ROOT: usize = 0;

/// An origin, and then a stack. A flat list of origins has a function in place of the stack.
type Key = (Origin, i64);

/// Each pair has a figure for each side.
#[derive(Clone, Default)]
pub struct Branch {
    label: u32,
    parent: usize,
    /// The label of the branch at the top of its tree.
    first: u32,
    pub sums: [Sum; 2],
    /// Of the paths that go no further.
    pub ended: [i64; 2],
    /// In a flat list, of the stacks that have it anywhere.
    pub inclusive: i64,
    pub hottest: Option<(i64, Text)>,
}

pub struct Shown {
    pub heading: Heading,
    pub branch: Branch,
}

pub struct Tally<'a> {
    labels: Labels,
    pub whole: [Sum; 2],
    /// Each before its children.
    pub shown: Vec<Shown>,
    pub hidden_roots: usize,
    sides: &'a [&'a Samples<'a>],
    layout: Layout,
    /// Parents come first.
    branches: Vec<Branch>,
    children: FxHashMap<(usize, u32), usize>,
    /// Of each side, the branch where each key's path ends.
    ends: Vec<FxHashMap<Key, usize>>,
    /// Of each side. Others get no tree, since they will not be shown.
    followed: Option<Vec<FxHashSet<Origin>>>,
    /// For each branch, its row, or else that of its nearest parent with one.
    rows: Vec<Option<usize>>,
}

/// By a place in `Samples::nodes`.
#[derive(Default)]
pub struct ByNode {
    pub whole: BTreeMap<usize, i64>,
    pub rows: Vec<BTreeMap<usize, i64>>,
}

impl<'a> Tally<'a> {
    /// `size` ranks a branch. It is given the name at the top of its tree, and its sums.
    pub fn of(
        sides: &'a [&'a Samples<'a>],
        layout: Layout,
        ignores_places: bool,
        size: impl Fn(Option<&str>, [Sum; 2]) -> f64 + Copy,
    ) -> Result<Self> {
        let mut this = Self {
            labels: Labels::new(ignores_places),
            whole: Default::default(),
            shown: Vec::new(),
            hidden_roots: 0,
            sides,
            layout,
            branches: vec![Branch::default()],
            children: FxHashMap::default(),
            ends: Vec::new(),
            followed: None,
            rows: Vec::new(),
        };
        if !layout.by.is_code() && layout.shape != Shape::Flat && layout.top < usize::MAX {
            let flat = Layout { shape: Shape::Flat, min_share: 0.0, ..layout };
            let flat = Self::of(sides, flat, ignores_places, size)?;
            let shown = |ends: &FxHashMap<Key, usize>| {
                ends.iter().filter(|(_, end)| flat.rows[**end].is_some()).map(|it| it.0.0).collect()
            };
            this.followed = Some(flat.ends.iter().map(shown).collect());
        }
        (0..sides.len()).try_for_each(|side| this.grow(side))?;
        this.whole = this.branches[ROOT].sums;
        this.choose(size);
        Ok(this)
    }

    pub fn by_node(&self, side: usize) -> Result<ByNode> {
        let fields = [self.fields(), vec![Field::Node]].concat();
        let sums = self.sides[side].sum_scaled(&fields, |batch, row| {
            let end = self.ends[side].get(&self.key(side, batch, row))?;
            Some((self.rows[*end], batch[Field::Node][row] as usize))
        })?;
        let mut all = ByNode { rows: vec![BTreeMap::new(); self.shown.len()], ..ByNode::default() };
        for ((row, node), sum) in sums {
            *all.whole.entry(node).or_default() += sum.weight;
            for row in std::iter::successors(row, |row| self.shown[*row].heading.parent) {
                *all.rows[row].entry(node).or_default() += sum.weight;
            }
        }
        Ok(all)
    }

    fn lists_origins(&self) -> bool {
        self.layout.shape == Shape::Flat && !self.layout.by.is_code()
    }

    fn last_field(&self) -> Field {
        if self.lists_origins() { self.layout.inlined.field() } else { Field::Stack }
    }

    fn fields(&self) -> Vec<Field> {
        [self.layout.by.fields(), &[self.last_field()]].concat()
    }

    #[inline]
    fn key(&self, side: usize, batch: &Batch, row: usize) -> Key {
        let mut origin = Origin::default();
        origin
            .iter_mut()
            .zip(self.layout.by.fields())
            .for_each(|(it, field)| *it = batch[*field][row]);
        let is_followed = self.followed.as_ref().is_none_or(|all| all[side].contains(&origin));
        (origin, if is_followed { batch[self.last_field()][row] } else { NULL })
    }

    fn grow(&mut self, side: usize) -> Result<()> {
        let (samples, layout) = (self.sides[side], self.layout);
        let sums =
            samples.sum_scaled(&self.fields(), |batch, row| Some(self.key(side, batch, row)))?;
        let stacks = (!self.lists_origins()).then(|| samples.stacks()).transpose()?;
        let of_frames = stacks.map(|it| self.labels.of_frames(it, layout)).unwrap_or_default();
        let (mut ends, mut origins) = (FxHashMap::default(), FxHashMap::default());
        let is_wait = samples.filter.event.as_deref().is_some_and(|it| WAIT_EVENTS.contains(&it));
        let (begins_at_own, mut path) = (is_wait && layout.shape != Shape::TopDown, Vec::new());
        for (key @ (origin, last), sum) in sums {
            path.clear();
            if let Some(stacks) = stacks.filter(|_| last != NULL) {
                let inner = if begins_at_own { stacks.blocking_frame(last as usize) } else { 0 };
                let places = stacks.places(last as usize)[inner..].iter();
                path.extend(places.filter_map(|place| of_frames[*place as usize]));
                // Neither recursion nor a call within one module makes a level.
                path.dedup();
            }
            match layout.shape {
                Shape::Flat => {
                    self.count_inclusive(&path, sum.weight);
                    path.truncate(1);
                }
                Shape::TopDown => path.reverse(),
                Shape::BottomUp => {}
            }
            if !layout.by.is_code() {
                let label = || self.labels.of_origin(samples, layout.by, origin);
                path.insert(0, *origins.entry(origin).or_insert_with(label));
            }
            let end = self.add(side, &path, sum);
            if self.lists_origins() {
                let (hottest, function) = (&mut self.branches[end].hottest, samples.text(last));
                *hottest = hottest.take().max(function.map(|name| (sum.weight, name)));
            }
            ends.insert(key, end);
        }
        self.ends.push(ends);
        Ok(())
    }

    fn count_inclusive(&mut self, path: &[u32], weight: i64) {
        for label in FxHashSet::from_iter(path) {
            let branch = self.child(ROOT, *label);
            self.branches[branch].inclusive += weight;
        }
    }

    /// Returns where the path ends.
    fn add(&mut self, side: usize, path: &[u32], sum: Sum) -> usize {
        let mut at = ROOT;
        self.branches[ROOT].sums[side].add(sum);
        for label in path.iter().take(self.layout.depth) {
            at = self.child(at, *label);
            self.branches[at].sums[side].add(sum);
        }
        self.branches[at].ended[side] +=
            if path.len() <= self.layout.depth { sum.weight } else { 0 };
        at
    }

    fn child(&mut self, parent: usize, label: u32) -> usize {
        *self.children.entry((parent, label)).or_insert_with(|| {
            let first = if parent == ROOT { label } else { self.branches[parent].first };
            self.branches.push(Branch { label, parent, first, ..Branch::default() });
            self.branches.len() - 1
        })
    }

    /// A branch ranks as the largest in it, so that changes which cancel out in a parent are found.
    fn choose(&mut self, size: impl Fn(Option<&str>, [Sum; 2]) -> f64) {
        let own = |it: &Branch| size(Some(&self.labels.get(it.first).0), it.sums);
        let mut sizes = vec![0.0f64; self.branches.len()];
        let mut children = vec![Vec::new(); self.branches.len()];
        for (place, branch) in self.branches.iter().enumerate().skip(1).rev() {
            sizes[place] = sizes[place].max(own(branch));
            sizes[branch.parent] = sizes[branch.parent].max(sizes[place]);
            children[branch.parent].push(place);
        }
        let alone = [[self.whole[0], Sum::default()], [Sum::default(), self.whole[1]]];
        let least = self.layout.min_share * size(None, alone[0]).max(size(None, alone[1]));
        // Sizes are not negative, so their bits are in the same order.
        let rank = |place: &usize| {
            let branch = &self.branches[*place];
            let name = std::cmp::Reverse(self.labels.get(branch.label));
            (sizes[*place].to_bits(), branch.inclusive, name, *place)
        };

        let mut is_chosen = vec![false; self.branches.len()];
        let mut next = BinaryHeap::from_iter(children[ROOT].iter().map(rank));
        for _ in 0..self.layout.top {
            let Some((.., place)) = next.pop().filter(|it| sizes[it.3] >= least) else { break };
            is_chosen[place] = true;
            next.extend(children[place].iter().map(rank));
        }
        let has_samples = |place: usize| self.branches[place].sums.iter().any(|it| it.samples > 0);
        self.hidden_roots =
            children[ROOT].iter().filter(|it| !is_chosen[**it] && has_samples(**it)).count();

        let (mut rows, mut shown) = (vec![None; self.branches.len()], Vec::<Shown>::new());
        let mut unvisited = vec![ROOT];
        while let Some(place) = unvisited.pop() {
            let branch = &self.branches[place];
            if place != ROOT {
                let (parent, (name, detail)) =
                    (rows[branch.parent], self.labels.get(branch.label).clone());
                let depth = parent.map_or(0, |it: usize| shown[it].heading.depth + 1);
                rows[place] = Some(shown.len());
                shown.push(Shown {
                    heading: Heading { name, detail, depth, parent },
                    branch: branch.clone(),
                });
            }
            children[place].retain(|child| is_chosen[*child]);
            children[place].sort_by_key(rank);
            unvisited.extend(&children[place]);
        }
        for (place, branch) in self.branches.iter().enumerate() {
            rows[place] = rows[place].or(rows[branch.parent]);
        }
        (self.rows, self.shown) = (rows, shown);
    }
}
