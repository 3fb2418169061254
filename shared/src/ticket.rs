//! A ticket says where a coordinator is, how to recognise it, and how to be let in.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::digest::{Digest, random_bytes};
use crate::problem::Problem;

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Agent,
    Operator,
}

impl Role {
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
}

impl Ticket {
    pub fn new(role: Role, addresses: Vec<String>, key: Digest, secret: Secret) -> Self {
        Self { fleetprof_ticket: VERSION, role, addresses, key, secret }
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        crate::files::write_private(path, (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    pub fn read(path: &Path, role: Role) -> Result<Self, Problem> {
        let refuse = |cause: String| {
            Problem::usage(format!(
                "{cause}; give --ticket the {} that `fleetprof serve` wrote in its --state folder",
                role.ticket_file()
            ))
        };
        let shown = path.display();
        let text = std::fs::read_to_string(path)
            .map_err(|error| refuse(format!("cannot read the ticket {shown}: {error}")))?;
        // The parser's own message is left out, because it may quote the secret.
        let ticket: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                refuse(format!(
                    "{shown} is not a fleetprof ticket, or is damaged at line {}",
                    error.line()
                ))
            })?;
        match ticket {
            Self { fleetprof_ticket: version, .. } if version != VERSION => {
                Err(Problem::usage(format!(
                    "{shown} is a version {version} ticket and this fleetprof reads version {VERSION}; upgrade it"
                )))
            }
            Self { role: found, .. } if found != role => {
                Err(refuse(format!("{shown} is the wrong ticket, an {}", found.ticket_file())))
            }
            ticket => Ok(ticket),
        }
    }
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
