//! What a coordinator reports about its recordings and nodes. Commands print the field names of
//! [`NodeStatus`], [`RecordingSummary`] and [`NodeInfo`] in JSON and CSV.

use fleetprof_core::collection::DoctorCheck;
use fleetprof_core::ids::{Labels, NodeName};
use fleetprof_core::problem::Problem;
use fleetprof_core::time::FleetTime;
use fleetprof_results::manifest::RecordingState;
use fleetprof_shared::protocol::messages::ProcessInfo;
use serde::{Deserialize, Serialize};

use super::finalization::FinalizationProgress;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordingOverview {
    pub state: RecordingState,
    pub now: FleetTime,
    pub start: Option<FleetTime>,
    pub end: Option<FleetTime>,
    pub nodes: usize,
    pub nodes_present: usize,
    pub samples: u64,
    pub lost_samples: u64,
    pub commands_running: usize,
    /// The next few changes on the timeline.
    #[serde(default)]
    pub upcoming: Vec<(FleetTime, String)>,
    pub finalization: Option<FinalizationProgress>,
    /// Why nothing can be stored at the moment. The nodes keep their batches meanwhile.
    pub storage_error: Option<String>,
    /// Why a flight recorder is failing at the moment.
    pub health_reason: Option<String>,
    /// For how long no node has seen the target exchange data. `None` if none measures that.
    #[serde(default)]
    pub quiet_ns: Option<u64>,
    /// If the state is `Finished`, there is a result despite the failure.
    pub failure: Option<Problem>,
    /// Set once nothing more will happen: the tables are final and the commands have ended.
    pub exit_status: Option<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub recording: String,
    pub recording_state: RecordingState,
    pub node: String,
    /// The recording's state, or `arming`, `offline`, `missing` or `finished`.
    pub state: String,
    pub reason: Option<String>,
    pub samples: u64,
    pub lost_samples: u64,
    pub clock_error_ns: Option<i64>,
    pub command_running: bool,
    pub exit_code: Option<i64>,
    #[serde(default)]
    pub processes: Vec<ProcessInfo>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RecordingSummary {
    pub recording: String,
    pub state: RecordingState,
    pub nodes: usize,
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
    pub command: String,
    /// Why the recording failed.
    pub error: Option<String>,
    /// The result folder, on the coordinator's machine.
    pub result: String,
    pub schedule: Option<String>,
    pub snapshot_of: Option<String>,
    /// The `publish_` fields are set for a finished recording under `serve --publish`.
    pub publish_state: Option<PublishState>,
    pub publish_url: Option<String>,
    pub publish_error: Option<String>,
    /// The `health` fields are set for a running flight recorder.
    pub health: Option<Health>,
    pub health_reason: Option<String>,
}

/// Whether a schedule or a flight recorder, which runs unattended, is working.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    Failing,
}

impl Health {
    pub fn from_reason(reason: Option<&String>) -> Self {
        if reason.is_some() { Self::Failing } else { Self::Ok }
    }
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
    #[serde(default)]
    pub labels: Labels,
    pub allows_launch: bool,
    pub host: String,
    pub cpus: u32,
    pub cpu_model: String,
    pub kernel: String,
    pub clock_offset_ns: Option<i64>,
    pub clock_error_ns: Option<i64>,
    /// The release of the agent that last connected, if it said.
    pub version: Option<String>,
}

/// A node's name and its doctor checks.
pub type NodeChecks = (String, Vec<DoctorCheck>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResultFile {
    /// The path relative to the result folder.
    pub path: String,
    pub size: u64,
    pub modified: std::time::SystemTime,
}
