//! A close delivers the data, or says that it could not.

use std::time::Duration;

use spinwire::{Cause, Envelope, Error, Peer};

use crate::process::Process;
use crate::relay::{Datagram, Relay};
use crate::support::PATIENCE;
use crate::talker::{Talker, says};
use crate::{TIMEOUT, on_each_link};

/// Sends three messages through a relay that loses what `is_lost` picks, and closes.
fn close_under(
    is_lost: impl FnMut(&Datagram) -> bool + Send + 'static,
    leave: impl FnOnce(Talker, Peer) + Send,
) -> (usize, Cause) {
    let relay = Relay::new();
    let [mut near, mut far] = [0, 1].map(|end| Talker::start(&relay.settings(end)));
    let (to_far, to_near) = near.converse(&mut far, 0);
    far.set_peer_timeout(to_near, TIMEOUT).unwrap();
    relay.drop_if(is_lost);
    assert_eq!(near.offer(to_far, 3), None);
    std::thread::scope(|scope| {
        scope.spawn(move || leave(near, to_far));
        let cause = far.down(to_near).cause();
        (far.received(to_near), cause)
    })
}

/// Loses the first few datagrams of each kind that are for `end`.
fn first_few_to(end: usize) -> impl FnMut(&Datagram) -> bool {
    let mut seen = [0; 2];
    move |datagram| {
        let seen = &mut seen[usize::from(datagram.is_data)];
        *seen += usize::from(datagram.to == end);
        datagram.to == end && *seen <= 5
    }
}

#[test]
fn the_last_packets_or_acknowledgements_may_be_lost_as_the_sender_closes() {
    for end in [0, 1] {
        let close = |mut near: Talker, peer| near.close(peer, PATIENCE).unwrap();
        assert_eq!(close_under(first_few_to(end), close), (3, Cause::Closed));
    }
}

#[test]
fn a_worker_that_is_merely_dropped_repairs_its_last_packets_too() {
    assert_eq!(close_under(first_few_to(1), |near, _| drop(near)), (3, Cause::Closed));
}

#[test]
fn a_close_that_cannot_deliver_says_so_at_both_ends() {
    let outcome = close_under(
        |datagram| datagram.is_data,
        |mut near, peer| {
            let error = near.close(peer, Duration::from_millis(100)).unwrap_err();
            assert!(matches!(error, Error::TimedOut(_)));
            says(error, &["127.77.", "0 of 3"]);
        },
    );
    assert_eq!(outcome, (0, Cause::Dropped));
}

#[test]
fn a_drop_that_cannot_deliver_is_no_orderly_close_to_the_peer() {
    let leave = |mut near: Talker, peer| near.set_peer_timeout(peer, TIMEOUT).unwrap();
    assert_eq!(close_under(|datagram| datagram.is_data, leave), (0, Cause::Unreachable));
}

#[test]
fn a_close_reports_a_synchronous_message_that_was_never_received() {
    on_each_link(|settings| {
        let receiver = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            assert_eq!(talker.down(peer).cause(), Cause::Dropped);
        });
        let mut sender = Talker::start(&settings);
        let peer = receiver.line.meet(&mut sender);
        sender.post_send(peer, Envelope::new(1).synchronous(), vec![0; 100_000]).unwrap();
        sender.flush(peer, PATIENCE).unwrap();
        let error = sender.close(peer, Duration::from_millis(50)).unwrap_err();
        says(error, &["large or synchronous", "receives"]);
        receiver.finish();
    });
}
