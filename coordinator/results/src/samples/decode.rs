//! Turns one row group of `samples` into batches. Text is read in dictionary form, so each distinct
//! name is looked at once.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};

use super::{Batch, Field, NULL, Samples};

/// A batch's columns stay in a core's own cache.
const BATCH_ROWS: usize = 8192;

/// The columns that every version has written.
const REQUIRED: [Field; 5] = [Field::Node, Field::Time, Field::Event, Field::Weight, Field::Stack];

pub struct Part {
    pub path: PathBuf,
    metadata: ArrowReaderMetadata,
    group: usize,
}

impl Part {
    pub fn all(files: &[PathBuf]) -> Result<Vec<Self>> {
        let mut parts = Vec::new();
        for path in files {
            let metadata =
                metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
            let part = |group| Self { path: path.clone(), metadata: metadata.clone(), group };
            parts.extend((0..metadata.metadata().num_row_groups()).map(part));
        }
        Ok(parts)
    }

    pub fn open<'a>(&self, samples: &'a Samples<'a>, fields: &[Field]) -> Result<Decoder<'a>> {
        let file = File::open(&self.path)?;
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone());
        let columns = fields.iter().map(|field| field.column());
        let mask = ProjectionMask::columns(builder.parquet_schema(), columns);
        let builder = builder.with_projection(mask).with_row_groups(vec![self.group]);
        let fields = fields.iter().map(|field| (*field, Dictionary::default())).collect();
        Ok(Decoder { samples, reader: builder.with_batch_size(BATCH_ROWS).build()?, fields })
    }
}

fn metadata(path: &PathBuf) -> Result<ArrowReaderMetadata> {
    let options = || ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let plain = ArrowReaderMetadata::load(&File::open(path)?, options())?;
    let has = |field: &Field| plain.schema().column_with_name(field.column()).is_some();
    ensure!(REQUIRED.iter().all(has), "its columns are not those of a samples table");
    let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    let fields = plain.schema().fields().iter().map(|field| match field.data_type() {
        DataType::Utf8 => Arc::new(field.as_ref().clone().with_data_type(dictionary.clone())),
        _ => field.clone(),
    });
    let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
    Ok(ArrowReaderMetadata::try_new(plain.metadata().clone(), options().with_schema(schema))?)
}

pub struct Decoder<'a> {
    samples: &'a Samples<'a>,
    reader: ParquetRecordBatchReader,
    fields: Vec<(Field, Dictionary)>,
}

/// The numbers for the texts of the last dictionary, which most batches share.
#[derive(Default)]
struct Dictionary {
    texts: Option<ArrayRef>,
    numbers: Vec<i64>,
}

impl Decoder<'_> {
    /// Returns false at the end.
    pub fn fill(&mut self, batch: &mut Batch) -> Result<bool> {
        let Some(read) = self.reader.next().transpose()? else { return Ok(false) };
        batch.rows = read.num_rows();
        for (field, dictionary) in &mut self.fields {
            let (name, column) = (field.column(), &mut batch[*field]);
            column.clear();
            let array = read.column_by_name(name).filter(|it| it.null_count() < it.len());
            let Some(array) = array else {
                ensure!(!REQUIRED.contains(field), "its {name} column has nulls");
                column.resize(read.num_rows(), NULL);
                continue;
            };
            let filled = match field.is_text() {
                true => dictionary.decode(array, *field, self.samples, column),
                false => array.as_primitive_opt::<Int64Type>().map(|it| column.extend(it.values())),
            };
            filled.with_context(|| format!("its {name} column has the wrong type"))?;
            if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
                ensure!(!REQUIRED.contains(field), "its {name} column has nulls");
                let rows = column.iter_mut().zip(nulls);
                rows.filter(|(_, is_valid)| !is_valid).for_each(|(value, _)| *value = NULL);
            }
            if *field == Field::Stack {
                self.samples.stacks()?.to_places(column)?;
            }
        }
        Ok(true)
    }
}

impl Dictionary {
    fn decode(
        &mut self,
        array: &ArrayRef,
        field: Field,
        samples: &Samples,
        column: &mut Vec<i64>,
    ) -> Option<()> {
        let array = array.as_dictionary_opt::<Int32Type>()?;
        let values = array.values();
        if !self.texts.as_ref().is_some_and(|last| last.to_data().ptr_eq(&values.to_data())) {
            let texts = values.as_string_opt::<i32>()?.iter().map(Option::unwrap_or_default);
            self.numbers = if field == Field::Node {
                texts.map(|node| samples.places.get(node).copied().unwrap_or(NULL)).collect()
            } else {
                let mut names = samples.names();
                texts.map(|text| names.number(text) as i64).collect()
            };
            self.texts = Some(values.clone());
        }
        let number = |key: &i32| self.numbers.get(*key as usize).copied().unwrap_or(NULL);
        column.extend(array.keys().values().iter().map(number));
        Some(())
    }
}
