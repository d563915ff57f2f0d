//! A worker that does nothing but read its mail.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire_control::{Node, Settings, WorkerLink};
use spinwire_dataplane::base::{Cause, Peer, new_failure};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::shm::Attachment;
use spinwire_dataplane::worker::{Command, NetworkRoute, Parts, Request, Route, Vitals};

pub const KEY: &str = "0123456789abcdef0123456789abcdef";
pub const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
const PATIENCE: Duration = Duration::from_secs(30);

pub fn settings() -> Settings {
    Settings::default().bind(Ipv4Addr::LOCALHOST).key(KEY).send_buffers(1024)
}

pub fn udp() -> Settings {
    settings().link(LinkKind::Udp)
}

/// Waits for `probe` to give something.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub struct StandIn {
    pub parts: Parts,
    pub link: WorkerLink,
}

impl StandIn {
    pub fn start(settings: Settings) -> Self {
        Self::on(&Node::start(settings).unwrap())
    }

    pub fn listen(settings: Settings) -> Self {
        Self::on(&Node::listen_on(settings, ANY_PORT).unwrap())
    }

    pub fn on(node: &Node) -> Self {
        let (parts, link) = node.attach().unwrap();
        Self { parts, link }
    }

    pub fn node(&self) -> &Node {
        self.link.node()
    }

    /// Does what a worker does at its first send.
    pub fn contact(&self, other: &Self) -> Peer {
        let peer = self.link.peer(&other.link.address()).unwrap();
        self.parts.control.request(Request::Contact { peer });
        peer
    }

    pub fn dial(&self, other: &Self) -> Peer {
        self.link.dial(&[other.node().local_addr()]).unwrap()
    }

    pub fn release(&self, peer: Peer, cause: Cause, handled: u64) {
        let failure = new_failure(cause, "released");
        self.parts.control.request(Request::Release { peer, failure, handled });
    }

    #[track_caller]
    pub fn next(&self) -> Command {
        eventually(|| self.parts.mailbox.take())
    }

    #[track_caller]
    pub fn connected(&self) -> (Peer, Route, Arc<Vitals>) {
        match self.next() {
            Command::Connected { peer, route, vitals } => (peer, route, vitals),
            Command::Ended { failure, .. } => panic!("{failure}"),
            _ => panic!("news of a stall came before a connection"),
        }
    }

    #[track_caller]
    pub fn connected_by_shm(&self) -> (Peer, Attachment) {
        let (peer, Route::Shm(attachment), _) = self.connected() else { panic!("not by shm") };
        (peer, attachment)
    }

    #[track_caller]
    pub fn connected_by_network(&self) -> (Peer, NetworkRoute) {
        let (peer, Route::Network(route), _) = self.connected() else { panic!("by shm") };
        (peer, route)
    }

    /// Expects an end whose text holds all of `words`, passing over news of stalls.
    #[track_caller]
    pub fn ended(&self, cause: Cause, words: &[&str]) -> (Peer, Option<u64>) {
        loop {
            match self.next() {
                Command::Ended { peer, failure, handled } => {
                    let text = failure.to_string();
                    assert_eq!(failure.cause(), cause, "{text}");
                    assert!(words.iter().all(|word| text.contains(word)), "{text}");
                    return (peer, handled);
                }
                Command::Connected { .. } => panic!("it connected"),
                _ => {}
            }
        }
    }

    pub fn send(&mut self, route: &NetworkRoute, bytes: &[u8]) {
        let Parts { pool, ports, .. } = &mut self.parts;
        let packet = pool.take().unwrap();
        pool.bytes_mut(packet)[..bytes.len()].copy_from_slice(bytes);
        let rail = &route.rails[0];
        ports[rail.port].transmitter.send(&rail.destination, packet, bytes.len(), pool);
        pool.release(packet);
    }

    pub fn receive(&mut self) -> Vec<u8> {
        eventually(|| {
            let mut arrived = None;
            self.parts.ports[0].receiver.receive(|bytes| arrived = Some(bytes.to_vec()));
            arrived
        })
    }
}
