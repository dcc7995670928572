//! Walks over stacks that are written out word by word, through the code of a tiny ELF file.

mod program;

use super::{CodeMap, End, Memory, Options, Stack, Unwinder};
use crate::arch::Registers;
use crate::module::{Placed, Site};
use program::*;

/// Where the first word of each stack is, and so the innermost stack pointer.
const STACK: u64 = 0x7ffd_0000_0000;
/// A page of code that a JIT compiler has made.
const GENERATED: u64 = 0x6000_0000;
/// A word that is no address of anything.
const JUNK: u64 = 0x1111;

/// The address of a stack's word.
fn slot(index: u64) -> u64 {
    STACK + 8 * index
}

struct Words<'a>(&'a [u64]);

impl Memory for Words<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let index = address.checked_sub(STACK)? / 8;
        self.0.get(index as usize).copied()
    }
}

struct Code(Placed);

impl CodeMap for Code {
    fn site(&mut self, address: u64) -> Site {
        if self.0.module.elf.is_code(self.0.svma(address)) {
            Site::Module(self.0.clone())
        } else if (GENERATED..GENERATED + 4096).contains(&address) {
            Site::Generated
        } else {
            Site::NotCode
        }
    }
}

/// The registers as `/proc` tells them: without rbp.
fn at(pc: u64) -> Registers {
    Registers::at(pc, STACK)
}

fn walk_with(registers: Registers, words: &[u64], options: Options) -> Stack {
    Unwinder::default().unwind(registers, &Words(words), &mut Code(load()), options)
}

/// Every walk is made both with and without framehop, and the two must agree.
#[track_caller]
fn walk(registers: Registers, words: &[u64]) -> Stack {
    let [fast, full] = [true, false].map(|fast| {
        walk_with(
            registers,
            words,
            Options {
                fast,
                search: false,
            },
        )
    });

    let summary = |stack: &Stack| -> Vec<_> {
        let frames = stack.frames.iter();
        frames
            .map(|frame| (frame.address, frame.sp, frame.fp, frame.guessed))
            .collect()
    };
    assert_eq!(summary(&fast), summary(&full));
    assert_eq!(fast.end, full.end);
    fast
}

#[track_caller]
fn assert_stack(stack: &Stack, addresses: &[u64], end: End) {
    assert_eq!(
        stack.addresses().collect::<Vec<_>>(),
        addresses,
        "{stack:x?}"
    );
    assert_eq!(stack.end, end, "{stack:x?}");
}

/// The indexes of the frames that are marked as guesses.
fn guessed(stack: &Stack) -> Vec<usize> {
    let indexes = 0..stack.frames.len();
    indexes
        .filter(|&index| stack.frames[index].guessed)
        .collect()
}

#[test]
fn frames_that_rest_on_rsp_lead_to_the_root() {
    let words = [JUNK, JUNK, JUNK, IN_BY_SP, JUNK, JUNK, JUNK, IN_ROOT];

    let stack = walk(at(IN_BY_SP), &words);

    assert_stack(&stack, &[IN_BY_SP, IN_BY_SP, IN_ROOT], End::Root);
    assert_eq!(stack.frames[2].sp, slot(8));
    assert!(guessed(&stack).is_empty());
}

#[test]
fn frames_that_rest_on_rbp_lead_to_the_root() {
    let words = [JUNK, JUNK, slot(6), IN_BY_FP, JUNK, JUNK, 0, IN_ROOT];

    let stack = walk(at(IN_BY_FP).with_fp(Some(slot(2))), &words);

    assert_stack(&stack, &[IN_BY_FP, IN_BY_FP, IN_ROOT], End::Root);
    assert_eq!(stack.frames[1].fp, Some(slot(6)));
    assert!(guessed(&stack).is_empty());
}

/// Otherwise the agreement that every other test checks would be that of one unwinder with itself.
#[test]
fn framehop_itself_takes_the_common_steps_as_the_full_unwinder_does() {
    let placed = load();
    let cfi = super::cfi::Cfi::new(&placed.module);
    let framehop = super::fast::FastUnwinder::new(&cfi);
    let memory = Words(&[IN_ROOT, JUNK, slot(6), IN_ROOT]);

    for pc in [LEAF, IN_BY_SP, BY_FP + 1, IN_BY_FP] {
        let registers = at(pc).with_fp(Some(slot(2)));
        let row = cfi.row(placed.svma(pc)).unwrap();
        let step = framehop.step_at(placed.svma(pc), &row).unwrap();

        let fast = step.take(&registers, &memory, &mut super::fast::Cache::default());
        let full = super::full::step(&row, &registers, &memory).unwrap();

        assert_eq!(fast, Some(full), "at {pc:#x}");
    }
}

#[test]
fn a_leaf_at_its_entry_has_its_return_address_on_top() {
    let stack = walk(at(LEAF), &[IN_ROOT]);

    assert_stack(&stack, &[LEAF, IN_ROOT], End::Root);
    assert!(!stack.frames[0].is_return_address);
    assert!(stack.frames[1].is_return_address);
}

