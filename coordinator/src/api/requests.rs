//! Every request that an operator can make.

use std::time::Duration;

use fleetprof_core::collection::{Collection, Collector};
use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::plan::When;
use fleetprof_core::time::in_nanos;
use fleetprof_results::manifest::RecordingState;
use fleetprof_shared::protocol::peer::{Capability, Request};
use fleetprof_shared::ticket::Role;
use serde::{Deserialize, Serialize};

use super::schedule::definition::{ScheduleDefinition, ScheduleName};
use super::{ControlAction, NodeSelection, RecordingRequest};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OperatorRequest {
    /// Returns `RecordingCreated`, once the start is fixed.
    CreateRecording(Box<RecordingRequest>),
    /// Returns a `RecordingOverview` as soon as the state differs from `seen`, or after a moment.
    WatchRecording { recording: RecordingId, seen: Option<RecordingState> },
    /// Returns a list of `NodeStatus`.
    GetStatus { recording: RecordingId },
    /// Returns `ControlReceipts`. An action for [`When::Now`] has taken effect by then.
    ControlRecording { recording: RecordingId, action: ControlAction, when: When },
    /// Returns a list of `RecordingSummary`.
    ListRecordings {},
    /// Returns the ID of a finished result, which exists at least until the stream is closed.
    TakeSnapshot { recording: RecordingId },
    /// Dumps the stacks of a running recording's target. Returns as `TakeSnapshot` does.
    DumpStacks {
        recording: RecordingId,
        #[serde(rename = "duration_ns", with = "in_nanos")]
        duration: Duration,
    },
    /// Returns a list of `ResultFile`.
    ListFiles { recording: RecordingId },
    /// Returns the file's length, followed by that many bytes.
    GetFile { recording: RecordingId, path: String },
    /// Returns a list of `NodeInfo`.
    ListNodes { selection: NodeSelection },
    /// Returns a list of `NodeChecks`.
    RunChecks { selection: NodeSelection, collection: Collection },
    /// Returns a list of headings, each with a `BugReport`.
    GetBugReports { selection: NodeSelection },
    /// Returns `()`.
    ForgetNode { node: NodeName },
    /// Returns `()`.
    RevokeNode { node: NodeName },
    /// Returns a list of node names.
    ListRevoked {},
    /// Returns a `Ticket`.
    IssueTicket {
        role: Role,
        holder: Option<NodeName>,
        #[serde(default, rename = "lifetime_ns", with = "in_nanos::optional")]
        lifetime: Option<Duration>,
    },
    /// Returns the role's new `Ticket`.
    RotateTicket {
        role: Role,
        #[serde(rename = "overlap_ns", with = "in_nanos")]
        overlap: Duration,
    },
    /// Returns `ScheduleAdded`.
    AddSchedule(Box<ScheduleDefinition>),
    /// Returns a list of `ScheduleSummary`.
    ListSchedules {},
    /// Returns a list of `FiringEntry`.
    ListFirings { schedule: ScheduleName },
    /// Returns the ID of the recording that is left to finish, if there is one.
    RemoveSchedule { schedule: ScheduleName },
}

impl Request for OperatorRequest {
    const SENDER: &str = "this program";
    const RECEIVER: &str = "the coordinator";

    fn needs(&self, capability: Capability) -> bool {
        let plan = match self {
            Self::CreateRecording(request) => &request.plan,
            Self::AddSchedule(definition) => &definition.plan,
            Self::DumpStacks { .. } => return matches!(capability, Capability::Stacks),
            _ => return false,
        };
        match capability {
            Capability::KeepLast => plan.timing.keep_last.is_some(),
            Capability::Stacks => plan.collection.has(Collector::Stacks),
        }
    }
}
