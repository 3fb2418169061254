//! The text of `fleetprof stacks`: the verdict, and then the members' stacks merged into one tree.

use std::collections::BTreeSet;

use fleetprof_core::text::{
    format_duration, format_notes, pluralize, printable, truncate_middle, wrap_line,
};
use itertools::Itertools;

use crate::detect::hang::{Activity, StackGroup, StackReport, call_name, located};
use crate::model::member_ranges::name_ranges;

/// These limits keep the tree of any job within a screen.
const MAX_LINES: usize = 30;
const MAX_NOTES: usize = 3;
const MAX_LABEL_CHARS: usize = 24;

/// A run of frames without a branch keeps this many at its outer and its inner end.
const OUTER_FRAMES: usize = 2;
const INNER_FRAMES: usize = 4;

/// The groups whose members label a line, and its text.
type Line<'a> = (Vec<&'a StackGroup>, String);

#[derive(Default)]
struct Node<'a> {
    text: String,
    groups: Vec<&'a StackGroup>,
    children: Vec<Node<'a>>,
}

impl<'a> Node<'a> {
    fn insert(&mut self, mut path: impl Iterator<Item = String>, group: &'a StackGroup) {
        self.groups.push(group);
        let Some(text) = path.next() else { return };
        let index =
            self.children.iter().position(|child| child.text == text).unwrap_or_else(|| {
                self.children.push(Self { text, ..Self::default() });
                self.children.len() - 1
            });
        self.children[index].insert(path, group);
    }

    /// Adds a line for this node and for each below it.
    fn write(&self, [first, rest]: [&str; 2], is_whole: bool, lines: &mut Vec<Line<'a>>) {
        let mut run = vec![self];
        while let Some(child) = run.last().and_then(|node| node.children.iter().exactly_one().ok())
        {
            run.push(child);
        }
        let mut texts = Vec::from_iter(run.iter().map(|node| node.text.clone()));
        if !is_whole && texts.len() > OUTER_FRAMES + INNER_FRAMES + 2 {
            let skipped = OUTER_FRAMES..texts.len() - INNER_FRAMES - 1;
            texts.splice(skipped.clone(), [format!("… {} frames", skipped.len())]);
        }
        lines.push((self.groups.clone(), format!("{first}{}", texts[0])));
        lines.extend(texts[1..].iter().map(|text| (Vec::new(), format!("{rest}{text}"))));
        let children = &run[run.len() - 1].children;
        for (index, child) in children.iter().enumerate() {
            let marks =
                if index + 1 == children.len() { ["└─ ", "   "] } else { ["├─ ", "│  "] };
            let [first, rest] = marks.map(|mark| format!("{rest}{mark}"));
            child.write([&first, &rest], is_whole, lines);
        }
    }
}

/// A group's frames from the outermost, and then what it does there.
fn path(group: &StackGroup, is_lead: bool, is_whole: bool) -> impl Iterator<Item = String> {
    let frames = if is_whole { &group.frames } else { &group.path };
    let has_callee = group.call.is_some() && !is_whole;
    let frames = frames.iter().enumerate().rev().map(move |(depth, frame)| {
        if depth == 0 && has_callee { call_name(frame) } else { located(frame) }
    });
    let mut state = match group.state {
        Activity::Waiting if is_lead => "waiting".into(),
        _ => group.phrase.brief(!is_lead || group.members.len() == 1),
    };
    if let (Some(tid), [member]) = (group.tid, &group.members[..])
        && (group.suspect || !is_lead)
    {
        state += &format!(", thread {tid} on {}", member.node);
    }
    let bare = state.strip_prefix("is ").or(state.strip_prefix("are "));
    let state = bare.filter(|_| is_lead).unwrap_or(&state);
    frames.chain([format!("[{}{state}]", if is_lead { "" } else { "another thread " })])
}

impl StackReport {
    /// `is_whole` shows every group and frame, however long that gets. Only a `width` cuts lines.
    pub fn to_text(&self, is_whole: bool, width: Option<usize>) -> String {
        let width = width.unwrap_or(usize::MAX);
        // The suspects' other threads matter more than the smaller groups that only wait.
        let suspects = BTreeSet::from_iter(&self.suspects);
        let is_of_suspect =
            |group: &StackGroup| group.members.iter().all(|id| suspects.contains(&id.member));
        let largest = self.groups.iter().position(|group| !group.suspect);
        let leads = self.groups.iter().enumerate().map(|(index, group)| {
            (
                if Some(index) == largest {
                    0
                } else if group.suspect {
                    1
                } else {
                    3
                },
                group,
                true,
            )
        });
        let others = self
            .other_threads
            .iter()
            .map(|group| (if is_of_suspect(group) { 2 } else { 4 }, group, false));
        let all = Vec::from_iter(leads.chain(others).sorted_by_key(|(priority, ..)| *priority));
        let lines_of = |count: usize| {
            let (mut root, mut lines) = (Node::default(), Vec::new());
            all[..count].iter().for_each(|(_, group, is_lead)| {
                root.insert(path(group, *is_lead, is_whole), group)
            });
            root.children.iter().for_each(|child| child.write(["", ""], is_whole, &mut lines));
            lines
        };
        let fitting =
            (1..=all.len()).take_while(|count| *count <= 2 || lines_of(*count).len() <= MAX_LINES);
        let count = if is_whole { all.len() } else { fitting.count() };
        let heading = (format!("{}s", self.by.noun()), "stack, from the outermost call".to_owned());
        let labelled = lines_of(count).into_iter().map(|(groups, text)| {
            let names = groups.iter().flat_map(|group| &group.members).map(|id| &*id.member);
            (name_ranges(names, MAX_LABEL_CHARS), text)
        });
        let lines = Vec::from_iter([heading].into_iter().chain(labelled));
        let label_width = lines.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        let text_width =
            if is_whole { usize::MAX } else { width.saturating_sub(label_width + 2).max(20) };
        let tree = lines.iter().map(|(label, text)| {
            format!(
                "{:label_width$}  {}\n",
                printable(label),
                truncate_middle(&printable(text), text_width)
            )
        });
        let notes =
            &self.notes[..self.notes.len().min(if is_whole { usize::MAX } else { MAX_NOTES })];
        let summary =
            wrap_line(&self.summary(all.len() - count, self.notes.len() - notes.len()), width, "");
        format!(
            "{}\n{}\n{summary}{}",
            wrap_line(&self.verdict, width, ""),
            String::from_iter(tree),
            format_notes(notes, width)
        )
    }

    fn summary(&self, hidden_stacks: usize, hidden_notes: usize) -> String {
        let watched = format!(
            "Watched {} for {}.",
            pluralize(self.threads as u64, "thread"),
            format_duration(self.watched_ns)
        );
        let hidden = [
            (self.folded_threads, "idle thread"),
            (hidden_stacks, "more stack"),
            (hidden_notes, "more note"),
        ];
        match hidden
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, noun)| pluralize(*count as u64, noun))
            .join(", ")
        {
            none if none.is_empty() => watched,
            hidden => format!("{watched} --full also shows {hidden}."),
        }
    }
}
