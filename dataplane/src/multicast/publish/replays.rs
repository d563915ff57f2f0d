//! Replays for subscribers on the network. Each goes to its subscriber alone, which asks for every byte.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::bucket::TokenBucket;
use super::members::Members;
use super::sender::Sender;
use crate::base::{Control, MAX_PACKET, MILLISECOND, NEVER, Nanos, Request};
use crate::link::Destination;
use crate::link::shm::{ByteRing, Mailbox, Waker};
use crate::multicast::{JournalStatus, ReplayRequest};
use crate::wire::group::{Header, Hole, Kind};
use crate::wire::journal::{Fetch, Piece};

/// Further subscribers wait their turn, or take the place of one that has not asked for this long.
const MOST_REPLAYS: usize = 64;
const IDLE: Nanos = 500 * MILLISECOND;
const MOST_HOLES: usize = 64;
/// Datagrams that one poll sends. The next new message waits for no more.
const BURST: usize = 8;

/// What a helper thread has made for a replay: its ring, and the way to its subscriber.
struct Opened {
    subscriber: u64,
    id: u64,
    outcome: Result<(ByteRing, Destination), String>,
}

struct Replay {
    id: u64,
    until: u64,
    feed: usize,
    /// The count and the time of the latest request, and what is left to send of it.
    count: u64,
    asked_at: Nanos,
    wanted: VecDeque<Range<u64>>,
    opened: Option<(ByteRing, Destination)>,
    _owner: Arc<()>,
}

impl Replay {
    /// What is wanted next, as far as the journal has provided it.
    fn ready(&self) -> Option<Range<u64>> {
        let (wanted, (ring, _)) = (self.wanted.front()?, self.opened.as_ref()?);
        Some(wanted.start..wanted.end.min(ring.written())).filter(|it| !it.is_empty())
    }

    /// Says whether there was a datagram to send, and room for it.
    fn send(&mut self, sender: &mut Sender, most: u64) -> bool {
        let Some(Range { start, end }) = self.ready() else { return false };
        let end = end.min(start + most);
        self.wanted[0].start = end;
        self.wanted.pop_front_if(|it| it.is_empty());
        let answers = if self.ready().is_none() { self.count } else { 0 };
        if answers != 0 {
            self.wanted.clear();
        }
        let Some((ring, to)) = &self.opened else { return false };
        let bytes = &mut [0; MAX_PACKET][..(end - start) as usize];
        ring.read(start, bytes);
        let piece = Piece { replay: self.id.into(), answers: answers.into() };
        let (header, body) =
            (Header::new(Kind::REPLAY, sender.epoch, start), [piece.as_bytes(), bytes]);
        let sent = sender.feeds.send_to((self.feed, to), &sender.keys.stream, header, &body);
        sender.cap.iter_mut().for_each(|cap| cap.take(sent.unwrap_or(0), sender.now));
        sent.is_some()
    }
}

pub struct Replays {
    /// By subscriber.
    all: BTreeMap<u64, Replay>,
    /// The subscriber that was last sent to.
    turn: u64,
    opened: Mailbox<Opened>,
    status: Arc<JournalStatus>,
}

impl Replays {
    pub fn new(status: Arc<JournalStatus>, waker: Waker) -> Self {
        Self { all: BTreeMap::new(), turn: 0, opened: Mailbox::waking(waker), status }
    }

