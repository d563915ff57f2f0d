//! The kernel's answers about an interface, a route and a neighbour.
//!
//! Only the few attributes that matter are read, so that one which a later kernel adds can do no harm.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const IFLA_XDP_ATTACHED: u16 = 2;
const XDP_ATTACHED_SKB: u8 = 2;
const IFLA_XDP_PROG_ID: u16 = 4;
const IFLA_VLAN_ID: u16 = 1;

pub struct Netlink(OwnedFd);

#[derive(Clone)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Nothing unless it is Ethernet.
    pub mac: Option<[u8; 6]>,
    pub mtu: usize,
    pub is_running: bool,
    pub is_veth: bool,
    /// Its tag, and the interface that it lies on.
    pub vlan: Option<(u16, u32)>,
    /// The id of its XDP program.
    pub program: Option<u32>,
    /// Whether that runs in the kernel's stack, and not in the driver.
    pub is_generic: bool,
}

pub struct Route {
    pub interface: u32,
    pub next_hop: IpAddr,
    pub source: IpAddr,
}

pub struct Neighbour {
    pub mac: [u8; 6],
    pub is_stale: bool,
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC | flags,
        None,
    )?)
}

/// A socket that hears of every change to links, addresses, routes, rules and neighbours.
pub fn changes() -> io::Result<OwnedFd> {
    use libc::*;
    let groups = [
        RTNLGRP_LINK,
        RTNLGRP_NEIGH,
        RTNLGRP_IPV4_IFADDR,
        RTNLGRP_IPV4_ROUTE,
        RTNLGRP_IPV4_RULE,
        RTNLGRP_IPV6_IFADDR,
        RTNLGRP_IPV6_ROUTE,
        RTNLGRP_IPV6_RULE,
    ];
    let socket = self::socket(SocketFlags::NONBLOCK)?;
    net::bind(
        &socket,
        &SocketAddrNetlink::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()),
    )?;
    Ok(socket)
}

fn attribute(mut all: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *all.first_chunk()?;
        let (len, kind) = (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d]));
        let value = all.get(4..len)?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(value);
        }
        all = all.get(len.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn octets(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (libc::AF_INET as u8, ip.octets().into()),
        IpAddr::V6(ip) => (libc::AF_INET6 as u8, ip.octets().into()),
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        socket(SocketFlags::empty()).map(Self)
    }

    /// Gives the answer's fixed part, which is as long as the question's, and its attributes.
    fn ask(
        &self,
        kind: u16,
        fixed: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let flags = libc::NLM_F_REQUEST as u16;
        let mut message =
            [&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], fixed].concat();
        for (kind, value) in attributes {
            message.extend(
                [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), *value].concat(),
            );
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let len = message.len() as u32;
        message[..4].copy_from_slice(&len.to_ne_bytes());
        net::send(&self.0, &message, SendFlags::empty())?;
        let mut answer = vec![0; 16 << 10];
        let (len, _) =
            rustix::io::retry_on_intr(|| net::recv(&self.0, &mut answer[..], RecvFlags::empty()))?;
        if answer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() {
            return Err(io::Error::from_raw_os_error(
                -(number(&answer[HEADER..]).unwrap_or(0) as i32),
            ));
        }
        let parts = answer.get(HEADER..len).and_then(|it| it.split_at_checked(fixed.len()));
        parts
            .map(|(fixed, rest)| (fixed.into(), rest.into()))
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn link_named(&self, name: &str) -> io::Result<Link> {
        self.link(net::netdevice::name_to_index(&self.0, name)?)
    }

    pub fn link(&self, index: u32) -> io::Result<Link> {
        let (fixed, all) = self.ask(
            libc::RTM_GETLINK,
            &[[0; 4], index.to_ne_bytes(), [0; 4], [0; 4]].concat(),
            &[],
        )?;
        let find =
            |path: &[u16]| path.iter().try_fold(&all[..], |within, &kind| attribute(within, kind));
        let text = |path| {
            find(path).map(|it| String::from_utf8_lossy(it).trim_end_matches('\0').to_owned())
        };
        let kind = text(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).unwrap_or_default();
        let tag = find(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_DATA, IFLA_VLAN_ID])
            .and_then(<[u8]>::first_chunk);
        let vlan =
            tag.copied().map(u16::from_ne_bytes).zip(find(&[libc::IFLA_LINK]).and_then(number));
        let is_ethernet = fixed[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
        Ok(Link {
            index,
            name: text(&[libc::IFLA_IFNAME]).unwrap_or_default(),
            mac: find(&[libc::IFLA_ADDRESS])
                .and_then(|it| it.try_into().ok())
                .filter(|_| is_ethernet),
            mtu: find(&[libc::IFLA_MTU]).and_then(number).unwrap_or(0) as usize,
            is_running: number(&fixed[8..])
                .is_some_and(|flags| flags & libc::IFF_RUNNING as u32 != 0),
            is_veth: kind == "veth",
            // One whose parent is in another namespace is an interface like any other.
            vlan: vlan.filter(|_| kind == "vlan" && find(&[libc::IFLA_LINK_NETNSID]).is_none()),
            program: find(&[libc::IFLA_XDP, IFLA_XDP_PROG_ID]).and_then(number),
            is_generic: find(&[libc::IFLA_XDP, IFLA_XDP_ATTACHED]) == Some(&[XDP_ATTACHED_SKB]),
        })
    }

    /// The way that a socket's datagram would go, if that is straight out of an interface.
    pub fn route(&self, to: IpAddr, from: Option<IpAddr>, interface: Option<u32>) -> Option<Route> {
        let ((family, destination), source) = (octets(to), from.map(octets).unwrap_or_default().1);
        let lengths = [&destination, &source].map(|it| 8 * it.len() as u8);
        let (interface, user) = (
            interface.unwrap_or(0).to_ne_bytes(),
            rustix::process::geteuid().as_raw().to_ne_bytes(),
        );
        let attributes = [
            (libc::RTA_DST, &destination[..]),
            (libc::RTA_OIF, &interface),
            (libc::RTA_UID, &user),
            (libc::RTA_SRC, &source),
        ];
        let question = [family, lengths[0], lengths[1], 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let (fixed, all) = self
            .ask(libc::RTM_GETROUTE, &question, &attributes[..3 + usize::from(from.is_some())])
            .ok()?;
        let find = |kind| attribute(&all, kind);
        (fixed[7] == libc::RTN_UNICAST && find(libc::RTA_ENCAP).is_none()).then_some(())?;
        let gateway = find(libc::RTA_GATEWAY).or_else(|| find(libc::RTA_VIA)?.get(2..));
        Some(Route {
            interface: number(find(libc::RTA_OIF)?)?,
            next_hop: gateway.map_or(Some(to), ip)?,
            source: from.or_else(|| ip(find(libc::RTA_PREFSRC)?))?,
        })
    }

    pub fn neighbour(&self, interface: u32, of: IpAddr) -> Option<Neighbour> {
        let (family, address) = octets(of);
        let question = [[family, 0, 0, 0], interface.to_ne_bytes(), [0; 4]].concat();
        let (fixed, all) =
            self.ask(libc::RTM_GETNEIGH, &question, &[(libc::NDA_DST, &address)]).ok()?;
        // The kernel gives the address only while it would use it itself.
        let mac = attribute(&all, libc::NDA_LLADDR)?.try_into().ok()?;
        Some(Neighbour { mac, is_stale: fixed[8..10] == libc::NUD_STALE.to_ne_bytes() })
    }
}
