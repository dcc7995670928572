//! Which C library a module is, or has been linked into it.

use super::symtab::SymbolTable;
use std::path::Path;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Libc {
    Glibc,
    Musl,
    /// Another library, or a static program whose symbols have been stripped.
    #[default]
    Unknown,
}

/// The first is exported by musl's dynamic loader, and the second is in every static program.
const MUSL_SYMBOLS: [&str; 2] = ["__dls3", "__init_tp"];
/// In libc.so, in the libpthread.so of releases before 2.34, and in every static program.
const GLIBC_SYMBOLS: [&str; 3] = [
    "gnu_get_libc_version",
    "__pthread_initialize_minimal",
    "__libc_setup_tls",
];
/// How glibc's file names begin. They serve where the file is lost, as it may be for a core.
const GLIBC_FILES: [&str; 3] = ["libc.so.6", "libc-2.", "libpthread-2."];

impl Libc {
    pub fn of(path: &Path, symbols: &SymbolTable) -> Libc {
        let has_any = |names: &[&str]| names.iter().any(|name| symbols.has(name));
        let file = path.file_name().unwrap_or_default().to_string_lossy();

        if has_any(&MUSL_SYMBOLS) {
            Libc::Musl
        } else if GLIBC_FILES.iter().any(|start| file.starts_with(start)) || has_any(&GLIBC_SYMBOLS)
        {
            Libc::Glibc
        } else {
            Libc::Unknown
        }
    }
}
