//! Made-up fabrics, sound or damaged, as `ibnetdiscover` would print them.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::path::Path;

use fastrand::Rng;
use itertools::{Itertools, iproduct};

pub type Position = [usize; 3];
/// A node and one of its ports.
pub type End = (usize, usize);

#[derive(Clone, Debug)]
pub struct Plan {
    pub radix: [usize; 3],
    pub looped: [bool; 3],
    /// Parallel cables between neighbours, by dimension.
    pub width: [usize; 3],
    pub hosts: RangeInclusive<usize>,
    pub spare_ports: usize,
    pub lmc: u8,
    /// Random GUIDs, LIDs and port numbers, with routers and dual-port adapters among the hosts.
    pub shuffled: bool,
}

#[derive(Clone)]
pub struct Node {
    /// `Switch`, `Ca` or `Rt`.
    pub kind: &'static str,
    pub guid: u64,
    pub name: String,
    /// By port. Port 0 of a switch has its LID.
    pub lids: Vec<u16>,
    pub peers: Vec<Option<End>>,
}

#[derive(Clone)]
pub struct Wiring {
    pub plan: Plan,
    /// The switches come first, in order of position.
    pub nodes: Vec<Node>,
}

impl Plan {
    pub fn torus(radix: [usize; 3], hosts: usize) -> Self {
        let looped = radix.map(|radix| radix > 2);
        Self {
            radix,
            looped,
            width: [1; 3],
            hosts: hosts..=hosts,
            spare_ports: 0,
            lmc: 0,
            shuffled: false,
        }
    }

    /// Two or three dimensions, most of them looped, and up to 100 switches.
    pub fn random(rng: &mut Rng) -> Self {
        let mut radix = [0; 3];
        while !(6..=100).contains(&radix.iter().product::<usize>()) {
            radix = radix.map(|_| [2, 3, 3, 4, 4, 5, 5, 6, 7][rng.usize(..9)]);
            if rng.bool() {
                radix[rng.usize(..3)] = 1;
            }
        }
        Self {
            radix,
            looped: radix.map(|radix| radix > 2 && rng.u8(..8) > 0),
            width: radix.map(|_| [1, 1, 2, 3][rng.usize(..4)]),
            hosts: rng.usize(0..=1)..=rng.usize(1..=3),
            spare_ports: rng.usize(..3),
            lmc: [0, 0, 0, 1, 2][rng.usize(..5)],
            shuffled: rng.u8(..4) > 0,
        }
    }

    pub fn positions(&self) -> impl Iterator<Item = Position> + use<> {
        let [x, y, z] = self.radix;
        iproduct!(0..z, 0..y, 0..x).map(|(z, y, x)| [x, y, z])
    }

    pub fn switch_at(&self, [x, y, z]: Position) -> usize {
        x + self.radix[0] * (y + self.radix[1] * z)
    }

    pub fn neighbour(&self, mut at: Position, dimension: usize, step: isize) -> Option<Position> {
        let (next, radix) = (at[dimension] as isize + step, self.radix[dimension] as isize);
        at[dimension] = next.rem_euclid(radix) as usize;
        (self.looped[dimension] || (0..radix).contains(&next)).then_some(at)
    }

    pub fn ports(&self) -> usize {
        let used = (0..3).filter(|&dimension| self.radix[dimension] > 1);
        used.map(|dimension| 2 * self.width[dimension]).sum::<usize>()
            + self.hosts.end()
            + self.spare_ports
    }

    pub fn wire(self, rng: &mut Rng) -> Wiring {
        let mut wiring = Wiring { plan: self.clone(), nodes: Vec::new() };
        for [x, y, z] in self.positions() {
            wiring.add("Switch", format!("sw-{x}-{y}-{z}"), self.ports());
        }
        for (dimension, at) in iproduct!(0..3, self.positions().collect_vec()) {
            for next in std::iter::repeat_n(self.neighbour(at, dimension, 1), self.width[dimension])
                .flatten()
            {
                let ends = [at, next].map(|end| wiring.free_port(self.switch_at(end), rng));
                wiring.plug(ends[0], ends[1]);
            }
        }
        let mut second_port = None;
        for (switch, [x, y, z]) in self.positions().enumerate() {
            for index in 0..rng.usize(self.hosts.clone()) {
                let host = second_port.take().unwrap_or_else(|| {
                    let unusual = self.shuffled && rng.u8(..4) == 0;
                    let (kind, ports) =
                        if unusual { [("Rt", 1), ("Ca", 2)][rng.usize(..2)] } else { ("Ca", 1) };
                    let node = wiring.add(kind, format!("host-{x}-{y}-{z}-{index}"), ports);
                    second_port = (ports == 2).then_some((node, 2));
                    (node, 1)
                });
                wiring.plug(wiring.free_port(switch, rng), host);
            }
        }
        wiring.number(rng);
        wiring
    }
}

