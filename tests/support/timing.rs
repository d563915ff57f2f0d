//! Timed messages for a receiver that is busy.

use std::time::Duration;

use spinwire::{Delivery, Peer, Publisher, Subscriber, TimeSource, Timing, Worker};

use super::{accepted, pattern, until};

/// Too short for a rescue to take the message in, and long enough.
const BUSY: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(40)];
/// The kernel starts to stamp a little after it is asked to, and the machine may pause.
const TRIES: usize = 20;

/// `trip` sends on a clock, calls what it is given, and then receives. The message must be shown to have
/// arrived before that call returned.
fn arrives_meanwhile(mut trip: impl FnMut(TimeSource, &mut dyn FnMut()) -> Timing) {
    for (clock, busy) in [TimeSource::Monotonic, TimeSource::Realtime]
        .into_iter()
        .flat_map(|clock| BUSY.map(|busy| (clock, busy)))
    {
        let mut seen = Vec::new();
        let is_shown = (0..TRIES).any(|_| {
            let (before, mut free_at) = (clock.now_ns(), 0);
            let timing = trip(clock, &mut || {
                std::thread::sleep(busy);
                free_at = clock.now_ns();
            });
            let Timing { sent_ns, arrived_ns, received_ns, .. } = timing;
            assert!([before, sent_ns, free_at, received_ns].is_sorted() && timing.clock == clock);
            assert!(
                [sent_ns, arrived_ns.unwrap_or(sent_ns), received_ns].is_sorted(),
                "{timing:?}"
            );
            seen.push(timing);
            arrived_ns.is_some_and(|arrived| arrived < free_at)
        });
        assert!(is_shown, "busy for {busy:?}: {seen:?}");
    }
}

/// Sends `len` bytes, calls `meanwhile`, and receives them. The first offer is put back if `len` is odd.
pub fn time_message(
    (near, to_far, far): (&mut Worker, Peer, &mut Worker),
    len: usize,
    clock: TimeSource,
    meanwhile: &mut dyn FnMut(),
) -> Timing {
    until(|| {
        (near.poll(), far.poll(), accepted(near.send_timed(to_far, 3, &pattern(1, len), clock))).2
    });
    meanwhile();
    let (mut timing, mut put_backs) = (None, len % 2 * 2);
    until(|| {
        near.poll();
        far.poll_with(|_, message| {
            assert!(message.data() == pattern(1, len));
            match put_backs.checked_sub(1) {
                Some(left) => (put_backs, ()) = (left, message.put_back()),
                None => timing = Some(message.timing().unwrap()),
            }
        });
        timing.is_some()
    });
    timing.unwrap()
}

/// In one packet, put back, in several, and by rendezvous.
pub fn messages_arrive_meanwhile(near: &mut Worker, to_far: Peer, far: &mut Worker) {
    for len in [8, 9, 10_000, 100_000] {
        arrives_meanwhile(|clock, busy| time_message((near, to_far, far), len, clock, busy));
    }
}

pub fn time_publication(
    (near, publisher): (&mut Worker, Publisher),
    (far, subscriber): (&mut Worker, &mut Subscriber),
    len: usize,
    clock: TimeSource,
    meanwhile: &mut dyn FnMut(),
) -> Timing {
    until(|| {
        (near.poll(), far.poll(), accepted(near.publish_timed(publisher, &pattern(2, len), clock)))
            .2
    });
    meanwhile();
    until(|| {
        near.poll();
        far.poll();
        match far.next_delivery(subscriber) {
            None | Some(Delivery::Joined { .. }) => false,
            Some(Delivery::Message { data, .. }) if data == pattern(2, len) => true,
            other => panic!("{other:?}"),
        }
    });
    subscriber.timing().unwrap()
}

pub fn publications_arrive_meanwhile(
    (near, publisher): (&mut Worker, Publisher),
    (far, subscriber): (&mut Worker, &mut Subscriber),
) {
    until(|| {
        (near.poll(), far.poll(), near.publisher_info(publisher).unwrap().subscribers.len() == 1).2
    });
    for len in [0, 10_000] {
        arrives_meanwhile(|clock, busy| {
            time_publication((near, publisher), (far, subscriber), len, clock, busy)
        });
    }
}
