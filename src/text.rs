//! Text that comes from the target is untrusted. These functions keep it from acting on a terminal
//! or a file format.

use std::borrow::Cow;
use std::fmt::Write;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Control characters, line separators and the marks that reorder text.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Decodes bytes as UTF-8, and spells those that are not as `\xNN`.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

pub fn from_path(path: &std::path::Path) -> String {
    from_bytes(path.as_os_str().as_encoded_bytes())
}

/// One line of inert text: active characters are spelled out as escapes.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_active(text, |c, out| match c {
        '\n' => out.write_str("\\n"),
        '\t' => out.write_str("\\t"),
        '\0'..='\x7f' => write!(out, "\\x{:02x}", c as u32),
        _ => write!(out, "\\u{{{:x}}}", c as u32),
    })
}

/// A value as one line of JSON. It also escapes the active characters that JSON would allow as they
/// are.
pub fn json(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("our JSON has only string keys");
    escape_active(&text, |c, out| write!(out, "\\u{:04x}", c as u32)).into_owned()
}

fn escape_active(
    text: &str,
    escape: impl Fn(char, &mut String) -> std::fmt::Result,
) -> Cow<'_, str> {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Cow::Borrowed(text);
    }
    let mut out = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            let _ = escape(c, &mut out);
        } else {
            out.push(c);
        }
    }
    Cow::Owned(out)
}

/// Cuts text to `width` terminal columns, ending in an ellipsis if anything was cut.
pub fn fit(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return Cow::Borrowed(text);
    }
    let mut used = 0;
    let kept = text.chars().take_while(|c| {
        used += c.width().unwrap_or(0);
        used < width
    });
    Cow::Owned(kept.chain((width > 0).then_some('…')).collect())
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok())
        .collect()
}

/// Microseconds in the unit that suits them: "850 us", "12.3 ms", "4.56 s".
pub fn time(microseconds: f64) -> String {
    match microseconds.abs() {
        0.0 => "0".into(),
        ..999.5 => format!("{microseconds:.0} us"),
        ..999_950.0 => format!("{:.1} ms", microseconds / 1e3),
        ..999_995_000.0 => format!("{:.2} s", microseconds / 1e6),
        _ => format!("{:.0} s", microseconds / 1e6),
    }
}

/// Bytes in the unit that suits them: "850 B", "12.3 KiB", "4.5 GiB".
pub fn size(bytes: f64) -> String {
    const UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];
    let scaled = UNITS
        .iter()
        .zip(1..)
        .map(|(unit, power)| (bytes / 1024_f64.powi(power), unit));
    match scaled.take_while(|(value, _)| value.abs() >= 0.9765).last() {
        Some((value, unit)) => format!("{value:.1} {unit}"),
        None => format!("{bytes:.0} B"),
    }
}

/// Bytes a second, with a sign: "+1.2 MiB/s". A dash for none.
pub fn rate(bytes: f64) -> String {
    if bytes.abs() < 0.5 {
        "-".into()
    } else {
        format!("{}{}/s", if bytes > 0.0 { "+" } else { "" }, size(bytes))
    }
}

/// "1,234,567".
pub fn thousands(number: u64) -> String {
    let digits = number.to_string();
    digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect::<Vec<_>>()
        .join(",")
}

pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        100.0 * part as f64 / whole as f64
    }
}

/// "1 thread", "2 threads".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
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
}
