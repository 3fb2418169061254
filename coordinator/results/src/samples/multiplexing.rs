//! An event that shared its counter was sampled for only part of the time.

use std::hash::Hash;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::{Batch, Field, Samples, Sum};

/// By node and event: the CPUs of each PMU, where none means all, and the share that it measured.
pub struct Multiplexing(FxHashMap<[i64; 2], Vec<(Vec<i64>, f64)>>);

impl Multiplexing {
    pub fn of(samples: &Samples) -> Result<Self> {
        let mut on_pmus = FxHashMap::<_, Vec<_>>::default();
        for row in samples.result.sampled_events()? {
            if let Some(share) = row.share_measured().filter(|it| 0.0 < *it && *it < 1.0)
                && let Some(node) = samples.place_of(&row.node)
            {
                let key = [node as i64, samples.number(&row.event)];
                on_pmus.entry(key).or_default().push((row.cpus, share));
            }
        }
        Ok(Self(on_pmus))
    }

    /// Those that it reads of a batch.
    pub fn fields(&self) -> &'static [Field] {
        if self.0.is_empty() { &[] } else { &[Field::Node, Field::Event, Field::Cpu] }
    }

    /// A sample's weight, scaled up.
    #[inline]
    pub fn weight(&self, batch: &Batch, row: usize) -> i64 {
        let weight = batch[Field::Weight][row];
        self.share(batch, row).map_or(weight, |share| (weight as f64 / share).round() as i64)
    }

    #[inline]
    fn share(&self, batch: &Batch, row: usize) -> Option<f64> {
        let &[node, event, cpu] = self.fields() else { return None };
        let mut pmus = self.0.get(&[batch[node][row], batch[event][row]])?.iter();
        pmus.find(|(cpus, _)| cpus.is_empty() || cpus.contains(&batch[cpu][row])).map(|it| it.1)
    }
}

impl Samples<'_> {
    /// As [`Self::sum_with`], with the weights of multiplexed events scaled up.
    pub fn sum_scaled<K: Eq + Hash + Send>(
        &self,
        fields: &[Field],
        key: impl Fn(&Batch, usize) -> Option<K> + Sync,
    ) -> Result<FxHashMap<K, Sum>> {
        let multiplexing = Multiplexing::of(self)?;
        if multiplexing.0.is_empty() {
            return self.sum_with(fields, key);
        }
        let parts = self.sum_with(&[fields, multiplexing.fields()].concat(), |batch, row| {
            Some((key(batch, row)?, multiplexing.share(batch, row).map(f64::to_bits)))
        })?;
        let mut sums = FxHashMap::<K, Sum>::default();
        for ((key, share), Sum { samples, weight }) in parts {
            let weight = share.map_or(weight, |it| (weight as f64 / f64::from_bits(it)) as i64);
            sums.entry(key).or_default().add(Sum { samples, weight });
        }
        Ok(sums)
    }
}
