//! The arguments of `report`, and those that `diff` shares with it.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use fleetprof_results::breakdown::{Grouping, Layout, Shape};
use fleetprof_results::report::Inlined;

use super::args::Format;
use super::filter_args::FilterArgs;
use super::output::Width;
use super::units;

const LIST_ROWS: usize = 20;
const TREE_ROWS: usize = 40;
const TREE_LEAST_SHARE: f64 = 0.005;

/// Further callers are mostly the same for every function.
const BOTTOM_UP_LEVELS: usize = 4;

#[derive(Args)]
pub struct ReportArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    pub result: Option<PathBuf>,
    /// Show only this part; JSON always has all [default: all, or in CSV the first]
    #[arg(long, value_name = "PART", value_enum)]
    #[arg(conflicts_with_all = ["by", "top_down", "bottom_up", "event", "depth", "min_share"])]
    pub show: Option<Part>,
    /// Frames at this many a second or fewer are slow [default: 40, or the fast threshold if lower]
    #[arg(long, value_name = "FPS", value_parser = units::frame_rate)]
    pub slow_frames_threshold: Option<f64>,
    /// Frames at more than this many a second are fast [default: 100, or the slow threshold if higher]
    #[arg(long, value_name = "FPS", value_parser = units::frame_rate)]
    pub fast_frames_threshold: Option<f64>,
    #[command(flatten)]
    pub layout: LayoutArgs,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    /// CPU time by function
    Hotspots,
    /// Other sampled events by function
    Events,
    /// Blocked and run-queue time
    Waits,
    /// Totals of counted events, and their ratios
    Counts,
    /// Calls by function
    Calls,
    /// Time by the number of threads running
    Concurrency,
    /// Functions by the core time left unused
    Idle,
    /// Frames and tasks that the program marked through ITT
    Regions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Rows {
    /// Functions
    Function,
    /// Programs and libraries
    Module,
    /// Source lines, which need debug info
    Line,
    /// Nodes
    Node,
    /// The ranks of a job
    Rank,
    /// Kubernetes pods
    Pod,
    /// Processes, by name
    Process,
    /// Each single process
    Pid,
    /// Threads, by name
    Thread,
    /// Each single thread
    Tid,
    /// In `report`, frames and tasks on each node, and what ran in slow frames
    Region,
}

#[derive(Args)]
pub struct LayoutArgs {
    /// What a row is
    #[arg(long, value_name = "WHAT", value_enum)]
    pub by: Option<Rows>,
    /// Show a tree of calls, with callees under their callers
    #[arg(long, group = "tree")]
    top_down: bool,
    /// Show a tree of calls, with callers under the function that ran
    #[arg(long, group = "tree")]
    bottom_up: bool,
    /// Rank by this sampled event, such as off-cpu [default: cpu-clock, or else the first]
    #[arg(long, value_name = "EVENT")]
    pub event: Option<String>,
    /// Show only the N largest rows [default: 20, or 40 in a tree; all in JSON and CSV]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Show only N levels of a tree [default: all, but 4 in a table of --bottom-up]
    #[arg(long, value_name = "N", requires = "tree")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Leave out rows below this share [default: 0.5% in a tree; 0 in JSON and CSV]
    #[arg(long, value_name = "PERCENT", value_parser = units::percentage)]
    min_share: Option<f64>,
    /// Give the time of inlined code to itself, not to the function that it is inlined into
    #[arg(long)]
    inlined: bool,
    /// How to print
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
    #[command(flatten)]
    pub width: Width,
}

impl LayoutArgs {
    /// Whether anything but `--by` asks for one table in place of the whole report.
    pub fn shapes_a_table(&self) -> bool {
        self.top_down || self.bottom_up || self.event.is_some() || self.min_share.is_some()
    }

    /// Regions are no grouping of samples, and leave it at functions.
    pub fn to_layout(&self) -> Layout {
        let by = match self.by {
            None | Some(Rows::Function | Rows::Region) => Grouping::Function,
            Some(Rows::Module) => Grouping::Module,
            Some(Rows::Line) => Grouping::Line,
            Some(Rows::Node) => Grouping::Node,
            Some(Rows::Rank) => Grouping::Rank,
            Some(Rows::Pod) => Grouping::Pod,
            Some(Rows::Process) => Grouping::Process,
            Some(Rows::Pid) => Grouping::Pid,
            Some(Rows::Thread) => Grouping::Thread,
            Some(Rows::Tid) => Grouping::Tid,
        };
        let shape = match (self.top_down, self.bottom_up) {
            (true, _) => Shape::TopDown,
            (_, true) => Shape::BottomUp,
            _ => Shape::Flat,
        };
        let (top, depth, min_share) = match shape {
            _ if self.format != Format::Table => (usize::MAX, usize::MAX, 0.0),
            Shape::Flat => (LIST_ROWS, usize::MAX, 0.0),
            Shape::TopDown => (TREE_ROWS, usize::MAX, TREE_LEAST_SHARE),
            Shape::BottomUp => (TREE_ROWS, BOTTOM_UP_LEVELS, TREE_LEAST_SHARE),
        };
        Layout {
            by,
            shape,
            inlined: if self.inlined { Inlined::ToItself } else { Inlined::ToOuter },
            top: self.top.unwrap_or(top),
            depth: self.depth.map_or(depth, |levels| levels as usize),
            min_share: self.min_share.map_or(min_share, |percent| percent / 100.0),
        }
    }
}
