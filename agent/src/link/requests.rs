//! Answers the coordinator's requests. Whatever touches the disk runs on another thread, so that
//! clock probes are answered at once.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_shared::clock::{node_now, wall_shift_ns};
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::net::{answer, receive};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use quinn::{RecvStream, SendStream};

use crate::session::Sessions;

const CHUNK_BYTES: usize = 256 << 10;

pub async fn handle(sessions: Arc<Sessions>, (outgoing, incoming): (SendStream, RecvStream)) {
    if let Err(error) = respond(sessions, outgoing, incoming).await {
        tracing::debug!("a request went unanswered: {error:#}");
    }
}

async fn respond(
    sessions: Arc<Sessions>,
    mut outgoing: SendStream,
    mut incoming: RecvStream,
) -> Result<()> {
    let out = &mut outgoing;
    match receive(&mut incoming).await? {
        AgentRequest::Probe => {
            answer(out, Ok(wall_shift_ns())).await?;
            while incoming.read_exact(&mut [0]).await.is_ok() {
                out.write_all(&node_now().0.to_le_bytes()).await?;
            }
            Ok(())
        }
        AgentRequest::Arm(id, assignment) => {
            answer(out, off_thread(move || sessions.arm(id, &assignment)).await).await
        }
        AgentRequest::Steer(id, steering) => {
            let heard =
                sessions.get(&id).map(|session| session.steer(steering)).map(|()| node_now());
            answer(out, heard.map_err(Problem::from)).await
        }
        AgentRequest::Pull(id, pull) => {
            answer(out, off_thread(move || Ok(sessions.get(&id)?.pull(pull))).await).await
        }
        AgentRequest::Peek(id, peek) => {
            answer(out, off_thread(move || sessions.get(&id)?.peek(peek)).await).await
        }
        AgentRequest::Processes(id) => {
            answer(out, sessions.get(&id).map(|session| session.processes()).map_err(Problem::from))
                .await
        }
        AgentRequest::Binary(id, digest) => {
            let find =
                move || sessions.get(&id)?.spool.binary(digest).context("it is no longer there");
            match off_thread(find).await {
                Ok(file) => send_file(out, file).await,
                Err(problem) => answer::<()>(out, Err(problem)).await,
            }
        }
        AgentRequest::Examine(named) => {
            answer(out, off_thread(move || Ok(crate::examine(&named))).await).await
        }
        AgentRequest::Diagnose => {
            answer(out, off_thread(move || Ok(sessions.settings.diagnosis())).await).await
        }
        AgentRequest::Release(id) => {
            let release = move || {
                sessions.release(&id);
                Ok(())
            };
            answer(out, off_thread(release).await).await
        }
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, Problem> {
    Ok(blocking(work).await?)
}

/// The coordinator checks the digest, so a read that fails or a file that changed does no harm.
async fn send_file(outgoing: &mut SendStream, file: Arc<File>) -> Result<()> {
    answer(outgoing, Ok(())).await?;
    let mut offset = 0;
    loop {
        let file = file.clone();
        let chunk = blocking(move || {
            let mut chunk = vec![0; CHUNK_BYTES];
            let length = file.read_at(&mut chunk, offset)?;
            chunk.truncate(length);
            Ok(chunk)
        })
        .await?;
        if chunk.is_empty() {
            return Ok(());
        }
        offset += chunk.len() as u64;
        outgoing.write_chunk(chunk.into()).await?;
    }
}
