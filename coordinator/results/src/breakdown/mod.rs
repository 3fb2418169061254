//! One event's samples by function, module, line or origin: flat, or as a tree of calls.

mod coverage;
mod diff;
mod labels;
mod tally;
mod text;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Serialize;

pub use diff::{Change, Diff, Scale, Side};

use crate::Text;
use crate::report::Inlined;
use crate::samples::Samples;
use crate::tables::is_time;
use tally::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    Function,
    Module,
    Line,
    Node,
    Rank,
    Pod,
    Process,
    Pid,
    Thread,
    Tid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Flat,
    /// Callees under their callers.
    TopDown,
    /// Callers under the function that ran.
    BottomUp,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub by: Grouping,
    pub shape: Shape,
    pub inlined: Inlined,
    /// The most rows, and the most levels of a tree.
    pub top: usize,
    pub depth: usize,
    /// From 0 to 1. A smaller row is left out.
    pub min_share: f64,
}

/// What a row is, and where it stands in its tree.
#[derive(Clone, Debug, Serialize)]
pub struct Heading {
    pub name: Text,
    /// A function's module, a line's function, a thread's process, or the node of a rank or an ID.
    pub detail: Option<Text>,
    pub depth: usize,
    /// A place in the rows, before this one.
    pub parent: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct Breakdown {
    pub recording: String,
    pub event: Text,
    /// `ns` or `count`.
    pub unit: &'static str,
    pub by: Grouping,
    pub shape: Shape,
    /// Of all that the filters keep, whether or not it has a row.
    pub samples: i64,
    pub weight: i64,
    pub nodes: BTreeMap<Text, i64>,
    /// Heaviest first, each before its children.
    pub rows: Vec<Row>,
    /// Those of a flat list that were left out.
    #[serde(skip)]
    hidden_rows: usize,
    /// Those that covered any time, in the result's order.
    #[serde(skip)]
    columns: Vec<Text>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub heading: Heading,
    pub samples: i64,
    /// What it is ranked by: in a flat list its own, and in a tree that of its whole branch.
    pub weight: i64,
    pub share: f64,
    /// In its own code, and with all that it calls. A tree has only the one that it can tell.
    pub self_weight: Option<i64>,
    pub total_weight: Option<i64>,
    /// In a flat list of origins, the function with the most weight, and that weight.
    pub hottest: Option<Text>,
    pub hottest_weight: Option<i64>,
    /// Only those that have any of it.
    pub nodes: BTreeMap<Text, i64>,
}

impl Breakdown {
    /// The filter must name an event.
    pub fn of(samples: &Samples, layout: Layout) -> Result<Self> {
        let (event, unit) = event_of(samples)?;
        let sides = [samples];
        let tally = Tally::of(&sides, layout, false, |_, sums| sums[0].weight as f64)?;
        let (whole, by_node) = (tally.whole[0], tally.by_node(0)?);
        let named = |weights: &BTreeMap<usize, i64>| {
            weights.iter().map(|(node, it)| (samples.nodes[*node].node.clone(), *it)).collect()
        };
        let is_flat = layout.shape == Shape::Flat;
        let row = |(shown, nodes): (&tally::Shown, _)| {
            let (sum, ended) = (shown.branch.sums[0], shown.branch.ended[0]);
            let hottest = shown.branch.hottest.clone();
            Row {
                heading: shown.heading.clone(),
                samples: sum.samples,
                weight: sum.weight,
                share: sum.weight as f64 / whole.weight.max(1) as f64,
                self_weight: (layout.shape != Shape::BottomUp).then_some(ended),
                total_weight: match layout.shape {
                    Shape::Flat if layout.by.is_code() => Some(shown.branch.inclusive),
                    Shape::BottomUp => None,
                    _ => Some(sum.weight),
                },
                hottest_weight: hottest.as_ref().map(|it| it.0),
                hottest: hottest.map(|it| it.1),
                nodes: named(nodes),
            }
        };
        let covered = coverage::members(samples, false)?;
        let is_few = samples.nodes.len() <= crate::matrix::MOST_NODE_COLUMNS;
        let columns = (0..samples.nodes.len())
            .filter(|node| is_few || covered.binary_search_by_key(node, |it| it.node).is_ok());
        Ok(Self {
            recording: samples.result.manifest.recording.clone(),
            event,
            unit,
            by: layout.by,
            shape: layout.shape,
            samples: whole.samples,
            weight: whole.weight,
            nodes: named(&by_node.whole),
            rows: tally.shown.iter().zip(&by_node.rows).map(row).collect(),
            hidden_rows: if is_flat { tally.hidden_roots } else { 0 },
            columns: columns.map(|node| samples.nodes[node].node.clone()).collect(),
        })
    }
}

/// With its unit.
fn event_of(samples: &Samples) -> Result<(Text, &'static str)> {
    let event = samples.filter.event.clone().context("the filter names no event")?;
    let unit = if is_time(&event, &samples.result.sampled_events()?) { "ns" } else { "count" };
    Ok((event, unit))
}
