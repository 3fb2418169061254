//! Sends the machine's calls to agents, and stores the output and binaries that pulls bring.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use fleetprof_core::batch::{BatchKey, FileContent};
use fleetprof_core::limits::{ProtocolViolation, sanitize_peer_text};
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_results::layout::{create_folder, logs_folder};
use fleetprof_shared::os::files::is_out_of_space;
use fleetprof_shared::os::threads::blocking;
use fleetprof_shared::protocol::messages::AgentRequest::{
    ArmRecording, PullBatches, ReleaseRecording, SetTimeline,
};
use fleetprof_shared::protocol::messages::{OUTPUT_STREAMS, PullRequest, PullResponse};
use tokio::time::{Duration, Instant, timeout};

use super::RecordingRunner;
use crate::fleet::NodeLink;
use crate::recording::{NodeCall, NodeEvent, NodeReply};
use crate::store::binary_cache::files_in_batch;

/// The limit on each output stream of a node, whatever its agent allows.
const MAX_OUTPUT_GIB: u64 = 16;

/// Bounds the wait for the start to be logged, so that a stalled disk does not make nodes late.
const START_WRITE_TIMEOUT: Duration = Duration::from_millis(100);

/// All of a fleet's nodes name the same binaries at once, and one look at the cache serves them.
const FETCH_REUSE: Duration = Duration::from_secs(1);

impl RecordingRunner {
    pub(super) async fn send_timeline(
        self: Arc<Self>,
        index: usize,
        link: Option<NodeLink>,
        revision: u64,
        timeline: NodeTimeline,
    ) {
        // Once any node knows the start time, a restarted coordinator must find it in the log.
        let write_start = || async { _ = timeout(START_WRITE_TIMEOUT, self.log.flush()).await };
        self.has_written_start.get_or_init(write_start).await;
        let request = SetTimeline { recording: self.id.clone(), timeline };
        let received_at = async { link?.call(&request).await.ok() }.await;
        self.deliver(index, NodeEvent::TimelineSet(revision, received_at));
    }

    pub(super) async fn call(
        self: Arc<Self>,
        index: usize,
        link: Option<NodeLink>,
        call: NodeCall,
    ) {
        let needs_sync = self.inspect(|machine, _| machine.needs_log_sync(&call));
        let is_blocked = needs_sync && self.sync_log().await.is_err();
        let call = if is_blocked { call.without_acknowledgment() } else { Some(call) };
        let Some((link, call)) = link.zip(call) else {
            return self.deliver(index, NodeEvent::Replied(NodeReply::Failed));
        };
        let is_pull = matches!(call, NodeCall::Pull(_) | NodeCall::PullAndDrop(_));
        let mut reply = self.send(&link, call).await;
        // Without disk space for the command's output, a pull takes nothing but the progress.
        let no_space = reply.as_ref().err().filter(|error| is_out_of_space(error));
        let no_space = no_space.map(|error| format!("{error:#}"));
        if is_pull {
            self.deliver(index, NodeEvent::OutputError(no_space.clone()));
        }
        if no_space.is_some() {
            reply = self.send(&link, NodeCall::Inquire).await;
        }
        let reply = reply.unwrap_or_else(|error| self.reply_for(&link, error));
        self.deliver(index, NodeEvent::Replied(reply));
    }

    async fn send(&self, link: &NodeLink, call: NodeCall) -> Result<NodeReply> {
        let recording = self.id.clone();
        Ok(match call {
            NodeCall::Arm(assignment) => {
                NodeReply::Armed(link.call(&ArmRecording { recording, assignment }).await?)
            }
            NodeCall::Probe(best) => NodeReply::Probed(link.probe(&self.clock, best).await?),
            NodeCall::Pull(acknowledged) => tokio::select! {
                biased;
                // Storing the command's output would recreate a folder that has been deleted.
                _ = self.is_unwanted.wait() => NodeReply::Failed,
                pulled = self.pull(link, acknowledged) => NodeReply::Pulled(pulled?),
            },
            NodeCall::PullAndDrop(acknowledged) => {
                let options = PullRequest { acknowledged, ..PullRequest::default() };
                NodeReply::Pulled(link.pull(&PullBatches { recording, options }).await?)
            }
            NodeCall::Inquire => {
                let options = PullRequest { progress_only: true, ..PullRequest::default() };
                let mut pulled = link.pull(&PullBatches { recording, options }).await?;
                // The command's output was not asked for, so there may be more.
                (pulled.batches, pulled.has_more_output) = (Vec::new(), true);
                NodeReply::Pulled(pulled)
            }
            NodeCall::Release => {
                link.call::<()>(&ReleaseRecording { recording }).await?;
                NodeReply::Released
            }
        })
    }

