//! Keeps one sample of each run of so many, and lets it stand for the run.

/// The one is drawn at random, since threads and events that take turns in a ring would otherwise
/// be always kept or never.
#[derive(Default)]
pub struct Thinner {
    length: u32,
    seen: u32,
    chosen: u32,
}

impl Thinner {
    /// Whether to keep the next sample, with its weight multiplied by `one_in`.
    pub fn keeps(&mut self, one_in: u32) -> bool {
        if one_in <= 1 {
            return true;
        }
        if self.seen == self.length || self.length != one_in {
            *self = Self { length: one_in, seen: 0, chosen: fastrand::u32(..one_in) };
        }
        self.seen += 1;
        self.seen - 1 == self.chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_is_exact_and_two_sources_that_alternate_share_it() {
        fastrand::seed(1);
        let (mut thinner, mut weights) = (Thinner::default(), [0, 0]);
        for sample in (0..40_000).filter(|_| thinner.keeps(4)) {
            weights[sample % 2] += 4;
        }
        assert_eq!(weights[0] + weights[1], 40_000);
        assert!((19_400..20_600).contains(&weights[0]), "{weights:?}");
    }
}
