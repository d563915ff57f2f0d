//! Checks that every datagram of an encrypted connection is sealed, and under a nonce of its own.

use std::collections::{HashMap, HashSet};

use spinwire_dataplane::wire::{ConnectionId, Form, Header, Key, Nonce};

/// One direction of a connection, as someone sees it who has the key log.
struct Direction {
    key: Key,
    previous: Key,
    phase: u8,
    /// With the direction in its top bit.
    last_nonce: u64,
}

#[derive(Default)]
pub struct Nonces {
    /// By the id that its datagrams carry.
    directions: HashMap<u64, Direction>,
    used: HashSet<([u8; 16], u64)>,
}

impl Nonces {
    pub fn watch(&mut self, ids: [u64; 2], key: Key) {
        for (to, from) in [(ids[0], ids[1]), (ids[1], ids[0])] {
            let last_nonce = u64::from(to > from) << 63 | u64::from(ConnectionId(to).origin().0.0);
            self.directions.insert(to, Direction { key, previous: key, phase: 0, last_nonce });
        }
    }

    /// It must see every datagram that is sent. Decrypting shows which key and nonce were really used.
    pub fn check(&mut self, datagram: &[u8]) {
        let Some(header) = Header::of(datagram) else { return };
        let Some(direction) = self.directions.get_mut(&header.id().0) else { return };
        let step = header.packet_number.get().wrapping_sub(direction.last_nonce as u32) as i32;
        let nonce = direction.last_nonce.wrapping_add_signed(step.into());
        direction.last_nonce = direction.last_nonce.max(nonce);
        // The rails are emptied one after another, so an earlier datagram may come later.
        let phase = header.form & Form::KEY_PHASE;
        if phase != direction.phase && step > 0 {
            let key = direction.key;
            (direction.previous, direction.key, direction.phase) = (key, key.next(), phase);
        }
        let key = if phase == direction.phase { direction.key } else { direction.previous };
        assert!(
            key.open_packet(Nonce::from(nonce), &mut datagram.to_vec()),
            "{header:?} is not sealed"
        );
        assert!(self.used.insert((key.0, nonce)), "{header:?} repeats a nonce");
    }
}
