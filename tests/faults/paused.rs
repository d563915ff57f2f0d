//! Peers that compute without polling, and processes that are stopped and continued.

use std::thread::sleep;
use std::time::Duration;

use spinwire::{Cause, Event, Node, SendError};

use crate::process::{Process, Stage};
use crate::support::{until, with};
use crate::talker::{Talker, says};
use crate::{TIMEOUT, on_each_link};

#[test]
fn a_peer_that_computes_for_ten_timeouts_is_stalled_and_then_gets_everything() {
    on_each_link(|settings| {
        let settings = settings.peer_timeout(TIMEOUT);
        let busy = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            stage.line.expect("poll");
            talker.talk(peer, 5000);
            stage.line.expect("leave");
        });
        let mut talker = Talker::start(&settings);
        let peer = busy.line.meet(&mut talker);
        for _ in 0..10 {
            assert_eq!(talker.offer(peer, 5000), Some(SendError::Busy));
            talker.turn_for(TIMEOUT);
        }
        assert!(matches!(talker.events.pop(), Some(Event::Stalled { .. })));
        talker.events.clear();
        assert_eq!(talker.progress(peer).handled, 0);
        talker.converse(&mut Talker::start(&settings), 100);

        busy.line.say("poll");
        talker.talk(peer, 5000);
        talker.until(|it| it.events.iter().any(|event| matches!(event, Event::Resumed { .. })));
        busy.line.say("leave");
        busy.finish();
    });
}

#[test]
fn a_peer_that_computes_inside_a_handler_is_stalled_and_not_unreachable() {
    on_each_link(|settings| {
        let settings = settings.peer_timeout(TIMEOUT);
        let busy = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            talker.on_message(1, |_, _| sleep(2 * TIMEOUT));
            talker.talk(peer, 500);
            stage.line.expect("leave");
        });
        let mut talker = Talker::start(&settings);
        let peer = busy.line.meet(&mut talker);
        talker.send(peer, 1, b"think").unwrap();
        talker.talk(peer, 500);
        assert!(talker.events.iter().any(|event| matches!(event, Event::Stalled { .. })));
        busy.line.say("leave");
        busy.finish();
    });
}

#[test]
fn a_whole_job_that_is_stopped_in_mid_stream_resumes_intact() {
    fn rank(stage: Stage) {
        let (mut talker, peer) = stage.join();
        talker.talk(peer, 100);
        stage.line.say("streaming");
        until(|| {
            let total = talker.received(peer) + 100;
            talker.step(peer, total);
            stage.line.has_news()
        });
        stage.line.expect("finish");
        stage.line.say(talker.sent(peer).to_le_bytes());
        let theirs = usize::from_le_bytes(stage.line.hear().try_into().unwrap());
        let total = theirs.max(talker.sent(peer)) + 100;
        talker.talk(peer, total);
        stage.line.say("through");
        stage.line.expect("through");
    }
    on_each_link(|settings| {
        let job = [(); 2].map(|()| Process::spawn(&settings.clone().peer_timeout(TIMEOUT), rank));
        let pass_on = || {
            let words = job.each_ref().map(|rank| rank.line.hear());
            job.iter().rev().zip(words).for_each(|(rank, words)| rank.line.say(words));
        };
        pass_on();
        pass_on();
        job.iter().for_each(|rank| rank.line.expect("streaming"));
        job.iter().for_each(Process::stop);
        sleep(2 * TIMEOUT);
        job.iter().for_each(Process::resume);
        sleep(TIMEOUT / 5);
        job.iter().for_each(|rank| rank.line.say("finish"));
        pass_on();
        pass_on();
        job.into_iter().for_each(Process::finish);
    });
}

#[test]
fn one_that_was_declared_dead_is_told_so_and_can_connect_again() {
    on_each_link(|settings| {
        let settings = settings.peer_timeout(TIMEOUT).name("sleeper");
        let sleeper = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            let failure = talker.down(peer);
            assert_eq!(failure.cause(), Cause::Dropped);
            says(failure, &["declared this end dead", "connect again", "peer_timeout"]);
            let peer = stage.line.meet(&mut talker);
            talker.talk(peer, 100);
            stage.line.expect("leave");
        });
        let mut talker = Talker::start(&settings);
        let peer = sleeper.line.meet(&mut talker);
        sleeper.stop();
        let failure = talker.down(peer);
        assert_eq!(failure.cause(), Cause::Dead);
        says(failure, &["sleeper", "1s 500ms", "raise peer_timeout"]);

        sleeper.resume();
        let again = sleeper.line.meet(&mut talker);
        assert_ne!(again, peer);
        talker.talk(again, 100);
        sleeper.line.say("leave");
        sleeper.finish();
    });
}

#[test]
fn one_peer_can_have_a_timeout_of_ten_to_fifty_milliseconds() {
    on_each_link(|settings| {
        let settings = with(settings, &[("peer_timeout", "1h")]);
        let mut talker = Talker::start(&settings);
        let stopped_peer = |talker: &mut Talker| {
            let child = Process::spawn(&settings, |stage| {
                let _joined = stage.join();
                stage.line.hear();
            });
            let peer = child.line.meet(talker);
            child.stop();
            (child, peer)
        };
        let (_child, patient) = stopped_peer(&mut talker);
        for milliseconds in [10, 50] {
            let (_child, peer) = stopped_peer(&mut talker);
            talker.set_peer_timeout(peer, Duration::from_millis(milliseconds)).unwrap();
            says(talker.down(peer), &["is dead", &format!("timeout of {milliseconds}ms")]);
        }
        assert_eq!(talker.failures(patient), []);
        says(talker.set_peer_timeout(patient, Duration::from_millis(9)).unwrap_err(), &["10ms"]);
    });
}

/// More senders than there is room to hold packets for, so that some are turned away for long.
#[test]
fn a_receiver_with_no_room_is_never_called_unreachable_however_short_the_timeout() {
    let small = with(crate::settings("udp"), &[("send_buffers", "1024"), ("held_packets", "64")]);
    let (mut receiver, node) = (Talker::start(&small), Node::start(small).unwrap());
    let mut senders = [(); 12].map(|()| {
        let mut sender = Talker::on(node.clone());
        let peer = sender.connect(&receiver.address()).unwrap();
        (sender, peer)
    });
    for (sender, peer) in &mut senders {
        assert_eq!(sender.offer(*peer, 1000), Some(SendError::Busy));
        sender.set_peer_timeout(*peer, TIMEOUT / 10).unwrap();
    }
    sleep(TIMEOUT);
    assert!(receiver.count("dropped_no_room") > 0);
    for (sender, peer) in &mut senders {
        sender.turn();
        // Only a machine too busy for such a timeout may fail it, and then as dead.
        sender.failures(*peer).iter().for_each(|it| assert_eq!(it.cause(), Cause::Dead, "{it}"));
        sender.abort(*peer);
    }
}
