//! The totals of `--count-calls`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::Text;
use crate::matrix::{Cell, Matrix, top_and_rest};
use crate::render::grouped;
use crate::tables::EventRow;

#[derive(Debug, Serialize)]
pub struct Calls {
    pub function: Text,
    pub module: Text,
    pub calls: i64,
    /// Only the nodes that counted it.
    pub nodes: BTreeMap<Text, i64>,
}

pub fn calls(events: &[EventRow]) -> Vec<Calls> {
    let mut all = BTreeMap::new();
    for row in events.iter().filter(|row| &*row.method == "calls") {
        let Some((module, calls)) = row.module.clone().zip(row.total) else { continue };
        let blank = Calls {
            function: row.event.clone(),
            module: module.clone(),
            calls: 0,
            nodes: BTreeMap::new(),
        };
        let entry = all.entry((&row.event, module)).or_insert(blank);
        entry.calls += calls;
        *entry.nodes.entry(row.node.clone()).or_default() += calls;
    }
    let mut all: Vec<_> = all.into_values().collect();
    all.sort_by_key(|it| Reverse(it.calls));
    all
}

pub fn call_matrix(calls: &[Calls], top: usize, nodes: &[&Text]) -> Matrix {
    let mut matrix = Matrix::new(&["function", "module", ">fleet"], Some(1));
    let (shown, rest) = top_and_rest(calls, top);
    let mut add = |name: String, module: &str, group: &[Calls]| {
        let cell = |node: &&Text| {
            group
                .iter()
                .filter_map(|it| it.nodes.get(*node).copied())
                .reduce(|sum, more| sum + more)
                .map_or(Cell::unknown("-"), |calls| Cell::new(calls as f64, grouped(calls)))
        };
        matrix.add(
            [name, module.into(), grouped(group.iter().map(|it| it.calls).sum::<i64>())],
            nodes.iter().map(cell),
        );
    };
    shown.iter().for_each(|it| add(it.function.to_string(), &it.module, std::slice::from_ref(it)));
    rest.into_iter().for_each(|(name, rest)| add(name, "", rest));
    matrix
}
