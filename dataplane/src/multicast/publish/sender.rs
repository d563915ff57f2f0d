//! All that a publisher sends on the network: new data, repairs, beacons and answers to joins.

use std::ops::Range;

use zerocopy::IntoBytes;

use super::beacons::BeaconTimer;
use super::bucket::TokenBucket;
use super::keys::{KeyEntry, Keys};
use super::members::Members;
use super::repairs::{Moment, Repairs};
use super::{History, Policy, PublisherConfig};
use crate::base::{Counter, MAX_PACKET, MILLISECOND, NEVER, Nanos};
use crate::link::Destination;
use crate::link::group::LONGEST_ADDRESS;
use crate::multicast::feeds::{FeedSender, SMALLEST_MTU, charge};
use crate::multicast::keepalive::Target;
use crate::multicast::liveness::LIVELY;
use crate::wire::group::{Admission, Beacon, Certificate, Header, Hole, Kind, OVERHEAD, Signature};

/// Datagrams that one poll sends, of new data and again of repairs.
const BURST: usize = 64;
/// What the usual links and tunnels leave for a datagram, and the least time between two rounds of probes.
const PROBES: [usize; 9] = [1472, 1452, 1402, 1372, 1332, 1232, 952, 548, SMALLEST_MTU];
const PROBE_PAUSE: Nanos = 5 * MILLISECOND;

pub struct Sender {
    pub feeds: FeedSender,
    pub keys: Keys,
    /// Whether data goes unencrypted.
    pub is_clear: bool,
    pub epoch: u64,
    pub waits: bool,
    /// All before this position has been sent once.
    pub sent: u64,
    /// The [number](Header::number) of the latest data or repair for the whole group.
    pub volume: u64,
    /// Datagrams of repair so far.
    pub repaired: u64,
    pub now: Nanos,
    pub born_at: Nanos,
    pub traffic_at: Nanos,
    pub timer: BeaconTimer,
    /// The time between beacons while it rests, and otherwise zero.
    pub pause: Nanos,
    /// Whether a message has been refused since the last beacon.
    pub is_blocked: bool,
    /// Whether data has been sent since the timer was last told.
    has_sent: bool,
    pub cap: Option<TokenBucket>,
    probe_at: Nanos,
    repairs: Repairs,
    /// The last one.
    beacon: Beacon,
    /// Room for that of a feed's port.
    address: Vec<u8>,
}

impl Sender {
    /// `beacon` has the fields that never change.
    pub fn new(
        feeds: FeedSender,
        keys: Keys,
        epoch: u64,
        beacon: Beacon,
        config: &PublisherConfig,
        now: Nanos,
    ) -> Self {
        Self {
            feeds,
            keys,
            is_clear: false,
            epoch,
            waits: config.policy == Policy::Wait,
            sent: 0,
            volume: 0,
            repaired: 0,
            now,
            born_at: now,
            traffic_at: now,
            timer: BeaconTimer::default(),
            is_blocked: false,
            pause: 0,
            has_sent: false,
            // A burst covers a timer that is 2 ms late.
            cap: (config.max_rate)
                .map(|rate| TokenBucket::new(rate, (rate / 500).max(2 * MAX_PACKET as u64), now)),
            probe_at: now,
            repairs: Repairs::new(config.repair_percent, config.repair_rate, now),
            beacon,
            address: Vec::with_capacity(LONGEST_ADDRESS),
        }
    }

    pub fn age(&self) -> Nanos {
        self.now - self.born_at
    }

    /// A pause begins only with a beacon that tells of it.
    fn heartbeat(&self, members: &Members) -> Nanos {
        members.heartbeat().max(self.pause.min(self.beacon.pause.get().into()))
    }

    /// Whether all that there is to send has been, a while ago.
    pub fn is_idle(&self, history: &History) -> bool {
        let is_done = self.sent == history.ring.tail() && !self.repairs.is_waiting();
        is_done && self.now >= self.traffic_at + LIVELY
    }

