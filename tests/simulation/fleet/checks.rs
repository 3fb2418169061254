//! An ordinary run, and what must hold after any.

use std::time::Duration;

use fleetprof::api::Control;
use fleetprof::raw_log::{NodeRecord, Record};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::plan::Timing;
use fleetprof_shared::time::{FleetTime, NodeTime, Span, clip, nanos, push_merged};
use fleetprof_shared::timeline::Timeline;

use super::node::Node;
use super::world::{Conditions, Happening, World};

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A paused start, then resume, pause, resume and stop, at random times.
pub fn operated(seed: u64, nodes: usize, conditions: Conditions) -> World {
    let mut world =
        World::new(seed, nodes, conditions, Timing { start_paused: true, ..Timing::default() });
    let mut time = ms(12_000);
    for control in [Control::Resume, Control::Pause, Control::Resume, Control::Stop] {
        time += ms(world.random.u64(300..6_000));
        world.schedule(time, Happening::Control(control));
    }
    world
}

pub fn timeline_of(world: &World) -> Timeline {
    let mut timeline = None;
    for record in &world.log {
        match record {
            Record::Started(started) => timeline = Some(started.clone()),
            Record::Edited(edit) => timeline.as_mut().unwrap().apply(*edit),
            _ => {}
        }
    }
    timeline.unwrap()
}

/// What a node's share of the log came to.
pub struct Seen {
    pub windows: Vec<Span<FleetTime>>,
    pub worst_error_ns: i64,
    pub worst_bound_ns: i64,
}

/// Checks what must hold whatever the network does.
pub fn check(world: &World) -> Vec<Seen> {
    let mut logs = vec![Vec::new(); world.nodes.len()];
    for record in &world.log {
        if let Record::Node(index, record) = record {
            logs[*index].push(record);
        }
    }
    let planned = timeline_of(world).windows();
    let seed = world.seed;
    let examine = |(node, log): (&Node, Vec<&NodeRecord>)| {
        let (mut clock, mut stored) = (None, Vec::new());
        for record in log {
            match record {
                NodeRecord::Knot(knot) => {
                    clock.get_or_insert_with(|| ClockMap::new(*knot)).push(*knot)
                }
                NodeRecord::Batch { key, .. } => stored.push(*key),
                _ => {}
            }
        }
        assert!(
            stored.iter().eq(node.sealed.iter().map(|(key, _)| key)),
            "seed {seed}: stored {stored:?} of {}",
            node.sealed.len()
        );
        assert!(node.is_released && node.launches == 1, "seed {seed}");

        let clock = clock.unwrap();
        let mut seen = Seen { windows: Vec::new(), worst_error_ns: 0, worst_bound_ns: 0 };
        for span in node.sealed.iter().flat_map(|(_, covered)| covered) {
            for time in (span.start.0..span.end.0).step_by(37_000_000).map(NodeTime) {
                let error = (clock.to_fleet(time).0 - node.clock.truth(time).0).abs();
                let bound = nanos(clock.error_over(Span::new(time, time)));
                assert!(
                    error <= bound,
                    "seed {seed}: wrong by {error} ns, but the bound is {bound}"
                );
                seen.worst_error_ns = seen.worst_error_ns.max(error);
                seen.worst_bound_ns = seen.worst_bound_ns.max(bound);
            }
            let enabled = Span::new(clock.to_fleet(span.start), clock.to_fleet(span.end));
            clip(&planned, enabled).for_each(|window| push_merged(&mut seen.windows, window));
        }
        seen
    };
    world.nodes.iter().zip(logs).map(examine).collect()
}
