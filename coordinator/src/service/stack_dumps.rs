//! Stack dumps of running recordings. Each is a brief recording of its own, on the same agents, and
//! is kept as a snapshot is.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fleetprof_core::ids::RecordingId;
use fleetprof_core::plan::{Attach, Plan};
use fleetprof_core::problem::Problem;
use fleetprof_results::tables::NO_RANKS_LEFT;

use super::{Actor, Coordinator, snapshots};
use crate::api::{AbsentNode, NodeSelection, RecordingRequest, new_recording_id};
use crate::recording::RecordingMachine;

const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Returns the dump's ID. Call [`snapshots::release`] once the operator has finished with it.
pub async fn take(
    coordinator: &Arc<Coordinator>,
    of: &RecordingId,
    duration: Duration,
    actor: &Actor,
) -> Result<RecordingId> {
    let Some(watched) =
        coordinator.runner(of).filter(|runner| !runner.inspect(RecordingMachine::has_ended))
    else {
        coordinator.store.find(of)?;
        bail!(Problem::usage(format!(
            "recording {of} has ended; give its result folder, or select the job itself, as with --pid"
        )));
    };
    let (mut names, mut absent_nodes) = (Vec::new(), Vec::new());
    watched.inspect(|machine, _| {
        for (index, (name, node)) in machine.names().iter().zip(machine.nodes()).enumerate() {
            let reason = match node.outcome.refusal_message() {
                Some(refusal) => refusal,
                None if node.outcome.command.is_over() && node.outcome.all_stored => {
                    NO_RANKS_LEFT.into()
                }
                None if !node.is_online() => "it is offline".into(),
                None => {
                    names.push(name.clone());
                    continue;
                }
            };
            absent_nodes.push(AbsentNode { name: name.clone(), index, reason });
        }
    });
    ensure!(
        !names.is_empty(),
        Problem::failure(format!("recording {of} has no node online at present"))
    );
    let id = new_recording_id();
    let request = RecordingRequest {
        id: id.clone(),
        plan: Plan::stack_dump(Attach::Recording(of.clone()), duration),
        selection: NodeSelection { names, ..NodeSelection::default() },
        command_line: vec!["fleetprof".into(), "stacks".into(), of.to_string()],
        schedule: None,
        absent_nodes,
    };
    let finished = finish(coordinator, request, actor).await;
    if finished.is_err() {
        let _ = snapshots::release(coordinator, &id).await;
    }
    finished.map(|()| id)
}

async fn finish(
    coordinator: &Arc<Coordinator>,
    request: RecordingRequest,
    actor: &Actor,
) -> Result<()> {
    let (runner, mut seen) = (coordinator.create(request, actor).await?, None);
    loop {
        let overview = runner.watch_overview(seen, WATCH_INTERVAL).await;
        if overview.exit_status.is_some() {
            return overview.failure.map_or(Ok(()), |failure| Err(failure.into()));
        }
        seen = Some(overview.state);
    }
}
