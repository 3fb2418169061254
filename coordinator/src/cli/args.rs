//! The command line. `record`'s options are in `record_args.rs`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use fleetprof_agent::AgentArgs;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;

use super::collect_args::EventArgs;
use super::compare::CompareArgs;
use super::diff::DiffArgs;
use super::export::ExportArgs;
use super::manuals::ManualCommand;
use super::record_args::RecordArgs;
use super::report_args::ReportArgs;
use super::schedule::ScheduleArgs;
use super::selection_args::SelectionArgs;
use super::serve_args::ServeArgs;
use super::snapshot::SnapshotArgs;
use super::ticket::TicketArgs;
use super::units;
use super::view::ViewArgs;

/// Profile every node of a Linux cluster over the same instants, into Parquet
#[derive(Parser)]
#[command(
    name = "fleetprof",
    version,
    after_help = "Try: fleetprof record --local-nodes 4 -- ./your-program"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Profile a command, running processes, a container or everything, on each node
    Record(Box<RecordArgs>),
    /// Run a program as a rank of `record --job`, or with ITT ready for a later attach
    Exec(ExecArgs),
    /// Install the library that hears ITT calls, and print the variable that loads it
    Markers(MarkersArgs),
    /// Show the hot functions, waits, counts, calls and regions of a result, node by node
    Report(Box<ReportArgs>),
    /// Say which node or rank differs from the others, in which function, and when
    Compare(Box<CompareArgs>),
    /// Show what changed between two results, or between two selections of one
    Diff(Box<DiffArgs>),
    /// Write a result as one HTML page, with the verdict, a heat map and a flame graph
    View(Box<ViewArgs>),
    /// Build a result's tables again from its raw log, with any symbols found since
    Finalize(FinalizeArgs),
    /// Write a result as folded stacks, pprof, a Firefox profile, CSV, Arrow or DuckDB views
    Export(Box<ExportArgs>),
    /// Pack a result with its binaries into one file, which finalizes on any machine
    Archive(ArchiveArgs),
    /// Show a recording's timeline, and each node's state and processes
    Status(StatusArgs),
    /// Stop sampling on all nodes, until a resume
    Pause(ControlArgs),
    /// Start sampling on all nodes, after a pause or --start-paused
    Resume(ControlArgs),
    /// End a recording, and wait for its result
    Stop(ControlArgs),
    /// End a recording, and discard its data
    Cancel(ControlArgs),
    /// Put a named instant on a recording's timeline
    Mark {
        /// What to call it, as in `report --time warm..done`
        #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
        name: String,
        #[command(flatten)]
        control: ControlArgs,
    },
    /// Save what a --keep-last recording holds now, and let it go on
    Snapshot(SnapshotArgs),
    /// List recordings, of a standing fleet or else of this machine
    List(Listing),
    /// Wait for a recording to finish, then copy its result
    Fetch(FetchArgs),
    /// Have a standing fleet record by itself, at intervals or by cron
    Schedule(Box<ScheduleArgs>),
    /// Run a standing coordinator
    Serve(ServeArgs),
    /// Join this machine to a standing coordinator
    Agent(AgentArgs),
    /// List a standing fleet's nodes with their clocks, or forget or revoke one
    Nodes(NodesArgs),
    /// Issue a ticket that expires or names its holder, or replace a role's tickets
    Ticket(TicketArgs),
    /// Try what each node can measure, and say what would enable the rest
    Doctor(DoctorArgs),
    #[command(flatten)]
    Manual(ManualCommand),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

#[derive(Args)]
pub struct TicketArg {
    /// The operator.ticket of a standing coordinator [default: $FLEETPROF_TICKET]
    #[arg(long, value_name = "FILE", global = true)]
    pub ticket: Option<PathBuf>,
}

impl TicketArg {
    /// The variable is not left to clap, because the flag overrides things that it does not.
    pub fn or_from_environment(&self) -> Option<PathBuf> {
        self.ticket.clone().or_else(fleetprof_shared::ticket::path_in_environment)
    }
}

