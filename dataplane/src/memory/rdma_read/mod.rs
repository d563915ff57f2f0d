//! Large messages by RDMA READ.
//!
//! A receiver that could have read a message opens a reliable connection to its sender on each rail,
//! and reads the later ones. Each is read in parts, which both ends register only for that READ, so
//! the pinned memory is bounded whatever the size. Every failure has the one cure: the connection is
//! closed, and its parts are read on another rail, or with none left the message comes in chunks.

mod lender;
mod pair;
mod pin;
mod reader;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, mpsc};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::lender::Loan;
use self::pair::{Fault, Pair, Place};
pub use self::pin::Pin;
pub use self::reader::Reading;
use self::reader::Slot;
use crate::base::{Counter, MICROSECOND, MILLISECOND, Nanos, Peer, Request};
use crate::conduit::{Conduit, Io};
use crate::link::verbs::{CallError, PathAttributes, ReliablePair, Role};
use crate::wire::{Kind, PairEnd, PairTerms, Record, RecordQueue};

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
/// How often rails are pinged under a READ that is late. The device takes two seconds to give up.
const CHECK_EVERY: Nanos = 50 * MILLISECOND;
/// How often a poll yields while parts move. A helper that shares its core would else wait for a tick.
const YIELD_EVERY: Nanos = 20 * MICROSECOND;
/// Bytes of records that may wait for the side lane. A correct peer never causes a quarter.
const MAX_OUTBOX: usize = 32 << 10;
/// No connection is opened while the helper threads have this many of ours.
const MAX_JOBS: usize = 32;

/// All of a worker's reliable connections.
#[derive(Default)]
pub struct Reads {
    pairs: Vec<Pair>,
    peers: BTreeMap<Peer, PeerState>,
    /// Each unfinished job has a clone.
    jobs: Arc<()>,
    yielded_at: Nanos,
    /// Whether the user has heard of a failed call, and of the limit on locked memory.
    has_reported: [bool; 2],
    /// Peers that have lost a connection to another, and must be [advanced](Self::advance) to learn it.
    pub evicted: Vec<Peer>,
}

#[derive(Default)]
struct PeerState {
    loans: Vec<Loan>,
    outbox: Outbox,
    last_id: u32,
    /// For each rail, the last pause and its end.
    pauses: [(Nanos, Nanos); 8],
    checked_at: Nanos,
}

#[derive(Default)]
struct Outbox(RecordQueue);

impl Outbox {
    fn push(&mut self, kind: u8, body: &(impl IntoBytes + Immutable)) {
        self.0.push(kind, 0, size_of_val(body)).copy_from_slice(body.as_bytes());
    }
}

impl Reads {
    /// Whether a connection with `peer` is open, or its end is yet to be told.
    pub fn is_open(&self, peer: Peer) -> bool {
        self.is_busy(peer) || self.pairs.iter().any(|pair| pair.place.peer == peer)
    }

    /// Whether the next poll has something to do or to look for, apart from transfers.
    pub fn is_busy(&self, peer: Peer) -> bool {
        let is_busy = |pair: &Pair| pair.job.is_some() || !pair.requests.is_empty();
        self.peers.get(&peer).is_some_and(|state| {
            !state.outbox.0.is_empty()
                || state.loans.iter().any(|loan| !loan.is_answered)
                || self.pairs.iter().any(|pair| pair.place.peer == peer && is_busy(pair))
        })
    }

    /// Starts to read a message if any connection is ready, and opens those that are lacking.
    pub fn begin(&mut self, peer: Peer, len: usize, conduit: &Conduit, io: &Io) -> Option<Reading> {
        let mut ready = 0;
        for (place, path) in (0..).map_while(|rail| locate(peer, Role::Reader, rail, conduit, io)) {
            let state = self.peers.entry(peer).or_default();
            if !is_up(conduit, place.rail) || io.now < state.pauses[usize::from(place.rail)].1 {
                continue;
            } else if let Some(pair) = self.pairs.iter_mut().find(|pair| pair.place == place) {
                if pair.connected().is_some() {
                    (ready, pair.used_at) = (ready + 1, io.now);
                }
                continue;
            }
            state.last_id = state.last_id.wrapping_add(1);
            let id = state.last_id;
            self.open(place, id, || ReliablePair::new(path, Role::Reader), io);
        }
        (ready > 0).then(|| Reading::new(len, ready))
    }

    /// Withdraws every key to a message of ours. Its buffer is free when these are gone.
    pub fn revoke(&mut self, peer: Peer, message: u64, io: &Io) -> Vec<Pin> {
        let Some(PeerState { loans, .. }) = self.peers.get_mut(&peer) else { return Vec::new() };
        let loans = loans.extract_if(.., |loan| loan.request.message == message);
        let mut pins: Vec<_> = loans.map(|loan| loan.pin).collect();
        pins.iter_mut().for_each(|pin| pin.release(io));
        pins
    }

