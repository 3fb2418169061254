//! Writers for the two tables that can have many millions of values. Their rows hold numbers in
//! place of text, and only the encoders see the text, once for each row group.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::types::UInt32Type;
use arrow_array::{
    ArrayRef, DictionaryArray, Int64Array, ListArray, StringArray, UInt32Array, new_null_array,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field};
use rustc_hash::FxHashMap;

use crate::tables::{SampleRow, StackRow};
use crate::writer::{ROW_GROUP_ROWS, RowGroup};
use crate::{StagedTable, TableWriter, Text};

/// How many frames the stacks of one row group have between them.
const GROUP_FRAMES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TextId(NonZeroU32);

impl TextId {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Default)]
pub struct Texts {
    ids: FxHashMap<Text, TextId>,
    all: Vec<Text>,
    /// What the encoders have, which lags behind `all`.
    shared: Arc<[Text]>,
}

impl Texts {
    pub fn id(&mut self, text: &str) -> TextId {
        self.ids.get(text).copied().unwrap_or_else(|| {
            let (text, id) =
                (Text::from(text), NonZeroU32::MIN.saturating_add(self.all.len() as u32));
            self.all.push(text.clone());
            *self.ids.entry(text).or_insert(TextId(id))
        })
    }

    pub fn get(&self, id: TextId) -> &Text {
        &self.all[id.index()]
    }

    fn share(&mut self) -> Arc<[Text]> {
        if self.shared.len() < self.all.len() {
            self.shared = self.all.as_slice().into();
        }
        self.shared.clone()
    }
}

/// With a dictionary of only the texts that it uses.
fn text_column(texts: &[Text], ids: impl ExactSizeIterator<Item = Option<TextId>>) -> ArrayRef {
    let (mut keys_by_id, mut used) = (vec![None; texts.len()], Vec::new());
    let mut key = |id: TextId| {
        *keys_by_id[id.index()].get_or_insert_with(|| {
            used.push(&*texts[id.index()]);
            used.len() as u32 - 1
        })
    };
    let keys: UInt32Array = ids.map(|id| id.map(&mut key)).collect();
    Arc::new(DictionaryArray::<UInt32Type>::new(keys, Arc::new(StringArray::from(used))))
}

