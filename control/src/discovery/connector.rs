//! Finds publishers on this host through their Unix sockets, and maps their rings.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MemoryError, Request};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::link::shm::{BroadcastReader, ControlBlock, Mailbox};
use spinwire_dataplane::multicast::{LocalPublisher, Prepared};
use spinwire_dataplane::wire::group::name_from;

use super::handshake::{Handshake, no_common_key};
use super::socket::{
    self, JoinRequest, MOST_PUBLISHERS, Message, Registration, Socket, SocketNames,
};
use crate::key::{self, GroupSecrets};
use crate::notices::Notices;
use crate::protocol::File;

/// What discovery knows of its subscriber.
pub struct SubscriberInfo {
    pub names: SocketNames,
    pub keys: GroupSecrets,
    pub request: JoinRequest,
    pub doorbell: File,
    pub lock_memory: bool,
    pub inbox: Mailbox<Prepared>,
    pub requests: Box<dyn Control>,
    pub notices: Notices,
    pub key_source: String,
}

struct Connection {
    socket: Arc<Socket>,
    /// From the publisher's hello on.
    handshake: Option<Handshake>,
    has_offer: bool,
}

pub struct ShmDiscovery {
    subscriber: SubscriberInfo,
    registration: Registration,
    /// By the index of the publisher's socket name.
    connections: BTreeMap<u32, Connection>,
}

impl ShmDiscovery {
    pub fn new(subscriber: SubscriberInfo, registration: Registration) -> Self {
        Self { subscriber, registration, connections: BTreeMap::new() }
    }

    /// What fails is tried again on the next scan.
    pub fn scan(&mut self) -> Result<()> {
        // A publisher gives our slot away once the socket closes, so the worker must let go first.
        self.connections.retain(|_, Connection { socket, .. }| {
            !socket.status.is_refused() || Arc::strong_count(&socket.status) > 1
        });
        let mut spare = socket::open()?;
        for index in 0..MOST_PUBLISHERS {
            if !self.connections.contains_key(&index)
                && net::connect(&spare, &self.subscriber.names.address(index)).is_ok()
            {
                let connected = std::mem::replace(&mut spare, socket::open()?);
                let socket = self.registration.add(connected, index, EventFlags::IN)?.into();
                self.connections
                    .insert(index, Connection { socket, handshake: None, has_offer: false });
            }
        }
        Ok(())
    }

    /// The socket to the publisher at `index` is readable.
    pub fn serve(&mut self, index: u32) {
        let had_offer = self.connections.get(&index).is_some_and(|it| it.has_offer);
        if self.handle_message(index).is_err_and(|error| error != Errno::AGAIN) {
            self.connections.remove(&index);
        }
        // The publisher may have gone, or been refused.
        if had_offer {
            self.subscriber.inbox.doorbell().ring_for_mail();
        }
    }

    pub fn set_keys(&mut self, keys: GroupSecrets) {
        for Connection { socket, handshake, .. } in self.connections.values() {
            handshake.iter().for_each(|handshake| handshake.on_keys(socket, &keys));
        }
        self.subscriber.keys = keys;
    }

    fn handle_message(&mut self, index: u32) -> Result<()> {
        let (subscriber, Connection { socket, handshake, has_offer }) =
            (&self.subscriber, self.connections.get_mut(&index).ok_or(Errno::AGAIN)?);
        match (socket.receive()?, handshake) {
            ((Message::Hello(theirs), _), handshake @ None) => {
                let ours = key::random().map_err(|_| Errno::IO)?;
                socket.send(&Message::Hello(ours), &[])?;
                let name = subscriber.names.name(index);
                let new = Handshake::new(Role::Subscriber, &name, [theirs, ours]);
                handshake.insert(new).prove(socket, &subscriber.keys)
            }
            ((Message::Proofs(proofs), _), Some(handshake)) => {
                let is_first = handshake.on_proofs(socket, &subscriber.keys, proofs);
                if is_first && handshake.is_proven(socket) {
                    let message = Message::Join(subscriber.request.clone());
                    return socket.send(&message, &[subscriber.doorbell.as_fd()]);
                } else if is_first {
                    let group = subscriber.names.0;
                    subscriber.notices.add(no_common_key(
                        group,
                        "publisher",
                        &subscriber.key_source,
                    ));
                }
                Ok(())
            }
            ((Message::Offer { epoch, name, timeout, slot }, files), Some(handshake))
                if handshake.is_proven(socket) && !*has_offer =>
            {
                *has_offer = true;
                let (name, status) = (name_from(name.as_bytes()), socket.status.clone());
                let (inbox, notices, lock) =
                    (subscriber.inbox.clone(), subscriber.notices.clone(), subscriber.lock_memory);
                let map = move || {
                    let [ring, control] = &files[..] else {
                        return Err(MemoryError::Foreign("it did not arrive; raise `ulimit -n`"));
                    };
                    let (ring, control) =
                        (BroadcastReader::open(ring, lock)?, ControlBlock::open(control, lock)?);
                    Ok(LocalPublisher { epoch, name, timeout, ring, control, slot, status })
                };
                let socket = Arc::downgrade(socket);
                subscriber.requests.request(Request::Run(Box::new(move || match map() {
                    Ok(host) => inbox.post(Prepared::Local(host)),
                    Err(error) => {
                        notices.add(format!("a publisher's ring is not used: {error}"));
                        // While it keeps our slot it waits for us, and is deaf to us on the network.
                        _ = socket.upgrade().map(|socket| socket.send(&Message::Decline, &[]));
                    }
                })));
                Ok(())
            }
            _ => Err(Errno::PROTO),
        }
    }
}

impl Drop for ShmDiscovery {
    fn drop(&mut self) {
        self.connections.values().for_each(|it| _ = it.socket.send(&Message::Leave, &[]));
    }
}
