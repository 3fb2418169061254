//! Puts together the verdict and the groups, for a stack dump or for the end of a recording.

use std::ops::Range;

use anyhow::Result;
use fleetprof_core::text::group_by_message;
use fleetprof_results::Text;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::absent::Absent;
use super::activity::{Activity, ThreadActivity};
use super::groups::{Grouping, StackGroup};
use super::lead::{Lead, MemberThreads};
use super::sites::Sites;
use super::threads::read_threads;
use super::traffic::HangMetrics;
use super::verdict::{Evidence, HangStatus, judge, subject};
use crate::model::{MemberId, MemberKind, OptionMismatch, Profile};

/// How much of a recording's end is shown, if the job was not quiet there.
const LAST_MOMENTS_NS: i64 = 2_000_000_000;

/// The result of `fleetprof stacks`. Its serialized form is that command's JSON.
#[derive(Debug, Serialize)]
pub struct StackReport {
    pub recording: String,
    pub verdict: String,
    pub status: HangStatus,
    pub by: MemberKind,
    pub start_ns: i64,
    pub watched_ns: i64,
    pub suspects: Vec<Text>,
    /// Each member is in one. The suspects' come first.
    pub groups: Vec<StackGroup>,
    /// The members' other threads, without the idle ones unless all were asked for.
    pub other_threads: Vec<StackGroup>,
    pub threads: usize,
    pub folded_threads: usize,
    pub notes: Vec<String>,
}

impl StackReport {
    /// For a stack dump, or else for the last seconds of a recording.
    pub fn new(profile: &Profile, shows_all_threads: bool) -> Result<Self> {
        let (metrics, recording) =
            (HangMetrics::read(profile.result())?, profile.result().recording()?);
        if profile.plan.collection.is_stack_dump() {
            return Self::read(
                profile,
                &metrics,
                recording.start_ns..recording.end_ns,
                shows_all_threads,
            );
        }
        match metrics.quiet_tail(profile) {
            Some(tail) => Self::read(profile, &metrics, tail, shows_all_threads),
            None => {
                let time =
                    recording.start_ns.max(recording.end_ns - LAST_MOMENTS_NS)..recording.end_ns;
                let report = Self::read(profile, &metrics, time, shows_all_threads)?;
                let why = "the recording has ended, and its job was not stuck then; `fleetprof compare` says what made it slow";
                if report.status == HangStatus::Progressing {
                    Ok(report)
                } else {
                    Err(OptionMismatch(why.into()).into())
                }
            }
        }
    }

    /// The report of a stack dump, or of a recording that ended while its job was stuck.
    pub fn if_relevant(profile: &Profile) -> Result<Option<Self>> {
        if !profile.samples.filter.keeps_all() || profile.plan.target.is_system_wide() {
            return Ok(None);
        } else if profile.plan.collection.is_stack_dump() {
            return Self::new(profile, false).map(Some);
        }
        let metrics = HangMetrics::read(profile.result())?;
        let report =
            metrics.quiet_tail(profile).map(|tail| Self::read(profile, &metrics, tail, false));
        Ok(report.transpose()?.filter(|report| report.status == HangStatus::Stuck))
    }

