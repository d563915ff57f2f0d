//! How ports describe themselves, which can reach which, and the attributes of the path.

use std::fmt;
use std::net::Ipv6Addr;

use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Gid;

/// Set in the P_Key of a partition's full members.
pub(super) const FULL_MEMBER: u16 = 0x8000;
const HOP_LIMIT: u8 = 64;
/// The bits of a traffic class that ask switches to mark congestion, and ECT(0), one way to.
const ECN: u8 = 0b11;
const ECN_CAPABLE: u8 = 0b10;
/// Datagrams to a group are addressed to this queue pair.
pub(super) const GROUP_QUEUE_PAIR: u32 = 0xff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Network {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// All that a peer needs to send to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub network: Network,
    pub gid: Ipv6Addr,
    /// Zero on RoCE.
    pub lid: u16,
    /// Whether the port needs a global route header even within its subnet.
    pub needs_grh: bool,
    pub pkey: u16,
    pub qkey: u32,
    pub queue_pair: u32,
    pub mtu: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    network: u8,
    needs_grh: u8,
    lid: U16,
    pkey: U16,
    mtu: U16,
    qkey: U32,
    queue_pair: U32,
    gid: [u8; 16],
}

impl Endpoint {
    pub fn to_bytes(&self) -> [u8; size_of::<Encoded>()] {
        zerocopy::transmute!(Encoded {
            network: self.network as u8,
            needs_grh: self.needs_grh.into(),
            lid: self.lid.into(),
            pkey: self.pkey.into(),
            mtu: self.mtu.into(),
            qkey: self.qkey.into(),
            queue_pair: self.queue_pair.into(),
            gid: self.gid.octets(),
        })
    }

    /// Refuses the management and multicast queue pairs, and privileged Q_Keys.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (encoded, _) = Encoded::read_from_prefix(bytes).ok()?;
        let networks = [Network::InfiniBand, Network::RoceV1, Network::RoceV2];
        let endpoint = Self {
            network: *networks.get(usize::from(encoded.network))?,
            gid: encoded.gid.into(),
            lid: encoded.lid.get(),
            needs_grh: encoded.needs_grh != 0,
            pkey: encoded.pkey.get(),
            qkey: encoded.qkey.get(),
            queue_pair: encoded.queue_pair.get(),
            mtu: encoded.mtu.get(),
        };
        let is_sound = (2..GROUP_QUEUE_PAIR).contains(&endpoint.queue_pair)
            && endpoint.qkey >> 31 == 0
            && (256..=4096).contains(&endpoint.mtu);
        is_sound.then_some(endpoint)
    }

    /// The largest datagram between the two ports, or why there is none. Both ends get the same.
    pub fn reach(&self, remote: &Self) -> Result<usize, String> {
        let on_infiniband = self.network == Network::InfiniBand;
        let is_ipv4 = |end: &Self| end.gid.to_ipv4_mapped().is_some();
        let obstacle = if self.network != remote.network {
            "they are on different kinds of network; choose matching devices and GID indexes"
        } else if on_infiniband && self.subnet() != remote.subnet() {
            "they are in different subnets; choose ports of one subnet"
        } else if !on_infiniband && is_ipv4(self) != is_ipv4(remote) {
            "one is IPv4 and the other IPv6; choose GID indexes of one family"
        } else if (self.pkey ^ remote.pkey) & !FULL_MEMBER != 0 {
            "they are in different partitions; set the same P_Key at both ends"
        } else if (self.pkey | remote.pkey) & FULL_MEMBER == 0 {
            "both are limited members of their partition; make one a full member"
        } else {
            return Ok(self.mtu.min(remote.mtu).into());
        };
        Err(format!("{self} cannot reach {remote}: {obstacle}"))
    }

    fn subnet(&self) -> u64 {
        (self.gid.to_bits() >> 64) as u64
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({}, ", self.gid.to_canonical(), self.network)?;
        if self.network == Network::InfiniBand {
            write!(formatter, "LID {}, ", self.lid)?;
        }
        write!(formatter, "P_Key {:#06x})", self.pkey)
    }
}

