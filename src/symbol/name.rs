//! Making linkage names readable: whole, and short for tables.

use crate::text;
use std::fmt::Write;

/// Substitutions let a short mangled name expand without bound. One that would be longer than this
/// stays mangled.
pub(super) const MAX_LENGTH: usize = 16 << 10;

/// Whether a symbol is mangled, as C++ or Rust does it.
pub(super) fn is_mangled(symbol: &[u8]) -> bool {
    symbol.starts_with(b"_Z") || symbol.starts_with(b"_R")
}

/// Takes off the suffixes, such as `.isra.0` or `.cold`, that mark a part or a variant of a
/// function.
pub fn without_clone_suffix(mut name: &str) -> &str {
    const MARKS: [&str; 15] = [
        "cold",
        "warm",
        "eh",
        "__part",
        "argprom",
        "argelim",
        "isra",
        "constprop",
        "part",
        "llvm",
        "lto_priv",
        "localalias",
        "__uniq",
        "specialized",
        "abi0",
    ];

    loop {
        let without_number = match name.rsplit_once('.') {
            Some((rest, last)) if last.bytes().all(|byte| byte.is_ascii_digit()) => rest,
            _ => name,
        };
        match without_number.rsplit_once('.') {
            Some((rest, mark)) if MARKS.contains(&mark) && !rest.is_empty() => name = rest,
            _ => return name,
        }
    }
}

/// A *fragment* is a stretch of a function that is jumped to, and never called. If the symbol marks
/// one, this gives the symbol of its function.
pub fn owner_of_fragment(symbol: &str) -> Option<&str> {
    const MARKS: [&str; 4] = [".cold", ".warm", ".eh", ".__part"];

    let plain = without_clone_suffix(symbol).len();
    let starts = MARKS.iter().filter_map(|mark| symbol[plain..].find(mark));
    Some(&symbol[..plain + starts.min()?])
}

/// gcc numbers the static variables and the nested functions of a function, as in `count.3`.
pub(super) fn without_number(name: &str) -> &str {
    match name.rsplit_once('.') {
        Some((plain, number)) if number.parse::<u32>().is_ok() => plain,
        _ => name,
    }
}

/// A string that fails to be written to once it is longer than [`MAX_LENGTH`].
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, part: &str) -> std::fmt::Result {
        self.0.push_str(part);
        if self.0.len() > MAX_LENGTH {
            Err(std::fmt::Error)
        } else {
            Ok(())
        }
    }
}

/// The whole name of a C, C++ or Rust symbol. One that cannot be read stays as it is.
pub fn demangle(linkage_name: &[u8]) -> String {
    try_demangle(linkage_name)
        .unwrap_or_else(|| without_clone_suffix(&text::from_bytes(linkage_name)).to_owned())
}

/// `None` unless the symbol is mangled in a way that we can read.
pub(super) fn try_demangle(linkage_name: &[u8]) -> Option<String> {
    let text = text::from_bytes(linkage_name);
    let name = without_clone_suffix(&text);

    let demangled = match rustc_demangle::try_demangle(name) {
        Ok(symbol) if is_rust(name) => spell_rust(&symbol),
        _ if name.starts_with("_Z") => demangle_cpp(name),
        _ => None,
    };
    demangled.map(tidy)
}

/// Rust's older scheme looks like C++'s, and differs in ending with a hash: `17h`, 16 hexadecimal
/// digits and `E`.
pub fn is_rust(name: &str) -> bool {
    const HASH_LENGTH: usize = 20;

    let start = name.len().checked_sub(HASH_LENGTH);
    let hash = start.and_then(|start| name.get(start..));
    name.starts_with("_R") || hash.is_some_and(|hash| hash.starts_with("17h"))
}

fn spell_rust(symbol: &rustc_demangle::Demangle) -> Option<String> {
    let mut out = Bounded(String::new());
    // The alternate format leaves out the hash.
    write!(out, "{symbol:#}").ok()?;
    Some(out.0)
}

fn demangle_cpp(name: &str) -> Option<String> {
    let symbol = cpp_demangle::Symbol::new(name.as_bytes()).ok()?;
    let options = cpp_demangle::DemangleOptions::new().no_return_type();

    let mut out = Bounded(String::new());
    symbol.structured_demangle(&mut out, &options).ok()?;
    Some(without_empty_packs(out.0))
}

/// Takes out the comma that the demangler leaves for a parameter pack with nothing in it.
fn without_empty_packs(mut name: String) -> String {
    for (stray, clean) in [(", , ", ", "), (", >", ">"), (", )", ")"), ("<, ", "<")] {
        while name.contains(stray) {
            name = name.replace(stray, clean);
        }
    }
    name
}

