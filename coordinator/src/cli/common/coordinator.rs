//! Starts or connects to the coordinator of a `record` or a `stacks`.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use fleetprof_shared::os::signals::StopSignals;
use fleetprof_shared::ticket::Role;
use tokio::time::{Duration, timeout};

use crate::api::{NodeInfo, OperatorRequest, RecordingRequest};
use crate::fleet::slurm_allocation::SlurmAllocation;
use crate::local::EmbeddedCoordinator;
use crate::local::placement::{ListenOptions, Placement};
use crate::transport::client::Client;

/// Starts an embedded coordinator and its agents. Breaks with the signal, if one arrives first.
pub async fn start_embedded(
    (placement, listen): (Placement, ListenOptions),
    shares_terminal: bool,
    request: &mut RecordingRequest,
    result: &Path,
    signals: &mut StopSignals,
) -> Result<ControlFlow<i32, (Client, EmbeddedCoordinator)>> {
    let mut embedded = EmbeddedCoordinator::start(&request.id, result, listen, &placement).await?;
    let placed = tokio::select! {
        placed = embedded.place_agents(placement, request, shares_terminal) => placed,
        signal = signals.next() => return Ok(ControlFlow::Break(signal)),
    };
    if let Err(error) = placed {
        // Ctrl-C also kills an agent that is just starting, so a signal may be the real cause.
        let signal = timeout(Duration::from_millis(20), signals.next()).await;
        embedded.finish(false).await;
        return signal.map(ControlFlow::Break).map_err(|_| error);
    }
    Ok(ControlFlow::Continue((Client::connect(embedded.ticket(Role::Operator)?).await?, embedded)))
}

/// The nodes of `slurm_job`, if it is given, become the request's.
pub async fn connect_standing(
    slurm_job: Option<&str>,
    request: &mut RecordingRequest,
    ticket: &Path,
) -> Result<Client> {
    let client = Client::open(ticket).await?;
    // If Slurm cannot be asked, or names the nodes differently, every node looks for the job.
    if let Some(id) = slurm_job
        && let Some(job) = SlurmAllocation::query(id)?
    {
        let fleet: Vec<NodeInfo> =
            client.call(OperatorRequest::ListNodes { selection: Default::default() }).await?;
        job.fill_in_request(&fleet, request);
    }
    Ok(client)
}
