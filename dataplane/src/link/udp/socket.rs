//! Setting a socket up, and what the control thread keeps of it.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use super::connected::ConnectedSocket;
use super::{Receiver, Transmitter, errors, sys};
use crate::base::{Counters, MAX_PACKET, MemoryOptions};
use crate::link::{self, Capabilities, LinkKind, Port};

/// What the kernel charges a receive buffer for a full packet, at worst: the next power of two
/// above the packet and its headers, and the bookkeeping.
const PACKET_CHARGE: usize = 2 * MAX_PACKET + 512;
const UDP_HEADER: usize = 8;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;

#[derive(Clone, Debug)]
pub struct Options {
    /// The only network interface to use.
    pub interface: Option<String>,
    /// The whole byte: the DSCP value times four.
    pub traffic_class: u8,
    /// Bytes to ask for. The kernel grants at most `net.core.rmem_max`.
    pub receive_buffer: usize,
    /// Bytes to ask for. The kernel grants at most `net.core.wmem_max`.
    pub send_buffer: usize,
    /// Whether to use segmentation and receive offload where the kernel has them.
    pub offload: bool,
    /// Whether to keep a connected socket for the busiest destination. The port number is then ours alone.
    pub connect_busiest: bool,
    /// Whether the kernel notes when each datagram arrives.
    pub timestamps: bool,
    pub memory: MemoryOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            interface: None,
            traffic_class: 0,
            receive_buffer: 4 << 20,
            send_buffer: 4 << 20,
            offload: true,
            connect_busiest: false,
            timestamps: false,
            memory: MemoryOptions::default(),
        }
    }
}

/// The control thread's view of a port. Its descriptor is readable while a datagram waits.
pub struct Handle {
    socket: Arc<Socket>,
    connected: Option<Arc<Socket>>,
    pub local_address: SocketAddr,
    /// Bytes granted, in the terms of [`Options::receive_buffer`].
    pub receive_buffer: usize,
    /// Bytes granted, in the terms of [`Options::send_buffer`].
    pub send_buffer: usize,
}

