//! Each thread over the watched time: its stacks, its times, and its row in `threads`.

use std::ops::Range;

use anyhow::Result;
use fleetprof_core::collection::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};
use fleetprof_results::Text;
use fleetprof_results::tables::ThreadRow;
use rustc_hash::FxHashMap;

use crate::model::samples::{Field, NULL, SampleFilter, Samples};
use crate::model::spans::Spans;
use crate::model::{Profile, statistics::median};

/// In a recording, a wait is first seen up to this long after the watched time begins.
const LATE_SIGHTING_NS: i64 = 500_000_000;

const FIELDS: [Field; 9] = {
    use Field::*;
    [Node, Rank, Pid, Tid, Process, Thread, Event, Stack, Weight]
};

#[derive(Default)]
pub struct WatchedThread {
    /// An index into `Samples::nodes`.
    pub node: usize,
    pub rank: Option<i64>,
    pub pid: i64,
    pub tid: i64,
    pub process: Option<Text>,
    pub name: Option<Text>,
    /// Each stack on which it ran or was blocked, with the time.
    pub stacks: Vec<(usize, i64)>,
    pub running_ns: i64,
    pub queued_ns: i64,
    pub blocked_ns: i64,
    /// Set if it holds for all of the watched time.
    pub row: Option<Box<ThreadRow>>,
}

impl WatchedThread {
    pub fn is_main(&self) -> bool {
        self.pid == self.tid
    }

    pub fn call(&self) -> Option<&str> {
        self.row.as_ref()?.system_call.as_deref()
    }

    pub fn file(&self) -> Option<&str> {
        self.row.as_ref()?.file.as_deref()
    }
}

/// The threads in order of node, process and thread, and for how long most were watched.
pub fn read_threads(
    profile: &Profile,
    time: &Range<i64>,
    is_dump: bool,
) -> Result<(Vec<WatchedThread>, i64)> {
    let filter =
        SampleFilter { time: Some(Spans::from_iter([time.clone()])), ..SampleFilter::default() };
    let samples = &Samples::sharing_stacks(&profile.samples, filter)?;
    let [running, queued, blocked] =
        [CPU_CLOCK, RUN_QUEUE, OFF_CPU].map(|event| samples.intern(event));
    let (mut threads, mut indices) = (Vec::<WatchedThread>::new(), FxHashMap::default());
    samples.for_each_chunk(&FIELDS, |chunk| {
        for row in 0..chunk.rows() {
            let [node, rank, pid, tid, process, name, event, stack, ns] =
                FIELDS.map(|field| chunk[field][row]);
            let index = *indices.entry((node as usize, tid)).or_insert_with(|| {
                let (node, rank) = (node as usize, (rank != NULL).then_some(rank));
                let [process, name] = [process, name].map(|text| samples.text(text));
                threads.push(WatchedThread {
                    node,
                    rank,
                    pid,
                    tid,
                    process,
                    name,
                    ..Default::default()
                });
                threads.len() - 1
            });
            let thread = &mut threads[index];
            let total = match event {
                _ if event == running => &mut thread.running_ns,
                _ if event == queued => &mut thread.queued_ns,
                _ if event == blocked => &mut thread.blocked_ns,
                _ => continue,
            };
            *total = total.saturating_add(ns);
            // A recording gives time in the run queue to an earlier sample's stack.
            if event != queued || is_dump {
                match thread.stacks.iter_mut().rev().take(64).find(|seen| seen.0 == stack as usize)
                {
                    Some((_, total)) => *total = total.saturating_add(ns),
                    None => thread.stacks.push((stack as usize, ns)),
                }
            }
        }
        Ok(())
    })?;
    let mut watched = Vec::new();
    for row in profile.result().rows::<ThreadRow>()? {
        let index = samples.node_index(&row.node).and_then(|node| indices.get(&(node, row.tid)));
        let Some(thread) =
            index.map(|index| &mut threads[*index]).filter(|_| row.start_ns < time.end)
        else {
            continue;
        };
        watched.extend(is_dump.then_some((row.end_ns - row.start_ns) as f64));
        // In a recording, a row is of one long wait, which may since have ended.
        let holds =
            is_dump || (row.start_ns < time.start + LATE_SIGHTING_NS && is_one_wait(thread));
        thread.row = holds.then(|| Box::new(row));
    }
    threads.sort_by_cached_key(|thread| (thread.node, thread.pid, !thread.is_main(), thread.tid));
    let watched_ns = if is_dump { median(watched) as i64 } else { time.end - time.start };
    Ok((threads, watched_ns))
}

/// A thread that is killed in a wait runs for a moment.
fn is_one_wait(thread: &WatchedThread) -> bool {
    thread.running_ns + thread.queued_ns < thread.blocked_ns / 100
}
