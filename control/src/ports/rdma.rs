//! Whether a node uses the host's RDMA ports, and what it says when it does not.

use std::fs;
use std::sync::Arc;

use spinwire_dataplane::link::LinkKind;

use super::{Context, Device, Obstacle, Opened, interfaces};
use crate::Error;
use crate::notices::Notices;
use crate::settings::Values;
use crate::text::list;

/// A port's name, and why it is not used.
pub type Skipped = (String, Obstacle);
pub type Choice = (Vec<Arc<dyn Device>>, Vec<Skipped>);

const UNSUPPORTED: &str = "EFA, iWARP and usNIC devices are not supported, as they are neither \
                           InfiniBand nor RoCE; use UDP on such a network";

/// The RDMA ports that a node's workers share.
#[derive(Default)]
pub struct Rdma {
    devices: Vec<Arc<dyn Device>>,
    /// Whether the settings ask for RDMA, which must then be used or refused.
    is_demanded: bool,
}

impl Rdma {
    pub fn open(values: &Values, notices: &Notices) -> Result<Self, Error> {
        let interfaces = interfaces::names().unwrap_or_default();
        let only_verbs = values.link == Some(LinkKind::Verbs);
        let mut named = values.device.clone();
        named.retain(|name| only_verbs || !interfaces.contains(name));
        if !values.allows(LinkKind::Verbs) {
            if let Some(link @ (LinkKind::Udp | LinkKind::Xdp)) = values.link {
                report_unused(values, notices, &[], &format!("link is set to {link}"));
            }
            return Ok(Self::default());
        } else if named.is_empty() && !values.device.is_empty() {
            return Ok(Self::default());
        }
        let is_rdma = |name: &String| host_ports().iter().any(|(port, _)| answers_to(port, name));
        let is_demanded = only_verbs || named.iter().any(is_rdma);
        let chosen = match named.iter().find(|name| is_unsupported(name)) {
            Some(name) => {
                Err(Obstacle { reason: format!("{name}: {UNSUPPORTED}"), is_mistake: true })
            }
            None => open_devices(values, named, notices),
        };
        let used = chosen.and_then(|(devices, skipped)| {
            let tried = devices.iter().map(|it| it.name()).chain(skipped.iter().map(|it| &*it.0));
            let tried: Vec<_> = tried.map(String::from).collect();
            pass_over(skipped, devices.len(), values, notices)?;
            report_unused(
                values,
                notices,
                &tried,
                "libibverbs cannot open them; see `ibv_devinfo`",
            );
            Ok(devices)
        });
        match used {
            Ok(devices) => Ok(Self { devices, is_demanded }),
            Err(obstacle) => {
                // A name that is no RDMA device's is refused later, with all that could be named.
                let is_fatal = is_demanded || obstacle.is_mistake && values.device.is_empty();
                give_up(obstacle, is_fatal, values, notices).map(|()| Self::default())
            }
        }
    }

    pub fn devices(&self) -> &[Arc<dyn Device>] {
        &self.devices
    }

    /// Without those that no worker could use, unless that is all of them.
    pub fn for_groups(&self) -> Vec<&dyn Device> {
        let any_has = self.devices.iter().any(|it| it.has_opened_port());
        self.devices.iter().filter(|it| it.has_opened_port() == any_has).map(|it| &**it).collect()
    }

    pub fn is_demanded(&self) -> bool {
        self.is_demanded
    }

    /// A worker's port on each device that can give one. All that are named must.
    pub fn open_ports(&self, context: &Context<'_>) -> Result<Vec<Opened>, Error> {
        let Context { values, notices, .. } = context;
        let (mut opened, mut skipped) = (Vec::new(), Vec::new());
        for device in &self.devices {
            match device.open_port(context) {
                Ok(port) => opened.push(port),
                Err(obstacle) => skipped.push((device.name().into(), obstacle)),
            }
        }
        let enough = if values.device.is_empty() { opened.len() } else { 0 };
        match pass_over(skipped, enough, values, notices) {
            Ok(()) => Ok(opened),
            Err(obstacle) => {
                let is_fatal = self.is_demanded || obstacle.is_mistake;
                give_up(obstacle, is_fatal, values, notices).map(|()| Vec::new())
            }
        }
    }
}

