//! Sending: `sendto` for a lone packet, and `sendmmsg` of segmented runs for a burst.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;

use super::connected::ConnectedSocket;
use super::sys::{self, MAX_PACKETS};
use crate::base::{Counter, Counters, PacketId, Pool};
use crate::link::Transmit;

/// The most segments that every kernel with the offload takes in one send.
const MAX_SEGMENTS: usize = 64;
/// The largest UDP payload over IPv4.
const MAX_RUN_BYTES: usize = 65_507;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination(SocketAddr);

impl Destination {
    pub fn new(address: SocketAddr) -> Self {
        Self(address)
    }
}

/// Packets in a row to one destination, all of one length but for the last, which may be shorter.
#[derive(Clone, Copy)]
struct Run {
    to: Destination,
    segment: usize,
    packets: usize,
    bytes: usize,
}

impl Run {
    #[inline]
    fn takes(&self, to: &Destination, len: usize) -> bool {
        (1..=self.segment).contains(&len)
            && self.bytes == self.packets * self.segment
            && self.packets < MAX_SEGMENTS
            && self.bytes + len <= MAX_RUN_BYTES
            && self.to == *to
    }
}

pub struct Transmitter {
    socket: Arc<Socket>,
    connected: Option<ConnectedSocket>,
    /// Retained until the kernel has copied them. Those that outlast a flush are the backlog.
    packets: Vec<(PacketId, usize)>,
    runs: Vec<Run>,
    segmenting: bool,
    counters: Counters,
}

impl Transmitter {
    pub(super) fn new(
        socket: Arc<Socket>,
        connected: Option<ConnectedSocket>,
        offload: bool,
        counters: Counters,
    ) -> Self {
        // A kernel without the option would ignore the control message and send one long datagram.
        let segmenting =
            offload && sys::set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        let (packets, runs) = (Vec::with_capacity(MAX_PACKETS), Vec::with_capacity(MAX_PACKETS));
        Self { socket, connected, packets, runs, segmenting, counters }
    }

    #[cold]
    fn send_behind_backlog(
        &mut self,
        to: &Destination,
        packet: PacketId,
        len: usize,
        pool: &mut Pool,
    ) {
        self.queue(to, packet, len, pool);
        self.flush(pool);
    }

    fn send_queued(&mut self, pool: &mut Pool) {
        while let Some(&first) = self.runs.first() {
            let settled = match self.packets[..] {
                [(packet, len)] => (self.send_alone(&first.to, &pool.bytes(packet)[..len])
                    != Outcome::NoRoom)
                    .into(),
                _ => self.send_runs(pool),
            };
            if settled == 0 {
                return self.counters.bump(Counter::LinkBacklogs);
            }
            let packets: usize = self.runs.drain(..settled).map(|run| run.packets).sum();
            self.packets.drain(..packets).for_each(|(packet, _)| pool.release(packet));
        }
    }

    /// Returns how many runs were sent or lost.
    fn send_runs(&mut self, pool: &Pool) -> usize {
        let mut rest = &self.packets[..];
        let runs = self.runs.iter().map(|run| {
            let packets = rest.split_off(..run.packets).unwrap_or_default();
            (run.to.0, packets.iter().map(|&(packet, len)| &pool.bytes(packet)[..len]))
        });
        // One socket for all that goes to a destination, or its packets could overtake each other.
        let to = self.runs[0].to;
        let connected = self
            .connected
            .as_ref()
            .and_then(|socket| socket.to(&to.0))
            .filter(|_| self.runs.iter().all(|run| run.to == to));
        match sys::send_runs(connected.unwrap_or(&self.socket), runs) {
            Ok(sent) => sent,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(error) => {
                self.send_first_run_unsegmented(Errno::from_io_error(&error), pool);
                1
            }
        }
    }

    /// Sends a refused run packet by packet, which tells a bad packet from a bad offload.
    #[cold]
    fn send_first_run_unsegmented(&mut self, refusal: Option<Errno>, pool: &Pool) {
        self.connected.iter_mut().for_each(ConnectedSocket::forget_peer);
        let run = self.runs[0];
        if run.packets == 1 {
            return self.counters.bump(Counter::LinkSendErrors);
        }
        let mut all_sent = true;
        for index in 0..run.packets {
            let (packet, len) = self.packets[index];
            let outcome = self.send_alone(&run.to, &pool.bytes(packet)[..len]);
            if outcome == Outcome::NoRoom {
                self.counters.bump(Counter::LinkSendErrors);
            }
            all_sent &= outcome == Outcome::Sent;
        }
        if all_sent && matches!(refusal, Some(Errno::IO | Errno::INVAL)) {
            self.segmenting = false;
        }
    }

    #[inline(always)]
    fn send_alone(&mut self, to: &Destination, datagram: &[u8]) -> Outcome {
        let sent = self.connected.as_mut().and_then(|socket| socket.send(&to.0, datagram));
        match sent.unwrap_or_else(|| self.send_unconnected(to, datagram)) {
            Ok(_) => Outcome::Sent,
            Err(Errno::AGAIN) => Outcome::NoRoom,
            Err(_) => {
                self.connected.iter_mut().for_each(ConnectedSocket::forget_peer);
                self.counters.bump(Counter::LinkSendErrors);
                Outcome::Lost
            }
        }
    }

    #[inline(never)]
    fn send_unconnected(&mut self, to: &Destination, datagram: &[u8]) -> Result<usize, Errno> {
        let sent = rustix::net::sendto(&self.socket, datagram, SendFlags::empty(), &to.0)?;
        self.connected.iter_mut().for_each(|socket| socket.count(&to.0));
        Ok(sent)
    }
}

impl Transmit for Transmitter {
    type Destination = Destination;

    #[inline(never)]
    fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        if !self.runs.is_empty()
            || self.send_alone(to, &pool.bytes(packet)[..len]) == Outcome::NoRoom
        {
            self.send_behind_backlog(to, packet, len, pool);
        }
    }

    #[inline(never)]
    fn queue(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        if self.packets.len() == MAX_PACKETS {
            self.send_queued(pool);
            if self.packets.len() == MAX_PACKETS {
                return self.counters.bump(Counter::LinkSendErrors);
            }
        }
        pool.retain(packet);
        self.packets.push((packet, len));
        match self.runs.last_mut() {
            Some(run) if self.segmenting && run.takes(to, len) => {
                run.packets += 1;
                run.bytes += len;
            }
            _ => self.runs.push(Run { to: *to, segment: len, packets: 1, bytes: len }),
        }
    }

    #[inline]
    fn flush(&mut self, pool: &mut Pool) {
        if !self.runs.is_empty() {
            self.send_queued(pool);
        }
    }

    #[inline]
    fn reap(&mut self, pool: &mut Pool) -> bool {
        self.flush(pool);
        !self.runs.is_empty()
    }

    fn backlog(&self) -> usize {
        self.packets.len()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Sent,
    Lost,
    NoRoom,
}
