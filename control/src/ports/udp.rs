//! UDP ports: one for each named interface, or else one that any interface may carry. A node that listens
//! has one more on the [shared port](SharedPort), for connections by key.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use socket2::{Domain, Socket, Type};
use spinwire_dataplane::link::{Destination, LinkKind, udp};

use super::interfaces::{self, Interface, with_scope};
use super::xdp::{self, Bypass, Place};
use super::{Context, NetworkPort, Opened, Resolved, SharedPort};
use crate::address::{WorkerId, to_ipv6};
use crate::fork::ClosedOnFork;
use crate::protocol::Path;
use crate::protocol::message::LinkCode;
use crate::settings::{Values, format_size};
use crate::{Error, PortInfo};

/// A port's address in the handshake.
#[derive(BorshSerialize, BorshDeserialize)]
struct Offer {
    /// Zeros stand for the address at which the offer's sender is heard.
    ip: [u8; 16],
    /// Zero stands for the port at which it is heard.
    port: u16,
    steering: u8,
}

enum Use {
    All,
    ByAddress,
    /// With its number on the shared port, and what keeps that taken.
    ByKey {
        steering: u8,
        socket: Arc<UdpSocket>,
        confined: Option<Confinement>,
    },
}

/// Where `device` or `bind` keeps data. The shared port serves only those who dial an address there.
struct Confinement {
    ips: Vec<IpAddr>,
    devices: Vec<String>,
}

impl Confinement {
    fn of(values: &Values, rails: &[Interface], listening: IpAddr) -> Option<Self> {
        let (mut ips, devices): (Vec<_>, _) =
            rails.iter().map(|it| (it.ip, it.name.clone())).unzip();
        if ips.is_empty() {
            ips.push(values.bind.filter(|&ip| ip != listening && !ip.is_unspecified())?);
        }
        Some(Self { ips, devices })
    }

    /// The first rail that a socket at `bound` receives on, and its address there.
    fn serving(&self, bound: SocketAddr) -> Option<(&str, IpAddr)> {
        let owner = interfaces::owner(bound.ip());
        let mut rails = self.devices.iter().map(String::as_str).zip(self.ips.iter().copied());
        match bound.ip().is_unspecified() {
            true => rails.find(|(_, ip)| ip.is_ipv4() || bound.is_ipv6()),
            false => Some((rails.find(|it| Some(it.0) == owner.as_deref())?.0, bound.ip())),
        }
    }

    fn covers(&self, dialled: IpAddr) -> bool {
        // A load balancer's address is often kept on loopback.
        let is_ours =
            |name: String| self.devices.contains(&name) || name == "lo" && !dialled.is_loopback();
        self.ips.contains(&dialled)
            || !self.devices.is_empty() && interfaces::owner(dialled).is_some_and(is_ours)
    }
}

struct UdpPort {
    _closed_on_fork: Option<ClosedOnFork>,
    bypass: Option<Bypass>,
    handle: udp::Handle,
    options: udp::Options,
    interface: Option<Interface>,
    /// Whether the bound address is hidden, as behind NAT, so that peers must use where they hear us.
    follows_control: bool,
    usage: Use,
}

pub fn open(context: &Context<'_>, shared: Option<&SharedPort>) -> Result<Vec<Opened>, Error> {
    let mut rails = interfaces::named(context.values)?;
    rails.truncate(context.values.max_ports);
    let taken =
        shared.map(SharedPort::take).transpose().map_err(Error::system("share the port"))?;
    if let Some(None) = taken {
        let text = "only 255 workers share the listening port; further ones need their own open";
        context.notices.add(text.into());
    }
    let by_key = shared.zip(taken.flatten()).map(|(shared, (steering, socket))| {
        let confined = Confinement::of(context.values, &rails, shared.address.ip());
        Use::ByKey { steering, socket, confined }
    });
    let mut ports: Vec<_> = rails.into_iter().map(|it| (Some(it), Use::All)).collect();
    match by_key {
        Some(all @ Use::ByKey { confined: None, .. }) => {
            ports = vec![(None, all), (None, Use::ByAddress)];
        }
        // It comes last, so that the other offers have the same numbers without it.
        by_key => {
            ports.extend(ports.is_empty().then_some((None, Use::All)));
            ports.extend(by_key.map(|usage| (None, usage)));
        }
    }
    ports.into_iter().map(|(interface, usage)| open_port(context, interface, usage)).collect()
}

