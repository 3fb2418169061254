//! Printing. Data goes to stdout; progress and warnings go to stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;
use fleetprof_analysis::table;
use fleetprof_core::text;
use itertools::Itertools;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use serde::Serialize;

use super::terminal;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// Escapes all but newlines, since messages quote names from profiled programs and stored results.
fn escape_controls(text: &str) -> String {
    text.split('\n').map(text::printable).join("\n")
}

/// Prints a line on stderr. Errors are ignored, so that a hung-up terminal cannot fail a result.
pub fn say(line: impl AsRef<str>) {
    let _ = io::stderr().write_all((escape_controls(line.as_ref()) + "\n").as_bytes());
}

pub fn warn(message: impl Display) {
    say(format!("warning: {message}"));
}

pub fn note(message: impl Display) {
    say(format!("note: {message}"));
}

/// Writes data to stdout. Each format escapes its own names; a terminal gets a second pass.
pub fn emit(data: &str) -> Result<()> {
    let data = if io::stdout().is_terminal() { &escape_controls(data) } else { data };
    stream(io::stdout().lock(), "stdout", |out| Ok(out.write_all(data.as_bytes())?))
}

/// Buffers what `produce` writes. A broken pipe, as from `head`, is not an error.
pub fn stream(
    to: impl Write,
    name: &str,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out =
        BufWriter::with_capacity(1 << 16, ErrorKeepingWriter { inner: to, failure: None });
    let produced = produce(&mut out).and_then(|()| Ok(out.flush()?));
    match out.into_parts().0.failure {
        Some(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Some(error) => Err(error).with_context(|| format!("cannot write to {name}")),
        None => produced,
    }
}

/// Keeps the original write error, which the encoders above would wrap in errors of their own.
struct ErrorKeepingWriter<W> {
    inner: W,
    failure: Option<io::Error>,
}

impl<W> ErrorKeepingWriter<W> {
    fn keep(&mut self, error: io::Error) -> io::Error {
        self.failure.insert(error).kind().into()
    }
}

impl<W: Write> Write for ErrorKeepingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write_all(bytes).map(|()| bytes.len()).map_err(|error| self.keep(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().map_err(|error| self.keep(error))
    }
}

#[derive(clap::Args)]
pub struct WidthArg {
    /// Fit tables into N columns, at least 40 [default: the terminal's width, or $COLUMNS]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(40..))]
    width: Option<u16>,
}

impl WidthArg {
    pub fn for_stdout(&self) -> Option<usize> {
        let from_variable =
            || std::env::var("COLUMNS").ok()?.parse().ok().filter(|columns| *columns > 1);
        let given = self.width.map(usize::from);
        given.or_else(|| terminal::width(io::stdout())).or_else(from_variable)
    }
}

/// One row of a listing. JSON has all its fields, CSV has some, and a table has `cells`.
pub trait ListingRow: Serialize {
    /// The names of the CSV columns, separated by commas.
    const CSV_HEADER: &str;
    /// A leading `>` aligns the column to the right.
    const HEADINGS: &[&str];

    /// `None` is shown as a dash.
    fn cells(&self) -> Vec<Option<String>>;
}

pub fn render<R: ListingRow>(rows: &[R], format: Format) -> Result<String> {
    match format {
        Format::Json => table::json(&rows),
        Format::Csv => table::csv(&R::CSV_HEADER.split(',').collect_vec(), rows),
        Format::Table => {
            let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
            let cells = |row: &R| row.cells().into_iter().map(or_dash).collect();
            Ok(table::table(R::HEADINGS, rows.iter().map(cells)))
        }
    }
}

pub fn clock_bound(error_ns: Option<i64>) -> Option<String> {
    error_ns.map(|bound| format!("±{}", text::format_duration(bound)))
}

/// Local time, with the date unless it is today's.
pub fn local_time(epoch_ns: i64) -> String {
    let instant = Timestamp::from_nanosecond(epoch_ns.into()).unwrap_or_default();
    let time = instant.to_zoned(TimeZone::system());
    let format =
        if time.date() == Zoned::now().date() { "%H:%M:%S%.3f" } else { "%Y-%m-%d %H:%M:%S%.3f" };
    time.strftime(format).to_string()
}
