//! Characters, strings and floating-point numbers as text.

use crate::text;
use crate::value::data::low_bits;
use std::fmt::{Display, LowerExp};

/// `'a'`, `'\n'`, `'\310'`. `None` for a number that is no character.
pub fn character(number: u128, size: u64) -> Option<String> {
    let code = u32::try_from(low_bits(number, size.saturating_mul(8))).ok()?;
    let spelling = match char::from_u32(code)? {
        escaped @ ('\'' | '\\' | '\n' | '\r' | '\t') => escaped.escape_default().to_string(),
        plain @ ' '..='~' => plain.to_string(),
        _ if size == 1 => format!("\\{code:03o}"),
        other => text::printable(&other.to_string()).into_owned(),
    };
    Some(format!("'{spelling}'"))
}

/// A string in quotes, escaped so that it cannot act on a terminal.
pub fn quoted(bytes: &[u8]) -> String {
    let mut escaped = Vec::with_capacity(bytes.len());
    for &byte in bytes {
        if matches!(byte, b'"' | b'\\') {
            escaped.push(b'\\');
        }
        escaped.push(byte);
    }
    format!("\"{}\"", text::printable(&text::from_bytes(&escaped)))
}

/// A floating-point number of `size` bytes. Where two formats have that size, only the name of the
/// type tells them apart.
pub fn float(bits: u128, size: u64, name: &str) -> Option<String> {
    match size {
        // We do not know the other format of this size, bfloat16.
        2 if !name.contains("bf") => Some(BINARY16.spell(bits)),
        4 => Some(shortest(f32::from_bits(bits as u32))),
        8 => Some(shortest(f64::from_bits(bits as u64))),
        16 if name.contains("128") => Some(BINARY128.spell(bits)),
        16 if crate::arch::HAS_X87_LONG_DOUBLE => Some(X87_EXTENDED.spell(bits)),
        16 => Some(BINARY128.spell(bits)),
        _ => None,
    }
}

/// A number with the fewest digits that give the same number back.
fn shortest<F: Display + LowerExp + Into<f64> + Copy>(number: F) -> String {
    match number.into().abs() {
        size if size.is_nan() => "nan".into(),
        0.0 | 1e-5..1e17 => number.to_string(),
        _ => format!("{number:e}"),
    }
}

/// A floating-point format that Rust has no type for.
struct FloatFormat {
    fraction_bits: u32,
    exponent_bits: u32,
    /// Whether the bit before the point is stored. In IEEE's formats it is implied.
    has_integer_bit: bool,
    /// How many decimal digits are shown.
    digits: usize,
}

const BINARY16: FloatFormat = FloatFormat {
    fraction_bits: 10,
    exponent_bits: 5,
    has_integer_bit: false,
    digits: 5,
};
const BINARY128: FloatFormat = FloatFormat {
    fraction_bits: 112,
    exponent_bits: 15,
    has_integer_bit: false,
    digits: 36,
};
/// The `long double` of x86-64.
const X87_EXTENDED: FloatFormat = FloatFormat {
    fraction_bits: 63,
    exponent_bits: 15,
    has_integer_bit: true,
    digits: 18,
};

impl FloatFormat {
    fn spell(&self, bits: u128) -> String {
        let significand_bits = self.fraction_bits + u32::from(self.has_integer_bit);
        let fraction = low_bits(bits, self.fraction_bits.into());
        let exponent = low_bits(bits >> significand_bits, self.exponent_bits.into()) as i32;
        let is_negative = bits >> (significand_bits + self.exponent_bits) & 1 == 1;
        let sign = if is_negative { "-" } else { "" };

        let highest_exponent = (1 << self.exponent_bits) - 1;
        if exponent == highest_exponent {
            return match fraction {
                0 => format!("{sign}inf"),
                _ => "nan".into(),
            };
        }

        let integer_bit = if self.has_integer_bit {
            bits >> self.fraction_bits & 1
        } else {
            u128::from(exponent > 0)
        };
        let significand = integer_bit << self.fraction_bits | fraction;
        if significand == 0 {
            return format!("{sign}0");
        }

        // The exponent 0 marks a subnormal number, and counts as 1.
        let bias = highest_exponent / 2;
        let power = exponent.max(1) - bias - self.fraction_bits as i32;
        format!("{sign}{}", decimal(significand, power, self.digits))
    }
}

/// `significand` times two to the `power`, rounded to `digits` digits.
fn decimal(significand: u128, power: i32, digits: usize) -> String {
    // Halving is multiplying by five and moving the point, so all stays in whole numbers.
    let base = if power < 0 { 5 } else { 2 };
    let exact = product_digits(significand, base, power.unsigned_abs());

    let (kept, dropped) = exact.split_at(exact.len().min(digits));
    let rounds_up = dropped >= "5";
    let rounded = (kept.parse::<u128>().unwrap_or(0) + u128::from(rounds_up)).to_string();

    let before_point = (rounded.len() + dropped.len()) as i32 + power.min(0);
    place_point(rounded.trim_end_matches('0'), before_point, digits)
}

/// All decimal digits of `number` times `base` to the `power`. `base` is at most 5.
fn product_digits(number: u128, base: u128, power: u32) -> String {
    /// The product is kept in limbs of this many digits, the lowest first.
    const LIMB_DIGITS: usize = 18;
    const LIMB: u128 = 10_u128.pow(LIMB_DIGITS as u32);
    /// Five to this power is less than a limb, so a carry fits into one.
    const POWER_PER_STEP: u32 = 25;

    let mut limbs = vec![number % LIMB, number / LIMB];
    let mut left = power;
    while left > 0 {
        let step = left.min(POWER_PER_STEP);
        let factor = base.pow(step);
        left -= step;

        let mut carry = 0;
        for limb in &mut limbs {
            let product = *limb * factor + carry;
            *limb = product % LIMB;
            carry = product / LIMB;
        }
        if carry > 0 {
            limbs.push(carry);
        }
    }

    let padded: String = limbs
        .iter()
        .rev()
        .map(|limb| format!("{limb:0LIMB_DIGITS$}"))
        .collect();
    padded.trim_start_matches('0').to_owned()
}

/// Writes significant digits of which `before_point` stand before the point. As with `%g`, a number
/// that is very small or needs more than `max_digits` gets an exponent.
fn place_point(digits: &str, before_point: i32, max_digits: usize) -> String {
    let with_point_at = |index: usize| match digits.split_at(index) {
        (whole, "") => whole.to_owned(),
        (whole, fraction) => format!("{whole}.{fraction}"),
    };

    let width = before_point.unsigned_abs() as usize;
    match before_point {
        -4..=0 => format!("0.{}{digits}", "0".repeat(width)),
        1.. if width <= digits.len() => with_point_at(width),
        1.. if width <= max_digits => format!("{digits:0<width$}"),
        _ => format!("{}e{}", with_point_at(1), before_point - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_and_narrow_floats() {
        let one_and_a_half = match crate::arch::HAS_X87_LONG_DOUBLE {
            true => 0x3fff_c000 << 48,
            false => 0x3fff_8000 << 96,
        };
        assert_eq!(float(one_and_a_half, 16, "long double").unwrap(), "1.5");

        let long = |exponent: u128, whole: u128| X87_EXTENDED.spell(exponent << 64 | whole);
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
