//! Writers for the two tables that can have many millions of values. Their rows hold numbers in
//! place of text, and only the encoders see the text, once for each row group.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::types::UInt32Type;
use arrow_array::{
    ArrayRef, DictionaryArray, Int64Array, ListArray, StringArray, UInt32Array, new_null_array,
};
use arrow_buffer::{BooleanBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field};
use rustc_hash::FxHashMap;

use crate::tables::{SampleRow, StackRow};
use crate::writer::{ROW_GROUP_ROWS, RowGroup};
use crate::{StagedTable, TableWriter, Text};

const NULL: u32 = u32::MAX;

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

/// Row `i` has the text `ids[places[i]]`. Its dictionary has only the texts that it uses.
fn text_column(
    texts: &[Text],
    ids: impl Iterator<Item = Option<TextId>>,
    places: Option<&[u32]>,
) -> ArrayRef {
    let (mut keys_by_id, mut used) = (vec![NULL; texts.len()], Vec::new());
    let mut key = |id: TextId| {
        let key = &mut keys_by_id[id.index()];
        if *key == NULL {
            *key = used.len() as u32;
            used.push(&*texts[id.index()]);
        }
        *key
    };
    let mut keys: Vec<u32> = ids.map(|id| id.map_or(NULL, &mut key)).collect();
    let has_nulls = keys.contains(&NULL);
    if let Some(places) = places {
        keys = places.iter().map(|place| keys[*place as usize]).collect();
    }
    if used.is_empty() {
        return new_null_array(&DataType::Utf8, keys.len());
    }
    let nulls =
        has_nulls.then(|| BooleanBuffer::collect_bool(keys.len(), |row| keys[row] != NULL).into());
    let keys = UInt32Array::new(keys.into(), nulls);
    Arc::new(DictionaryArray::<UInt32Type>::new(keys, Arc::new(StringArray::from(used))))
}

fn number_column(values: impl Iterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from(Vec::from_iter(values)))
}

/// What many samples have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub node: TextId,
    pub pid: i32,
    pub tid: i32,
    pub process: Option<TextId>,
    pub thread: Option<TextId>,
    pub rank: Option<u32>,
    pub container: Option<TextId>,
    pub pod: Option<TextId>,
    pub event: TextId,
    pub is_blocked: bool,
    pub running_threads: Option<NonZeroU16>,
}

#[derive(Clone, Copy)]
pub struct Leaf {
    pub function: TextId,
    pub outer_function: TextId,
    pub module: TextId,
    /// What a thread that is blocked on this stack waits for.
    pub wait: Option<TextId>,
}

/// The regions that a sample was taken in.
#[derive(Clone, Copy, Default)]
pub struct Enclosing {
    /// Its name, and its `region_id`.
    pub frame: Option<(TextId, i64)>,
    pub task: Option<TextId>,
    pub task_domain: Option<TextId>,
}

/// One row group of `samples`, by column, but for what follows from each stack.
#[derive(Default)]
pub struct Samples {
    places: FxHashMap<Origin, u32>,
    pub origins: Vec<Origin>,
    /// Into `origins`.
    pub origin: Vec<u32>,
    pub stack_id: Vec<u32>,
    time_ns: Vec<i64>,
    cpu: Vec<u16>,
    weight: Vec<i64>,
    /// It ends with the last sample that has any.
    enclosing: Vec<Enclosing>,
}

impl Samples {
    /// Its place in this group's `origins`.
    pub fn place_of(&mut self, origin: Origin) -> u32 {
        *self.places.entry(origin).or_insert_with(|| {
            self.origins.push(origin);
            self.origins.len() as u32 - 1
        })
    }

    #[inline]
    pub fn push(&mut self, origin: u32, time_ns: i64, cpu: u16, weight: i64, stack_id: u32) {
        self.origin.push(origin);
        self.stack_id.push(stack_id);
        self.time_ns.push(time_ns);
        self.cpu.push(cpu);
        self.weight.push(weight);
    }

    pub fn enclose_last(&mut self, regions: Enclosing) {
        self.enclosing.resize(self.origin.len() - 1, Enclosing::default());
        self.enclosing.push(regions);
    }

    pub fn room(&self) -> usize {
        ROW_GROUP_ROWS - self.origin.len()
    }

    /// For a group that is likely to fill up.
    pub fn with_full_capacity() -> Self {
        fn column<T>() -> Vec<T> {
            Vec::with_capacity(ROW_GROUP_ROWS)
        }
        Self {
            origin: column(),
            stack_id: column(),
            time_ns: column(),
            cpu: column(),
            weight: column(),
            ..Self::default()
        }
    }
}

impl TableWriter<SampleRow> {
    /// `leaves` has one for each sample.
    pub fn write_samples(
        &mut self,
        samples: Samples,
        leaves: Vec<Leaf>,
        texts: &mut Texts,
    ) -> Result<()> {
        self.write_group(SampleGroup(samples, leaves, texts.share()))
    }
}

struct SampleGroup(Samples, Vec<Leaf>, Arc<[Text]>);

