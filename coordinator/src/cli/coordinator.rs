//! Gets `record` its coordinator and its nodes.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use fleetprof_agent::StopSignals;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::ticket::Role;
use tokio::time::{Duration, timeout};

use super::record_args::RecordArgs;
use crate::api::{Absentee, NodeInfo, Order, Request};
use crate::client::Client;
use crate::fleet::hostlist::NameIndex;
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
    if let Some(mut job) = args.unplaced_slurm_job().map(Allocation::of).transpose()?.flatten() {
        let fleet: Vec<NodeInfo> = client.call(Request::Nodes(Default::default())).await?;
        // Slurm mostly has the short name of a host that calls itself by its qualified one.
        let members = NameIndex::new(fleet.iter().map(|it| &it.node));
        let in_fleet = |name: &NodeName| members.closest(name).first().copied();
        job.keep(&[], &order.selection.exclude);
        order.selection.names = job.nodes.iter().filter_map(in_fleet).cloned().collect();
        let strangers = job.nodes.iter().enumerate().filter(|(_, name)| in_fleet(name).is_none());
        let absentee = |(index, name): (usize, &NodeName)| {
            let reason = "the job runs there, but no agent of the fleet has that name".into();
            Absentee { name: name.clone(), index, reason }
        };
        if !order.selection.names.is_empty() {
            order.absent = strangers.map(absentee).collect();
        }
    }
    Ok(client)
}
