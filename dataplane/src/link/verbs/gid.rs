//! Choosing the entry of a port's GID table to send from.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::Network;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gid {
    pub index: u8,
    pub network: Network,
    pub address: Ipv6Addr,
}

impl Gid {
    /// The same address, wherever `table` has it.
    pub(super) fn find_in(&self, table: &[Self]) -> Option<Self> {
        let same =
            table.iter().filter(|it| (it.network, it.address) == (self.network, self.address));
        same.min_by_key(|it| it.index != self.index).copied()
    }

    /// Peers know this first GID, or else the `present` one, so a better one is no reason to move.
    /// But a worse one has only stood in while the interface had no address.
    pub(super) fn to_keep(self, present: Self, table: &[Self]) -> Option<Self> {
        self.find_in(table).or(present.find_in(table).filter(|it| it.merit().0 <= self.merit().0))
    }

    /// Lower is better.
    fn merit(&self) -> (u8, &'static str) {
        match (self.network, self.address.to_canonical()) {
            (Network::InfiniBand, _) => (0, "it is the port's own GID"),
            (Network::RoceV2, IpAddr::V4(ip)) if !ip.is_link_local() => {
                (1, "it is RoCE v2 with a routable IPv4 address")
            }
            (Network::RoceV2, IpAddr::V6(ip)) if !ip.is_unicast_link_local() => {
                (2, "it is RoCE v2 with a routable IPv6 address, and none has such an IPv4 address")
            }
            (Network::RoceV2, _) => {
                (3, "it is RoCE v2, though link-local: the interface has no routable address")
            }
            (Network::RoceV1, _) => (4, "the port offers only RoCE v1, which routers do not pass"),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({}, {})", self.index, self.address.to_canonical(), self.network)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidChoice {
    pub gid: Gid,
    pub reason: &'static str,
}

impl GidChoice {
    /// The entry at `wanted`, or else the most routable.
    pub fn among(table: &[Gid], wanted: Option<u8>) -> Result<Self, String> {
        let Some(best) = table.iter().min_by_key(|gid| (gid.merit().0, gid.index)) else {
            return Err("its GID table is empty; give its network interface an address".into());
        };
        let Some(wanted) = wanted else { return Ok(Self { gid: *best, reason: best.merit().1 }) };
        match table.iter().find(|gid| gid.index == wanted) {
            Some(&gid) => Ok(Self { gid, reason: "the settings name it" }),
            None => {
                let candidates: Vec<_> = table.iter().map(Gid::to_string).collect();
                Err(format!(
                    "there is no GID at index {wanted}; leave the index unset, or choose from {}",
                    candidates.join(", ")
                ))
            }
        }
    }
}

impl fmt::Display for GidChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GID {}, because {}", self.gid, self.reason)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Network::{RoceV1, RoceV2};

    fn table() -> Vec<Gid> {
        [
            (0, RoceV1, "fe80::1"),
            (1, RoceV2, "fe80::1"),
            (4, RoceV1, "::ffff:192.0.2.1"),
            (5, RoceV2, "::ffff:169.254.0.1"),
            (7, RoceV2, "2001:db8::1"),
            (9, RoceV2, "::ffff:192.0.2.1"),
        ]
        .map(|(index, network, text)| Gid { index, network, address: text.parse().unwrap() })
        .into()
    }

    #[test]
    fn the_most_routable_entry_wins_in_a_table_with_holes() {
        let chosen = |entries| GidChoice::among(&table()[..entries], None).unwrap();
        assert_eq!([6, 5, 4, 1].map(|entries| chosen(entries).gid.index), [9, 7, 1, 0]);
        assert_eq!(
            chosen(6).to_string(),
            "GID 9 (192.0.2.1, RoCE v2), because it is RoCE v2 with a routable IPv4 address"
        );
    }

    #[test]
    fn the_first_address_is_kept_and_a_worse_one_only_stands_in() {
        let table = table();
        let kept =
            |first: Gid, present: usize| first.to_keep(table[present], &table).map(|it| it.index);
        let gone = Gid { address: "::ffff:192.0.2.9".parse().unwrap(), ..table[5] };
        assert_eq!([kept(table[1], 5), kept(gone, 5), kept(gone, 1)], [Some(1), Some(9), None]);
    }

    #[test]
    fn an_override_is_obeyed_or_refused_with_the_candidates() {
        assert_eq!(GidChoice::among(&table(), Some(4)).unwrap().gid.network, RoceV1);
        let error = GidChoice::among(&table(), Some(2)).unwrap_err();
        assert!(error.contains("index 2") && error.contains("7 (2001:db8::1, RoCE v2)"), "{error}");
        assert!(GidChoice::among(&[], None).unwrap_err().contains("empty"));
    }
}
