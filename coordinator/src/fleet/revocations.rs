//! `revoked.json`: the nodes that may not join, by name and by key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::files::{read_if_present, write_private};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;

#[derive(Default)]
pub struct Revocations {
    keys: BTreeMap<NodeName, Digest>,
    path: Option<PathBuf>,
}

impl Revocations {
    pub fn open(path: PathBuf) -> Result<Self> {
        let keys = read_if_present(&path)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        let keys = keys.with_context(|| {
            format!("{} is damaged; restore it, or delete it to let those nodes in", path.display())
        })?;
        Ok(Self { keys: keys.unwrap_or_default(), path: Some(path) })
    }

    pub fn check(&self, name: &NodeName, key: Digest) -> Result<(), Problem> {
        match self.keys.iter().find(|revoked| revoked.0 == name || *revoked.1 == key) {
            Some((name, _)) => Err(Problem::usage(format!(
                "the node {name} has been revoked; an operator can let it in again with \
                 `fleetprof nodes forget {name}`"
            ))),
            None => Ok(()),
        }
    }

    pub fn names(&self) -> Vec<NodeName> {
        self.keys.keys().cloned().collect()
    }

    /// It holds from now on, even if it cannot be saved.
    pub fn add(&mut self, name: NodeName, key: Digest) -> Result<()> {
        self.keys.insert(name, key);
        self.save()
    }

    /// Returns whether there was one.
    pub fn lift(&mut self, name: &NodeName) -> Result<bool> {
        let Some(key) = self.keys.remove(name) else { return Ok(false) };
        self.save().map(|()| true).inspect_err(|_| _ = self.keys.insert(name.clone(), key))
    }

    pub fn save(&self) -> Result<()> {
        let write = |path: &PathBuf| write_private(path, &serde_json::to_vec_pretty(&self.keys)?);
        self.path.iter().try_for_each(write)
    }
}
