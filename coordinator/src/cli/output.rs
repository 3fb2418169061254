//! Data goes to stdout; progress and warnings go to stderr.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use fleetprof_results::render;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use serde::Serialize;

use super::args::Format;

/// A terminal that has hung up must not stop a result from being finished.
pub fn say(line: impl AsRef<str>) {
    let _ = std::io::stderr().write_all(format!("{}\n", line.as_ref()).as_bytes());
}

pub fn emit(data: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(data.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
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
