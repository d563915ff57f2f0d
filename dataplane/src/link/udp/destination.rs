//! Where datagrams go, and which of this host's addresses they leave from.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

/// The addresses that destinations leave from. An index keeps a dormant peer small.
static SOURCES: [OnceLock<IpAddr>; u8::MAX as usize] = [const { OnceLock::new() }; _];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub address: SocketAddr,
    /// Which worker, if several share the port, and otherwise zero. A segmented burst reaches only one.
    pub steering: u8,
    /// An index into [`SOURCES`], or one past them if the route chooses.
    source: u8,
}

impl Destination {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, steering: 0, source: u8::MAX }
    }

    pub fn steered(self, steering: u8) -> Self {
        Self { steering, ..self }
    }

    /// Past 255 addresses in one process, the route chooses all the same.
    pub fn leaving_from(self, ip: IpAddr) -> Self {
        let place = SOURCES.iter().position(|it| *it.get_or_init(|| ip) == ip);
        Self { source: place.map_or(u8::MAX, |place| place as u8), ..self }
    }

    #[inline]
    pub(in crate::link) fn source(&self) -> Option<IpAddr> {
        SOURCES.get(usize::from(self.source))?.get().copied()
    }
}
