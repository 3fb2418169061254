//! The totals of counted events.

use std::collections::BTreeMap;

use serde::Serialize;

use super::metrics::Metric;
use crate::Text;
use crate::matrix::{Cell, Matrix};
use crate::render::{by_key, duration, grouped};
use crate::tables::{ABSENT, EventRow, MEASURED, NEVER_RAN, share_measured};

#[derive(Debug, Serialize)]
pub struct Counted {
    pub event: Text,
    pub unit: Text,
    pub nodes: BTreeMap<Text, Total>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Total {
    pub status: &'static str,
    /// Scaled up if it was multiplexed. Null unless it was measured.
    pub total: Option<i64>,
    /// From 0 to 1.
    pub share_measured: Option<f64>,
    /// Those of a hybrid CPU's PMUs that lack the event, and so add nothing.
    pub absent_on: Vec<Text>,
}

impl Total {
    /// Over a node's PMUs. One on which it never ran lowers the share that was measured.
    pub(super) fn of(rows: &[&EventRow]) -> Self {
        let any_is = |status: &&str| rows.iter().any(|row| *row.status == **status);
        let status = [MEASURED, NEVER_RAN].into_iter().find(any_is).unwrap_or(ABSENT);
        let sum = |field: fn(&EventRow) -> Option<i64>| {
            rows.iter().filter_map(|row| field(row)).reduce(i64::saturating_add)
        };
        let times = sum(|row| row.enabled_ns).zip(sum(|row| row.running_ns));
        let lacking = rows.iter().filter(|row| &*row.status == ABSENT && status != ABSENT);
        Self {
            status,
            total: sum(|row| row.total),
            share_measured: times.map(|(enabled, running)| share_measured(enabled, running)),
            absent_on: lacking.filter_map(|row| row.pmu.clone()).collect(),
        }
    }

    fn to_cell(&self, is_in_ns: bool) -> Cell {
        let Some(total) = self.total else { return Cell::unknown(self.status) };
        let share = self.share_measured.filter(|share| *share < 1.0);
        let share = share
            .map(|share| format!(" ({:.0}%)", (share * 100.0).clamp(1.0, 99.0)))
            .unwrap_or_default();
        let lack = String::from_iter(self.absent_on.iter().map(|pmu| format!(" without {pmu}")));
        let figure = if is_in_ns { duration(total) } else { grouped(total) };
        Cell::new(total as f64, format!("{figure}{share}{lack}"))
    }
}

pub fn counted(events: &[EventRow]) -> impl Iterator<Item = &EventRow> {
    events.iter().filter(|row| &*row.method == "counted")
}

/// `rows` have each node's together.
pub fn by_node<'a>(rows: &'a [&'a EventRow]) -> impl Iterator<Item = (Text, &'a [&'a EventRow])> {
    rows.chunk_by(|one, next| one.node == next.node).map(|rows| (rows[0].node.clone(), rows))
}

pub fn counts(events: &[EventRow]) -> Vec<Counted> {
    let one = |(event, rows): (&Text, Vec<&EventRow>)| Counted {
        event: event.clone(),
        unit: rows.iter().map(|row| &row.unit).max().cloned().unwrap_or_default(),
        nodes: by_node(&rows).map(|(node, rows)| (node, Total::of(rows))).collect(),
    };
    // A preset that no node has is a note, and no row.
    let is_had = |(_, rows): &(_, Vec<&EventRow>)| rows.iter().any(|row| &*row.status != ABSENT);
    by_key(counted(events).map(|row| (&row.event, row)))
        .into_iter()
        .filter(is_had)
        .map(one)
        .collect()
}

pub fn count_matrix(counts: &[Counted], metrics: &[Metric], nodes: &[&Text]) -> Matrix {
    let mut matrix = Matrix::new(&["event"], None).two_sided();
    for Counted { event, unit, nodes: totals } in counts {
        matrix.add(
            [event.to_string()],
            nodes.iter().map(|node| {
                totals.get(*node).map_or(Cell::unknown("-"), |it| it.to_cell(&**unit == "ns"))
            }),
        );
    }
    for metric in metrics {
        matrix.add([metric.metric.to_owned()], nodes.iter().map(|node| metric.cell_of(node)));
    }
    matrix
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::metrics::metrics;
    use crate::tables::WindowRow;

    fn row(node: &str, event: &str, total: Option<i64>, running_ns: i64) -> EventRow {
        let status = if total.is_some() { MEASURED } else { NEVER_RAN }.into();
        let (enabled_ns, running_ns) = (Some(100), Some(running_ns));
        EventRow {
            node: node.into(),
            event: event.into(),
            method: "counted".into(),
            status,
            total,
            enabled_ns,
            running_ns,
            ..EventRow::default()
        }
    }

    #[test]
    fn pmus_add_up_and_what_never_ran_is_neither_zero_nor_part_of_a_ratio() {
        let worth = |flops, row| EventRow { flops_per_count: Some(flops), ..row };
        let events = [
            row("a", "cycles", Some(300), 100),
            row("a", "cycles", Some(100), 50),
            row("a", "cycles", None, 0),
            row("a", "instructions", Some(1000), 100),
            row("a", "uops", Some(9), 100),
            EventRow {
                status: ABSENT.into(),
                pmu: Some("cpu_atom".into()),
                enabled_ns: None,
                ..row("a", "uops", None, 0)
            },
            worth(1, row("a", "fp-scalar", Some(5), 100)),
            worth(4, row("a", "fp-256-double", Some(10), 100)),
            row("b", "cycles", Some(7), 100),
            row("b", "instructions", None, 0),
            worth(1, row("b", "fp-scalar", Some(5), 100)),
            worth(4, row("b", "fp-256-double", None, 0)),
        ];
        let windows = [false, true].map(|gated| WindowRow {
            node: "a".into(),
            end_ns: 500_000_000,
            gated,
            ..WindowRow::default()
        });
        let names = ["a", "b"].map(Text::from);
        let text = count_matrix(&counts(&events), &metrics(&events, &windows), &names.each_ref())
            .to_text(&names.each_ref(), 80);
        let lines = Vec::from_iter(
            text.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace()).join(" ")),
        );
        assert_eq!(
            lines,
            [
                "cycles 400 (50%) 7",
                "instructions 1,000 never ran",
                "uops 9 without cpu_atom -",
                "fp-scalar 5 5",
                "fp-256-double 10 never ran",
                "instructions per cycle 2.50 -",
                "FLOPs 45 -",
                "FLOPs per second 90 -",
            ]
        );
    }
}
