//! Answers operators' requests.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_shared::clock::{ClockFit, FleetClock};
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::net::{answer, receive};
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::{OWN_FAILURE, Problem};
use fleetprof_shared::threads::blocking;
use fleetprof_shared::time::{FleetTime, wall_clock_ns};
use quinn::{RecvStream, SendStream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::access::Operator;
use super::{
    Actor, Coordinator, access, diagnosis, files_of, listed, schedules, snapshots, stored_statuses,
};
use crate::api::{
    Control, Created, Listed, NodeInfo, NodeStatus, Order, Overview, Receipt, Receipts, Request,
    ResultFile, ScheduleRequest, Selection,
};
use crate::fleet::{NodeLink, Presence};
use crate::recording::Recording;

/// How long an answer waits for a slow node before going without it.
const NODE_PATIENCE: Duration = Duration::from_secs(2);

const WATCH_PERIOD: Duration = Duration::from_millis(200);
const ARMING_PATIENCE: Duration = Duration::from_secs(120);

pub async fn handle(
    coordinator: Arc<Coordinator>,
    operator: Arc<Operator>,
    (mut outgoing, mut incoming): (SendStream, RecvStream),
) -> Result<()> {
    let out = &mut outgoing;
    let request = match receive(&mut incoming).await {
        Ok(_) if !operator.is_still_welcome(&coordinator) => return Ok(()),
        Ok(request) => request,
        Err(error) => return reply::<()>(out, Err(error)).await,
    };
    if let Some((action, details)) = for_audit(&request, &operator) {
        coordinator.audit.note(&operator.actor, action, details).await;
    }
    match request {
        Request::Create(order) => {
            reply(out, create(&coordinator, *order, &operator.actor).await).await
        }
        Request::Watch(id, seen) => reply(out, watch(&coordinator, &id, seen).await).await,
        Request::Status(id) => reply(out, status(coordinator, id).await).await,
        Request::Control(id, action, when) => {
            reply(out, control(&coordinator, &id, action, when).await).await
        }
        Request::List => reply(out, blocking(move || Ok(list(&coordinator))).await).await,
        Request::Nodes(selection) => reply(out, nodes(&coordinator, &selection).await).await,
        Request::Examine(selection, named) => {
            reply(out, diagnosis::examine(&coordinator, &selection, named).await).await
        }
        Request::Forget(name) => {
            reply(out, access::forget(&coordinator, &operator, name).await).await
        }
        Request::Revoke(name) => {
            reply(out, access::revoke(&coordinator, &operator, name).await).await
        }
        Request::Revoked => reply(out, Ok(coordinator.fleet.revoked())).await,
        Request::Issue { role, holder, life } => {
            reply(out, access::issue(&coordinator, &operator, role, holder, life).await).await
        }
        Request::Rotate { role, overlap } => {
            reply(out, access::rotate(&coordinator, &operator, role, overlap).await).await
        }
        Request::Diagnose(selection) => {
            reply(out, diagnosis::diagnose(&coordinator, &selection).await).await
        }
        Request::Schedule(request) => schedules::respond(coordinator, *request, out).await,
        Request::Snapshot(id) => snapshots::respond(coordinator, id, out, incoming).await,
        Request::Files(id) => reply(out, files(coordinator, id).await).await,
        Request::File(id, path) => match blocking(move || {
            coordinator.store.open_file(&id, &path, coordinator.cache.folder())
        })
        .await
        {
            Ok((file, length)) => {
                reply(out, Ok(length)).await?;
                let file = tokio::fs::File::from_std(file).take(length);
                tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(1 << 20, file), out)
                    .await?;
                Ok(())
            }
            Err(error) => reply::<()>(out, Err(error)).await,
        },
    }
}

pub async fn reply<T: Serialize>(stream: &mut SendStream, outcome: Result<T>) -> Result<()> {
    answer(stream, outcome.map_err(Problem::from)).await
}

/// These are noted as they are asked for. Starts, and changes of access, are noted as they are made.
fn for_audit(request: &Request, operator: &Operator) -> Option<(&'static str, Value)> {
    Some(match request {
        Request::Control(id, control, when) => {
            ("control", json!({"recording": id, "control": control.name(), "when": when}))
        }
        Request::Files(id) | Request::File(id, _) if operator.is_first_fetch(id) => {
            ("fetch", json!({"recording": id}))
        }
        Request::Snapshot(id) => ("snapshot", json!({"recording": id})),
        Request::Schedule(request) => match &**request {
            ScheduleRequest::Add(it) => {
                ("schedule add", json!({"schedule": it.name, "target": it.plan.target.words()}))
            }
            ScheduleRequest::Remove(name) => ("schedule remove", json!({"schedule": name})),
            ScheduleRequest::List | ScheduleRequest::Show(_) => return None,
        },
        _ => return None,
    })
}

async fn create(coordinator: &Arc<Coordinator>, order: Order, actor: &Actor) -> Result<Created> {
    // A wait could make a start at a set time late.
    if !matches!(order.plan.timing.start, When::At(_)) {
        let names = || {
            let selected = coordinator.fleet.select(&order.selection).unwrap_or_default();
            selected.into_iter().map(|(name, _)| name).collect()
        };
        coordinator.fleet.returns.wait_for(names).await;
    }
    let runner = coordinator.create(order, actor).await?;
    let created = runner.wait_for(ARMING_PATIENCE, |machine, now| machine.creation(now)).await;
    Ok(created.context("the recording is stuck arming; see the coordinator's log")??)
}

