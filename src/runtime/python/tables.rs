//! The tables of a code object that go by instruction: its lines, and its exception handlers.
//!
//! An instruction is given by its index, in units of two bytes.

/// The line of an instruction. `None` if the compiler gave it none.
pub fn line(minor: u8, table: &[u8], first_line: u32, instruction: u64) -> Option<u32> {
    let distance = match minor {
        ..=9 => Some(by_starts(table, 2 * instruction)),
        10 => by_ranges(table, 2 * instruction),
        11.. => by_locations(table, instruction),
    };
    u32::try_from(i64::from(first_line) + distance?).ok()
}

/// Up to 3.9, each pair says how many bytes further on the line changes, and by how much.
fn by_starts(table: &[u8], offset: u64) -> i64 {
    let (mut start, mut line) = (0, 0);
    for &[bytes, change] in table.as_chunks().0 {
        start += u64::from(bytes);
        if start > offset {
            break;
        }
        line += i64::from(change as i8);
    }
    line
}

/// In 3.10, each pair has the length of a range and the change of the line at its start.
fn by_ranges(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for &[bytes, change] in table.as_chunks().0 {
        let has_line = change as i8 != i8::MIN;
        if has_line {
            line += i64::from(change as i8);
        }
        end += u64::from(bytes);
        if end > offset {
            return has_line.then_some(line);
        }
    }
    None
}

/// From 3.11 on, an entry begins with the only byte that has its top bit set. That byte has the form
/// of the entry in its next four bits, and the number of instructions less one in the last three.
fn by_locations(table: &[u8], instruction: u64) -> Option<i64> {
    const NO_LOCATION: u8 = 15;

    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&entry[1..]),
            _ => 0,
        };
        end += u64::from(entry[0] & 7) + 1;
        if end > instruction {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
}

/// Both tables write numbers in groups of six bits, and the next bit says that another follows.
const BITS: u8 = 0x3f;
const GOES_ON: u8 = 0x40;
const MAX_GROUPS: usize = 6;

/// The lowest group comes first, and the lowest bit is the sign.
fn signed_number(bytes: &[u8]) -> i64 {
    let mut numbers = bytes.split_inclusive(|byte| byte & GOES_ON == 0);
    let groups = numbers.next().unwrap_or_default().iter().take(MAX_GROUPS);
    let number = groups.rfold(0, |number, byte| number << 6 | i64::from(byte & BITS));
    if number & 1 == 0 {
        number >> 1
    } else {
        -(number >> 1)
    }
}

/// How many values of the frame's stack an exception at this instruction would leave there. Those
/// are certain to be alive. The table is from 3.11 or later.
pub fn protected_depth(table: &[u8], instruction: u64) -> u64 {
    let mut numbers = table
        .split_inclusive(|byte| byte & GOES_ON == 0)
        .map(|bytes| {
            let groups = bytes.iter().take(MAX_GROUPS);
            groups.fold(0, |number, byte| number << 6 | u64::from(byte & BITS))
        });

    while let (Some(start), Some(length), Some(_handler), Some(depth_and_flag)) = (
        numbers.next(),
        numbers.next(),
        numbers.next(),
        numbers.next(),
    ) {
        if (start..start + length).contains(&instruction) {
            return depth_and_flag >> 1;
        }
    }
    0
}
