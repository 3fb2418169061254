//! What was measured on each node, and how far each node's data can be trusted.

mod calls;
mod concurrency;
mod counts;
mod csv;
mod functions;
mod histogram;
mod metrics;
mod node_table;
mod notes;
mod ranks;
mod region_tables;
mod regions;
mod scan;
mod slow_frames;
mod text;
mod waits;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

pub use calls::Calls;
pub use concurrency::{Concurrency, Levels};
pub use counts::{Counted, Total};
pub use functions::{Cost, HotFunction, Profile};
pub use metrics::Metric;
pub use notes::{HIDDEN_TOTALS, UnnamedModule};
pub use ranks::RankReport;
pub use regions::{Classes, FrameRates, NamedRegions, Regions, Times};
pub use waits::{WaitSite, WaitTotal, Waits};

use crate::samples::{Field, Filter, Samples};
use crate::tables::{CPU_CLOCK, ConcurrencyRow, EventRow, NodeRow, RegionTimeRow, WindowRow};
use crate::{ResultFolder, Text, render};

#[derive(Debug, Serialize)]
pub struct Report {
    pub recording: String,
    pub start_ns: i64,
    pub end_ns: i64,
    /// That of `functions`.
    pub event: &'static str,
    /// Hottest first, by the time spent in the function itself.
    pub functions: Vec<HotFunction>,
    /// The other sampled events.
    pub profiles: Vec<Profile>,
    pub waits: Option<Waits>,
    pub counts: Vec<Counted>,
    pub metrics: Vec<Metric>,
    pub calls: Vec<Calls>,
    pub concurrency: Option<Concurrency>,
    pub regions: Option<Regions>,
    pub nodes: Vec<NodeReport>,
    /// Of a job, in order.
    pub ranks: Vec<RankReport>,
    pub events: Vec<EventRow>,
    pub marks: Vec<Mark>,
    /// How many samples the filters keep, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_samples: Option<i64>,
    pub unnamed_modules: Vec<UnnamedModule>,
    /// The filters keep only part of a node, to which its totals do not apply.
    #[serde(skip)]
    pub hides_totals: bool,
    #[serde(skip)]
    keeps_part_of_nodes: bool,
    /// About the whole job, whatever the filters keep.
    #[serde(skip)]
    rank_notes: Vec<String>,
    #[serde(skip)]
    can_be_finalized: bool,
    /// From the manifest, for notes on what was asked for and did not come.
    #[serde(skip)]
    plan: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Hotspots,
    Events,
    Waits,
    Counts,
    Calls,
    Concurrency,
    Idle,
    Regions,
}

/// Which function the time of inlined code goes to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inlined {
    /// The one that it was inlined into. So perf has it, and it is the same without debug info.
    ToOuter,
    ToItself,
}

