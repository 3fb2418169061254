//! The spans that the timeline asks for, and the parts of them that one node covered.

use std::time::Duration;

use fleetprof_shared::batch::{Batch, TIME_ROUNDING};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::time::{FleetTime, NodeTime, Span, clip, push_merged};
use fleetprof_shared::timeline::{Gate, Timeline};

#[derive(Default)]
pub struct Planned {
    pub windows: Vec<Span<FleetTime>>,
    standby: Vec<Span<FleetTime>>,
    /// Under `--keep-last`, what came before this is unwanted.
    pub horizon: FleetTime,
}

impl Planned {
    pub fn by(timeline: &Timeline, horizon: FleetTime) -> Self {
        let kept =
            |gate| clip(&timeline.spans(gate), Span::new(horizon, FleetTime::NEVER)).collect();
        Self { windows: kept(Gate::On), standby: kept(Gate::Standby), horizon }
    }

    /// An instant can touch one too.
    pub fn touches(&self, span: Span<FleetTime>) -> bool {
        [&self.windows, &self.standby].into_iter().any(|all| {
            let next = all.partition_point(|planned| planned.end <= span.start);
            all.get(next).is_some_and(|planned| planned.start <= span.end)
        })
    }
}

#[derive(Default)]
pub struct Coverage {
    pub windows: Vec<Span<FleetTime>>,
    /// Here only the samples of a process that had resumed itself count.
    pub standby: Vec<Span<FleetTime>>,
    /// From the first instant of standby at which one had, to the last.
    resumed: Option<Span<FleetTime>>,
    pub clock_error: Option<Duration>,
}

impl Coverage {
    pub fn add(&mut self, batch: &Batch, clock: &ClockMap, planned: &Planned) {
        let gating = &batch.markers.gating;
        let errors = [
            cover(&mut self.windows, &batch.account.covered, clock, &planned.windows),
            cover(&mut self.standby, &gating.standby, clock, &planned.standby),
        ];
        self.clock_error = errors.into_iter().fold(self.clock_error, Option::max);
        let ends = gating.resumed_in_standby.iter().flat_map(|span| [span.start, span.end]);
        ends.for_each(|time| self.note_resumed(clock.to_fleet(time)));
    }

    pub fn note_resumed(&mut self, time: FleetTime) {
        let all = self.resumed.get_or_insert(Span::new(time, time));
        *all = Span::new(all.start.min(time), all.end.max(time));
    }

    /// The spans of standby that a program resumed in.
    pub fn gated(&self) -> impl Iterator<Item = Span<FleetTime>> {
        let was_used = |span: &Span<FleetTime>| {
            self.resumed.is_some_and(|it| span.start <= it.end && it.start < span.end)
        };
        self.standby.iter().copied().filter(was_used)
    }
}

/// Returns the bound on the clock over what it added.
fn cover(
    covered: &mut Vec<Span<FleetTime>>,
    enabled: &[Span<NodeTime>],
    clock: &ClockMap,
    planned: &[Span<FleetTime>],
) -> Option<Duration> {
    let mut error = None;
    for span in enabled {
        let on_fleet = clock.span_to_fleet(*span);
        for window in clip(planned, on_fleet) {
            push_merged(covered, window);
            // The margins are cut away, so their error is no part of the bound.
            let kept = Span::new(
                span.start + window.start.since(on_fleet.start),
                span.end - on_fleet.end.since(window.end),
            );
            error = error.max(Some(clock.error_over(kept) + TIME_ROUNDING));
        }
    }
    error
}

pub fn total_ns(spans: &[Span<FleetTime>]) -> i64 {
    spans.iter().map(|span| span.end.0 - span.start.0).sum()
}
