//! A core that is compressed with zstd, as systemd keeps them.
//!
//! Such a stream can only be decoded from its start, and a core is read all over. So it is expanded
//! once, into a temporary file that has no name. Pages of zeros become holes there.

use crate::sys::{self, fs::free_space};
use crate::text;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The most that a core may expand to, with its holes.
const MAX_SIZE: u64 = 1 << 40;
/// We leave so much of the file system free for others.
const SPARED_SPACE: u64 = 256 << 20;
/// So much is decoded at a time.
const STEP_SIZE: usize = 1 << 20;
const HOLE_SIZE: usize = 4096;
/// `/tmp` is often in memory, and a core can be as large as all of that.
const DEFAULT_DIRECTORY: &str = "/var/tmp";
/// The header of an empty block that is the last of its frame, and the room for a checksum.
const END_OF_FRAME: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];

/// Whether a file that has these first bytes is zstd's. `pzstd` begins with a frame to be skipped.
pub fn is_compressed(head: &[u8]) -> bool {
    matches!(
        head,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]
    )
}

/// Expands as much as there is of a file that may be cut short. `check_head` sees the first bytes,
/// and can refuse them before the rest takes time and room.
pub fn expand(packed: &File, check_head: fn(&[u8]) -> Result<(), String>) -> Result<File, String> {
    let mut input = Input {
        reader: BufReader::new(packed),
        has_run_out: false,
    };
    let mut output = Output::new(check_head)?;
    let mut decoder = FrameDecoder::new();

    while input.has_more()? {
        match decoder.init(&mut input) {
            Ok(()) => expand_frame(&mut decoder, &mut input, &mut output)?,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => input.skip(length)?,
            Err(_) if input.has_run_out => break,
            Err(error) => return Err(undecodable(error)),
        }
    }

    if output.length == 0 && input.has_run_out {
        return Err("it is truncated within its first compressed block".into());
    }
    output.finish()
}

fn expand_frame(
    decoder: &mut FrameDecoder,
    input: &mut Input,
    output: &mut Output,
) -> Result<(), String> {
    while !decoder.is_finished() {
        let step = BlockDecodingStrategy::UptoBytes(STEP_SIZE);
        if let Err(error) = decoder.decode_blocks(&mut *input, step) {
            if !input.has_run_out {
                return Err(undecodable(error));
            }

            // The decoder holds back its last megabytes until the frame ends.
            log::debug!("the compressed core is cut short: {error}");
            let ended = decoder.decode_blocks(&END_OF_FRAME[..], BlockDecodingStrategy::All);
            ended.map_err(undecodable)?;
        }
        output.append(&decoder.collect().unwrap_or_default())?;
    }

    match decoder.get_checksum_from_data() {
        Some(stated) if !input.has_run_out && decoder.get_calculated_checksum() != Some(stated) => {
            Err("its compressed data is corrupt: the checksum is wrong".into())
        }
        _ => Ok(()),
    }
}

fn undecodable(error: FrameDecoderError) -> String {
    log::debug!("zstd: {error}");
    match error {
        FrameDecoderError::WindowSizeTooBig { .. } => {
            "it is compressed with a window of over 128 MiB; expand it with `zstd -d --long=31`"
        }
        _ => "its compressed data is corrupt",
    }
    .into()
}

/// The compressed file. It tells data that is cut short from data that is corrupt.
struct Input<'a> {
    reader: BufReader<&'a File>,
    /// The decoder has asked for more than there is.
    has_run_out: bool,
}

impl Input<'_> {
    fn has_more(&mut self) -> Result<bool, String> {
        let buffered = self.reader.fill_buf().map_err(|it| sys::reason(&it))?;
        Ok(!buffered.is_empty())
    }

    fn skip(&mut self, length: u32) -> Result<(), String> {
        let skipped = self.reader.seek_relative(length.into());
        skipped.map_err(|error| sys::reason(&error))
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.has_run_out |= count == 0 && !buffer.is_empty();
        Ok(count)
    }
}

/// The temporary file.
struct Output {
    file: File,
    directory: PathBuf,
    length: u64,
    check_head: fn(&[u8]) -> Result<(), String>,
}

impl Output {
    fn new(check_head: fn(&[u8]) -> Result<(), String>) -> Result<Output, String> {
        let open_in = |directory: PathBuf| match tempfile::tempfile_in(&directory) {
            Ok(file) => Ok((file, directory)),
            Err(error) => Err(cannot_write(&directory, &error)),
        };
        let (file, directory) = match std::env::var_os("TMPDIR").filter(|it| !it.is_empty()) {
            Some(chosen) => open_in(chosen.into())?,
            None => open_in(DEFAULT_DIRECTORY.into()).or_else(|_| open_in("/tmp".into()))?,
        };

        log::debug!("expanding the core in {}", text::from_path(&directory));
        Ok(Output {
            file,
            directory,
            length: 0,
            check_head,
        })
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), String> {
        // A first frame may be too short to judge.
        if self.length == 0 && bytes.len() >= HOLE_SIZE {
            (self.check_head)(bytes)?;
        }
        if self.length + bytes.len() as u64 > MAX_SIZE {
            return Err("it expands to more than 1 TiB".into());
        }

        self.write_sparsely(bytes)
            .map_err(|error| cannot_write(&self.directory, &error))
    }

    fn write_sparsely(&mut self, bytes: &[u8]) -> io::Result<()> {
        let is_hole = |page: &[u8]| *page == [0; HOLE_SIZE];
        let holes: Vec<bool> = bytes.chunks(HOLE_SIZE).map(is_hole).collect();
        if holes.contains(&false) && free_space(&self.file).is_some_and(|it| it < SPARED_SPACE) {
            return Err(io::Error::other("less than 256 MiB are free there"));
        }

        let mut rest = bytes;
        for run in holes.chunk_by(|one, next| one == next) {
            let (part, after) = rest.split_at(rest.len().min(run.len() * HOLE_SIZE));
            if !run[0] {
                self.file.write_all_at(part, self.length)?;
            }
            self.length += part.len() as u64;
            rest = after;
        }
        Ok(())
    }

    /// The file may end in a hole.
    fn finish(self) -> Result<File, String> {
        match self.file.set_len(self.length) {
            Ok(()) => Ok(self.file),
            Err(error) => Err(cannot_write(&self.directory, &error)),
        }
    }
}

fn cannot_write(directory: &Path, error: &io::Error) -> String {
    format!(
        "it cannot be expanded in {}: {}; set TMPDIR to another directory",
        text::from_path(directory),
        sys::reason(error)
    )
}
