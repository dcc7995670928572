//! The alignment of a type, which debug information states only if the source does.

use super::{Kind, Type, Types};
use crate::arch::WORD_SIZE;
use gimli::constants as dw;

/// How many types are looked at for one alignment.
const MAX_VISITS: usize = 2000;
const MAX_DEPTH: usize = 48;
const MAX_ALIGNMENT: u64 = 1 << 16;

impl Types {
    /// A power of two. A type that is not defined is taken to have that of a pointer.
    pub fn alignment(&mut self, ty: &Type) -> u64 {
        self.alignment_within(ty, MAX_DEPTH, &mut { MAX_VISITS })
    }

    fn alignment_within(&mut self, ty: &Type, depth: usize, visits_left: &mut usize) -> u64 {
        let stated = ty
            .die
            .as_ref()
            .and_then(|die| die.number(dw::DW_AT_alignment));
        let size = ty.size.unwrap_or(WORD_SIZE);
        *visits_left = visits_left.saturating_sub(1);

        let alignment = match &ty.kind {
            _ if let Some(stated) = stated => stated,
            _ if depth == 0 || *visits_left == 0 => WORD_SIZE,
            Kind::Array { .. }
                if ty
                    .die
                    .as_ref()
                    .is_some_and(|it| it.flag(dw::DW_AT_GNU_vector)) =>
            {
                size
            }
            Kind::Array { element, .. } => self.alignment_within(element, depth - 1, visits_left),
            Kind::Record(record) => {
                let mut most = 1;
                for member in record.members.iter().take(MAX_VISITS) {
                    let ty = self.get(member.type_die.as_ref());
                    let own = self.alignment_within(&ty, depth - 1, visits_left);

                    // Only a packed struct has a member out of line.
                    let is_in_line = member.bit_size.is_some()
                        || member
                            .bit_offset
                            .is_none_or(|it| it.is_multiple_of(8 * own));
                    if !is_in_line || !size.is_multiple_of(own) {
                        return 1;
                    }
                    most = most.max(own);
                }
                most
            }
            Kind::Incomplete | Kind::Opaque => WORD_SIZE,
            Kind::Complex => size / 2,
            _ => size,
        };
        alignment.clamp(1, MAX_ALIGNMENT).next_power_of_two()
    }
}
