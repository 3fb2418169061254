//! Functions ranked by the weight of one event. The weights of two events are never added.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::CPU_CLOCK;
use super::scan::Sums;
use crate::Text;
use crate::matrix::{Cell, Matrix, top_and_rest};
use crate::render::{by_key, weight};
use crate::tables::EventRow;

#[derive(Debug, Serialize)]
pub struct Profile {
    pub event: Text,
    /// `ns` or `count`.
    pub unit: Text,
    pub functions: Vec<HotFunction>,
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
    /// In the event's unit, and scaled up if it was multiplexed.
    pub weight: i64,
    /// The weight again, for `cpu-clock` alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_ns: Option<i64>,
    /// From 0 to 1, of the node's or the fleet's weight.
    pub share: f64,
}

/// Those of `cpu-clock`, and a profile for each other event that some node sampled.
pub fn profiles(sums: &Sums, events: &[EventRow]) -> (Vec<HotFunction>, Vec<Profile>) {
    let sampled = || events.iter().filter(|row| row.is_sampled() && row.is_measured());
    let ranking = |wanted: &str| {
        let points = sums.points.iter().filter(|point| &*point.event == wanted);
        rank(points.map(|point| (point.names.each_ref(), point.sum.samples, point.sum.weight)))
    };
    let hotspots = in_cpu_time(ranking(CPU_CLOCK));
    let others = sampled()
        .filter(|row| &*row.event != CPU_CLOCK && row.collector.as_deref() != Some("waits"));
    let profile = |(event, units): (&Text, Vec<&Text>)| Profile {
        event: event.clone(),
        unit: units[0].clone(),
        functions: ranking(event),
    };
    (hotspots, by_key(others.map(|row| (&row.event, &row.unit))).into_iter().map(profile).collect())
}

/// For a ranking by `cpu-clock`.
pub fn in_cpu_time(mut ranking: Vec<HotFunction>) -> Vec<HotFunction> {
    for cost in ranking.iter_mut().flat_map(|hot| hot.nodes.values_mut().chain([&mut hot.fleet])) {
        cost.cpu_ns = Some(cost.weight);
    }
    ranking
}

/// Each part has a function, its module and a node, and then samples and their weight.
pub fn rank<'a>(parts: impl Iterator<Item = ([&'a Text; 3], i64, i64)>) -> Vec<HotFunction> {
    let (mut functions, mut totals) = (FxHashMap::default(), FxHashMap::<&Text, f64>::default());
    for ([function, module, node], samples, weight) in parts {
        let blank = || HotFunction {
            function: function.clone(),
            module: module.clone(),
            fleet: Cost::default(),
            nodes: BTreeMap::new(),
        };
        let hot = functions.entry((function, module)).or_insert_with(blank);
        for cost in [hot.nodes.entry(node.clone()).or_default(), &mut hot.fleet] {
            (cost.samples, cost.weight) =
                (cost.samples + samples, cost.weight.saturating_add(weight));
        }
        *totals.entry(node).or_default() += weight as f64;
    }
    let (mut functions, whole): (Vec<_>, f64) =
        (functions.into_values().collect(), totals.values().sum());
    for hot in &mut functions {
        hot.nodes
            .iter_mut()
            .for_each(|(node, cost)| cost.share = cost.weight as f64 / totals[node].max(1.0));
        hot.fleet.share = hot.fleet.weight as f64 / whole.max(1.0);
    }
    functions
        .sort_by_key(|hot| (Reverse(hot.fleet.weight), hot.function.clone(), hot.module.clone()));
    functions
}

/// `lack` gives the word for a node that could not sample.
pub fn matrix(
    functions: &[HotFunction],
    is_in_ns: bool,
    top: usize,
    nodes: &[&Text],
    lack: impl Fn(&Text) -> Option<String>,
) -> Matrix {
    let mut matrix = Matrix::new(&["function", "module", ">fleet"], Some(1));
    let mut add = |name: String, module: &str, group: &[HotFunction]| {
        let share: f64 = group.iter().map(|hot| hot.fleet.share).sum();
        let cell = |node: &&Text| {
            let costs = || group.iter().filter_map(|hot| hot.nodes.get(*node));
            let percent = 100.0 * costs().map(|cost| cost.share).sum::<f64>();
            match costs().fold(0i64, |sum, cost| sum.saturating_add(cost.weight)) {
                0 => lack(node).map_or(Cell::zero(), |why| Cell::unknown(&why)),
                sum => Cell::new(sum as f64, format!("{} {percent:>3.0}%", weight(sum, is_in_ns))),
            }
        };
        matrix.add([name, module.into(), format!("{:.1}%", share * 100.0)], nodes.iter().map(cell));
    };
    let (shown, rest) = top_and_rest(functions, top);
    shown
        .iter()
        .for_each(|hot| add(hot.function.to_string(), &hot.module, std::slice::from_ref(hot)));
    rest.into_iter().for_each(|(name, rest)| add(name, "", rest));
    add("total".into(), "", functions);
    matrix
}
