//! The RDMA ports and network interfaces that a node would use.

use std::fmt;

use itertools::Itertools;
use spinwire::LinkKind;
use spinwire_control::settings::Values;

use super::{CoreSet, Host};

const RDMA: &str = "/sys/class/infiniband";
const NET: &str = "/sys/class/net";
const NODES: &str = "/sys/devices/system/node";

pub struct RdmaPort {
    pub device: String,
    pub number: u8,
    pub folder: String,
    /// Such as `ACTIVE`, `INIT` or `DOWN`.
    pub state: String,
    pub is_infiniband: bool,
}

impl RdmaPort {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    pub fn answers_to(&self, name: &str) -> bool {
        name == self.device || name == self.to_string()
    }
}

impl fmt::Display for RdmaPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.device, self.number)
    }
}

/// A device, and the NUMA node whose bus it is on.
pub struct Attachment {
    pub device: String,
    pub node: Option<usize>,
}

impl Host {
    /// Those that the settings leave to a node, in any state.
    pub fn rdma_ports(&self, values: &Values) -> Vec<RdmaPort> {
        let mut ports = Vec::new();
        for device in self.names(RDMA) {
            for number in self.names(&format!("{RDMA}/{device}/ports")) {
                let folder = format!("{RDMA}/{device}/ports/{number}");
                let read = |file| self.text(&format!("{folder}/{file}")).unwrap_or_default();
                ports.extend(number.parse().map(|number| RdmaPort {
                    device: device.clone(),
                    number,
                    state: read("state").rsplit(' ').next().unwrap_or_default().into(),
                    is_infiniband: read("link_layer") == "InfiniBand",
                    folder: folder.clone(),
                }));
            }
        }
        ports.retain(|port| is_chosen(values, LinkKind::Verbs, |name| port.answers_to(name)));
        ports
    }

    pub fn active_rdma_ports(&self, values: &Values) -> Vec<RdmaPort> {
        self.rdma_ports(values).into_iter().filter(RdmaPort::is_active).collect()
    }

    /// The active ones that the settings name, or else those of the fastest class.
    pub fn preferred_rdma_ports(&self, values: &Values) -> Vec<RdmaPort> {
        let class = |port: &RdmaPort| {
            let rate = self.text(&format!("{}/rate", port.folder)).unwrap_or_default();
            let gigabits = rate.split([' ', '.']).next().and_then(|it| it.parse::<u32>().ok());
            values.device.is_empty().then_some((gigabits, port.is_infiniband))
        };
        self.active_rdma_ports(values).into_iter().max_set_by_key(class)
    }

    /// Those that the settings name, or else the hardware that is up.
    pub fn interfaces(&self, values: &Values) -> Vec<String> {
        let is_live_hardware = |name: &str| {
            self.has(&format!("{NET}/{name}/device"))
                && self.text(&format!("{NET}/{name}/operstate")).as_deref() != Some("down")
        };
        let mut names = self.names(NET);
        names.retain(|name| is_chosen(values, LinkKind::Udp, |chosen| chosen == name));
        names.retain(|name| !values.device.is_empty() || is_live_hardware(name));
        names
    }

    pub fn interface_mtu(&self, name: &str) -> Option<usize> {
        self.value(&format!("{NET}/{name}/mtu"))
    }

    /// The devices that carry messages to other hosts: the RDMA ones, or else the interfaces.
    pub fn attachments(&self, values: &Values) -> Vec<Attachment> {
        let mut devices: Vec<_> =
            self.preferred_rdma_ports(values).into_iter().map(|port| (RDMA, port.device)).collect();
        devices.dedup();
        if devices.is_empty() {
            devices.extend(self.interfaces(values).into_iter().map(|name| (NET, name)));
        }
        let attach = |(class, device)| Attachment {
            // Where the firmware does not say, the file holds -1.
            node: self.value(&format!("{class}/{device}/device/numa_node")),
            device,
        };
        devices.into_iter().map(attach).collect()
    }

    pub fn numa_nodes(&self) -> CoreSet {
        self.cores(&format!("{NODES}/online"))
    }

    pub fn cores_of_node(&self, node: usize) -> CoreSet {
        self.cores(&format!("{NODES}/node{node}/cpulist"))
    }

    /// The firmware's figure, in which a node is 10 from itself.
    pub fn numa_distance(&self, node: usize, core: usize) -> Option<u32> {
        let distances = self.text(&format!("{NODES}/node{node}/distance"))?;
        let nodes = self.numa_nodes();
        let place = nodes.iter().position(|&it| self.cores_of_node(it).contains(&core))?;
        distances.split_whitespace().nth(place)?.parse().ok()
    }
}

fn is_chosen(values: &Values, link: LinkKind, answers_to: impl Fn(&str) -> bool) -> bool {
    let is_among = |names: &[String]| names.iter().any(|name| answers_to(name));
    values.link.is_none_or(|only| only == link)
        && (values.device.is_empty() || is_among(&values.device))
        && !is_among(&values.exclude_device)
}
