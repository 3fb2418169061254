//! Divides a thread's time off the CPU, from two readings of the scheduler's counters.

use std::time::Duration;

use fleetprof_core::time::{NodeTime, nanos};

use crate::collect::probe::SchedulerCounts;

/// A running thread's CPU time lags by up to a scheduler tick.
const MAX_TICK_NS: i64 = 10_000_000;

/// Shorter times are carried over to a later reading, so that they cost no row.
const MIN_ROW_NS: i64 = 1_000_000;

/// No scheduler preempts a thread this soon, so one with such brief turns gives them up.
const MAX_YIELDING_TURN: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug)]
pub struct ThreadReading {
    pub time: NodeTime,
    pub counts: SchedulerCounts,
    pub is_blocked: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct OffCpuTimes {
    pub blocked_ns: u64,
    pub queued_ns: u64,
    pub is_yielding: bool,
}

/// What earlier intervals have left over. Errors cancel through it, so totals stay exact.
#[derive(Default)]
pub struct Remainders {
    blocked_ns: i64,
    /// Time off the CPU that is neither in `blocked_ns` nor in a row.
    off_cpu_ns: i64,
    /// The kernel's run-queue time, less that in rows.
    queued_ns: i64,
}

impl Remainders {
    pub fn divide(&mut self, before: &ThreadReading, now: &ThreadReading) -> OffCpuTimes {
        let increase = |count: fn(&SchedulerCounts) -> u64| {
            count(&now.counts).saturating_sub(count(&before.counts)) as i64
        };
        let (running, turns) = (increase(|all| all.running_ns), increase(|all| all.turns));
        let elapsed = nanos(now.time.since(before.time));
        self.off_cpu_ns += elapsed - running;
        self.queued_ns += increase(|all| all.queued_ns);
        if turns > 0 {
            // Any earlier wait is now counted, so the rest was taken by interrupts or a hypervisor.
            self.queued_ns = self.queued_ns.max(0);
        }
        let has_blocked = before.is_blocked || now.is_blocked || increase(|all| all.blocks) > 0;
        let at_least = if has_blocked { 0 } else { self.off_cpu_ns - MAX_TICK_NS };
        let queued = self.queued_ns.max(at_least).min(self.off_cpu_ns).min(elapsed);
        let queued = if queued < MIN_ROW_NS { 0 } else { queued };
        (self.off_cpu_ns, self.queued_ns) = (self.off_cpu_ns - queued, self.queued_ns - queued);
        if has_blocked {
            let blocked = (self.off_cpu_ns - self.queued_ns.clamp(0, MIN_ROW_NS)).max(0);
            (self.blocked_ns, self.off_cpu_ns) =
                (self.blocked_ns + blocked, self.off_cpu_ns - blocked);
        }
        let blocked = self.blocked_ns.min(elapsed - queued);
        let blocked = if blocked < MIN_ROW_NS { 0 } else { blocked };
        self.blocked_ns -= blocked;
        OffCpuTimes {
            blocked_ns: blocked as u64,
            queued_ns: queued as u64,
            is_yielding: !has_blocked && running < turns * nanos(MAX_YIELDING_TURN),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// A reading is a time, and the running and queued time, all in ms; then turns, blocks, and
    /// whether the thread is blocked. Returns the blocked and the queued ms of each interval.
    fn divided(readings: &[([u64; 5], bool)]) -> Vec<(u64, u64, bool)> {
        let reading = |&([time, running, queued, turns, blocks], is_blocked): &([u64; 5], bool)| {
            let counts =
                SchedulerCounts { running_ns: running * MS, queued_ns: queued * MS, turns, blocks };
            ThreadReading { time: NodeTime((time * MS) as i64), counts, is_blocked }
        };
        let all = Vec::from_iter([&([0; 5], false)].into_iter().chain(readings).map(reading));
        let mut remainders = Remainders::default();
        let times = all.windows(2).map(|pair| remainders.divide(&pair[0], &pair[1]));
        times
            .map(|times| (times.blocked_ns / MS, times.queued_ns / MS, times.is_yielding))
            .collect()
    }

    #[test]
    fn the_delay_after_a_wake_up_is_not_blocked_time() {
        assert_eq!(divided(&[([100, 20, 30, 5, 5], true)]), [(50, 30, false)]);
    }

    #[test]
    fn a_clock_that_lags_by_a_tick_makes_no_wait() {
        let readings = [([10, 7, 0, 1, 0], false), ([20, 19, 0, 1, 0], false)];
        assert_eq!(divided(&readings), [(0, 0, false); 2]);
    }

    #[test]
    fn a_wait_for_a_cpu_counts_once_though_the_kernel_reports_it_late() {
        let throttled = ([100, 20, 0, 1, 0], false);
        let readings = [throttled, ([200, 80, 90, 2, 0], false), ([300, 130, 120, 3, 1], true)];
        assert_eq!(divided(&readings), [(0, 70, false), (0, 40, false), (50, 10, false)]);
    }

    #[test]
    fn time_that_a_hypervisor_took_is_not_blocked_time_then_or_later() {
        let readings = [([100, 50, 0, 1, 0], false), ([200, 100, 30, 2, 1], true)];
        assert_eq!(divided(&readings), [(0, 40, false), (60, 0, false)]);
    }

    #[test]
    fn brief_turns_without_blocking_are_yields() {
        assert_eq!(divided(&[([100, 1, 99, 30, 0], false)]), [(0, 99, true)]);
        assert_eq!(divided(&[([100, 1, 49, 30, 30], true)]), [(50, 49, false)]);
    }
}
