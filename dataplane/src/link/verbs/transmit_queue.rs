//! One sending queue pair: its slots, the buffers that it holds, and its backlog.
//!
//! Few sends are signalled. The completion of one frees the slots and buffers of all before it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::error::CallError;
use super::recovery::{AdapterState, Health, QueuePairRecovery, Repair};
use super::sys::{Outgoing, Refused, SendQueue, Target};
use crate::base::{Counter, Counters, PacketId, Pool};

/// A send is signalled when this many sends, or this many buffers, have gone without a signal.
const SENDS_PER_SIGNAL: u64 = 64;
const BUFFERS_PER_SIGNAL: usize = 16;

struct Waiting {
    target: Target,
    packet: PacketId,
    len: usize,
}

pub struct TransmitQueue {
    queue: SendQueue,
    slots: Slots,
    /// Packets that wait for a slot. Each is retained.
    waiting: VecDeque<Waiting>,
    mtu: usize,
    pub recovery: QueuePairRecovery,
    counters: Counters,
}

impl TransmitQueue {
    pub fn new(
        queue: SendQueue,
        adapter: &Arc<AdapterState>,
        mtu: usize,
        backlog: usize,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let recovery = QueuePairRecovery::start(queue.pair(), adapter, counters.clone())?;
        let (slots, waiting) = (Slots::new(queue.pair().sends()), VecDeque::with_capacity(backlog));
        Ok(Self { queue, slots, waiting, mtu, recovery, counters })
    }

    pub fn is_direct(&self) -> bool {
        self.queue.is_direct()
    }

    /// No slot is to be had without a signal behind a backlog or staged sends, so this overtakes none.
    #[inline(always)]
    pub fn send(&mut self, target: &Target, packet: PacketId, len: usize, pool: &mut Pool) {
        let take_slot = || self.slots.take_unsignalled();
        if !self.queue.try_post_short(target, || pool.bytes(packet), len, take_slot) {
            self.send_other(target, packet, len, pool);
        }
    }

    #[inline(never)]
    fn send_other(&mut self, target: &Target, packet: PacketId, len: usize, pool: &mut Pool) {
        if self.is_direct() || len > self.queue.inline_limit() || !self.slots.take_unsignalled() {
            self.send_tracked(target, packet, len, pool);
        } else if let Err(refused) = self.queue.post_inline(target, &pool.bytes(packet)[..len]) {
            self.refused(refused, pool);
        }
    }

    #[inline(never)]
    fn send_tracked(&mut self, target: &Target, packet: PacketId, len: usize, pool: &mut Pool) {
        if self.slots.free() == 0 || len > self.mtu {
            self.queue(target, packet, len, pool);
            return self.flush(pool);
        }
        let signal = self.take_slot((len > self.queue.inline_limit()).then_some(packet), pool);
        let posted = self.queue.post(Outgoing { target, packet: pool.bytes(packet), len, signal });
        self.after_post(posted, pool);
        if signal.is_some() {
            self.reclaim(pool);
        }
    }

    #[inline(never)]
    pub fn queue(&mut self, target: &Target, packet: PacketId, len: usize, pool: &mut Pool) {
        // A device may report success for a datagram that is too long, and send nothing.
        if len > self.mtu || self.waiting.len() == self.waiting.capacity() {
            self.counters.bump(Counter::LinkSendErrors);
        } else if self.slots.free() > 0 {
            self.stage(target, packet, len, pool);
        } else {
            pool.retain(packet);
            self.waiting.push_back(Waiting { target: target.clone(), packet, len });
        }
    }

    pub fn flush(&mut self, pool: &mut Pool) {
        if self.queue.staged() > 0 || !self.waiting.is_empty() {
            self.reclaim(pool);
            if !self.waiting.is_empty() {
                self.counters.bump(Counter::LinkBacklogs);
            }
        }
    }

    /// The packets that wait for a slot, or for a completion that is on its way.
    pub fn backlog(&self) -> usize {
        self.waiting.len() + self.slots.signalled_buffers()
    }

