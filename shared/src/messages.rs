//! What a coordinator and an agent say to each other.
//!
//! The dialling side opens one stream for its [`Hello`]. After that every request has a stream
//! of its own, and is answered with a `Result<_, Problem>`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::batch::BatchKey;
use crate::collection::{Collection, EventInfo};
use crate::digest::Digest;
use crate::names::{Labels, NodeName, RecordingId};
use crate::plan::{Limits, Sampling, Target};
use crate::steering::Steering;
use crate::ticket::{Grant, Secret};
use crate::time::{NodeTime, Span};

/// Raised with any change to a message. It travels alone, ahead of the hello, and neither that nor
/// the refusal that may answer it ever changes.
pub const PROTOCOL: u32 = 7;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub secret: Secret,
    pub grant: Option<Grant>,
    /// `USER@HOST`, for the audit log. Nothing proves it.
    pub user: String,
    /// `None` from an operator.
    pub agent: Option<AgentHello>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentHello {
    pub name: NodeName,
    pub labels: Labels,
    pub allows_launch: bool,
    pub facts: NodeFacts,
    /// The recordings that the agent has not been told to release.
    pub holds: Vec<RecordingId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub host: String,
    pub cpu_model: String,
    pub cpus: u32,
    pub kernel: String,
    pub boot_id: String,
}

/// From the coordinator to an agent. Each is safe to repeat.
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentRequest {
    /// Answered with the node's wall clock less its monotonic clock. Then every further byte on
    /// the stream is answered with a [`NodeTime`], as 8 little-endian bytes.
    Probe,
    /// Open the events, unless this recording is held already. Answered with [`Armed`].
    Arm(RecordingId, Box<Assignment>),
    /// Answered with the [`NodeTime`] at which it was heard.
    Steer(RecordingId, Steering),
    /// Answered with [`Pulled`].
    Pull(RecordingId, Pull),
    /// Answered with a list of [`ProcessInfo`].
    Processes(RecordingId),
    /// Answered with `()`, and then the file's bytes up to the end of the stream.
    Binary(RecordingId, Digest),
    /// Everything is stored or unwanted: stop and delete it. Answered with `()`.
    Release(RecordingId),
    /// Try what can be measured here, and these events too. Answered with a list of `Checkup`.
    Examine(Collection),
    /// Copies from a `--keep-last` ring, which stays as it is. Answered with [`Pulled`].
    Peek(RecordingId, Peek),
    /// Answered with a `Diagnosis`.
    Diagnose,
}

/// From an agent, on a one-way stream: this recording is worth pulling now.
#[derive(Debug, Serialize, Deserialize)]
pub struct Nudge(pub RecordingId);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub target: Target,
    pub sampling: Sampling,
    pub collection: Collection,
    pub node_index: u32,
    /// False once the node is known to have begun, so that no command ever runs twice.
    pub may_begin: bool,
    pub keep_last: Option<Duration>,
    /// Above those of all stored batches, for an agent that cannot count its own starts.
    pub next_incarnation: u32,
    pub limits: Limits,
    /// The recording goes on, so an agent that was restarted may sample again.
    pub may_resume: bool,
    pub so_far: Totals,
}

/// What the coordinator has had from a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub samples: u64,
    pub lost_samples: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Armed {
    /// The boot whose clock stamps this recording's samples.
    pub boot_id: String,
    pub kernel_visible: bool,
    /// Of `cpu-clock`, or zero if that is not sampled.
    pub frequency_hz: u32,
    /// A reading names its event by its place here.
    pub events: Vec<EventInfo>,
    /// Each thing that the node does otherwise than asked.
    pub warnings: Vec<String>,
    /// Says that nothing here matches the target yet.
    pub unmatched: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    /// This batch and all before it are synced to the coordinator's disk.
    pub acknowledged: Option<BatchKey>,
    /// How much of each of [`OUTPUT_STREAMS`] the coordinator has, if it wants them.
    pub output_offsets: Option<[u64; 2]>,
    /// The coordinator has no room for batches, and asks only for the progress.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Peek {
    pub span: Span<NodeTime>,
    /// The last batch of the previous answer.
    pub after: Option<BatchKey>,
}

pub const OUTPUT_STREAMS: [&str; 2] = ["stdout", "stderr"];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pulled {
    /// As it stood before the batches were listed, so `drained` and no `more_batches` is the end.
    pub progress: Progress,
    pub batches: Vec<(BatchKey, Vec<u8>)>,
    pub output: [Vec<u8>; 2],
    pub more_batches: bool,
    pub more_output: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub command: CommandState,
    /// The last batch is sealed.
    pub drained: bool,
    pub samples: u64,
    pub lost_samples: u64,
    /// Why the node stopped early or has gaps.
    pub trouble: Option<String>,
    /// Says that nothing here has matched the target so far.
    pub unmatched: Option<String>,
    /// The Slurm job has had processes here, and has none now.
    pub is_vacant: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandState {
    #[default]
    Held,
    Running,
    Exited {
        /// As a shell reports it.
        status: i32,
        at: NodeTime,
        /// We ended it, which is no failure of its own.
        killed: bool,
    },
    NeverRan,
    /// It was launched by an agent that has since gone, so how it ended is not known.
    Unknown,
    /// There is no command: the target was started by others.
    Attached,
    /// Sampling of such a target has ended, or all its `--pid` processes have.
    Detached,
}

impl CommandState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Held | Self::Running | Self::Attached)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: i32,
    pub name: String,
    pub threads: u32,
    pub rank: Option<u32>,
}