impl Inlined {
    pub(crate) fn field(self) -> Field {
        match self {
            Self::ToOuter => Field::OuterFunction,
            Self::ToItself => Field::Function,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub row: NodeRow,
    pub cpu_ns: i64,
    pub windows: Vec<Window>,
}

#[derive(Debug, Serialize)]
pub struct Window {
    pub start_ns: i64,
    pub end_ns: i64,
    pub gated: bool,
}

#[derive(Debug, Serialize)]
pub struct Mark {
    pub name: Text,
    pub time_ns: i64,
}

impl Report {
    pub fn of(result: &ResultFolder, inlined: Inlined) -> Result<Self> {
        Self::of_samples(&Samples::new(result, Filter::default())?, inlined, FrameRates::default())
    }

    pub fn of_samples(samples: &Samples, inlined: Inlined, thresholds: FrameRates) -> Result<Self> {
        let Samples { result, filter, nodes, .. } = samples;
        let (recording, has_totals) = (result.recording()?, filter.keeps_whole_nodes());
        let mut events = result.rows_if_any::<EventRow>()?;
        events.retain(|row| filter.keeps_node(&row.node));
        let hides_totals = !has_totals
            && (events.iter().any(|row| !row.is_sampled())
                || !result.rows_if_any::<ConcurrencyRow>()?.is_empty()
                || !result.rows_if_any::<RegionTimeRow>()?.is_empty());
        events.retain(|row| has_totals || row.is_sampled());
        let sums = scan::Sums::of(samples, inlined, &events)?;
        let (functions, profiles) = functions::profiles(&sums, &events);

        let (window_rows, mut windows) = (samples.windows()?, FxHashMap::<_, Vec<_>>::default());
        let mut ranks = ranks::of(&window_rows);
        ranks::add_cpu_time(&mut ranks, samples)?;
        let window_rows = ranks::by_node(window_rows);
        let metrics = metrics::metrics(&events, &window_rows);
        for WindowRow { node, start_ns, end_ns, gated, .. } in window_rows {
            windows.entry(node).or_default().push(Window { start_ns, end_ns, gated });
        }
        let kept_ns = |node| functions.iter().filter_map(|it| it.nodes.get(node)?.cpu_ns).sum();
        let node_reports = Vec::from_iter(nodes.iter().map(|row| NodeReport {
            cpu_ns: if has_totals { row.sampled_cpu_ns } else { kept_ns(&row.node) },
            windows: windows.remove(&row.node).unwrap_or_default(),
            row: row.clone(),
        }));
        let marks = result.marks()?.into_iter().map(|(name, time_ns)| Mark { name, time_ns });
        let ranked = profiles
            .first()
            .filter(|_| functions.is_empty())
            .map_or(&functions, |it| &it.functions);
        Ok(Self {
            recording: result.manifest.recording.clone(),
            start_ns: recording.start_ns,
            end_ns: recording.end_ns,
            event: CPU_CLOCK,
            unnamed_modules: notes::unnamed_modules(ranked, result)?,
            can_be_finalized: result.has_raw_log(),
            plan: result.manifest.plan.clone(),
            functions,
            profiles,
            waits: Waits::of(samples, &sums, &events)?,
            counts: counts::counts(&events),
            metrics,
            calls: calls::calls(&events),
            concurrency: if has_totals { Concurrency::of(result, &sums, nodes)? } else { None },
            regions: if has_totals { Regions::of(samples, inlined, thresholds)? } else { None },
            kept_samples: (!filter.keeps_all()).then(|| sums.samples()),
            hides_totals,
            keeps_part_of_nodes: !has_totals,
            rank_notes: notes_on_ranks(result, nodes)?,
            nodes: node_reports,
            ranks,
            events,
            marks: marks.collect(),
        })
    }

    /// What the result lacks, for when the whole report is not wanted.
    pub fn shortfalls(result: &ResultFolder) -> Result<Vec<String>> {
        let (nodes, events) = (result.rows::<NodeRow>()?, result.rows_if_any::<EventRow>()?);
        let notes =
            nodes.iter().flat_map(|row| notes::shortfalls(row).map(|note| (&*row.node, note)));
        let mut lines = render::by_message(notes.chain(notes::on_idle_groups(&events)));
        lines.extend(notes_on_ranks(result, &nodes)?);
        Ok(lines)
    }

    /// Leaves the first so many of each ranking.
    pub fn truncate(&mut self, top: usize) {
        self.functions.truncate(top);
        self.profiles.iter_mut().for_each(|profile| profile.functions.truncate(top));
        self.waits.iter_mut().for_each(|waits| waits.sites.truncate(top));
        self.calls.truncate(top);
        if let Some(regions) = &mut self.regions {
            regions.names.truncate(top);
            regions.slow_frame_functions.truncate(top);
        }
        if let Some(concurrency) = &mut self.concurrency {
            concurrency.processes.truncate(top);
            concurrency.idle_functions.truncate(top);
        }
    }

    /// Those that the recording asked for, in the order shown.
    pub fn sections(&self) -> Vec<Section> {
        let is_clock = |row: &EventRow| &*row.event == CPU_CLOCK && row.is_sampled();
        let all = [
            (Section::Hotspots, self.events.is_empty() || self.events.iter().any(is_clock)),
            (Section::Events, !self.profiles.is_empty()),
            (Section::Waits, self.waits.is_some()),
            (Section::Counts, !self.counts.is_empty()),
            (Section::Calls, !self.calls.is_empty()),
            (Section::Concurrency, self.concurrency.is_some()),
            (Section::Idle, self.concurrency.is_some()),
            (Section::Regions, self.regions.is_some()),
        ];
        all.into_iter().filter(|(_, is_there)| *is_there).map(|(section, _)| section).collect()
    }
}

/// Which of a job's ranks were late or never came.
pub(crate) fn notes_on_ranks(result: &ResultFolder, nodes: &[NodeRow]) -> Result<Vec<String>> {
    Ok(ranks::notes(&ranks::of(&result.rows()?), nodes.iter()))
}
