//! The fleet's distinct modules and frames. A frame is named and written once, when a kept sample
//! first uses it. Its inlined calls become rows of their own.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use fleetprof_results::compact::{TextId, Texts};
use fleetprof_results::tables::FrameRow;
use fleetprof_results::{StagedTable, TableWriter, Text};
use fleetprof_shared::batch::{Binary, FileOffset, JIT_MODULE};
use rustc_hash::FxHashMap;

use super::names::{BinaryId, Call, Names, Naming};
use super::progress::Progress;
use super::runtimes::Runtimes;
use super::wait_kinds::{self, WaitKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FleetModule {
    name: TextId,
    code: Code,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Code {
    Binary { id: BinaryId, build_id: Option<TextId> },
    Function(TextId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(pub u32);

#[derive(Clone)]
pub struct NamedFrame {
    /// Its rows, innermost first.
    rows: Range<u32>,
    pub module: TextId,
    pub is_unnamed: bool,
    pub runtimes: Runtimes,
    pub wait: Option<WaitKind>,
}

/// How much the table tells, to compare it with another from the same log.
#[derive(Clone, Copy, Debug, Default)]
pub struct Richness {
    pub functions: usize,
    pub lines: usize,
}

pub struct Frames {
    pub names: Names,
    ids: FxHashMap<(FleetModule, FileOffset), FrameId>,
    all: Vec<(FleetModule, FileOffset, Option<NamedFrame>)>,
    /// The function of each row written.
    functions: Vec<TextId>,
    table: TableWriter<FrameRow>,
    pub richness: Richness,
    most: usize,
}

impl FleetModule {
    pub fn function(module: &str, function: &str, texts: &mut Texts) -> Self {
        Self { name: texts.id(module), code: Code::Function(texts.id(function)) }
    }

    pub fn binary(binary: &Binary, id: BinaryId, texts: &mut Texts) -> Self {
        let build_id = binary.identity.build_id.as_deref().map(|build_id| texts.id(build_id));
        Self { name: texts.id(binary.file_name()), code: Code::Binary { id, build_id } }
    }
}

impl Frames {
    pub fn create(result: &Path, recording: &str, names: Names, most: usize) -> Result<Self> {
        Ok(Self {
            most,
            names,
            ids: FxHashMap::default(),
            all: Vec::new(),
            functions: Vec::new(),
            table: TableWriter::create(result, recording)?,
            richness: Richness::default(),
        })
    }

    pub fn room(&self) -> usize {
        self.most.saturating_sub(self.all.len())
    }

    pub fn has(&self, module: FleetModule, offset: FileOffset) -> bool {
        self.ids.contains_key(&(module, offset))
    }

    pub fn id(&mut self, module: FleetModule, offset: FileOffset) -> FrameId {
        *self.ids.entry((module, offset)).or_insert_with(|| {
            self.all.push((module, offset, None));
            FrameId(self.all.len() as u32 - 1)
        })
    }

    pub fn named(&self, id: FrameId) -> Option<&NamedFrame> {
        self.all[id.0 as usize].2.as_ref()
    }

    /// Each row's ID and function.
    pub fn rows_of(&self, frame: &NamedFrame) -> impl Iterator<Item = (u32, TextId)> {
        frame.rows.clone().map(|row| (row, self.functions[row as usize]))
    }

    /// Rows are numbered in the order given, so they do not depend on how the work was divided.
    pub fn name_all(
        &mut self,
        ids: &[FrameId],
        texts: &mut Texts,
        progress: &Progress,
    ) -> Result<()> {
        let in_binary = |id: &FrameId| match self.all[id.0 as usize] {
            (FleetModule { code: Code::Binary { id, .. }, .. }, offset, _) => Some((id, offset)),
            _ => None,
        };
        let asked: Vec<_> = ids.iter().filter_map(in_binary).collect();
        progress.update(|work| work.frames_seen += asked.len() as u64);
        let mut namings = self.names.name_all(&asked, progress)?.into_iter();
        for id in ids {
            let (module, offset, _) = self.all[id.0 as usize];
            let naming = match module.code {
                Code::Binary { .. } => namings.next().expect("each frame in a binary was named"),
                Code::Function(name) => {
                    let function = Some(texts.get(name).to_string());
                    Naming { start: offset, calls: vec![Call { function, ..Call::default() }] }
                }
            };
            self.all[id.0 as usize].2 = Some(self.write(module, offset, naming, texts)?);
        }
        Ok(())
    }

    fn write(
        &mut self,
        module: FleetModule,
        offset: FileOffset,
        naming: Naming,
        texts: &mut Texts,
    ) -> Result<NamedFrame> {
        let (name, first) = (texts.get(module.name).clone(), self.functions.len());
        let build_id = match module.code {
            Code::Binary { build_id, .. } => build_id.map(|id| texts.get(id).clone()),
            Code::Function(_) => None,
        };
        let (outer, mut is_unnamed) =
            (naming.calls.len() - 1, module.code == Code::Function(module.name));
        for (depth, Call { function, file, line }) in naming.calls.into_iter().enumerate() {
            is_unnamed |= function.is_none();
            self.richness.functions += usize::from(function.is_some());
            self.richness.lines += usize::from(line.is_some());
            let function =
                texts.id(&function.unwrap_or_else(|| format!("{name}+{:#x}", naming.start.0)));
            self.table.push(FrameRow {
                frame_id: self.functions.len() as i64,
                function: texts.get(function).clone(),
                module: name.clone(),
                build_id: build_id.clone(),
                file_offset: offset.0 as i64,
                file: file.map(Text::from),
                line: line.map(i64::from),
                inlined: depth < outer,
            })?;
            self.functions.push(function);
        }
        let runtimes =
            if &*name == JIT_MODULE { Runtimes::NAMED_CODE } else { Runtimes::of(&name) };
        Ok(NamedFrame {
            rows: first as u32..self.functions.len() as u32,
            module: module.name,
            is_unnamed,
            runtimes,
            wait: self
                .functions
                .last()
                .and_then(|outer| wait_kinds::of_function(texts.get(*outer), &name)),
        })
    }

    pub fn close(self) -> Result<(StagedTable, Names)> {
        Ok((self.table.close()?, self.names))
    }
}
