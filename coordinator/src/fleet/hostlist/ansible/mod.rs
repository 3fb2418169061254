//! An Ansible inventory: its groups, and what their hosts inherit.

mod ini;
mod yaml;
mod yaml_tree;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use fleetprof_shared::names::abridged;

pub use ini::{is_ini, read_ini};
pub use yaml::{is_yaml, read_yaml};

use super::list::{Listed, Roll};
use super::login::{Field, Login};
use super::origin::{Origin, quoted};
use super::word::{Suffix, Word};

const ALL: &str = "all";
const UNGROUPED: &str = "ungrouped";

#[derive(Default)]
struct Group {
    /// Places in the roll.
    hosts: Vec<usize>,
    children: BTreeSet<String>,
    login: Login,
}

#[derive(Default)]
pub struct Inventory {
    roll: Roll,
    groups: BTreeMap<String, Group>,
}

/// Any other variable means nothing to ssh, even one called `port` or `user`.
fn field_of(variable: &str) -> Option<Field> {
    let variable = variable.to_lowercase();
    match variable.strip_prefix("ansible_ssh_").or(variable.strip_prefix("ansible_"))? {
        "host" => Some(Field::Address),
        "user" => Some(Field::User),
        "port" => Some(Field::Port),
        _ => None,
    }
}

impl Inventory {
    fn group(&mut self, name: &str) -> &mut Group {
        self.groups.entry(name.to_owned()).or_default()
    }

    fn add_child(&mut self, parent: &str, child: &str) {
        self.group(child);
        self.group(parent).children.insert(child.to_owned());
    }

    fn add_hosts(
        &mut self,
        group: &str,
        pattern: &str,
        login: &Login,
        origin: &Origin,
    ) -> Result<(), String> {
        let mut word = Word::parse(pattern, Suffix::Port, origin)?;
        word.login.merge(login);
        let places = self.roll.add(word)?;
        self.group(group).hosts.extend(places);
        Ok(())
    }

    /// In the order of the file. No group means all.
    pub(super) fn hosts_of(mut self, wanted: &[String]) -> Result<Vec<Listed>, String> {
        self.fill_implicit_groups();
        for name in self.by_precedence()? {
            let login = &self.groups[&name].login;
            for place in self.members(&name) {
                self.roll.hosts[place].login.inherit(login);
            }
        }
        if let Some(unknown) = wanted.iter().find(|name| !self.groups.contains_key(*name)) {
            let known = abridged(&Vec::from_iter(self.groups.keys()), 12);
            return Err(format!("there is no group {}; there are {known}", quoted(unknown)));
        }
        let chosen: HashSet<_> = wanted.iter().flat_map(|name| self.members(name)).collect();
        let hosts = self.roll.hosts.into_iter().enumerate();
        let hosts = hosts.filter(|(place, _)| wanted.is_empty() || chosen.contains(place));
        Ok(hosts.map(|(_, host)| host).collect())
    }

    fn fill_implicit_groups(&mut self) {
        let named = self.groups.iter().filter(|(name, _)| ![ALL, UNGROUPED].contains(&&***name));
        let grouped: HashSet<_> = named.flat_map(|(_, group)| group.hosts.clone()).collect();
        let loose = (0..self.roll.hosts.len()).filter(|place| !grouped.contains(place));
        self.group(UNGROUPED).hosts = loose.collect();
        let others = self.groups.keys().filter(|name| *name != ALL).cloned().collect();
        self.group(ALL).children = others;
    }

    /// As in Ansible: a child before its parents, and of two as deep the later in the alphabet.
    fn by_precedence(&self) -> Result<Vec<String>, String> {
        let mut parents_left = BTreeMap::from_iter(self.groups.keys().map(|name| (name, 0)));
        for child in self.groups.values().flat_map(|group| &group.children) {
            *parents_left.entry(child).or_default() += 1;
        }
        let mut ordered = Vec::new();
        loop {
            let level = Vec::from_iter(parents_left.extract_if(.., |_, left| *left == 0));
            if level.is_empty() {
                break;
            }
            for (name, _) in level {
                for child in &self.groups[name].children {
                    parents_left.entry(child).and_modify(|left| *left -= 1);
                }
                ordered.push(name.clone());
            }
        }
        if !parents_left.is_empty() {
            let names = Vec::from_iter(parents_left.keys().map(|name| quoted(name)));
            let names = abridged(&names, 5);
            return Err(format!("a group is among its own children; check those of {names}"));
        }
        ordered.reverse();
        Ok(ordered)
    }

    fn members(&self, name: &str) -> Vec<usize> {
        let (mut members, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![name]);
        while let Some(name) = pending.pop() {
            let group = &self.groups[name];
            members.extend(&group.hosts);
            pending.extend(group.children.iter().map(String::as_str).filter(|it| seen.insert(*it)));
        }
        members
    }
}
