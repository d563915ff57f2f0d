//! A `host:port` as people write it, and what is made of the addresses that it has.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use crate::notices::Notices;

/// What Debian and Ubuntu resolve a host's own name to.
const OWN_NAME: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// A `host:port`, which is looked up each time that it is used. Unlike a plain string it may have space around it, and name an
/// interface, as `[fe80::1%eth0]:7400` does. IPv4 addresses come first.
#[derive(Clone, Debug)]
pub struct HostPort(pub String);

impl HostPort {
    /// The first of its addresses that this host has.
    pub fn to_listen_on(&self) -> io::Result<SocketAddr> {
        to_listen_on(self.to_socket_addrs()?).ok_or_else(|| io::Error::other("no such host"))
    }

    /// Another port of the same host.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        Self(format!("{}:{port}", self.0.rsplit_once(':').map_or(&*self.0, |(host, _)| host)))
    }

    pub(crate) fn parts(&self) -> io::Result<(&str, u16)> {
        let refuse = |text| io::Error::new(ErrorKind::InvalidInput, text);
        let (host, port) =
            self.0.trim().rsplit_once(':').ok_or(refuse("invalid socket address"))?;
        let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        Ok((bare.unwrap_or(host), port.parse().map_err(|_| refuse("invalid port value"))?))
    }
}

impl ToSocketAddrs for HostPort {
    type Iter = std::vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        let mut all = match self.0.trim().parse() {
            Ok(address) => vec![address],
            Err(_) => Vec::from_iter(self.parts()?.to_socket_addrs()?),
        };
        all.sort_by_key(SocketAddr::is_ipv6);
        Ok(all.into_iter())
    }
}

/// The first of `all` that this host has, or else the first, whose error will say why not.
pub fn to_listen_on(all: impl Iterator<Item = SocketAddr>) -> Option<SocketAddr> {
    all.min_by_key(|&(mut address)| {
        address.set_port(0);
        UdpSocket::bind(address).is_err_and(|error| error.kind() != ErrorKind::AddrInUse)
    })
}

pub(crate) fn note_if_own_name(listening: IpAddr, notices: &Notices) {
    if listening == OWN_NAME {
        notices.add(format!(
            "no other host can connect to {OWN_NAME}, the loopback address that /etc/hosts gives \
             this host's name; listen on 0.0.0.0, or on the address that others dial"
        ));
    }
}
