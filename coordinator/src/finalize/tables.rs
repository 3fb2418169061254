//! The tables that grow with the samples, and so are written while the log is read.

use std::mem;
use std::path::Path;

use anyhow::Result;
use fleetprof_core::batch::{
    ANONYMOUS_MODULE, GeneratedCode, JIT_MODULE, LateSymbol, Module, RankId, SourcePosition,
    binaries_in,
};
use fleetprof_core::elf::FileOffset;
use fleetprof_core::sync::lock;
use fleetprof_results::compact::{SampleColumns, SampleOrigin, StackWriter, TextInterner};
use fleetprof_results::tables::{
    ConcurrencyRow, CounterRow, MetricRow, RegionRow, SampleRow, ThreadRow, WAIT_EVENTS,
};
use fleetprof_results::{StagedTable, TableWriter};
use fleetprof_symbolize::Symbolizer;
use rustc_hash::{FxHashMap, FxHashSet};

use super::frames::{FleetModule, FrameKey, FrameTable, SymbolCounts};
use super::runtimes::RuntimeSet;
use super::stacks::StackTable;
use super::totals::NodeTotals;

/// One run of one node's agent: the node's index and the incarnation.
pub type AgentRun = (usize, u32);

pub struct StreamingTables {
    pub texts: TextInterner,
    pub frames: FrameTable,
    pub stacks: StackTable,
    /// The limit on the stack tree's size, from which the limit on frames follows.
    pub max_stack_nodes: usize,
    samples: TableWriter<SampleRow>,
    /// Row groups whose stacks may not be symbolized yet: the full ones, and the current one.
    full: Vec<SampleColumns>,
    filling: SampleColumns,
    pub counters: TableWriter<CounterRow>,
    pub concurrency: TableWriter<ConcurrencyRow>,
    pub metrics: TableWriter<MetricRow>,
    pub threads: TableWriter<ThreadRow>,
    pub regions: TableWriter<RegionRow>,
    late: LateFacts,
}

/// What a batch can reveal about earlier batches.
#[derive(Default)]
struct LateFacts {
    /// The frame for each address of generated code, from perf maps.
    symbols: FxHashMap<(AgentRun, GeneratedCode, u64), FrameKey>,
    has_anonymous_code: bool,
    /// The ranks that turned out to be launchers.
    launchers: FxHashSet<(AgentRun, RankId)>,
    /// The ranks that rows have been attributed to.
    used_ranks: FxHashSet<(AgentRun, RankId)>,
    affects_written_rows: bool,
}

/// The streaming tables, completely written but not yet committed.
pub struct ClosedTables {
    pub tables: Vec<StagedTable>,
    pub symbolizer: Symbolizer,
    pub symbol_counts: SymbolCounts,
}

impl StreamingTables {
    pub fn create(
        result: &Path,
        recording: &str,
        frames: FrameTable,
        max_stack_nodes: usize,
    ) -> Result<Self> {
        Ok(Self {
            texts: TextInterner::default(),
            frames,
            stacks: StackTable::new(StackWriter::create(result, recording)?),
            max_stack_nodes,
            samples: TableWriter::create(result, recording)?,
            full: Vec::new(),
            filling: SampleColumns::default(),
            counters: TableWriter::create(result, recording)?,
            concurrency: TableWriter::create(result, recording)?,
            metrics: TableWriter::create(result, recording)?,
            threads: TableWriter::create(result, recording)?,
            regions: TableWriter::create(result, recording)?,
            late: LateFacts::default(),
        })
    }

    /// Registers a batch's binaries, perf map symbols and launchers. Repeating it is harmless.
    pub fn add_late_facts(
        &mut self,
        agent: AgentRun,
        modules: &[Module],
        symbols: &[LateSymbol],
        launchers: &[RankId],
    ) {
        for binary in binaries_in(modules) {
            self.frames.symbolizer.add_binary(binary);
        }
        for LateSymbol { code, address, function_start, name, source } in symbols {
            let frame = match source {
                Some((function, line)) => (
                    FleetModule::source(function, &mut self.texts),
                    SourcePosition { line: *line, is_inlined: false }.to_offset(),
                ),
                None => (
                    FleetModule::function(JIT_MODULE, name, &mut self.texts),
                    FileOffset(address.wrapping_sub(*function_start)),
                ),
            };
            let is_new = self.late.symbols.insert((agent, *code, *address), frame).is_none();
            self.late.affects_written_rows |= is_new && self.late.has_anonymous_code;
        }
        for id in launchers {
            self.late.affects_written_rows |= self.late.used_ranks.contains(&(agent, *id));
            self.late.launchers.insert((agent, *id));
        }
    }

