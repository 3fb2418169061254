//! Size and range checks on a decoded batch, which may come from a faulty agent.

use anyhow::{Result, ensure};

use super::{Batch, MetricReading, Module, Sample, ThreadState};
use crate::limits::MAX_NAME_BYTES;
use crate::time::NodeTime;

/// Far above the 20 warnings that an agent sends in a whole recording.
const MAX_WARNINGS: usize = 1000;

impl Batch {
    pub(super) fn check_limits(&self) -> Result<()> {
        ensure!(
            self.strings().all(|name| name.len() <= MAX_NAME_BYTES),
            "a batch has a name that is over the limit of {} KiB",
            MAX_NAME_BYTES >> 10
        );
        ensure!(self.stats.warnings.len() <= MAX_WARNINGS, "a batch has too many warnings");
        Ok(())
    }

    /// The batch's approximate size in memory, in units of one [`Sample`].
    pub fn size_in_samples(&self) -> usize {
        let texts = self.strings().map(|name| 1 + name.len() / size_of::<Sample>()).sum::<usize>();
        let marker_rows = self.markers.regions.len() + self.markers.buckets.len();
        let reading_rows = self.readings.len()
            + self.concurrency.len()
            + self.metrics.len()
            + self.thread_states.len();
        let dictionary_rows = self.stacks.len() + self.frames.len() + self.threads.len();
        let rows = self.samples.len() + dictionary_rows + marker_rows + reading_rows;
        size_of::<Self>() / size_of::<Sample>() + texts + rows
    }

    /// Checks that all times are in range, so that arithmetic on them cannot overflow.
    pub fn check_times(&self) -> Result<()> {
        let (stats, pauses) = (&self.stats, &self.markers.pauses);
        let spans = (stats.covered.iter().chain(&self.throttled).chain(&self.target.absences))
            .chain(pauses.standby.iter().chain(&pauses.resumed_in_standby))
            .chain(stats.counted_cpu.iter().map(|(span, _)| span))
            .chain(self.readings.iter().map(|reading| &reading.span))
            .chain(self.concurrency.iter().map(|histogram| &histogram.span))
            .chain(self.metrics.iter().map(|reading| &reading.span))
            .chain(self.thread_states.iter().map(|thread| &thread.span))
            .chain(self.markers.regions.iter().map(|region| &region.span));
        let mut times = (spans.flat_map(|span| [span.start, span.end]))
            .chain(self.samples.iter().map(|sample| sample.time))
            .chain(self.arrivals.iter().map(|arrival| arrival.at))
            .chain(self.target.rank_starts.iter().map(|start| start.at))
            .chain(self.last_rank_exit.into_iter().chain([stats.until]));
        ensure!(times.all(NodeTime::is_plausible), "a batch has an impossible time");
        Ok(())
    }

    fn strings(&self) -> impl Iterator<Item = &String> {
        let threads = self.threads.iter();
        let thread_names =
            threads.flat_map(|row| [&row.process, &row.name, &row.container, &row.pod]);
        let label_names =
            self.markers.labels.iter().flat_map(|label| label.domain.iter().chain([&label.name]));
        let process_names =
            self.concurrency.iter().filter_map(|histogram| histogram.process.as_ref()?.1.as_ref());
        let late_sources = self.late_symbols.iter().filter_map(|late| late.source.as_ref());
        (self.events.iter().chain(&self.stats.warnings))
            .chain(self.modules.iter().flat_map(Module::strings))
            .chain(self.late_symbols.iter().map(|late| &late.name))
            .chain(late_sources.flat_map(|(function, _)| function.strings()))
            .chain(thread_names.flatten())
            .chain(label_names)
            .chain(process_names)
            .chain(self.metrics.iter().flat_map(MetricReading::strings))
            .chain(self.thread_states.iter().flat_map(ThreadState::strings))
    }
}

impl Module {
    fn strings(&self) -> Vec<&String> {
        match self {
            Self::Binary(binary) => {
                let link = binary.identity.debug_link.as_ref().map(|link| &link.file_name);
                let stated =
                    [binary.identity.build_id.as_ref(), link, binary.content.as_ref().err()];
                let paths = binary.debug_files.iter().map(|(path, _)| path).chain([&binary.path]);
                paths.chain(&binary.warnings).chain(stated.into_iter().flatten()).collect()
            }
            Self::Opaque(name) => vec![name],
            Self::Function { module, name } => vec![module, name],
            Self::Generated(_) => Vec::new(),
            Self::Source(function) => function.strings().collect(),
        }
    }
}

impl super::SourceFunction {
    fn strings(&self) -> impl Iterator<Item = &String> {
        [&self.runtime, &self.module, &self.name].into_iter().chain(&self.file)
    }
}
