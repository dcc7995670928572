//! Sampling a running thread together with the owner words of locks, without a stop.
//!
//! A perf sample carries no memory but the stack, and a lock can change hands in a microsecond. But
//! the thread stands still during the interrupt that takes its sample. So we read the words over
//! and over while the sample is due, and keep those on which the two reads around the sample's time
//! agree.

use super::{Words, word_range};
use crate::model::{MICROSECOND, Nanos};
use crate::perf::{Access, Probe, RawSample};
use crate::sys::{self, Tid};
use crate::target::Process;
use rustc_hash::FxHashMap;
use std::time::Duration;

/// The sample is due this long after its probe is armed, so that we are reading by then.
const DELAY: Nanos = 30 * MICROSECOND;
/// We read for at most this long, and then sleep for a thread that needs our CPU.
const READING: Nanos = 4 * DELAY;
const SLEEP: Duration = Duration::from_micros(300);
/// Two reads this close together cannot both miss the interrupt.
const CLOSE_TOGETHER: Nanos = 15 * MICROSECOND;
/// If we wake this soon on the sample's own CPU, we have taken that CPU about as the interrupt
/// ended.
const PROMPT_WAKE: Nanos = 60 * MICROSECOND;
/// How much of a stack is compared with its sample. More could reach past the stack's end, into
/// memory that other threads write to.
const COMPARED_BYTES: usize = 4096;
const MAX_KEPT_PROBES: usize = 8;

/// One read of all the words.
struct Read {
    began: Nanos,
    ended: Nanos,
    words: Words,
    /// The CPU on which we woke just before.
    woke_on: Option<u32>,
}

impl Read {
    fn now(process: &Process, addresses: &[u64], woke_on: Option<u32>) -> Read {
        let began = sys::clock::now();
        let words = read_words(process, addresses);
        Read {
            began,
            ended: sys::clock::now(),
            words,
            woke_on,
        }
    }

    fn has_preempted(&self, sample: &RawSample) -> bool {
        self.woke_on == Some(sample.cpu) && self.ended - sample.at <= PROMPT_WAKE
    }
}

/// A running thread, with the owner words of locks at the same instant.
pub struct Caught {
    pub tid: Tid,
    /// `None` if the thread was in the kernel, where we may take no sample.
    pub sample: Option<RawSample>,
    /// The words that are known for the instant of the sample.
    pub words: Words,
}

/// Probes that are kept from one tick to the next, since opening one costs more than using it.
#[derive(Default)]
pub struct HolderProbes {
    kept: FxHashMap<Tid, Probe>,
}

impl HolderProbes {
    pub fn close(&mut self) {
        self.kept.clear();
    }

    /// Samples these threads of a process, as far as they are running. `is_on_cpu` tells of those
    /// that surely are.
    pub fn catch(
        &mut self,
        process: &Process,
        tids: &[Tid],
        addresses: &[u64],
        access: Access,
        is_on_cpu: impl Fn(Tid) -> bool,
    ) -> Vec<Caught> {
        let probes = self.arm(tids, access);
        let armed_at = sys::clock::now();
        let reads = read_until_sampled(process, addresses, &probes);

        if self.kept.len() + probes.len() > MAX_KEPT_PROBES {
            self.close();
        }

        let mut caught = Vec::new();
        for (tid, mut probe) in probes {
            let sample = probe.take().map(|probed| probed.sample);

            // A thread that kept its CPU and gave no sample on time was where we may take none.
            let is_late = sample
                .as_ref()
                .is_none_or(|sample| sample.at > armed_at + 2 * DELAY);
            let was_in_kernel =
                !access.with_kernel && is_late && !probe.has_switched() && is_on_cpu(tid);

            // A probe that is still armed is closed, which is the only way to take its request
            // back.
            if sample.is_some() {
                self.kept.insert(tid, probe);
            }

            if was_in_kernel {
                let words = words_at(&reads, armed_at + DELAY, |_| false);
                caught.push(Caught {
                    tid,
                    sample: None,
                    words,
                });
            } else if let Some(sample) = sample {
                let has_stood_still =
                    |read: &Read| read.has_preempted(&sample) && is_stack_as_in(&sample, process);
                let words = words_at(&reads, sample.at, has_stood_still);
                caught.push(Caught {
                    tid,
                    sample: Some(sample),
                    words,
                });
            }
        }

        caught.retain(|caught| !caught.words.is_empty());
        caught
    }

    /// All the probes are opened before any is armed, so that their samples come close together.
    fn arm(&mut self, tids: &[Tid], access: Access) -> Vec<(Tid, Probe)> {
        let mut probes = Vec::new();
        for &tid in tids {
            let probe = match self.kept.remove(&tid) {
                Some(kept) => Ok(kept),
                None => Probe::open(tid, access, DELAY),
            };
            match probe {
                Ok(probe) => probes.push((tid, probe)),
                Err(error) => log::trace!("cannot open a probe on thread {tid}: {error}"),
            }
        }

        probes.retain_mut(|(tid, probe)| match probe.arm() {
            Ok(()) => true,
            Err(error) => {
                log::trace!("cannot arm the probe on thread {tid}: {error}");
                false
            }
        });
        probes
    }
}

