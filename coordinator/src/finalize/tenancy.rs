//! When each rank of a job came to one node, and when the node had none.

use std::collections::BTreeMap;

use fleetprof_shared::batch::{Arrival, Batch};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::time::{FleetTime, Span, clip, push_merged};

#[derive(Default)]
pub struct Tenancy {
    /// The first of each rank, since a later step of the job may use the number again.
    arrivals: BTreeMap<Option<u32>, FleetTime>,
    pub job_size: Option<u32>,
    /// No agent ran in these, but nothing was missed either. The last may be open.
    vacancies: Vec<Span<FleetTime>>,
    /// The latest agent, if it followed another and has not handed over everything.
    successor: Option<Successor>,
}

enum Successor {
    Armed,
    /// Its ranks may have run from then on.
    ProbedAt(FleetTime),
}

impl Tenancy {
    pub fn add(&mut self, batch: &Batch, clock: &ClockMap) {
        for Arrival { rank, at } in &batch.arrivals {
            let at = clock.to_fleet(*at);
            self.arrivals.entry(rank.map(|rank| rank.number)).or_insert(at);
            self.job_size = self.job_size.max(rank.and_then(|rank| rank.size));
        }
        // The next agent holds its ranks until its events are enabled.
        if let Some(open) = self.vacancies.last_mut().filter(|last| last.end == FleetTime::NEVER) {
            let enabled = batch.account.covered.first();
            open.end = clock.to_fleet(enabled.map_or(batch.account.until, |span| span.start));
        }
        let from = |at| Span::new(clock.to_fleet(at), FleetTime::NEVER);
        self.vacancies.extend(batch.vacated_at.map(from));
    }

    /// Only the arming of the next agent takes back that all is stored.
    pub fn note_all_stored(&mut self, before: bool, now: bool) {
        if before != now {
            self.successor = before.then_some(Successor::Armed);
        }
    }

    pub fn note_knot(&mut self, at: FleetTime) {
        if let Some(successor @ Successor::Armed) = &mut self.successor {
            *successor = Successor::ProbedAt(at);
        }
    }

    /// Adds the planned time in which the node was vacant.
    pub fn fill(
        &self,
        covered: &[Span<FleetTime>],
        planned: &[Span<FleetTime>],
    ) -> Vec<Span<FleetTime>> {
        // An agent that was lost before its first batch ended a vacancy all the same.
        let closed = |&Span { start, end }: &Span<FleetTime>| match self.successor {
            Some(Successor::ProbedAt(at)) if start < at && end == FleetTime::NEVER => {
                Span::new(start, at)
            }
            _ => Span::new(start, end),
        };
        let vacant = self.vacancies.iter().flat_map(|vacancy| clip(planned, closed(vacancy)));
        let (mut all, mut merged) = (Vec::from_iter(vacant.chain(covered.to_vec())), Vec::new());
        all.sort_by_key(|span| span.start);
        all.into_iter().for_each(|span| push_merged(&mut merged, span));
        merged
    }

    /// Each rank with the time from its arrival on. Outside a job, that is all time, with no rank.
    pub fn stays(&self) -> impl Iterator<Item = (Option<u32>, Span<FleetTime>)> {
        let whole = self.arrivals.is_empty().then_some((None, FleetTime::default()));
        let each = self.arrivals.iter().map(|(rank, at)| (*rank, *at));
        each.chain(whole).map(|(rank, at)| (rank, Span::new(at, FleetTime::NEVER)))
    }

    /// From the first arrival on.
    pub fn whole_stay(&self) -> Span<FleetTime> {
        Span::new(self.arrivals.values().copied().min().unwrap_or_default(), FleetTime::NEVER)
    }

    pub fn lowest_rank(&self) -> Option<u32> {
        self.arrivals.keys().copied().flatten().next()
    }
}
