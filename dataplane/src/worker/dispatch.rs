//! From the records of the main lane to handlers, matches and transfers.

use zerocopy::FromBytes;

use super::lifecycle::cut_off;
use super::session::{Session, Violation};
use super::{Core, Sender, one_sided};
use crate::base::{Peer, Stamp, TimeSource, Timing};
use crate::protocol::rendezvous::Landing;
use crate::protocol::tagged::Tagged;
use crate::protocol::{Borrowed, Context, Deferred, Event, Message, Payload, Refusal};
use crate::wire::{Drain, Kind, Record, RequestToSend, Stream, TagHeader};

/// Bytes of one stream's waiting messages that one poll offers: more than can join them meanwhile.
const REPLAY_BUDGET: usize = 256 << 10;

/// Whatever is offered the active messages.
pub type Handler<'a> = dyn FnMut(&mut Sender<'_>, Message<'_>) + 'a;

/// The short way, for a peer whose inbox is plain. Says whether the record was taken; if not, nothing
/// is lost by offering it the long way.
#[inline(always)]
pub fn take_plainly(
    core: &mut Core,
    peer: Peer,
    Record { header, body }: Record,
    was_resent: bool,
    handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
) -> bool {
    if header.kind() == Kind::ACTIVE {
        let channel = header.label() as u8;
        hand_over(core, (peer, channel), Payload::InPlace(body), was_resent, None, handler)
    } else {
        match_tagged(&mut core.tagged, &mut core.cx, peer, Record { header, body })
    }
}

/// The same for a tagged message alone, which is taken if its receive is posted.
#[inline(always)]
pub fn match_tagged(
    tagged: &mut Tagged,
    cx: &mut Context,
    peer: Peer,
    Record { header, body }: Record,
) -> bool {
    let (Kind::TAGGED, Ok((tags, data))) = (header.kind(), TagHeader::ref_from_prefix(body)) else {
        return false;
    };
    tagged.match_eager((peer, header.label()), tags, data, &mut cx.operations)
}

#[inline(always)]
fn hand_over<H: FnMut(&mut Sender<'_>, Message<'_>) + ?Sized>(
    core: &mut Core,
    (peer, channel): (Peer, u8),
    payload: Payload,
    resent: bool,
    timing: Option<&Timing>,
    handler: &mut H,
) -> bool {
    let mut taken = true;
    let message = Message { peer, channel, resent, payload, timing, taken: &mut taken };
    handler(&mut Sender::new(core, true), message);
    taken
}

fn session(core: &mut Core, peer: Peer) -> &mut Session {
    core.peers.session(peer).expect("delivery removes no session")
}

/// The long way: hands a record over, or has it wait in the inbox. False if it must stay in the
/// conduit. The caller [finishes](after_taking) a run of these.
pub fn take(
    core: &mut Core,
    peer: Peer,
    record: Record,
    was_resent: bool,
    handler: &mut Handler,
) -> bool {
    try_take(core, peer, record, was_resent, handler).unwrap_or_else(|violation| {
        cut_off(core, peer, violation);
        false
    })
}

pub fn after_taking(core: &mut Core, peer: Peer) {
    let session = core.peers.session(peer).expect("delivery removes no session");
    if let Session { rma: Some(rma), ending: None, endpoint, .. } = session {
        rma.target.replies.after_requests(endpoint, &mut core.cx.io);
    }
    session.report_handled();
    session.review_headers_only(&mut core.tagged, &mut core.cx);
    core.schedule(peer);
}

