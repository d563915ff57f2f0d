//! The keys that the members of a group have logged, with which checks read and forge datagrams.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::{HEADER, Header, Kind, key_list, open};

/// An epoch, and one of its keys.
type Line = (u64, [u8; 16]);

#[derive(Clone, Default)]
pub struct KeyLog(Arc<Mutex<BTreeSet<Line>>>);

impl KeyLog {
    pub fn add(&self, epoch: u64, key: Key) {
        self.0.lock().expect("no panic").insert((epoch, key.0));
    }

    /// The key that has sealed a datagram, and the datagram as it was before that.
    pub fn open(&self, datagram: &[u8]) -> Option<(Key, Vec<u8>)> {
        let epoch = Header::parse(datagram)?.0.epoch();
        let keys = self.0.lock().expect("no panic");
        keys.range((epoch, [0; 16])..=(epoch, [!0; 16])).find_map(|&(_, key)| {
            let mut plain = datagram.to_vec();
            open(&Key(key), &mut plain).is_some().then_some((Key(key), plain))
        })
    }
}

/// Where a datagram's beacon starts, if it has one.
pub fn beacon_offset(datagram: &[u8]) -> Option<usize> {
    let (_, body) = Header::parse(datagram).filter(|(header, _)| header.kind() == Kind::BEACON)?;
    Some(HEADER + body.len() - key_list(body)?.1.len())
}
