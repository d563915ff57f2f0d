//! The Unix sockets between publishers and subscribers on one host, and their messages.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use spinwire_dataplane::base::Nanos;
use spinwire_dataplane::multicast::RingStatus;
use spinwire_dataplane::wire::group::VERSION;

/// The publishers of one group on one host that can share their rings.
pub const MOST_PUBLISHERS: u32 = 32;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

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
        name: String,
        timeout: Nanos,
        slot: u8,
    },
    /// The subscriber cannot map them.
    Decline,
    /// The subscriber is ending, perhaps before it has seen its slot.
    Leave,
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
}

/// One group's socket names. They are the same under every key, so that keys can change.
pub struct SocketNames(pub SocketAddrV4);

impl SocketNames {
    pub fn name(&self, index: u32) -> String {
        format!("spinwire/group/{VERSION}/{}/{index}", self.0)
    }

    pub fn address(&self, index: u32) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(self.name(index).as_bytes()).expect("a short name")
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

impl Socket {
    pub fn send(&self, message: &Message, files: &[BorrowedFd<'_>]) -> Result<()> {
        let bytes = borsh::to_vec(message).expect("a vector takes it");
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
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
