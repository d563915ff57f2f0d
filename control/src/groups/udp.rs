//! Feeds over UDP: by IP multicast, or by unicast where there is none.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use spinwire_dataplane::base::MAX_PACKET;
use spinwire_dataplane::link::group::{Feed, Listener, Membership, Reach, Role};
use spinwire_dataplane::link::{Destination, udp};
use spinwire_dataplane::wire::group::{Header, group_id};

use crate::Error;
use crate::ports::udp::{bind, bind_exactly};
use crate::ports::{Context, interfaces};
use crate::settings::Values;

const IP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;

/// An interface that carries multicast: its address, and its name if the settings give it.
#[derive(Clone)]
pub struct Rail {
    pub ip: Ipv4Addr,
    name: Option<String>,
}

/// The interfaces that are named. Else the one that is bound, or that the route to `group` takes,
/// or the best there is.
pub fn rails(values: &Values, group: SocketAddrV4) -> Result<Vec<Rail>, Error> {
    let ipv4 = |ip: IpAddr| match ip.to_canonical() {
        IpAddr::V4(ip) if !ip.is_unspecified() => Some(ip),
        _ => None,
    };
    let named = interfaces::named(values)?;
    if !named.is_empty() {
        let rail = |it: interfaces::Interface| match ipv4(it.ip) {
            Some(ip) => Ok(Rail { ip, name: Some(it.name) }),
            None => Err(cannot_join(group, &it.name, io::Error::other("it has no IPv4 address"))),
        };
        return named.into_iter().map(rail).collect();
    }
    let routed = || {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        probe.connect(group).ok()?;
        ipv4(probe.local_addr().ok()?.ip())
    };
    let best = || {
        let mut usable = interfaces::usable().ok()?.into_iter();
        usable.find_map(|it| ipv4(it.ip).filter(|_| !values.exclude_device.contains(&it.name)))
    };
    let bound =
        values.bind.and_then(|ip| ipv4(ip).or(ip.is_loopback().then_some(Ipv4Addr::LOCALHOST)));
    let ip = bound.or_else(routed).or_else(best).unwrap_or(Ipv4Addr::LOCALHOST);
    Ok(vec![Rail { ip, name: None }])
}

fn cannot_join(group: SocketAddrV4, on: &str, error: io::Error) -> Error {
    Error::Join { group, on: on.into(), reason: error.to_string() }
}

pub fn join(
    group: SocketAddrV4,
    rail: &Rail,
    role: Role,
    context: &Context<'_>,
) -> Result<Feed, Error> {
    let on = rail.name.clone().unwrap_or_else(|| rail.ip.to_string());
    let failed = |error| cannot_join(group, &on, error);
    let (socket, reach) = match role {
        Role::Publisher => {
            let socket = bind(context.values, Some(rail.ip.into()))?;
            let options = SockRef::from(&socket);
            options.set_multicast_if_v4(&rail.ip).map_err(failed)?;
            options.set_multicast_ttl_v4(context.values.multicast_ttl.into()).map_err(failed)?;
            (socket, Reach::Group(destination(group.into())))
        }
        Role::Subscriber => (member(group, rail).map_err(failed)?, Reach::Announced),
    };
    let mtu = largest_datagram(group, rail).map_err(failed)?;
    feed(socket, rail.name.clone(), mtu, reach, context).map_err(failed)
}

fn member(group: SocketAddrV4, rail: &Rail) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_reuse_address(true)?;
    // Else it would also get what another socket has joined for on another rail.
    socket.set_multicast_all_v4(false)?;
    socket.bind(&group.into())?;
    socket.join_multicast_v4(group.ip(), &rail.ip)?;
    Ok(socket.into())
}

/// Nothing is sent.
fn largest_datagram(group: SocketAddrV4, rail: &Rail) -> io::Result<usize> {
    let probe = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    probe.set_multicast_if_v4(&rail.ip)?;
    probe.connect(&group.into())?;
    Ok((rustix::net::sockopt::ip_mtu(&probe)? as usize).saturating_sub(IP_HEADER + UDP_HEADER))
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
        let feed = feed(socket, None, MAX_PACKET, Reach::Callers(Box::new(callers)), context)?;
        io::Result::Ok((feed, bound))
    };
    open().map_err(Error::system("set up a UDP port"))
}

pub fn connect(address: SocketAddr, context: &Context<'_>) -> Result<Feed, Error> {
    if address.port() == 0 {
        return Err(Error::BadEndpoint);
    }
    let every: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let bound = context.values.bind.filter(|ip| ip.is_ipv4() == address.is_ipv4());
    let socket = bind(context.values, bound.or(Some(every)))?;
    let mtu = udp::largest_datagram(address, &udp::Options::default())
        .map_err(|error| Error::NoRoute { address, error })?;
    feed(socket, None, mtu, Reach::Publisher(destination(address)), context)
        .map_err(Error::system("set up a UDP port"))
}

fn destination(address: SocketAddr) -> Destination {
    Destination::Udp(udp::Destination::new(address))
}

fn feed(
    socket: UdpSocket,
    interface: Option<String>,
    mtu: usize,
    reach: Reach,
    context: &Context<'_>,
) -> io::Result<Feed> {
    let values = context.values;
    let options = udp::Options {
        interface,
        traffic_class: values.traffic_class.unwrap_or(0),
        receive_buffer: values.socket_buffer,
        send_buffer: values.socket_buffer,
        connect_busiest: matches!(reach, Reach::Callers(_)),
        memory: values.memory(),
        ..udp::Options::default()
    };
    let (port, handle) = udp::open(socket, &options, context.counters.clone())?;
    let is_announced = matches!(reach, Reach::Group(_));
    Ok(Feed { port, mtu, reach, membership: Arc::new(UdpMembership { handle, is_announced }) })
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

struct UdpMembership {
    handle: udp::Handle,
    is_announced: bool,
}

impl Membership for UdpMembership {
    fn announce(&self, address: &mut Vec<u8>) {
        match self.handle.local_address {
            SocketAddr::V4(local) if self.is_announced => address.extend(group_id(local)),
            _ => {}
        }
    }

    fn resolve(&self, address: &[u8]) -> Result<Destination, String> {
        let &[a, b, c, d, low, high] = address else {
            return Err("its address is not one of UDP; give both ends the same link".into());
        };
        Ok(destination(([a, b, c, d], u16::from_le_bytes([low, high])).into()))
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
        let _ = SockRef::from(&self.handle).attach_filter(&program);
    }

    fn tidy(&self) {
        self.handle.tidy();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.handle.as_fd())
    }
}