fn try_take(
    core: &mut Core,
    peer: Peer,
    record: Record,
    was_resent: bool,
    handler: &mut Handler,
) -> Result<bool, Violation> {
    let (is_rescue, Record { header, body }) = (core.cx.io.is_rescue(), record);
    if (Kind::ACCESS..=Kind::POOL_ANSWER).contains(&header.kind()) {
        return one_sided::on_record(core, peer, record).map(|()| true);
    }
    let has_regions = !core.cx.regions.is_empty();
    let Session { inbox, endpoint, rma, .. } = session(core, peer);
    let (number, channel) = (inbox.received + 1, header.label() as u8);
    let stream = match header.kind() {
        _ if inbox.is_discarding => return Ok(true),
        Kind::NOTIFICATION if rma.as_ref().is_some_and(|it| it.target.was_denied) => {
            inbox.received = number;
            return Ok(true);
        }
        Kind::ACTIVE | Kind::TIMED_ACTIVE | Kind::ACTIVE_REQUEST => Stream::of(channel),
        Kind::SHARED | Kind::NOTIFICATION => Stream::of(channel),
        Kind::TAGGED | Kind::TAGGED_REQUEST => Stream::TAGGED,
        _ => return Err("a record of no known kind".into()),
    };
    let is_large = header.kind() == Kind::ACTIVE_REQUEST;
    let is_next = !is_large && !inbox.holds(stream);
    if is_next {
        if is_rescue && stream != Stream::TAGGED {
            // The owner will find it where it is, unless its sender or an access cannot wait for that.
            if endpoint.conduit.peer_signals().drain == Drain::None && !has_regions && rma.is_none()
            {
                return Ok(false);
            }
        } else if offer(core, (peer, number), record, was_resent, handler)?.is_ok() {
            session(core, peer).inbox.received = number;
            return Ok(true);
        }
    }
    let session = core.peers.session(peer).expect("delivery removes no session");
    if !session.inbox.has_room() {
        return Ok(false);
    } else if is_large {
        let started = session.receives.start_active((number, channel), &request(body)?, &core.cx);
        started.map_err(Violation)?;
    }
    session.inbox.defer(
        (stream, record, was_resent),
        is_next && !is_rescue,
        &mut session.endpoint,
        &mut core.cx,
    );
    Ok(true)
}

fn request(body: &[u8]) -> Result<RequestToSend, Violation> {
    RequestToSend::read_from_bytes(body).map_err(|_| "an impossible request to send".into())
}

#[inline(never)]
fn timing(core: &mut Core, peer: Peer, clock: TimeSource, sent_ns: u64) -> Timing {
    let is_ring = session(core, peer).endpoint.conduit.rings().is_some();
    let arrived =
        if is_ring { Some(Stamp::new(clock, sent_ns)) } else { core.cx.io.network.arrived };
    Timing::new(clock, sent_ns, arrived)
}

/// Offers the first message of its stream to whatever takes its kind.
fn offer(
    core: &mut Core,
    (peer, number): (Peer, u64),
    Record { header, body }: Record,
    was_resent: bool,
    handler: &mut Handler,
) -> Result<Result<(), Refusal>, Violation> {
    let (label, too_short) = (header.label(), || Violation::from("a record that is too short"));
    let mut hand_over = |core: &mut Core, payload: Payload, was_resent, sent_ns| {
        let timing = TimeSource::of_label(label).map(|clock| timing(core, peer, clock, sent_ns));
        core.refusal = Refusal::PutBack;
        let taken =
            hand_over(core, (peer, label as u8), payload, was_resent, timing.as_ref(), handler);
        if taken { Ok(()) } else { Err(core.refusal) }
    };
    Ok(match header.kind() {
        Kind::ACTIVE | Kind::NOTIFICATION => hand_over(core, Payload::InPlace(body), was_resent, 0),
        Kind::SHARED => {
            let pools =
                std::mem::take(&mut session(core, peer).pools.get_or_insert_default().borrowed);
            let outcome = Borrowed::find(body, &pools).map(|message| {
                hand_over(core, Payload::InPlace(message.data), false, 0)
                    .map(|()| message.give_back())
            });
            session(core, peer).pools.get_or_insert_default().borrowed = pools;
            outcome.ok_or("a message that lies in no pool")?
        }
        Kind::TIMED_ACTIVE => {
            let (sent_ns, data) = body.split_first_chunk().ok_or_else(too_short)?;
            hand_over(core, Payload::InPlace(data), was_resent, u64::from_le_bytes(*sent_ns))
        }
        Kind::ACTIVE_REQUEST => {
            let sent_ns = request(body)?.envelope.immediate.get();
            let mut landed = match session(core, peer).receives.take(number) {
                Landing::Landed(landed) => landed,
                Landing::Arriving => return Ok(Err(Refusal::Arriving)),
                Landing::Lost => return Ok(Err(Refusal::Lost)),
            };
            let payload = Payload::Landed(&mut landed.bytes, landed.len);
            let outcome = hand_over(core, payload, landed.was_resent, sent_ns);
            let receives = &mut core.peers.session(peer).expect("it was found above").receives;
            match outcome {
                Ok(()) => receives.release(landed, &mut core.cx),
                Err(_) => receives.put_back(landed),
            }
            outcome
        }
        Kind::TAGGED => {
            let (tags, data) = TagHeader::ref_from_prefix(body).map_err(|_| too_short())?;
            let is_taken = core.tagged.on_eager((peer, label), tags, data, &mut core.cx);
            if is_taken { Ok(()) } else { Err(Refusal::Full) }
        }
        _ => {
            let drain = session(core, peer).endpoint.conduit.peer_signals().drain;
            let taken = core.tagged.on_request(
                (peer, label),
                (number, &request(body)?),
                drain,
                &mut core.cx,
            );
            let start = |it: Option<_>| it.into_iter().for_each(|it| core.start_transfer(peer, it));
            taken.map(start).ok_or(Refusal::Full)
        }
    })
}

