//! Carries one call to a node over QUIC, and brings back its reply.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_results::layout::{create_folder, logs_folder};
use fleetprof_shared::batch::{BatchKey, files_of, names_in};
use fleetprof_shared::clock::FleetClock;
use fleetprof_shared::files::is_out_of_space;
use fleetprof_shared::limits::{Breach, tamed};
use fleetprof_shared::messages::{AgentRequest, OUTPUT_STREAMS, Peek, Pull, Pulled};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;

use super::{Call, Reply};
use crate::finalize::BinaryCache;
use crate::fleet::NodeLink;

/// For each output stream of a node, whatever its agent allows.
const OUTPUT_BYTES: u64 = 16 << 30;

pub struct Courier {
    pub id: RecordingId,
    pub result: PathBuf,
    pub clock: FleetClock,
    pub cache: Arc<BinaryCache>,
}

impl Courier {
    /// Fails only if there is no room for the command's output, and then takes nothing.
    pub async fn carry(&self, link: &NodeLink, call: Call) -> Result<Reply> {
        let id = self.id.clone();
        let reply = match call {
            Call::Arm(assignment) => {
                link.call(&AgentRequest::Arm(id, assignment)).await.map(Reply::Armed)
            }
            Call::Probe(best) => link.probe(&self.clock, best).await.map(Reply::Probed),
            Call::Pull { acknowledged, keep } => {
                self.pull(link, acknowledged, keep).await.map(Reply::Pulled)
            }
            Call::Inquire => {
                let request = AgentRequest::Pull(id, Pull { is_full: true, ..Pull::default() });
                // Its output was not asked for, so there may be more.
                let inquired = |pulled| Pulled { batches: Vec::new(), more_output: true, ..pulled };
                link.pull(&request).await.map(inquired).map(Reply::Pulled)
            }
            Call::Release => link.call(&AgentRequest::Release(id)).await.map(|()| Reply::Released),
        };
        reply.or_else(|error| Ok(match error.downcast::<Problem>() {
            Err(error) if is_out_of_space(&error) => return Err(error),
            Ok(problem) => Reply::Refused(Problem::new(problem.kind, tamed(&problem.message))),
            Err(error) if error.is::<Breach>() => {
                tracing::warn!(node = %link.hello.name, recording = %self.id, "refused: {error:#}");
                Reply::Refused(Problem::failure(tamed(&format!(
                    "its agent was refused: {error:#}"
                ))))
            }
            Err(error) => {
                tracing::debug!(node = %link.hello.name, "a call failed: {error:#}");
                Reply::Failed
            }
        }))
    }

    async fn pull(
        &self,
        link: &NodeLink,
        acknowledged: Option<BatchKey>,
        keep: bool,
    ) -> Result<Pulled> {
        let logs = OUTPUT_STREAMS
            .map(|stream| logs_folder(&self.result).join(format!("{}.{stream}", link.hello.name)));
        let measured = logs.clone();
        let lengths =
            blocking(move || Ok(measured.map(|path| path.metadata().map_or(0, |log| log.len()))))
                .await?;
        let request = AgentRequest::Pull(
            self.id.clone(),
            Pull { acknowledged, output_offsets: keep.then_some(lengths), is_full: false },
        );
        let mut pulled = link.pull(&request).await?;
        let output = std::mem::take(&mut pulled.output);
        if output.iter().any(|bytes| !bytes.is_empty()) {
            let write = move || {
                let is_within = lengths.iter().all(|length| *length < OUTPUT_BYTES);
                anyhow::ensure!(is_within, "it is over the limit of {} GiB", OUTPUT_BYTES >> 30);
                logs.iter().zip(output).try_for_each(|(path, bytes)| append(path, &bytes))
            };
            if let Err(error) = blocking(write).await {
                anyhow::ensure!(!is_out_of_space(&error), error);
                pulled.more_output = false;
                pulled
                    .progress
                    .trouble
                    .get_or_insert(format!("its output may be incomplete: {error:#}"));
            }
        }
        if keep {
            self.fetch_binaries(link, &pulled).await?;
        }
        Ok(pulled)
    }

    pub async fn peek(&self, link: &NodeLink, peek: Peek) -> Result<Pulled> {
        let pulled = link.pull(&AgentRequest::Peek(self.id.clone(), peek)).await?;
        self.fetch_binaries(link, &pulled).await.map(|()| pulled)
    }

    /// Binaries come before their batches are logged, so that finalization never waits for one.
    async fn fetch_binaries(&self, link: &NodeLink, pulled: &Pulled) -> Result<()> {
        // A batch that cannot be read is logged all the same, and finalization reports it.
        let batches = pulled.batches.iter();
        let modules =
            Vec::from_iter(batches.flat_map(|(_, it)| names_in(it).unwrap_or_default().0));
        for (path, content) in Vec::from_iter(files_of(&modules)) {
            if let Err(error) = self.cache.ensure(link, &self.id, content).await {
                anyhow::ensure!(!link.is_closed(), "{error:#}");
                tracing::warn!(node = %link.hello.name, "cannot fetch {path:?} for its names: {error:#}");
            }
        }
        Ok(())
    }
}

fn append(path: &PathBuf, bytes: &[u8]) -> Result<()> {
    let write = || {
        create_folder(path.parent().unwrap_or(path))?;
        File::options().create(true).append(true).mode(0o600).open(path)?.write_all(bytes)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
