//! What a connection does when no answer comes: probes, checks of its rails, and failover.

use super::flight::Flight;
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::path::{Path, Trailer};
use super::rail::SLOWEST_PROBE;
use super::round_trip::ACK_DELAY;
use crate::base::{Blockage, Counter, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::conduit::Io;
use crate::wire::{Flags, HEADER, PacketNumber};

/// How soon we ask whether acknowledged messages were handled, if nobody is waiting to know.
const IDLE_INQUIRY: Nanos = MILLISECOND;
/// With more connections than this waiting, each further one adds so much to the patience of all. They
/// queue at our port or the peer's, and this also bounds the rate of the worker's probes.
const CROWD: usize = 32;
const PATIENCE_EACH: Nanos = 10 * MICROSECOND;
/// A packet this small is not lost for its size.
const SURELY_SMALL: usize = 512;
/// Probes that must pass before the lack of an answer is worth reporting.
const PROBES_TO_REPORT: u8 = 3;

/// Whether the peer is yet to say that it has handled our messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inquiry {
    None,
    Idle,
    /// The program is waiting to know.
    Urgent,
}

/// A connection's parts, as far as probing needs them.
pub struct Prober<'a> {
    pub path: &'a mut Path,
    pub outbound: &'a mut Outbound,
    pub inbound: &'a mut Inbound,
    pub io: &'a mut Io,
}

