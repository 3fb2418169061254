//! What a frame, or the origin of a sample, is called in a row.

use rustc_hash::FxHashMap;

use super::{Grouping, Layout};
use crate::Text;
use crate::report::Inlined;
use crate::samples::{Field, Samples, Stacks};
use crate::tables::FrameRow;

const NONE: &str = "(none)";

/// The values of a grouping's fields, and then zeros.
pub type Origin = [i64; 3];

impl Grouping {
    /// The others group by where a sample came from.
    pub fn is_code(self) -> bool {
        self.fields().is_empty()
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn detail_name(self) -> Option<&'static str> {
        match self {
            Self::Function => Some("module"),
            Self::Line => Some("function"),
            Self::Rank | Self::Pid | Self::Tid => Some("node"),
            Self::Thread => Some("process"),
            Self::Module | Self::Node | Self::Pod | Self::Process => None,
        }
    }

    /// The name, the detail, and what follows the name.
    pub(super) fn fields(self) -> &'static [Field] {
        match self {
            Self::Function | Self::Module | Self::Line => &[],
            Self::Node => &[Field::Node],
            Self::Rank => &[Field::Rank, Field::Node],
            Self::Pod => &[Field::Pod],
            Self::Process => &[Field::Process],
            Self::Pid => &[Field::Pid, Field::Node, Field::Process],
            Self::Thread => &[Field::Thread, Field::Process],
            Self::Tid => &[Field::Tid, Field::Node, Field::Thread],
        }
    }
}

/// Numbers each distinct name with its detail.
#[derive(Default)]
pub struct Labels {
    /// Between recordings, a program may be renamed and a rank may move.
    ignores_places: bool,
    numbers: FxHashMap<(Text, Option<Text>), u32>,
    all: Vec<(Text, Option<Text>)>,
}

impl Labels {
    pub fn new(ignores_places: bool) -> Self {
        Self { ignores_places, ..Self::default() }
    }

    pub fn get(&self, label: u32) -> &(Text, Option<Text>) {
        &self.all[label as usize]
    }

    /// `None` for a frame that counts for its caller.
    pub fn of_frames(&mut self, stacks: &Stacks, layout: Layout) -> Vec<Option<u32>> {
        let label = |frame: &FrameRow| match layout.by {
            Grouping::Module => Some(self.number(frame.module.clone(), None, false)),
            Grouping::Line => {
                Some(self.number(line_of(frame), Some(frame.function.clone()), false))
            }
            _ if frame.inlined && layout.inlined == Inlined::ToOuter => None,
            _ => Some(self.number(frame.function.clone(), Some(frame.module.clone()), true)),
        };
        stacks.frames.iter().map(label).collect()
    }

    pub fn of_origin(&mut self, samples: &Samples, by: Grouping, origin: Origin) -> u32 {
        let mut texts = by.fields().iter().zip(origin).map(|(field, it)| samples.spell(*field, it));
        let [name, detail, title] = [(); 3].map(|()| texts.next().flatten());
        let name = name.unwrap_or(NONE.into());
        let name = title.map_or(name.clone(), |title| format!("{name} {title}").into());
        self.number(name, detail, by == Grouping::Rank)
    }

    fn number(&mut self, name: Text, detail: Option<Text>, is_place: bool) -> u32 {
        let key = (name.clone(), detail.clone().filter(|_| !(is_place && self.ignores_places)));
        *self.numbers.entry(key).or_insert_with(|| {
            self.all.push((name, detail));
            self.all.len() as u32 - 1
        })
    }
}

/// Without its folder, which differs between builds. The function tells namesakes apart.
fn line_of(frame: &FrameRow) -> Text {
    match frame.file.as_ref().zip(frame.line) {
        Some((path, line)) => format!("{}:{line}", path.rsplit('/').next().unwrap_or(path)).into(),
        None => format!("{} (no line)", frame.function).into(),
    }
}
