//! What is done at most once a millisecond, away from the messages.

use super::lifecycle::{self, cut_off};
use super::ring_readers::RingReaders;
use super::{Core, one_sided};
use crate::base::{MILLISECOND, Nanos, Peer, Request};
use crate::protocol::Event;
use crate::wire::Stream;

/// A worker that reads only rings has no clock to go by, and does it when the control thread rings.
const EVERY: Nanos = MILLISECOND;
const REVIEW_EVERY: Nanos = 10 * MILLISECOND;
const TRIM_EVERY: Nanos = 1000 * MILLISECOND;
/// Peers examined each time.
const SWEEP: usize = 256;
/// Handlers that wait for each other in a longer row than this are taken to wait in a cycle.
const CYCLE: u8 = 64;

#[derive(Default)]
pub struct Upkeep {
    pub due: Nanos,
    next_review: Nanos,
    next_trim: Nanos,
    sweep_at: usize,
}

impl Upkeep {
    pub fn run(&mut self, core: &mut Core, readers: &mut RingReaders) {
        let now = core.cx.io.now;
        self.due = now + EVERY;
        readers.cool_silent(now);
        core.cx.quarantine.review(&mut core.cx.operations);
        for dropped in one_sided::sweep_regions(core) {
            core.cx.io.control.request(Request::Discard(Box::new(dropped)));
        }
        while let Some((peer, transfer)) =
            core.tagged.discard_dropped_claim(&mut core.cx.operations)
        {
            transfer.into_iter().for_each(|transfer| core.start_transfer(peer, transfer));
        }
        core.update_gauges();
        // It goes backwards, as those that go dormant leave the list.
        for _ in 0..SWEEP.min(core.peers.awake().len()) {
            let awake = core.peers.awake();
            self.sweep_at = self.sweep_at.wrapping_sub(1).min(awake.len() - 1);
            let peer = awake[self.sweep_at];
            examine(core, readers, peer);
            lifecycle::make_dormant_if_idle(core, peer);
        }
        if now >= self.next_review && !core.cx.io.is_rescue() {
            self.next_review = now + REVIEW_EVERY;
            (0..core.busy.len()).for_each(|index| look_for_cycle(core, core.busy[index]));
            if core.tagged.unexpected.overflow.is_allowed() {
                review_overflow(core);
            }
        }
        if now >= self.next_trim {
            self.next_trim = now + TRIM_EVERY;
            trim(core);
        }
    }
}

/// Brings the counters up to date for a peer, and reports on it to the control thread.
pub fn examine(core: &mut Core, readers: &mut RingReaders, peer: Peer) {
    let Some(session) = core.peers.session(peer) else { return };
    session.count(&mut core.cx.io);
    session.record_vitals(&mut core.cx.io);
    session.review_headers_only(&mut core.tagged, &mut core.cx);
    if let Some(rma) = &mut session.rma {
        rma.origin.mappings.sweep(&core.cx.io, || true);
    }
    if let Some(pools) = &mut session.pools {
        // A pool is closed after its last message was written.
        let is_read = || session.inbox.is_plain() && !readers.has_records(peer.index());
        pools.borrowed.sweep(&core.cx.io, is_read);
    }
    // A peer can clear our doorbell, so nothing may depend on that alone.
    heed_signals(core, peer);
    if readers.has_records(peer.index()) {
        readers.warm(peer.index(), core.cx.io.now);
    }
}

pub fn heed_signals(core: &mut Core, peer: Peer) {
    match core.peers.session(peer).map(|it| it.heed_signals(&mut core.tagged, &mut core.cx)) {
        Some(Err(violation)) => cut_off(core, peer, violation),
        _ => core.schedule(peer),
    }
}

fn review_overflow(core: &mut Core) {
    let is_alive = |peer| core.peers.failure(peer).is_none();
    for (peer, transfer) in core.tagged.review_overflow(is_alive, &mut core.cx) {
        core.start_transfer(peer, transfer);
        // Before the sender's next message, or that would be a request again.
        if let Some(session) = core.peers.session(peer) {
            session.review_headers_only(&mut core.tagged, &mut core.cx);
        }
    }
}

/// A handler that cannot send tells its message's sender how many handlers wait in a row from here:
/// one more than it is told of the stream that it waits for. In a cycle that count never stops rising.
fn look_for_cycle(core: &mut Core, peer: Peer) {
    let depth_of = |(awaited, stream): (Peer, Stream)| {
        let signals = core.peers.get(awaited).map(|it| it.endpoint.conduit.peer_signals());
        signals.filter(|it| it.blocked.0 == stream).map_or(0, |it| it.blocked.1).min(CYCLE) + 1
    };
    let Some(session) = core.peers.get(peer).filter(|it| it.ending.is_none()) else { return };
    let blocked =
        session.inbox.streams().filter_map(|it| Some((it.stream, depth_of(it.blocked_on()?))));
    // Equals take turns, as only one can be told.
    let turn = |stream: Stream| {
        stream.channel().map(|it| it.wrapping_add((core.cx.io.now / REVIEW_EVERY) as u8))
    };
    let deepest = blocked.max_by_key(|&(stream, depth)| (depth, turn(stream)));
    let session = core.peers.session(peer).expect("it was found above");
    session
        .endpoint
        .signal(&mut core.cx.io, |signals| signals.blocked = deepest.unwrap_or_default());
    let in_cycle = deepest.filter(|&(_, depth)| depth >= CYCLE).map(|(stream, _)| stream);
    if session.inbox.review(in_cycle)
        && let Some(channel) = in_cycle.and_then(Stream::channel)
    {
        core.cx.announce(Event::Deadlock { peer, channel });
    }
}

/// Frees spare memory, and works out again which peers the posted receives name.
fn trim(core: &mut Core) {
    let (cx, tagged) = (&mut core.cx, &mut core.tagged);
    let pools = [&mut cx.copies.pool, &mut cx.landings.pool, &mut tagged.unexpected.pool];
    for spare in pools.into_iter().filter_map(|pool| pool.trim()) {
        cx.io.control.request(Request::Discard(Box::new(spare)));
    }
    core.last_named = Peer::NOBODY;
    let are_few = tagged.posted.len() <= 4096;
    core.peers.for_each_session(|session| {
        session.inbox.trim();
        session.rma.iter_mut().for_each(|it| it.target.replies.trim());
        session.is_named &= !are_few;
    });
    for peer in tagged.posted.sources().take_while(|_| are_few) {
        core.peers.session(peer).into_iter().for_each(|session| session.is_named = true);
    }
}