impl Handle {
    /// All that hold the port's number.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(&self.socket).chain(&self.connected).map(|socket| socket.as_fd())
    }

    /// A second transmitter on the port's socket.
    pub fn transmitter(&self) -> link::Transmitter {
        second_transmitter(&self.socket)
    }

    /// Has drops in the queueing discipline counted again, if an error has stopped that.
    pub fn tidy(&self) {
        errors::report(&self.socket, true);
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// For another thread than the one that has the socket's port.
pub fn second_transmitter(socket: &Arc<Socket>) -> link::Transmitter {
    link::Transmitter::Udp(Transmitter::new(socket.clone(), None, false, Counters::default()))
}

/// Makes a port of a bound socket. One bound to `[::]` also reaches IPv4 destinations.
pub fn open(
    socket: UdpSocket,
    options: &Options,
    counters: Counters,
) -> io::Result<(Port, Handle)> {
    let local_address = socket.local_addr()?;
    let socket = Arc::new(Socket::from(socket));
    configure(&socket, local_address.is_ipv6(), options)?;
    // The kernel doubles what it grants, to pay for its bookkeeping.
    let chargeable = socket.recv_buffer_size()?;
    let send_buffer = socket.send_buffer_size()? / 2;
    let capabilities = capabilities(chargeable, options);

    let connected = options
        .connect_busiest
        .then(|| ConnectedSocket::open(&socket, local_address, options).ok())
        .flatten();
    let second = connected.as_ref().map(|it| it.socket.clone());
    let transmitter =
        Transmitter::new(socket.clone(), connected, options.offload, counters.clone());
    let receiver = Receiver::new(socket.clone(), options, capabilities.capacity, counters)?;
    let port = Port {
        transmitter: link::Transmitter::Udp(transmitter),
        receiver: link::Receiver::Udp(receiver),
        capabilities,
    };
    Ok((
        port,
        Handle {
            socket,
            connected: second,
            local_address,
            receive_buffer: chargeable / 2,
            send_buffer,
        },
    ))
}

fn capabilities(chargeable: usize, options: &Options) -> Capabilities {
    Capabilities {
        kind: LinkKind::Udp,
        // It refunds datagrams that have been read only once they add up to a quarter of the buffer.
        capacity: (chargeable / 4 * 3 / PACKET_CHARGE).max(1),
        polls_by_system_call: true,
        reads_remote_memory: false,
        has_timestamps: options.timestamps,
    }
}

/// Sets up a bound socket that the caller reads, and that any number of [`transmitter`]s send from.
pub fn share(socket: &Socket, options: &Options) -> io::Result<Capabilities> {
    configure(socket, socket.local_addr()?.is_ipv6(), options)?;
    errors::mute(socket);
    socket.recv_buffer_size().map(|chargeable| capabilities(chargeable, options))
}

pub fn transmitter(socket: Arc<Socket>, counters: Counters) -> link::Transmitter {
    link::Transmitter::Udp(Transmitter::new(socket, None, true, counters))
}

pub(super) fn configure(socket: &Socket, ipv6: bool, options: &Options) -> io::Result<()> {
    const MOST: usize = i32::MAX as usize;
    socket.set_nonblocking(true)?;
    socket.set_cloexec(true)?;
    bind_interface(socket, options)?;
    socket.set_recv_buffer_size(options.receive_buffer.min(MOST))?;
    socket.set_send_buffer_size(options.send_buffer.min(MOST))?;
    errors::report(socket, true);
    if options.timestamps {
        // SO_TIMESTAMPNS would give the time of the read for a datagram that came before it took effect.
        let flags = libc::SOF_TIMESTAMPING_RX_SOFTWARE | libc::SOF_TIMESTAMPING_SOFTWARE;
        sys::set_option(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags as i32)?;
    }
    // An IPv6 socket obeys the IPv4 options when it sends to an IPv4 address.
    socket.set_tos_v4(options.traffic_class.into())?;
    // Nothing is fragmented, and the path's MTU is found by probes: the kernel would keep a low one for minutes.
    sys::set_option(socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    if ipv6 {
        socket.set_tclass_v6(options.traffic_class.into())?;
        sys::set_option(
            socket,
            libc::SOL_IPV6,
            libc::IPV6_MTU_DISCOVER,
            libc::IPV6_PMTUDISC_PROBE,
        )?;
    }
    Ok(())
}

fn bind_interface(socket: &Socket, options: &Options) -> io::Result<()> {
    let Some(name) = &options.interface else { return Ok(()) };
    socket.bind_device(Some(name.as_bytes())).map_err(|error| {
        let text = format!("cannot use network interface {name:?}: {error}; `ip link` lists them");
        io::Error::new(error.kind(), text)
    })
}

/// A socket that has looked up the route to `to`.
pub(super) fn probe_route(to: SocketAddr, options: &Options) -> io::Result<Socket> {
    let probe = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    bind_interface(&probe, options)?;
    probe.connect(&to.into())?;
    Ok(probe)
}

/// The largest datagram that the route to `to` takes in one piece. Nothing is sent.
pub fn largest_datagram(to: SocketAddr, options: &Options) -> io::Result<usize> {
    let probe = probe_route(to, options)?;
    let mtu = match to {
        SocketAddr::V4(_) => rustix::net::sockopt::ip_mtu(&probe)?,
        SocketAddr::V6(_) => rustix::net::sockopt::ipv6_mtu(&probe)?,
    };
    Ok(datagram_within(mtu as usize, to))
}

/// The largest datagram to `to` that fits in an IP packet of `mtu` bytes.
pub fn datagram_within(mtu: usize, to: SocketAddr) -> usize {
    let ip_header = if to.ip().to_canonical().is_ipv4() { IPV4_HEADER } else { IPV6_HEADER };
    mtu.saturating_sub(ip_header + UDP_HEADER).min(MAX_PACKET)
}
