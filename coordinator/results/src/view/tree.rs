//! A tree of frames in order of importance, so that keeping any first part of it leaves a tree.

use rustc_hash::FxHashMap;

use crate::Text;

/// A function and its module.
pub type Label = (Text, Text);

/// A frame, or what is folded into it: its callees that were too small to keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u32);

impl Key {
    pub const ROOT: Self = Self(0);

    fn own(frame: usize) -> Self {
        Self(2 * frame as u32)
    }

    pub fn frame(self) -> usize {
        self.0 as usize / 2
    }

    pub fn is_folded(self) -> bool {
        self.0 % 2 == 1
    }
}

/// How much a stack, or everything below a frame, was sampled.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub weight: i64,
    /// A bit for each member, which many members share.
    members: u64,
}

impl Usage {
    #[inline]
    pub fn of(member: u32, weight: i64) -> Self {
        Self { weight, members: 1 << (member % 64) }
    }

    #[inline]
    pub fn add(&mut self, more: Self) {
        self.weight = self.weight.saturating_add(more.weight);
        self.members |= more.members;
    }

    /// Its weight on a member that has it. So what one node alone does is kept, however large the fleet.
    fn importance(self, fleet: usize) -> f64 {
        let clear_share = f64::from(self.members.count_zeros()) / 64.0;
        self.weight as f64 / (-64.0 * clear_share.ln()).clamp(1.0, fleet.max(1) as f64)
    }
}

#[derive(Clone)]
pub struct Frame {
    pub parent: u32,
    /// A place in the labels that the tree was grown with. The root's is 0.
    pub label: u32,
    /// All of its time is spent waiting in a runtime.
    pub is_waiting: bool,
}

#[derive(Clone)]
pub struct Tree {
    /// The root is first.
    pub frames: Vec<Frame>,
    /// How many there were before the least important were cut off.
    pub grown: usize,
}

impl Tree {
    pub fn root_alone() -> Self {
        Self { frames: vec![Frame { parent: 0, label: 0, is_waiting: false }], grown: 1 }
    }

    /// For each frame, where its weight goes if only the first so many are kept.
    pub fn folding(&self, kept: usize) -> Vec<Key> {
        let mut keys = Vec::from_iter((0..kept).map(Key::own));
        for frame in &self.frames[kept..] {
            keys.push(Key(keys[frame.parent as usize].0 | 1));
        }
        keys
    }
}

/// Where a key goes under a [`Tree::folding`].
#[inline]
pub fn fold(folding: &[Key], key: Key) -> Key {
    Key(folding[key.frame()].0 | key.0 & 1)
}

pub struct Sapling {
    tree: Tree,
    usage: Vec<Usage>,
    children: FxHashMap<(u32, u32), u32>,
}

impl Sapling {
    pub fn new() -> Self {
        let (usage, children) = (vec![Usage::default()], FxHashMap::default());
        Self { tree: Tree::root_alone(), usage, children }
    }

    /// Adds a path of labels from the root, and returns its last frame.
    pub fn add(&mut self, path: impl Iterator<Item = u32>, usage: Usage, is_waiting: bool) -> u32 {
        let frames = &mut self.tree.frames;
        let leaf = path.fold(0, |parent, label| {
            let frame = *self.children.entry((parent, label)).or_insert_with(|| {
                frames.push(Frame { parent, label, is_waiting });
                frames.len() as u32 - 1
            });
            frames[frame as usize].is_waiting &= is_waiting;
            frame
        });
        self.usage.resize(frames.len(), Usage::default());
        self.usage[leaf as usize].add(usage);
        leaf
    }

    /// Keeps the `most` important frames, and before all others those that are `pinned`. Also
    /// returns the key for each frame that [`Self::add`] gave.
    pub fn rank(self, fleet: usize, most: usize, pinned: impl Fn(u32) -> bool) -> (Tree, Vec<Key>) {
        let Self { tree: Tree { frames, .. }, mut usage, .. } = self;
        let least = |frame: &Frame| if pinned(frame.label) { f64::MAX } else { 0.0 };
        let mut importance = Vec::from_iter(frames.iter().map(least));
        for (place, frame) in frames.iter().enumerate().skip(1).rev() {
            let (parent, own) = (frame.parent as usize, usage[place]);
            usage[parent].add(own);
            importance[place] = importance[place].max(own.importance(fleet));
            importance[parent] = importance[parent].max(importance[place]);
        }
        // The sort is stable, so a parent stays before a child that is just as important.
        let mut order = Vec::from_iter(0..frames.len());
        order.sort_by(|a, b| importance[*b].total_cmp(&importance[*a]));
        let mut ranks = vec![0; frames.len()];
        order.iter().zip(0..).for_each(|(place, rank)| ranks[*place] = rank);

        let moved = |it: &Frame| Frame { parent: ranks[it.parent as usize], ..*it };
        let frames = Vec::from_iter(order.iter().map(|place| moved(&frames[*place])));
        let mut tree = Tree { grown: frames.len(), frames };
        let folding = tree.folding(most.min(tree.grown));
        tree.frames.truncate(most);
        tree.frames.shrink_to_fit();
        (tree, ranks.iter().map(|rank| folding[*rank as usize]).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_member_does_outranks_what_all_do_a_little() {
        let mut sapling = Sapling::new();
        let [main, everywhere, below, alone] = [1, 2, 3, 4];
        let mut common = 0;
        for member in 0..1000 {
            common = sapling.add([main, everywhere, below].into_iter(), Usage::of(member, 2), true);
        }
        let rare = sapling.add([main, alone].into_iter(), Usage::of(617, 50), false);

        let (tree, keys) = sapling.rank(1000, 3, |_| false);
        assert_eq!(Vec::from_iter(tree.frames.iter().map(|it| it.label)), [0, main, alone]);
        assert!(!tree.frames[1].is_waiting);
        let place = |frame: u32| (keys[frame as usize].frame(), keys[frame as usize].is_folded());
        assert_eq!([place(rare), place(common)], [(2, false), (1, true)]);
    }
}
