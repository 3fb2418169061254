//! Decides what one thread did over the watched time.

use std::rc::Rc;

use itertools::Itertools;
use serde::Serialize;

use super::sites::{Site, Sites};
use super::threads::WatchedThread;
use crate::detect::stack_traits::BlockReason;

/// A wait that may last this long is as good as one without a timeout.
const LONG_TIMEOUT_NS: i64 = 300_000_000_000;

/// A thread is busy if it runs for this share of the time. One that hardly blocks is busy too.
const BUSY_SHARE: f64 = 0.1;

/// A thread stays at a site if it has this share of its time there. A loop that polls needs less.
const STAYING_SHARE: f64 = 0.99;
const POLLING_SHARE: f64 = 0.8;

/// What a thread or a member does. Of a member's threads, the earliest here says the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Deadlocked,
    /// In a call of a parallel runtime, for other members.
    Waiting,
    Working,
    Stopped,
    Uninterruptible,
    Looping,
    /// On a file or a pipe.
    Blocked,
    Locked,
    Sleeping,
    /// Waiting for another thread or process, or for a socket.
    Idle,
    /// Its stack could not be read.
    Unknown,
    Ended,
    /// Its node does not answer.
    Unreachable,
}

#[derive(Clone)]
pub struct ThreadActivity<'t> {
    pub thread: &'t WatchedThread,
    pub activity: Activity,
    /// Where it spent the most time.
    pub site: Option<Rc<Site<'t>>>,
    pub is_busy: bool,
    /// It was blocked all the time, and never woke.
    pub is_still: bool,
}

impl<'t> ThreadActivity<'t> {
    pub fn new(thread: &'t WatchedThread, sites: &Sites<'t>) -> Self {
        let WatchedThread { running_ns, queued_ns, blocked_ns, .. } = *thread;
        let least_ns =
            BUSY_SHARE * running_ns.saturating_add(queued_ns).saturating_add(blocked_ns) as f64;
        let is_busy = running_ns as f64 >= least_ns || (blocked_ns as f64) < least_ns;
        let is_still =
            thread.row.as_ref().is_some_and(|row| row.wakeups == 0 && !"RX".contains(&*row.state))
                && !is_busy;
        let (site, stays) = main_site(thread, sites).unzip();
        let mut this = Self { thread, activity: Activity::Unknown, site, is_busy, is_still };
        this.activity = this.classify(stays == Some(true));
        this
    }

    fn state(&self) -> Option<&str> {
        self.thread.row.as_ref().map(|row| &*row.state)
    }

    pub fn has_own_frame(&self) -> bool {
        self.site.as_ref().is_some_and(|site| site.has_own_frame)
    }

