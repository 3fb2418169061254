//! When an excess arose.

use std::ops::Range;

use super::source::{Piece, State};
use crate::spans::Spans;

const STEPS: usize = 200;

/// An excess that spans this much of the time compared is said to last throughout.
const THROUGHOUT: f64 = 0.8;

/// Equal steps from the first instant compared to the last.
pub struct Steps<'a> {
    pub time: &'a Spans,
    start_ns: i64,
    step_ns: i64,
}

/// Nanoseconds in each step.
#[derive(Clone)]
pub struct Series(pub Vec<f64>);

impl<'a> Steps<'a> {
    pub fn through(time: &'a Spans) -> Self {
        let extent = time.extent().unwrap_or_default();
        Self {
            time,
            start_ns: extent.start,
            step_ns: (extent.end - extent.start) / STEPS as i64 + 1,
        }
    }

    fn at(&self, time_ns: i64) -> usize {
        (((time_ns - self.start_ns) / self.step_ns).max(0) as usize).min(STEPS - 1)
    }

    fn span(&self, steps: Range<usize>) -> Range<i64> {
        let edge = |step| self.start_ns + step as i64 * self.step_ns;
        edge(steps.start)..edge(steps.end)
    }

    /// The span that holds the excess, and whether that is nearly all the time compared.
    ///
    /// It is the run of steps with the greatest sum, after each has paid half of what an even excess
    /// would give it. So noise does not stretch a burst, nor cut up an excess that is even.
    pub fn locate(&self, excess: &Series) -> (Range<i64>, bool) {
        let whole_ns = self.time.total_ns() as f64;
        let rate = 0.5 * excess.0.iter().sum::<f64>().max(0.0) / whole_ns;
        let (mut best, mut run) = ((0.0, 0..STEPS), (0.0, 0));
        for (step, ns) in excess.0.iter().enumerate() {
            if run.0 <= 0.0 {
                run = (0.0, step);
            }
            run.0 += ns - rate * self.time.overlap_ns(self.span(step..step + 1)) as f64;
            if run.0 > best.0 {
                best = (run.0, run.1..step + 1);
            }
        }
        // A second burst may be too far off to have paid for the gap.
        let (all, mut steps) = (excess.0.iter().sum::<f64>(), best.1);
        if excess.0[steps.clone()].iter().sum::<f64>() < 0.75 * all {
            let sums = Vec::from_iter(excess.0.iter().scan(0.0, |sum, ns| {
                *sum += ns;
                Some(*sum)
            }));
            let reaches = |share: f64| sums.iter().position(|sum| *sum >= share * all).unwrap_or(0);
            steps = steps.start.min(reaches(0.05))..steps.end.max(reaches(0.95) + 1);
        }
        let span = Spans::from_iter(self.time.clip(self.span(steps)));
        (span.extent().unwrap_or_default(), span.total_ns() as f64 >= THROUGHOUT * whole_ns)
    }
}

impl Default for Series {
    fn default() -> Self {
        Self(vec![0.0; STEPS])
    }
}

impl Series {
    pub fn add(&mut self, piece: &Piece, scale: f64, steps: &Steps) {
        if piece.state == State::Running {
            self.0[steps.at(piece.time_ns)] += piece.ns() * scale;
            return;
        }
        let wait = piece.time_ns..piece.time_ns.saturating_add(piece.each_ns);
        for step in steps.at(wait.start)..=steps.at(wait.end) {
            let span = steps.span(step..step + 1);
            let part = span.start.max(wait.start)..span.end.min(wait.end);
            self.0[step] += if part.is_empty() { 0.0 } else { steps.time.overlap_ns(part) as f64 };
        }
    }

    pub fn add_series(&mut self, other: &Self, factor: f64) {
        self.0.iter_mut().zip(&other.0).for_each(|(sum, ns)| *sum += ns * factor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn located(excess: impl Fn(usize) -> f64) -> (Range<i64>, bool) {
        let time = Spans::from_iter([0..999, 999..1999]);
        let noise = |step: usize| [3.0, -4.0, 0.5][step % 3];
        Steps::through(&time)
            .locate(&Series((0..STEPS).map(|step| excess(step) + noise(step)).collect()))
    }

    #[test]
    fn a_burst_is_bounded_and_an_even_excess_lasts_throughout() {
        let during = |bursts: &'static [Range<usize>]| {
            located(|step| if bursts.iter().any(|it| it.contains(&step)) { 10.0 } else { 0.0 })
        };
        assert_eq!(during(&[60..80, 80..100]), (600..1000, false));
        assert!(located(|_| 2.0).1);
        let (both, _) = during(&[10..30, 170..190]);
        assert!(both.start <= 110 && both.end >= 1880, "{both:?}");
    }
}
