//! What is left of a fabric after switches or cables fail.

use std::cmp::Reverse;

use super::topology::{Fabric, Host, Peer, Switch, SwitchId, SwitchPort};

#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    Switch(SwitchId),
    /// The cable on this port.
    Link(SwitchPort),
}

impl Failure {
    pub fn name(self, fabric: &Fabric) -> String {
        match self {
            Self::Switch(switch) => format!("switch {}", fabric.switches[switch]),
            Self::Link(at) => format!("link {}", fabric.cable_name(at)),
        }
    }
}

impl Fabric {
    /// Every cable between switches, then every switch.
    pub fn single_failures(&self) -> Vec<Failure> {
        let links = self.cables().map(|(near, _)| Failure::Link(near));
        links.chain((0..self.switches.len()).map(Failure::Switch)).collect()
    }

    /// The fabric that a subnet manager would discover after these failures. If they cut it in
    /// parts, the manager is taken to be in the largest. Switches and hosts get new indices.
    pub fn without(&self, failures: &[Failure]) -> Fabric {
        let mut cut = self.clone();
        let mut dead = vec![false; self.switches.len()];
        for &failure in failures {
            match failure {
                Failure::Link(at) => cut.unplug(at),
                Failure::Switch(switch) => dead[switch] = true,
            }
        }
        let survivors = cut.largest_part(dead);
        cut.restricted_to(&survivors)
    }

    fn unplug(&mut self, at: SwitchPort) {
        if let Peer::Switch(far) = self.peer(at) {
            self.switches[far.switch].ports[usize::from(far.port)] = Peer::None;
        }
        self.switches[at.switch].ports[usize::from(at.port)] = Peer::None;
    }

    fn largest_part(&self, mut seen: Vec<bool>) -> Vec<SwitchId> {
        let parts = (0..self.switches.len()).map(|start| {
            let mut part = Vec::new();
            let mut waiting = vec![start];
            while let Some(switch) = waiting.pop() {
                if !std::mem::replace(&mut seen[switch], true) {
                    part.push(switch);
                    waiting.extend(self.switches[switch].links().map(|(_, far)| far.switch));
                }
            }
            part
        });
        let mut largest = parts.min_by_key(|part| Reverse(part.len())).unwrap_or_default();
        largest.sort_unstable();
        largest
    }

    fn restricted_to(&self, survivors: &[SwitchId]) -> Fabric {
        let mut rest = Fabric { switches: Vec::new(), hosts: Vec::new() };
        for (switch, &old) in survivors.iter().enumerate() {
            let Switch { endpoint, mut ports, rates } = self.switches[old].clone();
            for peer in &mut ports {
                *peer = match *peer {
                    Peer::None => Peer::None,
                    Peer::Switch(far) => survivors
                        .binary_search(&far.switch)
                        .map_or(Peer::None, |switch| Peer::Switch(SwitchPort { switch, ..far })),
                    Peer::Host(host) => {
                        let Host { endpoint, attached } = self.hosts[host].clone();
                        rest.hosts
                            .push(Host { endpoint, attached: SwitchPort { switch, ..attached } });
                        Peer::Host(rest.hosts.len() - 1)
                    }
                };
            }
            rest.switches.push(Switch { endpoint, ports, rates });
        }
        rest
    }
}
