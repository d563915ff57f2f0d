//! The headers for each destination, which another thread works out and keeps up to date.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::{HashMap, HashMapExt};
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::frame::Headers;
use crate::link::udp::Destination;

/// Destinations in use at once, past which others go through the socket.
const SLOTS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NextHop {
    /// Nobody has looked yet.
    Asked,
    /// It is not known, or not on this interface.
    Socket,
    Known(Headers),
    /// The kernel checks a neighbour again only when it has a packet for it, so it is to get one.
    Stale(Headers),
}

#[derive(Default)]
struct Slot {
    /// Moves on with each change that the other thread makes.
    version: AtomicU32,
    is_used: AtomicBool,
    is_idle: AtomicBool,
    /// A polling core only tries the lock.
    entry: Mutex<Option<(Destination, NextHop)>>,
}

/// All that a port shares with the thread that follows the network for it.
pub struct Shared {
    slots: Box<[Slot]>,
    /// Whether the port is to poll its UDP socket. The port clears it, and that thread then watches the socket.
    pub socket_is_busy: AtomicBool,
    /// Readable when the port has something for that thread to do.
    pub doorbell: OwnedFd,
    /// Readable when a datagram waits on either way, once the port is armed.
    pub arrivals: OwnedFd,
}

impl Shared {
    pub fn new(udp_socket: impl AsFd) -> io::Result<Arc<Self>> {
        let arrivals = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&arrivals, udp_socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Arc::new(Self {
            slots: std::iter::repeat_with(Slot::default).take(SLOTS).collect(),
            socket_is_busy: AtomicBool::new(true),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            arrivals,
        }))
    }

    #[cold]
    pub fn ring(&self) {
        // It fails only if it has been rung already.
        let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
    }

    /// Has `find` give the next hop of each new destination, or of `all`, with the source that it must have.
    pub fn review(&self, all: bool, mut find: impl FnMut(SocketAddr, Option<IpAddr>) -> NextHop) {
        for slot in &self.slots {
            let lock = || slot.entry.lock().unwrap_or_else(PoisonError::into_inner);
            let Some((to, old)) = *lock() else { break };
            let new =
                if all || old == NextHop::Asked { find(to.address, to.source()) } else { old };
            if let Some((_, hop)) = lock().as_mut().filter(|(now, hop)| *now == to && *hop != new) {
                *hop = new;
                slot.version.fetch_add(1, Release);
            }
        }
    }

    /// Lets the destinations that have not been used since the last call give way to new ones.
    pub fn age(&self) {
        self.slots
            .iter()
            .for_each(|slot| slot.is_idle.store(!slot.is_used.swap(false, Relaxed), Relaxed));
    }
}

struct Cached {
    to: Destination,
    version: u32,
    headers: Option<Headers>,
}

/// The port's own copy.
pub struct NextHops {
    shared: Arc<Shared>,
    cached: Vec<Cached>,
    places: HashMap<Destination, usize>,
    /// The place that was last used, and the one that was last considered for reuse.
    last: usize,
    hand: usize,
}

impl NextHops {
    pub fn new(shared: Arc<Shared>) -> Self {
        // With twice the room, the table never grows however many come and go.
        let (cached, places) = (Vec::with_capacity(SLOTS), HashMap::with_capacity(2 * SLOTS));
        Self { shared, cached, places, last: 0, hand: 0 }
    }

    /// Nothing if this datagram is to go through the socket.
    #[inline]
    pub fn headers(&mut self, to: &Destination) -> Option<&Headers> {
        if self.cached.get(self.last).is_none_or(|it| it.to != *to) {
            self.last = self.places.get(to).copied().or_else(|| self.ask(to))?;
        }
        let (slot, cached) = (&self.shared.slots[self.last], &mut self.cached[self.last]);
        slot.is_used.store(true, Relaxed);
        if slot.version.load(Acquire) != cached.version {
            std::hint::cold_path();
            let entry = slot.entry.try_lock().ok()?;
            let (hop, version) = (entry.map(|it| it.1), slot.version.load(Relaxed));
            (cached.version, cached.headers) = match hop {
                Some(NextHop::Known(headers) | NextHop::Stale(headers)) => (version, Some(headers)),
                _ => (version, None),
            };
            if matches!(hop, Some(NextHop::Stale(_))) {
                return None;
            }
        }
        cached.headers.as_ref()
    }

    #[cold]
    fn ask(&mut self, to: &Destination) -> Option<usize> {
        self.hand = (self.hand + 1) % SLOTS;
        let place = if self.cached.len() < SLOTS { self.cached.len() } else { self.hand };
        let slot = &self.shared.slots[place];
        let is_free =
            place == self.cached.len() || slot.is_idle.load(Relaxed) && !slot.is_used.load(Relaxed);
        let mut entry = slot.entry.try_lock().ok().filter(|_| is_free)?;
        *entry = Some((*to, NextHop::Asked));
        let new = Cached { to: *to, version: slot.version.load(Relaxed), headers: None };
        drop(entry);
        match self.cached.get_mut(place) {
            Some(old) => _ = self.places.remove(&std::mem::replace(old, new).to),
            None => self.cached.push(new),
        }
        self.places.insert(*to, place);
        self.shared.ring();
        Some(place)
    }
}
