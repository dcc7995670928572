//! Filling in the table from which the agent learns what to hook.

use super::built_in::{Layout, Patch};
use super::hookable::{FUNCTIONS, Family, Hookable};
use super::plan::{Hook, Plan};
use super::protocol::{Function, TABLE, Table};
use super::region::Region;
use super::{Options, exports, mappings_or_none};
use crate::arch::detour::JUMP_SIZE;
use crate::elf::Svma;
use crate::module::Placed;
use crate::symbol::types::little_endian;
use crate::target::Process;
use crate::target::maps::Mapping;
use std::mem::offset_of;

/// Words, by their offsets.
type Fields = Vec<(usize, u64)>;

/// The part of the table that we write. `earlier` is where hooks of an earlier attach may still be
/// in place.
pub fn build(
    plan: &Plan,
    options: Options,
    process: &Process,
    earlier: Option<&Region>,
    layout: Option<&Layout>,
) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; offset_of!(Table, session)];
    let mut put =
        |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);

    for (index, (function, hook)) in FUNCTIONS.iter().zip(&plan.hooks).enumerate() {
        let start = offset_of!(Table, functions) + index * size_of::<Function>();
        let name = function.symbol;
        put(start + offset_of!(Function, name), name.as_bytes());

        let patch = layout.and_then(|it| it.patches.iter().find(|it| it.row == index));
        let fields = match (patch, hook) {
            (Some(patch), _) => patch_fields(function, patch, process),
            (None, Some(hook)) => function_fields(function, hook, start, process, earlier),
            (None, None) => continue,
        };
        let Some(fields) = fields else {
            return Err(format!(
                "its {name} is already hooked, by another tool or another version of rtop"
            ));
        };
        let traits = (
            offset_of!(Function, traits),
            plan.strays.traits_of(function),
        );
        for (field, value) in fields.into_iter().chain([traits]) {
            put(start + field, &value.to_ne_bytes());
        }
    }

    #[cfg(target_arch = "aarch64")]
    for (field, value) in guard_fields(plan, process)? {
        put(field, &value.to_ne_bytes());
    }

    let code = layout.map(|layout| code_fields(process, layout));
    for (field, value) in process_fields(plan, options, process)?
        .into_iter()
        .chain(code.transpose()?.unwrap_or_default())
    {
        put(field, &value.to_ne_bytes());
    }
    Ok(bytes)
}

/// The fields of the [`Function`] at the offset `start` in the table. `None` if the function's
/// symbol leads to a hook that is not ours.
fn function_fields(
    function: &Hookable,
    hook: &Hook,
    start: usize,
    process: &Process,
    earlier: Option<&Region>,
) -> Option<Fields> {
    let export = &hook.export;
    let placed = &export.placed;
    let is_ours =
        |address: u64| earlier.is_some_and(|region| region.addresses().contains(&address));

    // A module that is known from memory alone shows our earlier hook as the symbol's value. The
    // earlier table then still has the real address.
    let past_hook = |address: u64, field: usize| match earlier {
        Some(region) if is_ours(address) => region.word(TABLE + start + field).unwrap_or(0),
        _ => address,
    };
    let real = past_hook(export.code.start, offset_of!(Function, real));

    let bound = process
        .read_word(export.value_at)
        .map(|value| value.wrapping_add(placed.bias));
    let is_redirected = bound.is_some_and(|bound| bound != real && !is_ours(bound));
    if !placed.module.elf.is_code(placed.svma(real)) || is_redirected {
        return None;
    }

    let callee = past_hook(hook.callee, offset_of!(Function, callee));
    Some(vec![
        (offset_of!(Function, real), real),
        (offset_of!(Function, callee), callee),
        (offset_of!(Function, symbol), export.value_at),
        (
            offset_of!(Function, old_symbol),
            export.old_value_at.unwrap_or(0),
        ),
        (
            offset_of!(Function, locks),
            (function.family == Family::Lock).into(),
        ),
        (offset_of!(Function, bias), placed.bias),
        (offset_of!(Function, role), hook.role as u64),
        (offset_of!(Function, is_wanted), hook.is_wanted.into()),
        (offset_of!(Function, allocates), function.allocates().into()),
        (offset_of!(Function, frees), function.frees().into()),
    ])
}

/// A library's symbols lie in one mapping with its code, and changing that mapping's rights must not take
/// its branch protection away.
#[cfg(target_arch = "aarch64")]
fn guard_fields(plan: &Plan, process: &Process) -> Result<Fields, String> {
    let guarded = crate::target::smaps::with_flag(process, "bt").map_err(|error| {
        format!(
            "its mappings cannot be read: {}",
            crate::sys::reason(&error)
        )
    })?;

    let hooks = plan.hooks.iter().enumerate();
    let fields = hooks.filter_map(|(index, hook)| {
        let symbol = hook.as_ref()?.export.value_at;
        let start = offset_of!(Table, functions) + index * size_of::<Function>();
        let is_guarded = guarded.iter().any(|code| code.contains(&symbol));
        Some((start + offset_of!(Function, is_guarded), is_guarded.into()))
    });
    Ok(fields.collect())
}

