//! A subscriber's end of the Unix sockets: it connects to publishers on this host, and maps their rings.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MemoryError, Request};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::link::shm::{BroadcastReader, ByteRing, ControlBlock, Mailbox};
use spinwire_dataplane::multicast::{LocalPublisher, OpenReplay, Prepared};
use spinwire_dataplane::wire::group::name_from;
use spinwire_dataplane::wire::journal::{Incarnation, Term};

use super::handshake::{Handshake, no_common_key};
use super::socket::{self, JoinRequest, Message, Registration, Socket};
use crate::key::{self, GroupSecrets};
use crate::notices::Notices;
use crate::protocol::File;

/// As many as a subscriber can have publishers.
const MOST_CONNECTIONS: usize = 256;

/// What discovery knows of its subscriber.
pub struct SubscriberInfo {
    pub group: SocketAddr,
    /// Whether it can do without rings.
    pub has_network: bool,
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
    /// The publisher's node, and its entry there.
    node: u16,
    entry: u32,
    /// From the publisher's hello on.
    handshake: Option<Handshake>,
    has_offer: bool,
}

pub struct ShmDiscovery {
    pub subscriber: SubscriberInfo,
    registration: Registration,
    connections: BTreeMap<u32, Connection>,
    last_connection: u32,
    /// The nodes to ask again, since a connection to one of their publishers has failed or ended.
    lost: BTreeSet<u16>,
}

impl ShmDiscovery {
    pub fn new(subscriber: SubscriberInfo, registration: Registration) -> Self {
        let (connections, last_connection, lost) = Default::default();
        Self { subscriber, registration, connections, last_connection, lost }
    }

    /// Connects to a publisher, unless it has already.
    pub fn connect(&mut self, node: u16, entry: u32) {
        let is_known = self.connections.values().any(|it| (it.node, it.entry) == (node, entry));
        if !is_known && self.connections.len() < MOST_CONNECTIONS && self.open(node, entry).is_err()
        {
            self.lost.insert(node);
        }
    }

    fn open(&mut self, node: u16, entry: u32) -> Result<()> {
        let socket = socket::open()?;
        if let (true, Err(why)) =
            (self.subscriber.has_network, socket::check_spare(&socket, self.last_connection != 0))
        {
            self.subscriber.notices.add(why);
            return Ok(());
        }
        net::connect(&socket, &socket::address(node))?;
        self.last_connection = self.last_connection % (u32::MAX - 1) + 1;
        let socket =
            Arc::new(self.registration.add(socket, self.last_connection, EventFlags::IN)?);
        socket.send(&Message::Open(self.subscriber.group.to_string(), entry), &[])?;
        let connection = Connection { socket, node, entry, handshake: None, has_offer: false };
        self.connections.insert(self.last_connection, connection);
        Ok(())
    }

    /// Gives `ask` the nodes to ask again, and says whether it needs this again.
    pub fn tend(&mut self, mut ask: impl FnMut(u16)) -> bool {
        let is_refused = |it: &Connection| it.socket.status.is_refused();
        // A publisher gives our slot away once the socket closes, so the worker must let go first.
        let is_over = |_: &u32, it: &mut Connection| {
            is_refused(it) && Arc::strong_count(&it.socket.status) == 1
        };
        self.connections.extract_if(.., is_over).for_each(|(_, it)| ask(it.node));
        std::mem::take(&mut self.lost).into_iter().for_each(ask);
        self.connections.values().any(is_refused)
    }

    /// The socket of the connection `index` is readable.
    pub fn serve(&mut self, index: u32) {
        let had_offer = self.connections.get(&index).is_some_and(|it| it.has_offer);
        if let Some(error) = self.handle_message(index).err().filter(|&it| it != Errno::AGAIN) {
            let ended = self.connections.remove(&index).filter(|_| error != Errno::CANCELED);
            self.lost.extend(ended.map(|it| it.node));
        }
        // The publisher may have gone, or been refused.
        if had_offer {
            self.subscriber.inbox.waker.wake();
        }
    }

    pub fn set_keys(&mut self, keys: GroupSecrets) {
        for Connection { socket, handshake, .. } in self.connections.values() {
            handshake.iter().for_each(|handshake| handshake.on_keys(socket, &keys));
        }
        self.subscriber.keys = keys;
    }

    fn handle_message(&mut self, index: u32) -> Result<()> {
        let (subscriber, Connection { socket, node, handshake, has_offer, .. }) =
            (&self.subscriber, self.connections.get_mut(&index).ok_or(Errno::AGAIN)?);
        match (socket.receive()?, handshake) {
            ((Message::Hello(theirs), _), handshake @ None) => {
                let ours = key::random().map_err(|_| Errno::IO)?;
                socket.send(&Message::Hello(ours), &[])?;
                let name = socket::subject(*node, subscriber.group);
                let new = Handshake::new(Role::Subscriber, &name, [theirs, ours]);
                handshake.insert(new).prove(socket, &subscriber.keys)
            }
            ((Message::Proofs(proofs), _), Some(handshake)) => {
                let is_first = handshake.on_proofs(socket, &subscriber.keys, proofs);
                if is_first && handshake.is_proven(socket) {
                    let message = Message::Join(subscriber.request.clone());
                    return socket.send(&message, &[subscriber.doorbell.as_fd()]);
                } else if is_first {
                    let group = subscriber.group;
                    subscriber.notices.add(no_common_key(
                        group,
                        "publisher",
                        &subscriber.key_source,
                    ));
                }
                Ok(())
            }
            (
                (Message::Offer { epoch, term, first, name, timeout, slot }, files),
                Some(handshake),
            ) if handshake.is_proven(socket) && !*has_offer => {
                *has_offer = true;
                let (name, status) = (name_from(name.as_bytes()), socket.status.clone());
                let (inbox, notices, lock) =
                    (subscriber.inbox.clone(), subscriber.notices.clone(), subscriber.lock_memory);
                let incarnation = Incarnation { term: Term(term), epoch, first };
                let open_replay = replays_through(Arc::downgrade(socket));
                let map = move || {
                    let [ring, control] = &files[..] else {
                        return Err(MemoryError::Foreign("it did not arrive; raise `ulimit -n`"));
                    };
                    let (ring, control) =
                        (BroadcastReader::open(ring, lock)?, ControlBlock::open(control, lock)?);
                    Ok(LocalPublisher {
                        incarnation,
                        open_replay,
                        name,
                        timeout,
                        ring,
                        control,
                        slot,
                        status,
                    })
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
            ((Message::Decline, _), _) => Err(Errno::CANCELED),
            _ => Err(Errno::PROTO),
        }
    }
}

fn replays_through(socket: Weak<Socket>) -> OpenReplay {
    Arc::new(move |range| {
        let (ring, file) = ByteRing::create().map_err(|error| error.to_string())?;
        // The end of a publisher is told in another way.
        _ = socket
            .upgrade()
            .map(|it| it.send(&Message::Replay(range.start, range.end), &[file.as_fd()]));
        Ok(ring)
    })
}

impl Drop for ShmDiscovery {
    fn drop(&mut self) {
        self.connections.values().for_each(|it| _ = it.socket.send(&Message::Leave, &[]));
    }
}
