//! Spelling scalars.

use super::data::extend;
use crate::text;
use std::fmt::{Display, LowerExp};

pub fn integer(number: u128, is_signed: bool) -> String {
    if is_signed {
        (number as i128).to_string()
    } else {
        number.to_string()
    }
}

/// `'a'`, `'\n'`, `'\310'`. `None` for a number that is no character.
pub fn character(number: u128, size: u64) -> Option<String> {
    let code = u32::try_from(extend(number, size.saturating_mul(8), false)).ok()?;
    let spelt = match char::from_u32(code)? {
        quoted @ ('\'' | '\\' | '\n' | '\r' | '\t') => quoted.escape_default().to_string(),
        plain @ ' '..='~' => plain.to_string(),
        _ if size == 1 => format!("\\{code:03o}"),
        other => text::printable(&other.to_string()).into_owned(),
    };
    Some(format!("'{spelt}'"))
}

/// In quotes, and inert.
pub fn quoted(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| {
        b"\"\\"
            .contains(&byte)
            .then_some(b'\\')
            .into_iter()
            .chain([byte])
    };
    format!(
        "\"{}\"",
        text::printable(&text::from_bytes(
            &bytes.iter().flat_map(escape).collect::<Vec<u8>>()
        ))
    )
}

/// A floating-point number of `size` bytes, whose type has this name.
pub fn float(bits: u128, size: u64, name: &str) -> Option<String> {
    match size {
        2 if !name.contains("bf") => Some(
            Format {
                fraction: 10,
                exponent: 5,
                has_integer_bit: false,
                digits: 5,
            }
            .spell(bits),
        ),
        4 => Some(shortest(f32::from_bits(bits as u32))),
        8 => Some(shortest(f64::from_bits(bits as u64))),
        16 if name.contains("128") => Some(
            Format {
                fraction: 112,
                exponent: 15,
                has_integer_bit: false,
                digits: 36,
            }
            .spell(bits),
        ),
        16 => Some(
            Format {
                fraction: 63,
                exponent: 15,
                has_integer_bit: true,
                digits: 18,
            }
            .spell(bits),
        ),
        _ => None,
    }
}

/// With the fewest digits that give the same number back.
fn shortest<F: Display + LowerExp + Into<f64> + Copy>(number: F) -> String {
    match number.into().abs() {
        size if size.is_nan() => "nan".into(),
        0.0 | 1e-5..1e17 => number.to_string(),
        _ => format!("{number:e}"),
    }
}

/// A format that Rust has no type for, by the widths of its fields.
struct Format {
    fraction: u32,
    exponent: u32,
    has_integer_bit: bool,
    /// How many decimal digits are shown.
    digits: usize,
}

impl Format {
    fn spell(&self, bits: u128) -> String {
        let stored = self.fraction + u32::from(self.has_integer_bit);
        let (exponent, highest) = (
            extend(bits >> stored, self.exponent.into(), false) as i32,
            (1 << self.exponent) - 1,
        );
        let sign = if bits >> (stored + self.exponent) & 1 == 1 {
            "-"
        } else {
            ""
        };
        let fraction = extend(bits, self.fraction.into(), false);
        let integer_bit = if self.has_integer_bit {
            bits >> self.fraction & 1
        } else {
            u128::from(exponent > 0)
        };
        match integer_bit << self.fraction | fraction {
            _ if exponent == highest && fraction != 0 => "nan".into(),
            _ if exponent == highest => format!("{sign}inf"),
            0 => format!("{sign}0"),
            whole => {
                sign.to_owned()
                    + &decimal(
                        whole,
                        exponent.max(1) - highest / 2 - self.fraction as i32,
                        self.digits,
                    )
            }
        }
    }
}

/// `whole` times two to the `power`, rounded to `digits` digits.
fn decimal(whole: u128, power: i32, digits: usize) -> String {
    const LIMB: u128 = 10_u128.pow(18);
    // Halving is multiplying by five and moving the point, so all stays in whole numbers.
    let (base, mut left) = (if power < 0 { 5_u128 } else { 2 }, power.unsigned_abs());
    let mut limbs = vec![whole % LIMB, whole / LIMB];
    while left > 0 {
        let (factor, mut carry) = (base.pow(left.min(25)), 0);
        for limb in &mut limbs {
            let product = *limb * factor + carry;
            (*limb, carry) = (product % LIMB, product / LIMB);
        }
        limbs.extend((carry > 0).then_some(carry));
        left = left.saturating_sub(25);
    }
    let all: String = limbs
        .iter()
        .rev()
        .map(|limb| format!("{limb:018}"))
        .collect();
    let all = all.trim_start_matches('0');
    let (kept, dropped) = all.split_at(all.len().min(digits));
    let rounded = (kept.parse::<u128>().unwrap_or(0) + u128::from(dropped >= "5")).to_string();
    // How many digits stand before the point.
    let point = (rounded.len() + dropped.len()) as i32 + power.min(0);
    let shown = rounded.trim_end_matches('0');
    let with_point = |at: usize| {
        format!("{}.{}", &shown[..at], &shown[at..])
            .trim_end_matches('.')
            .to_owned()
    };
    match point {
        -4..=0 => format!("0.{}{shown}", "0".repeat(point.unsigned_abs() as usize)),
        1.. if point as usize <= shown.len() => with_point(point as usize),
        1.. if point as usize <= digits => format!("{shown:0<width$}", width = point as usize),
        _ => format!("{}e{}", with_point(1), point - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_and_narrow_floats() {
        let long =
            |exponent: u128, whole: u128| float(exponent << 64 | whole, 16, "long double").unwrap();
        assert_eq!(long(0x3fff, 3 << 62), "1.5");
        assert_eq!(long(0xbffb, 0xcccc_cccc_cccc_cccd), "-0.1");
        assert_eq!(long(0x4005, 0xc8 << 56), "100");
        assert_eq!(long(0x7ffe, u64::MAX.into()), "1.18973149535723177e4932");
        assert_eq!(long(0, 1), "3.6451995318824746e-4951");
        assert_eq!(
            (long(0x7fff, 1 << 63), long(0x7fff, 3 << 62)),
            ("inf".into(), "nan".into())
        );
        assert_eq!(float(0x4000_4000 << 96, 16, "__float128").unwrap(), "2.5");
        assert_eq!(float(0x3555, 2, "_Float16").unwrap(), "0.33325");
        assert_eq!(
            float(1e300_f64.to_bits().into(), 8, "double").unwrap(),
            "1e300"
        );
    }

    #[test]
    fn text_is_inert_and_unambiguous() {
        assert_eq!(quoted(b"a\"\\\n\x1b\xff\xc3\xa9"), r#""a\"\\\n\x1b\xffé""#);
        assert_eq!(character(-56_i128 as u128, 1).unwrap(), r"'\310'");
        assert_eq!(character(0xd800, 4), None);
    }
}