/// Offers the messages that wait in the peer's inbox again, and returns how many were taken.
pub fn replay(core: &mut Core, peer: Peer, handler: &mut Handler) -> usize {
    let Some(session) = core.peers.session(peer).filter(|it| !it.inbox.is_plain()) else {
        return 0;
    };
    let (mut streams, mut count, mut outcome) = (session.inbox.lend(), 0, Ok(()));
    for deferred in &mut streams {
        let may_offer = deferred.stream == Stream::TAGGED || !core.cx.io.is_rescue();
        if !std::mem::take(&mut deferred.is_new) && may_offer && outcome.is_ok() {
            let before = deferred.len();
            outcome = replay_stream(core, peer, deferred, handler);
            count += before - deferred.len();
        }
    }
    core.cx.io.network.arrived = None;
    let session = core.peers.session(peer).expect("delivery removes no session");
    let endpoint = session.ending.is_none().then_some(&mut session.endpoint);
    session.inbox.restore(streams, endpoint, &mut core.cx);
    if let Err(violation) = outcome {
        cut_off(core, peer, violation);
    } else if count > 0 {
        after_taking(core, peer);
        // The sender may be waiting for the count.
        core.peers.connection(peer).into_iter().for_each(|it| it.announce(&mut core.cx.io));
    }
    count
}

fn replay_stream(
    core: &mut Core,
    peer: Peer,
    deferred: &mut Deferred,
    handler: &mut Handler,
) -> Result<(), Violation> {
    let mut bytes = 0;
    while bytes < REPLAY_BUDGET
        && let Some((record, number, trip)) = deferred.front()
    {
        bytes += record.header.stride().max(64);
        core.cx.io.network.arrived = trip.arrived;
        let outcome = match deferred.is_broken {
            false => offer(core, (peer, number), record, trip.was_resent, handler)?,
            true => Err(Refusal::Lost),
        };
        match (outcome, deferred.stream.channel()) {
            (Ok(()), _) => {}
            (Err(Refusal::Lost), _) => {
                deferred.is_broken = true;
                session(core, peer).inbox.lose(number);
            }
            (Err(refusal), channel) => {
                if let (Refusal::Unhandled, Some(channel)) = (refusal, channel)
                    && deferred.refusal != refusal
                {
                    core.cx.announce(Event::Unhandled { peer, channel });
                }
                deferred.refusal = refusal;
                break;
            }
        }
        deferred.pop(&mut core.cx);
    }
    Ok(())
}
