//! One worker's queue, and all that takes privileges there. It lives in that worker's process, or in the helper.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem, XdpOptionsFlags, XdpUmemReg,
    XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use socket2::{Protocol, SockRef};
use spinwire_dataplane::base::SharedRegion;
use spinwire_dataplane::link::xdp::{Layout, frame};
use zerocopy::{FromZeros, IntoBytes};

use super::attachment::{Attachment, QUEUES};
use super::netlink::{Link, Netlink};
use super::program::{Claim, Claims, PORTS};
use super::{Refusal, groups, steering, sys};
use crate::fork::ClosedOnFork;
use crate::ports::interfaces;
use crate::settings::XdpMode;

/// The kernel frees a queue a little after its socket is closed.
const QUEUE_PATIENCE: Duration = Duration::from_secs(1);

/// What a worker has been given.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Terms {
    pub queue: u32,
    pub queues: u32,
    pub frame: u32,
    pub is_zero_copy: bool,
    pub busy_polls: bool,
}

impl Terms {
    pub fn layout(self) -> Layout {
        Layout { frame: self.frame, is_zero_copy: self.is_zero_copy, busy_polls: self.busy_polls }
    }
}

/// Which of a socket's datagrams are wanted: those to this address, and on a shared port to this worker.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Wanted {
    pub ip: IpAddr,
    pub steering: u8,
    pub timestamps: bool,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub struct Claimed {
    pub port: u8,
    /// Why the adapter does not send the port's packets to the queue.
    pub unsteered: Option<String>,
}

struct Held {
    _closed_on_fork: ClosedOnFork,
    /// Nobody else can have the port while it is redirected.
    udp: OwnedFd,
    to: SocketAddr,
    steering: u8,
    is_redirected: bool,
}

pub struct Lease {
    _closed_on_fork: ClosedOnFork,
    /// The interface that was named, and the one that has the queue, which for a VLAN is its parent.
    device: Link,
    carrier: Link,
    terms: Terms,
    has_timestamps: bool,
    ports: [Option<Held>; PORTS],
    socket: OwnedFd,
    attachment: Arc<Attachment>,
}

fn xdp_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// A socket with its frames, and with every ring but one to receive on.
fn first_socket(layout: Layout) -> Result<(OwnedFd, OwnedFd), Refusal> {
    let socket = xdp_socket().map_err(Refusal::failed("open an AF_XDP socket"))?;
    let (frames, memory) = SharedRegion::create("spinwire-frames", Layout::BYTES, false)
        .map_err(|it| Refusal::Other(it.to_string()))?;
    let (addr, len, flags) =
        (frames.as_ptr().addr() as u64, Layout::BYTES as u64, XdpUmemRegFlags::empty());
    let registered = sockopt::set_xdp_umem_reg(
        &socket,
        XdpUmemReg { addr, len, chunk_size: layout.frame, headroom: 0, flags, tx_metadata_len: 0 },
    );
    if registered == Err(Errno::NOBUFS) {
        return Err(Refusal::Other(format!(
            "each queue takes {} MiB of locked memory, which is over the limit; raise it with `ulimit -l unlimited`, or \
             with LimitMEMLOCK= in a systemd unit",
            Layout::BYTES >> 20
        )));
    }
    registered
        .and_then(|()| sockopt::set_xdp_umem_fill_ring_size(&socket, layout.fill_ring()))
        .and_then(|()| sockopt::set_xdp_umem_completion_ring_size(&socket, layout.transmit_ring()))
        .and_then(|()| sockopt::set_xdp_tx_ring_size(&socket, layout.transmit_ring()))
        .map_err(|error| Refusal::failed("set up an AF_XDP socket")(error.into()))?;
    Ok((socket, memory))
}

