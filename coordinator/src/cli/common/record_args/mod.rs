//! The options of `record` and `schedule add`, and the `RecordingRequest` that they describe.

mod collect;
mod event_table;
mod placement;
mod target;

pub use collect::EventArgs;
pub use placement::PlacementArgs;
pub use target::AttachArgs;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use fleetprof_core::plan::{
    NodeLimits, OnLimit, OsText, OutputOptions, Plan, SamplingOptions, StackMode, Target, Timing,
    Window,
};
use fleetprof_core::problem::Problem;
use fleetprof_core::time::FleetTime;
use fleetprof_core::units::{parse_cpu_share, parse_size};

use self::collect::{CollectArgs, check_frequency};
use self::target::TargetArgs;
use super::{SearchArgs, SelectionArgs, bail_usage, check_conflicts, one_of, units, usage, warn};
use crate::api::{RecordingRequest, new_recording_id};
use crate::local::placement::Placement;

/// The hidden flag that marks the background process of a local `--detach`.
pub const DETACHED_FLAG: &str = "--detached";

const DEFAULT_FREQUENCY_HZ: u32 = 999;
const DEFAULT_STACK_BYTES: u32 = 16 << 10;

const STACK_MODES: [(&str, StackMode, &str); 3] = [
    ("dwarf", StackMode::Dwarf, "Whole stacks, from the DWARF unwind tables"),
    ("fp", StackMode::Fp, "Frame pointers: cheaper, but wrong in code that omits them"),
    ("none", StackMode::None, "Only the function that is running: cheapest"),
];

const LIMIT_ACTIONS: [(&str, OnLimit, &str); 2] = [
    ("thin", OnLimit::Thin, "Keep one sample in N, weighted by N, and raise N as needed"),
    ("stop", OnLimit::Stop, "Stop recording on that node"),
];

#[derive(Args)]
#[command(
    override_usage = "fleetprof record [OPTIONS] -- COMMAND...\n       \
                      fleetprof record [OPTIONS] --job -- LAUNCHER... fleetprof exec PROGRAM...\n       \
                      fleetprof record [OPTIONS] <--pid|--process|--cgroup|--container|--pod|--slurm-job|--system-wide>",
    after_help = "Durations read 90s, 1.5s, 500ms, 1h30m or 1:30:00. A bare number is seconds.\n\
                  Sizes and percentages need their unit: 200MB, 32KiB, 5%.\n\
                  The exit status is the command's; 2 for usage; 125 if fleetprof itself failed."
)]
pub struct RecordArgs {
    #[command(flatten)]
    pub placement: PlacementArgs,
    /// COMMAND is a launcher, such as mpirun or srun, whose ranks run under `fleetprof exec`
    #[arg(help_heading = "Where", long, conflicts_with_all = ["ticket", "ssh", "local_nodes"])]
    job: bool,
    /// Under Slurm, do not run the agents in job steps of their own; each host's last second may
    /// then be lost
    #[arg(help_heading = "Where", long, requires = "job")]
    no_agent_steps: bool,

    #[command(flatten)]
    selection: SelectionArgs,
    /// Fail, rather than go on without a selected node
    #[arg(long)]
    require_all: bool,

    #[command(flatten)]
    target: TargetArgs,

