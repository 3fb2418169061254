//! Translates one segment's IDs into the fleet's. Nothing in a batch is taken on trust.

use anyhow::{Context, Result, ensure};
use fleetprof_results::compact::{Origin, TextId};
use fleetprof_shared::batch::{
    Batch, BatchKey, Caller, FileOffset, GeneratedCode, Module, Pid, Sample, StackStatus, Thread,
    Tid,
};
use fleetprof_shared::collection::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};
use fleetprof_shared::limits::STACK_FRAMES;

use super::frames::{FleetModule, FrameId};
use super::names::BinaryId;
use super::stacks::NodeId;
use super::streams::{Agent, Streams};

const UNDEFINED: &str = "a batch uses an ID that it lacks";

/// An agent starts a new segment at a small part of this.
const MOST_SEGMENT_ENTRIES: usize = 20_000_000;

const UNKNOWN: &str = "[unknown]";

pub const TOO_VARIED: &str = "the recording has too many distinct stacks, so later new ones keep only \
                              their innermost frame; record for less long, or with --stacks none";

/// What an event's weight is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    CpuTime,
    /// These two are spans.
    Blocked,
    Queued,
    Other,
}

impl Meaning {
    fn of(event: &str) -> Self {
        match event {
            CPU_CLOCK => Self::CpuTime,
            OFF_CPU => Self::Blocked,
            RUN_QUEUE => Self::Queued,
            _ => Self::Other,
        }
    }
}

struct ThreadNames {
    pid: Pid,
    tid: Tid,
    process: Option<TextId>,
    name: Option<TextId>,
    container: Option<TextId>,
    pod: Option<TextId>,
    rank: Option<u32>,
}

#[derive(Clone, Copy)]
enum SegmentModule {
    Known(FleetModule),
    Generated(GeneratedCode),
}

#[derive(Default)]
pub struct Segment {
    /// `None` after a bad batch: its dictionary entries are gone, and with them the segment.
    expected: Option<BatchKey>,
    events: Vec<(TextId, Meaning)>,
    threads: Vec<ThreadNames>,
    modules: Vec<SegmentModule>,
    frames: Vec<FrameId>,
    stacks: Vec<NodeId>,
    depths: Vec<u16>,
    /// What the node has added to the fleet's tables, in all its segments.
    added: Entries,
    pub has_run_out: bool,
}

#[derive(Clone, Copy, Default)]
struct Entries {
    frames: usize,
    stacks: usize,
}

impl Segment {
    /// Takes in a batch's dictionary entries, and checks that its samples resolve. Returns the
    /// binaries that it introduces.
    pub fn extend(
        &mut self,
        node: usize,
        key: BatchKey,
        batch: &Batch,
        fleet: &mut Streams,
    ) -> Result<Vec<BinaryId>> {
        if key.sequence == 0 {
            *self = Self { added: self.added, has_run_out: self.has_run_out, ..Self::default() };
        } else {
            ensure!(self.expected.take() == Some(key), "a batch is missing from its spool");
        }
        let (texts, mut binaries) = (&mut fleet.texts, Vec::new());
        self.events.extend(batch.events.iter().map(|event| (texts.id(event), Meaning::of(event))));
        self.threads.extend(batch.threads.iter().map(|thread| {
            let [process, name, container, pod] =
                [&thread.process, &thread.name, &thread.container, &thread.pod]
                    .map(|text| text.as_deref().map(|text| texts.id(text)));
            let Thread { pid, tid, rank, .. } = *thread;
            ThreadNames { pid, tid, process, name, container, pod, rank }
        }));
        self.modules.extend(batch.modules.iter().map(|module| match module {
            Module::Binary(binary) => {
                let id = fleet.frames.names.declare(binary);
                binaries.push(id);
                SegmentModule::Known(FleetModule::binary(binary, id, texts))
            }
            Module::Opaque(name) => SegmentModule::Known(FleetModule::function(name, name, texts)),
            Module::Function { module, name } => {
                SegmentModule::Known(FleetModule::function(module, name, texts))
            }
            Module::Generated(code) => SegmentModule::Generated(*code),
        }));
        let entries =
            self.threads.len() + self.modules.len() + self.frames.len() + self.stacks.len();
        ensure!(
            entries + self.events.len() <= MOST_SEGMENT_ENTRIES,
            "a segment's dictionaries are over the limit"
        );
        self.add_frames((node, key.incarnation), batch, fleet)?;
        self.add_stacks(batch, fleet)?;
        let resolves = |sample: &Sample| {
            (sample.thread as usize) < self.threads.len()
                && (sample.event as usize) < self.events.len()
                && (sample.stack as usize) < self.stacks.len()
        };
        ensure!(batch.samples.iter().all(resolves), UNDEFINED);
        self.expected = key.sequence.checked_add(1).map(|sequence| BatchKey { sequence, ..key });
        Ok(binaries)
    }

