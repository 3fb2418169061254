//! Chooses the thread that says what a member does. That is its main thread, unless that one only
//! waits for another thread or process, such as a data loader.

use std::cmp::Reverse;

use itertools::Itertools;

use super::activity::{Activity, ThreadActivity};
use super::sites::Site;

/// How sure it is that a member will not go on by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// A timeout or another of its threads may let it go on.
    Unsure,
    /// It may be idle by design, unless other members wait for it.
    IfAwaited,
    Sure,
}

pub struct Lead<'m, 't> {
    pub thread: &'m ThreadActivity<'t>,
    pub activity: Activity,
    /// The threads of a deadlock, each waiting for the next.
    pub cycle: Vec<&'m ThreadActivity<'t>>,
    /// The member's main thread, if that is another one and is in the program's code.
    pub main: Option<&'m ThreadActivity<'t>>,
    /// Its other threads that wait for a lock, whose holder is not known.
    pub also_locked: Vec<&'m ThreadActivity<'t>>,
    pub certainty: Certainty,
}

/// The threads of one member on one node, in order of process with each main thread first.
pub struct MemberThreads<'m, 't>(pub &'m [ThreadActivity<'t>]);

type Thread<'m, 't> = &'m ThreadActivity<'t>;

impl<'m, 't> MemberThreads<'m, 't> {
    pub fn lead(&self) -> Option<Lead<'m, 't>> {
        let cycle = self.deadlock();
        if let Some(&thread) = cycle.first() {
            return Some(Lead {
                thread,
                activity: Activity::Deadlocked,
                cycle,
                main: None,
                also_locked: Vec::new(),
                certainty: Certainty::Sure,
            });
        }
        let roots = self.main_threads().filter(|main| self.parent_of(main).is_none());
        let (main, thread) =
            roots.map(|main| (main, self.lead_under(main))).min_by_key(|pair| rank(pair.1))?;
        let certainty = self.certainty(main, thread);
        // Where a shell waits for the program, or a launcher for its thread, says nothing.

        let main =
            Some(main).filter(|main| main.thread.tid != thread.thread.tid && main.has_line());
        let is_also_locked = |one: &Thread| {
            [one.activity, thread.activity] == [Activity::Locked; 2]
                && one.has_own_frame()
                && one.thread.tid != thread.thread.tid
        };
        let also_locked = self.0.iter().filter(is_also_locked).collect();
        Some(Lead { thread, activity: thread.activity, cycle, main, also_locked, certainty })
    }

    /// The threads of each worker, if one process has started several that use a parallel runtime,
    /// as PyTorch's `spawn` does. No variable gives their ranks.
    pub fn workers(&self) -> Vec<Vec<Thread<'m, 't>>> {
        let is_in_runtime = |one: &Thread| one.site_is(|site| site.runtime.is_some());
        let users = self.0.iter().filter(is_in_runtime).map(|one| one.thread.pid).dedup();
        let by_parent = users
            .filter_map(|pid| {
                let main = self.find(pid)?;
                Some((self.parent_of(main)?, main))
            })
            .into_group_map();
        let workers = by_parent.into_iter().max_by_key(|(parent, all)| (all.len(), *parent));
        let Some((parent, users)) = workers else { return Vec::new() };
        // One that has not come to the runtime yet runs the same source file.
        let file = |one: Thread<'m, 't>| one.site.as_ref()?.caller?.file.as_ref();
        let is_worker = |main: &Thread<'m, 't>| {
            self.parent_of(main) == Some(parent)
                && users.iter().any(|user| {
                    user.thread.pid == main.thread.pid
                        || (file(user).is_some() && file(user) == file(main))
                })
        };
        let workers =
            Vec::from_iter(self.main_threads().filter(is_worker).map(|main| self.family(main)));
        if workers.len() > 1 { workers } else { Vec::new() }
    }

    fn main_threads(&self) -> impl Iterator<Item = Thread<'m, 't>> + use<'m, 't> {
        self.0.chunk_by(|one, next| one.thread.pid == next.thread.pid).map(|threads| &threads[0])
    }

    fn find(&self, tid: i64) -> Option<Thread<'m, 't>> {
        self.0.iter().find(|one| one.thread.tid == tid)
    }

    /// A recording knows the parent only of a process that has waited long. Older ones come first.
    fn parent_of(&self, main: Thread<'m, 't>) -> Option<i64> {
        let parent =
            main.thread.row.as_ref().map_or(Some(self.0[0].thread.pid), |row| row.parent_pid);
        parent.filter(|pid| {
            *pid != main.thread.pid
                && self.0.binary_search_by_key(pid, |one| one.thread.pid).is_ok()
        })
    }

    fn awaited_by(&self, one: Thread<'m, 't>) -> Option<Thread<'m, 't>> {
        self.find(one.thread.row.as_ref().filter(|_| one.is_held())?.awaited_tid?)
    }

    /// The thread, and those that it waits for in turn.
    fn chain(&self, start: Thread<'m, 't>) -> impl Iterator<Item = Thread<'m, 't>> {
        std::iter::successors(Some(start), |one| self.awaited_by(one)).take(self.0.len() + 1)
    }

    fn deadlock(&self) -> Vec<Thread<'m, 't>> {
        let cycle = |start: Thread<'m, 't>| {
            let length =
                self.chain(start).skip(1).position(|one| one.thread.tid == start.thread.tid)?;
            Some(self.chain(start).take(length + 1).collect())
        };
        self.0.iter().find_map(cycle).unwrap_or_default()
    }

