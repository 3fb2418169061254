//! What a list says about reaching a host by ssh.
//!
//! It is kept as written and checked only when it is needed, so that a template in `ansible_host`
//! does not keep an inventory from selecting the nodes of a standing fleet.

use std::sync::Arc;

use fleetprof_shared::names::NodeName;

use super::origin::{Origin, quoted};

/// No field can be taken for an option of ssh, or means anything to a shell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub name: NodeName,
    /// Where that differs from the name.
    pub address: Option<String>,
    pub user: Option<String>,
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Address,
    User,
    Port,
    /// The N of `host:N`, where nothing tells which it is.
    PortOrRanks,
}

#[derive(Debug)]
struct Setting {
    field: Field,
    text: String,
    origin: Origin,
}

/// A field has a second setting only if that contradicts the first.
#[derive(Clone, Debug, Default)]
pub struct Login(Vec<Arc<Setting>>);

impl Login {
    pub fn set(&mut self, field: Field, text: &str, origin: &Origin) {
        self.push(&Arc::new(Setting { field, text: text.to_owned(), origin: origin.clone() }));
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|setting| self.push(setting));
    }

    /// Takes only the fields that it lacks.
    pub fn inherit(&mut self, defaults: &Self) {
        let lacking = Vec::from_iter(defaults.0.iter().filter(|it| !self.has(it.field)).cloned());
        self.0.extend(lacking);
    }

    pub fn has(&self, field: Field) -> bool {
        self.settings(field).next().is_some()
    }

    pub fn to_host(&self, name: &NodeName) -> Result<Host, String> {
        if let Some(Setting { text, origin, .. }) = self.settings(Field::PortOrRanks).next() {
            return Err(origin.blame(format!(
                "{name}:{text} could give an ssh port or a number of ranks; in a host file write \
                 `{name} port={text}`, or else drop the number"
            )));
        }
        let address = |text: &str| plain(text.trim_matches(['[', ']']), ".-_:%");
        Ok(Host {
            name: name.clone(),
            address: self.value(name, Field::Address, "address", address)?,
            user: self.value(name, Field::User, "user", |text| plain(text, ".-_@"))?,
            port: self
                .value(name, Field::Port, "port", |it| it.parse().ok().filter(|it| *it > 0))?,
        })
    }

    fn push(&mut self, new: &Arc<Setting>) {
        let earlier = Vec::from_iter(self.settings(new.field));
        if earlier.len() < 2 && earlier.iter().all(|it| it.text != new.text) {
            self.0.push(new.clone());
        }
    }

    fn settings(&self, field: Field) -> impl Iterator<Item = &Setting> {
        self.0.iter().map(Arc::as_ref).filter(move |setting| setting.field == field)
    }

    fn value<T>(
        &self,
        name: &NodeName,
        field: Field,
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let mut settings = self.settings(field);
        let Some(Setting { text, origin, .. }) = settings.next() else { return Ok(None) };
        if let Some(second) = settings.next() {
            return Err(second.origin.blame(format!(
                "{name} has the {what} {}, but also {} ({origin}); keep one, or give each host a \
                 name of its own",
                quoted(&second.text),
                quoted(text)
            )));
        }
        parse(text).map(Some).ok_or_else(|| {
            origin.blame(format!(
                "{} cannot be the {what} of {name}; write a plain one, or move it to ~/.ssh/config",
                quoted(text)
            ))
        })
    }
}

/// A `ProxyCommand` hands addresses and users to a shell.
fn plain(text: &str, punctuation: &str) -> Option<String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    (is_plain && !text.is_empty() && !text.starts_with('-')).then(|| text.to_owned())
}
