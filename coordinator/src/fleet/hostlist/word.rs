//! One word of a list: `[ssh:][USER@]HOSTS[:N|*N]`.

use std::net::Ipv6Addr;

use fleetprof_shared::names::NodeName;

use super::login::{Field, Login};
use super::origin::{Origin, quoted};
use super::ranges::expand_pattern;

/// No host runs more ranks, and ssh seldom listens on a lower port but 22.
const MOST_RANKS: u64 = 1024;

/// What the N of `host:N` is.
#[derive(Clone, Copy)]
pub enum Suffix {
    Port,
    Ranks,
    Unknown,
}

pub struct Word {
    pub names: Vec<NodeName>,
    pub login: Login,
    pub origin: Origin,
}

impl Word {
    pub fn parse(text: &str, suffix: Suffix, origin: &Origin) -> Result<Self, String> {
        let relative = text.strip_prefix('+').filter(|rest| rest.starts_with(['n', 'e', 'N', 'E']));
        if relative.is_some() {
            return Err(origin.blame(format!(
                "{} is a place in an allocation that only mpirun knows; write the host's name, or \
                 use --job",
                quoted(text)
            )));
        }
        let mut login = Login::default();
        let mut hosts = text.strip_prefix("ssh:").filter(|rest| !is_number(rest)).unwrap_or(text);
        if let Some((user, rest)) = hosts.rsplit_once('@') {
            login.set(Field::User, user, origin);
            hosts = rest;
        }
        hosts = without_number(hosts, '*').map_or(hosts, |(hosts, _)| hosts);
        if let Some((rest, number)) = without_number(hosts, ':').filter(|_| ipv6(hosts).is_none()) {
            suffix.field(number).into_iter().for_each(|field| login.set(field, number, origin));
            hosts = rest;
        }
        let names = match ipv6(hosts) {
            Some(address) => {
                login.set(Field::Address, &address, origin);
                format!("ip6-{}", address.replace([':', '%'], "-")).parse().map(|name| vec![name])
            }
            None => expand_pattern(hosts),
        };
        Ok(Self {
            names: names.map_err(|cause| origin.blame(cause))?,
            login,
            origin: origin.clone(),
        })
    }
}

impl Suffix {
    fn field(self, number: &str) -> Option<Field> {
        match (self, number.parse().unwrap_or(u64::MAX)) {
            (Self::Port, _) => Some(Field::Port),
            (Self::Ranks, _) => None,
            (Self::Unknown, number) if number > MOST_RANKS => Some(Field::Port),
            // 222 and 822 are the low ports that people do choose.
            (Self::Unknown, number @ 100..) if number % 100 == 22 => Some(Field::PortOrRanks),
            (Self::Unknown, _) => None,
        }
    }
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn without_number(text: &str, sign: char) -> Option<(&str, &str)> {
    text.rsplit_once(sign).filter(|(_, number)| is_number(number))
}

/// In its shortest form, with its zone if it has one.
pub fn ipv6(text: &str) -> Option<String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (address, zone) = bare.split_at(bare.find('%').unwrap_or(bare.len()));
    let address = address.parse::<Ipv6Addr>().ok().filter(|_| !zone.contains(':'))?;
    Some(format!("{address}{zone}"))
}
