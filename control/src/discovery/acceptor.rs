//! A publisher's Unix socket: it gives the ring to the subscribers on this host who prove the key.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MILLISECOND, Nanos, Request};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::link::shm::{ControlBlock, Doorbell, Mailbox};
use spinwire_dataplane::multicast::LocalSubscriber;
use spinwire_dataplane::wire::group::name_from;

use super::handshake::{Handshake, no_common_key};
use super::socket::{
    self, FLAGS, MOST_PUBLISHERS, Message, Nonce, Registration, Socket, SocketNames,
};
use crate::key::{self, GroupSecrets};

/// The listening socket's token. Clients' are numbered from 1.
const LISTENER: u32 = 0;
/// Clients who have yet to prove the key, and how long each may take.
const MOST_UNPROVEN: usize = 64;
const PATIENCE: Nanos = 1000 * MILLISECOND;

/// What the acceptor knows of its publisher.
pub struct PublisherInfo {
    pub names: SocketNames,
    pub keys: GroupSecrets,
    pub epoch: u64,
    pub name: String,
    pub timeout: Nanos,
    /// When it started, on `CLOCK_MONOTONIC`.
    pub since: Nanos,
    pub files: [OwnedFd; 2],
    pub inbox: Mailbox<LocalSubscriber>,
    pub requests: Box<dyn Control>,
    pub key_source: String,
}

struct Client {
    socket: Socket,
    came_at: Nanos,
    nonce: Nonce,
    /// From its hello on.
    handshake: Option<Handshake>,
    /// It keeps this until it closes the socket, also if it is refused, as it may still write there.
    slot: Option<u8>,
}

pub struct ShmAcceptor {
    publisher: PublisherInfo,
    registration: Registration,
    index: u32,
    listener: Socket,
    control: ControlBlock,
    clients: BTreeMap<u32, Client>,
    last_client: u32,
}

impl ShmAcceptor {
    /// The error is [`Errno::ADDRINUSE`] if every name is taken.
    pub fn new(publisher: PublisherInfo, registration: Registration) -> Result<Self> {
        let socket = socket::open()?;
        let index = (0..MOST_PUBLISHERS)
            .find(|&index| net::bind(&socket, &publisher.names.address(index)).is_ok());
        let index = index.ok_or(Errno::ADDRINUSE)?;
        net::listen(&socket, ControlBlock::SLOTS as i32)?;
        // A queue that we cannot empty must not keep the thread awake.
        let listener = registration.add(socket, LISTENER, EventFlags::IN | EventFlags::ET)?;
        let control = ControlBlock::open(&publisher.files[1], false).map_err(|_| Errno::NOMEM)?;
        Ok(Self {
            publisher,
            registration,
            index,
            listener,
            control,
            clients: BTreeMap::new(),
            last_client: LISTENER,
        })
    }

    /// One of its sockets is readable.
    pub fn serve(&mut self, id: u32, now: Nanos) {
        if id == LISTENER {
            return self.accept(now);
        }
        let had_slot = self.clients.get(&id).is_some_and(|client| client.slot.is_some());
        // A reset only says that it left something unread. Its last message comes after that.
        if self.handle_message(id).is_err_and(|it| it != Errno::AGAIN && it != Errno::CONNRESET) {
            self.clients.remove(&id);
        }
        // It may have gone, declined or been refused.
        if had_slot {
            self.publisher.inbox.doorbell().ring_for_mail();
        }
    }

    pub fn set_keys(&mut self, keys: GroupSecrets) {
        for Client { socket, handshake, .. } in self.clients.values() {
            handshake.iter().for_each(|handshake| handshake.on_keys(socket, &keys));
        }
        self.publisher.keys = keys;
    }

    /// Clients beyond the limit wait in the listen queue, until the next of them or the next scan.
    pub fn accept(&mut self, now: Nanos) {
        // The worker gives no heartbeat while it is in a handler.
        self.control.beat(now);
        self.clients.retain(|_, it| it.slot.is_some() || now < it.came_at + PATIENCE);
        while self.clients.values().filter(|it| it.slot.is_none()).count() < MOST_UNPROVEN
            && let Ok(socket) = net::accept_with(&self.listener, FLAGS)
        {
            self.last_client = self.last_client % (u32::MAX - 1) + 1;
            if let Ok(socket) = self.registration.add(socket, self.last_client, EventFlags::IN)
                && let Ok(nonce) = key::random()
                && socket.send(&Message::Hello(nonce), &[]).is_ok()
            {
                let client = Client { socket, came_at: now, nonce, handshake: None, slot: None };
                self.clients.entry(self.last_client).or_insert(client);
            }
        }
    }

    fn handle_message(&mut self, id: u32) -> Result<()> {
        let is_free = |slot: &u8| self.clients.values().all(|client| client.slot != Some(*slot));
        let free_slot = (0..=u8::MAX).find(is_free);
        let (publisher, client) = (&self.publisher, self.clients.get_mut(&id).ok_or(Errno::AGAIN)?);
        let (message, files) = client.socket.receive()?;
        match (message, &mut client.handshake, &files[..]) {
            (Message::Hello(theirs), None, []) => {
                let name = publisher.names.name(self.index);
                client.handshake =
                    Some(Handshake::new(Role::Publisher, &name, [client.nonce, theirs]));
                Ok(())
            }
            (Message::Proofs(proofs), Some(handshake), []) => {
                let is_first = handshake.on_proofs(&client.socket, &publisher.keys, proofs);
                if is_first && handshake.is_proven(&client.socket) {
                    return handshake.prove(&client.socket, &publisher.keys);
                } else if is_first {
                    let text =
                        no_common_key(publisher.names.0, "subscriber", &publisher.key_source);
                    publisher.requests.request(Request::Notice(text));
                }
                Ok(())
            }
            (Message::Leave, _, []) => {
                client.socket.status.set_left();
                Err(Errno::PIPE)
            }
            // The socket stays open, or it would only join again.
            (Message::Decline, _, []) if client.slot.is_some() => {
                client.socket.status.set_gone();
                Ok(())
            }
            (Message::Join(request), Some(handshake), [doorbell])
                if client.slot.is_none() && handshake.is_proven(&client.socket) =>
            {
                let Some(slot) = free_slot else {
                    publisher.requests.request(Request::Notice(format!(
                        "publisher {} shares its ring with {} subscribers, which is the most; \
                         further ones on this host need another link",
                        publisher.name,
                        ControlBlock::SLOTS
                    )));
                    return Err(Errno::USERS);
                };
                let doorbell = Doorbell::open(doorbell).map_err(|_| Errno::PROTO)?;
                let (epoch, name, timeout) =
                    (publisher.epoch, publisher.name.clone(), publisher.timeout);
                let files = publisher.files.each_ref().map(AsFd::as_fd);
                client.socket.send(&Message::Offer { epoch, name, timeout, slot }, &files)?;
                client.slot = Some(slot);
                publisher.inbox.post(LocalSubscriber {
                    id: request.id,
                    name: name_from(request.name.as_bytes()),
                    wanted: request.wanted,
                    is_early: request.since <= publisher.since,
                    timeout: request.timeout,
                    slot,
                    doorbell,
                    status: client.socket.status.clone(),
                });
                Ok(())
            }
            _ => Err(Errno::PROTO),
        }
    }
}
