//! Takes each cohort through both passes, and gathers the findings.

use std::cmp::Reverse;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cohorts::{self, Cohort};
use super::detail::{self, Detail, Track};
use super::explain::{Case, Cause};
use super::functions::Functions;
use super::ledger::{self, Account};
use super::members::Member;
use super::screen::Norms;
use super::source::Source;
use super::statistics::{Baseline, median};
use super::when::Steps;
use super::{Kind, MemberTimes, Options, Outlier, blocked};
use crate::tables::{CPU_CLOCK, OFF_CPU, RUN_QUEUE};

/// How many usual members show where a cohort's time goes, stack by stack.
const REFERENCES: usize = 16;

/// Bounds the memory of the second pass, which is repeated for more.
const SUSPECTS_AT_ONCE: usize = 128;

/// A member with less than this share of the median's work makes a fleet uneven.
const IDLE_SHARE: f64 = 0.7;

const MOST_CALLERS: usize = 8;

#[derive(Default)]
pub struct Judgement {
    pub outliers: Vec<Outlier>,
    pub members: Vec<MemberTimes>,
    pub cohorts: Vec<Cohort>,
    /// Those that work far less than the median of the others, with that median.
    pub idle: Vec<(usize, f64)>,
    /// Those whose functions could not be matched with the others'.
    pub with_other_names: Vec<usize>,
    /// The least excess that could have been a finding in the first cohort.
    pub least_ns: f64,
}

impl Judgement {
    /// Whether members were mostly off their CPUs, in a recording without waits.
    pub fn is_mostly_unseen(&self) -> bool {
        let compared = || self.members.iter().filter(|it| it.compared_ns > 0);
        let on_cpu = compared().map(|it| (it.work_ns + it.wait_ns) as f64 / it.compared_ns as f64);
        compared().all(|it| it.blocked_ns + it.queued_ns == 0)
            && (f64::MIN_POSITIVE..0.5).contains(&median(on_cpu))
    }
}

struct Suspect {
    member: usize,
    cohort: usize,
    raised: Vec<u32>,
    blocked: Option<Cause>,
}

struct Round<'a> {
    members: &'a [Member],
    functions: &'a Functions,
    cohorts: &'a [Cohort],
    accounts: Vec<Account>,
    norms: Vec<Norms>,
}

pub fn all(
    source: &impl Source,
    members: &[Member],
    functions: &Functions,
    options: &Options,
) -> Result<Judgement> {
    let blank = |it: &Member| MemberTimes { who: it.who.clone(), ..MemberTimes::default() };
    let mut judgement =
        Judgement { members: members.iter().map(blank).collect(), ..Judgement::default() };
    for cohorts in cohorts::rounds(members) {
        let mut times = vec![None; members.len()];
        cohorts
            .iter()
            .for_each(|it| it.members.iter().for_each(|member| times[*member] = Some(&it.time)));
        let accounts = ledger::read(source, members, &times, functions)?;
        let norms =
            Vec::from_iter(cohorts.iter().map(|it| Norms::of(it, &accounts, members, options)));
        if judgement.cohorts.is_empty() {
            judgement.least_ns = norms.iter().map(|it| it.bar.least_ns).fold(0.0, f64::max);
        }
        let round = Round { members, functions, cohorts: &cohorts, accounts, norms };
        round.record_times(&mut judgement);
        judgement.outliers.extend(round.outliers(source)?);
        judgement.cohorts.extend(cohorts);
    }
    judgement.outliers.sort_by_key(|it| Reverse(it.excess_ns));
    Ok(judgement)
}

