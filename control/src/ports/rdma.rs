//! Whether a node uses the host's RDMA ports, and what it says when it does not.

use std::fs;
use std::sync::Arc;

use spinwire_dataplane::link::LinkKind;

use super::{Context, Device, Obstacle, Opened, interfaces};
use crate::Error;
use crate::notices::Notices;
use crate::settings::Values;
use crate::text::list;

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
            if values.link == Some(LinkKind::Udp) {
                report_unused(values, notices, &[], "link is set to udp");
            }
            return Ok(Self::default());
        } else if named.is_empty() && !values.device.is_empty() {
            return Ok(Self::default());
        }
        let is_rdma = |name: &String| host_ports().iter().any(|(port, _)| answers_to(port, name));
        let is_demanded = only_verbs || named.iter().any(is_rdma);
        match open_devices(values, named, notices) {
            Ok(devices) => {
                report_unused(
                    values,
                    notices,
                    &devices,
                    "they are past max_ports, or have no GID or P_Key",
                );
                Ok(Self { devices, is_demanded })
            }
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

    pub fn is_demanded(&self) -> bool {
        self.is_demanded
    }

    /// A worker's port on each device.
    pub fn open_ports(&self, context: &Context<'_>) -> Result<Vec<Opened>, Error> {
        let opened: Result<_, _> = self.devices.iter().map(|it| it.open_port(context)).collect();
        opened.or_else(|obstacle: Obstacle| {
            let is_fatal = self.is_demanded || obstacle.is_mistake;
            give_up(obstacle, is_fatal, context.values, context.notices).map(|()| Vec::new())
        })
    }
}

#[cfg(feature = "verbs")]
use super::verbs::open_devices;

#[cfg(not(feature = "verbs"))]
fn open_devices(_: &Values, _: Vec<String>, _: &Notices) -> Result<Vec<Arc<dyn Device>>, Obstacle> {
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

/// Ports that the lists of devices leave out are unused on purpose.
fn report_unused(values: &Values, notices: &Notices, used: &[Arc<dyn Device>], reason: &str) {
    let mut unused = active_ports();
    unused.retain(|port| used.iter().all(|device| device.name() != port));
    unused.retain(|port| !values.exclude_device.iter().any(|name| answers_to(port, name)));
    if values.device.is_empty() && !unused.is_empty() {
        notices.add(format!("active RDMA ports go unused ({}): {reason}", list(unused)));
    }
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