    /// The bytes of the stream that one datagram takes.
    pub fn payload(&self, members: &Members) -> u64 {
        (self.feeds.mtu.min(members.summary.mtu) - OVERHEAD) as u64
    }

    /// When the windows and the cap let the next data or repair go.
    #[inline]
    fn ready_at(&self, members: &Members) -> Nanos {
        let is_open = self.volume < members.summary.limit || !self.waits;
        if is_open { self.cap.as_ref().map_or(0, TokenBucket::ready_at) } else { NEVER }
    }

    /// Nothing is sent while nobody on the network listens.
    pub fn skip_unheard(&mut self, history: &History, members: &Members) {
        if !members.has_remotes() {
            self.sent = history.ring.tail();
        }
    }

    /// Does a bounded amount of work and returns how much.
    pub fn serve(&mut self, history: &History, members: &Members) -> usize {
        let mut work = 0;
        if members.has_remotes() {
            work = self.send_repairs(history, members)
                + self.send_data(history, members, false, BURST);
            if std::mem::take(&mut self.has_sent) {
                self.timer.on_data(self.now);
                self.traffic_at = self.now;
            }
        }
        // Subscribers spread their requests by the size of the audience, so it must not be far out.
        let has_grown = members.summary.remotes as u32 > self.beacon.audience.get() / 2 * 3 + 8;
        if has_grown || self.now >= self.timer.deadline(self.heartbeat(members)) {
            self.send_beacon(history, members, 0);
        }
        work
    }

    pub fn deadline(&self, history: &History, members: &Members) -> Nanos {
        let beacon = self.timer.deadline(self.heartbeat(members));
        let data = (self.sent < history.ring.tail()).then(|| self.ready_at(members));
        let repair = self.repairs.next().map(|(_, at)| at.max(self.ready_at(members)));
        let send = data.into_iter().chain(repair).min().filter(|_| members.has_remotes());
        send.map_or(beacon, |at| at.min(members.summary.holds_until).min(beacon))
    }

    /// Sends at most `most` datagrams of new data, and returns how many.
    #[inline]
    pub fn send_data(
        &mut self,
        history: &History,
        members: &Members,
        is_corked: bool,
        most: usize,
    ) -> usize {
        // One that never waits may have overwritten what it could not send. Subscribers then resume here.
        if self.sent < history.floor().position {
            self.sent = history.resume().position;
            self.send_beacon(history, members, 0);
        }
        let (payload, mut count) = (self.payload(members), 0);
        while count < most
            && self.sent < history.ring.tail()
            && self.now >= self.ready_at(members)
            && let end = history.ring.tail().min(self.sent + payload)
            && (!is_corked || end - self.sent == payload)
            && let Some(len) = self.send_range(history, members, Kind::DATA, self.sent..end, None)
        {
            self.repairs.earn(len);
            (self.sent, count) = (end, count + 1);
        }
        if count > 0 {
            if !is_corked {
                self.feeds.flush();
            }
            self.feeds.counters.add(Counter::GroupPacketsSent, count as u64);
            self.has_sent = true;
        }
        count
    }

    /// Queues the repair of a hole, whose offset counts from what the requester has received.
    pub fn on_hole(&mut self, history: &History, members: &Members, hole: &Hole, by: Requester) {
        let start = by.received + u64::from(hole.offset.get());
        let range = start..self.sent.min(start + u64::from(hole.len.get()));
        let (is_gone, piece) = (start < history.floor().position, self.payload(members));
        let was_merged = !is_gone && self.repairs.request(range, by.unicast, by.asked_at, piece);
        self.feeds.counters.add(Counter::GroupRequestsMerged, was_merged.into());
        // The beacon tells of the floor, or lets the next request show that a repair was lost.
        let is_on_its_way = by.asked_at.age < self.beacon.age.get();
        if is_gone || was_merged && !is_on_its_way && !self.repairs.is_waiting() {
            self.timer.soon(self.now);
        }
    }

