//! The fleet's distinct stacks. Each is numbered when a kept sample first uses it, and written once.

use std::path::Path;

use anyhow::Result;
use fleetprof_results::StagedTable;
use fleetprof_results::compact::{Leaf, StackWriter, Texts};
use fleetprof_results::tables::WAIT_KINDS;
use fleetprof_shared::batch::StackStatus;
use rustc_hash::{FxHashMap, FxHashSet};

use super::frames::{FrameId, Frames};
use super::progress::Progress;
use super::runtimes::Runtimes;
use super::wait_kinds::WaitKind;

/// As the table has them, in the order of [`StackStatus::ALL`].
const STATUSES: [&str; StackStatus::ALL.len()] =
    ["complete", "truncated", "broken", "doubtful", "leaf", "unknown"];

const UNUSED: u32 = u32::MAX;

/// Stacks form a tree. Its first nodes are roots, one for each status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    pub fn root(status: StackStatus) -> Self {
        Self(status as u32)
    }
}

#[derive(Clone, Copy)]
pub struct UsedStack {
    pub leaf: Leaf,
    pub traits: Traits,
}

/// What a node's counts need to know of a stack.
#[derive(Clone, Copy)]
pub struct Traits {
    pub status: StackStatus,
    pub leaf_is_unnamed: bool,
    pub runtimes: Runtimes,
}

pub struct Stacks {
    ids: FxHashMap<(NodeId, FrameId), NodeId>,
    /// Each node's caller and frame.
    nodes: Vec<(NodeId, FrameId)>,
    /// The number of the stack that ends at each node.
    numbers: Vec<u32>,
    /// By number, for those that are written.
    pub used: Vec<UsedStack>,
    /// Numbered, but not written yet.
    fresh: Vec<NodeId>,
    table: StackWriter,
    most: usize,
}

impl Stacks {
    pub fn create(result: &Path, recording: &str, most: usize) -> Result<Self> {
        Ok(Self {
            most,
            ids: FxHashMap::default(),
            nodes: vec![(NodeId(0), FrameId(0)); STATUSES.len()],
            numbers: vec![UNUSED; STATUSES.len()],
            used: Vec::new(),
            fresh: Vec::new(),
            table: StackWriter::create(result, recording)?,
        })
    }

    pub fn room(&self) -> usize {
        self.most.saturating_sub(self.nodes.len())
    }

    /// `None` if it is new and may not be.
    pub fn node(&mut self, caller: NodeId, frame: FrameId, may_be_new: bool) -> Option<NodeId> {
        // Most nodes come straight after their caller, and those need no entry in the map.
        let (next, new) = (NodeId(caller.0 + 1), NodeId(self.nodes.len() as u32));
        let id = match self.nodes.get(next.0 as usize) {
            Some(node) if !is_root(next) && *node == (caller, frame) => next,
            _ if !may_be_new => return self.ids.get(&(caller, frame)).copied(),
            Some(_) => *self.ids.entry((caller, frame)).or_insert(new),
            None => new,
        };
        if id == new {
            self.nodes.push((caller, frame));
            self.numbers.push(UNUSED);
        }
        Some(id)
    }

    /// The number of each one's stack, in a loop of its own so that its cache misses overlap.
    pub fn numbers(&mut self, leaves: &[NodeId]) -> Vec<u32> {
        let mut numbers: Vec<_> = leaves.iter().map(|leaf| self.numbers[leaf.0 as usize]).collect();
        for (number, leaf) in
            numbers.iter_mut().zip(leaves).filter(|(number, _)| **number == UNUSED)
        {
            let known = &mut self.numbers[leaf.0 as usize];
            if *known == UNUSED {
                *known = (self.used.len() + self.fresh.len()) as u32;
                self.fresh.push(*leaf);
            }
            *number = *known;
        }
        numbers
    }

    /// From the leaf outwards, and last the root.
    fn path(&self, leaf: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(leaf), |node| {
            (!is_root(*node)).then(|| self.nodes[node.0 as usize].0)
        })
    }

    fn frames_of(&self, leaf: NodeId) -> impl Iterator<Item = FrameId> {
        self.path(leaf).filter(|node| !is_root(*node)).map(|node| self.nodes[node.0 as usize].1)
    }

    pub fn write_fresh(
        &mut self,
        frames: &mut Frames,
        texts: &mut Texts,
        progress: &Progress,
    ) -> Result<()> {
        let (fresh, mut seen) = (std::mem::take(&mut self.fresh), FxHashSet::default());
        let all = fresh.iter().flat_map(|leaf| self.frames_of(*leaf));
        let unnamed: Vec<_> =
            all.filter(|id| frames.named(*id).is_none() && seen.insert(*id)).collect();
        frames.name_all(&unnamed, texts, progress)?;

        let (mut rows, kinds) = (Vec::new(), WAIT_KINDS.map(|kind| texts.id(kind)));
        for leaf in fresh {
            let (mut runtimes, mut innermost, mut wait) = (Runtimes::default(), None, None);
            rows.clear();
            for frame in self.frames_of(leaf).filter_map(|id| frames.named(id)) {
                rows.extend(frames.rows_of(frame));
                (runtimes, wait) = (runtimes | frame.runtimes, wait.or(frame.wait));
                innermost.get_or_insert((frame, rows.len() - 1));
            }
            let (frame, outer) = innermost.expect("a stack has at least one frame");
            let root = self.path(leaf).last().map_or(0, |root| root.0 as usize);
            let (status, name) = (StackStatus::ALL[root], STATUSES[root]);
            self.table.push(self.used.len() as u32, &rows, name, texts)?;
            let is_unknown = status == StackStatus::Unknown;
            let wait = wait.unwrap_or(if is_unknown { WaitKind::Unknown } else { WaitKind::Other });
            let leaf = Leaf {
                function: rows[0].1,
                outer_function: rows[outer].1,
                module: frame.module,
                wait: Some(kinds[wait as usize]),
            };
            let traits =
                Traits { status, leaf_is_unnamed: frame.is_unnamed && !is_unknown, runtimes };
            self.used.push(UsedStack { leaf, traits });
        }
        Ok(())
    }

    pub fn close(self, texts: &mut Texts) -> Result<StagedTable> {
        self.table.close(texts)
    }
}

fn is_root(node: NodeId) -> bool {
    (node.0 as usize) < STATUSES.len()
}
