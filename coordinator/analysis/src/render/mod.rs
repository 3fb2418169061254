//! Analyses as text, JSON, CSV, HTML and other tools' formats.
//!
//! `report` is the whole report, `breakdown` one table or a diff, `comparison` the detectors'
//! findings, `view` the page, and `export` other tools' formats.

pub mod breakdown;
mod comparison;
pub mod export;
pub mod matrix;
pub mod report;
mod stacks;
pub mod view;
