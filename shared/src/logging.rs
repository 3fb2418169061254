//! Log lines on stderr.

use tracing::Level;

/// `FLEETPROF_LOG` (error, warn, info, debug or trace) overrides the default level.
pub fn init(default: Level) {
    let chosen = std::env::var("FLEETPROF_LOG").ok().and_then(|level| level.parse().ok());
    let level = chosen.unwrap_or(default);
    let lines = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    // Where there are only warnings, a person is reading them as they come.
    if level <= Level::WARN { lines.without_time().init() } else { lines.init() }
}
