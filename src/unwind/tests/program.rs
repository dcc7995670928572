//! A tiny x86-64 ELF file with hand-assembled functions and their unwind rules.
//!
//! Its one loaded segment is the whole file, so an offset in it is also an address. The constants
//! here are addresses in the process: of each function, and of the return address `IN_` it.

use crate::elf::Elf;
use crate::module::{Catalog, Placed};

const BIAS: u64 = 0x5555_0000_0000;

const ROOT: u64 = BIAS + 0x100;
pub const IN_ROOT: u64 = ROOT + 2;
pub const LEAF: u64 = BIAS + 0x120;
/// Its frame has 3 words below the return address.
pub const BY_SP: u64 = BIAS + 0x140;
pub const IN_BY_SP: u64 = BY_SP + 6;
/// Its frame has 2 words, and then the caller's rbp, below the return address.
pub const BY_FP: u64 = BIAS + 0x160;
pub const IN_BY_FP: u64 = BY_FP + 10;
const ALLOCA: u64 = BIAS + 0x180;
pub const IN_ALLOCA: u64 = ALLOCA + 9;
const BARE: u64 = BIAS + 0x1a0;
pub const IN_BARE: u64 = BARE + 9;
pub const SIGRETURN: u64 = BIAS + 0x1c0;

const EH_FRAME_HDR: usize = 0x200;
const EH_FRAME: usize = 0x280;

// Instructions.
const PUSH_RBP: &[u8] = &[0x55];
const MOV_RSP_TO_RBP: &[u8] = &[0x48, 0x89, 0xe5];
const SUB_16_FROM_RSP: &[u8] = &[0x48, 0x83, 0xec, 16];
const SUB_24_FROM_RSP: &[u8] = &[0x48, 0x83, 0xec, 24];
const SUB_RAX_FROM_RSP: &[u8] = &[0x48, 0x29, 0xc4];
const CALL_RAX: &[u8] = &[0xff, 0xd0];
const MOV_15_TO_EAX: &[u8] = &[0xb8, 15, 0, 0, 0];
const SYSCALL: &[u8] = &[0x0f, 0x05];
const RET: &[u8] = &[0xc3];
const HLT: &[u8] = &[0xf4];
const INT3: u8 = 0xcc;

// DWARF's call frame instructions, register numbers and pointer encodings.
const ADVANCE_LOC: u8 = 0x40;
const OFFSET: u8 = 0x80;
const UNDEFINED: u8 = 0x07;
const DEF_CFA: u8 = 0x0c;
const DEF_CFA_REGISTER: u8 = 0x0d;
const DEF_CFA_OFFSET: u8 = 0x0e;
const RBP: u8 = 6;
const RSP: u8 = 7;
const RETURN_ADDRESS: u8 = 16;
const UDATA4: u8 = 0x03;

/// The rules for `push rbp; mov rbp,rsp`.
#[rustfmt::skip]
const FRAME_POINTER_RULES: &[u8] = &[
    ADVANCE_LOC | 1, DEF_CFA_OFFSET, 16, OFFSET | RBP, 2,
    ADVANCE_LOC | 3, DEF_CFA_REGISTER, RBP,
];

struct Function {
    address: u64,
    code: &'static [&'static [u8]],
    /// `None` for a function without unwind data.
    rules: Option<&'static [u8]>,
}

/// In the order of their addresses. Most never return, so that no epilogue tells their frames.
const FUNCTIONS: [Function; 7] = [
    Function {
        address: ROOT,
        code: &[CALL_RAX, HLT],
        rules: Some(&[UNDEFINED, RETURN_ADDRESS]),
    },
    Function {
        address: LEAF,
        code: &[RET],
        rules: Some(&[]),
    },
    Function {
        address: BY_SP,
        code: &[SUB_24_FROM_RSP, CALL_RAX, HLT],
        rules: Some(&[ADVANCE_LOC | 4, DEF_CFA_OFFSET, 32]),
    },
    Function {
        address: BY_FP,
        code: &[PUSH_RBP, MOV_RSP_TO_RBP, SUB_16_FROM_RSP, CALL_RAX, HLT],
        rules: Some(FRAME_POINTER_RULES),
    },
    Function {
        address: ALLOCA,
        code: &[PUSH_RBP, MOV_RSP_TO_RBP, SUB_RAX_FROM_RSP, CALL_RAX, HLT],
        rules: Some(FRAME_POINTER_RULES),
    },
    Function {
        address: BARE,
        code: &[PUSH_RBP, MOV_RSP_TO_RBP, SUB_RAX_FROM_RSP, CALL_RAX, HLT],
        rules: None,
    },
    Function {
        address: SIGRETURN,
        code: &[MOV_15_TO_EAX, SYSCALL],
        rules: None,
    },
];

