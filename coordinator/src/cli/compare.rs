//! `compare`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use fleetprof_results::compare::{By, Comparison, Groups, Options, Unfit};
use fleetprof_results::render;
use fleetprof_results::samples::Pattern;
use fleetprof_shared::problem::Problem;

use super::args::Format;
use super::filter_args::FilterArgs;
use super::output::{Width, emit};
use super::report::open_result;
use super::units;

const TABLE_FINDINGS: usize = 20;

/// A sentence is hard to read on a longer line.
const WIDEST: usize = 100;

#[derive(Args)]
pub struct CompareArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    result: Option<PathBuf>,
    /// Show only the N worst findings [default: 20; all in JSON and CSV]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Exit with 1 if there is a finding; an inconclusive result still gives 0
    #[arg(long)]
    check: bool,
    /// How to print
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    width: Width,
    #[command(flatten)]
    options: CompareOptions,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Members {
    Node,
    Rank,
}

#[derive(Args)]
#[command(next_help_heading = "Comparison")]
pub struct CompareOptions {
    /// What to compare [default: ranks if there are several, otherwise nodes]
    #[arg(long, value_name = "WHAT", value_enum)]
    by: Option<Members>,
    /// Compare only members with the same value of this label, or the same `process` or
    /// `cpu_model` [default: the label `role`]
    #[arg(long, value_name = "LABEL")]
    group_by: Option<String>,
    /// Compare all members, even if their roles differ
    #[arg(long, conflicts_with = "group_by")]
    no_groups: bool,
    /// Count time in this function as waiting, like that in MPI; repeatable
    #[arg(long, value_name = "GLOB")]
    waiting: Vec<Pattern>,
    /// The least excess that matters, as a share of a member's CPU time [default: 2%]
    #[arg(long, value_name = "PERCENT", value_parser = units::percentage)]
    min_effect: Option<f64>,
    /// The least excess that matters, as a share of the function's usual time [default: 15%, or
    /// more for a brief function or run]
    #[arg(long, value_name = "PERCENT", value_parser = units::growth)]
    min_change: Option<f64>,
}

impl CompareOptions {
    /// It keeps every sample.
    pub fn to_options(&self) -> Options {
        let usual = Options::default();
        Options {
            by: self.by.map(|by| match by {
                Members::Node => By::Node,
                Members::Rank => By::Rank,
            }),
            groups: match &self.group_by {
                Some(label) => Groups::By(label.clone()),
                None if self.no_groups => Groups::None,
                None => Groups::Usual,
            },
            waiting: self.waiting.clone(),
            min_effect: self.min_effect.map_or(usual.min_effect, |percent| percent / 100.0),
            min_change: self.min_change.map(|percent| percent / 100.0),
            ..usual
        }
    }
}

/// Options that do not fit the result are a usage error.
pub fn as_usage(error: anyhow::Error) -> anyhow::Error {
    error.downcast().map_or_else(|error| error, |Unfit(why)| Problem::usage(why).into())
}

pub fn run(args: &CompareArgs) -> Result<u8> {
    let result = open_result(args.result.as_ref())?;
    let options = Options { filter: args.filter.to_filter(&result)?, ..args.options.to_options() };
    let mut comparison = Comparison::of(&result, &options).map_err(as_usage)?;
    let has_findings = !(comparison.outliers.is_empty() && comparison.counter_outliers.is_empty());
    if args.format != Format::Table {
        comparison.outliers.truncate(args.top.unwrap_or(usize::MAX));
    }
    emit(&match args.format {
        Format::Table => {
            let width = args.width.of_stdout().map_or(80, |width| width.min(WIDEST));
            comparison.to_text(args.top.unwrap_or(TABLE_FINDINGS), width)
        }
        Format::Json => render::json(&comparison)?,
        Format::Csv => comparison.to_csv()?,
    })?;
    Ok(u8::from(args.check && has_findings))
}
