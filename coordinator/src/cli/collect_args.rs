//! What `record` measures.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use fleetprof_shared::collection::{Collection, Collector, split_call_pattern};
use fleetprof_shared::event_syntax;
use fleetprof_shared::problem::Problem;

use super::units;
use crate::event_table;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Choice {
    /// CPU time, by call stack
    Hotspots,
    /// Blocked time by stack and kind, and time in the run queue
    Waits,
    /// How many threads ran at once, and what ran while cores were idle
    Concurrency,
    /// Cycles, instructions, uops, and cache and branch misses
    Uarch,
    /// Floating-point and vector work, by width
    Flops,
    /// No hotspots, for use with --count or --count-calls
    None,
}

#[derive(Args)]
#[command(next_help_heading = "What")]
pub struct EventArgs {
    /// Sample this event in place of CPU time, written as for perf: cycles:pp, r01c7,
    /// cpu/event=0xc7,umask=0x10/, sched:sched_switch, '{cycles,instructions}'; repeatable
    #[arg(short, long, value_name = "E", value_parser = event_list)]
    event: Vec<String>,
    /// Count this event, as perf stat does; written as for --event, and repeatable
    #[arg(long, value_name = "E", value_parser = event_list)]
    count: Vec<String>,
    /// Vendor names for events: a JSON file of Intel's or the kernel's, or a folder of them;
    /// repeatable
    #[arg(long, value_name = "PATH")]
    event_table: Vec<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "What")]
pub struct CollectArgs {
    /// What to collect, such as hotspots,waits [default: hotspots, unless --event is given]
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    collect: Vec<Choice>,
    #[command(flatten)]
    events: EventArgs,
    /// Sample each --event once in N occurrences, and not at a frequency
    #[arg(short = 'c', long, value_name = "N", requires = "event", value_parser = value_parser!(i64).range(1..))]
    period: Option<i64>,
    /// The time between readings of the counters, at least 10ms
    #[arg(long, value_name = "D", default_value = "1s", value_parser = interval)]
    count_interval: Duration,
    /// Launch the command once for each counted group, so that none is multiplexed
    #[arg(long)]
    pub multiple_runs: bool,
    /// With --collect waits, watch every wake-up on the node, so that run-queue time is whole;
    /// needs root, and slows other programs a little
    #[arg(long)]
    all_wakeups: bool,
    /// Count every call to the functions that match, as in 'solve_*', libc:malloc or
    /// ./plugin.so:run; needs root; repeatable
    #[arg(long, value_name = "[MODULE:]GLOB", value_parser = call_pattern)]
    count_calls: Vec<String>,
    /// The most functions that --count-calls may match, up to 250
    #[arg(long, value_name = "N", requires = "count_calls", default_value_t = Collection::default().most_functions)]
    #[arg(value_parser = value_parser!(u32).range(1..=MOST_FUNCTIONS))]
    max_functions: u32,
}

/// Each probe takes the kernel tens of milliseconds to set and remove.
const MOST_FUNCTIONS: i64 = 250;

fn event_list(list: &str) -> Result<String, String> {
    event_syntax::parse(list).map(|_| list.to_owned())
}

fn call_pattern(pattern: &str) -> Result<String, &'static str> {
    match split_call_pattern(pattern) {
        (Some(""), _) | (_, "") => Err("write GLOB or MODULE:GLOB, as in 'solve_*' or libc:malloc"),
        _ => Ok(pattern.to_owned()),
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(units::duration(text)?)
        .filter(|it| *it >= SHORTEST_INTERVAL)
        .ok_or("give 10ms or more".into())
}

impl EventArgs {
    /// With no collectors.
    pub fn to_collection(&self) -> Result<Collection, Problem> {
        let lists = self.event.iter().chain(&self.count);
        let specs =
            lists.flat_map(|list| event_syntax::parse(list).into_iter().flatten().flatten());
        let bare_terms = |terms: Vec<(String, Option<u64>)>| {
            terms.into_iter().filter(|it| it.1.is_none()).map(|it| it.0)
        };
        let names: Vec<_> =
            specs.flat_map(|spec| [spec.head].into_iter().chain(bare_terms(spec.terms))).collect();
        Ok(Collection {
            collectors: Vec::new(),
            sampled: self.event.clone(),
            counted: self.count.clone(),
            vendor_events: event_table::entries_like(&names, &self.event_table)
                .map_err(Problem::usage)?,
            ..Collection::default()
        })
    }
}

impl CollectArgs {
    pub fn to_collection(&self) -> Result<Collection, Problem> {
        let by_default =
            (self.collect.is_empty() && self.events.event.is_empty()).then_some(&Choice::Hotspots);
        let collector = |choice: &Choice| match choice {
            Choice::Hotspots => Some(Collector::Hotspots),
            Choice::Waits => Some(Collector::Waits),
            Choice::Concurrency => Some(Collector::Concurrency),
            Choice::Uarch => Some(Collector::Uarch),
            Choice::Flops => Some(Collector::Flops),
            Choice::None => None,
        };
        let all = Collection {
            collectors: self.collect.iter().chain(by_default).filter_map(collector).collect(),
            period: self.period.map(i64::unsigned_abs),
            interval: self.count_interval,
            calls: self.count_calls.clone(),
            most_functions: self.max_functions,
            multiple_runs: self.multiple_runs,
            all_wakeups: self.all_wakeups,
            ..self.events.to_collection()?
        };
        let counts =
            !all.counted.is_empty() || all.has(Collector::Uarch) || all.has(Collector::Flops);
        let faults = [
            (
                self.collect.contains(&Choice::None) && !all.collectors.is_empty(),
                "--collect has both none and a collector; drop one",
            ),
            (
                all.collectors.is_empty()
                    && all.sampled.is_empty()
                    && all.calls.is_empty()
                    && !counts,
                "there is nothing to measure; add --count or --count-calls, or drop --collect none",
            ),
            (
                all.all_wakeups && !all.has(Collector::Waits),
                "--all-wakeups is for waits; add --collect waits",
            ),
            (
                all.multiple_runs && all.has(Collector::Concurrency),
                "with --multiple-runs only the first run is followed, and the rest would pass for idle; record concurrency by itself",
            ),
            (
                all.multiple_runs && !counts,
                "--multiple-runs makes a run for each counted group; add --count, --collect uarch or --collect flops",
            ),
        ];
        match faults.into_iter().find(|(applies, _)| *applies) {
            Some((_, message)) => Err(Problem::usage(message)),
            None => Ok(all),
        }
    }
}
