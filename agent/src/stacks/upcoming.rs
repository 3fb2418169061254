//! What the records that are still waiting say has changed. `/proc` shows the present, so this much
//! of it does not hold for an earlier time.

use std::ops::Range;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use crate::perf::{Change, Record};

const EVERYTHING: Range<u64> = 0..u64::MAX;

#[derive(Default)]
pub struct Upcoming(FxHashMap<Pid, Vec<(NodeTime, Range<u64>)>>);

impl Upcoming {
    pub fn of(records: &[Record]) -> Self {
        let mut this = Self::default();
        for Record { time, pid, change, .. } in records {
            let changed = match change {
                Change::Mapped(mapping) => mapping.start..mapping.end,
                Change::Executed(_) => EVERYTHING,
                Change::Forked { parent, .. } if parent != pid => EVERYTHING,
                _ => continue,
            };
            this.0.entry(*pid).or_default().push((*time, changed));
        }
        this
    }

    pub fn remapped(&self, pid: Pid, after: NodeTime) -> impl Iterator<Item = Range<u64>> {
        let changes = self.0.get(&pid).into_iter().flatten();
        changes.filter(move |(time, _)| *time > after).map(|(_, addresses)| addresses.clone())
    }

    /// By an exec, or by another process with the same pid.
    pub fn is_replaced(&self, pid: Pid, after: NodeTime) -> bool {
        self.remapped(pid, after).any(|addresses| addresses == EVERYTHING)
    }
}
