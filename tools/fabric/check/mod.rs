//! Proves a subnet's tables free of credit loops and unreachable pairs, from the tables alone.

mod dependencies;
mod multicast;
mod unicast;

use dependencies::Dependencies;
pub use unicast::Unreachable;

use super::links::Links;
use super::tables::{Destination, MulticastTables, NO_PORT, Sl, Tables, Vl};
use super::topology::{Fabric, Lid, Peer, SwitchPort};

pub struct Findings {
    pub unreachable: Unreachable,
    pub credit_loop: Option<CreditLoop>,
    /// A loop that closes only with multicast. Not looked for if unicast alone has one.
    pub multicast_credit_loop: Option<CreditLoop>,
    pub multicast_faults: Vec<(Lid, Fault)>,
}

/// Output ports and lanes of which each waits for credit on the next, and the last on the first.
pub type CreditLoop = Vec<(SwitchPort, Vl)>;

/// Why a packet does not arrive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    NoPathSl,
    DroppedBySender,
    /// The forwarding table has nothing for a packet that came in here.
    NoEntry(SwitchPort),
    /// The rest name the port that the packet is sent to.
    Uncabled(SwitchPort),
    WrongReceiver(SwitchPort),
    NoVl(SwitchPort),
    Dropped(SwitchPort),
    Circles(SwitchPort),
}

pub fn check(
    fabric: &Fabric,
    tables: &impl Tables,
    multicast: &MulticastTables,
    multicast_sl: Sl,
) -> Findings {
    let links = Links::of(fabric);
    let mut dependencies = Dependencies::new(&links);
    let hosts = fabric.active_hosts().map(|(host, _)| host);
    let unreachable =
        unicast::follow(fabric, tables, hosts, tables.destinations(), &mut dependencies);
    let credit_loop = dependencies.find_loop();
    let multicast_faults =
        multicast::follow(fabric, tables, multicast, multicast_sl, &mut dependencies);
    let look_again = credit_loop.is_none() && !multicast.is_empty();
    let multicast_credit_loop = look_again.then(|| dependencies.find_loop()).flatten();
    Findings { unreachable, credit_loop, multicast_credit_loop, multicast_faults }
}

/// The ordered pairs of a host and an aggregation node, either way, whose packets do not arrive.
/// Routes between two aggregation nodes are left out: those that SHARP uses follow the tree, and
/// the rest are often absent, or would close credit loops if anything were sent on them.
pub fn unreachable_aggregation_pairs(fabric: &Fabric, tables: &impl Tables) -> u64 {
    let nodes = || {
        let nodes = fabric.hosts.iter().enumerate();
        nodes.filter(|(_, it)| it.is_aggregation_node() && it.endpoint.lid != 0)
    };
    if nodes().next().is_none() {
        return 0;
    }
    let links = Links::of(fabric);
    let unused = &mut Dependencies::new(&links);
    let hosts = fabric.active_hosts().map(|(host, _)| host);
    let there =
        unicast::follow(fabric, tables, hosts, nodes().map(Destination::single).collect(), unused);
    let back =
        unicast::follow(fabric, tables, nodes().map(|it| it.0), tables.destinations(), unused);
    there.pairs + back.pairs
}

impl Fault {
    /// Of a packet whose `exit` leads neither to a switch nor to its destination.
    pub fn of_dead_end(fabric: &Fabric, entry: SwitchPort, exit: SwitchPort) -> Self {
        match (exit.port, fabric.peer(exit)) {
            (NO_PORT, _) => Self::NoEntry(entry),
            (1.., Peer::None) => Self::Uncabled(exit),
            _ => Self::WrongReceiver(exit),
        }
    }

    pub fn explain(self, fabric: &Fabric) -> String {
        let port = |at| fabric.port_name(at);
        match self {
            Self::NoPathSl => "the pair has no path SL".into(),
            Self::DroppedBySender => "the sender maps the SL to VL 15, which drops it".into(),
            Self::NoEntry(at) => format!("{} has no forwarding entry", fabric.switches[at.switch]),
            Self::Uncabled(at) => format!("it is sent to {}, which has no cable", port(at)),
            Self::WrongReceiver(at) => {
                format!("it is delivered wrongly, by {}", fabric.cable_name(at))
            }
            Self::NoVl(at) => format!("the SL-to-VL table has no row for output {}", port(at)),
            Self::Dropped(at) => format!("{} maps the SL to VL 15, which drops it", port(at)),
            Self::Circles(at) => format!("it is forwarded in a circle through {}", port(at)),
        }
    }
}

/// The lane on which a packet that came in at `entry` leaves by `exit`.
pub fn lane(
    tables: &impl Tables,
    entry: SwitchPort,
    exit: SwitchPort,
    sl: Sl,
) -> Result<Vl, Fault> {
    match tables.switch_vl(entry.switch, entry.port, exit.port, sl) {
        None => Err(Fault::NoVl(exit)),
        Some(super::tables::DROP_VL) => Err(Fault::Dropped(exit)),
        Some(vl) => Ok(vl),
    }
}
