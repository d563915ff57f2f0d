//! Collects nodes and their cables, checks that the two ends of each agree, and makes a fabric.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::lines::{self, Address, CableLine, Guids, NodeLine};
use crate::fabric::formats::text::{at_line, quoted};
use crate::fabric::rate::Rate;
use crate::fabric::topology::{
    Endpoint, Fabric, Host, Kind, Lid, MAX_UNICAST_LID, Peer, Port, Switch, SwitchPort,
};

/// The device id of an aggregation node, whose description a site may change.
const AGGREGATION_DEVICE: u16 = 0xCF09;

#[derive(Default)]
pub struct Records {
    pub next_guids: Option<Guids>,
    pub next_device: Option<u16>,
    nodes: Vec<Node>,
    /// That of the last cable, which is where a file may be cut.
    last_line: usize,
    node_by_id: HashMap<String, usize>,
    line_by_guid: HashMap<u64, usize>,
    line_by_lid: HashMap<Lid, usize>,
    lids_needed: usize,
}

struct Node {
    line: usize,
    id: String,
    ports: Port,
    /// For an adapter or router, the pattern of its ports.
    endpoint: Endpoint,
    cables: BTreeMap<Port, Cable>,
}

struct Cable {
    line: usize,
    port_guid: Option<u64>,
    far_id: String,
    far_port: Port,
    address: Address,
    rate: Option<Rate>,
}

impl Records {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn has_cable(&self, id: &str, port: Port) -> bool {
        self.node_by_id.get(id).is_some_and(|&node| self.nodes[node].cables.contains_key(&port))
    }

