//! Text that comes from the target is untrusted. These functions keep it from acting on a terminal
//! or a file format. Numbers, times and sizes get their form for a reader here too.

use std::borrow::Cow;
use std::fmt::Write;
use std::io;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Whether a character acts on the text around it, where others only show.
fn is_active(character: char) -> bool {
    match character {
        // Line and paragraph separators.
        '\u{2028}' | '\u{2029}' => true,
        // The marks, embeddings, overrides and isolates that set the direction of text.
        '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}

/// Decodes bytes as UTF-8, and spells those that are not as `\xNN`.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            // Writing to a string cannot fail.
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// As [`from_bytes`], for a path.
pub fn from_path(path: &std::path::Path) -> String {
    from_bytes(path.as_os_str().as_encoded_bytes())
}

/// One line of inert text: active characters are spelled out as escapes.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_active(text, |character, out| match character {
        '\n' => out.write_str("\\n"),
        '\t' => out.write_str("\\t"),
        '\0'..='\x7f' => write!(out, "\\x{:02x}", character as u32),
        _ => write!(out, "\\u{{{:x}}}", character as u32),
    })
}

/// A value as one line of JSON. It also escapes the active characters that JSON would allow as they
/// are.
pub fn json(value: &impl serde::Serialize) -> String {
    let mut bytes = Vec::new();
    write_json(&mut bytes, value).expect("our JSON has only string keys");
    String::from_utf8(bytes).expect("JSON is UTF-8")
}

/// As [`json`], but the text is written as it is made.
pub fn write_json(out: impl io::Write, value: &impl serde::Serialize) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::with_formatter(out, InertJson);
    Ok(value.serialize(&mut serializer)?)
}

/// Compact JSON in whose strings no character is active.
struct InertJson;

impl serde_json::ser::Formatter for InertJson {
    fn write_string_fragment<W>(&mut self, out: &mut W, fragment: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        let inert = escape_active(fragment, |character, out| {
            write!(out, "\\u{:04x}", character as u32)
        });
        out.write_all(inert.as_bytes())
    }
}

fn escape_active(
    text: &str,
    escape: impl Fn(char, &mut String) -> std::fmt::Result,
) -> Cow<'_, str> {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Cow::Borrowed(text);
    }

    let mut out = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        if is_active(character) {
            // Writing to a string cannot fail.
            let _ = escape(character, &mut out);
        } else {
            out.push(character);
        }
    }
    Cow::Owned(out)
}

/// Cuts text to `width` terminal columns, ending in an ellipsis if anything was cut.
pub fn fit(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return Cow::Borrowed(text);
    }

    let mut kept = String::new();
    let mut used = 0;
    for character in text.chars() {
        used += character.width().unwrap_or(0);
        // The last column is for the ellipsis.
        if used >= width {
            break;
        }
        kept.push(character);
    }

    if width > 0 {
        kept.push('…');
    }
    Cow::Owned(kept)
}

/// As [`fit`], for the name of a function. The namespaces at its start tell least, so they go first.
pub fn fit_name(name: &str, width: usize) -> Cow<'_, str> {
    if name.width() <= width {
        return Cow::Borrowed(name);
    }

    // Parameters have namespaces too, but the function's own name comes before them.
    let path = name.split('(').next().unwrap_or(name);
    let mut tail = name;
    for (start, separator) in path.match_indices("::") {
        let rest = &name[start + separator.len()..];
        if rest.starts_with('{') {
            break;
        }
        tail = rest;
        if tail.width() < width {
            break;
        }
    }

    if tail.len() == name.len() {
        return fit(name, width);
    }
    Cow::Owned(fit(&format!("…{tail}"), width).into_owned())
}

/// A source file's path without the directory of the toolchain or the registry that it is in.
pub fn short_path(path: &str) -> &str {
    /// Each of these is left out with all that comes before it, and so many directories after it.
    const DIRECTORIES: [(&str, usize); 7] = [
        ("/rustc/", 2),
        ("/rustlib/src/rust/", 1),
        ("/rust/deps/", 0),
        ("/registry/src/", 1),
        ("/git/checkouts/", 0),
        ("/pkg/mod/", 0),
        ("/include/c++/", 1),
    ];

    let shortened = DIRECTORIES.iter().find_map(|&(directory, more)| {
        let (_, rest) = path.split_once(directory)?;
        rest.splitn(more + 1, '/').nth(more)
    });
    shortened.unwrap_or(path)
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Two lower-case digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The reverse of [`hex`].
pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok())
        .collect()
}

