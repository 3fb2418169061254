//! An operator's connection to a coordinator, embedded or standing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_core::ids::RecordingId;
use fleetprof_core::limits::{MAX_MESSAGE_BYTES, ProtocolViolation};
use fleetprof_core::problem::{Problem, ProblemKind};
use fleetprof_results::layout::{create_file, create_folder, logs_folder, raw_folder};
use fleetprof_results::manifest::RecordingState;
use fleetprof_shared::net::{ClientConnection, DialError, KeyPair, dial, open_call};
use fleetprof_shared::ticket::{Role, Ticket};
use quinn::{RecvStream, SendStream};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::time::{Duration, Instant, sleep};

use crate::api::{OperatorRequest, RecordingOverview, ResultFile};

/// How long a client that is waiting for a recording keeps dialling a lost coordinator.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const REDIAL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Client {
    ticket: Ticket,
    /// Read again on reconnecting, since a restarted coordinator may have another port.
    ticket_path: Option<PathBuf>,
    inner: ClientConnection,
}

impl Client {
    pub async fn connect(ticket: Ticket) -> Result<Self> {
        let inner = dial(&ticket, &KeyPair::generate()?, None).await.map_err(Problem::from)?;
        Ok(Self { ticket, ticket_path: None, inner })
    }

    /// A second connection to the same coordinator.
    pub fn redial(&self) -> impl Future<Output = Result<Self>> + use<> {
        Self::connect(self.ticket.clone())
    }

    pub async fn open(ticket_path: &Path) -> Result<Self> {
        Self::open_with_timeout(ticket_path, Duration::ZERO).await
    }

    /// Keeps dialling for `timeout`, since a silent coordinator may only be restarting.
    pub async fn open_with_timeout(ticket_path: &Path, timeout: Duration) -> Result<Self> {
        let (deadline, mut has_warned) = (Instant::now() + timeout, false);
        loop {
            let ticket = Ticket::read(ticket_path, Role::Operator)?;
            match dial(&ticket, &KeyPair::generate()?, None).await {
                Err(DialError::Unreachable { .. }) if Instant::now() < deadline => {}
                outcome => {
                    let inner = outcome.map_err(Problem::from)?;
                    return Ok(Self { ticket, ticket_path: Some(ticket_path.to_owned()), inner });
                }
            }
            if !std::mem::replace(&mut has_warned, true) {
                let limit = timeout.as_secs();
                tracing::warn!("the coordinator does not answer; dialling it for up to {limit} s");
            }
            sleep(REDIAL_INTERVAL).await;
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, request: OperatorRequest) -> Result<T> {
        Ok(self.open_call(&request).await?.0)
    }

    /// Like [`Self::call`], but also returns the request's stream.
    async fn open_call<T: DeserializeOwned>(
        &self,
        request: &OperatorRequest,
    ) -> Result<(T, SendStream, RecvStream)> {
        let ClientConnection { connection, peer, .. } = &self.inner;
        open_call(connection, peer, request, MAX_MESSAGE_BYTES).await.map_err(explain_error)
    }

    /// Returns the overview after the next change of state, or after a moment. Cancel-safe.
    pub async fn watch(
        &mut self,
        id: &RecordingId,
        seen: Option<RecordingState>,
    ) -> Result<RecordingOverview> {
        let request = OperatorRequest::WatchRecording { recording: id.clone(), seen };
        self.call_with_retry(id, request).await
    }

    /// Sends the request again if the connection is lost, so it must be idempotent. Cancel-safe.
    pub async fn call_with_retry<T: DeserializeOwned>(
        &mut self,
        id: &RecordingId,
        request: OperatorRequest,
    ) -> Result<T> {
        loop {
            match self.call(request.clone()).await {
                // The recording has started, so even a refused ticket is no longer a usage error.
                Err(error) if !error.is::<Problem>() => self.reconnect().await.map_err(|error| {
                    Problem::failure(format!(
                        "lost the coordinator ({error:#}); the recording may go on, so try `fleetprof fetch {id}` later"
                    ))
                })?,
                outcome => return outcome,
            }
        }
    }

    fn is_lost(&self) -> bool {
        self.inner.connection.close_reason().is_some()
    }

    async fn reconnect(&mut self) -> Result<()> {
        // An embedded coordinator's connection drops only on a suspend, which needs no warning.
        if self.ticket_path.is_some() {
            let limit = RECONNECT_TIMEOUT.as_secs();
            tracing::warn!("lost the coordinator; dialling it again for up to {limit} s");
        }
        let deadline = Instant::now() + RECONNECT_TIMEOUT;
        loop {
            sleep(REDIAL_INTERVAL).await;
            let attempt = match &self.ticket_path {
                Some(path) => Self::open(path).await,
                None => Self::connect(self.ticket.clone()).await,
            };
            let is_refusal = |problem: &Problem| problem.kind == ProblemKind::Usage;
            let error = attempt.as_ref().err();
            let is_final = error.is_none_or(|error| error.downcast_ref().is_some_and(is_refusal));
            if is_final || Instant::now() > deadline {
                return attempt.map(|client| *self = client);
            }
        }
    }

    pub async fn close(&self) {
        self.inner.close().await;
    }
}

/// Makes one request on a connection of its own.
pub async fn call_once<T: DeserializeOwned>(ticket: &Path, request: OperatorRequest) -> Result<T> {
    let client = Client::open(ticket).await?;
    let reply = client.call(request).await;
    client.close().await;
    reply
}

/// The result is a [`Problem`] exactly if repeating the request cannot help.
fn explain_error(error: anyhow::Error) -> anyhow::Error {
    match error {
        _ if error.is::<Problem>() => error,
        _ if error.is::<ProtocolViolation>() => Problem::from(error).into(),
        _ => error.context("lost the coordinator; check that it is running, and try again"),
    }
}

/// Copies results from the coordinator, which may restart or rewrite a result meanwhile.
impl Client {
    /// Asks for a snapshot or a stack dump of a running recording, and copies it.
    pub async fn take_and_copy(&mut self, request: OperatorRequest, to: &Path) -> Result<()> {
        // The coordinator keeps the result for as long as this stream is open.
        let (id, _stream, _) = loop {
            match self.open_call(&request).await {
                Err(_) if self.is_lost() => self.reconnect().await?,
                taken => break taken?,
            }
        };
        self.copy_result(&id, to, &[]).await.map(drop)
    }

