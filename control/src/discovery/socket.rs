//! The Unix sockets between publishers and subscribers on one host, and their messages.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use spinwire_dataplane::base::{MILLISECOND, Nanos};
use spinwire_dataplane::multicast::RingStatus;
use spinwire_dataplane::wire::group::VERSION;

/// The nodes on one host that can share rings.
pub const MOST_NODES: u16 = 512;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Callers who have yet to say what they want or to prove a key, and how long each may take.
pub const MOST_UNPROVEN: usize = 64;
pub const PATIENCE: Nanos = 1000 * MILLISECOND;

/// The token of all the network feeds of one publisher or subscriber.
pub const FEEDS: u32 = u32::MAX;

/// Room for the proofs of as many keys as an end can have.
const LONGEST_MESSAGE: usize = 2048;

pub type Nonce = [u8; 16];

#[derive(BorshSerialize, BorshDeserialize)]
pub struct Proof {
    /// The id of a group key.
    pub key: u32,
    pub bytes: Vec<u8>,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Message {
    Hello(Nonce),
    /// None at all is a refusal.
    Proofs(Vec<Proof>),
    /// With the subscriber's doorbell.
    Join(JoinRequest),
    /// With the ring and its control block.
    Offer {
        epoch: u64,
        term: u64,
        first: u64,
        name: String,
        timeout: Nanos,
        slot: u8,
    },
    /// The subscriber cannot map them, or the publisher cannot spare the descriptors.
    Decline,
    /// The subscriber is ending, perhaps before it has seen its slot.
    Leave,
    /// A node's first and only kind of message to another, from the socket with this index.
    Adverts(u16, Vec<Advert>),
    /// A subscriber's first message: the group and the entry of the publisher that it wants.
    Open(String, u32),
    /// With a ring, for the messages from one number up to another.
    Replay(u64, u64),
}

/// A publisher or a subscriber of a node.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Advert {
    pub group: String,
    pub entry: u32,
    pub is_publisher: bool,
}

/// Runs the parser on `bytes`.
pub fn fuzz(bytes: &[u8]) {
    if let Ok(message) = Message::try_from_slice(bytes) {
        assert_eq!(borsh::to_vec(&message).expect("a vector takes it"), bytes);
    }
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct JoinRequest {
    pub id: u64,
    pub name: String,
    pub timeout: Nanos,
    pub wanted: u64,
    /// When it subscribed, on `CLOCK_MONOTONIC`.
    pub since: Nanos,
    pub is_observer: bool,
}

fn name(node: u16) -> String {
    format!("spinwire/groups/{VERSION}/{node}")
}

pub fn address(node: u16) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(name(node).as_bytes()).expect("a short name")
}

/// What the two ends of a connection to the socket of `node` prove their keys for.
pub fn subject(node: u16, group: SocketAddr) -> String {
    format!("{}/{group}", name(node))
}

/// Rings leave half of the process's descriptors to the program, where the network can take their place.
/// A new descriptor is the lowest free one, so its number tells how many are in use. A ring that
/// `is_begun` may take another quarter, or what it has would be wasted.
pub fn check_spare(new: impl AsFd, is_begun: bool) -> std::result::Result<(), String> {
    match rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        Some(limit) if new.as_fd().as_raw_fd() as u64 >= limit / 4 * (2 + u64::from(is_begun)) => {
            Err(format!(
                "further groups reach this host by the network and not by rings, as half of its \
             {limit} descriptors are in use; raise `ulimit -n`"
            ))
        }
        _ => Ok(()),
    }
}

pub fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// Adds the sockets of one publisher or subscriber to the reactor's epoll set.
#[derive(Clone)]
pub struct Registration {
    pub epoll: Arc<OwnedFd>,
    pub entry: u32,
}

impl Registration {
    /// For a new entry, which is never zero.
    pub fn new(epoll: Arc<OwnedFd>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self { epoll, entry: COUNT.fetch_add(1, Relaxed) % u32::MAX + 1 }
    }

    fn token(&self, id: u32) -> EventData {
        EventData::new_u64(u64::from(self.entry) << 32 | u64::from(id))
    }

    /// Has the worker's doorbell rung once, when `feed` is readable.
    pub fn watch_feed(&self, feed: BorrowedFd<'_>) {
        let (token, once) = (self.token(FEEDS), EventFlags::IN | EventFlags::ONESHOT);
        // If neither works, the worker still wakes for its timers.
        let _ = epoll::modify(&self.epoll, feed, token, once)
            .or_else(|_| epoll::add(&self.epoll, feed, token, once));
    }

    /// Takes over a socket that another entry has added.
    pub fn adopt(&self, socket: &Socket, id: u32) -> Result<()> {
        epoll::modify(&self.epoll, socket, self.token(id), EventFlags::IN)
    }

    pub fn add(&self, socket: OwnedFd, id: u32, flags: EventFlags) -> Result<Socket> {
        epoll::add(&self.epoll, &socket, self.token(id), flags)?;
        Ok(Socket { socket, epoll: self.epoll.clone(), status: Arc::default() })
    }
}

/// A socket that is watched for as long as it lasts.
pub struct Socket {
    socket: OwnedFd,
    epoll: Arc<OwnedFd>,
    pub status: Arc<RingStatus>,
}

pub fn send(socket: impl AsFd, message: &Message, files: &[BorrowedFd<'_>]) -> Result<()> {
    let bytes = borsh::to_vec(message).expect("a vector takes it");
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

impl Socket {
    pub fn send(&self, message: &Message, files: &[BorrowedFd<'_>]) -> Result<()> {
        send(self, message, files)
    }

    pub fn is_readable(&self) -> bool {
        rustix::io::ioctl_fionread(self).is_ok_and(|len| len > 0)
    }

    /// The error is [`Errno::AGAIN`] if nothing has come. Any other ends the connection.
    pub fn receive(&self) -> Result<(Message, Vec<OwnedFd>)> {
        let mut bytes = [0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = net::recvmsg(self, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let files = files.collect();
        Ok((Message::try_from_slice(&bytes[..len]).map_err(|_| Errno::PROTO)?, files))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.status.set_gone();
        // A forked child may hold the socket, and then closing it would do neither.
        let _ = epoll::delete(&self.epoll, &self.socket);
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}
