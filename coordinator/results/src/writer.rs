//! Writes one table, encoding its row groups on all cores.
//!
//! A Parquet file is unreadable until closed, and one stray file breaks a glob, so each is written
//! under `raw/` and moved into place whole.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;

use crate::column::repeated;
use crate::layout::{create_file, create_folder, raw_folder};
use crate::tables::Table;

/// Bounds the writer's memory, and the work left at the stop.
pub(crate) const ROW_GROUP_ROWS: usize = 256 << 10;

/// An open file keeps the metadata of all its row groups in memory.
const GROUPS_PER_FILE: usize = 32;

/// Each encoder holds a row group, of about 25 MiB.
const MOST_ENCODERS: usize = 8;

/// Long C++ and Rust names overflow the default of 1 MiB, and are then written out in every row.
const DICTIONARY_BYTES: usize = 32 << 20;

/// Rows that become columns only on an encoder's thread.
pub(crate) trait RowGroup: Send + 'static {
    fn len(&self) -> usize;

    /// In the table's order, without `recording`. Text may be in dictionary form.
    fn each_column(self, write: &mut dyn FnMut(ArrayRef) -> Result<()>) -> Result<()>;
}

impl<T: Table> RowGroup for Vec<T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn each_column(self, write: &mut dyn FnMut(ArrayRef) -> Result<()>) -> Result<()> {
        T::to_columns(&self).into_iter().try_for_each(|(_, array, _)| write(array))
    }
}

pub struct TableWriter<T> {
    recording: String,
    schema: SchemaRef,
    rows: Vec<T>,
    file: SerializedFileWriter<File>,
    groups_in_file: usize,
    /// In the order that they belong in the file.
    encoding: VecDeque<JoinHandle<Result<Vec<ArrowColumnChunk>>>>,
    staged: StagedTable,
}

/// A table's files, not yet in its folder. Dropping it deletes them.
pub struct StagedTable {
    result: PathBuf,
    name: &'static str,
    files: usize,
}

impl<T: Table> TableWriter<T> {
    pub fn create(result: &Path, recording: &str) -> Result<Self> {
        let own = T::to_columns(&[]).into_iter();
        let own = own
            .map(|(name, array, nullable)| Field::new(name, array.data_type().clone(), nullable));
        let fields: Vec<_> =
            [Field::new("recording", DataType::Utf8, false)].into_iter().chain(own).collect();
        let schema = Arc::new(Schema::new(fields));
        let mut staged = StagedTable { result: result.to_owned(), name: T::NAME, files: 0 };
        Ok(Self {
            recording: recording.to_owned(),
            file: staged.begin_file(&schema)?,
            schema,
            rows: Vec::new(),
            groups_in_file: 0,
            encoding: VecDeque::new(),
            staged,
        })
    }

    pub fn stage_all(result: &Path, recording: &str, rows: Vec<T>) -> Result<StagedTable> {
        Self { rows, ..Self::create(result, recording)? }.close()
    }

    pub fn push(&mut self, row: T) -> Result<()> {
        self.rows.push(row);
        // Rows of this kind are large, since each has its own text.
        if self.rows.len() >= ROW_GROUP_ROWS / 16 {
            let rows = std::mem::take(&mut self.rows);
            self.write_group(rows)?;
        }
        Ok(())
    }

    pub(crate) fn write_group(&mut self, group: impl RowGroup) -> Result<()> {
        if group.len() == 0 {
            return Ok(());
        }
        self.start_encoding(group).with_context(|| self.staged.cannot_write())
    }

    fn start_encoding(&mut self, group: impl RowGroup) -> Result<()> {
        if self.groups_in_file == GROUPS_PER_FILE {
            self.finish_file()?;
            (self.file, self.groups_in_file) = (self.staged.begin_file(&self.schema)?, 0);
        }
        // One core is for the thread that fills the next group.
        let encoders =
            (thread::available_parallelism().map_or(1, usize::from) - 1).clamp(1, MOST_ENCODERS);
        self.append_encoded(encoders - 1)?;
        let factory = ArrowRowGroupWriterFactory::try_new(&self.file, self.schema.clone())?;
        let mut writers = factory.create_column_writers(self.groups_in_file)?.into_iter();
        self.groups_in_file += 1;
        let (schema, recording) = (self.schema.clone(), repeated(&self.recording, group.len()));
        let encode = move || {
            let (mut fields, mut chunks) = (schema.fields().iter(), Vec::new());
            let mut write = |array: ArrayRef| {
                let field = fields.next().context("it has too many columns")?;
                let field = Field::clone(field).with_data_type(array.data_type().clone());
                for (leaf, mut writer) in compute_leaves(&field, &array)?.iter().zip(&mut writers) {
                    writer.write(leaf)?;
                    chunks.push(writer.close()?);
                }
                Ok(())
            };
            write(recording)?;
            group.each_column(&mut write)?;
            Ok(chunks)
        };
        self.encoding.push_back(thread::Builder::new().name("encode".into()).spawn(encode)?);
        Ok(())
    }