/// `None` if the site has neither its own bytes nor our jump.
fn patch_fields(function: &Hookable, patch: &Patch, process: &Process) -> Option<Fields> {
    let now: [u8; JUMP_SIZE] = process.read_array(patch.site)?;
    if patch.old != now && patch.new != now {
        return None;
    }

    let number = |bytes: &[u8]| little_endian(bytes) as u64;
    Some(vec![
        (offset_of!(Function, real), patch.real),
        (offset_of!(Function, callee), patch.callee),
        (offset_of!(Function, role), function.role as u64),
        (offset_of!(Function, allocates), function.allocates().into()),
        (offset_of!(Function, frees), function.frees().into()),
        (offset_of!(Function, site), patch.site),
        (offset_of!(Function, site_bytes), number(&patch.old)),
        (offset_of!(Function, jump_bytes), number(&patch.new)),
    ])
}

/// The mapping that has the sites is made writable as a whole, so that it is not split. It gets back
/// the rights that code usually has, so it must have those.
fn code_fields(process: &Process, layout: &Layout) -> Result<Fields, String> {
    let has_sites = |mapping: &Mapping| {
        let mut sites = layout.patches.iter().map(|it| it.site);
        sites.all(|site| mapping.range.contains(&site))
    };
    let is_usual = |it: &Mapping| it.readable && it.executable && !it.writable;

    let mut mappings = mappings_or_none(process, "find its code").into_iter();
    let code = mappings.find(has_sites).filter(is_usual);
    let code = code
        .ok_or("its allocator is built in, and is not in one mapping of plain code")?
        .range;
    Ok(vec![
        (offset_of!(Table, code_start), code.start),
        (offset_of!(Table, code_size), code.end - code.start),
    ])
}

fn process_fields(plan: &Plan, options: Options, process: &Process) -> Result<Fields, String> {
    let dl_iterate_phdr = plan.dl_iterate_phdr.as_ref().map_or(0, |code| code.start);
    let allocator = plan.allocator_library.as_ref().map_or(0, address_in);
    let stack_top = stack_top(plan, process).ok_or("its main stack cannot be found")?;
    let errno_location = exports::find(&plan.libc, "__errno_location");
    let errno_location = errno_location.map_or(0, |it| it.code.start);
    let wants_clock = options.locks && !has_strict_thread(process);

    Ok(vec![
        (offset_of!(Table, shared_size), options.shared_size() as u64),
        (offset_of!(Table, wants_clock), wants_clock.into()),
        (offset_of!(Table, fill), options.perturb.unwrap_or(0).into()),
        (offset_of!(Table, errno_location), errno_location),
        #[cfg(target_arch = "aarch64")]
        (offset_of!(Table, page_size), crate::sys::page_size()),
        (offset_of!(Table, dl_iterate_phdr), dl_iterate_phdr),
        (offset_of!(Table, cxa_atexit), plan.cxa_atexit),
        (
            offset_of!(Table, loader),
            plan.loader.as_ref().map_or(0, address_in),
        ),
        (offset_of!(Table, allocator), allocator),
        (offset_of!(Table, stack_top), stack_top),
    ])
}

/// Seccomp's strict mode forbids the time stamp counter.
fn has_strict_thread(process: &Process) -> bool {
    let mut statuses = process
        .threads()
        .into_iter()
        .filter_map(|tid| process.status(tid));
    statuses.any(|status| status.words("Seccomp").next() == Some("1"))
}

/// Any address by which the agent can recognise a module.
fn address_in(placed: &Placed) -> u64 {
    let segments = &placed.module.elf.segments;
    let first = segments.iter().find(|segment| segment.is_load());
    first.map_or(0, |segment| placed.address(Svma(segment.address)))
}

/// Above this are only the arguments and the environment. The agent copies up to it, so it must be
/// on the main stack.
fn stack_top(plan: &Plan, process: &Process) -> Option<u64> {
    let stack = mappings_or_none(process, "find its main stack")
        .into_iter()
        .find(|mapping| mapping.path.as_os_str() == "[stack]")?
        .range;

    let loaders_top = plan
        .loader
        .as_ref()
        .and_then(|loader| exports::find(loader, "__libc_stack_end"))
        .and_then(|export| process.read_word(export.code.start));
    match loaders_top {
        Some(top) if stack.contains(&top) => Some(top),
        _ => Some(stack.end),
    }
}
