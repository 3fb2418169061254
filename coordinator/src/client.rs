//! An operator's connection to a coordinator, embedded or standing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_results::layout::{create_file, create_folder, raw_folder};
use fleetprof_results::manifest::State;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::net::{Dialled, Identity, call, dial, open_call};
use fleetprof_shared::problem::{Kind, Problem};
use fleetprof_shared::ticket::{Role, Ticket};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::time::{Duration, Instant, sleep};

use crate::api::{Overview, Request, ResultFile};

/// How long a wait for a recording outlasts its coordinator's absence.
const RECONNECT_FOR: Duration = Duration::from_secs(120);

pub struct Client {
    ticket: Ticket,
    /// Read again on reconnecting, since a restarted coordinator may have another port.
    ticket_path: Option<PathBuf>,
    dialled: Dialled,
}

impl Client {
    pub async fn connect(ticket: Ticket) -> Result<Self> {
        let dialled = dial(&ticket, &Identity::generate()?, None).await.map_err(Problem::from)?;
        Ok(Self { ticket, ticket_path: None, dialled })
    }

    pub async fn open(ticket_path: &Path) -> Result<Self> {
        let client = Self::connect(Ticket::read(ticket_path, Role::Operator)?).await?;
        Ok(Self { ticket_path: Some(ticket_path.to_owned()), ..client })
    }

    pub async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        call(&self.dialled.connection, &request).await.map_err(explain_loss)
    }

    /// The recording as it is after its next change of state, or after a moment. Cancel-safe.
    pub async fn watch(&mut self, id: &RecordingId, seen: Option<State>) -> Result<Overview> {
        self.insist(id, Request::Watch(id.clone(), seen)).await
    }

    /// For requests that are safe to repeat: outlasts a lost connection. Cancel-safe.
    pub async fn insist<T: DeserializeOwned>(
        &mut self,
        id: &RecordingId,
        request: Request,
    ) -> Result<T> {
        loop {
            match self.call(request.clone()).await {
                // Even a refused ticket is no mistake of usage by now, since something was launched.
                Err(error) if !error.is::<Problem>() => self.reconnect().await.map_err(|error| {
                    Problem::failure(format!(
                        "lost the coordinator ({error:#}); the recording may go on, so try `fleetprof fetch {id}` later"
                    ))
                })?,
                outcome => return outcome,
            }
        }
    }

    async fn reconnect(&mut self) -> Result<()> {
        // An embedded coordinator is never gone, but a suspended process does lose its connections.
        if self.ticket_path.is_some() {
            tracing::warn!(
                "lost the coordinator; dialling it again for up to {} s",
                RECONNECT_FOR.as_secs()
            );
        }
        let deadline = Instant::now() + RECONNECT_FOR;
        loop {
            sleep(Duration::from_millis(250)).await;
            let attempt = match &self.ticket_path {
                Some(path) => Self::open(path).await,
                None => Self::connect(self.ticket.clone()).await,
            };
            let is_refusal = |problem: &Problem| problem.kind == Kind::Usage;
            let is_final =
                attempt.as_ref().err().is_none_or(|it| it.downcast_ref().is_some_and(is_refusal));
            if is_final || Instant::now() > deadline {
                return attempt.map(|client| *self = client);
            }
        }
    }

    /// Takes a snapshot of a `--keep-last` recording, and copies it.
    pub async fn copy_snapshot(&self, of: &RecordingId, to: &Path) -> Result<()> {
        let request = Request::Snapshot(of.clone());
        let taken = open_call(&self.dialled.connection, &request).await;
        let (id, _keeps_it, _) = taken.map_err(explain_loss)?;
        self.copy_result(&id, to, &[]).await.map(drop)
    }

    /// Copies the result's files, other than those that are as they were in `already`.
    pub async fn copy_result(
        &self,
        id: &RecordingId,
        to: &Path,
        already: &[ResultFile],
    ) -> Result<Vec<ResultFile>> {
        let files: Vec<ResultFile> = self.call(Request::Files(id.clone())).await?;
        for file in files.iter().filter(|file| !already.contains(file)) {
            self.copy_file(id, &file.path, to).await?;
        }
        Ok(files)
    }

    pub async fn copy_file(&self, id: &RecordingId, path: &str, result: &Path) -> Result<()> {
        ensure!(
            ResultFile::is_part_of_result(path),
            "the coordinator offered {path:?}, which is no part of a result"
        );
        let (staged, target) = (raw_folder(result).join("copy.staged"), result.join(path));
        let copy = async {
            let request = Request::File(id.clone(), path.to_owned());
            let (length, _, mut incoming) =
                open_call::<u64>(&self.dialled.connection, &request).await?;
            let mut file = tokio::io::BufWriter::with_capacity(
                1 << 20,
                tokio::fs::File::from_std(create_file(&staged)?),
            );
            ensure!(tokio::io::copy(&mut incoming, &mut file).await? == length, "it was cut short");
            file.flush().await?;
            create_folder(target.parent().unwrap_or(result))?;
            Ok(tokio::fs::rename(&staged, &target).await?)
        };
        copy.await.with_context(|| {
            format!("cannot copy {}; try `fleetprof fetch {id}`", target.display())
        })
    }

    pub async fn close(&self) {
        self.dialled.close().await;
    }
}

/// One request, on a connection of its own.
pub async fn ask<T: DeserializeOwned>(ticket: &Path, request: Request) -> Result<T> {
    let client = Client::open(ticket).await?;
    let reply = client.call(request).await;
    client.close().await;
    reply
}

fn explain_loss(error: anyhow::Error) -> anyhow::Error {
    match error.is::<Problem>() {
        true => error,
        false => error.context("lost the coordinator; check that it is running, and try again"),
    }
}
