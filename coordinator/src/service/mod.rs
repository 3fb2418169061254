//! What a coordinator does, apart from how requests reach it. `serve` and `record` run the same one.
//!
//! [`Coordinator`] owns the fleet and the running recordings. `recordings`, `snapshots`, `nodes`,
//! `access` and `agents` are the operations on it. They return values, and `transport` does the
//! streams. `schedules` and `publishing` run in the background of a standing coordinator.

pub mod access;
pub mod agents;
mod audit;
mod coordinator;
mod credentials;
pub mod nodes;
pub mod publishing;
pub mod recordings;
pub mod schedules;
pub mod snapshots;
pub mod stack_dumps;

use std::sync::Arc;

use anyhow::Result;
use fleetprof_core::problem::Problem;

use publishing::Publisher;
use schedules::Scheduler;

pub use audit::{Actor, AuditLog};
pub use coordinator::Coordinator;
pub use credentials::{Credentials, TicketFiles};

/// The parts of a running coordinator, as the transports see them.
pub struct Service {
    pub coordinator: Arc<Coordinator>,
    /// Only a standing coordinator has a scheduler.
    pub scheduler: Option<Scheduler>,
    /// Only `serve --publish` has a publisher.
    pub publisher: Option<Arc<Publisher>>,
    /// The settings to list in a bug report.
    pub settings: Vec<(&'static str, String)>,
}

impl Service {
    pub fn scheduler(&self) -> Result<&Scheduler> {
        let problem = "this coordinator keeps no schedules; give the ticket of a `fleetprof serve`";
        self.scheduler.as_ref().ok_or_else(|| Problem::usage(problem).into())
    }
}
