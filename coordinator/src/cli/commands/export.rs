//! `export`: writes a result in the format of another tool.

use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use fleetprof_analysis::model::samples::{Field, SampleFilter, Samples};
use fleetprof_analysis::render::export::{self, EventTotal, MAX_FIREFOX_SAMPLES};
use fleetprof_core::problem::Problem;
use fleetprof_core::text::{distinct, format_thousands, printable};
use fleetprof_results::ResultFolder;
use fleetprof_results::plan::Plan;
use fleetprof_results::tables::{self, SampleRow, Table};
use itertools::Itertools;

use crate::cli::common::{
    FilterArgs, OutputFile, bail_usage, one_of, open_result, sampled_event, stream, usage, warn,
};

#[derive(Args)]
pub struct ExportArgs {
    /// A result folder, or for duckdb any number [default: the newest fleetprof-NNN here]
    #[arg(value_name = "RESULT")]
    results: Vec<PathBuf>,
    /// The format to write
    #[arg(long, value_enum, value_name = "FORMAT")]
    to: ExportFormat,
    /// Write or replace this file, atomically [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Only this event, such as off-cpu [default: all, or for folded and firefox, cpu-clock]
    #[arg(long)]
    event: Option<String>,
    /// For csv and arrow, the table [default: samples]
    #[arg(long, value_parser = PossibleValuesParser::new(tables::NAMES))]
    table: Option<String>,
    /// For folded, add a root frame to each stack for each of these fields
    #[arg(long, value_parser = one_of(ROOT_FRAMES), value_name = "LIST", value_delimiter = ',')]
    by: Vec<Field>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ExportFormat {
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

const ROOT_FRAMES: [(&str, Field, &str); 5] = [
    ("node", Field::Node, ""),
    ("rank", Field::Rank, ""),
    ("pod", Field::Pod, ""),
    ("process", Field::Process, ""),
    ("thread", Field::Thread, ""),
];

impl ExportArgs {
    fn check(&self) -> Result<(), Problem> {
        use ExportFormat::{Arrow, Csv, Duckdb, Firefox, Folded, Pprof};
        let is_terminal = self.file().is_none() && std::io::stdout().is_terminal();
        Err(Problem::usage(match self.to {
            to if to != Duckdb && self.results.len() > 1 => {
                "only --to duckdb takes several results; export them one at a time"
            }
            to if ![Csv, Arrow].contains(&to) && self.table.is_some() => {
                "--table is for --to csv and --to arrow; leave it out"
            }
            to if to != Folded && !self.by.is_empty() => "--by is for --to folded; leave it out",
            Duckdb if self.filter.frames.interpreter_frames => {
                "the view `stacks` has the interpreter's frames, as unfolded_functions; leave \
                 --interpreter-frames out"
            }
            Pprof | Firefox | Arrow if is_terminal => {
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

    fn open(&self) -> Result<Vec<ResultFolder>> {
        let named = self.results.iter().map(Some).chain(self.results.is_empty().then_some(None));
        let (mut results, mut ids) = (Vec::new(), HashSet::new());
        for result in named.map(open_result) {
            let result = result?;
            let (id, shown) = (&result.manifest.recording, result.path().to_string_lossy());
            let message =
                format!("{shown} is recording {id} again, which would count twice; leave it out");
            ensure!(ids.insert(id.clone()), Problem::usage(printable(&message)));
            if self.to == ExportFormat::Duckdb {
                export::sql_folder(result.path()).map_err(|error| usage!("{error}"))?;
            }
            results.push(result);
        }
        Ok(results)
    }

    fn select<'a>(&self, result: &'a ResultFolder) -> Result<Samples<'a>> {
        // A stack dump's events together are each thread's whole time.
        let is_dump = Plan::of(&result.manifest).collection.is_stack_dump();
        let takes_one_event =
            self.to == ExportFormat::Firefox || (self.to == ExportFormat::Folded && !is_dump);
        let event = || sampled_event(self.event.as_deref(), result);
        let event = (takes_one_event || self.event.is_some()).then(event).transpose()?;
        let filter = SampleFilter { event, ..self.filter.to_filter(result)? };
        let table = self.table();
        let is_samples = table == SampleRow::NAME;
        if !is_samples && (!filter.keeps_whole_nodes() || filter.event.is_some()) {
            bail_usage!(
                "the filters choose samples, and only those of nodes apply to {table}; leave the \
                 others out"
            );
        }
        if !is_samples && !result.has_table(table) {
            bail_usage!("the result has no {table} table; `fleetprof finalize` adds it");
        }
        Samples::new(result, filter)
    }
}

pub fn run(args: &ExportArgs) -> Result<()> {
    args.check()?;
    let file = args.file().map(|path| OutputFile::check(path)).transpose()?;
    let results = args.open()?;
    let selections: Vec<_> = results.iter().map(|result| args.select(result)).try_collect()?;
    let (samples, table) = (&selections[0], args.table());
    let has_samples = table == SampleRow::NAME && args.to != ExportFormat::Duckdb;
    let totals = if has_samples { checked_totals(samples, args.to)? } else { Vec::new() };
    let roots = distinct(args.by.iter().copied());
    let write = |out: &mut dyn Write| match args.to {
        ExportFormat::Folded => export::write_folded(samples, &roots, out),
        ExportFormat::Pprof => export::write_pprof(samples, &totals, out),
        ExportFormat::Firefox => export::write_firefox(samples, totals.first(), out),
        ExportFormat::Csv => export::write_csv(samples, table, out),
        ExportFormat::Arrow => export::write_arrow(samples, table, out),
        ExportFormat::Duckdb => export::write_duckdb(&selections, out),
    };
    match file {
        Some(file) => file.stream(write),
        None => stream(std::io::stdout().lock(), "stdout", write),
    }
}

fn checked_totals(samples: &Samples, to: ExportFormat) -> Result<Vec<EventTotal>> {
    let totals = export::event_totals(samples)?;
    let count: i64 = totals.iter().map(|total| total.sum.samples).sum();
    if count == 0 {
        warn("the export has no samples; `fleetprof report` shows what the result has");
    }
    if to == ExportFormat::Firefox && count > MAX_FIREFOX_SAMPLES {
        let [count, max] = [count, MAX_FIREFOX_SAMPLES].map(format_thousands);
        bail_usage!(
            "{count} samples are too many for a browser; choose at most {max} with --nodes or --time, or use --to pprof"
        );
    }
    Ok(totals)
}
