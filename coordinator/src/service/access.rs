//! Operators, and the operations that change who may connect: tickets and revocations.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_core::time::{nanos, wall_clock_ns};
use fleetprof_shared::os::threads::{blocking, retry_write};
use fleetprof_shared::protocol::messages::Hello;
use fleetprof_shared::ticket::{Grant, Role, Ticket};
use serde_json::{Value, json};

use super::{Actor, Coordinator};
use crate::api::OperatorRequest;

/// An authenticated client, for the length of one connection.
pub struct Operator {
    coordinator: Arc<Coordinator>,
    pub hello: Hello,
    pub actor: Actor,
    /// The recordings whose fetch is already in the audit log.
    fetched: Mutex<HashSet<RecordingId>>,
}

impl Operator {
    pub fn new(coordinator: Arc<Coordinator>, hello: Hello, actor: Actor) -> Self {
        Self { coordinator, hello, actor, fetched: Mutex::default() }
    }

    /// Fails if the ticket has expired or been rotated. Returns whether it is of the newest secret.
    pub fn check(&self) -> Result<bool, Problem> {
        let Hello { secret, grant, .. } = &self.hello;
        self.coordinator.credentials.check(Role::Operator, secret, grant.as_ref())
    }

    /// Only the role's current ticket may make tickets, or an expiring one could renew itself.
    fn require_owner(&self) -> Result<(), Problem> {
        let fix = "an issued or rotated ticket cannot make tickets; use the operator.ticket in the \
                   coordinator's --state folder";
        let is_owner = self.check()? && self.hello.grant.is_none();
        is_owner.then_some(()).ok_or_else(|| Problem::usage(fix))
    }

    async fn audit(&self, action: &str, details: Value) {
        self.coordinator.audit.write_or_queue(&self.actor, action, details).await;
    }

    /// Writes the audit log's entry for a request, if it is logged on receipt. New recordings and
    /// changes of access are logged by their operations instead.
    pub async fn audit_request(&self, request: &OperatorRequest) {
        use OperatorRequest::*;
        let (action, details) = match request {
            ControlRecording { recording, action, when } => {
                let control = action.command_name();
                ("control", json!({"recording": recording, "control": control, "when": when}))
            }
            ListFiles { recording } | GetFile { recording, .. }
                if lock(&self.fetched).insert(recording.clone()) =>
            {
                ("fetch", json!({"recording": recording}))
            }
            TakeSnapshot { recording } => ("snapshot", json!({"recording": recording})),
            DumpStacks { recording, .. } => ("stacks", json!({"recording": recording})),
            AddSchedule(definition) => {
                let target = definition.plan.target.masked().to_args();
                ("schedule add", json!({"schedule": definition.name, "target": target}))
            }
            RemoveSchedule { schedule } => ("schedule remove", json!({"schedule": schedule})),
            _ => return,
        };
        self.audit(action, details).await;
    }

    pub async fn issue_ticket(
        &self,
        role: Role,
        holder: Option<NodeName>,
        lifetime: Option<Duration>,
    ) -> Result<Ticket> {
        self.require_owner()?;
        let Coordinator { credentials, audit, .. } = &*self.coordinator;
        let expires_ns = lifetime.map(|lifetime| wall_clock_ns().saturating_add(nanos(lifetime)));
        let grant = Grant { holder: holder.map(|name| name.to_string()), expires_ns };
        let ticket = credentials.issue(role, grant)?;
        let details = json!({"role": role, "grant": ticket.grant});
        audit.write_or_fail(&self.actor, "ticket issue", details).await.map(|()| ticket)
    }

    pub async fn rotate_ticket(&self, role: Role, overlap: Duration) -> Result<Ticket> {
        self.require_owner()?;
        let coordinator = self.coordinator.clone();
        let ticket = blocking(move || coordinator.credentials.rotate(role, overlap)).await?;
        let details = json!({"role": role, "overlap_s": overlap.as_secs_f64()});
        self.audit("ticket rotate", details).await;
        Ok(ticket)
    }

    pub async fn revoke_node(&self, name: NodeName) -> Result<()> {
        let (coordinator, revoked) = (self.coordinator.clone(), name.clone());
        let outcome = blocking(move || coordinator.fleet.revoke(&revoked)).await;
        self.coordinator.node_changed(&name);
        if !self.coordinator.fleet.revoked().contains(&name) {
            return outcome;
        }
        self.audit("nodes revoke", json!({"node": name})).await;
        let Err(error) = outcome else { return Ok(()) };
        let coordinator = self.coordinator.clone();
        retry_write(move || coordinator.fleet.save_revocations());
        Err(error.context(format!(
            "{name} is shut out, but a restart of the coordinator would undo that until it can be \
             saved, which is tried every few seconds"
        )))
    }

    pub async fn forget_node(&self, name: NodeName) -> Result<()> {
        ensure!(
            self.coordinator.fleet.link(&name).is_none(),
            Problem::usage(format!(
                "{name} is connected, and would only join again; stop its agent first (one that was \
                 killed counts as gone after 10 s), or shut it out with `fleetprof nodes revoke {name}`"
            ))
        );
        let (coordinator, forgotten) = (self.coordinator.clone(), name.clone());
        blocking(move || coordinator.fleet.forget(&forgotten)).await?;
        self.coordinator.node_changed(&name);
        self.audit("nodes forget", json!({"node": name})).await;
        Ok(())
    }
}