/// The path to one destination, from the settings or from a path record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Path {
    pub service_level: u8,
    /// Which of the port's LIDs to send from.
    pub source_path_bits: u8,
    /// Which of the destination's LIDs to send to.
    pub destination_path_bits: u8,
    /// An `ibv_rate`. Zero is no limit.
    pub static_rate: u8,
    pub traffic_class: u8,
}

impl Path {
    /// `lmc` is how many low bits of the port's LID are the sender's to choose.
    pub(super) fn check(&self, network: Network, lmc: u8) -> Result<(), String> {
        let Self { service_level, source_path_bits, .. } = *self;
        let top_level = if network == Network::InfiniBand { 15 } else { 7 };
        let top_bits = (1u32 << lmc.min(7)) - 1;
        if service_level > top_level {
            Err(format!("{network} has no service level {service_level}; choose 0 to {top_level}"))
        } else if network == Network::InfiniBand && u32::from(source_path_bits) > top_bits {
            Err(format!(
                "source path bits {source_path_bits} do not fit the port's LMC of {lmc}; \
                 choose 0 to {top_bits}"
            ))
        } else {
            Ok(())
        }
    }
}

/// All that tells one address handle from another. A port's queue pairs share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    port: u8,
    pub gid: Ipv6Addr,
    lid: u16,
    /// If packets carry a global route header.
    source: Option<Gid>,
    hop_limit: u8,
    path: Path,
}

impl Route {
    pub fn new(port: u8, gid_index: u8, local: &Endpoint, remote: &Endpoint, path: Path) -> Self {
        let is_roce = local.network != Network::InfiniBand;
        let source = Gid { index: gid_index, network: local.network, address: local.gid };
        let source = (is_roce || local.needs_grh || remote.needs_grh).then_some(source);
        let (lid, mut path) = match is_roce {
            true => (0, Path { source_path_bits: 0, destination_path_bits: 0, ..path }),
            false => (remote.lid, path),
        };
        // Linux does this for its own address handles, but libmlx5 copies the byte as it is.
        if local.network == Network::RoceV2 && path.traffic_class & ECN == 0 {
            path.traffic_class |= ECN_CAPABLE;
        }
        Self { port, gid: remote.gid, lid, source, hop_limit: HOP_LIMIT, path }
    }

