//! `diff`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser};
use fleetprof_results::breakdown::{Diff, Scale};
use fleetprof_results::render;
use fleetprof_results::samples::{Filter, Samples};
use fleetprof_shared::problem::Problem;

use super::args::Format;
use super::compare::as_usage;
use super::filter_args::{FilterArgs, sampled_event};
use super::output::emit;
use super::report::{named_or_newest, open_result};
use super::report_args::{LayoutArgs, Rows};

#[derive(Args)]
pub struct DiffArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    #[arg(value_name = "BEFORE")]
    first: Option<PathBuf>,
    /// Another one [default: the same, for --before and --after]
    #[arg(value_name = "AFTER")]
    second: Option<PathBuf>,
    /// A filter for the first side alone: time=..30s, nodes=cn01, rank=0-3; repeatable
    #[arg(long, value_name = "FILTER=VALUE")]
    before: Vec<String>,
    /// The same for the second side
    #[arg(long, value_name = "FILTER=VALUE")]
    after: Vec<String>,
    /// Compare whole runs of the same work, and do not divide by the time that each covered
    #[arg(long)]
    totals: bool,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct OwnFilters {
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: &DiffArgs) -> Result<()> {
    if args.layout.by == Some(Rows::Region) {
        let message = "diff has no --by region; run `fleetprof report --by region` on each side";
        return Err(Problem::usage(message).into());
    }
    if args.second.is_none() && args.before.is_empty() && args.after.is_empty() {
        let message = "there is only one side; name two results, or choose two parts of one, as in \
                       --before time=..30s --after time=30s..";
        return Err(Problem::usage(message).into());
    }
    let first = named_or_newest(args.first.as_ref())?;
    let paths = [&first, args.second.as_ref().unwrap_or(&first)];
    let results = [open_result(Some(paths[0]))?, open_result(Some(paths[1]))?];
    let event = sampled_event(args.layout.event.as_deref(), &results[0])?;
    let own = [("--before", &args.before), ("--after", &args.after)];
    let side = |side: usize| {
        let result = &results[side];
        let filter = || {
            let event = Some(sampled_event(Some(&event), result)?);
            let own = own_filters(own[side].0, own[side].1)?.to_filter(result)?;
            anyhow::Ok(Filter { event, ..args.filter.to_filter(result)?.refined_by(own) })
        };
        let of_side = |error| Problem::usage(format!("{}: {error:#}", paths[side].display()));
        Samples::new(result, filter().map_err(of_side)?)
    };
    let scale = if args.totals { Scale::Totals } else { Scale::Rates };
    let diff =
        Diff::of([&side(0)?, &side(1)?], args.layout.to_layout(), scale).map_err(as_usage)?;
    let titles =
        [0, 1].map(|it| [&[paths[it].display().to_string()], &own[it].1[..]].concat().join(" "));
    emit(&match args.layout.format {
        Format::Table => diff
            .to_text([&titles[0], &titles[1]], args.layout.width.of_stdout().unwrap_or(usize::MAX)),
        Format::Json => render::json(&diff)?,
        Format::Csv => diff.to_csv()?,
    })
}

/// `KEY=VALUE` means what `--KEY VALUE` does.
fn own_filters(flag: &str, texts: &[String]) -> Result<FilterArgs, Problem> {
    let command = OwnFilters::command();
    let filters = || command.get_arguments().filter(|it| it.get_action().takes_values());
    let is_filter = |key| {
        let aliases = filters().flat_map(|it| it.get_all_aliases().unwrap_or_default());
        filters().filter_map(|it| it.get_long()).chain(aliases).any(|it| it == key)
    };
    if let Some(text) =
        texts.iter().find(|it| !it.split_once('=').is_some_and(|it| is_filter(it.0)))
    {
        let keys = Vec::from_iter(filters().filter_map(|it| it.get_long())).join(", ");
        return Err(Problem::usage(format!(
            "{flag} {text:?}: write FILTER=VALUE, such as time=..30s, with one of these: {keys}"
        )));
    }
    let parsed = OwnFilters::try_parse_from(texts.iter().map(|text| format!("--{text}")));
    parsed.map(|it| it.filter).map_err(|error| {
        let why = error.to_string();
        let why = why.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        Problem::usage(format!("{flag}: {}", render::printable(why)))
    })
}
