//! Making linkage names readable: whole, and short for tables.

use crate::text;
use std::fmt::Write;

/// Substitutions let a short mangled name expand without bound. One that would be longer than this
/// stays mangled.
const MAX_LENGTH: usize = 16 << 10;

/// A compiler's name for a part or a variant of a function, without what marks it as such.
pub fn without_clone_suffix(mut name: &str) -> &str {
    const MARKS: [&str; 10] = [
        "cold",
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
        let numberless = name
            .rsplit_once('.')
            .filter(|(_, last)| last.bytes().all(|byte| byte.is_ascii_digit()));
        match numberless.map_or(name, |(rest, _)| rest).rsplit_once('.') {
            Some((rest, mark)) if MARKS.contains(&mark) && !rest.is_empty() => name = rest,
            _ => return name,
        }
    }
}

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

/// The whole name of a C, C++ or Rust symbol.
pub fn demangle(linkage_name: &[u8]) -> String {
    let text = text::from_bytes(linkage_name);
    let name = without_clone_suffix(&text);
    let mut out = Bounded(String::new());
    // Rust's older scheme looks like C++'s, and differs in ending with a hash.
    let is_rust = name.starts_with("_R")
        || name
            .len()
            .checked_sub(20)
            .and_then(|at| name.get(at..))
            .is_some_and(|end| end.starts_with("17h"));
    let done = match rustc_demangle::try_demangle(name) {
        Ok(rust) if is_rust => write!(out, "{rust:#}").is_ok(),
        _ if name.starts_with("_Z") => {
            cpp_demangle::Symbol::new(name.as_bytes()).is_ok_and(|symbol| {
                symbol
                    .structured_demangle(
                        &mut out,
                        &cpp_demangle::DemangleOptions::new().no_return_type(),
                    )
                    .is_ok()
            })
        }
        _ => false,
    };
    if done { tidy(out.0) } else { name.to_owned() }
}

/// Spells the standard library's types as people write them.
fn tidy(mut name: String) -> String {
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
    let mut short = String::with_capacity(name.len().min(128));
    let mut rest = name;
    while let Some(at) = rest.find(['<', '(']) {
        let (before, from) = rest.split_at(at);
        short.push_str(before);
        let operator = ["()", "<=>", "<<=", "<<", "<=", "<"]
            .into_iter()
            .find(|sign| short.ends_with("operator") && from.starts_with(sign));
        let Some(length) = operator.map(str::len).or_else(|| group_length(from)) else {
            return name.to_owned();
        };
        let group = &from[..length];
        // Not arguments: `<T as Trait>::f` in Rust, `pkg.(*T).f` in Go, and a place in a name that
        // starts with it.
        let starts_a_part = short.is_empty() || short.ends_with(['.', ' ', '&']);
        if operator.is_some() || group == "(anonymous namespace)" {
            short.push_str(group);
        } else if starts_a_part {
            short.extend([
                &group[..1],
                &shorten_inner(&group[1..length - 1]),
                &group[length - 1..],
            ]);
        } else if group.starts_with('<') {
            short.truncate(short.trim_end_matches("::").len());
            short.push_str("<…>");
        }
        rest = &from[length..];
    }
    short.push_str(rest);
    short
        .strip_suffix(" const")
        .unwrap_or(&short)
        .replace(" const::", "::")
}

/// Nesting is as deep as the target likes, so it is followed for one level only.
fn shorten_inner(name: &str) -> String {
    if name.starts_with(['<', '('])
        || name.contains(" <")
        || name.contains(" (")
        || name.contains("&<")
        || name.contains("&(")
        || name.contains(".(")
        || name.contains(".<")
    {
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

/// Whether a function belongs to a language's runtime or its locks, and so is not what a reader
/// wants pointed out.
pub fn is_runtime(function: &str, file: &str, module: &str) -> bool {
    const LIBRARIES: [&str; 8] = [
        "libc.so",
        "libc-",
        "ld-",
        "libpthread",
        "libstdc++",
        "libc++",
        "libstd-",
        "[vdso]",
    ];
    const PREFIXES: [&str; 13] = [
        "std::",
        "core::",
        "alloc::",
        "parking_lot",
        "lock_api::",
        "runtime.",
        "__",
        "pthread_",
        "futex_",
        "lll_",
        "sem_",
        "syscall",
        "flock",
    ];
    let (function, module) = (function.trim_start_matches('<'), text::file_name(module));
    LIBRARIES.iter().any(|start| module.starts_with(start))
        || PREFIXES.iter().any(|start| function.starts_with(start))
        || ["/usr/include/", "/rustc/"]
            .iter()
            .any(|start| file.starts_with(start))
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
