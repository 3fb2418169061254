//! A report as tables for a terminal.

use super::{HotFunction, NodeReport, Report, notes};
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
                true => "No samples: no node had both a target and an open window.\n".into(),
                false => {
                    "No samples: the target used next to no CPU time inside the windows.\n".into()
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
        let rows: Vec<_> = self.nodes.iter().map(|node| &node.row).collect();
        let notes = rows
            .iter()
            .flat_map(|row| notes::on_node(row).into_iter().map(|note| (&*row.node, note)));
        let notes = notes.chain(notes::on_stacks(&rows));
        let on_symbols = notes::on_symbols(&self.unnamed_modules, self.can_be_finalized);
        parts.push(
            by_message(notes)
                .iter()
                .chain(&on_symbols)
                .map(|line| format!("note: {line}\n"))
                .collect(),
        );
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
                    cpu_ns => format!("{} {:>3.0}%", seconds(cpu_ns), percent(cpu_ns, node.cpu_ns)),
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
            let whole =
                row.samples - row.truncated_samples - row.broken_samples - row.doubtful_samples;
            let cells = [
                Some(row.node.to_string()),
                Some(row.status.to_string()),
                (!windows.is_empty()).then(|| abridged(&spans.collect::<Vec<_>>(), 3)),
                row.clock_error_ns.map(|bound| format!("±{}", duration(bound))),
                Some(grouped(row.samples)),
                Some(grouped(row.lost_samples)),
                Some(seconds(row.sampled_cpu_ns)),
                row.counted_cpu_ns.map(seconds),
                // Rounded down, so that 100% means all.
                (row.samples > 0 && &*row.stacks == "dwarf")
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
                ">sampled",
                ">counted",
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

fn seconds(ns: i64) -> String {
    format!("{:.2}s", ns as f64 / 1e9)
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
