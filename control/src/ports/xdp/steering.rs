//! An adapter's rules that send a port's packets to its queue. They outlive a process that is killed.
//!
//! Each port of each queue has its own place, counted from the end of the adapter's table. A rule there
//! that is just such as we would make is ours, and any other is left alone.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::netlink::Link;
use super::program::PORTS;
use super::sys::{self, EthtoolRequest};

/// From `linux/ethtool.h`: commands, kinds of flow, and offsets in `ethtool_rxnfc`.
const COUNT_RULES: u32 = 0x2e;
const GET_RULE: u32 = 0x2f;
const DELETE_RULE: u32 = 0x31;
const INSERT_RULE: u32 = 0x32;
const GET_CHANNELS: u32 = 0x3c;
const UDP_IPV4: u32 = 2;
const UDP_IPV6: u32 = 6;
const TABLE_SIZE: usize = 8;
const FLOW: usize = 16;
const VALUES: usize = 20;
const MASKS: usize = 92;
const QUEUE: usize = 168;
const PLACE: usize = 176;

/// Puts a request to an adapter, which fills in the answer.
trait Adapter: FnMut(&mut EthtoolRequest) -> io::Result<()> {}
impl<T: FnMut(&mut EthtoolRequest) -> io::Result<()>> Adapter for T {}

fn adapter(interface: &Link) -> impl Adapter {
    |request| {
        let socket =
            socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        sys::ethtool(socket, &interface.name, request)
    }
}

fn word(request: &EthtoolRequest, at: usize) -> u32 {
    u32::from_ne_bytes(request[at..at + 4].try_into().expect("four bytes"))
}

fn request(command: u32, place: u32) -> EthtoolRequest {
    let mut request = [0; _];
    request[..4].copy_from_slice(&command.to_ne_bytes());
    request[PLACE..][..4].copy_from_slice(&place.to_ne_bytes());
    request
}

fn ask(adapter: &mut impl Adapter, command: u32, place: u32) -> io::Result<EthtoolRequest> {
    let mut request = request(command, place);
    adapter(&mut request).map(|()| request)
}

fn rule(to: SocketAddr, queue: u32, place: u32) -> EthtoolRequest {
    let (flow, ip) = match to.ip() {
        IpAddr::V4(ip) => (UDP_IPV4, ip.octets().to_vec()),
        IpAddr::V6(ip) => (UDP_IPV6, ip.octets().to_vec()),
    };
    let mut rule = request(INSERT_RULE, place);
    rule[FLOW..][..4].copy_from_slice(&flow.to_ne_bytes());
    rule[QUEUE..][..8].copy_from_slice(&u64::from(queue).to_ne_bytes());
    // Each follows the source's, which is left open.
    for (at, bytes) in [(ip.len(), &ip[..]), (2 * ip.len() + 2, &to.port().to_be_bytes())] {
        rule[VALUES + at..][..bytes.len()].copy_from_slice(bytes);
        rule[MASKS + at..][..bytes.len()].fill(0xff);
    }
    rule
}

fn place(adapter: &mut impl Adapter, queue: u32, port: usize) -> io::Result<u32> {
    // The top bit is a flag.
    let size = word(&ask(adapter, COUNT_RULES, 0)?, TABLE_SIZE) & !(1 << 31);
    size.checked_sub(1 + queue * PORTS as u32 + port as u32)
        .ok_or_else(|| io::Error::other("its table is too small"))
}

/// Empties the port's place if the rule there is ours, and returns it. Any other rule is an error.
fn remove(adapter: &mut impl Adapter, queue: u32, port: usize) -> io::Result<u32> {
    let place = place(adapter, queue, port)?;
    let Ok(found) = ask(adapter, GET_RULE, place) else { return Ok(place) };
    let is_like = |ip: IpAddr| {
        let ours = rule((ip, 0).into(), queue, place);
        word(&found, FLOW) == word(&ours, FLOW) && found[MASKS..PLACE] == ours[MASKS..PLACE]
    };
    if !(is_like([0; 4].into()) || is_like([0_u8; 16].into())) {
        return Err(io::Error::other(format!("rule {place} is somebody else's")));
    }
    ask(adapter, DELETE_RULE, place).map(|_| place)
}

fn insert(adapter: &mut impl Adapter, to: SocketAddr, queue: u32, port: usize) -> io::Result<()> {
    let place = remove(adapter, queue, port)?;
    adapter(&mut rule(to, queue, place))
}

/// How many queues receive.
pub fn queues(interface: &Link) -> u32 {
    ask(&mut adapter(interface), GET_CHANNELS, 0)
        .map_or(1, |it| (word(&it, 20) + word(&it, 32)).max(1))
}

pub fn steer(interface: &Link, to: SocketAddr, queue: u32, port: usize) -> io::Result<()> {
    insert(&mut adapter(interface), to, queue, port)
}

pub fn clear(interface: &Link, queue: u32, port: usize) {
    let _ = remove(&mut adapter(interface), queue, port);
}

/// For the first to use the interface.
pub fn clear_all(interface: &Link) {
    if place(&mut adapter(interface), 0, 0).is_ok() {
        (0..queues(interface))
            .for_each(|queue| (0..PORTS).for_each(|port| clear(interface, queue, port)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Keeps 64 rules, as a driver does.
    fn table(rules: &mut BTreeMap<u32, EthtoolRequest>) -> impl Adapter {
        |request| {
            let (place, absent) = (word(request, PLACE), io::ErrorKind::NotFound);
            match word(request, 0) {
                COUNT_RULES => {
                    request[TABLE_SIZE..][..4].copy_from_slice(&(64_u32 | 1 << 31).to_ne_bytes())
                }
                GET_RULE => *request = *rules.get(&place).ok_or(absent)?,
                DELETE_RULE => _ = rules.remove(&place).ok_or(absent)?,
                _ => _ = rules.insert(place, *request),
            }
            Ok(())
        }
    }

    #[test]
    fn a_rule_that_was_left_is_replaced_or_cleared_and_somebody_elses_is_not() {
        let (mut rules, [old, new]) =
            (BTreeMap::new(), ["[fd00::1]:7", "10.0.0.1:9"].map(|it| it.parse().unwrap()));
        insert(&mut table(&mut rules), old, 2, 1).unwrap();
        insert(&mut table(&mut rules), new, 2, 1).unwrap();
        assert_eq!(Vec::from_iter(rules.keys()), [&46]);
        assert_eq!(rules[&46][VALUES..][..12], [0, 0, 0, 0, 10, 0, 0, 1, 0, 0, 0, 9]);
        remove(&mut table(&mut rules), 2, 1).unwrap();
        assert!(rules.is_empty());

        rules.insert(46, rule(old, 5, 46));
        assert!(
            insert(&mut table(&mut rules), new, 2, 1)
                .unwrap_err()
                .to_string()
                .contains("somebody else's")
        );
        assert_eq!(rules[&46], rule(old, 5, 46));
        assert!(
            insert(&mut table(&mut rules), new, 8, 0)
                .unwrap_err()
                .to_string()
                .contains("too small")
        );
    }
}
