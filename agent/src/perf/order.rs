//! Merges the rings by time, so that a mapping made on one CPU precedes its samples on another.

use std::collections::VecDeque;

use fleetprof_shared::time::NodeTime;

use super::Record;

#[derive(Default)]
pub struct Sorter {
    waiting: VecDeque<Record>,
}

impl Sorter {
    pub fn add(&mut self, records: Vec<Record>) {
        self.waiting.extend(records);
        // The stable sort merges the runs that each ring contributes.
        self.waiting.make_contiguous().sort_by_key(|record| record.time);
    }

    /// The earliest record, if it is no later than `horizon`, before which no ring has more.
    pub fn next_until(&mut self, horizon: NodeTime) -> Option<Record> {
        self.waiting.pop_front_if(|record| record.time <= horizon)
    }

    /// What has happened already, but has not been taken yet.
    pub fn upcoming(&self) -> &[Record] {
        // Adding leaves the queue in one piece, and taking keeps it so.
        self.waiting.as_slices().0
    }
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::batch::{Pid, Tid};

    use super::*;
    use crate::perf::Change;

    #[test]
    fn records_past_the_horizon_wait_for_the_other_rings() {
        let mut sorter = Sorter::default();
        let mut round = |times: &[i64], horizon| -> Vec<i64> {
            let record = |&time| Record {
                time: NodeTime(time),
                pid: Pid(1),
                tid: Tid(1),
                change: Change::Exited,
            };
            sorter.add(times.iter().map(record).collect());
            let released = std::iter::from_fn(|| sorter.next_until(NodeTime(horizon)));
            released.map(|record| record.time.0).collect()
        };
        assert_eq!(round(&[1, 5, 12, 2, 4], 10), [1, 2, 4, 5]);
        assert_eq!(round(&[15, 11], 20), [11, 12, 15]);
    }
}
