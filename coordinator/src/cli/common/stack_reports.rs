//! What `stacks` and `record` share, to show whether a job is stuck.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use fleetprof_analysis::detect::hang::StackReport;
use fleetprof_analysis::model::Profile;
use fleetprof_analysis::model::samples::SampleFilter;

use super::compare_args::as_usage_error;
use super::results::open_result;

/// Long enough for most jobs to show that they move, and short enough to wait for.
pub const DUMP_DURATION: Duration = Duration::from_millis(1500);

pub fn read_stack_report(result: &Path, shows_all_threads: bool) -> Result<StackReport> {
    let result = open_result(Some(&result.to_owned()))?;
    let profile = Profile::open(&result, SampleFilter::default())?;
    StackReport::new(&profile, shows_all_threads).map_err(as_usage_error)
}
