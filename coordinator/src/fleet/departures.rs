//! Since when each absent node has been away. Times are of the wall clock, to outlive a restart.

use std::collections::HashMap;
use std::time::Duration;

use fleetprof_shared::names::NodeName;
use fleetprof_shared::time::nanos;

/// Longer than the door gives an agent to get from its admission to its connection.
const JOINING: Duration = Duration::from_secs(30);

/// Also how long agents have to return to a restarted coordinator before any is forgotten.
pub fn review_period(limit: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(10);
    limit.map_or(longest, |limit| (limit / 10).clamp(Duration::from_millis(100), longest))
}

#[derive(Default)]
pub struct Departures {
    departed_ns: HashMap<NodeName, i64>,
    admitted_ns: HashMap<NodeName, i64>,
}

impl Departures {
    pub fn restore(departed_ns: impl Iterator<Item = (NodeName, i64)>) -> Self {
        Self { departed_ns: departed_ns.collect(), admitted_ns: HashMap::new() }
    }

    pub fn of(&self, name: &NodeName) -> Option<i64> {
        self.departed_ns.get(name).copied()
    }

    pub fn admitted(&mut self, name: &NodeName, now_ns: i64) {
        self.departed_ns.remove(name);
        self.admitted_ns.insert(name.clone(), now_ns);
    }

    pub fn connected(&mut self, name: &NodeName) {
        self.admitted_ns.remove(name);
    }

    /// Returns those of the `absent` that have been away for `limit`. An absence begins when a
    /// review first finds it, so a coordinator's own downtime is never held against its nodes.
    pub fn review<'a>(
        &mut self,
        absent: impl Iterator<Item = &'a NodeName>,
        now_ns: i64,
        limit: Option<Duration>,
    ) -> Vec<NodeName> {
        self.admitted_ns.retain(|_, admitted| now_ns - *admitted < nanos(JOINING));
        let departed = absent.filter(|name| !self.admitted_ns.contains_key(name));
        // A clock that was set back must not leave a departure in the future.
        let since = |name: &NodeName| (name.clone(), self.of(name).unwrap_or(now_ns).min(now_ns));
        self.departed_ns = departed.map(since).collect();
        let is_overdue = |since: i64| limit.is_some_and(|it| since <= now_ns - nanos(it));
        self.departed_ns.extract_if(|_, since| is_overdue(*since)).map(|(name, _)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;

    fn is_forgotten(departures: &mut Departures, name: &NodeName, second: i64) -> bool {
        let limit = Some(Duration::from_secs(5));
        !departures.review([name].into_iter(), second * SECOND, limit).is_empty()
    }

    #[test]
    fn a_return_between_two_reviews_starts_the_time_afresh() {
        let (mut departures, name) = (Departures::default(), "n1".parse().unwrap());
        assert!(!is_forgotten(&mut departures, &name, 100));
        departures.admitted(&name, 104 * SECOND);
        departures.connected(&name);
        let verdicts = [105, 109, 110].map(|second| is_forgotten(&mut departures, &name, second));
        assert_eq!(verdicts, [false, false, true]);
    }

    #[test]
    fn a_node_that_is_on_its_way_in_is_spared_but_not_for_ever() {
        let (mut departures, name) = (Departures::default(), "n1".parse().unwrap());
        departures.admitted(&name, 0);
        let verdicts = [1, 20, 30, 35].map(|second| is_forgotten(&mut departures, &name, second));
        assert_eq!(verdicts, [false, false, false, true]);
    }

    #[test]
    fn a_departure_in_the_future_counts_from_now() {
        let name: NodeName = "n1".parse().unwrap();
        let mut departures = Departures::restore([(name.clone(), i64::MAX)].into_iter());
        assert_eq!(
            [0, 5].map(|second| is_forgotten(&mut departures, &name, second)),
            [false, true]
        );
    }
}
