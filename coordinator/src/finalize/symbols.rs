//! Function names from one binary's ELF symbol tables. A wrong name is worse than none, so a
//! symbol names only the bytes that it is known to cover.

use std::fs::File;
use std::ops::Range;

use anyhow::Result;
use cpp_demangle::DemangleOptions;
use fleetprof_shared::batch::FileOffset;
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::elf::{
    FileHeader32, FileHeader64, PF_X, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STB_LOCAL, STT_FUNC,
    STT_GNU_IFUNC,
};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, FileKind, ReadCache};
use serde::{Deserialize, Serialize};

/// How many symbols back to look for one that encloses smaller ones.
const NESTING: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Name {
    Function(String),
    /// Where the function begins if the unwind tables say, so that its samples stay together.
    /// Otherwise the frame's own offset.
    Unnamed(FileOffset),
}

struct Symbol {
    addresses: Range<u64>,
    /// Into `Symbols::strings`.
    name: Range<usize>,
    is_local: bool,
}

#[derive(Default)]
pub struct Symbols {
    /// The file offsets of each executable segment, and its address.
    code: Vec<(Range<u64>, u64)>,
    /// By start, with one name for each.
    symbols: Vec<Symbol>,
    strings: Vec<u8>,
    /// The extent of each function that has an unwind entry, by start.
    extents: Vec<Range<u64>>,
}

impl Symbols {
    pub fn read(file: &File) -> Result<Self> {
        let data = &ReadCache::new(file);
        match FileKind::parse(data)? {
            FileKind::Elf32 => Self::read_as::<FileHeader32<Endianness>>(data),
            _ => Self::read_as::<FileHeader64<Endianness>>(data),
        }
    }

    fn read_as<Elf: FileHeader>(data: &ReadCache<&File>) -> Result<Self> {
        let header = Elf::parse(data)?;
        let endian = header.endian()?;
        let mut this = Self::default();
        for segment in header.program_headers(endian, data)? {
            if segment.p_type(endian) == PT_LOAD && segment.p_flags(endian) & PF_X != 0 {
                let (offset, size) = segment.file_range(endian);
                this.code
                    .push((offset..offset.saturating_add(size), segment.p_vaddr(endian).into()));
            }
        }
        let sections = header.sections(endian, data)?;
        if let Some((_, section)) = sections.section_by_name(endian, b".eh_frame") {
            let bytes = section.data(endian, data).unwrap_or_default();
            this.extents = extents(bytes, section.sh_addr(endian).into(), header.is_type_64());
        }
        for table in sections
            .iter()
            .filter(|section| [SHT_SYMTAB, SHT_DYNSYM].contains(&section.sh_type(endian)))
        {
            let base = this.strings.len();
            this.strings.extend(sections.section(table.link(endian))?.data(endian, data)?);
            for symbol in table.data_as_array::<Elf::Sym, _>(endian, data)? {
                if [STT_FUNC, STT_GNU_IFUNC].contains(&symbol.st_type())
                    && !symbol.is_undefined(endian)
                {
                    let (start, size) =
                        (symbol.st_value(endian).into(), symbol.st_size(endian).into());
                    this.add(
                        start,
                        size,
                        base + symbol.st_name(endian) as usize,
                        symbol.st_bind() == STB_LOCAL,
                    );
                }
            }
        }
        // Of several names for one function, people know `malloc` better than `__libc_malloc`.
        let strings = &this.strings;
        this.symbols.sort_by_key(|symbol| {
            let name = &strings[symbol.name.clone()];
            (
                symbol.addresses.start,
                name.iter().take_while(|byte| **byte == b'_').count(),
                symbol.is_local,
                name.len(),
                name,
            )
        });
        this.symbols.dedup_by_key(|symbol| symbol.addresses.start);
        Ok(this)
    }

    fn add(&mut self, start: u64, size: u64, name_at: usize, is_local: bool) {
        // Hand-written assembly often gives no size. The unwind tables may know it.
        let extent = || {
            self.extent_of(start).filter(|extent| extent.start == start).map(|extent| extent.end)
        };
        let end = if size > 0 { start.checked_add(size) } else { extent() };
        // A version, as in `memcpy@@GLIBC_2.14`, is no part of the name.
        let length = self
            .strings
            .get(name_at..)
            .and_then(|rest| rest.iter().position(|byte| matches!(byte, 0 | b'@')));
        if let Some((end, length @ 1..)) = end.zip(length) {
            self.symbols.push(Symbol {
                addresses: start..end,
                name: name_at..name_at + length,
                is_local,
            });
        }
    }

    fn extent_of(&self, address: u64) -> Option<&Range<u64>> {
        let before =
            &self.extents[..self.extents.partition_point(|extent| extent.start <= address)];
        before.last().filter(|extent| extent.contains(&address))
    }

    pub fn name(&self, offset: FileOffset) -> Name {
        let Some((offsets, base)) =
            self.code.iter().find(|(offsets, _)| offsets.contains(&offset.0))
        else {
            return Name::Unnamed(offset);
        };
        let address = base.wrapping_add(offset.0 - offsets.start);
        let before = &self.symbols
            [..self.symbols.partition_point(|symbol| symbol.addresses.start <= address)];
        match before.iter().rev().take(NESTING).find(|symbol| symbol.addresses.contains(&address)) {
            Some(symbol) => Name::Function(demangle(&String::from_utf8_lossy(
                &self.strings[symbol.name.clone()],
            ))),
            None => {
                let into_function =
                    self.extent_of(address).map_or(0, |extent| address - extent.start);
                Name::Unnamed(FileOffset(offset.0.saturating_sub(into_function)))
            }
        }
    }
}

fn extents(eh_frame: &[u8], address: u64, is_64_bit: bool) -> Vec<Range<u64>> {
    let mut section = EhFrame::new(eh_frame, LittleEndian);
    section.set_address_size(if is_64_bit { 8 } else { 4 });
    let bases = BaseAddresses::default().set_eh_frame(address);
    let (mut entries, mut extents) = (section.entries(&bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(EhFrame::cie_from_offset)
        {
            extents.push(function.initial_address()..function.end_address());
        }
    }
    extents.sort_by_key(|extent| extent.start);
    extents
}

/// Without Rust's hashes, and without C++ parameter and return types.
fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    // The prefix matters: a C function named `f` would otherwise come out as `float`.
    let cpp = name
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok());
    cpp.flatten().unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_rust_and_cpp_and_leaves_c_alone() {
        let cases = [
            ("_ZN4heat5solve17h0123456789abcdefE", "heat::solve"),
            ("_RNvCs1234_4heat5solve", "heat::solve"),
            ("_ZN4heat4GridIdE5relaxEi", "heat::Grid<double>::relax"),
            ("_Z5solvev", "solve"),
            ("f", "f"),
            ("_Zebra", "_Zebra"),
        ];
        for (mangled, expected) in cases {
            assert_eq!(demangle(mangled), expected);
        }
    }
}
