//! Spreads independent jobs over all cores.

use std::sync::Mutex;
use std::thread;

use fleetprof_shared::threads::lock;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The results are in the order of the jobs. The calling thread works too.
pub fn map<J: Send, R: Send>(jobs: Vec<J>, work: impl Fn(J) -> R + Sync) -> Vec<R> {
    if jobs.len() <= 1 {
        return jobs.into_iter().map(work).collect();
    }
    let helpers = cores().min(jobs.len()) - 1;
    let (jobs, results) = (Mutex::new(jobs.into_iter().enumerate()), Mutex::new(Vec::new()));
    let next = || lock(&jobs).next();
    let take_turns = || {
        while let Some((place, job)) = next() {
            let result = work(job);
            lock(&results).push((place, result));
        }
    };
    thread::scope(|scope| {
        // A thread that cannot be had only leaves more for the others.
        (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, take_turns)));
        take_turns();
    });
    let mut results = std::mem::take(&mut *lock(&results));
    results.sort_unstable_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}
