//! What a routing engine leaves in a subnet, whichever engine it was.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::check::Fault;
use super::topology::{Host, HostId, Lid, Port, SwitchId};

/// A service level, 0 to 15.
pub type Sl = u8;
/// A virtual lane, 0 to 15.
pub type Vl = u8;

/// A forwarding table's mark for a LID that it cannot reach.
pub const NO_PORT: Port = 255;
/// A packet mapped to the management lane is dropped.
pub const DROP_VL: Vl = 15;

/// For each multicast LID, the ports that each switch of its tree copies a packet to.
pub type MulticastTables = BTreeMap<Lid, BTreeMap<SwitchId, Vec<Port>>>;

pub trait Tables {
    /// Whether all hosts of one switch send with the same SLs and VLs, so one can stand for all.
    fn neighbours_send_alike(&self) -> bool;

    /// The hosts to follow routes to. Between them they stand for all active hosts.
    fn destinations(&self) -> Vec<Destination>;

    /// The output port of every switch for this LID.
    fn ports_towards(&self, lid: Lid) -> &[Port];

    /// Whether a fault may be one of the dump alone, and not of the fabric.
    fn is_in_doubt(&self, _: Fault, _: Lid) -> bool {
        false
    }

    /// The SLs of the paths from a host to one of the LIDs of another, as a set of bits.
    fn path_sls(&self, source: HostId, destination: HostId, lid: Lid) -> u16;

    fn switch_vl(&self, switch: SwitchId, input: Port, output: Port, sl: Sl) -> Option<Vl>;

    fn host_vl(&self, host: HostId, sl: Sl) -> Option<Vl>;
}

pub struct Destination {
    pub host: HostId,
    /// Those of its LIDs whose routes may differ.
    pub lids: RangeInclusive<Lid>,
    /// How many hosts of its switch, itself included, are reached by the very same links and lanes.
    pub stands_for: u64,
}

impl Destination {
    /// One that stands for itself alone, with all its LIDs.
    pub fn single((host, it): (HostId, &Host)) -> Self {
        Self { host, lids: it.endpoint.lids(), stands_for: 1 }
    }
}

/// The positions of the bits that are set, ascending.
pub fn bits(mut set: u16) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as u8);
        set &= set.wrapping_sub(1);
        lowest
    })
}
