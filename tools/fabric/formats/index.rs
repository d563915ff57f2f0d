//! A fabric's endpoints under the names that the dumps use.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::text::number;
use crate::fabric::topology::{Endpoint, Fabric, HostId, Lid, Peer, SwitchPort};

pub struct Index<'f> {
    pub fabric: &'f Fabric,
    pub by_lid: Vec<Option<(&'f Endpoint, SwitchPort)>>,
    by_guid: HashMap<u64, SwitchPort>,
}

impl<'f> Index<'f> {
    pub fn of(fabric: &'f Fabric) -> Self {
        let switches =
            fabric.endpoints().filter(|(_, at)| at.port == 0).map(|(it, at)| (it.node_guid, at));
        let by_guid =
            switches.chain(fabric.endpoints().map(|(it, at)| (it.port_guid, at))).collect();
        Self { fabric, by_lid: fabric.by_lid(), by_guid }
    }

    pub fn with_guid(&self, word: Option<&str>) -> Result<SwitchPort> {
        let guid: u64 = number(word.map(|it| it.trim_end_matches([',', ':'])), "GUID")?;
        let found = self.by_guid.get(&guid).copied();
        found.with_context(|| {
            format!(
                "{guid:#018x} is not in the topology; are both whole, and of the same fabric and moment?"
            )
        })
    }

    pub fn has_guid(&self, guid: u64) -> bool {
        self.by_guid.contains_key(&guid)
    }

    pub fn host_with_lid(&self, lid: Lid) -> Option<HostId> {
        match self.fabric.peer((*self.by_lid.get(usize::from(lid))?)?.1) {
            Peer::Host(host) => Some(host),
            _ => None,
        }
    }
}
