//! Files of `/proc` that consist of `Key: value` lines.

use super::shortage;
use std::str::{FromStr, SplitAsciiWhitespace};
use std::{fs, io};

/// The text of a `status` file, or of another in the same format.
pub struct Status(String);

impl Status {
    pub fn read(path: &str) -> io::Result<Status> {
        let bytes = fs::read(path).inspect_err(shortage::note)?;
        Ok(Status(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The words of a key's value. There are none if the key is missing.
    pub fn words(&self, key: &str) -> SplitAsciiWhitespace<'_> {
        let value = self
            .0
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        value.unwrap_or_default().split_ascii_whitespace()
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.words("x86_Thread_features").any(|it| it == "shstk")
    }

    /// A set of signals, such as `SigBlk`. Its lowest bit stands for signal 1.
    pub fn signals(&self, key: &str) -> Option<u64> {
        u64::from_str_radix(self.words(key).next()?, 16).ok()
    }

    /// The first word of a key's value, as a decimal number.
    pub fn number<T: FromStr>(&self, key: &str) -> Option<T> {
        self.words(key).next()?.parse().ok()
    }
}
