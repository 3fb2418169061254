//! Log lines on stderr. The latest are also kept, for a bug report.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Mutex;

use tracing::Level;

use crate::threads::lock;

const KEPT_LINES: usize = 200;
const KEPT_LINE_BYTES: usize = 1000;

static LATEST: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

/// It is given one whole line at a time.
struct KeepingStderr;

impl Write for KeepingStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let kept = String::from_utf8_lossy(&line[..line.len().min(KEPT_LINE_BYTES)]);
        let mut latest = lock(&LATEST);
        if latest.len() == KEPT_LINES {
            latest.pop_front();
        }
        latest.push_back(kept.trim_end().to_owned());
        drop(latest);
        io::stderr().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `FLEETPROF_LOG` (error, warn, info, debug or trace) overrides the default level.
pub fn init(default: Level) {
    let chosen = std::env::var("FLEETPROF_LOG").ok().and_then(|level| level.parse().ok());
    let level = chosen.unwrap_or(default);
    let lines = tracing_subscriber::fmt()
        .with_writer(|| KeepingStderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    // Where there are only warnings, a person is reading them as they come.
    if level <= Level::WARN { lines.without_time().init() } else { lines.init() }
}

pub fn latest_lines() -> Vec<String> {
    lock(&LATEST).iter().cloned().collect()
}
