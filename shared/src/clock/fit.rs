//! Turns observations of one node's clock into knots.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Knot, MAX_DRIFT_PPM, Observation, drift_over};
use crate::time::{FleetTime, NodeTime};

/// Enough observations to average out jitter, and few enough to follow a change of rate.
const REMEMBERED: usize = 12;

/// Each knot lies on a line through the recent observations, weighted towards the fastest, but
/// never outside what the round trips prove. So a slow burst barely moves the map, and the
/// published error is a hard bound whatever the line does.
#[derive(Clone, Debug, Default)]
pub struct ClockFit {
    recent: VecDeque<Observation>,
    last: Option<Knot>,
}

impl ClockFit {
    /// Carries on from a knot that an earlier coordinator process froze.
    pub fn after(last: Knot) -> Self {
        Self { recent: VecDeque::new(), last: Some(last) }
    }

    pub fn last_knot(&self) -> Option<Knot> {
        self.last
    }

    /// The fastest recent round trip, once there have been enough bursts to know.
    pub fn best_trip(&self) -> Option<Duration> {
        let best = self.recent.iter().map(|seen| seen.fastest_trip).min();
        best.filter(|_| self.recent.len() >= REMEMBERED / 3)
    }

    /// Freezes and returns the next knot, unless the observation is older than the last one.
    pub fn observe(&mut self, seen: Observation) -> Option<Knot> {
        let (mut lowest, mut highest) = (seen.lowest_ns, seen.highest_ns);
        let mut jumped = false;
        if let Some(last) = self.last {
            if seen.at <= last.node {
                return None;
            }
            let reach = last.error_ns + drift_over(seen.at.since(last.node));
            let (from, to) = (last.offset_ns() - reach, last.offset_ns() + reach);
            jumped = highest < from || to < lowest;
            if jumped {
                self.recent.clear();
            } else {
                (lowest, highest) = (lowest.max(from), highest.min(to));
            }
        }
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(seen);

        let offset = self.line_at(&seen).clamp(lowest, highest);
        let mut fleet = FleetTime(seen.at.0 + offset);
        if let Some(last) = self.last {
            fleet = fleet.max(last.fleet);
        }
        let offset = fleet.0 - seen.at.0;
        let error_ns = (offset - lowest).abs().max((highest - offset).abs());
        let knot = Knot {
            node: seen.at,
            fleet,
            error_ns,
            span_error_ns: self.span_error(seen.at, offset, error_ns, jumped),
            wall_shift_ns: seen.wall_shift_ns,
        };
        self.last = Some(knot);
        Some(knot)
    }

    /// Bounds the straight line from the last knot to a new one.
    fn span_error(&self, at: NodeTime, offset: i64, error_ns: i64, jumped: bool) -> i64 {
        let Some(last) = self.last else {
            return error_ns;
        };
        // A clock strays furthest from the line by running fast for half the span, then slow.
        let wander = drift_over(at.since(last.node) / 2);
        // After a suspend or a hard slew, all that is known is that the change fell in this span.
        let jump = if jumped { (offset - last.offset_ns()).abs() } else { 0 };
        error_ns.max(last.error_ns) + wander + jump
    }

    /// The weighted least-squares offset at the newest observation.
    fn line_at(&self, newest: &Observation) -> i64 {
        // Relative to the newest observation, so that an f64 holds every nanosecond.
        let points = || {
            self.recent.iter().map(|seen| {
                let weight = (seen.half_width_ns() as f64).powi(-2);
                let time = (seen.at.0 - newest.at.0) as f64;
                (weight, time, (seen.middle_ns() - newest.middle_ns()) as f64)
            })
        };
        let total: f64 = points().map(|(weight, ..)| weight).sum();
        let mean_time = points().map(|(w, time, _)| w * time).sum::<f64>() / total;
        let mean_offset = points().map(|(w, _, offset)| w * offset).sum::<f64>() / total;
        let spread: f64 = points().map(|(w, time, _)| w * (time - mean_time).powi(2)).sum();
        let trend: f64 = points().map(|(w, t, o)| w * (t - mean_time) * (o - mean_offset)).sum();
        // The prior keeps the slope near zero until the observations span enough time to show it.
        let prior = (MAX_DRIFT_PPM as f64 * 1e-6).powi(-2);
        let slope = trend / (spread + prior);
        newest.middle_ns() + (mean_offset - slope * mean_time).round() as i64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: i64 = 1_000_000_000;

    fn seen(at: i64, lowest_ns: i64, highest_ns: i64) -> Observation {
        let fastest_trip = Duration::from_nanos((highest_ns - lowest_ns) as u64);
        Observation { at: NodeTime(at), lowest_ns, highest_ns, fastest_trip, wall_shift_ns: 0 }
    }

    #[test]
    fn one_slow_lopsided_burst_barely_moves_the_map() {
        let mut fit = ClockFit::default();
        for second in 0..5 {
            fit.observe(seen(second * SECOND, -20_000, 20_000));
        }
        let knot = fit.observe(seen(5 * SECOND, -20_000, 4_000_000)).unwrap();
        assert!(knot.offset_ns().abs() < 2_000, "{knot:?}");
        assert!(knot.error_ns < 250_000, "{knot:?}");
    }

    #[test]
    fn follows_a_steady_drift() {
        let mut fit = ClockFit::default();
        let truth = |second| second * 100_000;
        for second in 0..20 {
            fit.observe(seen(second * SECOND, truth(second) - 20_000, truth(second) + 20_000));
        }
        assert!((fit.last_knot().unwrap().offset_ns() - truth(19)).abs() < 100);
    }

    #[test]
    fn a_jump_widens_the_bound_of_its_own_span_only() {
        let mut fit = ClockFit::default();
        fit.observe(seen(0, -20_000, 20_000));
        let across = fit.observe(seen(SECOND, 3 * SECOND, 3 * SECOND + 40_000)).unwrap();
        let after = fit.observe(seen(2 * SECOND, 3 * SECOND, 3 * SECOND + 40_000)).unwrap();
        assert!(across.span_error_ns > 3 * SECOND);
        assert!(after.span_error_ns < 200_000);
    }

    #[test]
    fn a_frozen_knot_is_never_replaced() {
        let mut fit = ClockFit::default();
        let first = fit.observe(seen(SECOND, 0, 50_000));
        assert_eq!(fit.observe(seen(SECOND, 0, 10)), None);
        assert_eq!(fit.last_knot(), first);
    }
}