/// Spells the standard library's types as people write them.
pub(super) fn tidy(mut name: String) -> String {
    const SPELLINGS: [(&str, &str); 6] = [
        ("std::__cxx11::", "std::"),
        ("std::__1::", "std::"),
        ("[abi:cxx11]", ""),
        (
            "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            "std::string",
        ),
        (
            "std::basic_string_view<char, std::char_traits<char> >",
            "std::string_view",
        ),
        ("std::string >", "std::string>"),
    ];

    for (long, short) in SPELLINGS {
        if name.contains(long) {
            name = name.replace(long, short);
        }
    }
    name
}

/// A name without its parameters and template arguments. It may be ambiguous, which the caller must
/// mend.
pub fn shorten(name: &str) -> String {
    /// The operators that look like the start of a group, longer ones before their prefixes.
    const OPERATOR_SIGNS: [&str; 6] = ["()", "<=>", "<<=", "<<", "<=", "<"];

    let mut short = String::with_capacity(name.len().min(128));
    let mut rest = name;

    while let Some(bracket) = rest.find(['<', '(']) {
        short.push_str(&rest[..bracket]);
        rest = &rest[bracket..];

        if short.ends_with("operator")
            && let Some(sign) = OPERATOR_SIGNS.iter().find(|&sign| rest.starts_with(sign))
        {
            short.push_str(sign);
            rest = &rest[sign.len()..];
            continue;
        }

        let Some(length) = group_length(rest) else {
            return name.to_owned();
        };
        push_shortened_group(&mut short, &rest[..length]);
        rest = &rest[length..];
    }
    short.push_str(rest);

    let short = short.strip_suffix(" const").unwrap_or(&short);
    short.replace(" const::", "::")
}

/// Appends what stands for a bracketed group. A list of parameters leaves nothing.
fn push_shortened_group(short: &mut String, group: &str) {
    // A group that starts a part of the name holds no arguments: `<T as Trait>::f` in Rust, and
    // `pkg.(*T).f` in Go.
    let starts_a_part = short.is_empty() || short.ends_with(['.', ' ', '&']);

    if group == "(anonymous namespace)" {
        short.push_str(group);
    } else if starts_a_part {
        let last = group.len() - 1;
        short.push_str(&group[..1]);
        short.push_str(&shorten_inner(&group[1..last]));
        short.push_str(&group[last..]);
    } else if group.starts_with('<') {
        short.truncate(short.trim_end_matches("::").len());
        short.push_str("<…>");
    }
}

/// Nesting is as deep as the target likes, so it is followed for one level only: a name in which
/// another group starts a part stays as it is.
fn shorten_inner(name: &str) -> String {
    const PART_STARTS: [&str; 6] = [" <", " (", "&<", "&(", ".(", ".<"];

    if name.starts_with(['<', '(']) || PART_STARTS.iter().any(|start| name.contains(start)) {
        return name.to_owned();
    }
    shorten(name)
}

/// The length of the bracketed group that `text` starts with.
fn group_length(text: &str) -> Option<usize> {
    let mut depth = 0_usize;
    let bytes = text.as_bytes();
    for (index, &byte) in bytes.iter().enumerate() {
        match byte {
            b'<' | b'(' => depth += 1,
            // The arrow of `fn() -> u8` closes nothing.
            b'>' if bytes[index - 1] == b'-' => {}
            b'>' | b')' => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            return Some(index + 1);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheme_is_demangled() {
        assert_eq!(
            demangle(
                b"_ZN2ns1fERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE.isra.0.cold"
            ),
            "ns::f(std::string const&)"
        );
        assert_eq!(
            demangle(b"_ZN3app4work17h0123456789abcdefE.llvm.42"),
            "app::work"
        );
        assert_eq!(demangle(b"_RNvCs1234_3app4work"), "app::work");
        assert_eq!(demangle(b"_Znonsense"), "_Znonsense");
        assert_eq!(demangle(b"main.worker.func1.2"), "main.worker.func1.2");
    }

    #[test]
    fn an_empty_parameter_pack_leaves_no_comma() {
        assert_eq!(demangle(b"_Z1fIiJEEvT_DpT0_"), "f<int>(int)");
        assert_eq!(demangle(b"_Z1gIiJEJEEvT_DpT0_DpT1_"), "g<int>(int)");
        assert_eq!(demangle(b"_ZN3BoxIiJEE3runEv"), "Box<int>::run()");
    }

    #[test]
    fn short_names_keep_what_identifies() {
        for (whole, short) in [
            (
                "std::vector<int, std::allocator<int> >::push_back(int const&)",
                "std::vector<…>::push_back",
            ),
            (
                "(anonymous namespace)::Less::operator()(int, int) const",
                "(anonymous namespace)::Less::operator()",
            ),
            ("operator<<(std::ostream&, Point const&)", "operator<<"),
            (
                "<app::Pool<T> as core::ops::Drop>::drop",
                "<app::Pool<…> as core::ops::Drop>::drop",
            ),
            ("app::run::<fn() -> u8>", "app::run<…>"),
            ("net/http.(*conn).serve", "net/http.(*conn).serve"),
            ("broken<(", "broken<("),
        ] {
            assert_eq!(shorten(whole), short);
        }
    }
}
