//! What the bucket has of one result. It is kept in the result's folder, and so goes with it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use fleetprof_shared::files::write_private;
use serde::{Deserialize, Serialize};

use crate::api::ResultFile;

const LEDGER: &str = ".published";

/// One version of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    size: u64,
    modified: SystemTime,
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self { size: metadata.len(), modified: metadata.modified().ok()? })
    }
}

impl From<&ResultFile> for Stamp {
    fn from(file: &ResultFile) -> Self {
        Self { size: file.size, modified: file.modified }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Ledger {
    url: String,
    /// By path in the result. A file is entered without a stamp before it is sent, so that the
    /// bucket never has one that is unknown here.
    pub objects: BTreeMap<String, Option<Stamp>>,
}

impl Ledger {
    /// One that is damaged, or is for another place, counts as empty: all is then sent again.
    pub fn read(result: &Path, url: &str) -> Self {
        let bytes = std::fs::read(result.join(LEDGER)).unwrap_or_default();
        let stored = serde_json::from_slice::<Self>(&bytes).ok().filter(|it| it.url == url);
        stored.unwrap_or_else(|| Self { url: url.to_owned(), objects: BTreeMap::new() })
    }

    pub fn write(&self, result: &Path) -> Result<()> {
        write_private(&result.join(LEDGER), &serde_json::to_vec(self)?)
    }

    /// The version that is known to have arrived.
    pub fn stamp(&self, path: &str) -> Option<Stamp> {
        *self.objects.get(path)?
    }
}
