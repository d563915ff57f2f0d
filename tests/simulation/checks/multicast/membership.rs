//! Slow subscribers, late ones, and the deaths and returns of either end.

use std::sync::atomic::Ordering::Relaxed;

use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::{Delivery, Policy, Start, SubscriberEvent, Taken};
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, all_get, audience, lose};
use crate::group::{Arena, NEW_KEY, Part, Style, TIMEOUT, Told, id_of};

/// Hosts 1 and 2 on the network, and 3 and 4 on the publisher's ring.
fn mixed(policy: Policy) -> Arena {
    let mut arena = audience(Style { policy, ..Style::default() }, 2);
    let neighbours = [(); 2].map(|()| arena.add_neighbour(0, Start::Now));
    arena.run_for(100 * MILLISECOND);
    assert!(neighbours.iter().all(|&host| arena.account(host, 0).next == 1));
    arena.speaker(0).events.clear();
    arena
}

fn lag_of(arena: &mut Arena, host: usize) -> u64 {
    let subscribers = arena.speaker(0).publication.info().subscribers;
    subscribers.iter().find(|subscriber| subscriber.id == id_of(host)).unwrap().lag
}

#[test]
fn a_publisher_that_waits_is_held_by_the_slowest_for_any_time_and_sees_who_that_is() {
    for slow in [1, 3] {
        let mut arena = mixed(Policy::Wait);
        arena.hearer(slow).busy_until = arena.now + 2 * TIMEOUT;
        arena.publish(0, 500, 200);
        arena.run_for(2 * TIMEOUT - MILLISECOND);
        let published = arena.speaker(0).published;
        assert!((300..=315).contains(&published), "{published}");
        assert_eq!([slow, slow + 1].map(|host| lag_of(&mut arena, host)), [published, 0]);
        all_get(&mut arena, 4, 500);
        assert!(arena.speaker(0).events.is_empty());
    }
}

#[test]
fn one_that_never_waits_names_who_fell_out_and_that_one_gets_a_gap_and_goes_on() {
    for slow in [1, 3] {
        let mut arena = mixed(Policy::NeverWait);
        arena.hearer(slow).busy_until = arena.now + 200 * MILLISECOND;
        arena.speaker(0).spacing = 20_000;
        arena.publish(0, 1000, 200);
        arena.run_for(150 * MILLISECOND);
        assert_eq!([slow, slow + 1].map(|host| lag_of(&mut arena, host)), [1000, 0]);
        arena.run_for(100 * MILLISECOND);
        arena.publish(0, 1, 200);
        arena.finish(0);
        let [SubscriberEvent::Overrun(named)] = &arena.speaker(0).events[..] else { panic!() };
        assert_eq!(named.id, id_of(slow));
        let account = arena.account(slow, 0);
        let [JOINED, Told::Gap(missed), Told::Ended] = &account.told[..] else {
            panic!("{account:?}")
        };
        assert!(account.next == 1002 && (990..=1001).contains(&missed.end), "{account:?}");
        assert_eq!(arena.account(slow + 1, 0).messages, 1001);
    }
}

#[test]
fn one_whose_port_has_queued_more_than_the_history_is_not_said_to_have_fallen_out() {
    let style = Style { policy: Policy::NeverWait, port_room: 4096, ..Style::default() };
    let mut arena = audience(style, 1);
    arena.speaker(0).events.clear();
    arena.members[1].stopped_until = arena.now + 100 * MILLISECOND;
    arena.speaker(0).spacing = 20_000;
    arena.publish(0, 2000, 200);
    all_get(&mut arena, 1, 2000);
    arena.finish(0);
    assert!(arena.speaker(0).events.is_empty());
}

#[test]
fn a_stopped_subscriber_holds_nobody_beyond_the_timeout_and_is_told_when_it_returns() {
    for stopped in [1, 3] {
        let mut arena = mixed(Policy::Wait);
        arena.members[stopped].stopped_until = arena.now + 2 * TIMEOUT;
        arena.publish(0, 1000, 200);
        arena.run_for(TIMEOUT * 3 / 4);
        assert!(arena.speaker(0).published < 1000);
        arena.run_for(TIMEOUT / 4 + 10 * MILLISECOND);
        assert_eq!(arena.account(stopped + 1, 0).messages, 1000);
        let [SubscriberEvent::Left(named, why)] = &arena.speaker(0).events[..] else { panic!() };
        assert_eq!((named.id, why.cause()), (id_of(stopped), Cause::Dead));

        arena.until(|arena| arena.speaker(0).publication.subscribers() == 4);
        arena.publish(0, 1, 200);
        arena.finish(0);
        let account = arena.account(stopped, 0);
        assert!(matches!(account.told[..], [JOINED, Told::Gap(_), Told::Ended]), "{account:?}");
        assert_eq!(account.next, 1002);
    }
}

