//! Printing maps, sets, lists and tuples.

use super::Printer;
use crate::text;
use crate::value::data::Value;
use crate::value::library::{Collection, Entry, Sort};

impl Printer<'_, '_> {
    /// Writes the entries that are left, or only `most` of them.
    pub(super) fn collection(
        &mut self,
        mut collection: Collection,
        most: Option<u64>,
        depth: usize,
    ) {
        let is_list = self.is_rust() && collection.sort == Sort::Sequence;
        let count = most.or(collection.count);
        let elements = |count: u64| text::count(count as usize, "element");
        self.put(if is_list { "[" } else { "{" });

        for shown in 0..most.unwrap_or(u64::MAX) {
            let next = collection.entries.next(self.reader).transpose();
            let Some(entry) = next else { break };
            if shown > 0 {
                self.put(", ");
            }

            let rest = match (entry, count) {
                (Ok(entry), _) if shown < self.limits.elements && self.has_room(depth) => {
                    self.entry(&entry, depth + 1);
                    continue;
                }
                (Ok(_), Some(count)) => format!("... ({})", elements(count)),
                (Ok(_), None) => "...".into(),
                (Err(_), Some(count)) => {
                    format!("<corrupt or changing; it claims {}>", elements(count))
                }
                (Err(_), None) => "<corrupt or changing>".into(),
            };
            self.put(rest);
            break;
        }
        self.put(if is_list { "]" } else { "}" });
    }

    fn entry(&mut self, entry: &Entry, depth: usize) {
        if let Some(key) = &entry.key {
            let (before, after) = if self.is_rust() {
                ("", ": ")
            } else {
                ("[", "] = ")
            };
            self.put(before);
            self.value(key, depth);
            self.put(after);
        }
        self.value(&entry.value, depth);
    }

    pub(super) fn members(&mut self, members: &[(Option<&str>, Value)], depth: usize) {
        self.put("{");
        for (index, (name, value)) in members.iter().enumerate() {
            if index > 0 {
                self.put(", ");
            }
            if !self.has_room(depth) {
                self.put("...");
                break;
            }

            if let Some(name) = name {
                self.put(format!("{name} = "));
            }
            self.value(value, depth + 1);
        }
        self.put("}");
    }
}
