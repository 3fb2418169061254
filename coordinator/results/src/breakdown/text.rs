//! A breakdown or a diff for a terminal, and as CSV.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::diff::{Change, Diff, Scale, Side};
use super::{Breakdown, Grouping, Heading, Shape};
use crate::Text;
use crate::matrix::{Cell, Matrix, rest_name};
use crate::render::{abbreviated, counted, csv, duration, noted, shortened, weight, wrapped};

const LONGEST_DETAIL: usize = 30;

/// Sides whose lengths differ by more may be two runs of the same work.
const NOTABLE_LENGTH_RATIO: f64 = 1.1;

impl Breakdown {
    pub fn to_text(&self, width: usize) -> String {
        let figure = |sum| weight(sum, self.unit == "ns");
        let (samples, whole) = (counted(self.samples, "sample"), figure(self.weight));
        let title = format!("Recording {}: {whole} of {} in {samples}", self.recording, self.event);
        if self.samples == 0 {
            return wrapped(&title, width, "  ");
        }
        let is_flat = self.shape == Shape::Flat;
        let (own, other) = match self.shape {
            Shape::Flat if self.by.is_code() => (">self", Some(">total")),
            Shape::Flat => (">total", None),
            Shape::TopDown => (">total", Some(">self")),
            Shape::BottomUp => (">self", None),
        };
        let has_nodes = self.columns.len() > 1 && is_on_many_nodes(self.by);
        let nodes = Vec::from_iter(self.columns.iter().filter(|_| has_nodes));
        let hottest = (is_flat && !self.by.is_code() && !has_nodes).then_some("hottest function");
        let sum = (!has_nodes).then_some(">sum");
        let headings = Vec::from_iter([own].into_iter().chain(other).chain(sum).chain(hottest));
        let mut matrix = matrix(self.by, self.shape, &headings);

        let percent = |sum: i64| format!("{:.1}%", 100.0 * sum as f64 / self.weight.max(1) as f64);
        let mut add = |names, own, second: Option<i64>, hot, weights: &BTreeMap<Text, i64>| {
            let figures = [
                Some(percent(own)),
                other.map(|_| second.map(percent).unwrap_or_default()),
                sum.map(|_| figure(own)),
                hottest.map(|_| hot),
            ];
            let cell = |node: &&Text| match weights.get(*node).filter(|it| **it > 0) {
                Some(sum) => Cell::new(*sum as f64, figure(*sum)),
                None => Cell::zero(),
            };
            let leading = [names, Vec::from_iter(figures.into_iter().flatten())].concat();
            matrix.add(leading, nodes.iter().map(cell));
        };
        let names = names(self.by, self.shape, self.rows.iter().map(|row| &row.heading));
        let (mut rest, mut rest_weight) = (self.nodes.clone(), self.weight);
        for (row, names) in self.rows.iter().zip(names) {
            let second = if is_flat { row.total_weight } else { row.self_weight };
            let hot = row.hottest.as_ref().zip(row.hottest_weight).map(|(name, sum)| {
                format!(
                    "{:>3}% {}",
                    sum.saturating_mul(100) / row.weight.max(1),
                    shortened(name, LONGEST_DETAIL)
                )
            });
            add(names, row.weight, second, hot.unwrap_or_default(), &row.nodes);
            rest_weight -= row.weight;
            row.nodes.iter().for_each(|(node, sum)| *rest.entry(node.clone()).or_default() -= sum);
        }
        if self.hidden_rows > 0 {
            let names = plain(self.by, &rest_name(self.hidden_rows));
            add(names, rest_weight, None, String::new(), &rest);
        }
        add(plain(self.by, "total"), self.weight, None, String::new(), &self.nodes);
        wrapped(&title, width, "  ") + "\n" + &matrix.to_text(&nodes, width)
    }

    /// A row for each of its own on each node.
    pub fn to_csv(&self) -> Result<String> {
        let places = places(self.rows.iter().map(|row| &row.heading));
        let rows = self.rows.iter().zip(places).flat_map(|(row, place)| {
            row.nodes.iter().map(move |(node, weight)| {
                let mut row = place.clone();
                (row["node"], row["weight"]) = (json!(node), json!(weight));
                row
            })
        });
        csv(&["node", "name", "detail", "depth", "path", "weight"], rows)
    }
}