#[derive(Args)]
pub struct Listing {
    #[command(flatten)]
    pub ticket: TicketArg,
    /// How to print
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
}

#[derive(Args)]
pub struct StatusArgs {
    /// An ID or a result folder [default: your one recording that is running here]
    pub recording: Option<PathBuf>,
    #[command(flatten)]
    pub listing: Listing,
}

#[derive(Args)]
pub struct ControlArgs {
    #[command(flatten)]
    pub target: StatusArgs,
    /// Act at this time: RFC 3339, or 14:30 for the next such local time
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    pub at: Option<FleetTime>,
    /// Act after this long: 90s, 500ms, 1h30m
    #[arg(long = "in", value_name = "DURATION", value_parser = units::duration, conflicts_with = "at")]
    pub after: Option<Duration>,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct MarkersArgs {
    /// A folder that the service can read [default: fleetprof's cache]
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct SearchArgs {
    /// Also look for debug files and unstripped binaries anywhere under DIR; repeatable
    #[arg(long, value_name = "DIR")]
    search_dir: Vec<PathBuf>,
}

impl SearchArgs {
    /// The folders of a standing coordinator are not `here`, and cannot be checked.
    pub fn folders(&self, are_here: bool) -> Result<Vec<PathBuf>, Problem> {
        let absolute = |folder: &PathBuf| {
            std::path::absolute(folder).ok().filter(|_| !are_here || folder.is_dir()).ok_or_else(|| {
                Problem::usage(format!(
                    "--search-dir {} is not a folder; give the folder that the debug files are under",
                    folder.display()
                ))
            })
        };
        self.search_dir.iter().map(absolute).collect()
    }
}

#[derive(Args)]
pub struct FinalizeArgs {
    /// A result folder, or a file from `archive` [default: the newest fleetprof-NNN here]
    pub result: Option<PathBuf>,
    #[command(flatten)]
    pub search: SearchArgs,
    /// Then delete the raw log, after which no names can be added
    #[arg(long)]
    pub discard_raw: bool,
    /// A new or empty folder to unpack an archive into [default: its name, here]
    #[arg(short = 'o', long, value_name = "DIR")]
    pub result_dir: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct ArchiveArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    pub result: Option<PathBuf>,
    /// The file to write [default: the result's name with .tar.gz, here]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub search: SearchArgs,
    /// Print no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub ticket: TicketArg,
}

#[derive(Args)]
pub struct FetchArgs {
    /// An ID, as `record --detach` and `list` print it, or a result folder
    pub recording: PathBuf,
    /// A new or empty folder [default: a new fleetprof-NNN here]
    #[arg(short = 'o', long, value_name = "DIR")]
    pub result_dir: Option<PathBuf>,
    /// Print no progress
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub ticket: TicketArg,
}

#[derive(Args)]
pub struct NodesArgs {
    #[command(subcommand)]
    pub command: Option<NodesCommand>,
    #[command(flatten)]
    pub listing: Listing,
    #[command(flatten)]
    pub selection: SelectionArgs,
}

#[derive(Args)]
#[command(
    after_help = "Without a ticket it examines this machine. It also tries any named events.\n\
                  The exit status is 1 if a node cannot record at all, or lacks one of those."
)]
pub struct DoctorArgs {
    #[command(flatten)]
    pub listing: Listing,
    #[command(flatten)]
    pub selection: SelectionArgs,
    #[command(flatten)]
    pub events: EventArgs,
    /// Also write versions, settings and logs to this new file, with no secrets
    #[arg(long, value_name = "FILE", help_heading = "Options")]
    pub bug_report: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum NodesCommand {
    /// Free a node's name, so that an agent with another key can take it, or a revoked one return
    Forget {
        /// A node that is offline or revoked
        name: NodeName,
    },
    /// Disconnect a node, and refuse its name and its key from now on
    Revoke {
        /// As `fleetprof nodes` gives it
        name: NodeName,
    },
}
