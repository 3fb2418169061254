//! One node's data: onto fleet time, cut to the windows, and accounted for.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use fleetprof_results::Text;
use fleetprof_results::compact::{TextId, Texts};
use fleetprof_results::render::duration;
use fleetprof_results::tables::{EventRow, NodeRow, RegionRow, WindowRow};
use fleetprof_shared::batch::{Batch, BatchKey, Markers, TIME_ROUNDING};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::messages::{Armed, CommandState};
use fleetprof_shared::plan::StackMode;
use fleetprof_shared::time::{FleetTime, NodeTime, Span, clip, nanos, push_merged};

use rustc_hash::FxHashMap;

use super::coverage::{Coverage, Planned, total_ns};
use super::markers::MarkerTrack;
use super::readings::{Circumstances, Readings};
use super::segment::{Meaning, Segment, TOO_VARIED};
use super::streams::Streams;
use super::tally::Tally;
use super::tenancy::Tenancy;
use crate::raw_log::{NodeRecord, Outcome, SelectedNode};

/// A record that reached its ring very late may be this much older than its batch.
const STRAGGLERS: Duration = Duration::from_secs(10);

/// The kernel throttles for a part of each tick. Spans this close together are one.
const THROTTLE_GAP: Duration = Duration::from_millis(250);

/// The exit that ends a recording can seem to follow the end, by the error of the clock.
const EXIT_SLACK: Duration = Duration::from_millis(10);

/// Past this, batches go by the last knot, as they would at the end. Their bound says so.
const MOST_WAITING_ROWS: usize = 4_000_000;

pub struct NodeTrack {
    index: usize,
    pub name: TextId,
    /// The counts so far. The rest is filled in by [`Self::row`].
    pub tally: Tally,
    pub readings: Readings,
    pub markers: MarkerTrack,
    pub tenancy: Tenancy,
    armed: Option<Armed>,
    outcome: Outcome,
    clock: Option<ClockMap>,
    /// Batches that end after the last knot, so that their fleet times could still change.
    waiting: VecDeque<(BatchKey, Batch)>,
    waiting_rows: usize,
    segment: Segment,
    covered: Coverage,
    throttled: Vec<Span<FleetTime>>,
    damage: Option<String>,
    /// The log ends before the recording did.
    pub is_cut_short: bool,
}

impl NodeTrack {
    /// It is at `index` among so many `nodes`.
    pub fn new(
        (index, nodes): (usize, usize),
        node: SelectedNode,
        stacks: StackMode,
        texts: &mut Texts,
    ) -> Self {
        let text = |text: String| (!text.is_empty()).then(|| text.into());
        Self {
            index,
            name: texts.id(node.name.as_str()),
            tally: Tally::new(NodeRow {
                node: node.name.as_str().into(),
                node_index: index as i64,
                host: text(node.facts.host),
                labels: node.labels,
                cpu_model: text(node.facts.cpu_model),
                cpus: Some(node.facts.cpus.into()).filter(|count| *count > 0),
                kernel: text(node.facts.kernel),
                stacks: stacks.name().into(),
                ..NodeRow::default()
            }),
            readings: Readings::new(node.name.as_str().into()),
            markers: MarkerTrack::new(node.name.as_str().into(), (index, nodes)),
            tenancy: Tenancy::default(),
            armed: None,
            outcome: Outcome::default(),
            clock: None,
            waiting: VecDeque::new(),
            waiting_rows: 0,
            segment: Segment::default(),
            covered: Coverage::default(),
            throttled: Vec::new(),
            damage: None,
            is_cut_short: false,
        }
    }

    /// A batch itself comes through [`Self::take_batch`], once it is decoded.
    pub fn take(&mut self, record: &NodeRecord) {
        match record {
            NodeRecord::Armed(armed) => {
                self.clock.take_if(|_| {
                    self.armed.as_ref().is_some_and(|before| before.boot_id != armed.boot_id)
                });
                (self.armed, self.readings.events) = (Some(armed.clone()), armed.events.clone());
            }
            NodeRecord::Knot(knot) => {
                self.clock.get_or_insert_with(|| ClockMap::new(*knot)).push(*knot);
                self.tenancy.note_knot(knot.fleet);
            }
            NodeRecord::Outcome(outcome) => {
                self.tenancy.note_all_stored(self.outcome.all_stored, outcome.all_stored);
                self.outcome = outcome.clone();
            }
            NodeRecord::Batch { bytes, .. } => self.tally.row.wire_bytes += bytes.len() as i64,
        }
    }