impl Diff {
    /// `titles` say what each side is.
    pub fn to_text(&self, titles: [&str; 2], width: usize) -> String {
        let noun = self.per.noun();
        let describe = |word: &str, title: &str, side: &Side| {
            let (members, each) = (counted(side.members as i64, noun), duration(side.length_ns()));
            let text = format!(
                "{word} {title} ({members} for {each}, {})",
                counted(side.samples, "sample")
            );
            wrapped(&text, width, "        ")
        };
        let unit = match (self.scale, self.unit) {
            (Scale::Rates, "ns") => format!("as a share of the time that a {noun} covered"),
            (Scale::Rates, _) => format!("for each second that a {noun} covered"),
            (Scale::Totals, _) => format!("for each {noun}"),
        };
        let nodes = Vec::from_iter(self.columns.iter().filter(|_| self.columns.len() > 1));
        let mut matrix = matrix(self.by, self.shape, &[">before", ">after", ">change"]).two_sided();
        let names = names(self.by, self.shape, self.rows.iter().map(|row| &row.heading));
        let rows = names.into_iter().zip(self.rows.iter().map(|row| &row.change));
        let mut has_noise = false;
        for (names, it) in rows.chain([(plain(self.by, "total"), &self.total)]) {
            let is_noise = it.change.abs() <= it.noise;
            has_noise |= is_noise;
            let change = format!("{}{}", if is_noise { "~" } else { "" }, self.signed(it.change));
            let figures = vec![self.figure(it.before), self.figure(it.after), change];
            let cells = nodes.iter().map(|node| it.nodes[*node]);
            matrix.add([names, figures].concat(), cells.map(|it| Cell::new(it, self.signed(it))));
        }
        let ratio = self.after.length_ns() as f64 / self.before.length_ns() as f64;
        let may_be_runs = self.scale == Scale::Rates
            && self.before.recording != self.after.recording
            && ratio.max(1.0 / ratio) > NOTABLE_LENGTH_RATIO;
        let notes = [
            (has_noise, "a change with ~ is within the noise of sampling"),
            (may_be_runs, "the sides differ in length; if both did the same work, use --totals"),
        ];
        let notes = Vec::from_iter(notes.iter().filter(|it| it.0).map(|it| it.1.to_owned()));
        let parts = [
            describe("Before:", titles[0], &self.before)
                + &describe("After: ", titles[1], &self.after),
            wrapped(&format!("{}, {unit}", self.event), width, "") + &matrix.to_text(&nodes, width),
            noted(&notes, width),
        ];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
    }

    pub fn to_csv(&self) -> Result<String> {
        let places = places(self.rows.iter().map(|row| &row.heading));
        let row = |(change, mut row): (&Change, Value)| {
            let Change { before, after, change, noise, before_weight, after_weight, .. } = change;
            (row["before"], row["after"]) = (json!(before), json!(after));
            (row["change"], row["noise"]) = (json!(change), json!(noise));
            (row["before_weight"], row["after_weight"]) =
                (json!(before_weight), json!(after_weight));
            row
        };
        let columns = "name detail depth path before after change noise before_weight after_weight";
        csv(
            &Vec::from_iter(columns.split(' ')),
            self.rows.iter().map(|it| &it.change).zip(places).map(row),
        )
    }

    fn figure(&self, value: f64) -> String {
        match (self.scale, self.unit) {
            (Scale::Rates, "ns") => format!("{:.1}%", value / 1e7),
            (Scale::Totals, "ns") => weight(value as i64, true),
            _ if value < 100.0 => format!("{value:.1}"),
            _ => abbreviated(value),
        }
    }

    fn signed(&self, change: f64) -> String {
        format!("{}{}", if change < 0.0 { "-" } else { "+" }, self.figure(change.abs()))
    }
}

impl Side {
    fn length_ns(&self) -> i64 {
        self.covered_ns / self.members as i64
    }
}

fn is_on_many_nodes(by: Grouping) -> bool {
    by != Grouping::Node && by.detail_name() != Some("node")
}

fn matrix(by: Grouping, shape: Shape, figures: &[&str]) -> Matrix {
    let has_calls = !by.is_code() && shape != Shape::Flat;
    let name = by.name() + if has_calls { " and function" } else { "" };
    let detail = by.detail_name().map(|name| if has_calls { "in" } else { name });
    let headings =
        Vec::from_iter([&*name].into_iter().chain(detail).chain(figures.iter().copied()));
    Matrix::new(&headings, detail.map(|_| 1))
}

/// The first cells of a row that has no detail.
fn plain(by: Grouping, name: &str) -> Vec<String> {
    [name.to_owned()].into_iter().chain(by.detail_name().map(|_| String::new())).collect()
}

/// The first cells of each row, with the lines of its tree. An only child is not indented further,
/// or deep stacks would leave no room for names.
fn names<'a>(
    by: Grouping,
    shape: Shape,
    rows: impl Iterator<Item = &'a Heading>,
) -> Vec<Vec<String>> {
    let rows = Vec::from_iter(rows);
    let mut children = vec![Vec::new(); rows.len()];
    rows.iter()
        .zip(0..)
        .for_each(|(row, it)| row.parent.into_iter().for_each(|up| children[up].push(it)));
    let mut indents = Vec::<String>::new();
    let cells = |(place, row): (usize, &&Heading)| {
        let (marker, below) = match row.parent.map(|it| &children[it][..]) {
            None => ("", ""),
            Some([_]) => (if shape == Shape::BottomUp { "‹ " } else { "› " }, ""),
            Some([.., last]) if *last == place => ("└ ", "  "),
            Some(_) => ("├ ", "│ "),
        };
        let indent = row.parent.map(|it| indents[it].clone()).unwrap_or_default();
        indents.push(format!("{indent}{below}"));
        let detail = shortened(row.detail.as_deref().unwrap_or_default(), LONGEST_DETAIL);
        let name = format!("{indent}{marker}{}", row.name);
        [name].into_iter().chain(by.detail_name().map(|_| detail)).collect()
    };
    rows.iter().enumerate().map(cells).collect()
}

/// Each heading as JSON, with the names that lead to it.
fn places<'a>(rows: impl Iterator<Item = &'a Heading>) -> impl Iterator<Item = Value> {
    rows.scan(Vec::new(), |path, heading| {
        path.truncate(heading.depth);
        path.push(&*heading.name);
        let mut row = json!(heading);
        row["path"] = json!(path);
        Some(row)
    })
}
