//! What becomes of a fabric after failures: whether it routes, and how well.

use std::collections::HashMap;

use serde::Serialize;

use super::check::check;
use super::failure::Failure;
use super::load::Load;
use super::topology::Fabric;
use super::torus::config::Config;
use super::torus::geometry::Position;
use super::torus::{self, Groups, Lanes, Routing};
use super::wording::{counted, listed};

pub struct Judge<'a> {
    whole: &'a Fabric,
    config: &'a Config,
    lanes: Lanes,
    /// Where each switch stood before any failure, by GUID.
    positions: HashMap<u64, Position>,
}

#[derive(Serialize)]
pub struct Judgement {
    pub failed: Vec<String>,
    pub verdict: Verdict,
    /// Why the verdict is not `Routes`.
    pub cause: Option<String>,
    /// Hosts that went down with their switch or cable, or were cut off.
    pub hosts_lost: usize,
    /// None if OpenSM refuses.
    #[serde(flatten)]
    pub traffic: Option<Traffic>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Routes,
    /// It routes, but not to all of the hosts that are alive.
    Unreachable,
    CreditLoop,
    Refused,
}

#[derive(Serialize)]
pub struct Traffic {
    pub mean_hops: f64,
    pub max_hops: u32,
    pub busiest_link: Option<String>,
    pub busiest_link_pairs: u64,
    /// Whether a group of all hosts, such as IPoIB's broadcast group, closes a credit loop.
    pub multicast_credit_loop: bool,
    /// Whether a seed with another origin takes over, so that running jobs hold stale SLs.
    pub coordinates_change: bool,
}

impl<'a> Judge<'a> {
    pub fn new(whole: &'a Fabric, config: &'a Config, lanes: Lanes) -> Self {
        let layout = torus::place(whole, config);
        let placed = layout.iter().flat_map(|layout| layout.placed());
        let positions =
            placed.map(|(at, switch)| (whole.switches[switch].endpoint.node_guid, at)).collect();
        Self { whole, config, lanes, positions }
    }

    pub fn judge(&self, failures: &[Failure]) -> Judgement {
        let fabric = self.whole.without(failures);
        let (verdict, cause, traffic) = match Routing::compute(&fabric, self.config, self.lanes) {
            Ok(routing) => self.examine(&routing),
            Err(refusal) => (Verdict::Refused, Some(refusal.to_string()), None),
        };
        let failed = failures.iter().map(|failure| failure.name(self.whole)).collect();
        Judgement {
            failed,
            verdict,
            cause,
            hosts_lost: self.whole.host_count() - fabric.host_count(),
            traffic,
        }
    }

    fn examine(&self, routing: &Routing) -> (Verdict, Option<String>, Option<Traffic>) {
        let (layout, fabric) = (&routing.layout, routing.layout.fabric);
        let broadcast = Groups::from([(
            0xC000,
            fabric.active_hosts().map(|(_, host)| host.attached).collect(),
        )]);
        let findings = check(fabric, routing, &routing.multicast(&broadcast), self.lanes.base_sl());
        let (verdict, cause) = match (&findings.credit_loop, findings.unreachable.pairs) {
            (Some(links), _) => {
                let links =
                    links.iter().map(|&(at, vl)| format!("{} on VL {vl}", fabric.port_name(at)));
                (Verdict::CreditLoop, Some(format!("the loop runs through {}", listed(links))))
            }
            (None, 0) => (Verdict::Routes, None),
            (None, pairs) => {
                let unplaced = listed(layout.unplaced().map(|switch| layout.name(switch)));
                let why = if unplaced.is_empty() {
                    unplaced
                } else {
                    format!(", as OpenSM leaves {unplaced} unplaced")
                };
                (
                    Verdict::Unreachable,
                    Some(format!(
                        "no route for {} of hosts{why}",
                        counted(pairs as usize, "ordered pair")
                    )),
                )
            }
        };
        let load = Load::of(fabric, routing);
        let busiest = load.busiest();
        let moved = |(at, switch): (Position, usize)| {
            self.positions
                .get(&fabric.switches[switch].endpoint.node_guid)
                .is_some_and(|&was| was != at)
        };
        let traffic = Traffic {
            mean_hops: load.mean_hops(),
            max_hops: load.max_hops,
            busiest_link: busiest.map(|(at, _)| fabric.cable_name(at)),
            busiest_link_pairs: busiest.map_or(0, |(_, pairs)| pairs),
            multicast_credit_loop: findings.multicast_credit_loop.is_some(),
            coordinates_change: layout.placed().any(moved),
        };
        (verdict, cause, Some(traffic))
    }
}
