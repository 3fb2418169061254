//! The ratios of counted events that `report` shows and `compare` tests.

use crate::render::abbreviated;

pub struct Ratio {
    pub name: &'static str,
    pub above: &'static str,
    pub below: &'static str,
    pub is_share: bool,
}

pub const RATIOS: [Ratio; 4] = [
    Ratio::new("instructions per cycle", "instructions", "cycles", false),
    Ratio::new("uops per cycle", "uops", "cycles", false),
    Ratio::new("branch miss rate", "branch-misses", "branches", true),
    Ratio::new("cache miss rate", "cache-misses", "cache-references", true),
];

/// Both events of a ratio end in the same one. The first that has both is taken.
pub const MODES: [&str; 3] = ["", ":u", ":k"];

impl Ratio {
    const fn new(
        name: &'static str,
        above: &'static str,
        below: &'static str,
        is_share: bool,
    ) -> Self {
        Self { name, above, below, is_share }
    }
}

/// A ratio in its own form, and any other metric as a count.
pub fn figure(metric: &str, value: f64) -> String {
    match RATIOS.iter().find(|ratio| ratio.name == metric) {
        Some(ratio) if ratio.is_share => format!("{:.2}%", value * 100.0),
        Some(_) => format!("{value:.2}"),
        None => abbreviated(value),
    }
}