    fn send_repairs(&mut self, history: &History, members: &Members) -> usize {
        let mut count = 0;
        while count < BURST
            && let Some((repair, covered_at)) = self.repairs.next()
            && self.now >= covered_at.max(self.ready_at(members))
        {
            let mut len = 0;
            if repair.range.start >= history.floor().position {
                let sent = self.send_range(history, members, Kind::REPAIR, repair.range, repair.to);
                let Some(sent) = sent else { break };
                self.feeds.counters.bump(Counter::GroupPacketsResent);
                self.feeds.counters.add(Counter::GroupBytesResent, sent as u64);
                (len, self.repaired) = (sent, self.repaired + 1);
            }
            let sent_at = Moment { position: self.sent, age: self.beacon.age.get() };
            self.repairs.pay(len, sent_at, self.now);
            count += 1;
        }
        if count > 0 {
            self.feeds.flush();
            self.has_sent = true;
        }
        count
    }

    /// Returns the datagram's length, unless there was no buffer for it.
    #[inline]
    fn send_range(
        &mut self,
        history: &History,
        members: &Members,
        kind: u8,
        range: Range<u64>,
        to: Option<u64>,
    ) -> Option<usize> {
        let bytes = history.ring.read(range.start, (range.end - range.start) as usize);
        let kind = kind | if self.is_clear { Kind::CLEAR } else { 0 };
        let mut header = Header::new(kind, self.epoch, range.start);
        if to.is_none() {
            let charge = charge(self.feeds.is_socket, OVERHEAD + bytes.len());
            header.number = (self.volume + u64::from(charge)).into();
        }
        let to = |feed| members.addresses(feed, to);
        let len = self.feeds.send(&self.keys.stream, header, &[bytes], to)?;
        self.volume = self.volume.max(header.number.get());
        self.cap.iter_mut().for_each(|cap| cap.take(len, self.now));
        Some(len)
    }

    /// Sends a datagram of each usual length up to `longest`, the shortest last. The longest goes twice,
    /// so that one chance loss is not taken for a limit.
    #[cold]
    pub fn send_probes(&mut self, members: &Members, longest: usize, to: Option<u64>) {
        if self.now < self.probe_at {
            return;
        }
        self.probe_at = self.now + PROBE_PAUSE;
        let (header, longest) =
            (Header::new(Kind::PROBE, self.epoch, 0), longest.clamp(SMALLEST_MTU, self.feeds.mtu));
        for len in [longest; 2].into_iter().chain(PROBES.into_iter().filter(|&it| it < longest)) {
            let zeros = &[0; MAX_PACKET][OVERHEAD..len];
            self.feeds.send(&self.keys.stream, header, &[zeros], |it| members.addresses(it, to));
            self.feeds.flush();
        }
    }

    /// Sends the welcomes and certificates that are owed. Answers of one kind and key share a datagram,
    /// and so a signature.
    pub fn send_answers(&mut self, certificate: &Certificate, members: &mut Members) {
        members.answers.sort_by_key(|answer| (answer.kind, answer.key));
        let room = self.payload(members) as usize - size_of::<(Signature, Certificate)>();
        let fit = if self.feeds.is_addressed() { room / size_of::<Admission>() } else { 1 };
        let alike = members.answers.chunk_by(|a, b| (a.kind, a.key) == (b.kind, b.key));
        for batch in alike.flat_map(|alike| alike.chunks(fit)) {
            let (first, mut body) = (&batch[0], Vec::new());
            let Some(entry) = self.keys.find(first.key) else { continue };
            body.extend(batch.iter().flat_map(|answer| answer.admission.as_bytes()));
            if first.kind == Kind::CERTIFICATE {
                let signed = [certificate.as_bytes(), &body].concat();
                let Some(signature) = entry.group_key.sign(&signed) else { continue };
                body = [&signature[..], &signed].concat();
            }
            let header = Header::new(first.kind, self.epoch, self.sent);
            let to = |feed| members.addresses(feed, Some(first.admission.subscriber.get()));
            self.feeds.send(&entry.epoch_key, header, &[&body], to);
        }
        members.answers.clear();
        self.feeds.flush();
    }

