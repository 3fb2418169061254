//! How far each node's data can be trusted, as a table.

use super::{NodeReport, Window};
use crate::matrix::top_and_rest;
use crate::render::{by_key, duration, fitted_table, grouped, seconds};
use crate::tables::NodeRow;

/// A larger fleet gets rows only for nodes in trouble, and then one for each status.
const MOST_NODES: usize = 16;
const MOST_TROUBLED: usize = 8;

const HEADINGS: [&str; 10] = [
    "node",
    "status",
    "covered",
    ">clock bound",
    ">samples",
    ">lost",
    ">sampled",
    ">counted",
    ">whole stacks",
    ">exit",
];
const SPARE_COLUMNS: [usize; 4] = [7, 8, 3, 2];

pub fn to_text(
    nodes: &[NodeReport],
    covered: impl Fn(&[Window]) -> String,
    width: usize,
) -> String {
    let own =
        |it: &NodeReport| cells(&it.row, (!it.windows.is_empty()).then(|| covered(&it.windows)));
    let mut rows = Vec::new();
    if nodes.len() <= MOST_NODES {
        rows.extend(nodes.iter().map(own));
    } else {
        let troubled = Vec::from_iter(nodes.iter().filter(|it| is_troubled(&it.row)));
        let (shown, rest) = top_and_rest(&troubled, MOST_TROUBLED);
        rows.extend(shown.iter().copied().map(own).chain(rest.map(|(name, _)| vec![name])));
        let statuses = by_key(nodes.iter().map(|it| (&it.row.status, &it.row)));
        rows.extend(statuses.iter().filter(|(_, all)| all.len() > 1).map(|(_, all)| summary(all)));
    }
    fitted_table(&HEADINGS, &rows, (0, &SPARE_COLUMNS), width)
}

fn is_troubled(row: &NodeRow) -> bool {
    &*row.status != "complete" || row.lost_samples > 0 || row.exit_code.is_some_and(|it| it != 0)
}

/// Sums, with the widest clock bound and the highest exit code.
fn summary(rows: &[&NodeRow]) -> Vec<String> {
    let sum = |count: fn(&NodeRow) -> i64| rows.iter().map(|row| count(row)).sum();
    let most = |value: fn(&NodeRow) -> Option<i64>| rows.iter().filter_map(|row| value(row)).max();
    let all = NodeRow {
        node: format!("all {}", grouped(rows.len() as i64)).into(),
        clock_error_ns: most(|row| row.clock_error_ns),
        frequency_hz: most(|row| row.frequency_hz),
        exit_code: most(|row| row.exit_code),
        samples: sum(|row| row.samples),
        lost_samples: sum(|row| row.lost_samples),
        stackless_samples: sum(|row| row.stackless_samples),
        truncated_samples: sum(|row| row.truncated_samples),
        broken_samples: sum(|row| row.broken_samples),
        doubtful_samples: sum(|row| row.doubtful_samples),
        sampled_cpu_ns: sum(|row| row.sampled_cpu_ns),
        counted_cpu_ns: rows.iter().map(|row| row.counted_cpu_ns).sum(),
        ..rows[0].clone()
    };
    let least_ns = rows.iter().map(|row| row.covered_ns).min().filter(|ns| *ns > 0);
    cells(&all, least_ns.map(|ns| format!("{} or more", duration(ns))))
}

fn cells(row: &NodeRow, covered: Option<String>) -> Vec<String> {
    let cells = [
        Some(row.node.to_string()),
        Some(row.status.to_string()),
        covered,
        row.clock_error_ns.map(|bound| format!("±{}", duration(bound))),
        Some(grouped(row.samples)),
        Some(grouped(row.lost_samples)),
        row.frequency_hz.map(|_| seconds(row.sampled_cpu_ns)),
        row.counted_cpu_ns.map(seconds),
        row.whole_stack_share().map(|share| format!("{:.1}%", share * 100.0)),
        row.exit_code.map(|code| code.to_string()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into())).to_vec()
}