#[test]
fn a_group_that_is_stopped_as_a_whole_resumes_intact() {
    let mut arena = mixed(Policy::Wait);
    let until = arena.now + 10 * TIMEOUT;
    arena.members.iter_mut().for_each(|member| member.stopped_until = until);
    arena.publish(0, 500, 200);
    arena.finish(0);
    (1..=4).for_each(|host| assert_eq!(arena.account(host, 0).told, [JOINED, Told::Ended]));
}

#[test]
fn a_publisher_taken_for_dead_goes_on_where_it_was() {
    let mut arena = mixed(Policy::Wait);
    arena.publish(0, 10, 200);
    all_get(&mut arena, 4, 10);
    arena.members[0].stopped_until = arena.now + 2 * TIMEOUT;
    arena.run_for(TIMEOUT + 50 * MILLISECOND);
    (1..=4).for_each(|host| assert_eq!(arena.account(host, 0).told.len(), 2));
    arena.publish(0, 10, 200);
    all_get(&mut arena, 4, 20);
    let told = [JOINED, Told::Failed(Cause::Dead), Told::Joined { next: 11, restarted: false }];
    (1..=4).for_each(|host| assert_eq!(arena.account(host, 0).told, told));
}

#[test]
fn a_restart_is_told_before_the_timeout_with_what_was_lost_of_the_predecessor() {
    let mut arena = audience(Style::default(), 1);
    lose(&mut arena, |path, kind, position| path.from == 0 && kind <= Kind::REPAIR && position > 0);
    arena.publish(0, 3, 200);
    arena.run_for(10 * MILLISECOND);
    arena.members[0].part = Part::Gone;
    let (died, again) = (arena.now, arena.add_publisher("feed"));
    arena.publish(again, 5, 200);
    arena.until(|arena| arena.account(1, again).messages == 5);
    assert!(arena.now - died < TIMEOUT * 3 / 4);
    assert_eq!(arena.account(1, 0).told, [JOINED, Told::Gap(2..4), Told::Failed(Cause::Restarted)]);
    assert_eq!(arena.account(1, again).told, [Told::Joined { next: 1, restarted: true }]);
}

#[test]
fn two_living_publishers_are_both_heard_even_under_one_name() {
    let mut arena = audience(Style::default(), 1);
    for publisher in [arena.add_publisher("feed"), 0] {
        arena.publish(publisher, 500, 200);
    }
    arena.until(|arena| arena.account(1, 2).messages == 500);
    for publisher in [0, 2] {
        arena.finish(publisher);
        assert_eq!(arena.account(1, publisher).told, [JOINED, Told::Ended]);
    }
}

#[test]
fn late_joiners_start_where_they_ask_whether_first_or_not_and_on_either_link() {
    let mut arena = Arena::new(1, Style::default());
    arena.add_publisher("feed");
    arena.publish(0, 1000, 200);
    arena.until(|arena| arena.speaker(0).published == 1000);
    let oldest = arena.speaker(0).publication.info().oldest;
    assert!((680..720).contains(&oldest), "{oldest}");
    let mut joiners = Vec::new();
    for (start, next) in [
        (Start::Now, 1001),
        (Start::Oldest, oldest),
        (Start::Sequence(900), 900),
        (Start::Sequence(5), 5),
        (Start::Sequence(1001), 1001),
        (Start::Now, 1001),
    ] {
        joiners
            .extend([(arena.add_subscriber(start), next), (arena.add_neighbour(0, start), next)]);
        arena.run_for(60 * MILLISECOND);
    }
    arena.publish(0, 10, 200);
    arena.finish(0);
    for (host, next) in joiners {
        let gap = (next < oldest).then_some(Told::Gap(next..oldest));
        let told = [Some(Told::Joined { next, restarted: false }), gap, Some(Told::Ended)];
        assert_eq!(arena.account(host, 0).told, Vec::from_iter(told.into_iter().flatten()));
        assert_eq!(arena.account(host, 0).messages, 1011 - next.max(oldest));
    }
}

#[test]
fn one_who_was_there_first_gets_everything_of_a_publisher_that_does_not_wait_for_it() {
    let mut arena = Arena::new(1, Style::default());
    arena.add_subscriber(Start::Now);
    arena.run_for(30 * MILLISECOND);
    // Not even the first beacons arrive.
    let mut beacons = 0..;
    lose(&mut arena, move |_, kind, _| kind == Kind::BEACON && beacons.next() < Some(3));
    let publisher = arena.add_publisher("feed");
    arena.publish(publisher, 1000, 200);
    arena.finish(publisher);
    assert_eq!(arena.account(0, publisher).told, [JOINED, Told::Ended]);
}

