//! Feeds over UDP: by IP multicast, or by unicast where there is none.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{SockFilter, SockRef, Socket};
use spinwire_dataplane::base::{MAX_PACKET, Pool};
use spinwire_dataplane::link::group::{Feed, Listener, Membership, Reach, Role};
use spinwire_dataplane::link::{Destination, Transmitter, udp};
use spinwire_dataplane::wire::group::Header;

use super::rails::{Rail, cannot_join, unspecified};
use super::shared::{Share, SharedSockets};
use crate::Error;
use crate::ports::Context;
use crate::ports::udp::{bind, bind_exactly};
use crate::settings::Values;

const UDP_HEADER: usize = 8;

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
    let options = options(values, rail.is_named.then(|| rail.name.clone()));
    let sender = || {
        // A link-local address could not be bound without its scope.
        let ip = if group.is_ipv4() { source } else { unspecified(group) };
        let socket = Socket::from(bind(values, Some(ip))?);
        rail.send_from(&socket, group, values.multicast_ttl.into()).map_err(failed)?;
        Ok(socket)
    };
    let (reach, source) = match role {
        Role::Publisher => (Reach::Group(destination(rail.scoped(group))), Some(source)),
        Role::Subscriber => (Reach::Announced, None),
    };
    let membership = |socket: &Socket| {
        let port = socket.local_addr().map_err(failed)?.as_socket().map_or(0, |it| it.port());
        let announced = source.map(|ip| SocketAddr::new(ip, port));
        Ok::<_, Error>(UdpMembership { announced, rail: Some(rail.clone()), ..Default::default() })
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
            return feed(socket.into(), &options, mtu, reach, membership, context).map_err(failed);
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
        let (bound, callers) = (socket.local_addr()?, Callers(socket.try_clone()?));
        // Each subscriber says what the route between the two takes.
        let options = udp::Options { connect_busiest: true, ..options(context.values, None) };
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
    let (options, reach) = (options(context.values, None), Reach::Publisher(destination(address)));
    feed(socket, &options, mtu, reach, Default::default(), context)
        .map_err(Error::system("set up a UDP port"))
}

fn destination(address: SocketAddr) -> Destination {
    Destination::Udp(udp::Destination::new(address))
}

fn options(values: &Values, interface: Option<String>) -> udp::Options {
    udp::Options {
        interface,
        traffic_class: values.traffic_class.unwrap_or(0),
        receive_buffer: values.socket_buffer,
        send_buffer: values.socket_buffer,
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

struct Callers(UdpSocket);

impl Listener for Callers {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<(usize, Destination)> {
        let received = self.0.recv_from(buffer).or_else(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                return Err(error);
            }
            udp::mute(&SockRef::from(&self.0));
            self.0.recv_from(buffer)
        });
        received.ok().map(|(len, from)| (len, destination(from)))
    }
}

#[derive(Default)]
struct UdpMembership {
    /// It has a socket of its own, or a share in one.
    handle: Option<udp::Handle>,
    share: Option<Share>,
    announced: Option<SocketAddr>,
    rail: Option<Rail>,
}

impl Membership for UdpMembership {
    fn announce(&self, address: &mut Vec<u8>) {
        let Some(announced) = self.announced else { return };
        match announced.ip() {
            IpAddr::V4(ip) => address.extend(ip.octets()),
            IpAddr::V6(ip) => address.extend(ip.octets()),
        }
        address.extend(announced.port().to_le_bytes());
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
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.handle.as_ref().map(AsFd::as_fd)
    }
}
