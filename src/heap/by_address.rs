//! A map from addresses that grows in small steps.
//!
//! One table of millions of blocks takes so long to double that the agent stops waiting for us, and
//! drops records.

use rustc_hash::FxHashMap;

const SHARDS: usize = 256;
/// Neighbours share a table, which is then likely to be in the cache.
const REGION_BITS: u32 = 16;

/// A hash map that is split into shards, each of which doubles by itself.
pub struct ByAddress<T> {
    shards: Box<[FxHashMap<u64, T>; SHARDS]>,
    length: usize,
}

impl<T> Default for ByAddress<T> {
    fn default() -> Self {
        ByAddress {
            shards: Box::new(std::array::from_fn(|_| FxHashMap::default())),
            length: 0,
        }
    }
}

fn shard_of(address: u64) -> usize {
    // The higher bits are mixed in, for blocks that are all aligned to much more than a region.
    let region = address >> REGION_BITS;
    (region ^ (region >> 8) ^ (region >> 16)) as usize % SHARDS
}

impl<T> ByAddress<T> {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn get(&self, address: u64) -> Option<&T> {
        self.shards[shard_of(address)].get(&address)
    }

    pub fn insert(&mut self, address: u64, value: T) -> Option<T> {
        let old = self.shards[shard_of(address)].insert(address, value);
        self.length += usize::from(old.is_none());
        old
    }

    pub fn remove(&mut self, address: u64) -> Option<T> {
        if self.length == 0 {
            return None;
        }
        let value = self.shards[shard_of(address)].remove(&address)?;
        self.length -= 1;
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.shards
            .iter()
            .flatten()
            .map(|(&address, value)| (address, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_table_takes_much_more_than_its_share() {
        for step in [80, 4096, 2 << 20, 64 << 20] {
            let count = 500_000;
            let first = 0x5555_0000_0010;
            let mut map = ByAddress::default();
            for index in 0..count {
                map.insert(first + index as u64 * step, index);
            }

            let is_small = |shard: &FxHashMap<_, _>| shard.len() < 2 * count / SHARDS;
            assert!(map.shards.iter().all(is_small), "{step}");

            assert_eq!(map.insert(first, 7), Some(0));
            assert_eq!(map.len(), count);

            assert_eq!(map.remove(first), Some(7));
            assert_eq!(map.remove(16), None);
            assert_eq!(map.len(), count - 1);
            assert_eq!(map.iter().count(), count - 1);
        }
    }
}
