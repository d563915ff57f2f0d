//! Sending: `sendto` for a lone packet, and `sendmmsg` of segmented runs for a burst.

use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;

use super::connected::ConnectedSocket;
use super::sys::{self, MAX_PACKETS, MAX_RUNS};
use super::{Destination, errors};
use crate::base::{Counter, Counters, PacketId, Pool};
use crate::link::Transmit;

/// Older kernels take the length of 64 segments in one send, with the IP and UDP headers counted.
const MAX_SEGMENTS: usize = 63;
const LONGEST_HEADERS: usize = 48;
/// The largest UDP payload over IPv4.
const MAX_RUN_BYTES: usize = 65_507;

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
        loop {
            let first = self.runs[0];
            let settled = match self.packets[..] {
                [(packet, len)] => (self.send_alone(&first.to, &pool.bytes(packet)[..len])
                    != Outcome::NoRoom)
                    .into(),
                _ => self.send_runs(pool).unwrap_or_else(|error| self.after_refusal(error, pool)),
            };
            if settled == 0 {
                return self.counters.bump(Counter::LinkBacklogs);
            }
            let packets: usize = self.runs.drain(..settled).map(|run| run.packets).sum();
            self.packets.drain(..packets).for_each(|(packet, _)| pool.release(packet));
            if self.runs.is_empty() {
                return;
            } else if settled < MAX_RUNS {
                errors::mute_if_any(&self.socket);
            }
        }
    }

    /// Returns how many runs were sent.
    #[inline(always)]
    fn send_runs(&mut self, pool: &Pool) -> Result<usize, Errno> {
        // One socket for all that goes to a destination, or its packets could overtake each other.
        let to = self.runs[0].to;
        let is_for_one = self.runs.iter().all(|run| run.to == to) && to.source().is_none();
        let connected =
            self.connected.as_mut().filter(|_| is_for_one).and_then(|it| it.for_burst(&to.address));
        let mut rest = &self.packets[..];
        let runs = self.runs.iter().map(|run| {
            let packets = rest.split_off(..run.packets).unwrap_or_default();
            let to = connected.is_none().then_some(run.to.address);
            (to, run.to.source(), packets.iter().map(|&(packet, len)| &pool.bytes(packet)[..len]))
        });
        sys::send_runs(connected.unwrap_or(&self.socket), runs).map_err(errno)
    }

    /// Returns how many runs were sent or lost.
    #[cold]
    fn after_refusal(&mut self, refusal: Errno, pool: &Pool) -> usize {
        match if self.deserves_repeat(refusal) { self.send_runs(pool) } else { Err(refusal) } {
            Ok(sent) => return sent,
            Err(Errno::AGAIN) => return 0,
            Err(Errno::NOBUFS) => {
                self.counters.add(Counter::UdpQueueDrops, self.runs[0].packets as u64)
            }
            Err(_) if self.runs[0].packets == 1 => self.counters.bump(Counter::LinkSendErrors),
            Err(refusal) => self.send_first_run_unsegmented(refusal, pool),
        }
        1
    }

    /// Any refusal but for want of room may be the ICMP error of an earlier datagram.
    fn deserves_repeat(&mut self, refusal: Errno) -> bool {
        let may_be_stale = !matches!(refusal, Errno::AGAIN | Errno::NOBUFS);
        if may_be_stale {
            self.connected.iter_mut().for_each(ConnectedSocket::forget_peer);
            errors::mute(&self.socket);
        }
        may_be_stale
    }

    /// Sends a refused run packet by packet, which tells a bad packet from a bad offload.
    #[cold]
    fn send_first_run_unsegmented(&mut self, refusal: Errno, pool: &Pool) {
        let run = self.runs[0];
        let mut all_sent = true;
        for index in 0..run.packets {
            let (packet, len) = self.packets[index];
            let outcome = self.send_alone(&run.to, &pool.bytes(packet)[..len]);
            if outcome == Outcome::NoRoom {
                self.counters.bump(Counter::LinkSendErrors);
            }
            all_sent &= outcome == Outcome::Sent;
        }
        // Where the headers outweigh a segment, older kernels refuse even 63.
        if all_sent && matches!(refusal, Errno::IO | Errno::INVAL) && run.segment >= LONGEST_HEADERS
        {
            self.segmenting = false;
        }
    }

    #[inline(always)]
    fn send_alone(&mut self, to: &Destination, datagram: &[u8]) -> Outcome {
        let sent = self.connected.as_mut().and_then(|socket| socket.send(&to.address, datagram));
        match sent.unwrap_or_else(|| self.send_unconnected(to, datagram)) {
            Ok(_) => Outcome::Sent,
            Err(refusal) => self.after_lone_refusal(refusal, to, datagram),
        }
    }

    #[cold]
    fn after_lone_refusal(&mut self, refusal: Errno, to: &Destination, datagram: &[u8]) -> Outcome {
        let again = self.deserves_repeat(refusal).then(|| self.send_unconnected(to, datagram));
        match again.unwrap_or(Err(refusal)) {
            Ok(_) => return Outcome::Sent,
            Err(Errno::AGAIN) => return Outcome::NoRoom,
            Err(Errno::NOBUFS) => self.counters.bump(Counter::UdpQueueDrops),
            Err(_) => self.counters.bump(Counter::LinkSendErrors),
        }
        Outcome::Lost
    }

    #[inline(never)]
    fn send_unconnected(&mut self, to: &Destination, datagram: &[u8]) -> Result<usize, Errno> {
        if let source @ Some(_) = to.source() {
            let run = std::iter::once((Some(to.address), source, std::iter::once(datagram)));
            return sys::send_runs(&self.socket, run).map_err(errno);
        }
        let sent = rustix::net::sendto(&self.socket, datagram, SendFlags::empty(), &to.address)?;
        self.connected.iter_mut().for_each(|socket| socket.count(&to.address));
        Ok(sent)
    }
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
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