    /// Start at this time: RFC 3339, or 14:30 for the next such local time
    #[arg(help_heading = "When", long, value_name = "TIME", value_parser = units::time)]
    start_at: Option<FleetTime>,
    /// Start the recording, and launch the command, after this long
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::duration, conflicts_with = "start_at")]
    start_in: Option<Duration>,
    /// Take no samples until `fleetprof resume`, or until the program calls __itt_resume()
    #[arg(help_heading = "When", long)]
    start_paused: bool,
    /// Take no samples for this long after the start
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::resume_delay, conflicts_with = "window")]
    resume_after: Option<Duration>,
    /// End this long after the start, or after --resume-after, including pauses
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::positive_duration)]
    duration: Option<Duration>,
    /// Sample only in this span after the start, such as 10s..20s; repeatable. Without --duration,
    /// the last window ends the recording
    #[arg(help_heading = "When", long, value_name = "FROM..TO", value_parser = units::window)]
    window: Vec<Window>,
    /// Keep only the last D on each node, and send nothing until `fleetprof snapshot` or the end
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::positive_duration)]
    keep_last: Option<Duration>,
    /// Take every thread's stack, as `fleetprof stacks` does, when the job has made no progress for
    /// this long
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::positive_duration)]
    pub on_stall: Option<Duration>,
    /// End the command when the recording ends, rather than wait for it
    #[arg(help_heading = "When", long)]
    kill: bool,
    /// How long to wait at the end for nodes that are absent
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::duration, default_value = "15s")]
    grace: Duration,

    #[command(flatten)]
    collect: CollectArgs,
    /// Samples per second of CPU time, for hotspots and for each --event [default: 999]
    #[arg(help_heading = "What", short = 'F', long, value_name = "HZ")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    frequency: Option<u32>,
    /// How to unwind call stacks [default: dwarf]
    #[arg(help_heading = "What", long, value_name = "MODE", value_parser = one_of(STACK_MODES))]
    stacks: Option<StackMode>,
    /// How much of the stack to copy at each sample, up to 64KiB [default: 16KiB]
    #[arg(help_heading = "What", long, value_name = "SIZE", value_parser = units::stack_size)]
    stack_size: Option<u32>,
    /// Ignore the program's ITT calls: its pauses, frames and tasks
    #[arg(help_heading = "What", long)]
    no_markers: bool,
    /// Thin the sampling to keep each agent under this share of one CPU [default: 50%, or 3% for
    /// each CPU if that is more]
    #[arg(help_heading = "What", long, value_name = "PERCENT", value_parser = parse_cpu_share)]
    cpu_budget: Option<u32>,

    /// A new or empty folder [default: a new fleetprof-NNN here]
    #[arg(help_heading = "Output", short = 'o', long, value_name = "DIR")]
    pub result_dir: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(help_heading = "Output", short, long)]
    pub quiet: bool,
    /// Print the recording's ID once the nodes are ready, and return while it goes on
    #[arg(help_heading = "Output", long)]
    pub detach: bool,
    /// The maximum size of the compressed samples that each node sends [default: 1GB]
    #[arg(help_heading = "Output", long, value_name = "SIZE", value_parser = parse_size)]
    data_limit: Option<u64>,
    /// What a node does to stay within --data-limit
    #[arg(help_heading = "Output", long, value_name = "ACTION", default_value = "thin")]
    #[arg(value_parser = one_of(LIMIT_ACTIONS))]
    on_limit: OnLimit,
    /// Keep only the raw log and the binaries, for `fleetprof finalize` to make the tables later
    #[arg(help_heading = "Output", long, conflicts_with = "discard_raw")]
    no_finalize: bool,
    /// Delete the raw log once the tables are written, after which the result cannot be symbolized
    /// again
    #[arg(help_heading = "Output", long)]
    discard_raw: bool,
    #[command(flatten, next_help_heading = "Output")]
    search: SearchArgs,

    /// This is the background process of a local `--detach`.
    #[arg(long, hide = true)]
    pub detached: bool,
}

impl RecordArgs {
    /// Whether this process must start a background copy of itself, to host the coordinator.
    pub fn must_detach_locally(&self) -> bool {
        self.detach && !self.detached && self.standing_ticket().is_none()
    }

    pub fn standing_ticket(&self) -> Option<PathBuf> {
        self.placement.standing_ticket().filter(|_| !self.job)
    }

