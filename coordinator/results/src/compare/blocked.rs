//! Finds a member that is off its CPU when the others are not. It has no hot function to show for it.

use super::Kind;
use super::detail::Track;
use super::explain::Cause;
use super::ledger::Account;
use super::members::Member;
use super::screen::Norms;
use super::statistics::Baseline;
use super::waiting::Runtime;

/// Being descheduled for less than this share of the time is what any busy machine does.
const LEAST_SHARE: f64 = 0.1;

/// Blocked time follows a process's lifetime and its number of threads, so it must be this many times
/// the median, unless the others are seen to wait.
const LEAST_RATIO: f64 = 2.0;

/// Its `stacks` are left empty.
pub fn cause(member: &Member, account: &Account, norms: &Norms, compared_ns: i64) -> Option<Cause> {
    let cause = |function, ns, baseline, track| Cause {
        kind: Kind::Blocked,
        function,
        ns,
        baseline,
        track,
        stacks: Vec::new(),
    };
    let excess = |it: &Cause| it.ns - it.baseline.median;
    let at_site = |(site, baseline): (&u32, &Baseline)| {
        Some(cause(Some(*site), *account.sites.get(site)?, *baseline, Track::BlockedAt(*site)))
    };
    let site =
        norms.sites.iter().filter_map(at_site).max_by(|a, b| excess(a).total_cmp(&excess(b)));
    let blocked = cause(None, account.blocked, norms.blocked, Track::Blocked);
    let queued = cause(None, account.queued, norms.queued, Track::Queued);

    let Some(missing) = missing_cpu(member, account, norms) else {
        let yielded = yielded_for(member, account, norms);
        let is_plain = |it: &Cause| {
            let stands_alone = norms.bar.is_passed(it.ns, &it.baseline.with_most_spread())
                && it.ns >= LEAST_RATIO * it.baseline.median;
            let is_waited_for = it.baseline.score(it.ns) >= norms.bar.threshold
                && yielded.is_some_and(|ns| ns >= excess(it) / 2.0);
            (stands_alone || is_waited_for) && excess(it) >= LEAST_SHARE * compared_ns as f64
        };
        return site.into_iter().chain([blocked]).find(is_plain);
    };
    let explains = |it: &Cause| excess(it) >= missing / 2.0;
    // Without `--collect waits`, only the CPU time that it lacks can be given.
    let inferred = cause(
        None,
        norms.cpu.median,
        norms.cpu.scaled(1.0 - missing / norms.cpu.median),
        Track::Cpu,
    );
    Some(site.into_iter().chain([blocked, queued]).find(explains).unwrap_or(inferred))
}

/// The time for which the others spin in a runtime, while this member neither spins nor works.
fn missing_cpu(member: &Member, account: &Account, norms: &Norms) -> Option<f64> {
    let own = account.waiting_for_others();
    let missing = (norms.waiting.median - own).min(norms.cpu.median - account.cpu());
    let is_plain = !member.was_gated
        && own <= norms.waiting.median / 2.0
        && missing >= norms.bar.least_ns.max(LEAST_SHARE * norms.cpu.median)
        && norms.waiting.score(own).max(norms.cpu.score(account.cpu())) <= -norms.bar.threshold;
    is_plain.then_some(missing)
}

/// The time for which the others stay ready to run as they wait in a runtime, and this member does not.
fn yielded_for(member: &Member, account: &Account, norms: &Norms) -> Option<f64> {
    let own = account.waiting_for_others();
    // On a crowded node a yielder is hardly ever sampled. But MPI does not sleep as it waits, so
    // there a member that blocks is no waiter.
    let most = match account.waiting.contains_key(&Runtime::Mpi) {
        true => norms.waiting.median + norms.bar.least_ns,
        false => norms.waiting.median / 2.0,
    };
    let is_plain = !member.was_gated
        && own < most
        && norms.ready.score(own + account.queued) <= -norms.bar.threshold;
    is_plain.then_some(norms.ready.median - own - account.queued)
}
