//! What changed between two sets of samples, each divided by the time that it covered.

use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::coverage::{Member, members};
use super::tally::{ByNode, Tally};
use super::{Grouping, Heading, Layout, Shape, event_of};
use crate::Text;
use crate::compare::{By, Unfit, Z_95};
use crate::samples::{Samples, Sum};

/// What each side's weights are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    /// The seconds that its members covered, added up.
    Rates,
    /// The number of its members, for two runs of the same work.
    Totals,
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub event: Text,
    /// `ns` or `count`.
    pub unit: &'static str,
    pub by: Grouping,
    pub shape: Shape,
    pub scale: Scale,
    /// What a member is.
    pub per: By,
    pub before: Side,
    pub after: Side,
    pub total: Change,
    /// The largest change first, each before its children.
    pub rows: Vec<Row>,
    /// The nodes that both sides covered.
    #[serde(skip)]
    pub(super) columns: Vec<Text>,
}

#[derive(Debug, Serialize)]
pub struct Side {
    pub recording: String,
    pub members: usize,
    /// Added up over the members.
    pub covered_ns: i64,
    pub samples: i64,
    pub weight: i64,
}

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub heading: Heading,
    #[serde(flatten)]
    pub change: Change,
}

/// In the event's unit for each member, and with rates for each second.
#[derive(Debug, Serialize)]
pub struct Change {
    pub before: f64,
    pub after: f64,
    pub change: f64,
    /// Sampling alone keeps the change within this, 95 times in 100.
    pub noise: f64,
    pub before_weight: i64,
    pub after_weight: i64,
    /// The change on each node that both sides covered.
    pub nodes: BTreeMap<Text, f64>,
}

/// What one side's weights are divided by.
#[derive(Default)]
struct Divisors {
    whole: f64,
    by_node: FxHashMap<usize, f64>,
    /// By a row's name, if rows are nodes or ranks.
    by_name: Option<FxHashMap<String, f64>>,
}

impl Divisors {
    fn of(samples: &Samples, members: &[Member], by: Grouping, scale: Scale) -> Self {
        let has_own = matches!(by, Grouping::Node | Grouping::Rank);
        let mut this = Self { by_name: has_own.then(FxHashMap::default), ..Self::default() };
        for member in members {
            let part = if scale == Scale::Rates { member.covered_ns as f64 / 1e9 } else { 1.0 };
            this.whole += part;
            *this.by_node.entry(member.node).or_default() += part;
            let rank = member.rank.filter(|_| by == Grouping::Rank).map(|it| it.to_string());
            let name = rank.unwrap_or_else(|| samples.nodes[member.node].node.to_string());
            if let Some(by_name) = &mut this.by_name {
                *by_name.entry(name).or_default() += part;
            }
        }
        this
    }

    fn under(&self, first: Option<&str>) -> f64 {
        let own = self.by_name.as_ref().zip(first).and_then(|(all, name)| all.get(name));
        own.copied().unwrap_or(self.whole)
    }
}

impl Diff {
    /// Both filters must name the same event.
    pub fn of(sides: [&Samples; 2], layout: Layout, scale: Scale) -> Result<Self> {
        let (event, unit) = event_of(sides[0])?;
        let (per, members) = members_of(sides, layout.by)?;
        let divisors = [0, 1].map(|it| Divisors::of(sides[it], &members[it], layout.by, scale));
        let divided = |first: Option<&str>, sums: [Sum; 2]| {
            [0, 1].map(|side| sums[side].weight as f64 / divisors[side].under(first))
        };
        let size = |first: Option<&str>, sums| {
            let [before, after] = divided(first, sums);
            (after - before).abs()
        };
        let tally = Tally::of(&sides, layout, true, size)?;

        let on_both = |(node, row): (usize, &crate::tables::NodeRow)| {
            let places = [node, sides[1].place_of(&row.node)?];
            let [before, after] = [0, 1].map(|it| divisors[it].by_node.get(&places[it]).copied());
            Some((row.node.clone(), places, [before?, after?]))
        };
        let mut common = Vec::from_iter(sides[0].nodes.iter().enumerate().filter_map(on_both));
        common.retain(|_| divisors[0].by_name.is_none());
        let by_node = [tally.by_node(0)?, tally.by_node(1)?];
        let change = |first, sums: [Sum; 2], row: Option<usize>| {
            let values @ [before, after] = divided(first, sums);
            let variance = |side: usize| values[side].powi(2) / sums[side].samples.max(1) as f64;
            let on_node = |(name, places, divisors): &(Text, [usize; 2], [f64; 2])| {
                let weights = |it: &ByNode, node| {
                    row.map_or(&it.whole, |row| &it.rows[row]).get(node).copied()
                };
                let value = |it: usize| {
                    weights(&by_node[it], &places[it]).unwrap_or(0) as f64 / divisors[it]
                };
                (name.clone(), value(1) - value(0))
            };
            Change {
                before,
                after,
                change: after - before,
                noise: Z_95 * (variance(0) + variance(1)).sqrt(),
                before_weight: sums[0].weight,
                after_weight: sums[1].weight,
                nodes: common.iter().map(on_node).collect(),
            }
        };
        let (mut rows, mut first) = (Vec::new(), None);
        for (place, shown) in tally.shown.iter().enumerate() {
            first = if shown.heading.depth == 0 { Some(&*shown.heading.name) } else { first };
            let change = change(first, shown.branch.sums, Some(place));
            rows.push(Row { heading: shown.heading.clone(), change });
        }
        // A flat list also has the functions that only ever called others.
        rows.retain(|row| {
            row.change.before_weight > 0
                || row.change.after_weight > 0
                || layout.shape != Shape::Flat
        });
        let [before, after] = [0, 1].map(|side| Side {
            recording: sides[side].result.manifest.recording.clone(),
            members: members[side].len(),
            covered_ns: members[side].iter().map(|it| it.covered_ns).sum(),
            samples: tally.whole[side].samples,
            weight: tally.whole[side].weight,
        });
        let (total, Layout { by, shape, .. }) = (change(None, tally.whole, None), layout);
        let columns = common.iter().map(|it| it.0.clone()).collect();
        Ok(Self { event, unit, by, shape, scale, per, before, after, total, rows, columns })
    }
}

/// Ranks, if both sides are jobs or the question is about ranks, and otherwise nodes.
fn members_of(sides: [&Samples; 2], by: Grouping) -> Result<(By, [Vec<Member>; 2])> {
    let is_job = |side: &Samples| anyhow::Ok(side.windows()?.iter().any(|it| it.rank.is_some()));
    let names_ranks = by == Grouping::Rank || sides.iter().any(|it| !it.filter.ranks.is_empty());
    let by_rank = names_ranks || (is_job(sides[0])? && is_job(sides[1])?);
    let per = if by_rank { By::Rank } else { By::Node };
    let members = [members(sides[0], by_rank)?, members(sides[1], by_rank)?];
    match ["before", "after"].iter().zip(&members).find(|(_, all)| all.is_empty()) {
        Some((side, _)) => Err(Unfit(format!(
            "no {} of the side {side:?} covered any time; see what was recorded with `fleetprof report`",
            per.noun()
        ))
        .into()),
        None => Ok((per, members)),
    }
}
