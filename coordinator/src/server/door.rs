//! Lets peers in. A connection's role is fixed by its hello: an agent's streams are only ever read
//! as nudges, and an operator is never asked for samples.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::limits::{DESCRIPTION_BYTES, HELLO_BYTES, tamed};
use fleetprof_shared::messages::{AgentHello, Hello, Nudge, PROTOCOL};
use fleetprof_shared::net::{answer, peer_key, receive_within, widen};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use fleetprof_shared::ticket::{Grant, Role, Secret};
use fleetprof_shared::wire;
use quinn::{Connection, Incoming, RecvStream, SendStream};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::access::Operator;
use super::{Actor, Coordinator, operator};
use crate::fleet::NodeLink;

/// All that a stranger gets before showing a secret.
const HELLO_TIME: Duration = Duration::from_secs(10);

/// Past half of these, a peer must first show that its address is its own. Others dial again.
const MOST_STRANGERS: usize = 2048;
const MOST_OPERATORS: usize = 256;

/// Each nudge costs a pull and a knot.
const NUDGE_GAP: Duration = Duration::from_millis(2);

const USER_BYTES: usize = 256;

enum Peer {
    Agent(AgentHello, Digest),
    Operator(Secret, Option<Grant>),
}

pub async fn admit_all(coordinator: Arc<Coordinator>) {
    let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
    while let Some(incoming) = coordinator.endpoint.accept().await {
        if strangers.available_permits() < MOST_STRANGERS / 2
            && !incoming.remote_address_validated()
        {
            let _ = incoming.retry();
            continue;
        }
        let Ok(place) = strangers.clone().try_acquire_owned() else { continue };
        let coordinator = coordinator.clone();
        tokio::spawn(async move {
            let mut actor = Actor { address: Some(incoming.remote_address()), ..Actor::default() };
            let greeted = timeout(HELLO_TIME, greet(&coordinator, incoming, &mut actor)).await;
            drop(place);
            match greeted.unwrap_or_else(|late| Err(late.into())) {
                Ok((connection, Peer::Agent(hello, key))) => {
                    serve_agent(&coordinator, connection, hello, key, &actor).await
                }
                Ok((connection, Peer::Operator(secret, grant))) => {
                    serve_operator(&coordinator, &connection, (secret, grant), actor).await
                }
                Err(error) => tracing::debug!("{actor:?} was not let in: {error:#}"),
            }
        });
    }
}

async fn greet(
    coordinator: &Arc<Coordinator>,
    incoming: Incoming,
    actor: &mut Actor,
) -> Result<(Connection, Peer)> {
    let connection = incoming.await?;
    let (mut outgoing, mut incoming) = connection.accept_bi().await?;
    match check(coordinator, &connection, &mut incoming, actor).await {
        Ok(peer) => {
            widen(&connection);
            answer(&mut outgoing, Ok(())).await.map(|()| (connection, peer))
        }
        Err(error) => {
            let problem = Problem::from(error);
            turn_away(coordinator, &connection, outgoing, actor, problem.clone()).await;
            Err(problem.into())
        }
    }
}

async fn turn_away(
    coordinator: &Coordinator,
    connection: &Connection,
    mut outgoing: SendStream,
    actor: &Actor,
    problem: Problem,
) {
    coordinator.audit.refused(actor, &tamed(&problem.message)).await;
    let _ = answer::<()>(&mut outgoing, Err(problem)).await;
    // Closing first would let the peer discard the reason.
    let _ = timeout(Duration::from_secs(2), connection.closed()).await;
    connection.close(0u32.into(), b"refused");
}

