//! `serve`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use fleetprof_agent::StopSignals;
use fleetprof_shared::files::{create_private_folder, lock_folder};
use fleetprof_shared::names::host_name;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Role;

use super::args::ServeArgs;
use crate::finalize::BinaryCache;
use crate::fleet::Fleet;
use crate::server::{Coordinator, Credentials, Store};

pub async fn run(args: ServeArgs) -> Result<()> {
    let mut signals = StopSignals::install()?;
    let state = std::path::absolute(&args.state)?;
    let _lock = lock_folder(&state)?.ok_or_else(|| {
        Problem::usage(format!(
            "another fleetprof is using {}; stop it, or choose another --state",
            state.display()
        ))
    })?;
    let results = state.join("recordings");
    create_private_folder(&results)?;
    let coordinator = Coordinator::start(
        args.listen,
        Credentials::load_or_create(&state)?,
        Fleet::open(state.join("nodes.json"))?,
        Store::Many(results),
        BinaryCache::open_folder(state.join("binaries"))?,
    )
    .await?;

    let bound = coordinator.address()?;
    let addresses = ticket_addresses(bound, &args.advertise);
    tracing::info!("listening on UDP {bound}; the tickets say {}", addresses.join(" or "));
    for role in [Role::Agent, Role::Operator] {
        let path = state.join(role.ticket_file());
        coordinator.credentials.ticket(role, addresses.clone()).write(&path)?;
        tracing::info!("wrote {}", path.display());
    }
    signals.next().await;
    tracing::info!(
        "stopping; recordings go on at their nodes, and are picked up at the next start"
    );
    coordinator.close(Duration::from_secs(1)).await;
    Ok(())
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
    use crate::cli::units::advertised_address;

    #[test]
    fn tickets_never_carry_a_wildcard_address() {
        let bound = "0.0.0.0:7411".parse().unwrap();
        assert_eq!(
            ticket_addresses(bound, &[]),
            [format!("{}:7411", host_name()), "127.0.0.1:7411".into()]
        );
        let advertised = ["head", "head:9", "fd00::1", "[fd00::1]:9"]
            .map(|text| advertised_address(text).unwrap());
        assert_eq!(
            ticket_addresses(bound, &advertised),
            ["head:7411", "head:9", "[fd00::1]:7411", "[fd00::1]:9"]
        );
        assert!(advertised_address("0.0.0.0:7411").is_err());
    }
}
