//! Feeds through slow links.

use fastrand::Rng;
use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND, Nanos};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::multicast::{Policy, Start};

use super::{JOINED, all_get, audience, lose};
use crate::checks::reno::Reno;
use crate::group::{Arena, Style, Told};
use crate::network::Bottleneck;

const LEN: usize = 4000;

/// Ports that queue far more than a slow link does.
fn roomy() -> Style {
    Style { link: LinkKind::Udp, port_room: 4096, history: 8 << 20, ..Style::default() }
}

fn narrow(arena: &mut Arena, host: usize, megabits: u64, queue: u64) {
    arena.network.bottlenecks.insert(host, Bottleneck { megabits, queue, ..Default::default() });
}

/// Runs until `host` has `total` messages, of which the last `count` must use its link well.
#[track_caller]
fn fills_without_flooding(arena: &mut Arena, host: usize, count: u64, total: u64, case: &str) {
    let began = arena.now;
    arena.until(|arena| arena.account(host, 0).messages == total);
    let Bottleneck { megabits, passed, dropped, .. } = arena.network.bottlenecks[&host];
    let used = (8000 * count * LEN as u64 / megabits) as f64 / (arena.now - began) as f64;
    let lost = dropped as f64 / (passed + dropped) as f64;
    println!("{case}: {:.0}% of the link, {:.1}% dropped", 100.0 * used, 100.0 * lost);
    assert!(lost < 0.1 && used > 0.6, "{case}: {lost} dropped, {used} used");
}

#[test]
fn a_publisher_that_waits_slows_to_its_slowest_path() {
    // Mbit/s, the queue, and the delay in µs.
    let paths = [
        (20, 64 << 10, 5),
        (20, 8 << 10, 5),
        (3, 64 << 10, 5),
        (20, 64 << 10, 10_000),
        (1000, 64 << 10, 50),
    ];
    for (megabits, queue, delay) in paths {
        for is_unicast in [false, true] {
            let mut arena = audience(Style { is_unicast, ..roomy() }, 3);
            arena.network.weather.delay = delay * MICROSECOND;
            narrow(&mut arena, 1, megabits, queue);
            narrow(&mut arena, 2, 3 * megabits, queue);
            arena.publish(0, 1000, LEN);
            let case =
                format!("{megabits} Mbit/s, queue {queue}, {delay} µs, unicast {is_unicast}");
            fills_without_flooding(&mut arena, 1, 1000, 1000, &case);
            all_get(&mut arena, 3, 1000);
        }
    }
}

#[test]
fn a_deep_queue_is_kept_short() {
    let mut arena = audience(roomy(), 1);
    narrow(&mut arena, 1, 20, 4 << 20);
    arena.publish(0, 2000, LEN);
    arena.run_for(2000 * MILLISECOND);
    let wait = arena.network.bottlenecks[&1].free_at - arena.now;
    assert!(wait < 100 * MILLISECOND && arena.account(1, 0).messages > 1150, "{wait}");
}

#[test]
fn a_burst_after_a_trickle_does_not_flood_the_path() {
    let mut arena = audience(roomy(), 1);
    arena.speaker(0).spacing = 10 * MILLISECOND;
    arena.publish(0, 500, LEN);
    all_get(&mut arena, 1, 500);
    narrow(&mut arena, 1, 20, 64 << 10);
    arena.speaker(0).spacing = MICROSECOND;
    arena.publish(0, 1000, LEN);
    fills_without_flooding(&mut arena, 1, 1000, 1500, "after a trickle");
}

#[test]
fn one_that_fetches_the_history_floods_neither_its_own_path_nor_that_of_another() {
    for (is_unicast, slow) in [(false, 1), (false, 2), (true, 2)] {
        let mut arena = audience(Style { is_unicast, ..roomy() }, 1);
        arena.publish(0, 1000, LEN);
        all_get(&mut arena, 1, 1000);
        arena.run_for(600 * MILLISECOND);
        narrow(&mut arena, slow, 20, 64 << 10);
        arena.add_subscriber(Start::Oldest);
        all_get(&mut arena, 2, 1000);
        let Bottleneck { passed, dropped, .. } = arena.network.bottlenecks[&slow];
        assert!(passed > 2500 && 9 * dropped < passed, "{dropped} dropped, {passed} passed");
    }
}

