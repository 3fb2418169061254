//! Names the causes of a member's extra work, one finding for each.
//!
//! One cause raises every function on its stacks. So the function that stands out best is taken,
//! its stacks are set aside, and what is left is looked at again.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Kind;
use super::detail::{Detail, Track};
use super::functions::Functions;
use super::screen::{Bar, Norms};
use super::statistics::Baseline;

/// A function explains an excess if it has this much of it.
const EXPLAINS: f64 = 0.8;

/// A callee with less of its caller's contrast is a helper that the usual work calls too.
const KEEPS_CONTRAST: f64 = 0.65;

/// The others hardly run a function if they have less than this share of the member's time in it.
const HARDLY: f64 = 0.05;

/// A function with a share of the usual work in this range is one part of the program among others.
const PART: std::ops::Range<f64> = 0.08..0.85;

/// For the side of a question that is asked only once a finding is certain.
const LIKELY: f64 = 2.5;

const MOST_CAUSES: usize = 8;

pub struct Cause {
    pub kind: Kind,
    pub function: Option<u32>,
    pub ns: f64,
    pub baseline: Baseline,
    pub track: Track,
    /// Each stack's part of the excess.
    pub stacks: Vec<(u32, f64)>,
}

struct Line {
    stack: u32,
    own: f64,
    usual: f64,
}

/// A member's time, and what the others have of the same stacks.
#[derive(Clone, Copy)]
struct Part {
    own: f64,
    baseline: Baseline,
}

impl Part {
    fn excess(&self) -> f64 {
        self.own - self.baseline.median
    }

    fn contrast(&self) -> f64 {
        self.baseline.contrast(self.own)
    }

    fn ratio(&self) -> f64 {
        self.own / self.baseline.median.max(self.baseline.quantum)
    }
}

/// The member's time and the usual, by [`Functions::site`].
type Sites = FxHashMap<Option<u32>, [f64; 2]>;

pub struct Case<'a> {
    functions: &'a Functions,
    norms: &'a Norms,
    bar: Bar,
    raised: &'a [u32],
    /// Those that no cause has taken.
    lines: Vec<Line>,
    /// The usual work under each function, and in all, before any was set aside.
    at_first: FxHashMap<Option<u32>, [f64; 2]>,
}

