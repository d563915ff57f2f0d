//! The findings of a check, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::exit;
use crate::fabric::check::{CreditLoop, Findings};
use crate::fabric::tables::Vl;
use crate::fabric::topology::{Fabric, Lid, Peer, Port};
use crate::fabric::wording::{counted, listed};

#[derive(Serialize)]
pub struct Report {
    credit_loop: Option<Loop>,
    multicast_credit_loop: Option<Loop>,
    multicast_faults: Vec<String>,
    pairs: usize,
    unreachable: u64,
    unchecked: u64,
    unreachable_examples: Vec<Pair>,
}

#[derive(Serialize)]
pub struct Loop(Vec<LoopLink>);

#[derive(Serialize)]
struct LoopLink {
    switch: String,
    guid: String,
    port: Port,
    vl: Vl,
    to: String,
}

#[derive(Serialize)]
struct Pair {
    source: String,
    destination: String,
    slid: Lid,
    dlid: Lid,
    cause: String,
}

/// Prints a result as one JSON object, or as text.
pub fn print(result: &(impl Serialize + fmt::Display), json: bool) -> anyhow::Result<()> {
    if json { exit::print(serde_json::to_string(result)?) } else { exit::print(result) }
}

impl Report {
    pub fn new(fabric: &Fabric, findings: &Findings) -> Self {
        let examples = findings.unreachable.examples.iter().map(|pair| Pair {
            source: fabric.hosts[pair.source].to_string(),
            destination: fabric.hosts[pair.destination].to_string(),
            slid: fabric.hosts[pair.source].endpoint.lid,
            dlid: pair.lid,
            cause: pair.fault.explain(fabric),
        });
        let faults = findings.multicast_faults.iter();
        let hosts = fabric.active_hosts().count();
        Self {
            credit_loop: findings.credit_loop.as_ref().map(|it| Loop::new(fabric, it)),
            multicast_credit_loop: findings
                .multicast_credit_loop
                .as_ref()
                .map(|it| Loop::new(fabric, it)),
            multicast_faults: faults
                .map(|(mlid, fault)| format!("MLID {mlid:#X}: {}", fault.explain(fabric)))
                .collect(),
            pairs: hosts * hosts.saturating_sub(1),
            unchecked: findings.unreachable.unchecked,
            unreachable: findings.unreachable.pairs,
            unreachable_examples: examples.collect(),
        }
    }

    /// Multicast trouble does not change the verdict, so it goes to standard error.
    pub fn warn_of_multicast(&self) {
        if let Some(links) = &self.multicast_credit_loop {
            exit::note(format_args!("warning: multicast closes a credit loop of {links}"));
        }
        if !self.multicast_faults.is_empty() {
            exit::note(format_args!(
                "warning: multicast packets are lost: {}",
                listed(&self.multicast_faults)
            ));
        }
    }
}

impl Loop {
    pub fn new(fabric: &Fabric, channels: &CreditLoop) -> Self {
        let links = channels.iter().filter_map(|&(at, vl)| {
            let Peer::Switch(far) = fabric.peer(at) else { return None };
            let switch = &fabric.switches[at.switch];
            let guid = format!("{:#018x}", switch.endpoint.node_guid);
            Some(LoopLink {
                switch: switch.to_string(),
                guid,
                port: at.port,
                vl,
                to: fabric.switches[far.switch].to_string(),
            })
        });
        Self(links.collect())
    }
}

impl fmt::Display for Loop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:", counted(self.0.len(), "link"))?;
        self.0.iter().try_for_each(|LoopLink { switch, port, vl, to, .. }| {
            write!(f, "\n  {switch}:{port} to {to} on VL {vl}")
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.unreachable {
            0 if self.unchecked > 0 => writeln!(
                f,
                "{} of {} ordered pairs of hosts are reachable.",
                self.pairs as u64 - self.unchecked,
                self.pairs
            )?,
            0 => writeln!(f, "All {} ordered pairs of hosts are reachable.", self.pairs)?,
            some => writeln!(
                f,
                "Unreachable: {some} of {} ordered pairs of hosts, such as:",
                self.pairs
            )?,
        }
        for Pair { source, destination, dlid, cause, .. } in &self.unreachable_examples {
            writeln!(f, "  {source} to {destination} (LID {dlid}): {cause}")?;
        }
        if self.unchecked > 0 {
            let pairs = counted(self.unchecked as usize, "pair");
            writeln!(f, "Not checked: {pairs}, whose routes are not in the dumps.")?;
        }
        match (&self.credit_loop, &self.multicast_credit_loop) {
            (Some(links), _) => write!(f, "Credit loop of {links}"),
            (None, Some(_)) => {
                write!(f, "No credit loop in unicast alone, but multicast closes one.")
            }
            (None, None) if self.unchecked > 0 => {
                write!(f, "No credit loop among the known routes.")
            }
            (None, None) => write!(f, "No credit loop."),
        }
    }
}
