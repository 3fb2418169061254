//! The drain's part: meets each program that loads the library, and empties the arenas.

mod search;
mod source;
mod tap;

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use fleetprof_markers::CHUNKS;
use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;

pub use source::{Source, TOO_MANY_NAMES};
pub use tap::{Harvest, Tap};

use super::{Invitation, is_library};
use crate::perf::{Change, Record};
use search::{Answer, RETRY_EVERY, Request, Search};

/// Arenas are emptied often enough to find them an eighth full, within these bounds.
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_millis(100);

/// Samples pile up while they wait for a search, and `/proc` can block for any time.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);
const OVERDUE: &str = "a process's /proc did not answer for 5 s, so its ITT calls may have been \
                       ignored for a time; check it for a hung file system";

pub struct Taps {
    invitation: Option<Invitation>,
    requests: mpsc::Sender<Request>,
    answers: mpsc::Receiver<(Request, Answer)>,
    /// The `since` of each request that has no answer yet.
    unanswered: Vec<NodeTime>,
    taps: Vec<Tap>,
    harvest: Harvest,
    rest: Duration,
    emptied_at: NodeTime,
    pub has_met_any: bool,
    pub warnings: Vec<String>,
}

impl Taps {
    /// Those `running` are watched by the time this returns. `wake` is called at each answer.
    pub fn new(
        invitation: Option<Invitation>,
        running: &[Pid],
        wake: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let ((requests, asked), (replies, answers)) = (mpsc::channel(), mpsc::channel());
        let mut search = Search::with_ticket(invitation.as_ref().map_or(0, |it| it.ticket));
        let mut this = Self {
            invitation,
            requests,
            answers,
            unanswered: Vec::new(),
            taps: Vec::new(),
            harvest: Harvest::default(),
            rest: SHORTEST_REST,
            emptied_at: node_now(),
            has_met_any: false,
            warnings: Vec::new(),
        };
        for request in running.iter().map(|pid| about_running(*pid)) {
            search.answer(request).into_iter().for_each(|answer| this.take(request, answer));
        }
        // Reading `/proc` can wait for a process's own locks, which the drain must never do.
        thread::Builder::new().name("greeter".into()).spawn(move || {
            let mut waiting: Vec<Request> = Vec::new();
            loop {
                let patience = if waiting.is_empty() { Duration::MAX } else { RETRY_EVERY };
                match asked.recv_timeout(patience) {
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                    first => waiting.extend(first.into_iter().chain(asked.try_iter())),
                }
                waiting.retain(|request| {
                    let answer = search.answer(*request);
                    answer.map(|answer| replies.send((*request, answer)).map(|()| wake())).is_none()
                });
            }
        })?;
        Ok(this)
    }

    /// Looks for the arenas of those that `records` show loading the library, and of those `running`.
    pub fn look_for(&mut self, records: &[Record], running: impl Iterator<Item = Pid>) {
        let loading = records.iter().filter(|record| {
            matches!(&record.change, Change::Mapped(it) if is_library(&it.path) && record.pid.0 > 0)
        });
        let loading = loading.map(|&Record { time, pid, tid, .. }| Request {
            pid,
            through: tid,
            since: time,
            loading_at: Some(node_now()),
        });
        for request in loading.chain(running.map(about_running)) {
            self.unanswered.extend(self.requests.send(request).ok().map(|()| request.since));
        }
    }

    /// Samples from here on must wait, since calls that bear on them may still turn up.
    pub fn awaited_since(&mut self) -> Option<NodeTime> {
        let overdue = self.unanswered.extract_if(.., |since| *since + LONGEST_SEARCH < node_now());
        self.warnings.extend(overdue.last().map(|_| OVERDUE.into()));
        self.unanswered.iter().copied().min()
    }

    pub fn take_answers(&mut self) {
        while let Ok((request, answer)) = self.answers.try_recv() {
            self.take(request, answer);
        }
    }

    /// For the last round, so that a program whose calls went unread is at least named.
    pub fn wait_for_answers(&mut self) {
        let deadline = node_now() + LONGEST_REST;
        while !self.unanswered.is_empty()
            && let Ok((request, answer)) = self.answers.recv_timeout(deadline.since(node_now()))
        {
            self.take(request, answer);
        }
    }

    fn take(&mut self, request: Request, answer: Answer) {
        if let Some(place) = self.unanswered.iter().position(|since| *since == request.since) {
            self.unanswered.swap_remove(place);
        }
        let found = match answer {
            Ok(Some(found)) => found,
            Ok(None) => return,
            Err(warning) => return self.warnings.push(warning),
        };
        let place = self.taps.iter().position(|tap| tap.source.id == found.source.id);
        let place = place.unwrap_or_else(|| {
            let ticket = self.invitation.as_ref().map_or(0, |it| it.ticket);
            self.taps.push(Tap::open(found.source.clone(), ticket, request.since));
            self.taps.len() - 1
        });
        self.harvest.news.extend(self.taps[place].join(request, &found));
        (self.has_met_any, self.rest) = (true, SHORTEST_REST);
    }

    /// Lets the programs go on. Call once the events are as they should be.
    pub fn greet(&self) {
        self.taps.iter().for_each(Tap::greet);
    }

    /// Calls that would take more than `room` bytes are counted as lost.
    pub fn empty(&mut self, room: usize) -> Harvest {
        // The pipeline holds an arena for as long as any process of the target has it.
        self.taps.extract_if(.., |tap| Arc::strong_count(&tap.source) == 1).for_each(Tap::close);
        let fullest = self.taps.iter_mut().map(|tap| tap.empty(room, &mut self.harvest)).max();
        let now = node_now();
        let elapsed = now.since(std::mem::replace(&mut self.emptied_at, now));
        let ideal = elapsed * (CHUNKS / 8) as u32 / fullest.unwrap_or(0).max(1) as u32;
        self.rest = ideal.min(self.rest * 2).clamp(SHORTEST_REST, LONGEST_REST);
        std::mem::take(&mut self.harvest)
    }

    /// How long the arenas can be left.
    pub fn rest(&self) -> Option<Duration> {
        (!self.taps.is_empty()).then_some(self.rest)
    }
}

impl Drop for Taps {
    fn drop(&mut self) {
        self.invitation = None;
        self.take_answers();
        self.taps.drain(..).for_each(Tap::close);
    }
}

fn about_running(pid: Pid) -> Request {
    Request { pid, through: Tid(pid.0), since: node_now(), loading_at: None }
}
