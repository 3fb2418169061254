//! Reads the samples that a filter keeps, on all cores, as columns of plain numbers.

mod batch;
mod decode;
mod filter;
mod multiplexing;
mod names;
mod stacks;
mod system_code;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustc_hash::FxHashMap;

pub use batch::{Batch, Field, NULL};
pub use filter::{Filter, Pattern, SourceLine};
pub use multiplexing::Multiplexing;
pub use names::Names;
pub use stacks::Stacks;
pub use system_code::is_system;

use crate::tables::{NodeRow, SampleRow, WindowRow};
use crate::{ResultFolder, Text};
use decode::Part;
use filter::Sieve;

/// Each has a state of its own, so memory grows with them.
const MOST_THREADS: usize = 8;

pub struct Samples<'a> {
    pub result: &'a ResultFolder,
    pub filter: Filter,
    /// Those that the filter keeps. [`Field::Node`] is a place in it.
    pub nodes: Vec<NodeRow>,
    places: FxHashMap<Text, i64>,
    names: Mutex<Names>,
    stacks: OnceLock<Stacks>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum {
    pub samples: i64,
    pub weight: i64,
}

impl Sum {
    #[inline]
    pub fn add(&mut self, more: Self) {
        self.samples += more.samples;
        self.weight = self.weight.saturating_add(more.weight);
    }
}

impl<'a> Samples<'a> {
    pub fn new(result: &'a ResultFolder, filter: Filter) -> Result<Self> {
        let mut nodes = result.rows::<NodeRow>()?;
        nodes.retain(|row| filter.keeps_node(&row.node));
        let places = nodes.iter().map(|row| row.node.clone()).zip(0..).collect();
        Ok(Self { result, filter, nodes, places, names: Mutex::default(), stacks: OnceLock::new() })
    }

    /// They are read on first use.
    pub fn stacks(&self) -> Result<&Stacks> {
        match self.stacks.get() {
            Some(stacks) => Ok(stacks),
            None => Stacks::read(self.result).map(|read| self.stacks.get_or_init(|| read)),
        }
    }

    /// The parts of them that the filter keeps. One without a rank holds for all of its node's ranks.
    pub fn windows(&self) -> Result<Vec<WindowRow>> {
        let mut rows = self.result.rows::<WindowRow>()?;
        rows.retain(|row| self.places.contains_key(&row.node));
        rows.retain(|row| row.rank.is_none() || self.filter.keeps_rank(row.rank));
        let Some(time) = &self.filter.time else { return Ok(rows) };
        let parts = |row: WindowRow| {
            let spans = time.clip(row.start_ns..row.end_ns);
            spans.map(move |it| WindowRow { start_ns: it.start, end_ns: it.end, ..row.clone() })
        };
        Ok(rows.into_iter().flat_map(parts).collect())
    }

    /// The number that stands for this text in a batch. Numbers differ from run to run.
    pub fn number(&self, text: &str) -> i64 {
        self.names().number(text) as i64
    }

    /// The text that a number in a batch stands for.
    pub fn text(&self, number: i64) -> Option<Text> {
        (number != NULL).then(|| self.names().get(number as usize).clone())
    }

    /// A value in a batch as a person would write it, or `None` for a null.
    pub fn spell(&self, field: Field, value: i64) -> Option<Text> {
        match field {
            _ if value == NULL => None,
            Field::Node => Some(self.nodes[value as usize].node.clone()),
            _ if field.is_text() => self.text(value),
            _ => Some(value.to_string().into()),
        }
    }

    pub fn place_of(&self, node: &str) -> Option<usize> {
        self.places.get(node).map(|place| *place as usize)
    }

    /// Visits every batch once, in no order. Returns the state of each thread.
    pub fn fold<S: Send>(
        &self,
        fields: &[Field],
        begin: impl Fn() -> S + Sync,
        visit: impl Fn(&mut S, &Batch) + Sync,
    ) -> Result<Vec<S>> {
        let (sieve, next) = (Sieve::new(self, fields)?, AtomicUsize::new(0));
        let parts = Part::all(&self.result.files::<SampleRow>()?)?;
        let work = || {
            let mut state = begin();
            while let Some(part) = parts.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.read(part, &sieve, &mut |batch| {
                    visit(&mut state, batch);
                    Ok(())
                })?;
            }
            Ok(state)
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            // A thread that cannot be had only leaves more for the others.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers =
                Vec::from_iter((1..cores.min(parts.len()).min(MOST_THREADS)).filter_map(spawn));
            let own = work();
            let theirs = helpers.into_iter().map(|helper| {
                helper.join().map_err(|_| anyhow!("reading the samples hit a bug")).flatten()
            });
            Vec::from_iter(theirs).into_iter().chain([own]).collect()
        })
    }

    /// Visits the batches in the table's order, on this thread.
    pub fn each(
        &self,
        fields: &[Field],
        mut visit: impl FnMut(&Batch) -> Result<()>,
    ) -> Result<()> {
        let sieve = Sieve::new(self, fields)?;
        let parts = Part::all(&self.result.files::<SampleRow>()?)?;
        parts.iter().try_for_each(|part| self.read(part, &sieve, &mut visit))
    }

    /// One field of the table's first row group, for a quick guess about the rest.
    pub fn first(&self, field: Field) -> Result<Vec<i64>> {
        let (sieve, mut values) = (Sieve::new(self, &[field])?, Vec::new());
        for part in Part::all(&self.result.files::<SampleRow>()?[..1])?.iter().take(1) {
            self.read(part, &sieve, &mut |batch| {
                values.extend(&batch[field]);
                Ok(())
            })?;
        }
        Ok(values)
    }

    /// SQL's `group by`. Unless the filter names an event, [`Field::Event`] belongs in the key.
    pub fn sum_by<const N: usize>(&self, key: [Field; N]) -> Result<FxHashMap<[i64; N], Sum>> {
        self.sum_with(&key, |batch, row| Some(key.map(|field| batch[field][row])))
    }

    /// As [`Self::sum_by`], with a key that is worked out from `fields`. `None` skips the sample.
    pub fn sum_with<K: Eq + std::hash::Hash + Send>(
        &self,
        fields: &[Field],
        key: impl Fn(&Batch, usize) -> Option<K> + Sync,
    ) -> Result<FxHashMap<K, Sum>> {
        let fields = [fields, &[Field::Weight]].concat();
        let mut all = self.fold(&fields, FxHashMap::<K, Sum>::default, |sums, batch| {
            for (row, &weight) in batch[Field::Weight].iter().enumerate() {
                if let Some(key) = key(batch, row) {
                    sums.entry(key).or_default().add(Sum { samples: 1, weight });
                }
            }
        })?;
        let mut sums = all.pop().unwrap_or_default();
        all.into_iter().flatten().for_each(|(key, sum)| sums.entry(key).or_default().add(sum));
        Ok(sums)
    }

    fn read(
        &self,
        part: &Part,
        sieve: &Sieve,
        visit: &mut dyn FnMut(&Batch) -> Result<()>,
    ) -> Result<()> {
        let cannot_read = || format!("cannot read {}", part.path.display());
        let mut decoder = part.open(self, &sieve.fields).with_context(cannot_read)?;
        let mut batch = Batch::default();
        while decoder.fill(&mut batch).with_context(cannot_read)? {
            sieve.sift(&mut batch);
            visit(&batch)?;
        }
        Ok(())
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
