//! The sampled events that get charts, and what one of their samples weighs.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::members::Members;
use crate::Text;
use crate::samples::{Samples, Sum};
use crate::tables::{CPU_CLOCK, EventRow, OFF_CPU, WAIT_EVENTS, is_time};

/// Waits are timed and not sampled, so their noise is only that of scheduling.
const GRAIN_OF_WAITS_NS: i64 = 1_000_000;

#[derive(Serialize)]
pub struct Event {
    pub event: Text,
    is_time: bool,
    grain: i64,
    absent: Vec<usize>,
}

impl Event {
    /// CPU time comes first, and is there even in a result with no samples.
    pub fn all(
        mut sums: BTreeMap<Text, Sum>,
        rows: &[EventRow],
        samples: &Samples,
        members: &Members,
    ) -> Vec<Self> {
        if sums.is_empty() {
            sums.insert(CPU_CLOCK.into(), Sum::default());
        }
        let event = |(event, sum)| Self::new(event, sum, rows, samples, members);
        let mut events = Vec::from_iter(sums.into_iter().map(event));
        events.sort_by_key(|it| [CPU_CLOCK, OFF_CPU].map(|first| &*it.event != first));
        events
    }

    fn new(event: Text, sum: Sum, rows: &[EventRow], samples: &Samples, members: &Members) -> Self {
        let mut is_measured = FxHashMap::<_, bool>::default();
        let own = rows.iter().filter(|row| row.event == event && row.is_sampled());
        for (row, node) in own.filter_map(|row| Some((row, samples.place_of(&row.node)?))) {
            *is_measured.entry(node).or_default() |= row.is_measured();
        }
        let is_time = is_time(&event, rows);
        let is_absent = |it: &usize| is_measured.get(&members.all[*it].node_place) == Some(&false);
        let absent = (0..members.all.len()).filter(is_absent).collect();
        let mut this = Self { event, is_time, grain: sum.weight / sum.samples.max(1), absent };
        if this.is_wait() {
            this.grain = GRAIN_OF_WAITS_NS;
        }
        this
    }

    pub fn is_wait(&self) -> bool {
        WAIT_EVENTS.contains(&&*self.event)
    }
}
