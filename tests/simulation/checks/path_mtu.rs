//! A hop that takes less than the two ends have agreed, and says nothing.

use spinwire_dataplane::base::{MICROSECOND, MILLISECOND};
use spinwire_dataplane::wire::{Form, Header};
use spinwire_dataplane::worker::Protection;

use super::traffic::{FULL, SECOND, Traffic, modest};
use crate::network::Weather;
use crate::world::Terms;

/// The longest packet with records in a transfer that starts after some traffic for `span`.
fn longest_after(traffic: &mut Traffic, span: u64) -> usize {
    for _ in 0..50 {
        traffic.start(0, 1, 3, 10_000);
        traffic.finish(SECOND);
        traffic.run_for(span / 50);
    }
    let capture = traffic.capture();
    traffic.start(0, 1, 1, 100_000);
    traffic.finish(SECOND);
    let has_records =
        |it: &[u8]| Header::of(it).is_some_and(|header| header.form & 3 != Form::Ack as u8 & 3);
    let longest =
        capture.borrow().iter().filter(|it| has_records(&it.1)).map(|it| it.1.len()).max();
    longest.expect("it was sent")
}

#[test]
fn a_narrow_hop_at_any_time_loses_nothing() {
    for protection in [Protection::None, Protection::Checksum, Terms::ENCRYPTION] {
        for (path_mtu, after, loss) in
            [(1372, 0, 0.0), (256, 0, 0.0), (4000, 50, 0.0), (548, 50, 0.05), (1232, 200, 0.05)]
        {
            let (terms, weather) =
                (Terms { protection, ..Terms::default() }, Weather { loss, ..Weather::FAIR });
            let mut traffic = Traffic::star(&[modest(); 2], terms, weather);
            for from in 0..2 {
                for (count, len) in [(200, 8), (200, FULL), (20, 10_000), (2, 1 << 20)] {
                    traffic.start(from, 1 - from, count, len);
                }
            }
            traffic.run_for(after * MICROSECOND);
            traffic.world.network.weather.path_mtu = path_mtu;
            traffic.finish(SECOND);
            assert!(traffic.downs.is_empty());
        }
    }
}

#[test]
fn packets_follow_the_path_down_and_up_again() {
    let mut traffic = Traffic::pair();
    for (path_mtu, span) in
        [(1372, SECOND), (700, SECOND), (1472, 10 * SECOND), (9000, 10 * SECOND)]
    {
        traffic.world.network.weather.path_mtu = path_mtu;
        assert_eq!(longest_after(&mut traffic, span), path_mtu.min(4096) & !7);
    }
}

#[test]
fn loss_alone_leaves_packets_as_large_as_they_were() {
    let weather = Weather { loss: 0.3, ..Weather::FAIR };
    let mut traffic = Traffic::star(&[modest(); 2], Terms::default(), weather);
    traffic.start(0, 1, 2000, FULL);
    traffic.finish(10 * SECOND);
    assert_eq!(longest_after(&mut traffic, 500 * MILLISECOND), 4096);
}
