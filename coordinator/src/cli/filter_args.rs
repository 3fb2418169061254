//! Which samples of a result an analysis is about.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use clap::Args;
use fleetprof_results::render::{abridged, duration, printable};
use fleetprof_results::samples::{Filter, Pattern, SourceLine};
use fleetprof_results::tables::NodeRow;
use fleetprof_results::{ResultFolder, Text};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::nanos;
use rustc_hash::FxHashSet;

use super::selection_args::SelectionArgs;
use super::units;
use crate::fleet::choose;

/// Each can be repeated, and then any may match.
#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only this time, from the start or between marks: 10s..20s, 1m.., warm..done
    #[arg(long, alias = "window", value_name = "FROM..TO")]
    time: Vec<String>,
    /// Only these ranks: 3 or 0-7,12
    #[arg(long, alias = "ranks", value_name = "LIST", value_delimiter = ',', value_parser = numbers)]
    rank: Vec<RangeInclusive<i64>>,
    /// Only pods whose NAMESPACE/NAME matches: 'prod/api-*'
    #[arg(long, value_name = "GLOB")]
    pod: Vec<Pattern>,
    /// Only processes of this name, as the kernel cuts it to 15 bytes
    #[arg(long, value_name = "GLOB")]
    process: Vec<Pattern>,
    /// Only these process IDs: 4242 or 4242,4250-4260
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = numbers)]
    pid: Vec<RangeInclusive<i64>>,
    /// Only threads of this name
    #[arg(long, value_name = "GLOB")]
    thread: Vec<Pattern>,
    /// Only these thread IDs
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = numbers)]
    tid: Vec<RangeInclusive<i64>>,
    /// Only samples in the code of this binary: 'libc.so*', '[kernel]'
    #[arg(long, value_name = "GLOB")]
    module: Vec<Pattern>,
    /// Only samples in this function, or in what it calls
    #[arg(long, value_name = "GLOB")]
    function: Vec<Pattern>,
    /// Only samples at this place, or in what it calls: solver.c, solver.c:42, solver.c:40-55
    #[arg(long, value_name = "FILE:LINE")]
    line: Vec<SourceLine>,
    #[command(flatten)]
    selection: SelectionArgs,
}

impl FilterArgs {
    /// It keeps every event.
    pub fn to_filter(&self, result: &ResultFolder) -> Result<Filter> {
        let spans: Result<_> = self.time.iter().map(|text| span(text, result)).collect();
        Ok(Filter {
            nodes: self.nodes(result)?,
            time: Some(spans?).filter(|_| !self.time.is_empty()),
            event: None,
            ranks: self.rank.clone(),
            pids: self.pid.clone(),
            tids: self.tid.clone(),
            pods: self.pod.clone(),
            processes: self.process.clone(),
            threads: self.thread.clone(),
            modules: self.module.clone(),
            functions: self.function.clone(),
            lines: self.line.clone(),
        })
    }

    fn nodes(&self, result: &ResultFolder) -> Result<Option<FxHashSet<Text>>> {
        let selection = self.selection.to_selection()?;
        if selection.names.is_empty() && selection.labels.is_empty() && selection.exclude.is_empty()
        {
            return Ok(None);
        }
        let rows = result.some_columns::<NodeRow>(&["node", "labels"])?;
        let known = rows.iter().filter_map(|row| Some((row.node.parse().ok()?, row)));
        let known = BTreeMap::<NodeName, _>::from_iter(known);
        let names = Vec::from_iter(rows.iter().map(|row| &row.node));
        let choice = format!("the result has {}", printable(&abridged(&names, 8)));
        let chosen = choose(&selection, &known, |row| &row.labels, &choice)?;
        if chosen.is_empty() {
            let labels =
                rows.iter().flat_map(|row| &row.labels).map(|(k, v)| (format!("{k}={v}"), ()));
            let labels = Vec::from_iter(BTreeMap::from_iter(labels).into_keys());
            let labels = if labels.is_empty() { "no labels".into() } else { abridged(&labels, 8) };
            let message =
                format!("the selection leaves no node; {choice}, with {}", printable(&labels));
            return Err(Problem::usage(message).into());
        }
        Ok(Some(chosen.into_iter().map(|name| name.as_str().into()).collect()))
    }
}

/// The event that `--event` names, or else the first that the result sampled.
pub fn sampled_event(named: Option<&str>, result: &ResultFolder) -> Result<Text> {
    let events = result.rankable_events()?;
    match named {
        None => Ok(events[0].clone()),
        Some(event) if events.contains(&event.into()) => Ok(event.into()),
        Some(event) => Err(Problem::usage(format!(
            "the recording did not sample {event:?}; give --event one of these: {}",
            printable(&events.join(", "))
        ))
        .into()),
    }
}

fn numbers(text: &str) -> Result<RangeInclusive<i64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let [first, last] = [first, last].map(|it| it.trim().parse::<u32>().ok().map(i64::from));
    let range = first.zip(last).map(|(first, last)| first..=last);
    range.filter(|it| !it.is_empty()).ok_or("write numbers and rising ranges, as in 3 or 0-7,12")
}

fn span(text: &str, result: &ResultFolder) -> Result<Range<i64>> {
    let refuse = |why: String| Problem::usage(format!("--time {text:?}: {why}"));
    let (from, to) = text
        .split_once("..")
        .filter(|(_, to)| !to.starts_with('.'))
        .ok_or_else(|| refuse("write FROM..TO, such as 10s..20s; either may be left out".into()))?;
    let recording = result.recording()?;
    // A mark that was made several times means the first one from `after` on.
    let edge = |text: &str, after: i64| -> Result<Option<i64>> {
        let why_no_duration = match units::duration(text) {
            _ if text.trim().is_empty() => return Ok(None),
            Ok(offset) => return Ok(Some(recording.start_ns + nanos(offset))),
            Err(why) => why,
        };
        let marks = result.marks()?;
        let named = marks.iter().filter(|(name, _)| **name == *text).map(|it| it.1);
        let names = Vec::from_iter(marks.iter().map(|it| &it.0));
        let or_mark = (!names.is_empty())
            .then(|| format!(", or a mark: {}", printable(&abridged(&names, 8))));
        let time = named.min_by_key(|time| (*time < after, *time));
        Ok(Some(time.ok_or_else(|| refuse(why_no_duration + &or_mark.unwrap_or_default()))?))
    };
    let from = edge(from, recording.start_ns)?.unwrap_or(recording.start_ns);
    let to = edge(to, from + 1)?.unwrap_or(recording.end_ns);
    if from >= recording.end_ns {
        let length = duration(recording.end_ns - recording.start_ns);
        return Err(refuse(format!(
            "the recording lasted only {length}; times count from its start"
        ))
        .into());
    }
    if to <= from {
        return Err(refuse("it must end after it begins, as in 10s..20s".into()).into());
    }
    Ok(from..to)
}
