//! `markers`: gives the ITT library to a service that `record` does not launch.

use anyhow::Result;
use fleetprof_agent::{LIBRARY_VARIABLE, install_library};
use fleetprof_shared::problem::Problem;

use super::args::MarkersArgs;
use super::output::emit;

pub fn print_variable(args: &MarkersArgs) -> Result<()> {
    let fix = if args.dir.is_some() { "; give --dir a folder of your own" } else { "" };
    let path = install_library(args.dir.as_deref())
        .map_err(|error| Problem::usage(format!("{error:#}{fix}")))?;
    let Some(path) = path.to_str().filter(|path| !path.contains('\n')) else {
        let message = format!("{path:?} cannot be printed on one line; give --dir a plainer name");
        return Err(Problem::usage(message).into());
    };
    emit(&format!("{LIBRARY_VARIABLE}={path}\n"))
}
