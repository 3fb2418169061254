//! Reaching the coordinator that a ticket names.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, Endpoint};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::tls::{self, PinnedKey};
use super::{Identity, KEEP_ALIVE, receive, send, transport};
use crate::messages::{AgentHello, Hello, PROTOCOL};
use crate::names::user_at_host;
use crate::problem::Problem;
use crate::ticket::Ticket;

const PATIENCE: Duration = Duration::from_secs(5);

/// The head start that each of a ticket's addresses has over the next.
const STAGGER: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(
        "cannot reach the coordinator at {addresses}: {cause:#}; check that `fleetprof serve` is \
         running and that UDP to it is not blocked"
    )]
    Unreachable { addresses: String, cause: anyhow::Error },
    /// Something else answers at the ticket's address.
    #[error(transparent)]
    WrongKey(Problem),
    #[error(transparent)]
    Refused(Problem),
}

impl From<DialError> for Problem {
    fn from(error: DialError) -> Self {
        match error {
            DialError::WrongKey(problem) | DialError::Refused(problem) => problem,
            unreachable => Self::failure(unreachable.to_string()),
        }
    }
}

#[derive(Clone)]
pub struct Dialled {
    pub connection: Connection,
    endpoint: Endpoint,
}

impl Dialled {
    /// Says goodbye, so that the coordinator need not wait for a timeout.
    pub async fn close(&self) {
        self.connection.close(0u32.into(), b"done");
        // The packet leaves at once. The rest of `wait_idle` only listens for stragglers.
        let _ = timeout(Duration::from_millis(5), self.endpoint.wait_idle()).await;
    }
}

/// Connects and says hello, as an agent or else as an operator.
pub async fn dial(
    ticket: &Ticket,
    identity: &Identity,
    agent: Option<AgentHello>,
) -> Result<Dialled, DialError> {
    let pin = Arc::new(PinnedKey::new(ticket.key));
    let (secret, grant) = (ticket.secret.clone(), ticket.grant.clone());
    let hello = Hello { secret, grant, user: user_at_host(), agent };
    let attempt = async {
        let dialled =
            first_to_answer(&ticket.addresses, client_config(identity, pin.clone())?).await?;
        let (mut outgoing, mut incoming) = dialled.connection.open_bi().await?;
        send(&mut outgoing, &PROTOCOL).await?;
        // A coordinator of another version answers without waiting for this.
        let sent = send(&mut outgoing, &hello).await;
        let welcome: Result<(), Problem> =
            receive(&mut incoming).await.map_err(|error| sent.err().unwrap_or(error))?;
        Ok(welcome.map(|()| dialled))
    };
    let addresses = ticket.addresses.join(" or ");
    let silence = |_| Err(anyhow!("no answer in {} s", PATIENCE.as_secs()));
    match timeout(PATIENCE, attempt).await.unwrap_or_else(silence) {
        Ok(welcome) => welcome.map_err(DialError::Refused),
        Err(_) if pin.saw_another() => Err(DialError::WrongKey(Problem::usage(format!(
            "the ticket is not for the coordinator at {addresses}, which has a different key; copy \
             the ticket again from that coordinator's --state folder"
        )))),
        Err(cause) => Err(DialError::Unreachable { addresses, cause }),
    }
}

/// The connection alone, with no hello.
pub async fn connect_to(ticket: &Ticket, identity: &Identity) -> Result<Dialled> {
    let config = client_config(identity, Arc::new(PinnedKey::new(ticket.key)))?;
    first_to_answer(&ticket.addresses, config).await
}

/// Whether the host says that nothing has this port. Silence, as in a partition, is not that.
pub async fn is_vacated(address: SocketAddr) -> bool {
    let ask = async {
        let socket = UdpSocket::bind(local_address_for(address)).await?;
        socket.connect(address).await?;
        socket.send(&[0]).await?;
        socket.ready(Interest::ERROR).await?;
        socket.take_error()
    };
    let answer = timeout(Duration::from_secs(1), ask).await;
    matches!(answer, Ok(Ok(Some(error))) if error.kind() == ErrorKind::ConnectionRefused)
}

fn client_config(identity: &Identity, pin: Arc<PinnedKey>) -> Result<ClientConfig> {
    let crypto = QuicClientConfig::try_from(tls::client(identity, pin)?)?;
    let mut transport = transport();
    transport.keep_alive_interval(Some(KEEP_ALIVE));
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

async fn first_to_answer(addresses: &[String], config: ClientConfig) -> Result<Dialled> {
    let mut failure = anyhow!("the ticket has no address");
    let mut attempts = JoinSet::new();
    let mut delay = Duration::ZERO;
    for address in addresses {
        match tokio::net::lookup_host(address).await {
            Ok(found) => found.for_each(|address| {
                attempts.spawn(connect(address, config.clone(), delay));
                delay += STAGGER;
            }),
            Err(error) => failure = anyhow!("cannot resolve {address}: {error}"),
        }
    }
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Ok(dialled) => return Ok(dialled),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn connect(address: SocketAddr, config: ClientConfig, delay: Duration) -> Result<Dialled> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let endpoint = Endpoint::client(local_address_for(address))?;
    let connection = endpoint.connect_with(config, address, "fleetprof")?.await?;
    Ok(Dialled { connection, endpoint })
}

fn local_address_for(peer: SocketAddr) -> SocketAddr {
    let local = match peer.ip() {
        ip if ip.is_loopback() => ip,
        ip if ip.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(local, 0)
}
