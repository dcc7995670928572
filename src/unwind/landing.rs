//! Landing pads: the code that would clean a frame up, if an exception or a panic came out of its
//! call. C++ and Rust list them in the same table of `.gcc_except_table`.

use crate::arch::WORD_SIZE;
use crate::elf::Svma;
use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants as dw};
use std::ops::Range;

/// The most calls of one function that are read.
const MAX_CALLS: usize = 1 << 16;

/// The calls of one function that have landing pads.
#[derive(Default)]
pub struct LandingPads(Vec<(Range<u64>, Svma)>);

impl LandingPads {
    /// `table` starts with the language-specific data of the function that starts at `function`.
    pub(super) fn parse(table: &[u8], function: u64) -> gimli::Result<LandingPads> {
        let mut table = EndianSlice::new(table, LittleEndian);

        // A function that is split over several sections says where its pads are counted from.
        if DwEhPe(table.read_u8()?) != dw::DW_EH_PE_omit {
            return Ok(LandingPads::default());
        }
        if DwEhPe(table.read_u8()?) != dw::DW_EH_PE_omit {
            let _types_offset = table.read_uleb128()?;
        }
        let encoding = DwEhPe(table.read_u8()?);
        let length = table.read_uleb128()?;
        let mut entries = table.split(length as usize)?;

        let mut calls = Vec::new();
        while !entries.is_empty() && calls.len() < MAX_CALLS {
            let start = function.wrapping_add(read_number(&mut entries, encoding)?);
            let end = start.wrapping_add(read_number(&mut entries, encoding)?);
            let pad = read_number(&mut entries, encoding)?;
            let _action = entries.read_uleb128()?;
            if pad != 0 {
                calls.push((start..end, Svma(function.wrapping_add(pad))));
            }
        }
        Ok(LandingPads(calls))
    }

    /// The pad of the call that has this address within it.
    pub fn of_call(&self, address: Svma) -> Option<Svma> {
        let (_, pad) = self.0.iter().find(|(call, _)| call.contains(&address.0))?;
        Some(*pad)
    }

    pub fn has_pad_at(&self, address: Svma) -> bool {
        self.0.iter().any(|&(_, pad)| pad == address)
    }
}

fn read_number(entries: &mut EndianSlice<LittleEndian>, encoding: DwEhPe) -> gimli::Result<u64> {
    match encoding {
        dw::DW_EH_PE_uleb128 => entries.read_uleb128(),
        dw::DW_EH_PE_udata4 | dw::DW_EH_PE_sdata4 => entries.read_u32().map(u64::from),
        dw::DW_EH_PE_absptr | dw::DW_EH_PE_udata8 => entries.read_address(WORD_SIZE as u8),
        _ => Err(gimli::Error::UnknownPointerEncoding(encoding)),
    }
}
