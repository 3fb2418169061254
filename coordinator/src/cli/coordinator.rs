//! Gets `record` its coordinator and its nodes.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use fleetprof_agent::StopSignals;
use fleetprof_shared::ticket::Role;
use tokio::time::{Duration, timeout};

use super::record_args::RecordArgs;
use crate::api::{NodeInfo, Order, Request};
use crate::client::Client;
use crate::local::Embedded;
use crate::placement::slurm::Allocation;

/// Starts one, with its agents. Breaks with the signal, if one comes first.
pub async fn start_own(
    args: &RecordArgs,
    order: &mut Order,
    result: &Path,
    signals: &mut StopSignals,
) -> Result<ControlFlow<i32, (Client, Embedded)>> {
    let placement = args.to_placement()?;
    let mut embedded =
        Embedded::start(&order.id, result, args.place.interface(), &placement).await?;
    let placed = tokio::select! {
        placed = embedded.place_agents(placement, order, !args.detached) => placed,
        signal = signals.next() => return Ok(ControlFlow::Break(signal)),
    };
    if let Err(error) = placed {
        // Ctrl-C also reaches an agent, and ends one that has only just been started.
        let signal = timeout(Duration::from_millis(20), signals.next()).await;
        embedded.finish(false).await;
        return signal.map(ControlFlow::Break).map_err(|_| error);
    }
    Ok(ControlFlow::Continue((Client::connect(embedded.ticket(Role::Operator)?).await?, embedded)))
}

pub async fn reach_standing(args: &RecordArgs, order: &mut Order, ticket: &Path) -> Result<Client> {
    let client = Client::open(ticket).await?;
    // Without Slurm's word, or with other names than Slurm's, the job is sought on every node.
    if let Some(job) = args.unplaced_slurm_job().map(Allocation::of).transpose()?.flatten() {
        let fleet: Vec<NodeInfo> = client.call(Request::Nodes(Default::default())).await?;
        job.select_in(&fleet, order);
    }
    Ok(client)
}
