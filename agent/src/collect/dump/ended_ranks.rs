//! Counts the ranks that were started on this node and are gone, as opposed to only not selected.

use fleetprof_core::batch::Pid;
use fleetprof_stacks::{Host, ProcessSummary};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::LiveHost;
use crate::host::proc::{all_stats, is_alive, lineage};
use crate::host::rank::local_size;

/// `None` if the target has no ranks, or their launcher does not say how many it started here.
pub fn ended_ranks(processes: &[ProcessSummary], host: &LiveHost) -> Option<usize> {
    let is_responsive = |pid| !host.unresponsive.borrow().has_process(pid);
    let ranked =
        Vec::from_iter(processes.iter().filter(|one| one.rank.is_some() && is_responsive(one.pid)));
    let size = local_size(ranked.first()?.pid)?;
    let found = ranked.iter().map(|process| process.rank).unique().count();
    if found >= size {
        return Some(0);
    }
    // Each rank is a child of the launcher's process on this node.
    let ranks = FxHashMap::from_iter(ranked.iter().map(|process| (process.pid, process.rank)));
    let is_in_rank = |pid: &Pid| {
        let rank = ranks
            .get(pid)
            .copied()
            .unwrap_or_else(|| host.launcher(*pid)?.rank.map(|rank| rank.number));
        rank == ranked[0].rank
    };
    let launcher = lineage(ranked[0].pid).find(|pid| !is_in_rank(pid))?;
    let children = all_stats()
        .filter(|stat| stat.ppid == launcher.0 && is_alive(stat))
        .map(|stat| Pid(stat.pid));
    let (readable, others): (Vec<_>, Vec<_>) = children.partition(|pid| is_responsive(*pid));
    let alive = FxHashSet::from_iter(
        readable.into_iter().filter_map(|pid| Some(host.launcher(pid)?.rank?.number)),
    );
    Some(size.saturating_sub(found.max(alive.len() + others.len())))
}
