//! Where samples come from: a result's table, or in tests a fleet that is made up as it is read.

use anyhow::Result;

use super::members::{By, Roster};
use crate::samples::{Field, NULL, Samples};
use crate::spans::Spans;
use crate::tables::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Blocked,
    Queued,
}

/// Samples that are alike.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub state: State,
    pub stack: u32,
    pub time_ns: i64,
    pub each_ns: i64,
    pub samples: u32,
}

impl Piece {
    /// How much of it is in `time`. A wait lasts for its weight.
    #[inline]
    pub fn ns_in(&self, time: &Spans) -> f64 {
        match self.state {
            State::Running if time.contains(self.time_ns) => self.ns(),
            State::Running => 0.0,
            _ => time.overlap_ns(self.time_ns..self.time_ns.saturating_add(self.each_ns)) as f64,
        }
    }

    #[inline]
    pub fn ns(&self) -> f64 {
        self.each_ns as f64 * f64::from(self.samples)
    }
}

pub trait Source {
    /// Visits some of one member's pieces at a time, on any thread, with that thread's own state.
    fn visit<S: Send>(
        &self,
        is_wanted: impl Fn(usize) -> bool + Sync,
        begin: impl Fn() -> S + Sync,
        visit: impl Fn(&mut S, usize, &[Piece]) + Sync,
    ) -> Result<()>;
}

pub struct Table<'a> {
    samples: &'a Samples<'a>,
    roster: &'a Roster,
}

impl<'a> Table<'a> {
    pub fn new(samples: &'a Samples<'a>, roster: &'a Roster) -> Self {
        Self { samples, roster }
    }
}

impl Source for Table<'_> {
    fn visit<S: Send>(
        &self,
        is_wanted: impl Fn(usize) -> bool + Sync,
        begin: impl Fn() -> S + Sync,
        visit: impl Fn(&mut S, usize, &[Piece]) + Sync,
    ) -> Result<()> {
        let [clock, off_cpu, run_queue] =
            [CPU_CLOCK, OFF_CPU, RUN_QUEUE].map(|it| self.samples.number(it));
        let (mut fields, by_rank) = (
            vec![Field::Event, Field::Stack, Field::Time, Field::Weight],
            self.roster.by == By::Rank,
        );
        fields.extend(by_rank.then_some(Field::Rank));
        let begin = || (begin(), Vec::new());
        let states = self.samples.fold(&fields, begin, |(state, pieces), batch| {
            let [nodes, ranks, events] =
                [Field::Node, Field::Rank, Field::Event].map(|it| &batch[it][..]);
            let [stacks, times, weights] =
                [Field::Stack, Field::Time, Field::Weight].map(|it| &batch[it][..]);
            let piece = |row: usize| {
                let state = match events[row] {
                    event if event == clock => State::Running,
                    event if event == off_cpu => State::Blocked,
                    event if event == run_queue => State::Queued,
                    _ => return None,
                };
                let (stack, time_ns, each_ns) =
                    (stacks[row] as u32, times[row], weights[row].max(0));
                Some(Piece { state, stack, time_ns, each_ns, samples: 1 })
            };
            let key = |row: usize| (nodes[row], if by_rank { ranks[row] } else { NULL });
            let mut start = 0;
            while start < nodes.len() {
                let (node, rank) = key(start);
                let end = (start..nodes.len())
                    .find(|row| key(*row) != (node, rank))
                    .unwrap_or(nodes.len());
                if let Some(member) = self.roster.place_of(node, rank).filter(|it| is_wanted(*it)) {
                    pieces.clear();
                    pieces.extend((start..end).filter_map(piece));
                    visit(state, member, pieces);
                }
                start = end;
            }
        });
        states.map(drop)
    }
}