/// Gives a notice for each reason that ports were skipped, or the gravest if no port is `used`.
fn pass_over(
    skipped: Vec<Skipped>,
    used: usize,
    values: &Values,
    notices: &Notices,
) -> Result<(), Obstacle> {
    if used == 0 {
        let gravest = skipped.into_iter().min_by_key(|(_, it)| !it.is_mistake);
        let Some((port, mut obstacle)) = gravest else { return Ok(()) };
        if !obstacle.reason.contains(&port) {
            obstacle.reason = format!("{port}: {}", obstacle.reason);
        }
        return Err(obstacle);
    }
    for alike in skipped.chunk_by(|one, other| one.1.reason == other.1.reason) {
        say_unused(values, notices, alike.iter().map(|it| &*it.0).collect(), &alike[0].1.reason);
    }
    Ok(())
}

#[cfg(feature = "verbs")]
use super::verbs::open_devices;

#[cfg(not(feature = "verbs"))]
fn open_devices(_: &Values, _: Vec<String>, _: &Notices) -> Result<Choice, Obstacle> {
    let reason = "this build has no verbs support; build with `--features verbs`".into();
    Err(Obstacle { reason, is_mistake: false })
}

fn give_up(
    obstacle: Obstacle,
    is_fatal: bool,
    values: &Values,
    notices: &Notices,
) -> Result<(), Error> {
    if is_fatal {
        return Err(Error::LinkUnavailable { link: LinkKind::Verbs, reason: obstacle.reason });
    }
    report_unused(values, notices, &[], &obstacle.reason);
    Ok(())
}

/// Tells of the active ports that are neither excluded nor in `but_for`.
fn report_unused(values: &Values, notices: &Notices, but_for: &[String], reason: &str) {
    let mut unused = active_ports();
    unused.retain(|port| !but_for.contains(port));
    unused.retain(|port| !values.exclude_device.iter().any(|name| answers_to(port, name)));
    let (foreign, others) = unused.iter().map(String::as_str).partition(|it| is_unsupported(it));
    say_unused(values, notices, others, reason);
    if values.allows(LinkKind::Verbs) {
        say_unused(values, notices, foreign, UNSUPPORTED);
    }
}

/// Ports that `device` leaves out are unused on purpose.
fn say_unused(values: &Values, notices: &Notices, ports: Vec<&str>, reason: &str) {
    if values.device.is_empty() && !ports.is_empty() {
        notices.add(format!("active RDMA ports go unused ({}): {reason}", list(ports)));
    }
}

/// Linux's node types 1 to 3 are those of InfiniBand and RoCE.
fn is_unsupported(name: &str) -> bool {
    let device = name.split(':').next().unwrap_or(name);
    fs::read_to_string(format!("/sys/class/infiniband/{device}/node_type"))
        .is_ok_and(|kind| !kind.starts_with(['1', '2', '3']))
}

/// Whether `name` is `port`, or its device.
pub fn answers_to(port: &str, name: &str) -> bool {
    port == name || port.split(':').next() == Some(name)
}

pub fn active_ports() -> Vec<String> {
    host_ports().into_iter().filter_map(|(port, is_active)| is_active.then_some(port)).collect()
}

/// Each `device:port` and whether it is active. The kernel says, so this needs no library.
fn host_ports() -> Vec<(String, bool)> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries("/sys/class/infiniband".into()) {
        for port in entries(device.path().join("ports")) {
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            let name = format!("{}:{}", device.file_name().display(), port.file_name().display());
            ports.push((name, state.trim_end().ends_with(": ACTIVE")));
        }
    }
    ports.sort();
    ports
}
