//! `schedule`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, Args, Subcommand};
use fleetprof_results::render::printable;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::args::{Listing, TicketArg};
use super::output::{Row, emit, local_time, render, say};
use super::record_args::RecordArgs;
use super::units;
use crate::api::{Order, Request, ScheduleRequest};
use crate::client::ask;
use crate::server::schedules::{
    Added, Cadence, Definition, Entry, Retention, ScheduleName, Summary,
};

#[derive(Args)]
pub struct ScheduleArgs {
    #[command(subcommand)]
    command: ScheduleCommand,
    #[command(flatten)]
    ticket: TicketArg,
}

#[derive(Subcommand)]
enum ScheduleCommand {
    /// Record at intervals or by cron, with the options of `record`
    #[command(
        override_usage = "fleetprof schedule add NAME <--every D|--cron EXPR> [OPTIONS] [-- COMMAND...]",
        after_help = "Try: fleetprof schedule add web --every 10m --process nginx --duration 30s --keep-for 7d",
        mut_args = hide_if_unfit
    )]
    Add(Box<AddArgs>),
    /// List the schedules, with their counts and next firings
    List(Listing),
    /// List a schedule's latest firings, and why any was missed
    Show {
        /// As `schedule list` gives it
        name: ScheduleName,
        #[command(flatten)]
        listing: Listing,
    },
    /// End a schedule, and keep its results
    Remove {
        /// As `schedule list` gives it
        name: ScheduleName,
    },
}

/// These options of `record` are parsed only to be refused with a reason.
fn hide_if_unfit(arg: Arg) -> Arg {
    let unfit = "local-nodes job no-agent-steps ssh ssh-command agent-binary listen advertise \
                 start-at start-in keep-last result-dir detach";
    match unfit.split(' ').any(|name| arg.get_long() == Some(name)) {
        true => arg.hide(true),
        false => arg,
    }
}

#[derive(Args)]
struct AddArgs {
    /// What to call it. Its results have this in the `schedule` column of `recordings`
    name: ScheduleName,
    /// Fire at each multiple of this: 10m is at :00, :10, :20...
    #[arg(help_heading = "Schedule", long, value_name = "D", value_parser = units::positive_duration)]
    #[arg(required_unless_present = "cron", conflicts_with_all = ["cron", "time_zone"])]
    every: Option<Duration>,
    /// Fire at these times: 'MINUTE HOUR DAY MONTH WEEKDAY', such as '30 2 * * mon-fri'
    #[arg(help_heading = "Schedule", long, value_name = "EXPR")]
    cron: Option<String>,
    /// The zone of --cron, such as Europe/Berlin [default: this machine's]
    #[arg(help_heading = "Schedule", long, value_name = "ZONE", alias = "timezone")]
    time_zone: Option<String>,
    /// Record only this share of the selected nodes that are online, drawn afresh each time: 10%
    #[arg(help_heading = "Schedule", long, value_name = "PERCENT", value_parser = units::percentage)]
    share: Option<f64>,
    /// Delete this schedule's results once they are this old: 7d
    #[arg(help_heading = "Schedule", long, value_name = "D", value_parser = units::age)]
    keep_for: Option<Duration>,
    /// Delete this schedule's oldest results while they total more than this: 10GB
    #[arg(help_heading = "Schedule", long, value_name = "SIZE", value_parser = units::disk_size)]
    keep_size: Option<u64>,
    #[command(flatten)]
    record: RecordArgs,
}