    fn read(
        profile: &Profile,
        metrics: &HangMetrics,
        time: Range<i64>,
        shows_all_threads: bool,
    ) -> Result<Self> {
        let is_dump = profile.plan.collection.is_stack_dump();
        let (threads, watched_ns) = read_threads(profile, &time, is_dump)?;
        let by = if threads.iter().any(|thread| thread.rank.is_some()) {
            MemberKind::Rank
        } else {
            MemberKind::Node
        };
        let (members, sites) = (profile.members(by)?, Sites::new(profile.samples.stacks()?));
        let mut by_member = FxHashMap::<_, Vec<_>>::default();
        for thread in &threads {
            by_member
                .entry((thread.node, thread.rank))
                .or_default()
                .push(ThreadActivity::new(thread, &sites));
        }
        let (mut leads, mut others, mut shown) = (Grouping::default(), Grouping::default(), 0);
        let mut parts = Vec::new();
        for member in members {
            let key = (member.node, member.id.rank);
            let Some(own) = by_member.get_mut(&key) else { continue };
            let workers =
                if by == MemberKind::Node { take_workers(&member.id, own) } else { Vec::new() };
            if workers.is_empty() {
                parts.push((member.id.clone(), std::mem::take(own)));
            }
            parts.extend(workers);
        }
        for (id, own) in &parts {
            let Some(lead) = MemberThreads(own).lead() else { continue };
            leads.add_lead(id, &lead);
            let is_shown = |one: &&ThreadActivity| {
                one.thread.tid != lead.thread.thread.tid
                    && (shows_all_threads || is_telling(one, &lead))
            };
            shown += 1 + own.iter().filter(is_shown).map(|one| others.add_thread(id, one)).count();
        }
        // The rest are those of launchers.
        for one in by_member
            .values()
            .flatten()
            .filter(|_| shows_all_threads)
            .sorted_by_key(|one| (one.thread.node, one.thread.tid))
        {
            others.add_thread(&profile.nodes()[one.thread.node].id, one);
            shown += 1;
        }
        let ids = Vec::from_iter(members.iter().map(|member| member.id.clone()));
        let absent = Absent::find(profile, (by, &ids), (&threads, &time), metrics);
        let notes = notes(profile, &absent);
        let (traffic, has_unmeasured_traffic) = metrics.traffic(&time);
        let has_ranks_elsewhere = !absent.elsewhere.is_empty();
        let is_absence_unsure = absent.is_unsure;
        let mut groups = leads.into_groups();
        groups.extend(absent.groups.into_iter().map(StackGroup::of_absent));
        let evidence = Evidence {
            traffic,
            has_unmeasured_traffic,
            has_ranks_elsewhere,
            is_absence_unsure,
            watched_ns,
        };
        let (status, verdict) = judge(&mut groups, &evidence);
        let mut other_threads = others.into_groups();
        other_threads.sort_by_key(|group| (group.state, group.members.len()));
        for group in groups.iter_mut().chain(&mut other_threads) {
            group.description = group.phrase.whole(group.members.len() == 1);
        }
        let suspects = groups.iter().filter(|group| group.suspect).flat_map(|group| &group.members);
        Ok(Self {
            recording: profile.result().manifest.recording.clone(),
            verdict,
            status,
            by,
            start_ns: time.start,
            watched_ns,
            suspects: suspects.map(|id| id.member.clone()).collect(),
            groups,
            other_threads,
            threads: threads.len(),
            folded_threads: threads.len() - shown,
            notes,
        })
    }
}

/// Makes a member of each worker that has no rank, and leaves their launcher's threads.
fn take_workers<'t>(
    node: &MemberId,
    threads: &mut Vec<ThreadActivity<'t>>,
) -> Vec<(MemberId, Vec<ThreadActivity<'t>>)> {
    let member = |own: Vec<&ThreadActivity<'t>>| {
        let member = format!("{}:{}", node.node, own[0].thread.pid).into();
        (MemberId { member, ..node.clone() }, Vec::from_iter(own.into_iter().cloned()))
    };
    let workers = Vec::from_iter(MemberThreads(threads).workers().into_iter().map(member));
    let taken =
        FxHashSet::from_iter(workers.iter().flat_map(|(_, own)| own).map(|one| one.thread.pid));
    threads.retain(|one| !taken.contains(&one.thread.pid));
    workers
}

/// Whether a thread is worth showing beside its member's lead.
fn is_telling(one: &ThreadActivity, lead: &Lead) -> bool {
    use Activity::*;
    match one.activity {
        _ if lead
            .cycle
            .iter()
            .chain(&lead.main)
            .any(|other| other.thread.tid == one.thread.tid) =>
        {
            true
        }
        Waiting | Uninterruptible => true,
        Working => one.is_busy && one.site.as_ref().is_some_and(|site| site.caller.is_some()),
        Looping => one.is_busy,
        Blocked | Locked => one.has_own_frame(),
        Sleeping => one.has_line() && matches!(lead.activity, Idle | Locked),
        _ => false,
    }
}

fn notes(profile: &Profile, absent: &Absent) -> Vec<String> {
    let unreachable = absent.unreachable.iter().map(|(node, reason)| (&**node, reason.to_string()));
    let nodes = profile.samples.nodes.iter().filter(|_| profile.plan.collection.is_stack_dump());
    let warnings =
        nodes.flat_map(|row| row.warnings.iter().map(|warning| (&*row.node, warning.to_string())));
    let mut notes = group_by_message(unreachable.chain(warnings));
    notes.extend((!absent.elsewhere.is_empty()).then(|| {
        let ranks = subject(&absent.elsewhere).to_lowercase();
        format!("the job also has {ranks}; to see all its hosts, use --slurm-job, or --ssh with --process")
    }));
    notes
}
