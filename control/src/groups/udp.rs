//! Feeds over UDP: by IP multicast, or by unicast where there is none.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{SockFilter, SockRef, Socket};
use spinwire_dataplane::base::{MAX_PACKET, Nanos, Pool};
use spinwire_dataplane::link::group::{Direct, Feed, Listener, Membership, Reach, Role};
use spinwire_dataplane::link::{Destination, Transmitter, udp};
use spinwire_dataplane::wire::group::Header;

use super::lookup::Lookup;
use super::rails::{Rail, cannot_join, unspecified};
use super::shared::{Share, SharedSockets};
use crate::Error;
use crate::names::{self, HostPort};
use crate::ports::Context;
use crate::ports::udp::{bind, bind_exactly};
use crate::ports::xdp::{self, Bypass, Place};
use crate::settings::Values;
use crate::thread::listening::Listening;

const UDP_HEADER: usize = 8;
const ETHERNET_MTU: usize = 1500;

/// `shared` has the sockets to use, and the end's id and feed, unless it gets a socket of its own.
pub fn join(
    group: SocketAddr,
    rail: &Rail,
    role: Role,
    shared: Option<(&Arc<SharedSockets>, (u64, usize))>,
    context: &Context<'_>,
) -> Result<Feed, Error> {
    let (values, failed) = (context.values, |error| cannot_join(group, &rail.name, error));
    let (source, mtu) = rail.probe(group).map_err(failed)?;
    let options = options(values, role, rail.is_named.then(|| rail.name.clone()));
    let sender = || {
        // A link-local address could not be bound without its scope.
        let ip = if group.is_ipv4() { source } else { unspecified(group) };
        let socket = Socket::from(bind(values, Some(ip))?);
        rail.send_from(&socket, group, values.multicast_ttl.into()).map_err(failed)?;
        Ok(socket)
    };
    let replay_port = (role == Role::Subscriber).then(|| {
        let (values, ip) =
            (Arc::new(values.clone()), if group.is_ipv4() { source } else { unspecified(group) });
        ReplayPort { values, bound: ip, announced: source }
    });
    let (reach, source) = match role {
        Role::Publisher => (Reach::Group(destination(rail.scoped(group))), Some(source)),
        Role::Subscriber => (Reach::Announced, None),
    };
    let membership = |socket: &Socket| {
        let port = socket.local_addr().map_err(failed)?.as_socket().map_or(0, |it| it.port());
        let announced = source.map(|ip| SocketAddr::new(ip, port));
        let (rail, replay_port) = (Some(rail.clone()), replay_port.clone());
        Ok::<_, Error>(UdpMembership { announced, rail, replay_port, ..Default::default() })
    };
    let share = match (shared, role) {
        (Some((all, end)), Role::Publisher) => all.publish(end, (group, rail), &options, sender)?,
        (Some((all, end)), _) => all.subscribe(end, (group, rail), &options).map_err(failed)?,
        (None, _) => {
            let member =
                || rail.member(group).and_then(|it| rail.join(&it, group.ip()).map(|()| it));
            let socket =
                if role == Role::Publisher { sender()? } else { member().map_err(failed)? };
            let membership = membership(&socket)?;
            let (port, handle) =
                udp::open(socket.into(), &options, context.counters.clone()).map_err(failed)?;
            let (ip, publishes) = (source.unwrap_or(group.ip()), source.is_some());
            let (port, bypass) = xdp::bypass(
                port,
                &handle,
                Place { device: &rail.name, ip, steering: 0, publishes },
                context,
            )?;
            return Ok(Feed::new(
                port,
                mtu,
                reach,
                Arc::new(UdpMembership { bypass, handle: Some(handle), ..membership }),
            ));
        }
    };
    let membership = membership(&share.socket)?;
    Ok(Feed {
        transmitter: udp::transmitter(share.socket.clone(), context.counters.clone()),
        receiver: None,
        capabilities: share.capabilities,
        mtu,
        reach,
        membership: Arc::new(UdpMembership { share: Some(share), ..membership }),
    })
}

