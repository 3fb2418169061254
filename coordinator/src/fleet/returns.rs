//! The agents that a restarted coordinator has yet to hear from again.

use std::collections::HashSet;
use std::time::Duration;

use fleetprof_shared::names::NodeName;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

#[derive(Default)]
pub struct Returns {
    awaited: watch::Sender<HashSet<NodeName>>,
    until: Option<Instant>,
}

impl Returns {
    pub fn expect(names: impl Iterator<Item = NodeName>, grace: Duration) -> Self {
        Self { awaited: watch::Sender::new(names.collect()), until: Some(Instant::now() + grace) }
    }

    pub fn connected(&self, name: &NodeName) {
        self.awaited.send_if_modified(|awaited| awaited.remove(name));
    }

    /// `names` is called only while there is still time to wait.
    pub async fn wait_for(&self, names: impl FnOnce() -> Vec<NodeName>) {
        let Some(until) = self.until.filter(|until| Instant::now() < *until) else { return };
        let names = names();
        let are_back =
            |awaited: &HashSet<NodeName>| !names.iter().any(|name| awaited.contains(name));
        if !are_back(&self.awaited.borrow()) {
            tracing::info!("a new recording is waiting for its agents to dial again");
        }
        let _ = timeout_at(until, self.awaited.subscribe().wait_for(are_back)).await;
    }
}
