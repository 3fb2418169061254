//! Numbers the strings, mappings, functions and locations that samples refer to, on first use.

use rustc_hash::FxHashMap;

use super::messages::{Function, Line, Location, Mapping, Profile};
use crate::render::printable;
use crate::samples::Stacks;
use crate::tables::FrameRow;

pub struct Catalog<'a> {
    stacks: &'a Stacks,
    /// What has been numbered since it was last taken.
    pub unwritten: Profile,
    strings: FxHashMap<String, i64>,
    functions: FxHashMap<[i64; 2], u64>,
    locations: FxHashMap<&'a [u32], u64>,
    /// They grow with their locations, and so are written last.
    mappings: FxHashMap<[i64; 2], (&'a str, Mapping)>,
}

impl<'a> Catalog<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        let (unwritten, strings, functions, locations, mappings) = Default::default();
        let mut catalog = Self { stacks, unwritten, strings, functions, locations, mappings };
        // The format reserves the first place for it.
        catalog.string("");
        catalog
    }

    /// pprof prints names to the terminal as they are.
    pub fn string(&mut self, text: &str) -> i64 {
        self.strings.get(text).copied().unwrap_or_else(|| {
            let place = self.strings.len() as i64;
            self.strings.insert(text.to_owned(), place);
            self.unwritten.string_table.push(printable(text).into_owned());
            place
        })
    }

    /// A location is one instruction: a frame, with the calls that are inlined into it there.
    pub fn locations_of(&mut self, stack: usize) -> Vec<u64> {
        let stacks = self.stacks;
        let groups =
            stacks.places(stack).split_inclusive(|it| !stacks.frames[*it as usize].inlined);
        groups.map(|places| self.location(places)).collect()
    }

    /// pprof takes the first for the program itself.
    pub fn into_mappings(self) -> Vec<Mapping> {
        let mut mappings = Vec::from_iter(self.mappings.into_values());
        mappings.sort_by_key(|(name, it)| (name.starts_with('[') || name.contains(".so"), it.id));
        mappings.into_iter().map(|(_, mapping)| mapping).collect()
    }

    fn location(&mut self, places: &'a [u32]) -> u64 {
        if let Some(id) = self.locations.get(places) {
            return *id;
        }
        let (id, frames) = (self.locations.len() as u64 + 1, &self.stacks.frames);
        self.locations.insert(places, id);
        let line = places.iter().map(|place| self.line(&frames[*place as usize])).collect();
        let innermost = &frames[places[0] as usize];
        let (mapping_id, address) = (self.mapping(innermost), innermost.file_offset as u64);
        self.unwritten.location.push(Location { id, mapping_id, address, line });
        id
    }

    fn line(&mut self, frame: &FrameRow) -> Line {
        let key @ [name, filename] =
            [&frame.function, frame.file.as_deref().unwrap_or_default()].map(|it| self.string(it));
        let id = self.functions.len() as u64 + 1;
        let function_id = *self.functions.entry(key).or_insert_with(|| {
            self.unwritten.function.push(Function { id, name, filename });
            id
        });
        Line { function_id, line: frame.line.unwrap_or(0) }
    }

    /// Each binary is mapped at 0, so that an address is an offset in its file.
    fn mapping(&mut self, frame: &'a FrameRow) -> u64 {
        let key @ [filename, build_id] =
            [&frame.module, frame.build_id.as_deref().unwrap_or_default()]
                .map(|it| self.string(it));
        let id = self.mappings.len() as u64 + 1;
        let blank = Mapping { id, filename, build_id, has_functions: true, ..Mapping::default() };
        let (_, mapping) = self.mappings.entry(key).or_insert((&frame.module, blank));
        mapping.memory_limit =
            mapping.memory_limit.max((frame.file_offset as u64).saturating_add(1));
        mapping.has_filenames |= frame.file.is_some();
        mapping.has_line_numbers |= frame.line.is_some();
        mapping.has_inline_frames |= frame.inlined;
        mapping.id
    }
}
