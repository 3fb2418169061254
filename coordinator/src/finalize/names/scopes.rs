//! The namespaces and classes around a C++ function. GCC gives no mangled name to one that has
//! internal linkage, and without its scope every lambda would be `operator()`.

use std::ops::Range;

use anyhow::Result;
use fleetprof_shared::elf::Bytes;
use gimli::constants::*;
use gimli::{AttributeValue, Reader, UnitOffset, UnitRef};

/// From an inlined call to its function, and from that to its declaration, is two.
const MOST_REFERENCES: usize = 4;

/// One unit's scopes, outermost first: the entries inside each, and where its own entry is.
pub struct Scopes(Vec<(Range<usize>, UnitOffset)>);

impl Scopes {
    pub fn read(unit: UnitRef<'_, Bytes>) -> Result<Self> {
        let (mut entries, mut scopes) = (unit.entries_raw(None)?, Vec::<(Range<usize>, _)>::new());
        let mut open: Vec<(isize, usize)> = Vec::new();
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            while let Some((_, scope)) = open.pop_if(|(outer, _)| *outer >= depth) {
                scopes[scope].0.end = offset.0;
            }
            let Some(kind) = entries.read_abbreviation()? else { continue };
            entries.skip_attributes(kind.attributes())?;
            let scope_tags = [
                DW_TAG_namespace,
                DW_TAG_class_type,
                DW_TAG_structure_type,
                DW_TAG_union_type,
                DW_TAG_subprogram,
            ];
            if kind.has_children() && scope_tags.contains(&kind.tag()) {
                open.push((depth, scopes.len()));
                scopes.push((offset.0 + 1..usize::MAX, offset));
            }
        }
        Ok(Self(scopes))
    }

    /// Such as `(anonymous namespace)::Grid::`, for a function or a call of it.
    pub fn prefix(&self, unit: UnitRef<'_, Bytes>, function: UnitOffset) -> Result<String> {
        let (declared, mut prefix) = (declaration(unit, function)?, String::new());
        for (_, scope) in self.0.iter().filter(|(inside, _)| inside.contains(&declared.0)) {
            let entry = unit.entry(declaration(unit, *scope)?)?;
            match entry.attr_value(DW_AT_name) {
                Some(name) => prefix += &unit.attr_string(name)?.to_string_lossy()?,
                None if entry.tag() == DW_TAG_namespace => prefix += "(anonymous namespace)",
                None => prefix += "{unnamed type}",
            }
            prefix += "::";
        }
        Ok(prefix)
    }
}

fn declaration(unit: UnitRef<'_, Bytes>, mut offset: UnitOffset) -> Result<UnitOffset> {
    for _ in 0..MOST_REFERENCES {
        let entry = unit.entry(offset)?;
        match entry.attr_value(DW_AT_abstract_origin).or(entry.attr_value(DW_AT_specification)) {
            Some(AttributeValue::UnitRef(next)) => offset = next,
            // It is declared in another unit, and so in none of this one's scopes.
            Some(_) => return Ok(UnitOffset(0)),
            None => break,
        }
    }
    Ok(offset)
}
