//! A failure that can cross the network and still choose the user's exit status.

use serde::{Deserialize, Serialize};

/// The exit status when fleetprof itself has failed.
pub const OWN_FAILURE: u8 = 125;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Usage,
    Failure,
    CannotExecute,
    CommandNotFound,
}

/// The message names the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub kind: Kind,
    pub message: String,
}

impl Problem {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub fn failure(message: impl Into<String>) -> Self {
        Self::new(Kind::Failure, message)
    }

    pub fn exit_status(&self) -> u8 {
        match self.kind {
            Kind::Usage => 2,
            Kind::Failure => OWN_FAILURE,
            Kind::CannotExecute => 126,
            Kind::CommandNotFound => 127,
        }
    }
}

/// Keeps the whole chain of causes, and the kind of a problem inside it.
impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref::<Self>().map_or(Kind::Failure, |problem| problem.kind);
        Self::new(kind, format!("{error:#}"))
    }
}
