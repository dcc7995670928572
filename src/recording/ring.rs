//! The latest part of a run, compressed in memory.
//!
//! The ring is a list of *segments*. Each is an [`Excerpt`], so dropping the oldest also drops the
//! stacks, threads and modules that only it has used. Times are those of the system's monotonic
//! clock, since a ring outlasts the runs that fill it.

use super::excerpt::LEAD;
use super::write::{FULL_CHUNK, add_line, compress, file_header};
use super::{Excerpt, Tables, read};
use crate::model::Micros;
use crate::model::record::{Record, Run};
use crate::profile::Profile;
use crate::sys::clock;
use flate2::Compression;
use std::collections::VecDeque;
use std::sync::Arc;

/// The time that is kept has about so many segments.
const SEGMENTS: u64 = 4;
/// The oldest segment is dropped early if all together are larger than this.
const MAX_BYTES: usize = 64 << 20;
const MAX_SEGMENT_BYTES: usize = MAX_BYTES / 8;
/// Records are compressed once they take this much.
const CHUNK_BYTES: usize = 128 << 10;

#[derive(Clone)]
struct Segment {
    start: Micros,
    /// How many of the records tell how things stood at the start.
    opening: usize,
    chunks: Vec<Arc<[u8]>>,
    bytes: usize,
}

pub struct Ring {
    length: Micros,
    /// The oldest comes first, and the last is being filled.
    segments: VecDeque<Segment>,
    excerpt: Option<Excerpt>,
    /// The records of the last segment that are in no chunk yet.
    lines: Vec<u8>,
    /// Some of the time has been dropped for lack of room.
    is_short_of_room: bool,
}

impl Ring {
    /// A ring that keeps at least this much time.
    pub fn new(length: Micros) -> Ring {
        Ring {
            length,
            segments: VecDeque::new(),
            excerpt: None,
            lines: Vec::new(),
            is_short_of_room: false,
        }
    }

    /// Starts a segment, as each new run has to.
    pub fn begin_segment(&mut self, now: Micros, tables: &Tables) {
        self.compress_lines();

        let mut excerpt = Excerpt::new(tables.run.clone());
        excerpt.resume(tables, LEAD);
        let opening: Vec<Record> = excerpt.take().collect();
        self.segments.push_back(Segment {
            start: now,
            opening: opening.len(),
            chunks: Vec::new(),
            bytes: 0,
        });
        self.excerpt = Some(excerpt);
        opening.iter().for_each(|record| self.store(record));

        self.drop_old_segments(now);
    }

    /// Adds a record that the tables have had. `now` is the run's clock after it.
    pub fn add(&mut self, record: &Record, now: Micros, tables: &Tables) {
        let Some(mut excerpt) = self.excerpt.take() else {
            return;
        };
        excerpt.add(record, tables);
        excerpt.take().for_each(|record| self.store(&record));
        self.excerpt = Some(excerpt);

        let is_full =
            |it: &Segment| now >= it.start + self.length / SEGMENTS || it.bytes > MAX_SEGMENT_BYTES;
        if matches!(record, Record::Tick { .. }) && self.segments.back().is_some_and(is_full) {
            self.begin_segment(now, tables);
        }
    }

    fn store(&mut self, record: &Record) {
        add_line(&mut self.lines, record);
        if self.lines.len() >= CHUNK_BYTES {
            self.compress_lines();
        }
    }

    fn compress_lines(&mut self) {
        if let Some(segment) = self.segments.back_mut()
            && !self.lines.is_empty()
        {
            let chunk = compress(&self.lines, Compression::fast());
            segment.bytes += chunk.len();
            segment.chunks.push(chunk.into());
        }
        self.lines.clear();
    }

    fn drop_old_segments(&mut self, now: Micros) {
        while let Some(second) = self.segments.get(1) {
            let is_old = second.start + self.length <= now;
            let bytes: usize = self.segments.iter().map(|segment| segment.bytes).sum();
            if !is_old && bytes <= MAX_BYTES {
                break;
            }
            self.is_short_of_room = !is_old;
            self.segments.pop_front();
        }
    }

    /// What the ring has from the moment `from` on. `run` describes it.
    pub fn past(&mut self, from: Micros, run: &Run) -> Past {
        self.compress_lines();
        let begun = self.segments.partition_point(|it| it.start <= from);
        let needed = self.segments.iter().skip(begun.saturating_sub(1));
        Past {
            segments: needed.cloned().collect(),
            from,
            run: run.clone(),
            is_short_of_room: self.is_short_of_room,
        }
    }
}

/// A copy of a part of a ring. It is cheap to make, and can be read on any thread.
pub struct Past {
    segments: Vec<Segment>,
    from: Micros,
    run: Run,
    is_short_of_room: bool,
}

impl Past {
    /// Fills an empty profile, and returns the moment at which that begins.
    pub fn fill(&self, profile: &mut Profile) -> Micros {
        let start = self.replay(|record| profile.apply(record).expect("an excerpt stands alone"));
        profile.settle();
        start
    }

    /// The bytes of a recording that has these records too, at its end.
    pub fn encode(&self, more: &[Record]) -> Vec<u8> {
        let mut file = file_header();
        let mut lines = Vec::new();
        self.replay(|record| {
            let is_last = record == Record::End;
            for record in more.iter().filter(|_| is_last).chain([&record]) {
                add_line(&mut lines, record);
            }
            if lines.len() >= FULL_CHUNK || is_last {
                file.extend(compress(&lines, Compression::default()));
                lines.clear();
            }
        });
        file
    }

    /// Gives the records of one complete run, and returns the moment at which that begins.
    fn replay(&self, mut take: impl FnMut(Record)) -> Micros {
        let mut reading = None;
        for segment in &self.segments {
            self.replay_segment(segment, &mut reading, &mut take);
        }

        let mut reading = reading.unwrap_or_else(|| self.begin_at(self.from));
        reading.excerpt.take().for_each(&mut take);
        if self.is_short_of_room {
            let limit = crate::text::size(MAX_BYTES as f64);
            take(Record::Note(format!(
                "less time is kept than --keep asks for, since it would take over {limit}"
            )));
        }
        take(Record::End);
        reading.start
    }

    fn begin_at(&self, start: Micros) -> Reading {
        let run = Run {
            started_unix_ms: clock::unix_ms_at(start * crate::model::MICROSECOND),
            ..self.run.clone()
        };
        Reading {
            excerpt: Excerpt::new(run),
            start,
            now: start,
        }
    }

    fn replay_segment(
        &self,
        segment: &Segment,
        reading: &mut Option<Reading>,
        take: &mut impl FnMut(Record),
    ) {
        let mut tables = Tables::default();
        let mut records = segment.chunks.iter().flat_map(|it| read::own_chunk(it));
        for record in records.by_ref().take(segment.opening) {
            tables.add(&record);
        }

        let mut now = segment.start;
        if let Some(reading) = reading {
            reading
                .excerpt
                .resume(&tables, now.saturating_sub(reading.now));
            reading.now = now.max(reading.now);
        }

        for record in records {
            if reading.is_none() && now >= self.from {
                let first = reading.insert(self.begin_at(now));
                first.excerpt.resume(&tables, 0);
            }

            tables.add(&record);
            if let Record::Tick { elapsed, .. } = record {
                now += elapsed;
            }

            if let Some(reading) = reading {
                reading.excerpt.add(&record, &tables);
                reading.excerpt.take().for_each(&mut *take);
                reading.now = now;
            }
        }
    }
}

/// The excerpt that a replay makes, from the first moment that is wanted.
struct Reading {
    excerpt: Excerpt,
    start: Micros,
    now: Micros,
}
