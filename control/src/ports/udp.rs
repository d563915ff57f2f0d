//! UDP ports: one for each named interface, or else one that any interface may carry.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use borsh::{BorshDeserialize, BorshSerialize};
use socket2::{Domain, Socket, Type};
use spinwire_dataplane::link::{Destination, LinkKind, udp};

use super::interfaces::{self, Interface};
use super::{Context, NetworkPort, Opened, Resolved};
use crate::address::{WorkerId, to_ipv6};
use crate::protocol::Path;
use crate::protocol::message::LinkCode;
use crate::settings::{Values, format_size};
use crate::{Error, PortInfo};

/// A port's address in the handshake.
#[derive(BorshSerialize, BorshDeserialize)]
struct Offer {
    /// Zeros stand for the address at which the offer's sender is heard.
    ip: [u8; 16],
    port: u16,
}

struct UdpPort {
    handle: udp::Handle,
    options: udp::Options,
    interface: Option<Interface>,
    /// Whether the bound address is hidden, as behind NAT, so that peers must use where they hear us.
    follows_control: bool,
}

pub fn open(context: &Context<'_>) -> Result<Vec<Opened>, Error> {
    let named = interfaces::named(context.values)?;
    if named.is_empty() {
        return Ok(vec![open_port(context, None)?]);
    }
    let rails = named.into_iter().take(context.values.max_ports);
    rails.map(|interface| open_port(context, Some(interface))).collect()
}

fn open_port(context: &Context<'_>, interface: Option<Interface>) -> Result<Opened, Error> {
    let values = context.values;
    let socket = bind(values, interface.as_ref().map(|interface| interface.ip).or(values.bind))?;
    let options = udp::Options {
        interface: interface.as_ref().map(|interface| interface.name.clone()),
        traffic_class: values.traffic_class.unwrap_or(0),
        receive_buffer: values.socket_buffer,
        send_buffer: values.socket_buffer,
        connect_busiest: true,
        memory: values.memory(),
        ..udp::Options::default()
    };
    let (port, handle) = udp::open(socket, &options, context.counters.clone())
        .map_err(Error::system("set up a UDP port"))?;
    // The default is more than most hosts allow, and works with whatever they grant.
    if handle.receive_buffer < values.socket_buffer
        && values.socket_buffer != Values::default().socket_buffer
    {
        context.notices.add(format!(
            "socket_buffer is {}, but the kernel granted {}; raise net.core.rmem_max",
            format_size(values.socket_buffer),
            format_size(handle.receive_buffer),
        ));
    }
    let follows_control = interface.is_none() && !values.advertise.is_empty();
    Ok((port, Box::new(UdpPort { handle, options, interface, follows_control })))
}

/// Binds a free port of `port_range`, on `ip` or else on every address.
pub fn bind(values: &Values, ip: Option<IpAddr>) -> Result<UdpSocket, Error> {
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::DGRAM, None).is_ok();
    let every =
        || if has_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let ip = ip.unwrap_or_else(every);
    let Some(range) = values.port_range.clone() else { return bind_exactly((ip, 0).into()) };
    let (first, last) = (*range.start(), *range.end());
    // From the top, as a listener that starts later is most likely to want the first.
    for port in range.rev() {
        match bind_exactly((ip, port).into()) {
            Err(Error::Bind { error, .. }) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(Error::PortRangeFull { ip, first, last })
}

pub fn bind_exactly(address: SocketAddr) -> Result<UdpSocket, Error> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)
        .map_err(Error::system("open a UDP socket"))?;
    let bind = || -> io::Result<()> {
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())
    };
    bind().map_err(|error| Error::Bind { address, error })?;
    Ok(socket.into())
}

impl UdpPort {
    /// The address that `remote` sees. For a port that is bound to all, the route chooses it.
    fn source_towards(&self, remote: SocketAddr) -> SocketAddr {
        let bound = self.handle.local_address;
        let routed = || {
            let probe = UdpSocket::bind((bound.ip(), 0))?;
            probe.connect(remote)?;
            io::Result::Ok((probe.local_addr()?.ip().to_canonical(), bound.port()).into())
        };
        if bound.ip().is_unspecified() { routed().unwrap_or(bound) } else { bound }
    }