fn open_port(
    context: &Context<'_>,
    interface: Option<Interface>,
    usage: Use,
) -> Result<Opened, Error> {
    let values = context.values;
    let socket = match (&usage, &interface) {
        (Use::ByKey { socket, .. }, _) => {
            socket.try_clone().map_err(Error::system("share the port"))?
        }
        (_, Some(interface)) => bind_in_range(values, with_scope(interface.ip, interface.index))?,
        _ => bind(values, values.bind)?,
    };
    let options = udp::Options {
        interface: interface.as_ref().map(|interface| interface.name.clone()),
        traffic_class: values.traffic_class.unwrap_or(0),
        receive_buffer: values.socket_buffer,
        send_buffer: values.socket_buffer,
        connect_busiest: true,
        timestamps: values.timestamps,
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
    // The listening port is on every rail, but has a queue on only one.
    let place = match (&interface, &usage) {
        (Some(rail), _) => Some((rail.name.as_str(), rail.ip, 0)),
        (_, Use::ByKey { steering, confined: Some(rails), .. }) => {
            rails.serving(handle.local_address).map(|(device, ip)| (device, ip, *steering))
        }
        _ => None,
    };
    let (port, bypass) = match place {
        Some((device, ip, steering)) => {
            xdp::bypass(port, &handle, Place { device, ip, steering, publishes: false }, context)?
        }
        None => (port, None),
    };
    let follows_control = interface.is_none() && !values.advertise.is_empty();
    let _closed_on_fork =
        matches!(usage, Use::ByKey { .. }).then(|| ClosedOnFork::new(handle.sockets()));
    Ok((
        port,
        Box::new(UdpPort {
            _closed_on_fork,
            bypass,
            handle,
            options,
            interface,
            follows_control,
            usage,
        }),
    ))
}

/// Binds a free port of `port_range`, on `ip` or else on every address.
pub fn bind(values: &Values, ip: Option<IpAddr>) -> Result<UdpSocket, Error> {
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::DGRAM, None).is_ok();
    let every =
        || if has_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    bind_in_range(values, interfaces::scoped(ip.unwrap_or_else(every), 0))
}

fn bind_in_range(values: &Values, mut address: SocketAddr) -> Result<UdpSocket, Error> {
    let Some(range) = values.port_range.clone() else { return bind_exactly(address) };
    let (first, last) = (*range.start(), *range.end());
    // From the top, as a listener that starts later is most likely to want the first.
    for port in range.rev() {
        address.set_port(port);
        match bind_exactly(address) {
            Err(Error::Bind { error, .. }) if error.kind() == ErrorKind::AddrInUse => {}
            outcome => return outcome,
        }
    }
    Err(Error::PortRangeFull { ip: address.ip(), first, last })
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

    fn resolved(&self, remote: udp::Destination, mtu: usize) -> Resolved {
        let description = self.describe(remote.address);
        Resolved { destination: Destination::Udp(remote), mtu, is_private: false, description }
    }

    /// The interface behind which a link-local address lies, of a peer that is heard on `path`.
    fn scope(&self, path: Path) -> u32 {
        match (&self.interface, path) {
            (Some(interface), _) => interface.index,
            (_, Path::Ip(SocketAddr::V6(heard))) => heard.scope_id(),
            _ => 0,
        }
    }

    fn confinement(&self) -> Option<&Confinement> {
        if let Use::ByKey { confined, .. } = &self.usage { confined.as_ref() } else { None }
    }

    /// Where the peer's port is, if this one is of a family that can reach it.
    fn locate(&self, mut theirs: &[u8], path: Path) -> Result<udp::Destination, String> {
        let offer =
            Offer::deserialize(&mut theirs).map_err(|_| "the peer's address is malformed")?;
        let local = self.handle.local_address;
        let ip = Ipv6Addr::from(offer.ip).to_canonical();
        let mut remote = match path {
            _ if !ip.is_unspecified() => with_scope(ip, self.scope(path)),
            // This keeps the scope of a link-local address.
            Path::Ip(heard) => heard,
            Path::Local(_) if local.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, 0).into(),
            Path::Local(_) => local,
        };
        if offer.port != 0 {
            remote.set_port(offer.port);
        }
        if local.is_ipv4() != remote.is_ipv4() && local.ip() != Ipv6Addr::UNSPECIFIED {
            return Err(format!(
                "{local} and {remote} are of different IP versions, and `bind` chooses among a device's addresses"
            ));
        }
        Ok(udp::Destination::new(remote).steered(offer.steering))
    }
}

