//! How much of the raw log one node has caused. An agent keeps to the data limit itself, so this is
//! for one that does not.

use fleetprof_shared::plan::{Limits, Plan};

use crate::raw_log::NodeRecord;

const SLACK_BYTES: u64 = 1 << 20;

/// About what a batch takes in the log besides its own bytes, and no more than the least of those.
const FRAMING_BYTES: u64 = 64;

/// Under `--keep-last`, a ring is sent each time that its agent stops.
const MOST_RINGS: u64 = 16;

#[derive(Debug, Default)]
pub(super) struct Usage {
    pub batch_bytes: u64,
    other_bytes: u64,
}

impl Usage {
    pub fn add(&mut self, record: &NodeRecord) {
        match record {
            NodeRecord::Batch { bytes, .. } => {
                self.batch_bytes += bytes.len() as u64;
                self.other_bytes += FRAMING_BYTES;
            }
            // Those come at the coordinator's own pace.
            NodeRecord::Knot(_) => {}
            _ => self.other_bytes += serde_json::to_vec(record).map_or(0, |it| it.len() as u64),
        }
    }

    pub fn is_excessive(&self, plan: &Plan) -> bool {
        let limit = match plan.timing.keep_last {
            Some(_) => {
                plan.limits.data_bytes.max(Limits::default().data_bytes).saturating_mul(MOST_RINGS)
            }
            None => plan.limits.data_bytes,
        };
        self.batch_bytes.max(self.other_bytes) > limit.saturating_add(SLACK_BYTES)
    }
}
