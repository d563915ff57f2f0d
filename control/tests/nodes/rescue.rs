//! When the control thread steps in for a worker, and when it rings for a port.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use spinwire_dataplane::base::Nanos;
use spinwire_dataplane::worker::{Request, Rescue, Rescued};

use crate::stand_in::{StandIn, eventually, udp};

/// Plays the program that owns a worker.
#[derive(Clone)]
pub struct Owner(Arc<Mutex<Record>>);

struct Record {
    is_polling: bool,
    answer: Rescued,
    looks: u32,
    rescues: u32,
}

impl Rescue for Owner {
    fn is_parked(&self) -> bool {
        false
    }

    fn ring(&mut self) -> Option<Nanos> {
        let mut record = self.0.lock().unwrap();
        record.looks += 1;
        record.is_polling.then_some(0)
    }

    fn rescue(&mut self) -> Rescued {
        let mut record = self.0.lock().unwrap();
        record.rescues += 1;
        record.answer
    }
}

impl Owner {
    pub fn of(worker: &StandIn) -> Self {
        let record = Record { is_polling: false, answer: Rescued::Idle, looks: 0, rescues: 0 };
        let owner = Self(Arc::new(Mutex::new(record)));
        worker.link.set_rescue(Box::new(owner.clone()));
        owner
    }

    pub fn poll(&self, is_polling: bool) {
        self.0.lock().unwrap().is_polling = is_polling;
    }

    pub fn answer(&self, answer: Rescued) {
        self.0.lock().unwrap().answer = answer;
    }

    /// Waits for some more looks, and returns the rescues so far.
    fn after_looks(&self, looks: u32) -> u32 {
        let enough = self.0.lock().unwrap().looks + looks;
        eventually(|| {
            Some(self.0.lock().unwrap()).filter(|it| it.looks >= enough).map(|it| it.rescues)
        })
    }
}

#[test]
fn a_worker_is_rescued_only_while_it_is_not_polled_and_never_after_its_link_is_dropped() {
    let worker = StandIn::start(udp());
    let (owner, node) = (Owner::of(&worker), worker.node().clone());
    assert!(owner.after_looks(3) >= 2);
    owner.answer(Rescued::Busy(Duration::MAX));
    owner.after_looks(2);
    owner.poll(true);
    assert_eq!(owner.after_looks(1), owner.after_looks(3));
    drop(worker);
    assert_eq!(Arc::strong_count(&owner.0), 1);
    assert!(node.inventory().unwrap().ports.is_empty());
}

#[test]
fn a_watched_port_rings_once_and_an_unattended_one_always() {
    let (mut sender, mut worker) = (StandIn::start(udp()), StandIn::start(udp()));
    let owner = Owner::of(&worker);
    owner.poll(true);
    sender.contact(&worker);
    let ((_, route), _) = (sender.connected_by_network(), worker.connected());
    let doorbell = worker.parts.mailbox.doorbell().clone();
    let rings = || eventually(|| doorbell.answer().port(0).then_some(()));

    owner.after_looks(1);
    worker.parts.control.request(Request::Watch { port: 0 });
    sender.send(&route, b"first");
    rings();
    sender.send(&route, b"second");
    owner.after_looks(3);
    assert!(!doorbell.answer().port(0));
    worker.receive();

    owner.poll(false);
    sender.send(&route, b"third");
    rings();
}
