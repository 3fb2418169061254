//! Clocks are measured, never trusted or steered.
//!
//! A burst of round trips gives an [`Observation`]: limits between which a node's offset must
//! lie. [`ClockFit`] turns each observation into a frozen [`Knot`], and [`ClockMap`] joins the
//! knots with straight lines.

mod fit;
mod local;
mod map;
mod observation;

use std::time::Duration;

pub use fit::ClockFit;
pub use local::{FleetClock, boot_id, node_now, wall_shift_ns};
pub use map::{ClockMap, Knot};
pub use observation::{Observation, RoundTrip};

/// The one assumption behind the hard bound: two clocks' rates differ by no more than this.
/// It allows for two crystals that are each 100 ppm off, in opposite directions.
pub const MAX_DRIFT_PPM: i64 = 200;

/// The most that two clocks can part in `elapsed`, in nanoseconds, rounded up.
fn drift_over(elapsed: Duration) -> i64 {
    crate::time::nanos(elapsed) / (1_000_000 / MAX_DRIFT_PPM) + 1
}
