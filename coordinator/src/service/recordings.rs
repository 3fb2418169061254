//! An operator's operations on recordings.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_core::ids::RecordingId;
use fleetprof_core::plan::When;
use fleetprof_core::problem::{OWN_FAILURE_STATUS, Problem};
use fleetprof_core::time::{FleetTime, wall_clock_ns};
use fleetprof_results::manifest::{Manifest, RecordingState};
use fleetprof_shared::os::threads::blocking;
use fleetprof_shared::protocol::messages::AgentRequest;

use super::nodes::{NODE_TIMEOUT, call_each};
use super::{Actor, Coordinator, Service};
use crate::api::{
    ControlAction, ControlReceipt, ControlReceipts, Health, NodeStatus, RecordingCreated,
    RecordingOverview, RecordingRequest, RecordingSummary, ResultFile,
};
use crate::fleet::NodeLink;
use crate::recording::RecordingMachine;
use crate::store::results::{listing_of, result_files, stored_statuses};

const WATCH_TIMEOUT: Duration = Duration::from_millis(200);
const ARMING_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn create(
    coordinator: &Arc<Coordinator>,
    request: RecordingRequest,
    actor: &Actor,
) -> Result<RecordingCreated> {
    // After a restart, wait for known agents to dial again, unless that could delay a fixed start.
    if !matches!(request.plan.timing.start, When::At(_)) {
        let names = || {
            let selected = coordinator.fleet.select(&request.selection).unwrap_or_default();
            selected.into_iter().map(|(name, _)| name).collect()
        };
        coordinator.fleet.reconnects.wait_for(names).await;
    }
    let runner = coordinator.create(request, actor).await?;
    let created = runner.wait_for(ARMING_TIMEOUT, |machine, now| machine.poll_created(now)).await;
    Ok(created.context("the recording is stuck arming; see the coordinator's log")??)
}

pub async fn watch(
    coordinator: &Coordinator,
    id: &RecordingId,
    seen: Option<RecordingState>,
) -> Result<RecordingOverview> {
    if let Some(runner) = coordinator.runner(id) {
        return Ok(runner.watch_overview(seen, WATCH_TIMEOUT).await);
    }
    let (_, manifest) = coordinator.store.find(id)?;
    let hint = "see the coordinator's log";
    ensure!(manifest.state.is_over(), "recording {id} could not be resumed; {hint}");
    let default_status = if manifest.error.is_some() { OWN_FAILURE_STATUS } else { 0 };
    Ok(RecordingOverview {
        state: manifest.state,
        now: FleetTime(wall_clock_ns()),
        start: manifest.start_ns.map(FleetTime),
        end: manifest.end_ns.map(FleetTime),
        nodes: manifest.nodes,
        nodes_present: manifest.nodes,
        samples: 0,
        lost_samples: 0,
        commands_running: 0,
        upcoming: Vec::new(),
        finalization: None,
        storage_error: None,
        health_reason: None,
        quiet_ns: None,
        exit_status: Some(manifest.exit_status.unwrap_or(default_status)),
        failure: manifest.error.map(Problem::failure),
    })
}

pub async fn status(coordinator: &Coordinator, id: RecordingId) -> Result<Vec<NodeStatus>> {
    let Some(runner) = coordinator.runner(&id) else {
        let (result, manifest) = coordinator.store.find(&id)?;
        return blocking(move || stored_statuses(&result, &manifest)).await;
    };
    let mut statuses = runner.inspect(|machine, now| machine.node_statuses(&id, now));
    let ask = |link: NodeLink| {
        let request = AgentRequest::ListProcesses { recording: id.clone() };
        async move { link.call(&request).await }
    };
    let answers = call_each(runner.links(), NODE_TIMEOUT, ask).await?;
    // A node stops updating its list of processes after its last batch.
    for (status, answer) in statuses.iter_mut().zip(answers) {
        let processes = answer.and_then(Result::ok).filter(|_| status.state != "finished");
        status.processes = processes.unwrap_or_default();
    }
    Ok(statuses)
}

pub async fn control(
    coordinator: &Coordinator,
    id: &RecordingId,
    action: ControlAction,
    when: When,
) -> Result<ControlReceipts> {
    let Some(runner) = coordinator.runner(id) else {
        let (_, manifest) = coordinator.store.find(id)?;
        return Ok(ControlReceipts::for_ended_recording(id.as_str(), manifest.state, &action)?);
    };
    let effect = runner.apply(|machine, now| machine.handle_control(now, action, when))?;
    // On a full disk the action still takes effect, and is logged once there is space.
    let _ = runner.sync_log().await;
    let all_acknowledged = |machine: &RecordingMachine, _| {
        let receipts = machine.receipts(&effect);
        receipts.iter().all(|(_, receipt)| *receipt != ControlReceipt::Pending).then_some(())
    };
    runner.wait_for(NODE_TIMEOUT, all_acknowledged).await;
    if when == When::Now {
        tokio::time::sleep(runner.inspect(|_, now| effect.at.since(now))).await;
    }
    let nodes = runner.inspect(|machine, _| machine.receipts(&effect));
    Ok(ControlReceipts { at: effect.at, no_op_reason: effect.no_op_reason, nodes })
}

pub async fn files(coordinator: &Arc<Coordinator>, id: RecordingId) -> Result<Vec<ResultFile>> {
    // While a late node is merged in, some tables are old and some new.
    let is_writing = |machine: &RecordingMachine, _| machine.is_wrapping_up();
    while coordinator.runner(&id).is_some_and(|runner| runner.inspect(is_writing)) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let coordinator = coordinator.clone();
    blocking(move || result_files(&coordinator.store.find(&id)?.0)).await
}

/// Blocks on the disk.
pub fn list(Service { coordinator, publisher, .. }: &Service) -> Vec<RecordingSummary> {
    let describe = |(id, mut manifest): (RecordingId, Manifest)| {
        let mut recorder = None;
        if let Some(runner) = coordinator.runner(&id) {
            let live = runner.inspect(RecordingMachine::overview);
            let is_recorder = runner.inspect(|machine, _| machine.is_flight_recorder());
            (manifest.state, manifest.nodes) = (live.state, live.nodes);
            manifest.start_ns = live.start.map(|start| start.0);
            manifest.end_ns = live.end.map(|end| end.0);
            recorder = (is_recorder && !live.state.is_over()).then_some(live.health_reason);
        }
        let stored_state = manifest.state;
        let mut summary = listing_of(&coordinator.store.folder(&id), manifest);
        summary.health = recorder.as_ref().map(|reason| Health::from_reason(reason.as_ref()));
        summary.health_reason = recorder.flatten();
        if let Some(publisher) = publisher
            && let Some((state, error)) = publisher.state_of(&id, stored_state)
        {
            summary.publish_url = Some(publisher.destination.url_of(&id));
            (summary.publish_state, summary.publish_error) = (Some(state), error);
        }
        summary
    };
    coordinator.store.manifests().into_iter().map(describe).collect()
}
