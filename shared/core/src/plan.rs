//! What the user asked for. Plans are stored as JSON, so a new field needs a default.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::Duration;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::collection::{Collection, Collector};
use crate::ids::RecordingId;
use crate::secrets::masked;
use crate::time::{FleetTime, Span, in_nanos, push_merged};
use crate::timeline::{SamplingState, Timeline, TimelineEdit};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub target: Target,
    pub sampling: SamplingOptions,
    #[serde(default)]
    pub collection: Collection,
    pub timing: Timing,
    /// End launched commands that outlive the recording.
    pub kill: bool,
    pub require_all: bool,
    #[serde(rename = "grace_ns", with = "in_nanos")]
    pub grace: Duration,
    #[serde(default)]
    pub output: OutputOptions,
    #[serde(default)]
    pub limits: NodeLimits,
}

impl Plan {
    /// A stack dump, which watches `target` for `duration`.
    pub fn stack_dump(target: Attach, duration: Duration) -> Self {
        Self {
            target: Target::Attach(target),
            sampling: SamplingOptions::default(),
            collection: Collection { collectors: vec![Collector::Stacks], ..Collection::default() },
            timing: Timing { duration: Some(duration), ..Timing::default() },
            kill: false,
            require_all: false,
            // A node that is gone is a finding, and not worth waiting for.
            grace: Duration::ZERO,
            output: OutputOptions::default(),
            limits: NodeLimits::default(),
        }
    }
}

/// Resource limits that apply to each node separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeLimits {
    /// The total compressed size of the node's batches.
    pub data_bytes: u64,
    pub on_limit: OnLimit,
    /// The agent's CPU budget, in thousandths of one CPU.
    pub cpu_budget: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnLimit {
    #[default]
    Thin,
    Stop,
}

impl Default for NodeLimits {
    fn default() -> Self {
        Self { data_bytes: 1_000_000_000, on_limit: OnLimit::default(), cpu_budget: None }
    }
}

