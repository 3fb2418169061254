//! The result format, and everything that reads it.
//!
//! Analysis sees only the Parquet tables, so a user can reproduce in SQL whatever it shows.

pub mod breakdown;
mod column;
pub mod compact;
pub mod compare;
pub mod export;
pub mod layout;
pub mod manifest;
mod matrix;
mod ratios;
mod reader;
pub mod render;
pub mod report;
pub mod samples;
pub mod spans;
pub mod tables;
pub mod view;
mod writer;

pub use column::Text;
pub use reader::ResultFolder;
pub use writer::{StagedTable, TableWriter};
