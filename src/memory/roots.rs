//! The places outside the heap from which blocks are reached: globals, threads and other memory.

use super::blocks::Blocks;
use super::pointers::Pointer;
use super::reading::Reading;
use super::report::RootKind;
use super::scanner::Outside;
use super::shapes::{ShapeId, Shapes};
use crate::elf::Svma;
use crate::module::Placed;
use crate::module::symtab::SymbolTable;
use crate::symbol::name;
use crate::sys::Tid;
use crate::target::Process;
use crate::text;
use std::collections::BTreeMap;

pub struct Root<'a> {
    pub name: String,
    pub kind: RootKind,
    pub tid: Option<Tid>,
    /// The type of a global that debug information describes.
    pub shape: Option<ShapeId>,
    /// The memory of any other root.
    parts: Vec<&'a Outside>,
    /// A global's pointers, by their offsets in it.
    own: Vec<Pointer>,
}

impl<'a> Root<'a> {
    fn new(name: String, kind: RootKind) -> Root<'a> {
        Root {
            name,
            kind,
            tid: None,
            shape: None,
            parts: Vec::new(),
            own: Vec::new(),
        }
    }

    pub fn pointers(&self) -> impl Iterator<Item = Pointer> {
        let of_parts = self.parts.iter().flat_map(|part| part.pointers());
        self.own.iter().copied().chain(of_parts)
    }
}

/// In the order in which they get the blocks that several of them reach: the program's globals, the
/// libraries', the threads, and all else.
pub fn list<'a>(
    reading: &'a Reading,
    process: &Process,
    modules: &[Placed],
    shapes: &mut Shapes,
) -> Vec<Root<'a>> {
    let mut roots = Vec::new();
    for placed in modules {
        let parts = reading.globals.iter().filter(|(it, _)| it == placed);
        let parts = parts.map(|(_, part)| part);
        roots.extend(globals(placed, parts, &reading.seen.blocks, shapes));
    }

    let mut threads: BTreeMap<Tid, Root> = BTreeMap::new();
    for (tid, part) in &reading.threads {
        let root = threads.entry(*tid).or_insert_with(|| thread(process, *tid));
        root.parts.push(part);
    }
    roots.extend(threads.into_values());

    roots.push(Root {
        parts: reading.others.iter().chain(&reading.walk.skipped).collect(),
        ..Root::new("other memory".into(), RootKind::Other)
    });
    roots
}

fn thread<'a>(process: &Process, tid: Tid) -> Root<'a> {
    let name = match process.stat(tid).filter(|stat| !stat.name.is_empty()) {
        Some(stat) => format!("LWP {tid} \"{}\"", stat.name),
        None => format!("LWP {tid}"),
    };
    Root {
        tid: Some(tid),
        ..Root::new(name, RootKind::Thread)
    }
}

/// The module's variables that point to blocks. Those that have no symbol are one root, the last.
fn globals<'a, 'p>(
    placed: &Placed,
    parts: impl Iterator<Item = &'p Outside>,
    blocks: &Blocks,
    shapes: &mut Shapes,
) -> Vec<Root<'a>> {
    let module = &placed.module;
    let debug_file = || module.debug_file().map(|file| &file.elf);
    let symbols = std::cell::LazyCell::new(|| SymbolTable::variables(&module.elf, debug_file()));

    let file = text::file_name(&module.name);
    let mut unnamed = Root::new(format!("globals of {file}"), RootKind::Global);
    let mut named: BTreeMap<u64, Root> = BTreeMap::new();
    for part in parts {
        for Pointer { offset, value } in part.pointers() {
            if blocks.find(value).is_none() {
                continue;
            }
            let address = placed.svma(part.start + offset);
            let Some(symbol) = symbols.at(address).min_by_key(|it| it.name().len()) else {
                unnamed.own.push(Pointer { offset, value });
                continue;
            };

            let root = named.entry(symbol.start).or_insert_with(|| {
                let name = name::demangle(symbol.name());
                // libc's own blocks are few, and not worth expanding its debug information.
                let shape = (!module.is_libc())
                    .then(|| shapes.of_global(placed, &name, Svma(symbol.start)));
                Root {
                    shape: shape.flatten(),
                    ..Root::new(name.replace("[abi:cxx11]", ""), RootKind::Global)
                }
            });
            let offset = address.0 - symbol.start;
            root.own.push(Pointer { offset, value });
        }
    }
    named.into_values().chain([unnamed]).collect()
}
