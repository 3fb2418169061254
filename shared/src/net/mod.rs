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
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustix::net::sockopt::set_socket_recv_buffer_size;
use rustls::pki_types::CertificateDer;

pub use dial::{DialError, Dialled, connect_to, dial, is_vacated};
pub use frames::{answer, call, open_call, open_call_within, receive, receive_within, send};
pub use identity::Identity;

use crate::digest::Digest;
use crate::limits::HELLO_BYTES;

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
    transport.receive_window(RECEIVE_WINDOW.into()).datagram_receive_buffer_size(None);
    // Clusters are near. The default guess of 333 ms makes one lost handshake packet cost a second.
    transport.initial_rtt(Duration::from_millis(20));
    transport
}

/// The coordinator's socket. Must be called inside a tokio runtime.
pub fn listen(address: SocketAddr, identity: &Identity) -> Result<Endpoint> {
    let crypto = QuicServerConfig::try_from(tls::server(identity)?)?;
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    let mut transport = transport();
    transport.receive_window((HELLO_BYTES as u32).into());
    config.transport_config(Arc::new(transport));
    let socket = std::net::UdpSocket::bind(address).with_context(|| {
        format!("cannot listen on UDP {address}; choose another address with --listen")
    })?;
    set_socket_recv_buffer_size(&socket, SOCKET_BUFFER)?;
    Ok(Endpoint::new(lasting_keys(identity), Some(config), socket, Arc::new(TokioRuntime))?)
}

/// With these, a restarted coordinator can tell each peer at its next packet that its connection
/// is gone. Otherwise the peer would wait for the timeout.
fn lasting_keys(identity: &Identity) -> EndpointConfig {
    let key = hmac::Key::new(hmac::HMAC_SHA256, identity.derive("stateless reset").as_ref());
    let for_ids = identity.derive("connection IDs");
    let for_ids = u64::from_le_bytes(*for_ids.as_ref().first_chunk().expect("a tag has 32 bytes"));
    let mut config = EndpointConfig::new(Arc::new(key));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(for_ids)));
    // The default of one in 20 ms would keep most of a large fleet waiting.
    config.min_reset_interval(Duration::from_micros(100));
    config
}

/// Call once a peer has shown its ticket. Until then it may send no more than a hello.
pub fn widen(connection: &Connection) {
    connection.set_receive_window(RECEIVE_WINDOW.into());
}

/// The digest of the key that the peer proved it holds.
pub fn peer_key(connection: &Connection) -> Option<Digest> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    keys.first().map(|key| Digest::of(key))
}
