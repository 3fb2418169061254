//! Applies the log's records in order, and writes the tables.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fleetprof_results::compact::TextId;
use fleetprof_results::tables::{NodeRow, RecordingRow, RegionRow, Table};
use fleetprof_results::{StagedTable, TableWriter};
use fleetprof_shared::batch::{Batch, names_in};
use fleetprof_shared::plan::Plan;
use fleetprof_shared::time::FleetTime;
use fleetprof_shared::timeline::{Edit, Timeline};

use rustc_hash::FxHashMap;

use super::coverage::Planned;
use super::names::{Names, Shelves};
use super::node::NodeTrack;
use super::parallel;
use super::progress::{Progress, Work};
use super::streams::{Closed, MOST_ENTRIES, Streams};
use crate::raw_log::{LogReader, NodeRecord, Record, SelectedNode};

/// The log is taken in waves, whose batches are decoded at once and whose new frames are named at
/// once. These bound a wave's memory.
const WAVE_BYTES: u64 = 1 << 20;
const WAVE_BATCHES: usize = 32;

/// Region IDs interleave the nodes, whose number a job learns only as it goes.
const MOST_JOB_NODES: usize = 1 << 20;

/// What a replay needs besides the log.
#[derive(Clone, Default)]
pub struct Settings {
    pub caches: Vec<PathBuf>,
    /// Besides those in the plan.
    pub search_dirs: Vec<PathBuf>,
    pub progress: Arc<Progress>,
    /// For `finalize`: delete the raw log afterwards.
    pub discards_raw: bool,
    /// In place of the limit on distinct stacks, which no test could reach.
    pub most_entries: Option<usize>,
}

pub struct Replay {
    result: PathBuf,
    recording: String,
    schedule: Option<String>,
    log: LogReader,
    timeline: Option<Timeline>,
    plan: Plan,
    planned: Planned,
    /// Where a `--keep-last` result begins, once its end is known.
    horizon: Option<FleetTime>,
    has_batches: bool,
    marks: Vec<RegionRow>,
    nodes: Vec<NodeTrack>,
    /// Each node's place in `nodes`, by its name.
    places: FxHashMap<TextId, usize>,
    /// `None` once closed.
    streams: Option<Streams>,
    /// From then until the first summaries.
    regions: Option<TableWriter<RegionRow>>,
    /// The log has samples or knots that came after that, or an end that moved the horizon.
    has_late_data: bool,
    progress: Arc<Progress>,
}

impl Replay {
    /// First reads what the log says about names up to `length`, since a node can supply a debug
    /// file or a perf map long after the frames that it names. Also returns where the log ends.
    pub fn begin(result: &Path, length: u64, settings: &Settings) -> Result<(Self, u64)> {
        let mut log = LogReader::open(result)?;
        let header = log.header()?;
        let recording = header.id.to_string();
        let planned = header.plan.output.search_dirs.iter().map(PathBuf::from);
        let search_dirs = settings.search_dirs.iter().cloned().chain(planned).collect();
        let names = Names::open(result, Shelves::new(result, &settings.caches, search_dirs))?;
        let progress = settings.progress.clone();
        progress.update(|work| *work = Work::default());
        let mut streams = Streams::create(
            result,
            &recording,
            names,
            progress.clone(),
            settings.most_entries.unwrap_or(MOST_ENTRIES),
        )?;

        let (mut ahead, mut end) = (LogReader::open(result)?, FleetTime::NEVER);
        while let Some(record) = ahead.next_before(length)? {
            match record {
                Record::Node(node, NodeRecord::Batch { key, bytes }) => {
                    let (modules, late_names) = names_in(&bytes).unwrap_or_default();
                    streams.learn((node, key.incarnation), &modules, &late_names);
                }
                Record::Edited(Edit::End(at)) => end = end.min(at),
                _ => {}
            }
        }
        let keep_last = header.plan.timing.keep_last.filter(|_| end < FleetTime::NEVER);
        let mut this = Self {
            result: result.to_owned(),
            recording,
            schedule: header.schedule,
            log,
            timeline: None,
            plan: header.plan,
            planned: Planned::default(),
            horizon: keep_last.map(|keep| end - keep),
            has_batches: false,
            marks: Vec::new(),
            places: FxHashMap::default(),
            nodes: Vec::new(),
            streams: Some(streams),
            regions: None,
            has_late_data: false,
            progress,
        };
        let count = header.nodes.len();
        header.nodes.into_iter().for_each(|node| this.add_node(node, count));
        Ok((this, ahead.position()))
    }

