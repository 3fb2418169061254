//! The sections that hold a batch's [`Markers`].

use anyhow::Result;

use super::Section::*;
use super::Sections;
use crate::batch::numbers::{unzigzag, zigzag};
use crate::batch::{Markers, Pid, Region, Tag, Tid};
use crate::time::{NodeTime, Span};

/// The value before, in a column that holds the step from each to the next.
#[derive(Default)]
struct Steps(i64);

impl Steps {
    fn to(&mut self, value: i64) -> u64 {
        zigzag(value.wrapping_sub(std::mem::replace(&mut self.0, value)))
    }

    fn take(&mut self, step: u64) -> i64 {
        self.0 = self.0.wrapping_add(unzigzag(step));
        self.0
    }
}

fn optional(label: Option<u32>) -> u64 {
    label.map_or(0, |label| u64::from(label) + 1)
}

fn label_in(number: u64) -> Option<u32> {
    number.checked_sub(1).map(|label| label as u32)
}

impl Sections<'_> {
    pub(super) fn put_markers(&mut self, markers: &Markers) -> Result<()> {
        let Markers { labels, tags, regions, buckets, gating } = markers;
        let [mut frame_numbers, mut numbers, mut ends] = <[Steps; 3]>::default();
        let (tags, regions) = (|| tags.iter(), || regions.iter());
        self.put(Labels, labels)?;
        self.put_numbers(TagResumed, tags().map(|tag| tag.is_resumed.into()))?;
        self.put_numbers(TagFrame, tags().map(|tag| optional(tag.frame.map(|it| it.0))))?;
        let frames = tags().map(|tag| tag.frame.map_or(0, |it| frame_numbers.to(it.1 as i64)));
        self.put_numbers(TagFrameNumber, frames)?;
        self.put_numbers(TagTask, tags().map(|tag| optional(tag.task)))?;
        self.put_numbers(RegionLabel, regions().map(|it| it.label.into()))?;
        self.put_numbers(RegionNumber, regions().map(|it| numbers.to(it.number as i64)))?;
        self.put_numbers(RegionPid, regions().map(|it| (it.pid.0 as u32).into()))?;
        self.put_numbers(RegionTid, regions().map(|it| (it.tid.0 as u32).into()))?;
        self.put_numbers(RegionEnd, regions().map(|it| ends.to(it.span.end.0)))?;
        let lengths = regions().map(|it| it.span.end.0.wrapping_sub(it.span.start.0) as u64);
        self.put_numbers(RegionLength, lengths)?;
        self.put_numbers(RegionCounted, regions().map(|it| it.is_counted.into()))?;
        self.put(Buckets, buckets)?;
        self.put(Gating, Some(gating).filter(|it| **it != Default::default()).as_slice())
    }

    pub(super) fn markers(&self) -> Result<Markers> {
        let [mut frame_numbers, mut numbers, mut ends] = <[Steps; 3]>::default();
        let columns = [TagResumed, TagFrame, TagFrameNumber, TagTask];
        let tags = self.rows(columns, |[resumed, frames, steps, tasks]| {
            let (frame, step) = (label_in(frames.take()?), steps.take()?);
            Some(Tag {
                is_resumed: resumed.take::<u8>()? != 0,
                frame: frame.map(|label| (label, frame_numbers.take(step) as u64)),
                task: label_in(tasks.take()?),
            })
        })?;
        let columns = [
            RegionLabel,
            RegionNumber,
            RegionPid,
            RegionTid,
            RegionEnd,
            RegionLength,
            RegionCounted,
        ];
        let regions = self.rows(columns, |[label, number, pid, tid, end, length, counted]| {
            let end = ends.take(end.take()?);
            let start = end.wrapping_sub(length.take::<u64>()? as i64);
            Some(Region {
                label: label.take()?,
                number: numbers.take(number.take()?) as u64,
                pid: Pid(pid.take::<u32>()? as i32),
                tid: Tid(tid.take::<u32>()? as i32),
                span: Span::new(NodeTime(start), NodeTime(end)),
                is_counted: counted.take::<u8>()? != 0,
            })
        })?;
        Ok(Markers {
            labels: self.get(Labels)?,
            tags,
            regions,
            buckets: self.get(Buckets)?,
            gating: self.get(Gating)?.pop().unwrap_or_default(),
        })
    }
}
