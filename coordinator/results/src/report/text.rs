//! A report as tables for a terminal.

use super::{HotFunction, NodeReport, Report};
use crate::render::{abridged, by_message, counted, duration, grouped, printable, table};

/// A wider fleet goes on in further tables.
const NODES_PER_TABLE: usize = 8;
const LONGEST_NAME: usize = 60;

/// A smaller share of incomplete stacks or unnamed samples is shown, but earns no note.
const NOTABLE_SHARE: f64 = 0.05;

impl Report {
    pub fn to_text(&self, top: usize) -> String {
        let samples: i64 = self.nodes.iter().map(|node| node.row.samples).sum();
        let mut parts = vec![format!(
            "Recording {}: {}, {}, {}\n",
            printable(&self.recording),
            counted(self.nodes.len() as i64, "node"),
            duration(self.end_ns - self.start_ns),
            counted(samples, "sample"),
        )];
        if self.functions.is_empty() {
            parts.push(match self.nodes.iter().all(|node| node.windows.is_empty()) {
                true => "No samples: no node covered any time. A paused recording needs `fleetprof resume`.\n".into(),
                false => "No samples: the command used next to no CPU time inside the windows.\n".into(),
            });
        } else {
            parts.extend(
                self.nodes.chunks(NODES_PER_TABLE).map(|nodes| self.function_table(nodes, top)),
            );
        }
        parts.push(self.node_table());
        if !self.marks.is_empty() {
            let rows = self
                .marks
                .iter()
                .map(|mark| vec![mark.name.to_string(), self.since_start(mark.time_ns) + "s"]);
            parts.push(table(&["mark", ">at"], rows));
        }
        let notes = self
            .nodes
            .iter()
            .flat_map(|node| notes_on(node).into_iter().map(|note| (&*node.row.node, note)));
        parts.push(by_message(notes).iter().map(|line| format!("note: {line}\n")).collect());
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }

    fn function_table(&self, nodes: &[NodeReport], top: usize) -> String {
        let row = |name: String, module: &str, group: &[HotFunction]| {
            let share: f64 = group.iter().map(|hot| hot.fleet.share).sum();
            let cells = nodes.iter().map(|node| {
                let costs = group.iter().filter_map(|hot| hot.nodes.get(&node.row.node));
                match costs.map(|cost| cost.cpu_ns).sum() {
                    0 => "-".to_owned(),
                    cpu_ns => format!(
                        "{:.2}s {:>3.0}%",
                        cpu_ns as f64 / 1e9,
                        percent(cpu_ns, node.cpu_ns)
                    ),
                }
            });
            [name, module.to_owned(), format!("{:.1}%", share * 100.0)]
                .into_iter()
                .chain(cells)
                .collect()
        };
        let (shown, rest) = self.functions.split_at(top.min(self.functions.len()));
        let mut rows: Vec<Vec<String>> = shown
            .iter()
            .map(|hot| row(shortened(&hot.function), &hot.module, std::slice::from_ref(hot)))
            .collect();
        if !rest.is_empty() {
            rows.push(row(format!("({} more)", grouped(rest.len() as i64)), "", rest));
        }
        rows.push(row("total".into(), "", &self.functions));
        let headings = ["function", "module", ">fleet"].map(str::to_owned).into_iter();
        table(
            &headings
                .chain(nodes.iter().map(|node| format!(">{}", node.row.node)))
                .collect::<Vec<_>>(),
            rows,
        )
    }

    fn node_table(&self) -> String {
        let rows = self.nodes.iter().map(|NodeReport { row, windows, .. }| {
            let spans = windows.iter().map(|w| {
                format!("{}..{}s", self.since_start(w.start_ns), self.since_start(w.end_ns))
            });
            let whole = row.samples - row.truncated_samples - row.broken_samples;
            let cells = [
                Some(row.node.to_string()),
                Some(row.status.to_string()),
                (!windows.is_empty()).then(|| abridged(&spans.collect::<Vec<_>>(), 3)),
                row.clock_error_ns.map(|bound| format!("±{}", duration(bound))),
                Some(grouped(row.samples)),
                Some(grouped(row.lost_samples)),
                // Rounded down, so that 100% means all.
                (row.samples > 0)
                    .then(|| format!("{:.1}%", (whole * 1000 / row.samples) as f64 / 10.0)),
                row.exit_code.map(|code| code.to_string()),
            ];
            cells.map(|cell| cell.unwrap_or_else(|| "-".into())).to_vec()
        });
        table(
            &[
                "node",
                "status",
                "covered",
                ">clock bound",
                ">samples",
                ">lost",
                ">whole stacks",
                ">exit",
            ],
            rows,
        )
    }

    fn since_start(&self, time_ns: i64) -> String {
        format!("{:.3}", (time_ns - self.start_ns) as f64 / 1e9)
    }
}

fn percent(part: i64, whole: i64) -> f64 {
    100.0 * part as f64 / whole as f64
}

/// Cuts the middle, since a long C++ or Rust name differs from its siblings at the end.
fn shortened(name: &str) -> String {
    let characters: Vec<char> = name.chars().collect();
    if characters.len() <= LONGEST_NAME {
        return name.to_owned();
    }
    let (head, tail) =
        (&characters[..LONGEST_NAME / 2 - 1], &characters[characters.len() - LONGEST_NAME / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}

fn notes_on(NodeReport { row, .. }: &NodeReport) -> Vec<String> {
    let notable = |count: i64| count >= 10 && count as f64 > row.samples as f64 * NOTABLE_SHARE;
    let conditional = [
        (
            row.kernel_visible == Some(false),
            "kernel time is not included; to see it, set kernel.perf_event_paranoid to 1 or run as root",
        ),
        (
            row.lost_samples > 0,
            "samples were lost; lower --frequency or --stack-size, or raise `ulimit -l`",
        ),
        (
            row.lost_sideband > 0,
            "records of mappings and forks were lost, so some names may be missing or wrong",
        ),
        (row.throttles > 0, "the kernel throttled sampling, so times read low; lower --frequency"),
        (
            notable(row.truncated_samples),
            "many stacks are deeper than the part copied; raise --stack-size",
        ),
        (notable(row.broken_samples), "many stacks end early, in code that has no unwind tables"),
        (
            notable(row.unnamed_samples),
            "many samples are in code without symbols, shown as MODULE+0xOFFSET",
        ),
    ];
    let stated = row.reason.iter().chain(&row.warnings).map(|text| text.to_string());
    stated
        .chain(
            conditional.iter().filter(|(applies, _)| *applies).map(|(_, note)| (*note).to_owned()),
        )
        .collect()
}
