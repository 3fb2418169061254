//! What tells one build of a binary from another, and whether a debug file belongs to it.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Elf;
use crate::batch::FileOffset;

pub const SYSTEM_DEBUG_FOLDER: &str = "/usr/lib/debug";

const LONGEST_FILE_NAME: usize = 255;

/// Enough to find and use a debug file without the binary itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// In hex.
    pub build_id: Option<String>,
    pub debug_link: Option<DebugLink>,
    pub code: Vec<CodeSegment>,
}

/// Linkers differ in whether a segment's offset and address are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CodeSegment {
    pub offset: u64,
    pub address: u64,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DebugLink {
    pub file_name: String,
    pub checksum: u32,
}

impl DebugLink {
    pub(super) fn parse(section: &[u8]) -> Option<Self> {
        let (name, checksum) = section.split_last_chunk()?;
        let file_name = str::from_utf8(name.split(|byte| *byte == 0).next()?).ok()?;
        ((1..=LONGEST_FILE_NAME).contains(&file_name.len()) && !file_name.contains('/'))
            .then(|| Self { file_name: file_name.into(), checksum: u32::from_le_bytes(*checksum) })
    }
}

impl Identity {
    /// The address that the binary's own tables use for this place in its file.
    pub fn address_of(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        let within = |code: &CodeSegment| {
            let into = offset.checked_sub(code.offset).filter(|into| *into < code.size)?;
            code.address.checked_add(into)
        };
        self.code.iter().find_map(within)
    }

    pub fn offset_of(&self, address: u64) -> Option<FileOffset> {
        let within = |code: &CodeSegment| {
            let into = address.checked_sub(code.address).filter(|into| *into < code.size)?;
            code.offset.checked_add(into)
        };
        self.code.iter().find_map(within).map(FileOffset)
    }

    /// Says why not, unless `candidate` holds symbols or debug info of this very build.
    pub fn accept(&self, candidate: &Elf) -> Result<()> {
        if let Some(damage) = &candidate.damage {
            bail!("{damage}");
        }
        let is_ours = match (&self.build_id, &candidate.identity.build_id, &self.debug_link) {
            // A build ID can be set by hand, and then stays the same while the code moves.
            (Some(ours), Some(theirs), _) => {
                let layout = |code: &CodeSegment| (code.address, code.size);
                ours == theirs
                    && self.code.iter().map(layout).eq(candidate.identity.code.iter().map(layout))
            }
            (.., Some(link)) => checksum(candidate)? == link.checksum,
            _ => false,
        };
        ensure!(is_ours, "it is from another build");
        Ok(())
    }
}

fn checksum(elf: &Elf) -> Result<u32> {
    let (mut hasher, mut buffer, mut offset) = (crc32fast::Hasher::new(), vec![0; 256 << 10], 0);
    while let length @ 1.. = elf.file.read_at(&mut buffer, offset)? {
        hasher.update(&buffer[..length]);
        offset += length as u64;
    }
    Ok(hasher.finalize())
}

pub fn ignored_debug_file(path: &Path, module: &str, cause: &anyhow::Error) -> String {
    format!("ignored {} as a debug file for {module}, because {cause:#}", path.display())
}

/// Where a folder of debug files keeps the one with this build ID.
pub fn build_id_path(folder: &Path, build_id: &str) -> Option<PathBuf> {
    let is_hex = build_id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let (first, rest) = build_id.split_at_checked(2).filter(|_| is_hex)?;
    Some(folder.join(format!(".build-id/{first}/{rest}.debug")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_link_nor_a_build_id_leads_out_of_its_folder() {
        assert_eq!(DebugLink::parse(b"app.debug\0\0\0\x01\0\0\0").unwrap().checksum, 1);
        assert_eq!(DebugLink::parse(b"../../x\0\x01\0\0\0"), None);
        assert_eq!(build_id_path("d".as_ref(), "ab12"), Some("d/.build-id/ab/12.debug".into()));
        assert_eq!(build_id_path("d".as_ref(), "../../x"), None);
    }
}
