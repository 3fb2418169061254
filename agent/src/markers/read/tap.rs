//! Empties one arena. Whatever it holds, this takes bounded time and passes on only whole calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use fleetprof_markers::{Arena, CHUNK_WORDS, Call, Caller, Head, Name, ProcessSlot, Switched};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::{NodeTime, Span};
use rustc_hash::FxHashMap;
use rustix::thread::futex;

use super::search::{Found, Request};
use super::source::Source;
use crate::markers::{Item, Member, News};

/// A thread can be held up between reading the clock and writing its call. An older time is wrong.
const STALEST: Duration = Duration::from_secs(2);

pub struct Tap {
    pub source: Arc<Source>,
    /// It has been watched since it was made.
    is_whole: bool,
    opened_at: NodeTime,
    /// How much has been copied of the chunks that could not be taken back.
    copied: FxHashMap<usize, Head>,
    slots_seen: Vec<u64>,
    emptied_at: NodeTime,
}

#[derive(Default)]
pub struct Harvest {
    pub news: Vec<News>,
    pub bytes: usize,
}

#[derive(Default)]
struct Loss {
    count: u64,
    span: Option<Span<NodeTime>>,
}

impl Loss {
    fn add(&mut self, count: u64, start: NodeTime, end: NodeTime) {
        let before = self.span.unwrap_or(Span::new(start, end));
        self.span = Some(Span::new(start.min(before.start), end.max(before.end)));
        self.count = self.count.saturating_add(count);
    }
}

impl Tap {
    pub fn open(source: Arc<Source>, ticket: u64, since: NodeTime) -> Self {
        let header = &source.arena().header;
        let is_whole = ticket != 0 && header.ticket.load(Relaxed) == ticket;
        let (copied, slots_seen) = Default::default();
        let mut this =
            Self { source, is_whole, opened_at: node_now(), copied, slots_seen, emptied_at: since };
        if !is_whole {
            // What an agent that died has left.
            this.empty(0, &mut Harvest::default());
        }
        this
    }

    pub fn join(&self, Request { pid, since, .. }: Request, found: &Found) -> Vec<News> {
        let (arena, own_pid) = (self.source.arena(), found.own_pid);
        let slots =
            used_slots(arena).iter().filter(|it| it.pid.load(Relaxed) == u64::from(own_pid));
        let state = slots.filter_map(|it| Switched::unpack(it.latest.load(Relaxed))).next_back();
        let state = state.filter(|_| !self.is_whole).map(|switched| switched.state);
        let watched_at = self.opened_at.max(since);
        let named = arena.counters.threads_named.load(Relaxed) as usize;
        let latest = (named.saturating_sub(arena.thread_names.len())..named)
            .map(|place| &arena.thread_names[place % arena.thread_names.len()])
            .map(|it| {
                (Caller::unpack(it.thread.load(Acquire)), Name(it.name.load(Relaxed) as u32))
            });
        let thread_names = latest.filter(|(thread, _)| thread.pid == own_pid && !self.is_whole);
        let member = Member {
            pid,
            parent: found.parent,
            own_pid,
            unsure_until: state.map(|_| watched_at),
            thread_names: thread_names.map(|(thread, name)| (thread.tid, name)).collect(),
        };
        let settled = state.map(|state| (watched_at, Item::Settled { pid: own_pid, state }));
        let items = [(since, Item::Joined(member.into()))].into_iter().chain(settled);
        items.map(|(time, item)| self.source.news(time, item)).collect()
    }

