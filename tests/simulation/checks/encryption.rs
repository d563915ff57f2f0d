//! Encrypted connections. The network checks each datagram's nonce in every test.

use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND};

use super::traffic::{SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::payload;
use crate::world::Terms;

fn pair(setup: Setup, weather: Weather) -> Traffic {
    // The low half of the packet numbers wraps at once.
    let terms =
        Terms { protection: Terms::ENCRYPTION, first: [u32::MAX - 20; 2], ..Terms::default() };
    Traffic::star(&[setup; 2], terms, weather)
}

fn dozing() -> Setup {
    let mut setup = modest();
    (setup.limits.awake_peers, setup.limits.dormant_after) = (0, MILLISECOND);
    setup
}

#[test]
fn no_payload_shows_in_first_copies_repairs_or_mirrors() {
    let mut setup = Setup { rails: 2, ..modest() };
    setup.limits.mirror = true;
    let mut traffic = pair(setup, Weather { loss: 0.2, ..Weather::FAIR });
    let capture = traffic.capture();
    let lens = [16, 3000, 6000, 100_000];
    lens.iter().for_each(|&len| _ = traffic.start(0, 1, 10, len));
    traffic.finish(SECOND);
    assert!(
        traffic.total(Counter::PacketsResent) > 0 && traffic.total(Counter::PacketsMirrored) > 0
    );
    let sent: std::collections::HashSet<_> = payload(0, 110_000).windows(12).collect();
    assert!(
        capture.borrow().iter().all(|(_, it)| it.windows(12).all(|bytes| !sent.contains(bytes)))
    );
}

#[test]
fn keys_are_renewed_each_minute_through_loss_and_reordering() {
    let weather =
        Weather { loss: 0.1, reordering: 0.2, lateness: 200 * MICROSECOND, ..Weather::FAIR };
    let mut traffic = pair(Setup { rails: 2, ..modest() }, weather);
    for minute in 1..=5 {
        traffic.run_for(61 * SECOND);
        traffic.start(0, 1, 10, 100_000);
        traffic.start(1, 0, 200, 100);
        traffic.finish(SECOND);
        assert_eq!(traffic.total(Counter::KeysRenewed), 2 * minute);
    }
    assert!(traffic.downs.is_empty() && traffic.total(Counter::DroppedForged) == 0);
}

#[test]
fn a_packet_that_is_stuck_for_minutes_arrives_under_a_later_key() {
    let mut traffic = pair(modest(), Weather::FAIR);
    traffic.world.heal();
    traffic.world.network.weather.path_mtu = 200;
    traffic.start(0, 1, 20, 3000);
    traffic.run_for(200 * SECOND);
    assert!(traffic.flows[0].arrivals.is_empty() && traffic.total(Counter::KeysRenewed) >= 4);
    traffic.world.heal();
    traffic.finish(SECOND);
}

#[test]
fn a_dormant_peer_wakes_for_no_replay_or_forgery_and_its_key_still_ages() {
    let mut traffic = pair(dozing(), Weather::FAIR);
    let capture = traffic.capture();
    for round in 0..5 {
        traffic.start(round % 2, 1 - round % 2, 30, 100);
        traffic.finish(SECOND);
        traffic.run_for(70 * SECOND);
        let (received, renewed) =
            (traffic.total(Counter::PacketsReceived), traffic.total(Counter::KeysRenewed));
        assert!(traffic.total(Counter::PeersDormant) == 2 && renewed == 2 * round as u64);
        for (path, datagram) in capture.borrow().clone() {
            let mut renumbered = datagram.clone();
            renumbered[6] = renumbered[6].wrapping_add(1);
            let now = traffic.world.now;
            for bytes in [datagram, renumbered] {
                traffic.world.network.inject(now, path, bytes);
            }
            traffic.run_for(MICROSECOND);
            assert_eq!(traffic.total(Counter::PeersDormant), 2);
        }
        assert_eq!(traffic.total(Counter::PacketsReceived), received);
    }
}

#[test]
fn replays_reflections_and_forgeries_draw_no_answer() {
    let mut traffic = pair(modest(), Weather::FAIR);
    let capture = traffic.capture();
    traffic.start(0, 1, 20, 10_000);
    traffic.finish(SECOND);
    traffic.run_for(SECOND);
    let (recorded, mut rng) = (capture.take(), fastrand::Rng::with_seed(1));
    let id_for =
        |host| recorded.iter().find(|(path, _)| path.to == host).unwrap().1[8..16].to_vec();
    for (path, datagram) in &recorded {
        let mut forged = datagram.clone();
        (forged[0], forged[6]) = (forged[0] ^ rng.u8(..16), forged[6].wrapping_add(1));
        let mut reflected = datagram.clone();
        reflected[8..16].copy_from_slice(&id_for(path.from));
        let back = crate::network::Path { from: path.to, to: path.from, ..*path };
        for (path, bytes) in [(*path, datagram.clone()), (*path, forged), (back, reflected)] {
            traffic.world.network.inject(traffic.world.now, path, bytes);
        }
        traffic.run_for(100 * MICROSECOND);
    }
    assert!(capture.borrow().is_empty());
    let dropped = [Counter::DroppedForged, Counter::DroppedDuplicate].map(|it| traffic.total(it));
    assert!(dropped[0] + dropped[1] == 3 * recorded.len() as u64 && !dropped.contains(&0));
    traffic.start(1, 0, 20, 10_000);
    traffic.finish(SECOND);
}
