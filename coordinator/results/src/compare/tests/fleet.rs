//! A seeded fleet whose samples are made up as they are read.

use std::ops::Range;

use anyhow::Result;

use crate::compare::functions::Functions;
use crate::compare::judge::{self, Judgement};
use crate::compare::members::Member;
use crate::compare::source::{Piece, Source, State};
use crate::compare::{Identity, Options};
use crate::samples::{Names, Stacks};
use crate::spans::Spans;
use crate::tables::FrameRow;

pub const MILLISECOND: i64 = 1_000_000;
pub const SECONDS: i64 = 10;

/// What one member does on one stack.
#[derive(Clone)]
struct Load {
    stack: u32,
    state: State,
    samples: f64,
    seconds: Range<i64>,
}

#[derive(Clone)]
pub struct Fleet {
    pub members: Vec<Member>,
    /// The standard deviation between equal members, as a share of each stack's time.
    pub variation: f64,
    /// Whether samples have times of their own. Without, a large fleet is quick.
    pub is_timed: bool,
    pub seed: u64,
    stacks: Vec<String>,
    loads: Vec<Vec<Load>>,
}

impl Fleet {
    /// Each stack is written `main;solve;libm.so.6:exp`, and comes with a member's expected samples.
    pub fn new(size: usize, usual: &[(impl AsRef<str>, f64)]) -> Self {
        let member = |place: usize| Member {
            who: Identity { member: place.to_string().into(), ..Identity::default() },
            covered: Spans::from_iter([seconds(0..SECONDS)]),
            scale: 1.0,
            for_ranks: 1.0,
            ..Member::default()
        };
        let members = (0..size).map(member).collect();
        let mut this = Self {
            members,
            variation: 0.0,
            is_timed: size <= 16,
            seed: 0,
            stacks: Vec::new(),
            loads: vec![Vec::new()],
        };
        usual.iter().for_each(|(stack, samples)| this.add(0, stack.as_ref(), *samples));
        this.loads = vec![this.loads[0].clone(); size];
        this
    }

    pub fn add(&mut self, member: usize, stack: &str, samples: f64) {
        self.add_during(member, State::Running, stack, samples, 0..SECONDS);
    }

    pub fn add_during(
        &mut self,
        member: usize,
        state: State,
        stack: &str,
        samples: f64,
        seconds: Range<i64>,
    ) {
        let known = self.stacks.iter().position(|it| it == stack);
        self.stacks.extend(known.is_none().then(|| stack.to_owned()));
        let stack = known.unwrap_or(self.stacks.len() - 1) as u32;
        self.loads[member].push(Load { stack, state, samples, seconds });
    }

    /// Multiplies a member's time on the stacks that have this text.
    pub fn scale(&mut self, member: usize, part: &str, factor: f64) {
        let loads = self.loads[member]
            .iter_mut()
            .filter(|it| self.stacks[it.stack as usize].contains(part));
        loads.for_each(|load| load.samples *= factor);
    }

    pub fn judge(&self) -> Judgement {
        let mut calls = Names::default();
        let stacks =
            self.stacks.iter().map(|it| it.rsplit(';').map(|it| calls.number(it) as u32).collect());
        let stacks = Vec::from_iter(stacks);
        let frames = calls.all().iter().map(|call| {
            let (module, function) = call.split_once(':').unwrap_or(("app", call));
            FrameRow { module: module.into(), function: function.into(), ..FrameRow::default() }
        });
        let functions = Functions::new(&Stacks::new(frames.collect(), stacks), &[], false);
        judge::all(self, &self.members, &functions, &Options::default()).unwrap()
    }

    /// Each as `MEMBER KIND FUNCTION`, worst first.
    pub fn findings(&self) -> Vec<String> {
        let all = self.judge().outliers.into_iter();
        all.map(|it| {
            format!("{} {:?} {}", it.who.member, it.kind, it.function.as_deref().unwrap_or("-"))
        })
        .collect()
    }
}

pub fn seconds(span: Range<i64>) -> Range<i64> {
    span.start * 1000 * MILLISECOND..span.end * 1000 * MILLISECOND
}

fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

fn poisson(mean: f64, random: &mut fastrand::Rng) -> u32 {
    if mean > 30.0 {
        // The second term is the distribution's skew.
        let z = normal(random);
        return (mean + z * mean.sqrt() + (z * z - 1.0) / 6.0).round() as u32;
    }
    let (mut count, mut product, limit) = (0, random.f64(), (-mean).exp());
    while product > limit {
        (count, product) = (count + 1, product * random.f64());
    }
    count
}

impl Source for Fleet {
    fn visit<S: Send>(
        &self,
        is_wanted: impl Fn(usize) -> bool + Sync,
        begin: impl Fn() -> S + Sync,
        visit: impl Fn(&mut S, usize, &[Piece]) + Sync,
    ) -> Result<()> {
        let mut own = begin();
        for (member, loads) in self.loads.iter().enumerate().filter(|it| is_wanted(it.0)) {
            let (mut random, mut pieces) =
                (fastrand::Rng::with_seed(self.seed << 20 | member as u64), Vec::new());
            for &Load { stack, state, samples, seconds: ref during } in loads {
                let (span, parts) = (
                    seconds(during.clone()),
                    if self.is_timed { 20 * (during.end - during.start) } else { 1 },
                );
                let mean = samples * (self.variation * normal(&mut random)).exp() / parts as f64;
                for time_ns in
                    (0..parts).map(|part| span.start + (span.end - span.start) / parts * part)
                {
                    let (each_ns, samples) = match state {
                        State::Running => (MILLISECOND, poisson(mean, &mut random)),
                        _ => ((mean * MILLISECOND as f64) as i64, 1),
                    };
                    let is_covered = self.members[member].covered.contains(time_ns);
                    pieces.extend(is_covered.then_some(Piece {
                        state,
                        stack,
                        time_ns,
                        each_ns,
                        samples,
                    }));
                }
            }
            visit(&mut own, member, &pieces);
        }
        Ok(())
    }
}
