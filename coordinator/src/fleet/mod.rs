//! Which nodes belong to the fleet, and which are connected.

pub mod hostlist;
mod link;
mod selection;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::files::{read_if_present, write_private};
use fleetprof_shared::messages::{AgentHello, NodeFacts};
use fleetprof_shared::names::{Labels, NodeName};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use serde::{Deserialize, Serialize};

pub use link::NodeLink;

use crate::api::Selection;

/// What is remembered of a node while it is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownNode {
    key: Digest,
    pub labels: Labels,
    pub allows_launch: bool,
    pub facts: NodeFacts,
}

pub enum Presence {
    Online(NodeLink),
    Offline,
    Unknown,
}

#[derive(Default)]
pub struct Fleet {
    known: Mutex<BTreeMap<NodeName, KnownNode>>,
    links: Mutex<HashMap<NodeName, NodeLink>>,
    /// The file, and what it holds. An embedded coordinator has none.
    saved: Option<Mutex<(PathBuf, Vec<u8>)>>,
}

impl Fleet {
    pub fn open(path: PathBuf) -> Result<Self> {
        let bytes = read_if_present(&path)?.unwrap_or_else(|| b"{}".to_vec());
        let known = serde_json::from_slice(&bytes).with_context(|| {
            format!("{} is damaged; restore it, or delete it to forget all nodes", path.display())
        })?;
        Ok(Self {
            known: Mutex::new(known),
            links: Mutex::default(),
            saved: Some(Mutex::new((path, bytes))),
        })
    }

    /// Binds the name to the key, if it is free. Blocks on the disk.
    pub fn admit(&self, hello: &AgentHello, key: Digest) -> Result<()> {
        let AgentHello { name, labels, allows_launch, facts, .. } = hello.clone();
        let mut known = lock(&self.known);
        ensure!(
            known.get(&name).is_none_or(|node| node.key == key),
            Problem::usage(format!(
                "the name {name} belongs to an agent with another key; give this one another --name, \
                 or free the name with `fleetprof nodes forget {name}`"
            ))
        );
        let node = KnownNode { key, labels, allows_launch, facts };
        let changed = known.insert(name, node.clone()) != Some(node);
        drop(known);
        if changed { self.save() } else { Ok(()) }
    }

    /// Blocks on the disk.
    pub fn forget(&self, name: &NodeName) -> Result<()> {
        let mut known = lock(&self.known);
        if known.remove(name).is_none() {
            return Err(selection::unknown_nodes(&[name], &known).into());
        }
        drop(known);
        self.save()
    }

    /// Joins that wait here together are covered by the first one's write.
    fn save(&self) -> Result<()> {
        let Some(saved) = &self.saved else { return Ok(()) };
        let (path, written) = &mut *lock(saved);
        let bytes = serde_json::to_vec_pretty(&*lock(&self.known))?;
        if bytes != *written {
            write_private(path, &bytes)?;
            *written = bytes;
        }
        Ok(())
    }

    pub fn connect(&self, link: NodeLink) {
        if let Some(earlier) = lock(&self.links).insert(link.hello.name.clone(), link) {
            earlier.close("another agent connected with this node's key");
        }
    }

    pub fn disconnect(&self, link: &NodeLink) {
        let mut links = lock(&self.links);
        if links.get(&link.hello.name) == Some(link) {
            links.remove(&link.hello.name);
        }
    }

    pub fn presence(&self, name: &NodeName) -> Presence {
        if !lock(&self.known).contains_key(name) {
            return Presence::Unknown;
        }
        lock(&self.links).get(name).cloned().map_or(Presence::Offline, Presence::Online)
    }

    pub fn describe_members(&self) -> String {
        selection::members(&lock(&self.known))
    }

    pub fn online(&self) -> usize {
        lock(&self.links).len()
    }

    pub fn select(&self, selection: &Selection) -> Result<Vec<(NodeName, KnownNode)>, Problem> {
        selection::select(selection, &lock(&self.known))
    }
}
