//! A ticket says where a coordinator is, how to recognise it, and how to be let in.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ring::hmac;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::digest::{Digest, random_bytes};
use crate::problem::Problem;

const VERSION: u32 = 1;

/// So that a wrong file, such as `/dev/zero`, is refused at once.
const LARGEST: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Agent,
    Operator,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Operator => "operator",
        }
    }

    pub fn ticket_file(self) -> &'static str {
        match self {
            Self::Agent => "agent.ticket",
            Self::Operator => "operator.ticket",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "hex")] [u8; 32]);

impl Secret {
    pub fn generate() -> Self {
        Self(random_bytes())
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }

    /// The secret of a ticket with this grant. No other grant's can be worked out from it.
    pub fn for_grant(&self, Grant { holder, expires_ns }: &Grant) -> Self {
        let expiry = expires_ns.map(|time| time.to_string()).unwrap_or_default();
        let terms = format!("fleetprof grant\n{expiry}\n{}", holder.as_deref().unwrap_or_default());
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), terms.as_bytes());
        Self(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

/// The terms of a ticket that was issued, as opposed to one that `serve` wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// Who an operator is in the audit log, or the only name that an agent may take.
    pub holder: Option<String>,
    /// By the coordinator's wall clock.
    pub expires_ns: Option<i64>,
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    fleetprof_ticket: u32,
    pub role: Role,
    /// `HOST:PORT`, in order of preference.
    pub addresses: Vec<String>,
    /// The digest of the coordinator's public key.
    pub key: Digest,
    pub secret: Secret,
    #[serde(default)]
    pub grant: Option<Grant>,
}

impl Ticket {
    pub fn new(role: Role, addresses: Vec<String>, key: Digest, secret: Secret) -> Self {
        Self { fleetprof_ticket: VERSION, role, addresses, key, secret, grant: None }
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        // A coordinator must be able to start again on a full disk.
        let is_there = || std::fs::read_to_string(path).is_ok_and(|found| found == text);
        crate::files::write_private(path, text.as_bytes())
            .or_else(|error| is_there().then_some(()).ok_or(error))
    }

    pub fn read(path: &Path, role: Role) -> Result<Self, Problem> {
        let (shown, mut bytes) = (path.display(), Vec::new());
        std::fs::File::open(path)
            .and_then(|file| file.take(LARGEST).read_to_end(&mut bytes))
            .map_err(|error| refusal(format!("cannot read the ticket {shown}: {error}"), role))?;
        Self::parse(&bytes, &shown.to_string(), role)
    }

    /// The parser's own messages are left out, because they may quote the secret.
    pub fn parse(bytes: &[u8], shown: &str, role: Role) -> Result<Self, Problem> {
        #[derive(Deserialize)]
        struct Version {
            fleetprof_ticket: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |error: serde_json::Error| {
            let line = error.line();
            refusal(
                format!("{shown} is not a fleetprof ticket, or is damaged at line {line}"),
                role,
            )
        };
        let Version { fleetprof_ticket: version } =
            serde_json::from_slice(bytes).map_err(damaged)?;
        if version != VERSION {
            return Err(Problem::usage(format!(
                "{shown} is a version {version} ticket and this fleetprof reads version {VERSION}; upgrade it"
            )));
        }
        match serde_json::from_slice::<Self>(bytes).map_err(damaged)? {
            Self { role: found, .. } if found != role => Err(refusal(
                format!("{shown} is the wrong ticket, an {}", found.ticket_file()),
                role,
            )),
            ticket => Ok(ticket),
        }
    }
}

pub fn path_in_environment() -> Option<PathBuf> {
    std::env::var_os("FLEETPROF_TICKET").filter(|path| !path.is_empty()).map(Into::into)
}

fn refusal(cause: String, role: Role) -> Problem {
    Problem::usage(format!(
        "{cause}; give --ticket the {} that `fleetprof serve` wrote in its --state folder",
        role.ticket_file()
    ))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_ticket_is_private_and_survives_a_windows_editor() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ticket");
        let written =
            Ticket::new(Role::Agent, vec!["h:1".into()], Digest::of(b"k"), Secret::generate());
        written.write(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        let text = std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        std::fs::write(&path, format!("\u{feff}{text}")).unwrap();
        assert!(Ticket::read(&path, Role::Agent).unwrap().secret.matches(&written.secret));
        let wrong_role = Ticket::read(&path, Role::Operator).unwrap_err();
        assert!(wrong_role.message.contains("operator.ticket"), "{wrong_role}");
    }
}
