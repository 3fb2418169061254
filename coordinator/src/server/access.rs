//! Answers the requests that change who may come in.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use fleetprof_shared::ticket::{Role, Ticket};
use serde_json::json;

use super::Coordinator;
use super::operator::Operator;
use crate::fleet::Presence;

/// Otherwise a ticket could outlive itself through another.
fn require_owner(operator: &Operator) -> Result<(), Problem> {
    let fix = "an issued ticket cannot make tickets; use the operator.ticket in the coordinator's \
               --state folder";
    operator.is_owner.then_some(()).ok_or_else(|| Problem::usage(fix))
}

pub async fn issue(
    coordinator: &Coordinator,
    operator: &Operator,
    role: Role,
    holder: Option<NodeName>,
    life: Option<Duration>,
) -> Result<Ticket> {
    require_owner(operator)?;
    let ticket = coordinator.credentials.issue(role, holder.map(|it| it.to_string()), life)?;
    let details = json!({"role": role, "grant": ticket.grant});
    coordinator.audit.require(&operator.actor, "ticket issue", details).await?;
    Ok(ticket)
}

pub async fn rotate(
    coordinator: &Arc<Coordinator>,
    operator: &Operator,
    role: Role,
    overlap: Duration,
) -> Result<Ticket> {
    require_owner(operator)?;
    let rotating = coordinator.clone();
    let ticket = blocking(move || rotating.credentials.rotate(role, overlap)).await?;
    let details = json!({"role": role, "overlap_s": overlap.as_secs_f64()});
    coordinator.audit.note(&operator.actor, "ticket rotate", details).await;
    Ok(ticket)
}

pub async fn revoke(
    coordinator: &Arc<Coordinator>,
    operator: &Operator,
    name: NodeName,
) -> Result<()> {
    let (revoking, revoked) = (coordinator.clone(), name.clone());
    let outcome = blocking(move || revoking.fleet.revoke(&revoked)).await;
    coordinator.node_changed(&name);
    outcome?;
    coordinator.audit.note(&operator.actor, "nodes revoke", json!({"node": name})).await;
    Ok(())
}

pub async fn forget(
    coordinator: &Arc<Coordinator>,
    operator: &Operator,
    name: NodeName,
) -> Result<()> {
    ensure!(
        !matches!(coordinator.fleet.presence(&name), Presence::Online(_)),
        Problem::usage(format!(
            "{name} is connected, and would only join again; stop its agent first (one that was killed \
             counts as gone after 10 s), or shut it out with `fleetprof nodes revoke {name}`"
        ))
    );
    let (forgetting, forgotten) = (coordinator.clone(), name.clone());
    blocking(move || forgetting.fleet.forget(&forgotten)).await?;
    coordinator.node_changed(&name);
    coordinator.audit.note(&operator.actor, "nodes forget", json!({"node": name})).await;
    Ok(())
}
