//! The wire format of control messages: a header, an encrypted body, and a tag over both.

use std::fmt;
use std::ops::RangeInclusive;

use borsh::{BorshDeserialize, BorshSerialize};
use spinwire_dataplane::base::{Cause, Nanos, Peer};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::wire::{Key, Nonce, TAG};

use crate::address::{Locator, NodeId, WorkerId};
use crate::key::Secret;
use crate::limits::MOST_PEERS;

pub const VERSIONS: RangeInclusive<u8> = 2..=2;
/// The optional features that this release has. There are none yet.
pub const FEATURES: u64 = 0;

/// The most bytes in an [`Endpoint`]'s address.
pub const LONGEST_ENDPOINT: usize = 48;
pub const LONGEST_REASON: usize = 480;
/// Hellos and proposals are padded to this length, so that no answer is larger.
pub const PADDED_LEN: usize = 800;
/// Or to this, which passes a hop of 576 bytes and has room for the usual answers.
pub const SHORT_PADDED_LEN: usize = 512;
pub const LONGEST_MESSAGE: usize = 1200;

const MAGIC: [u8; 4] = *b"SPWC";
const REFUSAL: u8 = 0;
const RESET: u8 = 9;
const LOCATE: u8 = 10;
/// The header with its magic, and the kind.
const FIXED_LEN: usize = 34;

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
    /// The node that is there has the secret, but not the connection.
    Reset(Locator),
    /// Sent from the caller's data port, with a rising sequence. Nothing answers it.
    Locate(u64),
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
    pub encryption: bool,
    /// A message of the key exchange, or nothing if there is none.
    pub exchange: Vec<u8>,
    pub locator: Locator,
    pub name: String,
}

/// Names a connection on the data link. Its receiver chooses it: the low bits are the index by
/// which the receiver knows the sender, the top bit is set in the initiator's, and the rest are random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    const INDEX_BITS: u32 = MOST_PEERS.ilog2();
    /// On a shared port, this byte is not random, but the number of the receiver's worker.
    pub const STEERING_BYTE: usize = 3;

    /// Never zero.
    pub fn new(peer: Peer, initiator: bool, random: u64) -> Self {
        let random = (random >> (Self::INDEX_BITS + 1)).max(1) << Self::INDEX_BITS;
        Self(u64::from(initiator) << 63 | random | peer.index() as u64)
    }

    pub fn steered(self, steering: Option<u8>) -> Self {
        let mut bytes = self.0.to_le_bytes();
        bytes[Self::STEERING_BYTE] = steering.unwrap_or(bytes[Self::STEERING_BYTE]);
        Self(u64::from_le_bytes(bytes))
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

pub type KeyProof = [u8; 8];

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
    /// On a connection by key, one for each key that the sender has.
    pub key_proofs: Vec<KeyProof>,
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
    KeyDropped,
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

/// The key of one connection's messages.
pub fn control_key(secret: &Secret, connection: u64) -> Key {
    Key(secret.short_tag(&[&b"spinwire control"[..], &connection.to_le_bytes()].concat()))
}

pub fn encode_refusal(header: &Header, refusal: Refusal) -> Vec<u8> {
    borsh::to_vec(&(MAGIC, header, Body::Refusal(refusal))).expect("a vector takes any message")
}

/// Writes any message but a refusal. `name` is that of the credential, and stays in the clear.
pub fn encode(header: &Header, name: &str, body: &Body, secret: &Secret) -> Vec<u8> {
    encode_padded(header, name, (body, PADDED_LEN), secret)
}

/// The same, with the length of a hello or a proposal.
pub fn encode_padded(
    header: &Header,
    name: &str,
    (body, padded): (&Body, usize),
    secret: &Secret,
) -> Vec<u8> {
    let mut bytes = borsh::to_vec(&(MAGIC, header, body)).expect("a vector takes any message");
    let clear = [&[name.len() as u8], name.as_bytes(), &[0; size_of::<Nonce>()]].concat();
    let clear_len = FIXED_LEN + clear.len();
    bytes.splice(FIXED_LEN..FIXED_LEN, clear);
    let least = if matches!(body, Body::Hello(_) | Body::Proposal(_)) { padded } else { 0 };
    bytes.resize(least.max(bytes.len() + TAG), 0);
    // Only the same message gets the same nonce, so no count has to be kept.
    let nonce = secret.short_tag(&bytes);
    bytes[clear_len - size_of::<Nonce>()..clear_len].copy_from_slice(&nonce);
    control_key(secret, header.connection).seal(Nonce::from_le_bytes(nonce), &mut bytes, clear_len);
    bytes
}

/// A datagram of which only the header has been read, and nothing is proven.
pub struct Sealed<'a> {
    pub header: Header,
    datagram: &'a [u8],
    kind: u8,
    /// All that follows the kind.
    rest: &'a [u8],
}

