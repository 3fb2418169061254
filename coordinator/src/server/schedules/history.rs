//! What became of a schedule's firings.

use std::collections::VecDeque;

use fleetprof_shared::names::RecordingId;
use fleetprof_shared::time::FleetTime;
use serde::{Deserialize, Serialize};

const MOST_ENTRIES: usize = 200;
const LONGEST_REASON: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Armed, recording, or waiting for its commands to end.
    Running,
    /// It left a result.
    Fired,
    Missed,
    Failed,
}

/// One firing, or a run of them that were missed for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub due_ns: FleetTime,
    pub last_due_ns: FleetTime,
    pub firings: u64,
    pub outcome: Outcome,
    pub recording: Option<RecordingId>,
    pub reason: Option<String>,
}

impl Entry {
    pub fn new(due: FleetTime, outcome: Outcome, reason: Option<String>) -> Self {
        Self { due_ns: due, last_due_ns: due, firings: 1, outcome, recording: None, reason }
    }
}

/// The counts are of all time, though only the newest entries are kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub fired: u64,
    pub missed: u64,
    pub failed: u64,
    pub pruned: u64,
    /// The firing that is under way. There is never more than one.
    pub current: Option<Entry>,
    entries: VecDeque<Entry>,
}

impl History {
    pub fn add(&mut self, mut entry: Entry) {
        *match entry.outcome {
            Outcome::Running => return self.current = Some(entry),
            Outcome::Fired => &mut self.fired,
            Outcome::Missed => &mut self.missed,
            Outcome::Failed => &mut self.failed,
        } += entry.firings;
        if let Some(reason) = &mut entry.reason {
            reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
        }
        let follows_current =
            |last: &Entry| self.current.as_ref().is_none_or(|current| current.due_ns < last.due_ns);
        let place = self.place_of(&entry);
        match place.checked_sub(1).map(|last| &mut self.entries[last]) {
            Some(last)
                if (last.outcome, &last.reason) == (entry.outcome, &entry.reason)
                    && (&last.recording, &entry.recording) == (&None, &None)
                    && follows_current(last) =>
            {
                (last.last_due_ns, last.firings) = (entry.last_due_ns, last.firings + entry.firings)
            }
            _ => self.entries.insert(place, entry),
        }
        if self.entries.len() > MOST_ENTRIES {
            self.entries.pop_front();
        }
    }

    /// Settles the firing that is under way.
    pub fn conclude(&mut self, outcome: Outcome, reason: Option<String>, has_recording: bool) {
        if let Some(current) = self.current.take() {
            let recording = current.recording.filter(|_| has_recording);
            self.add(Entry { recording, ..Entry::new(current.due_ns, outcome, reason) });
        }
    }

    /// Oldest first.
    pub fn entries(&self) -> Vec<Entry> {
        let mut all = Vec::from(self.entries.clone());
        if let Some(current) = &self.current {
            all.insert(self.place_of(current), current.clone());
        }
        all
    }

    /// A recording's outcome is known only after the misses that it caused.
    fn place_of(&self, entry: &Entry) -> usize {
        let is_its_doing = |later: &&Entry| {
            entry.recording.is_some() && later.recording.is_none() && later.due_ns > entry.due_ns
        };
        self.entries.len() - self.entries.iter().rev().take_while(is_its_doing).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn miss(due: i64, reason: &str) -> Entry {
        Entry::new(FleetTime(due), Outcome::Missed, Some(reason.into()))
    }

    #[test]
    fn misses_merge_but_never_across_a_recording() {
        let mut history = History::default();
        history.add(miss(1, "busy"));
        let recording = Some("r".parse().unwrap());
        history.add(Entry { recording, ..Entry::new(FleetTime(2), Outcome::Running, None) });
        (3..6).for_each(|due| history.add(miss(due, "busy")));
        let rows = |history: &History| -> Vec<_> {
            history.entries().iter().map(|it| (it.due_ns.0, it.firings, it.outcome)).collect()
        };
        let around = |outcome| [(1, 1, Outcome::Missed), (2, 1, outcome), (3, 3, Outcome::Missed)];
        assert_eq!(rows(&history), around(Outcome::Running));
        history.conclude(Outcome::Fired, None, true);
        assert_eq!(rows(&history), around(Outcome::Fired));
        assert_eq!((history.fired, history.missed), (1, 4));
    }

    #[test]
    fn the_size_is_bounded_and_the_counts_are_not() {
        let mut history = History::default();
        (0..1000).for_each(|due| history.add(miss(due, &format!("{due}{}", "é".repeat(2000)))));
        let entries = history.entries();
        assert_eq!((entries.len(), entries[0].due_ns.0, history.missed), (200, 800, 1000));
        assert!(entries.iter().all(|it| it.reason.as_ref().unwrap().len() <= LONGEST_REASON));
    }
}
