//! What `record` profiles.

use std::ffi::OsString;

use clap::builder::{NonEmptyStringValueParser, OsStringValueParser, TypedValueParser};
use clap::{Args, value_parser};
use fleetprof_shared::plan::{Attach, OsText, Target};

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
    /// Everything on each node
    #[arg(long)]
    system_wide: bool,
    /// Leave out child processes, though not threads
    #[arg(long, conflicts_with_all = ["cgroup", "container", "system_wide"])]
    pub no_follow_children: bool,
}

fn process_name(name: OsString) -> Result<OsString, &'static str> {
    match name.is_empty() || name.as_encoded_bytes().contains(&b'/') {
        true => Err("give the executable's name alone, without its folder"),
        false => Ok(name),
    }
}

impl TargetArgs {
    /// `folder` is where a command should run.
    pub fn to_target(&self, folder: Option<OsText>) -> Result<Target, String> {
        let texts = |words: &[OsString]| words.iter().cloned().map(OsText).collect();
        let attached = [
            (!self.pid.is_empty()).then(|| Attach::Pids(self.pid.clone())),
            (!self.process.is_empty()).then(|| Attach::Processes(texts(&self.process))),
            self.cgroup.clone().map(|path| Attach::Cgroup(OsText(path.into()))),
            self.container.clone().map(Attach::Container),
            self.system_wide.then_some(Attach::SystemWide),
        ];
        let launched = (!self.command.is_empty())
            .then(|| Target::Launch { command: texts(&self.command), folder });
        let mut targets = attached.into_iter().flatten().map(Target::Attach).chain(launched);
        match (targets.next(), targets.next()) {
            (Some(target), None) => Ok(target),
            (Some(first), Some(second)) if second.is_launch() => Err(format!(
                "{} and the command {:?} are two targets; give one. To limit the time use --duration, and \
                 to give several pids use commas",
                first.words()[0],
                second.words()[0]
            )),
            (Some(first), Some(second)) => Err(format!(
                "{} and {} are two targets; give one",
                first.words()[0],
                second.words()[0]
            )),
            (None, _) => Err(
                "there is nothing to profile; give a command, as in `fleetprof record -- ./app`, \
                              or --pid, --process, --cgroup, --container or --system-wide"
                    .into(),
            ),
        }
    }
}
