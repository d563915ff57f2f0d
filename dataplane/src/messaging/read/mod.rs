//! Large messages by RDMA READ.
//!
//! A receiver that could have read a message opens a reliable connection to its sender, and reads
//! the later ones. Each is read in parts, which both ends register only for that READ, so a poll's
//! work and the pinned memory are bounded whatever the size. Every failure has the one cure: the
//! connection is closed, and its transfers start again in chunks.

mod cache;
mod lender;
mod pair;
mod reader;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::cache::ReadCache;
use self::lender::Lender;
use self::pair::{Fault, Pair};
use self::reader::Reader;
pub use self::reader::Reading;
use super::Messenger;
use super::session::Path;
use crate::base::{MILLISECOND, Nanos, Peer};
use crate::link::verbs::{PathAttributes, ReliablePair, Role};
use crate::transport::{Connection, Network};
use crate::wire::{Kind, PairEnd, PairTerms, PartKey, PartRequest, Record, RecordHeader};

/// The most that is registered at once, and so the longest READ.
const PART: usize = 2 << 20;
/// Parts under way on one connection.
const SLOTS: usize = ReliablePair::DEPTH;
/// The wait before a connection is opened again. It doubles until a READ has succeeded.
const FIRST_PAUSE: Nanos = 1000 * MILLISECOND;
const LONGEST_PAUSE: Nanos = 32 * FIRST_PAUSE;
/// Bytes of records that may wait for the control lane. A correct peer never causes a quarter.
const MAX_OUTBOX: usize = 4096;

/// One peer's reliable connections. A peer that has needed none costs a word.
#[derive(Default)]
pub struct Reads(Option<Box<Pairs>>);

/// Each direction has its own, so the two ends never race to open the same one.
#[derive(Default)]
struct Pairs {
    reader: Option<Reader>,
    lender: Option<Lender>,
    wants_reader: bool,
    last_id: u32,
    pause: Nanos,
    paused_until: Nanos,
    outbox: Outbox,
}

#[derive(Default)]
struct Outbox(Vec<u8>);

impl Outbox {
    fn push(&mut self, kind: u8, body: &(impl IntoBytes + Immutable)) {
        let (start, body) = (self.0.len(), body.as_bytes());
        self.0.resize(start + RecordHeader::size_for(body.len()), 0);
        Record::lay_out(&mut self.0[start..], kind, 0, body.len()).copy_from_slice(body);
    }

    fn send(&mut self, path: &mut Path, network: &mut Network) -> usize {
        let mut sent = 0;
        while let Some(Record { header, body }) = Record::parse(&self.0)
            && path.send_control(header.kind(), body, network)
        {
            self.0.drain(..header.stride());
            sent += 1;
        }
        sent
    }
}

impl Reads {
    /// Whether a reliable connection is open, or its end is yet to be told.
    pub fn any(&self) -> bool {
        let is_open = |pairs: &Pairs| pairs.reader.is_some() || pairs.lender.is_some();
        self.is_busy() || self.0.as_deref().is_some_and(is_open)
    }

    /// Starts to read a message if the connection is ready, and otherwise asks for one.
    pub fn begin(&mut self, connection: &Connection, network: &Network) -> Option<Reading> {
        // A READ would take one rail, and notice its loss late. Chunks are striped over all.
        if !connection.capabilities(network).reads_remote_memory
            || connection.rail_states().len() > 1
        {
            return None;
        }
        let pairs = self.0.get_or_insert_default();
        pairs.wants_reader = pairs.reader.is_none() && network.now >= pairs.paused_until;
        pairs.reader.as_mut()?.begin(network.now)
    }

    /// Moves on the reading of the send that the peer calls `sender`. Returns the bytes that have
    /// landed, or nothing after a failure. With all of them or after a failure, no READ can still
    /// write to `to`.
    pub fn step(&mut self, reading: &mut Reading, sender: u64, to: &mut [u8]) -> Option<usize> {
        match self.0.as_deref_mut() {
            Some(Pairs { reader: Some(reader), outbox, .. }) if reader.carries(reading) => {
                Some(reader.step(reading, sender, to, outbox))
            }
            _ => None,
        }
    }

