//! An exact model of OpenSM's torus-2QoS routing engine.

mod cell;
pub mod config;
mod damage;
pub mod geometry;
mod lanes;
pub mod layout;
mod multicast;
pub mod placement;
mod unicast;

use config::Config;
use geometry::Position;
pub use lanes::Lanes;
use layout::Layout;
use multicast::MasterTree;
use unicast::Forwarding;

use super::tables::{Destination, MulticastTables, Sl, Tables, Vl};
use super::topology::{Fabric, HostId, Lid, Port, SwitchId, SwitchPort};
use super::wording::listed;

/// The members of each multicast group, by the switch port that each hangs on.
pub type Groups = std::collections::BTreeMap<Lid, Vec<SwitchPort>>;

/// Why OpenSM would produce no tables at all.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

macro_rules! refuse {
    ($($cause:tt)*) => {
        return Err(Refusal(format!($($cause)*)))
    };
}
use refuse;

/// A fabric as the engine routes it.
pub struct Routing<'f> {
    pub layout: Layout<'f>,
    pub lanes: Lanes,
    forwarding: Forwarding,
    tree: MasterTree,
    host_positions: Vec<Option<Position>>,
}

/// Gives each switch the coordinates that OpenSM would.
pub fn place<'f>(fabric: &'f Fabric, config: &Config) -> Result<Layout<'f>, Refusal> {
    placement::place(fabric, config.shape, placement::usable_seed(fabric, config)?)
}

impl<'f> Routing<'f> {
    pub fn compute(fabric: &'f Fabric, config: &Config, lanes: Lanes) -> Result<Self, Refusal> {
        if lanes.switch_vls < 2 {
            refuse!("links between switches need at least 2 data VLs");
        }
        let layout = place(fabric, config)?;
        let routed = damage::check(&layout, config).and_then(|()| {
            Ok((MasterTree::span(&layout)?, Forwarding::compute(&layout, &config.port_order)?))
        });
        let (tree, forwarding) = routed.map_err(|refusal| refusal.naming_unplaced(&layout))?;
        let host_positions =
            fabric.hosts.iter().map(|it| layout.position(it.attached.switch)).collect();
        Ok(Self { layout, lanes, forwarding, tree, host_positions })
    }

    pub fn multicast_root(&self) -> SwitchId {
        self.tree.root
    }

    pub fn multicast(&self, groups: &Groups) -> MulticastTables {
        let trees = groups
            .iter()
            .map(|(&mlid, members)| (mlid, self.tree.group(&self.layout, mlid, members)));
        trees.collect()
    }

    /// A host on an unplaced switch has no path but to itself, and that on SL 0.
    pub fn path_sl(&self, source: HostId, destination: HostId) -> Option<Sl> {
        match (self.host_positions[source], self.host_positions[destination]) {
            (Some(from), Some(to)) => Some(self.lanes.path_sl(&self.layout.shape, from, to)),
            _ => (source == destination).then_some(0),
        }
    }

    pub fn vl(&self, switch: SwitchId, input: Port, output: Port, sl: Sl) -> Vl {
        let direction = |port| self.layout.direction(SwitchPort { switch, port });
        self.lanes.switch_vl(direction(input), direction(output), sl)
    }
}

impl Refusal {
    /// A switch that is alive but unplaced counts as missing, which would puzzle without this.
    fn naming_unplaced(mut self, layout: &Layout) -> Self {
        if layout.unplaced().next().is_some() {
            let names = listed(layout.unplaced().map(|switch| layout.name(switch)));
            self.0 += &format!("; alive, but given no position: {names}");
        }
        self
    }
}

impl Tables for Routing<'_> {
    fn neighbours_send_alike(&self) -> bool {
        true
    }

    fn destinations(&self) -> Vec<Destination> {
        let fabric = self.layout.fabric;
        let mut destinations: Vec<Destination> = Vec::new();
        for (id, switch) in fabric.switches.iter().enumerate() {
            let first = destinations.len();
            for (_, host) in switch.hosts().filter(|&(_, host)| fabric.hosts[host].is_active()) {
                let lid = fabric.hosts[host].endpoint.lid;
                let ports = self.ports_towards(lid);
                let twin = destinations[first..].iter_mut().find(|known| {
                    let others = self.ports_towards(*known.lids.start());
                    ports[..id] == others[..id] && ports[id + 1..] == others[id + 1..]
                });
                match twin {
                    Some(twin) => twin.stands_for += 1,
                    None => destinations.push(Destination { host, lids: lid..=lid, stands_for: 1 }),
                }
            }
        }
        destinations
    }

    fn ports_towards(&self, lid: Lid) -> &[Port] {
        self.forwarding.ports_towards(lid)
    }

    fn path_sls(&self, source: HostId, destination: HostId, _: Lid) -> u16 {
        self.path_sl(source, destination).map_or(0, |sl| 1 << sl)
    }

    fn switch_vl(&self, switch: SwitchId, input: Port, output: Port, sl: Sl) -> Option<Vl> {
        Some(self.vl(switch, input, output, sl))
    }

    fn host_vl(&self, _: HostId, sl: Sl) -> Option<Vl> {
        Some(self.lanes.host_vl(sl))
    }
}
