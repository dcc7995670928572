//! What the language of a unit means for the names in it.

use gimli::{DwLang, constants as dw};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    /// C, Objective-C or assembly. A symbol is the name itself.
    C,
    Cpp,
    Rust,
    D,
    /// Fortran or any other whose symbols we cannot demangle.
    Other,
}

/// The numbers that have been given out since DWARF 5, and that gimli does not name.
const C_PLUS_PLUS_23: DwLang = DwLang(0x3a);
const C_23: DwLang = DwLang(0x3e);
const ASSEMBLY: DwLang = DwLang(0x31);

impl Language {
    pub fn of(code: DwLang) -> Language {
        match code {
            dw::DW_LANG_C89
            | dw::DW_LANG_C
            | dw::DW_LANG_C99
            | dw::DW_LANG_C11
            | dw::DW_LANG_C17
            | C_23
            | dw::DW_LANG_ObjC
            | dw::DW_LANG_Mips_Assembler
            | ASSEMBLY => Language::C,
            dw::DW_LANG_C_plus_plus
            | dw::DW_LANG_C_plus_plus_03
            | dw::DW_LANG_C_plus_plus_11
            | dw::DW_LANG_C_plus_plus_14
            | dw::DW_LANG_C_plus_plus_17
            | dw::DW_LANG_C_plus_plus_20
            | C_PLUS_PLUS_23
            | dw::DW_LANG_ObjC_plus_plus => Language::Cpp,
            dw::DW_LANG_Rust => Language::Rust,
            dw::DW_LANG_D => Language::D,
            _ => Language::Other,
        }
    }

    /// Whether its symbols are mangled in a way that only DWARF can undo. Such a language also has
    /// modules that are part of a name, which those of clang's `-gmodules` are not.
    pub fn is_foreign(self) -> bool {
        matches!(self, Language::D | Language::Other)
    }

    /// What stands between a scope and a name in it.
    pub fn separator(self) -> &'static str {
        if self == Language::D { "." } else { "::" }
    }
}

/// How the names of one unit are to be read.
#[derive(Clone, Copy, Default)]
pub struct Dialect {
    /// The units that `dwz` makes do not say.
    pub language: Option<Language>,
    pub may_omit_template_arguments: bool,
}

impl Dialect {
    /// A type unit names no producer.
    pub fn new(language: Language, producer: Option<&[u8]>) -> Dialect {
        let is_from_gcc = producer.is_some_and(|it| it.starts_with(b"GNU "));
        Dialect {
            language: Some(language),
            may_omit_template_arguments: language == Language::Cpp && !is_from_gcc,
        }
    }
}