    pub fn send_beacon(&mut self, history: &History, members: &Members, mut flags: u8) {
        self.skip_unheard(history, members);
        let is_behind = self.sent < history.ring.tail() || self.repairs.is_waiting();
        if std::mem::take(&mut self.is_blocked) || is_behind || history.has_ended {
            flags |= Beacon::ASKS;
        }
        self.beacon.audience = (members.summary.remotes as u32).into();
        self.beacon.mtu = ((self.payload(members) as usize + OVERHEAD) as u16).into();
        self.update_beacon(history, flags);
        self.keys.forget_dropped(self.now);
        let header = Header::new(Kind::BEACON, self.epoch, self.sent);
        for feed in 0..self.feeds.ports.len() {
            self.address.clear();
            self.feeds.ports[feed].membership.announce(&mut self.address);
            for entry in &self.keys.entries {
                let beacon = self.beacon_under(entry);
                let body = [&self.keys.list, beacon.as_bytes(), &self.address];
                let to = |feed| members.addresses(feed, None);
                self.feeds.send_on([feed], &entry.epoch_key, header, &body, to);
            }
        }
        self.feeds.flush();
        self.timer.on_beacon(self.now, self.heartbeat(members));
    }

    /// Adds where our keepalives go, as beacons do, and returns the shortest timeout.
    pub fn list_targets(&self, members: &Members, targets: &mut Vec<Target>) -> Nanos {
        for (feed, port) in self.feeds.ports.iter().enumerate() {
            for to in port.to.iter().chain(members.addresses(feed, None)) {
                let keys = self.keys.entries.iter().filter(|entry| entry.is_accepted());
                let (epoch, keys) = (self.epoch, keys.map(|entry| entry.epoch_key));
                targets.extend(keys.map(|key| Target { epoch, key, feed, to: to.clone() }));
            }
        }
        members.present().map(|member| member.timeout).fold(members.liveness.timeout, Nanos::min)
    }

    /// Answers a subscriber that has called by unicast, and may know nothing of us yet. If `key` is
    /// none of ours, the key list tells it so.
    pub fn send_beacon_to(&mut self, history: &History, key: u32, feed: usize, to: &Destination) {
        self.update_beacon(history, 0);
        let Some(entry) = self.keys.find(key).or(self.keys.entries.first()) else { return };
        let (header, beacon) =
            (Header::new(Kind::BEACON, self.epoch, self.sent), self.beacon_under(entry));
        let body = [&self.keys.list, beacon.as_bytes()];
        self.feeds.send_on([feed], &entry.epoch_key, header, &body, |_| [to]);
    }

    fn beacon_under(&self, entry: &KeyEntry) -> Beacon {
        let key = if entry.is_accepted() { self.keys.stream.key.0 } else { [0; 16] };
        Beacon { generation: self.keys.stream.id.into(), key, ..self.beacon }
    }

    fn update_beacon(&mut self, history: &History, flags: u8) {
        let (floor, resume) = match flags & Beacon::CLOSED {
            0 => (history.floor(), history.resume()),
            _ => (history.head(), history.head()),
        };
        self.beacon = Beacon {
            age: self.age().max(self.beacon.age.get() + 1).into(),
            floor: floor.position.into(),
            resume: resume.into(),
            next: history.next.into(),
            oldest: history.oldest.into(),
            volume: self.volume.into(),
            pause: (self.pause as u32).into(),
            flags: flags
                | if self.waits { Beacon::WAITS } else { 0 }
                | if history.has_ended { Beacon::ENDED } else { 0 },
            ..self.beacon
        };
    }
}

/// Who asks for repair.
#[derive(Clone, Copy)]
pub struct Requester {
    /// It has all before this position.
    pub received: u64,
    /// Its id, where there is no multicast.
    pub unicast: Option<u64>,
    pub asked_at: Moment,
}