    /// A node gets no more of a table than is left of it, so no one node can fill it.
    fn add_frames(&mut self, agent: Agent, batch: &Batch, fleet: &mut Streams) -> Result<()> {
        for frame in &batch.frames {
            let (module, offset) =
                match *self.modules.get(frame.module as usize).context(UNDEFINED)? {
                    SegmentModule::Known(module) => (module, frame.offset),
                    SegmentModule::Generated(code) => {
                        fleet.generated_place(agent, code, frame.offset.0)
                    }
                };
            let room = fleet.frames.room();
            let id = if self.added.frames < room || fleet.frames.has(module, offset) {
                fleet.frames.id(module, offset)
            } else {
                self.has_run_out = true;
                let unknown = FleetModule::function(UNKNOWN, UNKNOWN, &mut fleet.texts);
                fleet.frames.id(unknown, FileOffset(0))
            };
            self.added.frames += room - fleet.frames.room();
            self.frames.push(id);
        }
        Ok(())
    }

    fn add_stacks(&mut self, batch: &Batch, fleet: &mut Streams) -> Result<()> {
        for entry in &batch.stacks {
            let frame = *self.frames.get(entry.frame as usize).context(UNDEFINED)?;
            let (caller, depth) = match entry.caller {
                Caller::Node(id) => (
                    *self.stacks.get(id as usize).context(UNDEFINED)?,
                    self.depths[id as usize] + 1,
                ),
                Caller::None(status) => (NodeId::root(status), 1),
            };
            ensure!(
                usize::from(depth) <= STACK_FRAMES,
                "a stack is deeper than the limit of {STACK_FRAMES} frames"
            );
            let room = fleet.stacks.room();
            let id = fleet.stacks.node(caller, frame, self.added.stacks < room).or_else(|| {
                self.has_run_out = true;
                fleet.stacks.node(NodeId::root(StackStatus::Truncated), frame, true)
            });
            self.added.stacks += room - fleet.stacks.room();
            self.stacks.push(id.context(UNDEFINED)?);
            self.depths.push(depth);
        }
        Ok(())
    }

    /// For a sample of the batch that [`Self::extend`] has just accepted.
    pub fn origin_of(&self, sample: &Sample, node: TextId) -> Origin {
        let ThreadNames { pid, tid, process, name, container, pod, rank } =
            self.threads[sample.thread as usize];
        let (event, meaning) = self.events[sample.event as usize];
        Origin {
            node,
            pid: pid.0,
            tid: tid.0,
            process,
            thread: name,
            rank,
            container,
            pod,
            event,
            is_blocked: meaning == Meaning::Blocked,
            running_threads: sample.running.try_into().ok(),
        }
    }

    pub fn meaning_of(&self, sample: &Sample) -> Meaning {
        self.events[sample.event as usize].1
    }

    pub fn leaf_of(&self, sample: &Sample) -> NodeId {
        self.stacks[sample.stack as usize]
    }
}
