//! Telling the program's own code from that of a language's runtime and its locks.

use crate::model::FunctionId;
use crate::profile::{Line, Profile};
use crate::symbol::name;

/// Whether a call is in the program's own code.
pub fn is_own(profile: &Profile, line: &Line) -> bool {
    let code = &profile.code;
    let function = &code.functions[line.function];
    let module = code.module_path(function.module).unwrap_or_default();

    // An offset in a stripped library says less than the program's call into it.
    if !function.is_named && module.contains(".so") {
        return false;
    }

    let file = code.file(line.file).unwrap_or_default();
    !name::is_runtime(&function.name, file, module)
}

/// As [`is_own`], going by the file that the function is declared in.
pub fn is_own_function(profile: &Profile, function: FunctionId) -> bool {
    let file = profile.code.functions[function].file;
    is_own(
        profile,
        &Line {
            function,
            file,
            line: None,
        },
    )
}
