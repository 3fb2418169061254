//! `serve`'s options, from its flags and its configuration file.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use fleetprof_shared::config::ConfigFile;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::Role;

use super::ticket::role;
use super::units;
use crate::server::publishing::{self, Destination};
use crate::server::standing::Settings;

const KEYS: &[&str] = &[
    "state",
    "listen",
    "advertise",
    "metrics",
    "forget-after",
    "max-nodes",
    "agent-ticket",
    "publish",
    "instance-credentials",
];

#[derive(Args)]
pub struct ServeArgs {
    /// A TOML file whose keys are named after these flags; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to keep keys, tickets and results; required, here or in --config
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// The UDP address to listen on, such as 0.0.0.0:7411; required, here or in --config
    #[arg(long, value_name = "ADDR", value_parser = units::listen_address)]
    listen: Option<SocketAddr>,
    /// HOST or HOST:PORT at which others reach this machine, for the tickets; repeatable [default:
    /// the --listen address, or for a wildcard the host name]
    #[arg(long, value_name = "ADDR", value_parser = units::advertised_address)]
    advertise: Vec<(String, Option<u16>)>,
    /// Serve /healthz and /metrics to anyone, over HTTP on this TCP address [default: off]
    #[arg(long, value_name = "ADDR", value_parser = units::listen_address)]
    metrics: Option<SocketAddr>,
    /// Forget a node that has been away this long, which frees its name [default: never]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    forget_after: Option<Duration>,
    /// Refuse new nodes once there are so many [default: 20000]
    #[arg(long, value_name = "N", value_parser = node_count)]
    max_nodes: Option<usize>,
    /// Also write the agents' ticket here, such as in a volume that they share
    #[arg(long, value_name = "FILE")]
    agent_ticket: Option<PathBuf>,
    /// Upload each finished result to s3://BUCKET/PREFIX, with credentials from the AWS_ variables;
    /// needs a build with the s3 feature
    // Left as text, since clap would repeat a bad one, with any key that is in it.
    #[arg(long, value_name = "URL")]
    publish: Option<String>,
    /// Let --publish ask this machine's metadata service for credentials, if it is given none
    #[arg(long)]
    instance_credentials: bool,
    // An agent learns of a restart at its next keep-alive, and dials within a second of that. The
    // tests allow longer, so that a busy machine cannot decide their outcome.
    #[arg(long, hide = true, default_value = "6s", value_parser = units::duration)]
    reconnect_grace: Duration,
    /// Print the ticket that an earlier or running `serve` wrote, and exit
    #[arg(long, value_name = "ROLE", value_parser = role())]
    print_ticket: Option<Role>,
}

fn node_count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| "write a whole number above 0".into())
}

pub enum Task {
    Serve(Box<Settings>),
    PrintTicket { state: PathBuf, role: Role },
}

impl ServeArgs {
    /// The whole file is checked, even where a flag overrides it.
    pub fn into_task(self) -> Result<Task, Problem> {
        let file = ConfigFile::read(self.config.as_deref(), KEYS)?;
        let listen = self.listen.or(file.value("listen", units::listen_address)?);
        let advertise = file.list("advertise", units::advertised_address)?;
        let metrics = self.metrics.or(file.value("metrics", units::listen_address)?);
        let forget_after =
            self.forget_after.or(file.value("forget-after", units::positive_duration)?);
        let max_nodes = self.max_nodes.or(file.value("max-nodes", node_count)?);
        let agent_ticket = self.agent_ticket.or(file.path("agent-ticket")?);
        let publish = publish_settings(self.publish, self.instance_credentials, &file)?;
        let state = self.state.or(file.path("state")?);
        let state = state.ok_or_else(|| file.missing("state", "DIR"))?;
        Ok(match self.print_ticket {
            Some(role) => Task::PrintTicket { state, role },
            None => Task::Serve(Box::new(Settings {
                state,
                listen: listen.ok_or_else(|| file.missing("listen", "ADDR"))?,
                advertise: if self.advertise.is_empty() { advertise } else { self.advertise },
                metrics,
                forget_after,
                max_nodes,
                reconnect_grace: self.reconnect_grace,
                agent_ticket,
                publish,
            })),
        })
    }
}

fn publish_settings(
    url: Option<String>,
    instance_credentials: bool,
    file: &ConfigFile,
) -> Result<Option<publishing::Settings>, Problem> {
    let parse = |name: &str, url: &str| {
        Destination::parse(url).map_err(|fix| Problem::usage(format!("bad {name}: {fix}")))
    };
    // The file's own message has the line's number, but also its text.
    let in_file = match file.value("publish", |url| Ok(url.to_owned()))? {
        Some(url) if Destination::may_hold_secret(&url) => {
            Some(parse("publish in --config", &url)?)
        }
        _ => file.value("publish", Destination::parse)?,
    };
    let destination = url.map(|url| parse("--publish", &url)).transpose()?.or(in_file);
    let instance_credentials =
        file.switch("instance-credentials")?.unwrap_or(false) || instance_credentials;
    Ok(destination.map(|destination| publishing::Settings { destination, instance_credentials }))
}
