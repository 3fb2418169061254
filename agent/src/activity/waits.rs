//! Times each wait, and finds it a stack.
//!
//! When switches are too many for each to have its stack taken, a wait without one lends its time
//! to the last wait of about its length that had one. So totals stay exact, and the shares are
//! those of a sample weighted by time. Rare waits would be missed that way, so a thread that has
//! such waits is looked at through `/proc`, which is the likelier to catch one the longer it is.

use std::rc::Rc;
use std::time::Duration;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::{NodeTime, Span};
use fleetprof_shared::timeline::Gate;
use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::{Entry, Ledger};
use super::{State, glimpse};
use crate::collect::WaitPlan;
use crate::markers::Moment;
use crate::perf::Turn;
use crate::stacks::{Root, Stack, StackBuilder};

/// A wait that has lasted this long without a stack is looked at, this many in a slice.
const GLIMPSE_AFTER: Duration = Duration::from_millis(30);
const MOST_GLIMPSES: usize = 50;

/// A longer wait never takes another thread's stack.
const LONG: Duration = Duration::from_millis(200);

/// An open wait is written in parts from this age on, by when it has had its chance of a stack.
const WRITE_AFTER: Duration = Duration::from_millis(500);

/// What is remembered across threads is dropped when there is this much of it.
const MOST_REMEMBERED: usize = 20_000;

/// Whether it was preempted, and its length within a factor of four.
type Class = (bool, u32);

enum Evidence {
    Own(Rc<Stack>),
    /// It is settled that it has this stack, or none.
    Settled(Option<Rc<Stack>>),
    Missed,
}

struct Wait {
    began: NodeTime,
    booked_until: Moment,
    is_blocked: bool,
    evidence: Evidence,
}

pub struct Waiter {
    pid: Pid,
    tid: Tid,
    cpu: u16,
    wait: Option<Wait>,
    next_stack: Option<Rc<Stack>>,
    stand_ins: FxHashMap<Class, Rc<Stack>>,
    /// It has had a wait for which it had no stand-in.
    wants_glimpse: bool,
    /// Read during that span, which is still to come here.
    glimpse: Option<(Span<NodeTime>, Rc<Stack>)>,
    /// Threads that began in one function take each other's stacks. `None` until it is known.
    root: Option<Root>,
    ledger: Ledger,
}

impl Waiter {
    pub fn new(pid: Pid, tid: Tid) -> Self {
        Self {
            pid,
            tid,
            cpu: 0,
            wait: None,
            next_stack: None,
            stand_ins: FxHashMap::default(),
            wants_glimpse: false,
            glimpse: None,
            root: None,
            ledger: Ledger::default(),
        }
    }

    /// A wait whose end was not seen has no known length, and is dropped.
    pub(super) fn correct(&mut self, state: State, now: Moment) {
        match (&self.wait, state) {
            (_, State::Running) => self.wait = None,
            (Some(wait), State::Blocked) if wait.is_blocked => {}
            _ => self.begin(now, state == State::Blocked, Evidence::Settled(None)),
        }
    }

    fn begin(&mut self, now: Moment, is_blocked: bool, evidence: Evidence) {
        self.wait = Some(Wait { began: now.time, booked_until: now, is_blocked, evidence });
    }
}

pub struct Waits {
    plan: WaitPlan,
    stack_bytes: u32,
    gate: Gate,
    /// So that equal stacks are one, and compare by address.
    stacks: FxHashSet<Rc<Stack>>,
    stand_ins: FxHashMap<(Pid, Option<Root>, Class), Rc<Stack>>,
    pub thinned: u64,
}

impl Waits {
    pub fn new(plan: WaitPlan, stack_bytes: u32) -> Self {
        Self {
            plan,
            stack_bytes,
            gate: Gate::Off,
            stacks: FxHashSet::default(),
            stand_ins: FxHashMap::default(),
            thinned: 0,
        }
    }

    pub fn take_turn(
        &mut self,
        waiter: &mut Waiter,
        turn: Turn,
        now: NodeTime,
        stacks: &mut StackBuilder,
    ) {
        let moment = stacks.programs.moment(waiter.pid, now);
        match turn {
            Turn::Stack(sample) if self.may_count(waiter, stacks) => {
                waiter.next_stack =
                    Some(self.share(stacks.stack_of(waiter.pid, waiter.tid, &sample, &[])));
            }
            Turn::Stack(_) => {}
            // A thread that was born during an attach may have each record twice.
            Turn::Out { .. }
                if waiter.next_stack.is_none()
                    && waiter
                        .wait
                        .as_ref()
                        .is_some_and(|it| now.since(it.began).as_micros() < 5) => {}
            Turn::Out { cpu, is_preempted } => {
                let missed =
                    if self.plan.has_stacks { Evidence::Missed } else { Evidence::Settled(None) };
                let evidence = waiter.next_stack.take().map_or(missed, Evidence::Own);
                waiter.cpu = cpu;
                waiter.begin(moment, !is_preempted, evidence);
            }
            Turn::Woken if waiter.wait.as_ref().is_some_and(|wait| wait.is_blocked) => {
                self.book(waiter, moment);
                waiter.wait.iter_mut().for_each(|wait| wait.is_blocked = false);
            }
            Turn::Woken => {}
            Turn::In { cpu } => {
                self.book(waiter, moment);
                (waiter.cpu, waiter.wait, waiter.next_stack) = (cpu, None, None);
            }
        }
    }

    fn may_count(&self, waiter: &Waiter, stacks: &StackBuilder) -> bool {
        self.gate == Gate::On || (self.gate == Gate::Standby && stacks.programs.has(waiter.pid))
    }

