//! A table as an Arrow IPC stream, with the types and text that Parquet has.

use std::io::Write;

use anyhow::Result;
use arrow_ipc::writer::StreamWriter;

use super::rows::Rows;
use crate::samples::Samples;

pub fn write_arrow(samples: &Samples, table: &str, out: &mut dyn Write) -> Result<()> {
    let rows = Rows::open(samples, table)?;
    let mut stream = StreamWriter::try_new(out, &rows.schema)?;
    rows.each(|batch| Ok(stream.write(batch)?))?;
    Ok(stream.finish()?)
}
