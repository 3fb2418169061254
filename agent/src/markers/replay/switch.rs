//! Whether a process wants to be sampled, and for how long it has and has not.

use fleetprof_markers::State;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stance {
    /// It has not said, so the timeline decides.
    #[default]
    Silent,
    Resumed,
    Paused,
    Detached,
    /// Calls up to that time were lost.
    Unknown(NodeTime),
}

impl From<State> for Stance {
    fn from(state: State) -> Self {
        match state {
            State::Paused => Self::Paused,
            State::Resumed => Self::Resumed,
            State::Detached => Self::Detached,
        }
    }
}

/// An instant, with two clocks that run only for some of a process's time. From two of these
/// follows how much of the span between them counts, however many calls it had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    pub time: NodeTime,
    pub(super) stance: Stance,
    withheld_ns: u64,
    resumed_ns: u64,
}

impl Moment {
    #[inline]
    pub(super) fn at(mut self, time: NodeTime) -> Self {
        let elapsed = time.0.saturating_sub(self.time.0).max(0) as u64;
        match self.stance {
            Stance::Silent => {}
            Stance::Resumed => self.resumed_ns += elapsed,
            _ => self.withheld_ns += elapsed,
        }
        Self { time: time.max(self.time), ..self }
    }

    /// For a time that is only told afterwards, by when the clocks have run on.
    pub(super) fn moved_to(self, time: NodeTime) -> Self {
        Self { time, ..self }
    }

    pub fn wanted_ns_since(self, before: Self, gate: Gate) -> u64 {
        let all = self.time.since(before.time).as_nanos() as u64;
        match gate {
            Gate::On => all.saturating_sub(self.withheld_ns.saturating_sub(before.withheld_ns)),
            Gate::Standby => all.min(self.resumed_ns.saturating_sub(before.resumed_ns)),
            Gate::Off => 0,
        }
    }

    pub(super) fn is_wanted(self, gate: Gate) -> bool {
        matches!(
            (gate, self.stance),
            (Gate::On, Stance::Silent) | (Gate::On | Gate::Standby, Stance::Resumed)
        )
    }
}
