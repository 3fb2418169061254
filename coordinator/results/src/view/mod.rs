//! A result as one HTML file, which needs nothing else. Its scripts and style are in `page/`.

mod axis;
mod charts;
mod cube;
mod events;
mod html;
mod members;
mod packing;
mod quality;
mod tree;
mod verdict;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::compare::{By, Comparison, Options, waiting};
use crate::render::{duration, grouped};
use crate::report::{Inlined, Report};
use crate::samples::{Field, Filter, Samples, Sum};
use crate::{ResultFolder, Text};
use axis::Axis;
use charts::{Charts, PARTS};
use cube::Packed;
use events::Event;
use members::{Member, Members};
use packing::{Block, Coarsened, NAME_LENGTH, SENTENCE_LENGTH, shortened};
use quality::Quality;
use verdict::Verdict;

/// In base64, and with the scripts, this makes a page of under 10 MB.
const DATA_BYTES: usize = 7_200_000;
const COVERAGE_BYTES: usize = 400_000;

/// The cubes get at least this, even in a fleet whose names alone would fill the page.
const LEAST_CUBE_BYTES: usize = 2_000_000;

const MOST_EVENTS: usize = 12;
const MOST_WORDS: usize = 200;

/// The page's `Summary`.
#[derive(Serialize)]
struct Summary<'a> {
    recording: &'a str,
    version: String,
    command_line: Vec<String>,
    started_ms: i64,
    axis: Axis,
    by: By,
    members: &'a [Member],
    pauses: &'a [[i64; 2]],
    verdict: Verdict,
    #[serde(flatten)]
    quality: Quality,
    events: &'a [Event],
    coarsened: Coarsened,
}

pub fn page(result: &ResultFolder, options: &Options) -> Result<String> {
    let (manifest, mut coarsened) = (&result.manifest, Coarsened::default());
    let comparison = Comparison::of(result, options)?;
    let report = Report::of(result, Inlined::ToOuter)?;
    let frequency_hz = report.nodes.iter().filter_map(|it| it.row.frequency_hz).min();
    let axis = Axis::new(report.start_ns..report.end_ns, frequency_hz.unwrap_or(i64::MAX));
    let quality = Quality::of(&report, &axis, &mut coarsened);
    // The rest of it can be large.
    let Report { events: event_rows, .. } = { report };

    let samples = Samples::new(result, Filter::default())?;
    let sums = samples.sum_by([Field::Node, Field::Rank, Field::Event])?;
    let sampled = sums.keys().map(|&[node, rank, _]| [node, rank]);
    let by_rank = comparison.by == By::Rank;
    let mut members = Members::of(&samples, by_rank, sampled, &axis, &mut coarsened)?;
    let verdict = Verdict::of(&comparison, &samples, &mut members, &axis, &mut coarsened);
    let mut by_event = BTreeMap::<Text, Sum>::new();
    for ([.., event], sum) in sums {
        by_event.entry(samples.text(event).unwrap_or_default()).or_default().add(sum);
    }
    let mut events = Event::all(by_event, &event_rows, &samples, &members);
    coarsened.keep_first(&mut events, MOST_EVENTS, "sampled events");

    let mut command_line =
        Vec::from_iter(manifest.command_line.iter().map(|word| shortened(word, SENTENCE_LENGTH)));
    coarsened.keep_first(&mut command_line, MOST_WORDS, "words of the command line");
    let mut summary = Summary {
        recording: &shortened(&manifest.recording, NAME_LENGTH),
        version: shortened(&manifest.fleetprof_version, NAME_LENGTH),
        command_line,
        started_ms: axis.start_ns / 1_000_000,
        axis,
        by: comparison.by,
        members: &members.all,
        pauses: &members.pauses,
        verdict,
        quality,
        events: &events,
        coarsened,
    };

    let stacks = samples.stacks()?;
    let is_waiting =
        waiting::runtimes(stacks, &options.waiting).iter().map(Option::is_some).collect();
    let charts = Charts::new(stacks, &members, axis, is_waiting);
    let mut blocks = cubes(&charts, &samples, &mut summary)?;
    blocks.push(("summary".into(), Block::headed(&summary)?.deflated()?));
    Ok(html::assemble(summary.recording, &summary.verdict.sentence, &blocks))
}

/// Shares out what the summary leaves of the budget, and adds to it what had to give.
fn cubes(
    charts: &Charts,
    samples: &Samples,
    summary: &mut Summary,
) -> Result<Vec<(String, Vec<u8>)>> {
    let coverage = charts.coverage(COVERAGE_BYTES)?;
    let taken = Block::headed(summary)?.deflated()?.len() + coverage.bytes.len();
    let mut left = DATA_BYTES.saturating_sub(taken).max(LEAST_CUBE_BYTES);
    let mut blocks = vec![("coverage".to_owned(), coverage.bytes)];
    // The first event comes last, so that it gets half and whatever the others did not need.
    let others = summary.events.len() - 1;
    let for_each_other = left / 2 / others.max(1);
    for (place, event) in summary.events.iter().enumerate().rev() {
        let cubes = charts.of(samples, event, if place == 0 { left } else { for_each_other })?;
        let bins = cubes.iter().map(|it| it.bins_in_slice).fold(coverage.bins_in_slice, u32::max);
        for loss in losses(&cubes, i64::from(bins) * summary.axis.bin_ns, bins > 1) {
            summary.coarsened.say(format!("For {}, {loss}.", event.event));
        }
        for (cube, part) in cubes.into_iter().zip(PARTS) {
            left = left.saturating_sub(cube.bytes.len());
            blocks.push((format!("{}-{place}", part.name), cube.bytes));
        }
    }
    Ok(blocks)
}

fn losses(cubes: &[Packed], slice_ns: i64, is_widened: bool) -> Vec<String> {
    let on_time =
        is_widened.then(|| format!("a selection of time snaps to {}", duration(slice_ns)));
    let on_frames =
        cubes.iter().zip(PARTS).filter(|(cube, _)| cube.kept_frames < cube.grown_frames);
    let on_frames = on_frames.map(|(cube, part)| {
        let [folded, all] =
            [cube.grown_frames - cube.kept_frames, cube.grown_frames].map(|it| grouped(it as u64));
        format!("the smallest {folded} of {all} {}", part.folding)
    });
    on_time.into_iter().chain(on_frames).collect()
}
