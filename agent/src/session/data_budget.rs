//! `--data-limit`: how far to thin, so that the limit is approached but never reached.

use std::time::Duration;

use fleetprof_shared::plan::{Limits, OnLimit};
use fleetprof_shared::units::written_size;

const MOST_THINNING: f64 = 1_000_000.0;

/// A batch costs some 200 bytes even with no samples, so a small allowance is spent in fewer.
const WORTHWHILE_BYTES: f64 = 1000.0;
const LONGEST_BATCH: Duration = Duration::from_secs(300);

/// Until a batch has shown it. The first ones are mostly dictionary.
const FIRST_ROW_BYTES: f64 = 12.0;

/// A planned end is taken to be this much later, to leave room for the last batch.
const END_MARGIN: (f64, Duration) = (1.1, Duration::from_secs(2));

/// What was in a batch.
pub struct Spent {
    pub bytes: u64,
    pub rows: usize,
    /// The rows that thinning makes fewer: samples, but not waits or regions.
    pub points: usize,
    pub sampled_for: Duration,
    /// Of the recording.
    pub age: Duration,
    /// The thinning that was in force, for any reason.
    pub one_in: u32,
}

pub struct DataBudget {
    limits: Limits,
    used: u64,
    sampled_for: Duration,
    row_bytes: f64,
    pub one_in: u32,
    /// The least time between batches.
    pub gap: Duration,
}

impl DataBudget {
    /// `used` is what earlier agents of this node have sealed.
    pub fn new(limits: Limits, used: u64) -> Self {
        let (sampled_for, gap) = Default::default();
        Self { limits, used, sampled_for, row_bytes: FIRST_ROW_BYTES, one_in: 1, gap }
    }

    pub fn room(&self) -> u64 {
        self.limits.data_bytes.saturating_sub(self.used)
    }

    /// Whether to seal early, so that a burst is seen before it has used up the room.
    pub fn is_pressed_by(&self, waiting_rows: usize) -> bool {
        waiting_rows as f64 * self.row_bytes
            > (self.room() as f64 / 4.0).max(WORTHWHILE_BYTES / 4.0)
    }

    /// `left` is the sampling that is still planned, if the recording has an end.
    pub fn spend(&mut self, spent: Spent, left: Option<Duration>) {
        if self.sampled_for.is_zero() {
            let at_this_rate = spent.sampled_for.mul_f64(self.used as f64 / spent.bytes as f64);
            self.sampled_for = at_this_rate.min(spent.age);
        }
        self.used += spent.bytes;
        self.sampled_for += spent.sampled_for;
        self.row_bytes = spent.bytes as f64 / (spent.rows as f64).max(WORTHWHILE_BYTES / 20.0);
        let is_roomy = self.used < self.limits.data_bytes / 2;
        if self.limits.on_limit == OnLimit::Stop || is_roomy || spent.sampled_for.is_zero() {
            return;
        }
        // With no end, the room is always made to last twice as long as the run has so far.
        let planned = left.map(|left| left.mul_f64(END_MARGIN.0) + END_MARGIN.1);
        let horizon = planned.unwrap_or(self.sampled_for * 2).as_secs_f64();
        let allowed_rate = self.room().max(1) as f64 / horizon;
        let share = (spent.points.min(spent.rows) + 1) as f64 / (spent.rows + 1) as f64;
        let full_rate =
            spent.bytes as f64 * share * f64::from(spent.one_in) / spent.sampled_for.as_secs_f64();
        self.one_in = (full_rate / allowed_rate).ceil().clamp(1.0, MOST_THINNING) as u32;
        let gap = (WORTHWHILE_BYTES / allowed_rate).min(horizon / 4.0);
        self.gap = LONGEST_BATCH.min(Duration::from_secs_f64(gap));
    }

    pub fn warning(&self) -> Option<String> {
        (self.one_in > 1).then(|| {
            format!(
                "sampling was thinned to keep within the --data-limit of {}; the weights are scaled, \
                 so totals hold but are less precise",
                written_size(self.limits.data_bytes)
            )
        })
    }

    pub fn reason_to_stop(&self) -> String {
        format!("it reached the --data-limit of {}", written_size(self.limits.data_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node whose samples cost 3 bytes. Returns the bytes used, and the samples of its last tenth.
    fn run(
        limit: u64,
        rate_at: impl Fn(f64) -> f64,
        seconds: f64,
        is_planned: bool,
    ) -> (u64, usize) {
        let mut budget = DataBudget::new(Limits { data_bytes: limit, ..Limits::default() }, 0);
        let (mut now, mut sealed_at, mut waiting, mut late_rows) = (0.0, 0.0, 0.0, 0);
        while now < seconds {
            now += 0.2;
            waiting += 0.2 * rate_at(now) / f64::from(budget.one_in);
            let (rows, sampled_for) = (waiting as usize, Duration::from_secs_f64(now - sealed_at));
            let is_due = sampled_for >= budget.gap.max(Duration::from_millis(790));
            if is_due || budget.is_pressed_by(rows) || now >= seconds {
                let (bytes, one_in) = (200 + 3 * rows as u64, budget.one_in);
                assert!(bytes <= budget.room(), "it is full at {now} s");
                let left = is_planned.then(|| Duration::from_secs_f64((seconds - now).max(0.0)));
                budget.spend(
                    Spent {
                        bytes,
                        rows,
                        points: rows,
                        sampled_for,
                        age: Duration::from_secs_f64(now),
                        one_in,
                    },
                    left,
                );
                late_rows += if now > seconds * 0.9 { rows } else { 0 };
                (sealed_at, waiting) = (now, 0.0);
            }
        }
        (budget.used, late_rows)
    }

    #[test]
    fn a_run_of_a_hundred_times_the_limit_is_sampled_to_its_end() {
        for is_planned in [false, true] {
            let (used, late_rows) = run(1_000_000, |_| 8000.0, 4000.0, is_planned);
            assert!(used > 900_000 && late_rows > 500, "{used}, {late_rows}");
        }
    }

    #[test]
    fn so_is_one_that_idles_and_bursts() {
        let bursts = |now: f64| if now % 100.0 > 80.0 { 64_000.0 } else { 0.0 };
        assert!(run(5_000_000, bursts, 2000.0, false).1 > 100);
    }

    #[test]
    fn a_planned_run_that_fits_is_not_thinned() {
        assert!((9_900..11_000).contains(&run(400_000, |_| 1000.0, 100.0, true).1));
    }
}
