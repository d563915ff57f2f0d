//! A connection's packets that are not yet acknowledged: freeing them, and finding those that are lost.

use super::credit::{ALLOWANCE, Credit};
use super::lateness::Lateness;
use super::path::Path;
use super::resend::{ResendRing, Slot, State};
use super::round_trip::ACK_DELAY;
use crate::base::{NEVER, Nanos};
use crate::conduit::Io;
use crate::wire::{Ack, Flags, Form, Packet, PacketNumber, Sequence};

pub const MAIN: usize = 0;
pub const SIDE: usize = 1;
/// One in so many of the packets that messages acknowledge gives a sample of the round trip.
const SAMPLE_EVERY: u32 = 8;

pub struct Flight {
    pub lanes: [ResendRing; 2],
    /// While the main lane is shorter than this, a new packet can leave without further thought.
    /// Whatever narrows a window sets it to zero, and the next pump works it out again.
    pub send_limit: usize,
    pub credit: Credit,
    /// Packets that wait to be sent again.
    pub lost: u32,
    /// Whether an acknowledgement may let something more leave.
    pub is_waiting: bool,
    /// When the peer was last seen to have taken something off our hands, or we began to wait for that.
    pub waiting_since: Nanos,
    /// Probes since then.
    pub probes: u8,
    pub lateness: Lateness,
    /// Counts the signs that what we send arrives.
    pub progress: u64,
    /// As of the last [review](Self::review): each lane's first packet, the count of messages handled,
    /// and whether nothing was awaited.
    reviewed: ([Sequence; 2], u64, bool),
}

impl Flight {
    pub fn new(first: [Sequence; 2], now: Nanos) -> Self {
        Self {
            lanes: first.map(ResendRing::new),
            send_limit: 0,
            credit: Credit::UNASKED,
            lost: 0,
            is_waiting: false,
            waiting_since: now,
            probes: 0,
            lateness: Lateness::default(),
            progress: 0,
            reviewed: (first, 0, true),
        }
    }

    pub fn queued(&self) -> usize {
        self.lanes[MAIN].queued() + self.lanes[SIDE].queued()
    }

    /// Packets sent and not acknowledged.
    pub fn unacked(&self, path: &Path) -> u32 {
        path.rails.in_flight() + self.lost
    }

    /// Buffers of the pool that the connection has.
    pub fn holding(&self, path: &Path) -> usize {
        self.unacked(path) as usize + self.queued()
    }

    /// Has what is queued leave when this poll or batch ends.
    #[inline]
    pub fn pump_soon(&mut self, path: &mut Path, io: &mut Io) {
        (self.is_waiting, self.send_limit) = (true, 0);
        path.hurry(io);
    }

    /// Notes what has moved since the last call, so that no packet pays for that. Any news of it came by
    /// `heard_at`.
    #[inline]
    pub fn review(&mut self, handled: u64, heard_at: Nanos) {
        let [main, side] = &self.lanes;
        let (acked, is_idle) = ([main.acked, side.acked], main.len() + side.len() == 0);
        let (acked_before, handled_before, was_idle) =
            std::mem::replace(&mut self.reviewed, (acked, handled, is_idle));
        self.progress += u64::from(acked != acked_before);
        if self.lateness.patience | u64::from(self.probes) != 0 && acked != acked_before {
            let since = if was_idle { heard_at } else { self.waiting_since };
            self.lateness.on_answer(since, heard_at, self.probes != 0 && !was_idle);
        }
        if acked != acked_before || handled != handled_before || was_idle && !is_idle {
            let firsts =
                self.lanes.iter().filter_map(|lane| Some(lane.outstanding().next()?.sent_at));
            let since = heard_at.max(firsts.min().unwrap_or(0));
            (self.waiting_since, self.probes) = (self.waiting_since.max(since), 0);
        }
    }

    /// Gives up credit that has not been used. Returns when to look again.
    #[inline]
    pub fn review_credit(&mut self, path: &Path, now: Nanos) -> Nanos {
        if self.credit.packets == ALLOWANCE || self.lanes[MAIN].len() + self.lanes[SIDE].len() != 0
        {
            return NEVER;
        }
        let lapse = self.waiting_since + path.credit_lapse();
        if now < lapse {
            return lapse;
        }
        (self.credit, self.send_limit) = (Credit::UNASKED, 0);
        NEVER
    }

    #[inline(always)]
    pub fn on_credit(&mut self, credit: u16) {
        if u32::from(credit) != self.credit.granted {
            std::hint::cold_path();
            self.credit.set_grant(credit);
            self.send_limit = 0;
        }
    }

