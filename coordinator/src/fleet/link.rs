//! The connection to one agent.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fleetprof_shared::clock::{FleetClock, Observation, RoundTrip};
use fleetprof_shared::limits::{ANSWER_BYTES, MESSAGE_BYTES, tamed};
use fleetprof_shared::messages::{AgentHello, AgentRequest, Progress, Pulled};
use fleetprof_shared::net::open_call_within;
use fleetprof_shared::time::NodeTime;
use quinn::{Connection, RecvStream, SendStream};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// A dead peer is noticed sooner. This is for one that is connected but stuck.
const CALL_LIMIT: Duration = Duration::from_secs(60);

/// Bursts that overlap delay each other, so they take turns. A burst to a far or slow node is
/// mostly waiting, and passes its turn on early.
static PROBING: Semaphore = Semaphore::const_new(1);
const TURN_LENGTH: Duration = Duration::from_millis(4);
const TURN_PATIENCE: Duration = Duration::from_millis(500);

/// Those that have run out of patience, as a large fleet does when it is armed, go several at a time.
static CROWDED: Semaphore = Semaphore::const_new(16);
const CROWDED_TURN_LENGTH: Duration = Duration::from_millis(16);

#[derive(Clone)]
pub struct NodeLink {
    connection: Connection,
    pub hello: Arc<AgentHello>,
}

impl PartialEq for NodeLink {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.hello, &other.hello)
    }
}

impl NodeLink {
    pub fn new(connection: Connection, hello: AgentHello) -> Self {
        Self { connection, hello: Arc::new(hello) }
    }

    pub async fn call<T: DeserializeOwned>(&self, request: &AgentRequest) -> Result<T> {
        Ok(self.open(request, ANSWER_BYTES).await?.0)
    }

    /// For the requests whose answers have batches.
    pub async fn pull(&self, request: &AgentRequest) -> Result<Pulled> {
        let (mut pulled, ..) = self.open::<Pulled>(request, MESSAGE_BYTES).await?;
        let Progress { trouble, unmatched, .. } = &mut pulled.progress;
        [trouble, unmatched].into_iter().flatten().for_each(|text| *text = tamed(text));
        Ok(pulled)
    }

    async fn open<T: DeserializeOwned>(
        &self,
        request: &AgentRequest,
        limit: usize,
    ) -> Result<(T, SendStream, RecvStream)> {
        timeout(CALL_LIMIT, open_call_within(&self.connection, request, limit)).await?
    }

    /// For a request that is answered with a stream of bytes.
    pub async fn download(&self, request: &AgentRequest) -> Result<RecvStream> {
        let ((), _, incoming) = self.open(request, ANSWER_BYTES).await?;
        Ok(incoming)
    }

    /// `best` is the fastest recent round trip.
    pub async fn probe(&self, clock: &FleetClock, best: Option<Duration>) -> Result<Observation> {
        let (turn, length) = match timeout(TURN_PATIENCE, PROBING.acquire()).await {
            Ok(turn) => (turn, TURN_LENGTH),
            Err(_) => (CROWDED.acquire().await, CROWDED_TURN_LENGTH),
        };
        let mut burst = pin!(self.burst(clock, best));
        if let Ok(seen) = timeout(length, &mut burst).await {
            return seen;
        }
        drop(turn);
        timeout(CALL_LIMIT, burst).await?
    }

    async fn burst(&self, clock: &FleetClock, best: Option<Duration>) -> Result<Observation> {
        let (wall_shift_ns, mut outgoing, mut incoming) =
            open_call_within(&self.connection, &AgentRequest::Probe, ANSWER_BYTES).await?;
        let mut trips = Vec::new();
        while !RoundTrip::are_enough(&trips, best) {
            let (mut answer, sent) = ([0; 8], clock.now());
            outgoing.write_all(&[0]).await?;
            incoming.read_exact(&mut answer).await?;
            trips.push(RoundTrip {
                sent,
                node: NodeTime(i64::from_le_bytes(answer)),
                received: clock.now(),
            });
        }
        Observation::from_burst(&trips, wall_shift_ns)
            .context("the node's clock jumped while it was probed")
    }

    pub fn is_closed(&self) -> bool {
        self.connection.close_reason().is_some()
    }

    pub fn close(&self, reason: &str) {
        self.connection.close(0u32.into(), reason.as_bytes());
    }
}
