//! The first pass: each member's totals, and its work under each function.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::functions::{Activity, Functions};
use super::members::Member;
use super::source::{Piece, Source, State};
use super::waiting::Runtime;
use crate::spans::Spans;

/// Samples wait, over all members, until there are enough for many to share a stack. Each is 8 bytes.
const MOST_PENDING: usize = 24 << 20;
const PENDING_EACH: std::ops::RangeInclusive<usize> = 1 << 10..=1 << 18;

/// All in nanoseconds.
#[derive(Default)]
pub struct Account {
    pub samples: i64,
    pub work: f64,
    /// Before the time compared.
    pub early_work: f64,
    pub waiting: BTreeMap<Runtime, f64>,
    pub blocked: f64,
    pub queued: f64,
    /// With callees, in the order of the functions.
    pub functions: Vec<(u32, f32)>,
    /// Blocked time, by the function that blocked.
    pub sites: FxHashMap<u32, f64>,
    /// On stacks that have a function of the program's own, with its name.
    named_work: f64,
    squared_weights: f64,
    pending: Vec<(u32, f32)>,
}

impl Account {
    pub fn cpu(&self) -> f64 {
        self.work + self.waiting.values().sum::<f64>()
    }

    /// In the runtimes where it may be waiting for another member.
    pub fn waiting_for_others(&self) -> f64 {
        self.waiting.iter().filter(|it| it.0.spans_members()).map(|it| it.1).sum()
    }

    pub fn named_share(&self) -> f64 {
        self.named_work / self.work.max(1.0)
    }

    /// What a typical one of its samples weighs, or 0.
    pub fn quantum(&self) -> f64 {
        self.squared_weights / self.cpu().max(1.0)
    }

    pub fn under(&self, function: u32) -> f64 {
        let place = self.functions.binary_search_by_key(&function, |it| it.0);
        place.map_or(0.0, |place| self.functions[place].1.into())
    }

    fn add(&mut self, pieces: &[Piece], member: &Member, time: &Spans, functions: &Functions) {
        let start_ns = time.extent().map_or(0, |extent| extent.start);
        for piece in pieces {
            let (ns, activity) = (piece.ns_in(time), functions.activities[piece.stack as usize]);
            match (piece.state, activity) {
                (State::Running, Activity::Work) if piece.time_ns < start_ns => {
                    self.early_work += piece.ns() * member.scale;
                }
                _ if ns == 0.0 => {}
                (State::Running, Activity::Hidden) | (State::Blocked, Activity::Waiting(_)) => {}
                (State::Running, _) => {
                    let ns = ns * member.scale;
                    self.samples += i64::from(piece.samples);
                    self.squared_weights += ns * piece.each_ns as f64 * member.scale;
                    if let Activity::Waiting(runtime) = activity {
                        *self.waiting.entry(runtime).or_default() += ns;
                    } else {
                        self.work += ns;
                        self.pending.push((piece.stack, ns as f32));
                    }
                }
                (State::Blocked, _) => {
                    self.blocked += ns;
                    let site =
                        functions.site(piece.stack).filter(|it| functions.get(*it).name.is_some());
                    site.inspect(|site| *self.sites.entry(*site).or_default() += ns);
                }
                (State::Queued, _) => self.queued += ns,
            }
        }
    }

    fn settle(&mut self, [by_stack, by_function]: &mut [Sums; 2], functions: &Functions) {
        self.pending.drain(..).for_each(|(stack, ns)| by_stack.add(stack, ns));
        by_stack.drain(|stack, ns| {
            let all = functions.of(stack);
            all.iter().for_each(|it| by_function.add(*it, ns));
            if all.iter().any(|it| functions.get(*it).is_own) {
                self.named_work += f64::from(ns);
            }
        });
        self.functions.drain(..).for_each(|(function, ns)| by_function.add(function, ns));
        self.functions.reserve_exact(by_function.touched.len());
        by_function.drain(|function, ns| self.functions.push((function, ns)));
    }
}

/// An array that can be emptied in the time that it took to fill.
struct Sums {
    values: Vec<f32>,
    touched: Vec<u32>,
}

impl Sums {
    fn new(length: usize) -> Self {
        Self { values: vec![0.0; length], touched: Vec::new() }
    }

    /// `ns` is above 0.
    #[inline]
    fn add(&mut self, key: u32, ns: f32) {
        let value = &mut self.values[key as usize];
        if *value == 0.0 {
            self.touched.push(key);
        }
        *value += ns;
    }

    fn drain(&mut self, mut visit: impl FnMut(u32, f32)) {
        for key in self.touched.drain(..) {
            visit(key, std::mem::take(&mut self.values[key as usize]));
        }
    }
}

/// `times` has the time to read for each member, if any.
pub fn read(
    source: &impl Source,
    members: &[Member],
    times: &[Option<&Spans>],
    functions: &Functions,
) -> Result<Vec<Account>> {
    let accounts = Vec::from_iter(members.iter().map(|_| Mutex::<Account>::default()));
    let most =
        (MOST_PENDING / members.len().max(1)).clamp(*PENDING_EACH.start(), *PENDING_EACH.end());
    let scratch = || [functions.activities.len(), functions.all.len()].map(Sums::new);
    source.visit(
        |member| times[member].is_some(),
        scratch,
        |scratch, member, pieces| {
            let mut account = accounts[member].lock().unwrap_or_else(PoisonError::into_inner);
            if account.pending.len() + pieces.len() > most {
                account.settle(scratch, functions);
            }
            times[member].inspect(|time| account.add(pieces, &members[member], time, functions));
        },
    )?;
    let mut scratch = scratch();
    let close = |account: Mutex<Account>| {
        let mut account = account.into_inner().unwrap_or_else(PoisonError::into_inner);
        account.settle(&mut scratch, functions);
        account.functions.sort_unstable_by_key(|it| it.0);
        Account { pending: Vec::new(), ..account }
    };
    Ok(accounts.into_iter().map(close).collect())
}