    /// Takes in the acknowledgements that every header carries. An `Ack` also names the packet whose
    /// round trip it ends.
    #[inline(always)]
    pub fn on_header(
        &mut self,
        packet: Packet,
        answers: Option<PacketNumber>,
        path: &mut Path,
        io: &mut Io,
    ) {
        let (is_side, is_prompt) = (packet.is(Form::Side), !packet.has(Flags::RESCUED));
        let is_sample = move |slot: &Slot| {
            let is_due = || slot.number.0.is_multiple_of(SAMPLE_EVERY) || is_side;
            answers.map_or_else(|| is_due() && slot.resends == 0, |number| slot.number == number)
                && is_prompt
        };
        let (acks, [main, side]) =
            ([packet.header.main_ack, packet.header.side_ack], &mut self.lanes);
        let [main_ack, side_ack] = acks.map(Sequence::from);
        // A turn of the loop below, spared the set-up that would cost half as much again.
        if main_ack == main.acked.plus(1) && main.span() != 0 {
            let sequence = main.acked.take();
            retire(main.slot(sequence), &mut self.lost, is_sample, path, io);
        } else if main_ack != main.acked {
            acknowledge(main, main_ack, &mut self.lost, is_sample, path, io);
        }
        if side_ack != side.acked {
            acknowledge(side, side_ack, &mut self.lost, is_sample, path, io);
        }
        if self.is_waiting {
            std::hint::cold_path();
            path.hurry(io);
        }
    }

    /// Takes in what an `Ack` says of our packets and of its rail.
    #[inline(always)]
    pub fn on_ack(
        &mut self,
        packet: Packet,
        (ack, bitmaps): (&Ack, [&[u8]; 2]),
        path: &mut Path,
        io: &mut Io,
    ) {
        let index = packet.rail();
        let named = PacketNumber::from(ack.largest_received);
        let age = named.age(path.last_number());
        let largest_acked = path.packet_number.saturating_sub(age.into());
        let is_answer = largest_acked > path.rails[index].largest_acked && age < 1 << 31;
        // No packet has the next number, so a repeated answer gives no round trip.
        let timed =
            if is_answer { named } else { PacketNumber(path.last_number().0.wrapping_add(1)) };
        self.on_header(packet, Some(timed), path, io);
        self.on_bitmaps(packet, bitmaps, timed, path, io);
        let rail = &mut path.rails[index];
        if ack.has(Ack::REORDERED) {
            rail.round_trip.saw_reordering(std::mem::take(&mut rail.took_loss));
        }
        if ack.has(Ack::NO_ROOM) {
            // The path works: it is the receiver that is full. Nor is an answer overdue.
            (self.progress, self.probes) = (self.progress + 1, self.probes.min(1));
        }
        if is_answer {
            if let Some((number, at)) = rail.timed.take_if(|(number, _)| !named.is_before(*number))
                && number == named
                && !packet.has(Flags::RESCUED)
            {
                rail.round_trip.sample(at, io.now);
            }
            let was_probed = rail.unanswered != 0;
            rail.largest_acked = largest_acked;
            rail.on_answer(io.now);
            // With packets in flight only their acknowledgement counts: pings pass an MTU black hole.
            self.progress += u64::from(self.unacked(path) == 0);
            self.detect_losses(index, path, io);
            if was_probed {
                path.report_rail(index, true, io);
                path.choose_best_rail();
                self.send_limit = 0;
                // The timers may have been set for a long silence, which has now ended.
                path.wake_by(io.now + ACK_DELAY, io);
            }
        }
    }

    /// Takes in the bitmaps of an `Ack` whose header has been taken in.
    fn on_bitmaps(
        &mut self,
        packet: Packet,
        bitmaps: [&[u8]; 2],
        answers: PacketNumber,
        path: &mut Path,
        io: &mut Io,
    ) {
        let is_sample = |slot: &Slot| slot.number == answers && !packet.has(Flags::RESCUED);
        let acks = [packet.header.main_ack, packet.header.side_ack].map(Sequence::from);
        for ((lane, ack), bitmap) in self.lanes.iter_mut().zip(acks).zip(bitmaps) {
            let window = 8 * bitmap.len();
            for sequence in lane.sent().take_while(|sequence| sequence.since(ack) < window) {
                let (slot, bit) = (lane.slot(sequence), usize::from(sequence.0) & (window - 1));
                if slot.state != State::Acked && bitmap[bit / 8] >> (bit % 8) & 1 != 0 {
                    retire(slot, &mut self.lost, is_sample, path, io);
                    (slot.state, self.progress) = (State::Acked, self.progress + 1);
                    (self.waiting_since, self.probes) = (io.now, 0);
                }
            }
        }
    }

