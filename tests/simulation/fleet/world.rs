//! A virtual clock and a network around one real [`Recording`]. True time is the coordinator's.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use fleetprof::api::Control;
use fleetprof::raw_log::{Header, NodeRecord, Record, SelectedNode};
use fleetprof::recording::{Action, Call, Event, Recording, Reply};
use fleetprof_results::manifest::State;
use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::clock::{FleetClock, Observation, RoundTrip};
use fleetprof_shared::plan::{Plan, Sampling, Target, Timing, When};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::steering::Steering;
use fleetprof_shared::time::FleetTime;
use fleetprof_shared::timeline::Edit;
use tempfile::TempDir;

use super::clock::Clock;
use super::node::Node;

const BEGINNING: FleetTime = FleetTime(1_800_000_000_000_000_000);
const TICK: Duration = Duration::from_millis(25);

/// A run that is not over by then has hung.
const LONGEST_RUN: Duration = Duration::from_secs(400);

#[derive(Clone, Copy)]
pub struct Conditions {
    /// Each direction of each link gets its own delay, up to this.
    pub delay: Duration,
    pub jitter: Duration,
    /// The share of packets that must be sent again, and also of calls that fail outright.
    pub loss: f64,
}

pub enum Happening {
    Control(Control),
    Link(usize, bool),
    /// The agent is killed, and the next one starts after this long.
    Kill(usize, Duration),
    Revive(usize),
    /// The agent does nothing for this long.
    Stall(usize, Duration),
    /// The coordinator is killed, and after this long starts again from what its log has.
    Crash(Duration),
    Restart,
    /// Whether the coordinator's disk is full.
    Disk(bool),
    Tick,
    Wake(usize),
    // These carry the coordinator's life, and die with it. The first two also die with their connection.
    Request(u32, Connection, Call),
    Steer(u32, Connection, u64, Steering),
    Answer(u32, usize, Event),
    WrapUp(u32),
}

/// A node, and how often it has lost or made one.
pub type Connection = (usize, u32);

#[derive(PartialEq)]
enum Coordinator {
    Running,
    Dead,
    /// It runs, but has let go of the recording.
    Settled,
}

pub struct World {
    pub seed: u64,
    pub random: Rng,
    pub nodes: Vec<Node>,
    pub log: Vec<Record>,
    conditions: Conditions,
    pub header: Header,
    pub machine: Recording,
    /// The real time that the machine has taken over events and ticks.
    pub work: Duration,
    coordinator: Coordinator,
    /// How much of the log is sure to outlast a crash, and how much the tables were made from.
    synced: usize,
    pub published: Option<usize>,
    pub folder: TempDir,
    is_disk_full: bool,
    has_steered: bool,
    connections: Vec<u32>,
    /// The faults and commands go on until then.
    busy_until: FleetTime,
    life: u32,
    now: FleetTime,
    /// The fleet time of the newest knot: finalization may have passed everything before it.
    frozen: FleetTime,
    /// Each node's last batch in the synced part of the log.
    stored: Vec<Option<BatchKey>>,
    next_wake: Vec<FleetTime>,
    agenda: BTreeMap<(FleetTime, u64), Happening>,
    scheduled: u64,
}

