//! A program's arena, mapped into the agent.

#![expect(unsafe_code)]

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, Ordering};

use fleetprof_markers::{Arena, LONGEST_NAME, MAGIC, Name};
use fleetprof_shared::files::path_of_descriptor;
use rustix::fs::{SealFlags, fcntl_get_seals, fstatfs};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const RESERVED: usize = size_of::<Arena>() + align_of::<Arena>();

pub const TOO_MANY_NAMES: &str = "[too many names]";

pub struct Source {
    /// No other in this agent has had it.
    pub id: u64,
    file: File,
    reservation: NonNull<std::ffi::c_void>,
}

// SAFETY: the memory is reached only as atomics.
unsafe impl Send for Source {}
// SAFETY: as above.
unsafe impl Sync for Source {}

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    NotReady,
    /// It is not laid out as this agent's own library would have it.
    Alien,
    /// Another recording reads it, or is about to.
    Taken,
    Unreachable,
}

impl Source {
    /// `ticket` is that of this recording's invitation, or zero.
    pub fn map(file: File, ticket: u64) -> Result<Self, Refusal> {
        static MAPPED: AtomicU64 = AtomicU64::new(0);
        // Touching a page that the file has lost, or one of hugetlbfs, could kill the agent.
        let is_sound = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fstatfs(&file).is_ok_and(|it| it.f_type as u64 == libc::TMPFS_MAGIC as u64)
            && file.metadata().is_ok_and(|it| it.size() == size_of::<Arena>() as u64);
        if !is_sound {
            return Err(Refusal::Alien);
        }
        let (none, access) = (ProtFlags::empty(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: this is a new mapping.
        let reserved = unsafe { mmap_anonymous(null_mut(), RESERVED, none, MapFlags::PRIVATE) };
        let reservation = reserved.ok().and_then(NonNull::new).ok_or(Refusal::Unreachable)?;
        let this = Self { id: MAPPED.fetch_add(1, Ordering::Relaxed), file, reservation };
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces a part of our own reservation.
        unsafe { mmap(this.address().cast(), size_of::<Arena>(), access, flags, &this.file, 0) }
            .map_err(|_| Refusal::Alien)?;

        let header = &this.arena().header;
        let is_expected_elsewhere = || {
            ![0, ticket].contains(&header.ticket.load(Relaxed))
                && this.arena().is_watched()
                && header.is_greeted.load(Relaxed) == 0
        };
        match header.magic.load(Acquire) {
            0 => return Err(Refusal::NotReady),
            MAGIC if is_expected_elsewhere() => return Err(Refusal::Taken),
            MAGIC => {}
            _ => return Err(Refusal::Alien),
        }
        match this.file.try_lock() {
            Ok(()) => Ok(this),
            Err(TryLockError::WouldBlock) => Err(Refusal::Taken),
            Err(TryLockError::Error(_)) => Err(Refusal::Unreachable),
        }
    }

    /// `path` is one of the links in `/proc`, which by now may lead to anything.
    pub fn open(path: &str, inode: u64) -> Option<File> {
        let handle = rustix::fs::open(
            path,
            rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
            rustix::fs::Mode::empty(),
        );
        let handle = File::from(handle.ok()?);
        let is_in_memory = fstatfs(&handle).ok()?.f_type as u64 == libc::TMPFS_MAGIC as u64;
        let is_it = |it: std::fs::Metadata| it.is_file() && it.ino() == inode && it.nlink() == 0;
        (is_in_memory && handle.metadata().is_ok_and(is_it)).then_some(())?;
        File::options().read(true).write(true).open(path_of_descriptor(&handle)).ok()
    }

    fn address(&self) -> *mut Arena {
        let start = self.reservation.as_ptr();
        start.map_addr(|address| address.next_multiple_of(align_of::<Arena>())).cast()
    }

    pub fn arena(&self) -> &Arena {
        // SAFETY: it is mapped, aligned and of that size, and any bytes make a valid arena.
        unsafe { &*self.address() }
    }

    pub fn text(&self, name: Name) -> Option<String> {
        let words = match name {
            Name::NONE => return None,
            Name::OVERFLOW => return Some(TOO_MANY_NAMES.into()),
            Name(place) => self.arena().names.get(place as usize..)?,
        };
        let length = (words.first()?.load(Relaxed) as usize).min(LONGEST_NAME);
        let bytes = words[1..].iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
        Some(String::from_utf8_lossy(&Vec::from_iter(bytes.take(length))).into_owned())
    }

    /// Gives the program its memory back, and lets another recording in. Names can still be read.
    pub fn release(&self) {
        let arena = self.arena();
        for (taken, chunks) in arena.taken.iter().zip(arena.chunks.0.chunks(64)) {
            // A chunk that is zeroed while a thread has it would stay taken for good.
            if taken.compare_exchange(0, u64::MAX, Acquire, Relaxed).is_ok() {
                let start = chunks.as_ptr().cast_mut().cast();
                // SAFETY: the pages stay mapped, and read as zeroes.
                let _ = unsafe { madvise(start, size_of_val(chunks), Advice::LinuxRemove) };
                taken.store(0, Ordering::Release);
            }
        }
        let _ = self.file.unlock();
    }

    /// An arena that no program has, for tests to write to.
    pub fn blank() -> Self {
        use rustix::fs::{MemfdFlags, fcntl_add_seals, memfd_create};
        use std::os::unix::fs::FileExt;

        let file = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(size_of::<Arena>() as u64).unwrap();
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        file.write_all_at(&MAGIC.to_ne_bytes(), 0).unwrap();
        Self::map(file, 0).unwrap()
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any more.
        let _ = unsafe { munmap(self.reservation.as_ptr(), RESERVED) };
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, fcntl_add_seals, memfd_create};

    use super::*;

    #[test]
    fn memory_that_could_vanish_or_is_of_another_version_is_refused() {
        let refusal = |size: usize, seals, magic: &[u8]| {
            let mut file = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
            std::io::Write::write_all(&mut file, magic).unwrap();
            file.set_len(size as u64).unwrap();
            fcntl_add_seals(&file, seals).unwrap();
            Source::map(file, 0).err()
        };
        let (size, sealed, magic) = (size_of::<Arena>(), SealFlags::SHRINK, MAGIC.to_ne_bytes());
        assert_eq!(refusal(size, sealed, &magic), None);
        assert_eq!(refusal(size, SealFlags::empty(), &magic), Some(Refusal::Alien));
        assert_eq!(refusal(size / 2, sealed, &magic), Some(Refusal::Alien));
        assert_eq!(refusal(size, sealed, b"fleetIT0"), Some(Refusal::Alien));
        assert_eq!(refusal(size, sealed, b""), Some(Refusal::NotReady));
    }

    #[test]
    fn a_name_is_cut_to_the_limit_whatever_its_length_says() {
        let source = Source::blank();
        let name = source.arena().add_name("é\0\n".as_bytes());
        assert_eq!(source.text(name).unwrap(), "é\0\n");
        source.arena().names[name.0 as usize].store(u64::MAX, Relaxed);
        assert_eq!(source.text(name).unwrap().len(), LONGEST_NAME);
        assert_eq!(source.text(Name(u32::MAX)), None);
    }
}
