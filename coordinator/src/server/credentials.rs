//! The coordinator's key, and the secret of each role.

use std::path::Path;

use anyhow::{Context, Result};
use fleetprof_shared::files::{read_if_present, write_private};
use fleetprof_shared::net::Identity;
use fleetprof_shared::ticket::{Role, Secret, Ticket};
use serde::{Deserialize, Serialize};

pub struct Credentials {
    pub identity: Identity,
    secrets: Secrets,
}

#[derive(Serialize, Deserialize)]
struct Secrets {
    agent: Secret,
    operator: Secret,
}

impl Secrets {
    fn generate() -> Self {
        Self { agent: Secret::generate(), operator: Secret::generate() }
    }
}

impl Credentials {
    pub fn generate() -> Result<Self> {
        Ok(Self { identity: Identity::generate()?, secrets: Secrets::generate() })
    }

    /// The same after a restart, so that tickets stay good.
    pub fn load_or_create(state: &Path) -> Result<Self> {
        let path = state.join("secrets.json");
        let secrets = match read_if_present(&path)? {
            Some(bytes) => serde_json::from_slice(&bytes).ok().with_context(|| {
                format!(
                    "{} is damaged; restore it, or delete it to get new tickets",
                    path.display()
                )
            })?,
            None => {
                let secrets = Secrets::generate();
                write_private(&path, &serde_json::to_vec(&secrets)?)?;
                secrets
            }
        };
        Ok(Self { identity: Identity::load_or_create(&state.join("coordinator.key"))?, secrets })
    }

    pub fn secret(&self, role: Role) -> &Secret {
        match role {
            Role::Agent => &self.secrets.agent,
            Role::Operator => &self.secrets.operator,
        }
    }

    pub fn ticket(&self, role: Role, addresses: Vec<String>) -> Ticket {
        Ticket::new(role, addresses, self.identity.key(), self.secret(role).clone())
    }
}