impl Wiring {
    /// A switch for each number of hosts, and these cables between them.
    pub fn irregular(hosts: &[usize], cables: &[(usize, usize)]) -> Self {
        let rng = &mut Rng::with_seed(0);
        let mut wiring = Self { plan: Plan::torus([hosts.len(), 1, 1], 0), nodes: Vec::new() };
        for switch in 0..hosts.len() {
            wiring.add("Switch", format!("sw-{switch}"), 64);
        }
        for &(one, other) in cables {
            wiring.plug(wiring.free_port(one, rng), wiring.free_port(other, rng));
        }
        for (switch, &hosts) in hosts.iter().enumerate() {
            for index in 0..hosts {
                let host = wiring.add("Ca", format!("host-{switch}-{index}"), 1);
                wiring.plug(wiring.free_port(switch, rng), (host, 1));
            }
        }
        wiring.number(rng);
        wiring
    }

    fn add(&mut self, kind: &'static str, name: String, ports: usize) -> usize {
        self.nodes.push(Node {
            kind,
            guid: 0,
            name,
            lids: vec![0; ports + 1],
            peers: vec![None; ports + 1],
        });
        self.nodes.len() - 1
    }

    fn free_port(&self, switch: usize, rng: &mut Rng) -> End {
        let free = self.nodes[switch].peers.iter().positions(Option::is_none).skip(1).collect_vec();
        (switch, free[if self.plan.shuffled { rng.usize(..free.len()) } else { 0 }])
    }

    fn number(&mut self, rng: &mut Rng) {
        let mut order = (0..self.nodes.len()).collect_vec();
        if self.plan.shuffled {
            rng.shuffle(&mut order);
        }
        let mut lid = 1u16;
        for (index, node) in order.into_iter().enumerate() {
            let node = &mut self.nodes[node];
            node.guid = 0x0002_c903_0000_0010 + 0x10 * index as u64;
            let (ports, lmc) =
                if node.kind == "Switch" { (0..1, 0) } else { (1..node.lids.len(), self.plan.lmc) };
            for port in ports {
                node.lids[port] = lid.next_multiple_of(1 << lmc);
                lid = node.lids[port] + (1 << lmc);
            }
        }
    }

    pub fn plug(&mut self, one: End, other: End) {
        self.nodes[one.0].peers[one.1] = Some(other);
        self.nodes[other.0].peers[other.1] = Some(one);
    }

    pub fn unplug(&mut self, (node, port): End) {
        if let Some((far, far_port)) = self.nodes[node].peers[port].take() {
            self.nodes[far].peers[far_port] = None;
        }
    }

    /// Unplugs all the parallel cables between two switches.
    pub fn separate(&mut self, one: usize, other: usize) {
        let ports = self.nodes[one]
            .peers
            .iter()
            .positions(|peer| peer.is_some_and(|(far, _)| far == other));
        ports.collect_vec().into_iter().for_each(|port| self.unplug((one, port)));
    }

    pub fn power_off(&mut self, at: Position) {
        let switch = self.plan.switch_at(at);
        (1..self.nodes[switch].peers.len()).for_each(|port| self.unplug((switch, port)));
    }

    /// The cables between switches.
    pub fn cables(&self) -> Vec<[End; 2]> {
        let switches = self.plan.positions().count();
        let ends = (0..switches)
            .flat_map(|switch| (1..self.nodes[switch].peers.len()).map(move |port| (switch, port)));
        let cables = ends.filter_map(|near| Some([near, self.nodes[near.0].peers[near.1]?]));
        cables.filter(|[near, far]| near < far && far.0 < switches).collect()
    }

    /// Crosses the far ends of two cables that share no switch, and returns the new cables.
    pub fn swap_two_cables(&mut self, rng: &mut Rng) -> [[End; 2]; 2] {
        let cables = self.cables();
        loop {
            let [[a, b], [c, d]] = [(); 2].map(|()| cables[rng.usize(..cables.len())]);
            if [a.0, b.0, c.0, d.0].iter().all_unique() {
                self.plug(a, d);
                self.plug(c, b);
                return [[a, d], [c, b]];
            }
        }
    }

    /// Joins two switches at random, by spare ports.
    pub fn add_stray_cable(&mut self, rng: &mut Rng) {
        let ends = rng.choose_multiple(0..self.plan.positions().count(), 2);
        self.plug(self.free_port(ends[0], rng), self.free_port(ends[1], rng));
    }

