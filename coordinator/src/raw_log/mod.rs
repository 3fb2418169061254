//! The raw log: everything that is known about a recording, in the order it became known.
//!
//! After [`MAGIC`], each record is a 32-bit length and a CRC-32, both little-endian, and then that
//! many bytes: a line of JSON and, for a batch, the batch as the agent sealed it. Being JSON, a
//! record can gain a field with a default and old logs still open.

mod reader;
mod writer;

use fleetprof_results::layout::log_path;
use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::clock::{FleetClock, Knot};
use fleetprof_shared::messages::{Armed, CommandState, NodeFacts};
use fleetprof_shared::names::{Labels, NodeName, RecordingId};
use fleetprof_shared::plan::Plan;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;
use fleetprof_shared::timeline::{Edit, Timeline};
use serde::{Deserialize, Serialize};

pub use reader::LogReader;
pub use writer::LogWriter;

const MAGIC: &[u8] = b"fleetprof raw log 1\n";

/// The length of a log that has no records.
pub const EMPTY_LENGTH: u64 = MAGIC.len() as u64;

/// The first record. Later records give a node by its place in `nodes`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub id: RecordingId,
    pub plan: Plan,
    pub clock: FleetClock,
    pub created: FleetTime,
    pub nodes: Vec<SelectedNode>,
    #[serde(default)]
    pub schedule: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SelectedNode {
    pub name: NodeName,
    pub labels: Labels,
    pub facts: NodeFacts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Header(Box<Header>),
    Started(Timeline),
    Edited(Edit),
    Marked {
        at: FleetTime,
        name: String,
    },
    CancelAt(FleetTime),
    /// The plan now has `kill`.
    KillOrdered,
    Node(usize, NodeRecord),
    /// A host of a job, which takes the next place after those in the header.
    Joined(SelectedNode),
    /// With this status, as a shell reports it.
    LauncherExited(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeRecord {
    Armed(Armed),
    Knot(Knot),
    Batch {
        key: BatchKey,
        #[serde(skip)]
        bytes: Vec<u8>,
    },
    /// Replaces the node's earlier outcome.
    Outcome(Outcome),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub command: CommandState,
    /// The node's last batch is in the log.
    pub all_stored: bool,
    pub trouble: Option<String>,
    /// Why the node could not be armed.
    pub refusal: Option<Problem>,
    /// Says that nothing on the node has matched the target.
    pub unmatched: Option<String>,
}

impl Outcome {
    /// Each is told once, in order, for as long as the text stays short.
    pub fn add_trouble(&mut self, trouble: String) {
        const ENOUGH_BYTES: usize = 300;
        match &mut self.trouble {
            None => self.trouble = Some(trouble),
            Some(told) if told.contains(&trouble) || told.len() > ENOUGH_BYTES => {}
            Some(told) => *told += &format!(", and then {trouble}"),
        }
    }

    /// As a shell would give it, except that a command which we ended has not failed.
    pub fn exit_code(&self) -> Option<i32> {
        match (self.command, self.refusal.as_ref().map(Problem::exit_status)) {
            (CommandState::Exited { killed: true, .. }, _) => Some(0),
            (CommandState::Exited { status, .. }, _) => Some(status),
            (_, Some(status @ (126 | 127))) => Some(status.into()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    fn read_all(result: &Path) -> (Vec<Record>, u64) {
        let mut reader = LogReader::open(result).unwrap();
        let records = std::iter::from_fn(|| reader.next_before(u64::MAX).unwrap()).collect();
        (records, reader.position())
    }

    #[tokio::test]
    async fn a_log_cut_anywhere_keeps_its_whole_records_and_can_go_on() {
        let result = tempfile::tempdir().unwrap();
        let batch = NodeRecord::Batch { key: BatchKey::default(), bytes: b"\n\0\xff".to_vec() };
        let records = [Record::CancelAt(FleetTime(1)), Record::Node(3, batch)];
        let writer = LogWriter::create(result.path()).unwrap();
        writer.append(records[0].clone());
        let first_end = writer.sync().await.unwrap();
        writer.append(records[1].clone());
        let end = writer.sync().await.unwrap();
        assert_eq!(read_all(result.path()), (records.to_vec(), end));

        writer.release().await;
        let bytes = fs::read(log_path(result.path())).unwrap();
        for cut in first_end..end {
            fs::write(log_path(result.path()), &bytes[..cut as usize]).unwrap();
            assert_eq!(read_all(result.path()), (records[..1].to_vec(), first_end));
        }
        let writer =
            LogWriter::reopen(LogWriter::lock(result.path()).unwrap(), result.path(), first_end)
                .unwrap();
        writer.append(records[1].clone());
        writer.sync().await.unwrap();
        assert_eq!(read_all(result.path()).0, records);
    }
}
