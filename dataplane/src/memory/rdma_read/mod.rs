//! Large messages by RDMA READ.
//!
//! A receiver that could have read a message opens a reliable connection to its sender, and reads
//! the later ones. Each is read in parts, which both ends register only for that READ, so a poll's
//! work and the pinned memory are bounded whatever the size. Every failure has the one cure: the
//! connection is closed, and its transfers start again in chunks.

mod helpers;
mod lender;
mod pair;
mod reader;

use std::collections::BTreeMap;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::helpers::Helpers;
use self::lender::Lender;
use self::pair::Pair;
use self::reader::Reader;
pub use self::reader::Reading;
use crate::base::{Counter, MILLISECOND, Nanos, Peer};
use crate::conduit::{Conduit, Io};
use crate::link::verbs::{PathAttributes, ReliablePair, Role};
use crate::wire::{Kind, PairEnd, PairTerms, PartKey, PartRequest, Record, RecordQueue};

/// The most that is registered at once, and so the longest READ.
const PART: usize = 2 << 20;
/// Parts under way on one connection.
const SLOTS: usize = ReliablePair::DEPTH;
/// The wait before a connection is opened again. It doubles until a READ has succeeded.
const FIRST_PAUSE: Nanos = 1000 * MILLISECOND;
const LONGEST_PAUSE: Nanos = 32 * FIRST_PAUSE;
/// A connection used more lately than this is not evicted. Otherwise a round of one peer too many
/// would have each evicted just before its turn.
const IDLE: Nanos = 1000 * MILLISECOND;
/// Bytes of records that may wait for the side lane. A correct peer never causes a quarter.
const MAX_OUTBOX: usize = 4096;

/// All of a worker's reliable connections.
#[derive(Default)]
pub struct Reads {
    peers: BTreeMap<Peer, Pairs>,
    open: Vec<(Peer, Role)>,
    helpers: Helpers,
    /// Peers that have lost a connection to another, and must be [advanced](Self::advance) to learn it.
    pub evicted: Vec<Peer>,
}

/// One peer's connections. Each direction has its own, so the two ends never race to open one.
#[derive(Default)]
struct Pairs {
    reader: Option<Box<Reader>>,
    lender: Option<Box<Lender>>,
    last_id: u32,
    pause: Nanos,
    paused_until: Nanos,
    outbox: Outbox,
}

#[derive(Default)]
struct Outbox(RecordQueue);

impl Outbox {
    fn push(&mut self, kind: u8, body: &(impl IntoBytes + Immutable)) {
        self.0.push(kind, 0, size_of_val(body)).copy_from_slice(body.as_bytes());
    }
}

