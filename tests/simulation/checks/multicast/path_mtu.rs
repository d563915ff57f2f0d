//! Paths that drop long datagrams without a word.

use std::cell::Cell;
use std::rc::Rc;

use spinwire_dataplane::base::{Cause, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::{Policy, SubscriberEvent};
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, all_get, audience};
use crate::group::{Arena, Style, TIMEOUT, Told};

/// Only datagrams up to `mtu` pass between host 1 and the publisher. Gives the length of the latest
/// data that was not the end of what was published.
fn limit(arena: &mut Arena, mtu: usize) -> Rc<Cell<usize>> {
    let (full, mut last) = (Rc::new(Cell::new(0)), 0);
    let noted = full.clone();
    arena.network.filter = Some(Box::new(move |path, datagram| {
        if path.to == 1 && path.rail == 0 && datagram[9] == Kind::DATA {
            noted.set(std::mem::replace(&mut last, datagram.len()));
        }
        datagram.len() <= mtu || path.to + path.from != 1
    }));
    full
}

fn carry_one(arena: &mut Arena) {
    let had = arena.account(1, 0).messages;
    arena.publish(0, 1, 14_000);
    all_get(arena, 2, had + 1);
}

#[test]
fn a_narrow_path_is_served_whenever_it_narrows_and_is_probed_upwards_again() {
    for (is_unicast, feeds) in [(false, 1), (false, 2), (true, 1)] {
        for policy in [Policy::Wait, Policy::NeverWait] {
            let style = Style { is_unicast, feeds, policy, history: 1 << 20, ..Style::default() };
            let mut arena = audience(style, 2);
            for (mtu, used) in [(1380, 1372), (600, 548), (256, 256), (1472, 1472)] {
                let full = limit(&mut arena, mtu);
                arena.run_for(2 * TIMEOUT);
                (0..2).for_each(|_| carry_one(&mut arena));
                assert_eq!(full.get(), used, "{style:?}");
            }
            arena.finish(0);
            assert_eq!(arena.account(1, 0).told, [JOINED, Told::Ended]);
            assert_eq!([1, 2].map(|host| arena.notices(host, "smaller MTU")), [3, 0]);
        }
    }
}

#[test]
fn one_that_keeps_falling_out_of_the_history_finds_the_limit_too() {
    let mut arena = audience(Style { policy: Policy::NeverWait, ..Style::default() }, 1);
    limit(&mut arena, 1300);
    arena.speaker(0).spacing = 200 * MICROSECOND;
    arena.publish(0, 5000, 1400);
    arena.finish(0);
    assert!(arena.account(1, 0).messages > 3500, "{:?}", arena.account(1, 0));
}

#[test]
fn chance_losses_leave_the_datagrams_long() {
    let mut arena = audience(Style { history: 1 << 20, ..Style::default() }, 2);
    (arena.network.weather.loss, arena.network.weather.delay) = (0.2, 5 * MILLISECOND);
    arena.speaker(0).spacing = 20 * MILLISECOND;
    arena.publish(0, 300, 100);
    all_get(&mut arena, 2, 300);
    arena.network.weather.loss = 0.0;
    arena.run_for(TIMEOUT);
    let full = limit(&mut arena, 1472);
    carry_one(&mut arena);
    assert_eq!(full.get(), 1472);
}

#[test]
fn one_that_only_beacons_reach_is_named_at_both_ends_holds_nobody_and_can_come_back() {
    for is_unicast in [false, true] {
        let mut arena = audience(Style { is_unicast, ..Style::default() }, 2);
        limit(&mut arena, 230);
        arena.publish(0, 200, 1000);
        arena.run_for(3 * TIMEOUT / 2);
        assert_eq!(arena.account(2, 0).messages, 200);
        assert_eq!(arena.account(1, 0).told.last(), Some(&Told::Failed(Cause::Unreachable)));
        arena.run_for(3 * TIMEOUT);
        let [_, _, SubscriberEvent::Left(_, why)] = &arena.speaker(0).events[..] else {
            panic!("it must go once, and stay away")
        };
        assert!(why.cause() == Cause::Unreachable && why.to_string().contains("MTU"), "{why}");
        assert!(arena.speaker(0).publication.is_delivered());

        limit(&mut arena, 1472);
        arena.until(|arena| arena.account(1, 0).next == 201);
        arena.publish(0, 200, 1000);
        arena.finish(0);
        assert_eq!(arena.account(1, 0).messages, 200);
    }
}
