//! Calls that have no machine frame of their own: those of an interpreter, and those of an async
//! function that is suspended.

use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Language {
    #[serde(rename = "c")]
    C,
    #[serde(rename = "c++")]
    Cpp,
    #[serde(rename = "go")]
    Go,
    #[serde(rename = "python")]
    Python,
    #[serde(rename = "rust")]
    Rust,
}

impl Language {
    /// The language of compiled code, where the name of its source file tells. A `.h` does not.
    pub fn of_source_file(path: &str) -> Option<Language> {
        match path.rsplit_once('.')?.1 {
            "c" => Some(Language::C),
            "cc" | "cpp" | "cxx" | "hh" | "hpp" | "hxx" | "tcc" => Some(Language::Cpp),
            "go" => Some(Language::Go),
            "rs" => Some(Language::Rust),
            _ => path.contains("/include/c++/").then_some(Language::Cpp),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScriptFunction {
    pub language: Language,
    pub name: String,
    pub file: Option<String>,
    pub first_line: Option<u32>,
}

/// A function, and the line that it is at.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScriptPlace {
    pub function: Arc<ScriptFunction>,
    pub line: Option<u32>,
    /// The file of the line, if that is in a macro and so not in the function's own.
    pub other_file: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScriptCall {
    pub place: ScriptPlace,
    /// The addresses of the locks that the call holds in `with` blocks.
    pub locks: Vec<u64>,
    /// Empty unless they were asked for.
    pub variables: Vec<ScriptVariable>,
}

impl ScriptCall {
    pub fn at(function: Arc<ScriptFunction>, line: Option<u32>) -> ScriptCall {
        ScriptCall {
            place: ScriptPlace {
                function,
                line,
                other_file: None,
            },
            locks: Vec::new(),
            variables: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScriptVariable {
    pub name: String,
    /// It is safe to print.
    pub value: String,
    pub is_argument: bool,
}