impl Pairs {
    fn id(&self, role: Role) -> Option<u32> {
        match role {
            Role::Reader => self.reader.as_ref().map(|reader| reader.pair.id),
            Role::Lender => self.lender.as_ref().map(|lender| lender.pair.id),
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

impl Reads {
    /// Whether a connection with `peer` is open, or its end is yet to be told.
    pub fn is_open(&self, peer: Peer) -> bool {
        self.is_busy(peer) || self.open.iter().any(|&(holder, _)| holder == peer)
    }

    /// Whether the next poll has something to do or to look for, apart from transfers.
    pub fn is_busy(&self, peer: Peer) -> bool {
        self.peers.get(&peer).is_some_and(|pairs| {
            !pairs.outbox.0.is_empty()
                || pairs.reader.as_ref().is_some_and(|reader| reader.pair.is_away())
                || pairs.lender.as_ref().is_some_and(|lender| lender.is_busy())
        })
    }

    /// Starts to read a message if the connection is ready, and otherwise opens one for the next.
    pub fn begin(&mut self, peer: Peer, conduit: &Conduit, io: &Io) -> Option<Reading> {
        // A READ would take one rail, and notice its loss late. Chunks are striped over all.
        conduit.datagram().filter(|connection| connection.rails().count() == 1)?;
        let path = path_of(conduit, 0, io)?;
        let pairs = self.peers.entry(peer).or_default();
        if let Some(reader) = &mut pairs.reader {
            return reader.begin(io.now);
        } else if io.now >= pairs.paused_until && self.admit(peer, Role::Reader, io) {
            let job = self.helpers.set_up(|| ReliablePair::new(path, Role::Reader), io);
            let pairs = self.peers.get_mut(&peer)?;
            pairs.last_id = pairs.last_id.wrapping_add(1);
            pairs.reader = Some(Box::new(Reader::new(Pair::new(pairs.last_id, 0, job, io.now))));
        }
        None
    }

    /// Moves on the reading of a message. Returns the bytes that have landed, or nothing after a
    /// failure. With all of them or after a failure, no READ can still write to `to`.
    pub fn step(
        &mut self,
        peer: Peer,
        reading: &mut Reading,
        message: u64,
        to: &mut [u8],
    ) -> Option<usize> {
        let Pairs { reader, outbox, .. } = self.peers.get_mut(&peer)?;
        let reader = reader.as_mut().filter(|reader| reader.carries(reading))?;
        Some(reader.step(reading, message, to, outbox))
    }

    /// Withdraws every key to a message of ours.
    pub fn revoke(&mut self, peer: Peer, message: u64) {
        if let Some(Pairs { lender: Some(lender), .. }) = self.peers.get_mut(&peer) {
            lender.revoke(message);
        }
    }

    /// Moves the peer's connections on by one bounded step. `bytes_of` finds a message that waits for it.
    pub fn advance<'a>(
        &mut self,
        peer: Peer,
        bytes_of: impl Fn(u64) -> Option<&'a [u8]>,
        conduit: &mut Conduit,
        io: &mut Io,
    ) -> usize {
        let Some(Pairs { reader, lender, outbox, .. }) = self.peers.get_mut(&peer) else {
            return 0;
        };
        let read = reader.as_mut().map_or(Ok(0), |reader| reader.advance(outbox, io));
        let lent = lender.as_mut().map_or(Ok(0), |lender| lender.advance(bytes_of, outbox, io));
        let mut work = 0;
        for (role, outcome) in [(Role::Reader, read), (Role::Lender, lent)] {
            work += outcome.unwrap_or_else(|fault| {
                self.helpers.report(&fault, io);
                self.close(peer, role, io);
                1
            });
        }
        let Outbox(outbox) = &mut self.peers.entry(peer).or_default().outbox;
        while let Some(Record { header, body }) = outbox.front()
            && conduit.send_control(header.kind(), body, io)
        {
            outbox.pop();
            work += 1;
        }
        work
    }

    /// Takes in a record about reading. False if the protocol does not allow it. One about a
    /// connection that has been closed is allowed, as it may have crossed the news.
    pub fn on_record(&mut self, peer: Peer, record: Record, conduit: &Conduit, io: &Io) -> bool {
        path_of(conduit, 0, io).and_then(|_| self.take_in(peer, record, conduit, io)).is_some()
    }

    fn take_in(&mut self, peer: Peer, record: Record, conduit: &Conduit, io: &Io) -> Option<()> {
        let (pairs, body) = (self.peers.entry(peer).or_default(), record.body);
        (pairs.outbox.0.len() <= MAX_OUTBOX).then_some(())?;
        let kind = record.header.kind();
        let role = match kind {
            Kind::READ_OPEN | Kind::READ_CLOSE | Kind::READ_REQUEST => Role::Lender,
            _ => Role::Reader,
        };
        // Every such record starts with the number of its connection.
        let (end, _) = PairEnd::read_from_prefix(body).ok()?;
        let is_open = pairs.id(role) == Some(end.pair.get());
        match kind {
            Kind::READ_OPEN => return self.accept(peer, parse(body)?, conduit, io),
            Kind::READ_ACCEPT if is_open => {
                let (theirs, pair) =
                    (pair::terms_in(&parse(body)?)?, &mut pairs.reader.as_mut()?.pair);
                let queue = pair.take_unconnected()?;
                pair.await_job(self.helpers.set_up(move || queue.connect(theirs), io));
            }
            Kind::READ_CLOSE | Kind::READ_REFUSE if is_open => self.close(peer, role, io),
            Kind::READ_REQUEST if is_open => pairs.lender.as_mut()?.on_request(parse(body)?)?,
            Kind::READ_REQUEST => {
                pairs
                    .outbox
                    .push(Kind::READ_REFUSE, &PairEnd { pair: parse::<PartRequest>(body)?.pair });
            }
            Kind::READ_KEY if is_open => pairs.reader.as_mut()?.on_key(&parse::<PartKey>(body)?)?,
            Kind::READ_ACCEPT | Kind::READ_CLOSE | Kind::READ_REFUSE | Kind::READ_KEY => {}
            _ => return None,
        }
        Some(())
    }

    fn accept(&mut self, peer: Peer, terms: PairTerms, conduit: &Conduit, io: &Io) -> Option<()> {
        let (theirs, path) = (pair::terms_in(&terms)?, path_of(conduit, terms.rail, io)?);
        self.close(peer, Role::Lender, io);
        if self.admit(peer, Role::Lender, io) {
            let connect = move || ReliablePair::new(path, Role::Lender)?.connect(theirs);
            let pair =
                Pair::new(terms.pair.get(), terms.rail, self.helpers.set_up(connect, io), io.now);
            self.peers.get_mut(&peer)?.lender = Some(Box::new(Lender::new(pair)));
        } else {
            self.peers
                .get_mut(&peer)?
                .outbox
                .push(Kind::READ_REFUSE, &PairEnd { pair: terms.pair });
        }
        Some(())
    }

    /// Finds a place for a connection, if need be that of the one that has been idle for longest.
    fn admit(&mut self, peer: Peer, role: Role, io: &Io) -> bool {
        let capacity = if io.limits.direct_copy { io.limits.read_queue_pairs } else { 0 };
        let has_place = self.helpers.have_room() && (self.open.len() < capacity || self.evict(io));
        if has_place {
            self.open.push((peer, role));
        } else if capacity > 0 {
            io.counters.bump(Counter::ReadCacheFull);
        }
        has_place
    }

    fn evict(&mut self, io: &Io) -> bool {
        let idle = self.open.iter().filter_map(|&(peer, role)| {
            let pairs = self.peers.get(&peer)?;
            let since = match role {
                Role::Reader => pairs.reader.as_ref()?.idle_since(),
                Role::Lender => pairs.lender.as_ref()?.idle_since(),
            };
            Some((since.filter(|since| since + IDLE <= io.now)?, peer, role))
        });
        let Some((_, peer, role)) = idle.min_by_key(|&(since, ..)| since) else { return false };
        io.counters.bump(Counter::ReadPairsEvicted);
        self.close(peer, role, io);
        self.evicted.push(peer);
        true
    }

    fn close(&mut self, peer: Peer, role: Role, io: &Io) {
        if let Some(pair) = self.peers.get_mut(&peer).and_then(|pairs| pairs.close(role, io.now)) {
            self.open.retain(|&holder| holder != (peer, role));
            self.helpers.run(move || drop(pair), io);
        }
    }

    /// From here on no READ from the peer can write to a buffer of ours.
    pub fn stop_reading(&mut self, peer: Peer, io: &Io) {
        self.close(peer, Role::Reader, io);
    }

    /// Nor can the peer read one.
    pub fn end(&mut self, peer: Peer, io: &Io) {
        self.stop_reading(peer, io);
        self.close(peer, Role::Lender, io);
        self.peers.remove(&peer);
    }
}

/// The path of one of a conduit's rails, if a reliable connection can take it.
fn path_of(conduit: &Conduit, rail: u8, io: &Io) -> Option<PathAttributes> {
    let (port, to, mtu) = conduit.datagram()?.rail(rail.into(), io)?;
    port.path_to(to, mtu)
}

fn parse<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_bytes(body).ok()
}
