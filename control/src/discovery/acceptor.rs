//! A publisher's end of the Unix sockets: it gives the ring to the subscribers on this host who prove the key.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::io::{Errno, Result};
use spinwire_dataplane::base::{Control, MemoryError, Nanos, Request};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::link::shm::{ByteRing, ControlBlock, Doorbell, Mailbox, Waker};
use spinwire_dataplane::multicast::{History, JournalStatus, LocalSubscriber, ReplayRequest};
use spinwire_dataplane::wire::group::name_from;
use spinwire_dataplane::wire::journal::Term;

use super::handshake::{Handshake, no_common_key};
use super::socket::{self, MOST_UNPROVEN, Message, Nonce, PATIENCE, Registration, Socket};
use crate::key::{self, GroupSecrets};

/// What the acceptor knows of its publisher.
pub struct PublisherInfo {
    pub group: SocketAddr,
    /// Whether subscribers on this host can do without its ring.
    pub has_network: bool,
    pub keys: GroupSecrets,
    pub epoch: u64,
    pub term: Term,
    pub first: u64,
    pub journal: Option<Arc<JournalStatus>>,
    pub name: String,
    pub timeout: Nanos,
    /// When it started, on `CLOCK_MONOTONIC`.
    pub since: Nanos,
    pub history: usize,
    pub lock_memory: bool,
    pub inbox: Mailbox<LocalSubscriber>,
    pub requests: Box<dyn Control>,
    pub key_source: String,
}

struct Client {
    socket: Socket,
    came_at: Nanos,
    subject: String,
    nonce: Nonce,
    /// From its hello on.
    handshake: Option<Handshake>,
    /// It keeps this until it closes the socket, also if it is refused, as it may still write there.
    slot: Option<u8>,
    doorbell: Option<Doorbell>,
    /// Its replay lasts as long as this.
    replay: Arc<()>,
}

/// A history that can be given to subscribers.
struct Ring {
    files: [OwnedFd; 2],
    control: ControlBlock,
    /// Until the first subscriber has taken it to a publisher that began with a private one.
    history: Option<Box<History>>,
}

impl Ring {
    fn new(
        files: [OwnedFd; 2],
        history: Option<Box<History>>,
    ) -> std::result::Result<Self, MemoryError> {
        Ok(Self { control: ControlBlock::open(&files[1], false)?, files, history })
    }
}

pub struct ShmAcceptor {
    pub publisher: PublisherInfo,
    registration: Registration,
    ring: Option<Ring>,
    /// While a helper thread makes that.
    making: Option<mpsc::Receiver<std::result::Result<Ring, MemoryError>>>,
    clients: BTreeMap<u32, Client>,
    last_client: u32,
}

impl ShmAcceptor {
    /// `files` are those of the history, unless that is private.
    pub fn new(
        publisher: PublisherInfo,
        files: Option<[OwnedFd; 2]>,
        registration: Registration,
    ) -> std::result::Result<Self, MemoryError> {
        let ring = files.map(|files| Ring::new(files, None)).transpose()?;
        Ok(Self {
            publisher,
            registration,
            ring,
            making: None,
            clients: BTreeMap::new(),
            last_client: 0,
        })
    }

    /// Takes over a subscriber that has called the socket of our `node`. One that is dropped calls again.
    pub fn adopt(&mut self, socket: Socket, node: u16, now: Nanos) {
        if let (true, Err(why)) =
            (self.publisher.has_network, socket::check_spare(&socket, self.making.is_some()))
        {
            return self.decline(&socket, why);
        }
        self.last_client = self.last_client % (u32::MAX - 1) + 1;
        if self.clients.values().filter(|it| it.slot.is_none()).count() < MOST_UNPROVEN
            && self.registration.adopt(&socket, self.last_client).is_ok()
            && let Ok(nonce) = key::random()
            && socket.send(&Message::Hello(nonce), &[]).is_ok()
        {
            let subject = socket::subject(node, self.publisher.group);
            let (handshake, slot, doorbell, replay) = Default::default();
            let client =
                Client { socket, came_at: now, subject, nonce, handshake, slot, doorbell, replay };
            self.clients.entry(self.last_client).or_insert(client);
        }
    }

    fn decline(&self, socket: &Socket, why: String) {
        self.publisher.requests.request(Request::Notice(why));
        _ = socket.send(&Message::Decline, &[]);
    }

