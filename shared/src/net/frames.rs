//! Length-prefixed messages on QUIC streams. None of these is cancel-safe: a stream whose read or
//! write was abandoned must be dropped.

use anyhow::{Result, ensure};
use quinn::{Connection, RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::Breach;
use crate::problem::Problem;
use crate::units::written_size;
use crate::wire;

pub async fn send<T: Serialize>(stream: &mut SendStream, message: &T) -> Result<()> {
    let body = wire::encode(message);
    ensure!(body.len() <= wire::LIMIT, "a message of {} bytes is too large to send", body.len());
    stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat()).await?;
    Ok(())
}

pub async fn receive<T: DeserializeOwned>(stream: &mut RecvStream) -> Result<T> {
    receive_within(stream, wire::LIMIT).await
}

pub async fn receive_within<T: DeserializeOwned>(
    stream: &mut RecvStream,
    limit: usize,
) -> Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).await?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(
        length <= limit,
        Breach(format!(
            "a message of {length} bytes is over the limit of {}",
            written_size(limit as u64)
        ))
    );
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok(wire::decode(&body).map_err(|error| Breach(format!("a message is malformed ({error})")))?)
}

pub async fn answer<T: Serialize>(
    stream: &mut SendStream,
    reply: Result<T, Problem>,
) -> Result<()> {
    send(stream, &reply).await
}

/// Asks on a new stream. The error is a [`Problem`] exactly when the peer itself said no.
pub async fn call<T: DeserializeOwned>(
    connection: &Connection,
    request: &impl Serialize,
) -> Result<T> {
    Ok(open_call(connection, request).await?.0)
}

/// Like [`call`], for requests whose streams carry more after the reply.
pub async fn open_call<T: DeserializeOwned>(
    connection: &Connection,
    request: &impl Serialize,
) -> Result<(T, SendStream, RecvStream)> {
    open_call_within(connection, request, wire::LIMIT).await
}

pub async fn open_call_within<T: DeserializeOwned>(
    connection: &Connection,
    request: &impl Serialize,
    limit: usize,
) -> Result<(T, SendStream, RecvStream)> {
    let (mut outgoing, mut incoming) = connection.open_bi().await?;
    send(&mut outgoing, request).await?;
    let reply = receive_within::<Result<T, Problem>>(&mut incoming, limit).await??;
    Ok((reply, outgoing, incoming))
}
