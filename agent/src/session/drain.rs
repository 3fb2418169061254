//! The thread that follows the timeline and empties the rings.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use fleetprof_shared::batch::{Account, Loss};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::steering::{ABANDONED_AFTER, Directive, Launch, Steering};
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;

use super::Session;
use super::counted::CountedTime;
use super::coverage::Coverage;
use super::cpu_budget::CpuBudget;
use super::edges::Edges;
use super::gearbox::{self, Gearbox};
use super::readings::Readings;
use super::rounds::{QUEUE_BYTES, Round, RoundSender};
use crate::machine::{CpuMeter, process_cpu};
use crate::markers::{Harvest, Taps};
use crate::perf::{Change, Marker, Record, Rings, Setting, Sources, Turn};

/// The longest sleep.
const ROUND: Duration = Duration::from_millis(240);

/// The sleep just after sideband. It bounds how long a new binary goes unopened, and how often a
/// storm of forks wakes us.
const SHORT_ROUND: Duration = Duration::from_millis(10);

/// A record is stamped a moment before it reaches its ring.
const IN_FLIGHT: Duration = Duration::from_millis(5);

/// What is read or tuned as the recording goes.
pub struct Instruments {
    /// `None` where the count would include more than the target's own time.
    pub counted: Option<CountedTime>,
    pub readings: Readings,
    pub gearbox: Option<Gearbox>,
    pub taps: Option<Taps>,
    pub cpu_budget: CpuBudget,
}

pub struct Drain {
    session: Arc<Session>,
    rings: Rings,
    sources: Arc<Mutex<Sources>>,
    instruments: Instruments,
    edges: Edges,
    /// For the next round.
    markers: Vec<Record>,
    /// Switches have been lost since the last marker that said so, which was then.
    lacks_switches: bool,
    doubted_at: NodeTime,
    setting: Setting,
    rounds: RoundSender,
    /// Tells the target's thread of the start, and of the end by being dropped.
    go: mpsc::Sender<()>,
    /// A job's ranks are held until the start is heard of, and each counts from its own arrival.
    is_job: bool,
    has_begun: bool,
    has_fresh_sideband: bool,
    armed_at: NodeTime,
    windows: Coverage,
    standby: Coverage,
    reported_until: NodeTime,
    just_switched: bool,
    cpu: CpuMeter,
}

impl Drain {
    pub fn new(
        session: Arc<Session>,
        rings: Rings,
        sources: Arc<Mutex<Sources>>,
        instruments: Instruments,
        rounds: RoundSender,
        go: mpsc::Sender<()>,
        is_job: bool,
    ) -> io::Result<Self> {
        // Sampling is on until the timeline is known, so a start needs no lead to be covered.
        let setting = Setting { is_sampling: true, gear: 0 };
        lock(&sources).set(setting)?;
        let armed_at = node_now();
        Ok(Self {
            session,
            rings,
            sources,
            instruments,
            edges: Edges::default(),
            markers: vec![Record::marker(armed_at, Marker::Unsure)],
            lacks_switches: false,
            doubted_at: armed_at,
            setting,
            rounds,
            go,
            is_job,
            has_begun: false,
            has_fresh_sideband: false,
            armed_at,
            windows: Coverage::from(armed_at),
            standby: Coverage::default(),
            reported_until: NodeTime::default(),
            just_switched: false,
            cpu: CpuMeter::default(),
        })
    }

    pub fn run(mut self) {
        if let Err(error) = self.follow_timeline() {
            self.session.report_trouble(format!("its perf events failed: {error}"));
        }
        self.instruments.readings.follow(&self.sources, false, self.edges.gate == Gate::On);
        self.markers.push(Record::marker(node_now(), Marker::Crossed(Gate::Off)));
        let _ = self.switch(false, false);
        self.instruments.readings.read_shares(&self.sources);
        self.send_round(true);
        self.instruments.taps = None;
        // Before the node counts as drained, since its agent may then be ended.
        lock(&self.sources).close();
    }