    /// `from` is the address that a request by unicast came from.
    pub fn on_fetch(
        &mut self,
        sender: &Sender,
        (feed, from): (usize, Option<Destination>),
        header: &Header,
        (fetch, address, holes): (&Fetch, &[u8], &[Hole]),
        control: &dyn Control,
    ) {
        let (subscriber, id) = (fetch.subscriber.get(), fetch.replay.get());
        let known = self.all.get(&subscriber).map(|it| (it.id, it.count));
        if known.is_some_and(|(_, count)| fetch.count.get() <= count) {
            return;
        } else if known.is_none_or(|(known, _)| known != id) {
            // One that we have given up cannot go on, since the journal may have changed.
            if fetch.seen != 0 || known.is_none() && !self.make_room(sender.now, control) {
                return;
            }
            let owner = Arc::new(());
            let (mailbox, status, weak) =
                (self.opened.clone(), self.status.clone(), Arc::downgrade(&owner));
            let (membership, address) =
                (sender.feeds.ports[feed].membership.clone(), address.to_vec());
            let (range, caller) = (fetch.from.get()..fetch.until.get(), from.clone());
            control.request(Request::Run(Box::new(move || {
                let outcome =
                    caller.map_or_else(|| membership.resolve(&address), Ok).and_then(|to| {
                        let (ring, _) = ByteRing::create().map_err(|error| error.to_string())?;
                        let waker = mailbox.waker.clone();
                        status.request_replay(ReplayRequest {
                            range,
                            ring: ring.clone(),
                            waker,
                            owner: weak,
                        });
                        Ok((ring, to))
                    });
                mailbox.post(Opened { subscriber, id, outcome });
            })));
            let (until, wanted) = (fetch.until.get(), VecDeque::with_capacity(MOST_HOLES));
            let replay = Replay {
                id,
                until,
                feed,
                count: 0,
                asked_at: 0,
                wanted,
                opened: None,
                _owner: owner,
            };
            self.all.insert(subscriber, replay).into_iter().for_each(|old| discard(control, old));
        }
        let Some(replay) = self.all.get_mut(&subscriber) else { return };
        let received = header.position.get();
        (replay.count, replay.asked_at) = (fetch.count.get(), sender.now);
        replay.wanted.clear();
        replay.wanted.extend(holes.iter().take(MOST_HOLES).map(|hole| {
            let start = received + u64::from(hole.offset.get());
            start..start + u64::from(hole.len.get())
        }));
        if let Some((ring, to)) = &mut replay.opened {
            ring.set_consumed(received);
            from.into_iter().filter(|_| feed == replay.feed).for_each(|from| *to = from);
        }
    }

    fn make_room(&mut self, now: Nanos, control: &dyn Control) -> bool {
        if self.all.len() >= MOST_REPLAYS {
            let idle = self.all.extract_if(.., |_, replay| now >= replay.asked_at + IDLE);
            idle.for_each(|replay| discard(control, replay));
        }
        self.all.len() < MOST_REPLAYS
    }

    /// Takes up those that have been opened, and lets go of those that are over.
    pub fn review(&mut self, members: &mut Members, now: Nanos, control: &dyn Control) {
        while let Some(Opened { subscriber, id, outcome }) = self.opened.take() {
            match (self.all.get_mut(&subscriber).filter(|it| it.id == id), outcome) {
                (Some(replay), Ok(opened)) => replay.opened = Some(opened),
                (None, Ok(opened)) => discard(control, opened),
                (_, Err(why)) => {
                    control.request(Request::Notice(format!("a replay cannot be sent: {why}")))
                }
            }
        }
        // A successor's subscriber may have all that it replays, and want it only to compare.
        let is_over = |&id: &u64, replay: &mut Replay| {
            let is_done = |next| next >= replay.until && now >= replay.asked_at + IDLE;
            members.get(id).is_none_or(|it| is_done(it.taken.sequence))
        };
        for (_, replay) in self.all.extract_if(.., is_over) {
            discard(control, replay);
        }
    }

    /// Sends a few datagrams of the next replay that has any, and returns how many.
    pub fn serve(&mut self, sender: &mut Sender, members: &Members) -> usize {
        let mut in_turn = self.all.range(self.turn..).skip(1).chain(&self.all);
        let Some((&turn, _)) = in_turn.find(|(_, it)| it.ready().is_some()) else { return 0 };
        let Some(replay) = self.all.get_mut(&turn) else { return 0 };
        let (most, mut count) = (sender.payload(members) - size_of::<Piece>() as u64, 0);
        while count < BURST && sender.now >= capped_until(sender) && replay.send(sender, most) {
            count += 1;
        }
        self.turn = turn;
        sender.feeds.flush();
        sender.traffic_at = sender.now;
        count
    }

    pub fn deadline(&self, sender: &Sender) -> Nanos {
        if self.all.values().any(|it| it.ready().is_some()) { capped_until(sender) } else { NEVER }
    }
}

fn capped_until(sender: &Sender) -> Nanos {
    sender.cap.as_ref().map_or(0, TokenBucket::ready_at)
}

fn discard(control: &dyn Control, value: impl Send + 'static) {
    control.request(Request::Discard(Box::new(value)));
}
