//! A comparison for a terminal, and as CSV.

use std::collections::BTreeSet;

use anyhow::Result;

use super::statistics::median;
use super::{By, Comparison, Kind, MemberTimes, Outlier, Status, words};
use crate::matrix::rest_name;
use crate::render::{counted, csv, duration, fitted_table, noted, seconds, shortened, wrapped};

/// The findings that get their evidence spelled out.
const MOST_IN_FULL: usize = 3;

/// A larger fleet gets rows only for its outliers and its extremes.
const MOST_MEMBERS: usize = 16;

const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const TIMELINE_WIDTH: usize = 40;

type Column = (&'static str, fn(&MemberTimes) -> i64);

impl Comparison {
    pub fn to_text(&self, top: usize, width: usize) -> String {
        let mut parts = vec![wrapped(&self.verdict, width, "")];
        if self.outliers.len() > 1 {
            parts.push(self.findings(top, width));
        }
        parts.extend(
            self.outliers.iter().take(MOST_IN_FULL.min(top)).map(|it| self.evidence(it, width)),
        );
        let said = usize::from(self.outliers.is_empty());
        let counters = self.counter_outliers.iter().take(top).skip(said);
        parts.push(counters.map(|it| wrapped(&it.sentence, width, "  ")).collect());
        if self.members.iter().any(|it| it.compared_ns > 0) {
            parts.push(self.member_table(top, width));
        }
        let on_reach = (self.status == Status::Balanced).then(|| {
            format!(
                "an extra function of about {} or more would have been found",
                duration(self.least_ns)
            )
        });
        parts.push(noted(on_reach.as_slice(), width) + &noted(&self.notes, width));
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }

    /// A row for each outlier.
    pub fn to_csv(&self) -> Result<String> {
        let columns = [
            "member",
            "node",
            "rank",
            "group",
            "kind",
            "function",
            "module",
            "excess_ns",
            "ci_low_ns",
            "ci_high_ns",
            "member_ns",
            "median_ns",
            "event",
            "start_ns",
            "end_ns",
            "throughout",
        ];
        csv(&columns, &self.outliers)
    }

    fn findings(&self, top: usize, width: usize) -> String {
        let row = |it: &Outlier| {
            vec![
                it.who.member.to_string(),
                format!("{:?}", it.kind).to_lowercase(),
                it.function.as_deref().filter(|_| it.kind != Kind::Slower).unwrap_or("-").into(),
                duration(it.excess_ns),
                format!("{}..{}", duration(it.ci_low_ns), duration(it.ci_high_ns)),
                words::when(it, self.start_ns).replace("from ", "").replace(" to ", ".."),
            ]
        };
        let mut rows = Vec::from_iter(self.outliers.iter().take(top).map(row));
        let rest = self.outliers.len() - rows.len();
        rows.extend((rest > 0).then(|| vec![String::new(), String::new(), rest_name(rest)]));
        let headings = [self.by.noun(), "kind", "function", ">excess", ">95% interval", "when"];
        fitted_table(&headings, &rows, (2, &[4]), width)
    }

    fn evidence(&self, it: &Outlier, width: usize) -> String {
        let name = |name: &str| shortened(name, width.saturating_sub(16).max(16));
        let (own, usual) = (duration(it.member_ns), duration(it.median_ns));
        let function = it.function.as_deref().filter(|_| it.kind != Kind::Slower);
        let place = function
            .zip(it.module.as_deref())
            .map(|(function, module)| format!("{} ({module})", name(function)));
        let callers = Vec::from_iter(it.callers.iter().take(4).map(|it| name(it))).join(" < ");
        let runtimes = self
            .members
            .iter()
            .flat_map(|it| it.wait_ns_by_runtime.keys())
            .filter(|it| it.spans_members());
        let runtimes =
            Vec::from_iter(BTreeSet::from_iter(runtimes).into_iter().map(|it| it.name()))
                .join(" and ");
        let lines = [
            ("function", place),
            ("called from", (function.is_some() && !callers.is_empty()).then_some(callers)),
            ("mostly in", it.leaf.as_deref().filter(|_| function.is_some()).map(name)),
            (
                if it.kind == Kind::Blocked { "off CPU" } else { "CPU time" },
                it.event.map(|_| format!("{own}, against a median of {usual}")),
            ),
            (
                "the others",
                (it.others_wait_ns * 10 > it.excess_ns)
                    .then(|| format!("wait {} longer in {runtimes}", duration(it.others_wait_ns))),
            ),
            ("when", Some(timeline(&it.excess_by_time))),
        ];
        let lines = lines.into_iter().filter_map(|(label, text)| {
            let text = wrapped(&text?, width.saturating_sub(15), "")
                .trim_end()
                .replace('\n', &format!("\n{:15}", ""));
            Some(format!("  {label:<13}{text}\n"))
        });
        wrapped(&(words::names(&[&it.who]) + ":"), width, "") + &String::from_iter(lines)
    }

    fn member_table(&self, top: usize, width: usize) -> String {
        let compared = Vec::from_iter(self.members.iter().filter(|it| it.compared_ns > 0));
        let columns: [Column; 5] = [
            (">compared", |it| it.compared_ns),
            (">work", |it| it.work_ns),
            (">waiting", |it| it.wait_ns),
            (">blocked", |it| it.blocked_ns),
            (">run queue", |it| it.queued_ns),
        ];
        let columns = Vec::from_iter(
            columns.iter().filter(|it| compared.iter().any(|member| it.1(member) > 0)),
        );
        let labels = |it: Option<&MemberTimes>| {
            let node = (self.by == By::Rank).then(|| it.map_or("", |it| &it.who.node));
            let group = self
                .grouped_by
                .as_ref()
                .map(|_| it.and_then(|it| it.who.group.as_deref()).unwrap_or(""));
            Vec::from_iter(node.into_iter().chain(group).map(String::from))
        };
        let mut shown = compared.clone();
        if compared.len() > MOST_MEMBERS {
            let longest_ns = median(compared.iter().map(|it| it.compared_ns as f64));
            let by_rate = |it: &&&MemberTimes| {
                (it.work_ns as f64 / it.compared_ns as f64 * longest_ns) as i64
            };
            let extremes = compared
                .iter()
                .max_by_key(by_rate)
                .into_iter()
                .chain(compared.iter().min_by_key(by_rate));
            let named = Vec::from_iter(
                self.outliers
                    .iter()
                    .take(top.min(MOST_MEMBERS))
                    .map(|it| &it.who)
                    .chain(extremes.map(|it| &it.who)),
            );
            shown.retain(|it| named.contains(&&it.who));
            shown.sort_by_key(|it| -it.work_ns);
        }
        let row = |it: &&MemberTimes| {
            [
                vec![it.who.member.to_string()],
                labels(Some(it)),
                columns.iter().map(|column| seconds(column.1(it))).collect(),
            ]
            .concat()
        };
        let mut rows = Vec::from_iter(shown.iter().map(row));
        if shown.len() < compared.len() {
            let medians = columns.iter().map(|column| {
                seconds(median(compared.iter().map(|it| column.1(it) as f64)) as i64)
            });
            let name = format!("median of {}", counted(compared.len() as i64, self.by.noun()));
            rows.push([vec![name], labels(None), medians.collect()].concat());
        }
        let mut headings = vec![self.by.noun()];
        headings.extend(
            (self.by == By::Rank).then_some("node").into_iter().chain(self.grouped_by.as_deref()),
        );
        headings.extend(columns.iter().map(|it| it.0));
        fitted_table(&headings, &rows, (0, &[1]), width)
    }
}

/// The excess, from the first instant compared to the last.
fn timeline(excess: &[f64]) -> String {
    let sums = Vec::from_iter(
        excess.chunks(excess.len().div_ceil(TIMELINE_WIDTH)).map(|it| it.iter().sum::<f64>()),
    );
    let most = sums.iter().copied().fold(1.0, f64::max);
    sums.iter().map(|sum| BARS[(sum.max(0.0) / most * 8.0).round() as usize]).collect()
}