    fn share(&mut self, stack: Stack) -> Rc<Stack> {
        self.stacks.get(&stack).cloned().unwrap_or_else(|| {
            let stack = Rc::new(stack);
            self.stacks.insert(stack.clone());
            stack
        })
    }

    /// Settles the wait's stack, and books its time so far, less any for which its process was paused.
    fn book(&mut self, waiter: &mut Waiter, moment: Moment) {
        let Some(wait) = waiter.wait.as_mut() else { return };
        let (now, ns) = (moment.time, moment.wanted_ns_since(wait.booked_until, self.gate));
        if ns == 0 && self.gate != Gate::On {
            return;
        }
        let length = now.since(wait.began);
        let class = (!wait.is_blocked, (length.as_micros() | 1).ilog2() / 2);
        let glimpse = waiter.glimpse.take_if(|(span, _)| span.end <= now);
        if let Some((span, stack)) =
            glimpse.filter(|_| wait.is_blocked && matches!(wait.evidence, Evidence::Missed))
            && wait.began <= span.start
        {
            wait.evidence = Evidence::Own(stack);
        }
        let stack = match &wait.evidence {
            Evidence::Settled(stack) => stack.clone(),
            Evidence::Own(stack) => {
                waiter.root = stack.root().or(waiter.root);
                waiter.stand_ins.insert(class, stack.clone());
                self.stand_ins.extend(
                    [waiter.root, None].map(|root| ((waiter.pid, root, class), stack.clone())),
                );
                Some(stack.clone())
            }
            Evidence::Missed => {
                let own = waiter.stand_ins.get(&class);
                let of_process = || {
                    self.stand_ins.get(&(waiter.pid, waiter.root, class)).filter(|_| length < LONG)
                };
                waiter.wants_glimpse |= own.is_none() && wait.is_blocked;
                self.thinned += 1;
                own.or_else(of_process).cloned()
            }
        };
        let event = if wait.is_blocked { self.plan.off_cpu } else { self.plan.run_queue };
        waiter.ledger.book(event, stack.as_ref(), waiter.cpu, wait.booked_until.time, ns);
        (wait.booked_until, wait.evidence) = (moment, Evidence::Settled(stack));
    }

    pub fn write(&self, waiter: &mut Waiter, stacks: &mut StackBuilder) {
        for Entry { event, stack, cpu, start, ns } in waiter.ledger.0.drain(..) {
            let (thread, is_resumed) = ((waiter.pid, waiter.tid, cpu), self.gate == Gate::Standby);
            stacks.add_wait(thread, event, stack.as_deref(), (start, ns), is_resumed);
        }
    }

    pub fn end_slice<'a>(
        &mut self,
        waiters: impl Iterator<Item = &'a mut Waiter>,
        now: NodeTime,
        stacks: &mut StackBuilder,
    ) {
        let mut glimpses = 0..MOST_GLIMPSES;
        for waiter in waiters {
            self.write(waiter, stacks);
            let is_long = |wait: &Wait| {
                matches!(wait.evidence, Evidence::Missed)
                    && wait.is_blocked
                    && now.since(wait.began) >= GLIMPSE_AFTER
            };
            let is_wanted = waiter.wants_glimpse || waiter.wait.as_ref().is_some_and(is_long);
            let began = waiter.wait.as_ref().map_or(now, |wait| wait.began);
            waiter.glimpse.take_if(|(span, _)| span.start < began);
            if is_wanted && waiter.glimpse.is_none() && glimpses.next().is_some() {
                let (start, seen) =
                    (node_now(), glimpse::blocked(waiter.pid, waiter.tid, self.stack_bytes));
                let span = Span::new(start, node_now());
                let stack = seen.map(|(sample, kernel)| {
                    stacks.stack_of(waiter.pid, waiter.tid, &sample, &kernel)
                });
                (waiter.glimpse, waiter.wants_glimpse) =
                    (stack.map(|stack| (span, self.share(stack))), false);
            }
        }
    }

    pub fn settle<'a>(
        &mut self,
        waiters: impl Iterator<Item = &'a mut Waiter>,
        now: NodeTime,
        stacks: &mut StackBuilder,
    ) {
        for waiter in waiters {
            let awaits_glimpse = waiter.glimpse.as_ref().is_some_and(|(span, _)| span.end > now);
            if !awaits_glimpse
                && waiter.wait.as_ref().is_some_and(|wait| now.since(wait.began) >= WRITE_AFTER)
            {
                self.book(waiter, stacks.programs.moment(waiter.pid, now));
            }
            self.write(waiter, stacks);
        }
        if self.stacks.len() + self.stand_ins.len() > MOST_REMEMBERED {
            (self.stacks, self.stand_ins) = Default::default();
        }
    }

    /// A wait that is open at a resume began while nothing was recorded. It has no stack, even
    /// where the margin before the window happens to have one, so that all nodes agree.
    pub fn cross<'a>(
        &mut self,
        gate: Gate,
        waiters: impl Iterator<Item = &'a mut Waiter>,
        now: NodeTime,
        stacks: &mut StackBuilder,
    ) {
        for waiter in waiters {
            let now = stacks.programs.moment(waiter.pid, now);
            self.book(waiter, now);
            self.write(waiter, stacks);
            if let Some(is_blocked) = waiter.wait.as_ref().map(|wait| wait.is_blocked) {
                waiter.begin(now, is_blocked, Evidence::Settled(None));
            }
        }
        self.gate = gate;
    }
}
