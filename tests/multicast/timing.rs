//! Timed publishing.

use spinwire::{Delivery, SendError, Start, TimeSource};
use tempfile::tempdir;

use crate::group::{Hearer, Venue, Way, message};
use crate::on_each_way;
use crate::support::timing::{publications_arrive_meanwhile, time_publication};
use crate::support::{PATIENCE, accepted, counter, until, worker};

#[test]
fn a_busy_subscriber_does_not_see_its_own_delay_as_time_on_the_wire() {
    on_each_way(|venue| {
        let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings().timestamps(true)));
        let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
        let publisher = near.publisher(venue.publishing()).unwrap();
        publications_arrive_meanwhile((&mut near, publisher), (&mut far, &mut subscriber));
    });
}

#[test]
fn nor_does_one_of_many_that_share_a_socket() {
    let venue = Venue::new(Way::Multicast);
    let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings().timestamps(true)));
    let _seated =
        [(); 4].map(|()| far.subscribe(Venue::new(Way::Multicast).subscribing()).unwrap());
    let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
    let publisher = near.publisher(venue.publishing()).unwrap();
    publications_arrive_meanwhile((&mut near, publisher), (&mut far, &mut subscriber));
}

#[test]
fn the_time_takes_room_in_the_history_and_a_network_gives_no_arrival_without_the_setting() {
    let venue = Venue::new(Way::Multicast);
    let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings()));
    let mut subscriber = far.subscribe(venue.subscribing().start(Start::Oldest)).unwrap();
    let publisher = near.publisher(venue.publishing()).unwrap();
    let (longest, clock) =
        (near.publisher_info(publisher).unwrap().max_message - 8, TimeSource::Realtime);
    let refusal = near.publish_timed(publisher, &vec![0; longest + 1], clock).unwrap_err();
    assert!(matches!(refusal, SendError::ExceedsHistory { .. }), "{refusal}");
    let timing = time_publication(
        (&mut near, publisher),
        (&mut far, &mut subscriber),
        longest,
        clock,
        &mut || (),
    );
    assert_eq!(timing.arrived_ns, None);
}

#[test]
fn timed_messages_mix_with_others_and_a_journal_stores_their_bytes_alone() {
    const COUNT: u64 = 600;
    for is_staged in [false, true] {
        on_each_way(|venue| {
            let (folder, [mut near, mut far]) =
                (tempdir().unwrap(), [(); 2].map(|()| worker(venue.settings())));
            let options = venue.publishing().journal(&folder);
            let options = if is_staged { options.release_only_synced() } else { options };
            let publisher = near.publisher(options).unwrap();
            let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
            near.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
            let (mut next, mut taken, is_timed) = (1, 0, |sequence| sequence % 3 != 0);
            until(|| {
                // Never so far ahead that the subscriber would need a replay.
                if next <= COUNT.min(taken + 100) {
                    next += u64::from(accepted(match is_timed(next) {
                        true => near.publish_timed(publisher, message(next), TimeSource::Monotonic),
                        false => near.publish(publisher, message(next)),
                    }));
                }
                near.poll();
                far.poll();
                if let Some(Delivery::Message { sequence, data, .. }) =
                    far.next_delivery(&mut subscriber)
                {
                    taken += 1;
                    assert!(sequence == taken && data == message(sequence));
                    assert_eq!(subscriber.timing().is_some(), is_timed(sequence));
                }
                taken == COUNT
            });
            let mut late =
                Hearer::new(worker(venue.settings()), venue.subscribing().start(Start::Oldest));
            late.until(|it| (near.poll(), it.next > COUNT).1);
            assert!(counter(&mut late.worker, "group_messages_replayed") > 0);
        });
    }
}

#[test]
fn a_timed_message_behind_a_long_burst_is_not_hidden_from_a_ring_reader() {
    const BURST: usize = 1100;
    let venue = Venue::new(Way::Ring);
    let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings()));
    let publisher = near.publisher(venue.publishing()).unwrap();
    let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
    until(|| (near.poll(), far.poll(), far.next_delivery(&mut subscriber).is_some()).2);
    (0..BURST).for_each(|_| _ = near.publish(publisher, b"").unwrap());
    near.publish_timed(publisher, b"", TimeSource::Monotonic).unwrap();
    for _ in 0..=BURST {
        assert!(matches!(far.next_delivery(&mut subscriber), Some(Delivery::Message { .. })));
    }
    assert!(subscriber.timing().is_some());
}