    fn follow_timeline(&mut self) -> io::Result<()> {
        loop {
            let (halted, steering) = {
                let state = self.session.state();
                (state.halted, state.steering.clone())
            };
            let now = node_now();
            let directive = self.directive(now, halted, steering.as_deref());
            let next_edge = steering.and_then(|steering| self.cross_edges(now, &steering));
            let taps = self.instruments.taps.as_mut();
            let has_programs = taps.is_some_and(|taps| {
                taps.take_answers();
                taps.has_met_any
            });
            self.switch(directive.sample, directive.standby && has_programs)?;
            self.instruments.taps.iter().for_each(Taps::greet);
            if directive.launch != Launch::NotYet && !self.has_begun {
                for coverage in [&mut self.windows, &mut self.standby] {
                    coverage.forget_ended();
                    if directive.launch == Launch::Late && !self.is_job {
                        coverage.since = coverage.since.map(|since| since.max(now));
                    }
                }
                self.has_begun = true;
                self.instruments
                    .counted
                    .iter_mut()
                    .for_each(|counted| counted.begin(&self.sources));
                let _ = self.go.send(());
            }
            if directive.finished {
                return Ok(());
            }
            self.send_round(false);
            let round = match self.instruments.gearbox.as_ref().map_or(0, |it| it.gear) {
                gear if gear != self.setting.gear => Duration::ZERO,
                _ if self.has_fresh_sideband => SHORT_ROUND,
                0 => ROUND,
                _ => gearbox::PERIOD,
            };
            let for_taps = self.instruments.taps.as_ref().and_then(Taps::rest);
            let limits = [next_edge, for_taps, self.rounds.due_in()];
            let wake_at = now
                + limits.into_iter().flatten().fold(directive.valid_for.min(round), Duration::min);
            let patience =
                wake_at.min(self.instruments.readings.due.unwrap_or(wake_at)).since(node_now());
            self.rings.wait(self.session.wake.as_fd(), patience, !self.has_fresh_sideband)?;
            let _ = rustix::io::read(&self.session.wake, &mut [0; 8]);
        }
    }

    /// Returns the time until the next.
    fn cross_edges(&mut self, now: NodeTime, steering: &Steering) -> Option<Duration> {
        let (was_on, crossed) = (self.edges.gate == Gate::On, self.edges.until(now, steering));
        let is_window_edge = crossed.iter().any(|(_, gate)| was_on || *gate == Gate::On);
        self.instruments.readings.follow(
            &self.sources,
            self.edges.gate == Gate::On,
            is_window_edge,
        );
        let marker = |(at, gate)| Record::marker(at, Marker::Crossed(gate));
        self.markers.extend(crossed.into_iter().map(marker));
        self.edges.next_in(steering)
    }

    fn directive(&self, now: NodeTime, halted: bool, steering: Option<&Steering>) -> Directive {
        let idle = |finished: bool| Directive {
            sample: !finished,
            standby: !finished,
            launch: Launch::NotYet,
            finished,
            valid_for: ROUND,
        };
        let directive = match steering {
            _ if halted => return idle(true),
            Some(steering) => steering.directive(now),
            None => idle(now.since(self.armed_at) > ABANDONED_AFTER),
        };
        if directive.finished && steering.is_none_or(|steering| steering.timeline.end().is_none()) {
            let minutes = ABANDONED_AFTER.as_secs() / 60;
            self.session.report_trouble(format!(
                "it stopped after {minutes} minutes without its coordinator"
            ));
        }
        directive
    }

    /// `on` is for the sake of a window.
    fn switch(&mut self, on: bool, for_standby: bool) -> io::Result<()> {
        let changes = on != self.windows.is_on();
        let was_for_standby_alone = self.standby.is_on() && !self.windows.is_on();
        let ending = [(&mut self.windows, on), (&mut self.standby, for_standby)];
        ending.into_iter().filter(|(_, stays)| !stays).for_each(|(it, _)| it.end(node_now()));
        if was_for_standby_alone != (for_standby && !on) {
            let marker = Marker::ForResumedOnly(!was_for_standby_alone);
            self.markers.push(Record::marker(node_now(), marker));
        }
        // A fork that races with the ioctl can keep the old state, so each is given twice.
        let gear = self.instruments.gearbox.as_ref().map_or(0, |gearbox| gearbox.gear);
        let before =
            std::mem::replace(&mut self.setting, Setting { is_sampling: on || for_standby, gear });
        if std::mem::replace(&mut self.just_switched, before != self.setting) || self.just_switched
        {
            let began = node_now();
            lock(&self.sources).set(self.setting)?;
            self.instruments.gearbox.iter_mut().for_each(|it| it.note_shift(began, node_now()));
        }
        self.windows.since = self.windows.since.or_else(|| on.then(node_now));
        self.standby.since = self.standby.since.or_else(|| for_standby.then(node_now));
        if self.setting.is_sampling && !before.is_sampling {
            self.markers.push(Record::marker(node_now(), Marker::Unsure));
        }
        match self.instruments.counted.as_mut().filter(|_| self.has_begun) {
            Some(counted) if changes && on => counted.begin(&self.sources),
            Some(counted) if changes || (on && counted.is_due()) => counted.read(&self.sources),
            _ => {}
        }
        Ok(())
    }