    /// Has a ring made, if there is none yet, for the client `id`. That is dropped meanwhile, and calls again.
    fn make_ring(&mut self, id: u32) -> Result<()> {
        match self.making.as_ref().map(mpsc::Receiver::try_recv) {
            _ if self.ring.is_some() => {}
            Some(Ok(Ok(ring))) => self.ring = Some(ring),
            Some(Ok(Err(error))) => {
                self.making = None;
                let why = format!("a publisher shares no ring: {error}");
                self.decline(&self.clients[&id].socket, why);
            }
            Some(Err(_)) => {}
            None => {
                let (sender, receiver) = mpsc::sync_channel(1);
                let PublisherInfo { history, lock_memory, .. } = self.publisher;
                self.making = Some(receiver);
                self.publisher.requests.request(Request::Run(Box::new(move || {
                    let made = History::create(history, lock_memory);
                    _ = sender.send(made.and_then(|(it, files)| Ring::new(files, Some(it.into()))));
                })));
            }
        }
        self.ring.as_ref().map(drop).ok_or(Errno::INPROGRESS)
    }

    /// One of its sockets is readable.
    pub fn serve(&mut self, id: u32) {
        let had_slot = self.clients.get(&id).is_some_and(|client| client.slot.is_some());
        // A reset only says that it left something unread. Its last message comes after that.
        if self.handle_message(id).is_err_and(|it| it != Errno::AGAIN && it != Errno::CONNRESET) {
            self.clients.remove(&id);
        }
        // It may have gone, declined or been refused.
        if had_slot {
            self.publisher.inbox.waker.wake();
        }
    }

    pub fn set_keys(&mut self, keys: GroupSecrets) {
        for Client { socket, handshake, .. } in self.clients.values() {
            handshake.iter().for_each(|handshake| handshake.on_keys(socket, &keys));
        }
        let refused = self.clients.values_mut().filter(|it| it.socket.status.is_refused());
        refused.for_each(|client| client.replay = Arc::default());
        self.publisher.keys = keys;
    }

    /// Says whether it has clients, and so needs this again.
    pub fn tend(&mut self, now: Nanos) -> bool {
        // The worker gives no heartbeat while it is in a handler.
        self.ring.iter().for_each(|ring| ring.control.beat(now));
        self.clients.retain(|_, it| it.slot.is_some() || now < it.came_at + PATIENCE);
        !self.clients.is_empty()
    }

    fn handle_message(&mut self, id: u32) -> Result<()> {
        let is_free = |slot: &u8| self.clients.values().all(|client| client.slot != Some(*slot));
        let free_slot = (0..=u8::MAX).find(is_free);
        let Client { socket, handshake, .. } = self.clients.get(&id).ok_or(Errno::AGAIN)?;
        let (message, files) = socket.receive()?;
        if let (Message::Join(_), Some(handshake)) = (&message, handshake)
            && handshake.is_proven(socket)
        {
            self.make_ring(id)?;
        }
        let (publisher, client) = (&self.publisher, self.clients.get_mut(&id).ok_or(Errno::AGAIN)?);
        match (message, &mut client.handshake, &files[..]) {
            (Message::Hello(theirs), None, []) => {
                client.handshake =
                    Some(Handshake::new(Role::Publisher, &client.subject, [client.nonce, theirs]));
                Ok(())
            }
            (Message::Proofs(proofs), Some(handshake), []) => {
                let is_first = handshake.on_proofs(&client.socket, &publisher.keys, proofs);
                if is_first && handshake.is_proven(&client.socket) {
                    return handshake.prove(&client.socket, &publisher.keys);
                } else if is_first {
                    let text = no_common_key(publisher.group, "subscriber", &publisher.key_source);
                    publisher.requests.request(Request::Notice(text));
                }
                Ok(())
            }
            (Message::Replay(from, until), Some(handshake), [file]) => {
                let (journal, doorbell) =
                    publisher.journal.clone().zip(client.doorbell.clone()).ok_or(Errno::PROTO)?;
                client.replay = Arc::default();
                let (owner, waker) =
                    (Arc::downgrade(&client.replay), Waker { doorbell, addressee: None });
                // If it comes to nothing, the subscriber asks again.
                if let (true, Ok(file)) = (handshake.is_proven(&client.socket), file.try_clone()) {
                    publisher.requests.request(Request::Run(Box::new(move || {
                        let request =
                            |ring| ReplayRequest { range: from..until, ring, waker, owner };
                        _ = ByteRing::open(&file).map(|ring| journal.request_replay(request(ring)));
                    })));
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
                let ring = self.ring.as_mut().ok_or(Errno::PROTO)?;
                let files = ring.files.each_ref().map(AsFd::as_fd);
                let (term, first) = (publisher.term.0, publisher.first);
                client
                    .socket
                    .send(&Message::Offer { epoch, term, first, name, timeout, slot }, &files)?;
                (client.slot, client.doorbell) = (Some(slot), Some(doorbell.clone()));
                publisher.inbox.post(LocalSubscriber {
                    id: request.id,
                    name: name_from(request.name.as_bytes()),
                    wanted: request.wanted,
                    is_early: request.since <= publisher.since,
                    is_observer: request.is_observer,
                    timeout: request.timeout,
                    slot,
                    doorbell,
                    status: client.socket.status.clone(),
                    history: ring.history.take(),
                });
                Ok(())
            }
            _ => Err(Errno::PROTO),
        }
    }
}
