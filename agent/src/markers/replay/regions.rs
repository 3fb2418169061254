//! One process's regions that have begun and not ended, and its threads' names.

use fleetprof_markers::{Call, Kind, Name};
use fleetprof_shared::batch::{Pid, RegionKind, Tag, Tid};
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::switch::Moment;
use super::tally::{Open, Tally};
use crate::markers::read::Source;

/// Beyond this the outermost is given up, as one whose end will never come.
const DEEPEST: usize = 256;

/// So that one process that never ends these leaves room for the others.
const MOST_LOOSE: usize = 1 << 15;

/// A program can claim any number of threads.
const MOST_THREADS: usize = 1 << 15;

#[derive(Default)]
struct Thread {
    name: Option<String>,
    frames: Vec<Open>,
    tasks: Vec<Open>,
    makes_frames: bool,
}

#[derive(Default)]
pub struct Regions {
    threads: FxHashMap<Tid, Thread>,
    /// Those that do not nest, by domain and ID. An event has its name and thread for those.
    loose: FxHashMap<(RegionKind, Name, u64), Open>,
}

impl Regions {
    #[inline]
    pub fn apply(
        &mut self,
        call: Call,
        by: (Pid, Tid),
        now: Moment,
        source: &Source,
        tally: &mut Tally,
    ) {
        if self.threads.len() >= MOST_THREADS && !self.threads.contains_key(&by.1) {
            return tally.lose(1);
        }
        let Call { kind, name: domain, arguments: [first, second] } = call;
        let thread = self.threads.entry(by.1).or_default();
        let begin = |tally: &mut Tally, kind, name: u64, id, began| {
            let domain_shown = if kind == RegionKind::Event { Name::NONE } else { domain };
            let label = tally.label(source, kind, domain_shown, Name(name as u32));
            tally.begin(label, (domain, id), by, began)
        };
        let is_it = |open: &Open| open.domain == domain && open.id == first;
        let (own_name, event) = (domain.0.into(), (RegionKind::Event, domain, by.1.0 as u64));
        let ended = match kind {
            Kind::Pause | Kind::Resume | Kind::Detach => None,
            Kind::ThreadName => return thread.name = source.text(domain),
            // ITT ignores a begin that repeats the last.
            Kind::FrameBegin if thread.frames.iter().any(is_it) => None,
            Kind::FrameBegin => {
                thread.makes_frames = true;
                let frame = begin(tally, RegionKind::Frame, own_name, first, now);
                return push(&mut thread.frames, frame, now, tally);
            }
            Kind::FrameEnd => match take_last(&mut thread.frames, is_it) {
                // Without an ID, a thread that makes frames of its own means one of those.
                None if first != 0 || !thread.makes_frames => {
                    self.threads.values_mut().find_map(|it| take_last(&mut it.frames, is_it))
                }
                own => own,
            },
            Kind::FrameSubmit => {
                let (start, end) = (NodeTime(first as i64), NodeTime(second as i64));
                if start.0 <= 0 || end < start || now.time < end {
                    tally.has_met_impossible_frame = true;
                    return;
                }
                // Whether it was paused in between is no longer known.
                if !now.is_wanted(tally.gate()) {
                    return;
                }
                let [began, ended] = [start, end].map(|time| now.moved_to(time));
                let frame = begin(tally, RegionKind::Frame, own_name, 0, began);
                return frame.into_iter().for_each(|frame| tally.end(frame, ended));
            }
            Kind::TaskBegin => {
                let task = begin(tally, RegionKind::Task, first, 0, now);
                return push(&mut thread.tasks, task, now, tally);
            }
            Kind::TaskEnd => take_last(&mut thread.tasks, is_it),
            Kind::OverlappedBegin | Kind::RegionBegin | Kind::EventStart
                if self.loose.len() >= MOST_LOOSE =>
            {
                return tally.lose(1);
            }
            Kind::OverlappedBegin | Kind::RegionBegin => {
                let kind =
                    if kind == Kind::RegionBegin { RegionKind::Region } else { RegionKind::Task };
                let open = begin(tally, kind, second, first, now);
                let replaced = open.and_then(|open| self.loose.insert((kind, domain, first), open));
                return replaced.into_iter().for_each(|open| tally.abandon(open, now));
            }
            Kind::OverlappedEnd => self.loose.remove(&(RegionKind::Task, domain, first)),
            Kind::RegionEnd => self.loose.remove(&(RegionKind::Region, domain, first)),
            Kind::EventStart => {
                let open = begin(tally, RegionKind::Event, own_name, 0, now);
                let replaced = open.and_then(|open| self.loose.insert(event, open));
                return replaced.into_iter().for_each(|open| end_as_instant(open, tally));
            }
            Kind::EventEnd => self.loose.remove(&event),
            Kind::Marker => begin(tally, RegionKind::Marker, first, 0, now),
        };
        ended.into_iter().for_each(|open| tally.end(open, now));
    }

    pub fn thread_name(&self, tid: Tid) -> Option<&str> {
        self.threads.get(&tid)?.name.as_deref()
    }

    /// A thread that makes no frames is taken to work for the latest that is open in its process.
    pub fn tag(&mut self, tid: Tid, tally: &mut Tally) -> Tag {
        let own = self.threads.get(&tid);
        let task = own.and_then(|it| it.tasks.last()).map(|task| tally.label_of(task));
        let frame = if own.is_some_and(|it| it.makes_frames) {
            self.threads.get_mut(&tid).and_then(|it| it.frames.last_mut())
        } else {
            let all = self.threads.values_mut().filter_map(|it| it.frames.last_mut());
            all.max_by_key(|frame| frame.began.time)
        };
        Tag { is_resumed: false, frame: frame.map(|frame| tally.refer_to(frame)), task }
    }

    /// Its frames may yet be ended by another thread, but would then take every sample until then.
    pub fn forget_thread(&mut self, tid: Tid, now: Moment, tally: &mut Tally) {
        let Some(Thread { frames, tasks, .. }) = self.threads.remove(&tid) else { return };
        frames.into_iter().chain(tasks).for_each(|open| tally.abandon(open, now));
        let is_its =
            |(kind, _, id): &(_, _, u64)| *kind == RegionKind::Event && *id == tid.0 as u64;
        self.loose.extract_if(|key, _| is_its(key)).for_each(|(_, it)| end_as_instant(it, tally));
    }

    pub fn abandon_all(&mut self, now: Moment, tally: &mut Tally) {
        for Thread { frames, tasks, .. } in self.threads.values_mut() {
            frames.drain(..).chain(tasks.drain(..)).for_each(|open| tally.abandon(open, now));
        }
        self.loose.drain().for_each(|(_, open)| tally.abandon(open, now));
    }
}

/// An event need not be ended.
fn end_as_instant(event: Open, tally: &mut Tally) {
    let began = event.began;
    tally.end(event, began);
}

#[inline]
fn push(stack: &mut Vec<Open>, open: Option<Open>, now: Moment, tally: &mut Tally) {
    stack.extend(open);
    if stack.len() > DEEPEST {
        tally.abandon(stack.remove(0), now);
    }
}

#[inline]
fn take_last(stack: &mut Vec<Open>, is_it: impl Fn(&Open) -> bool) -> Option<Open> {
    Some(stack.remove(stack.iter().rposition(is_it)?))
}