/// Microseconds in the unit that suits them: "850 us", "12.3 ms", "4.56 s".
pub fn time(microseconds: f64) -> String {
    // Each bound is where rounding would reach 1000.
    match microseconds.abs() {
        0.0 => "0".into(),
        ..999.5 => format!("{microseconds:.0} us"),
        ..999_950.0 => format!("{:.1} ms", microseconds / 1e3),
        ..999_995_000.0 => format!("{:.2} s", microseconds / 1e6),
        _ => format!("{:.0} s", microseconds / 1e6),
    }
}

/// `2027-01-31T14:05:09Z`, from the milliseconds since 1970.
pub fn utc(unix_ms: u64) -> String {
    let moment = std::time::UNIX_EPOCH + std::time::Duration::from_millis(unix_ms);
    humantime::format_rfc3339_seconds(moment).to_string()
}

/// As [`time`], for nanoseconds: "850 ns", "1.9 us", "302 us".
pub fn fine_time(nanoseconds: u64) -> String {
    match nanoseconds {
        1..1000 => format!("{nanoseconds} ns"),
        1000..99_950 => format!("{:.1} us", nanoseconds as f64 / 1e3),
        _ => time(nanoseconds as f64 / 1e3),
    }
}

/// Bytes in the unit that suits them: "850 B", "12.3 KiB", "4.5 GiB".
pub fn size(bytes: f64) -> String {
    const UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];
    /// A unit takes over from about 1000 of the one before, so that no number has four digits.
    const LEAST_OF_A_UNIT: f64 = 0.9765;

    for (index, unit) in UNITS.iter().enumerate().rev() {
        let value = bytes / 1024_f64.powi(index as i32 + 1);
        if value.abs() >= LEAST_OF_A_UNIT {
            return format!("{value:.1} {unit}");
        }
    }
    format!("{bytes:.0} B")
}

/// Bytes a second, with a sign: "+1.2 MiB/s". A dash for none.
pub fn rate(bytes: f64) -> String {
    if bytes.abs() < 0.5 {
        return "-".into();
    }

    let plus = if bytes > 0.0 { "+" } else { "" };
    format!("{plus}{}/s", size(bytes))
}

/// "1,234,567".
pub fn thousands(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev();
    let groups: Vec<_> = groups.map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `part` as a percentage of `whole`, or 0 if that is 0.
pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        100.0 * part as f64 / whole as f64
    }
}

/// "a, b and c", or "a, b and 7 more" if there are more than `most`.
pub fn some_of(mut items: Vec<String>, most: usize) -> String {
    if items.len() > most {
        let more = format!("{} more", items.len() - most);
        items.truncate(most);
        items.push(more);
    }

    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// "1 thread", "2 threads".
pub fn count(number: usize, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{number} {noun}{plural}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_is_spelled_out() {
        let name = from_bytes(b"a\n\x1b[2J\xff\xc2\x9b");
        assert_eq!(printable(&name), "a\\n\\x1b[2J\\xff\\u{9b}");
        assert_eq!(json(&name), r#""a\n\u001b[2J\\xff\u009b""#);
    }

    #[test]
    fn fitting_counts_columns() {
        assert_eq!(fit("日本語です", 6), "日本…");
        assert_eq!(fit("abc", 3), "abc");
        assert_eq!(fit("abc", 0), "");
    }

    #[test]
    fn names_and_paths_lose_what_tells_least() {
        assert_eq!(fit_name("app::pool::Worker::run", 14), "…Worker::run");
        assert_eq!(fit_name("app::serve::{{closure}}", 9), "…serve::…");
        assert_eq!(fit_name("db::open(std::string)", 10), "…open(std…");
        assert_eq!(fit_name("a_long_plain_name", 7), "a_long…");

        for (path, short) in [
            ("/rustc/5980/library/std/src/rt.rs", "std/src/rt.rs"),
            ("/u/.cargo/registry/src/x-1/mio-1.0/a.rs", "mio-1.0/a.rs"),
            ("/usr/include/c++/12/bits/chrono.h", "bits/chrono.h"),
            ("/srv/src/main.rs", "/srv/src/main.rs"),
        ] {
            assert_eq!(short_path(path), short);
        }
    }
}
