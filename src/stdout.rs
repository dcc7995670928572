//! Results on standard output, whose reader may leave at any time.

use crate::{Error, Result};
use std::io::{self, BufWriter, Write};

const BUFFER_BYTES: usize = 64 << 10;

/// Writes a result to standard output. Returns whether anyone still reads it.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock());

    match write(&mut out).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::io("cannot write to standard output")(error)),
    }
}