    fn add_node(&mut self, node: SelectedNode, among: usize) {
        let Some(streams) = &mut self.streams else { return self.has_late_data = true };
        let place = (self.nodes.len(), among);
        let track = NodeTrack::new(place, node, self.plan.sampling.stacks, &mut streams.texts);
        self.places.insert(track.name, place.0);
        self.nodes.push(track);
    }

    /// Whether rows that are already written would now be different, which takes a new replay.
    pub fn is_outdated(&self) -> bool {
        self.has_late_data || self.streams.as_ref().is_some_and(Streams::could_do_better)
    }

    pub fn advance_to(&mut self, length: u64) -> Result<()> {
        self.progress.update(|work| work.log_bytes = length);
        while let wave @ [_, ..] = &mut self.read_wave(length)?[..] {
            let packed = wave.iter().filter_map(|record| match record {
                Record::Node(_, NodeRecord::Batch { bytes, .. }) => Some(&bytes[..]),
                _ => None,
            });
            let mut batches = parallel::map(packed.collect(), Batch::decode).into_iter();
            for record in wave {
                self.apply(record, &mut batches)?;
            }
            self.settle(false)?;
            self.progress.update(|work| work.log_bytes_done = self.log.position());
        }
        ensure!(
            self.log.position() >= length,
            "the raw log is damaged at byte {}",
            self.log.position()
        );
        Ok(())
    }

    fn read_wave(&mut self, length: u64) -> Result<Vec<Record>> {
        let (end, mut wave, mut batches) = (self.log.position() + WAVE_BYTES, Vec::new(), 0);
        while self.log.position() < end
            && batches < WAVE_BATCHES
            && let Some(record) = self.log.next_before(length)?
        {
            batches += usize::from(matches!(record, Record::Node(_, NodeRecord::Batch { .. })));
            wave.push(record);
        }
        Ok(wave)
    }

    fn apply(
        &mut self,
        record: &Record,
        batches: &mut impl Iterator<Item = Result<Batch>>,
    ) -> Result<()> {
        match record {
            Record::Started(timeline) => {
                self.timeline = Some(timeline.clone());
                self.replan();
            }
            Record::Joined(node) => self.add_node(node.clone(), MOST_JOB_NODES),
            Record::Edited(edit) => self.edit(*edit)?,
            Record::Marked { at, name } => self.marks.push(RegionRow {
                kind: "mark".into(),
                name: name.as_str().into(),
                start_ns: at.0,
                end_ns: at.0,
                ..RegionRow::default()
            }),
            Record::Node(index, record) => {
                let Some(node) = self.nodes.get_mut(*index) else {
                    ensure!(self.has_late_data, "the raw log names a node that it lacks");
                    return Ok(());
                };
                node.take(record);
                let Some(streams) = &mut self.streams else {
                    self.has_late_data |=
                        matches!(record, NodeRecord::Batch { .. } | NodeRecord::Knot(_));
                    return Ok(());
                };
                if let NodeRecord::Batch { key, .. } = record {
                    let batch = batches.next().expect("each batch of the wave was decoded");
                    if let Ok(batch) = &batch {
                        streams.learn((*index, key.incarnation), &batch.modules, &batch.late_names);
                    }
                    node.take_batch(*key, batch);
                    self.has_batches = true;
                }
                node.write_batches(false, &self.planned, streams)?;
            }
            Record::Header(_)
            | Record::CancelAt(_)
            | Record::KillOrdered
            | Record::LauncherExited(_) => {}
        }
        Ok(())
    }

    fn edit(&mut self, edit: Edit) -> Result<()> {
        let timeline =
            self.timeline.as_mut().context("the raw log edits a timeline that it lacks")?;
        timeline.apply(edit);
        self.replan();
        Ok(())
    }

