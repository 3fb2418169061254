//! `record`'s options, and the order that they amount to.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use fleetprof_shared::plan::{
    Limits, OnLimit, OsText, Output, Plan, Sampling, StackMode, Target, Timing, Window,
};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;

use super::args::SearchArgs;
use super::collect_args::CollectArgs;
use super::detach::DETACHED_FLAG;
use super::place_args::PlaceArgs;
use super::selection_args::SelectionArgs;
use super::target_args::TargetArgs;
use super::units;
use crate::api::{Order, new_recording_id};
use crate::placement::Placement;

const DEFAULT_STACK_BYTES: u32 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stacks {
    /// Whole stacks, by the unwind tables
    Dwarf,
    /// By frame pointers: cheaper, but wrong through code that keeps none
    Fp,
    /// Only the function that is running: cheapest
    None,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum AtLimit {
    /// Keep ever fewer samples, with greater weights, to the end of the run
    Thin,
    /// End that node's collection
    Stop,
}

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
    pub place: PlaceArgs,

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
    /// Start after this long. The command begins at the start
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::duration, conflicts_with = "start_at")]
    start_in: Option<Duration>,
    /// Take no samples until `fleetprof resume`, or until the program calls __itt_resume()
    #[arg(help_heading = "When", long)]
    start_paused: bool,
    /// Take no samples for this long after the start
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::resume_delay, conflicts_with = "window")]
    resume_after: Option<Duration>,
    /// End this long after the start, or after --resume-after; pauses count
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::positive_duration)]
    duration: Option<Duration>,
    /// Sample only in this span after the start, such as 10s..20s; repeatable. Without --duration,
    /// the last window ends the recording
    #[arg(help_heading = "When", long, value_name = "FROM..TO", value_parser = units::window)]
    window: Vec<Window>,
    /// Hold only the last D on each node, and ship nothing until `fleetprof snapshot` or the end
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::positive_duration)]
    keep_last: Option<Duration>,
    /// End the command when the recording ends, rather than wait for it
    #[arg(help_heading = "When", long)]
    kill: bool,
    /// How long to wait at the end for nodes that are absent
    #[arg(help_heading = "When", long, value_name = "D", value_parser = units::duration, default_value = "15s")]
    grace: Duration,

    #[command(flatten)]
    collect: CollectArgs,
    /// Samples for each second of CPU time, of the hotspots and of each --event
    #[arg(help_heading = "What", short = 'F', long, value_name = "HZ", default_value_t = 999)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    frequency: u32,
    /// How to find each sample's callers
    #[arg(help_heading = "What", long, value_name = "MODE", value_enum, default_value = "dwarf")]
    stacks: Stacks,
    /// How much of the stack to copy at each sample, up to 64KiB [default: 16KiB]
    #[arg(help_heading = "What", long, value_name = "SIZE", value_parser = units::stack_size)]
    stack_size: Option<u32>,
    /// Ignore the program's ITT calls: its pauses, frames and tasks
    #[arg(help_heading = "What", long)]
    no_markers: bool,
    /// Thin the sampling to keep each agent under this share of one CPU [default: 50%, or 3% for
    /// each CPU if that is more]
    #[arg(help_heading = "What", long, value_name = "PERCENT", value_parser = units::cpu_share)]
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
    /// The most that each node may send, in compressed samples [default: 1GB]
    #[arg(help_heading = "Output", long, value_name = "SIZE", value_parser = units::disk_size)]
    data_limit: Option<u64>,
    /// What a node does about --data-limit
    #[arg(
        help_heading = "Output",
        long,
        value_name = "ACTION",
        value_enum,
        default_value = "thin"
    )]
    on_limit: AtLimit,
    /// Keep only the raw log and the binaries, for `fleetprof finalize` to make the tables later
    #[arg(help_heading = "Output", long, conflicts_with = "discard_raw")]
    no_finalize: bool,
    /// Delete the raw log once the tables are made, after which no names can be added
    #[arg(help_heading = "Output", long)]
    discard_raw: bool,
    #[command(flatten, next_help_heading = "Output")]
    search: SearchArgs,

    /// This is the background process of a local `--detach`.
    #[arg(long, hide = true)]
    pub detached: bool,
}

impl RecordArgs {
    pub fn standing_ticket(&self) -> Option<PathBuf> {
        self.place.standing_ticket()
    }

    pub fn to_placement(&self) -> Result<Placement, Problem> {
        self.place.to_placement(&self.selection, self.target.slurm_job.as_deref())
    }

    /// The Slurm job whose nodes stand for a selection.
    pub fn unplaced_slurm_job(&self) -> Option<&str> {
        self.target.slurm_job.as_deref().filter(|_| !self.selection.chooses_nodes())
    }

