//! The wire format of control messages: a header, a body, and a tag over both.

use std::fmt;
use std::ops::RangeInclusive;

use borsh::{BorshDeserialize, BorshSerialize};
use spinwire_dataplane::base::{Cause, Nanos, Peer};
use spinwire_dataplane::link::LinkKind;

use crate::address::{Locator, NodeId, WorkerId};
use crate::key::{Secret, TAG_LEN};
use crate::limits::MOST_PEERS;

pub const VERSIONS: RangeInclusive<u8> = 2..=2;
/// The optional features that this release has. There are none yet.
pub const FEATURES: u64 = 0;

/// The most bytes in an [`Endpoint`]'s address.
pub const LONGEST_ENDPOINT: usize = 48;
pub const LONGEST_REASON: usize = 480;
/// Hellos and proposals are padded to this length, so that no answer is larger.
pub const PADDED_LEN: usize = 800;
pub const LONGEST_MESSAGE: usize = 1200;

const MAGIC: [u8; 4] = *b"SPWC";
const REFUSAL: u8 = 0;

/// The same in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Header {
    /// The sender's range in a hello or a refusal, and otherwise the agreed version twice.
    pub lowest_version: u8,
    pub highest_version: u8,
    pub from_initiator: bool,
    /// Whether the tag is made with the shared key, rather than the responder's secret.
    pub by_key: bool,
    /// Whether it was sent on the Unix socket, so that nobody can relay it from one to the other.
    pub local: bool,
    /// Random, and chosen by the initiator.
    pub connection: u64,
    pub sender: NodeId,
    pub receiver: NodeId,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Body {
    /// The only message without a tag.
    Refusal(Refusal),
    Hello(Hello),
    Challenge(Challenge),
    Proposal(Proposal),
    Welcome(Welcome),
    Decline(Decline),
    Ping(Heartbeat),
    Pong(Heartbeat),
    Goodbye(Goodbye),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Refusal {
    Version,
    WrongNode,
    NotListening,
    Key,
    /// Also the answer to a goodbye.
    NoConnection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Hello {
    pub from_worker: WorkerId,
    /// Ignored in contact by key, where the listener chooses.
    pub to_worker: WorkerId,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Challenge {
    pub worker: WorkerId,
    pub cookie: Cookie,
    pub offers: Vec<Endpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Cookie {
    pub issued: Nanos,
    pub tag: [u8; 16],
}

/// One port of a worker. Only its link knows what the address means.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Endpoint {
    pub link: LinkCode,
    pub address: Vec<u8>,
}

/// A link's number on the wire. Offers of links that we do not know are passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct LinkCode(pub u8);

impl LinkCode {
    pub const SHM: Self = Self(1);
    pub const VERBS: Self = Self(2);
    pub const UDP: Self = Self(3);
    /// Best first.
    pub const ALL: [(Self, LinkKind); 3] =
        [(Self::SHM, LinkKind::Shm), (Self::VERBS, LinkKind::Verbs), (Self::UDP, LinkKind::Udp)];

    pub fn kind(self) -> Option<LinkKind> {
        Self::ALL.iter().find(|(code, _)| *code == self).map(|(_, kind)| *kind)
    }
}

impl fmt::Display for LinkCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Some(kind) => kind.fmt(formatter),
            None => write!(formatter, "link {}", self.0),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Proposal {
    pub from_worker: WorkerId,
    pub to_worker: WorkerId,
    pub cookie: Cookie,
    pub watch: bool,
    pub link: LinkCode,
    pub terms: Terms,
    pub rails: Vec<Rail>,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Rail {
    /// Which of the responder's offers of this link, counted from 0.
    pub offer: u8,
    /// The initiator's end.
    pub address: Vec<u8>,
}

/// What each end tells the other of itself.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Terms {
    pub features: u64,
    /// No proposal that the sender has made so far has a higher one.
    pub serial: u64,
    /// What datagrams for the sender must carry.
    pub connection_id: ConnectionId,
    pub mtu: u16,
    pub checksum: bool,
    pub locator: Locator,
    pub name: String,
}

/// Names a connection on the data link. Its receiver chooses it: the low bits are the index by
/// which the receiver knows the sender, and the rest are random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    const INDEX_BITS: u32 = MOST_PEERS.ilog2();

    /// Never zero.
    pub fn new(peer: Peer, random: u64) -> Self {
        Self((random >> Self::INDEX_BITS).max(1) << Self::INDEX_BITS | peer.index() as u64)
    }

    pub fn index(self) -> u32 {
        self.0 as u32 % MOST_PEERS
    }
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Welcome {
    pub terms: Terms,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Decline {
    pub code: DeclineCode,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum DeclineCode {
    /// Another link may do.
    Link,
    NoWorker,
    Full,
    /// A job gives the addresses of workers that are yet to be made.
    NoWorkerYet,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Heartbeat {
    /// Rises with each ping. A pong repeats it.
    pub sequence: u64,
    /// The sender's timeout for this connection.
    pub timeout: Nanos,
    /// Asks the receiver to watch the connection too.
    pub watch: bool,
    /// Changes whenever the sender hears the receiver on the data link.
    pub heard: u64,
    /// How long the sender's worker has gone without a poll.
    pub unattended: Nanos,
    /// Whether even rescue cannot run that worker.
    pub occupied: bool,
    /// That worker's ports whose address has ever changed. Nobody else would tell the receiver.
    pub moved: Vec<Endpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Goodbye {
    pub reason: CloseReason,
    pub handled: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum CloseReason {
    Closed,
    Aborted,
    Dead,
    Unreachable,
    Protocol,
}

impl From<Cause> for CloseReason {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Closed => Self::Closed,
            Cause::Dead | Cause::Restarted => Self::Dead,
            Cause::Unreachable => Self::Unreachable,
            Cause::Protocol => Self::Protocol,
            _ => Self::Aborted,
        }
    }
}

/// Says how the versions of a message's sender differ from ours, and what to do.
pub fn version_mismatch(theirs: &Header, ours: &RangeInclusive<u8>) -> String {
    let show = |lowest: u8, highest: u8| match lowest == highest {
        true => format!("version {lowest}"),
        false => format!("versions {lowest} to {highest}"),
    };
    format!(
        "speaks protocol {}, and this end {}; upgrade Spinwire at {} end",
        show(theirs.lowest_version, theirs.highest_version),
        show(*ours.start(), *ours.end()),
        if theirs.highest_version < *ours.start() { "that" } else { "this" },
    )
}

/// Writes a message. Every body but a refusal needs `secret`.
pub fn encode(header: &Header, body: &Body, secret: Option<&Secret>) -> Vec<u8> {
    let mut bytes = borsh::to_vec(&(MAGIC, header, body)).expect("a vector takes any message");
    if matches!(body, Body::Hello(_) | Body::Proposal(_)) {
        bytes.resize(bytes.len().max(PADDED_LEN - TAG_LEN), 0);
    }
    if let Some(secret) = secret {
        bytes.extend(secret.tag(&bytes));
    }
    bytes
}

/// A datagram of which only the header has been read, and nothing is proven.
pub struct Sealed<'a> {
    pub header: Header,
    datagram: &'a [u8],
    /// All that follows the header.
    rest: &'a [u8],
}

impl<'a> Sealed<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let mut rest = datagram.strip_prefix(&MAGIC)?;
        let header = Header::deserialize(&mut rest).ok()?;
        // Even the smallest is as long as a refusal of it.
        (rest.len() >= 2 && datagram.len() <= LONGEST_MESSAGE).then_some(Self {
            header,
            datagram,
            rest,
        })
    }

    pub fn is_refusal(&self) -> bool {
        self.rest[0] == REFUSAL
    }

    pub fn refusal(&self) -> Option<Refusal> {
        borsh::from_slice(self.rest.strip_prefix(&[REFUSAL])?).ok()
    }

    /// Whether it claims to be a hello or a proposal, which need no connection.
    pub fn is_opening(&self) -> bool {
        self.header.from_initiator && matches!(self.rest[0], 1 | 3)
    }

    pub fn is_tagged_by(&self, secret: &Secret) -> bool {
        let parts = self.datagram.split_last_chunk::<TAG_LEN>();
        parts.is_some_and(|(signed, tag)| secret.verifies(signed, tag))
    }

    /// Bytes between the body and the tag are padding, or fields of a later release.
    pub fn body(&self) -> Option<Body> {
        let (mut bytes, _) = self.rest.split_last_chunk::<TAG_LEN>()?;
        Body::deserialize(&mut bytes).ok()
    }
}

/// Runs every parser of control messages on `datagram`, as if its tag were right.
pub fn fuzz(datagram: &[u8]) {
    let Some(sealed) = Sealed::parse(datagram) else { return };
    let secret = Secret::new(b"fuzz");
    let _ = (sealed.is_refusal(), sealed.refusal(), sealed.is_tagged_by(&secret));
    if let Some(body) = sealed.body() {
        let again = encode(&sealed.header, &body, Some(&secret));
        assert_eq!(Sealed::parse(&again).and_then(|sealed| sealed.body()), Some(body));
    }
}
