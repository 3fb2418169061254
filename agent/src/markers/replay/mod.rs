//! The pipeline's part: replays calls in step with the records, and so knows at each sample what
//! its process wanted and which regions it was in. No call goes further than this.

mod program;
mod queue;
mod regions;
mod switch;
mod tally;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use fleetprof_markers::{Call, Caller, Kind};
use fleetprof_shared::batch::{Markers, Pid, Tag, Tid};
use fleetprof_shared::time::{NodeTime, Span};
use fleetprof_shared::timeline::Gate;
use rustc_hash::FxHashMap;

pub use switch::Moment;

use super::read::Source;
use super::{Item, Member, News};
use crate::proc;
use crate::proc::LINGER;
use program::Program;
use queue::{Queue, Waiting};
use switch::Stance;
use tally::Tally;

const IMPOSSIBLE_FRAME: &str = "a submitted frame was left out, because it ends before it begins or \
                                in the future; take its times from __itt_get_timestamp()";

#[derive(Default)]
pub struct Programs {
    queue: Queue,
    all: FxHashMap<Pid, Program>,
    tally: Tally,
    /// It never goes back: a call that arrives late takes effect here.
    now: NodeTime,
    /// The events are enabled only for the sake of programs that resume themselves.
    pub is_for_resumed_only: bool,
}

impl Programs {
    pub fn add(&mut self, news: Vec<News>) {
        news.into_iter().for_each(|news| self.queue.add(news));
    }

    pub fn replay_until(&mut self, horizon: NodeTime) {
        let mut queue = std::mem::take(&mut self.queue);
        queue.each_until(horizon, |waiting, floor| self.take(waiting, floor));
        self.queue = queue;
        if horizon != NodeTime::NEVER {
            self.now = self.now.max(horizon);
        }
    }

    fn take(&mut self, waiting: &mut Waiting, floor: NodeTime) -> Option<NodeTime> {
        let News { time, source, item } = &waiting.news;
        self.now = self.now.max(*time);
        match item {
            Item::Calls { caller, base, words } => {
                if waiting.done == 0 {
                    waiting.thread = self.thread_of(*caller, source);
                }
                while let Some((call, offset)) = Call::decode(&words[waiting.done..]) {
                    let time = NodeTime(base + offset as i64);
                    if time > floor {
                        return Some(time);
                    }
                    (waiting.done, self.now) =
                        (waiting.done + call.kind.words(), self.now.max(time));
                    self.apply(call, waiting.thread, source);
                }
            }
            Item::Joined(member) => self.join(member, source),
            Item::Lost { count, until, switched } => self.lose(*count, *until, switched, source),
            Item::Settled { pid, state } => {
                let pid = self.process_of(*pid, source)?;
                self.turn(pid, (*state).into(), true);
            }
        }
        None
    }

    #[inline]
    fn apply(&mut self, call: Call, thread: Option<(Pid, Tid)>, source: &Source) {
        let program =
            thread.and_then(|(pid, _)| self.all.get_mut(&pid)).filter(|it| it.has(source));
        let (Some(program), Some(thread)) = (program, thread) else { return };
        self.tally.batch.gating.calls += u64::from(self.tally.gate() != Gate::Off);
        let stance = match call.kind {
            Kind::Pause => Stance::Paused,
            Kind::Resume => Stance::Resumed,
            Kind::Detach => Stance::Detached,
            kind if kind != Kind::ThreadName && self.now <= program.blind_until => {
                return self.tally.lose(1);
            }
            _ => {
                let now = program.moment(self.now);
                return program.regions.apply(call, thread, now, source, &mut self.tally);
            }
        };
        match program.owns_switch {
            true => program.turn(stance, false, self.now, &mut self.tally),
            false => self.turn(thread.0, stance, false),
        }
    }