/// Also gives the address that was bound.
pub fn listen(address: SocketAddr, context: &Context<'_>) -> Result<(Feed, SocketAddr), Error> {
    names::note_if_own_name(address.ip(), context.notices);
    let socket = match (address.port(), &context.values.port_range) {
        (0, _) => bind(context.values, Some(address.ip()))?,
        (port, Some(range)) if !range.contains(&port) => {
            return Err(Error::OutsidePortRange {
                port,
                first: *range.start(),
                last: *range.end(),
            });
        }
        _ => bind_exactly(address)?,
    };
    let open = || {
        let (bound, callers) = (socket.local_addr()?, Callers::new(socket.try_clone()?)?);
        // Each subscriber says what the route between the two takes.
        let options = udp::Options {
            connect_busiest: true,
            ..options(context.values, Role::Publisher, None)
        };
        let reach = Reach::Callers(Box::new(callers));
        let feed = feed(socket, &options, MAX_PACKET, reach, Default::default(), context)?;
        io::Result::Ok((feed, bound))
    };
    open().map_err(Error::system("set up a UDP port"))
}

pub fn connect(address: SocketAddr, context: &Context<'_>) -> Result<Feed, Error> {
    if address.port() == 0 {
        return Err(Error::BadEndpoint);
    }
    let bound = context.values.bind.filter(|ip| ip.is_ipv4() == address.is_ipv4());
    let socket = bind(context.values, bound.or(Some(unspecified(address))))?;
    let mtu = udp::largest_datagram(address, &udp::Options::default())
        .map_err(|error| Error::NoRoute { address, error })?;
    call(socket, (address, mtu), None, context)
}

pub fn connect_by_name(name: &HostPort, context: &Context<'_>) -> Result<Feed, Error> {
    let Ok((_, port @ 1..)) = name.parts() else { return Err(Error::BadEndpoint) };
    let socket = bind(context.values, context.values.bind)?;
    let lookup = Lookup::new(name.clone(), context.notices.clone());
    // This is never called: the look-up gives each call its address.
    let nowhere = (Ipv6Addr::UNSPECIFIED, port).into();
    let route = |address| udp::largest_datagram(address, &udp::Options::default()).ok();
    let mtu = lookup.addresses().into_iter().filter_map(route).min();
    call(
        socket,
        (nowhere, mtu.unwrap_or(udp::datagram_within(ETHERNET_MTU, nowhere))),
        Some(lookup),
        context,
    )
}

fn call(
    socket: UdpSocket,
    (address, mtu): (SocketAddr, usize),
    lookup: Option<Arc<Lookup>>,
    context: &Context<'_>,
) -> Result<Feed, Error> {
    let (options, reach) =
        (options(context.values, Role::Subscriber, None), Reach::Publisher(destination(address)));
    feed(socket, &options, mtu, reach, UdpMembership { lookup, ..Default::default() }, context)
        .map_err(Error::system("set up a UDP port"))
}

fn destination(address: SocketAddr) -> Destination {
    Destination::Udp(udp::Destination::new(address))
}

fn options(values: &Values, role: Role, interface: Option<String>) -> udp::Options {
    udp::Options {
        interface,
        traffic_class: values.traffic_class.unwrap_or(0),
        receive_buffer: values.socket_buffer,
        send_buffer: values.socket_buffer,
        timestamps: values.timestamps && role == Role::Subscriber,
        memory: values.memory(),
        ..udp::Options::default()
    }
}

fn feed(
    socket: UdpSocket,
    options: &udp::Options,
    mtu: usize,
    reach: Reach,
    membership: UdpMembership,
    context: &Context<'_>,
) -> io::Result<Feed> {
    let (port, handle) = udp::open(socket, options, context.counters.clone())?;
    Ok(Feed::new(port, mtu, reach, Arc::new(UdpMembership { handle: Some(handle), ..membership })))
}

struct Callers(UdpSocket, Option<Listening>);

impl Callers {
    fn new(socket: UdpSocket) -> io::Result<Self> {
        let has_many_addresses = socket.local_addr()?.ip().is_unspecified();
        let listening = has_many_addresses.then(|| Listening::new(&socket)).transpose()?;
        Ok(Self(socket, listening))
    }

    /// A caller behind NAT or a firewall hears only what comes from the address that it called.
    fn take(&mut self, buffer: &mut [u8]) -> io::Result<(usize, udp::Destination)> {
        let Self(socket, Some(listening)) = self else {
            return self.0.recv_from(buffer).map(|(len, from)| (len, udp::Destination::new(from)));
        };
        let (len, from) = listening.receive(socket, buffer)?;
        let back = udp::Destination::new(from);
        Ok((len, listening.dialled_by(from).map_or(back, |ip| back.leaving_from(ip))))
    }
}

impl Listener for Callers {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<(usize, Destination)> {
        let received = self.take(buffer).or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                return Err(error);
            }
            udp::mute(&SockRef::from(&self.0));
            self.take(buffer)
        });
        received.ok().map(|(len, back)| (len, Destination::Udp(back)))
    }
}

