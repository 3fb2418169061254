//! Names for frames. Each is also written to `raw/names`, a line of JSON apiece, so that a later
//! replay needs neither the nodes nor the cache.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_shared::batch::{Content, FileOffset};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::files::read_if_present;
use rustc_hash::FxHashMap;

use super::BinaryCache;
use super::symbols::{Name, Symbols};
use crate::raw_log::raw_folder;

enum Binary {
    /// Kept open, so that eviction from the cache cannot take it away.
    Held(File),
    Read(Result<Symbols, String>),
}

pub struct Names {
    cache: Arc<BinaryCache>,
    binaries: FxHashMap<Digest, Binary>,
    from_before: FxHashMap<(Digest, FileOffset), Name>,
    journal: BufWriter<File>,
}

impl Names {
    pub fn open(result: &Path, cache: Arc<BinaryCache>) -> Result<Self> {
        let path = raw_folder(result).join("names");
        let bytes = read_if_present(&path)?.unwrap_or_default();
        // A line that a crash tore costs only the work of resolving it again.
        let lines =
            bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let from_before = lines.map(|(digest, offset, name)| ((digest, offset), name)).collect();
        let opened = File::options().create(true).append(true).open(&path);
        let mut journal =
            BufWriter::new(opened.with_context(|| format!("cannot write {}", path.display()))?);
        if bytes.last().is_some_and(|last| *last != b'\n') {
            journal.write_all(b"\n")?;
        }
        Ok(Self { cache, binaries: FxHashMap::default(), from_before, journal })
    }

    pub fn hold(&mut self, content: Content) {
        if !self.binaries.contains_key(&content.digest)
            && let Some(file) = self.cache.open(content)
        {
            self.binaries.insert(content.digest, Binary::Held(file));
        }
    }

    /// The inner error says why the binary has no names to give.
    pub fn of(&mut self, content: Content, offset: FileOffset) -> Result<Result<Name, String>> {
        if let Some(name) = self.from_before.get(&(content.digest, offset)) {
            return Ok(Ok(name.clone()));
        }
        let Some(binary) = self.binaries.get_mut(&content.digest) else {
            return Ok(Err("it could not be fetched from the node".into()));
        };
        if let Binary::Held(file) = binary {
            *binary = Binary::Read(
                Symbols::read(file).map_err(|error| format!("it is damaged ({error})")),
            );
        }
        let name = match binary {
            Binary::Read(Ok(symbols)) => symbols.name(offset),
            Binary::Read(Err(reason)) => return Ok(Err(reason.clone())),
            Binary::Held(_) => unreachable!("it has just been read"),
        };
        serde_json::to_writer(&mut self.journal, &(content.digest, offset, &name))?;
        self.journal.write_all(b"\n")?;
        Ok(Ok(name))
    }

    pub fn close(self) -> Result<()> {
        Ok(self.journal.into_inner()?.sync_data()?)
    }
}
