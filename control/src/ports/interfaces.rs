//! This host's network interfaces, and which of their addresses to use.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use if_addrs::{IfAddr, IfOperStatus};

use super::routes::{self, Reach};
use crate::Error;
use crate::settings::Values;

/// One address of an interface.
#[derive(Clone)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix: u8,
    pub index: u32,
    /// Whether it seems to lead to no other host, or to one only without a router.
    is_dead_end: bool,
    /// Whether a better address of the interface comes before it.
    is_second: bool,
}

impl Interface {
    pub fn needs_scope(&self) -> bool {
        needs_scope(self.ip)
    }
}

fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// `ip` without a port. If it is link-local, it lies on the interface of that `index`.
pub fn with_scope(ip: IpAddr, index: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if needs_scope(ip) => SocketAddrV6::new(v6, 0, 0, index).into(),
        _ => SocketAddr::new(ip, 0),
    }
}

/// An address of this host in the form that a socket can bind.
pub fn scoped(ip: IpAddr, port: u16) -> SocketAddr {
    let owner = needs_scope(ip).then(|| find(ip)).flatten();
    let mut address = with_scope(ip, owner.and_then(|it| it.index).unwrap_or(0));
    address.set_port(port);
    address
}

/// The interface that has `ip` now. A label such as eth0:1 stands for its interface.
pub fn owner(ip: IpAddr) -> Option<String> {
    Some(find(ip)?.name.split(':').next()?.into())
}

fn find(ip: IpAddr) -> Option<if_addrs::Interface> {
    if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.ip() == ip)
}

pub fn link_local_scopes() -> impl Iterator<Item = u32> {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    all.into_iter().filter(|it| needs_scope(it.ip())).filter_map(|it| it.index)
}

/// How the bridges and cables to a host's own containers and guests are named.
const FOR_GUESTS: [&str; 9] =
    ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "vmnet", "vboxnet"];

/// The addresses that peers could use, best first: by how far their interface's routes go, with those
/// that serve only this host last. Each interface has its turn before any has a second, and IPv4 comes
/// before IPv6.
pub fn usable() -> Result<Vec<Interface>, Error> {
    let mut all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    all.sort_by_key(|it| (it.is_link_local(), it.ip().is_ipv6()));
    let (routes, mut seen) = (routes::reach(), HashSet::new());
    let ranked = all.into_iter().map(|it| {
        let reach = routes.get(&it.name).copied().unwrap_or_default();
        let is_for_guests =
            FOR_GUESTS.iter().any(|start| it.name.starts_with(start)) && reach == Reach::OwnSubnet;
        let (is_down, is_link_local) = (it.oper_status != IfOperStatus::Up, it.is_link_local());
        let is_second = !is_link_local && !seen.insert(it.name.clone());
        let rank = (it.is_loopback(), is_down, is_for_guests, is_link_local, is_second, reach);
        let prefix = match &it.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let (ip, index) = (it.ip(), it.index.unwrap_or(0));
        let is_dead_end = is_down || is_for_guests || is_link_local;
        (rank, Interface { name: it.name, ip, prefix, index, is_dead_end, is_second })
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    Ok(ranked.into_iter().map(|(_, interface)| interface).collect())
}

pub fn names() -> Result<Vec<String>, Error> {
    let mut names: Vec<_> = usable()?.into_iter().map(|interface| interface.name).collect();
    names.sort();
    names.dedup();
    Ok(names)
}

/// One address for each interface that the `device` setting names, in its order.
pub fn named(values: &Values) -> Result<Vec<Interface>, Error> {
    if values.device.is_empty() {
        return Ok(Vec::new());
    }
    let usable = usable()?;
    let best = |name: &String| {
        let addresses = usable.iter().filter(|interface| interface.name == *name);
        addresses.min_by_key(|it| (Some(it.ip) != values.bind, it.needs_scope())).cloned()
    };
    Ok(values.device.iter().filter_map(best).collect())
}

/// For a control socket that is bound to one rail's address, another rail's. Heartbeats and
/// goodbyes would otherwise be lost with the first.
pub fn second_rail(values: &Values, bound: IpAddr) -> Result<Option<IpAddr>, Error> {
    let rails: Vec<_> = named(values)?.iter().take(values.max_ports).map(|it| it.ip).collect();
    let is_needed = rails.contains(&bound) && values.advertise.is_empty();
    Ok(rails.into_iter().find(|&ip| is_needed && ip != bound))
}

/// Where peers should look for a control socket that is bound to `bound`, best first.
pub fn advertised(values: &Values, bound: IpAddr) -> Result<Vec<IpAddr>, Error> {
    if !values.advertise.is_empty() {
        return Ok(values.advertise.clone());
    }
    if !bound.is_unspecified() {
        return Ok(vec![bound]);
    }
    let is_served = |it: &Interface| it.ip.is_ipv4() || bound.is_ipv6();
    let mut candidates = named(values)?;
    if candidates.is_empty() {
        // A host that will not list its interfaces can still talk to itself.
        let mut all = usable().unwrap_or_default();
        all.retain(|it| {
            is_served(it) && !it.ip.is_loopback() && !values.exclude_device.contains(&it.name)
        });
        let (link_local, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(Interface::needs_scope);
        if others.is_empty() {
            let best = link_local.first().map(|it| it.ip);
            return Ok([Ipv4Addr::LOCALHOST.into()].into_iter().chain(best).collect());
        }
        let is_worthwhile =
            |(rank, it): &(usize, Interface)| *rank < 2 || !it.is_dead_end && !it.is_second;
        candidates.extend(others.into_iter().enumerate().filter(is_worthwhile).map(|(_, it)| it));
    }
    let ips: Vec<_> = candidates.into_iter().filter(is_served).map(|it| it.ip).collect();
    Ok(if ips.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { ips })
}
