//! The instants at which a schedule is due.

use std::time::Duration;

use fleetprof_shared::time::{FleetTime, in_nanos, nanos};
use serde::{Deserialize, Serialize};

use super::cron::ZonedCron;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// As it is sent and stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cadence {
    #[serde(rename = "every_ns", with = "in_nanos")]
    Every(Duration),
    Cron {
        expression: String,
        time_zone: String,
    },
}

/// A cadence that has been checked.
#[derive(Clone, Debug)]
pub enum Instants {
    /// Multiples of this since the Unix epoch, so that nothing shifts them.
    Multiples(i64),
    Cron(Box<ZonedCron>),
}

impl Cadence {
    pub fn instants(&self) -> Result<Instants, String> {
        match self {
            Self::Every(interval) if *interval < SHORTEST_INTERVAL => {
                Err("a schedule fires at most once a second; give a longer --every, or use one \
                 recording with several --window"
                    .into())
            }
            Self::Every(interval) => Ok(Instants::Multiples(nanos(*interval))),
            Self::Cron { expression, time_zone } => {
                Ok(Instants::Cron(ZonedCron::new(expression, time_zone)?.into()))
            }
        }
    }
}

impl Instants {
    pub fn next_after(&self, time: FleetTime) -> Option<FleetTime> {
        match self {
            Self::Multiples(step) => {
                (time.0.div_euclid(*step) + 1).checked_mul(*step).map(FleetTime)
            }
            Self::Cron(cron) => cron.next_after(time),
        }
    }

    /// The last instant from `first` up to `limit`, and how many there are. A long run of a cron's
    /// is given in parts, so that counting it holds nothing up.
    pub fn run_until(&self, first: FleetTime, limit: FleetTime) -> (FleetTime, u64) {
        if let Self::Multiples(step) = self {
            let later = (limit.0 - first.0) / step;
            return (FleetTime(first.0 + later * step), later as u64 + 1);
        }
        let all = std::iter::successors(Some(first), |last| self.next_after(*last));
        all.take_while(|time| *time <= limit).zip(1..=50_000).last().unwrap_or((first, 1))
    }
}
