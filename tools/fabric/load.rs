//! Hop counts and link loads when every host sends to every other.

use std::cmp::Reverse;

use super::links::{LinkId, Links};
use super::tables::Tables;
use super::topology::{Fabric, SwitchId, SwitchPort};

pub struct Load {
    links: Links,
    /// By link, the ordered pairs of hosts whose route crosses it and arrives.
    pairs_on: Vec<u64>,
    routed_pairs: u64,
    /// The most links between switches on any route.
    pub max_hops: u32,
}

/// One switch in the tree of routes to one destination.
#[derive(Clone, Copy, Default)]
struct Branch {
    onward: Option<LinkId>,
    unfinished_feeders: u32,
    senders: u64,
    longest: u32,
    arrives: bool,
}

impl Load {
    pub fn of(fabric: &Fabric, tables: &impl Tables) -> Self {
        let links = Links::of(fabric);
        let mut load =
            Self { pairs_on: vec![0; links.count()], links, routed_pairs: 0, max_hops: 0 };
        let mut bare = vec![Branch::default(); fabric.switches.len()];
        fabric.active_hosts().for_each(|(_, host)| bare[host.attached.switch].senders += 1);
        let (mut tree, mut drained) = (bare.clone(), Vec::new());
        for destination in tables.destinations() {
            let last = fabric.hosts[destination.host].attached;
            let ports = tables.ports_towards(*destination.lids.start());
            if ports[last.switch] != last.port {
                continue;
            }
            tree.copy_from_slice(&bare);
            for (switch, &port) in ports.iter().enumerate() {
                if let Some(link) = load.links.leaving(SwitchPort { switch, port }) {
                    tree[switch].onward = Some(link);
                    tree[load.links.end(link).switch].unfinished_feeders += 1;
                }
            }
            load.drain(&mut tree, &mut drained);
            tree[last.switch].arrives = true;
            for (switch, link) in drained.drain(..).rev() {
                if tree[load.links.end(link).switch].arrives {
                    tree[switch].arrives = true;
                    load.pairs_on[link] += tree[switch].senders * destination.stands_for;
                }
            }
            load.routed_pairs += (tree[last.switch].senders - 1) * destination.stands_for;
            load.max_hops = load.max_hops.max(tree[last.switch].longest);
        }
        load
    }

    /// Passes the senders from the leaves to the root, each switch once all its feeders are in.
    fn drain(&self, tree: &mut [Branch], drained: &mut Vec<(SwitchId, LinkId)>) {
        for start in 0..tree.len() {
            let mut switch = start;
            while tree[switch].unfinished_feeders == 0
                && let Some(link) = tree[switch].onward.take()
            {
                let Branch { senders, longest, .. } = tree[switch];
                drained.push((switch, link));
                switch = self.links.end(link).switch;
                let next = &mut tree[switch];
                next.unfinished_feeders -= 1;
                next.senders += senders;
                if senders > 0 {
                    next.longest = next.longest.max(longest + 1);
                }
            }
        }
    }

    pub fn mean_hops(&self) -> f64 {
        self.pairs_on.iter().sum::<u64>() as f64 / self.routed_pairs.max(1) as f64
    }

    pub fn pairs_leaving(&self, at: SwitchPort) -> u64 {
        self.links.leaving(at).map_or(0, |link| self.pairs_on[link])
    }

    /// Where each link starts, and its pairs.
    pub fn each(&self) -> impl Iterator<Item = (SwitchPort, u64)> {
        self.pairs_on.iter().enumerate().map(|(link, &pairs)| (self.links.start(link), pairs))
    }

    /// Where the busiest link starts, and its pairs.
    pub fn busiest(&self) -> Option<(SwitchPort, u64)> {
        self.each().min_by_key(|&(_, pairs)| Reverse(pairs))
    }
}
