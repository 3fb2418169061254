//! Man pages and shell completions, of both binaries.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Command, CommandFactory, Subcommand, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;
use fleetprof_agent::AgentArgs;

use super::args::Cli;
use super::output;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Subcommand)]
pub enum ManualCommand {
    /// Print a shell's completion script
    Completions {
        /// The shell to write it for
        shell: Shell,
        /// The program to complete
        #[arg(long, value_enum, default_value_t = Program::Fleetprof)]
        program: Program,
    },
    /// Write a man page for every command into a folder
    Manuals {
        /// Where to write them, such as ~/.local/share/man/man1
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Program {
    Fleetprof,
    FleetprofAgent,
}

impl Program {
    fn command(self) -> Command {
        match self {
            Self::Fleetprof => Cli::command(),
            Self::FleetprofAgent => AgentArgs::augment_args(Command::new("fleetprof-agent"))
                .about("Join this machine to a standing fleetprof coordinator")
                .version(VERSION),
        }
    }
}

pub fn run(command: ManualCommand) -> Result<()> {
    match command {
        ManualCommand::Completions { shell, program } => {
            let (mut command, mut script) = (program.command(), Vec::new());
            let name = command.get_name().to_owned();
            clap_complete::generate(shell, &mut command, name, &mut script);
            output::emit(&String::from_utf8(script)?)
        }
        ManualCommand::Manuals { folder } => write_all_pages(&folder)
            .with_context(|| format!("cannot write man pages in {}", folder.display())),
    }
}

fn write_all_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    // The agent's own binary comes last, and takes the page that it shares with `fleetprof agent`.
    for program in [Program::Fleetprof, Program::FleetprofAgent] {
        let mut command = program.command().disable_help_subcommand(true);
        command.build();
        write_pages(&command, folder)?;
    }
    Ok(())
}

fn write_pages(command: &Command, folder: &Path) -> Result<()> {
    let page = Man::new(command.clone()).source(format!("fleetprof {VERSION}"));
    page.manual("fleetprof manual").generate_to(folder)?;
    let mut shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.try_for_each(|command| write_pages(command, folder))
}