    pub fn take_batch(&mut self, key: BatchKey, batch: Result<Batch>) {
        match batch.and_then(|batch| batch.check_times().map(|()| batch)) {
            Ok(batch) => {
                self.waiting_rows += batch.rows();
                self.waiting.push_back((key, batch));
            }
            Err(error) => drop(self.damage.get_or_insert(format!("{error:#}"))),
        }
    }

    /// Passes on the batches whose times are final, or at the end of the log all of them.
    pub fn write_batches(
        &mut self,
        at_end: bool,
        planned: &Planned,
        streams: &mut Streams,
    ) -> Result<()> {
        let Some(mut clock) = self.clock.take() else {
            while let Some((_, batch)) = self.next_waiting(|_| at_end) {
                self.lose(&batch, "its clock was never measured".into());
            }
            return Ok(());
        };
        let frozen = clock.last().node;
        while let Some((key, batch)) =
            self.next_waiting(|batch| at_end || batch.account.until <= frozen)
        {
            self.tenancy.add(&batch, &clock);
            if clock.to_fleet(batch.account.until) < planned.horizon {
                // It is here only for the dictionary entries that later batches use.
                match self.segment.extend(self.index, key, &batch, streams) {
                    Ok(binaries) => self.tally.binaries.extend(binaries),
                    Err(error) => drop(self.damage.get_or_insert(format!("{error:#}"))),
                }
                continue;
            }
            self.tally.add_batch(&batch);
            for span in &batch.throttled {
                let start = clock.to_fleet(span.start);
                let joined = self
                    .throttled
                    .last()
                    .map(|last| last.end)
                    .filter(|end| start < *end + THROTTLE_GAP);
                push_merged(
                    &mut self.throttled,
                    Span::new(joined.unwrap_or(start), clock.to_fleet(span.end) + TIME_ROUNDING),
                );
            }
            self.readings.add(&batch, &clock, &planned.windows, streams)?;
            let checked = MarkerTrack::check(&batch);
            match checked.and_then(|()| self.segment.extend(self.index, key, &batch, streams)) {
                Ok(binaries) => {
                    self.tally.binaries.extend(binaries);
                    self.covered.add(&batch, &clock, planned);
                    self.count_time(&batch.account.counted_cpu, &clock, &planned.windows);
                    self.markers.add((key, &batch.markers), &clock, planned, streams)?;
                    self.write_samples(&batch, &clock, streams);
                }
                Err(error) => self.lose(&batch, format!("{error:#}")),
            }
            clock.forget_before(batch.account.until - STRAGGLERS);
        }
        self.clock = Some(clock);
        Ok(())
    }

    fn next_waiting(&mut self, is_due: impl Fn(&Batch) -> bool) -> Option<(BatchKey, Batch)> {
        let are_too_many = self.waiting_rows > MOST_WAITING_ROWS;
        let next = self.waiting.pop_front_if(|(_, batch)| are_too_many || is_due(batch))?;
        self.waiting_rows -= next.1.rows();
        Some(next)
    }

    fn lose(&mut self, batch: &Batch, cause: String) {
        self.damage.get_or_insert(cause);
        self.tally.row.lost_samples += batch.samples.len() as i64;
        self.markers.lose(&batch.markers.gating);
    }

    /// A reading that straddles a window's edge is shared out by time.
    fn count_time(
        &mut self,
        readings: &[(Span<NodeTime>, u64)],
        clock: &ClockMap,
        planned: &[Span<FleetTime>],
    ) {
        for (span, cpu_ns) in readings {
            let span = clock.span_to_fleet(*span);
            let inside = total_ns(&Vec::from_iter(clip(planned, span))) as f64
                / total_ns(&[span]).max(1) as f64;
            let total = self.tally.row.counted_cpu_ns.get_or_insert(0);
            *total = total.saturating_add((*cpu_ns as f64 * inside) as i64);
        }
    }

