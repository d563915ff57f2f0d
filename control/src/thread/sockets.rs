//! The node's control sockets: UDP, and a Unix one for nodes on the same host.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use socket2::SockRef;

use super::listening::Listening;
use super::sys;
use crate::address::NodeId;
use crate::fork::ClosedOnFork;
use crate::ports::{SharedPort, interfaces};
use crate::protocol::{Delivery, Enclosure, File, Path};

/// A doorbell and a segment.
const MOST_FILES: usize = 2;
const RECEIVE_BUFFER: usize = 4 << 20;
/// A socket that hears ICMP errors fails its next call with each, whatever that call is about.
const TRIES: usize = 3;

pub struct Sockets {
    _closed_on_fork: ClosedOnFork,
    /// One, or two for a node that is bound to the address of one of its rails.
    pub udp: Vec<UdpSocket>,
    pub local: Option<LocalSocket>,
    /// The source of the last datagram, and which of the sockets it came to.
    last_arrival: Option<(SocketAddr, usize)>,
    pub(super) listening: Option<Listening>,
    pub(super) shared: Weak<SharedPort>,
}

impl Sockets {
    pub fn new(
        udp: Vec<UdpSocket>,
        local: Option<LocalSocket>,
        traffic_class: u8,
        hears_icmp: bool,
    ) -> io::Result<Self> {
        for socket in &udp {
            let options = SockRef::from(socket);
            options.set_nonblocking(true)?;
            options.set_recv_buffer_size(RECEIVE_BUFFER)?;
            options.set_tos_v4(traffic_class.into())?;
            if socket.local_addr()?.is_ipv6() {
                options.set_tclass_v6(traffic_class.into())?;
            }
        }
        let named = udp.iter().map(AsFd::as_fd).chain(local.as_ref().map(AsFd::as_fd));
        let sockets = Self {
            _closed_on_fork: ClosedOnFork::new(named),
            udp,
            local,
            last_arrival: None,
            listening: None,
            shared: Weak::new(),
        };
        if hears_icmp {
            sockets.hear_icmp()?;
        }
        Ok(sockets)
    }

    /// For a node whose workers share the port of its first socket.
    pub fn listening(self, shared: &Arc<SharedPort>) -> io::Result<Self> {
        let listening = Some(Listening::new(&self.udp[0])?);
        Ok(Self { listening, shared: Arc::downgrade(shared), ..self })
    }

    pub fn hear_icmp(&self) -> io::Result<()> {
        for socket in &self.udp {
            setsockopt(socket, sockopt::Ipv4RecvErr, &true)?;
            if socket.local_addr()?.is_ipv6() {
                setsockopt(socket, sockopt::Ipv6RecvErr, &true)?;
            }
        }
        Ok(())
    }

    pub fn send(&mut self, path: Path, datagram: &[u8], files: &[File]) -> Delivery {
        match (path, &mut self.local) {
            // An address has no room for a scope, and a link-local peer may be behind any interface.
            (Path::Ip(SocketAddr::V6(mut to)), _)
                if to.ip().is_unicast_link_local() && to.scope_id() == 0 =>
            {
                for scope in interfaces::link_local_scopes() {
                    to.set_scope_id(scope);
                    self.send_udp(to.into(), datagram);
                }
                Delivery::Sent
            }
            (Path::Ip(to), _) => self.send_udp(to, datagram),
            (Path::Local(node), Some(local)) => local.send(node, datagram, files),
            (Path::Local(_), None) => Delivery::Absent,
        }
    }

    /// An answer leaves by the socket that was asked. All else leaves by each, as the peer answers
    /// to the source, and either address may be out of its reach.
    fn send_udp(&self, to: SocketAddr, datagram: &[u8]) -> Delivery {
        if let ([socket], Some(listening)) = (&self.udp[..], &self.listening)
            && listening.answer(socket, to, datagram)
        {
            return Delivery::Sent;
        }
        let sockets = match self.last_arrival {
            Some((source, socket)) if source == to => &self.udp[socket..=socket],
            _ => &self.udp,
        };
        let send =
            |socket| past_icmp(|| Ok(net::sendto(socket, datagram, SendFlags::empty(), &to)?));
        match sockets.iter().map(send).reduce(Result::or) {
            Some(Err(error)) => Delivery::Failed(Errno::from_io_error(&error).unwrap_or(Errno::IO)),
            _ => Delivery::Sent,
        }
    }

