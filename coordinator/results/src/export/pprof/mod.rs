//! A gzipped pprof profile, with a sample type for each event.
//!
//! Protocol buffers that follow each other read as one, so the profile is written in pieces.

mod catalog;
mod messages;

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::weights::{EventTotal, each_lot};
use crate::samples::{Batch, Field, Samples};
use crate::tables::CPU_CLOCK;
use catalog::Catalog;
use messages::{Label, Profile, Sample, ValueType};

/// All are text, since pprof drops a label whose number is 0, as a rank's can be.
const LABELS: [Field; 9] = [
    Field::Node,
    Field::Rank,
    Field::Pod,
    Field::Container,
    Field::Process,
    Field::Pid,
    Field::Thread,
    Field::Tid,
    Field::Wait,
];

const SAMPLES_PER_PIECE: usize = 4096;

/// `events` are those of [`super::event_totals`].
pub fn write_pprof(samples: &Samples, events: &[EventTotal], out: &mut dyn Write) -> Result<()> {
    let mut catalog = Catalog::new(samples.stacks()?);
    let mut gzip = GzEncoder::new(out, Compression::fast());
    describe(samples, events, &mut catalog)?;
    let events = Vec::from_iter(events.iter().map(|total| samples.number(&total.event)));
    let key = |batch: &Batch, row: usize| {
        let value = |field| batch[field][row];
        (LABELS.map(value), value(Field::Event), value(Field::Stack))
    };
    each_lot(samples, &[&LABELS[..], &[Field::Stack]].concat(), key, |lot| {
        for ((labels, event, stack), weight) in lot {
            let label = |(field, value): (Field, i64)| {
                let text = catalog.string(&samples.spell(field, value)?);
                Some(Label { key: catalog.string(field.column()), text })
            };
            let sample = Sample {
                label: LABELS.into_iter().zip(labels).filter_map(label).collect(),
                location_id: catalog.locations_of(stack as usize),
                value: events.iter().map(|it| if *it == event { weight } else { 0 }).collect(),
            };
            catalog.unwritten.sample.push(sample);
            if catalog.unwritten.sample.len() == SAMPLES_PER_PIECE {
                gzip.write_all(&std::mem::take(&mut catalog.unwritten).encode_to_vec())?;
            }
        }
        Ok(())
    })?;
    let rest = std::mem::take(&mut catalog.unwritten);
    gzip.write_all(&Profile { mapping: catalog.into_mappings(), ..rest }.encode_to_vec())?;
    gzip.finish()?;
    Ok(())
}

fn describe(samples: &Samples, events: &[EventTotal], catalog: &mut Catalog) -> Result<()> {
    let mut types = Vec::from_iter(events.iter().map(|total| (&*total.event, total.is_time)));
    // pprof refuses a profile with no type, even if it has no samples either.
    types.extend(types.is_empty().then_some((CPU_CLOCK, true)));
    for (event, is_time) in &types {
        let unit = catalog.string(if *is_time { "nanoseconds" } else { "count" });
        let name = catalog.string(event);
        catalog.unwritten.sample_type.push(ValueType { name, unit });
    }
    let recording = samples.result.recording()?;
    let time = samples.filter.clip(std::iter::once(recording.start_ns..recording.end_ns).collect());
    let comment =
        catalog.string(&format!("fleetprof recording {}", samples.result.manifest.recording));
    let profile = &mut catalog.unwritten;
    profile.default_sample_type = profile.sample_type[0].name;
    profile.time_nanos = time.extent().map_or(recording.start_ns, |extent| extent.start);
    profile.duration_nanos = time.total_ns();
    profile.comment.push(comment);
    Ok(())
}
