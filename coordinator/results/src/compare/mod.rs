//! Says which member of a fleet differs, where and when. `docs/compare.md` has the method.
//!
//! One pass over the samples adds up each member's time under each function. If any member is then
//! suspect, a second pass reads its stacks and times, to name one cause.

mod blocked;
mod cohorts;
mod counters;
mod detail;
mod explain;
mod functions;
mod judge;
mod ledger;
mod members;
mod notes;
mod screen;
mod source;
mod statistics;
#[cfg(test)]
mod tests;
mod text;
pub mod waiting;
mod when;
mod words;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

pub use members::By;
pub(crate) use statistics::Z_95;

use crate::samples::{Filter, Pattern, Samples};
use crate::{ResultFolder, Text};
use functions::Functions;
use members::Roster;
use waiting::Runtime;

#[derive(Clone, Debug)]
pub struct Options {
    /// By default ranks, if there are several.
    pub by: Option<By>,
    pub groups: Groups,
    pub filter: Filter,
    /// Functions to count as waiting, with those of the known runtimes.
    pub waiting: Vec<Pattern>,
    /// The least excess that matters, as a share of a member's usual CPU time.
    pub min_effect: f64,
    /// The same, as a share of the function's own usual time. By default it is higher in a short run.
    pub min_change: Option<f64>,
}

/// Members are compared only within their group.
#[derive(Clone, Debug, Default)]
pub enum Groups {
    /// By the label `role`, if it differs.
    #[default]
    Usual,
    None,
    /// By a label, `process` or `cpu_model`.
    By(String),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            by: None,
            groups: Groups::Usual,
            filter: Filter::default(),
            waiting: Vec::new(),
            min_effect: 0.02,
            min_change: None,
        }
    }
}

/// The options ask for what the result does not have.
#[derive(Debug)]
pub struct Unfit(pub String);

impl std::fmt::Display for Unfit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unfit {}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub recording: String,
    pub start_ns: i64,
    pub verdict: String,
    pub status: Status,
    pub by: By,
    pub grouped_by: Option<String>,
    /// Worst first.
    pub outliers: Vec<Outlier>,
    pub counter_outliers: Vec<CounterOutlier>,
    pub members: Vec<MemberTimes>,
    pub notes: Vec<String>,
    /// The least excess that could have been a finding.
    pub least_ns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Balanced,
    Outliers,
    /// None does more than most, but some do much less.
    Uneven,
    /// There are too few members or samples.
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A function that the others hardly run.
    Extra,
    /// More time in a function that they all run.
    More,
    /// More time in everything alike.
    Slower,
    /// More time off the CPU.
    Blocked,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Identity {
    /// A node's name, or a rank.
    pub member: Text,
    pub node: Text,
    pub rank: Option<i64>,
    pub group: Option<Text>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outlier {
    #[serde(flatten)]
    pub who: Identity,
    pub kind: Kind,
    /// Null where no function explains it.
    pub function: Option<Text>,
    pub module: Option<Text>,
    /// `member_ns` less `median_ns`, which is the fleet's.
    pub excess_ns: i64,
    /// The 95% confidence interval of the excess.
    pub ci_low_ns: i64,
    pub ci_high_ns: i64,
    pub member_ns: i64,
    pub median_ns: i64,
    /// `cpu-clock`, `off-cpu` or `run-queue`; null if time off the CPU was inferred.
    pub event: Option<&'static str>,
    pub start_ns: i64,
    pub end_ns: i64,
    pub throughout: bool,
    /// Innermost first, on the stack that has the most of the excess.
    pub callers: Vec<Text>,
    /// The innermost function of most of the excess, if that is another.
    pub leaf: Option<Text>,
    /// How much longer than this member the median of the others spun in a runtime.
    pub others_wait_ns: i64,
    pub sentence: String,
    /// In equal steps through the time compared.
    #[serde(skip)]
    excess_by_time: Vec<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CounterOutlier {
    #[serde(flatten)]
    pub who: Identity,
    /// A ratio such as `instructions per cycle`, or a counted event.
    pub metric: Text,
    pub value: f64,
    pub median: f64,
    pub sentence: String,
}

/// Over the time in which it was compared, which is none if it was left out.
#[derive(Clone, Debug, Default, Serialize)]
pub struct MemberTimes {
    #[serde(flatten)]
    pub who: Identity,
    pub compared_ns: i64,
    pub samples: i64,
    pub work_ns: i64,
    /// On a CPU, in a runtime.
    pub wait_ns: i64,
    pub wait_ns_by_runtime: BTreeMap<Runtime, i64>,
    /// Outside the runtimes. Both are 0 without `--collect waits`.
    pub blocked_ns: i64,
    pub queued_ns: i64,
}

impl Comparison {
    pub fn of(result: &ResultFolder, options: &Options) -> Result<Self> {
        let samples = Samples::new(result, options.filter.clone())?;
        let mut roster = Roster::read(&samples, options)?;
        let failed = roster.end_the_failed(&samples)?;
        let functions = Functions::new(samples.stacks()?, &options.waiting, roster.hides_kernel);
        let source = source::Table::new(&samples, &roster);
        let mut judgement = judge::all(&source, &roster.members, &functions, options)?;
        let counter_outliers = counters::outliers(result, &roster, &judgement.cohorts)?;
        let start_ns = result.recording()?.start_ns;
        for outlier in &mut judgement.outliers {
            outlier.sentence = words::finding(&[outlier], start_ns);
        }
        let (status, mut verdict) =
            words::verdict(&judgement, &counter_outliers, roster.by, start_ns);
        verdict.extend(words::failures(&failed));
        Ok(Self {
            recording: result.manifest.recording.clone(),
            start_ns,
            verdict,
            status,
            by: roster.by,
            notes: notes::all(&samples, &roster, &judgement, options)?,
            grouped_by: roster.grouped_by,
            least_ns: judgement.least_ns as i64,
            outliers: judgement.outliers,
            counter_outliers,
            members: judgement.members,
        })
    }

    /// Whether a result has enough members for a comparison to be worth its cost.
    pub fn is_possible(result: &ResultFolder) -> Result<bool> {
        let samples = Samples::new(result, Filter::default())?;
        Ok(Roster::read(&samples, &Options::default())?.members.len() > 1)
    }
}
