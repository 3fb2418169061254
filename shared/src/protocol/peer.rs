//! Versions and capabilities, which keep a request from a peer that would silently ignore part of it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use fleetprof_core::limits::sanitize_peer_text;
use fleetprof_core::problem::Problem;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A feature that a peer must understand, since ignoring its fields would give a wrong result.
///
/// To declare one, add a variant and list it in [`Self::ALL`]. The compiler then asks each
/// [`Request::needs`] which requests use it.
#[derive(Clone, Copy, Debug)]
pub enum Capability {
    KeepLast,
    Stacks,
}

impl Capability {
    /// With the names that peers advertise and users see. Name one after its option, if it has one.
    const ALL: &[(Self, &str)] = &[(Self::KeepLast, "keep-last"), (Self::Stacks, "stacks")];
}

/// The requests that one role sends to another.
pub trait Request: Serialize + DeserializeOwned {
    /// The two roles, as error messages call them.
    const SENDER: &str;
    const RECEIVER: &str;

    fn needs(&self, capability: Capability) -> bool;
}

/// What each side says of its own release in the handshake.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerInfo {
    /// Only for display: behaviour depends on capabilities alone.
    pub version: String,
    pub capabilities: BTreeSet<String>,
}

impl PeerInfo {
    pub fn own() -> Self {
        let capabilities = Capability::ALL.iter().map(|(_, name)| (*name).to_owned()).collect();
        Self { version: VERSION.into(), capabilities }
    }

    /// Refuses a request that needs a capability which this peer lacks.
    pub fn check_capabilities<R: Request>(&self, request: &R) -> Result<(), Problem> {
        for (capability, name) in Capability::ALL {
            if request.needs(*capability) && !self.capabilities.contains(*name) {
                let lack = format!("{} ({self}) does not support {name}", R::RECEIVER);
                return Err(Problem::failure(format!("{lack}; upgrade it to {VERSION} or later")));
            }
        }
        Ok(())
    }

    /// Explains why a message from this peer could not be decoded. The other arguments are roles.
    pub fn explain_unreadable(&self, sender: &str, reader: &str, error: impl Display) -> String {
        // serde quotes the peer's text, and goes on to list every variant that it knows.
        let cause = sanitize_peer_text(&error.to_string());
        let cause = cause.split(", expected one of").next().unwrap_or_default();
        match self.version == VERSION {
            true => format!("a message from {sender} is malformed ({cause})"),
            false => format!(
                "{reader} (fleetprof {VERSION}) does not understand a message from {sender} \
                 ({self}): {cause}; upgrade the older of the two"
            ),
        }
    }
}

impl Display for PeerInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version.as_str() {
            "" => write!(formatter, "of an unknown version"),
            version => write!(formatter, "fleetprof {}", sanitize_peer_text(version)),
        }
    }
}
