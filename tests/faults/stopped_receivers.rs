//! A receiver that is stopped for longer than the peer timeout.

use std::thread::sleep;

use spinwire::{Address, Cause, Error, Event, Peer, Settings};

use crate::process::{Process, Stage};
use crate::support::PATIENCE;
use crate::talker::{Talker, bytes, says};
use crate::{TIMEOUT, settings};

const LEN: usize = 300_000;

/// A stopped child, and the peer that it is to a worker which has sent it a large message.
fn send_to_stopped(
    ours: &Settings,
    is_connected: bool,
    role: fn(Stage),
) -> (Process, Talker, Peer) {
    let (receiver, mut sender) = (Process::spawn(ours, role), Talker::start(ours));
    let address = Address::from_bytes(&receiver.line.hear()).unwrap();
    let peer = if is_connected { sender.connect(&address) } else { sender.peer(&address) }.unwrap();
    receiver.stop();
    sender.send_tagged(peer, 1, bytes(0, LEN)).unwrap();
    (receiver, sender, peer)
}

fn start(stage: &Stage) -> Talker {
    let talker = Talker::start(&stage.settings);
    stage.line.say(talker.address().to_bytes());
    talker
}

fn receive_it(stage: Stage) {
    let mut talker = start(&stage);
    let received = talker.receive(1, vec![0; LEN], PATIENCE).unwrap();
    assert!(received.data() == bytes(0, LEN));
    assert_eq!(end(&mut talker), Cause::Closed);
}

fn end(talker: &mut Talker) -> Cause {
    loop {
        if let Event::Down { failure, .. } = talker.wait_event(PATIENCE).unwrap() {
            return failure.cause();
        }
    }
}

#[test]
fn on_this_host_it_is_only_stalled_unless_a_timeout_is_set() {
    let (receiver, mut sender, peer) = send_to_stopped(&settings("shm"), true, receive_it);
    let news = |it: &Event| matches!(it, Event::Stalled { .. } | Event::Down { .. });
    while !sender.events.iter().any(news) {
        sender.turn_for(TIMEOUT / 3);
    }
    sender.turn_for(TIMEOUT);
    assert_eq!(sender.failures(peer), []);
    receiver.resume();
    sender.finish().unwrap();
    receiver.finish();
}

#[test]
fn on_this_host_a_worker_that_leaves_waits_for_it_whatever_the_timeout() {
    for is_connected in [true, false] {
        let settings = settings("shm").peer_timeout(TIMEOUT);
        let (receiver, sender, _) = send_to_stopped(&settings, is_connected, receive_it);
        let leaving = std::thread::spawn(|| sender.finish());
        sleep(2 * TIMEOUT);
        assert!(!leaving.is_finished());
        receiver.resume();
        leaving.join().unwrap().unwrap();
        receiver.finish();
    }
}

#[test]
fn a_worker_that_leaves_reports_one_that_is_killed_or_silent_on_a_network() {
    for link in ["shm", "udp"] {
        let settings = settings(link).peer_timeout(TIMEOUT);
        let (mut receiver, sender, _) = send_to_stopped(&settings, true, receive_it);
        if link == "shm" {
            receiver.kill();
        }
        let Err(Error::Failed(failure)) = sender.finish() else { panic!("no loss on {link}") };
        assert_eq!(failure.cause(), Cause::Dead);
        says(failure, &["messages 1 to 1 may be lost", "is dead"]);
    }
}

#[test]
fn one_that_was_given_up_learns_that_though_its_sender_has_gone() {
    let settings = settings("shm").peer_timeout(TIMEOUT);
    let (receiver, mut sender, peer) = send_to_stopped(&settings, true, |stage| {
        assert_eq!(end(&mut start(&stage)), Cause::Dropped);
    });
    assert_eq!(sender.down(peer).cause(), Cause::Dead);
    // It has collected that news.
    sender.finish().unwrap();
    receiver.resume();
    receiver.finish();
}
