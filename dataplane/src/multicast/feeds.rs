//! The feeds of one publisher or subscriber, taken apart so that it can answer while it receives.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::keys::SealingKey;
use crate::base::{Counter, Counters, MAX_PACKET, PacketId, Pool};
use crate::link::group::{Feed, Listener, Membership, Reach, Received};
use crate::link::{Destination, LinkKind, Receiver, Transmitter};
use crate::wire::group::{FAR, HEADER, Header, seal};
use crate::wire::{Key, TAG};

/// The least that a peer can make of our MTU.
pub const SMALLEST_MTU: usize = 256;
/// Datagrams taken from a listener in one go.
const BATCH: usize = 32;

/// The room that a datagram of `len` bytes takes in a subscriber's queue. A socket is charged for
/// the driver's buffer, and a queue pair has one buffer for each.
#[inline]
pub fn charge(is_socket: bool, len: usize) -> u32 {
    let len = if is_socket { len } else { MAX_PACKET };
    (2 * len as u32 + 512).max(2304)
}

pub type Halves = (FeedReceiver, FeedSender);

pub fn split(feeds: Vec<Feed>, pool: Pool, seed: &Key, counters: Counters) -> Halves {
    let link = feeds.first().map_or(LinkKind::Shm, |feed| feed.capabilities.kind);
    let mtu = feeds.iter().map(|feed| feed.mtu).fold(MAX_PACKET, usize::min).max(SMALLEST_MTU);
    let capacity = feeds.iter().map(|feed| feed.capabilities.capacity).min().unwrap_or(0);
    let is_socket = feeds.iter().any(|feed| feed.capabilities.polls_by_system_call);
    let room = (capacity as u32).saturating_mul(charge(is_socket, MAX_PACKET));
    let has_timestamps = feeds.iter().any(|feed| feed.capabilities.has_timestamps);
    let halves =
        feeds.into_iter().map(|Feed { transmitter, receiver, reach, membership, .. }| {
            let (to, listener) = match reach {
                Reach::Group(to) | Reach::Publisher(to) => (Some(to), None),
                Reach::Announced => (None, None),
                Reach::Callers(listener) => (None, Some(listener)),
            };
            ((receiver, listener), FeedPort { transmitter, to, membership })
        });
    let (sources, ports): (Vec<_>, _) = halves.unzip();
    let buffer = sources.iter().any(|it| it.1.is_some()).then(|| vec![0; MAX_PACKET]);
    let receiver =
        FeedReceiver { sources, has_timestamps, buffer: buffer.unwrap_or_default().into() };
    // Stream keys are derived from 1 on.
    let nonce = u128::from_le_bytes(seed.derive(0).0);
    let (number, salt) = (nonce as u64 >> 1 | FAR, (nonce >> 64) as u32);
    (receiver, FeedSender { ports, pool, number, salt, link, is_socket, mtu, room, counters })
}

/// A feed on a shared port has neither.
type Source = (Option<Receiver>, Option<Box<dyn Listener>>);

pub struct FeedReceiver {
    sources: Vec<Source>,
    has_timestamps: bool,
    buffer: Box<[u8]>,
}

impl FeedReceiver {
    /// Shows `deliver` a bounded number of datagrams, on a listener's each with its
    /// sender's address. Returns how many.
    #[inline]
    pub fn receive(&mut self, mut deliver: impl FnMut(Received, Option<Destination>)) -> usize {
        let mut count = 0;
        for (feed, (receiver, listener)) in self.sources.iter_mut().enumerate() {
            let Some(listener) = listener else {
                let mut deliver =
                    |datagram: &mut [u8], stamp| deliver(Received { feed, datagram, stamp }, None);
                count += receiver.as_mut().map_or(0, |it| match self.has_timestamps {
                    true => it.receive_stamped(&mut deliver),
                    false => it.receive(|datagram| deliver(datagram, None)),
                });
                continue;
            };
            for _ in 0..BATCH {
                let Some((len, from)) = listener.receive(&mut self.buffer) else { break };
                deliver(
                    Received { feed, datagram: &mut self.buffer[..len], stamp: None },
                    Some(from),
                );
                count += 1;
            }
        }
        count
    }

    pub fn arm(&mut self) {
        self.sources.iter_mut().flat_map(|(receiver, _)| receiver).for_each(Receiver::arm);
    }
}

pub struct FeedPort {
    transmitter: Transmitter,
    /// Where it sends, if that is one place.
    pub to: Option<Destination>,
    pub membership: Arc<dyn Membership>,
}

