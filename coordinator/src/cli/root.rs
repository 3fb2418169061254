//! The root command: the list of subcommands, and the dispatch to them.

use std::process::ExitCode;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, CommandFactory, Parser, Subcommand};
use fleetprof_agent::AgentArgs;
use fleetprof_core::problem::Problem;
use tracing::Level;

use crate::api::ControlAction;
use crate::cli::commands::{
    archive, compare, completions, control, diff, doctor, exec, export, fetch, finalize, list,
    manuals, markers, nodes, record, report, schedule, serve, snapshot, stacks, status, ticket,
    view,
};
use crate::cli::common::{ListingArgs, RecordArgs, RecordingArgs, say};

/// Profile every node of a Linux cluster over the same instants, into Parquet
#[derive(Parser)]
#[command(
    name = "fleetprof",
    version,
    after_help = "Try: fleetprof record --local-nodes 4 -- ./your-program"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a command, running processes, a container or everything, on each node
    Record(Box<RecordArgs>),
    /// Say whether a running job is stuck, and which rank it waits for, from every thread's stack
    Stacks(Box<stacks::StacksArgs>),
    /// Run a program as a rank of `record --job`, or with the ITT library for a later attach
    Exec(exec::ExecArgs),
    /// Install the library that records ITT calls, and print the variable that loads it
    Markers(markers::MarkersArgs),
    /// Show the hot functions, waits, counts, calls and regions of a result, node by node
    Report(Box<report::ReportArgs>),
    /// Say which node or rank differs from the others, in which function, and when
    Compare(Box<compare::CompareArgs>),
    /// Show what changed between two results, or between two selections of one
    Diff(Box<diff::DiffArgs>),
    /// Write a result as one HTML page, with the verdict, a heat map and a flame graph
    View(Box<view::ViewArgs>),
    /// Rebuild a result's tables from its raw log, with any symbols that are now available
    Finalize(finalize::FinalizeArgs),
    /// Write a result as folded stacks, pprof, a Firefox profile, CSV, Arrow or DuckDB views
    Export(Box<export::ExportArgs>),
    /// Pack a result and its binaries into one file that can be finalized on any machine
    Archive(archive::ArchiveArgs),
    /// Show a recording's timeline, and each node's state and processes
    Status(RecordingArgs),
    /// Stop sampling on all nodes, until a resume
    Pause(control::ControlArgs),
    /// Start sampling on all nodes, after a pause or --start-paused
    Resume(control::ControlArgs),
    /// End a recording, and wait for its result
    Stop(control::ControlArgs),
    /// End a recording, and discard its data
    Cancel(control::ControlArgs),
    /// Add a named mark to a recording's timeline
    Mark {
        /// The mark's name, as used in `report --time warm..done`
        #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
        name: String,
        #[command(flatten)]
        control: control::ControlArgs,
    },
    /// Save the data that a --keep-last recording has now, without stopping it
    Snapshot(snapshot::SnapshotArgs),
    /// List a standing fleet's recordings, or without a ticket, this machine's
    List(ListingArgs),
    /// Wait for a recording to finish, then copy its result
    Fetch(fetch::FetchArgs),
    /// Manage recurring recordings on a standing fleet, at intervals or by cron
    Schedule(Box<schedule::ScheduleArgs>),
    /// Run a standing coordinator
    Serve(serve::ServeArgs),
    /// Join this machine to a standing coordinator
    Agent(AgentArgs),
    /// List a standing fleet's nodes with their clocks, or forget or revoke one
    Nodes(nodes::NodesArgs),
    /// Issue a ticket that expires or names its holder, or replace a role's tickets
    Ticket(ticket::TicketArgs),
    /// Check what each node can measure, and say how to enable the rest
    Doctor(doctor::DoctorArgs),
    /// Print a shell's completion script
    Completions(completions::CompletionsArgs),
    /// Write a man page for every command into a folder
    Manuals(manuals::ManualsArgs),
}

pub fn main() -> ExitCode {
    if let Some(status) = fleetprof_agent::run_if_started_by_fleetprof() {
        return status;
    }
    match run(Cli::parse().command).map_err(Problem::from) {
        Ok(status) => status.into(),
        Err(problem) => {
            say(format!("error: {problem}"));
            problem.exit_status().into()
        }
    }
}

/// Returns the exit status.
fn run(command: Command) -> Result<u8> {
    let control = |action, args| block_on(control::run(action, args));
    match command {
        // These commands choose their own exit status.
        Command::Record(args) if args.must_detach_locally() => return record::detach::run(),
        Command::Record(args) => return block_on(record::run(*args)),
        Command::Stacks(args) => return block_on(stacks::run(*args)),
        Command::Exec(args) => return Ok(exec::run(&args)),
        Command::Compare(args) => return compare::run(&args),
        Command::Archive(args) => return block_on(archive::run(args)),
        Command::Snapshot(args) => return block_on(snapshot::run(args)),
        Command::Fetch(args) => return block_on(fetch::run(args)),
        Command::Doctor(args) => return block_on(doctor::run(args)),

        Command::Markers(args) => markers::run(&args)?,
        Command::Report(args) => report::run(&args)?,
        Command::Diff(args) => diff::run(&args)?,
        Command::View(args) => view::run(&args)?,
        Command::Finalize(args) => finalize::run(&args)?,
        Command::Export(args) => export::run(&args)?,
        Command::Status(args) => block_on(status::run(args))?,
        Command::Pause(args) => control(ControlAction::Pause, args)?,
        Command::Resume(args) => control(ControlAction::Resume, args)?,
        Command::Stop(args) => control(ControlAction::Stop, args)?,
        Command::Cancel(args) => control(ControlAction::Cancel, args)?,
        Command::Mark { name, control: args } => control(ControlAction::Mark(name), args)?,
        Command::List(args) => block_on(list::run(args))?,
        Command::Schedule(args) => block_on(schedule::run(*args))?,
        Command::Serve(args) => block_on_with_log(Level::INFO, serve::run(args))?,
        Command::Agent(args) => fleetprof_agent::run(args)?,
        Command::Nodes(args) => block_on(nodes::run(args))?,
        Command::Ticket(args) => block_on(ticket::run(args))?,
        Command::Completions(args) => completions::run(&args, programs())?,
        Command::Manuals(args) => manuals::run(&args, programs())?,
    }
    Ok(0)
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on_with_log(Level::WARN, work)
}

/// Starts logging and the tokio runtime. `work` stays on the main thread, where a slow terminal
/// blocks nothing else. All networking shares one worker, so that no switch between threads delays
/// a clock probe.
fn block_on_with_log<T>(level: Level, work: impl Future<Output = Result<T>>) -> Result<T> {
    fleetprof_shared::os::logging::init(level);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// The command lines of both binaries. The agent's comes last, so that its man page replaces the
/// page of the same name for `fleetprof agent`.
fn programs() -> [clap::Command; 2] {
    let agent = <AgentArgs as Args>::augment_args(clap::Command::new("fleetprof-agent"))
        .about("Join this machine to a standing fleetprof coordinator")
        .version(env!("CARGO_PKG_VERSION"));
    [Cli::command(), agent]
}