fn number_column(values: impl Iterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

/// A row of `samples`, but for what follows from its stack.
#[derive(Clone, Copy)]
pub struct CompactSample {
    pub node: TextId,
    pub time_ns: i64,
    pub pid: i32,
    pub tid: i32,
    pub cpu: u16,
    pub process: Option<TextId>,
    pub thread: Option<TextId>,
    pub container: Option<TextId>,
    pub event: TextId,
    pub weight: i64,
    pub stack_id: u32,
}

#[derive(Clone, Copy)]
pub struct Leaf {
    pub function: TextId,
    pub outer_function: TextId,
    pub module: TextId,
}

pub struct SampleWriter {
    table: TableWriter<SampleRow>,
    rows: Vec<(CompactSample, Leaf)>,
}

impl SampleWriter {
    pub fn create(result: &Path, recording: &str) -> Result<Self> {
        Ok(Self { table: TableWriter::create(result, recording)?, rows: Vec::new() })
    }

    pub fn push(&mut self, sample: CompactSample, leaf: Leaf, texts: &mut Texts) -> Result<()> {
        self.rows.push((sample, leaf));
        if self.rows.len() < ROW_GROUP_ROWS {
            return Ok(());
        }
        let rows = std::mem::replace(&mut self.rows, Vec::with_capacity(ROW_GROUP_ROWS));
        self.table.write_group(SampleGroup(rows, texts.share()))
    }

    pub fn close(mut self, texts: &mut Texts) -> Result<StagedTable> {
        self.table.write_group(SampleGroup(self.rows, texts.share()))?;
        self.table.close()
    }
}

struct SampleGroup(Vec<(CompactSample, Leaf)>, Arc<[Text]>);

impl RowGroup for SampleGroup {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn each_column(self, write: &mut dyn FnMut(ArrayRef) -> Result<()>) -> Result<()> {
        let (samples, texts) = (|| self.0.iter().map(|(sample, _)| sample), &self.1);
        let leaves = || self.0.iter().map(|(_, leaf)| leaf);
        write(text_column(texts, samples().map(|sample| Some(sample.node))))?;
        write(number_column(samples().map(|sample| sample.time_ns)))?;
        write(number_column(samples().map(|sample| sample.pid.into())))?;
        write(number_column(samples().map(|sample| sample.tid.into())))?;
        write(number_column(samples().map(|sample| sample.cpu.into())))?;
        write(text_column(texts, samples().map(|sample| sample.process)))?;
        write(text_column(texts, samples().map(|sample| sample.thread)))?;
        let (rank, pod) = (DataType::Int64, DataType::Utf8);
        write(new_null_array(&rank, self.len()))?;
        write(text_column(texts, samples().map(|sample| sample.container)))?;
        write(new_null_array(&pod, self.len()))?;
        write(text_column(texts, samples().map(|sample| Some(sample.event))))?;
        write(number_column(samples().map(|sample| sample.weight)))?;
        write(number_column(samples().map(|sample| sample.stack_id.into())))?;
        write(text_column(texts, leaves().map(|leaf| Some(leaf.function))))?;
        write(text_column(texts, leaves().map(|leaf| Some(leaf.module))))?;
        write(text_column(texts, leaves().map(|leaf| Some(leaf.outer_function))))
    }
}

pub struct StackWriter {
    table: TableWriter<StackRow>,
    group: StackGroup,
}

#[derive(Default)]
struct StackGroup {
    /// The ID, the number of frames, and the status.
    stacks: Vec<(u32, usize, TextId)>,
    /// The ID and the function.
    frames: Vec<(u32, TextId)>,
    texts: Arc<[Text]>,
}

impl StackWriter {
    pub fn create(result: &Path, recording: &str) -> Result<Self> {
        Ok(Self { table: TableWriter::create(result, recording)?, group: StackGroup::default() })
    }

    /// `frames` has each one's ID and function, innermost first.
    pub fn push(
        &mut self,
        id: u32,
        frames: &[(u32, TextId)],
        status: &str,
        texts: &mut Texts,
    ) -> Result<()> {
        self.group.stacks.push((id, frames.len(), texts.id(status)));
        self.group.frames.extend(frames);
        if self.group.frames.len() >= GROUP_FRAMES { self.flush(texts) } else { Ok(()) }
    }

    fn flush(&mut self, texts: &mut Texts) -> Result<()> {
        self.table
            .write_group(StackGroup { texts: texts.share(), ..std::mem::take(&mut self.group) })
    }

    pub fn close(mut self, texts: &mut Texts) -> Result<StagedTable> {
        self.flush(texts)?;
        self.table.close()
    }
}

impl RowGroup for StackGroup {
    fn len(&self) -> usize {
        self.stacks.len()
    }

    fn each_column(self, write: &mut dyn FnMut(ArrayRef) -> Result<()>) -> Result<()> {
        let Self { stacks, frames, texts } = self;
        let offsets = OffsetBuffer::from_lengths(stacks.iter().map(|(_, depth, _)| *depth));
        let lists = |values: ArrayRef| -> ArrayRef {
            let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
            Arc::new(ListArray::new(item, offsets.clone(), values, None))
        };
        write(number_column(stacks.iter().map(|(id, ..)| (*id).into())))?;
        write(lists(text_column(&texts, frames.iter().map(|(_, function)| Some(*function)))))?;
        write(lists(number_column(frames.iter().map(|(id, _)| (*id).into()))))?;
        write(text_column(&texts, stacks.iter().map(|(.., status)| Some(*status))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::raw_folder;
    use crate::reader::read_table;

    #[test]
    fn each_value_lands_in_its_own_column() {
        let result = tempfile::tempdir().unwrap();
        std::fs::create_dir(raw_folder(result.path())).unwrap();
        let mut texts = Texts::default();
        let [node, process, container, event, function, outer_function, module] =
            ["n", "p", "c", "e", "f", "o", "m"].map(|text| texts.id(text));
        let (process, thread, container) = (Some(process), None, Some(container));
        let sample = CompactSample {
            node,
            time_ns: 1,
            pid: 2,
            tid: 3,
            cpu: 4,
            process,
            thread,
            container,
            event,
            weight: 5,
            stack_id: 6,
        };
        let mut writer = SampleWriter::create(result.path(), "r").unwrap();
        writer.push(sample, Leaf { function, outer_function, module }, &mut texts).unwrap();
        writer.close(&mut texts).unwrap().publish().unwrap();
        assert_eq!(
            serde_json::to_string(&read_table::<SampleRow>(result.path()).unwrap()).unwrap(),
            r#"[{"node":"n","time_ns":1,"pid":2,"tid":3,"cpu":4,"process":"p","thread":null,"rank":null,"container":"c","pod":null,"event":"e","weight":5,"stack_id":6,"function":"f","module":"m","outer_function":"o"}]"#
        );
    }
}
