//! What a goroutine waits for. The runtime has a reason, the innermost calls refine that, and the
//! goroutine's place in a queue has the channel or the lock.

use super::goroutine::Goroutine;
use super::layout::Layout;
use crate::arch::Memory;
use crate::model::wait::Kind;
use crate::runtime::memory::{Blocks, WORD};
use crate::runtime::tasks::TaskWait;
use crate::text;
use crate::unwind::{Frame, Stack};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// So many of the innermost frames are asked, and so many channels of a `select` are named.
const FRAMES_ASKED: usize = 10;
const MAX_CHANNELS: usize = 64;
const MAX_NAMED_CHANNELS: usize = 4;
const MAX_FRAME_SIZE: u64 = 512;

/// The function that waits on a semaphore, for each kind of lock.
const ON_SEMAPHORE: &str = "runtime.semacquire1";
/// Parts of the names of functions that come to wait there, each with the offset of the semaphore in
/// its object. A writer first takes the `Mutex` at the start of its `RWMutex`.
const USERS_OF_SEMAPHORES: [(&[&str], Kind, u64); 5] = [
    (&["sync.(*RWMutex).Lock", "sync.(*Mutex)."], Kind::Rwlock, 4),
    (&["sync.(*RWMutex).Lock"], Kind::Rwlock, 8),
    (&["sync.(*RWMutex).RLock"], Kind::Rwlock, 12),
    (&["sync.(*Mutex)."], Kind::Mutex, 4),
    (&["sync.(*WaitGroup).Wait"], Kind::WaitGroup, 8),
];
const USERS_OF_THE_POLLER: [(&str, Kind); 3] = [
    ("poll.(*FD).Accept", Kind::Accept),
    ("net.(*netFD).connect", Kind::Connect),
    ("poll.(*pollDesc).waitWrite", Kind::Write),
];

/// What all the goroutines with one reason and the same innermost frames wait for.
#[derive(Clone)]
struct Sort {
    kind: Kind,
    reason: Option<Arc<str>>,
    /// The index of the frame that waits on a semaphore, and the offset of that in its object.
    semaphore: Option<(usize, u64)>,
}

#[derive(Default)]
pub struct Waits(FxHashMap<(u8, [u64; FRAMES_ASKED]), Sort>);

impl Waits {
    /// `copy` has the stack as it was unwound.
    pub fn of(
        &mut self,
        goroutine: &Goroutine,
        stack: &Stack,
        copy: &impl Memory,
        layout: &Layout,
        memory: &Blocks,
    ) -> TaskWait {
        let frames = &stack.frames[..stack.frames.len().min(FRAMES_ASKED)];
        let addresses = std::array::from_fn(|index| frames.get(index).map_or(0, |it| it.address));
        let known = self.0.entry((goroutine.reason, addresses));
        let sort =
            known.or_insert_with(|| Sort::of(layout.reason(memory, goroutine.reason), frames));

        let waiter = &layout.waiter;
        let next = |&entry: &u64| memory.pointer(entry, waiter.next);
        let entries = std::iter::successors(Some(goroutine.waiting), next).take(MAX_CHANNELS);
        let mut channels = entries.filter_map(|entry| memory.pointer(entry, waiter.channel));

        let mut wait = TaskWait::new(sort.kind, None);
        wait.reason = sort.reason.clone();
        match (sort.kind, sort.semaphore) {
            (Kind::Channel, _) => wait.object.address = channels.next(),
            (Kind::Select, _) => wait.object.name = name_of_channels(channels.collect()),
            (_, Some((index, offset))) => {
                // Nothing in the `g` leads to its entry in the semaphore's queue, but its frame does.
                let is_own =
                    |&entry: &u64| memory.u64(entry, waiter.goroutine) == Some(goroutine.address);
                let mut entries = words_of_frame(&stack.frames[index..], copy).filter(is_own);
                let semaphore = entries.find_map(|entry| memory.pointer(entry, waiter.semaphore));
                wait.object.address = semaphore.and_then(|address| address.checked_sub(offset));
            }
            _ => {}
        }
        wait
    }
}

/// The words of the first of these frames.
fn words_of_frame(frames: &[Frame], copy: &impl Memory) -> impl Iterator<Item = u64> {
    let start = frames[0].sp;
    let size = frames
        .get(1)
        .map_or(0, |caller| caller.sp.wrapping_sub(start));
    let offsets = (0..size.min(MAX_FRAME_SIZE)).step_by(WORD as usize);
    offsets.filter_map(move |offset| copy.word(start.wrapping_add(offset)))
}

fn name_of_channels(channels: Vec<u64>) -> Option<String> {
    let addresses = Vec::from_iter(channels.iter().map(|address| format!("{address:#x}")));
    let noun = if channels.len() == 1 {
        "channel"
    } else {
        "channels"
    };
    (!channels.is_empty())
        .then(|| format!("{noun} {}", text::some_of(addresses, MAX_NAMED_CHANNELS)))
}

impl Sort {
    fn of(reason: Option<String>, frames: &[Frame]) -> Sort {
        let names: Vec<Vec<String>> = frames.iter().map(names_of).collect();
        let is_within = |part: &str| names.iter().flatten().any(|name| name.contains(part));
        let frame = names
            .iter()
            .position(|it| it.iter().any(|name| name == ON_SEMAPHORE));

        let mut users = USERS_OF_SEMAPHORES.iter();
        let user = users.find(|(parts, ..)| parts.iter().all(|part| is_within(part)));
        let kind = match reason.as_deref().unwrap_or_default() {
            _ if frame.is_some() => user.map_or(Kind::Semaphore, |user| user.1),
            "sleep" => Kind::Sleep,
            "sync.Cond.Wait" => Kind::Condvar,
            "IO wait" => {
                let user = USERS_OF_THE_POLLER.iter().find(|(part, _)| is_within(part));
                user.map_or(Kind::Read, |user| user.1)
            }
            words if words.starts_with("chan ") => Kind::Channel,
            words if words.starts_with("select") => Kind::Select,
            _ => Kind::Park,
        };
        Sort {
            kind,
            reason: reason.map(Arc::from),
            semaphore: frame.map(|index| (index, user.map_or(0, |user| user.2))),
        }
    }
}

/// A frame's function, and those that are inlined there.
fn names_of(frame: &Frame) -> Vec<String> {
    let lines = frame
        .placed
        .as_ref()
        .zip(frame.svma())
        .and_then(|(placed, address)| Some(placed.module.go()?.function(address)?.lines(address)));
    let names = lines.into_iter().flatten();
    names.map(|line| text::from_bytes(line.function)).collect()
}
