//! Whether a module is a CPython interpreter, and of which version.

use super::Module;
use super::symtab;
use crate::elf::Svma;
use std::ops::Range;

/// From 3.13 on, the runtime's state begins with this, and then has the version.
const COOKIE: &[u8] = b"xdebugpy";
/// Before that, the version is told by a function that it was the first to export.
const FIRST_EXPORTS: [(u8, &str); 5] = [
    (12, "PyErr_GetRaisedException"),
    (11, "PyFrame_GetLocals"),
    (10, "PyIter_Send"),
    (9, "PyFrame_GetBack"),
    (8, "PyConfig_Clear"),
];

pub struct PythonImage {
    /// The 12 of 3.12. `None` for a version before 3.8.
    pub minor: Option<u8>,
    pub is_free_threaded: bool,
    /// Where `_PyRuntime` is, from which all the interpreter's state can be reached.
    pub runtime: Option<Svma>,
    /// The code of the function that runs bytecode. It is empty if that has no symbol.
    pub evaluator: Range<u64>,
}

impl PythonImage {
    pub(super) fn find(module: &Module) -> Option<PythonImage> {
        let elf = &module.elf;
        let section = elf.section(".PyRuntime").map(|section| section.address);
        if section.is_none() && symtab::exported(elf, "Py_GetVersion").is_none() {
            return None;
        }

        let function = |name: &str| {
            let in_full_table = || Some(module.symbols().named(name.as_bytes()).next()?.range());
            symtab::exported(elf, name).or_else(in_full_table)
        };
        let runtime = section.or_else(|| Some(symtab::exported(elf, "_PyRuntime")?.start));
        let state = runtime.map_or(&[][..], |address| elf.bytes_at(Svma(address)));

        let (minor, is_free_threaded) = match state.strip_prefix(COOKIE) {
            Some(&[_, _, minor, 3, _, _, _, _, flag, ..]) => (Some(minor), flag != 0),
            Some(_) => (None, false),
            None => {
                let newest = FIRST_EXPORTS.iter().find(|it| function(it.1).is_some());
                (newest.map(|&(minor, _)| minor), false)
            }
        };
        Some(PythonImage {
            minor,
            is_free_threaded,
            runtime: runtime.map(Svma),
            evaluator: function("_PyEval_EvalFrameDefault").unwrap_or_default(),
        })
    }
}
