//! Sampling a running thread together with the owner words of locks, without a stop.
//!
//! A perf sample carries no memory but the stack, and a lock can change hands in a microsecond. But
//! the thread stands still during the interrupt that takes its sample. So we read the words over
//! and over while the sample is due, and keep those on which the two reads around the sample's time
//! agree.

use super::Words;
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
/// Woken this soon on the sample's own CPU, we have taken that CPU as the interrupt ended.
const PROMPT_WAKE: Nanos = 60 * MICROSECOND;
const MAX_KEPT_PROBES: usize = 8;

struct Read {
    began: Nanos,
    ended: Nanos,
    words: Words,
    /// The CPU on which we woke just before.
    woke_on: Option<u32>,
}

pub struct Caught {
    pub tid: Tid,
    /// `None` if the thread was in the kernel, where we may take no sample.
    pub sample: Option<RawSample>,
    /// The words that are known for the instant of the sample.
    pub words: Words,
}

/// Probes that are kept from one tick to the next, since opening one costs more than using it.
#[derive(Default)]
pub struct HolderProbes(FxHashMap<Tid, Probe>);

impl HolderProbes {
    pub fn close(&mut self) {
        self.0.clear();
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
        let mut probes: Vec<(Tid, Probe)> = Vec::new();
        for &tid in tids {
            probes.extend(
                self.0
                    .remove(&tid)
                    .or_else(|| Probe::open(tid, access, DELAY).ok())
                    .map(|probe| (tid, probe)),
            );
        }
        probes.retain_mut(|(_, probe)| probe.arm().is_ok());
        let armed_at = sys::clock::now();
        let reads = read_until_sampled(process, addresses, &probes);

        if self.0.len() + probes.len() > MAX_KEPT_PROBES {
            self.close();
        }
        let mut caught = Vec::new();
        for (tid, mut probe) in probes {
            let sample = probe.take().map(|probed| probed.sample);
            let is_late = sample
                .as_ref()
                .is_none_or(|sample| sample.at > armed_at + 2 * DELAY);
            let was_in_kernel =
                !access.with_kernel && is_late && !probe.has_switched() && is_on_cpu(tid);

            // One that is still armed is closed, which is the only way to take its request back.
            if sample.is_some() {
                self.0.insert(tid, probe);
            }
            if was_in_kernel {
                caught.push(Caught {
                    tid,
                    sample: None,
                    words: words_at(&reads, armed_at + DELAY, None),
                });
            } else if let Some(sample) = sample {
                caught.push(Caught {
                    tid,
                    words: words_at(&reads, sample.at, Some(sample.cpu)),
                    sample: Some(sample),
                });
            }
        }

        caught.retain(|caught| !caught.words.is_empty());
        caught
    }
}

/// The values of 32-bit words, as far as they can be read.
pub fn read_words(process: &Process, addresses: &[u64]) -> Words {
    let ranges: Vec<_> = addresses
        .iter()
        .map(|&address| address..address.saturating_add(4))
        .collect();
    let mut values = vec![[0; 4]; addresses.len()];
    let length = process.read_all(&ranges, values.as_flattened_mut());

    // The copy ends at a lock that has been unmapped.
    let (read, unread) = addresses.split_at(length / 4);
    let mut words: Words = read
        .iter()
        .copied()
        .zip(values.into_iter().map(u32::from_le_bytes))
        .collect();
    if let [_, later @ ..] = unread {
        words.extend(read_words(process, later));
    }
    words
}

fn read_until_sampled(process: &Process, addresses: &[u64], probes: &[(Tid, Probe)]) -> Vec<Read> {
    let read = |woke_on| {
        let began = sys::clock::now();
        let words = read_words(process, addresses);
        Read {
            began,
            ended: sys::clock::now(),
            words,
            woke_on,
        }
    };
    let unsampled = || {
        probes
            .iter()
            .map(|(_, probe)| probe)
            .filter(|probe| !probe.is_ready())
    };

    let mut reads = vec![read(None)];
    while unsampled().next().is_some() && reads[reads.len() - 1].ended < reads[0].began + READING {
        reads.push(read(None));
    }
    reads.push(read(None));

    if unsampled().next().is_some() {
        Probe::wait(unsampled(), SLEEP);
        reads.push(read(sys::own::cpu()));
    }
    reads
}

/// The words that are known for the time of a sample on this CPU.
fn words_at(reads: &[Read], at: Nanos, cpu: Option<u32>) -> Words {
    let Some([before, after]) = reads
        .array_windows()
        .find(|[before, after]| before.began < at && at <= after.began)
    else {
        return Words::new();
    };

    let is_close = after.ended - before.began <= CLOSE_TOGETHER;
    let has_preempted = cpu.is_some() && after.woke_on == cpu && after.ended - at <= PROMPT_WAKE;
    after
        .words
        .iter()
        .filter(|word| (is_close || has_preempted) && before.words.contains(word))
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(began_us: u64, owner: u32, woke_on: Option<u32>) -> Read {
        Read {
            began: began_us * MICROSECOND,
            ended: (began_us + 1) * MICROSECOND,
            words: vec![(8, owner)],
            woke_on,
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
        let at = |us: u64, cpu| words_at(&reads, us * MICROSECOND, Some(cpu));

        assert_eq!(at(1, 0), [(8, 7)]);
        assert_eq!(at(3, 0), []);
        assert_eq!(at(50, 0), []);
        assert_eq!(
            (at(390, 1), at(390, 0), at(200, 1)),
            (vec![(8, 9)], vec![], vec![])
        );
    }
}