    pub fn to_order(&self) -> Result<Order, Problem> {
        // An agent on this machine is in this folder already, by whatever path the shell took.
        let is_elsewhere = self.standing_ticket().is_some() || self.place.ssh;
        let folder = std::env::current_dir().ok().filter(|_| is_elsewhere);
        let target =
            self.target.to_target(folder.map(|folder| OsText(folder.into())), self.place.job)?;
        self.check(&target).map_err(Problem::usage)?;
        let search_dirs = self.search.folders(self.standing_ticket().is_none())?;
        let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let plan = Plan {
            target,
            collection: self.collect.to_collection()?,
            sampling: Sampling {
                frequency_hz: self.frequency,
                stack_bytes: self.stack_size.unwrap_or(DEFAULT_STACK_BYTES),
                stacks: match self.stacks {
                    Stacks::Dwarf => StackMode::Dwarf,
                    Stacks::Fp => StackMode::Fp,
                    Stacks::None => StackMode::None,
                },
                no_follow_children: self.target.no_follow_children,
                no_markers: self.no_markers,
            },
            output: Output {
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
            limits: Limits {
                data_bytes: self.data_limit.unwrap_or(Limits::default().data_bytes),
                on_limit: if self.on_limit == AtLimit::Stop {
                    OnLimit::Stop
                } else {
                    OnLimit::Thin
                },
                cpu_budget: self.cpu_budget,
            },
            kill: self.kill,
            require_all: self.require_all,
            grace: self.grace,
        };
        Ok(Order {
            id: new_recording_id(),
            schedule: None,
            absent: Vec::new(),
            plan,
            selection: self.selection.to_selection()?,
            command_line: words.filter(|word| !self.detached || word != DETACHED_FLAG).collect(),
        })
    }

    /// What each firing of a schedule orders, but for its ID.
    pub fn to_scheduled_order(&self) -> Result<Order, Problem> {
        let unfit = [
            (self.keep_last.is_some(), "--keep-last"),
            (self.start_at.is_some(), "--start-at"),
            (self.start_in.is_some(), "--start-in"),
            (self.result_dir.is_some(), "-o"),
            (self.detach, "--detach"),
        ];
        let mut unfit =
            unfit.into_iter().filter_map(|(is_given, option)| is_given.then_some(option));
        match self.place.own_agents_option().or(unfit.next()) {
            Some(option) => Err(Problem::usage(format!(
                "a schedule starts each recording on its standing fleet, and keeps the result on the \
                 coordinator; drop {option}"
            ))),
            None => self.to_order(),
        }
    }

    fn check(&self, target: &Target) -> Result<(), &'static str> {
        self.place.check(self.target.slurm_job.is_some())?;
        let (launches, is_standing) = (target.is_launch(), self.standing_ticket().is_some());
        let has_nodes = is_standing
            || self.place.own_agents_option().is_some()
            || self.target.slurm_job.is_some();
        let outlasts = |duration| {
            self.window.iter().any(|Window { from, to }| *from >= duration || *to > Some(duration))
        };
        let is_timed = self.start_paused
            || self.resume_after.or(self.duration).is_some()
            || !self.window.is_empty();
        let faults = [
            (
                target.is_job() && (self.selection.chooses_nodes() || self.require_all),
                "the launcher chooses a job's hosts; drop the selection and --require-all",
            ),
            (
                self.collect.multiple_runs && (target.is_job() || self.keep_last.is_some()),
                "--multiple-runs counts whole runs of a command that fleetprof starts itself; drop it, or \
                 drop --job and --keep-last",
            ),
            (
                self.collect.multiple_runs && !launches,
                "--multiple-runs launches a command again and again; give one after --, or drop it",
            ),
            (
                self.collect.multiple_runs && is_timed,
                "--multiple-runs counts whole runs, and one timeline would cut each differently; drop it, \
                 or drop --start-paused, --resume-after, --duration and --window",
            ),
            (
                self.keep_last.is_some() && self.on_limit == AtLimit::Stop,
                "under --keep-last, --data-limit is the size of the ring, which drops its oldest samples; \
                 drop --on-limit",
            ),
            (
                self.kill && !target.has_command(),
                "--kill ends only a command that fleetprof launched, and attached targets are never \
                 signalled; drop it",
            ),
            (
                self.stack_size.is_some() && self.stacks != Stacks::Dwarf,
                "only --stacks dwarf copies the stack; drop --stack-size or --stacks",
            ),
            (
                launches && is_standing && !self.selection.chooses_nodes(),
                "say where on the standing fleet to run the command, with --nodes, --label or --all; \
                 to record on this machine instead, drop --ticket and unset FLEETPROF_TICKET",
            ),
            (
                !has_nodes && self.selection.chooses_nodes(),
                "a selection needs a fleet; give --ticket FILE, set FLEETPROF_TICKET, or use --ssh or --local-nodes N",
            ),
            (
                is_standing && self.detach && self.result_dir.is_some(),
                "a detached recording stays on its coordinator; drop -o, and later run `fleetprof fetch ID -o DIR`",
            ),
            (
                self.duration.is_some_and(outlasts),
                "a --window goes past the end of --duration; drop --duration, and the last window ends the recording",
            ),
        ];
        faults.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, message)| Err(message))
    }
}