    /// Copies the result's files, except those that are unchanged since `already` was listed.
    pub async fn copy_result(
        &mut self,
        id: &RecordingId,
        to: &Path,
        already: &[ResultFile],
    ) -> Result<Vec<ResultFile>> {
        let mut copied = already.to_vec();
        let list_files = || OperatorRequest::ListFiles { recording: id.clone() };
        let mut files: Vec<ResultFile> = self.call_with_retry(id, list_files()).await?;
        loop {
            let outcome = self.bring_up_to_date(id, to, &files, &mut copied).await;
            let was_lost = outcome.is_err() && self.is_lost();
            let listed: Vec<ResultFile> = self.call_with_retry(id, list_files()).await?;
            // A late node or exit code rewrites the tables, and a copy must not mix two versions.
            if !was_lost && rewritten_parts(&listed).eq(rewritten_parts(&files)) {
                return outcome.map(|()| copied);
            }
            files = listed;
        }
    }

    async fn bring_up_to_date(
        &self,
        id: &RecordingId,
        to: &Path,
        files: &[ResultFile],
        copied: &mut Vec<ResultFile>,
    ) -> Result<()> {
        for gone in copied.extract_if(.., |had| files.iter().all(|file| file.path != had.path)) {
            let _ = std::fs::remove_file(to.join(gone.path));
        }
        copied.retain(|had| files.contains(had));
        for file in files {
            if !copied.contains(file) {
                self.copy_file(id, &file.path, to).await?;
                copied.push(file.clone());
            }
        }
        Ok(())
    }

    pub async fn copy_file(&self, id: &RecordingId, path: &str, result: &Path) -> Result<()> {
        let is_part = ResultFile::is_part_of_result(path);
        ensure!(is_part, "the coordinator offered {path:?}, which is no part of a result");
        let (staged, target) = (raw_folder(result).join("copy.staged"), result.join(path));
        let copy = async {
            let request = OperatorRequest::GetFile { recording: id.clone(), path: path.to_owned() };
            let (length, _, mut incoming) = self.open_call::<u64>(&request).await?;
            let file = tokio::fs::File::from_std(create_file(&staged)?);
            let mut file = tokio::io::BufWriter::with_capacity(1 << 20, file);
            ensure!(tokio::io::copy(&mut incoming, &mut file).await? == length, "it was cut short");
            file.flush().await?;
            create_folder(target.parent().unwrap_or(result))?;
            Ok(tokio::fs::rename(&staged, &target).await?)
        };
        let shown = target.display();
        copy.await.with_context(|| format!("cannot copy {shown}; try `fleetprof fetch {id}`"))
    }
}

/// The files that may be replaced. The logs and the raw log only grow, while a command runs.
fn rewritten_parts(files: &[ResultFile]) -> impl Iterator<Item = &ResultFile> {
    let growing = [logs_folder, raw_folder].map(|folder| folder(Path::new("")));
    let grows = move |path: &Path| growing.iter().any(|folder| path.starts_with(folder));
    files.iter().filter(move |file| !grows(file.path.as_ref()))
}
