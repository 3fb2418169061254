//! An open ELF file, and whether it is still what it was.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fleetprof_shared::batch::Content;
use fleetprof_shared::digest::Hasher;
use fleetprof_shared::elf::Elf;
use fleetprof_shared::limits::BINARY_BYTES;

/// One state of one file. Its inode cannot be used again while it is held.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileKey {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for FileKey {
    fn from(found: Metadata) -> Self {
        let modified = (found.mtime(), found.mtime_nsec());
        Self { device: found.dev(), inode: found.ino(), size: found.len(), modified }
    }
}

pub struct HeldFile {
    pub elf: Elf,
    pub key: FileKey,
}

impl HeldFile {
    pub fn hold(file: File) -> Result<Self> {
        Ok(Self { key: file.metadata()?.into(), elf: Elf::read(Arc::new(file))? })
    }

    /// False once the file has been rewritten in place.
    pub fn is_unchanged(&self) -> bool {
        self.elf.file.metadata().is_ok_and(|now| FileKey::from(now) == self.key)
    }

    pub fn is_linked(&self) -> bool {
        self.elf.file.metadata().is_ok_and(|now| now.nlink() > 0)
    }

    pub fn content(&self) -> Result<Content> {
        ensure!(self.key.size <= BINARY_BYTES, "it is larger than {} GiB", BINARY_BYTES >> 30);
        let (mut file, mut hasher) = (&*self.elf.file, Hasher::default());
        file.rewind()?;
        let size = io::copy(
            &mut BufReader::with_capacity(256 << 10, file.take(self.key.size)),
            &mut hasher,
        )?;
        ensure!(self.is_unchanged(), "it was rewritten while in use");
        Ok(Content { digest: hasher.finish(), size })
    }
}
