//! The instants at which the timeline's gate changes, on this node's clock.

use std::time::Duration;

use fleetprof_shared::steering::Steering;
use fleetprof_shared::time::{FleetTime, NodeTime};
use fleetprof_shared::timeline::Gate;

#[derive(Default)]
pub struct Edges {
    /// Everything up to here has been given.
    seen: FleetTime,
    pub gate: Gate,
}

impl Edges {
    /// Those since the last call. One that was heard of late is put at that call.
    pub fn until(&mut self, now: NodeTime, steering: &Steering) -> Vec<(NodeTime, Gate)> {
        let (seen, timeline) = (self.seen, &steering.timeline);
        self.seen = steering.knot.to_fleet(now).max(seen);
        let edges = timeline.edges_after(seen).take_while(|at| *at <= self.seen);
        let gates = std::iter::once(seen).chain(edges).map(|at| (at, timeline.gate_at(at)));
        let changes = gates.filter(|(_, gate)| std::mem::replace(&mut self.gate, *gate) != *gate);
        changes.map(|(at, gate)| (now - self.seen.since(at), gate)).collect()
    }

    pub fn next_in(&self, steering: &Steering) -> Option<Duration> {
        steering.timeline.edges_after(self.seen).next().map(|at| at.since(self.seen))
    }
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::clock::Knot;
    use fleetprof_shared::timeline::{Edit, Timeline};

    use super::*;

    #[test]
    fn each_edge_is_given_once_at_its_own_time_or_as_soon_as_it_is_known() {
        let knot = Knot {
            node: NodeTime(0),
            fleet: FleetTime(1000),
            error_ns: 0,
            span_error_ns: 0,
            wall_shift_ns: 0,
        };
        let mut steering =
            Steering { timeline: Timeline::new(FleetTime(1010), Gate::On), knot, kill: false };
        steering.timeline.apply(Edit::Switch(FleetTime(1020), Gate::Off));
        steering.timeline.apply(Edit::Switch(FleetTime(1030), Gate::On));
        let (mut edges, opened, closed) = (Edges::default(), Gate::On, Gate::Off);
        assert_eq!(edges.until(NodeTime(12), &steering), [(NodeTime(10), opened)]);
        assert_eq!(edges.next_in(&steering), Some(Duration::from_nanos(8)));
        assert_eq!(
            edges.until(NodeTime(40), &steering),
            [(NodeTime(20), closed), (NodeTime(30), opened)]
        );
        assert_eq!(edges.until(NodeTime(45), &steering), []);
        steering.timeline.apply(Edit::End(FleetTime(1042)));
        assert_eq!(edges.until(NodeTime(50), &steering), [(NodeTime(45), closed)]);
    }
}