/// The values of 32-bit words, as far as they can be read.
pub fn read_words(process: &Process, addresses: &[u64]) -> Words {
    let ranges: Vec<_> = addresses.iter().copied().map(word_range).collect();
    let mut values = vec![[0; size_of::<u32>()]; addresses.len()];
    let length = process.read_all(&ranges, values.as_flattened_mut());

    let (read, unread) = addresses.split_at(length / size_of::<u32>());
    let values = values.into_iter().map(u32::from_le_bytes);
    let mut words: Words = read.iter().copied().zip(values).collect();

    // The copy ends at a lock that has been unmapped, and the later ones may still be there.
    if let [_unmapped, later @ ..] = unread {
        words.extend(read_words(process, later));
    }
    words
}

/// Reads the words over and over, until every probe has its sample or we have waited long enough.
fn read_until_sampled(process: &Process, addresses: &[u64], probes: &[(Tid, Probe)]) -> Vec<Read> {
    let read = |woke_on| Read::now(process, addresses, woke_on);
    let unsampled = || {
        let all = probes.iter().map(|(_, probe)| probe);
        all.filter(|probe| !probe.is_ready())
    };
    let is_any_due = || unsampled().next().is_some();

    let mut reads = vec![read(None)];
    let deadline = reads[0].began + READING;
    while is_any_due() && reads.last().is_some_and(|last| last.ended < deadline) {
        reads.push(read(None));
    }
    // The last sample needs a read after it too.
    reads.push(read(None));

    if is_any_due() {
        Probe::wait(unsampled(), SLEEP);
        reads.push(read(sys::own::cpu()));
    }
    reads
}

/// A thread can run for some microseconds between its sample and our taking its CPU. If it takes a
/// lock then, the call overwrites a return address of the sample.
fn is_stack_as_in(sample: &RawSample, process: &Process) -> bool {
    let sampled = &sample.stack[..sample.stack.len().min(COMPARED_BYTES)];
    let mut current = [0; COMPARED_BYTES];
    let length = process.read(sample.copied().start, &mut current[..sampled.len()]);
    current[..length] == *sampled
}

/// The words that are known for the time of a sample. `has_stood_still` tells whether its thread
/// was still in the same place at a later read.
fn words_at(reads: &[Read], at: Nanos, has_stood_still: impl Fn(&Read) -> bool) -> Words {
    let is_around = |[before, after]: &&[Read; 2]| before.began < at && at <= after.began;
    let Some([before, after]) = reads.array_windows().find(is_around) else {
        return Words::new();
    };

    let is_close = after.ended - before.began <= CLOSE_TOGETHER;
    if !is_close && !has_stood_still(after) {
        return Words::new();
    }

    let unchanged = after
        .words
        .iter()
        .filter(|word| before.words.contains(word));
    unchanged.copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Registers;

    fn read(began_us: u64, owner: u32, woke_on: Option<u32>) -> Read {
        Read {
            began: began_us * MICROSECOND,
            ended: (began_us + 1) * MICROSECOND,
            words: vec![(8, owner)],
            woke_on,
        }
    }

    fn sample(at_us: u64, cpu: u32, stack: &[u8]) -> RawSample {
        RawSample {
            at: at_us * MICROSECOND,
            cpu,
            address: 0,
            period: None,
            registers: Some(Registers::at(0, stack.as_ptr() as u64)),
            stack: stack.to_vec(),
            callchain: Vec::new(),
            traced: [0; 2],
            cgroup: None,
        }
    }

    #[test]
    fn a_stack_that_has_changed_since_its_sample_is_noticed() {
        let process = Process::open(std::process::id() as Tid).unwrap();
        for length in [64, 2 * COMPARED_BYTES] {
            let mut stack = vec![7; length];
            let sample = sample(0, 0, &stack);
            assert!(is_stack_as_in(&sample, &process));

            stack[40] = 8;
            std::hint::black_box(&stack);
            assert!(!is_stack_as_in(&sample, &process));
        }
    }

    #[test]
    fn a_word_counts_only_between_close_reads_that_agree() {
        let reads = [
            read(0, 7, None),
            read(2, 7, None),
            read(4, 9, None),
            read(100, 9, None),
            read(400, 9, Some(1)),
        ];
        let at = |us: u64, cpu| {
            let sample = sample(us, cpu, &[]);
            words_at(&reads, sample.at, |read| read.has_preempted(&sample))
        };

        assert_eq!(at(1, 0), [(8, 7)]);
        assert_eq!(at(3, 0), []);
        assert_eq!(at(50, 0), []);
        assert_eq!(
            (at(390, 1), at(390, 0), at(200, 1)),
            (vec![(8, 9)], vec![], vec![])
        );
    }
}
