//! What the page takes from the report: the state of each node, the notes and the marks.

use serde::Serialize;

use super::axis::Axis;
use super::packing::{Coarsened, NAME_LENGTH, SENTENCE_LENGTH, shortened};
use crate::Text;
use crate::report::Report;
use crate::tables::NodeRow;

const MOST_NOTES: usize = 100;
const MOST_MARKS: usize = 1000;

#[derive(Serialize)]
pub struct Quality {
    nodes: Vec<NodeQuality>,
    notes: Vec<String>,
    marks: Vec<Mark>,
}

#[derive(Serialize)]
struct NodeQuality {
    node: String,
    status: Text,
    reason: Option<String>,
    covered_ns: i64,
    clock_error_ns: Option<i64>,
    samples: i64,
    lost_samples: i64,
    whole_stacks: Option<f64>,
    exit_code: Option<i64>,
}

#[derive(Serialize)]
struct Mark {
    name: String,
    time_ns: i64,
}

impl Quality {
    pub fn of(report: &Report, axis: &Axis, coarsened: &mut Coarsened) -> Self {
        let mut notes =
            Vec::from_iter(report.notes().iter().map(|it| shortened(it, SENTENCE_LENGTH)));
        coarsened.keep_first(&mut notes, MOST_NOTES, "notes");
        let mut marks = Vec::from_iter(report.marks.iter().map(|mark| Mark {
            name: shortened(&mark.name, NAME_LENGTH),
            time_ns: axis.relative(mark.time_ns..mark.time_ns)[0],
        }));
        marks.sort_by_key(|mark| mark.time_ns);
        coarsened.keep_first(&mut marks, MOST_MARKS, "marks");
        Self {
            nodes: report.nodes.iter().map(|it| NodeQuality::of(&it.row)).collect(),
            notes,
            marks,
        }
    }
}

impl NodeQuality {
    fn of(row: &NodeRow) -> Self {
        Self {
            node: shortened(&row.node, NAME_LENGTH),
            status: row.status.clone(),
            reason: row.reason.as_ref().map(|it| shortened(it, NAME_LENGTH)),
            covered_ns: row.covered_ns,
            clock_error_ns: row.clock_error_ns,
            samples: row.samples,
            lost_samples: row.lost_samples,
            whole_stacks: row.whole_stack_share(),
            exit_code: row.exit_code,
        }
    }
}