    #[inline]
    fn take_slot(&mut self, buffer: Option<PacketId>, pool: &mut Pool) -> Option<u64> {
        self.slots.take(buffer.inspect(|&buffer| pool.retain(buffer)))
    }

    #[inline]
    fn stage(&mut self, target: &Target, packet: PacketId, len: usize, pool: &mut Pool) {
        let is_copied = self.is_direct() && len <= self.queue.inline_limit();
        let signal = self.take_slot((!is_copied).then_some(packet), pool);
        self.queue.stage(Outgoing { target, packet: pool.bytes(packet), len, signal });
        // The device starts on a long burst while the rest is being built.
        if self.queue.staged() == SendQueue::CHAIN {
            self.ring(pool);
        }
    }

    fn ring(&mut self, pool: &mut Pool) {
        let posted = self.queue.ring();
        self.after_post(posted, pool);
    }

    #[inline]
    fn after_post(&mut self, posted: Result<(), Refused>, pool: &mut Pool) {
        match posted {
            Ok(()) => self.slots.allow_unsignalled(),
            Err(refused) => self.refused(refused, pool),
        }
    }

    /// Leaves no backlog, or no slot free.
    #[inline(never)]
    fn post_waiting(&mut self, pool: &mut Pool) {
        while self.slots.free() > 0 || self.queue.staged() > 0 {
            match self.waiting.pop_front_if(|_| self.slots.free() > 0) {
                Some(Waiting { target, packet, len }) => {
                    self.stage(&target, packet, len, pool);
                    pool.release(packet);
                }
                None if self.queue.staged() > 0 => self.ring(pool),
                None => break,
            }
        }
    }

    /// Sends what is staged, takes completions, and gives the slots that they free to the backlog.
    pub fn reclaim(&mut self, pool: &mut Pool) {
        if self.queue.staged() > 0 {
            self.ring(pool);
        }
        while let Some(completion) = self.queue.poll() {
            self.slots.complete(completion.id, pool);
            if !completion.succeeded {
                self.counters.bump(Counter::LinkSendErrors);
                self.recovery.report(Health::Suspect);
            }
        }
        if self.recovery.is_due() {
            self.recover(pool);
        }
        if !self.waiting.is_empty() {
            self.post_waiting(pool);
        }
    }

    #[cold]
    fn refused(&mut self, Refused(packets): Refused, pool: &mut Pool) {
        self.counters.add(Counter::LinkSendErrors, packets as u64);
        self.recovery.report(Health::Bad);
        self.recover(pool);
    }

    #[cold]
    fn recover(&mut self, pool: &mut Pool) {
        match self.recovery.repair(self.queue.pair_mut()) {
            Repair::NotNeeded => {}
            Repair::Done => {
                self.queue.restart();
                self.slots.reset(self.slots.depth, pool);
            }
            Repair::Failed => {
                self.slots.reset(0, pool);
                self.counters.add(Counter::LinkSendErrors, self.waiting.len() as u64);
                self.waiting.drain(..).for_each(|waiting| pool.release(waiting.packet));
            }
        }
    }
}

/// Sends are numbered from one, and a signal is its send's number.
struct Slots {
    depth: u64,
    /// The numbers of the last send, the last signalled one and the last that has completed.
    posted: u64,
    signalled: u64,
    completed: u64,
    /// The last send that there is a slot for, and the last that may go without a signal too.
    limit: u64,
    unsignalled_limit: u64,
    /// Buffers that the device may still read, by send.
    held: VecDeque<(u64, PacketId)>,
    unsignalled_buffers: usize,
}

impl Slots {
    fn new(depth: usize) -> Self {
        Self {
            depth: depth as u64,
            posted: 0,
            signalled: 0,
            completed: 0,
            limit: depth as u64,
            unsignalled_limit: 0,
            held: VecDeque::with_capacity(depth),
            unsignalled_buffers: 0,
        }
    }

    fn free(&self) -> usize {
        (self.limit - self.posted) as usize
    }

    fn signalled_buffers(&self) -> usize {
        self.held.len() - self.unsignalled_buffers
    }