    /// Unplugs all that the largest part of the fabric has no cable to.
    pub fn drop_islands(&mut self) {
        let mut part = (0..self.plan.positions().count()).collect_vec();
        for [(one, _), (other, _)] in self.cables() {
            let (from, to) = (part[one], part[other]);
            part.iter_mut().filter(|it| **it == from).for_each(|it| *it = to);
        }
        let largest = part
            .iter()
            .copied()
            .counts()
            .into_iter()
            .max_by_key(|&(id, size)| (size, id))
            .unwrap()
            .0;
        let islands = self.plan.positions().zip(part).filter(|&(_, id)| id != largest);
        islands.for_each(|(at, _)| self.power_off(at));
    }

    /// Each cabled host port, with its node.
    pub fn hosts(&self) -> impl Iterator<Item = (&Node, usize)> {
        let hosts = self.nodes.iter().filter(|node| node.kind != "Switch");
        hosts.flat_map(|node| {
            node.peers.iter().positions(Option::is_some).map(move |port| (node, port))
        })
    }

    /// A seed round the switch at this position, for which the origin is where it was planned.
    pub fn seed(&self, at: Position, rng: &mut Rng) -> String {
        let guid = |at| self.nodes[self.plan.switch_at(at)].guid;
        let mut seed = String::new();
        for (dimension, name) in "xyz".chars().enumerate() {
            let ways = [('p', 1), ('m', -1)].into_iter();
            let mut links = ways
                .filter_map(|(way, step)| Some((way, self.plan.neighbour(at, dimension, step)?)))
                .collect_vec();
            let needs_both = self.plan.looped[dimension] && self.plan.radix[dimension] == 4;
            if links.len() == 2 && !needs_both && rng.u8(..4) > 0 {
                links.remove(rng.usize(..2));
            }
            for (way, next) in links {
                writeln!(seed, "{name}{way}_link {:#x} {:#x}", guid(at), guid(next)).unwrap();
            }
            writeln!(seed, "{name}_dateline {}", -(at[dimension] as isize)).unwrap();
        }
        seed
    }

    pub fn radices(&self) -> String {
        let radices = self.plan.radix.iter().zip(self.plan.looped);
        format!(
            "torus {}\n",
            radices
                .map(|(radix, looped)| format!("{radix}{}", if looped { "" } else { "m" }))
                .join(" ")
        )
    }

    /// With a seed at the origin, and a spare in the middle.
    pub fn config(&self, rng: &mut Rng) -> String {
        let middle = self.plan.radix.map(|radix| radix / 2);
        format!("{}{}next_seed\n{}", self.radices(), self.seed([0; 3], rng), self.seed(middle, rng))
    }

    pub fn topology(&self) -> String {
        let mut text = String::new();
        for node in self.nodes.iter().filter(|node| node.peers.iter().any(Option::is_some)) {
            let Node { kind, guid, name, lids, peers } = node;
            let (id, ports, is_switch) = (node.id(), peers.len() - 1, *kind == "Switch");
            write!(
                text,
                "\nvendid=0x2c9\ndevid=0x0\nsysimgguid={guid:#x}\n{}guid={guid:#x}",
                kind.to_lowercase()
            )
            .unwrap();
            if is_switch {
                writeln!(
                    text,
                    "({guid:x})\n{kind}\t{ports} {id}\t\t# \"{name}\" enhanced port 0 lid {} lmc 0",
                    lids[0]
                )
            } else {
                writeln!(text, "\n{kind}\t{ports} {id}\t\t# \"{name}\"")
            }
            .unwrap();
            for (port, (far, far_port)) in
                peers.iter().enumerate().filter_map(|(port, peer)| Some((port, (*peer)?)))
            {
                let far = &self.nodes[far];
                let own = if is_switch {
                    String::new()
                } else {
                    format!("lid {} lmc {} ", lids[port], self.plan.lmc)
                };
                let far_lid = far.lids[if far.kind == "Switch" { 0 } else { far_port }];
                let (near_end, far_end) = (node.port(port), far.port(far_port));
                writeln!(
                    text,
                    "{near_end}\t{}{far_end}\t\t# {own}\"{}\" lid {far_lid} 4xEDR",
                    far.id(),
                    far.name
                )
                .unwrap();
            }
        }
        text
    }

    /// Writes `fabric.net` and `torus-2QoS.conf`.
    pub fn save(&self, folder: &Path, config: &str) {
        std::fs::write(folder.join("fabric.net"), self.topology()).unwrap();
        std::fs::write(folder.join("torus-2QoS.conf"), config).unwrap();
    }
}

impl Node {
    pub fn id(&self) -> String {
        format!("\"{}-{:016x}\"", if self.kind == "Ca" { "H" } else { &self.kind[..1] }, self.guid)
    }

    fn port(&self, port: usize) -> String {
        match self.kind {
            "Switch" => format!("[{port}]"),
            _ => format!("[{port}]({:x}) ", self.guid + port as u64),
        }
    }
}
