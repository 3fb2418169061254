//! Runs the detectors on a profile, and puts together the verdict and the notes.

use anyhow::Result;
use fleetprof_results::Text;
use serde::Serialize;

use super::detection::MemberTimes;
use super::detector::Detector;
use super::detectors::DETECTORS;
use super::differences::{Difference, find_differences};
use super::efficiency::Efficiency;
use super::finding::{CounterOutlier, Imbalance, Outlier};
use super::functions::FunctionTable;
use super::gaps::inconclusive_reasons;
use super::hang::{HangStatus, StackReport};
use super::notes::comparison_notes;
use super::options::ComparisonOptions;
use super::run::CohortRunner;
use super::sentences::{imbalance_sentence, outlier_sentence};
use super::source::StoredSamples;
use super::surroundings::Surroundings;
use super::unsampled::WithUnsampled;
use super::verdict::{VerdictStatus, failures, verdict};
use crate::model::metrics::MetricSummary;
use crate::model::{MemberKind, Profile, Roster};

/// The result of `fleetprof compare`. Its serialized form is that command's JSON.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub recording: String,
    pub start_ns: i64,
    pub verdict: String,
    pub status: VerdictStatus,
    pub by: MemberKind,
    pub grouped_by: Option<String>,
    /// The members that a stuck job waits for.
    pub suspects: Vec<Text>,
    /// Worst first.
    pub outliers: Vec<Outlier>,
    pub counter_outliers: Vec<CounterOutlier>,
    pub imbalances: Vec<Imbalance>,
    pub efficiency: Option<Efficiency>,
    pub differences: Vec<Difference>,
    pub members: Vec<MemberTimes>,
    pub notes: Vec<String>,
    /// The minimum excess that could have been a finding.
    #[serde(rename = "least_ns")]
    pub min_excess_ns: i64,
    /// The score that a finding had to pass.
    #[serde(skip)]
    pub(crate) threshold: f64,
}

impl Comparison {
    pub fn new(profile: &Profile, options: &ComparisonOptions) -> Result<Self> {
        let roster = Roster::new(profile, options.by, &options.groups)?;
        Self::with_detectors(profile, &roster, options, DETECTORS)
    }

    pub(crate) fn with_detectors(
        profile: &Profile,
        roster: &Roster,
        options: &ComparisonOptions,
        detectors: &[&dyn Detector],
    ) -> Result<Self> {
        let (result, samples) = (profile.result(), &profile.samples);
        let functions =
            &FunctionTable::new(samples.stacks()?, &options.waiting, roster.hides_kernel);
        let mut all = Surroundings::read(profile, roster, functions)?;
        all.metrics = MetricSummary::read(profile)?;
        let (all, differences) = (&all, find_differences(samples, roster, &all)?);
        let stored =
            StoredSamples { samples, roster, threads: all.has_waits.then_some(&all.threads) };
        let source = WithUnsampled::from_profile(stored, profile, roster, functions)?;
        let runner = CohortRunner { source, all, differences: &differences, functions, detectors };
        let mut detection = runner.run(options)?;
        for detector in detectors {
            detection.add(detector.check_fleet(profile, roster, &detection)?);
        }
        let start_ns = result.recording()?.start_ns;
        for outlier in &mut detection.outliers {
            outlier.sentence = outlier_sentence(&[outlier], start_ns);
        }
        detection.imbalances.sort_by_key(|imbalance| -imbalance.excess_ns);
        for imbalance in &mut detection.imbalances {
            imbalance.sentence = imbalance_sentence(imbalance, roster.by);
        }
        let gaps = inconclusive_reasons(profile, roster, &detection)?;
        let hang = StackReport::if_relevant(profile)?;
        let (status, mut verdict) = match &hang {
            Some(hang) if hang.status == HangStatus::Stuck => {
                (VerdictStatus::Stuck, hang.verdict.clone())
            }
            // A stack dump is too brief for any finding.
            Some(hang) => (VerdictStatus::Inconclusive, hang.verdict.clone()),
            None => verdict(&detection, &gaps, roster.by, start_ns),
        };
        verdict.extend(failures(&roster.failed));
        Ok(Self {
            recording: result.manifest.recording.clone(),
            start_ns,
            verdict,
            status,
            by: roster.by,
            notes: comparison_notes(profile, roster, (all, &differences), &detection, options)?,
            grouped_by: roster.grouped_by.clone(),
            min_excess_ns: detection.min_excess_ns as i64,
            threshold: detection.threshold,
            suspects: hang.map(|hang| hang.suspects).unwrap_or_default(),
            outliers: detection.outliers,
            counter_outliers: detection.counter_outliers,
            imbalances: detection.imbalances,
            efficiency: detection.efficiency,
            differences,
            members: detection.members,
        })
    }
}
