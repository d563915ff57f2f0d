//! The calls, with all ends in one process.

use std::collections::BTreeMap;
use std::time::Duration;

use spinwire::{
    Cause, Delivery, Error, Event, Group, Idle, LinkKind, Node, Policy, PublisherOptions,
    SendError, Settings, Start,
};

use crate::group::{Hearer, JOINED, Told, Venue, Way, message, offer};
use crate::on_each_way;
use crate::support::{PATIENCE, Pair, accepted, counter, pattern, until, with, worker};

#[test]
fn several_publishers_are_each_heard_in_order() {
    for venue in [Way::Ring, Way::Multicast].map(Venue::new) {
        let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings()));
        let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
        let publishers = [(); 3].map(|()| near.publisher(venue.publishing()).unwrap());
        publishers.iter().for_each(|&it| near.wait_for_subscribers(it, 1, PATIENCE).unwrap());
        let mut heard = BTreeMap::new();
        until(|| {
            near.poll();
            far.poll();
            publishers.iter().for_each(|&publisher| _ = offer(&mut near, publisher, 400));
            while let Some(delivery) = far.next_delivery(&mut subscriber) {
                match delivery {
                    Delivery::Joined { epoch, name, next: 1, restarted: false, .. } => {
                        heard.insert(epoch, (name.to_owned(), 0));
                    }
                    Delivery::Message { epoch, sequence, data, .. } => {
                        let (_, last) = heard.get_mut(&epoch).unwrap();
                        assert_eq!(std::mem::replace(last, sequence) + 1, sequence);
                        assert!(data == message(sequence));
                    }
                    other => panic!("{other:?}"),
                }
            }
            heard.values().filter(|(_, last)| *last == 400).count() == 3
        });
        for info in publishers.map(|publisher| near.publisher_info(publisher).unwrap()) {
            assert_eq!(heard[&info.epoch].0, *info.name);
        }
    }
}

#[test]
fn the_longest_message_arrives_and_a_longer_one_is_refused() {
    on_each_way(|venue| {
        let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings()));
        let publisher = near.publisher(venue.publishing()).unwrap();
        let mut subscriber = far.subscribe(venue.subscribing().start(Start::Oldest)).unwrap();
        near.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
        let limit = near.publisher_info(publisher).unwrap().max_message;
        let refusal = near.publish(publisher, &pattern(0, limit + 1)).unwrap_err();
        assert!(matches!(refusal, SendError::ExceedsHistory { limit: 65_536, .. }), "{refusal}");
        far.wait_delivery(&mut subscriber, PATIENCE).unwrap();
        // More than once round the ring, and never in step with it.
        for round in 0..9 {
            let data = pattern(round, limit - round);
            until(|| {
                near.poll();
                far.poll();
                accepted(
                    near.publish_in_place(publisher, data.len(), |room| {
                        room.copy_from_slice(&data)
                    }),
                )
            });
            let delivery = far.wait_delivery(&mut subscriber, PATIENCE).unwrap();
            assert!(matches!(delivery, Delivery::Message { data: got, .. } if got == data));
        }
    });
}

#[test]
fn late_joiners_start_where_they_ask() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let publisher = near.publisher(venue.publishing()).unwrap();
        until(|| offer(&mut near, publisher, 1000) == 1000);
        let oldest = near.publisher_info(publisher).unwrap().oldest;
        let starts = [Start::Now, Start::Oldest, Start::Sequence(990), Start::Sequence(2)];
        let mut hearers = starts
            .map(|start| Hearer::new(worker(venue.settings()), venue.subscribing().start(start)));
        hearers.iter_mut().for_each(|hearer| hearer.until(|it| it.next == 1001));
        let joined = |next| Told::Joined { next, restarted: false };
        let told = hearers.each_ref().map(|hearer| &hearer.told[..]);
        let late = [joined(2), Told::Gap(2..oldest)];
        assert_eq!(told, [&[joined(1001)][..], &[joined(oldest)], &[joined(990)], &late]);
    });
}

