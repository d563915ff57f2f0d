//! Loss, and what its repair costs.

use fastrand::Rng;
use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::Policy;
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, all_get, audience, lose};
use crate::group::{Account, Arena, Style, Told};
use crate::network::Path;

/// What a message of 200 bytes takes up in the stream.
const STRIDE: u64 = 208;

fn total(arena: &Arena, counter: Counter) -> u64 {
    (0..arena.members.len()).map(|host| arena.count(host, counter)).sum()
}

#[test]
fn a_packet_that_a_thousand_lose_is_asked_for_by_few_and_resent_once() {
    let mut arena = audience(Style::default(), 1000);
    lose(&mut arena, |_, kind, position| kind == Kind::DATA && position == STRIDE);
    arena.publish(0, 3, 200);
    all_get(&mut arena, 1000, 3);
    arena.run_for(5 * MILLISECOND);
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 1);
    let requests = total(&arena, Counter::GroupRequests);
    println!("{requests} of 1000 asked");
    assert!((1..50).contains(&requests), "{requests}");
}

#[test]
fn requests_that_cross_a_repair_are_merged_however_long_the_round_trip() {
    let mut arena = audience(Style::default(), 100);
    arena.network.weather.delay = 3 * MILLISECOND;
    lose(&mut arena, |_, kind, position| kind == Kind::DATA && position == STRIDE);
    arena.publish(0, 3, 200);
    all_get(&mut arena, 100, 3);
    arena.run_for(10 * MILLISECOND);
    assert!(arena.count(0, Counter::GroupRequestsMerged) >= 99);
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 1);
}

#[test]
fn four_who_each_lose_2_percent_cost_under_one_and_a_half_bytes_a_byte() {
    for spacing in [2 * MICROSECOND, MILLISECOND] {
        let mut arena = audience(Style { history: 1 << 20, ..Style::default() }, 4);
        let mut rng = Rng::with_seed(spacing);
        lose(&mut arena, move |_, _, _| rng.f64() < 0.02);
        arena.speaker(0).spacing = spacing;
        arena.publish(0, 2000, 200);
        all_get(&mut arena, 4, 2000);
        let [sent, resent] =
            [Counter::GroupBytesSent, Counter::GroupPacketsResent].map(|it| arena.count(0, it));
        let ratio = sent as f64 / (2000.0 * 200.0);
        println!("{spacing} ns apart: {ratio:.3} bytes a byte, {resent} repairs");
        // Messages that wait for the window share datagrams.
        assert!(ratio < 1.5 && resent > 50, "{ratio} with {resent} repairs");
    }
}

#[test]
fn a_lost_last_packet_is_repaired_without_further_sends_though_its_repairs_are_lost_too() {
    for (lost_repairs, within) in [(0, MILLISECOND), (2, 10 * MILLISECOND)] {
        let mut arena = audience(Style::default(), 2);
        let mut repairs = 0;
        lose(&mut arena, move |path, kind, position| {
            repairs += u64::from(kind == Kind::REPAIR && path.to == 1);
            let is_last = position == 49 * STRIDE && path.to == 1;
            is_last && (kind == Kind::DATA || kind == Kind::REPAIR && repairs <= lost_repairs)
        });
        arena.publish(0, 50, 200);
        arena.run_for(within);
        assert_eq!(arena.account(1, 0).messages, 50);
        assert_eq!(arena.count(0, Counter::GroupPacketsResent), lost_repairs + 1);
    }
}

#[test]
fn under_sustained_loss_repairs_keep_to_their_share() {
    let limits = Style { repair_percent: 10, repair_rate: 100_000, ..Style::default() };
    let mut arena = audience(Style { policy: Policy::NeverWait, history: 1 << 20, ..limits }, 3);
    let mut rng = Rng::with_seed(2);
    lose(&mut arena, move |path, _, _| path.to == 1 && rng.f64() < 0.5);
    let began = arena.now;
    arena.speaker(0).spacing = 20 * MICROSECOND;
    arena.publish(0, 2000, 1400);
    arena.until(|arena| [2, 3].iter().all(|&host| arena.account(host, 0).messages == 2000));
    let (share, burst) = (2000 * (1408 + 24) / 10, 64 << 10);
    let allowed = share + burst + (arena.now - began) / 10_000;
    let resent = arena.count(0, Counter::GroupBytesResent);
    assert!((share / 2..=allowed).contains(&resent), "{resent} of {allowed}");
    assert!(arena.count(1, Counter::GroupGaps) > 0);
}

#[test]
fn what_is_no_longer_held_becomes_an_exact_gap_and_is_asked_for_no_more() {
    let mut arena = audience(Style { policy: Policy::NeverWait, ..Style::default() }, 1);
    lose(&mut arena, |_, kind, position| kind <= Kind::REPAIR && position == 10 * STRIDE);
    arena.publish(0, 1000, 200);
    arena.until(|arena| arena.account(1, 0).next == 1001);
    let Account { messages, told, .. } = arena.account(1, 0);
    let [JOINED, Told::Gap(missed)] = &told[..] else { panic!("{told:?}") };
    assert_eq!((missed.start, messages + missed.end - missed.start), (11, 1000));
    let (messages, requests) = (*messages, arena.count(1, Counter::GroupRequests));

    arena.publish(0, 5, 200);
    arena.run_for(200 * MILLISECOND);
    assert_eq!(arena.account(1, 0).messages, messages + 5);
    assert_eq!(arena.count(1, Counter::GroupRequests), requests);
}

#[test]
fn with_two_feeds_only_what_both_lose_is_asked_for() {
    let mut arena = audience(Style { feeds: 2, ..Style::default() }, 1);
    lose(&mut arena, |path, kind, position| {
        let message = position / STRIDE;
        kind == Kind::DATA && (message % 3 == path.rail as u64 || message == 200)
    });
    arena.publish(0, 200, 200);
    all_get(&mut arena, 1, 200);
    arena.run_for(50 * MILLISECOND);
    assert_eq!(arena.count(1, Counter::GroupRequests), 0);

    arena.publish(0, 10, 200);
    all_get(&mut arena, 1, 210);
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 1);
}

#[test]
fn either_feed_alone_carries_messages_and_repairs() {
    for rail in [0, 1] {
        let mut arena = audience(Style { feeds: 2, ..Style::default() }, 1);
        arena.network.cuts = vec![Path { from: 0, to: 1, rail }, Path { from: 1, to: 0, rail }];
        arena.network.weather.loss = 0.05;
        arena.publish(0, 500, 200);
        arena.finish(0);
        assert_eq!(arena.account(1, 0).told, [JOINED, Told::Ended]);
        assert!(arena.count(0, Counter::GroupPacketsResent) > 0);
    }
}

#[test]
fn without_multicast_a_repair_goes_only_to_who_asked() {
    let mut arena = audience(Style { is_unicast: true, ..Style::default() }, 3);
    lose(&mut arena, |path, kind, position| kind == Kind::DATA && path.to == 2 && position == 0);
    arena.publish(0, 3, 200);
    all_get(&mut arena, 3, 3);
    arena.run_for(MILLISECOND);
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 1);
    assert_eq!(total(&arena, Counter::GroupUnneeded), 0);
}

#[test]
fn a_publisher_that_waits_does_not_overrun_a_small_queue() {
    let mut arena = audience(Style { port_room: 16, history: 1 << 20, ..Style::default() }, 1);
    arena.publish(0, 3, 200_000);
    all_get(&mut arena, 1, 3);
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 0);
}
