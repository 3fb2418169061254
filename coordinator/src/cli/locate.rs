//! Works out which recording a command means, and how to reach it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use fleetprof_results::layout::CONTROL_TICKET;
use fleetprof_results::manifest::{MANIFEST, Manifest};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::{Role, Ticket};

use super::args::{Format, TicketArg};
use super::listings::{local_recordings, standing_recordings};
use super::output::render;
use crate::api::Listed;
use crate::client::Client;
use crate::local::nearby::{Entry, as_abandoned, is_held, was_killed};

pub struct Located {
    pub id: RecordingId,
    pub place: Place,
}

pub enum Place {
    Standing(Client),
    /// A `record` that is running, and its result folder.
    Embedded(Client, PathBuf),
    /// No coordinator has it any more.
    Ended(PathBuf, Box<Manifest>),
}

pub async fn locate(named: Option<&Path>, ticket: &TicketArg) -> Result<Located> {
    let nearby = Entry::all()?;
    let Some(named) = named else { return only_one(nearby, ticket).await };

    let folder = named.canonicalize().ok();
    let writes_there = |entry: &&Entry| Some(entry.result()) == folder && entry.is_running();
    if let Some(entry) = nearby.iter().find(writes_there) {
        return reach(entry).await;
    }
    let manifest = named.join(MANIFEST).exists().then(|| Manifest::read(named)).transpose()?;
    let id = manifest.as_ref().map_or(named.to_str(), |manifest| Some(&manifest.recording));
    let Some(id) = id.and_then(|id| id.parse::<RecordingId>().ok()) else { bail!(unknown(named)) };

    let entry = nearby.iter().find(|entry| entry.id == id);
    let control_ticket = named.join(CONTROL_TICKET);
    if entry.is_none()
        && let Some(client) = reach_other_machine(&control_ticket).await
    {
        return Ok(Located { id, place: Place::Embedded(client, named.to_owned()) });
    }
    let place = match (manifest, entry, ticket.or_from_environment()) {
        (Some(_), ..) if is_held(&control_ticket) => {
            Place::Embedded(Client::open(&control_ticket).await?, named.to_owned())
        }
        (Some(manifest), ..) if manifest.state.is_over() || was_killed(named) => {
            Place::Ended(named.to_owned(), Box::new(as_abandoned(manifest)))
        }
        (_, Some(entry), _) => return reach(entry).await,
        (_, None, Some(ticket)) => Place::Standing(Client::open(&ticket).await?),
        (Some(_), None, None) => bail!(Problem::usage(format!(
            "recording {id} is not running on this machine; if it is on a standing fleet, give --ticket FILE"
        ))),
        (None, None, None) => bail!(unknown(named)),
    };
    Ok(Located { id, place })
}

/// A batch job's, through a shared file system, which may not show its lock here.
async fn reach_other_machine(control_ticket: &Path) -> Option<Client> {
    let ticket =
        Ticket::read(control_ticket, Role::Operator).ok().filter(|_| !is_held(control_ticket))?;
    let is_loopback =
        |address: &String| address.parse().is_ok_and(|it: SocketAddr| it.ip().is_loopback());
    match ticket.addresses.iter().all(is_loopback) {
        true => None,
        false => Client::connect(ticket).await.ok(),
    }
}

fn unknown(named: &Path) -> Problem {
    Problem::usage(format!(
        "{} is neither a result folder nor the ID of a recording here; `fleetprof list` shows those, \
         and a standing fleet's need --ticket FILE",
        named.display()
    ))
}

async fn only_one(mut nearby: Vec<Entry>, ticket: &TicketArg) -> Result<Located> {
    // One that has its result, and only waits for its command, is in no one's way.
    nearby.retain(|entry| {
        entry.is_running() && !entry.manifest().is_some_and(|manifest| manifest.state.is_over())
    });
    let (candidates, place) = match (&nearby[..], ticket.or_from_environment()) {
        ([entry], _) if ticket.ticket.is_none() => return reach(entry).await,
        (_, Some(path)) if nearby.is_empty() || ticket.ticket.is_some() => {
            (standing_recordings(&path).await?, "on the fleet")
        }
        _ => (local_recordings()?, "on this machine"),
    };
    let running: Vec<Listed> =
        candidates.into_iter().filter(|listed| !listed.state.is_over()).collect();
    bail!(Problem::usage(match running.is_empty() {
        true =>
            format!("no recording is running {place}; `fleetprof list` shows those that have ended"),
        false => format!(
            "say which recording, by its ID; nothing was done\n{}",
            render(&running, Format::Table)?.trim_end()
        ),
    }))
}

async fn reach(entry: &Entry) -> Result<Located> {
    // A `record` that has only just been started has no ticket until its nodes are armed.
    while entry.is_running() && !entry.ticket().exists() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let connected =
        if entry.is_running() { Some(Client::open(&entry.ticket()).await) } else { None };
    let place = match (connected, entry.manifest()) {
        (Some(Ok(client)), _) => Place::Embedded(client, entry.result()),
        (Some(Err(_)), _) if entry.is_running() => {
            bail!(
                "the `fleetprof record` of {} does not answer; if it is suspended, resume it with fg or bg",
                entry.id
            )
        }
        (_, Some(manifest)) => Place::Ended(entry.result(), Box::new(manifest)),
        (_, None) => bail!(Problem::usage(format!(
            "recording {} has ended, and its result is gone",
            entry.id
        ))),
    };
    Ok(Located { id: entry.id.clone(), place })
}
