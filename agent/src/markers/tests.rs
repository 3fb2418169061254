//! An arena, a tap and a replay together, with this process in the program's place.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fleetprof_markers::{CHUNK_WORDS, CHUNKS, Call, Caller, Cursor, Kind, Name, State, Switched};
use fleetprof_shared::batch::{Batch, Markers, Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;

use super::read::{Harvest, Source, TOO_MANY_NAMES, Tap};
use super::{Item, Member, Programs};

const PID: Pid = Pid(7);

struct Rig {
    source: Arc<Source>,
    tap: Tap,
    programs: Programs,
}

impl Rig {
    fn new() -> Self {
        let (source, start, mut programs) =
            (Arc::new(Source::blank()), node_now(), Programs::default());
        let member = Member {
            pid: PID,
            parent: Pid(1),
            own_pid: 7,
            unsure_until: None,
            thread_names: vec![],
        };
        programs.add(vec![source.news(start, Item::Joined(member.into()))]);
        programs.cross(Gate::On);
        source.arena().claim_slot(7, |_| false);
        Self { tap: Tap::open(source.clone(), 0, start), source, programs }
    }

    fn harvest(&mut self) {
        let mut harvest = Harvest::default();
        self.tap.empty(usize::MAX, &mut harvest);
        self.programs.add(harvest.news);
    }

    fn is_sampled_at(&mut self, time: NodeTime) -> bool {
        self.programs.replay_until(time);
        self.programs.admit(PID, Tid(7)).is_some()
    }

    fn finish(mut self) -> Markers {
        self.harvest();
        self.programs.replay_until(NodeTime::NEVER);
        self.programs.finish();
        self.programs.take_batch()
    }
}

/// As the collector does it. Returns the call's time, which no other has.
fn write(source: &Source, (tid, cursor): &mut (u32, Cursor), call: Call) -> NodeTime {
    let (arena, before) = (source.arena(), node_now());
    let time = std::iter::repeat_with(node_now).find(|now| *now > before).unwrap();
    let at = time.0 as u64;
    let states = [(Kind::Pause, State::Paused), (Kind::Resume, State::Resumed)];
    if let Some((_, state)) = states.into_iter().find(|(kind, _)| *kind == call.kind) {
        arena.slots[0].latest.store(Switched { state, at }.pack(), Relaxed);
    }
    if !arena.append(*cursor, 7, call, at) {
        *cursor = arena.begin_chunk(|| Caller { pid: 7, tid: *tid }, call, at).unwrap_or(*cursor);
    }
    time
}

fn switch(is_resumed: bool) -> Call {
    Call::new(if is_resumed { Kind::Resume } else { Kind::Pause }, Name::NONE)
}

#[test]
fn at_every_instant_the_last_call_of_any_thread_decides() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut threads = [7, 8, 9].map(|tid| (tid, Cursor::default()));
    let calls = Vec::from_iter((0..20_000).map(|_| {
        if random.u32(..3000) == 0 {
            rig.harvest();
        }
        let is_resumed = random.bool();
        (write(&rig.source, &mut threads[random.usize(..3)], switch(is_resumed)), is_resumed)
    }));
    rig.harvest();
    for (time, is_resumed) in calls {
        assert_eq!(rig.is_sampled_at(time), is_resumed);
    }
}

#[test]
fn threads_that_write_while_the_agent_reads_have_each_call_read_once() {
    let mut rig = Rig::new();
    let (source, domain) = (rig.source.clone(), rig.source.arena().add_name(b"frames"));
    std::thread::scope(|scope| {
        let make_frames = |tid| {
            let (source, mut thread) = (&source, (tid, Cursor::default()));
            let kinds = [Kind::FrameBegin, Kind::FrameEnd].into_iter().cycle().take(100_000);
            scope.spawn(move || {
                kinds.map(|it| write(source, &mut thread, Call::new(it, domain))).last()
            })
        };
        let threads = [7, 8, 9].map(make_frames);
        while !threads.iter().all(|thread| thread.is_finished()) {
            rig.harvest();
        }
    });
    let Markers { buckets, gating, .. } = rig.finish();
    assert_eq!((gating.calls, gating.lost_calls), (300_000, 0));
    assert_eq!(buckets.iter().map(|it| it.durations.count).sum::<u64>(), 150_000);
}

