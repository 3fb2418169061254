//! How a node follows the timeline on its own clock.
//!
//! A node samples a little more than each window, and the coordinator makes the exact cut.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::Knot;
use crate::time::NodeTime;
use crate::timeline::{Gate, Timeline};

/// Events are enabled this long before a window: on an overloaded node a timer can fire hundreds
/// of milliseconds late. Pauses shorter than this never disable them.
const EARLY: Duration = Duration::from_millis(500);

/// Disabling late is harmless, so after a window only the clock error needs a margin.
const LATE: Duration = Duration::from_millis(1);

/// A recording with no planned end is ended by a node that has heard nothing for this long.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(15 * 60);

/// A command launched within this of the start is on time. A later one makes the node late.
const LAUNCH_TOLERANCE: Duration = Duration::from_millis(250);

/// Everything that a node needs to carry on alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steering {
    pub timeline: Timeline,
    pub knot: Knot,
    /// End the launched command and its children once the recording has ended.
    pub kill: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    NotYet,
    OnTime,
    Late,
}

/// What a node should be doing at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Directive {
    pub sample: bool,
    /// Sample too, if there is a program that could resume itself.
    pub standby: bool,
    /// Whether a command that is still held may begin.
    pub launch: Launch,
    pub finished: bool,
    /// The directive stays the same for at least this long, unless new steering arrives.
    pub valid_for: Duration,
}

impl Steering {
    pub fn directive(&self, now: NodeTime) -> Directive {
        let fleet_now = self.knot.to_fleet(now);
        // The final clock map may be wrong one way while this knot is wrong the other.
        let doubt = self.knot.error_at(now) * 2;
        let (ahead, behind) = (fleet_now + doubt + EARLY, fleet_now - doubt - LATE);

        let start = self.timeline.start();
        let deadline = self.knot.fleet.max(start) + ABANDONED_AFTER;
        let end = self.timeline.end().unwrap_or(deadline);
        let finished = end <= behind;
        let [(sample, window_edge), (standby, standby_edge)] =
            [Gate::On, Gate::Standby].map(|gate| {
                match self.timeline.spans(gate).into_iter().find(|span| span.end > behind) {
                    Some(span) if span.start <= ahead => (!finished, Some(span.end.since(behind))),
                    later => (false, later.map(|span| span.start.since(ahead))),
                }
            });
        let launch = match fleet_now {
            now if now < start || end <= start => Launch::NotYet,
            now if now <= start + LAUNCH_TOLERANCE => Launch::OnTime,
            _ if finished => Launch::NotYet,
            _ => Launch::Late,
        };

        let until_launch = (fleet_now < start).then(|| start.since(fleet_now));
        let changes = [window_edge, standby_edge, until_launch].into_iter().flatten();
        let valid_for = changes.fold(end.since(behind), Duration::min);
        Directive { sample, standby, launch, finished, valid_for }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::FleetTime;
    use crate::timeline::Edit;

    const MS: i64 = 1_000_000;
    const OFFSET: i64 = 7_000_000 * MS;

    fn fleet(ms: i64) -> FleetTime {
        FleetTime(OFFSET + ms * MS)
    }

    fn at(edits: &[Edit], ms: i64) -> Directive {
        let mut timeline = Timeline::new(fleet(1_000), Gate::On);
        edits.iter().for_each(|edit| timeline.apply(*edit));
        let knot = Knot {
            node: NodeTime(0),
            fleet: fleet(0),
            error_ns: 0,
            span_error_ns: 0,
            wall_shift_ns: 0,
        };
        Steering { timeline, knot, kill: false }.directive(NodeTime(ms * MS))
    }

    #[test]
    fn samples_from_before_a_window_to_after_it() {
        let edits = [Edit::Switch(fleet(2_000), Gate::Off), Edit::Switch(fleet(5_000), Gate::On)];
        let sampling = [400, 550, 2_001, 2_010, 4_400, 4_550].map(|ms| at(&edits, ms).sample);
        assert_eq!(sampling, [false, true, true, false, false, true]);
    }

    #[test]
    fn standby_has_the_same_margins_and_a_pause_ends_it() {
        let edits =
            [Edit::Switch(fleet(2_000), Gate::Standby), Edit::Switch(fleet(5_000), Gate::Off)];
        let standby = [1_400, 1_550, 5_001, 5_010].map(|ms| at(&edits, ms).standby);
        assert_eq!(standby, [false, true, true, false]);
        assert!(!at(&edits, 3_000).sample);
    }

    #[test]
    fn the_command_waits_for_the_start_itself() {
        let launch = [950, 1_000, 1_300].map(|ms| at(&[], ms).launch);
        assert_eq!(launch, [Launch::NotYet, Launch::OnTime, Launch::Late]);
        assert_eq!(at(&[], 950).valid_for, Duration::from_millis(50));
    }

    #[test]
    fn a_recording_stopped_before_its_start_launches_nothing() {
        let directive = at(&[Edit::End(fleet(1_000))], 1_000);
        assert_eq!((directive.launch, directive.sample), (Launch::NotYet, false));
    }

    #[test]
    fn a_node_that_is_cut_off_stops_by_itself() {
        let (hour, day) = (3_600_000, 86_400_000);
        assert!(at(&[], hour).finished);
        assert!(at(&[Edit::End(fleet(2 * hour))], hour).sample);
        assert!(at(&[Edit::End(fleet(2 * hour))], day).finished);
    }
}
