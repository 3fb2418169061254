//! Tests every member of a cohort in every function that could matter.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Options;
use super::cohorts::Cohort;
use super::ledger::Account;
use super::members::Member;
use super::statistics::{Baseline, median, threshold};

/// Fewer could be one page fault from a cold cache.
const LEAST_SAMPLES: f64 = 30.0;

/// Of one core. Without it, an idle fleet's least stir would matter.
const LEAST_SHARE_OF_TIME: f64 = 0.001;

/// Of a function's usual time.
const LEAST_CHANGE: f64 = 0.15;

/// The same for a member with one second of work. A shared or throttled core is slower for tenths of
/// a second at a time, which evens out with the square root of the work.
const LEAST_CHANGE_IN_A_SECOND: f64 = 0.3;

/// One such spell can fall in one function, and add this much to it, or this share if that is less.
const SLOW_SPELL_NS: f64 = 350e6;
const SLOW_SPELL_CHANGE: f64 = 0.75;

/// A member's total, its waiting, its blocked time and its counters are tested too.
const OTHER_TESTS: usize = 8;

/// What an excess must pass to be a finding.
#[derive(Clone, Copy)]
pub struct Bar {
    pub threshold: f64,
    pub least_ns: f64,
    min_change: f64,
    /// How much more than the median a rank may do because it began late.
    allowance: f64,
}

impl Bar {
    pub fn is_passed(&self, value: f64, baseline: &Baseline) -> bool {
        let baseline = baseline.scaled(self.allowance);
        value - baseline.median >= self.least_ns.max(self.min_change * baseline.median)
            && baseline.score(value) >= self.threshold
    }
}

/// What is usual in a cohort.
pub struct Norms {
    pub bar: Bar,
    pub work: Baseline,
    pub functions: FxHashMap<u32, Baseline>,
    /// The median of the others, for a member that waits less than most.
    pub waiting: Baseline,
    pub cpu: Baseline,
    /// Waiting and run-queue time, since a waiter that yields its CPU is mostly in the queue.
    pub ready: Baseline,
    pub blocked: Baseline,
    pub queued: Baseline,
    pub sites: FxHashMap<u32, Baseline>,
    pub has_cut_stacks: bool,
    early_work: f64,
    named_share: f64,
    /// 0 if the least change was given.
    slow_spell_ns: f64,
}

impl Norms {
    pub fn of(
        cohort: &Cohort,
        accounts: &[Account],
        members: &[Member],
        options: &Options,
    ) -> Self {
        let each = || cohort.members.iter().map(|member| &accounts[*member]);
        // The coarsest sampling sets the noise.
        let quantum = each().map(Account::quantum).fold(1.0, f64::max);
        let high =
            |value: &dyn Fn(&Account) -> f64| Baseline::below_highest(each().map(value), quantum);
        let low =
            |value: &dyn Fn(&Account) -> f64| Baseline::above_lowest(each().map(value), quantum);
        let least_ns = (options.min_effect * high(&Account::cpu).median)
            .max(LEAST_SAMPLES * quantum)
            .max(LEAST_SHARE_OF_TIME * cohort.time.total_ns() as f64);

        let functions =
            each().flat_map(|it| &it.functions).filter(|it| f64::from(it.1) >= least_ns);
        let functions = FxHashSet::from_iter(functions.map(|it| it.0));
        let sites = each().flat_map(|it| &it.sites).filter(|it| *it.1 >= least_ns);
        let sites = FxHashSet::from_iter(sites.map(|it| *it.0));
        let tests = members.len() * (functions.len() + sites.len() + OTHER_TESTS);
        let at_site = |site| high(&|it| it.sites.get(&site).copied().unwrap_or(0.0));
        let work = high(&|it| it.work);
        let for_length = LEAST_CHANGE_IN_A_SECOND / (work.median / 1e9).max(0.25).sqrt();
        Self {
            bar: Bar {
                threshold: threshold(tests),
                least_ns,
                min_change: options.min_change.unwrap_or(LEAST_CHANGE.max(for_length)),
                allowance: 1.0,
            },
            work,
            functions: functions.into_iter().map(|f| (f, high(&|it| it.under(f)))).collect(),
            waiting: low(&Account::waiting_for_others),
            cpu: low(&Account::cpu),
            ready: low(&|it| it.waiting_for_others() + it.queued),
            blocked: high(&|it| it.blocked),
            queued: high(&|it| it.queued),
            sites: sites.into_iter().map(|site| (site, at_site(site))).collect(),
            has_cut_stacks: cohort.members.iter().any(|member| members[*member].has_cut_stacks),
            early_work: median(each().map(|it| it.early_work)),
            slow_spell_ns: options.min_change.map_or(SLOW_SPELL_NS, |_| 0.0),
            named_share: high(&Account::named_share).median,
        }
    }

    pub fn bar_for(&self, member: &Member, account: &Account) -> Bar {
        // What the others did before it came, it still has to do.
        let head_start =
            if member.began_with_window { self.early_work - account.early_work } else { 0.0 };
        Bar { allowance: 1.0 + head_start.max(0.0) / self.work.median.max(1.0), ..self.bar }
    }

    /// Whether it has symbols that the others lack, or the reverse, so that no function matches.
    pub fn has_other_names(&self, account: &Account) -> bool {
        let (own, usual) = (account.named_share(), self.named_share);
        let lacks = |own: f64, usual: f64| own < 0.05 && usual > 0.5;
        account.work.min(self.work.median) >= self.bar.least_ns
            && (lacks(own, usual) || lacks(1.0 - own, 1.0 - usual))
    }

    /// The functions in which a member passes the bar.
    pub fn raised(&self, account: &Account, bar: &Bar) -> Vec<u32> {
        if self.has_other_names(account) {
            return Vec::new();
        }
        let is_raised = |(function, ns): &&(u32, f32)| {
            let ns = f64::from(*ns);
            let passes = |usual: &Baseline| {
                ns - usual.median >= self.slow_spell_ns.min(SLOW_SPELL_CHANGE * usual.median)
                    && bar.is_passed(ns, usual)
            };
            ns >= bar.least_ns && self.functions.get(function).is_some_and(passes)
        };
        account.functions.iter().filter(is_raised).map(|it| it.0).collect()
    }
}
