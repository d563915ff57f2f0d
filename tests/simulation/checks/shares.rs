//! One connection on slow, long and shared paths. `--nocapture` shows the figures.

use spinwire_dataplane::base::{MICROSECOND, MILLISECOND, Nanos};

use super::reno::Reno;
use super::traffic::{SECOND, Traffic};
use crate::host::Setup;
use crate::network::{Bottleneck, Weather};
use crate::world::Terms;

/// A message of one packet, and one that goes in chunks.
const LENS: [usize; 2] = [1400, 128 << 10];

/// The datagrams that a socket holds: a large one, and one under the usual `rmem_max` of 208 KiB.
const ROOMY: usize = 2048;
const STOCK: usize = 36;

fn endless(len: usize, (megabits, queue, delay): (u64, u64, Nanos), port_room: usize) -> Traffic {
    let (terms, weather) =
        (Terms { mtu: 1472, ..Terms::default() }, Weather { delay, ..Weather::FAIR });
    let setup = Setup { pace: 20 * MICROSECOND, port_room, ..Setup::default() };
    let mut traffic = Traffic::star(&[setup; 2], terms, weather);
    let link = Bottleneck { megabits, queue, ..Bottleneck::default() };
    traffic.world.network.bottlenecks.insert(1, link);
    traffic.start(0, 1, usize::MAX, len);
    traffic
}

fn delivered(traffic: &Traffic, len: usize) -> f64 {
    (traffic.flows[0].arrivals.len() * len) as f64
}

#[test]
fn a_long_path_is_filled_and_not_flooded() {
    // Mbit/s, the queue, the delay each way in ms, and the receiver's socket.
    for (megabits, queue, delay, room, lens) in [
        (100, 256 << 10, 10, ROOMY, &LENS[..]),
        (20, 64 << 10, 20, ROOMY, &LENS),
        (10, 64 << 10, 100, ROOMY, &LENS),
        (200, 512 << 10, 10, STOCK, &LENS),
        (500, 1 << 20, 10, ROOMY, &[1 << 20]),
    ] {
        for &len in lens {
            let mut traffic = endless(len, (megabits, queue, delay * MILLISECOND), room);
            traffic.run_for(30 * delay * MILLISECOND);
            let before = delivered(&traffic, len);
            // The start overshoots once, as TCP's does.
            let link = traffic.world.network.bottlenecks.get_mut(&1).unwrap();
            (link.passed, link.dropped) = (0, 0);
            traffic.run_for(100 * delay * MILLISECOND);
            let used =
                8.0 * (delivered(&traffic, len) - before) / (1e5 * (megabits * delay) as f64);
            let Bottleneck { passed, dropped, .. } = traffic.world.network.bottlenecks[&1];
            let case = format!(
                "{megabits} Mbit/s, {delay} ms, {len} B: {used:.2} used, {dropped} dropped, {passed} passed"
            );
            println!("{case}");
            assert!(used > 0.8 && 50 * dropped < passed, "{case}");
        }
    }
}

#[test]
fn a_connection_takes_about_as_much_of_a_link_as_reno() {
    for (queue, delay) in
        [(64 << 10, Reno::STEP), (16 << 10, Reno::STEP), (64 << 10, 10 * MILLISECOND)]
    {
        for len in LENS {
            let (mut traffic, mut reno) =
                (endless(len, (20, queue, delay), ROOMY), Reno::new(delay));
            for _ in 0..5 * SECOND / Reno::STEP {
                reno.turn(
                    traffic.world.now,
                    traffic.world.network.bottlenecks.get_mut(&1).unwrap(),
                );
                traffic.run_for(Reno::STEP);
            }
            let ours = delivered(&traffic, len);
            let share = ours / (ours + f64::from(reno.bytes));
            let case = format!("queue {queue}, {delay} ns, {len} B: {share:.2} of the link");
            println!("{case}");
            // Each has at least half of a fair share.
            assert!((0.25..0.75).contains(&share), "{case}");
        }
    }
}
