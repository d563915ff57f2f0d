//! Throughput and latency in simulated time, which no load on the machine can change.
//! `--nocapture` shows them.

use spinwire_dataplane::base::{Counter, Nanos};

use super::traffic::{FULL, SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::world::Terms;

/// The part of a port's rate that `bytes` of payload in `time` are.
fn share_of_rate(bytes: usize, time: Nanos) -> f64 {
    (8 * bytes) as f64 / (time * Weather::FAIR.rate) as f64
}

struct Incast {
    used: f64,
    resent: f64,
    /// How much more the fastest sender had delivered than the slowest, when it finished.
    unfairness: f64,
    /// The part of the rate that one sender gets when it goes on alone.
    afterwards: f64,
}

fn incast(senders: usize, queue: u64, loss: f64, len: usize) -> Incast {
    let count = (4 << 20) / len;
    let mut setups = vec![Setup { buffers: 128, ..Setup::default() }; 1 + senders];
    for setup in &mut setups {
        // A peer gets half: four messages.
        (setup.limits.held_packets, setup.limits.copy_bytes) = (16, 8 * len);
    }
    setups[0] = Setup::default();
    let weather = Weather { queue, loss, ..Weather::FAIR };
    let mut traffic = Traffic::star(&setups, Terms::default(), weather);
    (1..=senders).for_each(|from| _ = traffic.start(from, 0, count, len));
    let took = traffic.finish(SECOND);
    let first_end = traffic.flows.iter().map(|flow| flow.arrivals[count - 1].after).min();
    let by_then = traffic.flows.iter().map(|flow| {
        flow.arrivals.iter().filter(|arrival| Some(arrival.after) <= first_end).count()
    });
    let slowest = by_then.min().unwrap_or(0);
    let (resent, alone) = (traffic.share_resent(), traffic.start(1, 0, count, len));
    traffic.finish(SECOND);
    let afterwards = share_of_rate(count * len, traffic.flows[alone].arrivals[count - 1].after);
    let incast = Incast {
        used: share_of_rate(senders * count * len, took),
        resent,
        unfairness: count as f64 / slowest as f64,
        afterwards,
    };
    println!(
        "{senders} to 1, {len} B messages, {} KiB queue, {}% loss: {:.1}% used, {:.2}% resent, \
         fastest {:.2}x slowest, then {:.0}% for one alone",
        queue >> 10,
        100.0 * loss,
        100.0 * incast.used,
        100.0 * incast.resent,
        incast.unfairness,
        100.0 * incast.afterwards,
    );
    incast
}

#[test]
fn many_senders_share_a_bottleneck() {
    let cases = [128 << 10, 1 << 20, 16 << 20].map(|queue| [(queue, FULL), (queue, 64 << 10)]);
    let results: Vec<_> =
        cases.as_flattened().iter().map(|&(queue, len)| incast(64, queue, 0.0, len)).collect();
    for Incast { used, resent, unfairness, afterwards } in results {
        assert!(afterwards > 0.25);
        assert!(used >= 0.9 && resent < 0.02 && unfairness <= 2.0);
    }
}

#[test]
fn many_senders_all_finish_through_a_small_queue_under_loss() {
    for Incast { used, resent, unfairness, .. } in
        [4, 16, 64].map(|senders| incast(senders, 128 << 10, 0.01, 64 << 10))
    {
        assert!(used >= 0.7 && resent < 0.05 && unfairness <= 3.0);
    }
}

fn stream(loss: f64, len: usize, bytes: usize) -> Nanos {
    let weather = Weather { loss, ..Weather::FAIR };
    let mut traffic = Traffic::star(&[Setup::default(); 2], Terms::default(), weather);
    traffic.start(0, 1, bytes.div_ceil(len), len);
    let took = traffic.finish(30 * SECOND);
    println!(
        "{} MiB in {len} B messages, {}% loss: {:.1} ms, {:.1}% of the rate, {:.1}% resent",
        bytes >> 20,
        100.0 * loss,
        took as f64 / 1e6,
        100.0 * share_of_rate(bytes, took),
        100.0 * traffic.share_resent(),
    );
    took
}

#[test]
fn light_loss_costs_a_lone_sender_little_bandwidth() {
    for len in [FULL, 1 << 20] {
        let kept = stream(0.0, len, 128 << 20) as f64 / stream(0.01, len, 128 << 20) as f64;
        assert!(kept > 0.85, "{kept}");
    }
}

#[test]
fn heavy_loss_still_carries_data() {
    for len in [FULL, 1 << 20] {
        assert!(stream(0.2, len, 32 << 20) < 2 * SECOND);
    }
}

#[test]
fn light_loss_keeps_the_tail_of_a_ping_pong_short() {
    let weather = Weather { loss: 0.01, ..Weather::FAIR };
    let mut world = Traffic::star(&[modest(); 2], Terms::default(), weather).world;
    let (mut times, mut asked_at) = (Vec::new(), None);
    world.hosts[0].wake_by(world.now);
    while times.len() < 50_000 {
        world.step(Nanos::MAX, |index, host| {
            let now = host.now;
            host.poll(|sender, message| match index {
                0 => times.extend(asked_at.take().map(|asked_at| now - asked_at)),
                _ => _ = sender.send(message.peer(), 0, message.data()).expect("room"),
            });
            if index == 0 && asked_at.is_none() {
                let peer = host.peer(1);
                host.sender(|sender| sender.send(peer, 0, &[0; 8])).expect("room");
                asked_at = Some(now);
            }
        });
        assert!(world.now < 10 * SECOND);
    }
    times.sort_unstable();
    let [p50, p99, p999] = [500, 990, 999].map(|part| times[times.len() * part / 1000]);
    println!("ping-pong, 1% loss: p50 {p50} ns, p99 {p99} ns, p99.9 {p999} ns");
    assert!(world.hosts[0].count(Counter::PacketsResent) > 100 && p999 <= 7 * p50);
}