#[test]
fn with_default_links_neighbours_share_the_ring_and_are_spared_the_datagrams() {
    let venue = Venue::new(Way::Multicast);
    let auto = with(venue.settings(), &[("link", "auto")]);
    let mut near = worker(auto.clone());
    let publisher = near.publisher(venue.publishing()).unwrap();
    let mut hearers =
        [auto, venue.settings()].map(|it| Hearer::new(worker(it), venue.subscribing()));
    near.wait_for_subscribers(publisher, 2, PATIENCE).unwrap();
    until(|| {
        near.poll();
        offer(&mut near, publisher, 1000);
        hearers.iter_mut().for_each(|hearer| _ = hearer.turn());
        hearers.iter().all(|hearer| hearer.next == 1001)
    });
    let subscribers = near.publisher_info(publisher).unwrap().subscribers;
    let on_ring = subscribers.iter().filter(|it| it.link == LinkKind::Shm).count();
    let packets = hearers.each_mut().map(|it| counter(&mut it.worker, "group_packets_received"));
    // On a starved machine the network may be quicker than the ring, and that is as good.
    assert_eq!(packets.map(|count| count == 0), [on_ring == 1, false]);
}

#[test]
fn both_feeds_bring_each_message_and_it_is_delivered_once() {
    let (venue, b) = (Venue::new(Way::Multicast), Venue::new(Way::Multicast).group());
    let mut near = worker(venue.settings());
    let publisher = near.publisher(venue.publishing().feed_b(b)).unwrap();
    let mut hearers = [venue.subscribing().feed_b(b), b.into()]
        .map(|options| Hearer::new(worker(venue.settings()), options));
    near.wait_for_subscribers(publisher, 2, PATIENCE).unwrap();
    assert_eq!(offer(&mut near, publisher, 20), 20);
    hearers.iter_mut().for_each(|hearer| hearer.until(|it| it.next == 21));
    hearers[0].until(|hearer| counter(&mut hearer.worker, "group_unneeded") >= 20);
    assert_eq!((hearers[0].next, &hearers[0].told[..]), (21, &[JOINED][..]));
}

#[test]
fn a_handler_can_publish_and_a_batch_shares_packets() {
    let venue = Venue::new(Way::Multicast);
    let Pair { mut near, mut far, to_near, .. } = Pair::new(venue.settings());
    let publisher = near.publisher(venue.publishing()).unwrap();
    let mut subscriber = far.subscribe(venue.subscribing()).unwrap();
    near.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
    near.batch(|sender| (0..100).try_for_each(|_| sender.publish(publisher, b"batched").map(drop)))
        .unwrap();
    let packets = counter(&mut near, "group_packets_sent");
    assert!((2..=3).contains(&packets), "{packets}");

    near.on_message(0, move |sender, order| drop(sender.publish(publisher, order.data())));
    far.send(to_near, 0, b"traded").unwrap();
    until(|| {
        near.poll();
        far.poll();
        let delivery = far.next_delivery(&mut subscriber);
        matches!(delivery, Some(Delivery::Message { sequence: 101, data: b"traded", .. }))
    });
}

#[test]
fn a_close_that_runs_out_of_time_names_the_laggard_who_still_learns_of_the_end() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let mut hearer = Hearer::new(worker(venue.settings().name("slow")), venue.subscribing());
        let publisher = near.publisher(venue.publishing()).unwrap();
        hearer.until(|hearer| hearer.next == 1);
        offer(&mut near, publisher, 3);
        let error = near.close_publisher(publisher, Duration::from_millis(20)).unwrap_err();
        assert!(error.to_string().contains("slow has yet to take 3 messages"), "{error}");
        let closed = near.publish(publisher, b"late");
        assert!(matches!(closed, Err(SendError::Failed(why)) if why.cause() == Cause::Closed));
        assert!(matches!(near.publisher_info(publisher), Err(Error::Failed(_))));
        hearer.until_ended();
        assert_eq!(hearer.next, 4);
    });
}

#[test]
fn a_dropped_worker_delivers_everything_to_a_program_that_takes_it_only_afterwards() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let small = venue.settings().socket_buffer(64 << 10);
        let mut hearer = Hearer::new(worker(small), venue.subscribing());
        let publisher = near.publisher(venue.publishing()).unwrap();
        hearer.until(|hearer| hearer.next == 1);
        assert_eq!(offer(&mut near, publisher, 200), 200);
        drop(near);
        hearer.until_ended();
        assert_eq!((hearer.next, hearer.told), (201, vec![JOINED, Told::Ended]));
    });
}