    /// Withdraws every key to the send that we call `sender`.
    #[inline]
    pub fn revoke(&mut self, sender: u64) {
        if let Some(Pairs { lender: Some(lender), .. }) = self.0.as_deref_mut() {
            lender.revoke(sender);
        }
    }

    /// Whether the next poll has something to do or to look for, apart from transfers.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.0.as_deref().is_some_and(Pairs::is_busy)
    }
}

impl Pairs {
    fn is_busy(&self) -> bool {
        !self.outbox.0.is_empty()
            || self.reader.as_ref().is_some_and(|reader| reader.pair.is_away())
            || self.lender.as_ref().is_some_and(Lender::is_busy)
    }

    fn is_open(&self, role: Role, id: u32) -> bool {
        match role {
            Role::Reader => self.reader.as_ref().is_some_and(|reader| reader.pair.id == id),
            Role::Lender => self.lender.as_ref().is_some_and(|lender| lender.pair.id == id),
        }
    }

    /// Deregisters the connection's memory and tells the peer. The rest is the caller's to destroy.
    fn close(&mut self, role: Role, now: Nanos) -> Option<Pair> {
        let (pair, kind) = match role {
            Role::Reader => {
                let reader = self.reader.take()?;
                let doubled = if reader.has_read { 0 } else { 2 * self.pause };
                self.pause = doubled.clamp(FIRST_PAUSE, LONGEST_PAUSE);
                self.paused_until = now + self.pause;
                (reader.into_pair(), Kind::READ_CLOSE)
            }
            Role::Lender => (self.lender.take()?.into_pair(), Kind::READ_REFUSE),
        };
        self.outbox.push(kind, &PairEnd { pair: pair.id.into() });
        Some(pair)
    }
}

impl Messenger {
    fn pairs(&mut self, peer: Peer) -> Option<&mut Pairs> {
        self.peers.session(peer)?.reads.0.as_deref_mut()
    }

    /// The path of one of the peer's rails, if it is a verbs rail.
    fn way(&mut self, peer: Peer, rail: u8) -> Option<PathAttributes> {
        let connection = self.peers.connection(peer)?;
        let (transmitter, to) = connection.rail(rail.into(), &self.network)?;
        transmitter.path_to(to, connection.mtu())
    }

    /// Moves the peer's connections on by one bounded step.
    #[inline(always)]
    pub(super) fn advance_reads(&mut self, peer: Peer) -> usize {
        if self.pairs(peer).is_some() { self.advance_pairs(peer) } else { 0 }
    }

    #[inline(never)]
    fn advance_pairs(&mut self, peer: Peer) -> usize {
        if self.pairs(peer).is_some_and(|pairs| std::mem::take(&mut pairs.wants_reader)) {
            self.open_reader(peer);
        }
        let mut work = 0;
        for role in [Role::Reader, Role::Lender] {
            work += self.advance_pair(peer, role).unwrap_or_else(|fault| {
                self.report(&fault);
                self.close_pair(peer, role);
                1
            });
        }
        if let Some(session) = self.peers.session(peer)
            && let Some(pairs) = &mut session.reads.0
        {
            work += pairs.outbox.send(&mut session.path, &mut self.network);
        }
        work
    }

    fn advance_pair(&mut self, peer: Peer, role: Role) -> Result<usize, Fault> {
        let pairs = self.peers.session(peer).and_then(|session| session.reads.0.as_deref_mut());
        match (role, pairs) {
            (Role::Reader, Some(Pairs { reader: Some(reader), outbox, .. })) => {
                reader.advance(outbox, &self.network)
            }
            (Role::Lender, Some(Pairs { lender: Some(lender), outbox, .. })) => {
                lender.advance(peer, &mut self.operations, outbox, &self.network)
            }
            _ => Ok(0),
        }
    }

