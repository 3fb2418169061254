//! Lets peers in. A connection's role is fixed by its hello: an agent's streams are only ever read
//! as nudges, and an operator is never asked for samples.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::messages::{AgentHello, Hello, Nudge, PROTOCOL};
use fleetprof_shared::net::{answer, peer_key, receive_within};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use fleetprof_shared::ticket::Role;
use quinn::{Connection, Incoming, RecvStream};
use tokio::time::timeout;

use super::{Coordinator, operator};
use crate::fleet::NodeLink;

/// All that a stranger gets before showing a secret.
const HELLO_TIME: Duration = Duration::from_secs(10);
const HELLO_BYTES: usize = 256 << 10;

pub async fn admit_all(coordinator: Arc<Coordinator>) {
    while let Some(incoming) = coordinator.endpoint.accept().await {
        let (coordinator, peer) = (coordinator.clone(), incoming.remote_address());
        tokio::spawn(async move {
            match timeout(HELLO_TIME, greet(&coordinator, incoming))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok((connection, Some(hello))) => serve_agent(&coordinator, connection, hello).await,
                Ok((connection, None)) => serve_operator(&coordinator, &connection).await,
                Err(error) => tracing::info!("turned away {peer}: {error:#}"),
            }
        });
    }
}

async fn greet(
    coordinator: &Arc<Coordinator>,
    incoming: Incoming,
) -> Result<(Connection, Option<AgentHello>)> {
    let connection = incoming.await?;
    let (mut outgoing, mut incoming) = connection.accept_bi().await?;
    let verdict = check(coordinator, &connection, &mut incoming).await.map_err(Problem::from);
    answer(&mut outgoing, verdict.as_ref().map(drop).map_err(Problem::clone)).await?;
    if verdict.is_err() {
        // Closing first would let the peer discard the reason.
        let _ = timeout(Duration::from_secs(2), connection.closed()).await;
    }
    Ok((connection, verdict?))
}

async fn check(
    coordinator: &Arc<Coordinator>,
    connection: &Connection,
    stream: &mut RecvStream,
) -> Result<Option<AgentHello>> {
    let protocol: u32 = receive_within(stream, HELLO_BYTES).await?;
    ensure!(
        protocol == PROTOCOL,
        "the coordinator (fleetprof {}) speaks protocol {PROTOCOL} and its peer speaks {protocol}; \
         run the same version on both",
        env!("CARGO_PKG_VERSION")
    );
    let Hello { secret, agent } = receive_within(stream, HELLO_BYTES).await?;
    let role = if agent.is_some() { Role::Agent } else { Role::Operator };
    ensure!(
        coordinator.credentials.secret(role).matches(&secret),
        Problem::usage(format!(
            "the coordinator refused the ticket, whose secret is wrong; copy {} again from its \
             --state folder",
            role.ticket_file()
        ))
    );
    if let Some(hello) = agent.clone() {
        let (coordinator, key) =
            (coordinator.clone(), peer_key(connection).context("the agent showed no key")?);
        blocking(move || coordinator.admit(&hello, key)).await?;
    }
    Ok(agent)
}

async fn serve_agent(coordinator: &Arc<Coordinator>, connection: Connection, hello: AgentHello) {
    let link = NodeLink::new(connection.clone(), hello);
    let name = &link.hello.name;
    tracing::info!(node = %name, "joined from {}", connection.remote_address());
    coordinator.fleet.connect(link.clone());
    coordinator.node_changed(name);
    for id in link.hello.holds.iter().filter(|id| coordinator.runner(id).is_none()) {
        coordinator.settle_leftover(&link, id).await;
    }
    while let Ok(mut stream) = connection.accept_uni().await {
        if let Ok(Nudge(id)) = receive_within(&mut stream, HELLO_BYTES).await
            && let Some(runner) = coordinator.runner(&id)
        {
            runner.nudge(name);
        }
    }
    tracing::info!(node = %name, "left");
    coordinator.fleet.disconnect(&link);
    coordinator.node_changed(name);
}

async fn serve_operator(coordinator: &Arc<Coordinator>, connection: &Connection) {
    coordinator.operators.fetch_add(1, Ordering::Relaxed);
    while let Ok(stream) = connection.accept_bi().await {
        tokio::spawn(operator::handle(coordinator.clone(), stream));
    }
    coordinator.operators.fetch_sub(1, Ordering::Relaxed);
}
