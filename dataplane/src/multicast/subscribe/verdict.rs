//! Whether a subscriber's publisher is alive, and what the program is told if not.

use super::context::Context;
use super::source::Source;
use super::stream::{Phase, Stream};
use crate::base::{Cause, Nanos};
use crate::wire::group::Beacon;

pub const EVICTED: &str = "has evicted this subscriber; subscribe again to go on";

/// Judges whether a stream's publisher is alive, and says whether nothing more is to be done for it.
pub fn is_finished(stream: &mut Stream, cx: &Context, short_patience: Nanos) -> bool {
    if matches!(&stream.source, Source::Local(local) if local.is_evicted()) {
        stream.reject(Cause::Dropped, || EVICTED.into());
    }
    let (heard_at, is_gone, is_local) = match &mut stream.source {
        Source::Local(local) => {
            local.tick(cx.now, stream.at, &cx.liveness);
            (local.heard_at, local.is_gone(), true)
        }
        Source::Remote(it) => (it.heard_at, it.reception.beacon.has(Beacon::CLOSED), false),
    };
    let is_refused = stream.source.is_refused();
    let is_gone = is_gone || is_refused;
    let pause = stream.source.remote().map_or(0, |it| Nanos::from(it.reception.beacon.pause.get()));
    let is_quiet = cx.liveness.now() - heard_at >= short_patience + pause / 4 * 5;
    // What it sent just before it died may come in after its successor's welcome.
    stream
        .replaced_at
        .take_if(|since| !is_gone && !stream.is_final && heard_at > *since + short_patience / 2);
    if is_refused {
        stream.fail(Cause::Refused, || {
            format!(
                "no longer has a key in common with this node, as one of the two has dropped it; \
                 put one of its keys in {}, or a credential made from one",
                cx.control.key_source()
            )
        });
    } else if stream.replaced_at.is_some() && (is_gone || is_quiet) {
        stream.fail(Cause::Restarted, || "has been started anew".into());
    } else if is_gone {
        stream.fail(Cause::Dead, || "is dead: it has gone without ending".into());
    } else if cx.liveness.has_lapsed(heard_at) {
        stream.fail(Cause::Dead, || cx.liveness.verdict());
    } else if stream
        .source
        .remote()
        .is_some_and(|it| it.reception.path.is_unreachable(&cx.liveness))
    {
        let why = "is out of reach: its beacons arrive, but no datagram of 256 bytes that is asked \
                   for; check the MTU and the firewalls of the path, in both directions";
        stream.fail(Cause::Unreachable, || why.into());
    } else {
        stream.revive();
    }
    // One that has ended is answered until it closes, and one that is only stopped keeps our slot.
    let is_awaited = !is_gone && (is_local || !is_quiet);
    // Reports that stop short of the end would hold it for ever.
    let is_short = stream.phase == Phase::Ended && stream.at.sequence < stream.source.extent().0;
    stream.is_over() && (!is_awaited || is_short || stream.is_final)
}
