//! Code that a program has mapped a second time, away from the rest of its module. V8 does that, to
//! have its built-in functions near the code that it generates.
//!
//! Such a mapping has a bias of its own, which holds for its code and for none of the module's data.

use super::locate::{Fingerprint, Loaded};
use crate::elf::Elf;
use crate::sys::page_size;
use crate::target::Process;
use crate::target::maps::Mapping;

/// So many of the mapping's first bytes are its fingerprint.
const FINGERPRINT_SIZE: usize = 256;

pub struct SecondMapping<'a> {
    /// The module where the loader has put it.
    pub original: Loaded<'a>,
    pub bias: u64,
    /// That of the original would not show that this mapping has gone.
    pub fingerprint: Fingerprint,
    offset: u64,
}

impl<'a> SecondMapping<'a> {
    /// `mapping` is one that no module nearby explains.
    pub fn find(
        process: &Process,
        mapping: &Mapping,
        mappings: &'a [Mapping],
    ) -> Option<SecondMapping<'a>> {
        // JIT compilers map their code twice from shared memory.
        if !mapping.executable || mapping.is_shared_memory() {
            return None;
        }

        let file = Some(mapping.file?);
        let is_header = |it: &&Mapping| it.file == file && it.offset == 0 && it.readable;
        let original = Loaded::at(process, mappings.iter().find(is_header)?, mappings)?;
        let code = original.load_segments().find(|segment| {
            let first_page = segment.offset - segment.offset % page_size();
            let in_file = first_page..segment.offset.saturating_add(segment.file_size);
            segment.executable && in_file.contains(&mapping.offset)
        })?;

        let start = mapping.range.start;
        Some(SecondMapping {
            bias: code.bias(start.wrapping_sub(mapping.offset)),
            fingerprint: Fingerprint {
                address: start,
                bytes: process.read_array::<FINGERPRINT_SIZE>(start)?.to_vec(),
                is_build_id: false,
            },
            offset: mapping.offset,
            original,
        })
    }

    /// Whether memory still has what the file has. The list of mappings may be out of date.
    pub fn agrees_with(&self, elf: &Elf) -> bool {
        let in_file = elf.bytes().get(self.offset as usize..);
        in_file.is_some_and(|bytes| bytes.starts_with(&self.fingerprint.bytes))
    }
}
