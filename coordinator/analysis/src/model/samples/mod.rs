//! Reads the samples that a filter keeps, as columns of plain numbers.
//!
//! [`Samples`] holds what the numbers stand for: nodes, stacks and strings. `scan` has its ways to
//! read the table, of which `sum_by` is the usual one.

mod chunk;
mod decode;
mod filter;
mod multiplexing;
mod namesakes;
mod patterns;
mod row_filter;
mod scan;
mod stacks;
mod string_table;
mod system_code;

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use fleetprof_core::sync::lock;
use fleetprof_results::tables::{FrameRow, NodeRow, Table};
use fleetprof_results::{ResultFolder, Text};
use rustc_hash::FxHashMap;

use namesakes::SimilarFiles;

pub use chunk::{Field, Inlined, NULL, SampleChunk};
pub use filter::SampleFilter;
pub use multiplexing::Multiplexing;
pub use namesakes::Namesakes;
pub use patterns::{NamePattern, SourceLine};
pub(crate) use patterns::{shorter_names, without_hash};
pub use scan::SampleSum;
pub use stacks::Stacks;
pub use string_table::StringTable;
pub use system_code::{Owner, is_system, owner};

pub struct Samples<'a> {
    pub result: &'a ResultFolder,
    pub filter: SampleFilter,
    /// The nodes that the filter keeps. [`Field::Node`] is an index into them.
    pub nodes: Vec<NodeRow>,
    node_indices: FxHashMap<Text, i64>,
    strings: Mutex<StringTable>,
    stacks: OnceLock<Arc<Stacks>>,
}

impl<'a> Samples<'a> {
    pub fn new(result: &'a ResultFolder, filter: SampleFilter) -> Result<Self> {
        let mut nodes = result.rows::<NodeRow>()?;
        nodes.retain(|row| filter.keeps_node(&row.node));
        let node_indices = nodes.iter().map(|row| row.node.clone()).zip(0..).collect();
        let (strings, stacks) = (Mutex::default(), OnceLock::new());
        Ok(Self { result, filter, nodes, node_indices, strings, stacks })
    }

    /// The samples of another filter, which number their stacks as `other` does.
    pub fn sharing_stacks(other: &Self, filter: SampleFilter) -> Result<Self> {
        other.stacks()?;
        Ok(Self { stacks: other.stacks.clone(), ..Self::new(other.result, filter)? })
    }

    /// The result's stacks, which are read on first use.
    pub fn stacks(&self) -> Result<&Stacks> {
        if let Some(stacks) = self.stacks.get() {
            return Ok(stacks);
        }
        let mut stacks = Stacks::read(self.result, self.filter.keeps_interpreter_frames)?;
        if let Some(files) = SimilarFiles::find(&stacks) {
            // The whole result decides, so that names do not depend on the filter.
            let mut whole = Self::new(self.result, SampleFilter::default())?;
            whole.stacks = Arc::new(stacks).into();
            let uses = whole.sum_by([Field::Node, Field::Rank, Field::Stack])?.into_keys();
            stacks = whole.stacks.take().and_then(Arc::into_inner).expect("it was just set");
            let uses = uses.map(|[node, rank, stack]| ([node, rank], stack as usize));
            files.rename_modules(&mut stacks, uses);
        }
        Ok(self.stacks.get_or_init(|| Arc::new(stacks)))
    }

    /// Whether a sample's function and module, as stored, may differ from its stack's innermost frame.
    fn has_other_leaves(&self) -> Result<bool> {
        if self.filter.keeps_interpreter_frames {
            return Ok(true);
        }
        // Without runtimes, the stacks need not be read at all.
        let mut has_runtimes = self.stacks.get().is_some();
        if !has_runtimes {
            self.result.scan(FrameRow::NAME, Some(&["runtime"]), |batch| {
                has_runtimes |= batch.columns().iter().any(|all| all.null_count() < all.len());
                Ok(())
            })?;
        }
        Ok(has_runtimes && self.stacks()?.has_renamed_modules)
    }

    /// The number that stands for this text in a chunk. Numbers differ from run to run.
    pub fn intern(&self, text: &str) -> i64 {
        lock(&self.strings).intern(text) as i64
    }

    /// The text that a number in a chunk stands for.
    pub fn text(&self, number: i64) -> Option<Text> {
        (number != NULL).then(|| lock(&self.strings).get(number as usize).clone())
    }

    /// A chunk's value as text, or `None` for a null.
    pub fn display(&self, field: Field, value: i64) -> Option<Text> {
        match field {
            _ if value == NULL => None,
            Field::Node => Some(self.nodes[value as usize].node.clone()),
            _ if field.is_text() => self.text(value),
            _ => Some(value.to_string().into()),
        }
    }

    pub fn node_index(&self, node: &str) -> Option<usize> {
        self.node_indices.get(node).map(|index| *index as usize)
    }
}
