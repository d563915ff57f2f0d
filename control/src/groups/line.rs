//! The Unix sockets by which subscribers find the publishers on their host, and what is said there.
//!
//! A publisher listens at the first free one of its group's doors, and subscribers keep trying them
//! all. Each end proves the key before it is given anything. The line then stays open, so that
//! either learns at once of the other's death.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Release};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use spinwire_dataplane::base::Nanos;
use spinwire_dataplane::wire::group::VERSION;

use crate::key::{Secret, TAG_LEN};

/// The publishers of one group on one host that can share their rings.
pub const DOORS: u32 = 32;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub type Nonce = [u8; 16];

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Word {
    Knock {
        nonce: Nonce,
    },
    Challenge {
        nonce: Nonce,
        proof: [u8; TAG_LEN],
    },
    /// With the subscriber's doorbell.
    Application {
        proof: [u8; TAG_LEN],
        applicant: Applicant,
    },
    /// With the ring and the control.
    Offer {
        epoch: u64,
        name: String,
        timeout: Nanos,
        slot: u8,
    },
    /// The subscriber cannot map them.
    Decline,
}

/// Runs the parser on `bytes`.
pub fn fuzz(bytes: &[u8]) {
    if let Ok(word) = Word::try_from_slice(bytes) {
        assert_eq!(borsh::to_vec(&word).expect("a vector takes it"), bytes);
    }
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Applicant {
    pub id: u64,
    pub name: String,
    pub timeout: Nanos,
    pub wanted: u64,
    /// When it subscribed, on `CLOCK_MONOTONIC`.
    pub since: Nanos,
}

/// One group's doors. Those with another key or version have others.
#[derive(Clone)]
pub struct Doors {
    key: Secret,
    prefix: String,
}

impl Doors {
    pub fn new(key: Secret, group: SocketAddrV4) -> Self {
        let tag = key.tag(format!("spinwire doors {VERSION} {group}").as_bytes());
        let hex: String = tag[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { key, prefix: format!("spinwire/group/{hex}") }
    }

    fn name(&self, door: u32) -> String {
        format!("{}/{door}", self.prefix)
    }

    pub fn address(&self, door: u32) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(self.name(door).as_bytes()).expect("a short name")
    }

    /// It names the door, so that one who listens at another cannot pass a proof on.
    fn claim(&self, speaker: &str, door: u32, nonces: &[Nonce; 2]) -> Vec<u8> {
        [format!("{speaker} at {}", self.name(door)).as_bytes(), nonces.as_flattened()].concat()
    }

    pub fn proof(&self, speaker: &str, door: u32, nonces: &[Nonce; 2]) -> [u8; TAG_LEN] {
        self.key.tag(&self.claim(speaker, door, nonces))
    }

    pub fn verifies(&self, speaker: &str, door: u32, nonces: &[Nonce; 2], proof: &[u8]) -> bool {
        self.key.verifies(&self.claim(speaker, door, nonces), proof)
    }
}

pub fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// The way into the switchboard's epoll set for one publisher or subscriber.
#[derive(Clone)]
pub struct Jack {
    pub epoll: Arc<OwnedFd>,
    pub desk: u32,
}

impl Jack {
    pub fn token(&self, line: u32) -> EventData {
        EventData::new_u64(u64::from(self.desk) << 32 | u64::from(line))
    }

    pub fn plug(&self, socket: OwnedFd, line: u32, flags: EventFlags) -> Result<Line> {
        epoll::add(&self.epoll, &socket, self.token(line), flags)?;
        Ok(Line { socket, epoll: self.epoll.clone(), is_gone: Arc::default() })
    }
}

/// A socket that is watched for as long as it lasts.
pub struct Line {
    socket: OwnedFd,
    epoll: Arc<OwnedFd>,
    pub is_gone: Arc<AtomicBool>,
}

impl Line {
    pub fn say(&self, word: &Word, files: &[BorrowedFd<'_>]) -> Result<()> {
        let bytes = borsh::to_vec(word).expect("a vector takes it");
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// The error is [`Errno::AGAIN`] if nothing has been said. Any other ends the line.
    pub fn hear(&self) -> Result<(Word, Vec<OwnedFd>)> {
        let mut bytes = [0; 256];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = net::recvmsg(self, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let files = files.collect();
        Ok((Word::try_from_slice(&bytes[..len]).map_err(|_| Errno::PROTO)?, files))
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.is_gone.store(true, Release);
        // A forked child may hold the socket, and then closing it would do neither.
        let _ = epoll::delete(&self.epoll, &self.socket);
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}
