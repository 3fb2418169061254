//! `--cpu-budget`: how far to thin, so that the agent as a whole keeps within it.

use std::time::Duration;

use fleetprof_shared::time::NodeTime;

const PERIOD: Duration = Duration::from_millis(500);

/// The budget of this long can be saved up, for work that comes once, as with a new binary.
const SAVINGS: Duration = Duration::from_secs(10);

/// By then the samples are no longer what costs.
const MOST_THINNING: f64 = 256.0;

/// It aims this far under the budget, and goes back towards the full rate below half of it.
const AIM: f64 = 0.8;

/// In thousandths of a CPU: the default is the greater.
const LEAST_DEFAULT: u32 = 500;
const DEFAULT_PER_CPU: u32 = 30;

pub struct CpuBudget {
    /// In CPUs.
    share: f64,
    /// In CPU seconds.
    saved: f64,
    read: (NodeTime, Duration),
    pub one_in: u32,
}

impl CpuBudget {
    /// The lower of those that are `asked` for holds.
    pub fn new(asked: [Option<u32>; 2], cpus: usize, now: NodeTime, cpu: Duration) -> Self {
        let default = LEAST_DEFAULT.max(DEFAULT_PER_CPU * cpus as u32);
        let share = f64::from(asked.into_iter().flatten().min().unwrap_or(default)) / 1000.0;
        Self { share, saved: share * SAVINGS.as_secs_f64(), read: (now, cpu), one_in: 1 }
    }

    /// `cpu` is all that the agent has used. Returns a warning when it thins further.
    pub fn observe(&mut self, now: NodeTime, cpu: impl FnOnce() -> Duration) -> Option<String> {
        let elapsed = Some(now.since(self.read.0)).filter(|elapsed| *elapsed >= PERIOD)?;
        let before = std::mem::replace(&mut self.read, (now, cpu())).1;
        let used = self.read.1.saturating_sub(before).as_secs_f64();
        let allowed = self.share * elapsed.as_secs_f64();
        self.saved = (self.saved + allowed - used).clamp(0.0, self.share * SAVINGS.as_secs_f64());
        let one_in = f64::from(self.one_in);
        if used < allowed / 2.0 {
            self.one_in = (one_in * 0.7).max(1.0) as u32;
        }
        if used <= allowed || self.saved > 0.0 {
            return None;
        }
        self.one_in = (one_in * used / (allowed * AIM)).ceil().min(MOST_THINNING) as u32;
        let budget = format!("--cpu-budget of {}% of a CPU", (self.share * 1000.0).round() / 10.0);
        Some(match one_in < MOST_THINNING {
            true => format!(
                "sampling was thinned to keep the agent within its {budget}; the weights are scaled, \
                 so totals hold but are less precise"
            ),
            false => format!(
                "the agent passed its {budget} with work that cannot be thinned, such as following \
                 forks, switches or ITT calls"
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPUs used and the thinning, in each second, with a budget of a tenth.
    fn run(seconds: i64, load: impl Fn(i64) -> f64) -> Vec<(f64, u32)> {
        let mut budget = CpuBudget::new([Some(100), Some(900)], 2, NodeTime(0), Duration::ZERO);
        let mut cpu = Duration::ZERO;
        let each = |second| {
            let used = 0.01 + load(second) / f64::from(budget.one_in);
            cpu += Duration::from_secs_f64(used);
            budget.observe(NodeTime(second * 1_000_000_000), || cpu);
            (used, budget.one_in)
        };
        (1..=seconds).map(each).collect()
    }

    #[test]
    fn a_heavy_load_is_brought_within_the_budget_and_the_rate_returns_when_it_ends() {
        let seconds = run(60, |second| if second < 40 { 0.9 } else { 0.02 });
        assert!(seconds[4..39].iter().all(|(used, _)| (0.05..=0.1).contains(used)), "{seconds:?}");
        assert_eq!(seconds[59].1, 1);
    }

    #[test]
    fn one_slow_second_thins_nothing() {
        let seconds = run(10, |second| if second == 1 { 0.9 } else { 0.05 });
        assert!(seconds.iter().all(|(_, one_in)| *one_in == 1));
    }
}