#[test]
fn while_calls_are_lost_no_sample_passes_for_resumed_and_afterwards_the_last_one_holds() {
    let (mut rig, mut thread) = (Rig::new(), (7, Cursor::default()));
    // All but one chunk are as good as full.
    let taken = &rig.source.arena().taken;
    (0..CHUNKS / 64).for_each(|at| taken[at].store(!u64::from(at == 0), Relaxed));
    let mut call = |is_resumed| write(&rig.source, &mut thread, switch(is_resumed));
    let written = (0..CHUNK_WORDS).map(|_| call(true)).last().unwrap();
    let lost = [false, true, false, true].map(call);
    rig.harvest();
    assert!(rig.is_sampled_at(written));
    assert_eq!(lost.map(|time| rig.is_sampled_at(time)), [false, false, false, true]);
    let gating = rig.finish().gating;
    assert_eq!((gating.lost_calls, gating.unsure_samples), (4, 3));
}

#[test]
fn a_resume_still_holds_after_other_calls_are_lost_and_a_closed_arena_has_all_its_room() {
    let (mut rig, mut thread) = (Rig::new(), (7, Cursor::default()));
    let (source, marker) = (rig.source.clone(), Call::new(Kind::Marker, Name::NONE));
    let taken = &source.arena().taken;
    (0..CHUNKS / 64).for_each(|at| taken[at].store(!u64::from(at == 0), Relaxed));
    write(&source, &mut thread, switch(true));
    for _ in 0..CHUNK_WORDS {
        write(&source, &mut thread, marker);
    }
    rig.harvest();
    assert!(rig.is_sampled_at(node_now()));
    assert!(rig.programs.take_batch().gating.lost_calls > 0);

    taken.iter().for_each(|word| word.store(0, Relaxed));
    write(&source, &mut thread, marker);
    rig.tap.close();
    assert!(taken.iter().all(|word| word.load(Relaxed) == 0));
}

#[test]
fn a_program_that_numbers_its_names_has_them_counted_as_one() {
    let (rig, mut thread) = (Rig::new(), (7, Cursor::default()));
    for number in 0..5000 {
        let name = rig.source.arena().add_name(format!("request {number}").as_bytes());
        let call = Call { kind: Kind::Marker, name: Name::NONE, arguments: [name.0.into(), 0] };
        write(&rig.source, &mut thread, call);
    }
    let Markers { labels, buckets, .. } = rig.finish();
    let last = buckets.last().unwrap();
    assert_eq!((&*labels[last.label as usize].name, last.durations.count), (TOO_MANY_NAMES, 904));
}

#[test]
fn calls_that_make_no_sense_and_stray_writes_still_give_a_batch_that_holds_together() {
    for seed in 0..20 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut threads = [7, 0, u32::MAX].map(|tid| (tid, Cursor::default()));
        let (source, mut tags) = (rig.source.clone(), Vec::new());
        for _ in 0..3000 {
            let mut number = || random.u64(..) >> random.choice([0, 1, 20, 46, 62, 63]).unwrap();
            let words = [number() << 41 | (number() % 16 + 1) << 59, number(), number()];
            let call = Call::decode(&words).map(|(call, _)| call);
            let (arena, junk) = (source.arena(), number());
            let (chunk, counters) = (&arena.chunks.0[random.usize(..4)], &arena.counters);
            let places = [
                [&chunk.head, &chunk.base, &chunk.owner, &chunk.words[random.usize(..20)]],
                [&counters.lost, &counters.lost_from, &counters.lost_until, &arena.taken[0]],
                [&arena.slots[0].pid, &arena.slots[0].latest, &arena.names[2], &arena.names[3]],
            ];
            match (random.usize(..300), call.filter(|call| call.kind != Kind::Detach)) {
                (place @ ..12, _) => places[place / 4][place % 4].store(junk, Relaxed),
                (12..20, _) => {
                    rig.harvest();
                    rig.programs.replay_until(node_now());
                    tags.extend(rig.programs.admit(PID, Tid(7)));
                }
                (_, Some(call)) => drop(write(&source, &mut threads[random.usize(..3)], call)),
                _ => {}
            }
        }
        let batch = Batch { markers: Markers { tags, ..rig.finish() }, ..Batch::default() };
        let Markers { labels, tags, regions, .. } = &batch.markers;
        assert!(
            regions
                .iter()
                .all(|it| (it.label as usize) < labels.len() && it.span.start <= it.span.end)
        );
        for (_, number) in tags.iter().filter_map(|tag| tag.frame) {
            assert_eq!(regions.iter().filter(|region| region.number == number).count(), 1);
        }
        assert_eq!(Batch::decode(&batch.encode().unwrap()).unwrap().markers, batch.markers);
    }
}
