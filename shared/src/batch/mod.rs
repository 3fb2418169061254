//! A batch is about one second of one node's samples.
//!
//! Batches form segments. Within a segment each batch adds to the dictionaries of those before
//! it, and an ID is an index into a dictionary. A new segment needs nothing from an earlier one.
//!
//! Spools and raw logs store these types by position. Never change or reorder a field or variant:
//! add a variant at the end, or a new section in `codec.rs`.

mod codec;

use serde::{Deserialize, Serialize};

pub use codec::{TIME_ROUNDING, modules_of, verify};

use crate::digest::Digest;
use crate::time::{NodeTime, Span};

/// With the recording and the node, names a batch. Batches are sealed in the order of their keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BatchKey {
    /// Counts the agent's starts.
    pub incarnation: u32,
    pub segment: u32,
    /// From zero in each segment.
    pub sequence: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub account: Account,
    pub events: Vec<String>,
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<StackNode>,
    pub threads: Vec<Thread>,
    pub samples: Vec<Sample>,
}

/// What happened on the node since the previous batch, besides samples.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The batch has everything up to here.
    pub until: NodeTime,
    /// When the events were really enabled.
    pub covered: Vec<Span<NodeTime>>,
    pub losses: Vec<(Loss, u64)>,
    pub agent_cpu_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// Samples that the kernel could not put in a ring.
    Ring,
    /// Samples that the agent had no room to queue.
    Queue,
    /// Samples in batches that the spool could not take.
    Spool,
    /// Mapping, name, fork and exit records that the kernel could not put in a ring.
    Sideband,
    /// Times that the kernel throttled the sampling.
    Throttle,
}

impl Loss {
    pub fn counts_samples(self) -> bool {
        matches!(self, Self::Ring | Self::Queue | Self::Spool)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Module {
    Binary {
        /// Only for people to read. A path is never a key.
        path: String,
        build_id: Option<String>,
        /// What to pull for names, or why there is nothing to pull.
        content: Result<Content, String>,
    },
    /// The kernel, anonymous memory, or no known mapping. All its frames are one frame.
    Opaque(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub digest: Digest,
    pub size: u64,
}

/// A place in a file. For a caller this is the last byte of the call, not the return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileOffset(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub module: u32,
    pub offset: FileOffset,
}

/// Stacks form a tree, so a stack is the ID of its innermost node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StackNode {
    pub caller: Caller,
    pub frame: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Caller {
    Node(u32),
    /// The unwinding ended here, in this way.
    None(StackStatus),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StackStatus {
    /// It reaches the thread's first frame.
    Complete,
    /// It is deeper than the part of the stack that was copied.
    Truncated,
    /// It stops at code that could not be unwound.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pid(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tid(pub i32);

/// A thread under one pair of names. Renaming either makes a new entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
    pub process: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub time: NodeTime,
    pub cpu: u16,
    pub thread: u32,
    pub event: u32,
    pub weight: u64,
    pub stack: u32,
}
