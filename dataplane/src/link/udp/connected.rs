//! A second socket, connected to the destination that a port sends to most.
//!
//! The kernel looks up a route for each datagram of an unconnected socket, which is 8% of a trip
//! over loopback. The port's own socket cannot be connected, since it would then hear one peer
//! only. This one has the same port number, so its datagrams are the same on the wire, but it is
//! bound to the broadcast address, so nothing that is sent to the port arrives here.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::{Domain, Socket, Type};

use super::Options;
use super::socket::{configure, probe_route};

/// Datagrams in a row that make a destination worth the few system calls. It doubles with each try,
/// so that traffic which keeps moving soon stops paying for them.
const FIRST_STREAK: u64 = 256;

pub struct ConnectedSocket {
    pub socket: Arc<Socket>,
    options: Options,
    /// The source address that it must have: the port's, or that of its first route, which it keeps.
    source: Option<IpAddr>,
    peer: Option<SocketAddr>,
    /// The latest other destination, and how many datagrams in a row have gone there.
    candidate: Option<SocketAddr>,
    streak: u64,
    needed: u64,
}

impl ConnectedSocket {
    pub fn open(port: &Socket, address: SocketAddr, options: &Options) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        configure(&socket, false, &Options { receive_buffer: 0, ..options.clone() })?;
        socket.set_reuse_port(port.reuse_port()?)?;
        // Only for the moment, or another program could bind the port too.
        let share = |shared| port.set_reuse_address(shared).and(socket.set_reuse_address(shared));
        let broadcast = SocketAddr::from((Ipv4Addr::BROADCAST, address.port()));
        let bound = share(true).and_then(|()| socket.bind(&broadcast.into()));
        share(false).and(bound)?;
        Ok(Self {
            socket: socket.into(),
            options: options.clone(),
            source: Some(address.ip()).filter(|ip| !ip.is_unspecified()),
            peer: None,
            candidate: None,
            streak: 0,
            needed: FIRST_STREAK,
        })
    }

    /// The socket, if it is connected to `destination`.
    #[inline]
    fn to(&self, destination: &SocketAddr) -> Option<&Socket> {
        (self.peer.as_ref() == Some(destination)).then_some(&*self.socket)
    }

    /// The same for a burst that is about to leave, which counts as one datagram.
    pub fn for_burst(&mut self, destination: &SocketAddr) -> Option<&Socket> {
        match self.to(destination) {
            Some(_) => self.streak = 0,
            None => self.count(destination),
        }
        self.to(destination)
    }

    /// Sends on this socket, if it is connected to `destination`.
    #[inline]
    pub fn send(
        &mut self,
        destination: &SocketAddr,
        datagram: &[u8],
    ) -> Option<Result<usize, Errno>> {
        let sent = rustix::net::send(self.to(destination)?, datagram, SendFlags::empty());
        self.streak = 0;
        Some(sent)
    }

    /// Notes a lone datagram that has gone to `destination` on the port's own socket.
    #[inline]
    pub fn count(&mut self, destination: &SocketAddr) {
        if self.candidate.as_ref() != Some(destination) {
            (self.candidate, self.streak) = (Some(*destination), 0);
        }
        self.streak += 1;
        if self.streak == self.needed {
            self.needed *= 2;
            // Without it the port works all the same.
            _ = self.connect(*destination);
        }
    }

    #[cold]
    fn connect(&mut self, destination: SocketAddr) -> io::Result<()> {
        let probe = probe_route(destination, &self.options)?;
        let source = probe.local_addr()?.as_socket_ipv4().map(|local| IpAddr::V4(*local.ip()));
        if source.is_some() && self.source.is_none_or(|needed| Some(needed) == source) {
            self.peer = None;
            self.socket.connect(&destination.into())?;
            (self.peer, self.source) = (Some(destination), source);
        }
        Ok(())
    }

    /// After a failed send: its route or its address may be gone.
    pub fn forget_peer(&mut self) {
        self.peer = None;
    }
}
