//! The second pass, for suspects and a few usual members: their work by stack, and by time.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::functions::{Activity, Functions};
use super::members::Member;
use super::source::{Piece, Source, State};
use super::when::{Series, Steps};
use crate::spans::Spans;

/// What is followed through time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Track {
    Work,
    Cpu,
    Under(u32),
    Blocked,
    BlockedAt(u32),
    Queued,
}

#[derive(Default)]
pub struct Detail {
    /// Nanoseconds by stack.
    pub work: FxHashMap<u32, f64>,
    pub blocked: FxHashMap<u32, f64>,
    pub tracks: FxHashMap<Track, Series>,
}

impl Detail {
    pub fn mean_of(all: &[&Self]) -> Self {
        let (mut mean, share) = (Self::default(), 1.0 / all.len() as f64);
        for it in all {
            for (sums, own) in [(&mut mean.work, &it.work), (&mut mean.blocked, &it.blocked)] {
                own.iter().for_each(|(stack, ns)| *sums.entry(*stack).or_default() += ns * share);
            }
            for (track, series) in &it.tracks {
                mean.tracks.entry(*track).or_default().add_series(series, share);
            }
        }
        mean
    }

    /// How much more it has than `usual`, in each step.
    pub fn beyond(&self, usual: &Self, track: Track) -> Series {
        let mut excess = self.tracks.get(&track).cloned().unwrap_or_default();
        usual.tracks.get(&track).inspect(|usual| excess.add_series(usual, -1.0));
        excess
    }

    fn add(
        &mut self,
        piece: &Piece,
        scale: f64,
        steps: &Steps,
        functions: &Functions,
        watched: &[bool],
    ) {
        let (ns, activity) = (piece.ns_in(steps.time), functions.activities[piece.stack as usize]);
        let mut follow = |track| self.tracks.entry(track).or_default().add(piece, scale, steps);
        match (piece.state, activity) {
            _ if ns == 0.0 => {}
            (State::Running, Activity::Hidden) | (State::Blocked, Activity::Waiting(_)) => {}
            (State::Running, Activity::Waiting(_)) => follow(Track::Cpu),
            (State::Running, Activity::Work) => {
                let under = functions.of(piece.stack).iter().filter(|it| watched[**it as usize]);
                under.map(|it| Track::Under(*it)).chain([Track::Cpu, Track::Work]).for_each(follow);
                *self.work.entry(piece.stack).or_default() += ns * scale;
            }
            (State::Blocked, _) => {
                let site = functions.site(piece.stack).filter(|it| watched[*it as usize]);
                site.map(Track::BlockedAt).into_iter().chain([Track::Blocked]).for_each(follow);
                *self.blocked.entry(piece.stack).or_default() += ns;
            }
            (State::Queued, _) => follow(Track::Queued),
        }
    }
}

/// `times` has the time to read for each member, if any. Only the `watched` functions get tracks.
pub fn read(
    source: &impl Source,
    members: &[Member],
    times: &[Option<&Spans>],
    functions: &Functions,
    watched: &FxHashSet<u32>,
) -> Result<Vec<Detail>> {
    let watched = Vec::from_iter((0..functions.all.len() as u32).map(|it| watched.contains(&it)));
    let details = Vec::from_iter(members.iter().map(|_| Mutex::<Detail>::default()));
    let steps = Vec::from_iter(times.iter().map(|time| time.map(Steps::through)));
    source.visit(
        |member| times[member].is_some(),
        || (),
        |(), member, pieces| {
            let mut detail = details[member].lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(steps) = &steps[member] {
                pieces.iter().for_each(|it| {
                    detail.add(it, members[member].scale, steps, functions, &watched)
                });
            }
        },
    )?;
    Ok(details
        .into_iter()
        .map(|it| it.into_inner().unwrap_or_else(PoisonError::into_inner))
        .collect())
}
