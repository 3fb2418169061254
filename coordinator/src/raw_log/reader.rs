//! Reads a raw log, which may still be growing.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use fleetprof_shared::wire;

use super::{EMPTY_LENGTH, Header, MAGIC, NodeRecord, Record, log_path};

pub struct LogReader {
    file: File,
    position: u64,
}

impl LogReader {
    pub fn open(result: &Path) -> Result<Self> {
        let path = log_path(result);
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let reader = Self { file, position: EMPTY_LENGTH };
        let magic = reader.read(0, MAGIC.len())?.unwrap_or_default();
        if magic != MAGIC {
            let format = magic.strip_prefix(&MAGIC[..MAGIC.len() - 2]).map(String::from_utf8_lossy);
            let format = format.and_then(|format| format.trim().parse::<u32>().ok());
            bail!(match (path.display(), format) {
                (path, Some(format)) => format!(
                    "{path} is in format {format} and this fleetprof reads up to format 1; upgrade it"
                ),
                (path, None) => format!("{path} is not a raw log, or is damaged"),
            });
        }
        Ok(reader)
    }

    /// The end of the last record read.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn header(&mut self) -> Result<Header> {
        match self.next_before(u64::MAX)? {
            Some(Record::Header(header)) => Ok(*header),
            _ => bail!("the raw log has no header"),
        }
    }

    /// The next record, or `None` at `limit`, at the end, or at a record that a crash has torn.
    pub fn next_before(&mut self, limit: u64) -> Result<Option<Record>> {
        let Some(&[l0, l1, l2, l3, c0, c1, c2, c3]) = self.read(self.position, 8)?.as_deref()
        else {
            return Ok(None);
        };
        let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        let end = self.position + 8 + length as u64;
        if end > limit || length == 0 || length > 2 * wire::LIMIT {
            return Ok(None);
        }
        let is_whole =
            |body: &Vec<u8>| crc32fast::hash(body) == u32::from_le_bytes([c0, c1, c2, c3]);
        let Some(mut body) = self.read(self.position + 8, length)?.filter(is_whole) else {
            return Ok(None);
        };
        let tail = body
            .split_off(body.iter().position(|byte| *byte == b'\n').map_or(length, |end| end + 1));
        let mut record = serde_json::from_slice(&body)
            .context("the raw log has a record from a newer fleetprof")?;
        if let Record::Node(_, NodeRecord::Batch { bytes, .. }) = &mut record {
            *bytes = tail;
        }
        self.position = end;
        Ok(Some(record))
    }

    fn read(&self, offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; length];
        match self.file.read_exact_at(&mut bytes, offset) {
            Ok(()) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            Err(error) => Err(error).context("cannot read the raw log"),
        }
    }
}
