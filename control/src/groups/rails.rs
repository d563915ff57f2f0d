//! The network interfaces on which a group goes by IP multicast.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};
use spinwire_dataplane::link::udp;

use crate::Error;
use crate::ports::interfaces::{self, Interface};
use crate::ports::routes;
use crate::settings::Values;

#[derive(Clone, PartialEq, Eq)]
pub struct Rail {
    pub name: String,
    /// Whether the settings name it.
    pub is_named: bool,
    pub index: u32,
    /// What IPv4 knows it by.
    pub ipv4: Ipv4Addr,
}

impl std::fmt::Display for Rail {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.ipv4 {
            Ipv4Addr::UNSPECIFIED => write!(formatter, "{}", self.name),
            ip => write!(formatter, "{} ({ip})", self.name),
        }
    }
}

/// A host that will not list its interfaces still has routes.
pub fn usable() -> Vec<Interface> {
    interfaces::usable().unwrap_or_default()
}

/// The interfaces that are named. Else the one that is bound, or that the route to `group` takes,
/// or the best there is.
pub fn rails(values: &Values, usable: &[Interface], group: SocketAddr) -> Result<Vec<Rail>, Error> {
    let all = || usable.iter().filter(|it| it.ip.is_ipv4() == group.is_ipv4());
    let rail = |name: &str, ip: Option<IpAddr>, is_named| {
        // A label such as eth0:1 has the index of its interface.
        let index = if_nametoindex(name).unwrap_or(0);
        let ipv4 = match ip {
            _ if group.is_ipv6() => Ipv4Addr::UNSPECIFIED,
            Some(IpAddr::V4(ip)) => ip,
            _ => {
                let reason =
                    "it has no IPv4 address, and needs one or a group such as [ff15::1]:7500";
                return Err(cannot_join(group, name, io::Error::other(reason)));
            }
        };
        Ok(Rail { name: name.into(), is_named, index, ipv4 })
    };
    let named = values.device.iter().filter(|&name| usable.iter().any(|it| it.name == *name));
    let named = named.map(|name| {
        let own = all().filter(|it| it.name == *name).map(|it| it.ip);
        rail(name, own.min_by_key(|&ip| Some(ip) != values.bind), true)
    });
    let named = named.collect::<Result<Vec<_>, _>>()?;
    if !named.is_empty() {
        return Ok(named);
    }
    let with_address = |ip: IpAddr| {
        let owner = all().find(|it| it.ip == ip).map(|it| it.name.clone());
        (owner.unwrap_or_else(|| if ip.is_loopback() { "lo".into() } else { ip.to_string() }), ip)
    };
    let bound = || match values.bind?.to_canonical() {
        ip if ip.is_ipv4() == group.is_ipv4() && !ip.is_unspecified() => Some(with_address(ip)),
        ip => ip.is_loopback().then(|| with_address(Ipv4Addr::LOCALHOST.into())),
    };
    let routed = || {
        if let IpAddr::V6(group) = group.ip() {
            return Some((routes::to_ipv6_group(group)?, Ipv6Addr::UNSPECIFIED.into()));
        }
        let probe = UdpSocket::bind((unspecified(group), 0)).ok()?;
        let ip = probe.connect(group).and_then(|()| probe.local_addr()).ok()?.ip();
        (!ip.is_unspecified()).then(|| with_address(ip))
    };
    let best = || {
        let best = all().find(|it| !values.exclude_device.contains(&it.name))?;
        Some((best.name.clone(), best.ip))
    };
    let found = bound().or_else(routed).or_else(best);
    let (name, ip) = found.unwrap_or_else(|| with_address(Ipv4Addr::LOCALHOST.into()));
    Ok(vec![rail(&name, Some(ip), false)?])
}

pub fn cannot_join(group: SocketAddr, on: &str, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Error::system("open a UDP socket")(error),
        _ => Error::Join { group, on: on.into(), reason: error.to_string() },
    }
}

/// Every address of the family of `like`.
pub fn unspecified(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// What an end that waits in vain adds to its advice.
pub fn interface_advice(interfaces: &[String]) -> String {
    match interfaces {
        [] => String::new(),
        _ => format!(
            "; multicast goes by {}, and `device` chooses another interface",
            interfaces.join(" and ")
        ),
    }
}

impl Rail {
    /// The kernel heeds the scope only where an address needs one.
    pub fn scoped(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V6(it) => SocketAddrV6::new(*it.ip(), it.port(), 0, self.index).into(),
            ipv4 => ipv4,
        }
    }

    pub fn send_from(&self, socket: &Socket, group: SocketAddr, hops: u32) -> io::Result<()> {
        if group.is_ipv4() {
            socket.set_multicast_if_v4(&self.ipv4).and_then(|()| socket.set_multicast_ttl_v4(hops))
        } else {
            socket.set_multicast_if_v6(self.index).and_then(|()| socket.set_multicast_hops_v6(hops))
        }
    }

    /// A socket at `address` that gets only the groups that it joins itself.
    pub fn member(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv4() {
            socket.set_multicast_all_v4(false)?;
        } else {
            socket.set_only_v6(true)?;
            socket.set_multicast_all_v6(false)?;
        }
        socket.bind(&self.scoped(address).into())?;
        Ok(socket)
    }

    pub fn join(&self, socket: &Socket, group: IpAddr) -> io::Result<()> {
        match group {
            IpAddr::V4(group) => socket.join_multicast_v4(&group, &self.ipv4),
            IpAddr::V6(group) => socket.join_multicast_v6(&group, self.index),
        }
    }

    pub fn leave(&self, socket: &Socket, group: IpAddr) -> io::Result<()> {
        match group {
            IpAddr::V4(group) => socket.leave_multicast_v4(&group, &self.ipv4),
            IpAddr::V6(group) => socket.leave_multicast_v6(&group, self.index),
        }
    }

    /// Our address on the way to `group`, and the largest datagram. Nothing is sent.
    pub fn probe(&self, group: SocketAddr) -> io::Result<(IpAddr, usize)> {
        let probe = Socket::new(Domain::for_address(group), Type::DGRAM, None)?;
        self.send_from(&probe, group, 0)?;
        probe.connect(&self.scoped(group).into())?;
        let (source, mtu) = match probe.local_addr()?.as_socket_ipv6() {
            Some(local) => ((*local.ip()).into(), rustix::net::sockopt::ipv6_mtu(&probe)?),
            None => (self.ipv4.into(), rustix::net::sockopt::ip_mtu(&probe)?),
        };
        Ok((source, udp::datagram_within(mtu as usize, group)))
    }
}
