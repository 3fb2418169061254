//! Under `--keep-last` a node's knots stay out of the log until its batches come, or the log would
//! grow for as long as the recording runs.

use std::collections::VecDeque;
use std::time::Duration;

use fleetprof_shared::clock::Knot;

use super::member::Situation;
use crate::raw_log::NodeRecord;

/// For a snapshot that is under way.
const SLACK: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct HeldKnots(VecDeque<Knot>);

impl HeldKnots {
    /// Returns the records that belong in the log now.
    pub fn sift(
        &mut self,
        mut records: Vec<NodeRecord>,
        has_shipped: bool,
        situation: Situation<'_>,
    ) -> Vec<NodeRecord> {
        let Some(keep) = situation.plan.timing.keep_last else { return records };
        if has_shipped {
            return self.0.drain(..).map(NodeRecord::Knot).chain(records).collect();
        }
        records.retain(|record| match record {
            NodeRecord::Knot(knot) => {
                self.0.push_back(*knot);
                false
            }
            _ => true,
        });
        let horizon = situation.now - keep - SLACK;
        while !situation.ended && self.0.get(1).is_some_and(|next| next.fleet < horizon) {
            self.0.pop_front();
        }
        records
    }

    pub fn to_records(&self) -> Vec<NodeRecord> {
        self.0.iter().copied().map(NodeRecord::Knot).collect()
    }
}
