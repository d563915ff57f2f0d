//! A sender that ends before its receiver has asked for anything loses nothing.
#![allow(unsafe_code)]

use std::time::Duration;

use spinwire::{Cause, Error, Event, Outcome, Peer};

use crate::on_each_link;
use crate::process::{Process, Stage};
use crate::support::{PATIENCE, accepted, with};
use crate::talker::{Talker, bytes, says};

/// Eager, in chunks, and by a direct copy where there is one.
const SIZES: [usize; 4] = [8, 16_000, 40_000, 300_000];
const COUNT: usize = 200;

fn message(number: usize) -> &'static [u8] {
    bytes(number, SIZES[number % SIZES.len()])
}

fn sender(stage: Stage) {
    let (mut talker, peer) = stage.join();
    let how = stage.line.hear();
    // More than our share of the copies, which the receiver makes room in.
    for number in 0..COUNT {
        talker.until(|it| accepted(it.send_tagged(peer, 1, message(number))));
    }
    match &how[..] {
        b"flush" => talker.flush(peer, PATIENCE).unwrap(),
        b"close" => talker.close(peer, PATIENCE).unwrap(),
        _ => {
            assert_eq!(talker.offer(peer, 10), None);
            talker.post_send(peer, 1, message(COUNT).to_vec()).unwrap();
            drop(talker);
        }
    }
    // SAFETY: it takes no pointers. Unlike `exit`, it delivers nothing.
    unsafe { libc::_exit(0) }
}

fn receive(receiver: &mut Talker, count: usize) {
    for number in 0..count {
        let received = receiver.receive(1, vec![0; 300_000], PATIENCE).unwrap();
        assert!(received.data() == message(number), "message {number} is wrong");
    }
}

#[test]
fn a_sender_exits_without_waiting_for_the_program_and_all_of_it_arrives() {
    on_each_link(|settings| {
        for (how, tagged) in [("drop", COUNT + 1), ("close", COUNT), ("flush", COUNT)] {
            let (sender, mut receiver) =
                (Process::spawn(&settings, sender), Talker::start(&settings));
            let peer = sender.line.meet(&mut receiver);
            sender.line.say(how);
            sender.finish();
            receive(&mut receiver, tagged);
            if how != "flush" {
                assert_eq!(receiver.down(peer).cause(), Cause::Closed, "after {how}");
                assert_eq!(receiver.received(peer), if how == "drop" { 10 } else { 0 });
            }
        }
    });
}

#[test]
fn past_the_receivers_cap_a_drop_waits_for_its_program() {
    on_each_link(|settings| {
        let mut sender = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            (0..20).for_each(|number| {
                _ = talker.post_send(peer, 1, message(number).to_vec()).unwrap()
            });
        });
        let mut receiver = Talker::start(&with(settings, &[("unexpected_bytes", "1MiB")]));
        let peer = sender.line.meet(&mut receiver);
        receiver.until(|it| it.events.iter().any(|it| matches!(it, Event::UnexpectedFull { .. })));
        receiver.turn_for(Duration::from_millis(1500));
        assert!(sender.ended().is_none());
        assert!(
            receiver.send(peer, 0, b"too late").is_err_and(|it| it.to_string().contains("closing"))
        );
        receive(&mut receiver, 20);
        assert_eq!(receiver.down(peer).cause(), Cause::Closed);
        sender.finish();
    });
}

/// Two ends that have each sent the other more than it has room for.
fn standoff(settings: spinwire::Settings, leave: impl Fn(Talker, Peer) + Sync) {
    let settings = with(settings, &[("unexpected_bytes", "1MiB")]);
    let [mut near, mut far] = [(); 2].map(|()| Talker::start(&settings));
    let (to_far, to_near) = near.converse(&mut far, 0);
    near.send_tagged(to_far, 1, bytes(0, 4 << 20)).unwrap();
    far.send_tagged(to_near, 1, bytes(0, 4 << 20)).unwrap();
    std::thread::scope(|scope| {
        for (talker, peer) in [(near, to_far), (far, to_near)] {
            let leave = &leave;
            scope.spawn(move || leave(talker, peer));
        }
    });
}

#[test]
fn two_ends_that_leave_at_once_do_not_wait_for_each_other() {
    on_each_link(|settings| {
        standoff(settings.clone(), |talker, _| drop(talker));
        standoff(settings, |mut talker, peer| match talker.close(peer, Duration::MAX) {
            Err(Error::Failed(failure)) => assert_eq!(failure.cause(), Cause::Dropped),
            closed => says(closed.unwrap_err(), &["is closing too", "receive before you close"]),
        });
    });
}

#[test]
fn a_panic_gives_up_and_the_peer_is_told_so() {
    on_each_link(|settings| {
        let settings = with(settings, &[("unexpected_bytes", "1MiB")]);
        let [mut near, mut far] = [(); 2].map(|()| Talker::start(&settings));
        let (to_far, to_near) = near.converse(&mut far, 0);
        let send = far.post_send(to_near, 1, vec![0; 4 << 20]).unwrap();
        near.send_tagged(to_far, 1, bytes(0, 4 << 20)).unwrap();
        let panics = std::thread::spawn(move || {
            let _near = near;
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(panics.join().is_err());
        assert_eq!(far.down(to_near).cause(), Cause::Dropped);
        assert!(matches!(far.end_of(send).outcome, Outcome::Failed(_)));
    });
}
