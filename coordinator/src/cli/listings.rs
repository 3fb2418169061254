//! `list` and `nodes`.

use std::path::Path;

use anyhow::Result;
use fleetprof_results::render::{abridged, by_message, duration};
use fleetprof_shared::problem::Problem;

use super::args::{Listing, NodesArgs, NodesCommand};
use super::output::{Row, clock_bound, emit, local_time, render, say};
use crate::api::{Listed, NodeInfo, Request};
use crate::client::{Client, ask};
use crate::local::nearby::Entry;
use crate::server::listed;

const LONGEST_COMMAND: usize = 50;

pub async fn standing_recordings(ticket: &Path) -> Result<Vec<Listed>> {
    ask(ticket, Request::List).await
}

pub fn local_recordings() -> Result<Vec<Listed>> {
    Ok(Entry::all()?
        .iter()
        .filter_map(|entry| Some(listed(&entry.result(), entry.manifest()?)))
        .collect())
}

pub async fn list(args: Listing) -> Result<()> {
    let recordings = match args.ticket.or_from_environment() {
        Some(ticket) => standing_recordings(&ticket).await?,
        None => local_recordings()?,
    };
    emit(&render(&recordings, args.format)?)?;
    let failures =
        recordings.iter().filter_map(|it| Some((&*it.recording, it.publish_error.clone()?)));
    by_message(failures).iter().for_each(|line| say(format!("warning: not published: {line}")));
    Ok(())
}

impl Row for Listed {
    const CSV_COLUMNS: &[&str] = &[
        "recording",
        "state",
        "nodes",
        "start_ns",
        "end_ns",
        "command",
        "error",
        "result",
        "schedule",
        "snapshot_of",
        "publish_state",
        "publish_url",
        "publish_error",
    ];
    const HEADINGS: &[&str] = &["recording", "state", ">nodes", "start", ">length", "command"];

    fn cells(&self) -> Vec<Option<String>> {
        let mut command: String = self.command.chars().take(LONGEST_COMMAND).collect();
        command.extend((command.len() < self.command.len()).then_some('…'));
        vec![
            Some(self.recording.clone()),
            Some(self.state.to_string()),
            Some(self.nodes.to_string()),
            self.start_ns.map(local_time),
            self.start_ns.zip(self.end_ns).map(|(start, end)| duration((end - start).max(0))),
            Some(command),
        ]
    }
}

pub async fn nodes(args: NodesArgs) -> Result<()> {
    let ticket = args.listing.ticket.or_from_environment().ok_or_else(|| {
        Problem::usage(
            "`nodes` asks a standing coordinator; give --ticket FILE or set FLEETPROF_TICKET \
             (`fleetprof status` shows the nodes of a recording here)",
        )
    })?;
    match args.command {
        Some(NodesCommand::Forget { name }) => {
            ask::<()>(&ticket, Request::Forget(name.clone())).await?;
            say(format!("The name {name} is free."));
            Ok(())
        }
        Some(NodesCommand::Revoke { name }) => {
            ask::<()>(&ticket, Request::Revoke(name.clone())).await?;
            say(format!(
                "{name} is revoked. If it has the agents' ticket, it can still join as a new node until \
                 you run `fleetprof ticket rotate agent`."
            ));
            Ok(())
        }
        None => {
            let (request, client) =
                (Request::Nodes(args.selection.to_selection()?), Client::open(&ticket).await?);
            let answers = tokio::try_join!(client.call(request), client.call(Request::Revoked));
            client.close().await;
            let (nodes, revoked): (Vec<NodeInfo>, Vec<String>) = answers?;
            emit(&render(&nodes, args.listing.format)?)?;
            if !revoked.is_empty() {
                say(format!("note: revoked: {}", abridged(&revoked, 20)));
            }
            Ok(())
        }
    }
}

impl Row for NodeInfo {
    const CSV_COLUMNS: &[&str] = &[
        "node",
        "online",
        "labels",
        "allows_launch",
        "host",
        "cpus",
        "cpu_model",
        "kernel",
        "clock_offset_ns",
        "clock_error_ns",
    ];
    const HEADINGS: &[&str] =
        &["node", "online", "launch", ">cpus", ">clock offset", ">bound", "labels"];

    fn cells(&self) -> Vec<Option<String>> {
        let yes_or_no = |flag| Some(if flag { "yes" } else { "no" }.to_owned());
        let labels: Vec<_> =
            self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        vec![
            Some(self.node.to_string()),
            yes_or_no(self.online),
            yes_or_no(self.allows_launch),
            Some(self.cpus.to_string()),
            self.clock_offset_ns.map(duration),
            clock_bound(self.clock_error_ns),
            (!labels.is_empty()).then(|| labels.join(" ")),
        ]
    }
}