    fn describe(&self, remote: SocketAddr) -> String {
        let device = self.interface.as_ref().map(|interface| format!(" on {}", interface.name));
        format!("from {}{} to {remote}", self.source_towards(remote), device.unwrap_or_default())
    }

    fn resolved(&self, remote: SocketAddr, mtu: usize) -> Resolved {
        let destination = Destination::Udp(udp::Destination::new(remote));
        Resolved { destination, mtu, is_private: false, description: self.describe(remote) }
    }

    /// Where the peer's port is, if this one is of a family that can reach it.
    fn locate(&self, mut theirs: &[u8], path: Path) -> Result<SocketAddr, String> {
        let offer =
            Offer::deserialize(&mut theirs).map_err(|_| "the peer's address is malformed")?;
        let local = self.handle.local_address;
        let ip = match (Ipv6Addr::from(offer.ip).to_canonical(), path) {
            (ip, _) if !ip.is_unspecified() => ip,
            (_, Path::Ip(SocketAddr::V6(heard))) if local.is_ipv6() => {
                // This keeps the scope of a link-local address.
                let mut remote = SocketAddr::V6(heard);
                remote.set_port(offer.port);
                return Ok(remote);
            }
            (_, Path::Ip(heard)) => heard.ip(),
            (_, Path::Local(_)) if local.ip().is_unspecified() => Ipv4Addr::LOCALHOST.into(),
            (_, Path::Local(_)) => local.ip(),
        };
        let remote = SocketAddr::new(ip, offer.port);
        if local.is_ipv4() != ip.is_ipv4() && local.ip() != Ipv6Addr::UNSPECIFIED {
            return Err(format!("{local} and {remote} are of different IP versions"));
        }
        Ok(remote)
    }
}

impl NetworkPort for UdpPort {
    fn link(&self) -> LinkCode {
        LinkCode::UDP
    }

    fn address(&self, path: Path) -> Vec<u8> {
        let local = self.handle.local_address;
        let is_implied = local.ip().is_unspecified() || self.follows_control && !path.is_local();
        let ip = if is_implied { Ipv6Addr::UNSPECIFIED } else { to_ipv6(local.ip()) };
        borsh::to_vec(&Offer { ip: ip.octets(), port: local.port() }).expect("a vector takes it")
    }

    fn affinity(&self, theirs: &[u8], path: Path) -> Result<u8, String> {
        let remote = self.locate(theirs, path)?.ip();
        Ok(self.interface.as_ref().is_some_and(|interface| is_on_subnet(interface, remote)).into())
    }

    fn resolve(&self, theirs: &[u8], path: Path) -> Result<Resolved, String> {
        let remote = self.locate(theirs, path)?;
        match udp::largest_datagram(remote, &self.options) {
            Ok(mtu) => Ok(self.resolved(remote, mtu)),
            Err(error) => Err(format!("there is no route {}: {error}", self.describe(remote))),
        }
    }

    fn resolve_ahead(&self, theirs: &[u8], path: Path) -> Option<Resolved> {
        let remote = self.locate(theirs, path).ok()?;
        let mtu = super::sys::interface_mtu(self.handle.as_fd(), &self.interface.as_ref()?.name)?;
        Some(self.resolved(remote, udp::datagram_within(mtu, remote)))
    }

    fn tidy(&self) {
        self.handle.tidy();
    }

    fn may_block(&self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    fn info(&self, worker: WorkerId) -> PortInfo {
        let [receive, send] =
            [self.handle.receive_buffer, self.handle.send_buffer].map(format_size);
        PortInfo {
            data_path: None,
            worker,
            link: LinkKind::Udp,
            device: self.options.interface.clone(),
            address: self.handle.local_address.to_string(),
            detail: format!("buffers of {receive} to receive and {send} to send"),
        }
    }
}

fn is_on_subnet(interface: &Interface, ip: IpAddr) -> bool {
    let shared_bits = (to_ipv6(interface.ip).to_bits() ^ to_ipv6(ip).to_bits()).leading_zeros();
    shared_bits >= u32::from(interface.prefix) + if interface.ip.is_ipv4() { 96 } else { 0 }
}
