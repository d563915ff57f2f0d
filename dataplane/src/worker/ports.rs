//! The receiving halves of the ports, and which of them are polled.
//!
//! An empty poll of a socket costs several times a shared-memory message. So a port is polled only
//! while it has peers, and a socket that shares a worker with rings only while it has traffic.
//! Otherwise the control thread watches it.

use super::datagrams::on_datagram;
use super::dispatch::Handler;
use super::{Core, Sender};
use crate::base::{MILLISECOND, Nanos, Request};
use crate::link::{Capabilities, Receiver};
use crate::protocol::Message;

const SILENCE_TO_COOL: Nanos = 20 * MILLISECOND;

struct Inbound {
    receiver: Receiver,
    polls_by_system_call: bool,
    has_timestamps: bool,
    peers: usize,
    /// Whether it has received, or had a backlog, since the last upkeep.
    is_used: bool,
    used_at: Nanos,
    /// Whether the control thread will ring for it.
    is_watched: bool,
}

impl Inbound {
    fn is_costly_to_poll(&self, has_rings: bool) -> bool {
        self.peers == 0 || has_rings && self.polls_by_system_call
    }
}

/// The worker's network says which of them are hot.
pub struct Ports {
    all: Box<[Inbound]>,
    /// The hot ports that take the short way: the first alone, unless that has timestamps.
    short_way: u16,
}

impl Ports {
    pub fn new(receivers: Vec<(Receiver, Capabilities)>) -> Self {
        let inbound =
            |(receiver, Capabilities { polls_by_system_call, has_timestamps, .. })| Inbound {
                has_timestamps,
                receiver,
                polls_by_system_call,
                peers: 0,
                is_used: false,
                used_at: 0,
                is_watched: false,
            };
        let all: Box<[_]> = receivers.into_iter().map(inbound).collect();
        Self { short_way: all.first().map_or(0, |first| u16::from(!first.has_timestamps)), all }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Counts a peer more, or one fewer, on each port whose bit is set.
    pub fn count_peer(&mut self, ports: u16, change: isize) {
        for index in bits(ports) {
            self.all[index].peers = self.all[index].peers.saturating_add_signed(change);
        }
    }

    pub fn on_readable(&mut self, index: usize, core: &mut Core) {
        self.all[index].is_watched = false;
        core.cx.io.network.use_port(index);
    }

    /// For a rescue, which has no other way to know what has arrived.
    pub fn warm_all_with_peers(&mut self, core: &mut Core) {
        for (index, port) in self.all.iter().enumerate() {
            core.cx.io.network.hot_ports |= u16::from(port.peers > 0) << index;
        }
    }

    /// Receives a batch from each hot port.
    #[inline(always)]
    pub fn poll(
        &mut self,
        core: &mut Core,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> usize {
        match core.cx.io.network.hot_ports {
            0 => 0,
            // The first port is the fastest, and mostly the only one in use.
            hot if hot == self.short_way => self.poll_one(0, core, handler),
            _ => self.poll_several(core, handler),
        }
    }

    /// Out of line, since a loop would cost a worker with one port a twentieth more for each message.
    #[inline(never)]
    fn poll_several(
        &mut self,
        core: &mut Core,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> usize {
        bits(core.cx.io.network.hot_ports).map(|index| self.poll_any(index, core, handler)).sum()
    }

    #[inline(always)]
    fn poll_any(
        &mut self,
        index: usize,
        core: &mut Core,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> usize {
        match self.all[index].has_timestamps {
            true => self.poll_stamped(index, core, handler),
            false => self.poll_one(index, core, handler),
        }
    }

    #[inline(never)]
    fn poll_stamped(&mut self, index: usize, core: &mut Core, mut handler: &mut Handler) -> usize {
        let port = &mut self.all[index];
        let received = port.receiver.receive_stamped(&mut |datagram, stamp| {
            core.cx.io.network.arrived = stamp;
            on_datagram(core, datagram, &mut handler);
        });
        core.cx.io.network.arrived = None;
        port.is_used |= received > 0 || core.cx.io.network.reap(index);
        received
    }

    #[inline(always)]
    fn poll_one(
        &mut self,
        index: usize,
        core: &mut Core,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> usize {
        let port = &mut self.all[index];
        let received = port.receiver.receive(
            #[inline(always)]
            |datagram| on_datagram(core, datagram, handler),
        );
        // Send completions wait for a poll that has nothing else to do, or for a send that needs them.
        if received > 0 || core.cx.io.network.reap(index) {
            port.is_used = true;
        }
        received
    }

    /// Leaves the ports that are not worth polling to the control thread.
    pub fn cool_silent(&mut self, core: &mut Core, has_rings: bool, mut handler: &mut Handler) {
        let (now, used) = (core.cx.io.now, std::mem::take(&mut core.cx.io.network.used_ports));
        for index in 0..self.all.len() {
            let (port, network) = (&mut self.all[index], &mut core.cx.io.network);
            if std::mem::take(&mut port.is_used) || used >> index & 1 != 0 {
                port.used_at = now;
                network.reap(index);
            }
            if !port.is_costly_to_poll(has_rings) {
                network.hot_ports |= 1 << index;
            } else if network.hot_ports >> index & 1 != 0 && now >= port.used_at + SILENCE_TO_COOL {
                self.watch(index, core);
                // What came just before it was armed will not make its descriptor readable.
                if self.poll_any(index, core, &mut handler) == 0 {
                    core.cx.io.network.hot_ports &= !(1 << index);
                }
            }
        }
    }

    /// Has the control thread ring for every hot port, for a worker that is about to sleep. The
    /// caller polls once more afterwards.
    pub fn watch_hot(&mut self, core: &mut Core) {
        bits(core.cx.io.network.hot_ports).for_each(|index| self.watch(index, core));
    }

    /// Makes the descriptors readable when something arrives, for a rescuer that watches them itself.
    pub fn arm_hot(&mut self, core: &Core) {
        bits(core.cx.io.network.hot_ports).for_each(|index| self.all[index].receiver.arm());
    }

    fn watch(&mut self, index: usize, core: &mut Core) {
        let port = &mut self.all[index];
        port.receiver.arm();
        if !std::mem::replace(&mut port.is_watched, true) {
            core.cx.io.control.request(Request::Watch { port: index });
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
