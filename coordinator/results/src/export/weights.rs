//! Weights as `report` has them, for the formats that are profiles rather than tables.

use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::Text;
use crate::samples::{Batch, Field, Multiplexing, Samples, Sum};
use crate::tables::{CPU_CLOCK, is_time};

/// Bounds memory. Beyond it, a key may be given more than once.
const MOST_SUMS: usize = 400_000;

pub struct EventTotal {
    pub event: Text,
    /// Its weights are nanoseconds, rather than counts.
    pub is_time: bool,
    pub sum: Sum,
}

/// Each event that the filter leaves samples of, `cpu-clock` first.
pub fn event_totals(samples: &Samples) -> Result<Vec<EventTotal>> {
    let events = samples.result.sampled_events()?;
    let total = |([event], sum): ([i64; 1], Sum)| {
        let event = samples.text(event)?;
        let is_time = is_time(&event, &events);
        Some(EventTotal { event, is_time, sum })
    };
    let mut totals = Vec::from_iter(samples.sum_by([Field::Event])?.into_iter().filter_map(total));
    totals.sort_by_key(|total| (&*total.event != CPU_CLOCK, total.event.clone()));
    Ok(totals)
}

/// Visits each sample with its weight, which is scaled up if its event was multiplexed.
pub fn each_weighed(
    samples: &Samples,
    fields: &[Field],
    mut visit: impl FnMut(&Batch, usize, i64) -> Result<()>,
) -> Result<()> {
    let multiplexing = Multiplexing::of(samples)?;
    let fields =
        [fields, multiplexing.fields(), &[Field::Node, Field::Event, Field::Weight]].concat();
    samples.each(&fields, |batch| {
        (0..batch.rows()).try_for_each(|row| visit(batch, row, multiplexing.weight(batch, row)))
    })
}

/// Sums the weights by key, and hands them over in one lot if they are few enough.
pub fn each_lot<K: Ord + std::hash::Hash>(
    samples: &Samples,
    fields: &[Field],
    key: impl Fn(&Batch, usize) -> K,
    mut take: impl FnMut(BTreeMap<K, i64>) -> Result<()>,
) -> Result<()> {
    let mut sums = FxHashMap::<K, i64>::default();
    each_weighed(samples, fields, |batch, row, weight| {
        let sum = sums.entry(key(batch, row)).or_default();
        *sum = sum.saturating_add(weight);
        if sums.len() < MOST_SUMS { Ok(()) } else { take(sums.drain().collect()) }
    })?;
    take(sums.into_iter().collect())
}