impl Prober<'_> {
    /// Probes or checks a rail if that is due, on a connection last used at `used_at`. Returns when next.
    #[inline]
    pub fn run(&mut self, index: usize, inquiry: Inquiry, used_at: Nanos) -> Nanos {
        let (probe_due, check_due) = self.due(index, inquiry, used_at);
        if probe_due <= self.io.now {
            if self.may_be_unread(probe_due) {
                return self.io.now + self.crowd();
            }
            self.probe(index);
        } else if check_due <= self.io.now {
            self.check(index);
        } else {
            return probe_due.min(check_due);
        }
        self.io.now + ACK_DELAY
    }

    #[inline]
    fn crowd(&self) -> Nanos {
        self.io.network.timed.len().saturating_sub(CROWD) as Nanos * PATIENCE_EACH
    }

    /// Whether an answer that was `due` may be waiting in our own port, behind the crowd's packets.
    fn may_be_unread(&self, due: Nanos) -> bool {
        self.crowd() > 0 && self.io.network.caught_up_at < due && self.io.now < due + SLOWEST_PROBE
    }

    /// When an answer on a rail is overdue, and when it is to be pinged to learn whether it works.
    #[inline]
    fn due(&self, index: usize, inquiry: Inquiry, used_at: Nanos) -> (Nanos, Nanos) {
        let (path, flight) = (&*self.path, &self.outbound.flight);
        let (rail, is_alone) = (&path.rails[index], path.rails.len() == 1);
        let is_pressing = || flight.is_waiting || inquiry == Inquiry::Urgent || !rail.is_proven;
        let awaited = match rail.in_flight {
            // Among several, only a rail's own answers speak for it.
            1.. => Some((
                flight.oldest_on(index).max(if is_alone { flight.waiting_since } else { 0 }),
                0,
            )),
            0 if index != path.best => None,
            0 if is_pressing() => Some((flight.waiting_since, 0)),
            0 => (inquiry == Inquiry::Idle).then_some((flight.waiting_since, IDLE_INQUIRY)),
        };
        let check_due = || rail.check_due(used_at, is_alone, path.any_rail_works());
        let Some((since, least)) = awaited else { return (NEVER, check_due()) };
        // Doubling at first, then a share of the wait so far: a peer that is not polling is asked
        // rarely, yet a link that heals is noticed within a quarter of its outage.
        let patience = (rail.round_trip.patience() + self.crowd()).max(flight.lateness.patience);
        let (since, doubled) = (since.max(rail.checked_at), patience << flight.probes.min(3));
        let pause = doubled.max(since.saturating_sub(flight.waiting_since) / 4).max(least);
        (
            since + pause.min(SLOWEST_PROBE),
            if is_alone || flight.probes > 0 { NEVER } else { check_due() },
        )
    }

    /// An answer is overdue. A lone packet is simply sent again; otherwise the answer to a ping
    /// shows exactly what is missing, and nothing is sent twice to a peer that is merely slow.
    #[cold]
    fn probe(&mut self, index: usize) {
        let Self { outbound, path, io, .. } = self;
        path.count_trouble(Counter::Probes, io);
        outbound.flight.lateness.on_asking(io.now, path.rails[index].round_trip.patience());
        let is_lone = path.rails[index].in_flight == 1 && outbound.flight.probes == 0;
        outbound.flight.probes = outbound.flight.probes.saturating_add(1);
        if is_lone {
            let original = outbound.flight.abandon_rail(index, path);
            path.rails[index].timed = path.rails[index].timed.or(original);
            outbound.resend_lost(index, path, io);
            self.count_probe(index);
        } else {
            self.ping(index);
        }
        // Idle rails are asked too, or a peer that is not polling would pass for a cut cable.
        for other in (0..self.path.rails.len()).filter(|&other| other != index) {
            if self.path.rails[other].is_healthy() && self.path.rails[other].in_flight == 0 {
                self.ping(other);
            }
        }
        self.fail_over(index);
    }

    #[cold]
    fn check(&mut self, index: usize) {
        let rail = &self.path.rails[index];
        let is_suspect = rail.unanswered > 0 && !rail.is_down;
        self.path.count_trouble(Counter::Probes, self.io);
        self.ping(index);
        // An answer on the best rail shows that the peer is there.
        let best = &self.path.rails[self.path.best];
        if is_suspect && index != self.path.best && best.is_healthy() && best.in_flight == 0 {
            self.ping(self.path.best);
        }
        self.fail_over(index);
    }

    fn fail_over(&mut self, from: usize) {
        self.path.choose_best_rail();
        self.outbound.flight.send_limit = 0;
        let rail = &self.path.rails[from];
        if !rail.is_healthy() && rail.in_flight != 0 && from != self.path.best {
            self.io.counters.bump(Counter::RailFailovers);
            self.outbound.flight.abandon_rail(from, self.path);
        }
    }

    /// Moves to the next key, if nothing needs the one before the present. The ping's answer shows that the
    /// peer has followed.
    #[cold]
    pub fn renew_key(&mut self) {
        let (last_number, is_followed) = (self.path.packet_number, self.path.is_key_followed());
        let Trailer::Tag(keys) = &mut self.path.trailer else { return };
        let is_needed = keys.renewed_at.is_some_and(|first| {
            let mut outstanding = self.outbound.flight.lanes.iter().flat_map(|it| it.outstanding());
            outstanding.any(|slot| slot.number.is_before(PacketNumber(first as u32)))
        });
        if is_followed && !is_needed {
            keys.renew(last_number, self.io.now);
            self.io.counters.bump(Counter::KeysRenewed);
        } else {
            keys.postpone(last_number, self.io.now);
        }
        self.ping(self.path.best);
        self.io.network.flush();
    }

    /// Pings the rails on which nothing is in flight.
    pub fn ping_idle_rails(&mut self) {
        for rail in 0..self.path.rails.len() {
            if self.path.rails[rail].in_flight == 0 {
                self.ping(rail);
            }
        }
        self.io.network.flush();
    }

    fn ping(&mut self, index: usize) {
        self.inbound.send_ack(index, Flags::PING, self.path, self.io);
        let number = self.path.last_number();
        self.path.rails[index].timed.get_or_insert((number, self.io.now));
        self.count_probe(index);
        self.path.wake_by(self.io.now + 2 * ACK_DELAY, self.io);
    }

    fn count_probe(&mut self, index: usize) {
        let heard = self.path.heard;
        // With no rail left, it is the peer that the control thread reports.
        if self.path.rails[index].on_probe(heard, self.io.now) && self.path.any_rail_works() {
            self.path.report_rail(index, false, self.io);
        }
    }
}

pub fn blockage(flight: &Flight, path: &Path) -> Option<Blockage> {
    if flight.probes < PROBES_TO_REPORT {
        return None;
    }
    let oldest = flight.lanes.iter().filter_map(|lane| lane.outstanding().next());
    match oldest.map(|slot| HEADER + usize::from(slot.len) + path.trailer_len()).max() {
        _ if !path.any_rail_works() => Some(Blockage::Silence),
        Some(size) if size > SURELY_SMALL => Some(Blockage::LosesLarge(size)),
        size => size.map(|_| Blockage::Silence),
    }
}
