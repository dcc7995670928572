//! The addresses of a socket, from the tables of the target's network namespace.

use crate::target::Process;
use rustc_hash::FxHashMap;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

/// The most sockets that are read from one table.
const MAX_SOCKETS: usize = 200_000;
/// Reading the tables may take one part in this many of our time. The kernel walks every connection
/// for it.
const READ_SHARE: u32 = 50;

#[derive(Default)]
pub struct Sockets {
    tables: [Table; TABLES.len()],
}

const TABLES: [&str; 5] = ["unix", "tcp", "tcp6", "udp", "udp6"];

#[derive(Default)]
struct Table {
    by_inode: FxHashMap<u64, String>,
    next_read: Option<Instant>,
}

impl Sockets {
    /// "tcp 127.0.0.1:6379 -> 127.0.0.1:51234", "unix /run/app.sock".
    pub fn describe(&mut self, process: &Process, inode: u64) -> Option<String> {
        let known = self
            .tables
            .iter()
            .find_map(|table| table.by_inode.get(&inode).cloned());
        known.or_else(|| {
            self.tables
                .iter_mut()
                .zip(TABLES)
                .find_map(|(table, name)| {
                    table.refresh(process, name);
                    table.by_inode.get(&inode).cloned()
                })
        })
    }
}

impl Table {
    fn refresh(&mut self, process: &Process, name: &str) {
        let start = Instant::now();
        if self.next_read.is_some_and(|next| start < next) {
            return;
        }
        let Ok(file) = std::fs::File::open(process.path(&format!("net/{name}"))) else {
            return;
        };
        let lines = BufReader::with_capacity(1 << 16, file)
            .split(b'\n')
            .map_while(Result::ok)
            .take(MAX_SOCKETS);
        self.by_inode = lines
            .filter_map(|line| parse(name, &crate::text::from_bytes(&line)))
            .collect();
        self.next_read = Some(start + start.elapsed() * READ_SHARE);
    }
}

fn parse(table: &str, line: &str) -> Option<(u64, String)> {
    let fields: Vec<&str> = line.split_ascii_whitespace().collect();
    if table == "unix" {
        let name = fields
            .get(7..)
            .filter(|path| !path.is_empty())
            .map_or("socket".to_owned(), |path| path.join(" "));
        return Some((fields.get(6)?.parse().ok()?, format!("unix {name}")));
    }
    let (local, remote) = (address(fields.get(1)?)?, address(fields.get(2)?)?);
    let peer = if remote.port() == 0 {
        String::new()
    } else {
        format!(" -> {remote}")
    };
    Some((
        fields.get(9)?.parse().ok()?,
        format!("{} {local}{peer}", table.trim_end_matches('6')),
    ))
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |index: usize| {
        Some(
            u32::from_str_radix(host.get(8 * index..8 * index + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        )
    };
    let host = match host.len() {
        8 => IpAddr::V4(Ipv4Addr::from(word(0)?)),
        _ => Ipv6Addr::from(
            <[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened()).ok()?,
        )
        .to_canonical(),
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_in_the_kernels_order() {
        let line = "0: 00000000000000000000000001000000:1F90 0000000000000000FFFF00000100007F:0050 01 0:0 0:0 0 0 0 77 1";
        assert_eq!(
            parse("tcp6", line),
            Some((77, "tcp [::1]:8080 -> 127.0.0.1:80".into()))
        );
        assert_eq!(parse("tcp", "sl local_address rem_address"), None);
    }
}
