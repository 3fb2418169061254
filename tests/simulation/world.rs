//! A virtual clock and a network around one real [`Recording`]. True time is the coordinator's.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use fleetprof::api::Control;
use fleetprof::raw_log::{Header, NodeRecord, Record, SelectedNode};
use fleetprof::recording::{Action, Call, Event, Recording, Reply};
use fleetprof_shared::clock::{FleetClock, Observation, RoundTrip};
use fleetprof_shared::messages::Armed;
use fleetprof_shared::plan::{Plan, Sampling, Target, Timing, When};
use fleetprof_shared::steering::Steering;
use fleetprof_shared::time::FleetTime;
use fleetprof_shared::timeline::Edit;

use crate::node::{Clock, Node};

const BEGINNING: FleetTime = FleetTime(1_800_000_000_000_000_000);
const TICK: Duration = Duration::from_millis(25);

/// A run that is not over by then has hung.
const LONGEST_RUN: Duration = Duration::from_secs(200);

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
    /// The coordinator dies and starts again from its log.
    Restart,
    Tick,
    Wake(usize),
    // These carry the coordinator's life, and die with it.
    Request(u32, usize, Call),
    Steer(u32, usize, u64, Steering),
    Answer(u32, usize, Event),
}

pub struct World {
    pub seed: u64,
    pub random: Rng,
    pub nodes: Vec<Node>,
    pub log: Vec<Record>,
    conditions: Conditions,
    header: Header,
    machine: Recording,
    life: u32,
    now: FleetTime,
    /// The fleet time of the newest knot: finalization may have passed everything before it.
    frozen: FleetTime,
    stored: Vec<usize>,
    next_wake: Vec<FleetTime>,
    agenda: BTreeMap<(FleetTime, u64), Happening>,
    scheduled: u64,
}

impl World {
    pub fn new(seed: u64, count: usize, conditions: Conditions, timing: Timing) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut node = |_| {
            let mut clock = Clock::random(&mut random, BEGINNING);
            if conditions.delay >= Duration::from_millis(1) && random.bool() {
                clock.make_erratic();
            }
            Node::new(
                clock,
                (conditions.delay.mul_f64(random.f64()), conditions.delay.mul_f64(random.f64())),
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
            header,
            life: 0,
            now: BEGINNING,
            frozen: BEGINNING,
            stored: vec![0; count],
            next_wake: vec![BEGINNING; count],
            agenda: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), happening);
    }

    pub fn run(mut self) -> Self {
        self.connect_all();
        self.schedule(Duration::ZERO, Happening::Tick);
        while !self.machine.is_settled(self.now) {
            let ((time, _), happening) = self.agenda.pop_first().unwrap();
            assert!(time < BEGINNING + LONGEST_RUN, "seed {} hangs", self.seed);
            self.now = time;
            self.happen(happening);
            self.machine.take_actions().into_iter().for_each(|action| self.carry_out(action));
        }
        assert_eq!(
            self.machine.exit_status(),
            0,
            "seed {}: {:?}",
            self.seed,
            self.machine.overview(self.now)
        );
        self
    }

    fn connect_all(&mut self) {
        for index in (0..self.nodes.len()).filter(|index| self.nodes[*index].is_connected) {
            self.machine.handle(self.now, index, Event::Online { boot_id: String::new() });
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Control(control) => {
                drop(self.machine.control(self.now, control, When::Now).unwrap())
            }
            Happening::Link(index, is_up) => {
                self.nodes[index].is_connected = is_up;
                let event =
                    if is_up { Event::Online { boot_id: String::new() } } else { Event::Offline };
                self.machine.handle(self.now, index, event);
            }
            Happening::Restart => {
                self.life += 1;
                self.machine = Recording::new(&self.header, self.now);
                self.log.iter().for_each(|record| self.machine.restore(record.clone()));
                self.machine.resume(self.now, false);
                self.connect_all();
            }
            Happening::Tick => {
                self.machine.tick(self.now);
                self.schedule(TICK, Happening::Tick);
            }
            Happening::Wake(index) if self.next_wake[index] == self.now => self.wake(index),
            Happening::Request(life, index, call) => self.serve(life, index, call),
            Happening::Steer(life, index, revision, steering) => {
                let arrives = self.nodes[index].is_connected;
                if arrives {
                    self.nodes[index].steering = Some(steering);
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
                self.machine.handle(self.now, index, event)
            }
            Happening::Wake(_) | Happening::Answer(..) => {}
        }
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
                    Record::Node(index, NodeRecord::Batch { .. }) => self.stored[*index] += 1,
                    _ => {}
                }
                self.log.push(record);
            }
            Action::Call(index, call) => {
                let delay = self.transit(self.nodes[index].delays.0);
                self.schedule(delay, Happening::Request(self.life, index, call));
            }
            Action::Steer { node, revision, steering } => {
                let delay = self.transit(self.nodes[node].delays.0);
                self.schedule(delay, Happening::Steer(self.life, node, revision, steering));
            }
            Action::Publish | Action::Discard => self.machine.wrapped_up(Ok(())),
        }
    }

    fn serve(&mut self, life: u32, index: usize, call: Call) {
        let mut delay = self.transit(self.nodes[index].delays.1);
        let node = &mut self.nodes[index];
        let reply = match call {
            _ if !node.is_connected => Reply::Failed,
            Call::Arm(_) => Reply::Armed(Armed::default()),
            Call::Probe => {
                let trips = self.burst(index);
                delay += trips[trips.len() - 1].received.since(self.now);
                Reply::Probed(Observation::from_burst(&trips, 0).unwrap())
            }
            Call::Pull { acknowledged, .. } => Reply::Pulled(node.pull(acknowledged)),
            Call::Release => {
                (node.is_released, node.acknowledged) = (true, node.sealed.len());
                Reply::Released
            }
        };
        assert!(
            self.nodes[index].acknowledged <= self.stored[index],
            "seed {}: deleted before it was stored",
            self.seed
        );
        // The node has acted on the call, but the coordinator never learns that it did.
        let reply = if self.fails() { Reply::Failed } else { reply };
        self.schedule(delay, Happening::Answer(life, index, Event::Replied(reply)));
    }

    fn burst(&mut self, index: usize) -> Vec<RoundTrip> {
        let (mut trips, mut sent, (out, back)) = (Vec::new(), self.now, self.nodes[index].delays);
        while trips.len() < 2 || (trips.len() < 16 && sent < self.now + Duration::from_millis(200))
        {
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