impl<'a> Case<'a> {
    pub fn new(
        functions: &'a Functions,
        (norms, bar): (&'a Norms, Bar),
        raised: &'a [u32],
        [own, usual]: [&Detail; 2],
    ) -> Self {
        let mut stacks =
            Vec::from_iter(FxHashSet::from_iter(own.work.keys().chain(usual.work.keys())));
        stacks.sort_unstable();
        let ns = |detail: &Detail, stack| detail.work.get(stack).copied().unwrap_or(0.0);
        let line = |stack| Line { own: ns(own, stack), usual: ns(usual, stack), stack: *stack };
        let lines = stacks.into_iter().map(line).collect();
        let mut this =
            Self { functions, norms, bar, raised, lines, at_first: FxHashMap::default() };
        this.at_first = this.sums();
        this
    }

    pub fn causes(mut self) -> Vec<Cause> {
        let mut causes = Vec::new();
        while causes.len() < MOST_CAUSES
            && let Some(cause) = self.next_cause()
        {
            let taken = cause.function.filter(|_| cause.kind != Kind::Slower);
            let functions = self.functions;
            self.lines
                .retain(|line| taken.is_some_and(|it| !functions.of(line.stack).contains(&it)));
            causes.push(cause);
        }
        causes
    }

    fn next_cause(&self) -> Option<Cause> {
        let mut parts = self.parts();
        let whole = parts.remove(&None)?;
        let parts =
            FxHashMap::from_iter(parts.into_iter().filter_map(|(f, part)| Some((f?, part))));
        let raised = self.raised.iter().filter_map(|it| Some((*it, *parts.get(it)?)));
        let (moved, sites) = (self.most_missing_under_a_root(), self.by_site(|_| true));
        let raised = Vec::from_iter(raised.filter(|(function, part)| {
            let is_doubtful = self.norms.has_cut_stacks || moved >= part.excess() / 2.0;
            self.bar.is_passed(part.own, &part.baseline)
                && (!is_doubtful || self.is_backed(*function, part, &sites))
        }));

        let share = |part: &Part| part.baseline.median / whole.baseline.median.max(1.0);
        let is_even = self.is_raised_evenly(&whole, &parts, &sites, share);
        let is_whole_raised = self.bar.is_passed(whole.own, &whole.baseline);
        let candidates = raised.iter().filter(|it| !(is_even && share(&it.1) >= PART.end));
        let best = candidates.max_by(|a, b| a.1.contrast().total_cmp(&b.1.contrast()));
        match best.filter(|best| !is_even || self.stands_out(&best.1, &whole)) {
            Some((best, part)) => {
                let (function, part) =
                    self.deepest(Some(*best), part, &raised).unwrap_or((*best, *part));
                let kind =
                    if part.baseline.median < HARDLY * part.own { Kind::Extra } else { Kind::More };
                Some(self.cause(kind, Some(function), part, Some(function)))
            }
            None if is_whole_raised => {
                let function = self.deepest(None, &whole, &raised).map(|it| it.0);
                Some(self.cause(Kind::Slower, function, whole, None))
            }
            None => None,
        }
    }

    /// Whether the program has several parts, and none was spared what raised the whole.
    fn is_raised_evenly(
        &self,
        whole: &Part,
        parts: &FxHashMap<u32, Part>,
        sites: &Sites,
        share: impl Fn(&Part) -> f64,
    ) -> bool {
        let is_spared = |part: &Part| {
            part.ratio() < (1.0 + whole.ratio()) / 2.0
                && part.baseline.scaled(whole.ratio()).score(part.own) < -LIKELY
        };
        let own = parts.iter().filter(|it| self.functions.get(*it.0).is_own).map(|it| it.1);
        let usual: f64 = self.lines.iter().map(|line| line.usual).sum();
        let has_parts = own.clone().any(|part| PART.contains(&share(part)))
            || sites.values().all(|&[_, at_site]| at_site < PART.end * usual);
        has_parts
            && whole.baseline.score(whole.own) > LIKELY
            && !own.filter(|part| share(part) >= PART.start).any(is_spared)
    }

    /// Whether a part is raised well beyond the rest of the member's work.
    fn stands_out(&self, part: &Part, whole: &Part) -> bool {
        let rest = (whole.own - part.own) / (whole.baseline.median - part.baseline.median).max(1.0);
        let rest = rest.max(1.0);
        part.ratio() - 1.0 >= 2.0 * (rest - 1.0)
            && self.bar.is_passed(part.own, &part.baseline.scaled(rest))
    }

    /// Threads and processes of one kind have the same outermost function.
    fn most_missing_under_a_root(&self) -> f64 {
        let mut roots = FxHashMap::<_, [f64; 2]>::default();
        for line in &self.lines {
            line.add_to(roots.entry(self.functions.of(line.stack).last()).or_default());
        }
        roots.into_values().map(|[own, usual]| usual - own).fold(0.0, f64::max)
    }

    /// Where other members' stacks are cut short, or other threads do the same work there, an outer
    /// function only seems to have more time. A true excess shows in the innermost functions too.
    fn is_backed(&self, function: u32, part: &Part, all: &Sites) -> bool {
        let under = self.by_site(|it| it.contains(&function));
        let excess = |[own, usual]: [f64; 2]| own - usual;
        let backing = under.iter().map(|(site, sums)| excess(*sums).min(excess(all[site])));
        backing.sum::<f64>() >= part.excess() / 2.0
    }

    /// The deepest function that explains the excess under `outer`, or in all. The program's own
    /// come first, since `memcpy` or a page fault is no place to look.
    fn deepest(
        &self,
        outer: Option<u32>,
        of: &Part,
        raised: &[(u32, Part)],
    ) -> Option<(u32, Part)> {
        // The excess on the stacks that have both, and the member's time there times its depth.
        let mut shared =
            FxHashMap::<u32, [f64; 3]>::from_iter(raised.iter().map(|it| (it.0, [0.0; 3])));
        let mut whole = 0.0;
        for line in self.lines_under(outer) {
            whole += line.own - line.usual;
            for (function, callees) in self.functions.of(line.stack).iter().zip(0..) {
                if let Some([excess, own, weighted]) = shared.get_mut(function) {
                    *excess += line.own - line.usual;
                    (*own, *weighted) =
                        (*own + line.own, *weighted + line.own * f64::from(callees));
                }
            }
        }
        let explains = |(function, part): &&(u32, Part)| {
            shared[function][0] >= EXPLAINS * whole
                && part.contrast() >= KEEPS_CONTRAST * of.contrast()
        };
        let order = |function: u32| {
            let [_, own, weighted] = shared[&function];
            (!self.functions.get(function).is_own, (weighted / own * 1e3) as u64, function)
        };
        raised.iter().filter(explains).min_by_key(|it| order(it.0)).copied()
    }

    fn cause(&self, kind: Kind, function: Option<u32>, part: Part, under: Option<u32>) -> Cause {
        Cause {
            kind,
            function,
            ns: part.own,
            baseline: part.baseline,
            track: under.map_or(Track::Work, Track::Under),
            stacks: self.lines_under(under).map(|it| (it.stack, it.own - it.usual)).collect(),
        }
    }

    fn lines_under(&self, function: Option<u32>) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(move |line| {
            function.is_none_or(|it| self.functions.of(line.stack).contains(&it))
        })
    }

    /// Each median shrinks as the usual members' time does when stacks are set aside.
    fn parts(&self) -> FxHashMap<Option<u32>, Part> {
        let part = |(function, [own, usual]): (Option<u32>, [f64; 2])| {
            let baseline = function.map_or(self.norms.work, |it| self.norms.functions[&it]);
            let at_first = self.at_first[&function][1];
            (
                function,
                Part {
                    own,
                    baseline: baseline.scaled(if at_first > 0.0 { usual / at_first } else { 1.0 }),
                },
            )
        };
        self.sums().into_iter().map(part).collect()
    }

    /// The member's time and the usual, under each function that was tested, and in all.
    fn sums(&self) -> FxHashMap<Option<u32>, [f64; 2]> {
        let mut sums = FxHashMap::default();
        for line in &self.lines {
            let tested = self
                .functions
                .of(line.stack)
                .iter()
                .filter(|it| self.norms.functions.contains_key(it));
            tested
                .map(|it| Some(*it))
                .chain([None])
                .for_each(|key| line.add_to(sums.entry(key).or_default()));
        }
        sums
    }

    fn by_site(&self, keeps: impl Fn(&[u32]) -> bool) -> Sites {
        let mut sums = FxHashMap::default();
        for line in self.lines.iter().filter(|line| keeps(self.functions.of(line.stack))) {
            line.add_to(sums.entry(self.functions.site(line.stack)).or_default());
        }
        sums
    }
}

impl Line {
    fn add_to(&self, [own, usual]: &mut [f64; 2]) {
        (*own, *usual) = (*own + self.own, *usual + self.usual);
    }
}
