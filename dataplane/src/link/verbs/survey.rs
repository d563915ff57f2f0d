//! The host's RDMA ports, and which of them to use.

use std::cmp::Reverse;
use std::fmt;

use super::sys::Device;
use super::{Error, Gid};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortInfo {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    pub is_infiniband: bool,
    pub mtu: u16,
    /// The link's nominal speed, or zero if it is not known.
    pub megabits_per_s: u32,
    pub lid: u16,
    pub lmc: u8,
    pub needs_grh: bool,
    pub has_multicast: bool,
    pub gids: Vec<Gid>,
    pub pkeys: Vec<u16>,
}

impl PortInfo {
    /// Higher is better. A port of a lower class is usually for management or storage.
    pub fn class(&self) -> (u32, bool) {
        (self.megabits_per_s, self.is_infiniband)
    }

    /// Whether `name` is this port's `device` or `device:port`.
    pub fn answers_to(&self, name: &str) -> bool {
        match name.split_once(':') {
            Some((device, number)) => device == self.device && number.parse() == Ok(self.number),
            None => name == self.device,
        }
    }
}

impl fmt::Display for PortInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

/// Every InfiniBand and RoCE port that this process may open. There is at least one.
pub fn survey() -> Result<Vec<PortInfo>, Error> {
    let (mut ports, mut obstacle) = (Vec::new(), Error::NoDevice);
    for name in Device::names()? {
        match Device::open(&name).and_then(|device| device.ports().map_err(|e| e.at(&name))) {
            Ok(found) => ports.extend(found),
            Err(error) => obstacle = error,
        }
    }
    if ports.is_empty() { Err(obstacle) } else { Ok(ports) }
}

/// Names are `device` or `device:port`.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// The active ports to try: in the order of inclusion, or else fastest first. There is at least one.
pub fn select<'a>(
    ports: &'a [PortInfo],
    selection: &Selection,
) -> Result<Vec<&'a PortInfo>, Error> {
    let Selection { include, exclude } = selection;
    let with_ports = |problem: &str| {
        let state = |port: &PortInfo| if port.is_active { "active" } else { "down" };
        let all: Vec<_> = ports.iter().map(|port| format!("{port} ({})", state(port))).collect();
        format!("{problem}; this host has {}", all.join(", "))
    };
    let refuse = |problem: &str| Err(Error::Setting(with_ports(problem)));
    if !include.is_empty() && !exclude.is_empty() {
        return refuse("RDMA devices are both included and excluded; give only one list");
    }
    let active = || ports.iter().filter(|port| port.is_active);
    if let Some(name) = include.iter().find(|name| !active().any(|port| port.answers_to(name))) {
        return refuse(&format!("no active RDMA port is named {name:?}"));
    }
    let place = |names: &[String], port: &PortInfo| names.iter().position(|n| port.answers_to(n));
    let mut chosen: Vec<_> = active()
        .filter(|port| include.is_empty() || place(include, port).is_some())
        .filter(|port| place(exclude, port).is_none())
        .collect();
    chosen.sort_by_key(|port| (place(include, port), Reverse(port.class())));
    if chosen.is_empty() {
        return Err(Error::Down(with_ports(
            "no active RDMA port is left to use; check the cables, the subnet manager and the \
             excluded devices",
        )));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(include: &[&str], exclude: &[&str]) -> String {
        let ports =
            [("a", 1, true, 100), ("a", 2, true, 100), ("b", 1, true, 200), ("c", 1, false, 400)]
                .map(|(device, number, is_active, megabits_per_s)| PortInfo {
                    device: device.into(),
                    number,
                    is_active,
                    megabits_per_s,
                    ..PortInfo::default()
                });
        let owned = |names: &[&str]| names.iter().map(ToString::to_string).collect();
        let selection = Selection { include: owned(include), exclude: owned(exclude) };
        match select(&ports, &selection) {
            Ok(chosen) => chosen.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn lists_narrow_the_active_ports() {
        assert_eq!(choose(&[], &[]), "b:1 a:1 a:2");
        assert_eq!(choose(&["a:2", "b", "a"], &[]), "a:2 b:1 a:1");
        assert_eq!(choose(&[], &["a:1", "b", "elsewhere"]), "a:2");
    }

    #[test]
    fn a_selection_that_cannot_be_met_lists_the_ports() {
        assert!(choose(&["a"], &["b"]).contains("both included and excluded"));
        assert!(choose(&[], &["a", "b"]).contains("no active RDMA port is left"));
        for name in ["c", "a:3", "d"] {
            let error = choose(&["a", name], &[]);
            assert!(
                error.contains(&format!("{name:?}")) && error.contains("c:1 (down)"),
                "{error}"
            );
        }
    }
}
