//! The one model of a result, which `report`, `diff`, `compare` and `view` all read: its plan, its
//! members, the time that each covered, and how far its samples fall short of its CPU time.

mod coverage;
mod member;
pub mod member_ranges;
pub mod metrics;
mod notes;
pub mod ratios;
mod roster;
pub mod samples;
mod shortfall;
pub mod spans;
pub mod statistics;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use anyhow::Result;
use fleetprof_core::collection::{CPU_CLOCK, OFF_CPU};
use fleetprof_results::ResultFolder;
use fleetprof_results::plan::Plan;
use fleetprof_results::tables::EventRow;

use coverage::Coverage;
use samples::{Field, NULL, SampleFilter, Samples};

pub use coverage::CoveredWindow;
pub use member::{Member, MemberId, MemberKind};
pub(crate) use notes::UNSAMPLED_MEANING;
pub use roster::{GroupBy, Roster};

/// A usage error: the options ask for something that the result does not have.
#[derive(Debug)]
pub struct OptionMismatch(pub String);

impl std::fmt::Display for OptionMismatch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for OptionMismatch {}

/// A filtered result as every analysis sees it: its members, their coverage, and its samples.
pub struct Profile<'a> {
    pub samples: Samples<'a>,
    pub plan: Plan,
    /// The events of the nodes that the filter keeps.
    pub events: Vec<EventRow>,
    /// Whether ranks do the target's work. If so, other processes, such as a launcher, are not members.
    pub is_ranked: bool,
    coverage: Coverage,
    /// Indexed by node.
    samples_cpu_time: Vec<bool>,
    nodes: Vec<Member>,
    ranks: OnceLock<Vec<Member>>,
}

impl<'a> Profile<'a> {
    pub fn open(result: &'a ResultFolder, filter: SampleFilter) -> Result<Self> {
        let mut events = result.rows::<EventRow>()?;
        let lists_events = !events.is_empty();
        events.retain(|row| filter.keeps_node(&row.node));
        let samples = Samples::new(result, filter)?;
        let is_clock = |row: &&EventRow| &*row.event == CPU_CLOCK && row.is_sampled();
        let clocks = events.iter().filter(is_clock).filter(|row| row.is_measured());
        let clocks = BTreeSet::from_iter(clocks.map(|row| &row.node));
        let samples_cpu_time = Vec::from_iter(samples.nodes.iter().map(|row| {
            row.sampled_cpu_ns > 0
                || clocks.contains(&row.node)
                || (!lists_events && row.frequency_hz.is_some())
        }));
        let coverage = Coverage::read(result)?;
        let nodes =
            (0..samples.nodes.len()).map(|node| Member::new(&samples, &coverage, node, None));
        let mut this = Self {
            nodes: nodes.collect(),
            samples,
            plan: Plan::of(&result.manifest),
            events,
            is_ranked: false,
            coverage,
            samples_cpu_time,
            ranks: OnceLock::new(),
        };
        this.is_ranked = this.ranks_do_the_work()?;
        Ok(this)
    }

    pub fn result(&self) -> &'a ResultFolder {
        self.samples.result
    }

    /// One member for each of `Samples::nodes`.
    pub fn nodes(&self) -> &[Member] {
        &self.nodes
    }

    /// The members that the filter keeps, whether or not they have samples. Ranks are sorted.
    pub fn members(&self, by: MemberKind) -> Result<&[Member]> {
        if by == MemberKind::Node {
            return Ok(&self.nodes);
        }
        if let Some(ranks) = self.ranks.get() {
            return Ok(ranks);
        }
        let mut known = self.known_ranks()?;
        known.retain(|(rank, _)| self.samples.filter.keeps_rank(Some(*rank)));
        let member = |&(rank, node): &(i64, usize)| {
            let mut member = Member::new(&self.samples, &self.coverage, node, Some(rank));
            if known.range((rank, 0)..=(rank, usize::MAX)).nth(1).is_some() {
                member.id.member = format!("{rank}@{}", member.id.node).into();
            }
            member
        };
        Ok(self.ranks.get_or_init(|| known.iter().map(member).collect()))
    }

    /// The ranks, or nothing unless [`Self::is_ranked`].
    pub fn ranks(&self) -> Result<&[Member]> {
        if self.is_ranked { self.members(MemberKind::Rank) } else { Ok(&[]) }
    }

    /// Ranks if there are several, and otherwise nodes.
    pub fn default_member_kind(&self) -> Result<MemberKind> {
        Ok(if self.ranks()?.len() > 1 { MemberKind::Rank } else { MemberKind::Node })
    }

    /// Whether a node sampled CPU time. If not, its CPU time is unknown rather than zero.
    pub fn samples_cpu_time(&self, node: usize) -> bool {
        self.samples_cpu_time[node]
    }

    /// Whether every node that covered any time has waits, so that they can be compared.
    pub fn has_waits(&self) -> bool {
        let timed = self.events.iter().filter(|row| &*row.event == OFF_CPU && row.is_measured());
        let timed = BTreeSet::from_iter(timed.map(|row| &row.node));
        let mut covered = self.nodes.iter().filter(|node| node.has_coverage());
        !timed.is_empty() && covered.all(|node| timed.contains(&node.id.node))
    }

    /// Each rank with its node's index. Results of version 0.1.0 have ranks only in their samples.
    fn known_ranks(&self) -> Result<BTreeSet<(i64, usize)>> {
        if self.coverage.has_ranks {
            let index = |(rank, node, _)| Some((rank, self.samples.node_index(node)?));
            return Ok(self.coverage.ranks().filter_map(index).collect());
        }
        let keys = self.whole_nodes()?.sum_by([Field::Rank, Field::Node])?.into_keys();
        let ranked = keys.filter(|[rank, _]| *rank != NULL);
        Ok(ranked.map(|[rank, node]| (rank, node as usize)).collect())
    }

    /// If ranks may be only a part of the target, most samples of the first row group must have a rank.
    fn ranks_do_the_work(&self) -> Result<bool> {
        if self.coverage.has_ranks {
            let with_ranks = BTreeSet::from_iter(self.coverage.ranks().map(|(_, node, _)| node));
            let mut sampled = self.samples.nodes.iter().filter(|row| row.perf_samples() > 0);
            let are_everywhere = sampled.all(|row| with_ranks.contains(&*row.node));
            let target = &self.plan.target;
            if target.is_job() || (are_everywhere && !target.is_system_wide()) {
                return Ok(true);
            }
        }
        let mut whole = self.whole_nodes()?;
        // Every idle process has rows of polled waits.
        whole.filter.event =
            self.events.iter().any(EventRow::is_polled_wait).then(|| CPU_CLOCK.into());
        let first = whole.first_row_group(Field::Rank)?;
        Ok(first.iter().filter(|rank| **rank != NULL).count() * 2 > first.len())
    }

    /// All the samples of the nodes that the filter keeps.
    fn whole_nodes(&self) -> Result<Samples<'a>> {
        let nodes = self.samples.filter.nodes.clone();
        Samples::new(self.result(), SampleFilter { nodes, ..SampleFilter::default() })
    }
}
