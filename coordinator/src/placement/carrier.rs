//! An `ssh` or `srun` with agents at its far end. They get their ticket on its stdin, and stay for as
//! long as that is open, so however `record` ends, they end too.

use std::collections::{HashMap, VecDeque};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use fleetprof_results::render::{by_message, printable};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::placement::{COMPLAINT, Posting};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::{Duration, Instant, sleep, timeout, timeout_at};

use crate::api::{Absentee, Order, Selection};
use crate::fleet::{Fleet, Presence};

/// An agent that cannot reach us says so in 15 s. The rest is for a slow `srun`.
const JOIN_LIMIT: Duration = Duration::from_secs(30);

/// For agents to leave and clean up.
const DISMISSAL_LIMIT: Duration = Duration::from_secs(5);

/// A shared ssh connection keeps stderr open after its client has gone.
const LAST_WORDS_LIMIT: Duration = Duration::from_millis(200);

/// A banner comes first, and the cause last.
const LINES_KEPT: usize = 2;

#[derive(Default)]
struct Heard {
    complaints: HashMap<String, String>,
    other_lines: VecDeque<String>,
}

pub struct Carrier {
    pub child: Child,
    heard: Arc<Mutex<Heard>>,
    listener: Option<JoinHandle<()>>,
    nodes: Vec<NodeName>,
}

impl Carrier {
    pub fn start(command: &mut Command, nodes: Vec<NodeName>) -> std::io::Result<Self> {
        // Ctrl-C is for `record` to act on, which needs the agents for the last samples.
        command.process_group(0).kill_on_drop(true).stdin(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, heard) = (command.spawn()?, Arc::<Mutex<Heard>>::default());
        let listener = child.stderr.take().map(|it| tokio::spawn(listen(it, heard.clone())));
        Ok(Self { child, heard, listener, nodes })
    }

    /// If the far end has gone, the next look at it says why.
    pub async fn send(&mut self, bytes: &[u8]) {
        if let Some(stdin) = &mut self.child.stdin {
            let _ = stdin.write_all(bytes).await;
        }
    }

    /// Returns the nodes whose agents did not join, each with the reason.
    pub async fn post(&mut self, posting: &Posting, fleet: &Fleet) -> Vec<(NodeName, String)> {
        let line = serde_json::to_string(posting).expect("a ticket is plain data") + "\n";
        self.send(line.as_bytes()).await;
        let (deadline, mut awaited) = (Instant::now() + JOIN_LIMIT, self.nodes.clone());
        let has_complained =
            |heard: &Heard, name: &NodeName| heard.complaints.contains_key(name.as_str());
        while !self.has_exited() && Instant::now() < deadline {
            awaited.retain(|name| {
                matches!(fleet.presence(name), Presence::Unknown | Presence::Offline)
            });
            if awaited.iter().all(|name| has_complained(&lock(&self.heard), name)) {
                break;
            }
            sleep(Duration::from_millis(5)).await;
        }
        self.nodes.retain(|name| !awaited.contains(name));
        let silence = format!("its agent did not join within {} s", JOIN_LIMIT.as_secs());
        let cause = self.last_words(&silence).await;
        let heard = lock(&self.heard);
        let reason =
            |name: &NodeName| heard.complaints.get(name.as_str()).unwrap_or(&cause).clone();
        awaited.into_iter().map(|name| (name.clone(), reason(&name))).collect()
    }

    fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// The end of its stderr, or else `otherwise`.
    pub async fn last_words(&mut self, otherwise: &str) -> String {
        if self.has_exited()
            && let Some(listener) = self.listener.take()
        {
            let _ = timeout(LAST_WORDS_LIMIT, listener).await;
        }
        let lines = Vec::from_iter(lock(&self.heard).other_lines.iter().cloned());
        if lines.is_empty() { otherwise.to_owned() } else { lines.join("; ") }
    }

    /// Returns once its agents have left, and it has cleaned up after them.
    pub async fn dismiss(mut self) {
        let _ = timeout(DISMISSAL_LIMIT, self.child.wait()).await;
    }
}

async fn listen(stderr: ChildStderr, heard: Arc<Mutex<Heard>>) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line =
            printable(String::from_utf8_lossy(&line).trim().trim_end_matches('.')).into_owned();
        let heard = &mut *lock(&heard);
        match line.strip_prefix(COMPLAINT).and_then(|rest| rest.split_once(": ")) {
            Some((name, cause)) => drop(heard.complaints.insert(name.into(), cause.into())),
            None if line.is_empty() => {}
            None => heard.other_lines.push_back(line),
        }
        heard.other_lines.drain(..heard.other_lines.len().saturating_sub(LINES_KEPT));
    }
}

#[derive(Default)]
pub struct Carriers {
    pub(super) running: Vec<Carrier>,
    /// In the order that the user gave.
    pub(super) hosts: Vec<NodeName>,
    pub(super) failures: HashMap<NodeName, String>,
}

impl Carriers {
    /// Makes these hosts the order's nodes, if there are any. Fails if none has an agent.
    pub fn fill_in(&self, order: &mut Order) -> Result<(), Problem> {
        if self.hosts.is_empty() {
            return Ok(());
        }
        let absentee = |(index, name): (usize, &NodeName)| {
            Some(Absentee { name: name.clone(), index, reason: self.failures.get(name)?.clone() })
        };
        order.absent = self.hosts.iter().enumerate().filter_map(absentee).collect();
        if order.absent.len() == self.hosts.len() {
            let reasons = order.absent.iter().map(|it| (it.name.as_str(), it.reason.clone()));
            return Err(Problem::failure(by_message(reasons).join("\n  ")));
        }
        // Only agents of ours can have joined, but one that did so too late must not count twice.
        let present = self.hosts.iter().filter(|name| !self.failures.contains_key(name));
        order.selection = Selection { names: present.cloned().collect(), ..Selection::default() };
        Ok(())
    }

    /// The nodes whose agents have gone for good since the last call.
    pub fn reap(&mut self, fleet: &Fleet) -> Vec<NodeName> {
        let mut gone = Vec::new();
        for carrier in &mut self.running {
            // An agent that has lost its carrier still hands over what it has.
            let has_exited = carrier.has_exited();
            let is_gone = |name: &mut NodeName| {
                has_exited && !matches!(fleet.presence(name), Presence::Online(_))
            };
            gone.extend(carrier.nodes.extract_if(.., is_gone));
        }
        gone
    }

    pub async fn dismiss(&mut self) {
        self.running.iter_mut().for_each(|carrier| drop(carrier.child.stdin.take()));
        let deadline = Instant::now() + DISMISSAL_LIMIT;
        for carrier in self.running.drain(..) {
            let _ = timeout_at(deadline, carrier.dismiss()).await;
        }
    }
}
