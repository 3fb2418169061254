//! A node with a bad clock and late timers, which follows the real steering logic.

use std::time::Duration;

use fastrand::Rng;
use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::messages::{CommandState, Progress, Pulled};
use fleetprof_shared::steering::{Launch, Steering};
use fleetprof_shared::time::{FleetTime, NodeTime, Span};

/// Hours off, and 100 ppm fast or slow. Some change their rate once, as when NTP corrects one.
pub struct Clock {
    turn: FleetTime,
    reading_at_turn: NodeTime,
    /// Before and after the turn.
    rates: (f64, f64),
}

impl Clock {
    pub fn random(random: &mut Rng, now: FleetTime) -> Self {
        let drift = if random.bool() { 100e-6 } else { -100e-6 };
        let later_drift = drift * [1.0, 1.0, 0.9][random.usize(..3)];
        Self {
            turn: now + Duration::from_millis(random.u64(..30_000)),
            reading_at_turn: NodeTime(random.i64(100_000_000_000..400_000_000_000_000)),
            rates: (1.0 + drift, 1.0 + later_drift),
        }
    }

    /// The worst that the bound allows for: the full drift, first one way and then the other.
    pub fn make_erratic(&mut self) {
        self.rates.1 = 2.0 - self.rates.0;
    }

    fn rate(&self, since_turn: i64) -> f64 {
        if since_turn < 0 { self.rates.0 } else { self.rates.1 }
    }

    pub fn read(&self, truth: FleetTime) -> NodeTime {
        let since_turn = truth.0 - self.turn.0;
        NodeTime(self.reading_at_turn.0 + (since_turn as f64 * self.rate(since_turn)) as i64)
    }

    pub fn truth(&self, reading: NodeTime) -> FleetTime {
        let since_turn = reading.0 - self.reading_at_turn.0;
        FleetTime(self.turn.0 + (since_turn as f64 / self.rate(since_turn)) as i64)
    }
}

pub struct Node {
    pub clock: Clock,
    /// Out from the coordinator, and back.
    pub delays: (Duration, Duration),
    pub is_connected: bool,
    pub steering: Option<Steering>,
    pub launches: u32,
    pub is_released: bool,
    /// What each batch covered, by sequence number.
    pub sealed: Vec<Vec<Span<NodeTime>>>,
    /// The batches before this one are deleted.
    pub acknowledged: usize,
    progress: Progress,
    sampling_since: Option<NodeTime>,
    unsealed: Vec<Span<NodeTime>>,
    sealed_at: NodeTime,
}

impl Node {
    pub fn new(clock: Clock, delays: (Duration, Duration)) -> Self {
        Self {
            clock,
            delays,
            is_connected: true,
            steering: None,
            launches: 0,
            is_released: false,
            sealed: Vec::new(),
            acknowledged: 0,
            progress: Progress::default(),
            sampling_since: Some(NodeTime(0)),
            unsealed: Vec::new(),
            sealed_at: NodeTime(0),
        }
    }

    /// Returns how long it sleeps, or `None` once it has finished.
    pub fn wake(&mut self, truth: FleetTime) -> Option<Duration> {
        let now = self.clock.read(truth);
        let directive = self.steering.as_ref().filter(|_| !self.progress.drained)?.directive(now);
        let since = std::mem::replace(&mut self.sampling_since, directive.sample.then_some(now));
        self.unsealed
            .extend(since.filter(|_| self.launches > 0).map(|since| Span::new(since, now)));
        if directive.launch != Launch::NotYet && self.progress.command == CommandState::Held {
            self.launches += 1;
            self.progress.command = CommandState::Running;
            if directive.launch == Launch::OnTime {
                // The events were enabled before the command was let go.
                self.unsealed.extend(
                    since.map(|since| Span::new(since.max(now - Duration::from_millis(300)), now)),
                );
            }
        }
        if !self.unsealed.is_empty()
            && (directive.finished || now.since(self.sealed_at) > Duration::from_millis(790))
        {
            self.sealed.push(std::mem::take(&mut self.unsealed));
            self.sealed_at = now;
        }
        if directive.finished {
            self.progress.drained = true;
            self.progress.command = CommandState::Exited { status: 143, at: now, killed: true };
        }
        (!directive.finished).then(|| directive.valid_for.min(Duration::from_millis(200)))
    }

    /// Hands over at most three batches at a time.
    pub fn pull(&mut self, acknowledged: Option<BatchKey>) -> Pulled {
        self.acknowledged =
            self.acknowledged.max(acknowledged.map_or(0, |key| key.sequence as usize + 1));
        let end = self.sealed.len().min(self.acknowledged + 3);
        let batch =
            |sequence| (BatchKey { sequence: sequence as u32, ..BatchKey::default() }, Vec::new());
        Pulled {
            progress: self.progress.clone(),
            batches: (self.acknowledged..end).map(batch).collect(),
            more_batches: end < self.sealed.len(),
            ..Pulled::default()
        }
    }
}
