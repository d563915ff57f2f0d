//! This host's network interfaces, and which of their addresses to use.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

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
}

/// How the bridges and cables to a host's own containers and guests are named.
const FOR_GUESTS: [&str; 9] =
    ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "vmnet", "vboxnet"];

/// The addresses that peers could use, best first: by how far their interface's routes go, with those
/// that serve only this host last. Each interface has its turn before any has a second, and IPv4 comes
/// before IPv6.
pub fn usable() -> Result<Vec<Interface>, Error> {
    let mut all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    // An IPv6 link-local address means nothing without a scope, which only this host knows.
    all.retain(|it| !(it.ip().is_ipv6() && it.is_link_local()));
    all.sort_by_key(|it| (it.is_link_local(), it.ip().is_ipv6()));
    let (routes, mut seen) = (routes::reach(), HashSet::new());
    all.sort_by_cached_key(|it| {
        let reach = routes.get(&it.name).copied().unwrap_or_default();
        let is_for_guests = FOR_GUESTS.iter().any(|start| it.name.starts_with(start));
        let is_dead_end = it.is_link_local() || is_for_guests && reach == Reach::OwnSubnet;
        let is_second = !seen.insert(it.name.clone());
        (it.is_loopback(), it.oper_status != IfOperStatus::Up, is_dead_end, is_second, reach)
    });
    let prefix = |address: &IfAddr| match address {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    Ok(all
        .into_iter()
        .map(|it| Interface { ip: it.ip(), prefix: prefix(&it.addr), name: it.name })
        .collect())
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
        addresses.min_by_key(|interface| Some(interface.ip) != values.bind).cloned()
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
    let mut candidates = named(values)?;
    if candidates.is_empty() {
        // A host that will not list its interfaces can still talk to itself.
        candidates = usable().unwrap_or_default();
        candidates.retain(|it| !it.ip.is_loopback() && !values.exclude_device.contains(&it.name));
    }
    let ips = candidates.into_iter().map(|interface| interface.ip);
    let ips: Vec<_> = ips.filter(|ip| ip.is_ipv4() || bound.is_ipv6()).collect();
    Ok(if ips.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { ips })
}
