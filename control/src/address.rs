//! How nodes and workers are named, and found.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Error;
use crate::text::list;

const FORMAT: u8 = 1;

/// Random, so that a restarted process is another node.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct NodeId(pub u64);

impl NodeId {
    /// Stands for whichever node listens at a `host:port`.
    pub const ANY: Self = Self(0);
}

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// A worker's number in its node. None is used twice.
pub type WorkerId = u32;

/// One worker of one node.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub struct Identity {
    pub node: NodeId,
    pub worker: WorkerId,
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.node, self.worker)
    }
}

/// Where a node's control socket can be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, BorshSerialize, BorshDeserialize)]
pub struct Locator {
    port: u16,
    /// IPv4 addresses are mapped into IPv6, and zeros stand for none. One that starts with [`PACKED`] has
    /// two more IPv4 addresses in bytes 4 to 11.
    ips: [[u8; 16]; 2],
}

/// How a multicast address starts, which no node has.
const PACKED: [u8; 4] = [0xff, 0, 0, 0];

impl Locator {
    /// How many addresses there is always room for.
    pub const BEST: usize = 2;

    /// Keeps the first two of `ips`. Each of those that is of IPv4 leaves room for two more of IPv4.
    pub fn new(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Self {
        let (mut locator, mut ips) = (Self { port, ..Self::default() }, ips.into_iter());
        for (place, ip) in locator.ips.iter_mut().zip(&mut ips) {
            *place = to_ipv6(ip).octets();
        }
        let mut more = ips.filter_map(|ip| to_ipv6(ip).to_ipv4_mapped()).map(|ip| ip.octets());
        for place in &mut locator.ips {
            if Ipv6Addr::from(*place).to_ipv4_mapped().is_some()
                && let Some(next) = more.next()
            {
                place[..12].copy_from_slice(
                    [PACKED, next, more.next().unwrap_or_default()].as_flattened(),
                );
            }
        }
        locator
    }

    /// Best first.
    pub fn endpoints(self) -> impl Iterator<Item = SocketAddr> {
        let unpack = |place: [u8; 16]| match place.as_chunks().0 {
            &[PACKED, second, third, first] => [first, second, third].map(IpAddr::from),
            _ => [place, [0; 16], [0; 16]].map(|it| Ipv6Addr::from(it).to_canonical()),
        };
        let [[first, third, fourth], [second, fifth, sixth]] = self.ips.map(unpack);
        let ips = [first, second, third, fourth, fifth, sixth].into_iter();
        ips.filter(|ip| !ip.is_unspecified()).map(move |ip| SocketAddr::new(ip, self.port))
    }
}

pub fn to_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// All that is needed to send to a worker, in 64 bytes.
///
/// Whoever has the bytes may send to the worker, so hand them only to its peers. Printing an
/// address leaves out the secret that proves this right.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address([u8; Self::LEN]);

#[derive(BorshSerialize, BorshDeserialize)]
struct Fields {
    magic: u8,
    format: u8,
    locator: Locator,
    identity: Identity,
    secret: [u8; 16],
}

impl Address {
    /// The length of every address, in bytes.
    pub const LEN: usize = 64;
    const MAGIC: u8 = b'S';

    pub(crate) fn new(identity: Identity, locator: Locator, secret: [u8; 16]) -> Self {
        let fields = Fields { magic: Self::MAGIC, format: FORMAT, locator, identity, secret };
        let mut bytes = [0; Self::LEN];
        fields.serialize(&mut &mut bytes[..]).expect("the fields take 64 bytes");
        Self(bytes)
    }

    /// The bytes to hand to a peer. They are the same on every architecture.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let refuse = |reason| Err(Error::BadAddress(reason));
        let Ok(address) = bytes.try_into().map(Self) else {
            return refuse("an address is exactly 64 bytes long; pass all of it, and no more");
        };
        let Fields { magic, format, identity, .. } = address.fields();
        if magic != Self::MAGIC || identity.node == NodeId::ANY {
            return refuse("they do not look like one; pass the bytes that the worker gave");
        }
        if format != FORMAT {
            return refuse("their format is another release's; upgrade the older end");
        }
        Ok(address)
    }

    fn fields(&self) -> Fields {
        borsh::from_slice(&self.0).expect("any 64 bytes make the fields")
    }

    /// The address of another worker of the same node.
    pub(crate) fn sibling(&self, worker: WorkerId) -> Self {
        Self::new(Identity { worker, ..self.identity() }, self.locator(), self.secret())
    }

    pub(crate) fn identity(&self) -> Identity {
        self.fields().identity
    }

    pub(crate) fn locator(&self) -> Locator {
        self.fields().locator
    }

    pub(crate) fn secret(&self) -> [u8; 16] {
        self.fields().secret
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at {}", self.identity(), list(self.locator().endpoints()))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Address({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address() -> Address {
        let ips = ["10.0.0.1", "fd00::2"].map(|ip| ip.parse().unwrap());
        Address::new(Identity { node: NodeId(0xabc), worker: 3 }, Locator::new(ips, 7000), [9; 16])
    }

    #[test]
    fn an_address_survives_its_bytes_and_prints_no_secret() {
        let copy = Address::from_bytes(&address().to_bytes()).unwrap();
        assert_eq!((size_of::<Address>(), copy.secret()), (64, [9; 16]));
        let printed = "Address(0000000000000abc/3 at 10.0.0.1:7000, [fd00::2]:7000)";
        assert_eq!(format!("{copy:?}"), printed);
    }

    #[test]
    fn a_locator_keeps_its_first_two_addresses_and_those_of_ipv4_that_fit() {
        let kept = |ips: &str| {
            let locator = Locator::new(ips.split(' ').map(|ip| ip.parse().unwrap()), 1);
            Vec::from_iter(locator.endpoints().map(|it| it.ip().to_string())).join(" ")
        };
        let six = "1.0.0.1 2.0.0.1 3.0.0.1 4.0.0.1 5.0.0.1 6.0.0.1";
        assert_eq!(kept(&format!("{six} 7.0.0.1")), six);
        assert_eq!(kept("fd00::1 2.0.0.1 fd00::3 4.0.0.1"), "fd00::1 2.0.0.1 4.0.0.1");
        assert_eq!(kept("fd00::1 fd00::2 3.0.0.1"), "fd00::1 fd00::2");
    }

    #[test]
    fn other_bytes_are_refused_with_the_reason() {
        let refusal = |bytes: &[u8]| Address::from_bytes(bytes).unwrap_err().to_string();
        let mut bytes = address().to_bytes();
        assert!(refusal(&bytes[1..]).contains("exactly 64 bytes"));
        assert!(refusal(&[0; 64]).contains("do not look like one"));
        bytes[1] += 1;
        assert!(refusal(&bytes).contains("another release"));
    }
}