#[test]
fn a_signal_frame_leads_to_the_interrupted_instruction() {
    // The handler's return address is followed by `ucontext_t`, whose registers start after 5 words
    // and have rsp and rip as their 16th and 17th.
    let mut words = [0; 24];
    words[0] = SIGRETURN;
    words[1 + 5 + 15] = slot(23);
    words[1 + 5 + 16] = BY_SP;
    words[23] = IN_ROOT;

    let stack = walk(at(LEAF), &words);

    assert_stack(&stack, &[LEAF, SIGRETURN, BY_SP, IN_ROOT], End::Root);
    assert!(stack.frames[1].is_signal);
    assert!(!stack.frames[2].is_return_address);
    assert!(guessed(&stack).is_empty());
}

#[test]
fn an_unknown_rbp_is_worked_out_from_the_code() {
    let words = [IN_BY_FP, JUNK, JUNK, 0, IN_ROOT];

    let stack = walk(at(LEAF), &words);

    assert_stack(&stack, &[LEAF, IN_BY_FP, IN_ROOT], End::Root);
    assert!(guessed(&stack).is_empty());
    let fp = Unwinder::default().frame_pointer_from_code(&stack.frames[1]);
    assert_eq!(fp, Some(slot(3)));
}

#[test]
fn an_rbp_that_was_worked_out_counts_only_if_it_leads_to_the_root() {
    let words = [JUNK, JUNK, 0, IN_BY_SP, JUNK, JUNK, JUNK, JUNK];

    let stack = walk(at(IN_BY_FP), &words);

    assert_stack(&stack, &[IN_BY_FP], End::NeedsRegister);
}

#[test]
fn a_frame_of_varying_size_needs_rbp_or_a_search() {
    let words = [JUNK, JUNK, JUNK, 0, IN_ROOT];
    let searching = Options {
        search: true,
        ..Options::default()
    };

    let cut = walk(at(IN_ALLOCA), &words);
    let searched = walk_with(at(IN_ALLOCA), &words, searching);

    assert_stack(&cut, &[IN_ALLOCA], End::NeedsRegister);
    assert_stack(&searched, &[IN_ALLOCA, IN_ROOT], End::Root);
    assert_eq!(guessed(&searched), [1]);
}

#[test]
fn code_without_unwind_data_is_crossed_by_its_frame_pointer_as_a_guess() {
    // The stale return address is what a search of the stack would find first.
    let words = [IN_BY_SP, JUNK, 0, IN_ROOT];

    let stack = walk(at(IN_BARE).with_fp(Some(slot(2))), &words);

    assert_stack(&stack, &[IN_BARE, IN_ROOT], End::Root);
    assert_eq!(guessed(&stack), [1]);
}

#[test]
fn generated_code_is_crossed_by_frame_pointers_as_a_guess() {
    let words = [slot(2), GENERATED + 32, 0, IN_ROOT];

    let stack = walk(at(GENERATED).with_fp(Some(slot(0))), &words);

    assert_stack(&stack, &[GENERATED, GENERATED + 32, IN_ROOT], End::Root);
    assert_eq!(stack.frames[1].placed, None);
    assert_eq!(guessed(&stack), [1, 2]);
}

#[test]
fn a_call_through_a_wild_pointer_still_has_its_caller() {
    let stack = walk(at(JUNK), &[IN_ROOT]);

    assert_stack(&stack, &[JUNK, IN_ROOT], End::Root);
    assert_eq!(guessed(&stack), [1]);
}

#[test]
fn a_return_address_outside_all_code_ends_the_stack() {
    let stack = walk(at(LEAF), &[JUNK]);

    assert_stack(&stack, &[LEAF], End::BadReturnAddress(JUNK));
}

#[test]
fn missing_memory_ends_the_stack_with_its_address() {
    let stack = walk(at(LEAF), &[IN_BY_SP, JUNK]);

    assert_stack(&stack, &[LEAF, IN_BY_SP], End::Unreadable(slot(4)));
}

#[test]
fn a_circular_chain_of_frame_pointers_ends() {
    let words = [slot(2), IN_BY_FP, slot(0), IN_BY_FP];

    let stack = walk(at(IN_BY_FP).with_fp(Some(slot(0))), &words);

    assert_stack(&stack, &[IN_BY_FP; 3], End::NoProgress);
}

#[test]
fn a_map_that_knows_no_code_says_why_the_stack_ends() {
    struct Forbidden;

    impl CodeMap for Forbidden {
        fn site(&mut self, _: u64) -> Site {
            Site::NotCode
        }

        fn why_empty(&self) -> Option<End> {
            Some(End::NotPermitted)
        }
    }

    let memory = Words(&[IN_ROOT]);
    let stack = Unwinder::default().unwind(at(LEAF), &memory, &mut Forbidden, Options::default());

    assert_stack(&stack, &[LEAF], End::NotPermitted);
}
