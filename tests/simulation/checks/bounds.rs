//! Resources that the seeds, with their small pools and short runs, do not use up.

use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::protocol::Selector;

use super::traffic::{FULL, SECOND, Traffic, modest};
use crate::network::Weather;
use crate::payload;
use crate::world::Terms;

#[test]
fn a_flood_that_nobody_receives_stays_under_the_cap_and_is_not_lost() {
    const CAP: usize = 2 << 20;
    let mut setup = modest();
    (setup.limits.unexpected_bytes, setup.limits.copy_bytes) = (CAP, 1 << 20);
    let mut traffic = Traffic::star(&[setup; 2], Terms::default(), Weather::FAIR);
    let mut sent = 0;
    for _ in 0..100 {
        let (now, host) = (traffic.world.now, &mut traffic.world.hosts[0]);
        let peer = host.peer(1);
        while host.sender(|it| it.send_tagged(peer, 0, payload(sent, 1024))).is_ok() {
            sent += 1;
        }
        host.wake_by(now);
        traffic.run_for(20 * MICROSECOND);
    }
    let receiver = &mut traffic.world.hosts[1];
    receiver.core(|it| it.update_gauges());
    let waiting = receiver.count(Counter::UnexpectedBytes) as usize;
    assert!((CAP / 2..=CAP).contains(&waiting), "{waiting}");
    assert!(sent > waiting / 1024, "the rest wait as requests");

    let post = |_| receiver.core(|it| it.post_receive(Selector::any(), vec![0; 1024].into()));
    let receives: Vec<_> = (0..sent).map(post).collect();
    receiver.wake_in(0);
    traffic.run_for(10 * MILLISECOND);
    for (index, receive) in receives.into_iter().enumerate() {
        let done = traffic.world.hosts[1].core(|it| it.completion_of(receive.expect("room")));
        assert!(done.expect("a completion").data() == payload(index, 1024));
    }
}

#[test]
fn stopped_peers_cannot_take_every_buffer() {
    let mut traffic = Traffic::star(&[modest(); 5], Terms::default(), Weather::FAIR);
    for to in 2..5 {
        // Long enough to earn all the credit that there is.
        traffic.start(0, to, usize::MAX, FULL);
        traffic.run_for(300 * MICROSECOND);
        traffic.world.pause(to, SECOND, false);
        traffic.run_for(300 * MICROSECOND);
    }
    traffic.abandon();
    traffic.start(0, 1, 100, FULL);
    traffic.start(0, 1, 1, 1 << 20);
    traffic.finish(2 * MILLISECOND);
}