#[test]
fn two_workers_that_hold_each_other_up_can_both_be_dropped() {
    on_each_way(|venue| {
        let venues = [venue, Venue::new(venue.way)];
        let mut ends = [0, 1].map(|end| {
            let mut worker = worker(venue.settings().peer_timeout(10 * PATIENCE));
            let publisher = worker.publisher(venues[end].publishing()).unwrap();
            let subscriber = worker.subscribe(venues[1 - end].subscribing()).unwrap();
            (worker, publisher, subscriber)
        });
        for (worker, publisher, _) in &mut ends {
            worker.wait_for_subscribers(*publisher, 1, PATIENCE).unwrap();
            assert!(offer(worker, *publisher, 1000) < 1000);
        }
        let leavers = ends
            .map(|(worker, _, subscriber)| (std::thread::spawn(move || drop(worker)), subscriber));
        until(|| leavers.iter().all(|(thread, _)| thread.is_finished()));
    });
}

#[test]
fn on_the_ring_an_end_that_keeps_a_rescue_out_for_longer_than_the_timeout_is_alive() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let venues = [(); 2].map(|()| Venue::new(Way::Ring));
    let settings = venues[0].settings().peer_timeout(TIMEOUT).idle(Idle::Park);
    let mut hearers =
        venues.map(|venue| Hearer::new(worker(settings.clone()), venue.subscribing()));
    // Each worker publishes to the other.
    let publishers =
        [0, 1].map(|end| hearers[end].worker.publisher(venues[1 - end].publishing()).unwrap());
    hearers.iter_mut().for_each(|hearer| hearer.until(|it| it.next == 1));
    let [busy, other] = &mut hearers;
    std::thread::scope(|scope| {
        let batch = scope.spawn(|| {
            busy.worker.batch(|sender| {
                std::thread::sleep(TIMEOUT * 11 / 10);
                sender.publish(publishers[0], message(1))
            })
        });
        other.until(|it| it.next == 2);
        batch.join().unwrap().unwrap();
    });
    assert_eq!(other.told, [JOINED]);
    assert!(matches!(other.worker.next_event(), Some(Event::Subscribed { .. })));
    assert!(other.worker.next_event().is_none());
}

#[test]
fn a_subscriber_that_is_dropped_leaves_and_one_of_another_worker_says_so_once() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let publisher = near.publisher(venue.publishing()).unwrap();
        let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
        hearer.until(|hearer| !hearer.told.is_empty());
        let Hearer { worker: _far, mut subscriber, .. } = hearer;
        assert!(matches!(near.next_delivery(&mut subscriber), Some(Delivery::Failed { .. })));
        assert_eq!(near.next_delivery(&mut subscriber), None);
        drop(subscriber);
        assert!(matches!(near.wait_event(PATIENCE), Ok(Event::Subscribed { .. })));
        let event = near.wait_event(PATIENCE).unwrap();
        let Event::Unsubscribed { publisher: left, failure, .. } = event else {
            panic!("{event:?}")
        };
        assert_eq!((left, failure.cause()), (publisher, Cause::Closed));
    });
}

#[test]
fn a_subscriber_that_is_dropped_before_it_has_ever_polled_has_left_and_is_not_dead() {
    let venue = Venue::new(Way::Ring);
    let (mut near, mut far) = (worker(venue.settings()), worker(venue.settings()));
    let _publisher = near.publisher(venue.publishing()).unwrap();
    for _ in 0..10 {
        let subscriber = far.subscribe(venue.subscribing()).unwrap();
        assert!(matches!(near.wait_event(PATIENCE), Ok(Event::Subscribed { .. })));
        drop(subscriber);
        let event = near.wait_event(PATIENCE).unwrap();
        let Event::Unsubscribed { failure, .. } = event else { panic!("{event:?}") };
        assert_eq!(failure.cause(), Cause::Closed);
    }
}

#[test]
fn another_key_is_not_heard_and_is_named_in_a_notice() {
    let venue = Venue::new(Way::Multicast);
    let settings = with(venue.settings(), &[("link", "auto")]);
    let node = Node::start(settings.clone().key("another key, of at least 32 characters")).unwrap();
    let mut hearer = Hearer::new(node.worker().unwrap(), venue.subscribing());
    let mut near = worker(settings);
    let publisher = near.publisher(venue.publishing()).unwrap();
    offer(&mut near, publisher, 5);
    hearer.until(|hearer| counter(&mut hearer.worker, "group_unproven") >= 6);
    until(|| node.notices().iter().any(|notice| notice.contains("the same SPINWIRE_KEY")));
    let error = near.wait_for_subscribers(publisher, 1, Duration::ZERO).unwrap_err();
    assert!(hearer.told.is_empty() && error.to_string().contains("0 of 1 subscribers"), "{error}");
}

