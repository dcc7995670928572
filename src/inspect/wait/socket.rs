//! The addresses of a socket, from the tables of the target's network namespace.

use crate::target::Process;
use log::trace;
use rustc_hash::FxHashMap;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

/// The most sockets that are read from one table.
const MAX_SOCKETS: usize = 200_000;
/// Reading the tables may take one part in this many of our time. The kernel walks every connection
/// for it.
const READ_SHARE: u32 = 50;
const READ_BUFFER_BYTES: usize = 1 << 16;

/// The files in `/proc/PID/net` that are searched, in this order.
const TABLES: [&str; 5] = ["unix", "tcp", "tcp6", "udp", "udp6"];

/// The columns of the table `unix`, from 0.
const UNIX_INODE: usize = 6;
const UNIX_PATH: usize = 7;
/// The columns of the other tables.
const INET_LOCAL: usize = 1;
const INET_REMOTE: usize = 2;
const INET_INODE: usize = 9;

/// The sockets of one process's network namespace.
#[derive(Default)]
pub struct Sockets {
    tables: [Table; TABLES.len()],
}

#[derive(Default)]
struct Table {
    by_inode: FxHashMap<u64, String>,
    next_read: Option<Instant>,
}

impl Sockets {
    /// "tcp 127.0.0.1:6379 -> 127.0.0.1:51234", "unix /run/app.sock".
    pub fn describe(&mut self, process: &Process, inode: u64) -> Option<String> {
        for table in &self.tables {
            if let Some(description) = table.by_inode.get(&inode) {
                return Some(description.clone());
            }
        }

        for (table, name) in self.tables.iter_mut().zip(TABLES) {
            table.refresh_if_due(process, name);
            if let Some(description) = table.by_inode.get(&inode) {
                return Some(description.clone());
            }
        }
        None
    }
}

impl Table {
    fn refresh_if_due(&mut self, process: &Process, name: &str) {
        let start = Instant::now();
        if self.next_read.is_some_and(|next| start < next) {
            return;
        }

        let path = process.path(&format!("net/{name}"));
        let log_failure = |error: &std::io::Error| trace!("cannot read {path:?}: {error}");
        let Ok(file) = std::fs::File::open(&path).inspect_err(log_failure) else {
            return;
        };
        self.by_inode = BufReader::with_capacity(READ_BUFFER_BYTES, file)
            .split(b'\n')
            .map_while(|line| line.inspect_err(log_failure).ok())
            .take(MAX_SOCKETS)
            .filter_map(|line| parse(name, &crate::text::from_bytes(&line)))
            .collect();

        self.next_read = Some(start + start.elapsed() * READ_SHARE);
    }
}

/// The inode and the description of the socket on a line of a table.
fn parse(table: &str, line: &str) -> Option<(u64, String)> {
    let fields: Vec<&str> = line.split_ascii_whitespace().collect();
    match table {
        "unix" => parse_unix(&fields),
        _ => parse_inet(table.trim_end_matches('6'), &fields),
    }
}

fn parse_unix(fields: &[&str]) -> Option<(u64, String)> {
    let inode = fields.get(UNIX_INODE)?.parse().ok()?;
    let description = match &fields[UNIX_PATH..] {
        [] => "unix socket".to_owned(),
        path => format!("unix {}", path.join(" ")),
    };
    Some((inode, description))
}

fn parse_inet(protocol: &str, fields: &[&str]) -> Option<(u64, String)> {
    let local = parse_address(fields.get(INET_LOCAL)?)?;
    let remote = parse_address(fields.get(INET_REMOTE)?)?;
    let inode = fields.get(INET_INODE)?.parse().ok()?;

    let description = match remote.port() {
        0 => format!("{protocol} {local}"),
        _ => format!("{protocol} {local} -> {remote}"),
    };
    Some((inode, description))
}

/// The kernel prints an address as 32-bit words in hexadecimal, in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    const WORD_DIGITS: usize = 8;

    let (host, port) = text.split_once(':')?;
    let word = |index: usize| {
        let digits = host.get(WORD_DIGITS * index..WORD_DIGITS * (index + 1))?;
        u32::from_str_radix(digits, 16).ok().map(u32::to_ne_bytes)
    };

    let host = if host.len() == WORD_DIGITS {
        IpAddr::V4(Ipv4Addr::from(word(0)?))
    } else {
        let words = [word(0)?, word(1)?, word(2)?, word(3)?];
        let bytes: [u8; 16] = words.as_flattened().try_into().ok()?;
        Ipv6Addr::from(bytes).to_canonical()
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

/// Whether this description of a socket is that of a connection to a loopback address.
pub fn is_to_loopback(description: &str) -> bool {
    let remote = description
        .split_once(" -> ")
        .map(|(_, remote)| remote.parse());
    matches!(remote, Some(Ok::<std::net::SocketAddr, _>(remote)) if remote.ip().to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_in_the_kernels_order() {
        let line = "0: 00000000000000000000000001000000:1F90 \
                    0000000000000000FFFF00000100007F:0050 01 0:0 0:0 0 0 0 77 1";
        assert_eq!(
            parse("tcp6", line),
            Some((77, "tcp [::1]:8080 -> 127.0.0.1:80".into()))
        );
        assert_eq!(parse("tcp", "sl local_address rem_address"), None);
    }
}
