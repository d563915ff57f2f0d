//! The devices that reach other hosts: where they sit, and how their ports are set up.

use std::net::{IpAddr, Ipv6Addr};

use itertools::Itertools;
use spinwire::LinkKind;
use spinwire_control::settings::Values;
use spinwire_dataplane::base::MAX_PACKET;

use super::finding::word;
use super::{Finding, Patient, Status, verbs};
use crate::host::{Host, RdmaPort};

/// Room for a whole packet with the IPv6, UDP and RoCE headers.
const ROOMY_MTU: usize = MAX_PACKET + 104;

pub fn numa(patient @ Patient { host, polling, settings, .. }: &Patient) -> Finding {
    let near = host.attachments(Values::of(settings)).into_iter().map(|attached| {
        let device = attached.device;
        let Some(node) = attached.node else {
            let advice = "`lstopo` shows which cores are near it";
            return Finding::unknown(format!("the NUMA node of {device}"), advice);
        };
        let near = host.cores_of_node(node);
        let far = polling - &near;
        let distance = far.iter().filter_map(|&core| host.numa_distance(node, core)).max();
        match distance {
            _ if far.is_empty() => {
                Finding::ok(format!("{device} and the pollers are on node {node}"))
            }
            distance => Finding::warn(
                format!(
                    "{device} is on node {node}, at a distance of {} from {} (10 is near)",
                    distance.map_or("over 10".into(), |distance| distance.to_string()),
                    far.named()
                ),
                format!("choose `cores` from {near} for {device}, or set `device` to a nearer one"),
            ),
        }
    });
    let finding = match host.numa_nodes().len() {
        0 | 1 => Finding::ok("there is one NUMA node"),
        _ => Finding::of_all(near).unwrap_or(Finding::ok("no network device is in use")),
    };
    patient.unless_hidden(finding, "on the hypervisor, keep the guest on its device's NUMA node")
}

pub fn rdma_ports(Patient { host, settings, .. }: &Patient) -> Finding {
    let values = Values::of(settings);
    let ports = host.rdma_ports(values);
    let is_demanded = values.link == Some(LinkKind::Verbs);
    // A second port without a cable is usual.
    let is_served = values.device.is_empty() && ports.iter().any(RdmaPort::is_active);
    let trouble =
        if is_demanded || !values.device.is_empty() { Status::Fail } else { Status::Warn };
    let judge = |port: &RdmaPort| {
        let rate = host.text(&format!("{}/rate", port.folder)).unwrap_or_default();
        let network = if port.is_infiniband { "InfiniBand" } else { "RoCE" };
        let found = format!("{port} ({network}, {rate}) is {}", port.state.to_lowercase());
        let advice = match port.state.as_str() {
            "ACTIVE" if !host.is_live() => return Finding::ok(found),
            "ACTIVE" => match verbs::open(port) {
                Ok(_) => return Finding::ok(format!("{found}, and opens")),
                Err(advice) => {
                    return Finding::new(trouble, format!("{found}, but unusable"), advice);
                }
            },
            "INIT" | "ARMED" => format!("start a subnet manager, such as opensm, for {port}"),
            _ if is_served => return Finding::ok(found),
            _ => format!("check the cable and switch port of {port}, and that its interface is up"),
        };
        Finding::new(if is_served { Status::Warn } else { trouble }, found, advice)
    };
    Finding::of_all(ports.iter().map(judge)).unwrap_or_else(|| match is_demanded {
        false => Finding::ok("there is none to use; shared memory and UDP need none"),
        true => Finding::new(
            Status::Fail,
            "the link is verbs, but there is no RDMA port to use",
            "load the adapter's driver and ib_uverbs, check `device`, or choose another link",
        ),
    })
}

struct Gid {
    index: u8,
    address: IpAddr,
    is_version_2: bool,
    interface: String,
}

impl Gid {
    fn is_routable(&self) -> bool {
        self.is_version_2
            && match self.address {
                IpAddr::V4(address) => !address.is_link_local(),
                IpAddr::V6(address) => !address.is_unicast_link_local(),
            }
    }
}

/// Holes in the table have no type.
fn gid_table(host: &Host, RdmaPort { folder, .. }: &RdmaPort) -> Vec<Gid> {
    let entry = |index: &String| {
        let attribute = |name| host.text(&format!("{folder}/gid_attrs/{name}/{index}"));
        Some(Gid {
            index: index.parse().ok()?,
            is_version_2: attribute("types")? == "RoCE v2",
            address: host.value::<Ipv6Addr>(&format!("{folder}/gids/{index}"))?.to_canonical(),
            interface: attribute("ndevs").unwrap_or_default(),
        })
    };
    host.names(&format!("{folder}/gids")).iter().filter_map(entry).collect()
}

