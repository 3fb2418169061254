//! What a schedule was asked to do. It is stored as JSON, so a new field needs a default.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::{Plan, When};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;
use serde::{Deserialize, Serialize};

use super::cadence::{Cadence, Instants};
use super::retention::Retention;
use crate::api::{Order, Selection};

/// It names a file, so it is held to the rules of a node's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ScheduleName(NodeName);

impl FromStr for ScheduleName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|cause| cause.replace("a node name", "a schedule's name"))
    }
}

impl fmt::Display for ScheduleName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    pub name: ScheduleName,
    pub cadence: Cadence,
    /// Of the selected nodes that are online.
    #[serde(default)]
    pub share_percent: Option<f64>,
    #[serde(default)]
    pub retention: Retention,
    pub plan: Plan,
    pub selection: Selection,
    pub command_line: Vec<String>,
}

impl Definition {
    pub fn check(&self) -> Result<Instants, Problem> {
        if self.planned_length().is_none() && !self.plan.target.is_launch() {
            return Err(Problem::usage(
                "nothing would end the first recording, so there would never be a second; give \
                 --duration, such as --duration 30s",
            ));
        }
        self.cadence.instants().map_err(Problem::usage)
    }

    pub fn planned_length(&self) -> Option<Duration> {
        self.plan.timing.resolve(FleetTime(0)).end().map(|end| end.since(FleetTime(0)))
    }

    /// The nodes of one firing, from those selected and whether each is online.
    pub fn draw(
        &self,
        selected: Vec<(NodeName, bool)>,
        random: &mut fastrand::Rng,
    ) -> Result<Vec<NodeName>, &'static str> {
        let online = selected.iter().filter(|(_, is_online)| *is_online).count();
        match online {
            _ if selected.is_empty() => return Err("the selection matched no node"),
            0 => return Err("no selected node was online"),
            _ if self.plan.require_all
                && self.share_percent.is_none()
                && online < selected.len() =>
            {
                return Err("a selected node was offline, and the schedule has --require-all");
            }
            _ => {}
        }
        // An absent node may still be running the last firing's command, and would launch another
        // on its return. Otherwise it is kept, so that the result shows it as missing.
        let keeps_absent = self.share_percent.is_none() && !self.plan.target.is_launch();
        let names = selected.into_iter().filter(|(_, is_online)| *is_online || keeps_absent);
        let mut names: Vec<_> = names.map(|(name, _)| name).enumerate().collect();
        if let Some(percent) = self.share_percent {
            random.shuffle(&mut names);
            names.truncate(((online as f64 * percent / 100.0).round() as usize).max(1));
            names.sort();
        }
        Ok(names.into_iter().map(|(_, name)| name).collect())
    }

    pub fn order(&self, id: RecordingId, due: FleetTime, names: Vec<NodeName>) -> Order {
        let mut plan = self.plan.clone();
        plan.timing.start = When::At(due);
        Order {
            id,
            plan,
            selection: Selection { names, ..Selection::default() },
            command_line: self.command_line.clone(),
            schedule: Some(self.name.to_string()),
            absent: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// As the first version stored it. Later ones must go on reading this.
    const STORED: &str = r#"{
        "name": "nightly", "cadence": {"every_ns": 60000000000}, "command_line": [],
        "selection": {"names": [], "labels": [], "exclude": []},
        "plan": {
            "target": {"attach": {"processes": ["app"]}}, "sampling": {}, "kill": false,
            "require_all": false, "grace_ns": 0,
            "timing": {"start": "now", "start_paused": false, "resume_after_ns": null,
                       "duration_ns": 1000000000, "windows": []}
        }
    }"#;

    fn definition(share_percent: Option<f64>) -> Definition {
        Definition { share_percent, ..serde_json::from_str(STORED).unwrap() }
    }

    /// The odd ones are offline.
    fn fleet() -> Vec<(NodeName, bool)> {
        (10..50).map(|node| (format!("n{node}").parse().unwrap(), node % 2 == 0)).collect()
    }

    #[test]
    fn a_share_is_drawn_afresh_from_the_online_nodes() {
        let mut random = fastrand::Rng::with_seed(1);
        let draws: Vec<_> =
            (0..100).map(|_| definition(Some(25.0)).draw(fleet(), &mut random).unwrap()).collect();
        assert!(draws.iter().all(|names| names.len() == 5 && names.is_sorted()));
        let online = fleet().into_iter().filter(|(_, is_online)| *is_online).map(|(name, _)| name);
        assert_eq!(BTreeSet::from_iter(draws.concat()), online.collect());
        assert_eq!(definition(Some(0.1)).draw(fleet(), &mut random).unwrap().len(), 1);
    }

    #[test]
    fn absent_nodes_stay_in_an_attached_recording_unless_all_are_required() {
        let (mut definition, mut random) = (definition(None), fastrand::Rng::with_seed(1));
        assert_eq!(definition.draw(fleet(), &mut random).unwrap().len(), 40);
        definition.plan.require_all = true;
        assert!(definition.draw(fleet(), &mut random).unwrap_err().contains("--require-all"));
    }
}
