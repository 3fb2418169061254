//! The ranks of a job: what each covered, and which were late or never came.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use super::{CPU_CLOCK, Window};
use crate::Text;
use crate::render::{abridged, counted, duration, fitted_table, seconds};
use crate::samples::{Field, Samples};
use crate::tables::{NodeRow, WindowRow};

/// No launcher starts its ranks at one instant, so less than this is not worth a word.
const NOTABLE_LATENESS_NS: i64 = 250_000_000;

/// Past this many, the table gives way to the notes.
const MOST_ROWS: usize = 16;

#[derive(Debug, Serialize)]
pub struct RankReport {
    pub rank: i64,
    pub node: Text,
    pub cpu_ns: i64,
    /// How long after the earliest window of any rank its own first window begins.
    pub late_ns: i64,
    pub windows: Vec<Window>,
}

pub fn of(rows: &[WindowRow]) -> Vec<RankReport> {
    let mut windows = BTreeMap::<_, Vec<_>>::new();
    for &WindowRow { ref node, rank, start_ns, end_ns, gated } in rows {
        if let Some(rank) = rank {
            windows.entry((rank, node)).or_default().push(Window { start_ns, end_ns, gated });
        }
    }
    let first_ns = windows.values().map(|all| all[0].start_ns).min().unwrap_or(0);
    let report = |((rank, node), windows): ((i64, &Text), Vec<Window>)| RankReport {
        rank,
        node: node.clone(),
        cpu_ns: 0,
        late_ns: windows[0].start_ns - first_ns,
        windows,
    };
    windows.into_iter().map(report).collect()
}

pub fn add_cpu_time(ranks: &mut [RankReport], samples: &Samples) -> Result<()> {
    if ranks.is_empty() {
        return Ok(());
    }
    let sums = samples.sum_by([Field::Node, Field::Rank, Field::Event])?;
    for it in ranks {
        let key = |node| [node as i64, it.rank, samples.number(CPU_CLOCK)];
        let sum = samples.place_of(&it.node).and_then(|node| sums.get(&key(node)));
        it.cpu_ns = sum.map_or(0, |sum| sum.weight);
    }
    Ok(())
}

/// Joins the windows of each node's ranks into the node's own.
pub fn by_node(mut rows: Vec<WindowRow>) -> Vec<WindowRow> {
    rows.sort_by(|a, b| (&a.node, a.start_ns).cmp(&(&b.node, b.start_ns)));
    rows.dedup_by(|next, last| {
        let joins =
            (&next.node, next.gated) == (&last.node, last.gated) && next.start_ns < last.end_ns;
        last.end_ns = last.end_ns.max(if joins { next.end_ns } else { 0 });
        joins
    });
    rows
}

pub fn to_text(
    ranks: &[RankReport],
    covered: impl Fn(&[Window]) -> String,
    width: usize,
) -> String {
    if ranks.is_empty() || ranks.len() > MOST_ROWS {
        return String::new();
    }
    let row = |it: &RankReport| {
        vec![it.rank.to_string(), it.node.to_string(), covered(&it.windows), seconds(it.cpu_ns)]
    };
    let rows = Vec::from_iter(ranks.iter().map(row));
    fitted_table(&[">rank", "node", "covered", ">sampled"], &rows, (2, &[]), width)
}

pub fn notes<'a>(ranks: &[RankReport], nodes: impl Iterator<Item = &'a NodeRow>) -> Vec<String> {
    let mut late = Vec::from_iter(ranks.iter().filter(|it| it.late_ns > NOTABLE_LATENESS_NS));
    late.sort_by_key(|it| -it.late_ns);
    let late = Vec::from_iter(
        late.iter()
            .map(|it| format!("rank {} on {} by {}", it.rank, it.node, duration(it.late_ns))),
    );
    let on_late = (!late.is_empty()).then(|| {
        let verb = if late.len() == 1 { "was" } else { "were" };
        format!("{} {verb} late: {}", counted(late.len() as i64, "rank"), abridged(&late, 4))
    });

    let present = BTreeSet::from_iter(ranks.iter().map(|it| it.rank));
    let size = nodes.filter_map(|row| row.job_size).max().unwrap_or(0);
    let absent = size - present.range(..size).count() as i64;
    let on_absent = (absent > 0 && !present.is_empty()).then(|| {
        let first = (0..size).filter(|rank| !present.contains(rank)).take(8);
        let first = Vec::from_iter(first.map(|rank| rank.to_string())).join(", ");
        format!(
            "{absent} of the job's {size} ranks covered nothing ({first}{}); they were too late, on \
             other nodes, or could not join, which the job's stderr would say",
            if absent > 8 { "..." } else { "" }
        )
    });
    on_late.into_iter().chain(on_absent).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(spans: &[(i64, i64, i64)]) -> Vec<WindowRow> {
        let row = |&(rank, start, end): &(i64, i64, i64)| WindowRow {
            node: "n".into(),
            rank: Some(rank),
            start_ns: start * 1_000_000,
            end_ns: end * 1_000_000,
            gated: false,
        };
        spans.iter().map(row).collect()
    }

    #[test]
    fn a_nodes_windows_count_each_instant_once() {
        let joined = by_node(rows(&[(1, 2, 5), (0, 1, 5), (0, 8, 9), (1, 8, 9)]));
        assert_eq!(joined, rows(&[(0, 1, 5), (0, 8, 9)]));
    }

    #[test]
    fn only_ranks_that_are_notably_late_or_absent_are_named() {
        let ranks = of(&rows(&[(0, 0, 5000), (1, 100, 5000), (3, 2000, 5000)]));
        let node = NodeRow { job_size: Some(4), ..NodeRow::default() };
        let [late, absent] = &notes(&ranks, [&node].into_iter())[..] else { panic!() };
        assert!(late.starts_with("1 rank was late: rank 3 on n by 2"), "{late}");
        assert!(absent.starts_with("1 of the job's 4 ranks covered nothing (2)"), "{absent}");
    }
}
