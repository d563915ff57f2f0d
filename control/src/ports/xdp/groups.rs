//! Who on this host is a member of a multicast group. Frames that pass the kernel by reach none of them.

use std::net::IpAddr;
use std::time::Duration;

use socket2::{InterfaceIndexOrAddress, SockRef};

use crate::address::to_ipv6;

/// The kernel tells nobody of a join, so a new member may miss the group for this long.
pub const REVIEW_EVERY: Duration = Duration::from_millis(50);

/// The sockets that have joined `group` on an interface. Nothing if that cannot be told.
pub fn members(group: IpAddr, interface: u32) -> Option<u32> {
    let file = if group.is_ipv4() { "igmp" } else { "igmp6" };
    let table = std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).ok()?;
    let name = match group {
        IpAddr::V4(ip) => format!("{:08X}", u32::from_ne_bytes(ip.octets())),
        IpAddr::V6(ip) => format!("{:032x}", ip.to_bits()),
    };
    // A line that is not indented starts with its interface's index.
    let mut current = None;
    for line in table.lines() {
        let mut words = line.split_whitespace();
        if !line.starts_with('\t') {
            current = words.next()?.parse().ok();
        }
        if current == Some(interface) && words.any(|word| word == name) {
            return words.next()?.parse().ok();
        }
    }
    Some(0)
}

pub fn is_only_member(socket: SockRef, group: IpAddr, interface: u32) -> bool {
    // It is a member afterwards, whatever its owner has done to it meanwhile.
    let joined = match group {
        IpAddr::V4(group) => {
            socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(interface))
        }
        IpAddr::V6(group) => socket.join_multicast_v6(&group, interface),
    };
    joined.err().is_none_or(|it| it.kind() == std::io::ErrorKind::AddrInUse)
        && members(group, interface) == Some(1)
}

/// A group's address on Ethernet.
pub fn mac(group: IpAddr) -> [u8; 6] {
    let [.., a, b, c, d] = to_ipv6(group).octets();
    if group.is_ipv4() { [0x01, 0x00, 0x5e, b & 0x7f, c, d] } else { [0x33, 0x33, a, b, c, d] }
}