    /// Moves the peer's connections on by one bounded step. `bytes_of` finds a message that waits for it.
    pub fn advance<'a>(
        &mut self,
        peer: Peer,
        bytes_of: impl Fn(u64) -> Option<&'a [u8]>,
        conduit: &mut Conduit,
        io: &mut Io,
    ) -> usize {
        let Some(PeerState { loans, outbox, checked_at, .. }) = self.peers.get_mut(&peer) else {
            return 0;
        };
        loans.retain(|loan| !loan.pin.is_gone());
        let (mut work, mut failed) = (0, Vec::new());
        for pair in self.pairs.iter_mut().filter(|pair| pair.place.peer == peer) {
            let outcome = pair.collect(outbox, io).and_then(|()| match pair.place.role {
                Role::Reader => reader::advance(pair, is_up(conduit, pair.place.rail), io),
                Role::Lender => lender::advance(pair, loans, &bytes_of, outbox, io),
            });
            work += outcome.map_err(|fault| failed.push((pair.place, fault))).unwrap_or(1);
            if (self.yielded_at + YIELD_EVERY..pair.used_at + CHECK_EVERY).contains(&io.now) {
                self.yielded_at = io.now;
                std::thread::yield_now();
            }
            if pair.slots.contains(&Slot::Posted)
                && io.now > pair.used_at.max(*checked_at) + CHECK_EVERY
            {
                *checked_at = io.now;
                conduit.datagram_mut().into_iter().for_each(|it| it.check_rails(io));
            }
        }
        while let Some(Record { header, body }) = outbox.0.front()
            && conduit.send_control(header.kind(), body, io)
        {
            outbox.0.pop();
            work += 1;
        }
        for (place, fault) in failed {
            self.report(fault, io);
            self.close(|it| it == place, io);
        }
        work
    }

    /// Takes in a record about reading. Nothing if the protocol does not allow it. One about a
    /// connection that has been closed is allowed, as it may have crossed the news.
    pub fn on_record(
        &mut self,
        peer: Peer,
        record: Record,
        conduit: &Conduit,
        io: &Io,
    ) -> Option<()> {
        let (kind, body) = (record.header.kind(), record.body);
        let role = match kind {
            Kind::READ_OPEN | Kind::READ_CLOSE | Kind::READ_REQUEST => Role::Lender,
            Kind::READ_ACCEPT | Kind::READ_REFUSE | Kind::READ_KEY => Role::Reader,
            _ => return None,
        };
        locate(peer, role, 0, conduit, io)?;
        let outbox = &mut self.peers.entry(peer).or_default().outbox;
        // Every such record starts with the number of its connection.
        let (end, _) =
            PairEnd::read_from_prefix(body).ok().filter(|_| outbox.0.len() <= MAX_OUTBOX)?;
        match (kind, self.pairs.iter_mut().find(|it| it.is(peer, role) && end.pair == it.id)) {
            (Kind::READ_OPEN, same) => {
                let (theirs, same) =
                    (parse(body).filter(PairTerms::is_sound)?, same.map(|pair| pair.place));
                let (place, path) = locate(peer, role, theirs.rail, conduit, io)?;
                self.close(|it| it == place || Some(it) == same, io);
                let connect = move || ReliablePair::new(path, role)?.connect(theirs);
                if !self.open(place, end.pair.get(), connect, io) {
                    self.peers.get_mut(&peer)?.outbox.push(Kind::READ_REFUSE, &end);
                }
            }
            (Kind::READ_ACCEPT, Some(pair)) => {
                let theirs = parse(body).filter(PairTerms::is_sound)?;
                let queue = pair.queue.take_if(|queue| !queue.is_connected())?;
                pair.job = Some(run(&self.jobs, move || queue.connect(theirs), io));
            }
            (Kind::READ_REQUEST, Some(pair)) => lender::on_request(pair, parse(body)?)?,
            (Kind::READ_REQUEST, None) => outbox.push(Kind::READ_REFUSE, &end),
            (Kind::READ_KEY, Some(pair)) => reader::on_key(pair, &parse(body)?)?,
            (_, Some(&mut Pair { place, .. })) => self.close(|it| it == place, io),
            (_, None) => {}
        }
        Some(())
    }

    /// Has a helper make a connection, if need be in place of the port's that has been idle for longest.
    fn open(
        &mut self,
        place: Place,
        id: u32,
        make: impl FnOnce() -> Result<ReliablePair, CallError> + Send + 'static,
        io: &Io,
    ) -> bool {
        let capacity = if io.limits.direct_copy { io.limits.read_queue_pairs } else { 0 };
        let on_port = self.pairs.iter().filter(|pair| pair.place.port == place.port);
        let is_idle = |pair: &&Pair| {
            let mut loans = self.peers.get(&pair.place.peer).into_iter().flat_map(|it| &it.loans);
            let is_lending = pair.place.role == Role::Lender
                && (!pair.requests.is_empty() || loans.any(|loan| loan.request.pair == pair.id));
            pair.used_at + IDLE <= io.now && pair.slots == [Slot::Free; SLOTS] && !is_lending
        };
        let is_full = on_port.clone().count() >= capacity;
        let idlest = on_port.filter(is_idle).min_by_key(|pair| pair.used_at).map(|pair| pair.place);
        if Arc::strong_count(&self.jobs) > MAX_JOBS || is_full && idlest.is_none() {
            io.counters.add(Counter::ReadCacheFull, (capacity > 0).into());
            return false;
        } else if let Some(idlest) = idlest.filter(|_| is_full) {
            io.counters.bump(Counter::ReadPairsEvicted);
            self.close(|it| it == idlest, io);
            self.evicted.push(idlest.peer);
        }
        self.pairs.push(Pair::new(place, id, run(&self.jobs, make, io), io.now));
        true
    }

    /// Releases what the connections have lent, tells the peer, and has helpers destroy them.
    fn close(&mut self, is_meant: impl Fn(Place) -> bool, io: &Io) {
        for pair in self.pairs.extract_if(.., |pair| is_meant(pair.place)) {
            let state = self.peers.entry(pair.place.peer).or_default();
            let end = PairEnd { pair: pair.id.into() };
            if pair.place.role == Role::Reader {
                let (pause, until) = &mut state.pauses[usize::from(pair.place.rail)];
                let doubled = if pair.has_read { 0 } else { 2 * *pause };
                *pause = doubled.clamp(FIRST_PAUSE, LONGEST_PAUSE);
                *until = io.now + *pause;
                state.outbox.push(Kind::READ_CLOSE, &end);
            } else {
                let loans = state.loans.iter_mut().filter(|loan| loan.request.pair == pair.id);
                loans.for_each(|loan| loan.pin.release(io));
                state.outbox.push(Kind::READ_REFUSE, &end);
            }
            run(&self.jobs, move || drop(pair), io);
        }
    }

    pub fn stop_reading(&mut self, peer: Peer, io: &Io) {
        self.close(|it| (it.peer, it.role) == (peer, Role::Reader), io);
    }

    /// The caller has [revoked](Self::revoke) each of its messages.
    pub fn end(&mut self, peer: Peer, io: &Io) {
        self.close(|it| it.peer == peer, io);
        self.peers.remove(&peer);
    }

    fn report(&mut self, fault: Fault, io: &Io) {
        io.counters.bump(Counter::ReadFailures);
        let Some(CallError { action, source }) = fault else { return };
        // The kernel's two answers to a limit on locked memory: one too low, and one of zero.
        let is_limit =
            matches!(source.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied);
        let remedy = match is_limit {
            true => "raise the limit on locked memory with `ulimit -l unlimited`, or",
            false => "if read_failures keeps rising,",
        };
        if !std::mem::replace(&mut self.has_reported[usize::from(is_limit)], true) {
            io.control.request(Request::Notice(format!(
                "cannot {action} for RDMA READ ({source}), so large messages go in chunks, which \
                 is slower; {remedy} set read_queue_pairs to 0"
            )));
        }
    }
}

