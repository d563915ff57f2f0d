//! On one host, a message that would go in pieces does not wait for a sender that stops polling.

use std::time::{Duration, Instant};

use spinwire::{Envelope, Outcome, Peer};

use crate::process::{Process, Stage, open_to_children};
use crate::support::accepted;
use crate::talker::{Talker, bytes};
use crate::{seccomp, settings};

/// From the least that is not eager to more than the ring of pieces holds.
const SIZES: [usize; 4] = [32_769, 50_000, 131_072, 190_000];
/// More messages than the sender's ring has room to be told of.
const COUNT: usize = 12_000;

fn message(number: usize) -> &'static [u8] {
    bytes(number, *SIZES.get(number).unwrap_or(&100))
}

/// A sender that has been stopped after it said "sent", and its receiver.
fn stopped(role: fn(Stage)) -> (Process, Talker) {
    let (sender, mut talker) =
        (Process::spawn(&settings("shm"), role), Talker::start(&settings("shm")));
    sender.line.meet(&mut talker);
    talker.until(|_| sender.line.has_news());
    sender.line.expect("sent");
    sender.stop();
    (sender, talker)
}

#[test]
fn all_arrives_from_one_that_is_stopped_and_its_sends_complete_though_the_receiver_leaves() {
    let (sender, mut talker) = stopped(|stage| {
        let (mut talker, peer) = stage.join();
        let (envelope, mut sends) = (Envelope::new(0).synchronous(), Vec::new());
        for number in 0..COUNT {
            talker.until(|it| {
                let posted = it.post_send(peer, envelope, message(number).to_vec());
                accepted(posted.map(|send| sends.push(send)).map_err(|it| it.error))
            });
        }
        talker.until(|it| it.progress(peer).handled == COUNT as u64);
        stage.line.say("sent");
        sends.into_iter().for_each(|it| assert_eq!(talker.end_of(it).outcome, Outcome::Sent));
    });
    for number in 0..COUNT {
        let receive = talker.post_receive(0, vec![0; message(number).len()]).unwrap();
        assert!(talker.end_of(receive).data() == message(number));
    }
    assert_eq!(talker.count("transfers_direct"), COUNT as u64);
    let leaving = std::thread::spawn(|| talker.finish());
    std::thread::sleep(Duration::from_millis(100));
    sender.resume();
    leaving.join().unwrap().unwrap();
    sender.finish();
}

#[test]
fn a_short_receive_gets_the_start_of_its_message() {
    let (_sender, mut talker) = stopped(|stage| {
        let (mut talker, peer) = stage.join();
        let send = talker.post_send(peer, 0, message(3).to_vec()).unwrap();
        stage.line.say("sent");
        talker.end_of(send);
    });
    let receive = talker.post_receive(0, vec![0; 50_001]).unwrap();
    let completion = talker.end_of(receive);
    assert!(matches!(completion.outcome, Outcome::Truncated(status) if status.len == SIZES[3]));
    assert!(completion.data() == &message(3)[..50_001]);
}

const FITFUL: usize = 2000;

/// Its pauses lie on both sides of the receiver's patience, so that pieces and direct copies cross.
fn send_fitfully(talker: &mut Talker, peer: Peer) {
    for number in 0..FITFUL {
        let send = talker.post_send(peer, 0, bytes(number, SIZES[number % 4]).to_vec()).unwrap();
        let pause = Duration::from_nanos(500 * (number % 61) as u64);
        talker.until(|it| {
            let start = Instant::now();
            while start.elapsed() < pause {}
            it.completion_of(send).inspect(|it| assert_eq!(it.outcome, Outcome::Sent)).is_some()
        });
    }
}

fn receive_from_fitful(stage: &Stage) -> Talker {
    let (mut talker, _) = stage.join();
    for number in 0..FITFUL {
        let receive = talker.post_receive(0, vec![0; SIZES[3]]).unwrap();
        assert!(talker.end_of(receive).data() == bytes(number, SIZES[number % 4]));
    }
    talker
}

fn send_fitfully_to(role: fn(Stage)) {
    open_to_children();
    let receiver = Process::spawn(&settings("shm"), role);
    let mut talker = Talker::start(&settings("shm"));
    let peer = receiver.line.meet(&mut talker);
    send_fitfully(&mut talker, peer);
    receiver.finish();
}

#[test]
fn pieces_that_come_late_do_no_harm() {
    send_fitfully_to(|stage| assert_ne!(receive_from_fitful(&stage).count("transfers_direct"), 0));
}

#[test]
fn a_receiver_that_may_not_read_it_goes_on_waiting_for_the_pieces() {
    send_fitfully_to(|stage| {
        seccomp::forbid(libc::SYS_process_vm_readv);
        let mut talker = receive_from_fitful(&stage);
        assert_eq!(talker.count("transfers_direct"), 0);
        assert_ne!(talker.count("direct_copy_refused"), 0);
        talker.has_one_notice(&["through the rings"]);
    });
}
