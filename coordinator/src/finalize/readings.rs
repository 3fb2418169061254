//! One node's counters, calls and concurrency: onto fleet time, and cut to the windows.

use std::collections::BTreeMap;

use anyhow::Result;
use fleetprof_results::Text;
use fleetprof_results::render::duration;
use fleetprof_results::tables::{
    ABSENT, CUT_SHORT, CallRow, ConcurrencyRow, CounterRow, EventRow, MEASURED, NEVER_RAN,
    share_measured,
};
use fleetprof_shared::batch::{Batch, Count, Occupancy, Reading};
use fleetprof_shared::clock::ClockMap;
use fleetprof_shared::collection::{EventInfo, Method};
use fleetprof_shared::time::{FleetTime, Span, clip, push_merged};

use super::coverage::total_ns;

use super::streams::Streams;

pub struct Readings {
    node: Text,
    pub events: Vec<EventInfo>,
    /// By the event's place, for those that have been read.
    totals: BTreeMap<usize, Count>,
    /// By window, rank, function and module.
    calls: BTreeMap<(FleetTime, Option<i64>, Text, Text), CallRow>,
    /// What the totals are of.
    read: Vec<Span<FleetTime>>,
}

/// What the node's other records say of its counts.
#[derive(Clone, Copy, Default)]
pub struct Circumstances<'a> {
    /// Why there was nothing to count, if there never was.
    pub unmatched: Option<&'a str>,
    pub has_finished_last_run: bool,
}

/// Readings are always a little late. Both of these must be passed for that to earn a warning.
const NOTABLE_NS: i64 = 50_000_000;
const NOTABLE_SHARE: f64 = 0.01;

fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

impl Readings {
    pub fn new(node: Text) -> Self {
        Self {
            node,
            events: Vec::new(),
            totals: BTreeMap::new(),
            calls: BTreeMap::new(),
            read: Vec::new(),
        }
    }

    pub fn add(
        &mut self,
        batch: &Batch,
        clock: &ClockMap,
        planned: &[Span<FleetTime>],
        streams: &mut Streams,
    ) -> Result<()> {
        for reading in &batch.readings {
            if let Some(row) = self.add_reading(reading, clock.span_to_fleet(reading.span), planned)
            {
                streams.counters.push(row)?;
            }
        }
        for occupancy in &batch.occupancies {
            let span = clock.span_to_fleet(occupancy.span);
            let mut rows = clip(planned, span).flat_map(|kept| self.rows_of(occupancy, kept));
            rows.try_for_each(|row| streams.concurrency.push(row))?;
        }
        Ok(())
    }

    /// A count cannot be divided. One that began inside a window is kept whole, with its true times.
    fn add_reading(
        &mut self,
        reading: &Reading,
        span: Span<FleetTime>,
        planned: &[Span<FleetTime>],
    ) -> Option<CounterRow> {
        let (place, Count { value, enabled_ns, running_ns }) =
            (reading.event as usize, reading.count);
        let event = self.events.get(place)?;
        let window = planned.get(planned.partition_point(|window| window.end <= span.start));
        let window = window.filter(|window| window.start < span.end);
        if window.is_some() || event.method == Method::Sampled {
            self.totals.entry(place).or_default().add(reading.count);
        }
        if window.is_some() && event.method != Method::Sampled {
            push_merged(&mut self.read, span);
        }
        let (node, name, start_ns, end_ns) =
            (self.node.clone(), Text::from(&*event.name), span.start.0, span.end.0);
        let rank = reading.rank.map(i64::from);
        match (event.method, window?) {
            (Method::Sampled, _) => None,
            (Method::Counted, _) => Some(CounterRow {
                node,
                rank,
                event: name,
                start_ns,
                end_ns,
                value: signed(value),
                enabled_ns: signed(enabled_ns),
                running_ns: signed(running_ns),
                pmu: event.pmu.as_deref().map(Text::from),
            }),
            (Method::Calls, window) => {
                let module = Text::from(event.module.as_deref().unwrap_or_default());
                let first = CallRow {
                    node,
                    rank,
                    function: name.clone(),
                    module: module.clone(),
                    start_ns,
                    ..CallRow::default()
                };
                let row = self.calls.entry((window.start, rank, name, module)).or_insert(first);
                (row.end_ns, row.calls) = (end_ns, row.calls.saturating_add_unsigned(value));
                None
            }
        }
    }

