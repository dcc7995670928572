//! The labels of a series, within Pyroscope's default limits.

/// The server takes 30. We add up to three, and it adds some of its own.
const MAX_LABELS: usize = 20;
const MAX_NAME_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 2048;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Label {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

impl Label {
    /// A label of our own. Its value may come from the target, so it is made fit.
    pub(super) fn new(name: &str, value: &str) -> Label {
        let value = crate::text::printable(if value.is_empty() { "unknown" } else { value });
        Label {
            name: name.into(),
            value: value[..value.floor_char_boundary(MAX_VALUE_BYTES)].into(),
        }
    }

    /// Parses `NAME=VALUE`.
    pub fn parse(text: &str) -> Result<Label, String> {
        let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;

        let is_word = name
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'_');
        if !is_word || !name.starts_with(|first: char| !first.is_ascii_digit()) {
            return Err("a name has only letters, digits and _, and starts with no digit".into());
        }
        if name.starts_with("__") {
            return Err("names that start with __ are the server's".into());
        }
        if value.is_empty() {
            return Err("the value is empty".into());
        }
        if name.len() > MAX_NAME_BYTES || value.len() > MAX_VALUE_BYTES {
            return Err(format!(
                "a name has at most {MAX_NAME_BYTES} bytes, and a value {MAX_VALUE_BYTES}"
            ));
        }
        Ok(Label {
            name: name.into(),
            value: value.into(),
        })
    }
}

pub fn check_labels(labels: &[Label]) -> Result<(), String> {
    let names = rustc_hash::FxHashSet::from_iter(labels.iter().map(|label| &label.name));
    if labels.len() > MAX_LABELS || names.len() < labels.len() {
        return Err(format!("give each label once, and at most {MAX_LABELS}"));
    }
    Ok(())
}
