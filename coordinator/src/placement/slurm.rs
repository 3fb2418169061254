//! `--slurm-job`: where a job is, when it ends, and agents beside its tasks through `srun --overlap`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_results::render::{abridged, printable};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::placement::{POSTED_FLAG, Posting, step_of_agents};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Ticket;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::{Duration, sleep};

use super::carrier::{Carrier, Carriers};
use crate::api::{Absentee, NodeInfo, Order, Selection};
use crate::fleet::Fleet;
use crate::fleet::hostlist::{self, NameIndex};
use crate::recording::Runner;

const ASK_EVERY: Duration = Duration::from_secs(2);

pub struct Allocation {
    /// As its processes have it in `SLURM_JOB_ID`, which for a task of an array is not `123_4`.
    pub id: u32,
    pub nodes: Vec<NodeName>,
}

impl Allocation {
    /// Asks `squeue`. `None` if this machine has none.
    pub fn of(job: &str) -> Result<Option<Self>, Problem> {
        let mut squeue = std::process::Command::new("squeue");
        squeue.args(["--noheader", "--format=%A|%T|%N", &format!("--jobs={job}")]);
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
        {
            squeue.env_remove(name);
        }
        let Ok(answer) = squeue.stdin(Stdio::null()).output() else { return Ok(None) };
        let refuse = |cause: String| Problem::usage(format!("Slurm job {job} {cause}"));
        let listing = String::from_utf8_lossy(&answer.stdout);
        let jobs =
            Vec::from_iter(listing.lines().map(|line| Vec::from_iter(line.trim().split('|'))));
        // An array's own number lists all its tasks, and is also that of one of them.
        let fields = jobs.iter().find(|fields| fields[0] == job).or(jobs.first());
        match fields.map(Vec::as_slice) {
            Some(&[id, "RUNNING", nodes]) => Ok(Some(Self {
                id: id.parse().map_err(|_| refuse(format!("has the odd ID {id:?}")))?,
                nodes: hostlist::expand(nodes)
                    .map_err(|cause| refuse(format!("has odd nodes: {cause}")))?,
            })),
            Some(&[_, state, _]) => Err(refuse(format!(
                "is {}; only a job that is running can be profiled",
                printable(state).to_lowercase()
            ))),
            _ => {
                let said = String::from_utf8_lossy(&answer.stderr);
                let said = said.lines().last().map(|line| format!(" ({})", printable(line)));
                Err(refuse(format!(
                    "is not running{}; `squeue --me` lists yours",
                    said.unwrap_or_default()
                )))
            }
        }
    }

    /// Keeps the selected nodes, if any are.
    pub fn narrow(&mut self, selection: &Selection) -> Result<(), Problem> {
        let own = NameIndex::new(&self.nodes);
        let mut named = selection.names.iter().chain(&selection.exclude);
        let stranger = named.find(|name| own.spellings(name).is_empty());
        let all = abridged(&Vec::from_iter(self.nodes.iter().map(NodeName::as_str)), 8);
        self.keep(&selection.names, &selection.exclude);
        let cause = match stranger {
            Some(name) => format!("{name} is not one of the job's nodes"),
            None if self.nodes.is_empty() => "the selection leaves none of the job's nodes".into(),
            None => return Ok(()),
        };
        Err(Problem::usage(format!("{cause}, which are {all}")))
    }

    /// Makes the job's nodes those of the order, if a standing fleet has any of them.
    pub fn select_in(mut self, fleet: &[NodeInfo], order: &mut Order) {
        // Slurm mostly has the short name of a host that calls itself by its qualified one.
        let members = NameIndex::new(fleet.iter().map(|it| &it.node));
        let in_fleet = |name: &NodeName| members.closest(name).first().copied();
        self.keep(&[], &order.selection.exclude);
        order.selection.names = self.nodes.iter().filter_map(in_fleet).cloned().collect();
        let strangers = self.nodes.iter().enumerate().filter(|(_, name)| in_fleet(name).is_none());
        let absentee = |(index, name): (usize, &NodeName)| {
            let reason = "the job runs there, but no agent of the fleet has that name".into();
            Absentee { name: name.clone(), index, reason }
        };
        if !order.selection.names.is_empty() {
            order.absent = strangers.map(absentee).collect();
        }
    }

    /// With no `names`, all but those excluded.
    fn keep(&mut self, names: &[NodeName], exclude: &[NodeName]) {
        let [wanted, unwanted] = [names, exclude].map(NameIndex::new);
        self.nodes.retain(|node| {
            (names.is_empty() || !wanted.spellings(node).is_empty())
                && unwanted.spellings(node).is_empty()
        });
    }
}

/// A job that has no process on these nodes may only be between two steps, so Slurm is asked.
pub async fn watch_for_end(runner: Arc<Runner>) -> Infallible {
    if let Some(job) = runner.look(|machine, _| machine.slurm_job()) {
        loop {
            runner.wait_until(|machine, _| machine.slurm_job_has_left().then_some(())).await;
            let answer = spawn_blocking(move || Allocation::of(&job.to_string())).await;
            let is_running = matches!(answer, Ok(Ok(Some(_))));
            runner.change(|machine, _| machine.slurm_may_go_on = is_running);
            sleep(ASK_EVERY).await;
        }
    }
    std::future::pending().await
}

pub struct Srun {
    pub allocation: Allocation,
    pub agent_binary: Option<PathBuf>,
}

impl Srun {
    /// Returns once each node's agent has joined, or cannot.
    pub async fn post_agents(self, ticket: Ticket, fleet: &Fleet) -> Result<Carriers> {
        let Allocation { id, nodes } = self.allocation;
        let names = Vec::from_iter(nodes.iter().map(NodeName::as_str));
        let mut srun = Command::from(step_of_agents(id, &names));
        let program = self.agent_binary.map_or_else(std::env::current_exe, std::path::absolute)?;
        srun.arg("--chdir=/").arg(program).arg(POSTED_FLAG).stdout(Stdio::null());
        let mut carrier = Carrier::start(&mut srun, nodes.clone()).context("cannot run srun")?;
        let failures = carrier.post(&Posting { ticket, name: None }, fleet).await;
        Ok(Carriers {
            running: vec![carrier],
            hosts: nodes,
            failures: failures.into_iter().collect(),
        })
    }
}