    fn write_samples(&mut self, batch: &Batch, clock: &ClockMap, streams: &mut Streams) {
        // Rounding must not carry a sample past the span that its batch has reported.
        let latest = batch.account.until - Duration::from_nanos(2);
        let (mut kept, mut to_fleet, mut window) =
            (Vec::with_capacity(batch.samples.len()), clock.converter(), Span::default());
        let (Markers { tags, labels, .. }, covered) = (&batch.markers, &mut self.covered);
        for (index, sample) in batch.samples.iter().enumerate() {
            let (time, tag) = (to_fleet(sample.time.min(latest)), tags.get(index));
            let is_resumed = tag.is_some_and(|tag| tag.is_resumed);
            if matches!(self.segment.meaning_of(sample), Meaning::Blocked | Meaning::Queued) {
                let span = Span::new(time, time + Duration::from_nanos(sample.weight));
                let gated = Vec::from_iter(clip(&covered.standby, span).filter(|_| is_resumed));
                gated.iter().for_each(|part| covered.note_resumed(part.start));
                let parts = gated.into_iter().chain(clip(&covered.windows, span));
                kept.extend(parts.map(|it| (sample, it.start, it.end.0 - it.start.0, None)));
                continue;
            }
            if !window.contains(time) {
                let next = covered.windows.partition_point(|window| window.end <= time);
                window = covered.windows.get(next).copied().unwrap_or_default();
            }
            if !window.contains(time) {
                if !is_resumed || !covered.standby.iter().any(|span| span.contains(time)) {
                    continue;
                }
                covered.note_resumed(time);
            }
            kept.push((sample, time, sample.weight as i64, tag));
        }
        let leaves: Vec<_> = kept.iter().map(|(sample, ..)| self.segment.leaf_of(sample)).collect();
        let mut rows = kept.into_iter().zip(streams.stacks.numbers(&leaves));
        while rows.len() > 0 {
            let ((group, texts), mut places) = (streams.samples(), FxHashMap::default());
            for ((sample, time, weight, tag), stack_id) in rows.by_ref().take(group.room()) {
                let place = places
                    .entry((sample.thread, sample.event, sample.running))
                    .or_insert_with(|| group.place_of(self.segment.origin_of(sample, self.name)));
                group.push(*place, time.0, sample.cpu, weight, stack_id);
                if let Some(it) = tag.and_then(|tag| self.markers.enclosing(*tag, labels, texts)) {
                    group.enclose_last(it);
                }
                if self.segment.meaning_of(sample) == Meaning::CpuTime {
                    let sampled = &mut self.tally.row.sampled_cpu_ns;
                    *sampled = sampled.saturating_add(weight);
                }
            }
        }
    }

    /// A node that had nothing to sample has covered nothing, or it would pass for an idle one.
    fn windows(&self, planned: &[Span<FleetTime>]) -> Vec<Span<FleetTime>> {
        let covered = self.tenancy.fill(&self.covered.windows, planned);
        clip(&covered, self.tenancy.whole_stay()).filter(|_| self.unmatched().is_none()).collect()
    }

    /// With those of standby, in order, and whether each is one of those.
    fn all_windows(&self, planned: &[Span<FleetTime>]) -> Vec<(Span<FleetTime>, bool)> {
        let plain = self.windows(planned).into_iter().map(|window| (window, false));
        let mut all = Vec::from_iter(plain.chain(self.covered.gated().map(|span| (span, true))));
        all.sort_by_key(|(window, _)| window.start);
        all
    }

    fn unmatched(&self) -> Option<&String> {
        self.outcome.unmatched.as_ref().filter(|_| self.tally.row.samples == 0)
    }

    pub fn window_rows(&self, planned: &[Span<FleetTime>]) -> Vec<WindowRow> {
        let windows = self.all_windows(planned);
        let of_rank = |(rank, stay): (Option<u32>, Span<FleetTime>)| {
            windows.iter().filter_map(move |(window, gated)| {
                window.overlap(&stay).map(|window| WindowRow {
                    node: self.tally.row.node.clone(),
                    rank: rank.map(i64::from),
                    start_ns: window.start.0,
                    end_ns: window.end.0,
                    gated: *gated,
                })
            })
        };
        self.tenancy.stays().flat_map(of_rank).collect()
    }

    pub fn throttle_rows(&self) -> impl Iterator<Item = RegionRow> {
        let windows = Vec::from_iter(self.all_windows(&[]).into_iter().map(|(window, _)| window));
        let spans = Vec::from_iter(self.throttled.iter().flat_map(|span| clip(&windows, *span)));
        spans.into_iter().map(|span| RegionRow {
            node: Some(self.tally.row.node.clone()),
            kind: "throttled".into(),
            start_ns: span.start.0,
            end_ns: span.end.0,
            ..RegionRow::default()
        })
    }

    fn exit_time(&self) -> Option<FleetTime> {
        let CommandState::Exited { at, .. } = self.outcome.command else { return None };
        Some(self.clock.as_ref()?.to_fleet(at))
    }