impl Function {
    fn offset(&self) -> usize {
        (self.address - BIAS) as usize
    }
}

pub fn load() -> Placed {
    let (eh_frame_hdr, eh_frame) = unwind_tables();
    let size = EH_FRAME + eh_frame.len();

    let mut file = vec![INT3; size];
    let mut put =
        |offset: usize, bytes: &[u8]| file[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, &headers(size, eh_frame_hdr.len()));
    for function in &FUNCTIONS {
        put(function.offset(), &function.code.concat());
    }
    put(EH_FRAME_HDR, &eh_frame_hdr);
    put(EH_FRAME, &eh_frame);

    let elf = Elf::parse(file.into()).unwrap();
    Placed {
        module: Catalog::default().adopt("/nonexistent/program".into(), elf),
        bias: BIAS,
    }
}

/// The ELF header, and the program headers that follow it.
fn headers(file_size: usize, eh_frame_hdr_size: usize) -> Vec<u8> {
    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    bytes.extend([3, 62].map(u16::to_le_bytes).concat()); // ET_DYN, EM_X86_64
    bytes.extend(1_u32.to_le_bytes()); // e_version
    bytes.extend([0, 64, 0].map(u64::to_le_bytes).concat()); // e_entry, e_phoff, e_shoff
    bytes.extend(0_u32.to_le_bytes()); // e_flags
    bytes.extend([64, 56, 2].map(u16::to_le_bytes).concat()); // e_ehsize, e_phentsize, e_phnum
    bytes.extend([64, 0, 0].map(u16::to_le_bytes).concat()); // no sections

    bytes.extend(program_header(libc::PT_LOAD, 0, file_size));
    bytes.extend(program_header(
        libc::PT_GNU_EH_FRAME,
        EH_FRAME_HDR,
        eh_frame_hdr_size,
    ));
    bytes
}

fn program_header(kind: u32, offset: usize, size: usize) -> Vec<u8> {
    let mut bytes = [kind, libc::PF_R | libc::PF_X]
        .map(u32::to_le_bytes)
        .concat();
    // p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align
    for field in [offset, offset, offset, size, size, 1] {
        bytes.extend((field as u64).to_le_bytes());
    }
    bytes
}

/// `.eh_frame_hdr` and `.eh_frame`. Every pointer in them is an absolute address of 32 bits.
fn unwind_tables() -> (Vec<u8>, Vec<u8>) {
    let mut eh_frame = Vec::new();
    push_entry(&mut eh_frame, &common_entry());

    let mut index = Vec::new();
    for function in &FUNCTIONS {
        let Some(rules) = function.rules else {
            continue;
        };
        index.push(
            [
                u32_bytes(function.offset()),
                u32_bytes(EH_FRAME + eh_frame.len()),
            ]
            .concat(),
        );

        // The first field, after the length, is the distance from itself back to the common entry.
        let fields = [
            eh_frame.len() + 4,
            function.offset(),
            function.code.concat().len(),
        ];
        let mut entry = fields.map(u32_bytes).concat();
        entry.push(0); // no augmentation data
        entry.extend(rules);
        push_entry(&mut eh_frame, &entry);
    }
    eh_frame.extend(u32_bytes(0));

    // The version, and the encodings of the address of `.eh_frame`, the count and the index.
    let mut eh_frame_hdr = vec![1, UDATA4, UDATA4, UDATA4];
    eh_frame_hdr.extend(u32_bytes(EH_FRAME));
    eh_frame_hdr.extend(u32_bytes(index.len()));
    eh_frame_hdr.extend(index.concat());
    (eh_frame_hdr, eh_frame)
}

/// The CIE, with the rules at the entry of any function.
fn common_entry() -> Vec<u8> {
    let mut entry = vec![0, 0, 0, 0, 1]; // the id of a CIE, and the version
    entry.extend(b"zR\0");
    entry.extend([1, 0x78, RETURN_ADDRESS]); // code counts in bytes, and data in units of -8
    entry.extend([1, UDATA4]); // the augmentation data: the encoding of addresses
    entry.extend([DEF_CFA, RSP, 8, OFFSET | RETURN_ADDRESS, 1]);
    entry
}

/// Adds an entry with its length in front, padded with `DW_CFA_nop`.
fn push_entry(eh_frame: &mut Vec<u8>, entry: &[u8]) {
    let length = entry.len().next_multiple_of(4);
    eh_frame.extend(u32_bytes(length));
    eh_frame.extend(entry);
    eh_frame.resize(eh_frame.len() + length - entry.len(), 0);
}

fn u32_bytes(number: usize) -> [u8; 4] {
    (number as u32).to_le_bytes()
}
