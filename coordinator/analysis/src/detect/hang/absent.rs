//! Accounts for the members of which no thread was seen.

use std::collections::BTreeSet;
use std::ops::Range;

use fleetprof_results::Text;
use fleetprof_results::tables::{NO_RANKS_LEFT, NodeRow};

use super::activity::Activity;
use super::threads::WatchedThread;
use super::traffic::HangMetrics;
use crate::model::{MemberId, MemberKind, Profile};

/// A size that a launcher's variable gives is not trusted beyond this.
const MAX_JOB_SIZE: i64 = 1 << 22;

/// Parts of the messages for a host that may well be up: from ssh, or about an older agent.
const REFUSALS: [&str; 4] = ["denied", "host key", "resolve", "upgrade"];

#[derive(Default)]
pub struct Absent {
    /// Members that have ended or are unreachable, with the nodes that they may be on.
    pub groups: Vec<(Activity, Vec<MemberId>, Vec<Text>)>,
    /// Ranks that probably run on hosts which were not selected.
    pub elsewhere: Vec<MemberId>,
    /// The nodes that did not answer, each with the reason.
    pub unreachable: Vec<(Text, Text)>,
    /// The members in `groups` may be well, and only not have been looked at.
    pub is_unsure: bool,
}

impl Absent {
    pub fn find(
        profile: &Profile,
        (by, known): (MemberKind, &[MemberId]),
        (threads, time): (&[WatchedThread], &Range<i64>),
        metrics: &HangMetrics,
    ) -> Self {
        let nodes = &profile.samples.nodes;
        let is_member = |thread: &&WatchedThread| by == MemberKind::Node || thread.rank.is_some();
        let [answered, occupied] = [true, false].map(|any| {
            BTreeSet::from_iter(
                threads.iter().filter(|one| any || is_member(one)).map(|one| one.node),
            )
        });
        let without_target = profile.events.iter().filter(|event| !event.is_measured());
        let without_target = BTreeSet::from_iter(without_target.map(|event| &event.node));
        let is_silent = |(index, row): &(usize, &NodeRow)| {
            !answered.contains(index)
                && !without_target.contains(&row.node)
                && row.reason.as_deref().is_some_and(|reason| reason != NO_RANKS_LEFT)
                && profile.nodes()[*index].covered.overlap_ns(time.clone()) < time.end - time.start
        };
        let silent = nodes.iter().enumerate().filter(is_silent);
        let unreachable = Vec::from_iter(
            silent.filter_map(|(_, row)| Some((row.node.clone(), row.reason.clone()?))),
        );
        let silent = Vec::from_iter(unreachable.iter().map(|(node, _)| node.clone()));
        let is_refusal =
            |reason: &Text| REFUSALS.iter().any(|part| reason.to_lowercase().contains(part));
        let is_unsure = unreachable.iter().any(|(_, reason)| is_refusal(reason));
        let mut this = Self { unreachable, is_unsure, ..Self::default() };
        if by == MemberKind::Node {
            this.add(
                Activity::Unreachable,
                known.iter().filter(|id| silent.contains(&id.node)).cloned().collect(),
                silent,
            );
            return this;
        }
        let seen = BTreeSet::from_iter(threads.iter().filter_map(|thread| thread.rank));
        let unseen =
            known.iter().filter(|id| id.rank.is_some_and(|rank| !seen.contains(&rank))).cloned();
        let (lost, ended): (Vec<_>, Vec<_>) = unseen.partition(|id| silent.contains(&id.node));
        for (activity, members) in [(Activity::Unreachable, lost), (Activity::Ended, ended)] {
            let nodes = BTreeSet::from_iter(members.iter().map(|id| id.node.clone()));
            this.add(activity, members, nodes.into_iter().collect());
        }
        let known = BTreeSet::from_iter(known.iter().filter_map(|id| id.rank));
        let size = nodes.iter().filter_map(|row| row.job_size).max().unwrap_or(0).min(MAX_JOB_SIZE);
        let id = |rank: i64| MemberId {
            member: rank.to_string().into(),
            rank: Some(rank),
            ..MemberId::default()
        };
        let missing = Vec::from_iter((0..size).filter(|rank| !known.contains(rank)).map(id));
        let (with_ended, counts): (Vec<_>, Vec<_>) =
            metrics.ended_ranks().map(|(node, count)| (node.clone(), count)).unzip();
        // A node that was selected and has no rank may have lost them all.
        let vacant = (0..nodes.len())
            .filter(|node| !occupied.contains(node) && !profile.plan.target.is_by_pid());
        let vacant = Vec::from_iter(vacant.map(|node| nodes[node].node.clone()));
        match () {
            () if counts.iter().sum::<i64>() >= missing.len() as i64 => {
                this.add(Activity::Ended, missing, with_ended)
            }
            () if !silent.is_empty() => this.add(Activity::Unreachable, missing, silent),
            () if !vacant.is_empty() => {
                this.is_unsure |= !profile.plan.target.is_job();
                this.add(Activity::Ended, missing, [with_ended, vacant].concat())
            }
            () => this.elsewhere = missing,
        }
        this
    }

    fn add(&mut self, activity: Activity, members: Vec<MemberId>, nodes: Vec<Text>) {
        self.groups.extend((!members.is_empty()).then_some((activity, members, nodes)));
    }
}