    /// Returns whether the process is a launcher. Otherwise notes that rows will have its rank.
    pub fn check_launcher(&mut self, agent: AgentRun, id: RankId) -> bool {
        let is_launcher = self.late.launchers.contains(&(agent, id));
        self.late.used_ranks.extend((!is_launcher).then_some((agent, id)));
        is_launcher
    }

    /// Whether rows that are already written would now have more symbols, or other ranks.
    pub fn is_outdated(&self) -> bool {
        self.late.affects_written_rows || self.frames.symbolizer.is_outdated
    }

    /// The frame for an address in generated code, which is anonymous unless a perf map has it.
    pub fn generated_frame(&mut self, agent: AgentRun, code: GeneratedCode, at: u64) -> FrameKey {
        self.late.symbols.get(&(agent, code, at)).copied().unwrap_or_else(|| {
            self.late.has_anonymous_code = true;
            let module = FleetModule::function(ANONYMOUS_MODULE, ANONYMOUS_MODULE, &mut self.texts);
            (module, FileOffset(0))
        })
    }

    /// The row group of `samples` that is being filled. It has room for at least one row.
    pub fn current_group(&mut self) -> (&mut SampleColumns, &mut TextInterner) {
        if self.filling.remaining_rows() == 0 {
            self.full.push(mem::replace(&mut self.filling, SampleColumns::with_full_capacity()));
        }
        (&mut self.filling, &mut self.texts)
    }

    /// Symbolizes the new frames, and writes the full row groups, or all of them if `at_end`.
    pub fn flush(&mut self, at_end: bool, totals: &mut [&mut NodeTotals]) -> Result<()> {
        self.stacks.write_new(&mut self.frames, &mut self.texts)?;
        self.full.extend(at_end.then(|| mem::take(&mut self.filling)));
        for samples in mem::take(&mut self.full) {
            // These lookups get a loop of their own, so that their cache misses overlap.
            let stacks = samples.stack_id.iter().map(|id| self.stacks.used[*id as usize]);
            let (leaves, traits): (Vec<_>, Vec<_>) = stacks.unzip();
            let names = totals.iter().map(|totals| &totals.row.node);
            let node_indices = FxHashMap::from_iter(names.zip(0usize..));
            let describe = |origin: &SampleOrigin| {
                let process = origin.process.map(|name| RuntimeSet::detect(self.texts.get(name)));
                let is_wait = WAIT_EVENTS.contains(&&**self.texts.get(origin.event));
                (node_indices[self.texts.get(origin.node)], process.unwrap_or_default(), is_wait)
            };
            let origins: Vec<_> = samples.origins.iter().map(describe).collect();
            for (origin, traits) in samples.origin_index.iter().zip(traits) {
                let (node, process_runtimes, is_wait) = origins[*origin as usize];
                totals[node].add_sample(traits, process_runtimes, is_wait);
            }
            lock(&self.frames.progress).samples += leaves.len() as u64;
            self.samples.write_samples(samples, leaves, &mut self.texts)?;
        }
        Ok(())
    }

    /// Returns `regions` still open, because marks are written only once the end is known.
    pub fn close(mut self) -> Result<(ClosedTables, TableWriter<RegionRow>)> {
        let FrameTable { writer, symbolizer, symbol_counts, .. } = self.frames;
        let tables = vec![
            writer.close()?,
            self.stacks.writer.close(&mut self.texts)?,
            self.samples.close()?,
            self.counters.close()?,
            self.concurrency.close()?,
            self.metrics.close()?,
            self.threads.close()?,
        ];
        Ok((ClosedTables { tables, symbolizer, symbol_counts }, self.regions))
    }
}