    fn open_reader(&mut self, peer: Peer) -> Option<()> {
        let rail = self.peers.connection(peer)?.best_rail() as u8;
        let way = self.way(peer, rail)?;
        self.admit(peer, Role::Reader).then_some(())?;
        let (now, job) = (self.network.now, self.set_up(|| ReliablePair::new(way, Role::Reader)));
        let pairs = self.pairs(peer)?;
        pairs.last_id = pairs.last_id.wrapping_add(1);
        pairs.reader = Some(Reader::new(Pair::new(pairs.last_id, rail, job, now)));
        Some(())
    }

    /// Takes in a record about reading. False if the protocol does not allow it. One about a
    /// connection that has been closed is allowed, as it may have crossed the news.
    #[inline(never)]
    pub(super) fn on_read_record(&mut self, peer: Peer, kind: u8, body: &[u8]) -> bool {
        if self.way(peer, 0).is_none() {
            return false;
        }
        self.activate(peer);
        let session = self.peers.session(peer).expect("it has a way");
        if session.reads.0.get_or_insert_default().outbox.0.len() > MAX_OUTBOX {
            return false;
        }
        let taken = match kind {
            Kind::READ_OPEN => parse(body).and_then(|terms| self.on_open(peer, terms)),
            Kind::READ_ACCEPT => parse(body).and_then(|terms| self.on_accept(peer, terms)),
            Kind::READ_CLOSE => parse(body).and_then(|end| self.on_end(peer, Role::Lender, end)),
            Kind::READ_REFUSE => parse(body).and_then(|end| self.on_end(peer, Role::Reader, end)),
            Kind::READ_REQUEST => parse(body).and_then(|part| self.on_request(peer, part)),
            Kind::READ_KEY => parse(body).and_then(|key| self.on_key(peer, key)),
            _ => None,
        };
        taken.is_some()
    }

    fn on_open(&mut self, peer: Peer, record: PairTerms) -> Option<()> {
        let (theirs, way) = (pair::terms_in(&record)?, self.way(peer, record.rail)?);
        self.close_pair(peer, Role::Lender);
        if self.admit(peer, Role::Lender) {
            let job = self.set_up(move || ReliablePair::new(way, Role::Lender)?.connect(theirs));
            let pair = Pair::new(record.pair.get(), record.rail, job, self.network.now);
            self.pairs(peer)?.lender = Some(Lender::new(pair));
        } else {
            self.pairs(peer)?.outbox.push(Kind::READ_REFUSE, &PairEnd { pair: record.pair });
        }
        Some(())
    }

    fn on_accept(&mut self, peer: Peer, record: PairTerms) -> Option<()> {
        let (theirs, pairs) = (pair::terms_in(&record)?, self.pairs(peer)?);
        if pairs.is_open(Role::Reader, record.pair.get()) {
            let queue = pairs.reader.as_mut()?.pair.take_unconnected()?;
            let job = self.set_up(move || queue.connect(theirs));
            self.pairs(peer)?.reader.as_mut()?.pair.await_job(job);
        }
        Some(())
    }

    fn on_end(&mut self, peer: Peer, role: Role, end: PairEnd) -> Option<()> {
        if self.pairs(peer)?.is_open(role, end.pair.get()) {
            self.close_pair(peer, role);
        }
        Some(())
    }

    fn on_request(&mut self, peer: Peer, request: PartRequest) -> Option<()> {
        let pairs = self.pairs(peer)?;
        if pairs.is_open(Role::Lender, request.pair.get()) {
            return pairs.lender.as_mut()?.on_request(request);
        }
        pairs.outbox.push(Kind::READ_REFUSE, &PairEnd { pair: request.pair });
        Some(())
    }

    fn on_key(&mut self, peer: Peer, key: PartKey) -> Option<()> {
        let pairs = self.pairs(peer)?;
        if pairs.is_open(Role::Reader, key.pair.get()) {
            return pairs.reader.as_mut()?.on_key(&key);
        }
        Some(())
    }

    /// From here on the peer can read none of our buffers, and no READ can write to one.
    pub(super) fn end_reads(&mut self, peer: Peer) {
        self.close_pair(peer, Role::Reader);
        self.close_pair(peer, Role::Lender);
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_bytes(body).ok()
}
