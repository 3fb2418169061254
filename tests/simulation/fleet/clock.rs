//! A node's clock, with the truth beside it.

use std::time::Duration;

use fastrand::Rng;
use fleetprof_shared::time::{FleetTime, NodeTime};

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