    /// A call is retried, unless the agent refused it or broke the protocol.
    fn reply_for(&self, link: &NodeLink, error: Error) -> NodeReply {
        let problem = match error.downcast::<Problem>() {
            Ok(problem) => problem,
            Err(error) if error.is::<ProtocolViolation>() => {
                tracing::warn!(node = %link.hello.name, recording = %self.id, "refused: {error:#}");
                Problem::failure(format!("its agent was refused: {error:#}"))
            }
            Err(error) => {
                tracing::debug!(node = %link.hello.name, "a call failed: {error:#}");
                return NodeReply::Failed;
            }
        };
        NodeReply::Refused(Problem::new(problem.kind, sanitize_peer_text(&problem.message)))
    }

    async fn pull(&self, link: &NodeLink, acknowledged: Option<BatchKey>) -> Result<PullResponse> {
        let (folder, node) = (logs_folder(&self.result), &link.hello.name);
        let logs = OUTPUT_STREAMS.map(|stream| folder.join(format!("{node}.{stream}")));
        let paths = logs.clone();
        let measure = move || Ok(paths.map(|path| path.metadata().map_or(0, |log| log.len())));
        let lengths = blocking(measure).await?;
        let output_offsets = Some(lengths);
        let options = PullRequest { acknowledged, output_offsets, progress_only: false };
        let mut pulled = link.pull(&PullBatches { recording: self.id.clone(), options }).await?;
        let output = std::mem::take(&mut pulled.output);
        if output.iter().any(|bytes| !bytes.is_empty()) {
            let write = move || {
                let is_within = lengths.iter().all(|length| *length < MAX_OUTPUT_GIB << 30);
                ensure!(is_within, "it is over the limit of {MAX_OUTPUT_GIB} GiB");
                logs.iter().zip(output).try_for_each(|(path, bytes)| append(path, &bytes))
            };
            if let Err(error) = blocking(write).await {
                ensure!(!is_out_of_space(&error), error);
                pulled.has_more_output = false;
                let reason = format!("its output may be incomplete: {error:#}");
                pulled.progress.output_trouble.get_or_insert(reason);
            }
        }
        self.fetch_binaries(link, &pulled, false).await?;
        Ok(pulled)
    }

    /// Binaries are fetched before their batches are logged, so finalization never waits for one.
    pub(super) async fn fetch_binaries(
        &self,
        link: &NodeLink,
        pulled: &PullResponse,
        is_for_snapshot: bool,
    ) -> Result<()> {
        if pulled.batches.is_empty() {
            return Ok(());
        }
        let batches = pulled.batches.iter();
        let mut files = Vec::from_iter(batches.flat_map(|(_, bytes)| files_in_batch(bytes)));
        let is_fresh = |content: &FileContent| {
            !is_for_snapshot
                && lock(&self.fetched_at).get(content).is_some_and(|at| at.elapsed() < FETCH_REUSE)
        };
        files.retain(|(_, content)| !is_fresh(content));
        let (cache, id, result) = (self.cache.clone(), self.id.clone(), self.result.clone());
        let node = link.hello.name.clone();
        let files = blocking(move || {
            let pinned = match is_for_snapshot {
                true => cache.pin_for_snapshot(&files),
                false => cache.pin(&id, &result, &node, &files).map(|again| files.extend(again)),
            };
            pinned.unwrap_or_else(|error| tracing::debug!("cannot pin binaries: {error:#}"));
            Ok(files)
        });
        for (path, content) in files.await?.into_iter().filter(|(_, content)| !is_fresh(content)) {
            if let Err(error) = self.cache.fetch(link, &self.id, content).await {
                ensure!(!link.is_closed(), "{error:#}");
                tracing::warn!(node = %link.hello.name, "cannot fetch {path:?} for symbolization: {error:#}");
            } else if !is_for_snapshot {
                lock(&self.fetched_at).insert(content, Instant::now());
            }
        }
        Ok(())
    }
}

fn append(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        create_folder(path.parent().unwrap_or(path))?;
        File::options().create(true).append(true).mode(0o600).open(path)?.write_all(bytes)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
