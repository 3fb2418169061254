//! What one node's programs said through ITT: regions, their histograms, and what was left out.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use fleetprof_results::Text;
use fleetprof_results::compact::{Enclosing, Texts};
use fleetprof_results::tables::{NodeRow, RegionRow, RegionTimeRow};
use fleetprof_shared::batch::{
    Batch, BatchKey, Bucket, Durations, Gating, Label, Markers, Tag, bucket_of,
};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::time::Span;

use super::coverage::Planned;
use super::streams::Streams;

pub struct MarkerTrack {
    node: Text,
    /// The node's index, and how many nodes there are.
    place: (usize, usize),
    /// An agent that restarts numbers from zero again, so its numbers go above the earlier ones.
    incarnation: u32,
    numbers: Span<u64>,
    histograms: BTreeMap<Label, BTreeMap<u64, Durations>>,
    totals: Gating,
}

fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

impl MarkerTrack {
    pub fn new(node: Text, place: (usize, usize)) -> Self {
        let (numbers, histograms, totals) = Default::default();
        Self { node, place, incarnation: 0, numbers, histograms, totals }
    }

    pub fn check(Batch { markers, samples, .. }: &Batch) -> Result<()> {
        let Markers { labels, tags, regions, buckets, .. } = markers;
        let of_tags = tags.iter().flat_map(|tag| [tag.frame.map(|it| it.0), tag.task]).flatten();
        let mut used = of_tags
            .chain(regions.iter().map(|region| region.label))
            .chain(buckets.iter().map(|bucket| bucket.label));
        ensure!(
            tags.len() <= samples.len() && used.all(|label| (label as usize) < labels.len()),
            "a batch uses a region's name that it lacks"
        );
        Ok(())
    }

    /// For a batch that has passed [`Self::check`].
    pub fn add(
        &mut self,
        (key, markers): (BatchKey, &Markers),
        clock: &ClockMap,
        planned: &Planned,
        streams: &mut Streams,
    ) -> Result<()> {
        if std::mem::replace(&mut self.incarnation, key.incarnation) != key.incarnation {
            self.numbers.start = self.numbers.end;
        }
        self.count(&markers.gating);
        for Bucket { label, durations } in &markers.buckets {
            let histogram = self.histograms.entry(markers.labels[*label as usize].clone());
            let bucket = histogram.or_default().entry(bucket_of(durations.min_ns));
            bucket.and_modify(|all| all.add(*durations)).or_insert(*durations);
        }

        let names = Vec::from_iter(markers.labels.iter().map(texts_of));
        markers.tags.iter().filter_map(|tag| tag.frame).for_each(|it| self.note_number(it.1));
        let mut to_fleet = clock.converter();
        for region in &markers.regions {
            self.note_number(region.number);
            // Its length stays as the histogram has it, whatever the clock's drift.
            let end = to_fleet(region.span.end);
            let span = Span::new(end - region.span.end.since(region.span.start), end);
            if region.is_counted || planned.touches(span) {
                let (kind, domain, name) = names[region.label as usize].clone();
                streams.regions.push(RegionRow {
                    node: Some(self.node.clone()),
                    pid: Some(region.pid.0.into()),
                    tid: Some(region.tid.0.into()),
                    kind,
                    name,
                    start_ns: span.start.0,
                    end_ns: span.end.0,
                    domain,
                    region_id: Some(self.id_of(region.number)),
                    counted: Some(region.is_counted),
                })?;
            }
        }
        Ok(())
    }

    /// Losses stand even if the rest of their batch cannot be used.
    pub fn lose(&mut self, Gating { calls, lost_calls, .. }: &Gating) {
        self.count(&Gating { lost_calls: calls.saturating_add(*lost_calls), ..Gating::default() });
    }

    fn count(&mut self, more: &Gating) {
        let all = &mut self.totals;
        all.is_steered |= more.is_steered;
        for (total, count) in [
            (&mut all.resumed_ns, more.resumed_ns),
            (&mut all.paused_samples, more.paused_samples),
            (&mut all.unsure_samples, more.unsure_samples),
            (&mut all.calls, more.calls),
            (&mut all.lost_calls, more.lost_calls),
        ] {
            *total = total.saturating_add(count);
        }
    }

    fn note_number(&mut self, number: u64) {
        let after = self.numbers.start.saturating_add(number).saturating_add(1);
        self.numbers.end = self.numbers.end.max(after);
    }

    /// No other in the recording has it, in whatever order the nodes' batches came.
    fn id_of(&self, number: u64) -> i64 {
        let (index, nodes) = self.place;
        let on_node = self.numbers.start.wrapping_add(number);
        on_node.wrapping_mul(nodes as u64).wrapping_add(index as u64) as i64
    }

    /// For a tag of the batch that was added last.
    pub fn enclosing(&self, tag: Tag, labels: &[Label], texts: &mut Texts) -> Option<Enclosing> {
        let task = tag.task.map(|label| &labels[label as usize]);
        (tag.frame.is_some() || task.is_some()).then(|| Enclosing {
            frame: tag.frame.map(|(label, number)| {
                (texts.id(&labels[label as usize].name), self.id_of(number))
            }),
            task: task.map(|task| texts.id(&task.name)),
            task_domain: task.and_then(|task| Some(texts.id(task.domain.as_ref()?))),
        })
    }

    pub fn time_rows(&self) -> impl Iterator<Item = RegionTimeRow> {
        self.histograms.iter().flat_map(move |(label, buckets)| {
            let (kind, domain, name) = texts_of(label);
            buckets.values().map(move |bucket| RegionTimeRow {
                node: self.node.clone(),
                kind: kind.clone(),
                domain: domain.clone(),
                name: name.clone(),
                min_ns: signed(bucket.min_ns),
                max_ns: signed(bucket.max_ns),
                count: signed(bucket.count),
                total_ns: signed(bucket.total_ns),
            })
        })
    }

    pub fn complete(&self, row: NodeRow) -> NodeRow {
        let totals = &self.totals;
        NodeRow {
            resumed_ns: totals.is_steered.then(|| signed(totals.resumed_ns)),
            paused_samples: signed(totals.paused_samples),
            unsure_samples: signed(totals.unsure_samples),
            marker_calls: signed(totals.calls),
            lost_marker_calls: signed(totals.lost_calls),
            // The kernel counts on through a program's pauses, so this would not compare.
            counted_cpu_ns: row.counted_cpu_ns.filter(|_| !totals.is_steered),
            ..row
        }
    }
}

fn texts_of(Label { kind, domain, name }: &Label) -> (Text, Option<Text>, Text) {
    (kind.name().into(), domain.as_deref().map(Text::from), name.as_str().into())
}
