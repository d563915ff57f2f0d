//! Datagrams that are dropped: each is counted, and a cause that the user can mend is named once.

use std::mem::offset_of;
use std::net::SocketAddr;

use super::GroupControl;
use crate::base::{Counter, Counters, Request};
use crate::wire::group::{Header, VERSION};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    Malformed,
    OldVersion,
    Forged,
    /// Its sender accepts none of our keys.
    OtherKey,
    BadSignature,
}

impl Rejection {
    /// For a datagram without a sound header.
    pub fn of_header(datagram: &[u8]) -> Self {
        match datagram.get(offset_of!(Header, version)) {
            Some(1) => Self::OldVersion,
            _ => Self::Malformed,
        }
    }

    fn advice(self, key_source: &str) -> Option<String> {
        Some(match self {
            Self::Malformed | Self::Forged => return None,
            Self::OldVersion => format!(
                "datagrams are ignored, as their sender speaks version 1 of the multicast protocol, \
                 and this end version {VERSION}; upgrade Spinwire at that end"
            ),
            Self::OtherKey => format!(
                "datagrams are ignored as made with another key or for another group; this end's \
                 key is from {key_source}; give its publishers and subscribers the same \
                 SPINWIRE_KEY, or credentials made from it"
            ),
            Self::BadSignature => format!(
                "a publisher is ignored, as it cannot prove the shared key; if {key_source} holds \
                 a credential, make that again"
            ),
        })
    }
}

pub struct Rejections {
    pub group: SocketAddr,
    /// A bit for each that has been named.
    named: u8,
}

impl Rejections {
    pub fn new(group: SocketAddr) -> Self {
        Self { group, named: 0 }
    }

    #[cold]
    pub fn add(&mut self, rejection: Rejection, counters: &Counters, control: &dyn GroupControl) {
        counters.bump(match rejection {
            Rejection::Malformed | Rejection::OldVersion => Counter::GroupMalformed,
            _ => Counter::GroupUnproven,
        });
        let bit = 1 << rejection as u8;
        if self.named & bit == 0
            && let Some(advice) = rejection.advice(control.key_source())
        {
            self.named |= bit;
            control.request(Request::Notice(format!("in group {}, {advice}", self.group)));
        }
    }
}