/// How a subscriber opens a socket for a replay. Others on its host may share that of the group.
#[derive(Clone)]
struct ReplayPort {
    values: Arc<Values>,
    bound: IpAddr,
    announced: IpAddr,
}

impl ReplayPort {
    fn open(&self) -> Result<Direct, Error> {
        let socket = bind(&self.values, Some(self.bound))?;
        let port = socket.set_nonblocking(true).and_then(|()| {
            SockRef::from(&socket).set_recv_buffer_size(self.values.socket_buffer)?;
            Ok(socket.local_addr()?.port())
        });
        let mut address = Vec::new();
        write_address(
            (self.announced, port.map_err(Error::system("set up a UDP port"))?).into(),
            &mut address,
        );
        Ok(Direct { address, listener: Some(Box::new(Callers(socket, None))) })
    }
}

fn write_address(address: SocketAddr, to: &mut Vec<u8>) {
    match address.ip() {
        IpAddr::V4(ip) => to.extend(ip.octets()),
        IpAddr::V6(ip) => to.extend(ip.octets()),
    }
    to.extend(address.port().to_le_bytes());
}

#[derive(Default)]
struct UdpMembership {
    /// It has a socket of its own, or a share in one.
    handle: Option<udp::Handle>,
    share: Option<Share>,
    bypass: Option<Bypass>,
    announced: Option<SocketAddr>,
    rail: Option<Rail>,
    lookup: Option<Arc<Lookup>>,
    replay_port: Option<ReplayPort>,
}

impl Membership for UdpMembership {
    fn announce(&self, address: &mut Vec<u8>) {
        self.announced.into_iter().for_each(|announced| write_address(announced, address));
    }

    fn direct(&self) -> Result<Direct, String> {
        let own = || Ok(Direct { address: Vec::new(), listener: None });
        self.replay_port.as_ref().map_or_else(own, |port| port.open().map_err(|it| it.to_string()))
    }

    fn resolve(&self, address: &[u8]) -> Result<Destination, String> {
        let parse = || {
            let (ip, &port) = address.split_last_chunk()?;
            let ipv4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
            let ip = ipv4.or(<[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
            Some(self.rail.as_ref()?.scoped((ip, u16::from_le_bytes(port)).into()))
        };
        Ok(destination(
            parse().ok_or("its address is not one of UDP; give both ends the same link")?,
        ))
    }

    fn aim(&self, now: Nanos, has_answer: bool, to: &mut Destination) -> bool {
        let Some(lookup) = &self.lookup else { return true };
        lookup.next(now, has_answer).map(|address| *to = destination(address)).is_some()
    }

    fn ignore(&self, epochs: &[u64]) {
        use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        const EPOCH: u32 = (UDP_HEADER + std::mem::offset_of!(Header, epoch)) as u32;
        let step =
            |code: u32, if_unequal, value| SockFilter::new(code as u16, 0, if_unequal, value);
        // A filter reads in network order, and keeps as many bytes as it returns.
        let drop_if_from = |epoch: &u64| {
            let [a, b, c, d, e, f, ..] = epoch.to_le_bytes();
            [
                step(BPF_LD | BPF_W | BPF_ABS, 0, EPOCH),
                step(BPF_JMP | BPF_JEQ, 3, u32::from_be_bytes([a, b, c, d])),
                step(BPF_LD | BPF_H | BPF_ABS, 0, EPOCH + 4),
                step(BPF_JMP | BPF_JEQ, 1, u16::from_be_bytes([e, f]).into()),
                step(BPF_RET, 0, 0),
            ]
        };
        let program: Vec<_> =
            epochs.iter().flat_map(drop_if_from).chain([step(BPF_RET, 0, u32::MAX)]).collect();
        // Without it the subscriber drops the same datagrams itself.
        _ = self.handle.as_ref().map(|handle| SockRef::from(handle).attach_filter(&program));
    }

    fn spare_transmitter(&self, _: &Pool) -> Option<Transmitter> {
        let shared = || self.share.as_ref().map(|share| udp::second_transmitter(&share.socket));
        self.handle.as_ref().map(udp::Handle::transmitter).or_else(shared)
    }

    fn tidy(&self) {
        self.handle.iter().for_each(udp::Handle::tidy);
        self.lookup.iter().for_each(Lookup::refresh);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.bypass.as_ref().map(Bypass::descriptor).or(self.handle.as_ref().map(AsFd::as_fd))
    }
}
