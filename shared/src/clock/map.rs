//! The append-only, piecewise linear map from one node's clock to fleet time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::drift_over;
use crate::time::{FleetTime, NodeTime, Span};

/// One instant on both clocks. Once made it never moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Knot {
    pub node: NodeTime,
    pub fleet: FleetTime,
    /// The hard bound at this instant.
    pub error_ns: i64,
    /// The hard bound everywhere between the previous knot and this one.
    pub span_error_ns: i64,
    /// The node's wall clock less its monotonic clock.
    pub wall_shift_ns: i64,
}

impl Knot {
    /// Fleet time less node time.
    pub fn offset_ns(&self) -> i64 {
        self.fleet.0 - self.node.0
    }

    /// The node's wall clock less fleet time.
    pub fn wall_offset_ns(&self) -> i64 {
        self.wall_shift_ns.saturating_sub(self.offset_ns())
    }

    /// The best guess from this knot alone, good to [`Self::error_at`].
    pub fn to_fleet(&self, time: NodeTime) -> FleetTime {
        FleetTime(time.0.saturating_add(self.offset_ns()))
    }

    pub fn to_node(&self, time: FleetTime) -> NodeTime {
        NodeTime(time.0.saturating_sub(self.offset_ns()))
    }

    pub fn error_at(&self, time: NodeTime) -> Duration {
        let distance = time.since(self.node).max(self.node.since(time));
        Duration::from_nanos((self.error_ns + drift_over(distance)) as u64)
    }
}

#[derive(Clone, Debug)]
pub struct ClockMap {
    /// In order, and never empty.
    knots: Vec<Knot>,
}

impl ClockMap {
    pub fn new(first: Knot) -> Self {
        Self { knots: vec![first] }
    }

    pub fn push(&mut self, knot: Knot) {
        if knot.node > self.last().node {
            self.knots.push(knot);
        }
    }

    /// Times up to this knot are final: no later knot changes what they map to.
    pub fn last(&self) -> &Knot {
        &self.knots[self.knots.len() - 1]
    }

    pub fn to_fleet(&self, time: NodeTime) -> FleetTime {
        self.converter()(time)
    }

    pub fn span_to_fleet(&self, span: Span<NodeTime>) -> Span<FleetTime> {
        Span::new(self.to_fleet(span.start), self.to_fleet(span.end))
    }

    /// [`Self::to_fleet`] for many times, each of which is mostly between the same knots as the last.
    pub fn converter(&self) -> impl FnMut(NodeTime) -> FleetTime {
        let (mut stretch, mut from, mut slope) = (Span::default(), self.last(), 0.0);
        move |time| {
            if !stretch.contains(time) {
                let next = self.knots.partition_point(|knot| knot.node <= time);
                from = &self.knots[next.saturating_sub(1)];
                let Some(to) = self.knots.get(next).filter(|_| next > 0) else {
                    stretch = Span::default();
                    return from.to_fleet(time);
                };
                stretch = Span::new(from.node, to.node);
                slope =
                    (to.offset_ns() - from.offset_ns()) as f64 / (to.node.0 - from.node.0) as f64;
            }
            let change = slope * (time.0 - from.node.0) as f64;
            // `round` would be a call into libm.
            FleetTime(from.to_fleet(time).0 + (change + 0.5f64.copysign(change)) as i64)
        }
    }

    /// The hard bound on [`Self::to_fleet`] anywhere in `span`.
    pub fn error_over(&self, span: Span<NodeTime>) -> Duration {
        let (first, last) = (&self.knots[0], self.last());
        let before = (span.start <= first.node).then(|| first.error_at(span.start));
        let after = (span.end >= last.node).then(|| last.error_at(span.end));
        let between = self
            .knots
            .windows(2)
            .filter(|pair| pair[0].node <= span.end && span.start <= pair[1].node)
            .map(|pair| Duration::from_nanos(pair[1].span_error_ns as u64));
        between.chain(before).chain(after).max().unwrap_or_default()
    }

    /// Frees the knots that only times before `time` need.
    pub fn forget_before(&mut self, time: NodeTime) {
        let next = self.knots.partition_point(|knot| knot.node <= time);
        self.knots.drain(..next.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn knot(node: i64, fleet: i64, span_error_ns: i64) -> Knot {
        let (node, fleet) = (NodeTime(node), FleetTime(fleet));
        Knot { node, fleet, error_ns: 5, span_error_ns, wall_shift_ns: 0 }
    }

    fn map() -> ClockMap {
        let mut map = ClockMap::new(knot(1_000, 11_000, 5));
        map.push(knot(2_000, 12_100, 70));
        map.push(knot(3_000, 13_100, 9));
        map
    }

    #[test]
    fn interpolates_inside_and_holds_the_offset_outside() {
        let fleet = |node| map().to_fleet(NodeTime(node)).0;
        assert_eq!(
            [fleet(0), fleet(1_500), fleet(2_000), fleet(4_000)],
            [10_000, 11_550, 12_100, 14_100]
        );
    }

    #[test]
    fn the_bound_is_the_worst_of_the_spans_touched_and_grows_past_the_end() {
        let bound = |start, end| map().error_over(Span::new(NodeTime(start), NodeTime(end)));
        assert_eq!(bound(2_100, 2_900), Duration::from_nanos(9));
        assert_eq!(bound(1_900, 2_900), Duration::from_nanos(70));
        assert!(bound(3_000, 1_000_003_000) > Duration::from_micros(200));
    }

    #[test]
    fn forgetting_changes_no_later_time() {
        let mut pruned = map();
        pruned.forget_before(NodeTime(2_500));
        assert_eq!(pruned.to_fleet(NodeTime(2_500)), map().to_fleet(NodeTime(2_500)));
    }
}
