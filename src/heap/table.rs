//! Filling in the table from which the agent learns what to hook.

use super::exports;
use super::functions::{FUNCTIONS, Hook, Plan};
use super::protocol::{FIRST_FREE, Function, TABLE, Table, role};
use super::region::Region;
use crate::elf::Svma;
use crate::module::Placed;
use crate::target::Process;
use std::mem::offset_of;

/// Words, by their offsets.
type Fields = Vec<(usize, u64)>;

/// The part of the table that we write. `earlier` is where hooks of an earlier attach may still be
/// in place.
pub fn build(plan: &Plan, process: &Process, earlier: Option<&Region>) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; offset_of!(Table, session)];
    let mut put =
        |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);

    for (index, (hook, (name, _))) in plan.hooks.iter().zip(FUNCTIONS).enumerate() {
        let start = index * size_of::<Function>();
        put(start + offset_of!(Function, name), name.as_bytes());

        let Some(hook) = hook else { continue };
        let fields = function_fields(hook, index, process, earlier).ok_or_else(|| {
            format!("its {name} is already hooked, by another tool or another version of rtop")
        })?;
        for (field, value) in fields {
            put(start + field, &value.to_ne_bytes());
        }
    }

    let fields = [
        (offset_of!(Table, iterate), plan.iterate.start),
        (offset_of!(Table, at_exit), plan.at_exit),
        (offset_of!(Table, loader), address_in(&plan.loader)),
        (
            offset_of!(Table, allocator),
            if plan.allocator == plan.libc {
                0
            } else {
                address_in(&plan.allocator)
            },
        ),
        (
            offset_of!(Table, stack_top),
            stack_top(plan, process).ok_or("its main stack cannot be found")?,
        ),
    ];
    for (field, value) in fields {
        put(field, &value.to_ne_bytes());
    }
    Ok(bytes)
}

/// `None` if the function's symbol leads to a hook that is not ours.
fn function_fields(
    hook: &Hook,
    index: usize,
    process: &Process,
    earlier: Option<&Region>,
) -> Option<Fields> {
    let placed = &hook.export.placed;
    let is_ours =
        |address: u64| earlier.is_some_and(|region| region.addresses().contains(&address));

    // A module that is known from memory alone shows the hook as the symbol's value.
    let kept = |field| {
        earlier.and_then(|region| region.word(TABLE + index * size_of::<Function>() + field))
    };
    let past_hook = |address: u64, field| {
        if is_ours(address) {
            kept(field).unwrap_or(0)
        } else {
            address
        }
    };
    let real = past_hook(hook.export.code.start, offset_of!(Function, real));

    let bound = process
        .read_array(hook.export.value_at)
        .map(|value| u64::from_ne_bytes(value).wrapping_add(placed.bias));
    if !placed.module.elf.is_code(placed.svma(real))
        || bound.is_some_and(|bound| bound != real && !is_ours(bound))
    {
        return None;
    }

    let (allocates, frees) = match hook.role {
        role::FREE | role::MUNMAP => (false, true),
        role::REALLOC | role::REALLOCARRAY | role::MREMAP => (true, true),
        role::MPROTECT | role::MADVISE => (false, false),
        role::INTENT => (index < FIRST_FREE, index >= FIRST_FREE),
        _ => (true, false),
    };
    Some(vec![
        (offset_of!(Function, real), real),
        (
            offset_of!(Function, callee),
            past_hook(hook.callee, offset_of!(Function, callee)),
        ),
        (offset_of!(Function, symbol), hook.export.value_at),
        (offset_of!(Function, bias), placed.bias),
        (offset_of!(Function, role), hook.role),
        (offset_of!(Function, is_wanted), hook.is_wanted.into()),
        (offset_of!(Function, allocates), allocates.into()),
        (offset_of!(Function, frees), frees.into()),
    ])
}

fn address_in(placed: &Placed) -> u64 {
    let first = placed
        .module
        .elf
        .segments
        .iter()
        .find(|segment| segment.is_load());
    first.map_or(0, |segment| placed.address(Svma(segment.address)))
}

/// Above this are only the arguments and the environment. The agent copies up to it, so it must be
/// on the main stack.
fn stack_top(plan: &Plan, process: &Process) -> Option<u64> {
    let stack = process
        .mappings()
        .ok()?
        .into_iter()
        .find(|mapping| mapping.path.as_os_str() == "[stack]")?
        .range;
    let noted = exports::find(&plan.loader, "__libc_stack_end")
        .and_then(|export| process.read_array(export.code.start));
    Some(
        noted
            .map(u64::from_ne_bytes)
            .filter(|top| stack.contains(top))
            .unwrap_or(stack.end),
    )
}
