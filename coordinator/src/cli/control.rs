//! `status`, `pause`, `resume`, `stop`, `cancel` and `mark`.

use anyhow::Result;
use fleetprof_results::manifest::State;
use fleetprof_results::render::{abridged, by_message, duration, grouped};
use fleetprof_shared::messages::ProcessInfo;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::When;
use fleetprof_shared::time::{nanos, wall_clock_ns};
use serde::Serialize;

use super::args::{ControlArgs, Format, StatusArgs};
use super::fetch::wait_until_over;
use super::locate::{Located, Place, locate};
use super::output::{Row, clock_bound, emit, local_time, render, say};
use super::progress::{Progress, describe_blockage};
use super::units;
use crate::api::{Control, NodeStatus, Overview, Receipt, Receipts, Request};
use crate::server::stored_statuses;

pub async fn status(args: StatusArgs) -> Result<()> {
    let Located { id, place } = locate(args.recording.as_deref(), &args.listing.ticket).await?;
    let (nodes, upcoming): (Vec<NodeStatus>, _) = match place {
        Place::Standing(client) | Place::Embedded(client, _) => {
            let overview = client.call::<Overview>(Request::Watch(id.clone(), None));
            let answers = tokio::try_join!(client.call(Request::Status(id.clone())), overview);
            client.close().await;
            let (nodes, overview) = answers?;
            overview.blockage.iter().for_each(|cause| say(describe_blockage(cause)));
            (nodes, overview.upcoming)
        }
        Place::Ended(result, manifest) => (stored_statuses(&result, &manifest)?, Vec::new()),
    };
    if let Some(first) = nodes.first().filter(|_| args.listing.format == Format::Table) {
        let upcoming: String =
            upcoming.iter().map(|(at, what)| format!("  {}\n", action_at(what, at.0))).collect();
        emit(&format!("Recording {id}: {}\n{upcoming}\n", first.recording_state))?;
    }
    emit(&render(&nodes, args.listing.format)?)?;
    let reasons = nodes.iter().filter_map(|node| Some((node.node.as_str(), node.reason.clone()?)));
    by_message(reasons).iter().for_each(|line| say(format!("note: {line}")));
    Ok(())
}

impl Row for NodeStatus {
    const CSV_COLUMNS: &[&str] = &[
        "recording",
        "recording_state",
        "node",
        "state",
        "reason",
        "samples",
        "lost_samples",
        "clock_error_ns",
        "exit_code",
        "processes",
    ];
    const HEADINGS: &[&str] = &["node", "state", ">samples", ">lost", ">clock bound", "processes"];

    fn cells(&self) -> Vec<Option<String>> {
        let processes: Vec<_> = self
            .processes
            .iter()
            .map(|ProcessInfo { name, pid, rank, .. }| match rank {
                Some(rank) => format!("{name} ({pid}, rank {rank})"),
                None => format!("{name} ({pid})"),
            })
            .collect();
        let exited = self.exit_code.map(|code| format!("exited with {code}"));
        let command = exited.or(self.command_running.then(|| "the command is running".into()));
        vec![
            Some(self.node.clone()),
            Some(self.state.clone()),
            Some(grouped(self.samples)),
            Some(grouped(self.lost_samples)),
            clock_bound(self.clock_error_ns),
            (!processes.is_empty()).then(|| abridged(&processes, 4)).or(command),
        ]
    }
}

pub async fn act(control: Control, args: ControlArgs) -> Result<()> {
    let (listing, when) = (&args.target.listing, units::when(args.at, args.after));
    let Located { id, place } = locate(args.target.recording.as_deref(), &listing.ticket).await?;
    let (mut client, result) = match place {
        Place::Standing(client) => (client, None),
        Place::Embedded(client, result) => (client, Some(result)),
        Place::Ended(_, manifest) => {
            return show(
                &id,
                &control,
                Receipts::too_late(id.as_str(), manifest.state, &control)?,
                listing.format,
            );
        }
    };
    let work = async {
        let receipts = client.call(Request::Control(id.clone(), control.clone(), when)).await?;
        show(&id, &control, receipts, listing.format)?;
        // A script's next line can then read the result.
        if when == When::Now && matches!(control, Control::Stop | Control::Cancel) {
            say(
                match (
                    wait_until_over(&mut client, &id, Progress::new(true, false)).await?.state,
                    &result,
                ) {
                    (State::Finished, Some(result)) => format!("Result: {}", result.display()),
                    (State::Finished, None) => {
                        format!("The result is ready for `fleetprof fetch {id}`.")
                    }
                    _ => format!("Recording {id} was cancelled, and there is no result."),
                },
            );
        }
        Ok(())
    };
    let outcome = work.await;
    client.close().await;
    outcome
}

fn show(id: &RecordingId, control: &Control, receipts: Receipts, format: Format) -> Result<()> {
    let action = control.name();
    let time_ns = receipts.at.0;
    receipts.remark.iter().for_each(|remark| say(format!("note: {remark}")));
    let row = |(node, receipt)| {
        let (receipt, late_ns) = match receipt {
            Receipt::InTime => ("received", None),
            Receipt::Late(late) => ("late", Some(nanos(late))),
            Receipt::Pending => ("pending", None),
            Receipt::Offline => ("offline", None),
            Receipt::Idle => ("idle", None),
        };
        ReceiptRow { recording: id.clone(), node, action, time_ns, receipt, late_ns }
    };
    let rows: Vec<_> = receipts.nodes.into_iter().map(row).collect();
    if format == Format::Table {
        if rows.is_empty() {
            return Ok(());
        }
        emit(&format!("Recording {id}: {}\n\n", action_at(action, time_ns)))?;
    }
    emit(&render(&rows, format)?)
}

fn action_at(action: &str, time_ns: i64) -> String {
    let ahead = time_ns - wall_clock_ns();
    let delay =
        if ahead > 100_000_000 { format!(" (in {})", duration(ahead)) } else { String::new() };
    format!("{action} at {}{delay}", local_time(time_ns))
}

#[derive(Serialize)]
struct ReceiptRow {
    recording: RecordingId,
    node: NodeName,
    action: &'static str,
    time_ns: i64,
    receipt: &'static str,
    late_ns: Option<i64>,
}

impl Row for ReceiptRow {
    const CSV_COLUMNS: &[&str] = &["recording", "node", "action", "time_ns", "receipt", "late_ns"];
    const HEADINGS: &[&str] = &["node", "receipt"];

    fn cells(&self) -> Vec<Option<String>> {
        let detail = match (self.receipt, self.late_ns) {
            (_, Some(late)) => format!(" by {}", duration(late)),
            ("offline", _) => "; it will be told when it returns".into(),
            _ => String::new(),
        };
        vec![Some(self.node.to_string()), Some(format!("{}{detail}", self.receipt))]
    }
}