    pub fn within(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// The route by another LID or path, if that is to the same one of the port's LIDs.
    pub fn by(self, lid: u16, path: Path) -> Self {
        if path.destination_path_bits != self.path.destination_path_bits {
            return self;
        }
        Self { lid, path, ..self }
    }

    /// The route to take instead, if its source has another index in `table`.
    pub fn moved_in(self, table: &[Gid]) -> Option<Self> {
        let source = Some(self.source?.find_in(table)?);
        (source != self.source).then_some(Self { source, ..self })
    }

    pub fn attributes(&self) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: self.gid.octets() },
                flow_label: 0,
                sgid_index: self.source.map_or(0, |gid| gid.index),
                hop_limit: self.hop_limit,
                traffic_class: self.path.traffic_class,
            },
            dlid: self.lid | u16::from(self.path.destination_path_bits),
            sl: self.path.service_level,
            src_path_bits: self.path.source_path_bits,
            static_rate: self.path.static_rate,
            is_global: self.source.is_some().into(),
            port_num: self.port,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: Path = Path {
        service_level: 5,
        source_path_bits: 3,
        destination_path_bits: 1,
        static_rate: 16,
        traffic_class: 0x68,
    };

    fn endpoint(network: Network, gid: &str, lid: u16) -> Endpoint {
        let gid = gid.parse().unwrap();
        Endpoint {
            network,
            gid,
            lid,
            needs_grh: false,
            pkey: 0xffff,
            qkey: 7,
            queue_pair: 17,
            mtu: 4096,
        }
    }

    fn infiniband(lid: u16) -> Endpoint {
        endpoint(Network::InfiniBand, &format!("fe80::2:{lid}"), lid)
    }

    fn roce(gid: &str) -> Endpoint {
        endpoint(Network::RoceV2, gid, 0)
    }

    #[test]
    fn an_infiniband_route_carries_the_lid_and_the_path() {
        let made = Route::new(2, 0, &infiniband(4), &infiniband(40), PATH).attributes();
        assert_eq!((made.port_num, made.dlid, made.is_global), (2, 41, 0));
        assert_eq!((made.sl, made.src_path_bits, made.static_rate), (5, 3, 16));
        assert_eq!(made.grh.traffic_class, 0x68);
    }

    #[test]
    fn a_new_path_moves_only_the_routes_to_its_own_lid_of_the_port() {
        let route = Route::new(1, 0, &infiniband(4), &infiniband(40), PATH);
        assert_eq!(route.by(48, PATH).attributes().dlid, 49);
        assert_eq!(route.by(48, Path { destination_path_bits: 2, ..PATH }), route);
    }

    #[test]
    fn either_port_can_demand_a_global_route_header() {
        let (plain, demanding) = (infiniband(4), Endpoint { needs_grh: true, ..infiniband(40) });
        for (local, remote) in [(plain, demanding), (demanding, plain)] {
            let route = Route::new(1, 0, &local, &remote, PATH);
            assert_eq!((route.source.map(|it| it.index), route.gid), (Some(0), remote.gid));
            assert_eq!(
                (route.attributes().is_global, route.attributes().dlid),
                (1, remote.lid + 1)
            );
        }
    }

    #[test]
    fn a_roce_route_is_global_and_can_cross_routers() {
        let (local, remote) = (roce("::ffff:192.0.2.1"), roce("::ffff:192.0.2.2"));
        let made = Route::new(1, 3, &local, &remote, PATH).attributes();
        assert_eq!((made.is_global, made.dlid, made.src_path_bits), (1, 0, 0));
        assert_eq!(
            (made.grh.sgid_index, made.grh.hop_limit, made.grh.traffic_class),
            (3, 64, 0x6a)
        );
    }

    #[test]
    fn a_path_must_fit_the_port() {
        assert_eq!(PATH.check(Network::InfiniBand, 2), Ok(()));
        assert!(PATH.check(Network::InfiniBand, 1).unwrap_err().contains("0 to 1"));
        let high = Path { service_level: 8, ..Path::default() };
        assert_eq!(high.check(Network::InfiniBand, 0), Ok(()));
        assert!(high.check(Network::RoceV2, 0).unwrap_err().contains("0 to 7"));
    }

    #[test]
    fn ports_that_cannot_talk_say_why() {
        let with_pkey = |pkey| Endpoint { pkey, ..infiniband(1) };
        for (one, other, why) in [
            (infiniband(1), endpoint(Network::InfiniBand, "fe80:0:0:1::2", 2), "subnets"),
            (infiniband(1), roce("fe80::2"), "kinds of network"),
            (roce("::ffff:192.0.2.1"), roce("2001:db8::2"), "IPv4"),
            (with_pkey(0x8001), with_pkey(0x8002), "partitions"),
            (with_pkey(0x0001), with_pkey(0x0001), "limited"),
        ] {
            assert!(one.reach(&other).unwrap_err().contains(why), "{why}");
            assert!(other.reach(&one).is_err());
        }
        assert_eq!(with_pkey(0x0001).reach(&Endpoint { mtu: 1024, ..with_pkey(0x8001) }), Ok(1024));
        assert_eq!(roce("2001:db8:1::1").reach(&roce("2001:db8:2::1")), Ok(4096));
    }

    #[test]
    fn only_a_sound_endpoint_is_decoded() {
        let sound = Endpoint { needs_grh: true, ..infiniband(9) };
        assert_eq!(Endpoint::from_bytes(&sound.to_bytes()), Some(sound));
        assert_eq!(Endpoint::from_bytes(&sound.to_bytes()[..31]), None);
        for unsound in [
            Endpoint { queue_pair: 1, ..sound },
            Endpoint { queue_pair: 0xff_ffff, ..sound },
            Endpoint { qkey: 1 << 31, ..sound },
            Endpoint { mtu: 8192, ..sound },
        ] {
            assert_eq!(Endpoint::from_bytes(&unsound.to_bytes()), None);
        }
    }
}