    pub fn receive_udp(&mut self, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
        // In turn, so that a flood on one does not shut the other out.
        let next = self.last_arrival.map_or(0, |(_, socket)| socket + 1);
        let mut turns = (next..next + self.udp.len()).map(|turn| turn % self.udp.len());
        let (socket, (len, source)) = turns.find_map(|socket| {
            let receive = || match &mut self.listening {
                Some(listening) if socket == 0 => listening.receive(&self.udp[0], buffer),
                _ => self.udp[socket].recv_from(buffer),
            };
            Some((socket, past_icmp(receive).ok()?))
        })?;
        self.last_arrival = Some((canonical(source), socket));
        Some((len, canonical(source)))
    }

    /// Takes the next ICMP error, with the start of the datagram that drew it.
    pub fn receive_icmp(&self, buffer: &mut [u8]) -> Option<Icmp> {
        let mut read = |socket: &UdpSocket| {
            let parts = &mut [IoSliceMut::new(buffer)];
            // A worker's socket that has timestamps puts those first.
            let mut control =
                nix::cmsg_space!([libc::timespec; 3], libc::sock_extended_err, libc::sockaddr_in6);
            let (socket, flags) = (socket.as_raw_fd(), MsgFlags::MSG_ERRQUEUE);
            let error =
                recvmsg::<SockaddrStorage>(socket, parts, Some(&mut control), flags).ok()?;
            let is_closed_port = error.cmsgs().into_iter().flatten().any(|item| {
                matches!(item, Ipv4RecvErr(it, _) | Ipv6RecvErr(it, _)
                    if it.ee_errno == libc::ECONNREFUSED as u32)
            });
            let to = error.address.filter(|_| is_closed_port).and_then(socket_address);
            Some(to.map_or(Icmp::Other, |to| Icmp::PortUnreachable(canonical(to), error.bytes)))
        };
        self.udp.iter().find_map(&mut read).or_else(|| self.shared.upgrade()?.take_error(read))
    }
}

pub enum Icmp {
    /// Where the datagram went, and how much of it came back.
    PortUnreachable(SocketAddr, usize),
    Other,
}

pub fn socket_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&it| SocketAddr::from(it));
    v4.or(address.as_sockaddr_in6().map(|&it| it.into()))
}

pub fn past_icmp<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 1..TRIES {
        match call() {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
    call()
}

/// An IPv4 address in its own form, however the socket showed it.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

pub struct LocalSocket {
    receiver: OwnedFd,
    /// Datagrams are charged to their sender until they are read, so a stopped peer can use up its
    /// buffer. This one has no name, and can be replaced when that happens.
    sender: OwnedFd,
    /// Only ever connected, to see whether a name exists.
    prober: OwnedFd,
}

impl LocalSocket {
    pub fn name(node: NodeId) -> String {
        format!("spinwire/{node}")
    }

    pub fn bind(node: NodeId) -> io::Result<Self> {
        let receiver = unix_socket()?;
        net::sockopt::set_socket_passcred(&receiver, true)?;
        net::bind(&receiver, &address_of(node))?;
        Ok(Self { receiver, sender: unix_socket()?, prober: unix_socket()? })
    }

    fn send(&mut self, node: NodeId, datagram: &[u8], files: &[File]) -> Delivery {
        let mut outcome = self.try_send(node, datagram, files);
        if outcome == Err(Errno::AGAIN)
            && self.is_sender_clogged()
            && let Ok(fresh) = unix_socket()
        {
            self.sender = fresh;
            outcome = self.try_send(node, datagram, files);
        }
        match outcome {
            Ok(_) => Delivery::Sent,
            Err(Errno::CONNREFUSED) => Delivery::Absent,
            Err(error) => Delivery::Failed(error),
        }
    }

    /// A full queue at the peer gives the same error, and a new socket does not help with that.
    fn is_sender_clogged(&self) -> bool {
        let writable = &mut [PollFd::new(&self.sender, PollFlags::OUT)];
        poll(writable, Some(&Timespec::default())) == Ok(0)
    }

    fn try_send(&self, node: NodeId, datagram: &[u8], files: &[File]) -> Result<usize, Errno> {
        let descriptors: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let (to, parts) = (address_of(node), [IoSlice::new(datagram)]);
        net::sendmsg_addr(&self.sender, &to, &parts, &mut control, SendFlags::NOSIGNAL)
    }

    pub fn is_present(&self, node: NodeId) -> bool {
        net::connect(&self.prober, &address_of(node)) != Err(Errno::CONNREFUSED)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Option<(usize, Enclosure)> {
        sys::receive_with_enclosure(self.receiver.as_fd(), buffer)
    }
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

fn unix_socket() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

/// In the abstract namespace, so that a crash leaves nothing behind.
fn address_of(node: NodeId) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(LocalSocket::name(node).as_bytes()).expect("a short name")
}
