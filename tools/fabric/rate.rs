//! The width and speed of links, and the links that have less than their neighbours.

use std::fmt;

use itertools::Itertools;

use super::topology::{Fabric, Peer, SwitchId, SwitchPort};

/// Each with the Gbit/s of data on one lane.
const SPEEDS: [(&str, u16); 9] = [
    ("SDR", 2),
    ("DDR", 4),
    ("QDR", 8),
    ("FDR10", 10),
    ("FDR", 14),
    ("EDR", 25),
    ("HDR", 50),
    ("NDR", 100),
    ("XDR", 200),
];

/// Rates are ordered by the data that they carry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate {
    gigabits: u16,
    pub width: u8,
    /// An index into [`SPEEDS`].
    pub speed: u8,
}

pub struct SlowLink {
    pub at: SwitchPort,
    pub rate: Rate,
    /// The median of its neighbours.
    pub usual: Rate,
    /// An end that runs no link faster, and so may be of an older generation.
    pub slow_switch: Option<SwitchId>,
}

impl Rate {
    /// From `4xHDR`. None for what the tools print when they cannot tell, such as `4x???`.
    pub fn parse(word: &str) -> Option<Self> {
        let (width, speed) = word.split_once(['x', 'X'])?;
        let width: u8 = width.parse().ok()?;
        let speed = SPEEDS.iter().position(|(name, _)| name.eq_ignore_ascii_case(speed))?;
        Some(Self { gigabits: u16::from(width) * SPEEDS[speed].1, width, speed: speed as u8 })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", self.width, SPEEDS[usize::from(self.speed)].0)
    }
}

/// The links that carry less than at least half of their neighbours, the worst first.
///
/// A host's link is compared only with those of other hosts, since hosts often run slower than
/// the links between switches by design.
pub fn slow_links(fabric: &Fabric) -> Vec<SlowLink> {
    let switches = 0..fabric.switches.len();
    let trunks = switches.clone().map(|it| sorted_rates(fabric, fabric.trunk_ports(it)));
    let edges = switches.clone().map(|it| sorted_rates(fabric, fabric.host_ports(it)));
    let (trunks, edges) = (trunks.collect_vec(), edges.collect_vec());
    let all_edges = sorted_rates(fabric, switches.clone().flat_map(|it| fabric.host_ports(it)));
    let is_at_its_best = |switch: SwitchId, rate: Rate| {
        let rates = || trunks[switch].iter().chain(&edges[switch]);
        rates().count() > 1 && rates().all(|it| it.speed <= rate.speed)
    };

    let between_switches = fabric.cables().filter_map(|(at, far)| {
        let rate = fabric.rate(at)?;
        let ends = [at.switch, far.switch];
        let parallel = fabric.switches[at.switch].links().filter(|(_, to)| to.switch == far.switch);
        let parallel = parallel.filter_map(|(port, _)| fabric.rate(SwitchPort { port, ..at }));
        let of_trunks = ends.iter().filter_map(|&end| usual(&trunks[end], rate));
        let of_hosts = ends.iter().filter_map(|&end| edges[end].get(edges[end].len() / 2).copied());
        let usual = of_trunks.chain(of_hosts).chain(parallel).max()?;
        let slow_switch =
            ends.into_iter().find(|&end| rate.width >= usual.width && is_at_its_best(end, rate));
        Some(SlowLink { at, rate, usual, slow_switch })
    });
    let to_hosts = switches.flat_map(|it| fabric.host_ports(it)).filter_map(|at| {
        let rate = fabric.rate(at)?;
        let neighbours = if edges[at.switch].len() > 1 { &edges[at.switch] } else { &all_edges };
        Some(SlowLink { at, rate, usual: usual(neighbours, rate)?, slow_switch: None })
    });
    let share = |it: &SlowLink| 1000 * u32::from(it.rate.gigabits) / u32::from(it.usual.gigabits);
    let to_host = |it: &SlowLink| matches!(fabric.peer(it.at), Peer::Host(_));
    let slow = between_switches.chain(to_hosts).filter(|it| it.rate.gigabits < it.usual.gigabits);
    // The many links of an older switch must not hide one bad cable.
    slow.sorted_by_key(|it| (it.slow_switch.is_some(), share(it), to_host(it), it.at)).collect()
}

fn sorted_rates(fabric: &Fabric, ports: impl Iterator<Item = SwitchPort>) -> Vec<Rate> {
    ports.filter_map(|at| fabric.rate(at)).sorted().collect()
}

/// The upper median of the others in a sorted group, if it is above `own`, which is in the group.
fn usual(group: &[Rate], own: Rate) -> Option<Rate> {
    group.get(group.len().div_ceil(2)).copied().filter(|&median| median > own)
}
