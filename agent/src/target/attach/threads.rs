//! Opens events on every thread of running processes. An event names one thread, and reaches only
//! what that thread starts later.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use rustc_hash::FxHashSet;

use super::Findings;
use crate::machine::lacks_descriptors;
use crate::perf::{Sources, Subject, is_denial};
use crate::proc::{self, living};
use crate::target::rank_of;

/// A thread born during a pass inherits events only if its parent had them by then, so the next
/// pass opens its own. One that has both is sampled twice, and the pipeline drops the copies.
/// A program that never stops making threads would keep the passes going, hence the limit.
const MOST_PASSES: usize = 5;

/// For a `clone` that was under way when its thread got events, and so inherited none.
const CLONE_TIME: Duration = Duration::from_millis(3);

const COUNTED_TWICE: &str = "threads or children were born during the attach, and may be counted twice; \
                             --cgroup and a launched command have no such race";

/// Returns the processes that now have events. Those that are denied are left out with a warning.
pub fn attach(
    roots: &[Pid],
    follow_children: bool,
    sources: &Mutex<Sources>,
    findings: &mut Findings,
) -> Result<Vec<Pid>, Problem> {
    let (mut tried, mut denied, mut attached) = (FxHashSet::default(), Vec::new(), Vec::new());
    let has_counters = lock(sources).has_counters();
    let elders = if has_counters { with_descendants(roots) } else { Vec::new() };
    for pass in 0..MOST_PASSES {
        // The children of a process that is denied are no business of ours.
        let allowed: Vec<_> =
            roots.iter().copied().filter(|root| pass == 0 || attached.contains(root)).collect();
        let processes =
            if follow_children && pass > 0 { with_descendants(&allowed) } else { allowed };
        let threads_of = |pid: Pid| proc::threads_of(pid).map(move |tid| (pid, tid));
        let mut threads: Vec<_> = processes.into_iter().flat_map(threads_of).collect();
        threads.retain(|(pid, tid)| !denied.contains(pid) && tried.insert(*tid));
        if threads.is_empty() && pass > 0 {
            break;
        }
        // Samples can be told from their copies, but counts cannot.
        if has_counters
            && threads.iter().any(|(pid, _)| attached.contains(pid) || !elders.contains(pid))
        {
            findings.warnings.push(COUNTED_TWICE.into());
        }
        let each = lock(sources).descriptors_each();
        check_descriptors(threads.len(), each)?;
        for (pid, tid) in threads {
            let rank = has_counters.then(|| rank_of(pid).flatten()).flatten();
            match lock(sources).add(Subject::Thread(tid), rank.map(|rank| rank.number)) {
                Ok(()) if !attached.contains(&pid) => attached.push(pid),
                Err(error) if is_denial(&error) && !denied.contains(&pid) => denied.push(pid),
                Err(error) if !is_denial(&error) && !has_exited(&error) => {
                    return Err(Problem::failure(format!("cannot attach to {}: {error}", pid.0)));
                }
                _ => {}
            }
        }
        if pass + 1 < MOST_PASSES {
            std::thread::sleep(CLONE_TIME);
        }
    }
    // A thread that is just exiting can be denied too.
    denied.retain(|pid| !attached.contains(pid));
    if let Some(stat) = denied.iter().find_map(|pid| living(*pid)) {
        let others = match denied.len() - 1 {
            0 => String::new(),
            more => format!(" or {more} more"),
        };
        let message = format!(
            "cannot attach to {} (pid {}){others}, which is another user's or has extra \
             privileges; run as its user or as root",
            stat.comm, stat.pid
        );
        if !roots.iter().any(|root| attached.contains(root)) {
            return Err(Problem::failure(message));
        }
        findings.warnings.push(message);
    }
    findings.has_matched |= !attached.is_empty();
    findings.found.extend(&attached);
    Ok(attached)
}

fn has_exited(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}

pub fn with_descendants(roots: &[Pid]) -> Vec<Pid> {
    let me = std::process::id() as i32;
    let mut others: Vec<_> =
        proc::all().filter(|stat| stat.pid != me && !roots.contains(&Pid(stat.pid))).collect();
    let (mut family, mut next) = (roots.to_vec(), 0);
    while let Some(&parent) = family.get(next) {
        let children = others.extract_if(.., |stat| stat.ppid == parent.0);
        family.extend(children.map(|stat| Pid(stat.pid)));
        next += 1;
    }
    family
}

fn check_descriptors(threads: usize, each: usize) -> Result<(), Problem> {
    match lacks_descriptors(threads * each) {
        Some((needed, limit)) => Err(Problem::failure(format!(
            "attaching to {threads} threads needs {needed} open files, and the limit is {limit}; \
             raise `ulimit -Hn` (LimitNOFILE under systemd), or use --cgroup, which needs only {each}"
        ))),
        None => Ok(()),
    }
}
