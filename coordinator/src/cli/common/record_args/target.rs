//! The options that say what a recording profiles.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, OsStringValueParser, TypedValueParser};
use clap::{Args, value_parser};
use fleetprof_core::plan::{Attach, OsText, Target};
use fleetprof_core::problem::Problem;

use crate::cli::common::usage;
use crate::fleet::slurm_allocation::SlurmAllocation;

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// What to run on each node. It sees FLEETPROF_NODE and FLEETPROF_NODE_INDEX
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    pub attach: AttachArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct AttachArgs {
    /// Attach to running processes, with their threads and children: 4242 or 4242,4243
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = value_parser!(i32).range(1..))]
    pid: Vec<i32>,
    /// Attach to every process with exactly this name, now or later; repeatable
    #[arg(long, value_name = "NAME", value_parser = OsStringValueParser::new().try_map(process_name))]
    process: Vec<OsString>,
    /// Everything in a cgroup: its folder, or its path as /proc/PID/cgroup gives it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Everything in a Docker container, by name or ID
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    container: Option<String>,
    /// Everything in the Kubernetes pods that match, now or later: 'prod/api-*'
    #[arg(long, value_name = "NAMESPACE/GLOB", value_parser = pod_pattern)]
    pod: Option<String>,
    /// Attach to a Slurm job that is running, through a standing fleet or else `srun --overlap`
    #[arg(long, value_name = "ID", value_parser = slurm_job)]
    pub slurm_job: Option<String>,
    /// Everything on each node
    #[arg(long)]
    system_wide: bool,
    /// Do not profile child processes; threads are still profiled
    #[arg(long, conflicts_with_all = ["cgroup", "container", "pod", "system_wide"])]
    pub no_follow_children: bool,
}

fn process_name(name: OsString) -> Result<OsString, &'static str> {
    let is_bare = !name.is_empty() && !name.as_encoded_bytes().contains(&b'/');
    is_bare.then_some(name).ok_or("give the executable's name alone, without its folder")
}

fn pod_pattern(text: &str) -> Result<String, String> {
    let (namespace, name) = text.split_once('/').unwrap_or_default();
    if namespace.is_empty() || name.is_empty() || name.contains('/') {
        return Err("write the namespace and the name, such as 'prod/api-*' or '*/api-*'".into());
    }
    glob::Pattern::new(text).map(|_| text.to_owned()).map_err(|error| error.msg.into())
}

fn slurm_job(text: &str) -> Result<String, &'static str> {
    let is_number = |part: &str| part.parse::<u32>().is_ok() && !part.starts_with('+');
    let hint =
        "give the job's number as squeue shows it, such as 4242, 4242_7 or 4242+1, without a step";
    text.splitn(2, ['_', '+']).all(is_number).then(|| text.to_owned()).ok_or(hint)
}

/// The numeric job ID. Only Slurm knows that of an array task or a heterogeneous job's component.
fn resolve_job_id(job: &str) -> Result<u32, Problem> {
    if let Ok(id) = job.parse() {
        return Ok(id);
    }
    SlurmAllocation::query(job)?.map(|allocation| allocation.id).ok_or_else(|| {
        usage!("there is no squeue here to look up {job}; give the number that `squeue --format=%A` shows for it")
    })
}

fn texts(words: &[OsString]) -> Vec<OsText> {
    words.iter().cloned().map(OsText).collect()
}

impl AttachArgs {
    /// Each target that is given. More than one is an error, which the caller words.
    pub fn to_targets(&self) -> Result<Vec<Attach>, Problem> {
        let attached = [
            (!self.pid.is_empty()).then(|| Attach::Pids(self.pid.clone())),
            (!self.process.is_empty()).then(|| Attach::Processes(texts(&self.process))),
            self.cgroup.clone().map(|path| Attach::Cgroup(OsText(path.into()))),
            self.container.clone().map(Attach::Container),
            self.pod.clone().map(Attach::Pod),
            self.slurm_job.as_deref().map(resolve_job_id).transpose()?.map(Attach::SlurmJob),
            self.system_wide.then_some(Attach::SystemWide),
        ];
        Ok(attached.into_iter().flatten().collect())
    }
}

impl TargetArgs {
    /// `folder` is the working folder of a launched command.
    pub fn to_target(&self, folder: Option<PathBuf>, is_job: bool) -> Result<Target, Problem> {
        let folder = folder.map(|folder| OsText(folder.into()));
        let launched = (!self.command.is_empty()).then(|| match is_job {
            true => Target::Job { launcher: texts(&self.command) },
            false => Target::Launch { command: texts(&self.command), folder },
        });
        let mut targets = self.attach.to_targets()?.into_iter().map(Target::Attach).chain(launched);
        Err(Problem::usage(match (targets.next(), targets.next()) {
            (Some(target), None) if target.is_job() == is_job => return Ok(target),
            (Some(first), Some(second)) if second.has_command() => format!(
                "{} and the command {:?} are two targets; give one. To limit the time use --duration, and \
                 to give several pids use commas",
                first.to_args()[0],
                second.to_args()[0]
            ),
            (Some(first), Some(second)) => {
                format!("{} and {} are two targets; give one", first.to_args()[0], second.to_args()[0])
            }
            _ if is_job => "--job needs a launcher, as in `fleetprof record --job -- mpirun -n 4 fleetprof \
                            exec ./app`; to attach to a job that is running, drop --job"
                .into(),
            _ => "there is nothing to profile; give a command, as in `fleetprof record -- ./app`, or \
                  --pid, --process, --cgroup, --container, --pod, --slurm-job or --system-wide"
                .into(),
        }))
    }
}
