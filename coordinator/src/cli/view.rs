//! `view`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use fleetprof_results::view;

use super::compare::{CompareOptions, as_usage};
use super::destination::Destination;
use super::output::emit;
use super::report::open_result;

#[derive(Args)]
pub struct ViewArgs {
    /// A result folder [default: the newest fleetprof-NNN here]
    result: Option<PathBuf>,
    /// Where to write the page, or - for stdout [default: fleetprof-RECORDING.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: CompareOptions,
}

pub fn run(args: &ViewArgs) -> Result<()> {
    let result = open_result(args.result.as_ref())?;
    let path = args.output.clone().unwrap_or_else(|| default_name(&result.manifest.recording));
    let page = || view::page(&result, &args.options.to_options()).map_err(as_usage);
    if path == Path::new("-") {
        return emit(&page()?);
    }
    Destination::check(&path)?.stream(|file| Ok(file.write_all(page()?.as_bytes())?))?;
    emit(&format!("{}\n", path.display()))
}

/// The ID is from a file that anyone may have written, so it cannot be trusted as a path.
fn default_name(recording: &str) -> PathBuf {
    let id = recording.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    format!("fleetprof-{id}.html").into()
}
