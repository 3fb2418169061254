//! The start-up of agents that come for one recording: those that `record` posts through ssh or
//! `srun`, and those that the ranks of a job start.

use std::io::{self, BufRead};
use std::process::ExitCode;

use anyhow::{Context, Result};
use fleetprof_shared::messages::PROTOCOL;
use fleetprof_shared::names::{NodeName, own_node_name};
use fleetprof_shared::net::Identity;
use fleetprof_shared::placement::{COMPLAINT, POSTED_FLAG, PROTOCOL_FLAG, Posting};
use fleetprof_shared::problem::OWN_FAILURE;
use fleetprof_shared::ticket::Ticket;

use crate::job;
use crate::link::{Link, block_on};
use crate::scratch::Scratch;
use crate::session::{Settings, Tenure};
use crate::target::ignore_job_warnings;

/// Either binary calls this first. It returns `None` if the arguments are a user's.
pub fn run_if_started_by_fleetprof() -> Option<ExitCode> {
    let words = Vec::from_iter(std::env::args_os().skip(1).take(2));
    match Vec::from_iter(words.iter().map(|word| word.to_str()))[..] {
        [Some(PROTOCOL_FLAG)] => println!("{PROTOCOL}"),
        [Some(POSTED_FLAG)] => return Some(run_posted()),
        [Some(job::AGENT_FLAG)] => job::run_agent(),
        _ => return None,
    }
    Some(ExitCode::SUCCESS)
}

pub fn link(ticket: Ticket, node: NodeName, tenure: Tenure, scratch: &Scratch) -> Result<Link> {
    Link::new(ticket, Identity::generate()?, scratch.path(), Settings::new(node, tenure))
}

fn run_posted() -> ExitCode {
    let in_slurm = std::env::var("SLURMD_NODENAME").ok().and_then(|name| name.parse().ok());
    if in_slurm.is_some() {
        ignore_job_warnings();
    }
    let mut name = in_slurm.unwrap_or_else(own_node_name);
    let mut serve = || {
        let line = io::stdin().lock().lines().next().context("stdin was closed")??;
        let posting: Posting = serde_json::from_str(&line).ok().context("stdin has no ticket")?;
        name = posting.name.unwrap_or(name.clone());
        let scratch = Scratch::create()?;
        let tenure = Tenure::Posted(scratch.path().to_owned());
        let link = link(posting.ticket, name.clone(), tenure, &scratch)?;
        let hang_up = || io::copy(&mut io::stdin(), &mut io::sink());
        block_on(link.visit(false, async { drop(tokio::task::spawn_blocking(hang_up).await) }))
    };
    serve().map_or_else(
        |error| {
            eprintln!("{COMPLAINT}{name}: {error:#}");
            OWN_FAILURE.into()
        },
        |()| ExitCode::SUCCESS,
    )
}
