//! What an operator's commands and a coordinator say to each other.

use std::time::Duration;

use fleetprof_results::manifest::State;
use fleetprof_shared::collection::{Checkup, Collection};
use fleetprof_shared::digest::random_bytes;
use fleetprof_shared::messages::ProcessInfo;
use fleetprof_shared::names::{Labels, NodeName, RecordingId};
use fleetprof_shared::plan::{Plan, When};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Role;
use fleetprof_shared::time::{FleetTime, wall_clock_ns};
use fleetprof_shared::timeline::Timeline;
use serde::{Deserialize, Serialize};

use crate::finalize::Work;
pub use crate::fleet::Selection;
pub use crate::server::schedules::ScheduleRequest;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Created`], once the start is fixed.
    Create(Box<Order>),
    /// Answered with an [`Overview`]: when the state is not this one, or after a moment.
    Watch(RecordingId, Option<State>),
    /// Answered with a list of [`NodeStatus`].
    Status(RecordingId),
    /// Answered with [`Receipts`]. An action for now has taken effect by then.
    Control(RecordingId, Control, When),
    /// Answered with a list of [`Listed`].
    List,
    /// Answered with a list of [`NodeInfo`].
    Nodes(Selection),
    /// Answered with a list of [`NodeCheckup`].
    Examine(Selection, Collection),
    /// Answered with `()`.
    Forget(NodeName),
    /// Answered with a list of [`ResultFile`].
    Files(RecordingId),
    /// Answered with the file's length, and then that many bytes.
    File(RecordingId, String),
    Schedule(Box<ScheduleRequest>),
    /// Answered with the ID of a finished result, which lasts at least until the stream is closed.
    Snapshot(RecordingId),
    /// Answered with `()`.
    Revoke(NodeName),
    /// Answered with a list of names.
    Revoked,
    /// These two are answered with a ticket.
    Issue {
        role: Role,
        holder: Option<NodeName>,
        life: Option<Duration>,
    },
    Rotate {
        role: Role,
        overlap: Duration,
    },
    /// Answered with a list of headings, each with a `Diagnosis`.
    Diagnose(Selection),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub id: RecordingId,
    pub plan: Plan,
    pub selection: Selection,
    pub command_line: Vec<String>,
    /// The name of the schedule that fired it.
    pub schedule: Option<String>,
    /// Besides the selection, in order.
    pub absent: Vec<Absentee>,
}

/// A host that belongs in a recording, but has no agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Absentee {
    pub name: NodeName,
    /// Its place among all the recording's nodes.
    pub index: usize,
    pub reason: String,
}

pub fn new_recording_id() -> RecordingId {
    let suffix = u32::from_le_bytes(random_bytes()) >> 8;
    let id = format!("{}-{suffix:06x}", jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"));
    id.parse().expect("digits and hyphens make an ID")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Created {
    pub now: FleetTime,
    pub timeline: Timeline,
    pub nodes: usize,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    Pause,
    Resume,
    Stop,
    Cancel,
    Mark(String),
    /// Stop, and end the launched commands.
    Kill,
}

impl Control {
    /// Of its command.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Stop | Self::Kill => "stop",
            Self::Cancel => "cancel",
            Self::Mark(_) => "mark",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipts {
    pub at: FleetTime,
    /// Why the action changed nothing.
    pub remark: Option<String>,
    pub nodes: Vec<(NodeName, Receipt)>,
}

impl Receipts {
    /// The answer for a recording that is over. Asking for what has already happened is no error.
    pub fn too_late(recording: &str, state: State, action: &Control) -> Result<Self, Problem> {
        let remark = format!(
            "recording {recording} has already {}",
            match state {
                State::Cancelled => "been cancelled".to_owned(),
                state => state.to_string(),
            }
        );
        match (action, state) {
            (Control::Stop | Control::Kill, _) | (Control::Cancel, State::Cancelled) => {
                Ok(Self { at: FleetTime(wall_clock_ns()), remark: Some(remark), nodes: Vec::new() })
            }
            _ => Err(Problem::usage(remark + "; `fleetprof list` shows which are running")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Receipt {
    InTime,
    Late(Duration),
    /// Connected, but it has not answered yet.
    Pending,
    Offline,
    /// It takes no part, or has finished.
    Idle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    pub state: State,
    pub now: FleetTime,
    pub start: Option<FleetTime>,
    pub end: Option<FleetTime>,
    pub nodes: usize,
    pub nodes_present: usize,
    pub samples: u64,
    pub lost_samples: u64,
    pub commands_running: usize,
    /// The next few things on the timeline.
    pub upcoming: Vec<(FleetTime, String)>,
    pub finalization: Option<Work>,
    /// Why nothing can be stored just now. The nodes keep their batches meanwhile.
    pub blockage: Option<String>,
    pub failure: Option<Problem>,
    /// Set once nothing more will happen: the tables are final and the commands have ended.
    pub exit_status: Option<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub recording: String,
    pub recording_state: State,
    pub node: String,
    /// The recording's state, or `arming`, `offline`, `missing` or `finished`.
    pub state: String,
    pub reason: Option<String>,
    pub samples: u64,
    pub lost_samples: u64,
    pub clock_error_ns: Option<i64>,
    pub command_running: bool,
    pub exit_code: Option<i64>,
    pub processes: Vec<ProcessInfo>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listed {
    pub recording: String,
    pub state: State,
    pub nodes: usize,
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
    pub command: String,
    /// Why it failed.
    pub error: Option<String>,
    /// The result folder, on the coordinator's machine.
    pub result: String,
    pub schedule: Option<String>,
    pub snapshot_of: Option<String>,
    /// These three are for a finished recording, under `serve --publish`.
    pub publish_state: Option<PublishState>,
    pub publish_url: Option<String>,
    pub publish_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PublishState {
    Pending,
    /// The last attempt failed.
    Retrying,
    Published,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub node: NodeName,
    pub online: bool,
    pub labels: Labels,
    pub allows_launch: bool,
    pub host: String,
    pub cpus: u32,
    pub cpu_model: String,
    pub kernel: String,
    pub clock_offset_ns: Option<i64>,
    pub clock_error_ns: Option<i64>,
}

pub type NodeCheckup = (String, Vec<Checkup>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResultFile {
    /// Relative to the result folder.
    pub path: String,
    pub size: u64,
    pub modified: std::time::SystemTime,
}
