//! What the programs' calls come to in a batch.

use std::collections::hash_map::Entry;

use fleetprof_markers::Name;
use fleetprof_shared::batch::{
    Bucket, Durations, Label, MOST_REGION_ROWS, Markers, Pid, Region, RegionKind, Tid, bucket_of,
};
use fleetprof_shared::time::{NodeTime, Span};
use fleetprof_shared::timeline::Gate;
use rustc_hash::FxHashMap;

use super::switch::Moment;
use crate::markers::read::{Source, TOO_MANY_NAMES};

/// Each label has a histogram, so a program that numbers its names must not have one for each.
const MOST_LABELS: usize = 4096;

/// These two bound memory against a program that never ends what it begins, or forges its names.
const MOST_OPEN: usize = 1 << 18;
const MOST_CACHED: usize = 1 << 16;

/// A region that has begun.
pub struct Open {
    label: usize,
    /// Given once a sample refers to it.
    number: Option<u64>,
    pub domain: Name,
    pub id: u64,
    pub thread: (Pid, Tid),
    pub began: Moment,
}

#[derive(Default)]
pub struct Tally {
    pub batch: Markers,
    pub has_met_impossible_frame: bool,
    gate: Gate,
    /// The last gate that was not off, and when it closed.
    last_open: (Gate, NodeTime),
    labels: Vec<Label>,
    places: FxHashMap<Label, usize>,
    cache: FxHashMap<(u64, RegionKind, Name, Name), usize>,
    in_batch: FxHashMap<usize, u32>,
    buckets: FxHashMap<(usize, u64), Durations>,
    pub rows: FxHashMap<RegionKind, u64>,
    numbered: u64,
    open: usize,
    /// How many switches are resumed, and up to when that has been booked.
    resumed: (usize, NodeTime),
}

impl Tally {
    pub fn gate(&self) -> Gate {
        self.gate
    }

    pub fn cross(&mut self, gate: Gate, now: NodeTime) {
        self.change_resumed(0, now);
        self.last_open = match gate {
            Gate::Off => (self.last_open.0, self.last_open.1.min(now)),
            open => (open, NodeTime::NEVER),
        };
        self.gate = gate;
    }

    #[inline]
    pub fn change_resumed(&mut self, by: isize, now: NodeTime) {
        let (count, since) = self.resumed;
        if count > 0 && self.gate != Gate::Off {
            self.batch.gating.resumed_ns += now.since(since).as_nanos() as u64;
            self.note_resumed(Span::new(since, now));
        }
        self.resumed = (count.saturating_add_signed(by), now);
    }

    #[inline]
    pub fn note_resumed(&mut self, span: Span<NodeTime>) {
        if self.gate == Gate::Standby {
            let all = self.batch.gating.resumed_in_standby.get_or_insert(span);
            *all = Span::new(all.start.min(span.start), all.end.max(span.end));
        }
    }

    pub fn lose(&mut self, calls: u64) {
        let lost = &mut self.batch.gating.lost_calls;
        *lost = lost.saturating_add(if self.gate == Gate::Off { 0 } else { calls });
    }

    #[inline]
    pub fn label(&mut self, source: &Source, kind: RegionKind, domain: Name, name: Name) -> usize {
        let key = (source.id, kind, domain, name);
        self.cache.get(&key).copied().unwrap_or_else(|| {
            let name = source.text(name).unwrap_or("[unnamed]".into());
            let mut label = Label { kind, domain: source.text(domain), name };
            if self.labels.len() >= MOST_LABELS && !self.places.contains_key(&label) {
                label = Label { kind, domain: None, name: TOO_MANY_NAMES.into() };
            }
            let place = *self.places.entry(label).or_insert_with_key(|label| {
                self.labels.push(label.clone());
                self.labels.len() - 1
            });
            if self.cache.len() >= MOST_CACHED {
                self.cache.clear();
            }
            *self.cache.entry(key).or_insert(place)
        })
    }

    /// What it returns must come back through [`Self::end`] or [`Self::abandon`].
    #[inline]
    pub fn begin(
        &mut self,
        label: usize,
        (domain, id): (Name, u64),
        thread: (Pid, Tid),
        began: Moment,
    ) -> Option<Open> {
        if self.open >= MOST_OPEN {
            self.lose(1);
            return None;
        }
        self.open += 1;
        Some(Open { label, number: None, domain, id, thread, began })
    }

    /// It counts if it ends while the recording is on, and its process was not paused throughout.
    #[inline]
    pub fn end(&mut self, open: Open, now: Moment) {
        if !now.is_wanted(self.gate) && now.wanted_ns_since(open.began, self.gate) == 0 {
            return self.abandon(open, now);
        }
        let ns = now.time.since(open.began.time).as_nanos() as u64;
        match self.buckets.entry((open.label, bucket_of(ns))) {
            Entry::Occupied(bucket) => bucket.into_mut().add(Durations::one(ns)),
            Entry::Vacant(bucket) => drop(bucket.insert(Durations::one(ns))),
        }
        self.close(open, now.time, true, true);
    }

    /// Its end will not be seen, or does not count.
    pub fn abandon(&mut self, open: Open, now: Moment) {
        let (gate, closed_at) = self.last_open;
        let was_recorded = open.began.time < closed_at && now.wanted_ns_since(open.began, gate) > 0;
        self.close(open, now.time, was_recorded, false);
    }

    #[inline]
    fn close(&mut self, mut open: Open, end: NodeTime, wants_row: bool, is_counted: bool) {
        self.open -= 1;
        let rows = self.rows.entry(self.labels[open.label].kind).or_default();
        if open.number.is_some() || (wants_row && *rows < MOST_REGION_ROWS) {
            *rows += 1;
            let ((label, number), (pid, tid)) = (self.refer_to(&mut open), open.thread);
            let span = Span::new(open.began.time, end);
            self.batch.regions.push(Region { label, number, pid, tid, span, is_counted });
        }
    }

    /// Its label in this batch, and its number. It is now sure to get a row.
    pub fn refer_to(&mut self, open: &mut Open) -> (u32, u64) {
        let number = *open.number.get_or_insert_with(|| {
            self.numbered += 1;
            self.numbered - 1
        });
        (self.label_of(open), number)
    }

    pub fn label_of(&mut self, open: &Open) -> u32 {
        self.label_in_batch(open.label)
    }

    fn label_in_batch(&mut self, label: usize) -> u32 {
        *self.in_batch.entry(label).or_insert_with(|| {
            self.batch.labels.push(self.labels[label].clone());
            self.batch.labels.len() as u32 - 1
        })
    }

    pub fn take(&mut self, now: NodeTime) -> Markers {
        self.change_resumed(0, now);
        let mut buckets = Vec::from_iter(self.buckets.drain());
        buckets.sort_unstable_by_key(|(key, _)| *key);
        for ((label, _), durations) in buckets {
            let label = self.label_in_batch(label);
            self.batch.buckets.push(Bucket { label, durations });
        }
        self.in_batch.clear();
        std::mem::take(&mut self.batch)
    }
}