impl Round<'_> {
    fn record_times(&self, judgement: &mut Judgement) {
        for (cohort, norms) in self.cohorts.iter().zip(&self.norms) {
            let work = cohort.members.iter().map(|member| self.accounts[*member].work);
            let usual = Baseline::above_lowest(work, norms.work.quantum);
            for &member in &cohort.judged {
                let account = &self.accounts[member];
                judgement.members[member] = MemberTimes {
                    who: self.members[member].who.clone(),
                    compared_ns: cohort.time.total_ns(),
                    samples: account.samples,
                    work_ns: account.work as i64,
                    wait_ns: (account.cpu() - account.work).round() as i64,
                    wait_ns_by_runtime: account
                        .waiting
                        .iter()
                        .map(|(it, ns)| (*it, *ns as i64))
                        .collect(),
                    blocked_ns: account.blocked as i64,
                    queued_ns: account.queued as i64,
                };
                let is_idle = account.work
                    <= (IDLE_SHARE * usual.median).min(usual.median - norms.bar.least_ns)
                    && usual.score(account.work) <= -norms.bar.threshold;
                judgement.with_other_names.extend(norms.has_other_names(account).then_some(member));
                judgement.idle.extend(is_idle.then_some((member, usual.median)));
            }
        }
    }

    fn suspects(&self) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        for (place, (cohort, norms)) in self.cohorts.iter().zip(&self.norms).enumerate() {
            for &member in &cohort.judged {
                let (who, account) = (&self.members[member], &self.accounts[member]);
                let bar = norms.bar_for(who, account);
                let raised = norms.raised(account, &bar);
                let blocked = blocked::cause(who, account, norms, cohort.time.total_ns());
                if !raised.is_empty()
                    || blocked.is_some()
                    || bar.is_passed(account.work, &norms.work)
                {
                    suspects.push(Suspect { member, cohort: place, raised, blocked });
                }
            }
        }
        suspects
    }

    /// The members nearest to the median that are not suspect, or failing those any.
    fn references(&self, cohort: usize, suspects: &FxHashSet<usize>) -> Vec<usize> {
        let distance =
            |it: usize| (self.accounts[it].work - self.norms[cohort].work.median).abs() as u64;
        let mut members = self.cohorts[cohort].members.clone();
        if members.iter().any(|it| !suspects.contains(it)) {
            members.retain(|it| !suspects.contains(it));
        }
        members.sort_by_key(|it| distance(*it));
        members.truncate(REFERENCES);
        members
    }

    fn outliers(&self, source: &impl Source) -> Result<Vec<Outlier>> {
        let mut suspects = self.suspects();
        let suspected = FxHashSet::from_iter(suspects.iter().map(|it| it.member));
        let references =
            Vec::from_iter((0..self.cohorts.len()).map(|it| self.references(it, &suspected)));
        let mut found = Vec::from_iter(self.cohorts.iter().map(|_| Vec::new()));
        for some in suspects.chunks_mut(SUSPECTS_AT_ONCE) {
            let (mut times, mut watched) = (vec![None; self.members.len()], FxHashSet::default());
            for it in &*some {
                for member in references[it.cohort].iter().chain([&it.member]) {
                    times[*member] = Some(&self.cohorts[it.cohort].time);
                }
                watched.extend(
                    it.raised.iter().copied().chain(it.blocked.as_ref().and_then(|it| it.function)),
                );
            }
            let details = detail::read(source, self.members, &times, self.functions, &watched)?;
            let mut means = FxHashMap::default();
            for suspect in some {
                let others = references[suspect.cohort].iter().filter(|it| **it != suspect.member);
                let usual = means.entry(Vec::from_iter(others)).or_insert_with_key(|others| {
                    Detail::mean_of(&Vec::from_iter(others.iter().map(|it| &details[**it])))
                });
                let outliers = self.explain(suspect, [&details[suspect.member], usual]);
                found[suspect.cohort].push((suspect.member, outliers));
            }
        }
        Ok(found
            .into_iter()
            .enumerate()
            .flat_map(|(cohort, it)| self.without_symptoms(cohort, it))
            .collect())
    }

    fn explain(&self, suspect: &mut Suspect, details: [&Detail; 2]) -> Vec<Outlier> {
        let (norms, [own, usual]) = (&self.norms[suspect.cohort], details);
        let bar = norms.bar_for(&self.members[suspect.member], &self.accounts[suspect.member]);
        let mut causes = Case::new(self.functions, (norms, bar), &suspect.raised, details).causes();
        let work: f64 = causes.iter().map(|it| it.ns - it.baseline.median).sum();
        // One that works for longer is also descheduled for longer, and so are its idle threads.
        if let Some(mut cause) =
            suspect.blocked.take().filter(|it| it.ns - it.baseline.median > 4.0 * work)
        {
            let at_site =
                own.blocked.iter().filter(|it| self.functions.site(*it.0) == cause.function);
            cause.stacks = at_site
                .map(|(stack, ns)| (*stack, ns - usual.blocked.get(stack).unwrap_or(&0.0)))
                .collect();
            causes.push(cause);
        }
        causes.into_iter().map(|cause| self.outlier(suspect, cause, details)).collect()
    }

    fn outlier(&self, suspect: &Suspect, cause: Cause, [own, usual]: [&Detail; 2]) -> Outlier {
        let (event, excess) = match cause.track {
            Track::Cpu => (None, usual.beyond(own, Track::Cpu)),
            Track::Blocked | Track::BlockedAt(_) => (Some(OFF_CPU), own.beyond(usual, cause.track)),
            Track::Queued => (Some(RUN_QUEUE), own.beyond(usual, cause.track)),
            Track::Work | Track::Under(_) => (Some(CPU_CLOCK), own.beyond(usual, cause.track)),
        };
        let (span, throughout) = Steps::through(&self.cohorts[suspect.cohort].time).locate(&excess);
        let excess_ns = cause.ns - cause.baseline.median;
        let [ci_low_ns, ci_high_ns] = cause.baseline.interval(cause.ns).map(|ns| ns as i64);
        let (member_ns, median_ns) =
            if event.is_some() { (cause.ns, cause.baseline.median) } else { (excess_ns, 0.0) };
        let (callers, leaf) = self.surroundings(&cause);
        let waiting = self.norms[suspect.cohort].waiting.median
            - self.accounts[suspect.member].waiting_for_others();
        Outlier {
            who: self.members[suspect.member].who.clone(),
            kind: cause.kind,
            function: cause.function.map(|it| self.functions.title(it)),
            module: cause.function.map(|it| self.functions.get(it).module.clone()),
            excess_ns: member_ns as i64 - median_ns as i64,
            ci_low_ns,
            ci_high_ns,
            member_ns: member_ns as i64,
            median_ns: median_ns as i64,
            event,
            start_ns: span.start,
            end_ns: span.end,
            throughout,
            callers: callers
                .iter()
                .take(MOST_CALLERS)
                .map(|it| self.functions.title(*it))
                .collect(),
            leaf: leaf.map(|it| self.functions.title(it)),
            others_wait_ns: waiting.max(0.0) as i64,
            sentence: String::new(),
            excess_by_time: excess.0,
        }
    }

    /// The function's callers, and the innermost function of most of the excess if that is another.
    fn surroundings(&self, cause: &Cause) -> (&[u32], Option<u32>) {
        let Some(function) = cause.function else { return (&[], None) };
        let under = cause.stacks.iter().filter_map(|(stack, ns)| {
            let all = self.functions.of(*stack);
            Some((all.split_at(all.iter().position(|it| *it == function)?), *ns))
        });
        let mut leaves = FxHashMap::<_, f64>::default();
        for ((callees, _), ns) in under.clone() {
            // Every wait ends in the scheduler, so what the program called says more.
            let leaf = if cause.kind == Kind::Blocked { callees.last() } else { callees.first() };
            *leaves.entry(leaf.copied()).or_default() += ns;
        }
        let half = leaves.values().sum::<f64>() / 2.0;
        let leaf = leaves.into_iter().filter(|it| it.1 > half).max_by(|a, b| a.1.total_cmp(&b.1));
        let callers =
            under.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(&[][..], |((_, outer), _)| &outer[1..]);
        // What starts every program and thread tells nothing.
        let outermost = callers.iter().rposition(|it| self.functions.get(*it).is_own);
        (outermost.map_or(callers, |last| &callers[..=last]), leaf.and_then(|it| it.0))
    }

    /// Where half of a cohort has a cause, the rest differ from it too: they block while they wait
    /// for it, or have the time for usual work that it lacks.
    fn without_symptoms(&self, cohort: usize, found: Vec<(usize, Vec<Outlier>)>) -> Vec<Outlier> {
        let are_half = |is_cause: fn(Kind) -> bool| {
            let with_cause = found.iter().filter(|it| it.1.iter().any(|it| is_cause(it.kind)));
            with_cause.count() * 2 >= self.cohorts[cohort].members.len()
        };
        let (half_work_more, half_run_extras) =
            (are_half(|it| it != Kind::Blocked), are_half(|it| it == Kind::Extra));
        let keep = |(member, mut own): (usize, Vec<Outlier>)| {
            let has = |kinds: &[Kind]| own.iter().any(|it| kinds.contains(&it.kind));
            let (works_more, runs_extras) =
                (has(&[Kind::Extra, Kind::More, Kind::Slower]), has(&[Kind::Extra]));
            let more_in_all = self.accounts[member].work - self.norms[cohort].work.median;
            own.retain(|it| match it.kind {
                Kind::Blocked => works_more || !half_work_more,
                Kind::More => {
                    runs_extras || !half_run_extras || more_in_all > it.excess_ns as f64 / 2.0
                }
                _ => true,
            });
            own
        };
        found.into_iter().flat_map(keep).collect()
    }
}