impl RowGroup for SampleGroup {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn each_column(self, write: &mut dyn FnMut(ArrayRef) -> Result<()>) -> Result<()> {
        let Self(samples, leaves, texts) = self;
        let Samples { origins, origin, stack_id, time_ns, cpu, weight, mut enclosing, .. } =
            samples;
        let text = |field: fn(&Origin) -> Option<TextId>| {
            text_column(&texts, origins.iter().map(field), Some(&origin))
        };
        let number = |field: fn(&Origin) -> i32| {
            let values: Vec<i64> = origins.iter().map(|origin| field(origin).into()).collect();
            number_column(origin.iter().map(|place| values[*place as usize]))
        };
        let of_rows = || origin.iter().map(|place| &origins[*place as usize]);
        write(text(|origin| Some(origin.node)))?;
        write(Arc::new(Int64Array::from(time_ns)))?;
        write(number(|origin| origin.pid))?;
        write(number(|origin| origin.tid))?;
        write(number_column(cpu.into_iter().map(i64::from)))?;
        write(text(|origin| origin.process))?;
        write(text(|origin| origin.thread))?;
        write(match origins.iter().any(|origin| origin.rank.is_some()) {
            true => Arc::new(Int64Array::from_iter(of_rows().map(|it| it.rank.map(i64::from)))),
            false => new_null_array(&DataType::Int64, leaves.len()),
        })?;
        write(text(|origin| origin.container))?;
        write(match origins.iter().any(|origin| origin.pod.is_some()) {
            true => text(|origin| origin.pod),
            false => new_null_array(&DataType::Utf8, leaves.len()),
        })?;
        write(text(|origin| Some(origin.event)))?;
        write(Arc::new(Int64Array::from(weight)))?;
        write(number_column(stack_id.into_iter().map(i64::from)))?;
        write(text_column(&texts, leaves.iter().map(|leaf| Some(leaf.function)), None))?;
        write(text_column(&texts, leaves.iter().map(|leaf| Some(leaf.module)), None))?;
        write(text_column(&texts, leaves.iter().map(|leaf| Some(leaf.outer_function)), None))?;

        // Most recordings have none of the rest.
        let waits =
            of_rows().zip(&leaves).map(|(origin, leaf)| leaf.wait.filter(|_| origin.is_blocked));
        write(match origins.iter().any(|origin| origin.is_blocked) {
            true => text_column(&texts, waits, None),
            false => new_null_array(&DataType::Utf8, leaves.len()),
        })?;
        let running = of_rows().map(|origin| origin.running_threads.map(|it| i64::from(it.get())));
        write(match origins.iter().any(|origin| origin.running_threads.is_some()) {
            true => Arc::new(Int64Array::from_iter(running)),
            false => new_null_array(&DataType::Int64, leaves.len()),
        })?;
        if enclosing.is_empty() {
            let types = [DataType::Utf8, DataType::Int64, DataType::Utf8, DataType::Utf8];
            return types.iter().try_for_each(|it| write(new_null_array(it, leaves.len())));
        }
        enclosing.resize(leaves.len(), Enclosing::default());
        let frames = || enclosing.iter().map(|it| it.frame);
        write(text_column(&texts, frames().map(|frame| Some(frame?.0)), None))?;
        write(Arc::new(Int64Array::from_iter(frames().map(|frame| Some(frame?.1)))))?;
        write(text_column(&texts, enclosing.iter().map(|it| it.task), None))?;
        write(text_column(&texts, enclosing.iter().map(|it| it.task_domain), None))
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
        write(lists(text_column(
            &texts,
            frames.iter().map(|(_, function)| Some(*function)),
            None,
        )))?;
        write(lists(number_column(frames.iter().map(|(id, _)| (*id).into()))))?;
        write(text_column(&texts, stacks.iter().map(|(.., status)| Some(*status)), None))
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
        let (mut samples, leaf) = (
            Samples::default(),
            Leaf { function, outer_function, module, wait: Some(texts.id("w")) },
        );
        let origin = Origin {
            node,
            pid: 2,
            tid: 3,
            process,
            thread,
            rank: Some(9),
            container,
            pod: Some(texts.id("ns/pod")),
            event,
            is_blocked: true,
            running_threads: NonZeroU16::new(7),
        };
        let places = [Origin { container: None, ..origin }, origin].map(|it| samples.place_of(it));
        samples.push(places[0], 0, 0, 0, 0);
        samples.push(places[1], 1, 4, 5, 6);
        let [frame, task, task_domain] = ["fr", "t", "d"].map(|text| Some(texts.id(text)));
        samples.enclose_last(Enclosing { frame: frame.zip(Some(8)), task, task_domain });
        let mut writer = TableWriter::create(result.path(), "r").unwrap();
        writer.write_samples(samples, vec![leaf; 2], &mut texts).unwrap();
        writer.close().unwrap().publish().unwrap();
        let rows = read_table::<SampleRow>(result.path()).unwrap();
        assert_eq!((&rows[0].container, &rows[0].frame), (&None, &None));
        assert_eq!(
            serde_json::to_string(&rows[1..]).unwrap(),
            r#"[{"node":"n","time_ns":1,"pid":2,"tid":3,"cpu":4,"process":"p","thread":null,"rank":9,"container":"c","pod":"ns/pod","event":"e","weight":5,"stack_id":6,"function":"f","module":"m","outer_function":"o","wait":"w","running_threads":7,"frame":"fr","frame_region_id":8,"task":"t","task_domain":"d"}]"#
        );
    }
}
