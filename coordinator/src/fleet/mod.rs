//! Which nodes belong to the fleet, and which are connected.

mod departures;
pub mod hostlist;
mod link;
mod returns;
mod revocations;
mod selection;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::files::{read_if_present, write_private};
use fleetprof_shared::limits::NODES;
use fleetprof_shared::messages::{AgentHello, NodeFacts};
use fleetprof_shared::names::{Labels, NodeName};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::wall_clock_ns;
use serde::{Deserialize, Serialize};

use departures::Departures;
pub use departures::review_period;
pub use link::NodeLink;
use returns::Returns;
use revocations::Revocations;
pub use selection::{Selection, choose};

/// What is remembered of a node while it is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownNode {
    key: Digest,
    pub labels: Labels,
    pub allows_launch: bool,
    pub facts: NodeFacts,
}

/// An entry of `nodes.json`.
#[derive(Serialize, Deserialize)]
struct SavedNode {
    #[serde(flatten)]
    node: KnownNode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    departed_ns: Option<i64>,
}

pub enum Presence {
    Online(NodeLink),
    Offline,
    Unknown,
}

/// Its locks are taken in the order `saved`, `revocations`, `known`, `links`, `departures`.
#[derive(Default)]
pub struct Fleet {
    known: Mutex<BTreeMap<NodeName, KnownNode>>,
    links: Mutex<HashMap<NodeName, NodeLink>>,
    departures: Mutex<Departures>,
    revocations: Mutex<Revocations>,
    pub returns: Returns,
    /// In place of the default limit.
    most_nodes: Option<usize>,
    /// An embedded coordinator has none.
    saved: Option<Mutex<Saved>>,
    /// How many times a save has been asked for.
    saves_wanted: AtomicU64,
}

struct Saved {
    path: PathBuf,
    bytes: Vec<u8>,
    /// It has all that changed before so many saves were asked for.
    covers: u64,
}

impl Fleet {
    pub fn open(
        path: PathBuf,
        most_nodes: Option<usize>,
        reconnect_grace: Duration,
    ) -> Result<Self> {
        let bytes = read_if_present(&path)?.unwrap_or_else(|| b"{}".to_vec());
        let saved: BTreeMap<NodeName, SavedNode> =
            serde_json::from_slice(&bytes).with_context(|| {
                format!(
                    "{} is damaged; restore it, or delete it to forget all nodes",
                    path.display()
                )
            })?;
        let departed = saved.iter().filter_map(|(name, it)| Some((name.clone(), it.departed_ns?)));
        let present = saved.iter().filter(|(_, it)| it.departed_ns.is_none());
        Ok(Self {
            returns: Returns::expect(present.map(|(name, _)| name.clone()), reconnect_grace),
            departures: Mutex::new(Departures::restore(departed)),
            known: Mutex::new(saved.into_iter().map(|(name, it)| (name, it.node)).collect()),
            links: Mutex::default(),
            revocations: Revocations::open(path.with_file_name("revoked.json"))?.into(),
            most_nodes,
            saved: Some(Mutex::new(Saved { path, bytes, covers: 0 })),
            saves_wanted: AtomicU64::new(0),
        })
    }

