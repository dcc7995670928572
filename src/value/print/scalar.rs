//! Printing numbers, characters, booleans and enumerations.

use super::{Printed, Printer, number};
use crate::symbol::types::{Enumerator, Kind, Type};
use crate::value::data::{Storage, Value, low_bits};
use crate::value::error::Missing;

impl Printer<'_, '_> {
    pub(super) fn complex(&mut self, value: &Value) -> Printed {
        let size = value.ty.size.unwrap_or(0) / 2;
        let mut part = |storage: &Storage| {
            let bits = self.reader.bits(storage, 0, size.saturating_mul(8))?;
            number::float(bits, size, &value.ty.name).ok_or(Missing::Unavailable)
        };

        let real = part(&value.storage)?;
        let imaginary = part(&value.storage.plus(size))?;
        self.put(format!("{real} + {imaginary}i"));
        Ok(())
    }

    pub(super) fn scalar(&mut self, value: &Value) -> Printed {
        let ty = &value.ty;
        let size = ty.size.unwrap_or(0);
        if size == 0 && self.is_rust() {
            self.put(only_value(ty));
            return Ok(());
        }

        let bits = self.reader.number(value)?;
        let integer = if ty.is_signed() {
            (bits as i128).to_string()
        } else {
            bits.to_string()
        };

        let text = match &ty.kind {
            Kind::Boolean if bits <= 1 => (bits == 1).to_string(),
            Kind::Float => number::float(bits, size, &ty.name).ok_or(Missing::Unavailable)?,
            Kind::Character { .. } => match number::character(bits, size) {
                Some(character) if self.is_rust() => character,
                Some(character) => format!("{integer} {character}"),
                None => integer,
            },
            Kind::Enumeration(enumeration) => {
                let scope = if enumeration.is_scoped || self.is_rust() {
                    format!("{}::", ty.name)
                } else {
                    String::new()
                };
                by_enumerators(bits, size * 8, &enumeration.enumerators, &scope).unwrap_or(integer)
            }
            _ => integer,
        };
        self.put(text);
        Ok(())
    }
}

/// The one value of a Rust scalar that has no size.
fn only_value(ty: &Type) -> String {
    if let Kind::Enumeration(enumeration) = &ty.kind
        && let [only] = &enumeration.enumerators[..]
    {
        return format!("{}::{}", ty.name, only.name);
    }
    "()".into()
}

/// The enumerator with this value or, in an enum of flags, those that make it up.
fn by_enumerators(
    bits: u128,
    width: u64,
    enumerators: &[Enumerator],
    scope: &str,
) -> Option<String> {
    let bits = low_bits(bits, width);
    let value_of = |enumerator: &Enumerator| low_bits(enumerator.value, width);
    if let Some(exact) = enumerators.iter().find(|one| value_of(one) == bits) {
        return Some(format!("{scope}{}", exact.name));
    }

    let mut unexplained = bits;
    let mut flags = Vec::new();
    for enumerator in enumerators {
        let value = value_of(enumerator);
        let is_flag = value.count_ones() <= 1;
        if !is_flag {
            return None;
        }
        if unexplained & value != 0 {
            unexplained &= !value;
            flags.push(format!("{scope}{}", enumerator.name));
        }
    }
    (unexplained == 0 && !flags.is_empty()).then(|| format!("({})", flags.join(" | ")))
}
