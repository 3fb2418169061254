//! The rows of the page, nodes or ranks, and the time that each of them covered.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::axis::Axis;
use super::packing::{Coarsened, NAME_LENGTH, shortened};
use crate::samples::{NULL, Samples};
use crate::spans::Spans;
use crate::tables::WindowRow;

/// Of each kind, in the whole fleet.
const MOST_SPANS: usize = 4000;

/// A span shorter than the recording by this factor is less than a pixel.
const FINEST_PART: i64 = 2000;

#[derive(Serialize)]
pub struct Member {
    pub name: String,
    node: String,
    pub group: Option<String>,
    gaps: Vec<[i64; 2]>,
    gated: Vec<[i64; 2]>,
    /// A place in `Samples::nodes`.
    #[serde(skip)]
    pub node_place: usize,
    #[serde(skip)]
    pub covered: Spans,
}

pub struct Members {
    pub all: Vec<Member>,
    pub pauses: Vec<[i64; 2]>,
    by_rank: bool,
    /// By node and rank, as a batch has them.
    places: FxHashMap<[i64; 2], u32>,
}

impl Members {
    /// Every node appears, and so does whatever was `sampled` outside any rank, so that totals are whole.
    pub fn of(
        samples: &Samples,
        by_rank: bool,
        sampled: impl Iterator<Item = [i64; 2]>,
        axis: &Axis,
        coarsened: &mut Coarsened,
    ) -> Result<Self> {
        let rank_first = |[node, rank]: [i64; 2]| (if by_rank { rank } else { NULL }, node);
        let mut windows = BTreeMap::<_, Vec<WindowRow>>::new();
        for row in samples.result.rows::<WindowRow>()? {
            if let Some(node) = samples.place_of(&row.node) {
                windows.entry(node as i64).or_default().push(row);
            }
        }
        let ranked = windows
            .iter()
            .flat_map(|(node, rows)| rows.iter().filter_map(|row| Some([*node, row.rank?])));
        let mut keys = BTreeSet::from_iter(ranked.chain(sampled).map(rank_first));
        let present = BTreeSet::from_iter(keys.iter().map(|(_, node)| *node));
        keys.extend(
            (0..samples.nodes.len() as i64).filter(|it| !present.contains(it)).map(|it| (NULL, it)),
        );
        let mut keys = Vec::from_iter(keys);
        keys.sort_by_key(|(rank, _)| *rank == NULL);

        let (mut all, mut gated) = (Vec::new(), Vec::new());
        for &(rank, node_place) in &keys {
            let of_node = windows.get(&node_place).map_or(&[][..], Vec::as_slice);
            let has_own = of_node.iter().any(|row| row.rank == Some(rank));
            let own = of_node.iter().filter(|row| !has_own || row.rank == Some(rank));
            let span = |row: &WindowRow| row.start_ns..row.end_ns;
            gated.push(Spans::from_iter(own.clone().filter(|row| row.gated).map(span)));
            let node = shortened(&samples.nodes[node_place as usize].node, NAME_LENGTH);
            all.push(Member {
                name: if rank == NULL { node.clone() } else { format!("rank {rank}") },
                node,
                group: None,
                gaps: Vec::new(),
                gated: Vec::new(),
                node_place: node_place as usize,
                covered: own.map(span).collect(),
            });
        }

        // A complete node covered all that was planned. Without one, a pause may as well be a gap.
        let planned = match samples.nodes.iter().any(|row| &*row.status == "complete") {
            true => all.iter().flat_map(|member| member.covered.iter()).collect(),
            false => Spans::from_iter([axis.whole()]),
        };
        let pauses = outside(&planned, axis);
        let gaps = all.iter().map(|it| outside(&it.covered, axis).intersection(&planned));
        let gaps = longest(Vec::from_iter(gaps), axis, coarsened, "gaps");
        let gated = longest(gated, axis, coarsened, "spans in which a program resumed itself");
        for ((member, gaps), gated) in all.iter_mut().zip(gaps).zip(gated) {
            (member.gaps, member.gated) = (gaps, gated);
        }
        let pauses = longest(vec![pauses], axis, coarsened, "pauses").concat();
        let places = keys.iter().map(|&(rank, node)| [node, rank]).zip(0..).collect();
        Ok(Self { all, pauses, by_rank, places })
    }

    #[inline]
    pub fn place(&self, node: i64, rank: i64) -> Option<u32> {
        self.places.get(&[node, if self.by_rank { rank } else { NULL }]).copied()
    }
}

fn outside(spans: &Spans, axis: &Axis) -> Spans {
    let whole = axis.whole();
    let starts = [whole.start].into_iter().chain(spans.clip(axis.whole()).map(|it| it.end));
    let ends = spans.clip(axis.whole()).map(|it| it.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).collect()
}

/// Those of each set that are worth drawing.
fn longest(
    sets: Vec<Spans>,
    axis: &Axis,
    coarsened: &mut Coarsened,
    what: &str,
) -> Vec<Vec<[i64; 2]>> {
    let length = |span: &Range<i64>| span.end - span.start;
    let spans =
        sets.iter().enumerate().flat_map(|(set, spans)| spans.iter().map(move |it| (set, it)));
    let mut spans =
        Vec::from_iter(spans.filter(|(_, it)| length(it) >= axis.duration_ns / FINEST_PART));
    spans.sort_by_key(|(_, span)| Reverse(length(span)));
    coarsened.keep_first(&mut spans, MOST_SPANS, &format!("{what}, which are the longest"));
    let mut kept = vec![Vec::new(); sets.len()];
    spans.into_iter().for_each(|(set, span)| kept[set].push(axis.relative(span)));
    kept
}
