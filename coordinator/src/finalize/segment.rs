//! Translates one segment's IDs into the fleet's. Nothing in a batch is taken on trust.

use anyhow::{Context, Result, ensure};
use fleetprof_results::Text;
use fleetprof_shared::batch::{Batch, BatchKey, Caller, Pid, Sample, Tid};

use super::stacks::Stacks;

pub struct ThreadNames {
    pub pid: Pid,
    pub tid: Tid,
    pub process: Option<Text>,
    pub name: Option<Text>,
}

#[derive(Default)]
pub struct Segment {
    /// `None` after a bad batch: its dictionary entries are gone, and with them the segment.
    expected: Option<BatchKey>,
    events: Vec<Text>,
    threads: Vec<ThreadNames>,
    modules: Vec<u32>,
    frames: Vec<u32>,
    stacks: Vec<u32>,
}

impl Segment {
    /// Takes in a batch's dictionary entries, and checks that its samples resolve.
    pub fn extend(&mut self, key: BatchKey, batch: &Batch, fleet: &mut Stacks) -> Result<()> {
        if key.sequence == 0 {
            *self = Self::default();
        } else {
            ensure!(self.expected.take() == Some(key), "a batch is missing from its spool");
        }
        let defined = |ids: &[u32], id: u32| {
            ids.get(id as usize).copied().context("a batch uses an ID that it lacks")
        };
        self.events.extend(batch.events.iter().map(|event| Text::from(event.as_str())));
        self.threads.extend(batch.threads.iter().map(|thread| ThreadNames {
            pid: thread.pid,
            tid: thread.tid,
            process: thread.process.as_deref().map(Text::from),
            name: thread.name.as_deref().map(Text::from),
        }));
        self.modules.extend(batch.modules.iter().map(|module| fleet.module(module)));
        for frame in &batch.frames {
            self.frames.push(fleet.frame(defined(&self.modules, frame.module)?, frame.offset));
        }
        for node in &batch.stacks {
            let caller = match node.caller {
                Caller::Node(id) => Caller::Node(defined(&self.stacks, id)?),
                root @ Caller::None(_) => root,
            };
            self.stacks.push(fleet.node(caller, defined(&self.frames, node.frame)?));
        }
        let resolves = |sample: &Sample| {
            (sample.thread as usize) < self.threads.len()
                && (sample.event as usize) < self.events.len()
                && (sample.stack as usize) < self.stacks.len()
        };
        ensure!(
            batch.samples.iter().all(resolves),
            "a batch has a sample with an ID that it lacks"
        );
        self.expected = key.sequence.checked_add(1).map(|sequence| BatchKey { sequence, ..key });
        Ok(())
    }

    /// For a sample of the batch that [`Self::extend`] has just accepted.
    pub fn resolve(&self, sample: &Sample) -> (&ThreadNames, &Text, u32) {
        (
            &self.threads[sample.thread as usize],
            &self.events[sample.event as usize],
            self.stacks[sample.stack as usize],
        )
    }
}
