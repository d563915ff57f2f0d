//! The receiving halves of the ports, and which of them are polled.
//!
//! An empty poll of a socket costs several times a shared-memory message. So a port is polled only
//! while it has peers, and a socket that shares a worker with rings only while it has traffic.
//! Otherwise the control thread watches it.

use crate::base::{MILLISECOND, Nanos, Request};
use crate::link::{Capabilities, Receiver};
use crate::messaging::{Handler, Messenger};

const SILENCE_TO_COOL: Nanos = 20 * MILLISECOND;

struct Inbound {
    receiver: Receiver,
    link: Capabilities,
    peers: usize,
    used_at: Nanos,
    /// Whether the control thread will ring for it.
    is_watched: bool,
}

impl Inbound {
    fn is_a_burden(&self, has_rings: bool) -> bool {
        self.peers == 0 || has_rings && self.link.polls_by_system_call
    }
}

pub struct Ports {
    all: Box<[Inbound]>,
    /// A bit for each port that every poll reads.
    hot: u16,
}

impl Ports {
    pub fn new(receivers: Vec<(Receiver, Capabilities)>) -> Self {
        let inbound =
            |(receiver, link)| Inbound { receiver, link, peers: 0, used_at: 0, is_watched: false };
        Self { all: receivers.into_iter().map(inbound).collect(), hot: 0 }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    pub fn any_hot(&self) -> bool {
        self.hot != 0
    }

    /// Counts a peer more, or one fewer, on each port whose bit is set.
    pub fn count_peer(&mut self, ports: u16, change: isize) {
        for index in bits(ports) {
            self.all[index].peers = self.all[index].peers.saturating_add_signed(change);
        }
    }

    pub fn on_readable(&mut self, index: usize, now: Nanos) {
        (self.all[index].is_watched, self.all[index].used_at) = (false, now);
        self.hot |= 1 << index;
    }

    /// For a rescue, which has no other way to know what has arrived.
    pub fn warm_all_with_peers(&mut self) {
        for (index, port) in self.all.iter().enumerate() {
            self.hot |= u16::from(port.peers > 0) << index;
        }
    }

    /// Receives a batch from each hot port, and takes its send completions.
    #[inline(always)]
    pub fn poll(&mut self, messenger: &mut Messenger, handler: &mut Handler) -> usize {
        self.hot |= messenger.network.used_ports;
        let mut received = 0;
        for index in bits(self.hot) {
            received += self.poll_one(index, messenger, handler);
        }
        received
    }

    #[inline(always)]
    fn poll_one(
        &mut self,
        index: usize,
        messenger: &mut Messenger,
        handler: &mut Handler,
    ) -> usize {
        let received =
            self.all[index].receiver.receive(|datagram| messenger.on_datagram(datagram, handler));
        if messenger.network.reap(index) || received > 0 {
            messenger.network.used_ports |= 1 << index;
        }
        received
    }

    /// Leaves the ports that are not worth polling to the control thread.
    pub fn cool_silent(
        &mut self,
        messenger: &mut Messenger,
        has_rings: bool,
        handler: &mut Handler,
    ) {
        let now = messenger.network.now;
        self.hot |= messenger.network.used_ports;
        bits(std::mem::take(&mut messenger.network.used_ports))
            .for_each(|index| self.all[index].used_at = now);
        for (index, port) in self.all.iter().enumerate() {
            self.hot |= u16::from(!port.is_a_burden(has_rings)) << index;
        }
        for index in bits(self.hot) {
            let port = &self.all[index];
            if port.is_a_burden(has_rings) && now >= port.used_at + SILENCE_TO_COOL {
                self.watch(index, messenger);
                // What came just before it was armed will not make its descriptor readable.
                if self.poll_one(index, messenger, handler) == 0 {
                    self.hot &= !(1 << index);
                }
            }
        }
    }

    /// Has the control thread ring for every hot port, for a worker that is about to sleep. The
    /// caller polls once more afterwards.
    pub fn watch_hot(&mut self, messenger: &mut Messenger) {
        bits(self.hot).for_each(|index| self.watch(index, messenger));
    }

    /// Makes the descriptors readable when something arrives, for a rescuer that watches them itself.
    pub fn arm_hot(&mut self) {
        bits(self.hot).for_each(|index| self.all[index].receiver.arm());
    }

    fn watch(&mut self, index: usize, messenger: &mut Messenger) {
        let port = &mut self.all[index];
        port.receiver.arm();
        if !std::mem::replace(&mut port.is_watched, true) {
            messenger.control.request(Request::Watch { port: index });
        }
    }
}

#[inline(always)]
fn bits(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}
