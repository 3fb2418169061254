//! Where an embedded coordinator listens, and what its tickets say.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fleetprof_shared::ticket::Role;

use super::Placement;

/// An agent gives each a head start over the next, and must get through all before it gives up.
const MOST_ADDRESSES: usize = 8;

/// Interfaces that lead only to this machine's own containers and guests.
const INWARD: [&str; 5] = ["docker", "br-", "veth", "virbr", "cni"];

#[derive(Clone)]
pub struct Interface {
    pub listen: Option<SocketAddr>,
    /// Hosts, each with a port if that is not the one listened on.
    pub advertise: Vec<(String, Option<u16>)>,
}

impl Interface {
    pub fn to_bind(&self, placement: &Placement) -> SocketAddr {
        let stays_here = matches!(placement, Placement::Here(_)) && self.advertise.is_empty();
        let usual = if stays_here { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        self.listen.unwrap_or((usual, 0).into())
    }

    /// Numbers rather than the host's name, which a cluster often resolves to the wrong network.
    /// Agents are mostly elsewhere and operators mostly here, so loopback is last or first.
    pub fn addresses(&self, bound: SocketAddr, role: Role) -> Vec<String> {
        let with_port = |ip| SocketAddr::new(ip, bound.port()).to_string();
        let mut addresses = match &self.advertise[..] {
            [] if bound.ip().is_unspecified() => outward(bound.is_ipv4()).map(with_port).collect(),
            [] => Vec::new(),
            given => Vec::from_iter(
                given.iter().map(|(host, port)| format!("{host}:{}", port.unwrap_or(bound.port()))),
            ),
        };
        let place = if role == Role::Operator { 0 } else { addresses.len() };
        addresses.insert(place, nearest(bound).to_string());
        addresses
    }
}

/// How this machine reaches its own socket.
pub fn nearest(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

fn outward(is_ipv4: bool) -> impl Iterator<Item = IpAddr> {
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|it| it.ip().is_ipv4() == is_ipv4 && !it.is_loopback() && !it.is_link_local());
    all.sort_by_key(|it| INWARD.iter().any(|prefix| it.name.starts_with(prefix)));
    all.into_iter().map(|it| it.ip()).take(MOST_ADDRESSES)
}
