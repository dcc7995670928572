//! Finding a register's lost value in another register that it was copied to.

use super::instruction::{Flow, SP, instructions};

/// Whether one register holds a copy of another at the call that `code` ends with. `code` starts at
/// an instruction.
pub fn holds_copy_at_call(code: &[u8], one: gimli::Register, other: gimli::Register) -> bool {
    let (one, other) = (one.0, other.0);
    let mut backwards = instructions(code, 0).rev();
    if one.max(other) >= SP || !backwards.next().is_some_and(|last| last.is_call()) {
        return false;
    }

    let deciding = backwards.find(|it| {
        let falls_through = matches!(it.flow(), Flow::Next | Flow::Branch(_));
        !falls_through || it.writes(one) || it.writes(other)
    });
    let copy = deciding.and_then(|it| it.copy());
    copy == Some((one, other)) || copy == Some((other, one))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::aarch64::instruction::assemble;
    use gimli::AArch64;

    /// `mov w19, w0`
    const COPY: u32 = 0x2a00_03f3;
    /// `add w0, w0, #1`
    const INCREMENT: u32 = 0x1100_0400;
    const CALL: u32 = 0x9400_0100;

    #[test]
    fn a_copy_lasts_until_either_register_changes() {
        let holds = |code: &[u32]| holds_copy_at_call(&assemble(code), AArch64::X19, AArch64::X0);

        assert!(holds(&[INCREMENT, COPY, CALL]));
        assert!(!holds(&[COPY, INCREMENT, CALL]));
        assert!(!holds(&[COPY, CALL, CALL]));
        assert!(!holds(&[CALL]));
    }
}
