//! Who waits for what, in words. The node writes them, so an older reader can show new kinds.

use spinwire_dataplane::base::{Blockage, Flow};
use spinwire_dataplane::conduit::StallReason;
use spinwire_dataplane::protocol::Refusal;
use spinwire_dataplane::protocol::tagged::matching::Pattern;
use spinwire_dataplane::wire::Stream;
use spinwire_dataplane::worker::{Matching, PeerState, Survey};

use super::{Duty, Wait};

pub struct Circumstances {
    /// Whether nothing has moved since the survey before.
    pub is_still: bool,
    pub is_stalled: bool,
    pub duty: Duty,
    pub cap: Option<&'static str>,
}

pub fn of_worker(survey: &Survey, is_laggard_still: bool) -> Vec<Wait> {
    let laggard = survey.laggard.as_ref().filter(|_| is_laggard_still).map(|(it, _)| {
        let (name, link, messages) = (&it.name, it.link, count(it.lag, "message"));
        wait("subscriber", format!("waiting for subscriber {name}, on {link}, to take {messages}"))
    });
    laggard.into_iter().chain(receives(&survey.any_source, "any peer")).collect()
}

pub fn of_peer(state: &PeerState, circumstances: &Circumstances) -> Vec<Wait> {
    let depth = |flow| Some(state.flows[flow]).filter(|&depth| depth > 0);
    let unmatched = state.matching.oldest_message.map(|oldest| {
        let messages = count(state.matching.messages, "message");
        let oldest = tag(oldest.tag, oldest.context);
        wait(
            "unmatched",
            format!("no receive here has matched {messages} from it; the oldest has {oldest}"),
        )
    });
    let waits = [
        (state.link.is_none() && !state.is_ending)
            .then(|| wait("handshake", "waiting for it to answer the handshake")),
        state.is_ending.then(|| wait("ending", "it has ended, and its last messages wait here")),
        circumstances.is_stalled.then(|| wait("stalled", "its program has stopped polling")),
        state.is_awaited_to_leave.then(|| {
            let text = "this worker is being dropped, and waits for it to take the last messages; \
                        past its unexpected_bytes, its program has to receive them";
            wait("leaving", text)
        }),
        state.paused.map(|stream| {
            wait("paused", format!("it has paused {}, as it is not taking them", name(stream)))
        }),
        state.stall_reason.map(|stall_reason| stalled(stall_reason, state)),
        depth(Flow::MessagesUnhandled).map(|depth| {
            wait("handling", format!("waiting for it to handle {}", count(depth, "message")))
        }),
        depth(Flow::SendsOffered).map(|depth| {
            let sends = count(depth, "large or synchronous send");
            wait("offer", format!("waiting for it to receive {sends}"))
        }),
        depth(Flow::TransfersArriving).map(|depth| {
            wait("transfer", format!("waiting for the bytes of {}", count(depth, "large message")))
        }),
        receives(&state.matching, "it"),
        unmatched,
        (state.has_arrivals && circumstances.is_still).then(|| not_taken(state, circumstances)),
    ];
    waits.into_iter().flatten().collect()
}

fn stalled(stall_reason: StallReason, state: &PeerState) -> Wait {
    match stall_reason {
        StallReason::Credit => {
            let packets = count(state.flows[Flow::PacketsQueued], "packet");
            wait("credit", format!("waiting for its credit to send {packets}"))
        }
        StallReason::Blocked(Blockage::Silence) => {
            wait("acknowledgement", "waiting for an acknowledgement, and it answers on no rail")
        }
        StallReason::Blocked(Blockage::LosesLarge(size)) => wait(
            "acknowledgement",
            format!("it answers pings, but not packets of {size} bytes; check the path's MTU"),
        ),
    }
}

fn not_taken(state: &PeerState, circumstances: &Circumstances) -> Wait {
    let what = match (circumstances.cap, circumstances.duty, state.deferred) {
        (Some(cap), ..) => format!("for receives, as the {cap} cap is reached"),
        (_, Duty::NotPolling | Duty::InACall, _) => "for this program to poll".into(),
        (.., Some((stream, Refusal::Unhandled))) => {
            format!("for a handler on channel {}", stream.channel().unwrap_or_default())
        }
        (.., Some((_, Refusal::Blocked(peer, stream)))) => {
            format!("for their handler, which finds no room for {} to {peer}", name(stream))
        }
        _ => "for this program to take them".into(),
    };
    wait("not_taken", format!("its messages wait here {what}"))
}

fn name(stream: Stream) -> String {
    stream.channel().map_or("tagged messages".into(), |it| format!("messages on channel {it}"))
}

fn receives(matching: &Matching, source: &str) -> Option<Wait> {
    let Pattern { tag: wanted, context, ignore, .. } = matching.oldest_receive?;
    let oldest = match ignore {
        0 => tag(wanted, context),
        u64::MAX => format!("any tag in context {context}"),
        _ => format!("{}, ignoring bits {ignore:#x}", tag(wanted, context)),
    };
    let receives = count(matching.receives, "receive");
    Some(wait(
        "receive",
        format!("waiting for {source} to send, with {receives} posted; the oldest takes {oldest}"),
    ))
}

/// Large tags are packed fields, which read better in hexadecimal.
fn tag(tag: u64, context: u32) -> String {
    let tag = if tag >> 32 == 0 { tag.to_string() } else { format!("{tag:#x}") };
    format!("tag {tag} in context {context}")
}

fn count(number: u64, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

fn wait(kind: &str, text: impl Into<String>) -> Wait {
    Wait { kind: kind.into(), text: text.into() }
}
