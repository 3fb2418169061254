//! `doctor`.

use anyhow::{Result, ensure};
use fleetprof_results::render::{self, abridged, by_key, printable};
use fleetprof_shared::collection::{BASIC_CHECK, Checkup, Collection};
use fleetprof_shared::names::host_name;
use fleetprof_shared::problem::Problem;
use serde::Serialize;

use super::args::{DoctorArgs, Format};
use super::bug_report::BugReport;
use super::output::emit;
use crate::api::{NodeCheckup, Request};
use crate::client::ask;

#[derive(Serialize)]
struct Row<'a> {
    node: &'a str,
    #[serde(flatten)]
    checkup: &'a Checkup,
}

pub async fn run(args: DoctorArgs) -> Result<u8> {
    let named = args.events.to_collection()?;
    let report = args.bug_report.as_deref().map(BugReport::create).transpose()?;
    let examined = examine(&args, named).await;
    if let Some(report) = report {
        report.write(&args, examined.as_deref().map(to_text)).await?;
    }
    let nodes = examined?;
    let rows = Vec::from_iter(
        nodes.iter().flat_map(|(node, all)| all.iter().map(|checkup| Row { node, checkup })),
    );
    emit(&match args.listing.format {
        Format::Json => render::json(&rows)?,
        Format::Csv => render::csv(&["node", "check", "works", "detail", "fix"], &rows)?,
        Format::Table => to_text(&nodes),
    })?;
    let is_needed = |check: &str| check == BASIC_CHECK || check.starts_with("--");
    Ok(rows.iter().any(|row| !row.checkup.works && is_needed(&row.checkup.check)).into())
}

async fn examine(args: &DoctorArgs, named: Collection) -> Result<Vec<NodeCheckup>> {
    if let Some(ticket) = args.listing.ticket.or_from_environment() {
        return ask(&ticket, Request::Examine(args.selection.to_selection()?, named)).await;
    }
    ensure!(
        !args.selection.chooses_nodes(),
        Problem::usage("a selection needs a fleet; give --ticket FILE, or set FLEETPROF_TICKET")
    );
    Ok(vec![(host_name(), fleetprof_agent::examine(&named))])
}

/// Nodes that are alike share a table, and checks that one change would mend share its line.
fn to_text(nodes: &[NodeCheckup]) -> String {
    let alike = by_key(nodes.iter().map(|(node, checkups)| (checkups, node)));
    let block = |(checkups, nodes): &(&Vec<Checkup>, Vec<&String>)| {
        let cells = |it: &Checkup| {
            vec![it.check.clone(), if it.works { "yes" } else { "no" }.into(), it.detail.clone()]
        };
        let table = render::table(&["check", "works", "detail"], checkups.iter().map(cells));
        let fixes = by_key(checkups.iter().filter_map(|it| Some((it.fix.as_ref()?, &it.check))));
        let line = |(fix, checks): &(&String, Vec<&String>)| {
            format!("{}\n", printable(&format!("For {}: {fix}", abridged(checks, 9))))
        };
        let fixes: String = fixes.iter().map(line).collect();
        format!(
            "{}\n{table}{}{fixes}",
            printable(&abridged(nodes, 8)),
            if fixes.is_empty() { "" } else { "\n" }
        )
    };
    Vec::from_iter(alike.iter().map(block)).join("\n")
}
