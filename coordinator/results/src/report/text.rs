//! A report as tables for a terminal.

use super::{HotFunction, NodeReport, Report};
use crate::render::{abridged, by_message, counted, duration, grouped, printable, table};

/// A wider fleet goes on in further tables.
const NODES_PER_TABLE: usize = 8;

/// What to give up, in order, for the table to fit a terminal.
const LAYOUTS: [Layout; 4] = [
    Layout { longest_name: 60, has_modules: true },
    Layout { longest_name: 60, has_modules: false },
    Layout { longest_name: 40, has_modules: false },
    Layout { longest_name: 24, has_modules: false },
];

#[derive(Clone, Copy)]
struct Layout {
    longest_name: usize,
    has_modules: bool,
}

/// A smaller share of incomplete stacks or unnamed samples is shown, but earns no note.
const NOTABLE_SHARE: f64 = 0.05;

impl Report {
    pub fn to_text(&self, top: usize, width: Option<usize>) -> String {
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
                true => {
                    "No samples: the recording ended before any node had a window open.\n".into()
                }
                false => {
                    "No samples: the command used next to no CPU time inside the windows.\n".into()
                }
            });
        } else {
            parts.push(self.function_tables(top, width.unwrap_or(usize::MAX)));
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

    fn function_tables(&self, top: usize, width: usize) -> String {
        let mut tables = String::new();
        for per_table in (1..=NODES_PER_TABLE.min(self.nodes.len())).rev() {
            for layout in LAYOUTS {
                let each = self
                    .nodes
                    .chunks(per_table)
                    .map(|nodes| self.function_table(nodes, top, layout));
                tables = each.collect::<Vec<_>>().join("\n");
                if tables.lines().all(|line| line.chars().count() <= width) {
                    return tables;
                }
            }
        }
        tables
    }

    fn function_table(&self, nodes: &[NodeReport], top: usize, layout: Layout) -> String {
        let leading = |name: String, module: &str, share: String| {
            [Some(name), layout.has_modules.then(|| module.to_owned()), Some(share)]
                .into_iter()
                .flatten()
        };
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
            leading(name, module, format!("{:.1}%", share * 100.0)).chain(cells).collect()
        };
        let (shown, rest) = self.functions.split_at(top.min(self.functions.len()));
        let mut rows: Vec<Vec<String>> = shown
            .iter()
            .map(|hot| {
                row(
                    shortened(&hot.function, layout.longest_name),
                    &hot.module,
                    std::slice::from_ref(hot),
                )
            })
            .collect();
        if !rest.is_empty() {
            rows.push(row(format!("({} more)", grouped(rest.len() as i64)), "", rest));
        }
        rows.push(row("total".into(), "", &self.functions));
        let headings = leading("function".into(), "module", ">fleet".into());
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
fn shortened(name: &str, longest: usize) -> String {
    let characters: Vec<char> = name.chars().collect();
    if characters.len() <= longest {
        return name.to_owned();
    }
    let (head, tail) =
        (&characters[..longest / 2 - 1], &characters[characters.len() - longest / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}

fn notes_on(NodeReport { row, .. }: &NodeReport) -> Vec<String> {
    let notable = |count: i64| count >= 10 && count as f64 > row.samples as f64 * NOTABLE_SHARE;
    let conditional = [
        (
            row.kernel_visible == Some(false),
            "kernel time is not included; to see it, set kernel.perf_event_paranoid to 1 or run as root",
        ),
        (row.lost_samples > 0, "samples were lost; lower --frequency or --stack-size"),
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