impl World {
    pub fn new(seed: u64, count: usize, conditions: Conditions, timing: Timing) -> Self {
        let mut random = Rng::with_seed(seed);
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let mut node = |index: usize| {
            let mut clock = Clock::random(&mut random, BEGINNING);
            if conditions.delay >= Duration::from_millis(1) && random.bool() {
                clock.make_erratic();
            }
            Node::new(
                clock,
                (conditions.delay.mul_f64(random.f64()), conditions.delay.mul_f64(random.f64())),
                folder.path().join(index.to_string()),
            )
        };
        let nodes = (0..count).map(&mut node).collect();
        let selected = |index| SelectedNode {
            name: format!("n{index}").parse().unwrap(),
            labels: Default::default(),
            facts: Default::default(),
        };
        let header = Header {
            schedule: None,
            id: "simulated".parse().unwrap(),
            plan: Plan {
                limits: Default::default(),
                collection: Default::default(),
                target: Target::Launch { command: Vec::new(), folder: None },
                sampling: Sampling { frequency_hz: 999, ..Sampling::default() },
                output: Default::default(),
                timing,
                kill: true,
                require_all: true,
                grace: Duration::from_secs(15),
            },
            clock: FleetClock::anchor_now(),
            created: BEGINNING,
            nodes: (0..count).map(selected).collect(),
        };
        Self {
            seed,
            random,
            nodes,
            log: Vec::new(),
            conditions,
            machine: Recording::new(&header, BEGINNING),
            work: Duration::ZERO,
            header,
            coordinator: Coordinator::Running,
            synced: 0,
            published: None,
            folder,
            is_disk_full: false,
            has_steered: false,
            connections: vec![0; count],
            busy_until: BEGINNING,
            life: 0,
            now: BEGINNING,
            frozen: BEGINNING,
            stored: vec![None; count],
            next_wake: vec![BEGINNING; count],
            agenda: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), happening);
    }

    /// For a run that must succeed.
    pub fn run(self) -> Self {
        let this = self.run_to_end();
        assert_eq!(
            this.machine.exit_status(),
            0,
            "seed {}: {:?}",
            this.seed,
            this.machine.overview(this.now)
        );
        this
    }

    /// Until nothing more will happen, and no node holds anything.
    pub fn run_to_end(mut self) -> Self {
        self.busy_until = self.agenda.keys().last().map_or(self.now, |(time, _)| *time);
        self.connect_all();
        self.schedule(Duration::ZERO, Happening::Tick);
        while self.coordinator != Coordinator::Settled || self.now <= self.busy_until + TICK * 2 {
            let ((time, _), happening) = self.agenda.pop_first().unwrap();
            assert!(self.age() < LONGEST_RUN, "seed {} hangs", self.seed);
            self.now = time;
            self.happen(happening);
            self.machine.take_actions().into_iter().for_each(|action| self.carry_out(action));
        }
        self
    }

    fn is_connected(&self, index: usize) -> bool {
        self.nodes[index].is_reachable && self.nodes[index].is_running
    }

    fn connect_all(&mut self) {
        (0..self.nodes.len()).for_each(|index| self.change_connection(index));
    }

    fn change_connection(&mut self, index: usize) {
        self.connections[index] += 1;
        let online = Event::Online { boot_id: String::new() };
        if self.coordinator == Coordinator::Running {
            let event = if self.is_connected(index) { online } else { Event::Offline };
            self.machine.handle(self.now, index, event);
        }
    }

    fn later(&mut self, delay: Duration, happening: Happening) {
        self.busy_until = self.busy_until.max(self.now + delay);
        self.schedule(delay, happening);
    }

    fn happen(&mut self, happening: Happening) {
        let is_running = self.coordinator == Coordinator::Running;
        match happening {
            Happening::Control(control) if is_running => {
                // It is refused if the recording has not started, or has ended.
                let _ = self.machine.control(self.now, control, When::Now);
            }
            Happening::Link(index, is_up) => {
                self.nodes[index].is_reachable = is_up;
                self.change_connection(index);
            }
            Happening::Kill(index, outage) => {
                self.nodes[index].kill();
                self.change_connection(index);
                self.later(outage, Happening::Revive(index));
            }
            Happening::Revive(index) => {
                self.nodes[index].restart(self.now);
                self.change_connection(index);
            }
            Happening::Stall(index, length) => {
                self.happen(Happening::Link(index, false));
                self.wake_after(index, length);
                self.later(length, Happening::Link(index, true));
            }
            Happening::Crash(outage) if is_running => {
                let kept = if self.is_disk_full {
                    self.synced
                } else {
                    self.random.usize(self.synced..=self.log.len())
                };
                self.log.truncate(kept);
                (self.coordinator, self.life) = (Coordinator::Dead, self.life + 1);
                self.later(outage, Happening::Restart);
            }
            Happening::Restart => self.reopen(),
            Happening::Disk(is_full) => self.is_disk_full = is_full,
            Happening::Tick => self.tick(),
            Happening::Wake(index) if self.next_wake[index] == self.now => self.wake(index),
            Happening::Request(life, connection, call) => self.serve(life, connection, call),
            Happening::Steer(life, connection @ (index, _), revision, steering) => {
                let arrives = self.is_open(connection) && self.nodes[index].steer(steering);
                if arrives {
                    self.wake_after(index, Duration::ZERO);
                }
                let heard_at =
                    (arrives && !self.fails()).then(|| self.nodes[index].clock.read(self.now));
                let delay = self.transit(self.nodes[index].delays.1);
                self.schedule(
                    delay,
                    Happening::Answer(life, index, Event::Steered { revision, heard_at }),
                );
            }
            Happening::Answer(life, index, event) if life == self.life => {
                self.timed(|machine, now| machine.handle(now, index, event))
            }
            Happening::WrapUp(life) if life == self.life => self.wrap_up(),
            _ => {}
        }
    }

    fn timed<T>(&mut self, step: impl FnOnce(&mut Recording, FleetTime) -> T) -> T {
        let start = Instant::now();
        let outcome = step(&mut self.machine, self.now);
        self.work += start.elapsed();
        outcome
    }

    pub fn age(&self) -> Duration {
        self.now.since(BEGINNING)
    }

    fn is_open(&self, (index, number): Connection) -> bool {
        self.is_connected(index) && self.connections[index] == number
    }

    fn tick(&mut self) {
        self.schedule(TICK, Happening::Tick);
        if self.coordinator == Coordinator::Running {
            self.timed(Recording::tick);
            if self.timed(|machine, now| machine.is_settled(now)) {
                (self.coordinator, self.life) = (Coordinator::Settled, self.life + 1);
            }
        }
        let is_back =
            |index: &usize| self.is_connected(*index) && self.nodes[*index].holds_recording();
        if self.coordinator == Coordinator::Settled
            && let Some(index) = (0..self.nodes.len()).find(is_back)
        {
            self.busy_until = self.busy_until.max(self.now);
            match self.machine.final_state() {
                State::Finished => self.reopen(),
                _ => self.nodes[index].release(),
            }
        }
    }

    fn reopen(&mut self) {
        (self.coordinator, self.machine) =
            (Coordinator::Running, Recording::new(&self.header, self.now));
        self.log.iter().for_each(|record| self.machine.restore(record.clone()));
        self.machine.resume(self.now, self.published.is_some());
        self.connect_all();
    }

    fn wrap_up(&mut self) {
        if self.machine.final_state() == State::Finished {
            if !self.sync() {
                return self.schedule(Duration::from_secs(1), Happening::WrapUp(self.life));
            }
            self.published = Some(self.synced);
        }
        self.machine.wrapped_up(Ok(()));
    }

    fn sync(&mut self) -> bool {
        let outcome =
            if self.is_disk_full { Err(Problem::failure("the disk is full")) } else { Ok(()) };
        self.machine.log_synced(self.now, outcome);
        if !self.is_disk_full {
            self.keep(self.log.len());
        }
        !self.is_disk_full
    }

    fn keep(&mut self, length: usize) {
        for record in self.log.get(self.synced..length).unwrap_or_default() {
            if let Record::Node(index, NodeRecord::Batch { key, .. }) = record {
                self.stored[*index] = Some(*key);
            }
        }
        self.synced = self.synced.max(length);
    }

    fn wake(&mut self, index: usize) {
        if let Some(sleep) = self.nodes[index].wake(self.now) {
            self.wake_after(index, sleep);
        }
    }

    /// A busy node's timers fire a few milliseconds late, and now and then 20.
    fn wake_after(&mut self, index: usize, sleep: Duration) {
        let delay = sleep
            + Duration::from_millis(20).mul_f64(self.random.f64().powi(3))
            + Duration::from_nanos(1);
        self.next_wake[index] = self.now + delay;
        self.schedule(delay, Happening::Wake(index));
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Append(record) => {
                match &record {
                    Record::Edited(Edit::Switch(at, _) | Edit::End(at)) => {
                        assert!(
                            *at >= self.now && *at >= self.frozen,
                            "seed {}: an edit in the past",
                            self.seed
                        );
                    }
                    Record::Node(_, NodeRecord::Knot(knot)) => {
                        self.frozen = self.frozen.max(knot.fleet)
                    }
                    _ => {}
                }
                self.log.push(record);
            }
            Action::Call(index, call) => {
                let acknowledges = matches!(call, Call::Pull { .. } | Call::Release)
                    && self.machine.final_state() == State::Finished;
                let call = if acknowledges && !self.sync() { call.unsynced() } else { Some(call) };
                let delay = self.transit(self.nodes[index].delays.0);
                self.schedule(
                    delay,
                    match call {
                        Some(call) => {
                            Happening::Request(self.life, (index, self.connections[index]), call)
                        }
                        None => Happening::Answer(self.life, index, Event::Replied(Reply::Failed)),
                    },
                );
            }
            Action::Steer { node, revision, steering } => {
                if !std::mem::replace(&mut self.has_steered, true) {
                    let start = self.log.iter().rposition(|it| matches!(it, Record::Started(_)));
                    self.keep(start.expect("the start is logged before it is told") + 1);
                }
                let (delay, connection) =
                    (self.transit(self.nodes[node].delays.0), (node, self.connections[node]));
                self.schedule(delay, Happening::Steer(self.life, connection, revision, steering));
            }
            Action::Publish | Action::Discard => self.schedule(TICK, Happening::WrapUp(self.life)),
        }
    }

    fn serve(&mut self, life: u32, connection @ (index, _): Connection, call: Call) {
        let (mut delay, is_open) =
            (self.transit(self.nodes[index].delays.1), self.is_open(connection));
        let node = &mut self.nodes[index];
        let reply = match call {
            _ if !is_open => Reply::Failed,
            Call::Arm(assignment) => node.arm(self.now, &assignment),
            Call::Probe(best) => {
                let trips = self.burst(index, best);
                delay += trips[trips.len() - 1].received.since(self.now);
                Reply::Probed(Observation::from_burst(&trips, 0).unwrap())
            }
            Call::Pull { acknowledged, .. } => {
                assert!(
                    acknowledged <= self.stored[index],
                    "seed {}: deleted before it was stored",
                    self.seed
                );
                node.pull(Some(acknowledged))
            }
            Call::Inquire => node.pull(None),
            Call::Release => {
                node.release();
                Reply::Released
            }
        };
        // The node has acted on the call, but the coordinator never learns that it did.
        let reply = if self.fails() { Reply::Failed } else { reply };
        self.schedule(delay, Happening::Answer(life, index, Event::Replied(reply)));
    }

    fn burst(&mut self, index: usize, best: Option<Duration>) -> Vec<RoundTrip> {
        let (mut trips, mut sent, (out, back)) = (Vec::new(), self.now, self.nodes[index].delays);
        while !RoundTrip::are_enough(&trips, best) {
            let arrival = sent + self.transit(out);
            let received = arrival + self.transit(back);
            trips.push(RoundTrip { sent, node: self.nodes[index].clock.read(arrival), received });
            sent = received;
        }
        trips
    }

    fn fails(&mut self) -> bool {
        self.random.f64() < self.conditions.loss
    }

    /// One way across a link, with exponential jitter. QUIC sends a lost packet again.
    fn transit(&mut self, delay: Duration) -> Duration {
        let mut total = delay + self.conditions.jitter.mul_f64(-(1.0 - self.random.f64()).ln());
        while self.fails() {
            total += self.conditions.delay * 3 + Duration::from_millis(25);
        }
        total
    }
}
