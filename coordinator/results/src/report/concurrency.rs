//! How many threads ran at once, and what ran while cores were idle.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use super::functions::rank;
use super::scan::Sums;
use super::{CPU_CLOCK, HotFunction};
use crate::matrix::{Cell, Matrix};
use crate::render::{fitted_table, seconds};
use crate::tables::{ConcurrencyRow, NodeRow};
use crate::{ResultFolder, Text};

/// Past 0 and 1, levels share rows so that there are no more than this.
const MOST_RANGES: usize = 8;

/// More than any machine has CPUs.
const MOST_THREADS: usize = 1 << 16;

#[derive(Debug, Serialize)]
pub struct Concurrency {
    pub nodes: Vec<Levels>,
    /// Those that ran, the busiest first.
    pub processes: Vec<Levels>,
    /// The weight is the core time that went unused while the function ran.
    pub idle_functions: Vec<HotFunction>,
}

#[derive(Debug, Serialize)]
pub struct Levels {
    pub node: Text,
    pub pid: Option<i64>,
    pub process: Option<Text>,
    /// The time with 0, 1, 2... threads on CPUs.
    pub ns_by_threads: Vec<i64>,
}

impl Levels {
    fn whole_ns(&self) -> i64 {
        self.ns_by_threads.iter().sum()
    }

    fn cpu_ns(&self) -> f64 {
        self.ns_by_threads
            .iter()
            .zip(0..)
            .map(|(ns, threads)| *ns as f64 * f64::from(threads))
            .sum()
    }

    fn mean(&self) -> f64 {
        self.cpu_ns() / self.whole_ns().max(1) as f64
    }

    fn percent(&self, ns: i64) -> f64 {
        100.0 * ns as f64 / self.whole_ns().max(1) as f64
    }
}

impl Concurrency {
    pub(super) fn of(
        result: &ResultFolder,
        sums: &Sums,
        nodes: &[NodeRow],
    ) -> Result<Option<Self>> {
        let mut all = BTreeMap::<_, Vec<i64>>::new();
        if result.has::<ConcurrencyRow>() {
            let columns = ["node", "pid", "process", "threads", "duration_ns"];
            result.each_row(&columns, |row: ConcurrencyRow| {
                let threads = (row.threads as usize).min(MOST_THREADS);
                let times = all.entry((row.node, row.pid, row.process)).or_default();
                times.resize(times.len().max(threads + 1), 0);
                times[threads] += row.duration_ns;
            })?;
        }
        if all.is_empty() {
            return Ok(None);
        }
        // A node that never found its target must not pass for an idle one.
        let with_target = nodes.iter().filter(|row| row.covered_ns > 0).map(|row| &row.node);
        let with_target = BTreeSet::from_iter(with_target);
        all.retain(|(node, ..), _| with_target.contains(node));
        let levels = all.into_iter().map(|((node, pid, process), ns_by_threads)| Levels {
            node,
            pid,
            process,
            ns_by_threads,
        });
        let (of_nodes, mut processes): (Vec<_>, Vec<_>) =
            levels.partition(|levels| levels.pid.is_none());
        processes.retain(|process| process.cpu_ns() > 0.0);
        processes.sort_by(|one, other| other.cpu_ns().total_cmp(&one.cpu_ns()));

        let cpus: BTreeMap<_, _> =
            nodes.iter().map(|row| (&row.node, row.cpus.unwrap_or(0))).collect();
        let idle_functions = rank(sums.points.iter().filter_map(|point| {
            let (running, sum) = (point.running_threads, point.sum);
            let idle = cpus.get(&point.names[2])? - running;
            // The threads that run share the blame.
            (&*point.event == CPU_CLOCK && running > 0 && idle > 0).then(|| {
                (point.names.each_ref(), sum.samples, sum.weight.saturating_mul(idle) / running)
            })
        }));
        Ok(Some(Self { nodes: of_nodes, processes, idle_functions }))
    }

    pub(super) fn by_node(&self, nodes: &[&Text]) -> Matrix {
        let mut matrix = Matrix::new(&["threads"], None).two_sided();
        let known: BTreeMap<_, _> =
            self.nodes.iter().map(|levels| (&levels.node, levels)).collect();
        let each = || nodes.iter().map(|node| known.get(node));
        let end =
            self.nodes.iter().map(|levels| levels.ns_by_threads.len()).max().unwrap_or(0).max(2);
        let step = (end - 2).div_ceil(MOST_RANGES).max(1);
        for range in [0..1, 1..2]
            .into_iter()
            .chain((2..end).step_by(step).map(|from| from..end.min(from + step)))
        {
            let cell = |levels: Option<&&Levels>| {
                let Some(levels) = levels else { return Cell::unknown("-") };
                match levels.ns_by_threads.iter().take(range.end).skip(range.start).sum() {
                    0 => Cell::zero(),
                    ns => Cell::new(
                        ns as f64,
                        format!("{} {:>3.0}%", seconds(ns), levels.percent(ns)),
                    ),
                }
            };
            let name = if range.len() == 1 {
                range.start.to_string()
            } else {
                format!("{}-{}", range.start, range.end - 1)
            };
            matrix.add([name], each().map(cell));
        }
        let mean = |levels: &&Levels| Cell::new(levels.mean(), format!("{:.2}", levels.mean()));
        matrix.add(["mean".to_owned()], each().map(|it| it.map_or(Cell::unknown("-"), mean)));
        matrix
    }

    pub(super) fn by_process(&self, top: usize, width: usize) -> String {
        let row = |levels: &Levels| {
            let mut longest: Vec<_> = levels
                .ns_by_threads
                .iter()
                .copied()
                .zip(0..)
                .filter(|(ns, _)| levels.percent(*ns) >= 0.5)
                .collect();
            longest.sort_by(|one, other| other.cmp(one));
            longest.truncate(4);
            longest.sort_by_key(|(_, threads): &(_, u32)| *threads);
            let shares = longest
                .iter()
                .map(|(ns, threads)| format!("{threads}: {:.0}%", levels.percent(*ns)));
            let (name, pid) = (levels.process.as_deref().unwrap_or("-"), levels.pid.unwrap_or(0));
            vec![
                name.into(),
                pid.to_string(),
                levels.node.to_string(),
                seconds(levels.whole_ns()),
                format!("{:.2}", levels.mean()),
                Vec::from_iter(shares).join("  "),
            ]
        };
        fitted_table(
            &["process", ">pid", "node", ">seen for", ">mean", "threads"],
            &Vec::from_iter(self.processes.iter().take(top).map(row)),
            (2, &[3]),
            width,
        )
    }
}
