//! Answers `doctor`, by asking each selected node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fleetprof_shared::collection::{BASIC_CHECK, Checkup, Collection};
use fleetprof_shared::diagnosis::Diagnosis;
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::names::NodeName;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Coordinator;
use crate::api::{NodeCheckup, Selection};
use crate::fleet::Presence;

/// A report of more would be of no use to read, and too large to send.
const MOST_DIAGNOSED: usize = 100;

const DIAGNOSIS_PATIENCE: Duration = Duration::from_secs(5);

/// `None` for a node that is offline.
async fn ask_each<T: DeserializeOwned + Send + 'static>(
    coordinator: &Coordinator,
    nodes: impl Iterator<Item = NodeName>,
    request: AgentRequest,
    patience: Duration,
) -> Result<Vec<(NodeName, Option<Result<T>>)>> {
    let request = Arc::new(request);
    let ask = |node| {
        let (presence, request) = (coordinator.fleet.presence(&node), request.clone());
        tokio::spawn(async move {
            let Presence::Online(link) = presence else { return (node, None) };
            (node, Some(async { timeout(patience, link.call(&request)).await? }.await))
        })
    };
    let mut answers = Vec::new();
    for asked in Vec::from_iter(nodes.map(ask)) {
        answers.push(asked.await?);
    }
    Ok(answers)
}

pub async fn examine(
    coordinator: &Coordinator,
    selection: &Selection,
    named: Collection,
) -> Result<Vec<NodeCheckup>> {
    let failed = |detail, fix: &str| {
        vec![Checkup { check: BASIC_CHECK.into(), works: false, detail, fix: Some(fix.into()) }]
    };
    let checkups = |(node, answer): (NodeName, Option<Result<_>>)| {
        let checkups = match answer {
            Some(Ok(checkups)) => checkups,
            Some(Err(error)) => {
                failed(format!("its agent did not answer ({error:#})"), "see the agent's log")
            }
            None => failed("the node is offline".into(), "start its agent"),
        };
        (node.to_string(), checkups)
    };
    let nodes = coordinator.fleet.select(selection)?.into_iter().map(|(name, _)| name);
    let answers = ask_each(coordinator, nodes, AgentRequest::Examine(named), Duration::MAX).await?;
    Ok(answers.into_iter().map(checkups).collect())
}

/// The coordinator's own comes first.
pub async fn diagnose(
    coordinator: &Coordinator,
    selection: &Selection,
) -> Result<Vec<(String, Diagnosis)>> {
    let nodes = coordinator.fleet.select(selection)?.into_iter().map(|(name, _)| name);
    let nodes = nodes.take(MOST_DIAGNOSED);
    let answers = ask_each(coordinator, nodes, AgentRequest::Diagnose, DIAGNOSIS_PATIENCE).await?;
    let named = |(node, answer): (NodeName, Option<Result<Diagnosis>>)| {
        let absent =
            |why: String| Diagnosis { facts: vec![("no answer".into(), why)], log: Vec::new() };
        let answer = answer.unwrap_or_else(|| Ok(absent("it is offline".into())));
        (format!("Agent {node}"), answer.unwrap_or_else(|error| absent(format!("{error:#}"))))
    };
    let own = Diagnosis::of_this_process(coordinator.settings.get().cloned().unwrap_or_default());
    Ok([("Coordinator".into(), own)].into_iter().chain(answers.into_iter().map(named)).collect())
}
