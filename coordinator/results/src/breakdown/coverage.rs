//! For how long each node or rank of a selection was sampled.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::samples::{Field, NULL, Samples};
use crate::spans::Spans;

pub struct Member {
    /// A place in `Samples::nodes`.
    pub node: usize,
    pub rank: Option<i64>,
    pub covered_ns: i64,
}

/// Those that covered any time, in the order of their nodes.
pub fn members(samples: &Samples, by_rank: bool) -> Result<Vec<Member>> {
    let mut spans = BTreeMap::<_, Vec<_>>::new();
    for row in samples.windows()? {
        if let Some(node) = samples.place_of(&row.node) {
            let key = (node, row.rank.filter(|_| by_rank));
            spans.entry(key).or_default().push(row.start_ns..row.end_ns);
        }
    }
    let covered = BTreeMap::from_iter(
        spans.into_iter().map(|(key, spans)| (key, Spans::from_iter(spans).total_ns())),
    );
    let mut keys = BTreeSet::from_iter(covered.keys().copied());
    if by_rank {
        keys.retain(|(_, rank)| rank.is_some());
    }
    if by_rank && keys.is_empty() {
        // Ranks that were attached to have no windows of their own.
        let sampled = samples.sum_by([Field::Node, Field::Rank])?.into_keys();
        keys.extend(sampled.filter(|it| it[1] != NULL).map(|[node, it]| (node as usize, Some(it))));
    }
    let member = |(node, rank)| {
        let covered_ns = *covered.get(&(node, rank)).or(covered.get(&(node, None)))?;
        (covered_ns > 0).then_some(Member { node, rank, covered_ns })
    };
    Ok(keys.into_iter().filter_map(member).collect())
}
