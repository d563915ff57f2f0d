//! The node's Unix socket, and the adverts by which the nodes of a host learn of each other's groups.
//!
//! A node listens on the first free name, and sends its first adverts to all of them. That makes it known,
//! so later ones go only to nodes that exist, and nobody polls.

use std::collections::{BTreeMap, BTreeSet};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::Nanos;

use super::socket::{self, Advert, FLAGS, MOST_NODES, MOST_UNPROVEN, Message, PATIENCE};
use super::socket::{Registration, Socket};

/// The listening socket's token. Callers' are numbered from 1.
const LISTENER: u32 = 0;
const BACKLOG: i32 = 4096;
const ADVERTS_IN_A_MESSAGE: usize = 32;

/// What a caller wants.
pub enum Call {
    Adverts(u16, Vec<Advert>),
    Open(String, u32, Socket),
}

pub struct Neighbours {
    pub index: u16,
    registration: Registration,
    listener: Socket,
    /// With the time at which each came.
    callers: BTreeMap<u32, (Socket, Nanos)>,
    last_caller: u32,
    /// The nodes that may exist, this one too, and the entries that each has yet to hear of.
    nodes: BTreeMap<u16, BTreeSet<u32>>,
}

impl Neighbours {
    /// The error is [`Errno::ADDRINUSE`] if every name is taken.
    pub fn listen(registration: Registration) -> Result<Self> {
        let socket = socket::open()?;
        let index = (0..MOST_NODES).find(|&it| net::bind(&socket, &socket::address(it)).is_ok());
        let index = index.ok_or(Errno::ADDRINUSE)?;
        net::listen(&socket, BACKLOG)?;
        // A queue that we cannot empty must not keep the thread awake.
        let listener = registration.add(socket, LISTENER, EventFlags::IN | EventFlags::ET)?;
        let nodes = (0..MOST_NODES).map(|node| (node, BTreeSet::new())).collect();
        Ok(Self { index, registration, listener, callers: BTreeMap::new(), last_caller: 0, nodes })
    }

    pub fn tell_all(&mut self, entry: u32) {
        self.nodes.values_mut().for_each(|untold| _ = untold.insert(entry));
    }

    pub fn tell(&mut self, node: u16, entry: u32) {
        self.nodes.entry(node).or_default().insert(entry);
    }

    pub fn forget(&mut self, entry: u32) {
        self.nodes.values_mut().for_each(|untold| _ = untold.remove(&entry));
    }

    /// Sends the adverts that are owed, and says whether some must be tried again.
    pub fn send(&mut self, advert: impl Fn(u32) -> Option<Advert>) -> bool {
        let send = |node, untold: &mut BTreeSet<u32>| {
            let socket = socket::open()?;
            net::connect(&socket, &socket::address(node))?;
            while !untold.is_empty() {
                let some: Vec<_> = untold.iter().copied().take(ADVERTS_IN_A_MESSAGE).collect();
                let adverts = some.iter().copied().filter_map(&advert).collect();
                socket::send(&socket, &Message::Adverts(self.index, adverts), &[])?;
                some.iter().for_each(|entry| _ = untold.remove(entry));
            }
            Ok(())
        };
        self.nodes.retain(|&node, untold| {
            untold.is_empty() || send(node, untold) != Err(Errno::CONNREFUSED)
        });
        self.nodes.values().any(|untold| !untold.is_empty())
    }

    /// Callers beyond the limit wait in the listen queue. Says whether to come back for those.
    pub fn accept(&mut self, now: Nanos) -> bool {
        // It may be we who were stopped.
        self.callers
            .retain(|_, (socket, came_at)| now < *came_at + PATIENCE || socket.is_readable());
        while self.callers.len() < MOST_UNPROVEN {
            let socket = match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) => socket,
                Err(error) => return error != Errno::AGAIN || !self.callers.is_empty(),
            };
            self.last_caller = self.last_caller % (u32::MAX - 1) + 1;
            let added = self.registration.add(socket, self.last_caller, EventFlags::IN);
            self.callers.extend(added.map(|socket| (self.last_caller, (socket, now))));
        }
        true
    }

    /// One of its sockets is readable.
    pub fn serve(&mut self, id: u32, now: Nanos) -> Option<Call> {
        let call = match self.callers.get(&id).map(|(socket, _)| socket.receive()) {
            Some(Err(Errno::AGAIN)) => return None,
            Some(Ok((Message::Adverts(node, adverts), _))) if node < MOST_NODES => {
                self.nodes.entry(node).or_default();
                return Some(Call::Adverts(node, adverts));
            }
            Some(Ok((Message::Open(group, entry), _))) => {
                self.callers.remove(&id).map(|(socket, _)| Call::Open(group, entry, socket))
            }
            _ => self.callers.remove(&id).and(None),
        };
        self.accept(now);
        call
    }
}
