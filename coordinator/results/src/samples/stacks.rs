//! Every stack and frame of a result, in memory.

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use rustc_hash::{FxHashMap, FxHashSet};

use super::is_system;
use crate::tables::{FrameRow, StackRow};
use crate::{ResultFolder, Text};

/// A stack and a frame are each known by their place, which counts from 0.
#[derive(Default)]
pub struct Stacks {
    pub frames: Vec<FrameRow>,
    /// Where each stack ends in `frame_places`.
    ends: Vec<usize>,
    frame_places: Vec<u32>,
    ids: Ids,
}

/// The place of each ID. Our own are their places, and then need no map.
#[derive(Default)]
struct Ids {
    in_order: usize,
    others: FxHashMap<i64, usize>,
}

impl Ids {
    fn push(&mut self, id: i64, place: usize) {
        if self.in_order == place && id == place as i64 {
            self.in_order += 1;
        } else {
            self.others.insert(id, place);
        }
    }

    #[inline]
    fn place(&self, id: i64) -> Option<usize> {
        match (0..self.in_order as i64).contains(&id) {
            true => Some(id as usize),
            false => self.others.get(&id).copied(),
        }
    }
}

impl Stacks {
    pub fn read(result: &ResultFolder) -> Result<Self> {
        let (mut this, mut frame_ids) = (Self::default(), Ids::default());
        let mut texts = FxHashSet::<Text>::default();
        let mut share = |text: &mut Text| match texts.get(text) {
            Some(known) => *text = known.clone(),
            None => drop(texts.insert(text.clone())),
        };
        let columns = [
            "frame_id",
            "function",
            "module",
            "build_id",
            "file_offset",
            "file",
            "line",
            "inlined",
        ];
        result.each_row(&columns, |mut frame: FrameRow| {
            let optional = frame.build_id.iter_mut().chain(&mut frame.file);
            optional.chain([&mut frame.function, &mut frame.module]).for_each(&mut share);
            frame_ids.push(frame.frame_id, this.frames.len());
            this.frames.push(frame);
        })?;
        result.scan::<StackRow>(&["stack_id", "frame_ids"], |batch| {
            let columns = || {
                let lists = batch.column_by_name("frame_ids")?.as_list_opt::<i32>()?;
                let ids = batch.column_by_name("stack_id")?.as_primitive_opt::<Int64Type>()?;
                Some((ids, lists.value_offsets(), lists.values().as_primitive_opt::<Int64Type>()?))
            };
            let (ids, offsets, frames) =
                columns().context("its columns are not those of a stacks table")?;
            for (id, bounds) in ids.values().iter().zip(offsets.windows(2)) {
                for id in &frames.values()[bounds[0] as usize..bounds[1] as usize] {
                    let place = frame_ids.place(*id).with_context(|| lacking("frame", *id))?;
                    this.frame_places.push(place as u32);
                }
                this.end_stack(*id);
            }
            Ok(())
        })?;
        Ok(this)
    }

    /// Each stack is a list of places in `frames`, innermost first.
    pub fn new(frames: Vec<FrameRow>, stacks: impl IntoIterator<Item = Vec<u32>>) -> Self {
        let mut this = Self { frames, ..Self::default() };
        for (stack, id) in stacks.into_iter().zip(0..) {
            this.frame_places.extend(stack);
            this.end_stack(id);
        }
        this
    }

    fn end_stack(&mut self, id: i64) {
        self.ids.push(id, self.ends.len());
        self.ends.push(self.frame_places.len());
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// Places in `frames`, innermost first.
    #[inline]
    pub fn places(&self, stack: usize) -> &[u32] {
        let start = stack.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.frame_places[start..self.ends[stack]]
    }

    /// Innermost first, with inlined calls expanded.
    pub fn frames_of(&self, stack: usize) -> impl DoubleEndedIterator<Item = &FrameRow> + Clone {
        self.places(stack).iter().map(|place| &self.frames[*place as usize])
    }

    /// How far out the program's own code begins. Every wait ends in the scheduler, which says nothing.
    pub fn blocking_frame(&self, stack: usize) -> usize {
        let first_user = || self.frames_of(stack).position(|frame| !frame.is_in_kernel());
        self.frames_of(stack).position(|frame| !is_system(frame)).or_else(first_user).unwrap_or(0)
    }

    /// For each stack, whether any of its frames passes. Each frame is asked about once.
    pub fn with_any(&self, passes: impl Fn(&FrameRow) -> bool) -> Vec<bool> {
        let passed = Vec::from_iter(self.frames.iter().map(passes));
        let any = |stack| self.places(stack).iter().any(|place| passed[*place as usize]);
        (0..self.count()).map(any).collect()
    }

    /// The place of the stack with this `stack_id`.
    pub fn place_of(&self, id: i64) -> Option<usize> {
        self.ids.place(id)
    }

    pub(super) fn to_places(&self, ids: &mut [i64]) -> Result<()> {
        for id in ids {
            *id = self.ids.place(*id).with_context(|| lacking("stack", *id))? as i64;
        }
        Ok(())
    }
}

#[cold]
fn lacking(what: &str, id: i64) -> String {
    format!("{what} {id} is not in the {what}s table; copy the whole result folder again")
}
