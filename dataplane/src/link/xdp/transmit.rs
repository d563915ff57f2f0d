//! Sending: in frames where the next hop is known, and otherwise through the socket.

use std::sync::Arc;

use super::next_hops::NextHops;
use super::{Queue, Shared};
use crate::base::{Counter, Counters, PacketId, Pool};
use crate::link::Transmit;
use crate::link::udp::{self, Destination};

/// Without zero copy each frame costs the kernel a buffer of its own, where the socket takes one for a
/// whole burst. So a burst of this many bytes to one destination goes there.
const BULK: usize = 8 << 10;
/// The sends that then follow it through the socket, so as not to overtake it.
const AFTER_BULK: u32 = 32;
/// Datagrams that wait for a flush at most.
const BURST: usize = 64;

pub struct Transmitter {
    socket: udp::Transmitter,
    queue: Arc<Queue>,
    next_hops: NextHops,
    queued: Vec<(Destination, PacketId, usize)>,
    /// How many more sends go through the socket.
    after_bulk: u32,
    /// Whether the kernel has yet to take some frames.
    is_waiting: bool,
    counters: Counters,
}

impl Transmitter {
    pub(super) fn new(
        socket: udp::Transmitter,
        queue: &Arc<Queue>,
        shared: &Arc<Shared>,
        counters: &Counters,
    ) -> Self {
        let (next_hops, queued) = (NextHops::new(shared.clone()), Vec::with_capacity(BURST));
        let (queue, counters) = (queue.clone(), counters.clone());
        Self { socket, queue, next_hops, queued, after_bulk: 0, is_waiting: false, counters }
    }

    /// False if the datagram must go through the socket.
    #[inline]
    fn write(&mut self, to: &Destination, datagram: &[u8]) -> bool {
        let fits = |longest: usize| datagram.len() <= longest.min(self.queue.layout.longest());
        let headers =
            self.next_hops.headers(to).filter(|it| self.after_bulk == 0 && fits(it.longest));
        let is_written = headers.is_some_and(|headers| self.queue.write(headers, datagram));
        self.counters.add(Counter::XdpFramesSent, is_written.into());
        self.is_waiting |= is_written;
        is_written
    }

    #[inline]
    fn kick(&mut self) {
        if self.is_waiting {
            self.is_waiting =
                self.queue.kick().inspect_err(|_| self.counters.bump(Counter::LinkSendErrors))
                    == Ok(true);
        }
    }

    fn hand_over(&mut self, pool: &mut Pool) {
        let Some(&(first, ..)) = self.queued.first() else { return };
        let run = self.queued.iter().take_while(|it| it.0 == first);
        if !self.queue.layout.is_zero_copy && run.map(|it| it.2).sum::<usize>() >= BULK {
            self.after_bulk = AFTER_BULK;
        }
        for index in 0..self.queued.len() {
            let (to, packet, len) = self.queued[index];
            if !self.write(&to, &pool.bytes(packet)[..len]) {
                self.socket.queue(&to, packet, len, pool);
            }
            pool.release(packet);
        }
        self.queued.clear();
        self.after_bulk = self.after_bulk.saturating_sub(1);
        self.kick();
    }
}

impl Transmit for Transmitter {
    type Destination = Destination;

    #[inline(never)]
    fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        if !self.queued.is_empty() {
            self.queue(to, packet, len, pool);
            self.flush(pool);
        } else if self.write(to, &pool.bytes(packet)[..len]) {
            self.kick();
        } else {
            self.after_bulk = self.after_bulk.saturating_sub(1);
            self.socket.send(to, packet, len, pool);
        }
    }

    #[inline(never)]
    fn queue(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        if self.queued.len() == BURST {
            self.hand_over(pool);
        }
        pool.retain(packet);
        self.queued.push((*to, packet, len));
    }

    #[inline(never)]
    fn flush(&mut self, pool: &mut Pool) {
        self.hand_over(pool);
        self.socket.flush(pool);
    }

    #[inline(never)]
    fn reap(&mut self, pool: &mut Pool) -> bool {
        if !self.queued.is_empty() {
            self.hand_over(pool);
        }
        self.kick();
        self.socket.reap(pool) || self.is_waiting
    }

    fn backlog(&self) -> usize {
        self.queued.len() + self.socket.backlog()
    }
}