#[test]
fn nobody_of_another_key_or_group_is_heard_or_served() {
    let mut arena = audience(Style::default(), 1);
    let strangers = [Style { key: NEW_KEY, ..arena.style }, Style { group_port: 1, ..arena.style }];
    let strangers = strangers.map(|style| {
        arena.style = style;
        (arena.add_publisher("stranger"), arena.add_subscriber(Start::Oldest))
    });
    for publisher in [0, strangers[0].0, strangers[1].0] {
        arena.publish(publisher, 10, 200);
    }
    arena.run_for(200 * MILLISECOND);
    for (publisher, subscriber) in strangers.into_iter().chain([(0, 1)]) {
        assert_eq!(arena.speaker(publisher).publication.subscribers(), 1);
        assert_eq!(arena.account(subscriber, publisher).messages, 10);
        assert_eq!(arena.hearer(subscriber).accounts.len(), 1);
        assert!(arena.count(subscriber, Counter::GroupUnproven) > 0);
    }
}

#[test]
fn a_neighbour_that_sleeps_is_rung_for_once() {
    let mut arena = mixed(Policy::Wait);
    let now = arena.now;
    assert!(!arena.hearer(3).subscription.request_wakeup(now));
    assert!(arena.hearer(3).subscription.request_wakeup(now + MILLISECOND));
    for is_rung in [true, false] {
        arena.speaker(0).publication.publish(0, false, |_| {});
        assert_eq!(
            [3, 4].map(|host| arena.members[host].doorbell.answer().mail()),
            [is_rung, false]
        );
    }
}

#[test]
fn one_whose_queue_takes_longer_than_the_timeout_to_read_is_not_taken_for_dead() {
    // One that waits would not let the queue grow so long.
    let style = Style { policy: Policy::NeverWait, ..Style::default() };
    let mut arena = audience(Style { port_room: 2048, history: 1 << 20, ..style }, 1);
    arena.publish(0, 2000, 200);
    while arena.account(1, 0).next <= 2000 {
        arena.members[1].stopped_until = arena.now + 20 * MILLISECOND;
        arena.run_for(20 * MILLISECOND + MICROSECOND);
    }
    assert!(arena.now > 2 * TIMEOUT);
    assert!(matches!(arena.speaker(0).events[..], [SubscriberEvent::Joined(_)]));
}

#[test]
fn one_who_was_there_first_does_not_fetch_the_history_again_when_it_returns() {
    let mut arena = Arena::new(1, Style::default());
    arena.add_subscriber(Start::Now);
    arena.run_for(30 * MILLISECOND);
    arena.add_publisher("feed");
    arena.until(|arena| arena.account(0, 1).next == 1);
    arena.publish(1, 200, 200);
    arena.until(|arena| arena.account(0, 1).next == 201);
    arena.members[1].stopped_until = arena.now + 2 * TIMEOUT;
    arena.until(|arena| arena.account(0, 1).told.len() == 3);
    arena.finish(1);
    assert_eq!(arena.count(1, Counter::GroupPacketsResent), 0);
}

#[test]
fn a_start_that_status_is_a_gap_with_each_of_two_running_publishers_of_one_name() {
    let mut arena = Arena::new(1, Style::default());
    let publishers = [(); 2].map(|()| arena.add_publisher("feed"));
    publishers.iter().for_each(|&publisher| arena.publish(publisher, 1000, 200));
    arena.run_for(200 * MILLISECOND);
    arena.add_subscriber(Start::Sequence(5));
    for publisher in publishers {
        arena.until(|arena| arena.account(2, publisher).next == 1001);
        let oldest = arena.speaker(publisher).publication.info().oldest;
        let told = [Told::Joined { next: 5, restarted: false }, Told::Gap(5..oldest)];
        assert_eq!(arena.account(2, publisher).told, told);
    }
}

#[test]
fn a_restart_on_the_ring_follows_its_predecessor_though_both_are_found_at_once() {
    let mut arena = Arena::new(1, Style { feeds: 0, ..Style::default() });
    arena.add_subscriber(Start::Oldest);
    arena.members[0].stopped_until = 20 * MILLISECOND;
    let [old, new] = [(); 2].map(|()| arena.add_publisher("feed"));
    let [status, _] = [old, new].map(|publisher| arena.introduce(0, publisher, Start::Oldest));
    arena.run_for(10 * MILLISECOND);
    arena.members[old].part = Part::Gone;
    status.set_gone();
    arena.run_for(200 * MILLISECOND);
    assert_eq!(arena.account(0, old).told, [JOINED, Told::Failed(Cause::Restarted)]);
    assert_eq!(arena.account(0, new).told, [Told::Joined { next: 1, restarted: true }]);
}

