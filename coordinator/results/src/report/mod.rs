//! The hot functions on each node, and how far each node's data can be trusted.

mod notes;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use rustc_hash::FxHashMap;
use serde::Serialize;

pub use notes::{UnnamedModule, is_unnamed};

use crate::tables::{NodeRow, RecordingRow, RegionRow, SampleRow, WindowRow};
use crate::{ResultFolder, Text, render};

const EVENT: &str = "cpu-clock";

#[derive(Debug, Serialize)]
pub struct Report {
    pub recording: String,
    pub start_ns: i64,
    pub end_ns: i64,
    pub event: &'static str,
    /// Hottest first, by the time spent in the function itself.
    pub functions: Vec<HotFunction>,
    pub nodes: Vec<NodeReport>,
    pub marks: Vec<Mark>,
    pub unnamed_modules: Vec<UnnamedModule>,
    #[serde(skip)]
    can_be_finalized: bool,
}

/// Which function the time of inlined code goes to.
#[derive(Clone, Copy)]
pub enum Inlined {
    /// The one that it was inlined into. So perf has it, and it is the same without debug info.
    ToOuter,
    ToItself,
}

#[derive(Debug, Serialize)]
pub struct HotFunction {
    pub function: Text,
    pub module: Text,
    #[serde(flatten)]
    pub fleet: Cost,
    /// Only the nodes that ran it.
    pub nodes: BTreeMap<Text, Cost>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Cost {
    pub samples: i64,
    pub cpu_ns: i64,
    /// From 0 to 1, of the node's or the fleet's sampled time.
    pub share: f64,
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
}

#[derive(Debug, Serialize)]
pub struct Mark {
    pub name: Text,
    pub time_ns: i64,
}

impl Report {
    pub fn of(result: &ResultFolder, inlined: Inlined) -> Result<Self> {
        let recording =
            result.rows::<RecordingRow>()?.pop().context("the recordings table is empty")?;
        let mut functions = hot_functions(result, inlined)?;
        let mut node_totals = FxHashMap::<Text, i64>::default();
        for (node, cost) in functions.iter().flat_map(|function| &function.nodes) {
            *node_totals.entry(node.clone()).or_default() += cost.cpu_ns;
        }
        let fleet_total: i64 = node_totals.values().sum();
        for function in &mut functions {
            for (node, cost) in &mut function.nodes {
                cost.share = cost.cpu_ns as f64 / node_totals[node] as f64;
                function.fleet.samples += cost.samples;
                function.fleet.cpu_ns += cost.cpu_ns;
            }
            function.fleet.share = function.fleet.cpu_ns as f64 / fleet_total as f64;
        }
        functions.sort_by_key(|hot| {
            (Reverse(hot.fleet.cpu_ns), hot.function.clone(), hot.module.clone())
        });

        let mut windows = FxHashMap::<Text, Vec<Window>>::default();
        for WindowRow { node, start_ns, end_ns, .. } in result.rows()? {
            windows.entry(node).or_default().push(Window { start_ns, end_ns });
        }
        let node_report = |row: NodeRow| NodeReport {
            cpu_ns: node_totals.get(&row.node).copied().unwrap_or(0),
            windows: windows.remove(&row.node).unwrap_or_default(),
            row,
        };
        let marks =
            result.rows::<RegionRow>()?.into_iter().filter(|region| &*region.kind == "mark");
        Ok(Self {
            recording: result.manifest.recording.clone(),
            start_ns: recording.start_ns,
            end_ns: recording.end_ns,
            event: EVENT,
            unnamed_modules: notes::unnamed_modules(&functions, result)?,
            can_be_finalized: result.has_raw_log(),
            functions,
            nodes: result.rows()?.into_iter().map(node_report).collect(),
            marks: marks.map(|mark| Mark { name: mark.name, time_ns: mark.start_ns }).collect(),
        })
    }

    /// What the result lacks, for when the whole report is not wanted.
    pub fn shortfalls(result: &ResultFolder) -> Result<Vec<String>> {
        let nodes = result.rows::<NodeRow>()?;
        let notes =
            nodes.iter().flat_map(|row| notes::shortfalls(row).map(|note| (&*row.node, note)));
        Ok(render::by_message(notes))
    }

    /// One row for each function on each node that ran it.
    pub fn to_csv(&self) -> Result<String> {
        #[derive(Serialize)]
        struct Row<'a> {
            node: &'a str,
            function: &'a str,
            module: &'a str,
            #[serde(flatten)]
            cost: Cost,
        }
        let rows =
            self.functions.iter().flat_map(|HotFunction { function, module, nodes, .. }| {
                nodes.iter().map(|(node, cost)| Row { node, function, module, cost: *cost })
            });
        render::csv(&["node", "function", "module", "samples", "cpu_ns", "share"], rows)
    }
}

/// Gives each distinct name a number, so that grouping allocates nothing per sample.
#[derive(Default)]
struct Numbering {
    numbers: FxHashMap<Text, usize>,
    names: Vec<Text>,
}

impl Numbering {
    fn number(&mut self, name: &str) -> usize {
        self.numbers.get(name).copied().unwrap_or_else(|| {
            self.names.push(name.into());
            self.numbers.insert(name.into(), self.names.len() - 1);
            self.names.len() - 1
        })
    }
}

fn hot_functions(result: &ResultFolder, inlined: Inlined) -> Result<Vec<HotFunction>> {
    let function = match inlined {
        Inlined::ToOuter => "outer_function",
        Inlined::ToItself => "function",
    };
    let mut numbering = Numbering::default();
    let mut costs = FxHashMap::<[usize; 3], Cost>::default();
    result.scan::<SampleRow>(&["node", "event", "weight", function, "module"], |batch| {
        let text = |name| batch.column_by_name(name)?.as_string_opt::<i32>();
        let columns = || {
            let weights = batch.column_by_name("weight")?.as_primitive_opt::<Int64Type>()?;
            Some(([text(function)?, text("module")?, text("node")?], text("event")?, weights))
        };
        let (keys, events, weights) =
            columns().context("its columns are not those of a samples table")?;
        for row in (0..batch.num_rows()).filter(|row| events.value(*row) == EVENT) {
            let cost =
                costs.entry(keys.map(|column| numbering.number(column.value(row)))).or_default();
            cost.samples += 1;
            cost.cpu_ns += weights.value(row);
        }
        Ok(())
    })?;

    let mut functions = FxHashMap::default();
    for (key, cost) in costs {
        let [function, module, node] = key.map(|number| numbering.names[number].clone());
        let blank =
            || HotFunction { function, module, fleet: Cost::default(), nodes: BTreeMap::new() };
        functions.entry((key[0], key[1])).or_insert_with(blank).nodes.insert(node, cost);
    }
    Ok(functions.into_values().collect())
}
