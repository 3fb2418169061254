//! `compare`: finds the nodes or ranks that differ from the others.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use fleetprof_analysis::detect::{Comparison, VerdictStatus};
use fleetprof_analysis::model::Profile;
use fleetprof_analysis::table;

use crate::cli::common::{
    CompareOptions, FilterArgs, Format, WidthArg, as_usage_error, emit, open_result,
};

const DEFAULT_TABLE_FINDINGS: usize = 20;

/// The exit statuses of `--check`. Usage errors have 2.
const EXIT_DIFFERENT: u8 = 1;
const EXIT_NOT_COMPARED: u8 = 3;

/// Findings are sentences, which are hard to read on longer lines.
const MAX_WIDTH: usize = 100;

#[derive(Args)]
pub struct CompareArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    result: Option<PathBuf>,
    /// Show only the N worst findings [default: 20; all in JSON and CSV]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Exit with 0 if all nodes or ranks were compared and are balanced, 1 if they differ or are
    /// stuck, and 3 if they could not be compared
    #[arg(long)]
    check: bool,
    /// The output format
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    width: WidthArg,
    #[command(flatten)]
    options: CompareOptions,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: &CompareArgs) -> Result<u8> {
    let result = open_result(args.result.as_ref())?;
    let profile = Profile::open(&result, args.filter.to_filter(&result)?)?;
    let mut comparison =
        Comparison::new(&profile, &args.options.to_options()).map_err(as_usage_error)?;
    if args.format != Format::Table {
        comparison.outliers.truncate(args.top.unwrap_or(usize::MAX));
    }
    emit(&match args.format {
        Format::Table => {
            let width = args.width.for_stdout().map_or(80, |width| width.min(MAX_WIDTH));
            comparison.to_text(args.top.unwrap_or(DEFAULT_TABLE_FINDINGS), width)
        }
        Format::Json => table::json(&comparison)?,
        Format::Csv => comparison.to_csv()?,
    })?;
    Ok(match comparison.status {
        VerdictStatus::Outliers | VerdictStatus::Uneven | VerdictStatus::Stuck if args.check => {
            EXIT_DIFFERENT
        }
        VerdictStatus::Inconclusive if args.check => EXIT_NOT_COMPARED,
        _ => 0,
    })
}
