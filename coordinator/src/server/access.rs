//! What an operator may do, and the requests that change who may come in.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::{blocking, lock};
use fleetprof_shared::ticket::{Grant, Role, Secret, Ticket};
use quinn::Connection;
use serde_json::json;

use super::{Actor, Coordinator, retry_write};
use crate::fleet::Presence;

pub struct Operator {
    connection: Connection,
    secret: Secret,
    grant: Option<Grant>,
    pub actor: Actor,
    fetched: Mutex<HashSet<RecordingId>>,
}

impl Operator {
    pub fn new(connection: Connection, secret: Secret, grant: Option<Grant>, actor: Actor) -> Self {
        Self { connection, secret, grant, actor, fetched: Mutex::default() }
    }

    fn check(&self, coordinator: &Coordinator) -> Result<bool, Problem> {
        coordinator.credentials.check(Role::Operator, &self.secret, self.grant.as_ref())
    }

    /// If not, the peer is cut off. It then dials with the ticket as it is now, and hears any refusal.
    pub fn is_still_welcome(&self, coordinator: &Coordinator) -> bool {
        let close = |_: &Problem| {
            self.connection.close(0u32.into(), b"the ticket has expired or been rotated")
        };
        self.check(coordinator).inspect_err(close).is_ok()
    }

    /// Otherwise a ticket could outlive itself through another.
    fn require_owner(&self, coordinator: &Coordinator) -> Result<(), Problem> {
        let fix = "an issued or rotated ticket cannot make tickets; use the operator.ticket in the \
                   coordinator's --state folder";
        let is_owner = self.check(coordinator)? && self.grant.is_none();
        is_owner.then_some(()).ok_or_else(|| Problem::usage(fix))
    }

    pub fn is_first_fetch(&self, id: &RecordingId) -> bool {
        lock(&self.fetched).insert(id.clone())
    }
}

pub async fn issue(
    coordinator: &Coordinator,
    operator: &Operator,
    role: Role,
    holder: Option<NodeName>,
    life: Option<Duration>,
) -> Result<Ticket> {
    operator.require_owner(coordinator)?;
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
    operator.require_owner(coordinator)?;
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
    if !coordinator.fleet.revoked().contains(&name) {
        return outcome;
    }
    coordinator.audit.note(&operator.actor, "nodes revoke", json!({"node": name})).await;
    if outcome.is_err() {
        let saving = coordinator.clone();
        retry_write(move || saving.fleet.save_revocations());
    }
    outcome.with_context(|| {
        format!(
            "{name} is shut out, but a restart of the coordinator would undo that until it can be \
             saved, which is tried every few seconds"
        )
    })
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
