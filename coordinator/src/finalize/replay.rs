//! Applies the log's records in order, and writes the tables.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fleetprof_results::TableWriter;
use fleetprof_results::tables::{CallRow, CounterRow, RecordingRow, RegionRow, SampleRow, Table};
use fleetprof_shared::time::{FleetTime, Span};
use fleetprof_shared::timeline::Timeline;

use super::BinaryCache;
use super::names::Names;
use super::node::NodeTrack;
use super::stacks::Stacks;
use crate::raw_log::{LogReader, NodeRecord, Record};

/// The tables that grow with the samples, and so are written as the log is read.
pub struct Streams {
    pub samples: TableWriter<SampleRow>,
    pub stacks: Stacks,
}

pub struct Replay {
    result: PathBuf,
    recording: String,
    log: LogReader,
    timeline: Option<Timeline>,
    windows: Vec<Span<FleetTime>>,
    marks: Vec<RegionRow>,
    nodes: Vec<NodeTrack>,
    /// `None` once published.
    streams: Option<Streams>,
}

impl Replay {
    pub fn begin(result: &Path, cache: Arc<BinaryCache>) -> Result<Self> {
        let mut log = LogReader::open(result)?;
        let header = log.header()?;
        let recording = header.id.to_string();
        let streams = Streams {
            samples: TableWriter::create(result, &recording)?,
            stacks: Stacks::create(result, &recording, Names::open(result, cache)?)?,
        };
        Ok(Self {
            result: result.to_owned(),
            recording,
            log,
            timeline: None,
            windows: Vec::new(),
            marks: Vec::new(),
            nodes: header.nodes.into_iter().enumerate().map(NodeTrack::new).collect(),
            streams: Some(streams),
        })
    }

    /// Breaks if rows that are already written would now be different, which takes a new replay.
    pub fn advance_to(&mut self, length: u64) -> Result<ControlFlow<()>> {
        while let Some(record) = self.log.next_before(length)? {
            match record {
                Record::Started(timeline) => {
                    self.windows = self.timeline.insert(timeline).windows()
                }
                Record::Edited(edit) => {
                    let timeline = self
                        .timeline
                        .as_mut()
                        .context("the raw log edits a timeline that it lacks")?;
                    timeline.apply(edit);
                    self.windows = timeline.windows();
                }
                Record::Marked { at, name } => self.marks.push(RegionRow {
                    kind: "mark".into(),
                    name: name.into(),
                    start_ns: at.0,
                    end_ns: at.0,
                    ..RegionRow::default()
                }),
                Record::Node(_, NodeRecord::Batch { .. } | NodeRecord::Knot(_))
                    if self.streams.is_none() =>
                {
                    return Ok(ControlFlow::Break(()));
                }
                Record::Node(node, record) => {
                    let node = self
                        .nodes
                        .get_mut(node)
                        .context("the raw log names a node that it lacks")?;
                    node.take(record);
                    if let Some(streams) = &mut self.streams {
                        node.write_batches(false, &self.windows, streams)?;
                    }
                }
                Record::Header(_) | Record::CancelAt(_) | Record::KillOrdered => {}
            }
        }
        ensure!(
            self.log.position() >= length,
            "the raw log is damaged at byte {}",
            self.log.position()
        );
        let is_outdated =
            self.streams.as_ref().is_some_and(|streams| streams.stacks.names.could_do_better());
        Ok(if is_outdated { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    pub fn publish(&mut self) -> Result<()> {
        let timeline = self.timeline.as_ref().context("the recording never started")?;
        let end = timeline.end().context("the recording has not ended")?;
        if let Some(mut streams) = self.streams.take() {
            for node in &mut self.nodes {
                node.write_batches(true, &self.windows, &mut streams)?;
            }
            streams.stacks.publish()?;
            streams.samples.publish()?;
            self.write(Vec::<CounterRow>::new())?;
            self.write(Vec::<CallRow>::new())?;
        }
        // A mark that was scheduled for after the end never happened.
        self.marks.retain(|mark| mark.start_ns <= end.0);
        self.marks.sort_by_key(|mark| mark.start_ns);
        self.write(self.marks.clone())?;
        self.write(self.nodes.iter().flat_map(NodeTrack::window_rows).collect())?;
        let nodes: Vec<_> = self.nodes.iter().map(|node| node.row(&self.windows)).collect();
        let recording = RecordingRow {
            schedule: None,
            start_ns: timeline.start().0,
            end_ns: end.0,
            state: "finished".into(),
            covered_node_ns: nodes.iter().map(|node| node.covered_ns).sum(),
        };
        self.write(nodes)?;
        self.write(vec![recording])
    }

    fn write<T: Table>(&self, rows: Vec<T>) -> Result<()> {
        TableWriter::write_all(&self.result, &self.recording, rows)
    }
}