    pub fn greet(&self) {
        let greeted = &self.source.arena().header.is_greeted;
        if greeted.swap(1, Release) == 0 {
            let _ = futex::wake(greeted, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Calls are lost once the harvest has `room` bytes. Returns how many chunks were in use.
    pub fn empty(&mut self, room: usize, harvest: &mut Harvest) -> usize {
        let (source, began, mut loss) = (self.source.clone(), node_now(), Loss::default());
        let (arena, used) = (source.arena(), self.copy_chunks(room, harvest, &mut loss));

        let (counters, was_watched) = (&arena.counters, arena.header.is_watched.swap(1, AcqRel));
        let (from, count) = (counters.lost_from.swap(0, AcqRel), counters.lost.swap(0, Relaxed));
        let (until, now) = (counters.lost_until.load(Relaxed), node_now());
        let within = |time: u64| NodeTime(time as i64).clamp(self.emptied_at.min(now), now);
        if from != 0 || count != 0 || was_watched == 0 {
            // The program has given up on us, or the times are not those of these calls.
            let is_open_ended = was_watched == 0 || until < from || from == 0;
            loss.add(
                count.min(1 << 40),
                within(from),
                if is_open_ended { now } else { within(until) },
            );
        }
        self.settle(arena, &loss, now, harvest);
        self.emptied_at = began;
        used
    }

    fn copy_chunks(&mut self, room: usize, harvest: &mut Harvest, loss: &mut Loss) -> usize {
        let (source, mut used) = (self.source.clone(), 0);
        for (place, word) in source.arena().taken.iter().enumerate() {
            let taken = word.load(Acquire);
            let bits = (0..64).take_while(|bit| taken >> bit != 0);
            for bit in bits.filter(|bit| taken >> bit & 1 == 1) {
                used += 1;
                if self.copy_chunk(source.arena(), place * 64 + bit, room, harvest, loss) {
                    word.fetch_and(!(1 << bit), Release);
                }
            }
        }
        used
    }

    /// Returns whether it was taken back.
    fn copy_chunk(
        &mut self,
        arena: &Arena,
        index: usize,
        room: usize,
        harvest: &mut Harvest,
        loss: &mut Loss,
    ) -> bool {
        let chunk = &arena.chunks.0[index];
        let seen = chunk.head.load(Acquire);
        if seen == 0 {
            return false;
        }
        let head = Head::unpack(seen);
        let is_ours =
            !head.is_busy && chunk.head.compare_exchange(seen, 0, AcqRel, Relaxed).is_ok();
        let before =
            if is_ours { self.copied.remove(&index) } else { self.copied.insert(index, head) };
        let end = usize::from(head.length).min(CHUNK_WORDS);
        let start = before.filter(|it| it.claim == head.claim).map_or(0, |it| it.length.into());
        let words =
            Vec::from_iter(chunk.words[start.min(end)..end].iter().map(|it| it.load(Relaxed)));
        if words.is_empty() {
            return is_ours;
        }
        let (base, now) = (chunk.base.load(Relaxed) as i64, node_now());
        match survey(&words, base, Span::new(self.emptied_at - STALEST, now)) {
            Some((_, span)) if harvest.bytes < room => {
                let caller = Caller::unpack(chunk.owner.load(Relaxed));
                harvest.bytes += size_of::<News>() + size_of_val(&words[..]);
                harvest
                    .news
                    .push(self.source.news(span.start, Item::Calls { caller, base, words }));
            }
            Some((count, span)) => loss.add(count, span.start, span.end),
            None => loss.add(words.len() as u64, self.emptied_at, now),
        }
        is_ours
    }

    /// Each process's slot says whether a loss concerns it, and what holds afterwards.
    fn settle(&mut self, arena: &Arena, loss: &Loss, now: NodeTime, harvest: &mut Harvest) {
        let (slots, mut switched, mut settled) = (used_slots(arena), Vec::new(), Vec::new());
        self.slots_seen.resize(slots.len(), 0);
        for (slot, seen) in slots.iter().zip(&mut self.slots_seen) {
            let (latest, pid) = (slot.latest.load(Relaxed), slot.pid.load(Relaxed) as u32);
            let is_new = std::mem::replace(seen, latest) != latest;
            let Some(Switched { state, at }) = Switched::unpack(latest) else { continue };
            let (time, is_untimed) = (NodeTime(at as i64), at == 0);
            let lost = loss.span.filter(|span| is_new || time >= span.start);
            switched.extend(lost.map(|_| pid));
            if is_new && is_untimed {
                settled.push(self.source.news(now, Item::Settled { pid, state }));
            } else if let Some(lost) = lost.filter(|lost| time <= lost.end) {
                settled.push(self.source.news(time.max(lost.start), Item::Settled { pid, state }));
            }
        }
        if let Some(span) = loss.span {
            let lost = Item::Lost { count: loss.count, until: span.end, switched };
            harvest.news.push(self.source.news(span.start, lost));
        }
        harvest.news.extend(settled);
    }

    pub fn close(mut self) {
        let header = &self.source.arena().header;
        header.is_watched.store(0, Relaxed);
        header.ticket.store(0, Relaxed);
        self.greet();
        self.copy_chunks(0, &mut Harvest::default(), &mut Loss::default());
        self.source.release();
    }
}

fn used_slots(arena: &Arena) -> &[ProcessSlot] {
    &arena.slots[..(arena.counters.slots_used.load(Relaxed) as usize).min(arena.slots.len())]
}

/// How many calls there are, and the earliest and latest time. `None` unless all are `plausible`.
fn survey(
    mut words: &[u64],
    base: i64,
    plausible: Span<NodeTime>,
) -> Option<(u64, Span<NodeTime>)> {
    let (mut count, mut least, mut most) = (0, u64::MAX, 0);
    while !words.is_empty() {
        let (call, offset) = Call::decode(words)?;
        (count, least, most) = (count + 1, least.min(offset), most.max(offset));
        words = &words[call.kind.words()..];
    }
    let time = |offset| base.checked_add_unsigned(offset).map(NodeTime);
    let span = Span::new(time(least)?, time(most)?);
    (plausible.start <= span.start && span.end <= plausible.end).then_some((count, span))
}
