//! A result in other tools' formats. `docs/export.md` describes each.

mod arrow;
mod csv;
mod duckdb;
mod firefox;
mod folded;
mod pprof;
mod rows;
mod weights;

pub use arrow::write_arrow;
pub use csv::write_csv;
pub use duckdb::{sql_folder, write_duckdb};
pub use firefox::{MOST_FIREFOX_SAMPLES, write_firefox};
pub use folded::write_folded;
pub use pprof::write_pprof;
pub use weights::{EventTotal, event_totals};
