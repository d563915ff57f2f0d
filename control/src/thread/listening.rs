//! What the control socket needs on the port that a node listens on.
//!
//! A caller behind NAT or a firewall hears only what comes from the address that it dialled. And the kernel
//! asks any one socket of a shared port whether to merge datagrams, so this one must agree for the workers.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};

use super::sockets::{canonical, socket_address};

/// Each heartbeat renews an entry, so all are dropped at so many.
const MOST_CALLERS: usize = 1 << 16;

pub struct Listening {
    buffer: Box<[u8]>,
    /// What is left of the last arrival, and the length of each datagram in it.
    unread: Range<usize>,
    segment: usize,
    /// Where that came from, and where it went.
    last: Option<(SocketAddr, IpAddr)>,
    dialled: HashMap<SocketAddr, IpAddr>,
}

impl Listening {
    pub fn new(socket: &UdpSocket) -> io::Result<Self> {
        match socket.local_addr()? {
            SocketAddr::V4(_) => setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?,
            SocketAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        }
        // A kernel that lacks it merges nothing.
        let _ = setsockopt(socket, sockopt::UdpGroSegment, &true);
        let buffer = vec![0; 1 << 16].into();
        Ok(Self { buffer, unread: 0..0, segment: 0, last: None, dialled: HashMap::new() })
    }

    /// As `recv_from`.
    pub fn receive(
        &mut self,
        socket: &UdpSocket,
        to: &mut [u8],
    ) -> io::Result<(usize, SocketAddr)> {
        if self.unread.is_empty() {
            self.fetch(socket)?;
        }
        let (start, len) = (self.unread.start, self.segment.min(self.unread.len()));
        self.unread.start += len;
        let kept = len.min(to.len());
        to[..kept].copy_from_slice(&self.buffer[start..][..kept]);
        Ok((kept, self.last.ok_or(io::ErrorKind::InvalidData)?.0))
    }

    fn fetch(&mut self, socket: &UdpSocket) -> io::Result<()> {
        let parts = &mut [IoSliceMut::new(&mut self.buffer)];
        let mut control = nix::cmsg_space!(libc::in6_pktinfo, libc::c_int);
        let arrival = recvmsg::<SockaddrStorage>(
            socket.as_raw_fd(),
            parts,
            Some(&mut control),
            MsgFlags::empty(),
        )?;
        (self.unread, self.segment) = (0..arrival.bytes, arrival.bytes);
        let mut local = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        for item in arrival.cmsgs().into_iter().flatten() {
            match item {
                ControlMessageOwned::UdpGroSegments(size @ 1..) => self.segment = size as usize,
                ControlMessageOwned::Ipv4PacketInfo(it) => {
                    local = it.ipi_spec_dst.s_addr.to_ne_bytes().into()
                }
                ControlMessageOwned::Ipv6PacketInfo(it) => {
                    local = Ipv6Addr::from(it.ipi6_addr.s6_addr).to_canonical()
                }
                _ => {}
            }
        }
        self.last =
            arrival.address.and_then(socket_address).map(|source| (canonical(source), local));
        Ok(())
    }

    /// The address of this host that `caller` has dialled.
    pub fn dialled_by(&self, caller: SocketAddr) -> Option<IpAddr> {
        let last = self.last.filter(|(source, _)| *source == caller).map(|(_, local)| local);
        last.or_else(|| self.dialled.get(&caller).copied()).filter(|ip| !ip.is_unspecified())
    }

    /// The last datagram has proven to be from a peer.
    pub fn remember(&mut self) {
        if self.dialled.len() == MOST_CALLERS {
            self.dialled.clear();
        }
        self.dialled.extend(self.last);
    }

    /// Says whether it was sent from the address that `to` has dialled.
    pub fn answer(&self, socket: &UdpSocket, to: SocketAddr, datagram: &[u8]) -> bool {
        let send = |source: ControlMessage<'_>| {
            let (parts, to) = ([IoSlice::new(datagram)], SockaddrStorage::from(to));
            sendmsg(socket.as_raw_fd(), &parts, &[source], MsgFlags::empty(), Some(&to)).is_ok()
        };
        match self.dialled_by(to) {
            Some(IpAddr::V4(ip)) => {
                let ip = libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
                let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: ip, ipi_addr: ip };
                send(ControlMessage::Ipv4PacketInfo(&info))
            }
            Some(IpAddr::V6(ip)) => {
                let ipi6_addr = libc::in6_addr { s6_addr: ip.octets() };
                send(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                    ipi6_addr,
                    ipi6_ifindex: 0,
                }))
            }
            None => false,
        }
    }
}
