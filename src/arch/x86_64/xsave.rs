//! Turning the `XSAVE` area that ptrace gives into one that `rt_sigreturn` accepts.
//!
//! The `XSAVE` area holds the floating-point and vector registers, in numbered *components*. In a
//! signal frame it must carry two magic words, one at a fixed offset and one at its end. Without
//! them, the kernel silently restores only the x87 and SSE registers.
//!
//! Kernels differ in where they take the end to be. Most use the size that the area declares, which
//! may not exceed the size that the kernel itself would give the area in a signal frame of this
//! thread. Others, such as 6.18.15, use that second size. It equals the size of ptrace's area,
//! except on a CPU with AMX. There it leaves out the tile data, AMX's matrix registers, until the
//! thread has first used them, and nothing tells a tracer whether it has.

use std::sync::LazyLock;

/// The kernel's `struct _fpx_sw_bytes`. In ptrace's area, its first word has the enabled components
/// instead.
const SOFTWARE_BYTES: usize = 464;
/// The header, whose first word has the components that are in use.
const HEADER: usize = 512;
const HEADER_END: usize = 576;

const FP_XSTATE_MAGIC1: u32 = 0x4650_5853;
const FP_XSTATE_MAGIC2: u32 = 0x4650_5845;
/// How much longer the area is in a signal frame.
pub const TRAILER_SIZE: usize = size_of::<u32>();

const X87_AND_SSE: u64 = 0b11;
const FIRST_EXTENDED: u32 = 2;
const TILE_DATA: u32 = 18;
const CPUID_XSAVE_LEAF: u32 = 0xd;

/// The area as a signal frame has it. `None` if `area` is no `XSAVE` area.
pub fn for_sigreturn(area: &[u8]) -> Option<Vec<u8>> {
    // In a virtual machine each question to the CPU takes microseconds, and the thread is held
    // meanwhile.
    static ENDS: LazyLock<[usize; 64]> = LazyLock::new(|| {
        std::array::from_fn(|component| {
            // The CPU tells the component's offset in ebx, and its size in eax.
            let answer = std::arch::x86_64::__cpuid_count(CPUID_XSAVE_LEAF, component as u32);
            (answer.ebx + answer.eax) as usize
        })
    });

    with_magic_words(area, |component| ENDS[component as usize])
}

/// `end_of` gives the offset at which a component of the area ends.
fn with_magic_words(area: &[u8], end_of: impl Fn(u32) -> usize) -> Option<Vec<u8>> {
    let word = |offset: usize| {
        let bytes = area.get(offset..HEADER_END)?.first_chunk()?;
        Some(u64::from_le_bytes(*bytes))
    };
    let enabled = word(SOFTWARE_BYTES)?;
    let in_use = word(HEADER)? | X87_AND_SSE;

    // The highest number does not lie last: APX, number 19, has the place that MPX had, before
    // AVX-512.
    let size = if has(enabled, TILE_DATA) && !has(in_use, TILE_DATA) {
        let others = (FIRST_EXTENDED..u64::BITS)
            .filter(|&number| number != TILE_DATA && has(enabled, number));
        let end = others.map(end_of).fold(HEADER_END, usize::max);
        end.min(area.len())
    } else {
        area.len()
    };

    // The second magic word goes to both places where a kernel may look for it.
    let mut frame = area.to_vec();
    frame.extend(FP_XSTATE_MAGIC2.to_le_bytes());
    frame[size..][..TRAILER_SIZE].copy_from_slice(&FP_XSTATE_MAGIC2.to_le_bytes());

    // `magic1`, `extended_size`, the two halves of `xfeatures`, and `xstate_size`.
    let fields = [
        FP_XSTATE_MAGIC1,
        (size + TRAILER_SIZE) as u32,
        in_use as u32,
        (in_use >> 32) as u32,
        size as u32,
    ];
    frame[SOFTWARE_BYTES..HEADER].fill(0);
    frame[SOFTWARE_BYTES..][..size_of_val(&fields)]
        .copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
    Some(frame)
}

