//! `spinwire info`: what a node would have on this host. It starts nodes to find out.

use std::fmt;
use std::net::Ipv6Addr;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use spinwire::{LinkKind, Settings, SetupError};
use spinwire_control::settings::Values;
use spinwire_control::{Inventory, Node};

use crate::exit::print;
use crate::link_options::{LinkOptions, blame};

#[derive(Args)]
pub struct Info {
    /// Show every setting, its value, where that came from and what it means
    #[arg(long)]
    settings: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    link: LinkOptions,
}

#[derive(Serialize)]
struct Host {
    version: &'static str,
    cores: &'static [usize],
    links: Vec<Link>,
    interfaces: Vec<Interface>,
    rdma_ports: Vec<RdmaPort>,
    port_range: Option<[u16; 2]>,
    /// Those of a node with one worker.
    sockets: Vec<Socket>,
    notices: Vec<String>,
}

#[derive(Serialize)]
struct Link {
    name: String,
    available: bool,
    reason: Option<String>,
}

#[derive(Serialize)]
struct Interface {
    name: String,
    address: String,
}

#[derive(Serialize)]
struct RdmaPort {
    name: String,
    active: bool,
    network: &'static str,
    mtu: u16,
    lid: Option<u16>,
    gid_index: Option<u8>,
    gid_address: Option<Ipv6Addr>,
    /// The GID and why it is chosen, or why there is none.
    gid: String,
}

#[derive(Serialize)]
struct Socket {
    purpose: String,
    device: Option<String>,
    address: String,
    detail: String,
    /// On verbs: `mlx5` or `libibverbs`.
    data_path: Option<String>,
    /// What this end asks for. A peer that asks for encryption gets it.
    encrypted: bool,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    origin: String,
    meaning: &'static str,
}

#[derive(Serialize)]
struct AllSettings {
    settings: Vec<Setting>,
}

pub fn run(info: Info) -> Result<ExitCode> {
    let settings = info.link.settings()?;
    if info.settings {
        let entries = settings.entries();
        let settings = entries.map(|it| Setting {
            name: it.name,
            value: it.value,
            origin: it.origin.to_string(),
            meaning: it.meaning,
        });
        show(AllSettings { settings: settings.collect() }, info.json)
    } else {
        show(
            survey(&settings).map_err(|error| blame(spinwire::Error::from(error).into()))?,
            info.json,
        )
    }
}

fn show(result: impl Serialize + fmt::Display, json: bool) -> Result<ExitCode> {
    if json { print(serde_json::to_string(&result)?) } else { print(result) }?;
    Ok(ExitCode::SUCCESS)
}

/// What a node with one worker opens, and its notices.
fn try_out(settings: Settings) -> Result<(Inventory, Vec<String>), SetupError> {
    let node = Node::start(settings)?;
    let _worker = node.attach()?;
    Ok((node.inventory()?, node.notices()))
}

fn survey(settings: &Settings) -> Result<Host, SetupError> {
    let (inventory, notices) = try_out(settings.clone())?;
    let mut interfaces = spinwire_control::usable_interfaces()?;
    // Nearly every interface has a link-local address, which is used only if it has no other.
    let mut seen = std::collections::HashSet::new();
    interfaces.retain(|it| seen.insert(it.name.clone()) || !it.needs_scope());
    let interfaces = interfaces
        .into_iter()
        .map(|it| Interface { name: it.name, address: format!("{}/{}", it.ip, it.prefix) });
    let rdma_ports = rdma_ports(settings);
    Ok(Host {
        version: env!("CARGO_PKG_VERSION"),
        cores: spinwire::allowed_cores(),
        links: [LinkKind::Shm, LinkKind::Verbs, LinkKind::Udp]
            .map(|kind| link(settings, kind))
            .into_iter()
            .chain([xdp(settings)])
            .collect(),
        interfaces: interfaces.collect(),
        port_range: Values::of(settings).port_range.clone().map(|range| range.into_inner().into()),
        sockets: sockets(inventory, Values::of(settings), &rdma_ports),
        rdma_ports,
        notices,
    })
}

fn link(settings: &Settings, kind: LinkKind) -> Link {
    let reason = match try_out(settings.clone().link(kind)) {
        Ok((inventory, notices)) if kind == LinkKind::Shm && inventory.local_socket.is_none() => {
            Some(notices.join("; "))
        }
        Ok(_) => None,
        Err(SetupError::LinkUnavailable { reason, .. }) => Some(reason),
        Err(error) => Some(error.to_string()),
    };
    Link { name: kind.to_string(), available: reason.is_none(), reason }
}

/// It changes an interface, so it is tried only if it is asked for.
fn xdp(settings: &Settings) -> Link {
    let available = Values::of(settings).link == Some(LinkKind::Xdp);
    let reason =
        (!available).then(|| "it was not asked for; try `--link xdp --device NAME`".into());
    Link { name: LinkKind::Xdp.to_string(), available, reason }
}

