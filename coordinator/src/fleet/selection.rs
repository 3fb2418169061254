//! Picks nodes by name and label.

use std::collections::{BTreeMap, HashMap, HashSet};

use fleetprof_results::render::abridged;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;

use serde::{Deserialize, Serialize};

use super::KnownNode;
use super::hostlist::NameIndex;

/// With no names, every node that has the labels.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub names: Vec<NodeName>,
    pub labels: Vec<(String, String)>,
    pub exclude: Vec<NodeName>,
    /// For a selection that was checked once, and must outlast the nodes that it names.
    pub skips_unknown: bool,
}

type Known = BTreeMap<NodeName, KnownNode>;

pub fn select(selection: &Selection, known: &Known) -> Result<Vec<(NodeName, KnownNode)>, Problem> {
    let names = choose(selection, known, |node| &node.labels, &members(known))?;
    Ok(names.into_iter().map(|name| (name.clone(), known[name].clone())).collect())
}

/// Named nodes keep the order given. Otherwise `cn2` comes before `cn10`. `choice` says what there
/// is to choose from.
pub fn choose<'a, N>(
    selection: &'a Selection,
    known: &'a BTreeMap<NodeName, N>,
    labels: impl Fn(&N) -> &BTreeMap<String, String>,
    choice: &str,
) -> Result<Vec<&'a NodeName>, Problem> {
    let index = NameIndex::new(known.keys());
    let (mut names, absent) = look_up(&selection.names, &index)?;
    let (excluded, absent_excluded) = look_up(&selection.exclude, &index)?;
    // A mistyped exclusion would put the command on the very node that it was meant to spare. But
    // one that is listed too is no slip: it is how to get past a host that has never joined.
    let unknown =
        [unmatched(&absent, &selection.exclude), unmatched(&absent_excluded, &selection.names)]
            .concat();
    if !unknown.is_empty() && !selection.skips_unknown {
        return Err(unknown_nodes(&unknown, known, choice));
    }
    if selection.names.is_empty() {
        names.extend(known.keys());
        names.sort_by_cached_key(|name| natural_order(name.as_str()));
    }
    let mut passed_over: HashSet<_> = excluded.into_iter().collect();
    let has_labels = |name: &NodeName| {
        selection.labels.iter().all(|(key, value)| labels(&known[name]).get(key) == Some(value))
    };
    names.retain(|name| has_labels(name) && passed_over.insert(name));
    Ok(names)
}

/// The nodes that the names stand for, and the names that stand for none.
fn look_up<'a>(
    names: &'a [NodeName],
    index: &NameIndex<'a>,
) -> Result<(Vec<&'a NodeName>, Vec<&'a NodeName>), Problem> {
    let (mut nodes, mut absent, mut fullest_names) = (Vec::new(), Vec::new(), HashMap::new());
    for name in names {
        match index.closest(name)[..] {
            [] => absent.push(name),
            [node] => {
                let fullest: &mut &NodeName = fullest_names.entry(node).or_insert(name);
                if *fullest != name && NameIndex::new([*fullest]).spellings(name).is_empty() {
                    return Err(Problem::usage(format!(
                        "the node {node} could be {fullest} or {name}; list only one of those, or \
                         give its agent the whole name with --name"
                    )));
                }
                if name.as_str().len() > fullest.as_str().len() {
                    *fullest = name;
                }
                nodes.push(node);
            }
            ref several => {
                let several = Vec::from_iter(several.iter().map(|it| it.as_str()));
                return Err(Problem::usage(format!(
                    "{name} could be any of the nodes {}; write it as `fleetprof nodes` does",
                    abridged(&several, 5)
                )));
            }
        }
    }
    Ok((nodes, absent))
}

fn unmatched<'a>(names: &[&'a NodeName], others: &[NodeName]) -> Vec<&'a NodeName> {
    let others = NameIndex::new(others);
    names.iter().copied().filter(|name| others.spellings(name).is_empty()).collect()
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

pub fn unknown_nodes<N>(
    unknown: &[&NodeName],
    known: &BTreeMap<NodeName, N>,
    choice: &str,
) -> Problem {
    let names: Vec<_> = unknown.iter().map(|name| name.as_str()).collect();
    let distance = |name: &NodeName| {
        strsim::damerau_levenshtein(&name.as_str().to_lowercase(), &names[0].to_lowercase())
    };
    let nearest = known
        .keys()
        .min_by_key(|name| distance(name))
        .filter(|name| names.len() == 1 && distance(name) <= 2);
    Problem::usage(format!(
        "unknown node{} {}{}; {choice}",
        if names.len() == 1 { "" } else { "s" },
        abridged(&names, 5),
        nearest.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default(),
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
        let known = [("cn10", "a"), ("cn2", "a"), ("cn1", "b"), ("db.eu", "b"), ("db.us", "b")];
        let known = known.map(node).into();
        let parse = |names: &[&str]| names.iter().map(|name| name.parse().unwrap()).collect();
        let labels = rack.map(|rack| ("rack".to_owned(), rack.to_owned())).into_iter().collect();
        let nodes = select(
            &Selection {
                names: parse(names),
                labels,
                exclude: parse(exclude),
                skips_unknown: false,
            },
            &known,
        );
        let nodes = nodes.map_err(|problem| problem.message)?;
        Ok(nodes.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn names_labels_and_exclusions_combine() {
        assert_eq!(selected(&[], None, &[]).unwrap(), "cn1 cn2 cn10 db.eu db.us");
        assert_eq!(selected(&["cn10", "cn1", "cn10"], None, &[]).unwrap(), "cn10 cn1");
        assert_eq!(selected(&[], Some("a"), &["cn2"]).unwrap(), "cn10");
        let mistyped = selected(&[], None, &["cm2"]).unwrap_err();
        assert!(mistyped.contains("unknown node cm2 (did you mean cn2?)"));
    }

    #[test]
    fn a_name_may_differ_in_case_and_domain_if_it_means_one_node() {
        let names = ["CN2", "cn1.example.org", "cn1", "DB.eu.example.org", "cn10"];
        assert_eq!(selected(&names, None, &["Cn10.lan"]).unwrap(), "cn2 cn1 db.eu");
        assert!(selected(&[], None, &["db"]).unwrap_err().contains("db.eu, db.us"));
        let twins = selected(&["cn1", "cn1.eu", "cn1.us"], None, &[]).unwrap_err();
        assert!(twins.contains("cn1.eu or cn1.us"));
    }

    #[test]
    fn a_listed_host_that_never_joined_can_be_excluded() {
        assert_eq!(selected(&["cn1", "cn7.lan"], None, &["cn7"]).unwrap(), "cn1");
        assert_eq!(selected(&["cn7"], None, &["cn7"]).unwrap(), "");
    }
}
