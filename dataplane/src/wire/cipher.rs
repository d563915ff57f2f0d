//! Authenticated encryption of datagrams, with AEGIS (RFC 10032).
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fmt;

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;
use aegis::aegis128x4::Aegis128X4;

use super::{CHUNK_HEADER, Flags, Form, HEADER, Kind, RECORD_HEADER};

pub const TAG: usize = 16;
/// The headers of a packet that holds a chunk. They stay in the clear, so that all which is encrypted can
/// come straight from the sender's buffer.
const CHUNK_HEADERS: usize = HEADER + RECORD_HEADER + CHUNK_HEADER;
/// From these lengths on, the variants with two and with four lanes make up for their slower start.
const LONG: usize = 1024;
const WIDE: usize = 256;

/// A key that must never seal two datagrams under one nonce.
#[derive(Clone, Copy)]
pub struct Key(pub [u8; 16]);

/// Its top byte is not used: that keeps the uses of a key apart.
pub type Nonce = u128;

#[derive(Clone, Copy)]
enum Use {
    OneLane,
    TwoLanes,
    NextKey,
    FourLanes,
}

impl Use {
    #[inline]
    fn to_encrypt(len: usize, is_wide: bool) -> Self {
        match len {
            _ if is_wide => Self::FourLanes,
            ..LONG => Self::OneLane,
            _ => Self::TwoLanes,
        }
    }
}

type Out = *mut u8;
type In = *const u8;

// The crate's own ways to encrypt into another buffer allocate, or else wipe their state byte by byte, which
// takes as long as the cipher. The arguments: output, tag and its length, input and its length, header and its
// length, nonce, key.
macro_rules! from_libaegis {
    ($($name:ident),*) => {
        unsafe extern "C" {
            $(fn $name(_: Out, _: Out, _: usize, _: In, _: usize, _: In, _: usize, _: In, _: In) -> c_int;)*
        }
    };
}
from_libaegis!(
    aegis128l_encrypt_detached,
    aegis128x2_encrypt_detached,
    aegis128x4_encrypt_detached
);

fn widen(nonce: Nonce, purpose: Use) -> [u8; 16] {
    (nonce << 8 >> 8 | (purpose as u128) << 120).to_le_bytes()
}

impl Key {
    /// Encrypts what lies between the first `header` bytes and the last [`TAG`], and writes the tag.
    #[inline]
    pub fn seal(&self, nonce: Nonce, datagram: &mut [u8], header: usize) {
        self.encrypt(nonce, datagram, (header, false), None);
    }

    /// The reverse. If the datagram is not authentic, its body is erased.
    #[inline]
    #[must_use]
    pub fn open(&self, nonce: Nonce, datagram: &mut [u8], header: usize) -> bool {
        self.decrypt(nonce, datagram, (header, false))
    }

    /// Seals a packet between two workers. A chunk's bytes may still be in `source`.
    #[inline(always)]
    pub fn seal_packet(&self, nonce: Nonce, datagram: &mut [u8], source: Option<&[u8]>) {
        if datagram.len() >= HEADER + WIDE + TAG && has_four_lanes() {
            datagram[1] |= Flags::WIDE;
        }
        self.encrypt(nonce, datagram, terms_of(datagram), source);
    }

    #[inline(always)]
    #[must_use]
    pub fn open_packet(&self, nonce: Nonce, datagram: &mut [u8]) -> bool {
        datagram.len() >= HEADER + TAG && self.decrypt(nonce, datagram, terms_of(datagram))
    }

    #[inline(always)]
    fn encrypt(&self, nonce: Nonce, datagram: &mut [u8], terms: Terms, source: Option<&[u8]>) {
        let (header, body, tag) = split(datagram, terms.0).expect("room for a header and a tag");
        let variant = Use::to_encrypt(body.len(), terms.1);
        let (nonce, len) = (widen(nonce, variant), body.len());
        // Until the crate has made a cipher, the library runs its slowest code.
        Aegis128L::<TAG>::new(&self.0, &nonce);
        let encrypt = match variant {
            Use::FourLanes => aegis128x4_encrypt_detached,
            Use::TwoLanes => aegis128x2_encrypt_detached,
            _ => aegis128l_encrypt_detached,
        };
        let (to, tag) = (body.as_mut_ptr(), tag.as_mut_ptr());
        let from = source.map_or(to.cast_const(), |source| source[..len].as_ptr());
        let (nonce, key) = (nonce.as_ptr(), self.0.as_ptr());
        // SAFETY: each pointer has its length behind it, and `from` is `to` or lies apart from it.
        unsafe { encrypt(to, tag, TAG, from, len, header.as_ptr(), header.len(), nonce, key) };
    }

    #[inline(always)]
    fn decrypt(&self, nonce: Nonce, datagram: &mut [u8], (header, is_wide): Terms) -> bool {
        let Some((header, body, tag)) = split(datagram, header) else { return false };
        let variant = Use::to_encrypt(body.len(), is_wide);
        let (key, nonce) = (&self.0, &widen(nonce, variant));
        let opened = match variant {
            Use::FourLanes => Aegis128X4::new(key, nonce).decrypt_in_place(body, tag, header),
            Use::TwoLanes => Aegis128X2::new(key, nonce).decrypt_in_place(body, tag, header),
            _ => Aegis128L::new(key, nonce).decrypt_in_place(body, tag, header),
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

/// The bytes of a datagram that stay in the clear, and whether the rest takes four lanes.
type Terms = (usize, bool);

#[inline(always)]
fn terms_of(packet: &[u8]) -> Terms {
    let is_side = packet[0] & !(Form::ENCRYPTED | Form::KEY_PHASE) == Form::Side as u8;
    let clear = match is_side {
        false => HEADER,
        true if packet[HEADER] == Kind::CHUNK => CHUNK_HEADERS,
        true => HEADER + RECORD_HEADER,
    };
    (clear, packet[1] & Flags::WIDE != 0)
}

/// Any CPU can decrypt four lanes, but only these gain by them.
fn has_four_lanes() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vaes");
    #[cfg(not(target_arch = "x86_64"))]
    false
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
