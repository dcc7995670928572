//! Facts of the kernel that we run on.

use std::fs;
use std::sync::LazyLock;

/// The major and the minor number of a release.
pub type Version = (u32, u32);

/// `None` if the kernel does not say.
pub fn version() -> Option<Version> {
    static VERSION: LazyLock<Option<Version>> =
        LazyLock::new(|| parse_version(&setting("osrelease")?));
    *VERSION
}

/// The contents of a file in `/proc/sys/kernel`.
pub fn setting(name: &str) -> Option<String> {
    let path = format!("/proc/sys/kernel/{name}");
    match fs::read_to_string(&path) {
        Ok(text) => Some(text.trim().to_owned()),
        Err(error) => {
            log::debug!("cannot read {path}: {error}");
            None
        }
    }
}

/// Whether `/proc` tells where sleeping threads are. gVisor's does not.
pub fn has_proc_syscall() -> bool {
    static SHOWS: LazyLock<bool> =
        LazyLock::new(|| fs::exists("/proc/self/syscall").unwrap_or(true));
    *SHOWS
}

fn parse_version(release: &str) -> Option<Version> {
    let mut numbers = release.split(|character: char| !character.is_ascii_digit());
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some((major, minor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases() {
        assert_eq!(parse_version("4.18.0-553.el8_10.x86_64"), Some((4, 18)));
        assert_eq!(parse_version("6.12-rc1"), Some((6, 12)));
        assert_eq!(parse_version("unknown"), None);
    }
}
