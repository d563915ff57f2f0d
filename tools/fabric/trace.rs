//! The way of one packet through a fabric's forwarding tables.

use anyhow::{Result, bail};

use super::check::Fault;
use super::tables::{Sl, Tables};
use super::topology::{Endpoint, Fabric, Peer, Port, SwitchPort};
use super::torus::Routing;

pub struct Trace {
    /// One for each switch that passes the packet on, the last one included.
    pub hops: Vec<Hop>,
    /// Why the packet gets no further, unless it arrives.
    pub fault: Option<Fault>,
}

pub struct Hop {
    pub input: Port,
    pub output: SwitchPort,
}

impl Trace {
    /// `ports` has the output port of each switch, and `last` is where the packet is to leave.
    pub fn follow(
        fabric: &Fabric,
        ports: &[Port],
        mut entry: SwitchPort,
        last: SwitchPort,
    ) -> Self {
        let mut hops: Vec<Hop> = Vec::new();
        let fault = loop {
            let output = SwitchPort { port: ports[entry.switch], ..entry };
            if hops.iter().any(|hop| hop.output == output) {
                break Some(Fault::Circles(output));
            }
            let hop = Hop { input: entry.port, output };
            match fabric.peer(output) {
                _ if output == last => {
                    hops.push(hop);
                    break None;
                }
                Peer::Switch(next) => entry = next,
                _ => break Some(Fault::of_dead_end(fabric, entry, output)),
            }
            hops.push(hop);
        };
        Self { hops, fault }
    }

    /// The path of a packet that arrives, and its SL. The endpoints may be of the fabric as it
    /// was before failures; they are found by LID.
    pub fn in_torus(
        routing: &Routing,
        source: &Endpoint,
        destination: &Endpoint,
    ) -> Result<(Self, Sl)> {
        let (layout, fabric) = (&routing.layout, routing.layout.fabric);
        let locate = |wanted: &Endpoint| {
            let Some((_, at)) = fabric.endpoints().find(|(it, _)| it.lid == wanted.lid) else {
                bail!("there is no path: {} is cut off from the fabric", wanted.label);
            };
            match layout.position(at.switch) {
                Some(position) => Ok((at, position)),
                None => bail!(
                    "there is no path: OpenSM gives no position to {}",
                    layout.name(at.switch)
                ),
            }
        };
        let ((entry, from), (last, to)) = (locate(source)?, locate(destination)?);
        let trace = Self::follow(fabric, routing.ports_towards(destination.lid), entry, last);
        if let Some(fault) = trace.fault {
            bail!("there is no path: {}", fault.explain(fabric));
        }
        Ok((trace, routing.lanes.path_sl(&layout.shape, from, to)))
    }
}
