//! An `ssh` or `srun` process with agents at its far end. The agents read their ticket from its
//! stdin and exit when that closes, so they end with `record`, however it ends.

use std::collections::{HashMap, VecDeque};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use fleetprof_core::ids::NodeName;
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_core::text::{group_by_message, printable};
use fleetprof_shared::protocol::placement::{AGENT_ERROR_PREFIX, RemoteAgentConfig};
use itertools::Itertools;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::{Duration, Instant, sleep, timeout, timeout_at};

use crate::api::{AbsentNode, RecordingRequest};
use crate::fleet::{Fleet, NodeSelection};

/// An agent that cannot connect reports that within 15 s. The rest is for a slow `srun`.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The time that agents get to exit and clean up.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Bounds the wait for the end of stderr, which a shared ssh connection keeps open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(200);

/// Only the last lines of stderr are shown, since a banner comes first and the cause last.
const LINES_KEPT: usize = 2;

/// Why each node's agent did not join.
type Failures = HashMap<NodeName, String>;

#[derive(Default)]
struct StderrLog {
    agent_errors: HashMap<String, String>,
    /// The nodes on which `srun` could not start a task, each with the cause.
    launch_errors: HashMap<String, String>,
    other_lines: VecDeque<String>,
}

pub struct RemoteProcess {
    pub child: Child,
    stderr_log: Arc<Mutex<StderrLog>>,
    reader: Option<JoinHandle<()>>,
    nodes: Vec<NodeName>,
}

impl RemoteProcess {
    pub fn start(command: &mut Command, nodes: Vec<NodeName>) -> std::io::Result<Self> {
        // A separate process group keeps Ctrl-C from the agents, which must still send their data.
        command.process_group(0).kill_on_drop(true).stdin(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, stderr_log) = (command.spawn()?, Arc::<Mutex<StderrLog>>::default());
        let reader =
            child.stderr.take().map(|pipe| tokio::spawn(read_stderr(pipe, stderr_log.clone())));
        Ok(Self { child, stderr_log, reader, nodes })
    }

    /// Ignores a write error, since the process's exit and stderr explain it better.
    pub async fn send(&mut self, bytes: &[u8]) {
        if let Some(stdin) = &mut self.child.stdin {
            let _ = stdin.write_all(bytes).await;
        }
    }

    /// Sends the ticket, and waits until each agent has joined or failed.
    pub async fn send_ticket(&mut self, config: &RemoteAgentConfig, fleet: &Fleet) -> Failures {
        let line = serde_json::to_string(config).expect("a ticket is plain data") + "\n";
        self.send(line.as_bytes()).await;
        let (deadline, mut awaited) = (Instant::now() + JOIN_TIMEOUT, self.nodes.clone());
        while !self.has_exited() && Instant::now() < deadline {
            awaited.retain(|name| fleet.link(name).is_none());
            if awaited.iter().all(|name| self.agent_error(name).is_some()) {
                break;
            }
            sleep(Duration::from_millis(5)).await;
        }
        self.nodes.retain(|name| !awaited.contains(name));
        let timed_out = format!("its agent did not join within {} s", JOIN_TIMEOUT.as_secs());
        let cause = self.stderr_tail(&timed_out).await;
        let reason = |name| self.agent_error(name).unwrap_or(cause.clone());
        awaited.iter().map(|name| (name.clone(), reason(name))).collect()
    }

    fn agent_error(&self, name: &NodeName) -> Option<String> {
        lock(&self.stderr_log).agent_errors.get(name.as_str()).cloned()
    }

    pub fn launch_error(&self, name: &NodeName) -> Option<String> {
        lock(&self.stderr_log).launch_errors.get(name.as_str()).cloned()
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Returns the last lines of stderr, or `otherwise` if there are none.
    pub async fn stderr_tail(&mut self, otherwise: &str) -> String {
        if self.has_exited()
            && let Some(reader) = self.reader.take()
        {
            let _ = timeout(STDERR_TIMEOUT, reader).await;
        }
        let lines = &lock(&self.stderr_log).other_lines;
        if lines.is_empty() { otherwise.to_owned() } else { lines.iter().join("; ") }
    }

    /// Closes stdin, and waits for the agents to exit and clean up.
    pub async fn shut_down(mut self) {
        let _ = timeout(EXIT_TIMEOUT, self.child.wait()).await;
    }
}

async fn read_stderr(stderr: ChildStderr, stderr_log: Arc<Mutex<StderrLog>>) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        let line = printable(line.trim().trim_end_matches('.')).into_owned();
        let StderrLog { agent_errors, launch_errors, other_lines } = &mut *lock(&stderr_log);
        let failed_launch =
            line.split_once(" failed on node ").and_then(|(_, rest)| rest.split_once(": "));
        launch_errors.extend(failed_launch.map(|(name, cause)| (name.into(), cause.into())));
        match line.strip_prefix(AGENT_ERROR_PREFIX).and_then(|rest| rest.split_once(": ")) {
            Some((name, cause)) => drop(agent_errors.insert(name.into(), cause.into())),
            None if line.is_empty() => {}
            None => other_lines.push_back(line),
        }
        other_lines.drain(..other_lines.len().saturating_sub(LINES_KEPT));
    }
}

#[derive(Default)]
pub struct RemoteAgents {
    pub(super) running: Vec<RemoteProcess>,
    /// Every host, in the order that the user gave.
    pub(super) hosts: Vec<NodeName>,
    pub(super) failures: Failures,
}

impl RemoteAgents {
    /// Makes these hosts the request's nodes, if there are any. Fails if none has an agent.
    pub fn fill_in_request(&self, request: &mut RecordingRequest) -> Result<(), Problem> {
        if self.hosts.is_empty() {
            return Ok(());
        }
        let absent = absent_nodes(&self.hosts, |name| self.failures.get(name).cloned());
        if absent.len() == self.hosts.len() {
            let reasons = absent.iter().map(|node| (node.name.as_str(), node.reason.clone()));
            return Err(Problem::failure(group_by_message(reasons).join("\n  ")));
        }
        request.absent_nodes = absent;
        // An agent that joined too late must not count as both absent and selected.
        let names = self.hosts.iter().filter(|name| !self.failures.contains_key(name));
        let names = names.cloned().collect();
        request.selection = NodeSelection { names, ..NodeSelection::default() };
        Ok(())
    }

    /// Returns the nodes whose agents have gone for good since the last call.
    pub fn reap(&mut self, fleet: &Fleet) -> Vec<NodeName> {
        let mut gone = Vec::new();
        for process in &mut self.running {
            // An agent that has lost its `ssh` or `srun` still sends what it has.
            let has_exited = process.has_exited();
            let is_gone = |name: &mut NodeName| has_exited && fleet.link(name).is_none();
            gone.extend(process.nodes.extract_if(.., is_gone));
        }
        gone
    }

    pub async fn shut_down(&mut self) {
        self.running.iter_mut().for_each(|process| drop(process.child.stdin.take()));
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for process in self.running.drain(..) {
            let _ = timeout_at(deadline, process.shut_down()).await;
        }
    }
}

/// The hosts for which `why` has a reason, each with its index among all `hosts`.
pub fn absent_nodes(
    hosts: &[NodeName],
    why: impl Fn(&NodeName) -> Option<String>,
) -> Vec<AbsentNode> {
    let absent = |index, name| Some(AbsentNode { reason: why(&name)?, name, index });
    hosts.iter().enumerate().filter_map(|(index, name)| absent(index, name.clone())).collect()
}
