//! The hello, and the messages between a coordinator and an agent.

use std::time::Duration;

use fleetprof_core::batch::BatchKey;
use fleetprof_core::collection::{Collection, Collector, EventInfo};
use fleetprof_core::digest::Digest;
use fleetprof_core::ids::{Labels, NodeName, RecordingId};
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::plan::{NodeLimits, SamplingOptions, Target};
use fleetprof_core::time::{NodeTime, Span, in_nanos};
use serde::{Deserialize, Serialize};

use super::peer::{Capability, PeerInfo, Request};
use crate::ticket::{Grant, Secret};

/// Peers with different protocol numbers refuse each other. Messages grow without raising it.
pub const PROTOCOL: u32 = 8;

/// The first message from an agent or an operator. The coordinator answers with its [`PeerInfo`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    #[serde(default)]
    pub peer: PeerInfo,
    pub secret: Secret,
    pub grant: Option<Grant>,
    /// `USER@HOST`, for the audit log. It is not authenticated.
    #[serde(default)]
    pub user: String,
    /// `None` if the peer is an operator.
    pub agent: Option<AgentHello>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentHello {
    pub name: NodeName,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub allows_launch: bool,
    #[serde(default)]
    pub facts: NodeFacts,
    /// The recordings that the agent has not been told to release.
    #[serde(default)]
    pub recordings: Vec<RecordingId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub host: String,
    pub cpu_model: String,
    pub cpus: u32,
    pub kernel: String,
    pub boot_id: String,
    /// The inode number of the agent's pid namespace, or zero if unknown.
    pub pid_namespace: u64,
}

impl NodeFacts {
    pub fn shares_pids_with(&self, other: &Self) -> bool {
        self.pid_namespace != 0
            && (&self.boot_id, self.pid_namespace) == (&other.boot_id, other.pid_namespace)
    }
}

/// A request from the coordinator to an agent. Each is safe to repeat.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentRequest {
    /// Returns the node's wall clock minus its monotonic clock. After that, each byte sent on the
    /// stream is answered with the current [`NodeTime`], as 8 little-endian bytes.
    ProbeClock {},
    /// Opens the events, unless the agent already has this recording. Returns [`Armed`].
    ArmRecording { recording: RecordingId, assignment: Box<Assignment> },
    /// Returns the [`NodeTime`] at which the agent received the timeline.
    SetTimeline { recording: RecordingId, timeline: NodeTimeline },
    /// Returns a [`PullResponse`].
    PullBatches { recording: RecordingId, options: PullRequest },
    /// Returns a [`PullResponse`] with a flight recorder's batches, which the node still retains.
    PeekBatches { recording: RecordingId, options: PeekRequest },
    /// Returns a list of [`ProcessInfo`].
    ListProcesses { recording: RecordingId },
    /// Returns `()`, followed by the file's bytes up to the end of the stream.
    GetBinary { recording: RecordingId, digest: Digest },
    /// Stops and deletes a recording whose data is all stored, or unwanted. Returns `()`.
    ReleaseRecording { recording: RecordingId },
    /// Runs the doctor checks, and also tries this collection. Returns a list of `DoctorCheck`.
    RunChecks { collection: Collection },
    /// Returns a `BugReport`.
    GetBugReport {},
}

impl Request for AgentRequest {
    const SENDER: &str = "the coordinator";
    const RECEIVER: &str = "the agent";

    fn needs(&self, capability: Capability) -> bool {
        let Self::ArmRecording { assignment, .. } = self else { return false };
        match capability {
            Capability::KeepLast => assignment.keep_last.is_some(),
            Capability::Stacks => assignment.collection.has(Collector::Stacks),
        }
    }
}

/// A message from an agent on a one-way stream. Losing one must do no harm.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentNotice {
    /// The recording has something new, and is worth pulling now.
    PullHint { recording: RecordingId },
}