    /// At its first, a process parts from its parent, and takes its own descendants with it.
    fn turn(&mut self, pid: Pid, stance: Stance, is_sure: bool) {
        let Some(program) = self.all.get_mut(&pid) else { return };
        let (before, is_first) = (program.switch.clone(), !program.owns_switch);
        if is_first {
            let mut moment = program.moment(self.now);
            moment.stance = Stance::Silent;
            (program.switch, program.owns_switch) = (Rc::new(Cell::new(moment)), true);
        }
        program.turn(stance, is_sure, self.now, &mut self.tally);
        let (own, mut parents) = (program.switch.clone(), Vec::from_iter(is_first.then_some(pid)));
        while let Some(parent) = parents.pop() {
            for (pid, child) in &mut self.all {
                if child.parent == parent
                    && !child.owns_switch
                    && Rc::ptr_eq(&child.switch, &before)
                {
                    child.switch = own.clone();
                    parents.push(*pid);
                }
            }
        }
        self.let_go(before);
    }

    /// A switch is counted as resumed for as long as any living process has it.
    fn let_go(&mut self, switch: Rc<Cell<Moment>>) {
        if Rc::into_inner(switch).is_some_and(|last| last.get().stance == Stance::Resumed) {
            self.tally.change_resumed(-1, self.now);
        }
    }

    fn living(&self, pid: Pid) -> Option<&Program> {
        self.all.get(&pid).filter(|it| it.exited_at.is_none())
    }

    fn join(&mut self, member: &Member, source: &Arc<Source>) {
        let &Member { pid, parent, own_pid, unsure_until, .. } = member;
        if self.living(pid).is_none() {
            let heir = self.living(parent).map(|it| it.child(parent));
            self.all.insert(pid, heir.unwrap_or_else(|| Program::under(parent)));
        } else if self.all[&pid].has(source) {
            return;
        }
        let Some(program) = self.all.get_mut(&pid) else { return };
        program.lose_image(self.now, &mut self.tally);
        (program.source, program.own_pid) = (Some(source.clone()), Some(own_pid));
        for (own_tid, name) in &member.thread_names {
            let (thread, now) =
                ((pid, program.thread_known_as(*own_tid, pid)), program.moment(self.now));
            let call = Call::new(Kind::ThreadName, *name);
            program.regions.apply(call, thread, now, source, &mut self.tally);
        }
        unsure_until.into_iter().for_each(|until| self.turn(pid, Stance::Unknown(until), false));
    }

    fn lose(&mut self, count: u64, until: NodeTime, switched: &[u32], source: &Source) {
        self.tally.lose(count);
        let mut unsure =
            Vec::from_iter(switched.iter().filter_map(|pid| self.process_of(*pid, source)));
        for (pid, program) in self.all.iter_mut().filter(|(_, program)| program.has(source)) {
            program.regions.abandon_all(program.moment(self.now), &mut self.tally);
            program.blind_until = program.blind_until.max(until);
            unsure.extend(switched.contains(&0).then_some(*pid));
        }
        unsure.into_iter().for_each(|pid| self.turn(pid, Stance::Unknown(until), false));
    }

    /// `None` for one that is not followed, or is not known to have that arena.
    fn process_of(&mut self, own_pid: u32, source: &Source) -> Option<Pid> {
        let is_it = |pid: Pid, program: &mut Program| {
            program.has(source)
                && program.own_pid.or_else(|| {
                    program.own_pid = proc::status(pid).and_then(|it| proc::innermost(&it.nstgid));
                    program.own_pid
                }) == Some(own_pid)
        };
        // A fork that has gone cannot be looked up, but most have no namespace of their own.
        let same = Pid(own_pid as i32);
        if let Some(program) = self.all.get_mut(&same).filter(|it| it.has(source))
            && (is_it(same, program) || *program.own_pid.get_or_insert(own_pid) == own_pid)
        {
            return Some(same);
        }
        self.all.iter_mut().find_map(|(pid, program)| is_it(*pid, program).then_some(*pid))
    }