    pub fn add_node(&mut self, node: &NodeLine, line: usize) -> Result<()> {
        let guid_in_id =
            || Some(Guids { node: lines::guid(node.id.split_once('-')?.1).ok()?, port: None });
        let guids = self.next_guids.take().or_else(guid_in_id);
        let guids =
            guids.context("the node has no GUID, neither in its id nor on a line before it")?;
        if let Some(earlier) = self.node_by_id.insert(node.id.into(), self.nodes.len()) {
            bail!(
                "node {} is already defined on line {}",
                quoted(node.id),
                self.nodes[earlier].line
            );
        } else if let Some(earlier) = self.line_by_guid.insert(guids.node, line) {
            bail!("GUID {:#018x} is already that of the node on line {earlier}", guids.node);
        }
        ensure!(self.nodes.len() < MAX_UNICAST_LID.into(), too_many_lids());
        if node.kind == Kind::Switch {
            self.reserve(node.address, line)?;
        }
        // These would end a line, steer a terminal or spoil XML.
        let unprintable = |it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}');
        let description = node.description.replace(unprintable, " ");
        let aggregates = self.next_device.take() == Some(AGGREGATION_DEVICE)
            || description
                .to_ascii_lowercase()
                .split_whitespace()
                .join(" ")
                .contains("aggregation node");
        let endpoint = Endpoint {
            kind: if node.kind == Kind::Adapter && aggregates {
                Kind::AggregationNode
            } else {
                node.kind
            },
            node_guid: guids.node,
            port_guid: guids.port.unwrap_or(guids.node),
            lid: node.address.lid,
            lmc: node.address.lmc,
            label: description.trim().into(),
            description: description.into(),
        };
        self.nodes.push(Node {
            line,
            id: node.id.into(),
            ports: node.ports,
            endpoint,
            cables: BTreeMap::new(),
        });
        Ok(())
    }

    /// To the node that was added last.
    pub fn add_cable(&mut self, cable: &CableLine, line: usize) -> Result<()> {
        let node = self.nodes.len().checked_sub(1).context(
            "a port comes before any Switch, Ca or Rt line; is the file incomplete at its start?",
        )?;
        self.last_line = line;
        self.plug(node, cable, line)
    }

    /// Adds a port to a node that may be new, or may so far have had fewer ports.
    pub fn add_port(
        &mut self,
        node: &NodeLine,
        cable: Option<&CableLine>,
        line: usize,
    ) -> Result<()> {
        if !self.node_by_id.contains_key(node.id) {
            self.add_node(node, line)?;
        }
        let index = self.node_by_id[node.id];
        self.nodes[index].ports = self.nodes[index].ports.max(node.ports);
        cable.map_or(Ok(()), |cable| self.plug(index, cable, line))
    }

    pub fn into_fabric(self, path: &Path) -> Result<Fabric> {
        for node in &self.nodes {
            for (&port, cable) in &node.cables {
                self.check_far_end(node, port, cable)
                    .map_err(|cause| at_line(path, cable.line, cause))?;
            }
        }
        Ok(self.assemble())
    }

    fn plug(&mut self, node: usize, cable: &CableLine, line: usize) -> Result<()> {
        let &CableLine { port, port_guid, far_id, far_port, address, rate } = cable;
        let node = &mut self.nodes[node];
        ensure!(
            (1..=node.ports).contains(&port),
            "there is no port {port} on a node of {} ports",
            node.ports
        );
        let cable = Cable { line, port_guid, far_id: far_id.into(), far_port, address, rate };
        if let Some(earlier) = node.cables.insert(port, cable) {
            bail!("port {port} is already listed on line {}", earlier.line);
        }
        if node.endpoint.kind == Kind::Switch { Ok(()) } else { self.reserve(address, line) }
    }

    fn reserve(&mut self, Address { lid, lmc }: Address, line: usize) -> Result<()> {
        self.lids_needed += 1 << lmc;
        ensure!(self.lids_needed <= MAX_UNICAST_LID.into(), too_many_lids());
        for lid in (lid..lid + (1 << lmc)).filter(|_| lid != 0) {
            if let Some(earlier) = self.line_by_lid.insert(lid, line) {
                bail!("LID {lid} is already in use on line {earlier}");
            }
        }
        Ok(())
    }

    fn check_far_end(&self, node: &Node, port: Port, cable: &Cable) -> Result<()> {
        let far_end = || format!("port {} of {}", cable.far_port, quoted(&cable.far_id));
        let Some(far) = self.node_by_id.get(&cable.far_id).map(|&index| &self.nodes[index]) else {
            bail!(
                "node {} is not defined anywhere, so the file is incomplete",
                quoted(&cable.far_id)
            );
        };
        let Some(back) = far.cables.get(&cable.far_port) else {
            bail!(
                "this cable leads to {} (line {}), which lists none, so the file is incomplete",
                far_end(),
                far.line
            );
        };
        ensure!(!std::ptr::eq(back, cable), "this cable leads from a port to the same port");
        let agree = back.far_id == node.id && back.far_port == port;
        ensure!(
            agree,
            "this cable leads to {}, but line {} has that port lead elsewhere; give the output of one run, unedited",
            far_end(),
            back.line
        );
        // The rate comes last on a line. Without it, the LID before it may lack digits.
        let cut = cable.line == self.last_line && cable.rate.is_none() && back.rate.is_some();
        ensure!(!cut, "the line breaks off, so the file is incomplete");
        Ok(())
    }

    /// In order of GUID, so that no result depends on where the discovery began.
    fn assemble(&self) -> Fabric {
        let switches = self.nodes.iter().filter(|node| node.endpoint.kind == Kind::Switch);
        let switches = switches.sorted_by_key(|node| node.endpoint.node_guid).collect_vec();
        let ids: HashMap<_, _> =
            switches.iter().enumerate().map(|(id, node)| (&node.id, id)).collect();
        let mut fabric = Fabric { switches: Vec::new(), hosts: Vec::new() };
        for (switch, node) in switches.iter().enumerate() {
            let mut ports = vec![Peer::None; usize::from(node.ports) + 1];
            let mut rates = vec![None; ports.len()];
            for (&port, cable) in &node.cables {
                let far = &self.nodes[self.node_by_id[&cable.far_id]];
                // The ends differ if the link was training anew while they were asked.
                rates[usize::from(port)] =
                    cable.rate.into_iter().chain(far.cables[&cable.far_port].rate).min();
                ports[usize::from(port)] = match ids.get(&cable.far_id) {
                    Some(&far) => Peer::Switch(SwitchPort { switch: far, port: cable.far_port }),
                    None => {
                        let endpoint = far.host(cable.far_port);
                        fabric.hosts.push(Host { endpoint, attached: SwitchPort { switch, port } });
                        Peer::Host(fabric.hosts.len() - 1)
                    }
                };
            }
            fabric.switches.push(Switch {
                endpoint: node.endpoint.clone(),
                ports,
                rates: rates.into(),
            });
        }
        fabric
    }
}

impl Node {
    fn host(&self, port: Port) -> Endpoint {
        let Cable { port_guid, address: Address { lid, lmc }, .. } = self.cables[&port];
        let port_guid = port_guid.unwrap_or(self.endpoint.node_guid.wrapping_add(port.into()));
        Endpoint { port_guid, lid, lmc, ..self.endpoint.clone() }
    }
}

fn too_many_lids() -> String {
    format!("the fabric needs more than InfiniBand's {MAX_UNICAST_LID} unicast LIDs")
}