async fn watch(
    coordinator: &Coordinator,
    id: &RecordingId,
    seen: Option<State>,
) -> Result<Overview> {
    if let Some(runner) = coordinator.runner(id) {
        return Ok(runner.watch(seen, WATCH_PERIOD).await);
    }
    let (_, manifest) = coordinator.store.find(id)?;
    ensure!(
        manifest.state.is_over(),
        "recording {id} could not be carried on; see the coordinator's log"
    );
    Ok(Overview {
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
        blockage: None,
        exit_status: Some(manifest.exit_status.unwrap_or(if manifest.error.is_some() {
            OWN_FAILURE
        } else {
            0
        })),
        failure: manifest.error.map(Problem::failure),
    })
}

async fn status(coordinator: Arc<Coordinator>, id: RecordingId) -> Result<Vec<NodeStatus>> {
    let Some(runner) = coordinator.runner(&id) else {
        let (result, manifest) = coordinator.store.find(&id)?;
        return blocking(move || stored_statuses(&result, &manifest)).await;
    };
    let mut statuses = runner.look(|machine, now| machine.node_statuses(&id, now));
    let ask = |link: Option<NodeLink>| {
        let request = AgentRequest::Processes(id.clone());
        tokio::spawn(async move { timeout(NODE_PATIENCE, link?.call(&request)).await.ok()?.ok() })
    };
    let asked: Vec<_> = runner.links().into_iter().map(ask).collect();
    for (status, processes) in statuses.iter_mut().zip(asked) {
        // After a node's last batch its list is no longer kept up.
        status.processes =
            processes.await?.filter(|_| status.state != "finished").unwrap_or_default();
    }
    Ok(statuses)
}

async fn control(
    coordinator: &Coordinator,
    id: &RecordingId,
    action: Control,
    when: When,
) -> Result<Receipts> {
    let Some(runner) = coordinator.runner(id) else {
        return Ok(Receipts::too_late(id.as_str(), coordinator.store.find(id)?.1.state, &action)?);
    };
    let effect = runner.change(|machine, now| machine.control(now, action, when))?;
    // On a full disk it takes effect all the same, and is saved once there is room.
    let _ = runner.synced().await;
    let all_heard = |machine: &Recording, _| {
        machine
            .receipts(&effect)
            .iter()
            .all(|(_, receipt)| *receipt != Receipt::Pending)
            .then_some(())
    };
    runner.wait_for(NODE_PATIENCE, all_heard).await;
    if when == When::Now {
        tokio::time::sleep(runner.look(|_, now| effect.at.since(now))).await;
    }
    let nodes = runner.look(|machine, _| machine.receipts(&effect));
    Ok(Receipts { at: effect.at, remark: effect.remark, nodes })
}

async fn files(coordinator: Arc<Coordinator>, id: RecordingId) -> Result<Vec<ResultFile>> {
    // While a late node is merged in, some tables are old and some new.
    while coordinator
        .runner(&id)
        .is_some_and(|runner| runner.look(|machine, _| machine.is_wrapping_up()))
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    blocking(move || files_of(&coordinator.store.find(&id)?.0)).await
}

fn list(coordinator: &Coordinator) -> Vec<Listed> {
    let describe = |(id, mut manifest): (RecordingId, Manifest)| {
        if let Some(live) =
            coordinator.runner(&id).map(|runner| runner.look(|machine, now| machine.overview(now)))
        {
            (manifest.state, manifest.start_ns, manifest.end_ns) =
                (live.state, live.start.map(|t| t.0), live.end.map(|t| t.0));
        }
        let mut listed = listed(&coordinator.store.folder(&id), manifest);
        if let Some(publisher) = coordinator.publisher.get()
            && let Some((state, error)) = publisher.state_of(&id, listed.state)
        {
            listed.publish_url = Some(publisher.url_of(&id));
            (listed.publish_state, listed.publish_error) = (Some(state), error);
        }
        listed
    };
    coordinator.store.all().into_iter().map(describe).collect()
}

/// Clocks are probed only when asked for, so that an idle agent stays idle.
async fn nodes(coordinator: &Coordinator, selection: &Selection) -> Result<Vec<NodeInfo>> {
    let clock = FleetClock::anchor_now();
    let mut described = Vec::new();
    for (node, known) in coordinator.fleet.select(selection)? {
        let (presence, clock) = (coordinator.fleet.presence(&node), clock.clone());
        described.push(tokio::spawn(async move {
            let seen = match &presence {
                Presence::Online(link) => {
                    timeout(NODE_PATIENCE, link.probe(&clock, None)).await.ok().and_then(Result::ok)
                }
                _ => None,
            };
            let knot = seen.and_then(|seen| ClockFit::default().observe(seen));
            NodeInfo {
                node,
                online: knot.is_some(),
                labels: known.labels,
                allows_launch: known.allows_launch,
                host: known.facts.host,
                cpus: known.facts.cpus,
                cpu_model: known.facts.cpu_model,
                kernel: known.facts.kernel,
                clock_offset_ns: knot.map(|knot| knot.wall_offset_ns()),
                clock_error_ns: knot.map(|knot| knot.error_ns),
            }
        }));
    }
    let mut nodes = Vec::new();
    for node in described {
        nodes.push(node.await?);
    }
    Ok(nodes)
}
