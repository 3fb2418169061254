//! The rows of a table that the filter keeps, as Arrow batches.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, StringArray};
use arrow_schema::{Schema, SchemaRef};
use arrow_select::filter::filter_record_batch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rustc_hash::FxHashMap;

use crate::reader::{files, scan};
use crate::samples::{Field, NULL, Samples};
use crate::tables::{SampleRow, StackRow, Table};

pub struct Rows<'a> {
    samples: &'a Samples<'a>,
    table: &'a str,
    pub schema: SchemaRef,
}

impl<'a> Rows<'a> {
    pub fn open(samples: &'a Samples<'a>, table: &'a str) -> Result<Self> {
        let first = files(&samples.result.path().join(table))?.swap_remove(0);
        let read = || anyhow::Ok(ParquetRecordBatchReaderBuilder::try_new(File::open(&first)?)?);
        let stored = read().with_context(|| format!("cannot read {}", first.display()))?;
        // A later version may have written columns of `samples` that this one cannot scan.
        let is_read =
            |name: &str| table != SampleRow::NAME || name == "recording" || field(name).is_some();
        let columns = stored.schema().fields().iter().filter(|column| is_read(column.name()));
        Ok(Self { samples, table, schema: Arc::new(Schema::new(Vec::from_iter(columns.cloned()))) })
    }

    pub fn each(&self, mut visit: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        if self.table == SampleRow::NAME {
            return self.each_of_samples(visit);
        }
        let folder = self.samples.result.path().join(self.table);
        scan(&folder, None, |batch| visit(&self.of_chosen_nodes(batch)?))
    }

    /// A row with no node, such as a mark, belongs to all of them.
    fn of_chosen_nodes(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let Some(nodes) = batch.column_by_name("node").and_then(|it| it.as_string_opt::<i32>())
        else {
            return Ok(batch.clone());
        };
        let kept =
            nodes.iter().map(|node| node.is_none_or(|it| self.samples.filter.keeps_node(it)));
        Ok(filter_record_batch(batch, &BooleanArray::from(Vec::from_iter(kept)))?)
    }

    fn each_of_samples(&self, mut visit: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        let stack_ids = stack_ids(self.samples)?;
        let fields = Vec::from_iter(self.schema.fields().iter().map(|it| field(it.name())));
        let recording = &self.samples.result.manifest.recording;
        self.samples.each(&Vec::from_iter(fields.iter().flatten().copied()), |batch| {
            let column = |field: &Option<Field>| -> ArrayRef {
                match *field {
                    None => Arc::new(StringArray::new_repeated(recording, batch.rows())),
                    Some(Field::Stack) => {
                        let ids = batch[Field::Stack].iter().map(|it| stack_ids[*it as usize]);
                        Arc::new(Int64Array::from_iter_values(ids))
                    }
                    Some(field) if field.is_text() => Arc::new(self.texts(field, &batch[field])),
                    Some(field) => {
                        let numbers = batch[field].iter().map(|it| (*it != NULL).then_some(*it));
                        Arc::new(Int64Array::from_iter(numbers))
                    }
                }
            };
            if batch.rows() == 0 {
                return Ok(());
            }
            visit(&RecordBatch::try_new(self.schema.clone(), fields.iter().map(column).collect())?)
        })
    }

    fn texts(&self, field: Field, numbers: &[i64]) -> StringArray {
        let (mut known, mut texts) = (FxHashMap::default(), StringBuilder::new());
        for run in numbers.chunk_by(i64::eq) {
            match known.entry(run[0]).or_insert_with(|| self.samples.spell(field, run[0])) {
                Some(text) => texts.append_value_n(text, run.len()),
                None => texts.append_nulls(run.len()),
            }
        }
        texts.finish()
    }
}

fn field(column: &str) -> Option<Field> {
    Field::ALL.iter().copied().find(|field| field.column() == column)
}

/// By the place that a batch has for each.
pub fn stack_ids(samples: &Samples) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    samples.result.each_row(&["stack_id"], |row: StackRow| ids.push(row.stack_id))?;
    Ok(ids)
}
