//! Which samples an analysis is about.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Result;
use rustc_hash::FxHashSet;

use super::{Batch, Field, NULL, Samples};
use crate::Text;
use crate::spans::Spans;
use crate::tables::{FrameRow, WAIT_EVENTS};

/// A sample must pass every part, and passes a list if it is empty or any item matches.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub nodes: Option<FxHashSet<Text>>,
    pub time: Option<Spans>,
    pub event: Option<Text>,
    pub ranks: Vec<RangeInclusive<i64>>,
    pub pids: Vec<RangeInclusive<i64>>,
    pub tids: Vec<RangeInclusive<i64>>,
    pub pods: Vec<Pattern>,
    pub processes: Vec<Pattern>,
    pub threads: Vec<Pattern>,
    /// Of the innermost frame.
    pub modules: Vec<Pattern>,
    /// Of any frame, as are the lines.
    pub functions: Vec<Pattern>,
    pub lines: Vec<SourceLine>,
}

/// A name, or a glob. Names such as `[kernel]` and `operator[]` match as they are written.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    glob: Option<glob::Pattern>,
}

/// `FILE`, `FILE:LINE` or `FILE:FIRST-LAST`, where FILE is the end of a path or a glob.
#[derive(Clone, Debug)]
pub struct SourceLine {
    file: Pattern,
    lines: Option<RangeInclusive<i64>>,
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Self {
        Self { text: text.into(), glob: glob::Pattern::new(text).ok() }
    }
}

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        self.text == name || self.glob.as_ref().is_some_and(|glob| glob.matches(name))
    }
}

impl FromStr for SourceLine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let forms = "write FILE, FILE:LINE or FILE:FIRST-LAST, as in solver.c:40-55";
        let Some((file, lines)) = text.rsplit_once(':') else {
            let is_file = !text.chars().all(|c| c.is_ascii_digit() || c == '-');
            return is_file.then(|| Self { file: text.into(), lines: None }).ok_or(forms);
        };
        let (first, last) = lines.split_once('-').unwrap_or((lines, lines));
        let lines = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
        let lines = lines.filter(|lines| !lines.is_empty() && !file.is_empty()).ok_or(forms)?;
        Ok(Self { file: file.into(), lines: Some(lines) })
    }
}

impl SourceLine {
    fn matches(&self, frame: &FrameRow) -> bool {
        let Some(path) = &frame.file else { return false };
        let mut ends =
            path.match_indices('/').map(|(slash, _)| &path[slash + 1..]).chain([&**path]);
        self.lines.as_ref().is_none_or(|lines| frame.line.is_some_and(|it| lines.contains(&it)))
            && ends.any(|end| self.file.matches(end))
    }
}

impl Filter {
    /// The nodes and the time that both keep. Any other part of `own` takes the place of this one's.
    pub fn refined_by(self, own: Self) -> Self {
        fn either<T>(own: Vec<T>, shared: Vec<T>) -> Vec<T> {
            if own.is_empty() { shared } else { own }
        }
        let nodes = own.nodes.map(|own| own.into_iter().filter(|it| self.keeps_node(it)).collect());
        let time = own.time.map(|own| self.clip(own));
        Self {
            nodes: nodes.or(self.nodes),
            time: time.or(self.time),
            event: own.event.or(self.event),
            ranks: either(own.ranks, self.ranks),
            pids: either(own.pids, self.pids),
            tids: either(own.tids, self.tids),
            pods: either(own.pods, self.pods),
            processes: either(own.processes, self.processes),
            threads: either(own.threads, self.threads),
            modules: either(own.modules, self.modules),
            functions: either(own.functions, self.functions),
            lines: either(own.lines, self.lines),
        }
    }

    pub fn keeps_node(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    pub fn keeps_rank(&self, rank: Option<i64>) -> bool {
        self.ranks.is_empty() || rank.is_some_and(|rank| is_in(&self.ranks, rank))
    }

    /// The part of these spans that it keeps.
    pub fn clip(&self, spans: Spans) -> Spans {
        self.time.as_ref().map(|time| time.intersection(&spans)).unwrap_or(spans)
    }

    /// Whether it keeps everything that its nodes did, so that totals by node still apply.
    pub fn keeps_whole_nodes(&self) -> bool {
        self.time.is_none()
            && self.numbers().next().is_none()
            && self.names().next().is_none()
            && !self.looks_at_stacks()
    }

    pub fn keeps_all(&self) -> bool {
        self.time.is_none() && self.columns().is_empty()
    }

    /// Those that it chooses samples by, apart from their time.
    pub fn columns(&self) -> Vec<Field> {
        let others = [
            self.nodes.as_ref().map(|_| Field::Node),
            self.event.as_ref().map(|_| Field::Event),
            self.looks_at_stacks().then_some(Field::Stack),
        ];
        let listed = self.numbers().map(|it| it.0).chain(self.names().map(|it| it.0));
        listed.chain(others.into_iter().flatten()).collect()
    }

    fn looks_at_stacks(&self) -> bool {
        !(self.modules.is_empty() && self.functions.is_empty() && self.lines.is_empty())
    }

    fn numbers(&self) -> impl Iterator<Item = (Field, &Vec<RangeInclusive<i64>>)> {
        let all = [(Field::Rank, &self.ranks), (Field::Pid, &self.pids), (Field::Tid, &self.tids)];
        all.into_iter().filter(|(_, ranges)| !ranges.is_empty())
    }

    fn names(&self) -> impl Iterator<Item = (Field, &Vec<Pattern>)> {
        [
            (Field::Pod, &self.pods),
            (Field::Process, &self.processes),
            (Field::Thread, &self.threads),
        ]
        .into_iter()
        .filter(|(_, patterns)| !patterns.is_empty())
    }
}

fn is_in(ranges: &[RangeInclusive<i64>], number: i64) -> bool {
    ranges.iter().any(|range| range.contains(&number))
}

fn any_matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name))
}