    /// Appends the row groups that are ready, and waits until only `allowed` are not.
    fn append_encoded(&mut self, allowed: usize) -> Result<()> {
        loop {
            let must_wait = self.encoding.len() > allowed;
            let Some(job) = self.encoding.pop_front_if(|job| must_wait || job.is_finished()) else {
                return Ok(());
            };
            let chunks = job.join().map_err(|_| anyhow!("encoding it hit a bug"))??;
            let mut group = self.file.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close()?;
        }
    }

    fn finish_file(&mut self) -> Result<()> {
        self.append_encoded(0)?;
        self.file.finish()?;
        Ok(self.file.inner().sync_data()?)
    }

    pub fn close(mut self) -> Result<StagedTable> {
        let rows = std::mem::take(&mut self.rows);
        self.write_group(rows)?;
        self.finish_file().with_context(|| self.staged.cannot_write())?;
        Ok(self.staged)
    }
}

impl StagedTable {
    fn path_of(&self, file: usize) -> PathBuf {
        raw_folder(&self.result).join(format!("{}-{file}.staged", self.name))
    }

    fn cannot_write(&self) -> String {
        format!("cannot write the {} table in {}", self.name, self.result.display())
    }

    fn begin_file(&mut self, schema: &Schema) -> Result<SerializedFileWriter<File>> {
        let file = create_file(&self.path_of(self.files)).with_context(|| self.cannot_write())?;
        self.files += 1;
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_data_page_row_count_limit(ROW_GROUP_ROWS)
            .set_write_batch_size(8192)
            .set_statistics_enabled(EnabledStatistics::None);
        for column in ["time_ns", "stack_id", "weight"] {
            properties = properties
                .set_column_dictionary_enabled(column.into(), false)
                .set_column_encoding(column.into(), Encoding::DELTA_BINARY_PACKED);
        }
        // Readers can skip by these two. Every other column has all its values in each group.
        for column in ["recording", "time_ns"] {
            properties =
                properties.set_column_statistics_enabled(column.into(), EnabledStatistics::Chunk);
        }
        let schema = ArrowSchemaConverter::new().convert(schema)?.root_schema_ptr();
        Ok(SerializedFileWriter::new(file, schema, Arc::new(properties.build()))?)
    }

    /// Puts the files in the table's folder, in place of any earlier ones.
    pub fn publish(self) -> Result<()> {
        let folder = self.result.join(self.name);
        let part = |file: usize| folder.join(format!("part-{file:05}.parquet"));
        let publish = || {
            create_folder(&folder)?;
            (0..self.files).try_for_each(|file| fs::rename(self.path_of(file), part(file)))
        };
        publish().with_context(|| self.cannot_write())?;
        let _ = (self.files..).try_for_each(|file| fs::remove_file(part(file)));
        Ok(())
    }
}

impl Drop for StagedTable {
    fn drop(&mut self) {
        (0..self.files).for_each(|file| drop(fs::remove_file(self.path_of(file))));
    }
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
        TableWriter::stage_all(result.path(), "r", nodes.clone()).unwrap().publish().unwrap();
        assert_eq!(read_table::<NodeRow>(result.path()).unwrap(), nodes);
    }

    #[test]
    fn groups_stay_in_order_across_files_and_replace_a_longer_table() {
        let result = tempfile::tempdir().unwrap();
        fs::create_dir(raw_folder(result.path())).unwrap();
        let stack =
            |stack_id| StackRow { stack_id, frame_ids: vec![stack_id, 2], ..StackRow::default() };
        for (groups, files) in [(GROUPS_PER_FILE as i64 + 2, 2), (3, 1)] {
            let stacks: Vec<_> = (0..groups).map(stack).collect();
            let mut writer = TableWriter::<StackRow>::create(result.path(), "r").unwrap();
            stacks.iter().for_each(|row| writer.write_group(vec![row.clone()]).unwrap());
            writer.close().unwrap().publish().unwrap();
            assert_eq!(read_table::<StackRow>(result.path()).unwrap(), stacks);
            assert_eq!(fs::read_dir(result.path().join("stacks")).unwrap().count(), files);
        }
    }
}
