//! Receiving, in whichever of two ways suits the traffic.
//!
//! A plain `recv` is the cheapest call for an empty socket or a lone datagram: a control message
//! adds 4% to a one-way trip over loopback, and the second attempt of `recvmmsg` 8% more. A stream
//! wants both, since receive offload reports its segment size in a control message.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::Socket;

use super::sys::{self, ReceiveBuffers};
use super::{Options, errors};
use crate::base::{Counter, Counters};
use crate::link::{DeliverStamped, Receive};

/// Polls in a row that must each find a datagram for batches to start.
const BUSY_POLLS: u32 = 4;
/// Datagrams in a row that must each come alone for batches to end.
const LONE_ARRIVALS: u32 = 64;

pub struct Receiver {
    socket: Arc<Socket>,
    buffers: ReceiveBuffers,
    batching: bool,
    /// How long the traffic has looked like the kind that the other way suits.
    streak: u32,
    offload: bool,
    /// They come in control messages, so it always batches.
    has_timestamps: bool,
    drops: DropWatch,
}

impl Receiver {
    pub(super) fn new(
        socket: Arc<Socket>,
        options: &Options,
        capacity: usize,
        counters: Counters,
    ) -> io::Result<Self> {
        // The first request can make the kernel patch its own code, so it is made here.
        let offload = options.offload && set_merging(&socket, true) && set_merging(&socket, false);
        let mut this = Self {
            buffers: ReceiveBuffers::new(options.memory).map_err(io::Error::other)?,
            socket,
            batching: false,
            streak: 0,
            offload,
            has_timestamps: options.timestamps,
            drops: DropWatch { counters, counted: 0, interval: capacity / 2, received: 0 },
        };
        // The kernel asks any one socket of a shared port whether to merge, so idle ones must agree.
        if this.socket.reuse_port()? || this.has_timestamps {
            this.start_batching();
        }
        Ok(this)
    }

    /// Takes what has arrived, and returns how many datagrams that is.
    #[inline(never)]
    fn fetch(&mut self) -> usize {
        if self.batching {
            let count = self.buffers.receive_many(&self.socket);
            self.after_batch(count);
            return count;
        }
        if !self.buffers.receive_one(&self.socket) {
            self.streak = 0;
            return 0;
        }
        self.streak += 1;
        if self.streak == BUSY_POLLS {
            self.start_batching();
        }
        1
    }

    fn after_batch(&mut self, count: usize) {
        match count {
            0 if self.streak >= LONE_ARRIVALS => self.stop_batching(),
            0 => {}
            1 => self.streak = self.streak.saturating_add(1),
            _ => self.streak = 0,
        }
        self.drops.received += count;
        if self.drops.received > self.drops.interval {
            self.drops.count(&self.socket);
        }
    }

    #[cold]
    fn start_batching(&mut self) {
        self.batching = true;
        self.streak = 0;
        if self.offload {
            set_merging(&self.socket, true);
        }
    }

    #[cold]
    fn stop_batching(&mut self) {
        self.batching = self.has_timestamps;
        self.streak = 0;
        if self.offload && !self.batching {
            set_merging(&self.socket, false);
            // What came since the last poll may be merged, and only a batch can take it apart.
            let peeked = rustix::net::recv(&self.socket, &mut [0u8; 0], RecvFlags::PEEK);
            if peeked != Err(Errno::AGAIN) {
                errors::mute_if_any(&self.socket);
                self.start_batching();
            }
        }
    }
}

impl Receive for Receiver {
    #[inline(always)]
    fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let count = self.fetch();
        for index in 0..count {
            deliver(self.buffers.datagram(index));
        }
        count
    }

    fn receive_stamped(&mut self, deliver: &mut DeliverStamped) -> usize {
        self.buffers.stamps.fill(None);
        let count = self.fetch();
        for index in 0..count {
            let stamp = self.buffers.stamp(index);
            deliver(self.buffers.datagram(index), stamp);
        }
        count
    }

    /// The socket is readable whenever a datagram waits, so only the drops are counted.
    fn arm(&mut self) {
        self.drops.count(&self.socket);
    }
}

fn set_merging(socket: &Socket, on: bool) -> bool {
    sys::set_option(socket, libc::SOL_UDP, libc::UDP_GRO, on.into()).is_ok()
}

/// Counts the kernel's drops. A drop means a full buffer, so a look after every half buffer of
/// datagrams finds each one soon.
struct DropWatch {
    counters: Counters,
    counted: u32,
    interval: usize,
    received: usize,
}

impl DropWatch {
    #[cold]
    fn count(&mut self, socket: &Socket) {
        self.received = 0;
        if let Ok(total) = sys::drops(socket) {
            self.counters.add(Counter::UdpKernelDrops, total.wrapping_sub(self.counted).into());
            self.counted = total;
        }
    }
}
