//! What identifies a module's build: its build id, its package, and the sections that the user has
//! asked for.

use super::Module;
use crate::model::record::{ModuleRecord, Package, SectionRecord};
use crate::text;
use serde_json::Value;

/// A longer `.note.package` is ignored, and no more than this is shown of a section.
const MAX_BYTES: usize = 4096;

impl Module {
    /// Its record, which does not yet name a debug file.
    pub fn record(&self) -> ModuleRecord {
        let sections = self.shown_sections.iter();
        ModuleRecord {
            path: self.name.clone(),
            build_id: self.build_id(),
            debug_file: None,
            package: self.elf.package_note().and_then(parse_package),
            sections: sections.filter_map(|name| self.section(name)).collect(),
        }
    }

    fn section(&self, name: &str) -> Option<SectionRecord> {
        let data = self.elf.section(name)?.data();
        let bytes = data.inspect_err(|why| self.warn(why.clone())).ok()?;
        Some(describe_section(name, &bytes))
    }
}

/// A value that is a list or an object becomes its text, since JSON that is nested without limit
/// would make a recording unreadable.
fn parse_package(note: &[u8]) -> Option<Package> {
    if note.len() > MAX_BYTES {
        log::debug!("a .note.package of {} bytes is ignored", note.len());
        return None;
    }

    let mut package: Package = serde_json::from_slice(note)
        .inspect_err(|error| log::debug!("a .note.package is corrupt: {error}"))
        .ok()?;
    for value in package.values_mut() {
        if value.is_array() || value.is_object() {
            *value = Value::String(value.to_string());
        }
    }
    Some(package)
}

fn describe_section(name: &str, bytes: &[u8]) -> SectionRecord {
    let shown = &bytes[..bytes.len().min(MAX_BYTES)];
    let text = as_text(shown);
    SectionRecord {
        name: name.to_owned(),
        size: bytes.len() as u64,
        truncated: shown.len() < bytes.len(),
        hex: text.is_none().then(|| text::hex(shown)),
        text,
    }
}

/// The strings of a section, one on each line. `None` if it holds anything else.
fn as_text(bytes: &[u8]) -> Option<String> {
    let lines = str::from_utf8(bytes).ok()?.replace('\0', "\n");
    let is_binary = |character: char| character.is_control() && !character.is_whitespace();

    let trimmed = lines.trim_matches('\n');
    (!trimmed.is_empty() && !trimmed.contains(is_binary)).then(|| trimmed.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_a_flat_object_of_limited_size() {
        let package = parse_package(br#"{"name":"shop","tags":[[1]]}"#).unwrap();
        assert_eq!(text::json(&package), r#"{"name":"shop","tags":"[[1]]"}"#);

        let long = format!(r#"{{"name":"{}"}}"#, "x".repeat(MAX_BYTES));
        for note in ["[1]", "{\"name\":", &long] {
            assert_eq!(parse_package(note.as_bytes()), None);
        }
    }
}