    fn thread_of(&mut self, caller: Caller, source: &Source) -> Option<(Pid, Tid)> {
        let pid = self.process_of(caller.pid, source)?;
        Some((pid, self.all.get_mut(&pid)?.thread_known_as(caller.tid, pid)))
    }

    pub fn cross(&mut self, gate: Gate) {
        self.tally.cross(gate, self.now);
    }

    /// This also retires an earlier process that had the pid.
    pub fn fork(&mut self, pid: Pid, parent: Pid) {
        self.exit(pid);
        // Any parent may yet load the library, and then speaks for this child too.
        if self.living(parent).is_none() {
            self.all.insert(parent, Program::default());
        }
        self.all.insert(pid, self.all[&parent].child(parent));
    }

    pub fn exec(&mut self, pid: Pid) {
        self.all.get_mut(&pid).into_iter().for_each(|it| it.lose_image(self.now, &mut self.tally));
    }

    pub fn exit_thread(&mut self, pid: Pid, tid: Tid) {
        let program = self.all.get_mut(&pid).into_iter();
        program.for_each(|it| it.forget_thread(tid, self.now, &mut self.tally));
    }

    pub fn exit(&mut self, pid: Pid) {
        let Some(program) = self.all.get_mut(&pid).filter(|it| it.exited_at.is_none()) else {
            return;
        };
        program.lose_image(self.now, &mut self.tally);
        (program.exited_at, program.owns_switch) = (Some(self.now), false);
        let last_state = Rc::new(Cell::new(program.switch.get()));
        let switch = std::mem::replace(&mut program.switch, last_state);
        self.let_go(switch);
    }

    pub fn has(&self, pid: Pid) -> bool {
        self.all.contains_key(&pid)
    }

    pub fn moment(&self, pid: Pid, now: NodeTime) -> Moment {
        self.all.get(&pid).map_or(Moment::default().at(now), |program| program.moment(now))
    }

    pub fn thread_name(&self, pid: Pid, tid: Tid) -> Option<&str> {
        self.all.get(&pid)?.regions.thread_name(tid)
    }

    /// For a sample that is taken now. `None` if it is to be left out.
    pub fn admit(&mut self, pid: Pid, tid: Tid) -> Option<Tag> {
        let Some(program) = self.all.get_mut(&pid) else {
            return (!self.is_for_resumed_only).then(Tag::default);
        };
        let (stance, in_window) = (program.switch.get().stance, self.tally.gate() != Gate::Off);
        let gating = &mut self.tally.batch.gating;
        match stance {
            Stance::Resumed => self.tally.note_resumed(Span::new(self.now, self.now)),
            Stance::Silent if !self.is_for_resumed_only => {}
            left_out => {
                let is_unsure = matches!(left_out, Stance::Unknown(_));
                gating.unsure_samples += u64::from(in_window && is_unsure);
                gating.paused_samples += u64::from(in_window && !is_unsure);
                return None;
            }
        }
        let tag = program.regions.tag(tid, &mut self.tally);
        Some(Tag { is_resumed: stance == Stance::Resumed, ..tag })
    }

    /// Regions that are still open get their rows.
    pub fn finish(&mut self) {
        self.all.values_mut().for_each(|program| program.lose_image(self.now, &mut self.tally));
    }

    pub fn warning(&self) -> Option<String> {
        self.tally.has_met_impossible_frame.then(|| IMPOSSIBLE_FRAME.into())
    }

    /// For when the rows so far are on their way out of a `--keep-last` ring.
    pub fn allow_more_rows(&mut self) {
        self.tally.rows.clear();
    }

    /// Without the tags, which are kept with the samples.
    pub fn take_batch(&mut self) -> Markers {
        self.all.retain(|_, program| program.exited_at.is_none_or(|at| self.now < at + LINGER));
        self.tally.take(self.now)
    }
}