impl NetworkPort for UdpPort {
    fn link(&self) -> LinkCode {
        LinkCode::UDP
    }

    fn address(&self, path: Path, to: Option<&Destination>) -> Vec<u8> {
        let local = self.handle.local_address;
        let steering = self.steering().unwrap_or(0);
        let is_as_heard = steering != 0 && !path.is_local();
        // The address of one who calls a shared port may be a private one.
        let is_caller = matches!(to, Some(Destination::Udp(to)) if to.steering != 0);
        let is_hidden = (self.follows_control || is_caller) && !path.is_local();
        let is_implied = local.ip().is_unspecified() || is_as_heard || is_hidden;
        let ip = if is_implied { Ipv6Addr::UNSPECIFIED } else { to_ipv6(local.ip()) };
        let port = if is_as_heard { 0 } else { local.port() };
        borsh::to_vec(&Offer { ip: ip.octets(), port, steering }).expect("a vector takes it")
    }

    fn serves(&self, by_key: bool) -> bool {
        match self.usage {
            Use::All => true,
            Use::ByAddress => !by_key,
            Use::ByKey { .. } => by_key,
        }
    }

    fn is_offered(&self, dialled: Option<IpAddr>) -> bool {
        self.confinement().is_none_or(|it| dialled.is_some_and(|ip| it.covers(ip)))
    }

    fn is_listening_port(&self, mut theirs: &[u8]) -> bool {
        Offer::deserialize(&mut theirs).is_ok_and(|offer| offer.steering != 0)
    }

    fn steering(&self) -> Option<u8> {
        if let Use::ByKey { steering, .. } = self.usage { Some(steering) } else { None }
    }

    fn source_ip(&self, remote: SocketAddr) -> Option<IpAddr> {
        Some(self.source_towards(remote).ip())
    }

    fn affinity(&self, theirs: &[u8], path: Path) -> Result<u8, String> {
        let remote = self.locate(theirs, path)?.address.ip();
        Ok(self.interface.as_ref().is_some_and(|interface| is_on_subnet(interface, remote)).into())
    }

    fn resolve(&self, theirs: &[u8], path: Path) -> Result<Resolved, String> {
        let remote = self.locate(theirs, path)?;
        match udp::largest_datagram(remote.address, &self.options) {
            Ok(mtu) => Ok(self.resolved(remote, mtu)),
            Err(error) => {
                Err(format!("there is no route {}: {error}", self.describe(remote.address)))
            }
        }
    }

    fn resolve_ahead(&self, theirs: &[u8], path: Path) -> Option<Resolved> {
        let remote = self.locate(theirs, path).ok()?;
        let mtu = super::sys::interface_mtu(self.handle.as_fd(), &self.interface.as_ref()?.name)?;
        Some(self.resolved(remote, udp::datagram_within(mtu, remote.address)))
    }

    fn tidy(&self) {
        self.handle.tidy();
    }

    fn may_block(&self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bypass.as_ref().map_or(self.handle.as_fd(), Bypass::descriptor)
    }

    fn info(&self, worker: WorkerId) -> PortInfo {
        let [receive, send] =
            [self.handle.receive_buffer, self.handle.send_buffer].map(format_size);
        let only_device = self.confinement().map(|it| &it.devices).filter(|all| all.len() == 1);
        let bypass = self
            .bypass
            .as_ref()
            .map(|it| format!("{}; a socket with ", it.detail))
            .unwrap_or_default();
        PortInfo {
            data_path: None,
            worker,
            link: if self.bypass.is_some() { LinkKind::Xdp } else { LinkKind::Udp },
            device: self.options.interface.clone().or(only_device.map(|all| all[0].clone())),
            address: self.handle.local_address.to_string(),
            detail: format!("{bypass}buffers of {receive} to receive and {send} to send"),
        }
    }
}

fn is_on_subnet(interface: &Interface, ip: IpAddr) -> bool {
    let shared_bits = (to_ipv6(interface.ip).to_bits() ^ to_ipv6(ip).to_bits()).leading_zeros();
    shared_bits >= u32::from(interface.prefix) + if interface.ip.is_ipv4() { 96 } else { 0 }
}
