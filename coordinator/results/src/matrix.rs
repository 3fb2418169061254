//! A table with a column for each node, or their median, spread and worst, made to fit a terminal.

use crate::Text;
use crate::render::{fitted_table, grouped, shortened, table};

/// A larger fleet is summed up.
pub const MOST_NODE_COLUMNS: usize = 8;

/// What to give up, in order: the longest name, and whether the spare column stays.
const LAYOUTS: [(usize, bool); 4] = [(60, true), (60, false), (40, false), (24, false)];

const LONGEST_NODE: usize = 16;

pub struct Matrix {
    /// Those before the nodes'. The first column has the names.
    headings: Vec<String>,
    spare_column: Option<usize>,
    is_higher_worse: bool,
    rows: Vec<(Vec<String>, Vec<Cell>)>,
}

#[derive(Clone)]
pub struct Cell {
    /// A summary shows its first word.
    text: String,
    /// `None` leaves it out of a summary.
    value: Option<f64>,
}

impl Cell {
    pub fn new(value: f64, text: String) -> Self {
        Self { text, value: Some(value) }
    }

    /// The node has none of it.
    pub fn zero() -> Self {
        Self::new(0.0, "-".into())
    }

    /// The node cannot tell.
    pub fn unknown(why: &str) -> Self {
        Self { text: why.into(), value: None }
    }

    fn figure(&self) -> &str {
        self.text.split(' ').next().filter(|it| *it != "-").unwrap_or("0")
    }
}

impl Matrix {
    pub fn new(headings: &[&str], spare_column: Option<usize>) -> Self {
        let headings = headings.iter().map(|it| it.to_string()).collect();
        Self { headings, spare_column, is_higher_worse: true, rows: Vec::new() }
    }

    /// For figures of which the worst is the furthest from the median, on either side.
    pub fn two_sided(self) -> Self {
        Self { is_higher_worse: false, ..self }
    }

    pub fn add(&mut self, leading: impl Into<Vec<String>>, cells: impl Iterator<Item = Cell>) {
        self.rows.push((leading.into(), cells.collect()));
    }

    pub fn to_text(&self, nodes: &[&Text], width: usize) -> String {
        if nodes.len() > MOST_NODE_COLUMNS {
            return self.summary(nodes, width);
        }
        if nodes.is_empty() {
            let rows = Vec::from_iter(self.rows.iter().map(|(leading, _)| leading.clone()));
            return fitted_table(&self.headings, &rows, (0, self.spare_column.as_slice()), width);
        }
        let mut text = String::new();
        for per_table in (1..=nodes.len()).rev() {
            for layout in LAYOUTS {
                let each = nodes.chunks(per_table).enumerate();
                text =
                    Vec::from_iter(each.map(|(at, some)| self.part(some, at * per_table, layout)))
                        .join("\n");
                if text.lines().all(|line| line.chars().count() <= width) {
                    return text;
                }
            }
        }
        text
    }

    fn part(&self, nodes: &[&Text], first: usize, (longest, has_spare): (usize, bool)) -> String {
        let kept = |mut cells: Vec<String>| {
            cells[0] = shortened(&cells[0], longest);
            self.spare_column.filter(|_| !has_spare).inspect(|spare| drop(cells.remove(*spare)));
            cells
        };
        let mut headings = kept(self.headings.clone());
        headings.extend(nodes.iter().map(|node| format!(">{node}")));
        let row = |(leading, cells): &(Vec<String>, Vec<Cell>)| {
            let cells = cells[first..first + nodes.len()].iter().map(|cell| cell.text.clone());
            kept(leading.clone()).into_iter().chain(cells).collect()
        };
        table(&headings, self.rows.iter().map(row))
    }

    fn summary(&self, nodes: &[&Text], width: usize) -> String {
        let worst = if self.is_higher_worse { ">worst" } else { ">furthest" };
        let own = [">median", ">10%..90%", worst, "on"].map(String::from);
        let row = |(leading, cells): &(Vec<String>, Vec<Cell>)| {
            [leading.clone(), self.summarized(cells, nodes).into()].concat()
        };
        let rows = Vec::from_iter(self.rows.iter().map(row));
        let spare = Vec::from_iter(self.spare_column);
        fitted_table(&[&self.headings[..], &own].concat(), &rows, (0, &spare), width)
    }

    /// Each figure is that of some node, so it needs no unit of its own.
    fn summarized(&self, cells: &[Cell], nodes: &[&Text]) -> [String; 4] {
        let known = cells.iter().zip(nodes).filter_map(|(it, node)| Some((it.value?, it, node)));
        let mut known = Vec::from_iter(known);
        if known.is_empty() {
            return ["-", "-", "-", ""].map(String::from);
        }
        known.sort_by(|a, b| a.0.total_cmp(&b.0));
        let [lowest, low, median, high, highest] =
            [0, 10, 50, 90, 100].map(|percent| known[((known.len() - 1) * percent + 50) / 100]);
        let is_lowest_worst = !self.is_higher_worse && median.0 - lowest.0 > highest.0 - median.0;
        let worst = if is_lowest_worst { lowest } else { highest };
        [
            median.1.figure().into(),
            format!("{}..{}", low.1.figure(), high.1.figure()),
            worst.1.figure().into(),
            shortened(if lowest.0 < highest.0 { worst.2 } else { "" }, LONGEST_NODE),
        ]
    }
}

/// The first items, and the others with a name for their one row.
pub fn top_and_rest<T>(items: &[T], top: usize) -> (&[T], Option<(String, &[T])>) {
    let (shown, rest) = items.split_at(top.min(items.len()));
    (shown, (!rest.is_empty()).then(|| (rest_name(rest.len()), rest)))
}

pub fn rest_name(count: usize) -> String {
    format!("({} more)", grouped(count as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_line(mut matrix: Matrix) -> String {
        let names = Vec::from_iter((0..13).map(|node| Text::from(format!("n{node}"))));
        let cell = |node| match node {
            0 => Cell::zero(),
            11 | 12 => Cell::unknown("absent"),
            _ => Cell::new(f64::from(100 + node), format!("{}s 9%", 100 + node)),
        };
        matrix.add(["f".to_owned()], (0..13).map(cell));
        let text = matrix.to_text(&Vec::from_iter(&names), 80);
        Vec::from_iter(text.lines().last().unwrap().split_whitespace()).join(" ")
    }

    #[test]
    fn a_summary_counts_a_node_with_none_and_leaves_out_one_that_cannot_tell() {
        let matrix = || Matrix::new(&["name"], None);
        assert_eq!(last_line(matrix()), "f 105s 101s..109s 110s n10");
        assert_eq!(last_line(matrix().two_sided()), "f 105s 101s..109s 0 n0");
    }
}
