//! Receiving: from the ring at every poll, and from the socket only while that has traffic.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{RecvFlags, sockopt};

use super::ring::{Ring, Which};
use super::{Queue, Redirected, Shared, frame};
use crate::base::{Counter, Counters, Stamp, TimeSource};
use crate::link::{DeliverStamped, Receive, udp};

/// Frames that one poll reads, and that are given back together.
const BATCH: u32 = 32;
/// Polls in a row that find the socket empty before it is left to be watched: a few milliseconds.
const EMPTY_POLLS: u32 = 8192;
/// Frames after which the ring stops waking a watcher that has not asked again, which costs each some time.
const ARMED_FOR: u32 = 256;

pub struct Receiver {
    ring: Ring,
    position: u32,
    /// Where the next packet is likely to be.
    expected: u64,
    queue: Arc<Queue>,
    shared: Arc<Shared>,
    udp: udp::Receiver,
    empty_polls: u32,
    read: Vec<u64>,
    /// The position at which the ring was last armed, while it is.
    armed_at: Option<u32>,
    dropped: u64,
    counters: Counters,
    socket: OwnedFd,
    claim: Option<Box<dyn Send>>,
}

impl Receiver {
    pub(super) fn new(
        udp: udp::Receiver,
        (queue, Redirected { socket, claim }): (&Arc<Queue>, Redirected),
        shared: &Arc<Shared>,
        counters: &Counters,
    ) -> io::Result<Self> {
        Ok(Self {
            ring: Ring::map(&socket, Which::Receive, queue.layout.receive_ring())?,
            position: 0,
            expected: 0,
            queue: queue.clone(),
            shared: shared.clone(),
            udp,
            empty_polls: 0,
            read: Vec::with_capacity(2 * BATCH as usize),
            armed_at: None,
            dropped: 0,
            counters: counters.clone(),
            socket,
            claim: Some(claim),
        })
    }

    #[inline(never)]
    fn take<const IS_STAMPED: bool>(
        &mut self,
        mut deliver: impl FnMut(&mut [u8], Option<Stamp>),
    ) -> usize {
        let count = self.ring.produced().wrapping_sub(self.position).min(BATCH);
        for _ in 0..count {
            self.queue.fetch_packet(self.expected);
            let address = self.queue.read(&self.ring, self.position, |bytes| {
                // The program has written it over the Ethernet addresses.
                let time = bytes.first_chunk().filter(|_| IS_STAMPED);
                let stamp =
                    time.map(|&it| Stamp::new(TimeSource::Monotonic, u64::from_ne_bytes(it)));
                deliver(frame::datagram(bytes).unwrap_or_default(), stamp)
            });
            self.read.push(address);
            self.expected = self.queue.successor(address);
            self.position = self.position.wrapping_add(1);
        }
        if count != 0 {
            self.ring.consume(self.position);
            self.queue.fetch_page(self.expected);
            self.counters.add(Counter::XdpFramesReceived, count.into());
        } else if self.queue.needs_polling() {
            let _ = rustix::net::recv(&self.socket, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        }
        let has_read_batch = self.read.len() >= BATCH as usize;
        has_read_batch.then(|| self.give_back());
        // The program gets a lone frame without waiting for a system call, but a stream of them hides nothing.
        let polls_socket =
            (count == 0 || has_read_batch) && self.shared.socket_is_busy.load(Relaxed);
        count as usize + if polls_socket { self.take_from_socket(&mut deliver) } else { 0 }
    }

    fn take_from_socket(&mut self, deliver: &mut DeliverStamped) -> usize {
        let count = self.udp.receive_stamped(deliver);
        self.empty_polls = if count == 0 { self.empty_polls + 1 } else { 0 };
        if self.empty_polls == EMPTY_POLLS {
            self.empty_polls = 0;
            self.shared.socket_is_busy.store(false, Relaxed);
            self.shared.ring();
        }
        count
    }

    fn give_back(&mut self) {
        self.queue.refill(&self.read);
        self.read.clear();
        if self.armed_at.take_if(|at| self.position.wrapping_sub(*at) > ARMED_FOR).is_some() {
            let _ = epoll::delete(&self.shared.arrivals, &self.socket);
        }
        // A drop means a full ring, so a look after each half ring of frames finds it soon.
        if self.position % (self.queue.layout.receive_ring() / 2) < 2 * BATCH
            && let Ok(counts) = sockopt::xdp_statistics(&self.socket)
        {
            let dropped = counts.rx_dropped + counts.rx_ring_full.unwrap_or(0);
            self.counters
                .add(Counter::XdpDrops, dropped - std::mem::replace(&mut self.dropped, dropped));
        }
    }
}

impl Receive for Receiver {
    /// Out of line, or the polls of every other link would have fewer registers.
    #[inline(never)]
    fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let is_idle = self.ring.produced() == self.position
            && !self.shared.socket_is_busy.load(Relaxed)
            && !self.queue.needs_polling();
        if is_idle { 0 } else { self.take::<false>(|datagram, _| deliver(datagram)) }
    }

    fn receive_stamped(&mut self, deliver: &mut DeliverStamped) -> usize {
        self.take::<true>(deliver)
    }

    fn arm(&mut self) {
        if self.armed_at.replace(self.position).is_none() {
            let _ = epoll::add(
                &self.shared.arrivals,
                &self.socket,
                EventData::new_u64(0),
                EventFlags::IN,
            );
        }
        // Whoever is woken must find the datagram, whether or not the other thread has seen it.
        self.shared.socket_is_busy.store(true, Relaxed);
        self.empty_polls = 0;
        self.udp.arm();
    }
}

impl Drop for Receiver {
    /// The worker's other ports on the queue need the frames that are left here.
    fn drop(&mut self) {
        drop(self.claim.take());
        // For a frame that the kernel is just redirecting.
        std::thread::sleep(Duration::from_millis(1));
        let left = 0..self.ring.produced().wrapping_sub(self.position);
        self.read.extend(left.map(|index| self.ring.address(self.position.wrapping_add(index))));
        self.queue.refill(&self.read);
    }
}
