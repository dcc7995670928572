//! Arguments, locals and globals, from DWARF.
