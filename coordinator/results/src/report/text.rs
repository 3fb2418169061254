//! A report as tables for a terminal.

use super::{Regions, Report, Section, Window, calls, counts, functions, node_table, notes, ranks};
use crate::Text;
use crate::matrix::{MOST_NODE_COLUMNS, Matrix};
use crate::render::{
    abridged, by_message, counted, duration, grouped, noted, printable, table, wrapped,
};

impl Report {
    pub fn to_text(&self, only: Option<Section>, top: usize, width: Option<usize>) -> String {
        let samples: i64 = self.nodes.iter().map(|node| node.row.samples).sum();
        let ranks = match self.ranks.chunk_by(|a, b| a.rank == b.rank).count() {
            0 => String::new(),
            count => counted(count as i64, "rank") + " on ",
        };
        let (width, kept) = (width.unwrap_or(usize::MAX), self.kept_samples);
        let heading = format!(
            "Recording {}: {ranks}{}, {}, {}{}",
            self.recording,
            counted(self.nodes.len() as i64, "node"),
            duration(self.end_ns - self.start_ns),
            kept.filter(|it| *it != samples).map(|it| grouped(it) + " of ").unwrap_or_default(),
            counted(samples, "sample"),
        );
        let mut parts = vec![wrapped(&heading, width, "  ")];
        let sections = self.sections();
        for section in only.map_or(sections.clone(), |only| vec![only]) {
            parts.extend(self.section(section, sections.len() > 1, only.is_some(), (top, width)));
        }
        parts.dedup();
        parts.push(node_table::to_text(&self.nodes, |windows| self.covered(windows), width));
        parts.push(ranks::to_text(&self.ranks, |windows| self.covered(windows), width));
        if !self.marks.is_empty() {
            let rows = self
                .marks
                .iter()
                .map(|mark| vec![mark.name.to_string(), self.since_start(mark.time_ns) + "s"]);
            parts.push(table(&["mark", ">at"], rows));
        }
        parts.push(noted(&self.notes(), width));
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }

    /// On whatever the result lacks.
    pub fn notes(&self) -> Vec<String> {
        let rows: Vec<_> = self.nodes.iter().map(|node| &node.row).collect();
        let notes = rows
            .iter()
            .flat_map(|row| notes::on_node(row).into_iter().map(|note| (&*row.node, note)));
        let notes =
            notes.chain(notes::on_stacks(&rows)).chain(notes::on_events(&self.events, &rows));
        let notes = notes.chain(notes::on_ungated(&self.events, &self.plan, &rows)).chain(
            rows.iter().filter_map(|row| notes::on_unknown_waits(self.waits.as_ref()?, row)),
        );
        let on_symbols = notes::on_symbols(&self.unnamed_modules, self.can_be_finalized);
        let mut lines = by_message(notes);
        lines.extend(self.rank_notes.iter().cloned());
        lines.extend(self.keeps_part_of_nodes.then(|| notes::WHOLE_NODES.into()));
        lines.extend(self.hides_totals.then(|| notes::HIDDEN_TOTALS.into()));
        lines.extend(on_symbols);
        lines.extend(self.regions.as_ref().and_then(Regions::note).map(String::from));
        lines
    }

