//! Translates one segment's IDs into the fleet's. Nothing in a batch is taken on trust.

use anyhow::{Context, Result, ensure};
use fleetprof_results::compact::{Origin, TextId};
use fleetprof_shared::batch::{Batch, BatchKey, GeneratedCode, Module, Pid, Sample, Thread, Tid};
use fleetprof_shared::collection::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};

use super::frames::{FleetModule, FrameId};
use super::names::BinaryId;
use super::stacks::NodeId;
use super::streams::Streams;

const UNDEFINED: &str = "a batch uses an ID that it lacks";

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
            *self = Self::default();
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
        for frame in &batch.frames {
            self.frames.push(
                match *self.modules.get(frame.module as usize).context(UNDEFINED)? {
                    SegmentModule::Known(module) => fleet.frames.id(module, frame.offset),
                    SegmentModule::Generated(code) => {
                        fleet.generated_frame((node, key.incarnation), code, frame.offset.0)
                    }
                },
            );
        }
        for entry in &batch.stacks {
            let frame = self.frames.get(entry.frame as usize);
            let id = frame.and_then(|frame| fleet.stacks.node(entry.caller, *frame, &self.stacks));
            self.stacks.push(id.context(UNDEFINED)?);
        }
        let resolves = |sample: &Sample| {
            (sample.thread as usize) < self.threads.len()
                && (sample.event as usize) < self.events.len()
                && (sample.stack as usize) < self.stacks.len()
        };
        ensure!(batch.samples.iter().all(resolves), UNDEFINED);
        self.expected = key.sequence.checked_add(1).map(|sequence| BatchKey { sequence, ..key });
        Ok(binaries)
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
