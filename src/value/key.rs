//! Finding an entry of a map or a set by its key, and one of a list by its position.

use super::ValueReader;
use super::data::{Value, low_bits};
use super::error::{Failure, Missing};
use super::library::{Collection, Compare, Contents, Entry};
use crate::symbol::types::{Kind, little_endian};
use std::cmp::Ordering;
use std::fmt;

/// So many entries are gone through for one step of an expression.
const MAX_PASSED: u64 = 2_000_000;
/// How many references and wrappers around a key are seen through.
const MAX_LAYERS: usize = 8;
/// No more of a key's text is read.
const MAX_TEXT: usize = 4096;

pub enum Key {
    Number(i128),
    /// A number that is too large for that.
    Huge(u128),
    /// In UTF-8.
    Text(Vec<u8>),
    /// A name that is no variable's.
    Enumerator(String),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Key::Number(number) => write!(f, "{number}"),
            Key::Huge(number) => write!(f, "{number}"),
            Key::Text(text) => write!(f, "\"{}\"", crate::text::from_bytes(text)),
            Key::Enumerator(name) => f.write_str(name),
        }
    }
}

/// The text of characters that are `width` bytes wide. One that is no character is replaced.
pub fn as_utf8(bytes: Vec<u8>, width: u64) -> Vec<u8> {
    let codes = bytes.chunks(width as usize).map(little_endian);
    let text: String = match width {
        1 => return bytes,
        2 => String::from_utf16_lossy(&Vec::from_iter(codes.map(|code| code as u16))),
        _ => codes
            .map(|it| char::from_u32(it as u32).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    };
    text.into()
}

fn broken(_: Missing) -> Failure {
    Failure::Unreadable("the container is corrupt, or is being changed".into())
}

fn too_many() -> Failure {
    let most = crate::text::thousands(MAX_PASSED);
    Failure::Unreadable(format!(
        "that takes going through more than {most} elements"
    ))
}

impl ValueReader<'_> {
    /// A number or a text as a key, with whether its type sorts as that does. `None` for any other value.
    pub(super) fn key_of(&mut self, value: &Value) -> Result<Option<(Key, bool)>, Missing> {
        let mut value = value.clone();
        let mut is_sorted = true;

        for _ in 0..MAX_LAYERS {
            value = match self.contents(&value)? {
                Some(Contents::Text {
                    start,
                    length,
                    width,
                }) => {
                    let bytes =
                        self.bytes(&start, (length.min(MAX_TEXT as u64) * width) as usize)?;
                    return Ok(Some((
                        Key::Text(as_utf8(bytes, width)),
                        is_sorted && width == 1,
                    )));
                }
                Some(
                    Contents::Inner(inner) | Contents::Noted(inner, _) | Contents::Pointee(inner),
                ) => inner,
                Some(_) => break,
                None => match &value.ty.kind {
                    Kind::Integer { .. } | Kind::Character { .. } | Kind::Boolean => {
                        let bits = self.number(&value)?;
                        let key = match value.ty.kind {
                            Kind::Integer { is_signed: false } if bits > i128::MAX as u128 => {
                                Key::Huge(bits)
                            }
                            _ => Key::Number(bits as i128),
                        };
                        return Ok(Some((key, is_sorted)));
                    }
                    Kind::Enumeration(_) | Kind::Pointer { .. } => {
                        return Ok(Some((Key::Number(self.number(&value)? as i128), false)));
                    }
                    // `User(1)` and `Group(1)` are different keys. Only the variants of a `Cow` are alike.
                    Kind::Record(record)
                        if record.variants.is_some() && value.ty.bare_name() != "Cow" =>
                    {
                        break;
                    }
                    _ => {
                        let Some(inner) = self.newtype_of(&value)? else {
                            break;
                        };
                        inner
                    }
                },
            };
            is_sorted = false;
        }
        Ok(None)
    }

    /// The one field of a Rust tuple struct, or of the tuple variant that an enum holds.
    pub(super) fn newtype_of(&mut self, value: &Value) -> Result<Option<Value>, Missing> {
        let value = &self.variant(value)?.unwrap_or_else(|| value.clone());
        Ok(match value.ty.record().map(|record| &record.members[..]) {
            Some([only]) if only.is_named("__0") => Some(self.member(value, only)),
            _ => None,
        })
    }

    /// How the wanted key compares with a stored one, and whether that follows the container's order.
    fn compare(
        &mut self,
        wanted: &Key,
        stored: &Value,
    ) -> Result<Option<(Ordering, bool)>, Missing> {
        if let (Key::Enumerator(name), Kind::Enumeration(all)) = (wanted, &stored.ty.kind) {
            let plain = name.rsplit("::").next().unwrap_or_default();
            let Some(named) = all.enumerators.iter().find(|it| it.name == plain) else {
                return Ok(None);
            };
            let bits = |number| low_bits(number, 8 * stored.ty.size.unwrap_or(0).min(16));
            return Ok(Some((
                bits(named.value).cmp(&bits(self.number(stored)?)),
                false,
            )));
        }

        Ok(match (wanted, self.key_of(stored)?) {
            (Key::Number(one), Some((Key::Number(other), is_sorted))) => {
                Some((one.cmp(&other), is_sorted))
            }
            (Key::Huge(one), Some((Key::Huge(other), _))) => Some((one.cmp(&other), false)),
            (Key::Huge(_), Some((Key::Number(_), _))) => Some((Ordering::Greater, false)),
            (Key::Number(_), Some((Key::Huge(_), _))) => Some((Ordering::Less, false)),
            (Key::Enumerator(name), Some((Key::Number(other), _)))
                if matches!(stored.ty.kind, Kind::Boolean) =>
            {
                let wanted = name.parse::<bool>().ok();
                wanted.map(|it| (i128::from(it).cmp(&other), false))
            }
            (Key::Text(one), Some((Key::Text(other), is_sorted))) => {
                Some((one.cmp(&other), is_sorted))
            }
            _ => None,
        })
    }

    /// The value of a map that has this key, or the element of a set.
    pub(super) fn look_up(
        &mut self,
        mut collection: Collection,
        key: &Key,
    ) -> Result<Value, Failure> {
        let absent = || Failure::Unreadable(format!("there is no key {key}"));

        // Keys that do not sort as we would are gone through instead, and so is a tree that is damaged.
        let in_order: Compare = &|reader, stored| match reader.compare(key, stored)? {
            Some((order, true)) => Ok(order),
            _ => Err(Missing::Unavailable),
        };
        if collection.is_ascending
            && let Ok(found) = collection.entries.descend(self, in_order)
        {
            // A miss proves nothing: paths, for one, are not sorted by their bytes.
            if let Some(entry) = found {
                return Ok(entry.value);
            } else if collection.count > Some(MAX_PASSED) {
                let why = format!("there is no key {key} where the usual order would have it");
                return Err(Failure::Unreadable(why));
            }
        }

        for _ in 0..=MAX_PASSED {
            let entry = collection
                .entries
                .next(self)
                .map_err(broken)?
                .ok_or_else(absent)?;
            match self.compare(key, entry.searched()).map_err(broken)? {
                Some((Ordering::Equal, _)) => return Ok(entry.value),
                Some(_) => {}
                None => {
                    let ty = &entry.searched().ty.name;
                    return Err(Failure::Meaningless(format!(
                        "{key} cannot be a key of the type {ty}"
                    )));
                }
            }
        }
        Err(too_many())
    }

    /// Passes over so many entries, or over all that there are. Returns how many that was.
    pub(super) fn skip(&mut self, collection: &mut Collection, count: u64) -> Result<u64, Failure> {
        if collection.entries.jump(count) {
            return Ok(count);
        }

        let mut passed = 0;
        while passed < count && self.next_entry(collection)?.is_some() {
            passed += 1;
            if passed > MAX_PASSED {
                return Err(too_many());
            }
        }
        Ok(passed)
    }

    pub(super) fn next_entry(
        &mut self,
        collection: &mut Collection,
    ) -> Result<Option<Entry>, Failure> {
        collection.entries.next(self).map_err(broken)
    }
}
