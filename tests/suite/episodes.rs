//! The length of a single sleep, against the program's own clock. Times are in microseconds.

use crate::harness::*;
use rstack_tools::model::record::Record;
use rstack_tools::profile::Profile;
use std::ops::Range;
use std::path::Path;

/// At 500 Hz, ticks that are further apart than this have been held up.
const USUAL_GAP: u64 = 5000;
/// If they are this far apart, the shortest sleep may not count as a long one.
const BLINDING_GAP: u64 = 45_000;

/// The moments of a recording's ticks. docs/formats.md has the layout.
fn ticks(recording: &Path) -> Vec<u64> {
    let bytes = std::fs::read(recording).unwrap();
    let (mut rest, mut moments) = (&bytes[12..], vec![0]);
    while let Some((header, after)) = rest.split_first_chunk::<12>() {
        let size = u32::from_le_bytes(*header.first_chunk().unwrap()) as usize;
        let lines = flate2::read::DeflateDecoder::new(&after[..size]);
        for record in serde_json::Deserializer::from_reader(lines).into_iter() {
            if let Record::Tick { elapsed, .. } = record.unwrap() {
                moments.push(moments[moments.len() - 1] + elapsed);
            }
        }
        rest = &after[size..];
    }
    moments
}

/// Without records of switches, an episode lasts from the first look that finds it to the last. This
/// is how much of the sleep can lie outside of those.
fn unseen_edges(episode: &Range<u64>, ticks: &[u64]) -> f64 {
    // A tick has the moment of its end, so its look may have come just after the tick before it.
    let before = ticks[ticks
        .partition_point(|&tick| tick < episode.start)
        .saturating_sub(2)];
    let after = ticks.iter().find(|&&tick| tick > episode.end).unwrap();
    (episode.start - before + after - episode.end) as f64
}

/// For how long rtop was held up within the ticks of an episode's first and last look. It cannot
/// tell when in such a tick it looked.
fn delay_of_looks(episode: &Range<u64>, ticks: &[u64]) -> f64 {
    let first_end = ticks.iter().find(|&&tick| tick > episode.start).unwrap();
    let last_start = ticks.iter().rfind(|&&tick| tick < episode.end).unwrap();
    let delays = [first_end - episode.start, episode.end - last_start];
    delays
        .map(|it| it.saturating_sub(USUAL_GAP))
        .iter()
        .sum::<u64>() as f64
}

/// The long episodes in a function, in the order of their starts.
fn episodes(recording: &Path, function: &str) -> Vec<Range<u64>> {
    let profile =
        rstack_tools::recording::open(recording, Profile::default().with_timeline(), None).unwrap();
    let is_in_function = |stack| {
        profile
            .code
            .lines_of(stack)
            .any(|it| profile.code.functions[it.function].name == function)
    };

    let mut spans = profile.timeline().into_owned();
    spans.retain(|span| {
        profile.cells[span.cell].state.object().is_some()
            && is_in_function(profile.cells[span.cell].stack)
    });
    spans.sort_by_key(|span| span.time.start);
    spans
        .into_iter()
        .map(|span| span.time)
        .filter(|time| time.end - time.start > 100_000)
        .collect()
}

struct Run {
    /// The length of each sleep by the program's clock, which includes its wait for a CPU afterwards.
    own: Vec<f64>,
    episodes: Vec<Range<u64>>,
    ticks: Vec<u64>,
}

impl Run {
    /// A run in which rtop was kept from a CPU for long is made again, though only twice.
    fn new(capture: &str) -> Run {
        let attempt = || Run::once(capture);
        let is_watched = |run: &Run| run.ticks.windows(2).all(|it| it[1] - it[0] < BLINDING_GAP);
        let mut runs = std::iter::repeat_with(attempt).take(2);
        runs.find(is_watched).unwrap_or_else(attempt)
    }

    fn once(capture: &str) -> Run {
        let directory = scratch();
        let path = directory.path().join("run");
        let output = rtop(&format!(
            "--capture {capture} -r 500 --save {} --export json=/dev/null -- {}",
            path.display(),
            fixture("numbers/stalls.c").display()
        ))
        .ok();
        Run {
            own: Vec::from_iter(output.stdout.lines().map(|line| line.parse().unwrap())),
            episodes: episodes(&path, "stall"),
            ticks: ticks(&path),
        }
    }
}

#[test]
fn a_sleep_keeps_its_length() {
    for capture in CAPTURES {
        let run = Run::new(capture);
        assert_eq!(run.episodes.len(), 3, "{capture}: {:?}", run.episodes);

        for (index, asked) in [150e3, 250e3, 350e3].into_iter().enumerate() {
            let (episode, own) = (&run.episodes[index], run.own[index]);
            let found = (episode.end - episode.start) as f64;
            let least = asked - unseen_edges(episode, &run.ticks).max(0.1 * asked);
            let most = own + 1000.0 + delay_of_looks(episode, &run.ticks);
            assert!(
                (least..=most).contains(&found),
                "{capture}: {found} of {own} is not within {least} and {most}"
            );
        }
    }
}