pub struct FeedSender {
    // Declared before the pool, which they have registered, so that they are dropped first.
    pub ports: Vec<FeedPort>,
    pool: Pool,
    /// The nonce of the last datagram that came without a number, under whichever key.
    number: u64,
    salt: u32,
    pub link: LinkKind,
    pub is_socket: bool,
    pub mtu: usize,
    /// What the smallest of the ports can queue, in the terms of [`charge`].
    pub room: u32,
    pub counters: Counters,
}

impl FeedSender {
    /// Whether a feed holds all the buffers that one may. A quarter is kept for the others, which
    /// must go on if its rail stands still.
    #[inline]
    fn is_full(&self, feed: usize) -> bool {
        let (all, kept) = (self.pool.capacity(), self.pool.capacity() / 4);
        self.pool.available() <= kept && self.ports[feed].transmitter.backlog() >= all - kept
    }

    #[inline]
    fn take_buffer(&mut self) -> Option<PacketId> {
        let has_room = (0..self.ports.len()).any(|feed| !self.is_full(feed));
        has_room.then(|| self.pool.take())?
    }

    /// Whether each feed sends to one address: a group, or a subscriber's one publisher.
    pub fn is_addressed(&self) -> bool {
        self.ports.iter().all(|port| port.to.is_some())
    }

    /// Seals a datagram of a header and the parts of a body, and queues it on every feed. A feed
    /// without an address of its own sends a copy to each of `to`. Returns the length, unless no link
    /// had room.
    #[inline]
    pub fn send<'a, To: IntoIterator<Item = &'a Destination>>(
        &mut self,
        key: &SealingKey,
        header: Header,
        body: &[&[u8]],
        to: impl Fn(usize) -> To,
    ) -> Option<usize> {
        self.send_on(0..self.ports.len(), key, header, body, to)
    }

    #[inline]
    pub fn send_on<'a, To: IntoIterator<Item = &'a Destination>>(
        &mut self,
        feeds: impl IntoIterator<Item = usize>,
        key: &SealingKey,
        header: Header,
        body: &[&[u8]],
        to: impl Fn(usize) -> To,
    ) -> Option<usize> {
        let (packet, len) = self.build(key, header, body)?;
        for feed in feeds {
            match self.ports[feed].to {
                Some(_) => self.queue(feed, None, packet, len),
                None => to(feed).into_iter().for_each(|to| self.queue(feed, Some(to), packet, len)),
            }
        }
        self.pool.release(packet);
        Some(len)
    }

    /// To one address, also on a feed that has a group.
    pub fn send_to(
        &mut self,
        (feed, to): (usize, &Destination),
        key: &SealingKey,
        header: Header,
        body: &[&[u8]],
    ) -> Option<usize> {
        let (packet, len) = self.build(key, header, body)?;
        self.queue(feed, Some(to), packet, len);
        self.pool.release(packet);
        Some(len)
    }

    #[inline]
    fn build(
        &mut self,
        key: &SealingKey,
        header: Header,
        body: &[&[u8]],
    ) -> Option<(PacketId, usize)> {
        let packet = self.take_buffer().or_else(|| {
            self.flush();
            self.reap();
            self.take_buffer()
        })?;
        let mut header = Header { salt: self.salt.into(), key: key.id.into(), ..header };
        if header.number == 0 {
            self.number += 1;
            header.number = self.number.into();
        }
        let bytes = self.pool.bytes_mut(packet);
        bytes[..HEADER].copy_from_slice(header.as_bytes());
        let mut len = HEADER;
        for part in body {
            bytes[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        len += TAG;
        seal(&key.key, &mut bytes[..len]);
        Some((packet, len))
    }

    #[inline]
    fn queue(&mut self, feed: usize, to: Option<&Destination>, packet: PacketId, len: usize) {
        if self.is_full(feed) {
            return self.counters.bump(Counter::LinkSendErrors);
        }
        let port = &mut self.ports[feed];
        if let Some(to) = to.or(port.to.as_ref()) {
            port.transmitter.queue(to, packet, len, &mut self.pool);
            self.counters.add(Counter::GroupBytesSent, len as u64);
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        self.ports.iter_mut().for_each(|port| port.transmitter.flush(&mut self.pool));
    }

    /// Takes send completions, and sends what the links had no room for.
    pub fn reap(&mut self) {
        self.ports.iter_mut().for_each(|port| port.transmitter.reap_now(&mut self.pool));
    }
}
