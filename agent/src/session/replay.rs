//! For the benchmark: how fast the pipeline goes when its rings are never empty.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::collection::Collection;
use fleetprof_shared::messages::Armed;
use fleetprof_shared::plan::{Limits, Sampling};

use super::Session;
use super::data_budget::DataBudget;
use super::pipeline::Pipeline;
use super::rounds::{QUEUE_BYTES, Round, queue};
use crate::collect::{Binaries, Measures, Reach};
use crate::machine::online_cpus;
use crate::perf::{Record, Rings, Setting, Sources, Subject, Tape};
use crate::spool::{DEFAULT_CAPACITY, Spool};
use crate::stacks::{Children, Origin, Scope};

/// What a ring holds when it wakes the agent.
const ROUND_SAMPLES: usize = 256;

pub struct Replayed {
    /// Those that were sealed.
    pub samples: u64,
    pub time: Duration,
    pub ring_bytes: usize,
}

/// Keeps `recorded` samples of a busy thread, and then takes `replayed` from their raw bytes to a
/// spool. `between` is called in between, and must leave the process alive.
pub fn replay_rings(
    pid: Pid,
    sampling: Sampling,
    [recorded, replayed]: [usize; 2],
    spool: PathBuf,
    between: impl FnOnce(),
) -> Result<Replayed> {
    let spool = Spool::open(spool, DEFAULT_CAPACITY)?;
    let (nudges, _) = tokio::sync::mpsc::unbounded_channel();
    let id = "replayed".parse().map_err(anyhow::Error::msg)?;
    let session = Arc::new(Session::new(id, Armed::default(), spool, nudges)?);
    let (tape, scope) = record(pid, sampling, recorded, &session)?;
    between();

    let (start, (mut rounds_in, rounds_out)) = (Instant::now(), queue()?);
    let (for_pipeline, budget) = (session.clone(), DataBudget::new(Limits::default(), 0));
    let pipeline = std::thread::spawn(move || {
        Pipeline::new(for_pipeline, 0, budget, scope, None).run(rounds_out)
    });
    let (mut records, mut found) = (tape.play(), vec![pid]);
    for _ in 0..replayed / ROUND_SAMPLES {
        // A real drain would sleep until its rings had more.
        while rounds_in.room() < QUEUE_BYTES {
            std::thread::yield_now();
        }
        let mut round = Round { found: std::mem::take(&mut found), bytes: 1, ..Round::default() };
        let anew = |record| Record { time: node_now(), ..record };
        round.records.extend(records.by_ref().take(ROUND_SAMPLES).map(anew));
        (round.account.until, round.one_in) = (node_now(), 1);
        rounds_in.send(round, true);
    }
    drop(rounds_in);
    anyhow::ensure!(pipeline.join().is_ok(), "the pipeline failed");
    let samples = session.state().progress.samples;
    Ok(Replayed { samples, time: start.elapsed(), ring_bytes: tape.bytes() })
}

fn record(pid: Pid, sampling: Sampling, count: usize, session: &Session) -> Result<(Tape, Scope)> {
    let binaries = Binaries::OfProcesses(Vec::new());
    let measures = Measures::plan(&Collection::default(), sampling, Reach::Threads, &binaries)?;
    let mut rings = Rings::open(measures.demand, &online_cpus()?, 1, &mut Vec::new())?;
    let mut sources = Sources::new(measures.groups, measures.backing, &rings, true)?;
    sources.add(Subject::Thread(Tid(pid.0)), None)?;
    sources.set(Setting { is_sampling: true, gear: 0 })?;
    let wait = |rings: &Rings| rings.wait(session.wake.as_fd(), Duration::from_secs(1), false);
    let scope = Scope {
        events: measures.events.into_iter().map(|event| event.name).collect(),
        stacks: sampling.stacks,
        origin: Origin::Threads,
        children: Children::Followed,
        is_made_of_ranks: false,
    };
    Ok((Tape::record(&mut rings, count, wait)?, scope))
}
