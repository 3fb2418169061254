//! Arguments and output that several commands share. Nothing here imports `commands`.

mod args;
mod compare_args;
mod coordinator;
mod filter_args;
mod layout_args;
mod locate;
mod output;
mod output_file;
mod progress;
mod record_args;
mod recordings;
mod results;
mod selection_args;
mod stack_reports;
pub mod terminal;
pub mod units;
mod usage;

pub(crate) use self::usage::{bail_usage, check_conflicts, usage};
pub use args::{ListingArgs, RecordingArgs, SearchArgs, TicketArg, one_of, role_parser};
pub use compare_args::{CompareOptions, as_usage_error};
pub use coordinator::{connect_standing, start_embedded};
pub use filter_args::{FilterArgs, InterpreterFramesArg, sampled_event};
pub use layout_args::LayoutArgs;
pub use locate::{RESTART_TIMEOUT, RecordingSource, locate};
pub use output::{
    Format, ListingRow, WidthArg, clock_bound, emit, local_time, note, render, say, stream, warn,
};
pub use output_file::{OutputFile, exists_error, refuse_existing};
pub use progress::{
    MIN_COUNTDOWN, ProgressDisplay, describe_action, format_elapsed, warn_if_failing,
    warn_of_storage_error,
};
pub use record_args::{AttachArgs, DETACHED_FLAG, EventArgs, PlacementArgs, RecordArgs};
pub use recordings::{control_request, local_recordings, standing_recordings, wait_until_over};
pub use results::{
    finalize_options, finalize_with_progress, named_or_newest, open_result, print_summary,
    receive_result,
};
pub use selection_args::SelectionArgs;
pub use stack_reports::{DUMP_DURATION, read_stack_report};
