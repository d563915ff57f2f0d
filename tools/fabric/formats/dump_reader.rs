//! Reads the tables of any routing engine from files that OpenSM and the InfiniBand tools dump.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::forwarding::Forwarding;
use super::ibnetdiscover::Discovery;
use super::index::Index;
use super::text::{cells, for_each_line, nibble, number};
use super::{LANES_FILE, PATH_SL_FILE};
use crate::exit::bad_input;
use crate::fabric::check::Fault;
use crate::fabric::tables::{Destination, Sl, Tables, Vl};
use crate::fabric::topology::{Fabric, HostId, Lid, Peer, Port, SwitchId};
use crate::fabric::wording::listed;

pub struct Dumps<'f> {
    fabric: &'f Fabric,
    /// Whether the topology has every cable.
    whole_topology: bool,
    pub forwarding: Forwarding,
    /// None puts all traffic on one lane.
    qos: Option<Qos>,
}

struct Qos {
    /// By destination LID and source host, a set of SLs. Empty for a LID that is not listed.
    path_sls: Vec<Vec<u16>>,
    /// By switch, output port and input port.
    switch_rows: Vec<Vec<Vec<Option<LaneRow>>>>,
    host_rows: Vec<Option<LaneRow>>,
}

/// The VLs of the 16 SLs, four bits each.
#[derive(Clone, Copy)]
struct LaneRow(u64);

impl<'f> Dumps<'f> {
    /// SLs and VLs are read if the files of both are there, unless all is to be on one lane.
    pub fn read(paths: &[PathBuf], discovery: &'f Discovery, one_lane: bool) -> Result<Self> {
        let fabric = &discovery.fabric;
        let index = Index::of(fabric);
        let forwarding = Forwarding::read(paths, &index)?;
        if forwarding.is_empty() && fabric.active_hosts().count() > 1 {
            return Err(bad_input(anyhow!(
                "there is no unicast forwarding table in {}; give what dump_fts or ibroute prints, or OpenSM's opensm-lfts.dump, uncompressed",
                listed(paths.iter().map(|it| it.display()))
            )));
        }
        let find = |name| {
            let places =
                paths.iter().map(|it| if it.is_dir() { it.join(name) } else { it.clone() });
            { places }.find(|it| it.ends_with(name) && it.exists())
        };
        let files = find(LANES_FILE).zip(find(PATH_SL_FILE)).filter(|_| !one_lane);
        let qos = files.map(|(lanes, sls)| index.qos(&lanes, &sls)).transpose()?;
        Ok(Self { fabric, whole_topology: discovery.gap.is_none(), forwarding, qos })
    }

    pub fn has_lanes(&self) -> bool {
        self.qos.is_some()
    }
}

