//! A zlib decoder whose state can be copied, which flate2 does not offer.

use bytes::{Buf, Bytes};
use libz_rs_sys as zlib;
use std::ptr::NonNull;

pub struct Inflater {
    /// It is boxed because zlib's interface forbids moving it.
    stream: Box<zlib::z_stream>,
    /// The compressed bytes that have not been read yet.
    rest: Bytes,
}

impl Inflater {
    pub fn new(packed: Bytes) -> Option<Inflater> {
        // Only a stream that has somewhere to write to can be copied.
        let mut stream = Box::new(zlib::z_stream {
            next_out: NonNull::dangling().as_ptr(),
            ..Default::default()
        });
        // SAFETY: the stream is new, and has the default allocator.
        let status = unsafe {
            zlib::inflateInit_(
                &mut *stream,
                zlib::zlibVersion(),
                size_of_val(&*stream) as i32,
            )
        };
        (status == zlib::Z_OK).then(|| Inflater {
            stream,
            rest: packed,
        })
    }

    /// A decoder that goes on from the same place. `None` if there is no memory for it.
    pub fn try_clone(&self) -> Option<Inflater> {
        let mut stream = Box::<zlib::z_stream>::default();
        // SAFETY: the source was initialised, and the copy gets a state of its own.
        let status = unsafe { zlib::inflateCopy(&mut *stream, &*self.stream) };
        (status == zlib::Z_OK).then(|| Inflater {
            stream,
            rest: self.rest.clone(),
        })
    }

    /// Expands the next bytes. `None` if the data is corrupt, or has fewer.
    pub fn fill(&mut self, out: &mut [u8]) -> Option<()> {
        let offered = u32::try_from(self.rest.len()).unwrap_or(u32::MAX);
        self.stream.next_in = self.rest.as_ptr();
        self.stream.avail_in = offered;
        self.stream.avail_out = out.len().try_into().ok()?;
        self.stream.next_out = out.as_mut_ptr();

        // SAFETY: the stream was initialised, and both buffers are valid for the lengths just set.
        let status = unsafe { zlib::inflate(&mut *self.stream, zlib::Z_NO_FLUSH) };

        let consumed = offered - self.stream.avail_in;
        self.rest.advance(consumed as usize);

        let missing = std::mem::take(&mut self.stream.avail_out);
        let is_intact = matches!(status, zlib::Z_OK | zlib::Z_STREAM_END);
        (is_intact && missing == 0).then_some(())
    }
}

impl Drop for Inflater {
    fn drop(&mut self) {
        // SAFETY: the stream was initialised, and is not used again.
        unsafe { zlib::inflateEnd(&mut *self.stream) };
    }
}
