//! The limits that a decoded batch must keep to.

use anyhow::{Result, ensure};

use super::{Batch, Module, Sample};
use crate::limits::NAME_BYTES;
use crate::time::NodeTime;

/// An agent gives twenty in all.
const MOST_WARNINGS: usize = 1000;

impl Batch {
    pub(super) fn check_limits(&self) -> Result<()> {
        ensure!(
            self.names().all(|name| name.len() <= NAME_BYTES),
            "a batch has a name that is over the limit of {} KiB",
            NAME_BYTES >> 10
        );
        ensure!(self.account.warnings.len() <= MOST_WARNINGS, "a batch has too many warnings");
        Ok(())
    }

    /// About how much memory it takes, in samples.
    pub fn rows(&self) -> usize {
        let texts = self.names().map(|name| 1 + name.len() / size_of::<Sample>()).sum::<usize>();
        let of_markers = self.markers.regions.len() + self.markers.buckets.len();
        let of_readings = self.readings.len() + self.occupancies.len();
        let of_dictionaries = self.stacks.len() + self.frames.len() + self.threads.len();
        size_of::<Self>() / size_of::<Sample>()
            + texts
            + self.samples.len()
            + of_dictionaries
            + of_markers
            + of_readings
    }

    /// For whoever is to compute with them.
    pub fn check_times(&self) -> Result<()> {
        let (account, gating) = (&self.account, &self.markers.gating);
        let spans = (account.covered.iter().chain(&self.throttled))
            .chain(gating.standby.iter().chain(&gating.resumed_in_standby))
            .chain(account.counted_cpu.iter().map(|(span, _)| span))
            .chain(self.readings.iter().map(|it| &it.span))
            .chain(self.occupancies.iter().map(|it| &it.span))
            .chain(self.markers.regions.iter().map(|it| &it.span));
        let mut times = (spans.flat_map(|span| [span.start, span.end]))
            .chain(self.samples.iter().map(|it| it.time))
            .chain(self.arrivals.iter().map(|it| it.at))
            .chain(self.vacated_at.into_iter().chain([account.until]));
        ensure!(times.all(NodeTime::is_possible), "a batch has an impossible time");
        Ok(())
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        let of_threads =
            self.threads.iter().flat_map(|it| [&it.process, &it.name, &it.container, &it.pod]);
        let of_labels =
            self.markers.labels.iter().flat_map(|it| it.domain.iter().chain([&it.name]));
        let of_processes = self.occupancies.iter().filter_map(|it| it.process.as_ref()?.1.as_ref());
        (self.events.iter().chain(&self.account.warnings))
            .chain(self.modules.iter().flat_map(Module::names))
            .chain(self.late_names.iter().map(|late| &late.name))
            .chain(of_threads.flatten())
            .chain(of_labels)
            .chain(of_processes)
    }
}

impl Module {
    fn names(&self) -> Vec<&String> {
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
        }
    }
}
