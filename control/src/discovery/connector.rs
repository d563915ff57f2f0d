//! Finds publishers on this host through their Unix sockets, and maps their rings.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MemoryError, Request};
use spinwire_dataplane::link::shm::{BroadcastReader, ControlBlock, Mailbox};
use spinwire_dataplane::multicast::{LocalPublisher, Prepared};
use spinwire_dataplane::wire::group::name_from;

use super::socket::{
    self, JoinRequest, MOST_PUBLISHERS, Message, Nonce, Registration, Socket, SocketNames,
};
use crate::key;
use crate::notices::Notices;
use crate::protocol::File;

/// What discovery knows of its subscriber.
pub struct SubscriberInfo {
    pub names: SocketNames,
    pub request: JoinRequest,
    pub doorbell: File,
    pub lock_memory: bool,
    pub inbox: Mailbox<Prepared>,
    pub requests: Box<dyn Control>,
    pub notices: Notices,
}

#[derive(Clone, Copy)]
enum Stage {
    SentHello(Nonce),
    SentJoin,
    Joined,
}

pub struct ShmDiscovery {
    subscriber: SubscriberInfo,
    registration: Registration,
    /// By the index of the publisher's socket name.
    connections: BTreeMap<u32, (Arc<Socket>, Stage)>,
}

impl ShmDiscovery {
    pub fn new(subscriber: SubscriberInfo, registration: Registration) -> Self {
        Self { subscriber, registration, connections: BTreeMap::new() }
    }

    /// What fails is tried again on the next scan.
    pub fn scan(&mut self) -> Result<()> {
        let mut spare = socket::open()?;
        for index in 0..MOST_PUBLISHERS {
            if !self.connections.contains_key(&index)
                && net::connect(&spare, &self.subscriber.names.address(index)).is_ok()
            {
                let connected = std::mem::replace(&mut spare, socket::open()?);
                let socket = self.registration.add(connected, index, EventFlags::IN)?;
                let nonce = key::random().map_err(|_| Errno::IO)?;
                if socket.send(&Message::Hello { nonce }, &[]).is_ok() {
                    self.connections.insert(index, (socket.into(), Stage::SentHello(nonce)));
                }
            }
        }
        Ok(())
    }

    /// The socket to the publisher at `index` is readable.
    pub fn serve(&mut self, index: u32) {
        if self.handle_message(index).is_err_and(|error| error != Errno::AGAIN) {
            self.connections.remove(&index);
            self.subscriber.inbox.doorbell().ring_for_mail();
        }
    }

    fn handle_message(&mut self, index: u32) -> Result<()> {
        let (subscriber, (socket, stage)) =
            (&self.subscriber, self.connections.get_mut(&index).ok_or(Errno::AGAIN)?);
        match (socket.receive()?, *stage) {
            ((Message::Challenge { nonce, proof }, _), Stage::SentHello(ours))
                if subscriber.names.verifies("publisher", index, &[ours, nonce], &proof) =>
            {
                *stage = Stage::SentJoin;
                let proof = subscriber.names.proof("subscriber", index, &[ours, nonce]);
                let message = Message::Join { proof, request: subscriber.request.clone() };
                socket.send(&message, &[subscriber.doorbell.as_fd()])
            }
            ((Message::Offer { epoch, name, timeout, slot }, files), Stage::SentJoin) => {
                *stage = Stage::Joined;
                let (name, is_gone) = (name_from(name.as_bytes()), socket.is_gone.clone());
                let (inbox, notices, lock) =
                    (subscriber.inbox.clone(), subscriber.notices.clone(), subscriber.lock_memory);
                let map = move || {
                    let [ring, control] = &files[..] else {
                        return Err(MemoryError::Foreign("it did not arrive; raise `ulimit -n`"));
                    };
                    let (ring, control) =
                        (BroadcastReader::open(ring, lock)?, ControlBlock::open(control, lock)?);
                    Ok(LocalPublisher { epoch, name, timeout, ring, control, slot, is_gone })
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
