//! `export`.

use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use fleetprof_results::ResultFolder;
use fleetprof_results::export::{self, EventTotal, MOST_FIREFOX_SAMPLES};
use fleetprof_results::render::{distinct, grouped, printable};
use fleetprof_results::samples::{Field, Filter, Samples};
use fleetprof_results::tables::{self, SampleRow, Table};
use fleetprof_shared::problem::Problem;

use super::destination::Destination;
use super::filter_args::{FilterArgs, sampled_event};
use super::output::{say, stream};
use super::report::open_result;

#[derive(Args)]
pub struct ExportArgs {
    /// A result folder, or for duckdb any number [default: the newest fleetprof-NNN here]
    #[arg(value_name = "RESULT")]
    results: Vec<PathBuf>,
    /// The format to write
    #[arg(long, value_enum, value_name = "FORMAT")]
    to: Target,
    /// Write or replace this file, whole or not at all [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Only this event, such as off-cpu [default: all, or for folded and firefox, cpu-clock]
    #[arg(long)]
    event: Option<String>,
    /// For csv and arrow, the table [default: samples]
    #[arg(long, value_parser = PossibleValuesParser::new(tables::NAMES))]
    table: Option<String>,
    /// For folded, begin each stack with a frame for each of these
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    by: Vec<Root>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    /// A line for each stack, for flame graph tools
    Folded,
    /// For `go tool pprof`
    Pprof,
    /// For the Firefox Profiler
    Firefox,
    /// One table, for spreadsheets
    Csv,
    /// One table, as an Arrow IPC stream
    Arrow,
    /// SQL that defines a view of each table
    Duckdb,
}

#[derive(Clone, Copy, ValueEnum)]
enum Root {
    Node,
    Rank,
    Pod,
    Process,
    Thread,
}

impl ExportArgs {
    fn check(&self) -> Result<(), Problem> {
        use Target::{Arrow, Csv, Duckdb, Firefox, Folded, Pprof};
        let is_shown = self.file().is_none() && std::io::stdout().is_terminal();
        Err(Problem::usage(match self.to {
            to if to != Duckdb && self.results.len() > 1 => {
                "only --to duckdb takes several results; export them one at a time"
            }
            to if ![Csv, Arrow].contains(&to) && self.table.is_some() => {
                "--table is for --to csv and --to arrow; leave it out"
            }
            to if to != Folded && !self.by.is_empty() => "--by is for --to folded; leave it out",
            Pprof | Firefox | Arrow if is_shown => {
                "this format is not for a terminal; give -o FILE, or pipe it to its reader"
            }
            _ => return Ok(()),
        }))
    }

    fn file(&self) -> Option<&PathBuf> {
        self.output.as_ref().filter(|path| *path != "-")
    }

    fn table(&self) -> &str {
        self.table.as_deref().unwrap_or(SampleRow::NAME)
    }

    fn roots(&self) -> Vec<Field> {
        let field = |root: &Root| match root {
            Root::Node => Field::Node,
            Root::Rank => Field::Rank,
            Root::Pod => Field::Pod,
            Root::Process => Field::Process,
            Root::Thread => Field::Thread,
        };
        distinct(self.by.iter().map(field))
    }

    fn open(&self) -> Result<Vec<ResultFolder>> {
        let named = self.results.iter().map(Some).chain(self.results.is_empty().then_some(None));
        let (mut results, mut ids) = (Vec::new(), HashSet::new());
        for result in named.map(open_result) {
            let result = result?;
            let (id, shown) = (&result.manifest.recording, result.path().to_string_lossy());
            let twice =
                format!("{shown} is recording {id} again, which would count twice; leave it out");
            ensure!(ids.insert(id.clone()), Problem::usage(printable(&twice)));
            if self.to == Target::Duckdb {
                export::sql_folder(result.path())
                    .map_err(|error| Problem::usage(error.to_string()))?;
            }
            results.push(result);
        }
        Ok(results)
    }

    fn select<'a>(&self, result: &'a ResultFolder) -> Result<Samples<'a>> {
        let holds_one =
            self.event.is_some() || [Target::Folded, Target::Firefox].contains(&self.to);
        let event = holds_one.then(|| sampled_event(self.event.as_deref(), result)).transpose()?;
        let filter = Filter { event, ..self.filter.to_filter(result)? };
        let table = self.table();
        ensure!(
            table == SampleRow::NAME || (filter.keeps_whole_nodes() && filter.event.is_none()),
            Problem::usage(format!(
                "the filters choose samples, and only those of nodes apply to {table}; leave the others out"
            ))
        );
        ensure!(
            table == SampleRow::NAME || result.path().join(table).exists(),
            Problem::usage(format!(
                "the result has no {table} table; `fleetprof finalize` adds it"
            ))
        );
        Samples::new(result, filter)
    }
}

pub fn run(args: &ExportArgs) -> Result<()> {
    args.check()?;
    let file = args.file().map(|path| Destination::check(path)).transpose()?;
    let results = args.open()?;
    let all = results.iter().map(|result| args.select(result)).collect::<Result<Vec<_>>>()?;
    let (samples, table) = (&all[0], args.table());
    let has_samples = table == SampleRow::NAME && args.to != Target::Duckdb;
    let totals = if has_samples { checked_totals(samples, args.to)? } else { Vec::new() };
    let write = |out: &mut dyn Write| match args.to {
        Target::Folded => export::write_folded(samples, &args.roots(), out),
        Target::Pprof => export::write_pprof(samples, &totals, out),
        Target::Firefox => export::write_firefox(samples, totals.first(), out),
        Target::Csv => export::write_csv(samples, table, out),
        Target::Arrow => export::write_arrow(samples, table, out),
        Target::Duckdb => export::write_duckdb(&all, out),
    };
    match file {
        Some(file) => file.stream(write),
        None => stream(std::io::stdout().lock(), "stdout", write),
    }
}

fn checked_totals(samples: &Samples, to: Target) -> Result<Vec<EventTotal>> {
    let totals = export::event_totals(samples)?;
    let count: i64 = totals.iter().map(|total| total.sum.samples).sum();
    if count == 0 {
        say("warning: the export has no samples; `fleetprof report` shows what the result has");
    }
    ensure!(
        to != Target::Firefox || count <= MOST_FIREFOX_SAMPLES,
        Problem::usage(format!(
            "{} samples are too many for a browser; choose at most {} with --nodes or --time, or use --to pprof",
            grouped(count),
            grouped(MOST_FIREFOX_SAMPLES)
        ))
    );
    Ok(totals)
}
