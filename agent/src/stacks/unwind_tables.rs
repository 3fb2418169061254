//! One binary's DWARF unwind tables. They are copied, not mapped: a mapped file that its owner
//! truncates would raise SIGBUS here.
//!
//! The tables work in the binary's own addresses, so all processes share them and their cache,
//! and a change of mappings invalidates nothing.

use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use fleetprof_shared::batch::FileOffset;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext, UnwindSection,
};
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as Le, ReadCache};
use rustc_hash::FxHashMap;

/// The dynamic loader's start-up code has no unwind entry. It lies this near to its entry point.
const START_UP_BYTES: u64 = 128;

type Bytes = Rc<[u8]>;

/// A section's address and content.
type Section = Option<(u64, Bytes)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// A thread begins here.
    Outermost,
    /// The tables say where the caller is.
    Described,
    Undescribed,
}

pub struct UnwindTables {
    pub build_id: Option<String>,
    /// The file offsets of each executable segment, and its address. Linkers differ in whether
    /// the two are equal.
    code: Vec<(Range<u64>, u64)>,
    entry: u64,
    eh_frame: Section,
    eh_frame_hdr: Section,
    unwinder: UnwinderX86_64<Bytes>,
    cache: CacheX86_64,
    kinds: FxHashMap<u64, FrameKind>,
}

impl UnwindTables {
    pub fn read(file: &File) -> Result<Self> {
        let data = &ReadCache::new(file);
        let header = FileHeader64::<Le>::parse(data)?;
        let (mut code, mut build_id) = (Vec::new(), None);
        for segment in header.program_headers(Le, data)? {
            if segment.p_type(Le) == PT_LOAD && segment.p_flags(Le) & PF_X != 0 {
                let (offset, size) = segment.file_range(Le);
                code.push((offset..offset.saturating_add(size), segment.p_vaddr(Le)));
            }
            for note in
                segment.notes(Le, data).ok().flatten().into_iter().flatten().map_while(Result::ok)
            {
                if note.name() == ELF_NOTE_GNU && note.n_type(Le) == NT_GNU_BUILD_ID {
                    build_id = Some(hex::encode(note.desc()));
                }
            }
        }
        let sections = header.sections(Le, data)?;
        let section = |name: &str| -> Section {
            let (_, section) = sections.section_by_name(Le, name.as_bytes())?;
            Some((section.sh_addr(Le), section.data(Le, data).ok()?.into()))
        };
        let (eh_frame, eh_frame_hdr) = (section(".eh_frame"), section(".eh_frame_hdr"));

        let range = |section: &Section| {
            section.as_ref().map(|(at, bytes)| *at..at.saturating_add(bytes.len() as u64))
        };
        let bytes = |section: &Section| section.as_ref().map(|(_, bytes)| bytes.clone());
        let lowest =
            code.iter().map(|(_, address)| *address).min().ok_or_else(|| anyhow!("no code"))?;
        let info = ExplicitModuleSectionInfo {
            eh_frame_svma: range(&eh_frame),
            eh_frame: bytes(&eh_frame),
            eh_frame_hdr_svma: range(&eh_frame_hdr),
            eh_frame_hdr: bytes(&eh_frame_hdr),
            ..Default::default()
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(Module::new(String::new(), lowest..u64::MAX, 0, info));
        Ok(Self {
            build_id,
            code,
            entry: header.e_entry(Le),
            eh_frame,
            eh_frame_hdr,
            unwinder,
            cache: CacheX86_64::new(),
            kinds: FxHashMap::default(),
        })
    }

    pub fn address_of(&self, FileOffset(offset): FileOffset) -> Option<u64> {
        let (offsets, address) = self.code.iter().find(|(offsets, _)| offsets.contains(&offset))?;
        address.checked_add(offset - offsets.start)
    }

    /// Moves the registers to the caller, and returns the return address.
    pub fn step(
        &mut self,
        address: FrameAddress,
        registers: &mut UnwindRegsX86_64,
        read_stack: &mut impl FnMut(u64) -> Result<u64, ()>,
    ) -> Result<Option<u64>, framehop::Error> {
        self.unwinder.unwind_frame(address, registers, &mut self.cache, read_stack)
    }

    /// framehop falls back to frame pointers in silence, so neither its stopping nor its failing
    /// says what the tables know. This does.
    pub fn kind_of(&mut self, address: u64) -> FrameKind {
        if let Some(known) = self.kinds.get(&address) {
            return *known;
        }
        let at_entry = self.entry != 0 && address.wrapping_sub(self.entry) < START_UP_BYTES;
        let kind = match self.has_no_caller(address) {
            Some(true) => FrameKind::Outermost,
            Some(false) => FrameKind::Described,
            None if at_entry => FrameKind::Outermost,
            None => FrameKind::Undescribed,
        };
        self.kinds.insert(address, kind);
        kind
    }

    /// `None` if the tables say nothing about the address.
    fn has_no_caller(&self, address: u64) -> Option<bool> {
        let (at, bytes) = self.eh_frame.as_ref()?;
        let frames = EhFrame::new(bytes, LittleEndian);
        let mut bases = BaseAddresses::default().set_eh_frame(*at);
        let entry = match &self.eh_frame_hdr {
            Some((at, bytes)) => {
                bases = bases.set_eh_frame_hdr(*at);
                let index = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok()?;
                index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
            }
            None => frames.fde_for_address(&bases, address, EhFrame::cie_from_offset),
        };
        let mut context = UnwindContext::new();
        let row =
            entry.ok()?.unwind_info_for_address(&frames, &bases, &mut context, address).ok()?;
        Some(matches!(row.register(gimli::X86_64::RA), None | Some(RegisterRule::Undefined)))
    }
}