#[test]
fn mistakes_are_refused_with_the_remedy() {
    for text in [
        "",
        "239.1.2.3",
        "239.1.2.3:0",
        "127.0.0.1:7500",
        "[ff02::1%2]:7500",
        "[::1]:7500",
        "feed:7500",
    ] {
        let error = text.parse::<Group>().unwrap_err().to_string();
        assert!(error.contains("such as 239.1.2.3:7500"), "{error}");
    }
    assert_eq!(" 239.1.2.3:7500\r\n".parse::<Group>().unwrap().to_string(), "239.1.2.3:7500");

    let venue = Venue::new(Way::Unicast);
    let mut near = worker(venue.settings());
    let taken = near.publisher(venue.publishing()).unwrap();
    let plain = || PublisherOptions::new(venue.group());
    for (options, remedy) in [
        (plain().history(100_000), "a power of two"),
        (plain().history(1 << 31), "to 1 GiB"),
        (plain().name(""), "1 to 64 bytes"),
        (plain().name("two\nlines"), "on one line"),
        (plain().repair_limit(10, 0), "1 byte a second"),
        (venue.publishing(), "a free port"),
    ] {
        let error = near.publisher(options).unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }
    near.close_publisher(taken, PATIENCE).unwrap();
    near.publisher(venue.publishing()).expect("the address is free at once");
    assert!(Settings::default().set("multicast_ttl", "256").is_err());
}

#[test]
fn a_parked_subscriber_sleeps() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let mut hearer =
            Hearer::new(worker(venue.settings().idle(Idle::Park)), venue.subscribing());
        near.publisher(venue.publishing()).unwrap();
        hearer.until(|hearer| hearer.next == 1);
        // A yield does not count among these.
        let sleeps = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let count = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
            count.unwrap().trim().parse::<u64>().unwrap()
        };
        let before = sleeps();
        hearer.until(|_| sleeps() >= before + 20);
    });
}

#[test]
fn a_subscriber_joins_a_group_that_is_busy() {
    let venue = Venue::new(Way::Multicast);
    let mut near = worker(venue.settings());
    let publisher = near.publisher(venue.publishing()).unwrap();
    let small = venue.settings().socket_buffer(16 << 10);
    let mut first = Hearer::new(worker(venue.settings()), venue.subscribing());
    first.until(|hearer| hearer.next == 1);
    let (mut late, mut published) = (Hearer::new(worker(small), venue.subscribing()), 0);
    until(|| {
        published = offer(&mut near, publisher, published + 1);
        near.poll();
        first.turn();
        late.turn();
        late.next > 1 && late.next == published + 1
    });
    assert!(matches!(late.told[..], [Told::Joined { .. }]), "{:?}", late.told);
}

#[test]
fn an_aborted_publisher_fails_without_the_wait_for_a_timeout() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings());
        let patient = venue.settings().peer_timeout(10 * PATIENCE);
        let mut hearer = Hearer::new(worker(patient), venue.subscribing());
        let publisher = near.publisher(venue.publishing()).unwrap();
        hearer.until(|hearer| hearer.next == 1);
        offer(&mut near, publisher, 3);
        near.abort_publisher(publisher);
        hearer.until(|hearer| hearer.told.last() == Some(&Told::Failed(Cause::Dead)));
        assert_eq!(hearer.next, 4);
    });
}

#[test]
fn a_reader_that_races_a_writer_who_never_waits_gets_no_torn_message() {
    let venue = Venue::new(Way::Ring);
    let mut near = worker(venue.settings());
    let options = venue.publishing().policy(Policy::NeverWait).history(64 << 10);
    let publisher = near.publisher(options).unwrap();
    let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
    hearer.until(|hearer| hearer.next == 1);
    offer(&mut near, publisher, 1000);
    std::thread::scope(|scope| {
        scope.spawn(|| hearer.until_ended());
        offer(&mut near, publisher, 200_000);
        near.close_publisher(publisher, PATIENCE).unwrap();
    });
    assert!(hearer.next == 200_001 && matches!(hearer.told[1], Told::Gap(_)));
}
