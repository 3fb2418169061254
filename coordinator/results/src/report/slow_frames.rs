//! What ran during the slow frames.

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::functions::{self, HotFunction};
use super::{CPU_CLOCK, Inlined};
use crate::tables::{RegionRow, SampleRow};
use crate::{ResultFolder, Text};

/// By node and pid. The spans are in order, and each ends no sooner than those before it.
type Spans<'a> = FxHashMap<(&'a str, i64), Vec<(i64, i64)>>;

pub fn functions(
    result: &ResultFolder,
    inlined: Inlined,
    slow: &[RegionRow],
) -> Result<Vec<HotFunction>> {
    if slow.is_empty() {
        return Ok(Vec::new());
    }
    let ids = FxHashSet::from_iter(slow.iter().filter_map(|frame| frame.region_id));
    let (spans, mut sums) =
        (uncarried(result, slow)?, FxHashMap::<[Text; 3], (i64, i64)>::default());
    let columns = [
        "node",
        "pid",
        "time_ns",
        "event",
        "weight",
        "frame_region_id",
        inlined.field().column(),
        "module",
    ];
    result.each_row(&columns, |row: SampleRow| {
        let is_in_span = spans.get(&(&*row.node, row.pid)).is_some_and(|spans| {
            let begun = &spans[..spans.partition_point(|(start, _)| *start <= row.time_ns)];
            begun.last().is_some_and(|(_, end)| row.time_ns < *end)
        });
        let is_slow = is_in_span || row.frame_region_id.is_some_and(|id| ids.contains(&id));
        if is_slow && &*row.event == CPU_CLOCK {
            let function = match inlined {
                Inlined::ToOuter => row.outer_function,
                Inlined::ToItself => row.function,
            };
            let (samples, weight) = sums.entry([function, row.module, row.node]).or_default();
            (*samples, *weight) = (*samples + 1, *weight + row.weight);
        }
    })?;
    let parts = sums.iter().map(|(names, (samples, ns))| (names.each_ref(), *samples, *ns));
    Ok(functions::in_cpu_time(functions::rank(parts)))
}

/// A frame that is submitted afterwards, or only holds inner ones, is on no sample. It stands for
/// all that its process did meanwhile.
fn uncarried<'a>(result: &ResultFolder, slow: &'a [RegionRow]) -> Result<Spans<'a>> {
    let mut frames = FxHashMap::from_iter(slow.iter().map(|frame| (frame.region_id, frame)));
    result.each_row(&["frame_region_id"], |row: SampleRow| {
        frames.remove(&row.frame_region_id);
    })?;
    let mut frames = Vec::from_iter(frames.into_values());
    frames.sort_unstable_by_key(|frame| frame.start_ns);
    let mut all = Spans::default();
    for frame in frames {
        let Some(process) = frame.node.as_deref().zip(frame.pid) else { continue };
        let spans = all.entry(process).or_default();
        let end = spans.last().map_or(frame.end_ns, |(_, end)| frame.end_ns.max(*end));
        spans.push((frame.start_ns, end));
    }
    Ok(all)
}