    fn section(
        &self,
        section: Section,
        has_others: bool,
        is_chosen: bool,
        (top, width): (usize, usize),
    ) -> Vec<String> {
        // A node that covered nothing must not pull a median down.
        let is_few = self.nodes.len() <= MOST_NODE_COLUMNS;
        let nodes = self.nodes.iter().filter(|node| is_few || !node.windows.is_empty());
        let nodes = Vec::from_iter(nodes.map(|node| &node.row.node));
        let titled = |title: &str, matrix: Matrix| {
            format!("{}\n{}", printable(title), matrix.to_text(&nodes, width))
        };
        match section {
            _ if self.kept_samples == Some(0) && section == Section::Hotspots => {
                vec!["No samples pass the filters.\n".into()]
            }
            _ if section != Section::Counts
                && self.nodes.iter().all(|node| node.windows.is_empty()) =>
            {
                let hint = notes::on_unused_standby(&self.plan).unwrap_or_default();
                vec![format!("No samples: no node had both a target and an open window.\n{hint}")]
            }
            Section::Hotspots
                if self.functions.is_empty()
                    && self.nodes.iter().any(|node| node.row.paused_samples > 0) =>
            {
                vec!["No samples: the program was paused, through ITT, whenever it ran.\n".into()]
            }
            Section::Hotspots if self.functions.is_empty() => vec![
                match has_others {
                    true => {
                        "No samples of CPU time: the target used next to none inside the windows.\n"
                    }
                    false => {
                        "No samples: the target used next to no CPU time inside the windows.\n"
                    }
                }
                .into(),
            ],
            Section::Hotspots => {
                let matrix = functions::matrix(&self.functions, true, top, &nodes, |_| None);
                vec![if has_others {
                    titled("CPU time", matrix)
                } else {
                    matrix.to_text(&nodes, width)
                }]
            }
            Section::Events => Vec::from_iter(self.profiles.iter().map(|profile| {
                let lacking = self.events.iter().filter(|row| {
                    row.event == profile.event && row.is_sampled() && !row.is_measured()
                });
                let lacking: Vec<_> = lacking.collect();
                let lack = |node: &Text| {
                    lacking.iter().find(|row| row.node == *node).map(|row| row.status.to_string())
                };
                let matrix = functions::matrix(
                    &profile.functions,
                    &*profile.unit == "ns",
                    top,
                    &nodes,
                    lack,
                );
                match profile.functions.is_empty() {
                    true => format!("No samples of {}.\n", printable(&profile.event)),
                    false => titled(&format!("Samples of {}", profile.event), matrix),
                }
            })),
            Section::Waits => Vec::from_iter(self.waits.iter().flat_map(|waits| {
                let sites = waits.by_site(top, &nodes).map(|matrix| matrix.to_text(&nodes, width));
                [titled("Waits, summed over threads", waits.by_kind(&nodes))]
                    .into_iter()
                    .chain(sites)
            })),
            Section::Counts => {
                vec![titled("Counts", counts::count_matrix(&self.counts, &self.metrics, &nodes))]
            }
            Section::Calls => vec![titled("Calls", calls::call_matrix(&self.calls, top, &nodes))],
            Section::Concurrency => Vec::from_iter(self.concurrency.iter().flat_map(|all| {
                let processes =
                    (all.processes.len() > all.nodes.len()).then(|| all.by_process(top, width));
                [titled("Time with so many threads running at once", all.by_node(&nodes))]
                    .into_iter()
                    .chain(processes)
            })),
            Section::Idle => {
                let idle = self.concurrency.iter().map(|all| &all.idle_functions);
                Vec::from_iter(idle.filter(|idle| !idle.is_empty()).map(|idle| {
                    let matrix = functions::matrix(idle, true, top, &nodes, |_| None);
                    titled("Core time that the target left unused while each function ran", matrix)
                }))
            }
            Section::Regions => Vec::from_iter(
                self.regions.iter().flat_map(|it| it.to_text(&nodes, is_chosen, (top, width))),
            ),
        }
    }

    fn covered(&self, windows: &[Window]) -> String {
        let spans = windows.iter().map(|w| {
            let [start, end] = [w.start_ns, w.end_ns].map(|time| self.since_start(time));
            format!("{start}..{end}s{}", if w.gated { " (when resumed)" } else { "" })
        });
        abridged(&spans.collect::<Vec<_>>(), 3)
    }

    fn since_start(&self, time_ns: i64) -> String {
        format!("{:.3}", (time_ns - self.start_ns) as f64 / 1e9)
    }
}
