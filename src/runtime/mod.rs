//! What a language's runtime knows of a thread, and the native stack does not show.
//!
//! A runtime has one module here, and its work has two halves:
//!
//! 1. At capture time it reads what it needs, or says what must be copied with the stack. The
//!    thread may be stopped then, so this half is short and bounded, and looks up no names.
//! 2. Later, when the thread runs again, it explains what was read: it completes the stack or adds
//!    frames to it. This half does not read the thread's state anew, since that has moved on.
//!
//! `Evidence` in `capture` divides the work on waits in the same way. A runtime's memory is
//! untrusted, and is only ever read. Stepping out of a frame of machine code is not done here, but
//! in [`crate::unwind`], whichever compiler made the code.

pub mod go;
