//! The coordinator's key, the secret of each role, and the tickets that are made from them.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use fleetprof_results::render::duration;
use fleetprof_shared::files::{read_if_present, write_private};
use fleetprof_shared::net::Identity;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use fleetprof_shared::ticket::{Grant, Role, Secret, Ticket};
use fleetprof_shared::time::{nanos, wall_clock_ns};
use serde::{Deserialize, Serialize};

/// Kept so that the holder of an old ticket can be told what became of it.
const MOST_RETIRED: usize = 16;

pub struct Credentials {
    pub identity: Identity,
    secrets: Mutex<Secrets>,
    /// An embedded coordinator has neither.
    path: Option<PathBuf>,
    published: OnceLock<Published>,
}

struct Published {
    addresses: Vec<String>,
    files: Vec<(Role, PathBuf)>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Secrets {
    agent: Secret,
    operator: Secret,
    /// Newest first.
    #[serde(default)]
    retired: Vec<Retired>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Retired {
    role: Role,
    secret: Secret,
    good_until_ns: i64,
}

impl Secrets {
    fn generate() -> Self {
        Self { agent: Secret::generate(), operator: Secret::generate(), retired: Vec::new() }
    }

    fn of(&mut self, role: Role) -> &mut Secret {
        match role {
            Role::Agent => &mut self.agent,
            Role::Operator => &mut self.operator,
        }
    }
}

impl Credentials {
    pub fn generate() -> Result<Self> {
        let (identity, secrets) = (Identity::generate()?, Secrets::generate().into());
        Ok(Self { identity, secrets, path: None, published: OnceLock::new() })
    }

    /// The same after a restart, so that tickets stay good.
    pub fn load_or_create(state: &Path) -> Result<Self> {
        let path = state.join("secrets.json");
        let secrets: Secrets = match read_if_present(&path)? {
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
        let identity = Identity::load_or_create(&state.join("coordinator.key"))?;
        Ok(Self { identity, secrets: secrets.into(), path: Some(path), published: OnceLock::new() })
    }

    /// Whether a ticket is good now, and if so whether it is of the newest secret.
    pub fn check(
        &self,
        role: Role,
        shown: &Secret,
        grant: Option<&Grant>,
    ) -> Result<bool, Problem> {
        let comes_from = |secret: &Secret| {
            grant.map_or_else(|| secret.clone(), |grant| secret.for_grant(grant)).matches(shown)
        };
        let (mut secrets, now) = (lock(&self.secrets), wall_clock_ns());
        let is_current = comes_from(secrets.of(role));
        let retired =
            secrets.retired.iter().find(|old| old.role == role && comes_from(&old.secret));
        let renew = match grant {
            Some(_) => "get a new one from `fleetprof ticket issue`".to_owned(),
            None => format!("copy {} again from its --state folder", role.ticket_file()),
        };
        let fault = match (retired, grant.and_then(|grant| grant.expires_ns)) {
            (None, _) if !is_current => "whose secret is wrong".to_owned(),
            (Some(old), _) if old.good_until_ns <= now => "which has been rotated".to_owned(),
            (_, Some(end)) if end <= now => {
                format!("which expired {} ago", duration(now.saturating_sub(end)))
            }
            _ => return Ok(is_current),
        };
        Err(Problem::usage(format!("the coordinator refused the ticket, {fault}; {renew}")))
    }

    pub fn ticket(&self, role: Role, addresses: Vec<String>) -> Ticket {
        Ticket::new(role, addresses, self.identity.key(), lock(&self.secrets).of(role).clone())
    }

    /// Writes the tickets, now and after each rotation.
    pub fn publish(&self, addresses: Vec<String>, files: Vec<(Role, PathBuf)>) -> Result<()> {
        self.published.get_or_init(|| Published { addresses, files });
        self.write_tickets(|_| true)
    }

    fn write_tickets(&self, is_wanted: impl Fn(Role) -> bool) -> Result<()> {
        let Published { addresses, files } = self.published()?;
        for (role, path) in files.iter().filter(|(role, _)| is_wanted(*role)) {
            self.ticket(*role, addresses.clone()).write(path)?;
            tracing::info!("wrote {}", path.display());
        }
        Ok(())
    }

    fn published(&self) -> Result<&Published, Problem> {
        let fix = "this coordinator issues no tickets; give the ticket of a `fleetprof serve`";
        self.published.get().ok_or_else(|| Problem::usage(fix))
    }

    pub fn issue(
        &self,
        role: Role,
        holder: Option<String>,
        life: Option<Duration>,
    ) -> Result<Ticket> {
        let expires_ns = life.map(|life| wall_clock_ns().saturating_add(nanos(life)));
        let (grant, mut ticket) =
            (Grant { holder, expires_ns }, self.ticket(role, self.published()?.addresses.clone()));
        (ticket.secret, ticket.grant) = (ticket.secret.for_grant(&grant), Some(grant));
        Ok(ticket)
    }

    /// Every earlier ticket of the role stays good for `overlap` at most. Blocks on the disk.
    pub fn rotate(&self, role: Role, overlap: Duration) -> Result<Ticket> {
        let addresses = self.published()?.addresses.clone();
        let good_until_ns = wall_clock_ns().saturating_add(nanos(overlap));
        let mut current = lock(&self.secrets);
        let mut next = current.clone();
        let secret = std::mem::replace(next.of(role), Secret::generate());
        next.retired.insert(0, Retired { role, secret, good_until_ns });
        next.retired.truncate(MOST_RETIRED);
        for old in next.retired.iter_mut().filter(|old| old.role == role) {
            old.good_until_ns = old.good_until_ns.min(good_until_ns);
        }
        self.path.iter().try_for_each(|path| write_private(path, &serde_json::to_vec(&next)?))?;
        *current = next;
        drop(current);
        self.write_tickets(|other| other == role)?;
        Ok(self.ticket(role, addresses))
    }
}
