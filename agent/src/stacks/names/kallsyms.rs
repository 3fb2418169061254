//! The kernel's symbols. Reading them costs as much as 20,000 samples do, so an agent keeps them,
//! compressed, for as long as the same modules are loaded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use fleetprof_shared::threads::lock;

const BLOCK_SYMBOLS: usize = 128;

/// The kernel prints each address at the full width of a pointer.
const ADDRESS_DIGITS: usize = 2 * size_of::<usize>();

static KEPT: Mutex<Option<Arc<Table>>> = Mutex::new(None);

#[derive(Default)]
pub struct Table {
    /// Each with its first address. Unpacked, it has an address and a line with the name for each symbol.
    blocks: Vec<(u64, Box<[u8]>)>,
    /// Symbols have no sizes. They follow each other only within the kernel's text and within each
    /// module, so code elsewhere, such as BPF programs, stays unnamed.
    text: Range<u64>,
    modules: Vec<(String, Range<u64>)>,
}

impl Table {
    pub fn current() -> Arc<Self> {
        let modules = extents(&fs::read_to_string("/proc/modules").unwrap_or_default());
        let mut kept = lock(&KEPT);
        kept.take_if(|table| table.is_empty() || table.modules != modules);
        let parse = |file| Self::parse(BufReader::with_capacity(1 << 16, file), modules);
        let read = || Arc::new(File::open("/proc/kallsyms").map(parse).unwrap_or_default());
        kept.get_or_insert_with(read).clone()
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    fn parse(mut kallsyms: impl BufRead, modules: Vec<(String, Range<u64>)>) -> Self {
        let (mut line, mut text) = (Vec::new(), 0..0);
        let (mut symbols, mut names) = (Vec::new(), Vec::new());
        while kallsyms.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            if let Some((address, name)) = code_symbol(&line) {
                match name {
                    b"_stext" => text.start = address,
                    b"_etext" => text.end = address,
                    _ => {}
                }
                symbols.push((address, names.len()..names.len() + name.len()));
                names.extend_from_slice(name);
            }
            line.clear();
        }
        // Of several names for one address, those with underscores are markers or aliases.
        symbols.sort_by_key(|(address, name)| (*address, names[name.start] == b'_'));
        symbols.dedup_by_key(|(address, _)| *address);
        let mut packer = zstd::bulk::Compressor::new(1).ok();
        let pack = |symbols: &[(u64, Range<usize>)]| {
            line.clear();
            for (address, name) in symbols {
                line.extend(address.to_le_bytes());
                line.extend_from_slice(&names[name.clone()]);
                line.push(b'\n');
            }
            Some((symbols[0].0, packer.as_mut()?.compress(&line).ok()?[..].into()))
        };
        let blocks = symbols.chunks(BLOCK_SYMBOLS).map(pack).collect::<Option<_>>();
        Self { blocks: blocks.unwrap_or_default(), text, modules }
    }

    /// The name, and how far into it the address is.
    pub fn find(&self, address: u64) -> Option<(String, u64)> {
        let before = &self.blocks[..self.blocks.partition_point(|(first, _)| *first <= address)];
        let (_, packed) = before.last()?;
        let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
        let block = zstd::bulk::decompress(packed, size as usize).ok()?;
        let mut rest = &block[..];
        let symbols = std::iter::from_fn(|| {
            let (start, after) = rest.split_first_chunk()?;
            let name = &after[..after.iter().position(|byte| *byte == b'\n')?];
            rest = &after[name.len() + 1..];
            Some((u64::from_le_bytes(*start), name))
        });
        let (start, name) = symbols.take_while(|(start, _)| *start <= address).last()?;
        let mut extents = self.modules.iter().map(|(_, extent)| extent).chain([&self.text]);
        let is_within = extents.any(|extent| extent.contains(&start) && extent.contains(&address));
        is_within.then(|| (String::from_utf8_lossy(name).into_owned(), address - start))
    }
}

/// From a line `ADDRESS KIND NAME`, with a tab and `[MODULE]` after a module's symbol.
fn code_symbol(line: &[u8]) -> Option<(u64, &[u8])> {
    let (address, [b' ', kind, b' ', rest @ ..]) = line.split_at_checked(ADDRESS_DIGITS)? else {
        return None;
    };
    let name = match rest.trim_ascii_end() {
        in_module @ [.., b']'] => in_module.split(|byte| *byte == b'\t').next()?,
        name => name,
    };
    // On aarch64 the end of the text can count as data.
    if !matches!(kind, b't' | b'T' | b'w' | b'W') && name != b"_etext" {
        return None;
    }
    let address = u64::from_str_radix(str::from_utf8(address).ok()?, 16).ok()?;
    (address != 0 && !name.is_empty()).then_some((address, name))
}

fn extents(loaded_modules: &str) -> Vec<(String, Range<u64>)> {
    let extent = |line: &str| {
        let words: Vec<_> = line.split_ascii_whitespace().collect();
        let start = u64::from_str_radix(words.get(5)?.strip_prefix("0x")?, 16).ok()?;
        Some((words[0].to_owned(), start..start.checked_add(words[1].parse().ok()?)?))
    };
    loaded_modules.lines().filter_map(extent).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_names_only_its_own_part_of_the_kernel() {
        let lines = [
            "100 T _stext",
            "100 T first",
            "180 t second",
            "1c0 D data",
            "200 D _etext",
            "900 t in_module\t[ext4]",
        ];
        let kallsyms = String::from_iter(lines.map(|line| format!("0000000000000{line}\n")));
        let table = Table::parse(kallsyms.as_bytes(), extents("ext4 256 1 - Live 0x900\n"));
        let found = [0x108, 0x1d0, 0x250, 0x910, 0xa00].map(|address| table.find(address));
        let named = |name: &str, offset| Some((name.to_owned(), offset));
        assert_eq!(
            found,
            [named("first", 8), named("second", 0x50), None, named("in_module", 16), None]
        );
    }

    #[test]
    fn symbols_are_found_in_every_block_whatever_their_order() {
        // Among these addresses are some with the byte of a newline.
        let symbols = (1..=1000).rev().map(|number| format!("{:016x} t f{number}\n", number * 10));
        let kallsyms = format!(
            "{:016x} T _stext\n{:016x} T _etext\n{}",
            0xa,
            0xffff,
            String::from_iter(symbols)
        );
        let table = Table::parse(kallsyms.as_bytes(), Vec::new());
        for address in 10..10_010 {
            assert_eq!(table.find(address), Some((format!("f{}", address / 10), address % 10)));
        }
        assert_eq!(table.find(9), None);
    }
}
