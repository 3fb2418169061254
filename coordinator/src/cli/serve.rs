//! `serve`.

use std::path::Path;

use anyhow::Result;
use fleetprof_shared::files::read_if_present;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Role;

use super::output;
use super::serve_args::{ServeArgs, Task};
use crate::server::standing::serve;

pub async fn run(args: ServeArgs) -> Result<()> {
    match args.into_task()? {
        Task::Serve(settings) => serve(*settings).await,
        Task::PrintTicket { state, role } => print_ticket(&state, role),
    }
}

/// For a container, which has no other program to read a file with.
fn print_ticket(state: &Path, role: Role) -> Result<()> {
    let path = state.join(role.ticket_file());
    let ticket = read_if_present(&path)?.ok_or_else(|| {
        Problem::usage(format!(
            "there is no {}; start `fleetprof serve` with this --state first",
            path.display()
        ))
    })?;
    output::emit(&String::from_utf8_lossy(&ticket))
}