pub async fn run(args: ScheduleArgs) -> Result<()> {
    let ticket: PathBuf = args.ticket.or_from_environment().ok_or_else(|| {
        Problem::usage(
            "schedules live on a standing coordinator (`fleetprof serve`); give --ticket FILE or \
             set FLEETPROF_TICKET",
        )
    })?;
    let about = |request| Request::Schedule(Box::new(request));
    match args.command {
        ScheduleCommand::Add(add) => {
            let request = ScheduleRequest::Add(add.to_definition()?.into());
            let Added { first, warnings } = ask(&ticket, about(request)).await?;
            warnings.iter().for_each(|warning| say(format!("warning: {warning}")));
            if !add.record.quiet {
                let first =
                    Timestamp::from_nanosecond(first.0.into())?.to_zoned(TimeZone::system());
                let first = first.strftime("%a %Y-%m-%d %H:%M:%S %Z");
                say(format!("Added {}. It first fires on {first}.", add.name));
            }
        }
        ScheduleCommand::List(listing) => {
            let summaries: Vec<Summary> = ask(&ticket, about(ScheduleRequest::List)).await?;
            emit(&render(&summaries, listing.format)?)?;
        }
        ScheduleCommand::Show { name, listing } => {
            let entries: Vec<Entry> = ask(&ticket, about(ScheduleRequest::Show(name))).await?;
            emit(&render(&entries, listing.format)?)?;
        }
        ScheduleCommand::Remove { name } => {
            let running: Option<RecordingId> =
                ask(&ticket, about(ScheduleRequest::Remove(name.clone()))).await?;
            say(format!("Removed {name}. Its results are kept."));
            if let Some(id) = running {
                say(format!("Recording {id} goes on to its end, or until `fleetprof stop {id}`."));
            }
        }
    }
    Ok(())
}

impl AddArgs {
    fn to_definition(&self) -> Result<Definition, Problem> {
        let Order { plan, selection, command_line, .. } = self.record.to_scheduled_order()?;
        let cadence = match self.every {
            Some(interval) => Cadence::Every(interval),
            None => Cadence::Cron {
                expression: self.cron.clone().unwrap_or_default(),
                time_zone: self.time_zone.clone().map_or_else(local_zone, Ok)?,
            },
        };
        Ok(Definition {
            name: self.name.clone(),
            cadence,
            share_percent: self.share,
            retention: Retention { age: self.keep_for, bytes: self.keep_size },
            plan,
            selection,
            command_line,
        })
    }
}

/// By name, since the coordinator may be elsewhere and the zone's rules may change.
fn local_zone() -> Result<String, Problem> {
    let (zone, now) = (TimeZone::try_system().unwrap_or(TimeZone::UTC), Timestamp::now());
    let is_utc = zone.to_offset(now).is_zero() && zone.following(now).next().is_none();
    zone.iana_name().or(is_utc.then_some("UTC")).map(str::to_owned).ok_or_else(|| {
        Problem::usage(
            "this machine's time zone has no name; give one, as in --time-zone Europe/Berlin",
        )
    })
}

fn instant(epoch_ns: i64) -> String {
    local_time(epoch_ns).trim_end_matches(".000").to_owned()
}

impl Row for Summary {
    const CSV_COLUMNS: &[&str] = &[
        "name",
        "every_ns",
        "cron",
        "time_zone",
        "next_ns",
        "recording",
        "fired",
        "missed",
        "failed",
        "pruned",
        "share_percent",
        "keep_for_ns",
        "keep_bytes",
        "command",
    ];
    const HEADINGS: &[&str] =
        &["name", "when", "next", ">fired", ">missed", ">failed", ">pruned", ">share", "command"];

    fn cells(&self) -> Vec<Option<String>> {
        let every = self.every_ns.map(|ns| format!("every {}", units::written_duration(ns)));
        let cron = self.cron.as_ref().zip(self.time_zone.as_ref());
        let when = every.or(cron.map(|(expression, zone)| format!("{expression} {zone}")));
        let mut cells = vec![Some(self.name.clone()), when, self.next_ns.map(instant)];
        cells.extend(
            [self.fired, self.missed, self.failed, self.pruned].map(|n| Some(n.to_string())),
        );
        cells.push(self.share_percent.map(|percent| format!("{percent}%")));
        cells.push(Some(self.command.clone()));
        cells
    }
}

impl Row for Entry {
    const CSV_COLUMNS: &[&str] =
        &["due_ns", "last_due_ns", "firings", "outcome", "recording", "reason"];
    const HEADINGS: &[&str] = &["due", ">firings", "outcome", "recording", "reason"];

    fn cells(&self) -> Vec<Option<String>> {
        let until = (self.firings > 1).then(|| format!(" to {}", instant(self.last_due_ns.0)));
        vec![
            Some(instant(self.due_ns.0) + &until.unwrap_or_default()),
            Some(self.firings.to_string()),
            Some(format!("{:?}", self.outcome).to_lowercase()),
            self.recording.as_ref().map(ToString::to_string),
            self.reason
                .as_ref()
                .map(|reason| printable(&reason.replace("\n  ", "; ")).into_owned()),
        ]
    }
}
