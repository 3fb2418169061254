//! Folded stacks: `outer;inner WEIGHT`, as flame graph tools read them.

use std::io::Write;

use anyhow::{Result, ensure};
use fleetprof_core::text::printable;
use fleetprof_results::plan::Plan;
use rustc_hash::FxHashMap;

use super::weights::sum_in_chunks;
use crate::model::samples::{Field, NULL, Namesakes, SampleChunk, Samples, Stacks};

const MAX_ROOTS: usize = 6;

/// Each stack begins with a frame for each of `roots`. The filter must name an event,
/// except in a stack dump.
pub fn write_folded(samples: &Samples, roots: &[Field], out: &mut dyn Write) -> Result<()> {
    let is_dump = Plan::of(&samples.result.manifest).collection.is_stack_dump();
    ensure!(samples.filter.event.is_some() || is_dump, "folded stacks hold one event");
    ensure!(roots.len() <= MAX_ROOTS, "a stack has at most {MAX_ROOTS} roots");
    let stacks = samples.stacks()?;
    let namesakes = Namesakes::new([stacks]);
    let names = stacks.frames.iter().map(|frame| frame_name(&namesakes.distinct_name(frame)));
    let names = Vec::from_iter(names);
    let firsts = first_with_same_names(stacks, &names);
    let key = |chunk: &SampleChunk, row: usize| {
        let value = |index| roots.get(index).map_or(NULL, |root: &Field| chunk[*root][row]);
        (std::array::from_fn::<_, MAX_ROOTS, _>(value), firsts[chunk[Field::Stack][row] as usize])
    };
    sum_in_chunks(samples, &[roots, &[Field::Stack]].concat(), key, |sums| {
        for ((values, stack), weight) in sums {
            let root = |(field, value): (&Field, i64)| {
                let value = samples.display(*field, value).unwrap_or("-".into());
                let prefix =
                    if field.is_text() { String::new() } else { format!("{}=", field.column()) };
                frame_name(&(prefix + &value))
            };
            let roots = Vec::from_iter(roots.iter().zip(values).map(root));
            let calls = stacks.indices(stack).iter().rev().map(|index| &names[*index as usize]);
            let line = Vec::from_iter(roots.iter().chain(calls).map(String::as_str)).join(";");
            writeln!(out, "{} {weight}", if line.is_empty() { "[unknown]" } else { &line })?;
        }
        Ok(())
    })
}

/// For each stack, the first stack with the same names. Stacks that differ only in offsets share a line.
fn first_with_same_names(stacks: &Stacks, names: &[String]) -> Vec<usize> {
    let mut first_frames = FxHashMap::default();
    let numbers = names.iter().zip(0u32..).map(|(name, n)| *first_frames.entry(name).or_insert(n));
    let (numbers, mut firsts) = (Vec::from_iter(numbers), FxHashMap::default());
    Vec::from_iter((0..stacks.count()).map(|stack| {
        let path =
            Vec::from_iter(stacks.indices(stack).iter().map(|frame| numbers[*frame as usize]));
        *firsts.entry(path).or_insert(stack)
    }))
}

/// The format has no escapes, so whatever its readers would act on is replaced.
fn frame_name(name: &str) -> String {
    let mut name = printable(name.trim()).replace(';', ":");
    // A number before the weight would be taken for the weight of an earlier profile.
    if let Some((start, end)) = name.rsplit_once(char::is_whitespace)
        && end.chars().all(|c| c.is_ascii_digit() || c == '.')
    {
        name = format!("{start}_{end}");
    }
    // A line that starts with `#` would be a comment.
    if name.is_empty() || name.starts_with('#') { format!("_{name}") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_add_a_frame_a_weight_or_a_line() {
        let names = ["<[u8; 4] as Eq>::eq", "a 1\nb", "worker 12 ", "# x", "", "\x1b[2J"];
        let folded = ["<[u8: 4] as Eq>::eq", "a 1\\nb", "worker_12", "_# x", "_", "\\u{1b}[2J"];
        assert_eq!(names.map(frame_name), folded);
    }
}