    fn replan(&mut self) {
        let Some(timeline) = &self.timeline else { return };
        let horizon = timeline.end().zip(self.plan.timing.keep_last).map(|(end, keep)| end - keep);
        if horizon.is_some_and(|new| self.horizon.is_none_or(|known| new < known)) {
            self.horizon = horizon;
            self.has_late_data |= self.has_batches;
        }
        self.planned = Planned::by(timeline, self.horizon.unwrap_or_default());
    }

    fn settle(&mut self, at_end: bool) -> Result<()> {
        let Some(streams) = &mut self.streams else { return Ok(()) };
        let mut tallies: Vec<_> = self.nodes.iter_mut().map(|node| &mut node.tally).collect();
        streams.settle(at_end, &mut tallies, &self.places)
    }

    /// Writes the rest of the large tables. `None` if that was done before.
    pub fn close(&mut self) -> Result<Option<Closed>> {
        ensure!(self.timeline.is_some(), "the recording never started");
        if let Some(streams) = &mut self.streams {
            self.nodes
                .iter_mut()
                .try_for_each(|node| node.write_batches(true, &self.planned, streams))?;
        }
        self.settle(true)?;
        let Some(streams) = self.streams.take() else { return Ok(None) };
        self.nodes.iter_mut().for_each(|node| node.tally.close(&streams.frames.names));
        let (mut closed, regions) = streams.close()?;
        self.regions = Some(regions);
        closed.tables.push(
            self.stage(self.nodes.iter().flat_map(|node| node.markers.time_rows()).collect())?,
        );
        closed.tables.push(
            self.stage(self.nodes.iter().flat_map(|node| node.readings.call_rows()).collect())?,
        );
        Ok(Some(closed))
    }

    /// For a log whose coordinator was killed: the recording ended where its data does.
    pub fn end_at_last_sample(&mut self) -> Result<()> {
        let start = self.timeline.as_ref().context("the recording never started")?.start();
        self.nodes.iter_mut().for_each(|node| node.is_cut_short = true);
        let ends = self
            .nodes
            .iter()
            .flat_map(|node| node.window_rows(&[]))
            .map(|window| FleetTime(window.end_ns));
        self.edit(Edit::End(ends.max().unwrap_or(start)))
    }

    /// The tables that a command's exit can still change, and the recording's row.
    pub fn stage_summaries(&mut self) -> Result<(Vec<StagedTable>, RecordingRow)> {
        let timeline = self.timeline.as_ref().context("the recording never started")?;
        let end = timeline.end().context("the recording has not ended")?;
        // A mark that was scheduled for after the end never happened.
        self.marks.retain(|mark| (self.planned.horizon.0..=end.0).contains(&mark.start_ns));
        self.marks.sort_by_key(|mark| mark.start_ns);
        let (planned, mut tracks) = (&self.planned.windows, Vec::from_iter(&self.nodes));
        if self.plan.target.is_job() {
            // They joined in any order.
            tracks.sort_by_key(|node| node.tenancy.lowest_rank().unwrap_or(u32::MAX));
        }
        let row =
            |(node, node_index): (&&NodeTrack, _)| NodeRow { node_index, ..node.row(planned) };
        let nodes = Vec::from_iter(tracks.iter().zip(0..).map(row));
        let recording = RecordingRow {
            schedule: self.schedule.as_deref().map(Into::into),
            start_ns: self.plan.timing.kept_from(timeline).0,
            end_ns: end.0,
            state: "finished".into(),
            covered_node_ns: nodes.iter().map(|node| node.covered_ns).sum(),
        };
        let mut tables = vec![
            self.stage(tracks.iter().flat_map(|node| node.window_rows(planned)).collect())?,
            self.stage(self.nodes.iter().flat_map(NodeTrack::event_rows).collect())?,
            self.stage(nodes)?,
            self.stage(vec![recording.clone()])?,
        ];
        if let Some(mut regions) = self.regions.take() {
            let throttles = self.nodes.iter().flat_map(NodeTrack::throttle_rows);
            self.marks.drain(..).chain(throttles).try_for_each(|row| regions.push(row))?;
            tables.push(regions.close()?);
        }
        Ok((tables, recording))
    }

    fn stage<T: Table>(&self, rows: Vec<T>) -> Result<StagedTable> {
        TableWriter::stage_all(&self.result, &self.recording, rows)
    }
}
