//! Finds the members of a fleet that differ, and says where and when.
//! `docs/internals/compare.md` has the method.
//!
//! Members that covered the same time form a cohort. A first pass over the samples adds up each
//! member's totals, from which the cohort's baselines follow. If a detector then suspects a member, a
//! second pass reads that member's stacks and time series. All detectors share both passes.
//! `diagnosis/` gives each finding a cause, and `gains` predicts what fixing it would save. In a job
//! whose members wait for each other, `imbalances/` then looks for stragglers that take turns.
//!
//! To add a detector:
//!
//! 1. Implement [`Detector`] in a new module under `detectors/`, and list it in [`DETECTORS`].
//!    `blocked.rs` is the shortest example that uses both passes.
//! 2. Report lost time as an [`Outlier`] with an [`OutlierKind`] of your own. The verdict, the text,
//!    JSON, CSV, the page and `--check` then need no edit. [`Outlier::new`] makes one from totals, and
//!    `ExcessTime::to_outlier` adds a function, its callers, a time span and a [`Diagnosis`].
//! 3. If it needs a new quantity, add that to `MemberTotals`, `CohortBaselines` and `SeriesKey`, and
//!    count it in `OTHER_TESTS`.
//! 4. List the kind in `docs/guides/analyse.md`.
//! 5. Test it on the simulated fleets of `tests/fleet.rs`, which run every step but `check_fleet`.

mod baselines;
mod cause;
mod cohorts;
mod comparison;
mod detail;
mod detection;
mod detector;
mod detectors;
mod diagnosis;
mod differences;
mod doubts;
mod efficiency;
mod excess_time;
mod finding;
mod functions;
mod gains;
mod gaps;
mod glance;
pub mod hang;
mod imbalances;
mod majority;
mod merging;
mod notes;
mod options;
mod parts;
mod run;
pub(crate) mod sentences;
mod source;
mod stack_traits;
mod surroundings;
#[cfg(test)]
mod tests;
mod threads;
mod time_series;
mod time_split;
mod totals;
mod unsampled;
mod verdict;
pub mod waiting;

pub use cause::{Cause, Diagnosis};
pub use comparison::Comparison;
pub use detection::MemberTimes;
pub(crate) use detector::Detector;
pub(crate) use detectors::DETECTORS;
pub use efficiency::Efficiency;
pub use finding::{CounterOutlier, Imbalance, Outlier, OutlierKind};
pub use glance::Glance;
pub use options::ComparisonOptions;
pub use time_split::TimeSplit;
pub use verdict::VerdictStatus;
