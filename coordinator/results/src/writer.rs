//! Writes one table. A Parquet file is unreadable until closed, and one stray file breaks a glob,
//! so each is written under `raw/` and moved into place whole.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::WriterProperties;

use crate::layout::raw_folder;
use crate::tables::Table;

const BUFFERED_ROWS: usize = 4096;

/// Bounds the writer's memory, and the work left at the stop.
const ROW_GROUP_ROWS: usize = 512 * 1024;
const ROW_GROUP_BYTES: usize = 32 << 20;

pub struct TableWriter<T> {
    recording: String,
    rows: Vec<T>,
    writer: ArrowWriter<File>,
    staged: PathBuf,
    folder: PathBuf,
}

impl<T: Table> TableWriter<T> {
    pub fn create(result: &Path, recording: &str) -> Result<Self> {
        let staged = raw_folder(result).join(format!("{}.staged", T::NAME));
        let file =
            File::create(&staged).with_context(|| format!("cannot create {}", staged.display()))?;
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .set_column_dictionary_enabled("time_ns".into(), false)
            .set_column_encoding("time_ns".into(), Encoding::DELTA_BINARY_PACKED)
            .build();
        let options =
            ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        let writer =
            ArrowWriter::try_new_with_options(file, batch::<T>(recording, &[])?.schema(), options)?;
        Ok(Self {
            recording: recording.to_owned(),
            rows: Vec::new(),
            writer,
            staged,
            folder: result.join(T::NAME),
        })
    }

    pub fn write_all(result: &Path, recording: &str, rows: Vec<T>) -> Result<()> {
        Self { rows, ..Self::create(result, recording)? }.publish()
    }

    pub fn push(&mut self, row: T) -> Result<()> {
        self.rows.push(row);
        if self.rows.len() >= BUFFERED_ROWS {
            self.flush().with_context(|| format!("cannot write {}", self.staged.display()))?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.writer.write(&batch(&self.recording, &self.rows)?)?;
        self.rows.clear();
        Ok(())
    }

    /// Closes the file and puts it in the table's folder, in place of any earlier one.
    pub fn publish(mut self) -> Result<()> {
        let mut publish = || -> Result<()> {
            self.flush()?;
            self.writer.finish()?;
            self.writer.inner().sync_data()?;
            fs::create_dir_all(&self.folder)?;
            Ok(fs::rename(&self.staged, self.folder.join("part-0.parquet"))?)
        };
        publish().with_context(|| format!("cannot write {}", self.folder.display()))
    }
}

fn batch<T: Table>(recording: &str, rows: &[T]) -> Result<RecordBatch> {
    let recording: ArrayRef = Arc::new(StringArray::new_repeated(recording, rows.len()));
    let columns = [("recording", recording, false)].into_iter().chain(T::to_columns(rows));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reader::read_table;
    use crate::tables::{NodeRow, StackRow};

    #[test]
    fn rows_of_every_column_type_read_back() {
        let result = tempfile::tempdir().unwrap();
        fs::create_dir(raw_folder(result.path())).unwrap();
        let nodes = vec![
            NodeRow::default(),
            NodeRow {
                reason: Some("it's \"late\"".into()),
                labels: [("rack".into(), "007".into())].into(),
                kernel_visible: Some(false),
                clock_offset_ns: Some(i64::MIN),
                warnings: vec!["a".into(), "b".into()],
                ..NodeRow::default()
            },
        ];
        TableWriter::write_all(result.path(), "r", nodes.clone()).unwrap();
        assert_eq!(read_table::<NodeRow>(result.path()).unwrap(), nodes);

        let stack =
            |stack_id| StackRow { stack_id, frame_ids: vec![stack_id, 2], ..StackRow::default() };
        let stacks: Vec<_> = (0..BUFFERED_ROWS as i64 + 1).map(stack).collect();
        let mut writer = TableWriter::create(result.path(), "r").unwrap();
        stacks.iter().for_each(|row| writer.push(row.clone()).unwrap());
        assert!(!result.path().join("stacks").exists());
        writer.publish().unwrap();
        assert_eq!(read_table::<StackRow>(result.path()).unwrap(), stacks);
    }
}