    pub fn site_is(&self, test: impl FnOnce(&Site<'t>) -> bool) -> bool {
        self.site.as_deref().is_some_and(test)
    }

    /// Whether the program's innermost frame has a line, which a shell's or a tool's has not.
    pub fn has_line(&self) -> bool {
        self.site_is(|site| site.caller.is_some_and(|caller| caller.line.is_some()))
    }

    /// The other end may be a child's, so this may be a wait for that child.
    pub fn is_on_pipe(&self) -> bool {
        self.thread.file().is_some_and(|file| file.starts_with("pipe:"))
    }

    pub fn timeout_ns(&self) -> Option<i64> {
        self.thread.row.as_ref()?.timeout_ns
    }

    /// Whether it stayed in one wait, which will not soon end by itself.
    pub fn is_held(&self) -> bool {
        self.is_still
            && self.thread.call().is_some()
            && self.timeout_ns().is_none_or(|ns| ns >= LONG_TIMEOUT_NS)
    }

    pub fn loop_kind(&self) -> Option<&str> {
        self.thread.row.as_ref()?.loop_kind.as_deref()
    }

    pub fn is_copying(&self) -> bool {
        self.is_busy && (self.loop_kind() == Some("sweep") || self.site_is(Site::is_copying))
    }

    fn classify(&self, stays: bool) -> Activity {
        let Some(site) = &self.site else { return Activity::Unknown };
        let copies = self.is_copying();
        let is_on_file = self.thread.file().is_some_and(|file| file.starts_with('/'));
        // A call without a timeout has returned if its thread woke.
        let has_returned = !self.is_busy
            && !self.is_still
            && self.thread.call().is_some()
            && self.timeout_ns().is_none();
        match self.state() {
            Some("T" | "t") => Activity::Stopped,
            None if site.reason == BlockReason::Stopped && stays => Activity::Stopped,
            Some("X") => Activity::Working,
            Some("D") if self.is_still => Activity::Uninterruptible,
            _ if !site.has_user_frames() => Activity::Unknown,
            // The runtime's own threads spin or sleep, whatever the job does.
            _ if site.runtime.is_some() && !site.has_own_frame && !self.thread.is_main() => {
                Activity::Idle
            }
            _ if site.runtime.is_some() && self.is_still && is_on_file => Activity::Blocked,
            _ if site.runtime.is_some() => {
                match stays && !has_returned && !copies && (self.is_still || !site.is_parallel_io) {
                    true => Activity::Waiting,
                    false => Activity::Working,
                }
            }
            _ if site.waits_for_own_threads && stays => Activity::Idle,
            _ if self.loop_kind().is_some_and(|kind| kind != "sweep") => Activity::Looping,
            _ if self.is_busy || has_returned || (!self.is_still && !stays) => Activity::Working,
            _ => self.kind_of_wait(site.reason),
        }
    }

    fn kind_of_wait(&self, reason: BlockReason) -> Activity {
        let is_on_socket = self.thread.file().is_some_and(|file| file.starts_with("socket:"));
        match (self.thread.call(), reason) {
            (Some("read" | "write" | "open" | "stat" | "sync" | "lock" | "ioctl"), _)
                if !is_on_socket =>
            {
                Activity::Blocked
            }
            (Some("sleep" | "pause"), _) | (None, BlockReason::Sleep) => Activity::Sleeping,
            (Some("mutex"), _) | (Some("futex") | None, BlockReason::Lock) => Activity::Locked,
            // Without a row, it has been woken since, and a read or a write has then returned.
            (None, BlockReason::File | BlockReason::PageFault) if !self.is_still => {
                Activity::Working
            }
            (None, BlockReason::File | BlockReason::PageFault) => Activity::Blocked,
            _ => Activity::Idle,
        }
    }
}

/// The site with the most time, in the function with the most, and whether the thread stayed there.
fn main_site<'t>(thread: &WatchedThread, sites: &Sites<'t>) -> Option<(Rc<Site<'t>>, bool)> {
    if let [(stack, _)] = thread.stacks[..] {
        return Some((sites.of(stack), true));
    }
    let mut seen =
        Vec::from_iter(thread.stacks.iter().map(|(stack, ns)| (sites.of(*stack), *ns as f64)));
    // A stack that broke off before the program's frames does not show that the thread moved.
    let quality = |site: &Site| (site.has_own_frame, site.has_user_frames());
    let best = seen.iter().map(|(site, _)| quality(site)).max()?;
    seen.retain(|(site, _)| quality(site) == best);
    let function = |site: &Site<'t>| site.caller.map(|caller| &caller.function);
    let by_function = seen.iter().map(|(site, ns)| (function(site), *ns)).into_grouping_map().sum();
    let by_site = seen.iter().map(|(site, ns)| (site.id, *ns)).into_grouping_map().sum();
    let times = |site: &Site<'t>| [by_function[&function(site)], by_site[&site.id]];
    let (site, _) =
        seen.iter().max_by_key(|(site, ns)| (times(site).map(|ns| ns as i64), *ns as i64))?;
    let [in_function, at_site] = times(site).map(|ns| ns / by_site.values().sum::<f64>());
    let polls = site.is_polling_call() && at_site >= POLLING_SHARE && in_function >= STAYING_SHARE;
    Some((site.clone(), at_site >= STAYING_SHARE || polls))
}
