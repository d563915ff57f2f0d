//! Reads forwarding tables from any file or folder of `ibroute`, `dump_fts` or OpenSM output,
//! and keeps track of what the dumps leave out.

mod file;
mod lines;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use file::Role;
use itertools::Itertools;

use super::index::Index;
use super::{FORWARDING_FILE, MULTICAST_FILE};
use crate::exit::{self, bad_input};
use crate::fabric::tables::{MulticastTables, NO_PORT};
use crate::fabric::topology::{Fabric, Lid, MAX_UNICAST_LID, Port, SwitchId};
use crate::fabric::wording::{counted, listed};

pub struct Forwarding {
    /// By LID and switch. Empty for a LID that no port has.
    pub ports: Vec<Vec<Port>>,
    pub multicast: MulticastTables,
    /// The files that had a table.
    pub files: Vec<PathBuf>,
    /// By switch.
    coverage: Vec<Coverage>,
    /// By LID, the GUID of the port that had it, once an entry has told.
    owners: Vec<Option<u64>>,
    /// The GUIDs of switches that have a table, but are not in the topology.
    strangers: BTreeSet<String>,
    /// The highest LID, if `ibroute` or `dump_fts` has left it out.
    pub skipped_lid: Option<Lid>,
}

/// How much of a switch's table the dumps have.
#[derive(Clone, Default)]
struct Coverage {
    /// The LIDs that have no route if they have no entry.
    lids: Vec<RangeInclusive<Lid>>,
    /// Where the table begins. None if there is none.
    origin: Option<String>,
    /// How it is damaged.
    flaw: Option<String>,
    /// `dump_fts` goes on after a query has failed, and prints what the block before it held.
    failed_query: bool,
}

impl Forwarding {
    pub fn read(paths: &[PathBuf], index: &Index) -> Result<Self> {
        let switches = index.fabric.switches.len();
        let rows = index.by_lid.iter().map(|owner| vec![NO_PORT; owner.map_or(0, |_| switches)]);
        let mut tables = Self {
            ports: rows.collect(),
            multicast: MulticastTables::new(),
            files: Vec::new(),
            coverage: vec![Coverage::default(); switches],
            owners: vec![None; usize::from(MAX_UNICAST_LID) + 1],
            strangers: BTreeSet::new(),
            skipped_lid: None,
        };
        for path in paths {
            if !path.is_dir() {
                file::read(path, index, &mut tables, Role::Named)?;
            } else if !tables.read_folder(path, index)? {
                for folder in entries(path)?.iter().filter(|it| it.read_dir().is_ok()) {
                    tables.read_folder(folder, index)?;
                }
            }
        }
        if !tables.strangers.is_empty() {
            exit::note(format_args!(
                "warning: skipped the tables of switches that are not in the topology: {}",
                listed(&tables.strangers)
            ));
        }
        tables.warn_of_other_owners(index);
        Ok(tables)
    }

    fn warn_of_other_owners(&self, index: &Index) {
        let (mut moved, mut absent) = (Vec::new(), Vec::new());
        for (lid, guid) in self.owners.iter().enumerate().filter_map(|(lid, &it)| Some((lid, it?)))
        {
            match index.by_lid.get(lid).copied().flatten() {
                Some((endpoint, _)) if endpoint.port_guid != guid => moved.push(lid),
                // A report of ports has only the first LID of each.
                None if !index.has_guid(guid) => absent.push(lid),
                _ => {}
            }
        }
        if !absent.is_empty() {
            exit::note(format_args!(
                "warning: the topology is incomplete or of another moment, as it lacks the ports of {} in the tables: {}",
                counted(absent.len(), "LID"),
                listed(&absent)
            ));
        }
        if !moved.is_empty() {
            exit::note(format_args!(
                "warning: the tables and the topology are not of the same moment, as they give {} to different ports: {}",
                counted(moved.len(), "LID"),
                listed(&moved)
            ));
        }
    }

    /// Says whether the folder has a table. OpenSM's has the same tables twice and much else, so
    /// there only its own names count.
    fn read_folder(&mut self, folder: &Path, index: &Index) -> Result<bool> {
        let (files, role) = match folder.join(FORWARDING_FILE).exists() {
            true => {
                ([FORWARDING_FILE, MULTICAST_FILE].map(|it| folder.join(it)).into(), Role::Named)
            }
            false => (entries(folder)?, Role::Candidate),
        };
        let before = self.files.len();
        for file in files.iter().filter(|it| it.is_file()) {
            file::read(file, index, self, role)?;
        }
        Ok(self.files.len() > before)
    }

    pub fn is_empty(&self) -> bool {
        self.coverage.iter().all(|it| it.origin.is_none())
    }

    /// Whether a missing entry is missing in the switch too, and not only in the dump.
    pub fn covers(&self, switch: SwitchId, lid: Lid) -> bool {
        self.coverage[switch].lids.iter().any(|lids| lids.contains(&lid))
    }

    /// The tables that are damaged or absent, or that leave out routes to hosts.
    pub fn gaps(&self, fabric: &Fabric) -> Vec<String> {
        let wanted = fabric.active_hosts().flat_map(|(_, host)| host.endpoint.lids());
        let wanted = wanted.filter(|&lid| Some(lid) != self.skipped_lid).collect_vec();
        let lacks = |switch, lid: Lid| {
            self.ports[usize::from(lid)][switch] == NO_PORT && !self.covers(switch, lid)
        };
        let tables = fabric.switches.iter().zip(&self.coverage);
        let absent = listed(tables.clone().filter(|(_, it)| it.origin.is_none()).map(|it| it.0));
        let partial = tables.enumerate().filter_map(|(id, (switch, coverage))| {
            let origin = coverage.origin.as_ref()?;
            let flaw = coverage.flaw.clone().or_else(|| {
                let lid = wanted.iter().find(|&&lid| lacks(id, lid))?;
                Some(format!("does not extend to LID {lid}"))
            })?;
            Some(format!("{origin}: the table of {switch} {flaw}"))
        });
        let absent = (!absent.is_empty()).then(|| format!("there is no table for {absent}"));
        partial.chain(absent).collect()
    }
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|it| it.map_ok(|it| it.path()).try_collect());
    let mut entries: Vec<_> =
        entries.map_err(bad_input).with_context(|| format!("cannot read {}", folder.display()))?;
    entries.sort();
    Ok(entries)
}
