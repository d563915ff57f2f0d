//! Subscribers that stand still or crawl beside healthy ones, and publishers that leave beside both.

use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::{Groups, Policy, Start, SubscriberEvent};
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, all_get, audience, lose};
use crate::group::{Arena, Part, Style, TIMEOUT, Told};

/// A history that holds far more than a port does.
fn deep() -> Style {
    Style { port_room: 16, history: 1 << 20, ..Style::default() }
}

#[test]
fn stopped_subscribers_keep_nothing_from_the_others_and_lose_nothing_themselves() {
    for (is_unicast, feeds) in [(false, 1), (false, 2), (true, 1)] {
        let mut arena = audience(Style { is_unicast, feeds, ..deep() }, 3);
        let neighbours = [(); 2].map(|()| arena.add_neighbour(0, Start::Now));
        arena.run_for(100 * MILLISECOND);
        let until = arena.now + TIMEOUT * 3 / 4;
        // One after the other, so that they stand at different positions.
        for (round, stopped) in [1, 2, neighbours[0]].into_iter().enumerate() {
            arena.members[stopped].stopped_until = until;
            arena.publish(0, 1000, 200);
            arena.run_for(TIMEOUT / 4);
            let got = [3, neighbours[1]].map(|host| arena.account(host, 0).messages);
            assert_eq!(got, [1000 * (round as u64 + 1); 2]);
        }
        arena.finish(0);
        (1..=5).for_each(|host| assert_eq!(arena.account(host, 0).told, [JOINED, Told::Ended]));
    }
}

#[test]
fn one_that_joins_while_the_only_subscriber_is_stopped_gets_everything() {
    for (start, messages) in [(Start::Oldest, 2000), (Start::Now, 1000)] {
        let mut arena = audience(deep(), 1);
        arena.members[1].stopped_until = arena.now + TIMEOUT * 3 / 4;
        arena.publish(0, 1000, 200);
        arena.run_for(10 * MILLISECOND);
        arena.add_subscriber(start);
        arena.until(|arena| arena.account(2, 0).next > 0);
        arena.publish(0, 1000, 200);
        arena.run_for(TIMEOUT / 3);
        assert_eq!(arena.account(2, 0).messages, messages);
    }
}

#[test]
fn one_that_crawls_does_not_set_the_pace_of_the_others() {
    let mut arena = audience(deep(), 2);
    arena.publish(0, 4000, 200);
    for _ in 0..3 {
        arena.members[1].stopped_until = arena.now + TIMEOUT / 2;
        arena.run_for(TIMEOUT / 2 + 10 * MICROSECOND);
    }
    assert_eq!(arena.account(2, 0).messages, 4000);
    all_get(&mut arena, 2, 4000);
}

#[test]
fn one_that_has_caught_up_is_spared_an_overflow_again() {
    let mut arena = audience(deep(), 2);
    arena.members[1].stopped_until = arena.now + TIMEOUT / 2;
    arena.publish(0, 1000, 200);
    all_get(&mut arena, 2, 1000);
    arena.run_for(10 * MILLISECOND);
    let resent = arena.count(0, Counter::GroupPacketsResent);
    arena.members[1].stopped_until = arena.now + 20 * MILLISECOND;
    arena.publish(0, 1000, 200);
    all_get(&mut arena, 2, 2000);
    assert!(resent > 0 && arena.count(0, Counter::GroupPacketsResent) == resent);
}

/// Does what a worker that is dropped does with host 0.
fn leave(arena: &mut Arena) {
    arena.until(|arena| arena.speaker(0).queue.is_empty());
    arena.until(|arena| arena.speaker(0).publication.wind_up());
    arena.members[0].part = Part::Gone;
}

#[test]
fn a_publisher_leaves_once_its_bytes_have_arrived_though_no_program_has_taken_them() {
    let mut arena = audience(deep(), 2);
    arena.add_neighbour(0, Start::Now);
    arena.run_for(10 * MILLISECOND);
    let busy_until = arena.now + 10 * TIMEOUT;
    (1..=3).for_each(|host| arena.hearer(host).busy_until = busy_until);
    arena.members[2].stopped_until = arena.now + TIMEOUT * 3 / 4;
    arena.network.weather.loss = 0.1;
    arena.publish(0, 1000, 200);
    leave(&mut arena);
    assert!(arena.now < busy_until);
    arena.run_for(11 * TIMEOUT);
    (1..=3).for_each(|host| assert_eq!(arena.account(host, 0).told, [JOINED, Told::Ended]));
    all_get(&mut arena, 3, 1000);
}

#[test]
fn a_publisher_that_leaves_waits_for_a_subscriber_for_as_long_as_that_lives() {
    let mut arena = audience(deep(), 1);
    lose(&mut arena, |_, kind, _| kind <= Kind::REPAIR);
    arena.publish(0, 10, 200);
    arena.run_for(MILLISECOND);
    for _ in 0..5 {
        assert!(!arena.speaker(0).publication.wind_up());
        arena.run_for(TIMEOUT);
    }
    arena.members[1].part = Part::Gone;
    arena.run_for(TIMEOUT);
    assert!(arena.speaker(0).publication.wind_up());
}

#[test]
fn one_that_never_waits_leaves_a_program_that_takes_nothing() {
    // The first overfills the subscriber's buffer, and the second also falls out of the history.
    for count in [400, 1000] {
        let mut arena = audience(Style { policy: Policy::NeverWait, ..Style::default() }, 1);
        arena.hearer(1).busy_until = arena.now + 1000 * TIMEOUT;
        arena.publish(0, count, 200);
        leave(&mut arena);
        arena.hearer(1).busy_until = 0;
        arena.until(|arena| arena.account(1, 0).told.last() == Some(&Told::Ended));
        assert_eq!(arena.account(1, 0).next, count as u64 + 1);
    }
}

#[test]
fn a_worker_that_winds_up_first_leaves_the_groups_that_it_subscribes_to() {
    let mut arena = audience(Style::default(), 0);
    arena.add_neighbour(0, Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    let Part::Hearer(hearer) = std::mem::replace(&mut arena.members[1].part, Part::Gone) else {
        panic!("no subscriber")
    };
    let mut groups = Groups::default();
    let _subscriber = groups.add_subscription(hearer.subscription);
    assert!(groups.wind_up());
    arena.run_for(TIMEOUT / 4);
    let [_, SubscriberEvent::Left(_, why)] = &arena.speaker(0).events[..] else {
        panic!("still there")
    };
    assert_eq!(why.cause(), Cause::Closed);
}