    /// The agent cuts at the edges that it knows of. At any other, the times are shared out.
    fn rows_of(&self, occupancy: &Occupancy, kept: Span<FleetTime>) -> Vec<ConcurrencyRow> {
        let whole: f64 = occupancy.ns_by_threads.iter().map(|ns| *ns as f64).sum();
        let scale = kept.end.since(kept.start).as_nanos() as f64 / whole;
        let row = |(ns, threads): (&u64, i64)| ConcurrencyRow {
            node: self.node.clone(),
            pid: occupancy.process.as_ref().map(|(pid, _)| pid.0.into()),
            process: occupancy
                .process
                .as_ref()
                .and_then(|(_, name)| name.as_deref().map(Text::from)),
            start_ns: kept.start.0,
            end_ns: kept.end.0,
            threads,
            duration_ns: (*ns as f64 * scale).round() as i64,
        };
        occupancy.ns_by_threads.iter().zip(0..).filter(|(ns, _)| **ns > 0).map(row).collect()
    }

    pub fn call_rows(&self) -> impl Iterator<Item = CallRow> {
        self.calls.values().cloned()
    }

    /// `alive` is the time in which there can have been a target.
    pub fn lateness(&self, windows: &[Span<FleetTime>], alive: Span<FleetTime>) -> Option<String> {
        let (read, windows) =
            (Vec::from_iter(clip(&self.read, alive)), Vec::from_iter(clip(windows, alive)));
        let inside = total_ns(&Vec::from_iter(read.iter().flat_map(|span| clip(&windows, *span))));
        // Between runs nothing is read, since nothing runs.
        let is_one_run = self.events.iter().all(|event| event.run == 0);
        let errors = [
            (total_ns(&read) - inside, "include", "from outside"),
            (if is_one_run { total_ns(&windows) - inside } else { 0 }, "lack", "of"),
        ];
        let least = NOTABLE_NS.max((total_ns(&windows) as f64 * NOTABLE_SHARE) as i64);
        let notable = errors.iter().filter(|(ns, ..)| *ns > least && !read.is_empty());
        let parts = Vec::from_iter(
            notable
                .map(|(ns, verb, place)| format!("{verb} {} {place} the windows", duration(*ns))),
        );
        (!parts.is_empty()).then(|| {
            format!(
                "counts {}, because the agent was stalled or heard of an edge late; the rows of `counters` and `calls` have the true times",
                parts.join(" and ")
            )
        })
    }

    pub fn event_rows(&self, circumstances: Circumstances<'_>) -> impl Iterator<Item = EventRow> {
        let last_run =
            self.totals.keys().filter_map(|place| Some(self.events.get(*place)?.run)).max();
        let has_runs = self.events.iter().any(|event| event.run > 0);
        let cut_run = last_run.filter(|_| has_runs && !circumstances.has_finished_last_run);
        self.events.iter().enumerate().map(move |(place, event)| {
            let text = |text: &Option<String>| text.as_deref().map(Text::from);
            let (count, is_counted) = (self.count_of(place), event.method != Method::Sampled);
            let (status, reason) = match (&event.absence, count) {
                (Some(problem), _) => (ABSENT, Some(problem.message.as_str())),
                _ if is_counted && circumstances.unmatched.is_some() => (NEVER_RAN, circumstances.unmatched),
                (_, Some(Count { enabled_ns: 1.., running_ns: 0, .. })) => (
                    NEVER_RAN,
                    Some("the PMU never had room for its group; split the group, end other profilers, or turn off kernel.nmi_watchdog"),
                ),
                (_, None) if is_counted && event.run > 0 => (NEVER_RAN, Some("its run was not made")),
                (_, None) if is_counted => (NEVER_RAN, Some("no window was open while it could count")),
                _ => (MEASURED, None),
            };
            let (enabled_ns, running_ns) = count.map(|it| (signed(it.enabled_ns), signed(it.running_ns))).unzip();
            let scaled = |count: Count| match share_measured(signed(count.enabled_ns), signed(count.running_ns)) {
                1.0 => signed(count.value),
                share => (count.value as f64 / share).round() as i64,
            };
            let is_cut = is_counted && status == MEASURED && cut_run == Some(event.run);
            EventRow {
                node: self.node.clone(),
                event: event.name.as_str().into(),
                method: event.method.name().into(),
                collector: event.collector.map(|collector| collector.name().into()),
                status: status.into(),
                reason: reason.map(Text::from),
                unit: if event.is_in_ns { "ns" } else { "count" }.into(),
                total: count.filter(|_| is_counted && status == MEASURED).map(scaled),
                enabled_ns,
                running_ns,
                pmu: text(&event.pmu),
                cpus: event.cpus.iter().map(|cpu| (*cpu).into()).collect(),
                encoding: text(&event.encoding),
                module: text(&event.module),
                period: event.period.map(signed),
                frequency_hz: event.frequency_hz.map(i64::from),
                group_id: event.group.map(i64::from),
                run: event.run.into(),
                flops_per_count: event.flops_per_count.map(i64::from),
                caveats: event.caveats.iter().map(String::as_str).chain(is_cut.then_some(CUT_SHORT)).map(Text::from).collect(),
            }
        })
    }

