//! Each process's rank, container and pod, and since when each rank of a job has been here.

use std::collections::BTreeMap;

use fleetprof_shared::batch::{Arrival, Pid, Rank};
use fleetprof_shared::time::NodeTime;

use super::StackBuilder;
use crate::target::rank_of;

#[derive(Default)]
pub struct Arrivals {
    first: BTreeMap<Option<u32>, Arrival>,
    /// For the next batch.
    pub untold: Vec<Arrival>,
}

impl Arrivals {
    fn note(&mut self, rank: Option<Rank>, at: NodeTime) {
        self.first.entry(rank.map(|rank| rank.number)).or_insert_with(|| {
            self.untold.push(Arrival { rank, at });
            Arrival { rank, at }
        });
    }

    pub fn tell_again(&mut self) {
        self.untold = self.first.values().copied().collect();
    }
}

impl StackBuilder {
    pub(super) fn arrive(&mut self, pid: Pid, rank: Option<Rank>, at: NodeTime) {
        self.launching.push(pid);
        self.processes.get(pid).rank = rank;
        self.arrivals.note(rank, at);
    }

    /// `since` is when the process, as it is now, began to be profiled.
    pub(super) fn read_rank(&mut self, pid: Pid, since: NodeTime) {
        let process = self.processes.get(pid);
        if let Some(stated) = rank_of(pid) {
            // A rank's helper is still its helper if it has no variables, or has overwritten them.
            (process.rank, process.is_rank_read) = (stated.or(process.rank), true);
        }
        if self.scope.is_made_of_ranks && process.rank.is_some() && !process.is_ignored {
            self.arrivals.note(process.rank, since);
        }
    }

    /// Before its first sample.
    pub(super) fn locate(&mut self, pid: Pid) {
        if self.processes.get(pid).residence.is_some() {
            return;
        }
        let began = self.processes.get(pid).began;
        if !self.processes.get(pid).is_rank_read {
            self.read_rank(pid, began);
        }
        // A process that has gone was most likely where its parent is.
        let mut relatives = self.processes.relatives(pid).into_iter();
        let residence = relatives.find_map(|pid| self.containers.of(pid));
        let process = self.processes.get(pid);
        process.residence = Some(residence.unwrap_or_default());
        if self.scope.is_made_of_ranks {
            self.arrivals.note(process.rank, began);
        }
    }
}