/// Binds the first queue that is free, with zero copy where the driver has it.
fn bind_any(
    socket: &OwnedFd,
    carrier: &Link,
    queues: u32,
    is_generic: bool,
) -> Result<u32, Refusal> {
    let copy = if is_generic { SocketAddrXdpFlags::XDP_COPY } else { SocketAddrXdpFlags::empty() };
    let (flags, start) = (SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP | copy, Instant::now());
    while start.elapsed() < QUEUE_PATIENCE {
        for queue in 0..queues {
            match net::bind(socket, &SocketAddrXdp::new(flags, carrier.index, queue)) {
                Ok(()) => return Ok(queue),
                Err(Errno::BUSY) => {}
                Err(error) => return Err(Refusal::failed("bind an AF_XDP socket")(error.into())),
            }
        }
        std::thread::sleep(QUEUE_PATIENCE / 100);
    }
    let (name, more) = (&carrier.name, queues + 1);
    Err(Refusal::Other(format!(
        "each worker needs a queue of {name}, and all {queues} are taken; add one with `ethtool -L {name} combined {more}` \
         (on veth, `rx {more} tx {more}`), or use fewer workers"
    )))
}

impl Lease {
    /// Also gives the worker its socket and the memory of its frames.
    pub fn open(name: &str, mode: Option<XdpMode>) -> Result<(Self, Terms, [OwnedFd; 2]), Refusal> {
        let look = || {
            let netlink = Netlink::open()?;
            let device = netlink.link_named(name)?;
            Ok((netlink.link(device.vlan.map_or(device.index, |it| it.1))?, device, netlink))
        };
        let (carrier, device, netlink) =
            look().map_err(Refusal::failed("look at the interface"))?;
        if device.mac.is_none() {
            return Err(Refusal::Other(format!(
                "{name} is not Ethernet; name another device, or use the udp link"
            )));
        }
        let (layout, queues) =
            (Layout::for_mtu(device.mtu), steering::queues(&carrier).min(QUEUES));
        let (socket, memory) = first_socket(layout)?;
        let attachment = Attachment::join(&netlink, &carrier, mode)?;
        let is_generic = netlink.link(carrier.index).is_ok_and(|it| it.is_generic);
        let queue = bind_any(&socket, &carrier, queues, is_generic)?;
        let is_zero_copy = sockopt::xdp_options(&socket)
            .is_ok_and(|it| it.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY));
        // Without deferred interrupts, the driver would take them all the same.
        let deferred = std::fs::read_to_string(format!(
            "/sys/class/net/{}/napi_defer_hard_irqs",
            carrier.name
        ));
        let busy_polls = is_zero_copy
            && deferred.is_ok_and(|it| it.trim() != "0")
            && sys::prefer_busy_polling(&socket).is_ok();
        let terms = Terms { queue, queues, frame: layout.frame, is_zero_copy, busy_polls };
        (0..PORTS).for_each(|port| steering::clear(&carrier, queue, port));
        let theirs = socket.try_clone().map_err(Refusal::failed("share an AF_XDP socket"))?;
        let _closed_on_fork = ClosedOnFork::new([socket.as_fd()].into_iter());
        let lease = Self {
            _closed_on_fork,
            device,
            carrier,
            terms,
            has_timestamps: false,
            ports: Default::default(),
            socket,
            attachment,
        };
        lease.publish().map_err(Refusal::failed("write a BPF map"))?;
        Ok((lease, terms, [theirs, memory]))
    }

    fn publish(&self) -> io::Result<()> {
        let mut claims = Claims::new_zeroed();
        claims.longest = (frame::UDP + self.terms.layout().longest()) as u64;
        claims.timestamps = self.has_timestamps.into();
        for (claim, held) in claims.ports.iter_mut().zip(&self.ports) {
            if let Some(held) = held.as_ref().filter(|it| it.is_redirected) {
                *claim = Claim::new(held.to, self.device.vlan.map(|it| it.0), held.steering);
            }
        }
        self.attachment.claims.set(self.terms.queue, claims.as_bytes())
    }

    fn index(&self, port: usize) -> u32 {
        self.terms.queue * PORTS as u32 + port as u32
    }

    /// Where the wanted datagrams go, if the kernel would give them to this very socket.
    fn check(&self, udp: SockRef, wanted: Wanted) -> io::Result<Option<SocketAddr>> {
        let Some(bound) = udp.local_addr()?.as_socket() else { return Ok(None) };
        let covers = match bound.ip().to_canonical() {
            ip if !ip.is_unspecified() => ip == wanted.ip,
            ip => ip.is_ipv4() == wanted.ip.is_ipv4() || ip.is_ipv6() && !udp.only_v6()?,
        };
        let is_here = wanted.ip.is_multicast()
            || interfaces::owner(wanted.ip).is_some_and(|it| it == self.device.name);
        let is_theirs = udp.protocol()? == Some(Protocol::UDP)
            && bound.port() != 0
            && udp.peer_addr().is_err()
            && udp.device()?.is_none_or(|it| it == self.device.name.as_bytes())
            && sys::namespace(udp.as_fd())? == sys::namespace(self.socket.as_fd())?;
        Ok((covers && is_here && is_theirs).then(|| SocketAddr::new(wanted.ip, bound.port())))
    }

    /// Has a socket's datagrams go to a new AF_XDP socket. Nothing if the queue has all the ports that it can.
    pub fn claim(
        &mut self,
        udp: OwnedFd,
        wanted: Wanted,
    ) -> Result<Option<(Claimed, OwnedFd)>, Refusal> {
        let to = self.check(SockRef::from(&udp), wanted).ok().flatten().ok_or_else(|| {
            Refusal::Other(format!(
                "the socket does not receive for {} on {}; give it an address of that device",
                wanted.ip, self.device.name
            ))
        })?;
        let Some(port) = self.ports.iter().position(Option::is_none) else { return Ok(None) };
        let Terms { queue, queues, .. } = self.terms;
        let open = || {
            let socket = xdp_socket()?;
            sockopt::set_xdp_rx_ring_size(&socket, self.terms.layout().receive_ring())?;
            let addr =
                SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, self.carrier.index, queue);
            net::bind(
                &socket,
                &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: self.socket.as_fd() },
            )?;
            self.terms.busy_polls.then(|| sys::prefer_busy_polling(&socket)).transpose()?;
            self.attachment.sockets.set(self.index(port), socket.as_raw_fd().as_bytes())?;
            Ok(socket)
        };
        let socket = open().map_err(Refusal::failed("open a port's AF_XDP socket"))?;
        self.has_timestamps |= wanted.timestamps;
        let is_redirected = !to.ip().is_multicast();
        let _closed_on_fork = ClosedOnFork::new([udp.as_fd()].into_iter());
        self.ports[port] =
            Some(Held { _closed_on_fork, udp, to, steering: wanted.steering, is_redirected });
        self.publish().map_err(Refusal::failed("write a BPF map"))?;
        self.review();
        let steered = match wanted.steering {
            _ if queues == 1 => Ok(()),
            0 | 1 => steering::steer(&self.carrier, to, queue, port),
            _ => Err(io::Error::other("another worker listens on the same port")),
        };
        Ok(Some((
            Claimed { port: port as u8, unsteered: steered.err().map(|it| it.to_string()) },
            socket,
        )))
    }

    pub fn release(&mut self, port: usize) {
        if let Some(_held) = self.ports.get_mut(port).and_then(Option::take) {
            self.attachment.sockets.remove(self.index(port));
            let _ = self.publish();
            steering::clear(&self.carrier, self.terms.queue, port);
        }
    }

    /// A packet that is redirected reaches no other socket, so a group is taken only while it has no other member here.
    pub fn review(&mut self) {
        let mut has_changed = false;
        for held in self.ports.iter_mut().flatten().filter(|it| it.to.ip().is_multicast()) {
            let is_alone =
                groups::is_only_member(SockRef::from(&held.udp), held.to.ip(), self.device.index);
            has_changed |= std::mem::replace(&mut held.is_redirected, is_alone) != is_alone;
        }
        let _ = has_changed.then(|| self.publish());
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        (0..PORTS).for_each(|port| self.release(port));
    }
}
