//! QUIC, with both sides authenticated. There is no other transport and no way to skip a check.

mod dial;
mod frames;
mod identity;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use rustls::pki_types::CertificateDer;

pub use dial::{DialError, Dialled, dial};
pub use frames::{answer, call, open_call, receive, receive_within, send};
pub use identity::Identity;

use crate::digest::Digest;

/// A peer that has been silent this long is gone. Recordings outlive the connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// What one peer can make us buffer. quinn's default is unlimited.
const RECEIVE_WINDOW: u32 = 4 << 20;

/// A whole fleet shares the coordinator's socket. The kernel caps this at `net.core.rmem_max`.
const SOCKET_BUFFER: usize = 8 << 20;

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport.max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
    transport.receive_window(RECEIVE_WINDOW.into());
    // Clusters are near. The default guess of 333 ms makes one lost handshake packet cost a second.
    transport.initial_rtt(Duration::from_millis(20));
    transport
}

/// The coordinator's socket. Must be called inside a tokio runtime.
pub fn listen(address: SocketAddr, identity: &Identity) -> Result<Endpoint> {
    let crypto = QuicServerConfig::try_from(tls::server(identity)?)?;
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(Arc::new(transport()));
    let socket = std::net::UdpSocket::bind(address).with_context(|| {
        format!("cannot listen on UDP {address}; choose another address with --listen")
    })?;
    set_socket_recv_buffer_size(&socket, SOCKET_BUFFER)?;
    Ok(Endpoint::new(EndpointConfig::default(), Some(config), socket, Arc::new(TokioRuntime))?)
}

/// The digest of the key that the peer proved it holds.
pub fn peer_key(connection: &Connection) -> Option<Digest> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    keys.first().map(|key| Digest::of(key))
}
