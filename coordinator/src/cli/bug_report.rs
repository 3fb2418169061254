//! `doctor --bug-report`: plain text, so that it can be read before it is sent.
//!
//! It never reads a key, and takes nothing from a ticket. Commands' arguments and output, labels'
//! values and the environment are left out, since any may hold a secret.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Error, Result};
use fleetprof_results::ResultFolder;
use fleetprof_results::render::printable;
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::diagnosis::Diagnosis;
use fleetprof_shared::problem::Problem;
use regex_lite::Regex;

use super::args::DoctorArgs;
use super::listings::{local_recordings, standing_recordings};
use super::output::say;
use crate::api::{Listed, Request};
use crate::client::ask;

const MOST_RECORDINGS: usize = 20;
const MOST_NODES: usize = 10;

/// What a secret looks like, and what takes its place.
const SECRETS: [(&str, &str); 3] = [
    ("[0-9a-fA-F]{64,}", "[removed]"),
    (r"://[^/\s]+@", "://[removed]@"),
    (r"(?i)((?:secret|token|password|credential|signature|key)[\w-]*=)[^\s&]+", "$1[removed]"),
];

pub struct BugReport {
    file: File,
    path: PathBuf,
}

impl BugReport {
    pub fn create(path: &Path) -> Result<Self, Problem> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = file.map_err(|error| {
            Problem::usage(format!(
                "cannot create {}: {error}; give --bug-report a new file",
                path.display()
            ))
        })?;
        Ok(Self { file, path: path.to_owned() })
    }

    /// Whatever cannot be had is replaced by the reason, since that may be the bug.
    pub async fn write(mut self, args: &DoctorArgs, checks: Result<String, &Error>) -> Result<()> {
        let features = [("features", if cfg!(feature = "s3") { "s3" } else { "none" }.into())];
        let mut sections = vec![
            ("This machine".to_owned(), Ok(describe(&Diagnosis::of_this_process(features)))),
            ("Checks".into(), checks.map_err(|error| anyhow::anyhow!("{error:#}"))),
            ("Recordings here".into(), local_recordings().map(|all| recordings(&all, true))),
        ];
        if let Some(ticket) = args.listing.ticket.or_from_environment() {
            let all = standing_recordings(&ticket).await;
            sections
                .push(("Recordings of the fleet".into(), all.map(|all| recordings(&all, false))));
            let asked =
                async { ask(&ticket, Request::Diagnose(args.selection.to_selection()?)).await };
            match asked.await as Result<Vec<(String, Diagnosis)>> {
                Ok(all) => {
                    sections.extend(all.into_iter().map(|(name, it)| (name, Ok(describe(&it)))))
                }
                Err(error) => sections.push(("Coordinator".into(), Err(error))),
            }
        }
        sections.extend(
            journal().map(|lines| ("The journal of fleetprof's units here".into(), Ok(lines))),
        );
        let section = |(heading, body): (String, Result<String>)| {
            format!(
                "== {heading}\n{}\n\n",
                body.unwrap_or_else(|error| format!("error: {error:#}")).trim_end()
            )
        };
        let text = scrubbed(&String::from_iter(sections.into_iter().map(section)));
        let shown = self.path.display();
        self.file.write_all(text.as_bytes()).with_context(|| format!("cannot write {shown}"))?;
        say(format!(
            "Wrote {shown}. It has host names, addresses and paths, so read it before you send it."
        ));
        Ok(())
    }
}

fn describe(Diagnosis { facts, log }: &Diagnosis) -> String {
    let facts = facts.iter().map(|(name, value)| format!("{name}: {value}\n"));
    facts.chain(log.iter().map(|line| format!("  {line}\n"))).collect()
}

fn recordings(all: &[Listed], are_here: bool) -> String {
    let describe = |it: &Listed| {
        let program = shlex::split(&it.command).and_then(|words| words.into_iter().next());
        let (program, error) =
            (program.unwrap_or_default(), it.error.as_deref().unwrap_or_default());
        let nodes = are_here.then(|| nodes_of(&it.result)).flatten().unwrap_or_default();
        format!("{} {}, nodes: {}, {program} {error}\n{nodes}", it.recording, it.state, it.nodes)
    };
    all[all.len().saturating_sub(MOST_RECORDINGS)..].iter().map(describe).collect()
}

fn nodes_of(result: &str) -> Option<String> {
    let describe =
        |NodeRow { node, status, reason, samples, lost_samples, warnings, .. }: NodeRow| {
            let notes =
                String::from_iter(reason.iter().chain(&warnings).map(|it| format!("    {it}\n")));
            format!("  {node}: {status}, {samples} samples, {lost_samples} lost\n{notes}")
        };
    let rows = ResultFolder::open(result.as_ref()).ok()?.rows().ok()?;
    Some(rows.into_iter().take(MOST_NODES).map(describe).collect())
}

/// It has the last words of an agent or coordinator that is no longer running.
fn journal() -> Option<String> {
    let options = ["--unit=fleetprof*", "--lines=200", "--no-pager", "--quiet"];
    let lines = Command::new("journalctl").args(options).output().ok()?.stdout;
    (!lines.is_empty()).then(|| String::from_utf8_lossy(&lines).into_owned())
}

fn scrubbed(text: &str) -> String {
    let text = String::from_iter(text.lines().map(|line| printable(line).into_owned() + "\n"));
    SECRETS.iter().fold(text, |text, (pattern, replacement)| {
        Regex::new(pattern)
            .expect("the patterns are valid")
            .replace_all(&text, *replacement)
            .into_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_looks_like_a_secret_is_removed_and_the_rest_stays() {
        let text =
            format!("a {} b s3://id:pw@bucket/x?X-Amz-Signature=abc&y=1 node=n1", "3f".repeat(32));
        assert_eq!(
            scrubbed(&text),
            "a [removed] b s3://[removed]@bucket/x?X-Amz-Signature=[removed]&y=1 node=n1\n"
        );
    }
}