#[test]
fn a_feed_takes_about_as_much_of_a_link_as_reno() {
    const STEP: Nanos = Reno::STEP;
    let mut shares = Vec::new();
    for (queue, delay) in [(64 << 10, STEP), (16 << 10, STEP), (64 << 10, 5 * MILLISECOND)] {
        let mut arena = audience(roomy(), 1);
        arena.network.weather.delay = delay;
        narrow(&mut arena, 1, 20, queue);
        arena.publish(0, 4000, LEN);
        let mut reno = Reno::new(delay);
        for _ in 0..50_000 {
            reno.turn(arena.now, arena.network.bottlenecks.get_mut(&1).unwrap());
            arena.run_for(STEP);
        }
        let share = (arena.account(1, 0).messages * LEN as u64) as f64 / f64::from(reno.bytes);
        println!("queue {queue}, {delay} ns: {share:.2} times Reno's share");
        shares.push(share);
    }
    assert!(shares.iter().all(|share| (0.3..2.0).contains(share)), "{shares:?}");
}

/// How long the subscribers take to get a thousand messages.
fn time_for_a_burst(arena: &mut Arena, subscribers: usize) -> Nanos {
    let began = arena.now;
    arena.publish(0, 1000, LEN);
    all_get(arena, subscribers, 1000);
    arena.now - began
}

#[test]
fn without_loss_waiting_costs_no_time_and_few_reports() {
    let [waits, never_waits] = [Policy::Wait, Policy::NeverWait].map(|policy| {
        let mut arena = audience(Style { policy, ..roomy() }, 2);
        let before = arena.count(1, Counter::GroupBytesSent);
        let time = time_for_a_burst(&mut arena, 2);
        let reports = arena.count(1, Counter::GroupBytesSent) - before;
        assert!(1000 * reports < 1000 * LEN as u64, "{reports} bytes of reports");
        time
    });
    assert!(waits <= never_waits, "{waits} and {never_waits}");
}

#[test]
fn the_losses_of_many_paths_do_not_add_up() {
    let [one, many] = [1, 10].map(|subscribers| {
        let mut arena = audience(roomy(), subscribers);
        arena.network.weather.delay = MILLISECOND;
        let (mut rng, loss) = (Rng::with_seed(1), 0.03 / subscribers as f64);
        lose(&mut arena, move |path, _, _| path.from == 0 && rng.f64() < loss);
        time_for_a_burst(&mut arena, subscribers)
    });
    // One window for all would see the same loss in both.
    assert!(3 * many < 2 * one, "{one} and {many}");
}

#[test]
fn one_that_never_waits_keeps_its_rate() {
    let mut arena = audience(Style { policy: Policy::NeverWait, ..roomy() }, 2);
    narrow(&mut arena, 2, 20, 64 << 10);
    assert!(time_for_a_burst(&mut arena, 1) < 3 * MILLISECOND);
}

#[test]
fn a_cap_holds_under_either_policy() {
    for policy in [Policy::Wait, Policy::NeverWait] {
        let mut arena = audience(Style { policy, max_rate: Some(2_000_000), ..roomy() }, 1);
        narrow(&mut arena, 1, 20, 16 << 10);
        let time = time_for_a_burst(&mut arena, 1) / MILLISECOND;
        assert!((2000..2150).contains(&time), "{time} ms");
        assert_eq!(arena.network.bottlenecks[&1].dropped, 0);
    }
}

#[test]
fn one_that_never_waits_and_outruns_its_cap_still_delivers_at_that_rate() {
    let style = Style { policy: Policy::NeverWait, max_rate: Some(1_000_000), ..Style::default() };
    let mut arena = audience(style, 1);
    arena.speaker(0).spacing = 40 * MICROSECOND;
    arena.publish(0, 10_000, 200);
    arena.finish(0);
    let account = arena.account(1, 0);
    assert!((1500..2500).contains(&account.messages), "{account:?}");
    assert!(matches!(account.told[..], [JOINED, Told::Gap(_), .., Told::Ended]));
}