    /// Takes for lost what a later packet on its rail has overtaken by long enough.
    pub fn detect_losses(&mut self, index: usize, path: &mut Path, io: &mut Io) {
        let rail = &mut path.rails[index];
        let (largest_acked, lost) = (PacketNumber(rail.largest_acked as u32), self.lost);
        rail.loss_deadline = NEVER;
        rail.grow_window();
        for lane in &mut self.lanes {
            for sequence in lane.sent() {
                let slot = lane.slot(sequence);
                if slot.state != State::InFlight || usize::from(slot.rail) != index {
                    continue;
                }
                let is_overtaken = slot.number.is_before(largest_acked);
                let due = slot.sent_at + rail.round_trip.loss_delay();
                if is_overtaken && io.now >= due {
                    (slot.state, self.lost) = (State::Lost, self.lost + 1);
                    rail.on_lost(self.credit.packets.max(ALLOWANCE) + 1, slot.sent_at, io.now);
                    continue;
                } else if is_overtaken {
                    rail.loss_deadline = rail.loss_deadline.min(due);
                }
                // Whatever follows a packet on its first trip was sent later.
                if slot.resends == 0 {
                    break;
                }
            }
        }
        let deadline = rail.loss_deadline;
        path.wake_by(deadline, io);
        if self.lost != lost {
            self.pump_soon(path, io);
        }
    }

    /// When the first packet that is in flight on a rail was sent.
    pub fn oldest_on(&self, rail: usize) -> Nanos {
        let is_there =
            |slot: &&Slot| slot.state == State::InFlight && usize::from(slot.rail) == rail;
        let firsts = self.lanes.iter().filter_map(|lane| lane.outstanding().find(is_there));
        firsts.fold(NEVER, |oldest, slot| oldest.min(slot.sent_at))
    }

    /// Takes all that is in flight on a rail for lost. Returns the number and time of the last.
    pub fn abandon_rail(&mut self, rail: usize, path: &mut Path) -> Option<(PacketNumber, Nanos)> {
        let mut last = None;
        for lane in &mut self.lanes {
            for sequence in lane.sent() {
                let slot = lane.slot(sequence);
                if slot.state == State::InFlight && usize::from(slot.rail) == rail {
                    (slot.state, last) = (State::Lost, Some((slot.number, slot.sent_at)));
                }
            }
        }
        self.lost += std::mem::take(&mut path.rails[rail].in_flight);
        (self.is_waiting, self.send_limit) = (true, 0);
        last
    }

    /// Gives back all that waits to be sent or acknowledged.
    pub fn clear(&mut self, path: &mut Path, io: &mut Io) {
        self.lanes.iter_mut().for_each(|lane| lane.clear(&mut io.network.pool));
        (0..path.rails.len()).for_each(|rail| path.rails[rail].in_flight = 0);
        (self.lost, self.send_limit) = (0, 0);
    }
}

#[inline(never)]
fn acknowledge(
    lane: &mut ResendRing,
    ack: Sequence,
    lost: &mut u32,
    is_sample: impl Fn(&Slot) -> bool,
    path: &mut Path,
    io: &mut Io,
) {
    // One that was overtaken, or is impossible, lies outside the span.
    if ack.since(lane.acked) <= lane.span() {
        while lane.acked != ack {
            let sequence = lane.acked.take();
            retire(lane.slot(sequence), lost, &is_sample, path, io);
        }
    }
}

#[inline(always)]
fn retire(
    slot: &Slot,
    lost: &mut u32,
    is_sample: impl Fn(&Slot) -> bool,
    path: &mut Path,
    io: &mut Io,
) {
    if slot.state == State::InFlight {
        let rail = &mut path.rails[usize::from(slot.rail)];
        (rail.in_flight, rail.arrived) = (rail.in_flight - 1, rail.arrived.wrapping_add(1));
        if is_sample(slot) {
            std::hint::cold_path();
            rail.round_trip.sample(slot.sent_at, io.now);
        }
    } else {
        std::hint::cold_path();
        if slot.state == State::Acked {
            return;
        }
        *lost -= 1;
    }
    io.network.pool.release(slot.packet);
}