    pub fn event_rows(&self) -> impl Iterator<Item = EventRow> {
        let end = self.covered.windows.last().map(|window| window.end + EXIT_SLACK);
        let has_succeeded =
            matches!(self.outcome.command, CommandState::Exited { status: 0, killed: false, .. });
        self.readings.event_rows(Circumstances {
            unmatched: self.unmatched().map(String::as_str),
            has_finished_last_run: has_succeeded && self.exit_time() <= end,
        })
    }

    pub fn row(&self, planned: &[Span<FleetTime>]) -> NodeRow {
        let knot = self.clock.as_ref().map(ClockMap::last);
        let reason = self.shortfall(planned);
        // Trouble that cost no window, or that the reason does not give, must still be told.
        let is_untold =
            |text: &&String| !reason.as_ref().is_some_and(|reason| reason.contains(*text));
        let troubles = self.outcome.trouble.iter().chain(&self.damage).filter(is_untold);
        let stated = self.armed.iter().flat_map(|armed| &armed.warnings).chain(troubles);
        let alive = Span::new(FleetTime(0), self.exit_time().unwrap_or(FleetTime::NEVER));
        let lateness = self.readings.lateness(&self.windows(&[]), alive);
        let warnings = stated
            .chain(&self.tally.warnings)
            .chain(&lateness)
            .map(String::as_str)
            .chain(self.segment.has_run_out.then_some(TOO_VARIED))
            .map(Into::into)
            .collect();
        let covered_ns = self.all_windows(planned).iter().map(|(it, _)| total_ns(&[*it])).sum();
        self.markers.complete(NodeRow {
            status: match reason {
                None => "complete".into(),
                Some(_) if covered_ns == 0 => "missing".into(),
                Some(_) => "partial".into(),
            },
            reason: reason.map(Text::from),
            kernel_visible: self.armed.as_ref().map(|armed| armed.kernel_visible),
            frequency_hz: self
                .armed
                .as_ref()
                .map(|armed| armed.frequency_hz.into())
                .filter(|hertz| *hertz > 0),
            clock_offset_ns: knot.map(|knot| knot.wall_offset_ns()),
            clock_error_ns: self.covered.clock_error.map(nanos).or(knot.map(|knot| knot.error_ns)),
            covered_ns,
            exit_code: self.outcome.exit_code().map(i64::from),
            job_size: self.tenancy.job_size.map(i64::from),
            warnings,
            ..self.tally.row.clone()
        })
    }

    /// Why the node lacks part of what was planned, if it does.
    fn shortfall(&self, planned: &[Span<FleetTime>]) -> Option<String> {
        if let Some(unmatched) = self.unmatched() {
            return Some(unmatched.clone());
        }
        let Outcome { command, all_stored, trouble, refusal, .. } = &self.outcome;
        if self.is_cut_short && !all_stored && refusal.is_none() {
            return Some(
                "the recording was cut short, and what the node sampled after this is missing"
                    .into(),
            );
        }
        let never_began = self.armed.is_none() || *command == CommandState::NeverRan;
        // Before its first rank came, a node of a job had nothing to miss.
        let planned = &Vec::from_iter(clip(planned, self.tenancy.whole_stay()));
        let windows = &self.windows(planned);
        // Nothing says how much standby there should have been, but for the node itself.
        let lacks_standby = !all_stored && self.covered.gated().next().is_some();
        // A coordinator that was killed before it could store the end sets a later one.
        let sampled_until = windows.last().map(|last| last.end).filter(|end| {
            *all_stored
                && trouble.is_none()
                && self.damage.is_none()
                && self.exit_time().is_some_and(|exit| exit <= *end)
        });
        let while_it_ran =
            sampled_until.map(|end| Vec::from_iter(clip(planned, Span::new(FleetTime(0), end))));
        if windows == while_it_ran.as_ref().unwrap_or(planned) && !never_began && !lacks_standby {
            return None;
        }
        let cause = match refusal
            .as_ref()
            .map(|problem| &problem.message)
            .or(trouble.as_ref())
            .or(self.damage.as_ref())
        {
            Some(stated) => stated,
            None if self.armed.is_none() => "it was offline",
            None if never_began => "it did not hear of the start until the recording was over",
            None if !all_stored => "it went offline before handing over its last samples",
            None if windows.first().map(|w| w.start) > planned.first().map(|w| w.start) => {
                "it started late"
            }
            None => "it heard of a resume late",
        };
        Some(match windows.is_empty() || windows == planned {
            true => cause.to_owned(),
            false => format!(
                "lacks {}, because {cause}",
                duration(total_ns(planned) - total_ns(windows))
            ),
        })
    }
}
