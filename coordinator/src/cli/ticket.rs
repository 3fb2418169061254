//! `ticket`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use fleetprof_results::render::{duration, json};
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::{Role, Ticket};
use fleetprof_shared::time::nanos;

use super::args::TicketArg;
use super::output::{emit, local_time, say};
use super::units;
use crate::api::Request;
use crate::client::ask;

#[derive(Args)]
pub struct TicketArgs {
    #[command(subcommand)]
    command: TicketCommand,
    #[command(flatten)]
    ticket: TicketArg,
}

#[derive(Subcommand)]
enum TicketCommand {
    /// Make a ticket that expires, or is for one person or node
    Issue {
        /// Whether it lets a node join, or a person give orders
        #[arg(value_parser = role())]
        role: Role,
        /// An operator's name in the audit log, or the only name that an agent may take
        #[arg(long = "for", value_name = "NAME", value_parser = holder)]
        holder: Option<NodeName>,
        /// How long it is good for [default: until its role is rotated]
        #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
        expires_in: Option<Duration>,
        /// A new file for it, or - for stdout
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Give a role a new secret, which ends all its tickets. Nodes that have joined stay
    Rotate {
        /// Whose tickets to replace
        #[arg(value_parser = role())]
        role: Role,
        /// How long the old tickets stay good
        #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "0s")]
        overlap: Duration,
        /// A new file for the new ticket, or - for stdout; `serve` also rewrites its own
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub fn role() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new([Role::Agent, Role::Operator].map(Role::name))
        .map(|role| if role == Role::Agent.name() { Role::Agent } else { Role::Operator })
}

fn holder(text: &str) -> Result<NodeName, String> {
    text.parse().map_err(|cause: String| cause.replace("a node name", "a holder's name"))
}

pub async fn run(args: TicketArgs) -> Result<()> {
    let own = args.ticket.or_from_environment().ok_or_else(|| {
        Problem::usage(
            "`ticket` asks a standing coordinator; give --ticket FILE or set FLEETPROF_TICKET",
        )
    })?;
    match args.command {
        TicketCommand::Issue { role, holder, expires_in, output } => {
            check_is_free(&output)?;
            let ticket: Ticket =
                ask(&own, Request::Issue { role, holder, life: expires_in }).await?;
            save(&ticket, &output)?;
            say(match ticket.grant.and_then(|grant| grant.expires_ns) {
                Some(end) => format!("The ticket is good until {}.", local_time(end)),
                None => {
                    format!("The ticket is good until `fleetprof ticket rotate {}`.", role.name())
                }
            });
        }
        TicketCommand::Rotate { role, overlap, output } => {
            output.iter().try_for_each(|path| check_is_free(path))?;
            let ticket: Ticket = ask(&own, Request::Rotate { role, overlap }).await?;
            say(describe_rotation(role, overlap));
            match output {
                Some(path) => save(&ticket, &path)?,
                None if role == Role::Operator => renew(&own, ticket)?,
                None => {}
            }
        }
    }
    Ok(())
}

fn describe_rotation(role: Role, overlap: Duration) -> String {
    let when = match overlap.is_zero() {
        true => "from now on".to_owned(),
        false => format!("after {}", duration(nanos(overlap))),
    };
    let members = match role {
        Role::Agent => " Nodes that have joined stay; `fleetprof nodes revoke NAME` shuts one out.",
        Role::Operator => "",
    };
    format!(
        "Earlier {} tickets are refused {when}. The coordinator's --state folder has the new {}.{members}",
        role.name(),
        role.ticket_file()
    )
}

/// So that whoever rotates is not locked out. The addresses stay, since they work from here.
fn renew(path: &Path, new: Ticket) -> Result<()> {
    let mut own = Ticket::read(path, Role::Operator)?;
    if !own.secret.matches(&new.secret) {
        own.secret = new.secret;
        own.write(path)?;
        say(format!("So has {}.", path.display()));
    }
    Ok(())
}

fn check_is_free(path: &Path) -> Result<()> {
    let shown = path.display();
    if path != "-" {
        ensure!(
            path.symlink_metadata().is_err(),
            Problem::usage(format!(
                "{shown} already exists, and is never overwritten; choose another -o"
            ))
        );
        tempfile::tempfile_in(path.with_file_name(".")).map_err(|error| {
            Problem::usage(format!("cannot write {shown}: {error}; choose another -o"))
        })?;
    }
    Ok(())
}

fn save(ticket: &Ticket, path: &Path) -> Result<()> {
    if path == "-" { emit(&json(ticket)?) } else { ticket.write(path) }
}
