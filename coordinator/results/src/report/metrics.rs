//! What follows from a node's counts: their ratios, and FLOPs.

use std::collections::BTreeMap;

use serde::Serialize;

use super::counts::{Total, by_node, counted};
use crate::Text;
use crate::matrix::Cell;
use crate::ratios::{MODES, RATIOS, Ratio, figure};
use crate::render::by_key;
use crate::tables::{ABSENT, CUT_SHORT, EventRow, WindowRow};

#[derive(Debug, Serialize)]
pub struct Metric {
    pub metric: &'static str,
    pub nodes: BTreeMap<Text, f64>,
}

pub fn metrics(events: &[EventRow], windows: &[WindowRow]) -> Vec<Metric> {
    let (rows, mut found) = (Vec::from_iter(counted(events)), Vec::new());
    let mut covered = BTreeMap::<_, i64>::new();
    // Nothing is counted in standby.
    for window in windows.iter().filter(|window| !window.gated) {
        *covered.entry(&window.node).or_default() += window.end_ns - window.start_ns;
    }
    for (node, rows) in by_node(&rows) {
        let total = |keep: &dyn Fn(&EventRow) -> bool| {
            let rows = Vec::from_iter(rows.iter().copied().filter(|row| keep(row)));
            Total::of(&rows)
                .total
                .filter(|_| rows.iter().all(|row| is_whole(row)))
                .map(|total| total as f64)
        };
        for Ratio { name: metric, above, below, .. } in RATIOS {
            let ratio = MODES.iter().find_map(|modes| {
                let named = |name| total(&|row| row.event.strip_suffix(modes) == Some(name));
                Some(named(above)? / named(below).filter(|it| *it > 0.0)?)
            });
            found.extend(ratio.map(|ratio| (metric, (node.clone(), ratio))));
        }
        let weighted = rows.iter().filter_map(|row| Some((row, row.flops_per_count? as f64)));
        let parts: Option<Vec<f64>> = weighted
            .map(|(row, each)| Some(each * row.total.filter(|_| is_whole(row))? as f64))
            .collect();
        if let Some(flops) =
            parts.filter(|parts| !parts.is_empty()).map(|parts| parts.iter().sum::<f64>())
        {
            if rows.iter().any(|row| row.event.starts_with("flops on ") && &*row.status == ABSENT) {
                found.push(("FLOPs, on the cores that count them", (node.clone(), flops)));
                continue;
            }
            found.push(("FLOPs", (node.clone(), flops)));
            // With several runs, the time covered is that of them all.
            let seconds =
                covered.get(&node).filter(|ns| **ns > 0 && rows.iter().all(|row| row.run == 0));
            found.extend(
                seconds.map(|ns| ("FLOPs per second", (node.clone(), flops * 1e9 / *ns as f64))),
            );
        }
    }
    by_key(found)
        .into_iter()
        .map(|(metric, nodes)| Metric { metric, nodes: nodes.into_iter().collect() })
        .collect()
}

impl Metric {
    pub(super) fn cell_of(&self, node: &Text) -> Cell {
        let cell = |value: &f64| Cell::new(*value, figure(self.metric, *value));
        self.nodes.get(node).map_or(Cell::unknown("-"), cell)
    }
}

/// On a hybrid CPU or over several runs, a count may be of less work than another.
fn is_whole(row: &EventRow) -> bool {
    &*row.status != ABSENT && !row.caveats.iter().any(|caveat| &**caveat == CUT_SHORT)
}
