//! Ethernet frames round a UDP datagram, over IPv4 or IPv6 and with one VLAN tag or none.

use std::net::{IpAddr, SocketAddr};

pub const ETHERNET: usize = 14;
pub const VLAN: usize = 4;
pub const IPV4: usize = 20;
pub const IPV6: usize = 40;
pub const UDP: usize = 8;
pub const LONGEST_HEADERS: usize = ETHERNET + VLAN + IPV6 + UDP;

pub const VLAN_TYPE: [u8; 2] = [0x81, 0x00];
pub const IPV4_TYPE: [u8; 2] = [0x08, 0x00];
pub const IPV6_TYPE: [u8; 2] = [0x86, 0xdd];
/// IPv4's first byte, for a header without options.
pub const PLAIN_IPV4: u8 = 0x45;
pub const UDP_PROTOCOL: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// All that goes into the headers to one destination.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The next hop's, and ours.
    pub macs: [[u8; 6]; 2],
    pub vlan: Option<u16>,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The interface's.
    pub mtu: usize,
}

/// The headers to one destination, but for their lengths and their checksum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Headers {
    bytes: [u8; LONGEST_HEADERS],
    len: usize,
    is_ipv6: bool,
    /// Of what the checksum covers and no datagram changes.
    sum: u64,
    /// The longest datagram that the interface takes.
    pub longest: usize,
}

/// The sum that Internet checksums fold. Its byte order is that of the bytes, on any host.
#[inline]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    words.iter().chain([&last]).map(|word| u64::from(u32::from_ne_bytes(*word))).sum()
}

#[inline]
fn checksum(sum: u64) -> [u8; 2] {
    // The same remainder as folding gives, and never zero, which would mean that there is none.
    (0xffff - (sum % 0xffff) as u16).to_ne_bytes()
}

impl Headers {
    /// Nothing if the two addresses are of different versions.
    pub fn new(Ends { macs, vlan, from, to, traffic_class, hop_limit, mtu }: Ends) -> Option<Self> {
        let tag = vlan.map(|id| [VLAN_TYPE, id.to_be_bytes()].concat()).unwrap_or_default();
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes(), [0; 2], [0; 2]].concat();
        let (kind, ip, covered) = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let start = [
                    PLAIN_IPV4,
                    traffic_class,
                    0,
                    0,
                    0,
                    0,
                    DONT_FRAGMENT,
                    0,
                    hop_limit,
                    UDP_PROTOCOL,
                    0,
                    0,
                ];
                let ip = [&start[..], &from.octets(), &to.octets()].concat();
                (IPV4_TYPE, ip.clone(), ip)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let start = [
                    0x60 | traffic_class >> 4,
                    traffic_class << 4,
                    0,
                    0,
                    0,
                    0,
                    UDP_PROTOCOL,
                    hop_limit,
                ];
                let addresses = [from.octets(), to.octets()].concat();
                (
                    IPV6_TYPE,
                    [&start, &addresses[..]].concat(),
                    [&addresses, &ports, &[0, UDP_PROTOCOL][..]].concat(),
                )
            }
            _ => return None,
        };
        let (all, mut bytes) =
            ([macs.as_flattened(), &tag, &kind, &ip, &ports].concat(), [0; LONGEST_HEADERS]);
        bytes[..all.len()].copy_from_slice(&all);
        let longest = mtu.saturating_sub(ip.len() + UDP);
        Some(Self {
            bytes,
            len: all.len(),
            is_ipv6: kind == IPV6_TYPE,
            sum: sum(&covered),
            longest,
        })
    }

    /// Makes a frame of `datagram`, and returns its length. `frame` has room for the longest headers.
    #[inline]
    pub fn write(&self, frame: &mut [u8], datagram: &[u8]) -> usize {
        let (udp, end) = (self.len - UDP, self.len + datagram.len());
        frame[..LONGEST_HEADERS].copy_from_slice(&self.bytes);
        frame[self.len..end].copy_from_slice(datagram);
        let mut set = |at: usize, bytes: [u8; 2]| frame[at..at + 2].copy_from_slice(&bytes);
        let udp_len = ((UDP + datagram.len()) as u16).to_be_bytes();
        set(udp + 4, udp_len);
        if self.is_ipv6 {
            set(udp - IPV6 + 4, udp_len);
            set(udp + 6, checksum(self.sum + 2 * sum(&udp_len) + sum(datagram)));
        } else {
            // IPv4 lets UDP go without a checksum, and our datagrams have their own.
            let ip_len = ((IPV4 + UDP + datagram.len()) as u16).to_be_bytes();
            set(udp - IPV4 + 2, ip_len);
            set(udp - IPV4 + 10, checksum(self.sum + sum(&ip_len)));
        }
        end
    }
}

/// The datagram in a frame, which may be anything at all. Its own tag or checksum vouches for it.
#[inline]
pub fn datagram(frame: &mut [u8]) -> Option<&mut [u8]> {
    let pair = |at: usize| frame.get(at..)?.first_chunk::<2>().copied();
    let ip = if pair(ETHERNET - 2)? == VLAN_TYPE { ETHERNET + VLAN } else { ETHERNET };
    let udp = match pair(ip - 2)? {
        IPV4_TYPE if *frame.get(ip)? == PLAIN_IPV4 && *frame.get(ip + 9)? == UDP_PROTOCOL => {
            ip + IPV4
        }
        IPV6_TYPE if *frame.get(ip + 6)? == UDP_PROTOCOL => ip + IPV6,
        _ => return None,
    };
    // A short frame is padded, so only this says where the datagram ends.
    let len = usize::from(u16::from_be_bytes(pair(udp + 4)?));
    frame.get_mut(udp + UDP..udp + len)
}
