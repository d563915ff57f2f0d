//! Starts that a publisher has not reached, and subscribers that were there only just before it.

use spinwire_dataplane::base::{Cause, Counter, MILLISECOND};
use spinwire_dataplane::multicast::Start;
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, audience, lose};
use crate::group::{Arena, Style, Told};

const AT_100: Told = Told::Joined { next: 100, restarted: false };
const REFUSED: Told = Told::Failed(Cause::Refused);

#[test]
fn a_start_that_a_running_publisher_has_not_reached_is_told_at_once_and_served_if_it_comes() {
    for total in [10, 98, 99, 150] {
        let mut arena = audience(Style::default(), 0);
        arena.publish(0, 10, 200);
        arena.run_for(200 * MILLISECOND);
        let start = Start::Sequence(100);
        let hosts = [arena.add_subscriber(start), arena.add_neighbour(0, start)];
        arena.run_for(100 * MILLISECOND);
        hosts.iter().for_each(|&host| assert_eq!(arena.account(host, 0).told, [AT_100, REFUSED]));
        arena.publish(0, total - 10, 200);
        arena.finish(0);
        for host in hosts {
            let told = &[AT_100, REFUSED, AT_100, Told::Ended][..if total < 99 { 2 } else { 4 }];
            let account = arena.account(host, 0);
            assert_eq!(account.told, told);
            assert_eq!(account.messages, total.saturating_sub(99) as u64);
        }
    }
}

#[test]
fn a_later_publisher_that_ends_before_the_start_is_no_success() {
    for (total, last) in [(0, REFUSED), (98, REFUSED), (99, Told::Ended), (150, Told::Ended)] {
        let mut arena = Arena::new(1, Style::default());
        arena.add_subscriber(Start::Sequence(100));
        arena.run_for(30 * MILLISECOND);
        arena.add_publisher("feed");
        arena.until(|arena| arena.account(0, 1).next == 100);
        // What is only passed over must be repaired too, or the publisher would never be done.
        lose(&mut arena, |_, kind, _| kind == Kind::DATA);
        arena.publish(1, total, 200);
        arena.finish(1);
        assert_eq!(arena.account(0, 1).told, [AT_100, last]);
    }
}

#[test]
fn the_least_lead_counts_though_the_first_beacon_is_lost_and_the_publisher_is_slow_to_read() {
    for pause in [20 * MILLISECOND, 300 * MILLISECOND] {
        let mut arena = Arena::new(1, Style::default());
        arena.add_subscriber(Start::Now);
        arena.run_for(1000);
        arena.network.weather.delay = MILLISECOND;
        let mut beacons = 0..;
        lose(&mut arena, move |_, kind, _| kind == Kind::BEACON && beacons.next() == Some(0));
        arena.add_publisher("feed");
        arena.publish(1, 10, 200);
        arena.until(|arena| arena.count(0, Counter::GroupBytesSent) > 0);
        arena.members[1].stopped_until = arena.now + pause;
        arena.finish(1);
        assert_eq!(arena.account(0, 1).told, [JOINED, Told::Ended]);
    }
}

#[test]
fn one_that_came_later_is_not_taken_for_early_because_it_was_stopped() {
    let mut arena = audience(Style::default(), 0);
    arena.publish(0, 10, 200);
    arena.run_for(100 * MILLISECOND);
    arena.add_subscriber(Start::Now);
    arena.members[1].stopped_until = arena.now + 300 * MILLISECOND;
    arena.run_for(100 * MILLISECOND);
    // It finds only old beacons when it runs again, which would make it the older of the two.
    lose(&mut arena, |_, kind, _| kind == Kind::BEACON);
    arena.until(|arena| arena.account(1, 0).next > 0);
    assert_eq!(arena.account(1, 0).next, 11);
}
