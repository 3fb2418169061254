//! Names for frames. Each is also written to `raw/names`, a line of JSON apiece, so that a later
//! replay needs neither the nodes nor the cache.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_results::layout::raw_folder;
use fleetprof_shared::batch::{Content, FileOffset};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::files::read_if_present;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::BinaryCache;
use super::symbols::{Name, Symbols};

#[derive(Serialize, Deserialize)]
struct Line {
    binary: Digest,
    offset: FileOffset,
    name: Name,
}

struct Binary {
    /// Kept open, so that eviction from the cache cannot take it away.
    file: File,
    symbols: Option<Result<Symbols, String>>,
}

pub struct Names {
    cache: Arc<BinaryCache>,
    binaries: FxHashMap<Digest, Binary>,
    from_before: FxHashMap<(Digest, FileOffset), Name>,
    missed: FxHashSet<Digest>,
    journal: BufWriter<File>,
}

impl Names {
    pub fn open(result: &Path, cache: Arc<BinaryCache>) -> Result<Self> {
        let path = raw_folder(result).join("names");
        let bytes = read_if_present(&path)?.unwrap_or_default();
        // A line that a crash tore costs only the work of resolving it again.
        let lines =
            bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let from_before = lines.map(|line: Line| ((line.binary, line.offset), line.name)).collect();
        let opened = File::options().create(true).append(true).open(&path);
        let mut journal =
            BufWriter::new(opened.with_context(|| format!("cannot write {}", path.display()))?);
        if bytes.last().is_some_and(|last| *last != b'\n') {
            journal.write_all(b"\n")?;
        }
        Ok(Self {
            cache,
            binaries: FxHashMap::default(),
            from_before,
            missed: FxHashSet::default(),
            journal,
        })
    }

    pub fn hold(&mut self, content: Content) {
        if !self.binaries.contains_key(&content.digest)
            && let Some(file) = self.cache.open(content)
        {
            self.binaries.insert(content.digest, Binary { file, symbols: None });
        }
    }

    /// The inner error says why the binary has no names to give. The binary itself comes first, so
    /// that a later version can get more out of it.
    pub fn of(&mut self, content: Content, offset: FileOffset) -> Result<Result<Name, String>> {
        let before = self.from_before.get(&(content.digest, offset));
        let Some(binary) = self.binaries.get_mut(&content.digest) else {
            self.missed.extend(before.is_none().then_some(content.digest));
            return Ok(before
                .cloned()
                .ok_or_else(|| "it could not be fetched from the node".into()));
        };
        let read =
            || Symbols::read(&binary.file).map_err(|error| format!("it is damaged ({error})"));
        let name = match binary.symbols.get_or_insert_with(read) {
            Ok(symbols) => symbols.name(offset),
            Err(reason) => return Ok(Err(reason.clone())),
        };
        if before != Some(&name) {
            serde_json::to_writer(
                &mut self.journal,
                &Line { binary: content.digest, offset, name: name.clone() },
            )?;
            self.journal.write_all(b"\n")?;
        }
        Ok(Ok(name))
    }

    /// Whether frames went unnamed for lack of a binary that another node has since supplied.
    pub fn could_do_better(&self) -> bool {
        self.missed.iter().any(|digest| self.binaries.contains_key(digest))
    }

    pub fn close(self) -> Result<()> {
        Ok(self.journal.into_inner()?.sync_data()?)
    }
}
