//! Percentiles and counts from the rows of `region_times`.

use crate::tables::RegionTimeRow;

/// Within a bucket, durations are taken to be evenly spread from the least to the greatest.
pub struct Histogram<'a>(Vec<&'a RegionTimeRow>);

impl<'a> Histogram<'a> {
    /// The buckets may be those of several nodes. There must be one at least.
    pub fn of(buckets: impl IntoIterator<Item = &'a RegionTimeRow>) -> Self {
        Self(buckets.into_iter().collect())
    }

    pub fn sum(&self, of: impl Fn(&RegionTimeRow) -> i64) -> i64 {
        self.0.iter().fold(0, |sum, bucket| sum.saturating_add(of(bucket)))
    }

    pub fn min_ns(&self) -> i64 {
        self.0.iter().map(|bucket| bucket.min_ns).min().unwrap_or(0)
    }

    pub fn max_ns(&self) -> i64 {
        self.0.iter().map(|bucket| bucket.max_ns).max().unwrap_or(0)
    }

    /// The least duration that so many percent do not exceed.
    pub fn percentile(&self, percent: u8) -> i64 {
        let rank = (self.sum(|it| it.count) as u128 * u128::from(percent)).div_ceil(100) as i64;
        let (mut least, mut most) = (self.min_ns(), self.max_ns());
        while least < most {
            let middle = least + (most - least) / 2;
            match self.sum(|bucket| count_below(bucket, middle + 1)) >= rank {
                true => most = middle,
                false => least = middle + 1,
            }
        }
        least
    }
}

pub fn straddles(bucket: &RegionTimeRow, limit_ns: i64) -> bool {
    bucket.min_ns < limit_ns && limit_ns <= bucket.max_ns
}

/// Exact, unless the bucket [`straddles`] the limit.
pub fn count_below(bucket: &RegionTimeRow, limit_ns: i64) -> i64 {
    if !straddles(bucket, limit_ns) {
        return if bucket.max_ns < limit_ns { bucket.count } else { 0 };
    }
    let (part, whole) = (limit_ns - 1 - bucket.min_ns, bucket.max_ns - bucket.min_ns);
    1 + (i128::from(bucket.count - 1) * i128::from(part) / i128::from(whole)) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_for_even_spreads_and_across_nodes() {
        let bucket = |min_ns, max_ns, count| RegionTimeRow {
            min_ns,
            max_ns,
            count,
            ..RegionTimeRow::default()
        };
        // 1 to 98, on two nodes by turns, and two outliers.
        let all = [bucket(1, 97, 49), bucket(2, 98, 49), bucket(5000, 7000, 2)];
        let histogram = Histogram::of(&all);
        assert_eq!([50, 90, 99, 100].map(|it| histogram.percentile(it)), [50, 90, 5000, 7000]);
        assert_eq!(Histogram::of(&[bucket(7, 7, 1)]).percentile(50), 7);
        assert_eq!([1, 2, 97, 98].map(|limit| count_below(&all[0], limit)), [0, 1, 48, 49]);
    }
}