    /// At least twice a queue, so that one half is in use while the other completes.
    fn next_signal(&self) -> u64 {
        self.signalled + SENDS_PER_SIGNAL.min(self.depth / 2)
    }

    /// Takes a slot for a send that needs no buffer, unless there is none or a signal is due.
    #[inline]
    fn take_unsignalled(&mut self) -> bool {
        let is_free = self.posted < self.unsignalled_limit;
        if is_free {
            self.posted += 1;
        }
        is_free
    }

    /// Takes a free slot, and over the hold on `buffer`. Returns the send's signal, if it gets one.
    #[inline]
    fn take(&mut self, buffer: Option<PacketId>) -> Option<u64> {
        self.posted += 1;
        if let Some(buffer) = buffer {
            self.held.push_back((self.posted, buffer));
            self.unsignalled_buffers += 1;
        }
        let is_due =
            self.posted == self.next_signal() || self.unsignalled_buffers == BUFFERS_PER_SIGNAL;
        if is_due {
            (self.signalled, self.unsignalled_buffers) = (self.posted, 0);
        }
        self.unsignalled_limit = 0;
        is_due.then_some(self.posted)
    }

    /// For when the sends that went through `take` have been posted.
    #[inline]
    fn allow_unsignalled(&mut self) {
        self.unsignalled_limit = self.limit.min(self.next_signal() - 1);
    }

    /// A send from before a reset, or one without a signal, frees nothing.
    fn complete(&mut self, signal: u64, pool: &mut Pool) {
        if signal > self.completed {
            (self.completed, self.limit) = (signal, signal + self.depth);
            while let Some((_, buffer)) = self.held.pop_front_if(|(send, _)| *send <= signal) {
                pool.release(buffer);
            }
        }
    }

    /// Gives up on every send in flight, and leaves `free` slots.
    fn reset(&mut self, free: u64, pool: &mut Pool) {
        self.held.drain(..).for_each(|(_, buffer)| pool.release(buffer));
        (self.signalled, self.completed) = (self.posted, self.posted);
        (self.limit, self.unsignalled_limit, self.unsignalled_buffers) = (self.posted + free, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::MemoryOptions;

    #[test]
    fn one_buffer_in_sixteen_is_signalled_and_frees_those_before_it() {
        let mut pool = Pool::new(64, MemoryOptions::default()).unwrap();
        let mut slots = Slots::new(256);
        let signals: Vec<_> = (0..66)
            .filter_map(|n| slots.take(if n % 2 == 1 { pool.take() } else { None }))
            .collect();
        assert_eq!((&signals[..], slots.free(), pool.available()), (&[32, 64][..], 190, 31));
        slots.complete(32, &mut pool);
        assert_eq!((slots.free(), pool.available(), slots.signalled_buffers()), (222, 47, 16));
        slots.complete(64, &mut pool);
        assert_eq!((slots.free(), pool.available(), slots.signalled_buffers()), (254, 63, 0));
    }

    #[test]
    fn inline_sends_fill_the_queue_exactly_with_a_signal_on_its_way() {
        for (depth, expected) in [(40, &[20, 40][..]), (200, &[64, 128, 192])] {
            let (mut slots, mut signals) = (Slots::new(depth), Vec::new());
            for _ in 0..depth {
                if !slots.take_unsignalled() {
                    signals.extend(slots.take(None));
                    slots.allow_unsignalled();
                }
            }
            assert_eq!(
                (&signals[..], slots.free(), slots.take_unsignalled()),
                (expected, 0, false)
            );
        }
    }

    #[test]
    fn a_completion_from_before_a_restart_frees_nothing() {
        let mut pool = Pool::new(64, MemoryOptions::default()).unwrap();
        let mut slots = Slots::new(32);
        let stale = (0..16).find_map(|_| slots.take(pool.take())).unwrap();
        slots.reset(32, &mut pool);
        slots.take(pool.take());
        slots.complete(stale, &mut pool);
        assert_eq!((slots.free(), pool.available()), (31, 63));
    }
}
