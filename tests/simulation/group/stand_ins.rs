//! What the control thread and the sockets would give a member.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{Control, Request};
use spinwire_dataplane::link::group::{Listener, Membership};
use spinwire_dataplane::link::{Destination, sim};
use spinwire_dataplane::multicast::GroupControl;
use spinwire_dataplane::wire::Key;

use super::KeyLog;

pub type Calls = Arc<Mutex<VecDeque<(usize, Vec<u8>)>>>;

pub struct Helper {
    pub key_log: KeyLog,
    pub notices: Arc<Mutex<Vec<String>>>,
}

impl Control for Helper {
    fn request(&self, request: Request) {
        match request {
            Request::Run(chore) => chore(),
            Request::Notice(text) => self.notices.lock().expect("no panic").push(text),
            _ => {}
        }
    }
}

impl GroupControl for Helper {
    fn watch(&self) {}

    fn log_key(&self, epoch: u64, key: Key) {
        self.key_log.add(epoch, key);
    }

    fn key_source(&self) -> &str {
        "the simulator"
    }
}

pub struct Address(pub Arc<AtomicU32>);

impl Membership for Address {
    fn announce(&self, address: &mut Vec<u8>) {
        address.extend(self.0.load(Relaxed).to_le_bytes());
    }

    fn resolve(&self, address: &[u8]) -> Result<Destination, String> {
        let host = address.try_into().map_err(|_| "no simulated address")?;
        Ok(to(u32::from_le_bytes(host) as usize))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub struct Callers(pub Calls);

impl Listener for Callers {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<(usize, Destination)> {
        let (from, datagram) = self.0.lock().expect("no panic").pop_front()?;
        buffer[..datagram.len()].copy_from_slice(&datagram);
        Some((datagram.len(), to(from)))
    }
}

pub fn to(host: usize) -> Destination {
    Destination::Sim(sim::Destination(host))
}