    fn own_agents_option(&self) -> Option<&'static str> {
        self.placement.own_agents_option().or(self.job.then_some("--job"))
    }

    pub fn to_placement(&self) -> Result<Placement, Problem> {
        if self.job {
            return Ok(Placement::Job { takes_step: !self.no_agent_steps });
        }
        self.placement.to_placement(&self.selection, self.target.attach.slurm_job.as_deref())
    }

    /// The `--slurm-job`, if no nodes were selected. The job's own nodes are then used.
    pub fn slurm_job_without_selection(&self) -> Option<&str> {
        self.target.attach.slurm_job.as_deref().filter(|_| !self.selection.chooses_nodes())
    }

    pub fn to_request(&self) -> Result<RecordingRequest, Problem> {
        let is_standing = self.standing_ticket().is_some();
        // A local agent inherits this working folder, by whatever path the shell reached it.
        let folder = std::env::current_dir().ok().filter(|_| is_standing || self.placement.ssh);
        let target = self.target.to_target(folder, self.job)?;
        self.check(&target, is_standing)?;
        let search_dirs = self.search.folders(!is_standing)?;
        let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let plan = Plan {
            target,
            collection: self.collect.to_collection()?,
            sampling: SamplingOptions {
                frequency_hz: self.frequency.unwrap_or(DEFAULT_FREQUENCY_HZ),
                stack_bytes: self.stack_size.unwrap_or(DEFAULT_STACK_BYTES),
                stacks: self.stacks.unwrap_or(StackMode::Dwarf),
                no_follow_children: self.target.attach.no_follow_children,
                no_markers: self.no_markers,
            },
            output: OutputOptions {
                search_dirs: search_dirs.into_iter().map(|folder| OsText(folder.into())).collect(),
                no_finalize: self.no_finalize,
                discard_raw: self.discard_raw,
            },
            timing: Timing {
                start: units::when(self.start_at, self.start_in),
                start_paused: self.start_paused,
                resume_after: self.resume_after,
                duration: self.duration,
                windows: self.window.clone(),
                keep_last: self.keep_last,
            },
            limits: NodeLimits {
                data_bytes: self.data_limit.unwrap_or(NodeLimits::default().data_bytes),
                on_limit: self.on_limit,
                cpu_budget: self.cpu_budget,
            },
            kill: self.kill,
            require_all: self.require_all,
            grace: self.grace,
        };
        if self.frequency.is_some()
            && let Some(warning) = check_frequency(&plan.collection)?
        {
            warn(warning);
        }
        if (self.stacks.is_some() || self.stack_size.is_some()) && !plan.collection.takes_samples()
        {
            bail_usage!(
                "--stacks and --stack-size are for samples, and this recording only counts; drop them"
            );
        }
        Ok(RecordingRequest {
            id: new_recording_id(),
            schedule: None,
            absent_nodes: Vec::new(),
            plan,
            selection: self.selection.to_selection()?,
            command_line: words.filter(|word| !self.detached || word != DETACHED_FLAG).collect(),
        })
    }

    /// The request that a schedule makes at each firing, apart from its ID.
    pub fn to_scheduled_request(&self) -> Result<RecordingRequest, Problem> {
        let unsupported = [
            self.own_agents_option(),
            self.keep_last.map(|_| "--keep-last"),
            self.start_at.map(|_| "--start-at"),
            self.start_in.map(|_| "--start-in"),
            self.result_dir.as_ref().map(|_| "-o"),
            self.detach.then_some("--detach"),
            self.on_stall.map(|_| "--on-stall"),
        ];
        match unsupported.into_iter().flatten().next() {
            Some(option) => Err(usage!(
                "a schedule starts each recording on its standing fleet, and keeps the result on the \
                 coordinator; drop {option}"
            )),
            None => self.to_request(),
        }
    }

    fn check(&self, target: &Target, is_standing: bool) -> Result<(), Problem> {
        self.placement.check(is_standing, self.target.attach.slurm_job.is_some())?;
        let has_own_agents = self.own_agents_option().is_some();
        let has_nodes = is_standing || has_own_agents || self.target.attach.slurm_job.is_some();
        let outlasts = |duration| {
            self.window.iter().any(|Window { from, to }| *from >= duration || *to > Some(duration))
        };
        let is_timed = self.start_paused
            || self.resume_after.or(self.duration).is_some()
            || !self.window.is_empty();
        let is_first_component =
            self.target.attach.slurm_job.as_ref().is_some_and(|job| job.ends_with("+0"));
        let selects = self.selection.chooses_nodes();
        check_conflicts(&[
            (
                is_first_component && selects && (is_standing || self.placement.ssh),
                "a job's first component has the ID of the whole job, and only its nodes set it apart; \
                 drop the +0, and select those nodes",
            ),
            (
                target.is_job() && (selects || self.require_all),
                "the launcher chooses a job's hosts; drop the selection and --require-all",
            ),
            (
                self.collect.multiple_runs && (target.is_job() || self.keep_last.is_some()),
                "--multiple-runs counts whole runs of a command that fleetprof starts itself; drop it, or \
                 drop --job and --keep-last",
            ),
            (
                self.collect.multiple_runs && !target.is_launch(),
                "--multiple-runs launches a command again and again; give one after --, or drop it",
            ),
            (
                self.collect.multiple_runs && is_timed,
                "--multiple-runs counts whole runs, and one timeline would cut each differently; drop it, \
                 or drop --start-paused, --resume-after, --duration and --window",
            ),
            (
                self.keep_last.is_some() && self.on_limit == OnLimit::Stop,
                "under --keep-last, --data-limit bounds the retained data by dropping the oldest \
                 samples; drop --on-limit",
            ),
            (
                self.kill && !target.has_command(),
                "--kill ends only a command that fleetprof launched, and attached targets are never \
                 signalled; drop it",
            ),
            (
                self.stack_size.is_some() && self.stacks.unwrap_or_default() != StackMode::Dwarf,
                "only --stacks dwarf copies the stack; drop --stack-size or --stacks",
            ),
            (
                target.is_launch() && is_standing && !selects,
                "say where on the standing fleet to run the command, with --nodes, --label or --all; \
                 to record on this machine instead, drop --ticket and unset FLEETPROF_TICKET",
            ),
            (
                !has_nodes && selects,
                "a selection needs a fleet; give --ticket FILE, set FLEETPROF_TICKET, or use --ssh or --local-nodes N",
            ),
            (
                is_standing && self.detach && self.result_dir.is_some(),
                "a detached recording stays on its coordinator; drop -o, and later run `fleetprof fetch ID -o DIR`",
            ),
            (
                is_standing && self.detach && self.on_stall.is_some(),
                "--on-stall needs `record` to stay and watch; drop --detach, or run `fleetprof stacks ID` when the job seems stuck",
            ),
            (
                self.duration.is_some_and(outlasts),
                "a --window goes past the end of --duration; drop --duration, and the last window ends the recording",
            ),
        ])
    }
}