/// A filter, made ready for one scan.
pub struct Sieve<'a> {
    samples: &'a Samples<'a>,
    /// Those asked for, and those that the filter needs.
    pub fields: Vec<Field>,
    event: Option<i64>,
    waits: [i64; 2],
    stacks: Option<Vec<bool>>,
}

impl<'a> Sieve<'a> {
    pub fn new(samples: &'a Samples<'a>, asked: &[Field]) -> Result<Self> {
        let (filter, mut fields) = (&samples.filter, [asked, &[Field::Node]].concat());
        fields.extend(filter.numbers().map(|it| it.0).chain(filter.names().map(|it| it.0)));
        fields.extend(filter.time.iter().flat_map(|_| [Field::Time, Field::Event, Field::Weight]));
        fields.extend(filter.event.iter().map(|_| Field::Event));
        fields.extend(filter.looks_at_stacks().then_some(Field::Stack));
        fields.sort();
        fields.dedup();
        let stacks = fields.contains(&Field::Stack).then(|| samples.stacks()).transpose()?;
        let stacks = stacks.filter(|_| filter.looks_at_stacks()).map(|stacks| {
            let functions =
                stacks.with_any(|frame| any_matches(&filter.functions, &frame.function));
            let lines = (!filter.lines.is_empty())
                .then(|| stacks.with_any(|frame| filter.lines.iter().any(|it| it.matches(frame))));
            Vec::from_iter((0..stacks.count()).map(|stack| {
                let leaf = stacks.frames_of(stack).next();
                functions[stack]
                    && lines.as_ref().is_none_or(|lines| lines[stack])
                    && leaf.is_some_and(|leaf| any_matches(&filter.modules, &leaf.module))
            }))
        });
        let event = filter.event.as_ref().map(|event| samples.number(event));
        let waits = WAIT_EVENTS.map(|event| samples.number(event));
        Ok(Self { samples, fields, event, waits, stacks })
    }

    pub fn sift(&self, batch: &mut Batch) {
        let filter = &self.samples.filter;
        let mut kept = Vec::from_iter(batch[Field::Node].iter().map(|node| *node != NULL));
        let mut narrow = |field: Field, passes: &mut dyn FnMut(i64) -> bool| {
            // Neighbours mostly have the same value.
            let mut last = None;
            for (is_kept, &value) in kept.iter_mut().zip(&batch[field]) {
                let known = last.filter(|(seen, _)| *seen == value);
                *is_kept &= last.insert(known.unwrap_or_else(|| (value, passes(value)))).1;
            }
        };
        if let Some(event) = self.event {
            narrow(Field::Event, &mut |it| it == event);
        }
        for (field, ranges) in filter.numbers() {
            narrow(field, &mut |it| is_in(ranges, it));
        }
        for (field, patterns) in filter.names() {
            let mut known = rustc_hash::FxHashMap::default();
            let matches = |it| self.samples.text(it).is_some_and(|it| any_matches(patterns, &it));
            narrow(field, &mut |it| *known.entry(it).or_insert_with(|| matches(it)));
        }
        if let Some(stacks) = &self.stacks {
            narrow(Field::Stack, &mut |it| stacks[it as usize]);
        }
        if let Some(time) = &filter.time {
            (0..batch.rows()).for_each(|row| kept[row] &= self.cut(batch, row, time));
        }
        batch.retain(&kept);
    }

    /// Returns whether anything is left. A wait lasts from its time for its weight.
    fn cut(&self, batch: &mut Batch, row: usize, time: &Spans) -> bool {
        let start = batch[Field::Time][row];
        if !self.waits.contains(&batch[Field::Event][row]) {
            return time.contains(start);
        }
        let wait = start..start.saturating_add(batch[Field::Weight][row]);
        let Some(first) = time.clip(wait.clone()).next() else { return false };
        (batch[Field::Time][row], batch[Field::Weight][row]) = (first.start, time.overlap_ns(wait));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_as_written_or_as_globs() {
        let matches = |pattern: &str, name| Pattern::from(pattern).matches(name);
        assert!(matches("[kernel]", "[kernel]") && matches("operator[]", "operator[]"));
        assert!(matches("lib*.so*", "libm.so.6") && matches("web/*", "web/api-7"));
        assert!(!matches("solve", "solve_fast"));
    }

    #[test]
    fn a_source_line_matches_whole_parts_of_a_path() {
        let frame = FrameRow {
            file: Some("/src/app/solver.c".into()),
            line: Some(42),
            ..Default::default()
        };
        let matches = |text: &str| text.parse::<SourceLine>().unwrap().matches(&frame);
        assert!(
            ["solver.c", "app/solver.c:42", "/src/app/solver.c:40-55", "*.c"].map(matches)
                == [true; 4]
        );
        assert!(["olver.c", "solver.c:43", "lib/solver.c"].map(matches) == [false; 3]);
        assert!(
            ["42", "solver.c:", ":4", "solver.c:9-3"]
                .iter()
                .all(|it| it.parse::<SourceLine>().is_err())
        );
    }
}
