//! A subnet as it is cabled: switches, hosts and what hangs on each port.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::rate::Rate;

/// An index into [`Fabric::switches`].
pub type SwitchId = usize;
/// An index into [`Fabric::hosts`].
pub type HostId = usize;
pub type Port = u8;
pub type Lid = u16;

pub const MAX_UNICAST_LID: Lid = 0xBFFF;
pub const MULTICAST_LIDS: RangeInclusive<Lid> = 0xC000..=0xFFFE;

#[derive(Clone)]
pub struct Fabric {
    pub switches: Vec<Switch>,
    pub hosts: Vec<Host>,
}

#[derive(Clone)]
pub struct Switch {
    pub endpoint: Endpoint,
    /// By port number. Port 0 is the switch itself and has no cable.
    pub ports: Vec<Peer>,
    /// By port number, where the topology tells.
    pub rates: Arc<[Option<Rate>]>,
}

/// One cabled port of a channel adapter or router, or an aggregation node: a subnet manager routes
/// them all alike.
#[derive(Clone)]
pub struct Host {
    pub endpoint: Endpoint,
    pub attached: SwitchPort,
}

/// What a LID addresses: a host, or port 0 of a switch.
#[derive(Clone)]
pub struct Endpoint {
    pub kind: Kind,
    pub node_guid: u64,
    pub port_guid: u64,
    pub lid: Lid,
    pub lmc: u8,
    pub description: Arc<str>,
    /// The description, with the GUID where the description alone does not tell it from others.
    pub label: Arc<str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Adapter,
    Router,
    /// The adapter inside a switch that does SHARP reductions. It talks only along SHARP's trees.
    AggregationNode,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SwitchPort {
    pub switch: SwitchId,
    pub port: Port,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    None,
    Switch(SwitchPort),
    Host(HostId),
}

impl Fabric {
    pub fn peer(&self, at: SwitchPort) -> Peer {
        self.switches[at.switch].peer(at.port)
    }

    pub fn rate(&self, at: SwitchPort) -> Option<Rate> {
        *self.switches[at.switch].rates.get(usize::from(at.port))?
    }

    /// The ports of a switch that lead to a switch.
    pub fn trunk_ports(&self, switch: SwitchId) -> impl Iterator<Item = SwitchPort> {
        self.switches[switch].links().map(move |(port, _)| SwitchPort { switch, port })
    }

    /// The ports of a switch that lead to a host, other than an aggregation node.
    pub fn host_ports(&self, switch: SwitchId) -> impl Iterator<Item = SwitchPort> {
        let hosts = self.switches[switch].hosts().map(|(_, host)| &self.hosts[host]);
        hosts.filter(|it| !it.is_aggregation_node()).map(|it| it.attached)
    }

    /// How many hosts there are, other than aggregation nodes.
    pub fn host_count(&self) -> usize {
        self.hosts.iter().filter(|it| !it.is_aggregation_node()).count()
    }

    pub fn active_hosts(&self) -> impl Iterator<Item = (HostId, &Host)> {
        self.hosts.iter().enumerate().filter(|(_, it)| it.is_active())
    }

    /// Every endpoint, with the switch port that packets for it finally leave by.
    pub fn endpoints(&self) -> impl Iterator<Item = (&Endpoint, SwitchPort)> {
        let switches = self.switches.iter().enumerate();
        let switches = switches.map(|(switch, it)| (&it.endpoint, SwitchPort { switch, port: 0 }));
        switches.chain(self.hosts.iter().map(|host| (&host.endpoint, host.attached)))
    }

    pub fn endpoints_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        let switches = self.switches.iter_mut().map(|switch| &mut switch.endpoint);
        switches.chain(self.hosts.iter_mut().map(|host| &mut host.endpoint))
    }

    /// Gives a free LID to each endpoint that has none.
    pub fn make_up_lids(&mut self) {
        let assigned = self.endpoints().filter(|(it, _)| it.lid != 0);
        let taken: HashSet<_> = assigned.flat_map(|(it, _)| it.lids()).collect();
        let free = (1..=MAX_UNICAST_LID).filter(|lid| !taken.contains(lid));
        for (endpoint, lid) in self.endpoints_mut().filter(|it| it.lid == 0).zip(free) {
            (endpoint.lid, endpoint.lmc) = (lid, 0);
        }
    }

    /// The endpoints by LID, up to the highest in use.
    pub fn by_lid(&self) -> Vec<Option<(&Endpoint, SwitchPort)>> {
        let highest = self.endpoints().map(|(it, _)| *it.lids().end()).max().unwrap_or(0);
        let mut owners = vec![None; usize::from(highest) + 1];
        for (endpoint, at) in self.endpoints().filter(|(it, _)| it.lid != 0) {
            endpoint.lids().for_each(|lid| owners[usize::from(lid)] = Some((endpoint, at)));
        }
        owners
    }

    pub fn switch_with_guid(&self, guid: u64) -> Option<SwitchId> {
        self.switches.iter().position(|switch| switch.endpoint.node_guid == guid)
    }

    /// Each cable between switches, once.
    pub fn cables(&self) -> impl Iterator<Item = (SwitchPort, SwitchPort)> {
        let ends = self.switches.iter().enumerate().flat_map(|(switch, it)| {
            it.links().map(move |(port, far)| (SwitchPort { switch, port }, far))
        });
        ends.filter(|(near, far)| near < far)
    }

    /// A port in the form that `--fail-link` takes.
    pub fn port_name(&self, at: SwitchPort) -> String {
        format!("{}:{}", self.switches[at.switch], at.port)
    }

    /// The cable on a port, by both its ends.
    pub fn cable_name(&self, at: SwitchPort) -> String {
        match self.peer(at) {
            Peer::Switch(far) => format!("{} to {}", self.port_name(at), self.port_name(far)),
            Peer::Host(host) => format!("{} to {}", self.port_name(at), self.hosts[host]),
            Peer::None => self.port_name(at),
        }
    }
}

impl Switch {
    pub fn port_count(&self) -> Port {
        (self.ports.len() - 1) as Port
    }

    pub fn peer(&self, port: Port) -> Peer {
        self.ports.get(usize::from(port)).copied().unwrap_or(Peer::None)
    }

    /// The ports that lead to a switch, ascending, each with its far end.
    pub fn links(&self) -> impl Iterator<Item = (Port, SwitchPort)> {
        self.ports.iter().enumerate().filter_map(|(port, peer)| match peer {
            Peer::Switch(far) => Some((port as Port, *far)),
            _ => None,
        })
    }

    /// The ports that lead to a host, ascending.
    pub fn hosts(&self) -> impl Iterator<Item = (Port, HostId)> {
        self.ports.iter().enumerate().filter_map(|(port, peer)| match peer {
            Peer::Host(host) => Some((port as Port, *host)),
            _ => None,
        })
    }
}

impl Host {
    pub fn is_aggregation_node(&self) -> bool {
        self.endpoint.kind == Kind::AggregationNode
    }

    /// Whether it is one of the hosts that all talk to each other.
    pub fn is_active(&self) -> bool {
        !self.is_aggregation_node() && self.endpoint.lid != 0
    }
}

impl Endpoint {
    pub fn lids(&self) -> RangeInclusive<Lid> {
        self.lid..=self.lid + ((1 << self.lmc) - 1)
    }
}

impl fmt::Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.endpoint.label)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.endpoint.label)
    }
}