    /// On a hybrid CPU, the target may have kept to the other cores all through the event's run.
    fn count_of(&self, place: usize) -> Option<Count> {
        let event = &self.events[place];
        let is_sibling = |other: &usize| {
            self.events
                .get(*other)
                .is_some_and(|it| (it.run, it.method) == (event.run, event.method))
        };
        let was_elsewhere =
            !event.cpus.is_empty() && event.absence.is_none() && self.totals.keys().any(is_sibling);
        self.totals.get(&place).copied().or(was_elsewhere.then(Count::default))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(from: i64, to: i64) -> Span<FleetTime> {
        Span::new(FleetTime(from * 1_000_000_000), FleetTime(to * 1_000_000_000))
    }

    /// Each reading has an event's place, its span, and its value and its enabled and running times.
    fn with(
        runs: &[u32],
        planned: &[Span<FleetTime>],
        readings: &[(u32, Span<FleetTime>, [u64; 3])],
    ) -> Readings {
        let event =
            |run: &u32| EventInfo { method: Method::Counted, run: *run, ..EventInfo::default() };
        let mut all =
            Readings { events: runs.iter().map(event).collect(), ..Readings::new("n".into()) };
        for &(event, span, [value, enabled_ns, running_ns]) in readings {
            let count = Count { value, enabled_ns, running_ns };
            all.add_reading(
                &Reading { event, span: Span::default(), count, rank: None },
                span,
                planned,
            );
        }
        all
    }

    #[test]
    fn totals_are_scaled_and_what_never_ran_has_none() {
        let window = seconds(1, 2);
        let readings =
            [(0, window, [30, 8, 2]), (1, window, [0, 8, 0]), (2, seconds(2, 3), [5, 8, 8])];
        let all = with(&[0, 0, 0], &[window], &readings);
        let totals =
            |circumstances| Vec::from_iter(all.event_rows(circumstances).map(|row| row.total));
        assert_eq!(totals(Circumstances::default()), [Some(120), None, None]);
        assert_eq!(
            totals(Circumstances { unmatched: Some("none"), ..Circumstances::default() }),
            [None; 3]
        );
    }

    #[test]
    fn late_readings_are_told_unless_the_target_had_gone() {
        let planned = [seconds(0, 1), seconds(5, 8)];
        let all = with(&[0], &planned, &[(0, seconds(0, 3), [1; 3]), (0, seconds(6, 8), [1; 3])]);
        let told = all.lateness(&planned, seconds(0, 9)).unwrap();
        assert!(
            told.contains("include 2.00s from outside the windows and lack 1.00s of"),
            "{told}"
        );
        assert_eq!(all.lateness(&planned, seconds(0, 1)), None);
    }

    #[test]
    fn only_the_run_that_was_going_on_is_cut_short() {
        let all = with(
            &[0, 1, 2],
            &[seconds(0, 2)],
            &[(0, seconds(0, 1), [1; 3]), (1, seconds(1, 2), [1; 3])],
        );
        let caveats = all.event_rows(Circumstances::default()).map(|row| row.caveats.len());
        assert_eq!(Vec::from_iter(caveats), [0, 1, 0]);
    }
}
