//! Members are compared over the very same instants. One that covered much less than the rest would
//! take that time from them all, so it is judged in a later round, over its own.

use std::collections::BTreeMap;

use super::members::Member;
use crate::spans::Spans;

/// Each is a pass over the samples.
const MOST_ROUNDS: usize = 4;

/// How much of its time a cohort gives up, at most, to take in more members.
const MOST_GIVEN_UP: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Cohort {
    /// All of them covered `time`.
    pub members: Vec<usize>,
    /// Those that no earlier round has judged. The rest are only their peers.
    pub judged: Vec<usize>,
    pub time: Spans,
}

/// No member is in two cohorts of one round.
pub fn rounds(members: &[Member]) -> Vec<Vec<Cohort>> {
    let (mut groups, mut rounds) = (BTreeMap::<_, Vec<_>>::new(), Vec::<Vec<_>>::new());
    for (place, member) in members.iter().enumerate().filter(|it| it.1.covered.total_ns() > 0) {
        groups.entry(&member.who.group).or_default().push(place);
    }
    for group in groups.values() {
        for (round, cohort) in of_group(group, members).into_iter().enumerate() {
            rounds.resize_with(rounds.len().max(round + 1), Vec::new);
            rounds[round].push(cohort);
        }
    }
    rounds
}

fn of_group(group: &[usize], members: &[Member]) -> Vec<Cohort> {
    let (mut is_judged, mut cohorts) = (vec![false; members.len()], Vec::new());
    let mut seeds = group.to_vec();
    seeds.sort_by_cached_key(|member| members[*member].covered.total_ns());
    while !seeds.is_empty() && cohorts.len() < MOST_ROUNDS {
        let seed = seeds.remove(seeds.len() / 2);
        let (all, time) = gather(&members[seed].covered, group, members);
        if all.len() > 1 {
            let judged = Vec::from_iter(all.iter().copied().filter(|member| !is_judged[*member]));
            judged.iter().for_each(|member| is_judged[*member] = true);
            seeds.retain(|member| !is_judged[*member]);
            cohorts.push(Cohort { members: all, judged, time });
        }
    }
    cohorts
}

/// Those that covered nearly all of `seed`, and what they all covered of it.
fn gather(seed: &Spans, group: &[usize], members: &[Member]) -> (Vec<usize>, Spans) {
    let least_ns = (seed.total_ns() as f64 * (1.0 - MOST_GIVEN_UP)).ceil() as i64;
    let mut nearest = group.to_vec();
    nearest.sort_by_cached_key(|it| -seed.intersection(&members[*it].covered).total_ns());
    let mut time = seed.clone();
    nearest.retain(|member| {
        let common = time.intersection(&members[*member].covered);
        let fits = common.total_ns() >= least_ns;
        if fits {
            time = common;
        }
        fits
    });
    nearest.sort_unstable();
    (nearest, time)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(windows: &[std::ops::Range<i64>]) -> Vec<String> {
        let member = |window| Member { covered: Spans::from_iter([window]), ..Member::default() };
        let members = Vec::from_iter(windows.iter().cloned().map(member));
        let describe = |it: Cohort| {
            format!("{:?} of {:?} in {:?}", it.judged, it.members, it.time.extent().unwrap())
        };
        rounds(&members).into_iter().flatten().map(describe).collect()
    }

    #[test]
    fn a_short_member_is_judged_over_its_own_time_and_costs_the_others_none() {
        assert_eq!(
            described(&[0..100, 2..100, 0..30, 0..99, 0..0]),
            ["[0, 1, 3] of [0, 1, 3] in 2..99", "[2] of [0, 1, 2, 3] in 2..30"]
        );
        assert_eq!(described(&[0..100, 50..100]), ["[0, 1] of [0, 1] in 50..100"]);
        assert!(described(&[0..40, 60..100]).is_empty());
    }
}