/// Has a helper thread do work that may block for seconds.
fn run<T: Send + 'static>(
    jobs: &Arc<()>,
    work: impl FnOnce() -> T + Send + 'static,
    io: &Io,
) -> mpsc::Receiver<T> {
    let ((finished, job), ticket) = (mpsc::sync_channel(1), jobs.clone());
    io.control.request(Request::Run(Box::new(move || drop((finished.send(work()), ticket)))));
    job
}

/// Where a connection on one of a conduit's rails would be and its path, if the rail can have one.
fn locate(
    peer: Peer,
    role: Role,
    rail: u8,
    conduit: &Conduit,
    io: &Io,
) -> Option<(Place, PathAttributes)> {
    let (transmitter, to, mtu) = conduit.datagram()?.rail(rail.into(), io)?;
    let (port, _) = conduit.datagram()?.rails().nth(rail.into())?;
    Some((Place { peer, role, rail, port }, transmitter.path_to(to, mtu)?))
}

fn is_up(conduit: &Conduit, rail: u8) -> bool {
    conduit.datagram().and_then(|it| it.rails().nth(rail.into())).is_some_and(|(_, is_up)| is_up)
}

fn parse<T: FromBytes>(body: &[u8]) -> Option<T> {
    T::read_from_bytes(body).ok()
}
