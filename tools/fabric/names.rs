//! Finds the switches, hosts and cables that a user names on the command line.

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::topology::{Endpoint, Fabric, Kind, Peer, SwitchId, SwitchPort};
use super::torus::geometry::Position;
use super::torus::layout::Layout;
use super::wording::listed;
use crate::exit::bad_input;

/// Whether a name, read in one way, means this endpoint.
type Reading<'a> = &'a dyn Fn(&Endpoint, SwitchPort) -> bool;

pub struct Names<'a> {
    pub fabric: &'a Fabric,
    /// Lets coordinates serve as names.
    pub layout: Option<Layout<'a>>,
}

impl<'a> Names<'a> {
    /// By description, `x,y,z`, LID, GUID, or the first word of a description: a host's name.
    pub fn endpoint(&self, name: &str) -> Result<(&'a Endpoint, SwitchPort)> {
        let name = name.trim();
        let lid = name.parse().ok();
        let digits = ["0x", "S-", "H-", "R-"].iter().find_map(|prefix| name.strip_prefix(prefix));
        let guid = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let placed = self.at_coordinates(name).map(|switch| SwitchPort { switch, port: 0 });
        let readings: [Reading; 7] = [
            &|it, _| &*it.label == name || it.description.trim() == name,
            &|_, at| Some(at) == placed,
            &|it, _| lid.is_some_and(|lid| it.lid != 0 && it.lids().contains(&lid)),
            &|it, _| Some(it.port_guid) == guid,
            &|it, _| Some(it.node_guid) == guid,
            &|it, _| it.description.split_whitespace().next() == Some(name),
            // A managed switch of NVIDIA's is described as `MF0;name:model/U1`.
            &|it, _| it.description.split([';', ':']).nth(1) == Some(name),
        ];
        for fits in readings {
            match self.fabric.endpoints().filter(|&(it, at)| fits(it, at)).at_most_one() {
                Ok(None) => {}
                Ok(Some(found)) => return Ok(found),
                Err(several) => {
                    let several = listed(several.map(|(it, _)| &it.label));
                    return Err(bad_input(anyhow!(
                        "{name:?} could be {several}; give one of these in full, a GUID or a LID"
                    )));
                }
            }
        }
        let coordinates = if self.layout.is_some() { "x,y,z, " } else { "" };
        Err(bad_input(anyhow!(
            "nothing is called {name:?}; give a node description, {coordinates}a GUID (0x…) or a LID"
        )))
    }

    pub fn switch(&self, name: &str) -> Result<SwitchId> {
        match self.endpoint(name)? {
            (Endpoint { kind: Kind::Switch, .. }, at) => Ok(at.switch),
            (host, at) => Err(bad_input(anyhow!(
                "{} is not a switch, but a host on {}",
                host.label,
                self.fabric.port_name(at)
            ))),
        }
    }

    /// `SWITCH:PORT`, which must have a cable.
    pub fn cable(&self, name: &str) -> Result<SwitchPort> {
        let parts = name
            .rsplit_once(':')
            .and_then(|(switch, port)| Some((switch, port.trim().parse().ok()?)));
        let Some((switch, port)) = parts else {
            return Err(bad_input(anyhow!(
                "{name:?} does not name a link; give either end as SWITCH:PORT"
            )));
        };
        let at = SwitchPort { switch: self.switch(switch)?, port };
        if self.fabric.peer(at) == Peer::None {
            return Err(bad_input(anyhow!("{} has no cable", self.fabric.port_name(at))));
        }
        Ok(at)
    }

    fn at_coordinates(&self, name: &str) -> Option<SwitchId> {
        let layout = self.layout.as_ref()?;
        let position = Position(
            name.split(',')
                .map(|it| it.trim().parse().ok())
                .collect::<Option<Vec<_>>>()?
                .try_into()
                .ok()?,
        );
        layout.placed().find(|&(at, _)| at == position).map(|(_, switch)| switch)
    }
}