fn has(components: u64, number: u32) -> bool {
    components >> number & 1 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A component's number, offset and size, as Intel's CPUs report them.
    type Component = (u32, usize, usize);
    const AVX: &[Component] = &[(2, 576, 256)];
    const MPX: &[Component] = &[(3, 960, 64), (4, 1024, 64)];
    const AVX_512: &[Component] = &[(5, 1088, 64), (6, 1152, 512), (7, 1664, 1024)];
    const PKRU: &[Component] = &[(9, 2688, 8)];
    const AMX: &[Component] = &[(17, 2752, 64), (TILE_DATA, 2816, 8192)];
    const APX: &[Component] = &[(19, 960, 128)];

    fn mask(components: &[Component]) -> u64 {
        components
            .iter()
            .fold(X87_AND_SSE, |mask, (number, ..)| mask | 1 << number)
    }

    fn end(components: &[Component]) -> usize {
        components
            .iter()
            .map(|(_, offset, size)| offset + size)
            .fold(HEADER_END, usize::max)
    }

    fn field(frame: &[u8], offset: usize) -> usize {
        u32::from_le_bytes(*frame[offset..].first_chunk().unwrap()) as usize
    }

    /// Applies the tests of both kinds of kernel, for each frame size that the thread may have.
    fn assert_restored(cpu: &[Component], in_use: &[Component]) {
        let mut area = vec![0xab; end(cpu)];
        area[SOFTWARE_BYTES..][..8].copy_from_slice(&mask(cpu).to_le_bytes());
        area[HEADER..][..8].copy_from_slice(&mask(in_use).to_le_bytes());
        let end_of = |wanted| {
            cpu.iter()
                .find(|(number, ..)| *number == wanted)
                .map_or(0, |&one| end(&[one]))
        };

        let frame = with_magic_words(&area, end_of).unwrap();

        let declared = field(&frame, SOFTWARE_BYTES + 16);
        assert_eq!(field(&frame, SOFTWARE_BYTES), FP_XSTATE_MAGIC1 as usize);
        assert_eq!(field(&frame, SOFTWARE_BYTES + 4), declared + TRAILER_SIZE);
        assert_eq!(field(&frame, SOFTWARE_BYTES + 8) as u64, mask(in_use));
        assert_eq!(field(&frame, declared), FP_XSTATE_MAGIC2 as usize);
        assert!(declared >= end(in_use), "{in_use:?} of {cpu:?}");
        for &(_, offset, size) in in_use {
            assert_eq!(frame[offset..][..size], area[offset..][..size]);
        }

        let before_first_tile: Vec<Component> = cpu
            .iter()
            .copied()
            .filter(|&(number, ..)| number != TILE_DATA || has(mask(in_use), TILE_DATA))
            .collect();
        for own_size in [end(cpu), end(&before_first_tile)] {
            assert!(declared <= own_size, "{in_use:?} of {cpu:?}");
            assert_eq!(
                field(&frame, own_size),
                FP_XSTATE_MAGIC2 as usize,
                "{in_use:?} of {cpu:?}"
            );
        }
    }

    #[test]
    fn both_kinds_of_kernel_restore_any_components_of_any_cpu() {
        let cpus: [&[&[Component]]; 7] = [
            &[],
            &[AVX],
            &[AVX, MPX],
            &[AVX, MPX, AVX_512, PKRU],
            &[AVX, AVX_512, PKRU, AMX],
            &[AVX, AVX_512, PKRU, APX],
            &[AVX, AVX_512, PKRU, AMX, APX],
        ];

        for cpu in cpus.map(<[_]>::concat) {
            for subset in 0..1_u64 << cpu.len() {
                let in_use: Vec<Component> = (0..)
                    .zip(&cpu)
                    .filter(|&(n, _)| has(subset, n))
                    .map(|(_, &c)| c)
                    .collect();
                assert_restored(&cpu, &in_use);
            }
        }
    }

    #[test]
    fn an_area_without_a_header_is_refused() {
        assert_eq!(for_sigreturn(&[0; HEADER]), None);
    }
}
