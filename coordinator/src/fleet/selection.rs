//! Picks nodes by name and label.

use std::collections::{BTreeMap, HashSet};

use fleetprof_results::render::abridged;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;

use super::KnownNode;
use crate::api::Selection;

type Known = BTreeMap<NodeName, KnownNode>;

/// Named nodes keep the order given. Otherwise `cn2` comes before `cn10`.
pub fn select(selection: &Selection, known: &Known) -> Result<Vec<(NodeName, KnownNode)>, Problem> {
    // A mistyped exclusion would put the command on the very node that it was meant to spare.
    let mentioned = selection.names.iter().chain(&selection.exclude);
    let unknown: Vec<_> = mentioned.filter(|name| !known.contains_key(name)).collect();
    if !unknown.is_empty() {
        return Err(unknown_nodes(&unknown, known));
    }
    let mut names: Vec<_> = selection.names.iter().collect();
    if names.is_empty() {
        names.extend(known.keys());
        names.sort_by_cached_key(|name| natural_order(name.as_str()));
    }
    let mut passed_over: HashSet<_> = selection.exclude.iter().collect();
    let has_labels = |name: &NodeName| {
        selection.labels.iter().all(|(key, value)| known[name].labels.get(key) == Some(value))
    };
    names.retain(|name| has_labels(name) && passed_over.insert(name));
    Ok(names.into_iter().map(|name| (name.clone(), known[name].clone())).collect())
}

fn natural_order(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run)).collect()
}

/// What there is to choose from.
pub fn members(known: &Known) -> String {
    let names: Vec<_> = known.keys().map(NodeName::as_str).collect();
    match names.len() {
        0 => "no agent has joined yet; start `fleetprof-agent` on each node".into(),
        1..=8 => format!("the nodes are {}", names.join(", ")),
        count => format!("`fleetprof nodes` lists the {count} that have joined"),
    }
}

pub fn unknown_nodes(unknown: &[&NodeName], known: &Known) -> Problem {
    let names: Vec<_> = unknown.iter().map(|name| name.as_str()).collect();
    let distance = |name: &NodeName| {
        strsim::damerau_levenshtein(&name.as_str().to_lowercase(), &names[0].to_lowercase())
    };
    let nearest = known
        .keys()
        .min_by_key(|name| distance(name))
        .filter(|name| names.len() == 1 && distance(name) <= 2);
    Problem::usage(format!(
        "unknown node{} {}{}; {}",
        if names.len() == 1 { "" } else { "s" },
        abridged(&names, 5),
        nearest.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default(),
        members(known),
    ))
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::digest::Digest;

    use super::*;

    fn selected(names: &[&str], rack: Option<&str>, exclude: &[&str]) -> Result<String, String> {
        let node = |(name, rack): (&str, &str)| {
            let labels = [("rack".to_owned(), rack.to_owned())].into();
            let node = KnownNode {
                key: Digest::of(b""),
                labels,
                allows_launch: true,
                facts: Default::default(),
            };
            (name.parse().unwrap(), node)
        };
        let known = [("cn10", "a"), ("cn2", "a"), ("cn1", "b")].map(node).into();
        let parse = |names: &[&str]| names.iter().map(|name| name.parse().unwrap()).collect();
        let labels = rack.map(|rack| ("rack".to_owned(), rack.to_owned())).into_iter().collect();
        let nodes =
            select(&Selection { names: parse(names), labels, exclude: parse(exclude) }, &known);
        let nodes = nodes.map_err(|problem| problem.message)?;
        Ok(nodes.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn names_labels_and_exclusions_combine() {
        assert_eq!(selected(&[], None, &[]).unwrap(), "cn1 cn2 cn10");
        assert_eq!(selected(&["cn10", "cn1", "cn10"], None, &[]).unwrap(), "cn10 cn1");
        assert_eq!(selected(&[], Some("a"), &["cn2"]).unwrap(), "cn10");
        assert!(
            selected(&[], None, &["CN2"])
                .unwrap_err()
                .contains("unknown node CN2 (did you mean cn2?)")
        );
    }
}