pub fn gids(Patient { host, settings, .. }: &Patient) -> Finding {
    let wanted = Values::of(settings).gid_index;
    let judge = |port: RdmaPort| {
        if port.is_infiniband {
            return Finding::ok(format!("{port} is InfiniBand, which routes by LID"));
        }
        let table = gid_table(host, &port);
        let routable = table.iter().filter(|gid| gid.is_routable());
        let best = routable.min_by_key(|gid| gid.address.is_ipv6());
        let advice = match (best, table.first()) {
            (Some(best), _) => format!("leave gid_index unset, or set it to {}", best.index),
            (None, Some(any)) => format!(
                "give it an address, as root: `ip address add ADDRESS/PREFIX dev {}`",
                word(&any.interface)
            ),
            (None, None) => format!("give the interface of {port} an address; see `rdma link`"),
        };
        let chosen = wanted.map_or(best, |index| table.iter().find(|gid| gid.index == index));
        match (chosen, wanted) {
            (Some(gid @ Gid { index, address, .. }), _) => {
                let version = 1 + u8::from(gid.is_version_2);
                let found = format!("{port} sends from GID {index} ({address}, RoCE v{version})");
                match gid.is_routable() {
                    true => Finding::ok(found),
                    false => Finding::warn(format!("{found}, which no router passes"), advice),
                }
            }
            (None, Some(index)) => {
                Finding::new(Status::Fail, format!("{port} has no GID {index}"), advice)
            }
            (None, None) => Finding::warn(format!("{port} has no routable RoCE v2 GID"), advice),
        }
    };
    let findings = host.active_rdma_ports(Values::of(settings)).into_iter().map(judge);
    Finding::of_all(findings).unwrap_or(Finding::ok("no RDMA port is in use"))
}

pub fn mtu(Patient { host, settings, .. }: &Patient) -> Finding {
    let ports = host.active_rdma_ports(Values::of(settings));
    let (infiniband, roce): (Vec<_>, Vec<_>) = ports.iter().partition(|port| port.is_infiniband);
    let under_roce = roce.iter().flat_map(|port| gid_table(host, port)).map(|gid| gid.interface);
    let interfaces = match ports.is_empty() {
        true => host.interfaces(Values::of(settings)),
        false => under_roce.unique().collect(),
    };
    let of_interfaces = interfaces.iter().map(|name| match host.interface_mtu(name) {
        None => Finding::unknown(format!("the MTU of {name}"), "see `ip link`"),
        Some(mtu @ ROOMY_MTU..) => Finding::ok(format!("{name} takes {mtu} bytes")),
        Some(mtu) => Finding::warn(
            format!("{name} takes {mtu} bytes, and a full packet needs {ROOMY_MTU}"),
            format!(
                "if every host and switch of its network can follow, as root: `ip link set {} \
                 mtu 9000`",
                word(name)
            ),
        ),
    });
    let of_ports = infiniband.iter().map(|port| match host.is_live().then(|| verbs::open(port)) {
        Some(Ok(mtu @ MAX_PACKET..)) => Finding::ok(format!("{port} takes {mtu} bytes")),
        Some(Ok(mtu)) => Finding::warn(
            format!("{port} takes {mtu} bytes, of {MAX_PACKET}"),
            "raise the MTU of the switch's port, and of the partition (`mtu=5` for opensm)",
        ),
        _ => Finding::unknown(format!("the MTU of {port}"), "see active_mtu in `ibv_devinfo`"),
    });
    Finding::of_all(of_ports.chain(of_interfaces))
        .unwrap_or(Finding::ok("no network device is in use"))
}

pub fn rp_filter(Patient { host, settings, .. }: &Patient) -> Finding {
    const STRICT: u8 = 1;
    let mode = |name: &str| host.value::<u8>(&format!("/proc/sys/net/ipv4/conf/{name}/rp_filter"));
    let used = host.interfaces(Values::of(settings));
    if used.len().max(host.interfaces(&Values::default()).len()) < 2 {
        return Finding::ok("there is no second interface");
    }
    let judge = |name: &String| match mode(name).max(mode("all")) {
        None => Finding::unknown(format!("the filter of {name}"), "see `sysctl -ar rp_filter`"),
        Some(STRICT) => Finding::warn(
            format!("{name} drops feeds and rails from hosts that it has not the best route to"),
            format!("as root: `sysctl -w {}=2`", word(&format!("net/ipv4/conf/{name}/rp_filter"))),
        ),
        Some(_) => Finding::ok(format!("it is not strict on {name}")),
    };
    Finding::of_all(used.iter().map(judge)).unwrap_or(Finding::ok("no network device is in use"))
}

pub fn subnet_administrator(Patient { host, settings, .. }: &Patient) -> Finding {
    let ports = host.active_rdma_ports(Values::of(settings));
    let findings = ports.iter().filter(|port| port.is_infiniband).map(|port| {
        if let Some(level) = Values::of(settings).service_level {
            return Finding::ok(format!("{port} asks for no paths, as service_level is {level}"));
        } else if !host.is_live() {
            return Finding::unknown(
                format!("it was not asked from {port}"),
                "run doctor on the host itself",
            );
        }
        match spinwire_control::subnet::probe(settings, &port.to_string()) {
            Ok(origin) => Finding::ok(format!("{port} gets paths from {origin}")),
            Err(error) => {
                let error = error.to_string();
                let (found, remedy) =
                    error.rsplit_once("; ").unwrap_or((&error, "check with `ibstat`"));
                Finding::new(Status::Fail, found, remedy)
            }
        }
    });
    Finding::of_all(findings).unwrap_or(Finding::ok("no InfiniBand port is in use"))
}