    /// The threads of a process and of all its descendants.
    fn family(&self, main: Thread<'m, 't>) -> Vec<Thread<'m, 't>> {
        let (mut pids, mut next) = (vec![main.thread.pid], 0);
        while let Some(&parent) = pids.get(next) {
            let children =
                self.main_threads().filter(|child| self.parent_of(child) == Some(parent));
            let new = Vec::from_iter(
                children.map(|child| child.thread.pid).filter(|pid| !pids.contains(pid)),
            );
            (pids, next) = ([pids, new].concat(), next + 1);
        }
        self.0.iter().filter(|one| pids.contains(&one.thread.pid)).collect()
    }

    fn lead_under(&self, main: Thread<'m, 't>) -> Thread<'m, 't> {
        use Activity::*;
        let own = self.chain(main).last().unwrap_or(main);
        if matches!(own.activity, Waiting | Working | Stopped) {
            return own;
        }

        let family = self.family(main);
        if own.site_is(Site::awaits_data_loader) {
            let workers = family.iter().copied().filter(|one| one.site_is(Site::is_fetching));
            if let Some(worker) = workers.min_by_key(|one| rank(one)) {
                return worker;
            }
        }
        let delegates = own.is_on_pipe()
            || matches!(own.activity, Locked | Idle | Unknown)
            || !own.has_own_frame();
        let counts = |other: &Thread<'m, 't>| match other.activity {
            Waiting => true,
            Working if other.is_busy => {
                delegates || own.activity == Sleeping || other.has_own_frame()
            }
            Stopped | Uninterruptible => delegates,
            // A heartbeat is an endless loop too.
            Looping => delegates && (other.is_busy || other.thread.is_main()),
            Sleeping if own.is_held() && !other.is_held() && !other.thread.is_main() => false,
            _ => delegates && other.has_own_frame(),
        };
        let others = family.into_iter().filter(counts);
        let only_if_better =
            |one: &Thread<'m, 't>| (one.activity, one.is_on_pipe(), !one.has_own_frame());
        let best = others.min_by_key(|other| rank(other));
        // A wrapper that waits for its child says less than anything in that child.
        let is_wrapper = own.thread.call() == Some("wait");
        best.filter(|best| is_wrapper || only_if_better(best) < only_if_better(&own)).unwrap_or(own)
    }

    fn certainty(&self, main: Thread<'m, 't>, lead: Thread<'m, 't>) -> Certainty {
        use Activity::*;
        let awaits_child = main.is_on_pipe() || main.thread.call() == Some("wait");
        // A library's threads may work for the program, as in a download.
        let is_library_at_work = |one: &ThreadActivity| {
            one.activity == Working
                && one.site_is(|site| site.caller.is_some() && site.runtime.is_none())
        };
        let may_matter = |one: &ThreadActivity| {
            one.has_own_frame() || is_library_at_work(one) || (awaits_child && one.thread.is_main())
        };
        let mut others =
            self.0.iter().filter(|one| one.thread.tid != lead.thread.tid && may_matter(one));
        if lead.activity == Waiting {
            return if others.any(|one| one.activity == Working && one.is_busy) {
                Certainty::Unsure
            } else {
                Certainty::IfAwaited
            };
        }
        // A data loader's timeout only makes it check that its workers are alive.
        let is_in_loader = |one: Thread| one.site_is(Site::awaits_data_loader);
        let may_be_woken =
            others.any(|one| !one.is_held() && one.activity != Looping && !is_in_loader(one));
        let is_on_path = lead
            .thread
            .file()
            .is_some_and(|file| file.starts_with('/') && !file.starts_with("/dev/"));
        // The `java` launcher's first thread only joins the one that runs `main`.
        let is_main = self.chain(main).any(|one| one.thread.tid == lead.thread.tid);
        let is_on_futex = |one: &ThreadActivity| {
            one.is_held() && matches!(one.thread.call(), Some("futex" | "mutex" | "join"))
        };
        match lead.activity {
            Stopped | Uninterruptible => Certainty::Sure,
            Looping if lead.loop_kind() == Some("endless") && lead.is_busy => Certainty::Sure,
            Looping if lead.loop_kind() == Some("endless") => Certainty::IfAwaited,
            Blocked if lead.is_held() && is_on_path && (is_main || !may_be_woken) => {
                Certainty::Sure
            }
            Blocked | Sleeping if lead.is_held() && is_main && !lead.is_on_pipe() => {
                Certainty::IfAwaited
            }
            _ if may_be_woken => Certainty::Unsure,
            _ if self.0.iter().filter(|one| one.thread.pid == lead.thread.pid).all(is_on_futex)
                && lead.activity == Locked =>
            {
                Certainty::Sure
            }
            Looping => Certainty::IfAwaited,
            _ if lead.is_held() => Certainty::IfAwaited,
            _ => Certainty::Unsure,
        }
    }
}

/// Orders candidates, the most telling first.
fn rank(one: &ThreadActivity) -> impl Ord + use<> {
    let is_interpreted =
        one.site.as_ref().and_then(|site| site.caller).is_some_and(|frame| frame.runtime.is_some());
    let is_wrapper = one.thread.call() == Some("wait");
    // A tool such as `tee` only waits for the program.
    let is_filter = one.activity == Activity::Blocked && one.is_on_pipe() && !one.has_line();
    (
        if is_filter { Activity::Idle } else { one.activity },
        is_wrapper,
        one.is_on_pipe(),
        Reverse((one.has_own_frame(), is_interpreted, one.is_busy)),
    )
}