impl<'a> Sealed<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let mut rest = datagram.strip_prefix(&MAGIC)?;
        let (header, kind) = BorshDeserialize::deserialize(&mut rest).ok()?;
        // Even the smallest is as long as a refusal of it.
        let is_sound = !rest.is_empty() && datagram.len() <= LONGEST_MESSAGE;
        is_sound.then_some(Self { header, datagram, kind, rest })
    }

    pub fn is_refusal(&self) -> bool {
        self.kind == REFUSAL
    }

    pub fn is_reset(&self) -> bool {
        self.kind == RESET
    }

    pub fn is_locate(&self) -> bool {
        self.kind == LOCATE
    }

    pub fn refusal(&self) -> Option<Refusal> {
        borsh::from_slice(self.rest).ok()
    }

    /// Whether it claims to be a hello or a proposal, which need no connection.
    pub fn is_opening(&self) -> bool {
        self.header.from_initiator && matches!(self.kind, 1 | 3)
    }

    /// The name of the credential that it claims to be under, which is empty for any other secret.
    pub fn name(&self) -> Option<&'a str> {
        str::from_utf8(self.rest[1..].get(..self.rest[0].into())?).ok()
    }

    /// The datagram with its body in the clear, and where that starts, if `key` has sealed it.
    pub fn decrypt(&self, key: &Key) -> Option<(Vec<u8>, usize)> {
        let nonce_at = FIXED_LEN + 1 + self.name()?.len();
        let nonce = Nonce::from_le_bytes(*self.datagram[nonce_at..].first_chunk()?);
        let (mut bytes, start) = (self.datagram.to_vec(), nonce_at + size_of::<Nonce>());
        key.open(nonce, &mut bytes, start).then_some((bytes, start))
    }

    /// Nothing unless `secret` has sealed it, and then its body unless that is malformed. Bytes after the
    /// body are padding, or fields of a later release.
    pub fn open(&self, secret: &Secret) -> Option<Option<Body>> {
        let (bytes, start) = self.decrypt(&control_key(secret, self.header.connection))?;
        Some(self.body(&bytes[start..bytes.len() - TAG]))
    }

    fn body(&self, fields: &[u8]) -> Option<Body> {
        Body::deserialize(&mut &[&[self.kind], fields].concat()[..]).ok()
    }
}

/// Runs every parser of control messages on `datagram`, and on what follows its kind as if that had been
/// decrypted.
pub fn fuzz(datagram: &[u8]) {
    let Some(sealed) = Sealed::parse(datagram) else { return };
    let secret = Secret::new(b"fuzz");
    let _ = (sealed.refusal(), sealed.open(&secret));
    if let Some(body) = sealed.body(sealed.rest) {
        let again = encode(&sealed.header, "a name", &body, &secret);
        if let Some(again) = Sealed::parse(&again) {
            assert_eq!((again.name(), again.open(&secret)), (Some("a name"), Some(Some(body))));
        }
    }
}
