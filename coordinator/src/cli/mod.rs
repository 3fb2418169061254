//! The `fleetprof` command: arguments and printing.

mod archive;
mod args;
mod bug_report;
mod collect_args;
mod compare;
mod control;
mod coordinator;
mod destination;
mod detach;
mod diff;
mod doctor;
mod exec;
mod export;
mod fetch;
mod filter_args;
mod finalize;
mod listings;
mod locate;
mod manuals;
mod markers;
mod output;
mod place_args;
mod progress;
mod record;
mod record_args;
mod report;
mod report_args;
mod schedule;
mod selection_args;
mod serve;
mod serve_args;
mod snapshot;
mod target_args;
mod terminal;
mod ticket;
mod units;
mod view;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use fleetprof_shared::problem::Problem;
use tracing::Level;

use crate::api::Control;
use args::{Cli, Command};

pub fn main() -> ExitCode {
    if let Some(status) = fleetprof_agent::run_if_started_by_fleetprof() {
        return status;
    }
    match run(Cli::parse().command).map_err(Problem::from) {
        Ok(status) => status.into(),
        Err(problem) => {
            output::say(format!("error: {problem}"));
            problem.exit_status().into()
        }
    }
}

fn run(command: Command) -> Result<u8> {
    let succeeded = |()| 0;
    match command {
        Command::Agent(args) => fleetprof_agent::run(args).map(succeeded),
        Command::Exec(args) => Ok(exec::run(&args)),
        Command::Markers(args) => markers::print_variable(&args).map(succeeded),
        Command::Report(args) => report::run(&args).map(succeeded),
        Command::Compare(args) => compare::run(&args),
        Command::Diff(args) => diff::run(&args).map(succeeded),
        Command::View(args) => view::run(&args).map(succeeded),
        Command::Finalize(args) => finalize::run(&args).map(succeeded),
        Command::Export(args) => export::run(&args).map(succeeded),
        Command::Archive(args) => on_runtime(Level::WARN, archive::run(args)),
        Command::Record(args)
            if args.detach && !args.detached && args.standing_ticket().is_none() =>
        {
            detach::run()
        }
        Command::Record(args) => on_runtime(Level::WARN, record::run(*args)),
        Command::Serve(args) => on_runtime(Level::INFO, serve::run(args)).map(succeeded),
        Command::Status(args) => briefly(control::status(args)),
        Command::Pause(args) => briefly(control::act(Control::Pause, args)),
        Command::Resume(args) => briefly(control::act(Control::Resume, args)),
        Command::Stop(args) => briefly(control::act(Control::Stop, args)),
        Command::Cancel(args) => briefly(control::act(Control::Cancel, args)),
        Command::Mark { name, control } => briefly(control::act(Control::Mark(name), control)),
        Command::Schedule(args) => briefly(schedule::run(*args)),
        Command::Manual(command) => manuals::run(command).map(succeeded),
        Command::Nodes(args) => briefly(listings::nodes(args)),
        Command::Ticket(args) => briefly(ticket::run(args)),
        Command::Doctor(args) => on_runtime(Level::WARN, doctor::run(args)),
        Command::List(args) => briefly(listings::list(args)),
        Command::Snapshot(args) => on_runtime(Level::WARN, snapshot::run(args)),
        Command::Fetch(args) => on_runtime(Level::WARN, fetch::run(args)),
    }
}

fn briefly(work: impl Future<Output = Result<()>>) -> Result<u8> {
    on_runtime(Level::WARN, work).map(|()| 0)
}

/// `work` stays on the main thread, where a slow terminal holds up nothing else. All networking
/// shares one worker, so that a clock probe meets no hand-over between threads.
fn on_runtime<T>(level: Level, work: impl Future<Output = Result<T>>) -> Result<T> {
    fleetprof_shared::logging::init(level);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
