//! A process that has loaded the library, or is in a family whose members may yet do so.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::regions::Regions;
use super::switch::{Moment, Stance};
use super::tally::Tally;
use crate::markers::read::Source;
use crate::proc;

#[derive(Default)]
pub struct Program {
    pub parent: Pid,
    /// As of its last change. It is the parent's until the process pauses or resumes by itself.
    pub switch: Rc<Cell<Moment>>,
    pub owns_switch: bool,
    /// Only calls from this arena can speak for it.
    pub source: Option<Arc<Source>>,
    /// In its own pid namespace. A fork's is looked up when it is needed.
    pub own_pid: Option<u32>,
    own_tids: FxHashMap<u32, Tid>,
    pub regions: Regions,
    /// Some begins and ends up to here were lost, so the rest cannot be paired.
    pub blind_until: NodeTime,
    pub exited_at: Option<NodeTime>,
}

impl Program {
    pub fn under(parent: Pid) -> Self {
        Self { parent, ..Self::default() }
    }

    pub fn child(&self, of: Pid) -> Self {
        let (switch, source) = (self.switch.clone(), self.source.clone());
        Self { parent: of, switch, source, ..Self::default() }
    }

    pub fn has(&self, source: &Source) -> bool {
        self.source.as_ref().is_some_and(|own| own.id == source.id)
    }

    #[inline]
    pub fn moment(&self, now: NodeTime) -> Moment {
        self.switch.get().at(now)
    }

    /// Call only once it owns its switch. `is_sure` is for what no lost call can have followed.
    #[inline]
    pub fn turn(&mut self, mut stance: Stance, is_sure: bool, now: NodeTime, tally: &mut Tally) {
        let mut moment = self.moment(now);
        match (moment.stance, stance) {
            (Stance::Detached, _) => return,
            (_, Stance::Detached) => self.regions.abandon_all(moment, tally),
            (Stance::Unknown(before), Stance::Unknown(until)) => {
                stance = Stance::Unknown(before.max(until));
            }
            (Stance::Unknown(until), _) if now <= until && !is_sure => return,
            _ => {}
        }
        let resumed = |stance| isize::from(stance == Stance::Resumed);
        tally.change_resumed(resumed(stance) - resumed(moment.stance), now);
        tally.batch.gating.is_steered = true;
        moment.stance = stance;
        self.switch.set(moment);
    }

    /// At an exec or its exit. Whether it is paused stays as it was.
    pub fn lose_image(&mut self, now: NodeTime, tally: &mut Tally) {
        std::mem::take(&mut self.regions).abandon_all(self.moment(now), tally);
        (self.source, self.own_tids) = Default::default();
    }

    pub fn forget_thread(&mut self, tid: Tid, now: NodeTime, tally: &mut Tally) {
        self.regions.forget_thread(tid, self.moment(now), tally);
        self.own_tids.retain(|_, known| *known != tid);
    }

    /// A thread in another pid namespace that has already gone keeps the number that it gave.
    pub fn thread_known_as(&mut self, own_tid: u32, pid: Pid) -> Tid {
        if self.own_pid == Some(pid.0 as u32) {
            return Tid(own_tid as i32);
        }
        if !self.own_tids.contains_key(&own_tid) {
            let known = rustc_hash::FxHashSet::from_iter(self.own_tids.values().copied());
            self.own_tids.extend(
                proc::threads_of(pid).filter(|tid| !known.contains(tid)).filter_map(|tid| {
                    Some((proc::innermost(&proc::status(Pid(tid.0))?.nspid)?, tid))
                }),
            );
        }
        self.own_tids.get(&own_tid).copied().unwrap_or(Tid(own_tid as i32))
    }
}
