//! What `record` profiles.

use std::ffi::OsString;

use clap::builder::{NonEmptyStringValueParser, OsStringValueParser, TypedValueParser};
use clap::{Args, value_parser};
use fleetprof_shared::plan::{Attach, OsText, Target};
use fleetprof_shared::problem::Problem;

use crate::placement::slurm::Allocation;

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// What to run on each node. It sees FLEETPROF_NODE and FLEETPROF_NODE_INDEX
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Attach to running processes, with their threads and children: 4242 or 4242,4243
    #[arg(short, long, value_name = "PID", value_delimiter = ',', value_parser = value_parser!(i32).range(1..))]
    pid: Vec<i32>,
    /// Attach to every process with this whole name, now or later; repeatable
    #[arg(long, value_name = "NAME", value_parser = OsStringValueParser::new().try_map(process_name))]
    process: Vec<OsString>,
    /// Everything in a cgroup: its folder, or its path as /proc/PID/cgroup gives it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<std::path::PathBuf>,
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
    /// Leave out child processes, though not threads
    #[arg(long, conflicts_with_all = ["cgroup", "container", "pod", "system_wide"])]
    pub no_follow_children: bool,
}

fn process_name(name: OsString) -> Result<OsString, &'static str> {
    match name.is_empty() || name.as_encoded_bytes().contains(&b'/') {
        true => Err("give the executable's name alone, without its folder"),
        false => Ok(name),
    }
}

fn pod_pattern(text: &str) -> Result<String, String> {
    let has_both = |(namespace, name): (&str, &str)| {
        !namespace.is_empty() && !name.is_empty() && !name.contains('/')
    };
    if !text.split_once('/').is_some_and(has_both) {
        return Err("write the namespace and the name, such as 'prod/api-*' or '*/api-*'".into());
    }
    glob::Pattern::new(text).map(|_| text.to_owned()).map_err(|error| error.msg.into())
}

fn slurm_job(text: &str) -> Result<String, &'static str> {
    let is_number = |part: &str| part.parse::<u32>().is_ok() && !part.starts_with('+');
    match text.splitn(2, '_').all(is_number) {
        true => Ok(text.to_owned()),
        false => {
            Err("give the job's number as squeue shows it, such as 4242 or 4242_7, without a step")
        }
    }
}

/// Only Slurm knows the number that the processes of an array's task carry.
fn own_number(job: &str) -> Result<u32, Problem> {
    job.parse().or_else(|_| {
        let allocation = Allocation::of(job)?.ok_or_else(|| {
            Problem::usage(format!(
                "there is no squeue here to look up {job}; give that task's SLURM_JOB_ID"
            ))
        });
        Ok(allocation?.id)
    })
}

impl TargetArgs {
    /// `folder` is where a command should run.
    pub fn to_target(&self, folder: Option<OsText>, is_job: bool) -> Result<Target, Problem> {
        let texts = |words: &[OsString]| words.iter().cloned().map(OsText).collect();
        let attached = [
            (!self.pid.is_empty()).then(|| Attach::Pids(self.pid.clone())),
            (!self.process.is_empty()).then(|| Attach::Processes(texts(&self.process))),
            self.cgroup.clone().map(|path| Attach::Cgroup(OsText(path.into()))),
            self.container.clone().map(Attach::Container),
            self.pod.clone().map(Attach::Pod),
            self.slurm_job.as_deref().map(own_number).transpose()?.map(Attach::SlurmJob),
            self.system_wide.then_some(Attach::SystemWide),
        ];
        let launched = (!self.command.is_empty()).then(|| match is_job {
            true => Target::Job { launcher: texts(&self.command) },
            false => Target::Launch { command: texts(&self.command), folder },
        });
        let mut targets = attached.into_iter().flatten().map(Target::Attach).chain(launched);
        Err(Problem::usage(match (targets.next(), targets.next()) {
            (Some(target), None) if target.is_job() == is_job => return Ok(target),
            (Some(first), Some(second)) if second.has_command() => format!(
                "{} and the command {:?} are two targets; give one. To limit the time use --duration, and \
                 to give several pids use commas",
                first.words()[0],
                second.words()[0]
            ),
            (Some(first), Some(second)) => {
                format!("{} and {} are two targets; give one", first.words()[0], second.words()[0])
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
