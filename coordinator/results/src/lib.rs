//! The result format, and everything that reads it.
//!
//! Analysis sees only the Parquet tables, so a user can reproduce in SQL whatever it shows.

mod column;
pub mod compact;
pub mod layout;
pub mod manifest;
mod reader;
pub mod render;
pub mod report;
pub mod tables;
mod writer;

pub use column::Text;
pub use reader::ResultFolder;
pub use writer::{StagedTable, TableWriter};