impl Index<'_> {
    fn qos(&self, lanes: &Path, path_sls: &Path) -> Result<Qos> {
        let switches = self.fabric.switches.iter();
        let mut qos = Qos {
            path_sls: self.path_sls(path_sls)?,
            switch_rows: switches.map(|it| vec![Vec::new(); it.ports.len()]).collect(),
            host_rows: vec![None; self.fabric.hosts.len()],
        };
        self.lanes(lanes, &mut qos)?;
        Ok(qos)
    }

    fn path_sls(&self, path: &Path) -> Result<Vec<Vec<u16>>> {
        let mut sls = vec![Vec::new(); self.by_lid.len()];
        let mut sends = vec![false; self.fabric.hosts.len()];
        let mut last_row = None;
        for_each_line(path, |line, _| {
            let mut row = cells(line).peekable();
            if row.peek().is_none_or(|cell| cell.eq_ignore_ascii_case("slid")) {
                return Ok(());
            }
            let (source, destination): (Lid, Lid) =
                (number(row.next(), "source LID")?, number(row.next(), "destination LID")?);
            let sl = nibble(row.next(), "SL")?;
            for lid in [source, destination] {
                let known = self.by_lid.get(usize::from(lid)).is_some_and(Option::is_some);
                ensure!(known, "no port of the topology has LID {lid}");
            }
            if let Some(source) = self.host_with_lid(source) {
                let by_source = &mut sls[usize::from(destination)];
                by_source.resize(self.fabric.hosts.len(), 0);
                by_source[source] |= 1 << sl;
                sends[source] = true;
                last_row = Some((source, usize::from(destination)));
            }
            Ok(())
        })?;
        // The rows are in order of source and destination, and a host that is reached also sends.
        let breaks_off = |host| {
            last_row.is_some_and(|(source, lid)| {
                let later = sls.iter().enumerate().skip(lid + 1);
                let later = later.filter(|&(lid, _)| self.host_with_lid(lid as Lid) != Some(host));
                source == host && { later }.any(|(_, by_source)| by_source.get(host) == Some(&0))
            })
        };
        let lacking = self.fabric.active_hosts().filter(|&(host, it)| match sends[host] {
            true => breaks_off(host),
            false => !sls[usize::from(it.endpoint.lid)].is_empty(),
        });
        whole(path, listed(lacking.map(|(_, host)| host)))?;
        Ok(sls)
    }

    fn lanes(&self, path: &Path, qos: &mut Qos) -> Result<()> {
        let mut current = None;
        for_each_line(path, |line, _| {
            let mut words = line.split_ascii_whitespace().filter(|&word| word != ":");
            if !line.starts_with(|it: char| it.is_ascii_digit()) {
                current = Some(self.with_guid(words.find(|word| word.starts_with("0x")))?);
                return Ok(());
            }
            let at = current.context("a row comes before any switch or adapter is named")?;
            let input = usize::from(number::<Port>(words.next(), "input port")?);
            let output = usize::from(number::<Port>(words.next(), "output port")?);
            let add =
                |row, sl| anyhow::Ok(row | u64::from(nibble(words.next(), "VL")?) << (4 * sl));
            let row = Some(LaneRow((0..16).try_fold(0, add)?));
            if let Peer::Host(host) = self.fabric.peer(at) {
                qos.host_rows[host] = row;
                return Ok(());
            }
            let (switch, rows) =
                (&self.fabric.switches[at.switch], &mut qos.switch_rows[at.switch]);
            ensure!(input.max(output) < rows.len(), "{switch} has no port {}", input.max(output));
            rows[output].resize(switch.ports.len(), None);
            rows[output][input] = row;
            Ok(())
        })?;
        // A switch's rows end with those of its highest cabled port.
        let cut = self.fabric.switches.iter().zip(&qos.switch_rows).filter(|(switch, rows)| {
            let last = switch.ports.iter().rposition(|&peer| peer != Peer::None);
            last.is_some_and(|last| rows[last].get(last).is_none_or(Option::is_none))
        });
        whole(path, listed(cut.map(|(switch, _)| switch)))
    }
}

fn whole(path: &Path, lacking: String) -> Result<()> {
    match lacking.is_empty() {
        true => Ok(()),
        false => {
            Err(bad_input(anyhow!("{} is incomplete: it lacks rows of {lacking}", path.display())))
        }
    }
}

impl LaneRow {
    fn vl(self, sl: Sl) -> Vl {
        (self.0 >> (4 * sl) & 0xF) as Vl
    }
}

impl Tables for Dumps<'_> {
    fn neighbours_send_alike(&self) -> bool {
        self.qos.is_none()
    }

    fn destinations(&self) -> Vec<Destination> {
        self.fabric.active_hosts().map(Destination::single).collect()
    }

    fn ports_towards(&self, lid: Lid) -> &[Port] {
        &self.forwarding.ports[usize::from(lid)]
    }

    fn is_in_doubt(&self, fault: Fault, lid: Lid) -> bool {
        match fault {
            Fault::NoEntry(at) => !self.forwarding.covers(at.switch, lid),
            Fault::Uncabled(_) => !self.whole_topology,
            _ => false,
        }
    }

    /// A LID that has no row of its own takes the SL of its port's base LID.
    fn path_sls(&self, source: HostId, destination: HostId, lid: Lid) -> u16 {
        let Some(qos) = &self.qos else { return 1 };
        let listed =
            |lid: Lid| qos.path_sls[usize::from(lid)].get(source).copied().filter(|&sls| sls != 0);
        listed(lid).or_else(|| listed(self.fabric.hosts[destination].endpoint.lid)).unwrap_or(0)
    }

    fn switch_vl(&self, switch: SwitchId, input: Port, output: Port, sl: Sl) -> Option<Vl> {
        let Some(qos) = &self.qos else { return Some(0) };
        let row = qos.switch_rows[switch][usize::from(output)].get(usize::from(input))?;
        row.map(|row| row.vl(sl))
    }

    fn host_vl(&self, host: HostId, sl: Sl) -> Option<Vl> {
        self.qos.as_ref()?.host_rows[host].map(|row| row.vl(sl))
    }
}
