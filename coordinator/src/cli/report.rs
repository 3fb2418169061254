//! `report`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetprof_results::breakdown::Breakdown;
use fleetprof_results::compare::{Comparison, Options};
use fleetprof_results::layout::logs_folder;
use fleetprof_results::manifest::Manifest;
use fleetprof_results::report::{FrameRates, HIDDEN_TOTALS, Inlined, Report, Section};
use fleetprof_results::samples::{Filter, Samples};
use fleetprof_results::{ResultFolder, render};
use fleetprof_shared::problem::Problem;

use super::args::Format;
use super::filter_args::sampled_event;
use super::output::{emit, say};
use super::report_args::{LayoutArgs, Part, ReportArgs, Rows};
use super::terminal;
use crate::local::nearby::{as_abandoned, was_killed};
use crate::local::result_folder::newest;
use crate::server::require_finished;

const SUMMARY_FUNCTIONS: usize = 10;

pub fn named_or_newest(named: Option<&PathBuf>) -> Result<PathBuf, Problem> {
    let path = named.cloned().or_else(newest);
    path.ok_or_else(|| {
        Problem::usage("there is no fleetprof-NNN folder here; name a result folder")
    })
}

/// For every analysis.
pub fn open_result(named: Option<&PathBuf>) -> Result<ResultFolder> {
    let path = named_or_newest(named)?;
    if was_killed(&path) {
        require_finished(&as_abandoned(Manifest::read(&path)?))?;
    }
    Ok(ResultFolder::open(&path).map_err(|error| Problem::usage(format!("{error:#}")))?)
}

/// What `record` and `finalize` end with. `said` has the warnings that need no repeating.
pub fn summarize(path: &Path, quiet: bool, said: &[String]) -> Result<()> {
    let logs = logs_folder(path);
    let output = logs.exists().then(|| format!(" (the command's output is in {})", logs.display()));
    let place = format!("Result: {}{}", path.display(), output.unwrap_or_default());
    if !Manifest::read(path)?.finalized {
        if !quiet {
            say(format!(
                "{place}\nIt has no tables yet; make them with `fleetprof finalize {}`.",
                path.display()
            ));
        }
        return Ok(());
    }
    let result = ResultFolder::open(path)?;
    if quiet {
        let news = Report::shortfalls(&result)?.into_iter().filter(|line| !said.contains(line));
        news.for_each(|line| say(format!("warning: {line}")));
    } else {
        let (report, width) =
            (Report::of(&result, Inlined::ToOuter)?, terminal::width(std::io::stderr()));
        say(format!("\n{}\n{place}", report.to_text(None, SUMMARY_FUNCTIONS, width)));
        if Comparison::is_possible(&result)? {
            // The recording is whole, so this must not change its exit status.
            let verdict = Comparison::of(&result, &Options::default())
                .map_or_else(|error| format!("No verdict: {error:#}"), |it| it.verdict);
            say(format!(
                "\n{}",
                render::wrapped(&verdict, width.unwrap_or(usize::MAX), "").trim_end()
            ));
        }
    }
    Ok(())
}

/// A default gives way to the other threshold, if only that one is given.
fn thresholds(args: &ReportArgs) -> Result<FrameRates, Problem> {
    let usual = FrameRates::default();
    match (args.slow_frames_threshold, args.fast_frames_threshold) {
        (Some(slow), Some(fast)) if slow > fast => Err(Problem::usage(format!(
            "--slow-frames-threshold {slow} is above --fast-frames-threshold {fast}; both are in \
             frames a second, so give the slow one the lower number"
        ))),
        (Some(slow), fast) => Ok(FrameRates { slow, fast: fast.unwrap_or(usual.fast.max(slow)) }),
        (None, Some(fast)) => Ok(FrameRates { slow: usual.slow.min(fast), fast }),
        (None, None) => Ok(usual),
    }
}

pub fn run(args: &ReportArgs) -> Result<()> {
    let thresholds = thresholds(args)?;
    let result = open_result(args.result.as_ref())?;
    let filter = args.filter.to_filter(&result)?;
    match (args.layout.by, args.layout.shapes_a_table()) {
        (Some(Rows::Region), true) => {
            let message = "--by region has no tree, event or share; leave those options out";
            Err(Problem::usage(message).into())
        }
        (None | Some(Rows::Region), false) => {
            whole_report(args, &Samples::new(&result, filter)?, thresholds)
        }
        _ => one_table(&args.layout, &result, filter),
    }
}

fn one_table(args: &LayoutArgs, result: &ResultFolder, filter: Filter) -> Result<()> {
    let event = Some(sampled_event(args.event.as_deref(), result)?);
    let samples = Samples::new(result, Filter { event, ..filter })?;
    let breakdown = Breakdown::of(&samples, args.to_layout())?;
    emit(&match args.format {
        Format::Table => {
            let width = args.width.of_stdout().unwrap_or(usize::MAX);
            let notes = render::noted(&Report::shortfalls(result)?, width);
            breakdown.to_text(width) + if notes.is_empty() { "" } else { "\n" } + &notes
        }
        Format::Json => render::json(&breakdown)?,
        Format::Csv => breakdown.to_csv()?,
    })
}

fn whole_report(args: &ReportArgs, samples: &Samples, thresholds: FrameRates) -> Result<()> {
    let (layout, format) = (args.layout.to_layout(), args.layout.format);
    let mut report = Report::of_samples(samples, layout.inlined, thresholds)?;
    if format != Format::Table {
        report.truncate(layout.top);
    }
    let only = args.layout.by.map(|_| Part::Regions).or(args.show).map(|part| match part {
        Part::Hotspots => Section::Hotspots,
        Part::Events => Section::Events,
        Part::Waits => Section::Waits,
        Part::Counts => Section::Counts,
        Part::Calls => Section::Calls,
        Part::Concurrency => Section::Concurrency,
        Part::Idle => Section::Idle,
        Part::Regions => Section::Regions,
    });
    if let Some(section) = only.filter(|only| !report.sections().contains(only)) {
        let is_sampled = matches!(section, Section::Hotspots | Section::Events | Section::Waits);
        if report.hides_totals && !is_sampled {
            return Err(Problem::usage(HIDDEN_TOTALS).into());
        }
        let name = |section: &Section| format!("{section:?}").to_lowercase();
        let had = Vec::from_iter(report.sections().iter().map(name)).join(", ");
        let lacking = match section {
            Section::Events => "sampled events".into(),
            Section::Regions => "regions (ITT's frames and tasks) that ended in a window".into(),
            _ => name(&section),
        };
        let message = format!("the recording has no {lacking}; --show one of these: {had}");
        return Err(Problem::usage(message).into());
    }
    emit(&match format {
        Format::Table => report.to_text(only, layout.top, args.layout.width.of_stdout()),
        Format::Json => render::json(&report)?,
        Format::Csv => report.to_csv(only)?,
    })
}
