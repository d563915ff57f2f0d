//! The world as a simulated control thread sees it: one UDP rail to every rank.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use spinwire_control::Address;
use spinwire_control::simulated::{
    self, Delivery, Endpoint, File, Host, Identity, Job, LinkCode, Locator, Medium, NodeId, Offers,
    Path, Prepared, Rail, WorkerId,
};
use spinwire_dataplane::link::{Destination, sim};
use spinwire_dataplane::worker::{Command, Mailbox, RailRoute};

const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const PORT: u16 = 7000;
/// As long as the address of a UDP port.
const PORT_ADDRESS: [u8; 18] = [0; 18];

pub fn endpoint(rank: usize) -> SocketAddr {
    (Ipv4Addr::from_bits(FIRST_IP.to_bits() + rank as u32), PORT).into()
}

fn rank_at(path: Path) -> Option<usize> {
    let Path::Ip(endpoint) = path else { return None };
    let IpAddr::V4(ip) = endpoint.ip() else { return None };
    Some((ip.to_bits() - FIRST_IP.to_bits()) as usize)
}

/// A rank's node and secret, which follow from its number so that no table has to hold them.
pub fn credentials(rank: usize) -> (NodeId, Locator, [u8; 16]) {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (NodeId(rng.u64(1..)), Locator::new([endpoint(rank).ip()], PORT), rng.u128(..).to_le_bytes())
}

pub fn address(rank: usize) -> Address {
    let (node, locator, secret) = credentials(rank);
    simulated::address(Identity { node, worker: 0 }, locator, secret)
}

pub struct Wiring {
    pub mailbox: Mailbox,
    /// Datagrams for other ranks' control threads.
    pub sent: Vec<(usize, Vec<u8>)>,
    pub jobs: Vec<Job>,
}

impl Host for Wiring {
    fn send(&mut self, path: Path, datagram: &[u8], _: &[File]) -> Delivery {
        let Some(to) = rank_at(path) else { return Delivery::Absent };
        self.sent.push((to, datagram.to_vec()));
        Delivery::Sent
    }

    fn is_present(&mut self, _: NodeId) -> bool {
        false
    }

    fn offers(&mut self, _: WorkerId, _: Path, _: bool) -> Offers {
        let port = Endpoint { link: LinkCode::UDP, address: PORT_ADDRESS.into() };
        Offers { endpoints: vec![port], files: Vec::new() }
    }

    fn prepare(&mut self, job: Job) {
        self.jobs.push(job);
    }

    fn post(&mut self, _: WorkerId, command: Command) {
        self.mailbox.post(command);
    }

    fn notice(&mut self, text: String) {
        panic!("a notice: {text}");
    }
}

pub fn prepare(job: &Job) -> Prepared {
    let to = rank_at(job.path).expect("ranks are heard over IP");
    let route = RailRoute { port: 0, destination: Destination::Sim(sim::Destination(to)) };
    Prepared {
        medium: Medium::Network { mtu: 1472, checksum: true, encryption: true, rails: vec![route] },
        description: "udp on the simulated network".into(),
        rails: vec![Rail { offer: 0, address: PORT_ADDRESS.into() }],
        files: Vec::new(),
    }
}
