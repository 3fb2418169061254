//! For the fuzzer: an arena that a program has written anything to, read and replayed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fleetprof_markers::{Arena, Caller, Head};
use fleetprof_shared::batch::{Batch, Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;

use super::read::{Harvest, Source, Tap};
use super::{Item, Member, Programs};

const PID: u32 = 7;

/// Random times would nearly all be refused, so calls are stamped within this of the start.
const CALL_TIMES: u64 = (1 << 16) - 1;

/// Each ten bytes are a write: which field, which of its kind, and the value.
pub fn read_hostile_arena(bytes: &[u8]) {
    let (source, mut programs) = (Arc::new(Source::blank()), Programs::default());
    let (pid, start) = (Pid(PID as i32), NodeTime(node_now().0 - 2 * CALL_TIMES as i64));
    let member =
        Member { pid, parent: Pid(1), own_pid: PID, unsure_until: None, thread_names: vec![] };
    programs.add(vec![source.news(start, Item::Joined(member.into()))]);
    programs.cross(Gate::On);
    let mut tap = Tap::open(source.clone(), 0, start);
    for writes in bytes.as_chunks::<10>().0.split(|write| write[0] == u8::MAX) {
        for &[field, index, ref value @ ..] in writes {
            write(source.arena(), field, index.into(), u64::from_le_bytes(*value), start);
        }
        let mut harvest = Harvest::default();
        tap.empty(usize::MAX, &mut harvest);
        programs.add(harvest.news);
        programs.replay_until(node_now());
        programs.admit(pid, Tid(pid.0));
    }
    programs.replay_until(NodeTime::NEVER);
    programs.finish();
    let batch = Batch { markers: programs.take_batch(), ..Batch::default() };
    let sent = batch.encode().and_then(|bytes| Batch::decode(&bytes));
    assert_eq!(sent.expect("the coordinator takes it").markers, batch.markers);
}

fn write(arena: &Arena, field: u8, index: usize, value: u64, start: NodeTime) {
    let (chunk, slot) = (&arena.chunks.0[index % 4], &arena.slots[index % 4]);
    let counters = &arena.counters;
    let word: &AtomicU64 = match field % 16 {
        0 => &chunk.head,
        1 => &chunk.owner,
        2 => &chunk.base,
        3 => &chunk.words[index / 4],
        4 => &arena.taken[index % arena.taken.len()],
        5 => &slot.pid,
        6 => &slot.latest,
        7 => &arena.names[index],
        8 => [&counters.lost, &counters.lost_from, &counters.lost_until][index % 3],
        9 => return counters.slots_used.store(value as u32, Relaxed),
        10 => return arena.header.is_watched.store(value as u32, Relaxed),
        _ => return append(arena, index, value, field >= 128, start),
    };
    word.store(value, Relaxed);
}

/// Adds a word to a chunk that is otherwise in order.
fn append(arena: &Arena, index: usize, mut value: u64, is_argument: bool, start: NodeTime) {
    let chunk = &arena.chunks.0[index % 4];
    let length = Head::unpack(chunk.head.load(Relaxed)).length % chunk.words.len() as u16;
    if !is_argument {
        value &= u64::MAX << 41 | CALL_TIMES;
    }
    chunk.words[usize::from(length)].store(value, Relaxed);
    chunk.base.store(start.0 as u64, Relaxed);
    chunk.owner.store(Caller { pid: PID, tid: PID + index as u32 % 4 }.pack(), Relaxed);
    chunk.head.store(Head { claim: 1, is_busy: false, length: length + 1 }.pack(), Relaxed);
    arena.taken[0].fetch_or(1 << (index % 4), Relaxed);
}
