//! The names of types, as a programmer would write them.

use crate::symbol::Die;
use crate::symbol::types::{Kind, Types, type_of};
use crate::text;
use regex::Regex;
use std::sync::LazyLock;

const MAX_WIDTH: usize = 120;
/// How many pointers, arrays and qualifiers are seen through.
const MAX_LAYERS: usize = 8;

/// How the type arguments start that nobody spells out.
const DEFAULT_ARGUMENTS: [&str; 9] = [
    "std::allocator<",
    "std::char_traits<",
    "std::default_delete<",
    "std::equal_to<",
    "std::hash<",
    "std::less<",
    "(__gnu_cxx::_Lock_policy)",
    "Global",
    "RandomState",
];

/// The name of the type that an entry describes. A struct that C knows only by a `typedef` gets the
/// name of that.
pub fn name_of(types: &mut Types, die: Option<&Die>) -> String {
    name_within(types, die, MAX_LAYERS)
}

fn name_within(types: &mut Types, die: Option<&Die>, layers: usize) -> String {
    let (Some(die), Some(layers)) = (die, layers.checked_sub(1)) else {
        return "void".into();
    };
    let ty = types.get(Some(die));

    match &ty.kind {
        _ if !ty.name.is_empty() => plain(ty.qualified_name()),
        Kind::Pointer { target, .. } => name_within(types, target.as_ref(), layers) + "*",
        kind => match (die.name(), type_of(die)) {
            (Some(alias), _) => plain(&alias),
            (None, Some(inner)) if matches!(kind, Kind::Array { .. }) => {
                name_within(types, Some(&inner), layers) + "[]"
            }
            (None, Some(inner)) => name_within(types, Some(&inner), layers),
            (None, None) => "unnamed struct".into(),
        },
    }
}

/// A name without the standard libraries' inner namespaces and default arguments.
pub fn plain(name: &str) -> String {
    static NOISE: LazyLock<Regex> = LazyLock::new(|| {
        let rust_modules = "(?:alloc|core|std|hashbrown)(?:::[a-z][a-z_]*)+::";
        let pattern = format!(r"\b{rust_modules}|__cxx11::|__1::|\(anonymous namespace\)::");
        Regex::new(&pattern).expect("the pattern is constant")
    });

    let mut name = NOISE
        .replace_all(&text::fit(name, 16 * MAX_WIDTH), "")
        .into_owned();
    for start in DEFAULT_ARGUMENTS {
        let mut from = 0;
        while let Some(comma) = name[from..].find(&format!(", {start}")) {
            from += comma;
            let argument = first_argument(&name[from + 2..]);
            if argument == start || !start.ends_with(char::is_alphabetic) {
                name.replace_range(from..from + 2 + argument.len(), "");
            } else {
                from += 1;
            }
        }
    }

    let name = name.replace(" >", ">");
    let name = name.replace("std::basic_string<char>", "std::string");
    text::fit(&name, MAX_WIDTH).into_owned()
}

/// The first of the type arguments with which a text starts.
pub fn first_argument(arguments: &str) -> &str {
    let mut depth = 0;
    for (index, letter) in arguments.char_indices() {
        match letter {
            '<' | '(' | '[' => depth += 1,
            ',' | '>' | ')' | ']' if depth == 0 => return &arguments[..index],
            '>' | ')' | ']' => depth -= 1,
            _ => {}
        }
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::plain;

    #[test]
    fn what_nobody_spells_out_is_left_out() {
        let string =
            "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
        assert_eq!(
            plain(&format!(
                "std::vector<{string}, std::allocator<{string} > >"
            )),
            "std::vector<std::string>"
        );
        assert_eq!(
            plain("(u64, alloc::boxed::Box<shop::Pair<u8, GlobalId>, alloc::alloc::Global>)"),
            "(u64, Box<shop::Pair<u8, GlobalId>>)"
        );
    }
}
