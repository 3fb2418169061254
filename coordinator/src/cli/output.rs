//! Data goes to stdout; progress and warnings go to stderr.

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result};
use fleetprof_results::render;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use serde::Serialize;

use super::args::Format;
use super::terminal;

/// A terminal that has hung up must not stop a result from being finished.
pub fn say(line: impl AsRef<str>) {
    let _ = io::stderr().write_all(format!("{}\n", line.as_ref()).as_bytes());
}

/// CSV and JSON keep a profiled program's names exact, but a terminal must not obey them.
pub fn emit(data: &str) -> Result<()> {
    let harmless = || Vec::from_iter(data.split('\n').map(render::printable)).join("\n");
    let data = if io::stdout().is_terminal() { &harmless() } else { data };
    stream(io::stdout().lock(), "stdout", |out| Ok(out.write_all(data.as_bytes())?))
}

/// A reader that has had enough, such as `head`, is no error.
pub fn stream(
    to: impl Write,
    name: &str,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, Watched { to, failure: None });
    let produced = produce(&mut out).and_then(|()| Ok(out.flush()?));
    match out.into_parts().0.failure {
        Some(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Some(error) => Err(error).with_context(|| format!("cannot write to {name}")),
        None => produced,
    }
}

/// Keeps a failure to write, which the encoders above it would wrap in errors of their own.
struct Watched<W> {
    to: W,
    failure: Option<io::Error>,
}

impl<W> Watched<W> {
    fn keep(&mut self, error: io::Error) -> io::Error {
        self.failure.insert(error).kind().into()
    }
}

impl<W: Write> Write for Watched<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.to.write_all(bytes).map(|()| bytes.len()).map_err(|error| self.keep(error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush().map_err(|error| self.keep(error))
    }
}

#[derive(clap::Args)]
pub struct Width {
    /// Fit tables into so many columns, at least 40 [default: the terminal's, or $COLUMNS]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(40..))]
    width: Option<u16>,
}

impl Width {
    pub fn of_stdout(&self) -> Option<usize> {
        let of_variable = || std::env::var("COLUMNS").ok()?.parse().ok().filter(|it| *it > 1);
        self.width
            .map(usize::from)
            .or_else(|| terminal::width(std::io::stdout()))
            .or_else(of_variable)
    }
}

/// One row of a listing. JSON has all its fields.
pub trait Row: Serialize {
    const CSV_COLUMNS: &[&str];
    const HEADINGS: &[&str];

    /// `None` is shown as a dash.
    fn cells(&self) -> Vec<Option<String>>;
}

pub fn render<R: Row>(rows: &[R], format: Format) -> Result<String> {
    match format {
        Format::Json => render::json(&rows),
        Format::Csv => render::csv(R::CSV_COLUMNS, rows),
        Format::Table => {
            let cells = |row: &R| {
                row.cells().into_iter().map(|cell| cell.unwrap_or_else(|| "-".into())).collect()
            };
            Ok(render::table(R::HEADINGS, rows.iter().map(cells)))
        }
    }
}

pub fn clock_bound(error_ns: Option<i64>) -> Option<String> {
    error_ns.map(|bound| format!("±{}", render::duration(bound)))
}

/// Local time, with the date unless it is today's.
pub fn local_time(epoch_ns: i64) -> String {
    let time = Timestamp::from_nanosecond(epoch_ns.into())
        .unwrap_or_default()
        .to_zoned(TimeZone::system());
    let form =
        if time.date() == Zoned::now().date() { "%H:%M:%S%.3f" } else { "%Y-%m-%d %H:%M:%S%.3f" };
    time.strftime(form).to_string()
}