#[test]
fn a_neighbour_that_keeps_its_distance_gets_the_last_messages_of_a_publisher_that_dies() {
    let mut arena = Arena::new(1, Style { feeds: 0, ..Style::default() });
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    let status = arena.introduce(1, 0, Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    let burst = |arena: &mut Arena, count| {
        (0..count).for_each(|_| _ = arena.speaker(0).publication.publish(0, false, |_| {}));
    };
    burst(&mut arena, 1500);
    while arena.account(1, 0).messages < 1500 {
        arena.run_for(MICROSECOND);
    }
    burst(&mut arena, 3);
    arena.members[0].part = Part::Gone;
    status.set_gone();
    arena.members[1].doorbell.ring_for_mail();
    arena.run_for(5 * MILLISECOND);
    let account = arena.account(1, 0);
    assert_eq!((account.next, &account.told[..]), (1504, &[JOINED, Told::Failed(Cause::Dead)][..]));
}

#[test]
fn a_neighbour_that_is_overrun_in_mid_stream_gets_the_newest_messages_of_a_dead_publisher() {
    let style =
        Style { feeds: 0, history: 64 << 10, policy: Policy::NeverWait, ..Style::default() };
    let mut arena = Arena::new(1, style);
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    let status = arena.introduce(1, 0, Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    let burst = |arena: &mut Arena, count| {
        (0..count).for_each(|_| _ = arena.speaker(0).publication.publish(0, false, |_| {}));
    };
    burst(&mut arena, 2000);
    let hearer = arena.hearer(1);
    let mut take = || hearer.subscription.take(&mut hearer.subscriber);
    assert!((0..1500).all(|_| take() == Taken::Message));
    burst(&mut arena, 20_000);
    status.set_gone();
    let (now, hearer) = (arena.now, arena.hearer(1));
    hearer.subscription.serve(now, true);
    let mut newest = 0;
    while let taken = hearer.subscription.take(&mut hearer.subscriber)
        && let Some(delivery) = taken.delivery(&hearer.subscriber)
    {
        if let Delivery::Message { sequence, .. } = delivery {
            newest = sequence;
        }
    }
    assert_eq!(newest, 22_000);
}

#[test]
fn a_gap_just_before_a_subscriber_leaves_is_known_to_the_publisher() {
    for slow in [1, 3] {
        let mut arena = mixed(Policy::NeverWait);
        arena.members[slow].stopped_until = arena.now + 50 * MILLISECOND;
        arena.publish(0, 1000, 200);
        arena.run_for(49 * MILLISECOND);
        // The publisher hears nothing of it until its farewell.
        match slow {
            1 => lose(&mut arena, |_, kind, _| kind == Kind::REPORT),
            _ => arena.members[0].stopped_until = arena.now + 200 * MILLISECOND,
        }
        arena.run_for(150 * MILLISECOND);
        lose(&mut arena, |_, _, _| false);
        arena.hearer(slow).subscription.leave();
        arena.run_for(100 * MILLISECOND);
        let missed = arena.count(slow, Counter::GroupMessagesMissed);
        let events = &arena.speaker(0).events;
        let left = events.iter().find_map(|event| match event {
            SubscriberEvent::Left(subscriber, _) => Some(subscriber.missed),
            _ => None,
        });
        assert!(missed > 0 && left == Some(missed), "{left:?} of {missed}");
    }
}

#[test]
fn a_publisher_whose_port_gets_another_address_is_answered_there() {
    let mut arena = Arena::new(1, Style::default());
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    for (address, subscribers) in [(0, 1), (99, 0), (0, 1)] {
        arena.members[0].address.store(address, Relaxed);
        arena.until(|arena| arena.speaker(0).publication.subscribers() == subscribers);
    }
}

#[test]
fn a_subscriber_that_is_stopped_before_it_has_answered_the_end_still_takes_its_leave() {
    let mut arena = audience(Style::default(), 1);
    arena.run_for(100 * MILLISECOND);
    lose(&mut arena, |_, kind, _| kind == Kind::REPORT);
    arena.speaker(0).publication.end();
    arena.until(|arena| arena.account(1, 0).told.last() == Some(&Told::Ended));
    // Only a part of a stop counts as silence, which this short timeout needs help to make up.
    lose(&mut arena, |_, _, _| true);
    arena.run_for(200 * MILLISECOND);
    lose(&mut arena, |_, _, _| false);
    arena.members[1].stopped_until = arena.now + 60 * MILLISECOND;
    assert!(!arena.speaker(0).publication.is_delivered());
    arena.run_for(70 * MILLISECOND);
    assert!(arena.speaker(0).publication.is_delivered());
}