    fn send_round(&mut self, is_last: bool) {
        let until = if is_last { node_now() } else { node_now() - IN_FLIGHT };
        let mut account = Account { until, ..Account::default() };
        account
            .counted_cpu
            .extend(self.instruments.counted.iter_mut().flat_map(|time| time.readings.drain(..)));
        account.warnings.extend(self.instruments.cpu_budget.observe(until, process_cpu));
        let (found, one_in) = {
            let mut state = self.session.state();
            account.warnings.append(&mut state.warnings);
            self.markers.append(&mut state.markers);
            (std::mem::take(&mut state.found), state.one_in.max(self.instruments.cpu_budget.one_in))
        };

        let mut round = Round { found, account, one_in, ..Round::default() };
        round.readings.append(&mut self.instruments.readings.taken);
        self.empty_rings(&mut round);
        self.empty_arenas(&mut round, is_last);
        self.reported_until = round.account.until;
        if self.has_begun {
            round.account.covered = self.windows.take_until(self.reported_until);
            round.standby = self.standby.take_until(self.reported_until);
        }
        if is_last {
            self.rings.final_losses(&lock(&self.sources).totals(|_| true), &mut round.account);
        }
        round.account.agent_cpu_ns = self.cpu.since_last_ns();
        if !self.rounds.send(round, is_last) {
            self.session.halt("its agent's pipeline failed");
        }
    }

    fn empty_arenas(&mut self, round: &mut Round, is_last: bool) {
        let instrumented = std::mem::take(&mut self.session.state().instrumented);
        let Some(taps) = &mut self.instruments.taps else { return };
        taps.look_for(&round.records, round.found.iter().copied().chain(instrumented));
        if is_last {
            taps.wait_for_answers();
        } else if let Some(since) = taps.awaited_since() {
            round.account.until = round.account.until.min(since.max(self.reported_until));
        }
        // Half of the queue is left for the samples that the calls are about.
        let Harvest { news, bytes } =
            taps.empty(self.rounds.room().saturating_sub(QUEUE_BYTES / 2));
        (round.news, round.bytes) = (news, round.bytes + bytes);
        round.account.warnings.append(&mut taps.warnings);
    }

    fn empty_rings(
        &mut self,
        Round { records, account, bytes, gap_end, throttled, one_in, .. }: &mut Round,
    ) {
        let (until, room) = (account.until, self.rounds.room());
        let (mut samples_dropped, mut switches_dropped, mut switches) = (0, 0, 0);
        self.has_fresh_sideband = self.markers.iter().any(|marker| marker.time > until);
        records.append(&mut self.markers);
        let keep = |record: Record| {
            switches += u64::from(matches!(record.change, Change::Scheduled(Turn::Out { .. })));
            match &record.change {
                Change::Sampled(_) if *bytes >= room => return samples_dropped += 1,
                Change::Scheduled(Turn::Stack(_)) if *bytes >= room / 2 => return,
                Change::Scheduled(_) if *bytes >= room => return switches_dropped += 1,
                Change::Sampled(sample) | Change::Scheduled(Turn::Stack(sample)) => {
                    *bytes += size_of_val(&**sample) + sample.stack.len();
                }
                Change::Scheduled(_) => {}
                // Without its sideband every later sample would be wrong, so it is never dropped.
                _ => self.has_fresh_sideband |= record.time > until,
            }
            *bytes += size_of::<Record>();
            records.push(record);
        };
        let gaps = self.rings.drain(*one_in, keep, account);
        account.lose(Loss::Queue, samples_dropped);
        account.lose(Loss::Switch, switches_dropped);
        throttled.extend(gaps.throttled);

        let now = node_now();
        *gap_end = gaps.sideband.then_some(now);
        // The stacks of waits are unwound too, so they share in the saving.
        let weighted = switches * u64::from(self.instruments.cpu_budget.one_in);
        self.instruments.gearbox.iter_mut().for_each(|gearbox| gearbox.observe(weighted, now));
        self.lacks_switches |= gaps.switches || gaps.sideband || switches_dropped > 0;
        // Each such marker has every thread looked up in `/proc`.
        if self.lacks_switches && now.since(self.doubted_at) >= ROUND {
            records.push(Record::marker(now, Marker::Lacking));
            (self.lacks_switches, self.doubted_at) = (false, now);
        }
    }
}
