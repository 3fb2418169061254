//! The Firefox Profiler's processed format, with a process for each node and pid.

mod frames;
mod markers;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use fxprof_processed_profile::{
    CpuDelta, ProcessHandle, Profile, ReferenceTimestamp, SamplingInterval, StackHandle,
    ThreadHandle, Timestamp, WeightType,
};
use rustc_hash::FxHashMap;

use super::weights::{EventTotal, each_weighed};
use crate::render::{grouped, printable};
use crate::samples::{Field, Samples};
use crate::tables::{CPU_CLOCK, WAIT_EVENTS};

/// The format is one JSON text, which is built in memory, and which a browser must parse at once.
pub const MOST_FIREFOX_SAMPLES: i64 = 5_000_000;

/// The profiler would hide threads that use no CPU, as all seem to in a profile of waits.
const MOST_VISIBLE_THREADS: usize = 32;

const MILLISECOND_NS: i64 = 1_000_000;

/// A node's place, a pid and a tid.
type ThreadKey = [i64; 3];

struct Track {
    handle: ThreadHandle,
    stacks: FxHashMap<i64, Option<StackHandle>>,
    /// What rounding has left over, which goes to the next sample so that the total is right.
    remainder: i64,
}

/// `total` is that of the event that the filter names, if it has samples.
pub fn write_firefox(
    samples: &Samples,
    total: Option<&EventTotal>,
    out: &mut dyn Write,
) -> Result<()> {
    let (stacks, start_ns) = (samples.stacks()?, samples.result.recording()?.start_ns);
    let since_start =
        |ns: i64| Timestamp::from_nanos_since_reference((ns - start_ns).max(0) as u64);
    let event = total.map_or(CPU_CLOCK, |total| &total.event);
    let is_wait = WAIT_EVENTS.contains(&event);
    // Weights are whole numbers of 32 bits, so they count milliseconds of waiting, or average samples.
    let unit = total
        .filter(|_| !is_wait)
        .map_or(MILLISECOND_NS, |it| it.sum.weight / it.sum.samples)
        .max(1);
    let is_time = total.is_none_or(|total| total.is_time);

    let id = &samples.result.manifest.recording;
    let title =
        format!("{id}: {event} in units of {}{}", grouped(unit), if is_time { " ns" } else { "" });
    let mut profile = Profile::new(
        &printable(&title),
        ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(start_ns as u64)),
        SamplingInterval::from_nanos(if is_time { unit } else { MILLISECOND_NS } as u64),
    );
    profile.set_symbolicated(true);
    let frames = frames::describe(stacks, &mut profile);
    let mut tracks = add_tracks(samples, &mut profile)?;
    if is_wait {
        for track in tracks.values() {
            profile.set_thread_samples_weight_type(track.handle, WeightType::TracingMs);
        }
    }

    let fields = [Field::Pid, Field::Tid, Field::Time, Field::Stack];
    each_weighed(samples, &fields, |batch, row, weight| {
        let [pid, tid, time, stack] = fields.map(|field| batch[field][row]);
        let Some(track) = tracks.get_mut(&[batch[Field::Node][row], pid, tid]) else {
            return Ok(());
        };
        let stack = *track.stacks.entry(stack).or_insert_with(|| {
            let calls = stacks.places(stack as usize).iter().rev();
            profile.intern_stack_frames(track.handle, calls.map(|it| frames[*it as usize].clone()))
        });
        let owed = track.remainder.saturating_add(weight);
        let units = (owed.saturating_add(unit / 2) / unit).min(i32::MAX.into());
        track.remainder = owed - units * unit;
        let cpu = CpuDelta::from_nanos(if event == CPU_CLOCK { weight as u64 } else { 0 });
        profile.add_sample(track.handle, since_start(time), stack, cpu, units as i32);
        Ok(())
    })?;

    let thread_of = |key: ThreadKey| tracks.get(&key).map(|track| track.handle);
    let fleet = markers::add(samples, &mut profile, thread_of, since_start)?;
    let threads = tracks.values().map(|track| track.handle).take(MOST_VISIBLE_THREADS);
    threads.chain(fleet).for_each(|thread| profile.add_initial_visible_thread(thread));
    Ok(serde_json::to_writer(out, &profile)?)
}

/// A process or thread that changed its name gets the one that it was sampled under most.
fn add_tracks(samples: &Samples, profile: &mut Profile) -> Result<BTreeMap<ThreadKey, Track>> {
    use Field::{Node, Pid, Process, Rank, Thread, Tid};
    let mut named = Vec::from_iter(samples.sum_by([Node, Pid, Tid, Rank, Process, Thread])?);
    let text = |field, value| samples.spell(field, value).map(|it| printable(&it).into_owned());
    named.sort_by_cached_key(|([node, pid, tid, _, process, thread], sum)| {
        (*node, *pid, -sum.samples, *tid, text(Process, *process), text(Thread, *thread))
    });
    let start = Timestamp::from_nanos_since_reference(0);
    let (mut processes, mut tracks) = (FxHashMap::<_, ProcessHandle>::default(), BTreeMap::new());
    for ([node, pid, tid, rank, process, thread], _) in named {
        let process = *processes.entry([node, pid]).or_insert_with(|| {
            let rank = text(Rank, rank).map(|rank| format!("rank {rank}"));
            let words = [text(Node, node), rank, text(Process, process)];
            let name = Vec::from_iter(words.into_iter().flatten()).join(" ");
            profile.add_process(&name, pid as u32, start)
        });
        tracks.entry([node, pid, tid]).or_insert_with(|| {
            let handle = profile.add_thread(process, tid as u32, start, tid == pid);
            text(Thread, thread).inspect(|name| profile.set_thread_name(handle, name));
            Track { handle, stacks: FxHashMap::default(), remainder: 0 }
        });
    }
    Ok(tracks)
}
