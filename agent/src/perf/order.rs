//! Merges the rings by time, so that a mapping made on one CPU precedes its samples on another.

use fleetprof_shared::time::NodeTime;

use super::Record;

#[derive(Default)]
pub struct Sorter {
    waiting: Vec<Record>,
}

impl Sorter {
    /// Adds a round of records, and returns all up to `horizon`, before which no ring has more.
    pub fn release(
        &mut self,
        records: Vec<Record>,
        horizon: NodeTime,
    ) -> impl Iterator<Item = Record> {
        self.waiting.extend(records);
        // The stable sort merges the runs that each ring contributes.
        self.waiting.sort_by_key(|record| record.time);
        let ready = self.waiting.partition_point(|record| record.time <= horizon);
        self.waiting.drain(..ready)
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
            let released = sorter.release(times.iter().map(record).collect(), NodeTime(horizon));
            released.map(|record| record.time.0).collect()
        };
        assert_eq!(round(&[1, 5, 12, 2, 4], 10), [1, 2, 4, 5]);
        assert_eq!(round(&[15, 11], 20), [11, 12, 15]);
    }
}
