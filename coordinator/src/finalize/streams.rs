//! The tables that grow with the samples, and so are written as the log is read.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fleetprof_results::StagedTable;
use fleetprof_results::compact::{CompactSample, SampleWriter, Texts};
use fleetprof_shared::batch::{
    ANONYMOUS_MODULE, FileOffset, GeneratedCode, JIT_MODULE, LateName, Module,
};
use rustc_hash::FxHashMap;

use super::frames::{FleetModule, FrameId, Frames, Richness};
use super::names::Names;
use super::progress::Progress;
use super::runtimes::Runtimes;
use super::stacks::{Stacks, UsedStack};

/// One run of one node's agent, by the node's index and the incarnation.
pub type Agent = (usize, u32);

pub struct Streams {
    pub texts: Texts,
    pub frames: Frames,
    pub stacks: Stacks,
    samples: SampleWriter,
    /// Samples whose stacks may not be named yet, with their node's index and process's runtime.
    waiting: Vec<(CompactSample, u32, Runtimes)>,
    late_names: FxHashMap<(Agent, GeneratedCode, u64), (FleetModule, FileOffset)>,
    has_unnamed_code: bool,
    has_news_of_code: bool,
    progress: Arc<Progress>,
}

/// Written in full, but not yet in the place of what the result has.
pub struct Closed {
    pub tables: Vec<StagedTable>,
    pub names: Names,
    pub richness: Richness,
}

impl Streams {
    pub fn create(
        result: &Path,
        recording: &str,
        names: Names,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        Ok(Self {
            texts: Texts::default(),
            frames: Frames::create(result, recording, names)?,
            stacks: Stacks::create(result, recording)?,
            samples: SampleWriter::create(result, recording)?,
            waiting: Vec::new(),
            late_names: FxHashMap::default(),
            has_unnamed_code: false,
            has_news_of_code: false,
            progress,
        })
    }

    /// Takes in what a batch says about names. It can be told the same again.
    pub fn learn(&mut self, agent: Agent, modules: &[Module], late_names: &[LateName]) {
        for module in modules {
            if let Module::Binary(binary) = module {
                self.frames.names.declare(binary);
            }
        }
        for LateName { code, address, function_start, name } in late_names {
            let module = FleetModule::function(JIT_MODULE, name, &mut self.texts);
            let frame = (module, FileOffset(address.wrapping_sub(*function_start)));
            let is_news = self.late_names.insert((agent, *code, *address), frame).is_none();
            self.has_news_of_code |= is_news && self.has_unnamed_code;
        }
    }

    /// Whether rows that are written already would now have more names.
    pub fn could_do_better(&self) -> bool {
        self.has_news_of_code || self.frames.names.could_do_better
    }

    pub fn generated_frame(&mut self, agent: Agent, code: GeneratedCode, address: u64) -> FrameId {
        let (module, offset) =
            self.late_names.get(&(agent, code, address)).copied().unwrap_or_else(|| {
                self.has_unnamed_code = true;
                (
                    FleetModule::function(ANONYMOUS_MODULE, ANONYMOUS_MODULE, &mut self.texts),
                    FileOffset(0),
                )
            });
        self.frames.id(module, offset)
    }

    pub fn add_sample(&mut self, sample: CompactSample, node: u32, runtimes: Runtimes) {
        self.waiting.push((sample, node, runtimes));
    }

    /// Names the new frames, and writes the samples that were waiting for them.
    pub fn settle(&mut self, mut count: impl FnMut(usize, &UsedStack, Runtimes)) -> Result<()> {
        self.stacks.write_fresh(&mut self.frames, &mut self.texts, &self.progress)?;
        let samples = self.waiting.len() as u64;
        for (sample, node, runtimes) in self.waiting.drain(..) {
            let stack = &self.stacks.used[sample.stack_id as usize];
            count(node as usize, stack, runtimes);
            self.samples.push(sample, stack.leaf, &mut self.texts)?;
        }
        self.progress.update(|work| work.samples += samples);
        Ok(())
    }

    pub fn close(mut self) -> Result<Closed> {
        let richness = self.frames.richness;
        let (frames, names) = self.frames.close()?;
        let tables =
            vec![frames, self.stacks.close(&mut self.texts)?, self.samples.close(&mut self.texts)?];
        Ok(Closed { tables, names, richness })
    }
}
