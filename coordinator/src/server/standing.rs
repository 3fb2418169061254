//! A standing coordinator: its state folder, and the order in which its parts start and stop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fleetprof_agent::StopSignals;
use fleetprof_shared::files::{check_state_format, create_private_folder, lock_folder};
use fleetprof_shared::names::host_name;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use fleetprof_shared::ticket::Role;

use super::monitoring::Monitor;
use super::publishing::{self, Publisher};
use super::{Audit, Coordinator, Credentials, Store, schedules};
use crate::finalize::BinaryCache;
use crate::fleet::{Fleet, review_period};

pub struct Settings {
    pub state: PathBuf,
    pub listen: SocketAddr,
    pub advertise: Vec<(String, Option<u16>)>,
    pub metrics: Option<SocketAddr>,
    pub forget_after: Option<Duration>,
    pub max_nodes: Option<usize>,
    /// How long after the start a new recording waits for known agents to dial again.
    pub reconnect_grace: Duration,
    pub agent_ticket: Option<PathBuf>,
    pub publish: Option<publishing::Settings>,
}

impl Settings {
    /// For a bug report.
    fn listed(&self) -> Vec<(&'static str, String)> {
        let shown = |value: Option<String>| value.unwrap_or("not set".into());
        vec![
            ("state", self.state.display().to_string()),
            ("listen", self.listen.to_string()),
            ("advertise", Vec::from_iter(self.advertise.iter().map(|it| it.0.clone())).join(", ")),
            ("metrics", shown(self.metrics.map(|it| it.to_string()))),
            ("forget-after", shown(self.forget_after.map(|it| format!("{it:?}")))),
            ("max-nodes", shown(self.max_nodes.map(|it| it.to_string()))),
            ("publish", shown(self.publish.as_ref().map(|_| "set".into()))),
        ]
    }
}

/// Until a signal says to stop.
pub async fn serve(settings: Settings) -> Result<()> {
    let mut signals = StopSignals::install()?;
    let state = std::path::absolute(&settings.state)?;
    let _lock = lock_folder(&state)?.ok_or_else(|| {
        Problem::usage(format!(
            "another fleetprof is using {}; stop it, or choose another --state",
            state.display()
        ))
    })?;
    check_state_format(&state)?;
    let (results, listed) = (state.join("recordings"), settings.listed());
    create_private_folder(&results)?;
    let (publish, folder) = (settings.publish, results.clone());
    let publisher = blocking(|| publish.map(|it| Publisher::open(it, folder)).transpose()).await?;
    let monitor = settings.metrics.map(|address| Monitor::bind(address, &results)).transpose()?;
    let coordinator = Coordinator::start(
        settings.listen,
        Credentials::load_or_create(&state)?,
        Fleet::open(state.join("nodes.json"), settings.max_nodes, settings.reconnect_grace)?,
        Store::Many(results),
        BinaryCache::open_folder(state.join("binaries"))?,
        Audit::in_state(&state),
    )
    .await?;
    coordinator.settings.get_or_init(|| listed);

    // First, so that no schedule prunes a result that is yet to be published.
    publisher.map(|publisher| publisher.start(&coordinator)).transpose()?;
    schedules::start(&coordinator, &state)?;

    let bound = coordinator.address()?;
    let addresses = ticket_addresses(bound, &settings.advertise);
    tracing::info!("listening on UDP {bound}; the tickets say {}", addresses.join(" or "));
    let copy = settings.agent_ticket.map(|path| (Role::Agent, path));
    let own = [Role::Agent, Role::Operator].map(|role| (role, state.join(role.ticket_file())));
    coordinator.credentials.publish(addresses, copy.into_iter().chain(own).collect())?;
    // Only now, so that whoever waits for good health finds the tickets.
    if let Some(monitor) = monitor {
        tokio::spawn(monitor.serve(coordinator.clone()));
    }
    // It ends before the connections do, since nodes that the coordinator leaves have not departed.
    tokio::select! {
        _ = signals.next() => {}
        () = watch_departures(&coordinator, settings.forget_after) => {}
    }
    tracing::info!(
        "stopping; recordings go on at their nodes, and are picked up at the next start"
    );
    coordinator.close(Duration::from_secs(1)).await;
    Ok(())
}

async fn watch_departures(coordinator: &Arc<Coordinator>, forget_after: Option<Duration>) {
    loop {
        tokio::time::sleep(review_period(forget_after)).await;
        let coordinator = coordinator.clone();
        let review = move || {
            for name in coordinator.fleet.forget_departed(forget_after) {
                tracing::info!(node = %name, "forgotten, having been away for --forget-after");
                coordinator.node_changed(&name);
            }
            coordinator.fleet.save()
        };
        if let Err(error) = blocking(review).await {
            tracing::warn!("{error:#}");
        }
    }
}

fn ticket_addresses(bound: SocketAddr, advertised: &[(String, Option<u16>)]) -> Vec<String> {
    let address =
        |host: &str, port: Option<u16>| format!("{host}:{}", port.unwrap_or(bound.port()));
    match advertised {
        // Loopback serves commands on this machine, even where its own name does not resolve.
        [] if bound.ip().is_unspecified() => {
            vec![
                address(&host_name(), None),
                address(if bound.is_ipv4() { "127.0.0.1" } else { "[::1]" }, None),
            ]
        }
        [] => vec![bound.to_string()],
        _ => advertised.iter().map(|(host, port)| address(host, *port)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_never_carry_a_wildcard_address() {
        let bound = "0.0.0.0:7411".parse().unwrap();
        assert_eq!(
            ticket_addresses(bound, &[]),
            [format!("{}:7411", host_name()), "127.0.0.1:7411".into()]
        );
        let advertised = [("head".into(), None), ("[fd00::1]".into(), Some(9))];
        assert_eq!(ticket_addresses(bound, &advertised), ["head:7411", "[fd00::1]:9"]);
    }
}
