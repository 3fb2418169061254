//! What is usual for one quantity, and how unlikely a member's own value is.
//!
//! A sampled time varies as a count does, and equal members also differ by some share of it. Its
//! variance is then `quantum * time + (spread * time)^2`, and `Baseline::level` is the scale on
//! which that is 1 everywhere.

/// The chance of any finding in a balanced fleet, shared out among all the tests.
const FALSE_ALARMS: f64 = 0.01;

/// A few members cannot show how much equal ones differ, so it is taken to be at least this.
const LEAST_SPREAD: f64 = 0.015;

/// A single peer shows nothing of it, and is itself as far off as the member.
const LEAST_SPREAD_OF_PAIR: f64 = 0.0225;

/// Members that differ by more are not equal, and must not hide the worst of them.
const MOST_SPREAD: f64 = 0.10;

pub const Z_95: f64 = 1.96;

/// A normal distribution's standard deviation, in median absolute deviations.
const SD_PER_MAD: f64 = 1.4826;

#[derive(Clone, Copy, Debug)]
pub struct Baseline {
    pub median: f64,
    /// What one sample weighs.
    pub quantum: f64,
    spread: f64,
    peers: usize,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let count = values.len();
    if count == 0 {
        return 0.0;
    }
    let (below, middle, _) = values.select_nth_unstable_by(count / 2, f64::total_cmp);
    match count % 2 {
        0 => (below.iter().copied().fold(f64::MIN, f64::max) + *middle) / 2.0,
        _ => *middle,
    }
}

/// The score that chance passes in at most one in a hundred sets of so many tests.
pub fn threshold(tests: usize) -> f64 {
    // The normal tail is below `density / z`, and this solves that for `z`.
    let chance = FALSE_ALARMS / tests.max(1) as f64;
    (0..8).fold(3.0, |z: f64, _| (-2.0 * (chance * z * std::f64::consts::TAU.sqrt()).ln()).sqrt())
}

impl Baseline {
    /// For members that may be too high. Of an even number, the lower middle one is the median.
    pub fn below_highest(values: impl IntoIterator<Item = f64>, quantum: f64) -> Self {
        Self::without(values, quantum, 1.0)
    }

    pub fn above_lowest(values: impl IntoIterator<Item = f64>, quantum: f64) -> Self {
        Self::without(values, quantum, -1.0)
    }

    fn without(values: impl IntoIterator<Item = f64>, quantum: f64, sign: f64) -> Self {
        let mut peers = Vec::from_iter(values);
        // The mean of two middle peers could lie in a gap, and make outliers of the majority.
        let of_all = (peers.len() % 2 == 1).then(|| median(peers.iter().copied()));
        let extreme =
            (0..peers.len()).max_by(|a, b| (sign * peers[*a]).total_cmp(&(sign * peers[*b])));
        extreme.map(|place| peers.swap_remove(place));
        let middle = of_all.unwrap_or_else(|| median(peers.iter().copied()));
        let distances = || peers.iter().map(|value| (value - middle).abs());
        let least = (quantum * middle + (LEAST_SPREAD * middle).powi(2)).sqrt();
        // Further outliers are left out of the spread.
        let limit = 3.0 * least.max(SD_PER_MAD * median(distances()));
        let near = Vec::from_iter(peers.iter().filter(|value| (*value - middle).abs() <= limit));
        let mean = near.iter().copied().sum::<f64>() / near.len().max(1) as f64;
        let squares: f64 = near.iter().map(|value| (*value - mean).powi(2)).sum();
        let variance = squares / (near.len().max(2) - 1) as f64;
        let spread = (variance - quantum * middle).max(0.0).sqrt() / middle.max(f64::MIN_POSITIVE);
        let least = if peers.len() < 2 { LEAST_SPREAD_OF_PAIR } else { LEAST_SPREAD };
        let spread = spread.clamp(least, MOST_SPREAD);
        Self { median: middle, quantum, spread, peers: peers.len() }
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { median: self.median * factor, ..self }
    }

    /// For a quantity that is known to vary more among equal members.
    pub fn with_most_spread(self) -> Self {
        Self { spread: MOST_SPREAD, ..self }
    }

    /// In standard deviations above the median.
    pub fn score(&self, value: f64) -> f64 {
        (self.level(value) - self.level(self.median)) / self.deviation()
    }

    /// How well a value stands out, by sampling noise alone. Two parts that are raised alike have
    /// between them the contrast of their sum, and anything usual that is added lowers it.
    pub fn contrast(&self, value: f64) -> f64 {
        (value.sqrt() - self.median.sqrt()).max(0.0).powi(2)
    }

    /// The 95% confidence interval of `value - median`.
    pub fn interval(&self, value: f64) -> [f64; 2] {
        let slope = |at: f64| (self.quantum * at + (self.spread * at).powi(2)).sqrt();
        let reach =
            Z_95 * (slope(value).powi(2) + self.of_median() * slope(self.median).powi(2)).sqrt();
        [-reach, reach].map(|reach| value - self.median + reach)
    }

    fn level(&self, value: f64) -> f64 {
        // Anscombe's 3/8 keeps it true for small counts.
        2.0 / self.spread * (self.spread * (value.max(0.0) / self.quantum + 0.375).sqrt()).asinh()
    }

    fn deviation(&self) -> f64 {
        (1.0 + self.of_median()).sqrt()
    }

    /// The variance of the peers' median, in that of one member.
    fn of_median(&self) -> f64 {
        match self.peers {
            0 | 1 => 1.0,
            2 => 0.5,
            3 => 0.45,
            peers => std::f64::consts::FRAC_PI_2 / peers as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_is_just_above_the_normal_quantile() {
        for (tests, quantile) in [(10, 3.090), (1_000, 4.265), (1_000_000, 5.612)] {
            assert!((0.0..0.03).contains(&(threshold(tests) - quantile)), "{tests}");
        }
    }

    #[test]
    fn a_second_outlier_neither_moves_the_median_nor_widens_the_spread() {
        let baseline = Baseline::below_highest([1000.0, 2000.0, 1010.0, 2010.0], 1.0);
        assert_eq!((baseline.median, baseline.spread), (1010.0, LEAST_SPREAD));
        let wide = Baseline::below_highest((0..50).map(|it| 9000.0 + 40.0 * f64::from(it)), 1.0);
        assert!((0.05..0.065).contains(&wide.spread), "{wide:?}");
    }
}
