//! Finds a host under another spelling: in another letter case, or with more or less of its domain.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use fleetprof_shared::names::NodeName;

pub struct NameIndex<'a>(BTreeMap<String, Vec<&'a NodeName>>);

/// What all spellings with the same domain have in common.
pub fn folded(name: &NodeName) -> String {
    name.as_str().trim_end_matches('.').to_ascii_lowercase()
}

/// The dots of an address begin no domain.
fn is_address(name: &str) -> bool {
    name.parse::<Ipv4Addr>().is_ok()
}

impl<'a> NameIndex<'a> {
    pub fn new(names: impl IntoIterator<Item = &'a NodeName>) -> Self {
        let mut index = BTreeMap::<_, Vec<_>>::new();
        names.into_iter().for_each(|name| index.entry(folded(name)).or_default().push(name));
        Self(index)
    }

    /// Those that are spelled most like it. More than one means that it is ambiguous.
    pub fn closest(&self, name: &NodeName) -> Vec<&'a NodeName> {
        match self.0.get(&folded(name)) {
            Some(alike) => match alike.iter().find(|it| **it == name) {
                Some(exact) => vec![exact],
                None => alike.clone(),
            },
            None => self.spellings(name),
        }
    }

    /// All that may be the same host.
    pub fn spellings(&self, name: &NodeName) -> Vec<&'a NodeName> {
        let whole = folded(name);
        let cuts = whole.match_indices('.').map(|(dot, _)| dot).filter(|_| !is_address(&whole));
        let no_longer = cuts.chain([whole.len()]).filter_map(|end| self.0.get(&whole[..end]));
        no_longer.flatten().copied().chain(self.longer(name)).collect()
    }

    /// Those that add a domain to it.
    pub fn longer(&self, name: &NodeName) -> impl Iterator<Item = &'a NodeName> {
        let start = folded(name) + ".";
        let longer =
            self.0.range(start.clone()..).take_while(move |(it, _)| it.starts_with(&start));
        longer.filter(|(it, _)| !is_address(it)).flat_map(|(_, names)| names).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::super::expand;
    use super::*;

    #[test]
    fn the_closest_spelling_wins_and_another_domain_is_another_host() {
        let names = expand("cn1,cn1-ib,cn10.a.org,db.eu,db.us,Gpu,gpu,gpu.a,10.0.0.1,7").unwrap();
        let index = NameIndex::new(&names);
        let cases = [
            ("CN1.a.org.", "cn1"),
            ("cn10", "cn10.a.org"),
            ("cn10.A", "cn10.a.org"),
            ("cn10.b.org", ""),
            ("db", "db.eu db.us"),
            ("gpu", "gpu"),
            ("GPU", "Gpu gpu"),
            ("10", ""),
            ("7.0.0.1", ""),
        ];
        for (name, expected) in cases {
            let found = index.closest(&name.parse().unwrap());
            assert_eq!(Vec::from_iter(found.iter().map(|it| it.as_str())).join(" "), expected);
        }
    }
}
