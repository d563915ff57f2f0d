//! Follows the route between every ordered pair of hosts.
//!
//! Routes to one LID merge, so each is followed only until it joins one that is already known.
//! The work per destination is thus the number of switches, not that times the hops.

use super::dependencies::{Channel, Dependencies};
use super::{Fault, lane};
use crate::fabric::tables::{DROP_VL, Destination, NO_PORT, Sl, Tables, bits};
use crate::fabric::topology::{Fabric, HostId, Lid, Port, SwitchId, SwitchPort};

const MAX_EXAMPLES: usize = 10;

#[derive(Default)]
pub struct Unreachable {
    /// Ordered pairs of hosts.
    pub pairs: u64,
    pub examples: Vec<UnreachablePair>,
    /// Those pairs besides whose route leads out of what the dumps have.
    pub unchecked: u64,
}

pub struct UnreachablePair {
    pub source: HostId,
    pub destination: HostId,
    pub lid: Lid,
    pub fault: Fault,
}

pub fn follow(
    fabric: &Fabric,
    tables: &impl Tables,
    sources: impl Iterator<Item = HostId>,
    destinations: Vec<Destination>,
    dependencies: &mut Dependencies,
) -> Unreachable {
    let mut unreachable = Unreachable::default();
    let senders = Senders::grouped(fabric, sources, tables.neighbours_send_alike());
    let mut faults = Vec::new();
    let mut walker = Walker {
        fabric,
        tables,
        dependencies,
        visits: vec![[Visit::default(); 16]; fabric.switches.len()],
        faults: Vec::new(),
        trail: Vec::new(),
    };
    for destination in destinations {
        let last = fabric.hosts[destination.host].attached;
        for lid in destination.lids {
            let target =
                Target { host: destination.host, last, lid, ports: tables.ports_towards(lid) };
            walker.faults.clear();
            for group in &senders {
                if let Some((source, others)) = group.other_than(target.host, last.switch)
                    && let Err(fault) = walker.send(source, &target)
                {
                    let pair = UnreachablePair { source, destination: target.host, lid, fault };
                    let in_doubt = tables.is_in_doubt(fault, lid);
                    faults.push((pair, in_doubt, others * destination.stands_for));
                }
            }
        }
        // A pair counts once, however many of the destination's LIDs are out of reach.
        faults.sort_by_key(|(pair, in_doubt, _)| (pair.source, *in_doubt));
        faults.dedup_by_key(|(pair, ..)| pair.source);
        for (pair, in_doubt, count) in faults.drain(..) {
            if in_doubt {
                unreachable.unchecked += count;
                continue;
            }
            unreachable.pairs += count;
            if unreachable.examples.len() < MAX_EXAMPLES {
                unreachable.examples.push(pair);
            }
        }
    }
    unreachable
}

/// Hosts of one switch that send alike, so that one can stand for all.
struct Senders {
    switch: SwitchId,
    first: HostId,
    hosts: Vec<HostId>,
}

impl Senders {
    /// The hosts of a switch have consecutive indices.
    fn grouped(fabric: &Fabric, hosts: impl Iterator<Item = HostId>, alike: bool) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for host in hosts {
            let switch = fabric.hosts[host].attached.switch;
            match groups.last_mut() {
                Some(group) if alike && group.switch == switch => group.hosts.push(host),
                _ => groups.push(Self { switch, first: host, hosts: vec![host] }),
            }
        }
        groups
    }

    /// One of those that send to a host on this switch, and how many they are.
    fn other_than(&self, host: HostId, switch: SwitchId) -> Option<(HostId, u64)> {
        if switch != self.switch {
            return Some((self.first, self.hosts.len() as u64));
        }
        let mut others = self.hosts.iter().filter(|&&it| it != host);
        Some((*others.next()?, 1 + others.count() as u64))
    }
}

struct Target<'a> {
    host: HostId,
    last: SwitchPort,
    lid: Lid,
    ports: &'a [Port],
}

/// What is known of packets that leave one switch with one SL.
#[derive(Clone, Copy, Default)]
struct Visit {
    /// The destination that the rest is about. This saves clearing between destinations.
    lid: Lid,
    /// The lanes that they have been followed on.
    vls: u16,
    fate: Fate,
}

#[derive(Clone, Copy, Default)]
enum Fate {
    #[default]
    Underway,
    Arrives,
    /// An index into [`Walker::faults`], which keeps visits small enough to stay in the cache.
    Fails(u32),
}

struct Walker<'a, 'links, T> {
    fabric: &'a Fabric,
    tables: &'a T,
    dependencies: &'a mut Dependencies<'links>,
    /// By switch and SL.
    visits: Vec<[Visit; 16]>,
    faults: Vec<Fault>,
    trail: Vec<usize>,
}

impl<T: Tables> Walker<'_, '_, T> {
    fn send(&mut self, source: HostId, target: &Target) -> Result<(), Fault> {
        let sls = self.tables.path_sls(source, target.host, target.lid);
        let entry = self.fabric.hosts[source].attached;
        let mut outcome = Ok(());
        if sls == 0 {
            let routed = target.ports[entry.switch] != NO_PORT;
            return Err(if routed { Fault::NoPathSl } else { Fault::NoEntry(entry) });
        }
        for sl in bits(sls) {
            if self.tables.host_vl(source, sl) == Some(DROP_VL) {
                outcome = Err(Fault::DroppedBySender);
                continue;
            }
            let walked = self.walk(entry, sl, target);
            self.settle_trail(sl, walked);
            outcome = outcome.and(walked);
        }
        outcome
    }

    fn walk(&mut self, mut entry: SwitchPort, sl: Sl, target: &Target) -> Result<(), Fault> {
        let mut held = None;
        loop {
            let exit = SwitchPort { port: target.ports[entry.switch], ..entry };
            let Some(link) = self.dependencies.links.leaving(exit) else {
                return self.deliver(entry, exit, sl, target);
            };
            let wanted = Channel { link, vl: lane(self.tables, entry, exit, sl)? };
            if let Some(held) = held {
                self.dependencies.add(held, wanted);
            }
            let visit = &mut self.visits[exit.switch][usize::from(sl)];
            if visit.lid != target.lid {
                *visit = Visit { lid: target.lid, ..Visit::default() };
            } else if visit.vls & (1 << wanted.vl) != 0 {
                return match visit.fate {
                    Fate::Underway => Err(Fault::Circles(exit)),
                    Fate::Arrives => Ok(()),
                    Fate::Fails(fault) => Err(self.faults[fault as usize]),
                };
            }
            visit.vls |= 1 << wanted.vl;
            self.trail.push(exit.switch);
            held = Some(wanted);
            entry = self.dependencies.links.end(link);
        }
    }

    fn deliver(
        &self,
        entry: SwitchPort,
        exit: SwitchPort,
        sl: Sl,
        target: &Target,
    ) -> Result<(), Fault> {
        if exit == target.last {
            return lane(self.tables, entry, exit, sl).map(drop);
        }
        Err(Fault::of_dead_end(self.fabric, entry, exit))
    }

    fn settle_trail(&mut self, sl: Sl, outcome: Result<(), Fault>) {
        let fate = outcome.err().map_or(Fate::Arrives, |fault| {
            self.faults.push(fault);
            Fate::Fails(self.faults.len() as u32 - 1)
        });
        for switch in self.trail.drain(..) {
            self.visits[switch][usize::from(sl)].fate = fate;
        }
    }
}