fn sockets(inventory: Inventory, values: &Values, rdma_ports: &[RdmaPort]) -> Vec<Socket> {
    let advertised: Vec<String> = inventory.advertised.iter().map(ToString::to_string).collect();
    let plain = |purpose: &str, address, detail| Socket {
        purpose: purpose.into(),
        device: None,
        address,
        detail,
        data_path: None,
        encrypted: purpose == "control",
    };
    let control = plain(
        "control",
        inventory.control.to_string(),
        format!("UDP, advertised as {}", advertised.join(", ")),
    );
    let local =
        inventory.local_socket.map(|name| plain("shm", name, "an abstract Unix socket".into()));
    let is_infiniband = |device: &String| {
        rdma_ports.iter().any(|port| port.name == *device && port.network == "InfiniBand")
    };
    let ports = inventory.ports.into_iter().map(|port| Socket {
        purpose: port.link.to_string(),
        encrypted: values.encryption.unwrap_or(!port.device.as_ref().is_some_and(is_infiniband)),
        device: port.device,
        address: port.address,
        detail: port.detail,
        data_path: port.data_path,
    });
    [control].into_iter().chain(local).chain(ports).collect()
}

/// Why there are none is told with the link.
#[cfg(feature = "verbs")]
fn rdma_ports(settings: &Settings) -> Vec<RdmaPort> {
    use spinwire_dataplane::link::verbs::{GidChoice, PortInfo, survey};

    let describe = |port: PortInfo| {
        let choice = GidChoice::among(&port.gids, Values::of(settings).gid_index);
        RdmaPort {
            name: port.to_string(),
            active: port.is_active,
            network: if port.is_infiniband { "InfiniBand" } else { "RoCE" },
            mtu: port.mtu,
            lid: port.is_infiniband.then_some(port.lid),
            gid_index: choice.as_ref().ok().map(|choice| choice.gid.index),
            gid_address: choice.as_ref().ok().map(|choice| choice.gid.address),
            gid: choice.map_or_else(|why_not| why_not, |choice| choice.to_string()),
        }
    };
    survey().unwrap_or_default().into_iter().map(describe).collect()
}

#[cfg(not(feature = "verbs"))]
fn rdma_ports(_: &Settings) -> Vec<RdmaPort> {
    Vec::new()
}

fn section(
    out: &mut fmt::Formatter<'_>,
    title: &str,
    rows: impl ExactSizeIterator<Item = (String, String)>,
) -> fmt::Result {
    write!(out, "\n\n{title}{}", if rows.len() == 0 { ": none" } else { "" })?;
    rows.into_iter().try_for_each(|(name, text)| write!(out, "\n  {name:<10} {text}"))
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cores: Vec<String> = self.cores.iter().map(ToString::to_string).collect();
        let ports = self.port_range.map_or("any".into(), |[first, last]| format!("{first}-{last}"));
        write!(
            out,
            "spinwire {}\nallowed cores: {}\nport range: {ports}",
            self.version,
            cores.join(", ")
        )?;
        let links = self.links.iter().map(|Link { name, reason, .. }| {
            (
                name.clone(),
                reason.as_ref().map_or("available".into(), |why| format!("unavailable: {why}")),
            )
        });
        section(out, "links", links)?;
        section(
            out,
            "interfaces",
            self.interfaces.iter().map(|it| (it.name.clone(), it.address.clone())),
        )?;
        let rdma_ports =
            self.rdma_ports.iter().map(|RdmaPort { name, active, network, mtu, gid, .. }| {
                (
                    name.clone(),
                    format!(
                        "{network}, {}, MTU {mtu}; {gid}",
                        if *active { "active" } else { "down" }
                    ),
                )
            });
        section(out, "RDMA ports", rdma_ports)?;
        let sockets = self.sockets.iter().map(|socket| {
            let Socket { purpose, device, address, detail, data_path, encrypted } = socket;
            let device = device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
            let path = data_path.as_ref().map(|it| format!("; data path {it}")).unwrap_or_default();
            let cipher = if *encrypted { "encrypted" } else { "not encrypted" };
            (purpose.clone(), format!("{address}{device}; {cipher}; {detail}{path}"))
        });
        section(out, "sockets of a node with one worker", sockets)?;
        self.notices.iter().try_for_each(|notice| write!(out, "\n\nnotice: {notice}"))
    }
}

impl fmt::Display for AllSettings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indented = textwrap::Options::new(80).initial_indent("    ").subsequent_indent("    ");
        write!(out, "{:<20} {:<16} from", "setting", "value")?;
        self.settings.iter().try_for_each(|Setting { name, value, origin, meaning }| {
            let value = if value.is_empty() { "(empty)" } else { value };
            write!(out, "\n{name:<20} {value:<16} {origin}\n{}", textwrap::fill(meaning, &indented))
        })
    }
}
