//! The regions of a report, as tables for a terminal.

use super::functions;
use super::regions::{FRAME, NamedRegions, Regions, Times};
use crate::Text;
use crate::matrix::{MOST_NODE_COLUMNS, top_and_rest};
use crate::render::{fitted_table, grouped, precise_duration, seconds, shortened};

const LONGEST_NAME: usize = 40;

impl Regions {
    /// Without `shows_each_node`, a name that several nodes have gets only the fleet's row.
    /// A large fleet shows only the node with the highest p99.
    pub(super) fn to_text(
        &self,
        nodes: &[&Text],
        shows_each_node: bool,
        (top, width): (usize, usize),
    ) -> Vec<String> {
        let rows = |names: &[&NamedRegions], cells: fn(&NamedRegions, &Times) -> Vec<String>| {
            let (shown, rest) = top_and_rest(names, top);
            let rows = shown.iter().flat_map(|it| {
                let own = nodes.iter().filter_map(|node| Some((&***node, it.nodes.get(*node)?)));
                let mut own =
                    Vec::from_iter(own.filter(|_| shows_each_node || it.nodes.len() == 1));
                if own.len() > MOST_NODE_COLUMNS {
                    own = Vec::from_iter(own.into_iter().max_by_key(|(_, times)| times.p99_ns));
                }
                let fleet = (it.nodes.len() > 1).then_some(("(fleet)", &it.fleet));
                let row = |(node, times): (&str, _)| {
                    [vec![it.title(), node.into()], cells(it, times), times.cells(it)].concat()
                };
                Vec::from_iter(own.into_iter().chain(fleet).map(row))
            });
            Vec::from_iter(rows.chain(rest.map(|(name, _)| vec![name])))
        };
        let headings = |own: &[&'static str]| {
            [own, &[">p50", ">p90", ">p99", ">max", ">total", ">CPU"]].concat()
        };
        let (frames, others): (Vec<_>, Vec<_>) =
            self.names.iter().partition(|it| &*it.kind == FRAME);

        let mut parts = Vec::new();
        if !frames.is_empty() {
            let [fast, slow] = self.thresholds.limits_ns().map(precise_duration);
            let own = ["frame", "node", ">count", ">slow", ">good", ">fast"];
            let rows = rows(&frames, |_, times| times.counts());
            let table = fitted_table(&headings(&own), &rows, (0, &[7, 10, 11]), width);
            parts.push(format!("Frames: slow from {slow}, fast under {fast}\n{table}"));
        }
        if !self.slow_frame_functions.is_empty() {
            let matrix = functions::matrix(&self.slow_frame_functions, true, top, nodes, |_| None);
            parts.push(format!("CPU time in slow frames\n{}", matrix.to_text(nodes, width)));
        }
        if !others.is_empty() {
            let rows = rows(&others, |it, times| vec![it.kind.to_string(), grouped(times.count)]);
            let own = ["name", "node", "kind", ">count"];
            let table = fitted_table(&headings(&own), &rows, (0, &[5, 2, 7]), width);
            parts.push(format!("Tasks and other regions\n{table}"));
        }
        parts
    }

    pub(super) fn note(&self) -> Option<&'static str> {
        let mut all = self.names.iter().filter_map(|it| it.fleet.classes);
        all.any(|it| it.are_classes_estimated).then_some(
            "counts with ~ are estimated, since frames near a threshold were too many for a row each; \
             a threshold that makes a round duration, such as 40, 50 or 100, is always exact",
        )
    }
}

impl NamedRegions {
    fn title(&self) -> String {
        let domain = self.domain.as_ref().filter(|_| &*self.kind != FRAME);
        let prefix = domain.map(|domain| format!("{domain}: ")).unwrap_or_default();
        shortened(&format!("{prefix}{}", self.name), LONGEST_NAME)
    }
}

impl Times {
    fn counts(&self) -> Vec<String> {
        let it = self.classes.unwrap_or_default();
        let sign = if it.are_classes_estimated { "~" } else { "" };
        let classes = [it.slow, it.good, it.fast].map(|count| format!("{sign}{}", grouped(count)));
        [grouped(self.count)].into_iter().chain(classes).collect()
    }

    fn cells(&self, of: &NamedRegions) -> Vec<String> {
        let durations = [self.p50_ns, self.p90_ns, self.p99_ns, self.max_ns, self.total_ns];
        let durations = durations.map(|ns| (of.fleet.max_ns > 0).then(|| precise_duration(ns)));
        let cells = durations.into_iter().chain([self.cpu_ns.map(seconds)]);
        cells.map(|cell| cell.unwrap_or_else(|| "-".into())).collect()
    }
}