    /// Binds the name to the key, if it is free. Blocks on the disk.
    pub fn admit(&self, hello: &AgentHello, key: Digest) -> Result<()> {
        let AgentHello { name, labels, allows_launch, facts, .. } = hello.clone();
        let revocations = lock(&self.revocations);
        revocations.check(&name, key)?;
        let (mut known, most) = (lock(&self.known), self.most_nodes.unwrap_or(NODES));
        ensure!(
            known.len() < most || known.contains_key(&name),
            "the fleet has {most} nodes, which is its limit; forget some with `fleetprof nodes forget`, \
             or give `serve` a higher --max-nodes"
        );
        ensure!(
            known.get(&name).is_none_or(|node| node.key == key),
            Problem::usage(format!(
                "the name {name} belongs to an agent with another key; give this one another --name, \
                 or free the name with `fleetprof nodes forget {name}`"
            ))
        );
        lock(&self.departures).admitted(&name, wall_clock_ns());
        let node = KnownNode { key, labels, allows_launch, facts };
        let changed = known.insert(name, node.clone()) != Some(node);
        drop((known, revocations));
        // On a full disk its samples must still come in. It is saved at the next review.
        if let Some(Err(error)) = changed.then(|| self.save()) {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }

    pub fn knows(&self, name: &NodeName, key: Digest) -> bool {
        lock(&self.known).get(name).is_some_and(|node| node.key == key)
    }

    /// Also lifts a revocation. Blocks on the disk.
    pub fn forget(&self, name: &NodeName) -> Result<()> {
        let was_revoked = lock(&self.revocations).lift(name)?;
        match self.remove(name) {
            Err(unknown) if !was_revoked => Err(unknown.into()),
            _ => self.save(),
        }
    }

    /// Shuts out the node's name and its key, at once. Blocks on the disk.
    pub fn revoke(&self, name: &NodeName) -> Result<()> {
        let mut revocations = lock(&self.revocations);
        let key = match self.remove(name) {
            Err(_) if revocations.names().contains(name) => return revocations.save(),
            removed => removed?.key,
        };
        lock(&self.links).get(name).inspect(|link| link.close("this node has been revoked"));
        revocations.add(name.clone(), key)?;
        drop(revocations);
        self.save()
    }

    pub fn save_revocations(&self) -> Result<()> {
        lock(&self.revocations).save()?;
        self.save()
    }

    pub fn revoked(&self) -> Vec<NodeName> {
        lock(&self.revocations).names()
    }

    fn remove(&self, name: &NodeName) -> Result<KnownNode, Problem> {
        let mut known = lock(&self.known);
        let removed = known.remove(name);
        removed
            .ok_or_else(|| selection::unknown_nodes(&[name], &known, &selection::members(&known)))
    }

    /// Notes who is away, and forgets those who have been for `limit`. Returns their names.
    pub fn forget_departed(&self, limit: Option<Duration>) -> Vec<NodeName> {
        let mut known = lock(&self.known);
        let links = lock(&self.links);
        let absent = known.keys().filter(|name| !links.contains_key(name));
        let overdue = lock(&self.departures).review(absent, wall_clock_ns(), limit);
        overdue.iter().for_each(|name| drop(known.remove(name)));
        overdue
    }

    /// Blocks on the disk. Joins that wait here together are covered by the first one's write.
    pub fn save(&self) -> Result<()> {
        let Some(saved) = &self.saved else { return Ok(()) };
        let turn = self.saves_wanted.fetch_add(1, Ordering::SeqCst);
        let mut saved = lock(saved);
        if turn >= saved.covers {
            let covers = self.saves_wanted.load(Ordering::SeqCst);
            let bytes = serde_json::to_vec_pretty(&self.to_save())?;
            if bytes != saved.bytes {
                write_private(&saved.path, &bytes)?;
            }
            (saved.bytes, saved.covers) = (bytes, covers);
        }
        Ok(())
    }

    fn to_save(&self) -> BTreeMap<NodeName, SavedNode> {
        let (known, departures) = (lock(&self.known), lock(&self.departures));
        let entry = |(name, node): (&NodeName, &KnownNode)| {
            (name.clone(), SavedNode { node: node.clone(), departed_ns: departures.of(name) })
        };
        known.iter().map(entry).collect()
    }

    pub fn connect(&self, link: NodeLink, key: Digest) {
        let known = lock(&self.known);
        if known.get(&link.hello.name).is_none_or(|node| node.key != key) {
            return link.close("this node was forgotten or revoked as it joined");
        }
        let mut links = lock(&self.links);
        lock(&self.departures).connected(&link.hello.name);
        self.returns.connected(&link.hello.name);
        if let Some(earlier) = links.insert(link.hello.name.clone(), link) {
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

    /// Every known node, and whether it is connected.
    pub fn roll_call(&self) -> Vec<(NodeName, NodeFacts, bool)> {
        let (known, links) = (lock(&self.known), lock(&self.links));
        let answer = |(name, node): (&NodeName, &KnownNode)| {
            (name.clone(), node.facts.clone(), links.contains_key(name))
        };
        known.iter().map(answer).collect()
    }

    pub fn online(&self) -> usize {
        lock(&self.links).len()
    }

    pub fn select(&self, selection: &Selection) -> Result<Vec<(NodeName, KnownNode)>, Problem> {
        selection::select(selection, &lock(&self.known))
    }
}
