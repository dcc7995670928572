//! Results on standard output, whose reader may leave at any time.

use crate::{Error, Result};
use std::io::{self, BufWriter, Write};

/// Writes a result to standard output. Returns whether anyone still reads it.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written
            .map(|()| true)
            .map_err(Error::io("cannot write to standard output")),
    }
}
