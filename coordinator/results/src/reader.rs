//! Opens a finished result.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use arrow_array::RecordBatch;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::Text;
use crate::manifest::{Manifest, State};
use crate::render::distinct;
use crate::tables::{CPU_CLOCK, EventRow, OFF_CPU, RUN_QUEUE, RecordingRow, RegionRow, Table};

pub struct ResultFolder {
    path: PathBuf,
    pub manifest: Manifest,
}

impl ResultFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let manifest = Manifest::read(path)?;
        let (shown, id) = (path.display(), &manifest.recording);
        match manifest.state {
            State::Finished if !manifest.finalized => {
                bail!("{shown} has no tables yet; make them with `fleetprof finalize {shown}`")
            }
            State::Finished => Ok(Self { path: path.to_owned(), manifest }),
            State::Cancelled => bail!("{shown} has no tables, because its recording was cancelled"),
            State::Failed => {
                bail!(
                    "{shown} has no tables, because its recording failed: {}",
                    manifest.error.unwrap_or_default()
                )
            }
            _ => bail!(
                "{shown} has no tables, because its recording has not finished; `fleetprof status {id}` \
                 shows it, and `fleetprof fetch {id}` waits for it and makes a copy"
            ),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A table's Parquet files, in order.
    pub fn files<T: Table>(&self) -> Result<Vec<PathBuf>> {
        files(&self.path.join(T::NAME))
    }

    /// The one row of `recordings`.
    pub fn recording(&self) -> Result<RecordingRow> {
        self.rows()?.pop().context("the recordings table is empty")
    }

    /// A whole table, in memory.
    pub fn rows<T: Table>(&self) -> Result<Vec<T>> {
        read_table(&self.path)
    }

    /// A result may be older than the table.
    pub fn has<T: Table>(&self) -> bool {
        self.path.join(T::NAME).exists()
    }

    /// As [`Self::rows`], for a table that the result may be older than.
    pub fn rows_if_any<T: Table>(&self) -> Result<Vec<T>> {
        if self.has::<T>() { self.rows() } else { Ok(Vec::new()) }
    }

    /// Those that some node did sample.
    pub fn sampled_events(&self) -> Result<Vec<EventRow>> {
        let mut rows = self.rows_if_any::<EventRow>()?;
        rows.retain(|row| row.is_sampled() && row.is_measured());
        Ok(rows)
    }

    /// Those of `fleetprof mark`, each with its time.
    pub fn marks(&self) -> Result<Vec<(Text, i64)>> {
        let mut marks = Vec::new();
        self.each_row(&["kind", "name", "start_ns"], |row: RegionRow| {
            marks.extend((&*row.kind == "mark").then_some((row.name, row.start_ns)));
        })?;
        Ok(marks)
    }

    /// What an analysis can rank by, `cpu-clock` first. It is never empty.
    pub fn rankable_events(&self) -> Result<Vec<Text>> {
        let rows = self.rows_if_any::<EventRow>()?;
        let mut events =
            distinct(rows.iter().filter(|row| row.is_sampled()).map(|row| &*row.event));
        events.sort_by_key(|event| *event != CPU_CLOCK);
        if events.contains(&OFF_CPU) && !events.contains(&RUN_QUEUE) {
            events.push(RUN_QUEUE);
        }
        events.extend(events.is_empty().then_some(CPU_CLOCK));
        Ok(events.into_iter().map(Text::from).collect())
    }

    /// As [`Self::rows`], with the other columns left at their defaults.
    pub fn some_columns<T: Table>(&self, columns: &[&str]) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each_row(columns, |row| rows.push(row))?;
        Ok(rows)
    }

    /// As [`Self::some_columns`], for a table that may not fit in memory.
    pub fn each_row<T: Table>(&self, columns: &[&str], mut visit: impl FnMut(T)) -> Result<()> {
        self.scan::<T>(columns, |batch| {
            T::from_batch(batch).map(|rows| rows.into_iter().for_each(&mut visit))
        })
    }

    pub fn has_raw_log(&self) -> bool {
        crate::layout::log_path(&self.path).exists() && !self.manifest.raw_log_is_unwanted()
    }

    /// Streams some columns of a table.
    pub fn scan<T: Table>(
        &self,
        columns: &[&str],
        visit: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<()> {
        scan(&self.path.join(T::NAME), Some(columns), visit)
    }
}

pub(crate) fn read_table<T: Table>(result: &Path) -> Result<Vec<T>> {
    let mut rows = Vec::new();
    scan(&result.join(T::NAME), None, |batch| T::from_batch(batch).map(|more| rows.extend(more)))?;
    Ok(rows)
}

pub(crate) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        entries.filter(|path| path.extension().is_some_and(|end| end == "parquet")).collect();
    if files.is_empty() {
        bail!(
            "{} has no readable Parquet file; copy the whole result folder again",
            folder.display()
        );
    }
    files.sort();
    Ok(files)
}

pub(crate) fn scan(
    folder: &Path,
    columns: Option<&[&str]>,
    mut visit: impl FnMut(&RecordBatch) -> Result<()>,
) -> Result<()> {
    for path in files(folder)? {
        let mut read = || -> Result<()> {
            let mut builder =
                ParquetRecordBatchReaderBuilder::try_new(File::open(&path)?)?.with_batch_size(8192);
            if let Some(columns) = columns {
                let mask =
                    ProjectionMask::columns(builder.parquet_schema(), columns.iter().copied());
                builder = builder.with_projection(mask);
            }
            builder.build()?.try_for_each(|batch| visit(&batch?))
        };
        read().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(())
}
