//! One peer's datagram traffic: datagrams and the time go in, records and datagrams come out.

use zerocopy::{FromBytes, IntoBytes};

use super::confirmations::Confirmations;
use super::flight::{MAIN, SIDE};
use super::inbound::{Arrival, Inbound, ack_soon};
use super::keys::{Keys, Phase};
use super::migration::Candidate;
use super::outbound::Outbound;
use super::path::{Path, Trailer, Unchecked};
use super::path_mtu::Pieces;
use super::probing::{self, Prober};
use super::rail::{Rail, Rails};
use super::reorder::{Held, Trip};
use super::round_trip::ACK_DELAY;
use super::signals::SignalExchange;
use super::{NetworkRoute, Protection};
use crate::base::{Blockage, Counter, Flow, Flows, MILLISECOND, NEVER, Nanos, Peer};
use crate::conduit::{Chunks, Io, StallReason};
use crate::link::{Capabilities, Destination, Transmitter};
use crate::wire::{
    Ack, ConnectionId, Flags, Form, Header, Kind, Packet, PacketNumber, Record, RecordHeader,
    Sequence, Signals,
};

/// A datagram overtaken by this many is dropped, since its sequence may have come round again.
const OLDEST: u32 = 1 << 14;

/// Linux forgets a flow of UDP after as little as 30 s. The ping waits for the next check, up to 3 s more.
const KEEP_ALIVE: Nanos = 5000 * MILLISECOND;

pub struct Connection {
    pub(super) id: ConnectionId,
    pub(super) largest_received: PacketNumber,
    pub(super) path: Path,
    pub(super) outbound: Outbound,
    pub(super) inbound: Inbound,
    pub(super) confirmations: Confirmations,
    pub(super) signals: SignalExchange,
    /// When the control thread last had the rails checked.
    checked_at: Nanos,
    /// The packets sent and received that the link's totals include.
    counted: [u64; 2],
    pub(super) candidate: Option<Box<Candidate>>,
    pieces: Pieces,
}

impl Connection {
    /// Pings every rail, since only an answer shows that data can flow.
    pub fn open(peer: Peer, route: NetworkRoute, io: &mut Io) -> Self {
        let (id, remote) = (ConnectionId(route.local_id), ConnectionId(route.remote_id));
        let ((ours, first_out), (theirs, first_in)) = (remote.origin(), id.origin());
        let rails = route.rails.into_iter().map(|rail| Rail::new(rail, ours.0.into(), theirs));
        let trailer = match route.protection {
            Protection::None => Trailer::None,
            Protection::Checksum => Trailer::Checksum,
            Protection::Encryption(key) => {
                let numbers = [ours, theirs].map(|number| number.0.into());
                let mut keys = Keys::new(Phase::first(key), [id, remote], numbers);
                keys.start_lifetime(numbers[0], io.read_clock());
                Trailer::Tag(keys.into())
            }
        };
        let terms = (route.mtu, trailer);
        let path = Path::new(peer, remote, ours.0.into(), terms, Rails::new(rails));
        let mut connection = Self::new(id, theirs, path, [[first_out; 2], [first_in; 2]], io);
        connection.prober(io).ping_idle_rails();
        connection
    }

    pub(super) fn new(
        id: ConnectionId,
        largest_received: PacketNumber,
        mut path: Path,
        [outgoing, incoming]: [[Sequence; 2]; 2],
        io: &mut Io,
    ) -> Self {
        Self {
            id,
            largest_received,
            outbound: Outbound::new(outgoing, &path, io),
            inbound: Inbound::new(incoming, &mut path),
            path,
            confirmations: Confirmations::default(),
            signals: SignalExchange::default(),
            checked_at: 0,
            counted: [0; 2],
            candidate: None,
            pieces: Pieces::default(),
        }
    }

