//! The code that the detours add to the agent, for one place of the agent.

use super::BuiltIn;
use crate::arch::detour::Assembly;
use crate::elf::Svma;
use crate::heap::image::{AGENT, IMAGE};
use crate::heap::protocol::REGION_SIZE;
use crate::module::Placed;
use crate::sys::page_size;
use crate::target::maps::Mapping;

/// The kernel maps nothing below this by default.
const LOWEST_ADDRESS: u64 = 64 << 10;

#[derive(Clone)]
pub struct Layout {
    /// Where the agent is.
    pub start: u64,
    /// The agent's code, with the detours in it.
    pub code: Vec<u8>,
    pub patches: Vec<Patch>,
}

/// What the agent is told of one entry.
#[derive(Clone)]
pub struct Patch {
    pub row: usize,
    pub site: u64,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    /// What a hook jumps to, and what it calls when it needs the result.
    pub real: u64,
    pub callee: u64,
}

impl BuiltIn {
    pub fn lay_out(&self, start: u64) -> Result<Layout, String> {
        let failure = |why| format!("its allocator is built into the program, and {why}");
        let mut out = Assembly::at(start + IMAGE.detours.start);
        let mut patches = Vec::new();
        let mut code = AGENT.to_vec();
        let mut put = |offset: u64, bytes: &[u8]| {
            code[offset as usize..][..bytes.len()].copy_from_slice(bytes)
        };

        for entry in &self.entries {
            let detour = &entry.detour;
            out.align();
            let callee = detour.original(&mut out).map_err(failure)?;
            let mut real = callee;
            if entry.is_wrapped {
                real = out
                    .wrapped(callee, start + IMAGE.wrapper)
                    .map_err(failure)?;
            }

            let exit = IMAGE.exit(entry.row);
            let mut shortcut = Assembly::at(start + exit.start);
            detour.original(&mut shortcut).map_err(failure)?;
            if !entry.is_wrapped && shortcut.bytes.len() as u64 <= exit.end - exit.start {
                put(exit.start, &shortcut.bytes);
            }

            patches.push(Patch {
                row: entry.row,
                site: detour.site_address(),
                old: detour.replaced().to_vec(),
                new: detour
                    .jump_to(start + IMAGE.hook(entry.row), &mut out)
                    .map_err(failure)?,
                real,
                callee,
            });
        }

        for (index, entry) in self.entries.iter().enumerate() {
            if let Some(quiet) = patches.iter().find(|it| Some(it.row) == entry.quiet_row) {
                patches[index].callee = quiet.callee;
            }
        }
        if out.bytes.len() as u64 > IMAGE.detours.end - IMAGE.detours.start {
            return Err(failure("it has more entries than the agent has room for"));
        }
        put(IMAGE.detours.start, &out.bytes);
        Ok(Layout {
            start,
            code,
            patches,
        })
    }
}

/// Where the agent can be reached by a jump from the program. It goes below the program, because the
/// heap of `brk` grows into the addresses above.
pub fn free_place_near(program: &Placed, mappings: &[Mapping]) -> Option<u64> {
    let first = program.module.elf.segments.iter().find(|it| it.is_load())?;
    let lowest = program.address(Svma(first.address));
    let room = REGION_SIZE as u64 + 2 * page_size();

    let mut end = lowest - lowest % page_size();
    for mapping in mappings
        .iter()
        .rev()
        .skip_while(|it| it.range.start >= lowest)
    {
        if mapping.range.end.saturating_add(room) <= end {
            break;
        }
        end = mapping.range.start;
    }
    Some(end.checked_sub(room)? + page_size()).filter(|&start| start >= LOWEST_ADDRESS)
}
