//! The fleet's distinct frames and stacks. Each is named and written once, when a kept sample
//! first uses it.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::path::Path;

use anyhow::Result;
use fleetprof_results::tables::{FrameRow, StackRow};
use fleetprof_results::{TableWriter, Text};
use fleetprof_shared::batch::{Caller, FileOffset, Frame, Module, StackNode, StackStatus};
use rustc_hash::FxHashMap;

use super::names::Names;
use super::symbols::Name;

/// Values by ID, each with whatever has been worked out for it.
struct Interned<K, V> {
    ids: FxHashMap<K, u32>,
    entries: Vec<(K, V)>,
}

impl<K: Clone + Eq + Hash, V> Interned<K, V> {
    fn new() -> Self {
        Self { ids: FxHashMap::default(), entries: Vec::new() }
    }

    fn id(&mut self, key: K, value: impl FnOnce() -> V) -> u32 {
        *self.ids.entry(key).or_insert_with_key(|key| {
            self.entries.push((key.clone(), value()));
            self.entries.len() as u32 - 1
        })
    }
}

#[derive(Clone)]
struct NamedFrame {
    id: i64,
    function: Text,
    module: Text,
    is_unnamed: bool,
    warning: Option<Text>,
}

pub struct UsedStack {
    pub id: i64,
    pub status: StackStatus,
    pub function: Text,
    pub module: Text,
    pub leaf_is_unnamed: bool,
    warnings: Vec<Text>,
}

pub struct Stacks {
    pub names: Names,
    modules: Interned<Module, Text>,
    frames: Interned<Frame, Option<NamedFrame>>,
    nodes: Interned<StackNode, Option<Box<UsedStack>>>,
    frame_table: TableWriter<FrameRow>,
    stack_table: TableWriter<StackRow>,
    frames_written: i64,
    stacks_written: i64,
}

impl Stacks {
    pub fn create(result: &Path, recording: &str, names: Names) -> Result<Self> {
        Ok(Self {
            names,
            modules: Interned::new(),
            frames: Interned::new(),
            nodes: Interned::new(),
            frame_table: TableWriter::create(result, recording)?,
            stack_table: TableWriter::create(result, recording)?,
            frames_written: 0,
            stacks_written: 0,
        })
    }

    pub fn module(&mut self, module: &Module) -> u32 {
        let mut module = module.clone();
        let name = match &mut module {
            Module::Opaque(name) => name,
            Module::Binary { path, content, .. } => {
                // The same file is the same module, in whichever folder a node keeps it.
                path.drain(..path.rfind('/').map_or(0, |slash| slash + 1));
                content.iter().for_each(|content| self.names.hold(*content));
                path
            }
        };
        let name = Text::from(name.as_str());
        self.modules.id(module, || name)
    }

    pub fn frame(&mut self, module: u32, offset: FileOffset) -> u32 {
        self.frames.id(Frame { module, offset }, || None)
    }

    pub fn node(&mut self, caller: Caller, frame: u32) -> u32 {
        self.nodes.id(StackNode { caller, frame }, || None)
    }

    /// The stack that ends at `node`. Says in `warnings` which of its modules could not be read.
    pub fn used(&mut self, node: u32, warnings: &mut BTreeSet<Text>) -> Result<&UsedStack> {
        let stack = match self.nodes.entries[node as usize].1.take() {
            Some(stack) => stack,
            None => Box::new(self.write_stack(node)?),
        };
        warnings.extend(stack.warnings.iter().cloned());
        Ok(self.nodes.entries[node as usize].1.insert(stack))
    }

    fn write_stack(&mut self, leaf: u32) -> Result<UsedStack> {
        let (mut frames, mut next) = (Vec::new(), Caller::Node(leaf));
        let status = loop {
            match next {
                Caller::None(status) => break status,
                Caller::Node(id) => {
                    let StackNode { caller, frame } = self.nodes.entries[id as usize].0;
                    frames.push(self.named_frame(frame)?);
                    next = caller;
                }
            }
        };
        let id = self.stacks_written;
        self.stacks_written += 1;
        self.stack_table.push(StackRow {
            stack_id: id,
            functions: frames.iter().map(|frame| frame.function.clone()).collect(),
            frame_ids: frames.iter().map(|frame| frame.id).collect(),
            status: match status {
                StackStatus::Complete => "complete".into(),
                StackStatus::Truncated => "truncated".into(),
                StackStatus::Broken => "broken".into(),
            },
        })?;
        let warnings = frames.iter().filter_map(|frame| frame.warning.clone()).collect();
        let NamedFrame { function, module, is_unnamed, .. } = frames.swap_remove(0);
        Ok(UsedStack { id, status, function, module, leaf_is_unnamed: is_unnamed, warnings })
    }

    fn named_frame(&mut self, id: u32) -> Result<NamedFrame> {
        let (Frame { module, offset }, named) = &mut self.frames.entries[id as usize];
        if let Some(named) = named {
            return Ok(named.clone());
        }
        let (described, module) = &self.modules.entries[*module as usize];
        let (found, build_id) = match described {
            Module::Opaque(name) => (Ok(Name::Function(name.clone())), None),
            Module::Binary { content: Ok(content), build_id, .. } => {
                (self.names.of(*content, *offset)?, build_id.as_deref())
            }
            Module::Binary { content: Err(reason), build_id, .. } => {
                (Err(reason.clone()), build_id.as_deref())
            }
        };
        let function: Text = match &found {
            Ok(Name::Function(name)) => name.as_str().into(),
            Ok(Name::Unnamed(start)) => format!("{module}+{:#x}", start.0).into(),
            Err(_) => format!("{module}+{:#x}", offset.0).into(),
        };
        let frame = NamedFrame {
            id: self.frames_written,
            function: function.clone(),
            module: module.clone(),
            is_unnamed: !matches!(found, Ok(Name::Function(_))),
            warning: found
                .err()
                .map(|reason| format!("no names for {module}, because {reason}").into()),
        };
        self.frames_written += 1;
        self.frame_table.push(FrameRow {
            frame_id: frame.id,
            function,
            module: module.clone(),
            build_id: build_id.map(Text::from),
            file_offset: offset.0 as i64,
            ..FrameRow::default()
        })?;
        Ok(named.insert(frame).clone())
    }

    pub fn publish(self) -> Result<()> {
        self.names.close()?;
        self.frame_table.publish()?;
        self.stack_table.publish()
    }
}