    /// As [`Self::send`], if the message can leave at once in a packet of its own.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        let size = RecordHeader::size_for(len);
        if !self.outbound.is_clear(size, io) {
            return false;
        }
        self.confirmations.sent += 1;
        self.outbound.send_alone(
            size,
            #[inline(always)]
            |record| fill(Record::lay_out(record, kind, label, len)),
            &mut self.path,
            io,
        );
        true
    }

    /// Accepts a message that fits in a packet which is waiting anyway, and gives its body to fill.
    #[inline]
    pub fn try_pack<'a>(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        io: &'a mut Io,
    ) -> Option<&'a mut [u8]> {
        let record = self.outbound.extend(RecordHeader::size_for(len), io)?;
        self.confirmations.sent += 1;
        Some(Record::lay_out(record, kind, label, len))
    }

    /// Sends a message whose body `fill` writes. False, without calling it, is back-pressure.
    pub fn send(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        let fill = |record: &mut [u8]| fill(Record::lay_out(record, kind, label, len));
        let is_accepted = self.outbound.send(RecordHeader::size_for(len), fill, &mut self.path, io);
        self.confirmations.sent += u64::from(is_accepted);
        is_accepted
    }

    /// As [`Self::send`], for a record that is no message.
    #[inline]
    pub fn send_unnumbered(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        let size = RecordHeader::size_for(len);
        let fill = |record: &mut [u8]| fill(Record::lay_out(record, kind, label, len));
        if !self.outbound.is_clear(size, io) {
            return self.outbound.send(size, fill, &mut self.path, io);
        }
        self.outbound.send_alone(size, fill, &mut self.path, io);
        true
    }

    /// Of a record that fits one packet.
    pub fn longest_body(&self) -> usize {
        (self.outbound.mtu.room & !7) - RecordHeader::size_for(0)
    }

    /// Queues a record on the side lane, to leave when this poll ends.
    pub fn send_control(&mut self, kind: u8, body: &[u8], io: &mut Io) -> bool {
        let size = RecordHeader::size_for(body.len());
        let Some(record) = self.outbound.place::<SIDE>(size, &self.path, io) else { return false };
        Record::lay_out(record, kind, 0, body.len()).copy_from_slice(body);
        self.outbound.flight.pump_soon(&mut self.path, io);
        true
    }

    /// As [`Conduit::send_chunks`](crate::conduit::Conduit::send_chunks).
    pub fn send_chunks(
        &mut self,
        chunks: &mut Chunks<impl Fn(usize, &mut [u8])>,
        io: &mut Io,
    ) -> usize {
        self.outbound.send_chunks(chunks, &mut self.path, io)
    }

    /// What follows the header of a datagram that names this connection's slot, unless it is not ours
    /// or is damaged.
    #[inline(always)]
    pub fn open_datagram<'a>(
        &mut self,
        header: &Header,
        datagram: &'a [u8],
        io: &mut Io,
    ) -> Result<&'a [u8], Unchecked> {
        if header.id() != self.id {
            self.drop_as(Counter::DroppedToken, io);
            return Err(Unchecked::Dropped);
        }
        self.path.check(datagram, io)
    }

    /// The header and the payload of one that has turned out encrypted, unless it is forged or replayed.
    #[inline(always)]
    pub fn decrypt<'a>(
        &mut self,
        datagram: &'a mut [u8],
        io: &mut Io,
    ) -> Option<(&'a Header, &'a [u8])> {
        Header::ref_from_prefix(self.path.decrypt(datagram, io)?).ok()
    }

    /// Whether a packet is the commonest: the latest, with no flag and the next records of the main lane.
    #[inline(always)]
    pub fn is_next(&self, header: &Header) -> bool {
        u16::from_le_bytes([header.form, header.flags]) == Form::Main as u16
            && self.largest_received.is_before(header.packet_number.into())
            && self.inbound.is_next(header.sequence.into())
    }

    /// Takes in a datagram that has been [opened](Self::open_datagram).
    #[inline(always)]
    pub fn on_packet(&mut self, packet: Packet, io: &mut Io) -> Arrival {
        let (number, index) = (packet.header.packet_number.into(), packet.rail());
        let is_latest = self.largest_received.is_before(number);
        if !Form::is_known(packet.form) || index != 0 && index >= self.path.rails.len() {
            return self.drop_as(Counter::DroppedMalformed, io);
        } else if is_latest {
            (self.largest_received, self.confirmations.low_bits) =
                (number, packet.header.handled.get());
            self.outbound.flight.on_credit(packet.header.credit.get());
        } else if !self.on_overtaken(number, index) {
            return self.drop_as(Counter::DroppedDuplicate, io);
        }
        self.path.heard += 1;
        let arrival = if packet.is(Form::Ack) {
            self.on_ack(packet, io)
        } else {
            self.inbound.on_packet(packet, &mut self.path, io)
        };
        // One that found no room is not reported, so that its sender backs off.
        let rail = &mut self.path.rails[index];
        if arrival != Arrival::Dropped && (is_latest || rail.largest_received.is_before(number)) {
            rail.largest_received = number;
        }
        if !packet.is(Form::Ack) {
            self.outbound.flight.on_header(packet, None, &mut self.path, io);
        }
        if packet.has(Flags::PING) {
            ack_soon(index, &mut self.path, io);
            // The peer may have renewed its key, and we are to follow.
            if self.path.is_key_due(io.now) {
                self.path.wake_by(io.now, io);
            }
        }
        arrival
    }

    /// False if the datagram is too old to use.
    #[cold]
    fn on_overtaken(&mut self, number: PacketNumber, rail: usize) -> bool {
        if number.is_before(self.path.rails[rail].largest_received) {
            self.path.rails[rail].ack_flags |= Ack::REORDERED;
        }
        number.age(self.largest_received) < OLDEST
    }

    #[cold]
    fn drop_as(&mut self, reason: Counter, io: &mut Io) -> Arrival {
        self.path.count_trouble(reason, io);
        Arrival::Dropped
    }

    #[inline]
    fn review(&mut self, heard_at: Nanos) {
        self.outbound.flight.review(self.confirmations.review(), heard_at);
    }

    #[inline(never)]
    fn on_ack(&mut self, packet: Packet, io: &mut Io) -> Arrival {
        let Some((ack, bitmaps)) = Ack::parse(packet.payload) else {
            let arrival = self.on_probe_or_piece(packet, io);
            return arrival.unwrap_or_else(|| self.drop_as(Counter::DroppedMalformed, io));
        };
        self.confirmations.on_count(ack.handled.get());
        if self.is_moving() {
            self.move_if_answered(ack.largest_received.into());
        }
        if let len @ 1.. = ack.flags.get() >> Ack::PROBED_SHIFT {
            self.outbound.mtu.on_passed(len as usize, &self.path, io.now);
        }
        self.outbound.flight.on_ack(packet, (ack, bitmaps), &mut self.path, io);
        self.review(io.now);
        Arrival::Nothing
    }

    /// Nothing if it is neither.
    #[cold]
    fn on_probe_or_piece(&mut self, packet: Packet, io: &mut Io) -> Option<Arrival> {
        let (ack, body) = Ack::ref_from_prefix(packet.payload).ok()?;
        if ack.flags == Ack::PIECE {
            let is_whole = self.pieces.add(packet, body)?;
            return Some(if is_whole { Arrival::Whole } else { Arrival::Nothing });
        }
        (ack.flags == Ack::PROBE).then_some(())?;
        let flags = &mut self.path.rails[packet.rail()].ack_flags;
        let others = *flags % (1 << Ack::PROBED_SHIFT);
        *flags = (*flags).max((packet.payload.len() as u32) << Ack::PROBED_SHIFT | others);
        ack_soon(packet.rail(), &mut self.path, io);
        Some(Arrival::Nothing)
    }

    /// The datagram of an [`Arrival::Whole`].
    pub fn take_whole(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pieces.bytes)
    }

    /// Keeps the records of an [`Arrival::Main`] that were not taken.
    pub fn hold(&mut self, records: &[u8], was_resent: bool, io: &mut Io) {
        let trip = Trip { was_resent, arrived: io.network.arrived };
        self.inbound.reorder.block(records, trip, &mut io.network.reorder);
        self.inbound.has_held = true;
    }

    /// Whether held records wait to be delivered.
    #[inline]
    pub fn has_ready(&self) -> bool {
        self.inbound.has_held && self.inbound.reorder.has_next()
    }

    /// Lends out the next held records, which must come back through [`Self::return_held`].
    pub fn take_held(&mut self, io: &mut Io) -> Option<Held> {
        self.inbound.take_held(&mut self.path, io)
    }

    pub fn return_held(&mut self, held: Held, io: &mut Io) {
        self.inbound.reorder.put_back(held, &mut io.network.reorder);
        self.inbound.has_held = !self.inbound.reorder.is_empty();
    }

    #[inline]
    pub fn report_handled(&mut self, count: u64) {
        (self.inbound.handled, self.path.header.handled) = (count, (count as u16).into());
    }

    /// Tells the peer of a change that no packet of its own brought about.
    pub fn announce(&mut self, io: &mut Io) {
        ack_soon(self.path.best, &mut self.path, io);
    }

    /// How many of our messages the peer is known to have handled.
    #[inline]
    pub fn confirmed(&self) -> u64 {
        self.confirmations.count()
    }

    /// Asks how many messages the peer has handled, and keeps asking until it is all of them.
    pub fn inquire(&mut self, io: &mut Io) {
        if self.confirmations.await_all() {
            self.path.wake_by(io.now, io);
        }
    }

    pub fn signal(&mut self, signals: Signals, io: &mut Io) {
        self.signals.unsent = Some(signals);
        self.path.hurry(io);
    }

    pub fn peer_signals(&self) -> Signals {
        self.signals.theirs
    }

    /// False if `body` is no record of signals.
    pub fn on_signals(&mut self, body: &[u8]) -> bool {
        self.signals.on_record(body).map(|count| self.confirmations.on_count(count)).is_some()
    }

    /// Sends what is due when a poll or a batch ends: data first, so that it can carry the acks.
    pub fn service(&mut self, io: &mut Io) {
        if let Some(record) = self.signals.record(self.inbound.handled) {
            if self.send_control(Kind::SIGNALS, record.as_bytes(), io) {
                self.signals.on_queued();
            } else {
                self.path.wake_by(io.now + ACK_DELAY, io);
            }
        }
        if self.outbound.flight.is_waiting {
            self.outbound.pump(&mut self.path, io);
        }
        for rail in 0..self.path.rails.len() {
            if self.path.rails[rail].ack_due() <= io.now {
                self.inbound.send_ack(rail, 0, &mut self.path, io);
            }
        }
        io.network.flush();
    }

    /// As [`Self::service`], for a connection that has been taken off the urgent list.
    pub fn service_urgent(&mut self, io: &mut Io) {
        self.service(io);
        self.path.is_urgent = false;
    }

    /// Runs the timers that are due. Returns when to call again, which is never if all is quiet.
    pub fn on_timer(&mut self, io: &mut Io) -> Nanos {
        if io.now < self.path.deadline {
            return self.path.deadline;
        }
        self.review(self.inbound.last_data_at);
        if self.path.is_key_due(io.now) {
            self.prober(io).renew_key();
        }
        // Only a connection that sends has any use for larger packets.
        if io.now >= self.outbound.mtu.raise_at && self.path.rails.in_flight() != 0 {
            self.outbound.mtu.probe_up(&mut self.path, io);
        }
        let inquiry = self.confirmations.inquiry();
        let lapse = self.outbound.flight.review_credit(&self.path, io.now);
        let (mut deadline, used_at) =
            (lapse.min(self.inbound.review_grant(&mut self.path, io)), self.used_at());
        for index in 0..self.path.rails.len() {
            if self.path.rails[index].loss_deadline <= io.now {
                self.outbound.flight.detect_losses(index, &mut self.path, io);
            }
            deadline = deadline.min(self.prober(io).run(index, inquiry, used_at));
            let rail = &self.path.rails[index];
            deadline = deadline.min(rail.ack_due()).min(rail.loss_deadline);
        }
        if deadline <= io.now + ACK_DELAY
            || self.outbound.flight.is_waiting
            || self.signals.unsent.is_some()
        {
            let packets = self.path.packet_number;
            self.service(io);
            // What has just been sent is looked at once an answer could be there.
            if deadline <= io.now || self.path.packet_number != packets {
                deadline = io.now + ACK_DELAY;
            } else if self.signals.unsent.is_some() {
                deadline = deadline.min(io.now + MILLISECOND);
            }
        }
        self.path.deadline = deadline;
        deadline
    }

    #[inline]
    fn prober<'a>(&'a mut self, io: &'a mut Io) -> Prober<'a> {
        Prober {
            path: &mut self.path,
            outbound: &mut self.outbound,
            inbound: &mut self.inbound,
            io,
        }
    }

    pub(super) fn used_at(&self) -> Nanos {
        self.outbound.flight.waiting_since.max(self.inbound.last_data_at).max(self.checked_at)
    }

    /// Pings the idle rails. An answer on any shows that the peer lives, and a lone one needs it only
    /// to be kept open.
    pub fn check_rails(&mut self, io: &mut Io) {
        if self.path.rails.len() > 1 || io.now >= self.used_at() + KEEP_ALIVE {
            self.checked_at = io.now;
            self.prober(io).ping_idle_rails();
        }
    }

    /// Goes over the way of a lone message with an empty datagram, unless one is on its way.
    pub fn keep_warm(&mut self, io: &mut Io) {
        if self.path.rails.in_flight() == 0 {
            self.inbound.send_ack(self.path.best, 0, &mut self.path, io);
            io.network.flush();
        }
    }

    /// Acknowledges for the last time, and gives back all that waits to be sent. What has arrived can
    /// still be read.
    pub fn stop_sending(&mut self, io: &mut Io) {
        self.outbound.flight.clear(&mut self.path, io);
        for rail in 0..self.path.rails.len() {
            if self.path.rails[rail].ack_due() != NEVER {
                self.inbound.send_ack(rail, 0, &mut self.path, io);
            }
            if std::mem::take(&mut self.path.rails[rail].is_down) {
                io.counters.add(Counter::RailsDown, u64::MAX);
            }
        }
        io.network.flush();
        io.network.credit.release(&mut self.inbound.grant);
    }

    pub fn discard_held(&mut self, io: &mut Io) {
        self.inbound.reorder.clear(&mut io.network.reorder);
    }

    pub fn capabilities(&self, io: &Io) -> Capabilities {
        self.path.capabilities(io)
    }

    pub fn is_encrypted(&self) -> bool {
        self.path.is_encrypted()
    }

    /// The two ends of a rail, if there is one of that index that RDMA may use, and the largest datagram.
    pub fn rail<'a>(
        &'a self,
        index: usize,
        io: &'a Io,
    ) -> Option<(&'a Transmitter, &'a Destination, usize)> {
        let rail = self
            .path
            .rails
            .iter()
            .nth(index)
            .filter(|_| self.capabilities(io).reads_remote_memory)?;
        Some((&io.network.transmitters[rail.port], &rail.destination, self.path.mtu))
    }

    /// The port of each rail, and whether the rail is up as far as the program has been told.
    pub fn rails(&self) -> impl Iterator<Item = (usize, bool)> {
        self.path.rails.iter().map(|rail| (rail.port, !rail.is_down))
    }

    /// Whether a datagram has been there and back.
    pub fn is_proven(&self) -> bool {
        self.path.rails.iter().any(|rail| rail.is_proven)
    }

    /// Whether every packet has been sent and acknowledged.
    pub fn is_drained(&self) -> bool {
        self.outbound.flight.holding(&self.path) == 0 && self.signals.unsent.is_none()
    }

    /// Datagrams heard, and signs that ours arrive.
    pub fn signs_of_life(&mut self) -> (u64, u64) {
        self.review(self.inbound.last_data_at);
        (self.path.heard, self.outbound.flight.progress)
    }

    pub fn blockage(&self) -> Option<Blockage> {
        probing::blockage(&self.outbound.flight, &self.path)
    }

    /// Adds the packets since the last call to the worker's counters and the link's totals.
    pub fn count_packets(&mut self, io: &mut Io) {
        let (link, now) =
            (self.capabilities(io).kind, [self.outbound.packets_sent, self.path.heard]);
        let before = std::mem::replace(&mut self.counted, now);
        let [sent, received] = [now[0] - before[0], now[1] - before[1]];
        io.counters.add(Counter::PacketsSent, sent);
        io.counters.add(Counter::PacketsReceived, received);
        io.totals[link as usize][Flow::PacketsSent] += sent;
        io.totals[link as usize][Flow::PacketsReceived] += received;
    }

    /// Fills in the connection's part of a peer's figures.
    pub fn describe(&self, flows: &mut Flows) -> Option<StallReason> {
        let outbound = &self.outbound;
        self.path.describe(flows);
        flows[Flow::PacketsSent] = outbound.packets_sent;
        flows[Flow::PacketsInFlight] = outbound.flight.unacked(&self.path).into();
        flows[Flow::PacketsQueued] = outbound.flight.queued() as u64;
        flows[Flow::PacketsHeld] = self.inbound.reorder.len() as u64;
        let lacks_credit =
            outbound.flight.lanes[MAIN].queued() != 0 && outbound.lacks_credit(&self.path);
        self.blockage().map(StallReason::Blocked).or(lacks_credit.then_some(StallReason::Credit))
    }
}
