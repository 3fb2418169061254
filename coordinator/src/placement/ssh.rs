//! `--ssh`: an agent on each host, through the user's own `ssh`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_agent::find_program;
use fleetprof_shared::messages::PROTOCOL;
use fleetprof_shared::placement::{PROTOCOL_FLAG, Posting};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Ticket;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant, sleep, timeout, timeout_at};

use super::carrier::{Carrier, Carriers};
use crate::fleet::hostlist::Host;
use crate::server::Coordinator;

const SCRIPT: &str = include_str!("ssh.sh");

/// Logins under way at a time. A jump host drops some past ten, and all past a hundred.
const AT_ONCE: usize = 32;

/// What `ssh` says of such a drop, after which it is tried again.
const DROPPED: [&str; 3] =
    ["_exchange_identification", "Connection closed by", "Connection reset by"];
const MOST_LOGINS: u32 = 6;

const LOGIN_LIMIT: Duration = Duration::from_secs(20);
const COPY_LIMIT: Duration = Duration::from_secs(180);

pub struct Ssh {
    pub hosts: Vec<Host>,
    /// The program and its first arguments.
    pub command: Vec<String>,
    pub agent_binary: Option<PathBuf>,
}

/// What all hosts' logins share.
struct Errand {
    command: Vec<String>,
    script: Vec<u8>,
    agent: Vec<u8>,
    ticket: Ticket,
    turns: Semaphore,
    coordinator: Arc<Coordinator>,
}

impl Ssh {
    /// Returns once each host's agent has joined, or cannot.
    pub async fn post_agents(
        self,
        ticket: Ticket,
        coordinator: Arc<Coordinator>,
    ) -> Result<Carriers> {
        find_program(self.command[0].as_ref(), Path::new(".")).map_err(|problem| {
            Problem::usage(format!("{problem}; --ssh needs OpenSSH's client, or --ssh-command"))
        })?;
        // Each host takes several descriptors, and no command of the user's inherits the limit.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let own = std::env::current_exe()?;
        let to_copy = match self.agent_binary {
            Some(given) => given,
            None => small_agent(&own).await.unwrap_or(own.clone()),
        };
        let agent = std::fs::read(&to_copy).map_err(|error| {
            Problem::usage(format!(
                "cannot read {}: {error}; check --agent-binary",
                to_copy.display()
            ))
        })?;
        let script = script(agent.len(), &[&std::path::absolute(to_copy)?, &own])?;
        let turns = Semaphore::new(AT_ONCE);
        let errand =
            Arc::new(Errand { command: self.command, script, agent, ticket, turns, coordinator });

        let hosts = self.hosts.iter().map(|host| host.name.clone()).collect();
        let (mut carriers, mut posts) = (Carriers { hosts, ..Carriers::default() }, JoinSet::new());
        for host in self.hosts {
            let errand = errand.clone();
            posts.spawn(async move { (errand.post(&host).await, host.name) });
        }
        for (outcome, name) in posts.join_all().await {
            match outcome {
                Ok(carrier) => carriers.running.push(carrier),
                Err(reason) => drop(carriers.failures.insert(name, reason)),
            }
        }
        Ok(carriers)
    }
}

/// The one that is installed beside us, if it is of our version.
async fn small_agent(own: &Path) -> Option<PathBuf> {
    let path = own.with_file_name("fleetprof-agent");
    let answer = Command::new(&path).arg(PROTOCOL_FLAG).output().await.ok()?;
    (answer.stdout == format!("{PROTOCOL}\n").as_bytes()).then_some(path)
}

fn script(agent_size: usize, paths: &[&Path]) -> Result<Vec<u8>> {
    let paths = shlex::bytes::try_join(paths.iter().map(|path| path.as_os_str().as_bytes()));
    let paths = paths.context("fleetprof's own path cannot be given to a shell")?;
    Ok([format!("set -- {PROTOCOL} {agent_size} ").as_bytes(), &paths, b"\n", SCRIPT.as_bytes()]
        .concat())
}

impl Errand {
    async fn post(&self, host: &Host) -> Result<Carrier, String> {
        let turn = self.turns.acquire().await;
        let mut carrier = self.log_in(host).await?;
        drop(turn);
        let posting = Posting { ticket: self.ticket.clone(), name: Some(host.name.clone()) };
        match carrier.post(&posting, &self.coordinator.fleet).await.pop() {
            Some((_, reason)) => {
                carrier.dismiss().await;
                Err(reason)
            }
            None => Ok(carrier),
        }
    }

    async fn log_in(&self, host: &Host) -> Result<Carrier, String> {
        let mut logins = 0;
        loop {
            let mut ssh = Command::new(&self.command[0]);
            ssh.args(&self.command[1..]).args(arguments(host)).stdout(Stdio::piped());
            let mut carrier = Carrier::start(&mut ssh, vec![host.name.clone()])
                .map_err(|error| format!("cannot run ssh: {error}"))?;
            logins += 1;
            match self.prepare(&mut carrier).await {
                Err(cause)
                    if logins < MOST_LOGINS && DROPPED.iter().any(|it| cause.contains(it)) =>
                {
                    sleep(Duration::from_millis(fastrand::u64(50..150) << logins)).await
                }
                outcome => return outcome.map(|()| carrier),
            }
        }
    }

    /// Returns once an agent is waiting there for its ticket.
    async fn prepare(&self, carrier: &mut Carrier) -> Result<(), String> {
        let stdout = carrier.child.stdout.take().expect("it is piped");
        let (mut lines, mut has_logged_in) = (BufReader::new(stdout).split(b'\n'), false);
        let mut deadline = Instant::now() + LOGIN_LIMIT;
        carrier.send(&self.script).await;
        loop {
            let Ok(line) = timeout_at(deadline, lines.next_segment()).await else {
                return Err(match has_logged_in {
                    true => format!("its agent was not copied within {} s", COPY_LIMIT.as_secs()),
                    false => format!(
                        "ssh did not log in within {} s; check that it is up",
                        LOGIN_LIMIT.as_secs()
                    ),
                });
            };
            match line.ok().flatten().as_deref() {
                Some(b"fleetprof:here") => {
                    (has_logged_in, deadline) = (true, Instant::now() + COPY_LIMIT)
                }
                Some(b"fleetprof:send") => {
                    drop(timeout_at(deadline, carrier.send(&self.agent)).await)
                }
                Some(b"fleetprof:ready") => return Ok(()),
                // A login script's chatter.
                Some(_) => {}
                None => break,
            }
        }
        let _ = timeout(Duration::from_secs(1), carrier.child.wait()).await;
        let cause = carrier.last_words("ssh ended without a word").await;
        Err(match has_logged_in {
            true => cause,
            false => format!("{cause}; `ssh HOST true` must work without a prompt"),
        })
    }
}

/// The command is one word, which any login shell runs alike. Nobody could answer a prompt.
fn arguments(host: &Host) -> Vec<OsString> {
    let mut words = Vec::from(["-T", "-o", "BatchMode=yes"].map(OsString::from));
    words.extend(host.user.iter().flat_map(|user| ["-l".into(), user.into()]));
    words.extend(host.port.iter().flat_map(|port| ["-p".into(), port.to_string().into()]));
    words.extend(
        ["--", host.address.as_deref().unwrap_or(host.name.as_str()), "sh"].map(OsString::from),
    );
    words
}
