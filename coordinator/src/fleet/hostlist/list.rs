//! The hosts that options and files have named, each once, and what they ask to leave out.

use std::collections::{HashMap, HashSet};

use fleetprof_shared::names::NodeName;
use regex_lite::Regex;

use super::login::{Field, Host, Login};
use super::name_index::{NameIndex, folded};
use super::origin::Origin;
use super::ranges::{MOST_HOSTS, too_many};
use super::word::Word;

/// Repeats included, of which PBS writes one for each rank.
const MOST_MENTIONS: usize = 5_000_000;

pub(super) struct Listed {
    pub name: NodeName,
    pub login: Login,
    pub origin: Origin,
}

/// pdsh's `/regex/`.
pub(super) struct Filter {
    pub regex: Regex,
    pub keeps_matches: bool,
}

/// Names in the order of their first mention.
#[derive(Default)]
pub(super) struct Roll {
    pub hosts: Vec<Listed>,
    places: HashMap<NodeName, usize>,
    mentions: usize,
}

impl Roll {
    /// Returns the place of each name.
    pub fn add(&mut self, Word { names, login, origin }: Word) -> Result<Vec<usize>, String> {
        self.mentions += names.len();
        let place = |name: NodeName| {
            let place = *self.places.entry(name).or_insert_with_key(|name| {
                let (name, login, origin) = (name.clone(), Login::default(), origin.clone());
                self.hosts.push(Listed { name, login, origin });
                self.hosts.len() - 1
            });
            self.hosts[place].login.merge(&login);
            place
        };
        let places = names.into_iter().map(place).collect();
        match self.hosts.len() > MOST_HOSTS || self.mentions > MOST_MENTIONS {
            true => Err(origin.blame(too_many())),
            false => Ok(places),
        }
    }

    pub fn extend(&mut self, hosts: impl IntoIterator<Item = Listed>) -> Result<(), String> {
        hosts.into_iter().try_for_each(|Listed { name, login, origin }| {
            self.add(Word { names: vec![name], login, origin }).map(drop)
        })
    }

    fn names(&self) -> impl Iterator<Item = &NodeName> {
        self.hosts.iter().map(|host| &host.name)
    }
}

#[derive(Default)]
pub struct HostList {
    pub(super) listed: Roll,
    /// By `^host` in a file or `-host` in a list. These need not have been listed.
    pub(super) struck_out: Roll,
    /// By `--exclude`.
    pub(super) excluded: Roll,
    pub(super) filters: Vec<Filter>,
}

impl HostList {
    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    /// `--exclude` is not yet applied, since only a fleet can tell whether it was mistyped.
    pub fn names(&self) -> Vec<NodeName> {
        self.without(self.struck_out.names()).iter().map(|host| host.name.clone()).collect()
    }

    pub fn excluded_names(&self) -> Vec<NodeName> {
        self.excluded.names().cloned().collect()
    }

    /// Each machine once, however it was spelled, less those excluded.
    pub fn to_hosts(&self) -> Result<Vec<Host>, String> {
        self.check_exclusions()?;
        let kept = self.without(self.struck_out.names().chain(self.excluded.names()));
        // A name that has an address is only an alias, whatever it looks like.
        let is_alias = |host: &Listed| host.login.has(Field::Address);
        let index = NameIndex::new(kept.iter().filter(|it| !is_alias(it)).map(|it| &it.name));
        let (mut machines, mut places) = (Vec::<(&NodeName, Login)>::new(), HashMap::new());
        for host in &kept {
            let fullest = if is_alias(host) { folded(&host.name) } else { fullest(host, &index)? };
            let place = *places.entry(fullest).or_insert_with(|| {
                machines.push((&host.name, Login::default()));
                machines.len() - 1
            });
            machines[place].1.merge(&host.login);
        }
        machines.iter().map(|(name, login)| login.to_host(name)).collect()
    }

    /// A mistyped exclusion would put the command on the very host that it was meant to spare.
    fn check_exclusions(&self) -> Result<(), String> {
        let index = NameIndex::new(self.listed.names());
        let mut typed = self.excluded.hosts.iter().filter(|host| !host.origin.is_in_a_file());
        match typed.find(|host| index.spellings(&host.name).is_empty()) {
            Some(Listed { name, origin, .. }) if !self.listed.hosts.is_empty() => {
                Err(origin.blame(format!("{name} is not among the hosts; correct it, or drop it")))
            }
            _ => Ok(()),
        }
    }

    fn without<'a>(&self, unwanted: impl Iterator<Item = &'a NodeName>) -> Vec<&Listed> {
        let index = NameIndex::new(self.listed.names());
        let unwanted: HashSet<_> = unwanted.flat_map(|name| index.spellings(name)).collect();
        let is_kept = |Listed { name, .. }: &&Listed| {
            !unwanted.contains(name)
                && self
                    .filters
                    .iter()
                    .all(|it| it.regex.is_match(name.as_str()) == it.keeps_matches)
        };
        self.listed.hosts.iter().filter(is_kept).collect()
    }
}

/// The longest spelling of the host, which each of the others must begin.
fn fullest(Listed { name, origin, .. }: &Listed, index: &NameIndex) -> Result<String, String> {
    index.longer(name).map(folded).try_fold(folded(name), |so_far, next| {
        match next == so_far || next.starts_with(&format!("{so_far}.")) {
            true => Ok(next),
            false => {
                Err(origin.blame(format!("{name} could be {so_far} or {next}; write it in full")))
            }
        }
    })
}