/// How the raw log is finalized, and whether it is kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputOptions {
    /// Folders on the coordinator's machine that may hold debug files.
    pub search_dirs: Vec<OsText>,
    pub no_finalize: bool,
    pub discard_raw: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Launch {
        command: Vec<OsText>,
        /// Where the command runs, on the nodes that have this folder.
        folder: Option<OsText>,
    },
    /// Processes that already run, or that others start. They are never stopped or signalled.
    Attach(Attach),
    /// The ranks that a launcher starts under `fleetprof exec`. The launcher itself is not profiled.
    Job { launcher: Vec<OsText> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attach {
    Pids(Vec<i32>),
    /// Every process with one of these names.
    Processes(Vec<OsText>),
    Cgroup(OsText),
    /// A Docker container's name or ID.
    Container(String),
    SystemWide,
    /// Kubernetes pods, as `NAMESPACE/GLOB`.
    Pod(String),
    SlurmJob(u32),
    /// The processes of a running recording. Only a stack dump has this target.
    Recording(RecordingId),
}

impl Target {
    pub fn is_launch(&self) -> bool {
        matches!(self, Self::Launch { .. })
    }

    pub fn is_job(&self) -> bool {
        matches!(self, Self::Job { .. })
    }

    /// Whether the recording has a command, whose exit status becomes its own.
    pub fn has_command(&self) -> bool {
        self.is_launch() || self.is_job()
    }

    /// Whether each rank has windows of its own.
    pub fn has_ranks(&self) -> bool {
        matches!(self, Self::Job { .. } | Self::Attach(Attach::SlurmJob(_)))
    }

    /// The target with secrets masked in its command. It may be stored or shown, but never run.
    pub fn masked(&self) -> Self {
        let mut target = self.clone();
        if let Self::Launch { command, .. } | Self::Job { launcher: command } = &mut target {
            let words = masked(&Vec::from_iter(command.iter().map(|word| word.0.as_bytes())));
            *command = words.into_iter().map(|word| OsText(OsString::from_vec(word))).collect();
        }
        target
    }

    /// The target as the arguments of `fleetprof record`.
    pub fn to_args(&self) -> Vec<String> {
        let text = |text: &OsText| text.0.to_string_lossy().into_owned();
        let attach = match self {
            Self::Launch { command, .. } | Self::Job { launcher: command } => {
                return command.iter().map(text).collect();
            }
            Self::Attach(attach) => attach,
        };
        let (option, values) = match attach {
            Attach::SystemWide => return vec!["--system-wide".into()],
            Attach::Recording(id) => return vec![id.to_string()],
            Attach::Pids(pids) => ("--pid", pids.iter().map(i32::to_string).collect()),
            Attach::Processes(names) => ("--process", names.iter().map(text).collect()),
            Attach::Cgroup(path) => ("--cgroup", vec![text(path)]),
            Attach::Container(name) => ("--container", vec![name.clone()]),
            Attach::Pod(pattern) => ("--pod", vec![pattern.clone()]),
            Attach::SlurmJob(id) => ("--slurm-job", vec![id.to_string()]),
        };
        values.into_iter().flat_map(|value| [option.to_owned(), value]).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingOptions {
    pub frequency_hz: u32,
    pub stack_bytes: u32,
    pub stacks: StackMode,
    /// Leave out the target's child processes, though not its threads.
    pub no_follow_children: bool,
    /// Ignore the target's ITT calls.
    pub no_markers: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StackMode {
    #[default]
    Dwarf,
    Fp,
    None,
}

impl StackMode {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// When something should happen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    #[default]
    Now,
    #[serde(rename = "at_ns")]
    At(FleetTime),
    #[serde(rename = "in_ns", with = "in_nanos")]
    In(Duration),
}

impl When {
    pub fn resolve(self, now: FleetTime) -> FleetTime {
        match self {
            Self::Now => now,
            Self::At(time) => time,
            Self::In(delay) => now + delay,
        }
    }
}

/// The timeline before its start is fixed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub start: When,
    pub start_paused: bool,
    #[serde(rename = "resume_after_ns", with = "in_nanos::optional")]
    pub resume_after: Option<Duration>,
    #[serde(rename = "duration_ns", with = "in_nanos::optional")]
    pub duration: Option<Duration>,
    pub windows: Vec<Window>,
    /// Nodes retain only this much recent data, and send it only for a snapshot or at the end.
    #[serde(default, rename = "keep_last_ns", with = "in_nanos::optional")]
    pub keep_last: Option<Duration>,
}

/// A window to sample, as offsets from the recording's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window {
    #[serde(rename = "from_ns", with = "in_nanos")]
    pub from: Duration,
    /// `None` if the window is open-ended.
    #[serde(rename = "to_ns", with = "in_nanos::optional")]
    pub to: Option<Duration>,
}

impl Timing {
    /// The timeline's start or, under `--keep-last`, the start of the retained data.
    pub fn result_start(&self, timeline: &Timeline) -> FleetTime {
        let horizon = timeline.end().zip(self.keep_last).map(|(end, keep)| end - keep);
        horizon.unwrap_or_default().max(timeline.start())
    }

    pub fn resolve(&self, start: FleetTime) -> Timeline {
        let idle = if self.start_paused { SamplingState::Standby } else { SamplingState::Off };
        let waits = self.start_paused || self.resume_after.is_some() || !self.windows.is_empty();
        let mut timeline = Timeline::new(start, if waits { idle } else { SamplingState::On });
        if let Some(delay) = self.resume_after {
            timeline.apply(TimelineEdit::Switch(start + delay, SamplingState::On));
        }

        let mut windows = Vec::new();
        for &Window { from, to } in self.windows.iter().sorted() {
            let end = to.map_or(FleetTime::NEVER, |to| start + to);
            push_merged(&mut windows, Span::new(start + from, end));
        }
        for window in &windows {
            timeline.apply(TimelineEdit::Switch(window.start, SamplingState::On));
            if window.end < FleetTime::NEVER {
                timeline.apply(TimelineEdit::Switch(window.end, idle));
            }
        }

        let end = match self.duration {
            Some(duration) => Some(start + self.resume_after.unwrap_or_default() + duration),
            None => windows.last().map(|last| last.end).filter(|end| *end < FleetTime::NEVER),
        };
        if let Some(end) = end {
            timeline.apply(TimelineEdit::End(end));
        }
        timeline
    }
}

/// An argument or path, byte for byte. In JSON it is a string unless it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsText(pub OsString);

impl AsRef<OsStr> for OsText {
    fn as_ref(&self) -> &OsStr {
        &self.0
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Some(text) if serializer.is_human_readable() => text.serialize(serializer),
            _ => self.0.as_bytes().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Readable {
            Text(String),
            Bytes(Vec<u8>),
        }
        if !deserializer.is_human_readable() {
            return Ok(Self(OsString::from_vec(Vec::deserialize(deserializer)?)));
        }
        Ok(Self(match Readable::deserialize(deserializer)? {
            Readable::Text(text) => text.into(),
            Readable::Bytes(bytes) => OsString::from_vec(bytes),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// The windows and the end, in whole seconds from the start.
    fn resolved(timing: Timing) -> (Vec<(i64, i64)>, Option<i64>) {
        let timeline = timing.resolve(FleetTime(0));
        let whole = |time: FleetTime| time.0 / 1_000_000_000;
        let windows = timeline
            .windows()
            .iter()
            .map(|window| (whole(window.start), whole(window.end)))
            .collect();
        (windows, timeline.end().map(whole))
    }

    #[test]
    fn the_duration_counts_from_the_resume() {
        let timing = Timing {
            resume_after: Some(seconds(5)),
            duration: Some(seconds(2)),
            ..Timing::default()
        };
        assert_eq!(resolved(timing), (vec![(5, 7)], Some(7)));
    }

    #[test]
    fn a_paused_start_has_no_window_until_resumed() {
        let timing = Timing { start_paused: true, duration: Some(seconds(2)), ..Timing::default() };
        assert_eq!(timing.resolve(FleetTime(0)).state_at(FleetTime(1)), SamplingState::Standby);
        assert_eq!(resolved(timing), (vec![], Some(2)));
    }

    #[test]
    fn windows_are_sorted_and_merged_and_the_last_ends_the_recording() {
        let windows = [(10, 20), (1, 3), (2, 5)]
            .map(|(from, to)| Window { from: seconds(from), to: Some(seconds(to)) });
        let timing = Timing { windows: windows.to_vec(), ..Timing::default() };
        assert_eq!(resolved(timing), (vec![(1, 5), (10, 20)], Some(20)));
    }

    #[test]
    fn arguments_survive_both_encodings_byte_for_byte() {
        let arguments = vec![OsText("$(x) é".into()), OsText(OsString::from_vec(vec![b'a', 0xff]))];
        let json = serde_json::to_string(&arguments).unwrap();
        assert_eq!(json, r#"["$(x) é",[97,255]]"#);
        assert_eq!(serde_json::from_str::<Vec<OsText>>(&json).unwrap(), arguments);
        let bytes = crate::wire::encode(&arguments);
        assert_eq!(crate::wire::decode::<Vec<OsText>>(&bytes).unwrap(), arguments);
    }
}
