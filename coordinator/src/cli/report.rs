//! `report`.

use anyhow::Result;
use fleetprof_results::manifest::Manifest;
use fleetprof_results::report::Report;
use fleetprof_results::{ResultFolder, render};
use fleetprof_shared::problem::Problem;

use super::args::{Format, ReportArgs};
use super::output::emit;
use super::terminal;
use crate::local::nearby::{as_abandoned, was_killed};
use crate::local::result_folder::newest;
use crate::server::require_finished;

const TABLE_FUNCTIONS: usize = 20;

pub fn run(args: &ReportArgs) -> Result<()> {
    let path = args.result.clone().or_else(newest);
    let path = path.ok_or_else(|| {
        Problem::usage("there is no fleetprof-NNN folder here; name a result folder")
    })?;
    if was_killed(&path) {
        require_finished(&as_abandoned(Manifest::read(&path)?))?;
    }
    let result = ResultFolder::open(&path).map_err(|error| Problem::usage(format!("{error:#}")))?;
    let mut report = Report::of(&result)?;
    if args.format != Format::Table {
        report.functions.truncate(args.top.unwrap_or(usize::MAX));
    }
    emit(&match args.format {
        Format::Table => {
            report.to_text(args.top.unwrap_or(TABLE_FUNCTIONS), terminal::width(std::io::stdout()))
        }
        Format::Json => render::json(&report)?,
        Format::Csv => report.to_csv()?,
    })
}