async fn check(
    coordinator: &Arc<Coordinator>,
    connection: &Connection,
    stream: &mut RecvStream,
    actor: &mut Actor,
) -> Result<Peer> {
    let protocol: u32 = receive_within(stream, HELLO_BYTES).await?;
    ensure!(
        protocol == PROTOCOL,
        "the coordinator is fleetprof {}, with protocol {PROTOCOL}, and this program has protocol \
         {protocol}; upgrade {}, so that both are the same version",
        env!("CARGO_PKG_VERSION"),
        if protocol < PROTOCOL { "this program" } else { "the coordinator" }
    );
    let Hello { secret, grant, user, agent } = receive_within(stream, HELLO_BYTES).await?;
    actor.user = Some(tamed(&user[..user.floor_char_boundary(USER_BYTES)]));
    let role = if agent.is_some() { Role::Agent } else { Role::Operator };
    let checked = coordinator.credentials.check(role, &secret, grant.as_ref());
    actor.holder = grant.as_ref().filter(|_| checked.is_ok()).and_then(|it| it.holder.clone());
    let Some(hello) = agent else {
        checked?;
        ensure!(
            coordinator.operators.load(Ordering::Relaxed) < MOST_OPERATORS,
            "the coordinator has {MOST_OPERATORS} operators connected, which is the limit; try again"
        );
        return Ok(Peer::Operator(secret, grant));
    };
    let key = peer_key(connection).context("the agent showed no key")?;
    // A ticket is for joining. From then on a node is known by its key.
    let is_new = !coordinator.fleet.knows(&hello.name, key);
    if is_new {
        checked?;
        check_name(&hello, actor)?;
    }
    ensure!(
        wire::encode(&(&hello.labels, &hello.facts)).len() <= DESCRIPTION_BYTES,
        Problem::usage(format!(
            "the labels are over the limit of {} KiB; give fewer",
            DESCRIPTION_BYTES >> 10
        ))
    );
    let (admitting, admitted) = (coordinator.clone(), hello.clone());
    blocking(move || admitting.admit(&admitted, key)).await?;
    if is_new {
        coordinator.audit.note(actor, "join", json!({"node": hello.name, "key": key})).await;
    }
    Ok(Peer::Agent(hello, key))
}

fn check_name(hello: &AgentHello, actor: &Actor) -> Result<(), Problem> {
    match actor.holder.as_ref().filter(|holder| *holder != hello.name.as_str()) {
        Some(holder) => Err(Problem::usage(format!(
            "the ticket is for the node {holder}, and not for {}; give --name {holder}, or use another",
            hello.name
        ))),
        None => Ok(()),
    }
}

async fn serve_agent(
    coordinator: &Arc<Coordinator>,
    connection: Connection,
    hello: AgentHello,
    key: Digest,
    actor: &Actor,
) {
    let link = NodeLink::new(connection.clone(), hello);
    let name = &link.hello.name;
    tracing::info!(node = %name, "joined from {}", connection.remote_address());
    coordinator.fleet.connect(link.clone(), key);
    coordinator.node_changed(name);
    for id in link.hello.holds.iter().filter(|id| coordinator.runner(id).is_none()) {
        coordinator.settle_leftover(&link, id).await;
    }
    let take_nudges = async {
        while let Ok(mut stream) = connection.accept_uni().await {
            if let Ok(Nudge(id)) = receive_within(&mut stream, HELLO_BYTES).await
                && let Some(runner) = coordinator.runner(&id)
            {
                runner.nudge(name);
                tokio::time::sleep(NUDGE_GAP).await;
            }
        }
    };
    tokio::select! {
        () = take_nudges => {}
        Ok((outgoing, _request)) = connection.accept_bi() => {
            let problem = Problem::usage(format!("{name} is an agent, and only an operator may make requests"));
            turn_away(coordinator, &connection, outgoing, actor, problem).await;
        }
    }
    tracing::info!(node = %name, "left");
    coordinator.fleet.disconnect(&link);
    coordinator.node_changed(name);
}

async fn serve_operator(
    coordinator: &Arc<Coordinator>,
    connection: &Connection,
    (secret, grant): (Secret, Option<Grant>),
    actor: Actor,
) {
    coordinator.operators.fetch_add(1, Ordering::Relaxed);
    let operator = Arc::new(Operator::new(connection.clone(), secret, grant, actor));
    while let Ok(stream) = connection.accept_bi().await {
        tokio::spawn(operator::handle(coordinator.clone(), operator.clone(), stream));
    }
    coordinator.operators.fetch_sub(1, Ordering::Relaxed);
}
