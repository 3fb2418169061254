//! Merges the members, or the threads, that do the same thing at the same site.

use std::collections::BTreeSet;

use fleetprof_results::Text;
use fleetprof_results::tables::FrameRow;
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};

use super::activity::{Activity, ThreadActivity};
use super::lead::{Certainty, Lead};
use super::phrases::{Phrase, absence_phrase, call_name, lead_phrase, thread_phrase};
use crate::detect::waiting::ParallelRuntime;
use crate::model::MemberId;

/// Members with the same state and call site. The details are those of the first.
#[derive(Debug, Serialize)]
pub struct StackGroup {
    #[serde(serialize_with = "by_name")]
    pub members: Vec<MemberId>,
    pub nodes: BTreeSet<Text>,
    pub state: Activity,
    pub suspect: bool,
    pub description: String,
    /// The whole stack, innermost first.
    pub functions: Vec<Text>,
    /// The program's innermost own frame, and the call that it has made.
    pub function: Option<Text>,
    pub file: Option<Text>,
    pub line: Option<i64>,
    pub call: Option<String>,
    pub blocked_on: Option<Text>,
    pub pid: Option<i64>,
    pub tid: Option<i64>,
    pub thread: Option<Text>,
    #[serde(skip)]
    pub(crate) phrase: Phrase,
    /// The frames that the tree shows, innermost first: by default, and in full.
    #[serde(skip)]
    pub(crate) path: Vec<FrameRow>,
    #[serde(skip)]
    pub(crate) frames: Vec<FrameRow>,
    #[serde(skip)]
    pub(super) certainty: Certainty,
    #[serde(skip)]
    pub(super) runtime: Option<ParallelRuntime>,
    #[serde(skip)]
    pub(super) polls: bool,
    /// It copies or reduces a message, inside MPI.
    #[serde(skip)]
    pub(super) copies: bool,
}

fn by_name<S: Serializer>(members: &[MemberId], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(members.iter().map(|id| &id.member))
}

impl StackGroup {
    fn empty(state: Activity, phrase: Phrase) -> Self {
        let (members, nodes, description, functions, path, frames) = Default::default();
        let (function, file, line, call, blocked_on, pid, tid, thread) = Default::default();
        let (suspect, polls, copies) = Default::default();
        let (certainty, runtime) = (Certainty::IfAwaited, None);
        Self {
            members,
            nodes,
            state,
            suspect,
            description,
            functions,
            function,
            file,
            line,
            call,
            blocked_on,
            pid,
            tid,
            thread,
            phrase,
            path,
            frames,
            certainty,
            runtime,
            polls,
            copies,
        }
    }

    pub(super) fn of_absent((state, members, nodes): (Activity, Vec<MemberId>, Vec<Text>)) -> Self {
        let phrase = absence_phrase(state, &members, &nodes);
        Self { members, nodes: nodes.into_iter().collect(), ..Self::empty(state, phrase) }
    }

    fn of_thread(one: &ThreadActivity, state: Activity, phrase: Phrase) -> Self {
        let mut this = Self::empty(state, phrase);
        (this.pid, this.tid, this.thread) =
            (Some(one.thread.pid), Some(one.thread.tid), one.thread.name.clone());
        this.blocked_on = one.thread.file().filter(|_| !one.is_busy).map(Text::from);
        let Some(site) = &one.site else { return this };
        let callee = site.callee.filter(|_| state != Activity::Working || site.runtime.is_some());
        this.path = callee.iter().chain(&site.path).copied().cloned().collect();
        this.frames = site.frames.iter().copied().cloned().collect();
        this.functions = site.frames.iter().map(|frame| call_name(frame).into()).collect();
        (this.call, this.runtime) = (callee.map(call_name), site.runtime);
        this.polls = site.is_polling_call();
        this.copies = site.runtime == Some(ParallelRuntime::Mpi) && one.is_copying();
        if let Some(FrameRow { function, file, line, .. }) = site.caller {
            (this.function, this.file, this.line) = (Some(function.clone()), file.clone(), *line);
        }
        this
    }
}

/// Threads that run are at another line in every sample, so only their function counts.
type GroupKey<'t> = (Activity, Option<usize>, Option<&'t Text>, Option<&'t str>);

#[derive(Default)]
pub struct Grouping<'t> {
    groups: Vec<StackGroup>,
    indices: FxHashMap<GroupKey<'t>, usize>,
}

impl<'t> Grouping<'t> {
    pub fn add_lead(&mut self, member: &MemberId, lead: &Lead<'_, 't>) {
        let is_new = !self.indices.contains_key(&key(lead.thread, lead.activity));
        let group = self.add(member, lead.thread, lead.activity, || lead_phrase(lead));
        group.certainty = if is_new { lead.certainty } else { group.certainty.min(lead.certainty) };
    }

    pub fn add_thread(&mut self, member: &MemberId, one: &ThreadActivity<'t>) {
        self.add(member, one, one.activity, || thread_phrase(one));
    }

    fn add(
        &mut self,
        member: &MemberId,
        one: &ThreadActivity<'t>,
        state: Activity,
        phrase: impl Fn() -> Phrase,
    ) -> &mut StackGroup {
        let index = *self.indices.entry(key(one, state)).or_insert_with(|| {
            self.groups.push(StackGroup::of_thread(one, state, phrase()));
            self.groups.len() - 1
        });
        let group = &mut self.groups[index];
        if group.members.last() != Some(member) {
            group.members.push(member.clone());
            group.nodes.insert(member.node.clone());
        }
        if group.blocked_on.as_deref().is_some_and(|file| Some(file) != one.thread.file()) {
            group.phrase.has_other_files = true;
        }
        group
    }

    pub fn into_groups(self) -> Vec<StackGroup> {
        self.groups
    }
}

fn key<'t>(one: &ThreadActivity<'t>, state: Activity) -> GroupKey<'t> {
    let site = one.site.as_deref();
    match state {
        Activity::Working | Activity::Looping => {
            (state, None, site.and_then(|site| site.caller).map(|frame| &frame.function), None)
        }
        Activity::Waiting | Activity::Stopped => (state, site.map(|site| site.id), None, None),
        _ => (state, site.map(|site| site.id), None, one.thread.call()),
    }
}
