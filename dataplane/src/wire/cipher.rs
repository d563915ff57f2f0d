//! Authenticated encryption of datagrams, with AEGIS (RFC 10032).

use std::fmt;

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;

pub const TAG: usize = 16;
/// From this length on, the variant with two lanes makes up for its slower start.
const LONG: usize = 1024;

/// A key that must never seal two datagrams under one nonce.
#[derive(Clone, Copy)]
pub struct Key(pub [u8; 16]);

/// Its top byte is not used: that keeps the uses of a key apart.
pub type Nonce = u128;

enum Use {
    Short,
    Long,
    NextKey,
}

fn widen(nonce: Nonce, purpose: Use) -> [u8; 16] {
    (nonce << 8 >> 8 | (purpose as u128) << 120).to_le_bytes()
}

impl Key {
    /// Encrypts what lies between the first `header` bytes and the last [`TAG`], and writes the tag.
    #[inline]
    pub fn seal(&self, nonce: Nonce, datagram: &mut [u8], header: usize) {
        let (header, body, tag) = split(datagram, header).expect("room for a header and a tag");
        *tag = if body.len() < LONG {
            Aegis128L::new(&self.0, &widen(nonce, Use::Short)).encrypt_in_place(body, header)
        } else {
            Aegis128X2::new(&self.0, &widen(nonce, Use::Long)).encrypt_in_place(body, header)
        };
    }

    /// The reverse. If the datagram is not authentic, its body is erased.
    #[inline]
    #[must_use]
    pub fn open(&self, nonce: Nonce, datagram: &mut [u8], header: usize) -> bool {
        let Some((header, body, tag)) = split(datagram, header) else { return false };
        let opened = if body.len() < LONG {
            Aegis128L::new(&self.0, &widen(nonce, Use::Short)).decrypt_in_place(body, tag, header)
        } else {
            Aegis128X2::new(&self.0, &widen(nonce, Use::Long)).decrypt_in_place(body, tag, header)
        };
        opened.is_ok()
    }

    /// The key that follows this one. It does not give this one away.
    pub fn next(&self) -> Self {
        self.derive(0)
    }

    /// One of a family of keys, none of which gives away this one or another.
    pub fn derive(&self, index: u32) -> Self {
        let mut key = [0; 16];
        Aegis128L::<TAG>::new(&self.0, &widen(index.into(), Use::NextKey)).stream(&mut key);
        Self(key)
    }
}

#[inline]
fn split(datagram: &mut [u8], header: usize) -> Option<(&[u8], &mut [u8], &mut [u8; TAG])> {
    let (header, rest) = datagram.split_at_mut_checked(header)?;
    let (body, tag) = rest.split_last_chunk_mut()?;
    Some((header, body, tag))
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}
