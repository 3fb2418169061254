//! Which of a schedule's results have been kept long enough.

use std::time::Duration;

use fleetprof_shared::names::RecordingId;
use fleetprof_shared::time::{FleetTime, in_nanos};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    #[serde(rename = "age_ns", with = "in_nanos::optional")]
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

/// A recording that is over.
#[derive(Clone, Debug)]
pub struct Kept {
    pub id: RecordingId,
    pub ended: FleetTime,
    pub bytes: u64,
    pub has_result: bool,
}

impl Retention {
    /// Oldest first. The newest result never goes for its size, or a small limit would leave none.
    pub fn surplus(&self, mut kept: Vec<Kept>, now: FleetTime) -> Vec<RecordingId> {
        kept.sort_by_key(|it| it.ended);
        let newest = kept.iter().rposition(|it| it.has_result);
        let mut total: u64 = kept.iter().map(|it| it.bytes).sum();
        let mut surplus = Vec::new();
        for (index, Kept { id, ended, bytes, .. }) in kept.into_iter().enumerate() {
            let is_old = self.age.is_some_and(|age| now.since(ended) > age);
            if is_old || (self.bytes.is_some_and(|most| total > most) && Some(index) != newest) {
                total -= bytes;
                surplus.push(id);
            }
        }
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn surplus(age: Option<u64>, bytes: Option<u64>) -> String {
        let kept = [("c", 30, 50), ("a", 10, 10), ("failed", 40, 1), ("b", 20, 30)];
        let kept = kept.map(|(id, ended, bytes)| Kept {
            id: id.parse().unwrap(),
            ended: FleetTime(ended),
            bytes,
            has_result: id != "failed",
        });
        let retention = Retention { age: age.map(Duration::from_nanos), bytes };
        let ids = retention.surplus(kept.into(), FleetTime(45));
        ids.iter().map(RecordingId::as_str).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_oldest_go_first_and_only_age_takes_the_newest_result() {
        assert_eq!(surplus(None, None), "");
        assert_eq!(surplus(Some(25), None), "a");
        assert_eq!(surplus(Some(10), None), "a b c");
        assert_eq!(surplus(None, Some(91)), "");
        assert_eq!(surplus(None, Some(80)), "a b");
        assert_eq!(surplus(None, Some(5)), "a b failed");
        assert_eq!(surplus(Some(25), Some(81)), "a");
    }
}
