//! The tables that grow with the samples, and so are written as the log is read.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fleetprof_results::compact::{Origin, Samples, TextId, Texts};
use fleetprof_results::tables::{ConcurrencyRow, CounterRow, RegionRow, SampleRow};
use fleetprof_results::{StagedTable, TableWriter};
use fleetprof_shared::batch::{
    ANONYMOUS_MODULE, FileOffset, GeneratedCode, JIT_MODULE, LateName, Module,
};
use rustc_hash::FxHashMap;

use super::frames::{FleetModule, Frames, Richness};
use super::names::Names;
use super::progress::Progress;
use super::runtimes::Runtimes;
use super::stacks::Stacks;
use super::tally::Tally;

/// Nodes of the fleet's tree of stacks, at some 20 bytes each.
pub const MOST_ENTRIES: usize = 64_000_000;

/// A frame takes this many times as much memory.
const STACKS_PER_FRAME: usize = 4;

/// One run of one node's agent, by the node's index and the incarnation.
pub type Agent = (usize, u32);

pub struct Streams {
    pub texts: Texts,
    pub frames: Frames,
    pub stacks: Stacks,
    samples: TableWriter<SampleRow>,
    /// Samples whose stacks may not be named yet: full row groups, and the one being filled.
    full: Vec<Samples>,
    filling: Samples,
    pub counters: TableWriter<CounterRow>,
    pub concurrency: TableWriter<ConcurrencyRow>,
    pub regions: TableWriter<RegionRow>,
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
        most_entries: usize,
    ) -> Result<Self> {
        Ok(Self {
            texts: Texts::default(),
            frames: Frames::create(result, recording, names, most_entries / STACKS_PER_FRAME)?,
            stacks: Stacks::create(result, recording, most_entries)?,
            samples: TableWriter::create(result, recording)?,
            counters: TableWriter::create(result, recording)?,
            concurrency: TableWriter::create(result, recording)?,
            regions: TableWriter::create(result, recording)?,
            full: Vec::new(),
            filling: Samples::default(),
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

    pub fn generated_place(
        &mut self,
        agent: Agent,
        code: GeneratedCode,
        address: u64,
    ) -> (FleetModule, FileOffset) {
        self.late_names.get(&(agent, code, address)).copied().unwrap_or_else(|| {
            self.has_unnamed_code = true;
            (
                FleetModule::function(ANONYMOUS_MODULE, ANONYMOUS_MODULE, &mut self.texts),
                FileOffset(0),
            )
        })
    }

    /// A group that has room.
    pub fn samples(&mut self) -> (&mut Samples, &mut Texts) {
        if self.filling.room() == 0 {
            self.full.push(std::mem::replace(&mut self.filling, Samples::with_full_capacity()));
        }
        (&mut self.filling, &mut self.texts)
    }

    /// Names the new frames, and writes the row groups that are full, or `at_end` all. `tally_of`
    /// gives the place in `tallies` for a node's name.
    pub fn settle(
        &mut self,
        at_end: bool,
        tallies: &mut [&mut Tally],
        tally_of: &FxHashMap<TextId, usize>,
    ) -> Result<()> {
        self.stacks.write_fresh(&mut self.frames, &mut self.texts, &self.progress)?;
        self.full.extend(at_end.then(|| std::mem::take(&mut self.filling)));
        for samples in std::mem::take(&mut self.full) {
            // In a loop of its own, so that its cache misses overlap.
            let stacks: Vec<_> =
                samples.stack_id.iter().map(|id| self.stacks.used[*id as usize]).collect();
            let describe = |origin: &Origin| {
                let process = origin.process.map(|name| Runtimes::of(self.texts.get(name)));
                (tally_of[&origin.node], process.unwrap_or_default())
            };
            let origins: Vec<_> = samples.origins.iter().map(describe).collect();
            for (origin, stack) in samples.origin.iter().zip(&stacks) {
                let (node, of_process) = origins[*origin as usize];
                tallies[node].add_sample(stack.traits, of_process);
            }
            let leaves: Vec<_> = stacks.into_iter().map(|stack| stack.leaf).collect();
            self.progress.update(|work| work.samples += leaves.len() as u64);
            self.samples.write_samples(samples, leaves, &mut self.texts)?;
        }
        Ok(())
    }

    /// `regions` stays open for the marks, which wait for the end to be known.
    pub fn close(mut self) -> Result<(Closed, TableWriter<RegionRow>)> {
        let richness = self.frames.richness;
        let (frames, names) = self.frames.close()?;
        let tables = vec![
            frames,
            self.stacks.close(&mut self.texts)?,
            self.samples.close()?,
            self.counters.close()?,
            self.concurrency.close()?,
        ];
        Ok((Closed { tables, names, richness }, self.regions))
    }
}