/// One node's part of a plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub target: Target,
    pub sampling: SamplingOptions,
    #[serde(default)]
    pub collection: Collection,
    #[serde(default)]
    pub node_index: u32,
    /// False once the node is known to have started, so that no command ever runs twice.
    #[serde(default)]
    pub may_start: bool,
    #[serde(default, rename = "keep_last_ns", with = "in_nanos::optional")]
    pub keep_last: Option<Duration>,
    /// Above every stored batch's incarnation, for an agent that cannot count its own restarts.
    #[serde(default)]
    pub next_incarnation: u32,
    #[serde(default)]
    pub limits: NodeLimits,
    /// Whether the recording is still running, so that a restarted agent may sample again.
    #[serde(default)]
    pub may_resume: bool,
    #[serde(default)]
    pub received: ReceivedTotals,
}

/// What the coordinator has received from a node so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReceivedTotals {
    pub samples: u64,
    pub lost_samples: u64,
    pub bytes: u64,
}

/// How a node was armed. This is also stored in raw logs and spools.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Armed {
    /// The boot whose clock stamps this recording's samples.
    pub boot_id: String,
    pub kernel_visible: bool,
    /// The sampling frequency of `cpu-clock`, or zero if that event is not sampled.
    pub frequency_hz: u32,
    /// Counter readings refer to events by their index in this list.
    pub events: Vec<EventInfo>,
    /// One warning for each way in which the node departs from the plan.
    pub warnings: Vec<String>,
    /// A message, if nothing on the node matches the target yet. Any hint follows a semicolon.
    pub unmatched: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PullRequest {
    /// This batch and all earlier ones are synced to the coordinator's disk.
    pub acknowledged: Option<BatchKey>,
    /// How many bytes of each of [`OUTPUT_STREAMS`] the coordinator has. `None` asks for no output.
    pub output_offsets: Option<[u64; 2]>,
    /// Asks for no batches, because the coordinator has no space for them.
    pub progress_only: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PeekRequest {
    pub span: Span<NodeTime>,
    /// The last batch of the previous response.
    pub after: Option<BatchKey>,
}

pub const OUTPUT_STREAMS: [&str; 2] = ["stdout", "stderr"];

/// Sent as a [`PullHeader`], followed by the bytes of each batch and then of each output stream.
#[derive(Debug, Default)]
pub struct PullResponse {
    /// Read before the batches were listed, so `all_sealed` without `has_more_batches` is the end.
    pub progress: NodeProgress,
    pub batches: Vec<(BatchKey, Vec<u8>)>,
    pub output: [Vec<u8>; 2],
    pub has_more_batches: bool,
    pub has_more_output: bool,
}

/// A [`PullResponse`] with lengths in place of its bytes.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PullHeader {
    pub progress: NodeProgress,
    pub batches: Vec<BatchHeader>,
    pub output_lengths: [usize; 2],
    pub has_more_batches: bool,
    pub has_more_output: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BatchHeader {
    pub key: BatchKey,
    pub length: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeProgress {
    pub command: CommandState,
    /// Whether the node's last batch is sealed.
    pub all_sealed: bool,
    pub samples: u64,
    pub lost_samples: u64,
    /// Why the node stopped early or has gaps.
    pub incomplete_reason: Option<String>,
    /// Why some of the command's output is missing.
    pub output_trouble: Option<String>,
    /// A message, if nothing on the node has matched the target so far.
    pub no_match_reason: Option<String>,
    /// Whether the Slurm job had processes on the node, and now has none.
    pub job_has_left: bool,
    /// For how long the target has exchanged no data. `None` if that is not measured.
    pub quiet_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandState {
    #[default]
    Held,
    Running,
    Exited {
        /// The exit status, as a shell reports it.
        status: i32,
        at: NodeTime,
        /// Whether fleetprof ended the command, which then does not count as failed.
        killed: bool,
    },
    NeverRan,
    /// An earlier incarnation of the agent launched the command, so its exit status is unknown.
    Unknown,
    /// There is no command: the target was started by others.
    Attached,
    /// Sampling of an attached target has ended, or all its `--pid` processes have exited.
    Detached,
}

impl CommandState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Held | Self::Running | Self::Attached)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    pub pid: i32,
    pub name: String,
    pub threads: u32,
    pub rank: Option<u32>,
}
