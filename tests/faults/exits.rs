//! A process that exits without dropping its worker ends as if it had dropped it.
#![allow(unsafe_code)]

use std::process::exit;
use std::sync::Mutex;
use std::time::Duration;

use spinwire::{Buffer, Cause, Outcome, Peer, Poller, Selector, Settings};

use crate::process::{Process, Stage};
use crate::support::{PATIENCE, accepted, until, with};
use crate::talker::{Talker, bytes};
use crate::{TIMEOUT, on_each_link};

/// Eager, in chunks, and by a direct copy where there is one.
const SIZES: [usize; 4] = [8, 16_000, 40_000, 300_000];
const COUNT: usize = 12;

fn message(number: usize) -> &'static [u8] {
    bytes(number, SIZES[number % SIZES.len()])
}

fn join_and_send(stage: &Stage) -> (Talker, Peer) {
    let (mut talker, peer) = stage.join();
    for number in 0..COUNT {
        talker.until(|it| accepted(it.send_tagged(peer, 1, message(number))));
    }
    (talker, peer)
}

/// Lets `role` exit before it receives `count` messages, and gives the cause of the end.
fn outlive(settings: &Settings, count: usize, role: fn(Stage)) -> Cause {
    let (mut sender, mut receiver) = (Process::spawn(settings, role), Talker::start(settings));
    let peer = sender.line.meet(&mut receiver);
    // For a role that exits from a handler.
    let _ = receiver.send(peer, 1, b"exit");
    until(|| sender.ended().is_some());
    assert!(matches!(sender.ended().unwrap().code(), Some(0 | 3)));
    for number in 0..count {
        let received = receiver.receive(1, vec![0; 300_000], PATIENCE).unwrap();
        assert!(received.data() == message(number), "message {number} is wrong");
    }
    receiver.set_peer_timeout(peer, TIMEOUT).ok();
    receiver.down(peer).cause()
}

fn ends_in_good_order(role: fn(Stage)) {
    on_each_link(|settings| assert_eq!(outlive(&settings, COUNT, role), Cause::Closed));
}

#[test]
fn an_exit_or_a_return_from_main_delivers_all_and_closes() {
    ends_in_good_order(|stage| {
        let _kept = join_and_send(&stage);
        exit(0);
    });
    ends_in_good_order(|stage| std::mem::forget(join_and_send(&stage)));
}

#[test]
fn an_exit_with_a_failure_delivers_all_too_but_is_no_orderly_close() {
    let role: fn(Stage) = |stage| {
        let _kept = join_and_send(&stage);
        exit(3);
    };
    on_each_link(|settings| assert_eq!(outlive(&settings, COUNT, role), Cause::Dropped));
}

#[test]
fn a_worker_that_another_thread_polls_is_taken_from_it_without_an_error() {
    ends_in_good_order(|stage| {
        let (mut talker, _) = join_and_send(&stage);
        std::thread::spawn(move || {
            while talker.try_poll().is_ok() {}
            std::process::abort();
        });
        std::thread::sleep(Duration::from_millis(5));
        exit(0);
    });
}

#[test]
fn a_handler_or_a_batch_may_send_and_exit() {
    const SOME: usize = 8;
    let from_handler: fn(Stage) = |stage| {
        let (mut talker, peer) = stage.join();
        talker.on_message(1, move |sender, _| {
            (0..SOME).for_each(|number| _ = sender.send_tagged(peer, 1, message(number)).unwrap());
            exit(0);
        });
        talker.until(|_| false);
    };
    let from_batch: fn(Stage) = |stage| {
        let (mut talker, peer) = stage.join();
        let _: Result<(), spinwire::SendError> = talker.batch(|sender| {
            sender.send_tagged(peer, 1, message(0)).unwrap();
            exit(0);
        });
    };
    on_each_link(|settings| {
        assert_eq!(outlive(&settings, SOME, from_handler), Cause::Closed);
        assert_eq!(outlive(&settings, 1, from_batch), Cause::Closed);
    });
}

#[test]
fn an_exit_aborts_the_slot_that_its_thread_holds() {
    ends_in_good_order(|stage| {
        let (mut talker, peer) = join_and_send(&stage);
        talker.until(|it| accepted(it.claim_slot(peer, 1, 500)));
        let mut slot = talker.claim_slot(peer, 1, 500).unwrap();
        slot.fill(0x11);
        exit(0);
    });
}

#[test]
fn the_programs_own_exit_handlers_come_first() {
    static KEPT: Mutex<Option<(Talker, Peer)>> = Mutex::new(None);
    extern "C" fn send_last() {
        let mut kept = KEPT.lock().unwrap();
        let (talker, peer) = kept.as_mut().unwrap();
        talker.until(|it| accepted(it.send_tagged(*peer, 1, message(COUNT))));
    }
    let role: fn(Stage) = |stage| {
        // SAFETY: it takes a plain function.
        unsafe { libc::atexit(send_last) };
        *KEPT.lock().unwrap() = Some(join_and_send(&stage));
    };
    on_each_link(|settings| assert_eq!(outlive(&settings, COUNT + 1, role), Cause::Closed));
}

#[test]
fn lent_memory_is_not_touched_and_the_peer_is_told_that_a_message_is_lost() {
    let exit_after = |settings: &Settings, step: &str| {
        let sender = Process::spawn(settings, |stage| {
            let (mut talker, peer) = join_and_send(&stage);
            let memory = Vec::leak(message(3).to_vec());
            // SAFETY: it is never freed. The write below is what a stack sees after `main`.
            let lent = unsafe { Buffer::borrowed(memory.as_mut_ptr(), memory.len()) };
            talker.post_send(peer, 1, lent).unwrap();
            if stage.line.hear() == b"flush" {
                talker.flush(peer, PATIENCE).unwrap();
            }
            memory.fill(0);
            exit(0);
        });
        let mut receiver = Talker::start(settings);
        let peer = sender.line.meet(&mut receiver);
        sender.line.say(step);
        sender.finish();
        assert_eq!(receiver.down(peer).cause(), Cause::Dropped);
        for number in 0..COUNT {
            assert!(
                receiver.receive(1, vec![0; 300_000], PATIENCE).unwrap().data() == message(number)
            );
        }
        let second =
            receiver.post_receive(Selector::new(1).source(peer), vec![0; 300_000]).unwrap();
        assert!(matches!(receiver.end_of(second).outcome, Outcome::Failed(_)));
    };
    on_each_link(|settings| {
        ["flush", "nothing"].into_iter().for_each(|step| exit_after(&settings, step))
    });
}

#[test]
fn a_thread_that_never_leaves_its_handler_does_not_hold_the_exit() {
    let role: fn(Stage) = |stage| {
        let (mut talker, _) = stage.join();
        let (enter, entered) = std::sync::mpsc::channel();
        talker.on_message(1, move |_, _| {
            enter.send(()).unwrap();
            std::thread::sleep(Duration::MAX);
        });
        std::thread::spawn(move || talker.until(|_| false));
        entered.recv().unwrap();
        exit(0);
    };
    on_each_link(|settings| assert_eq!(outlive(&settings, 0, role), Cause::Dead));
}

#[test]
fn a_signal_handler_that_exits_in_mid_call_leaves_the_worker_alone() {
    extern "C" fn on_signal(_: i32) {
        exit(0);
    }
    let role: fn(Stage) = |stage| {
        let (mut talker, _) = stage.join();
        talker.on_message(1, |_, _| {
            // SAFETY: a plain function, which runs here and now.
            unsafe {
                libc::signal(libc::SIGUSR1, on_signal as extern "C" fn(i32) as usize);
                libc::raise(libc::SIGUSR1);
            }
        });
        talker.until(|_| false);
    };
    on_each_link(|settings| assert_eq!(outlive(&settings, 0, role), Cause::Dead));
}

#[test]
fn an_exit_waits_for_a_peer_without_room_until_that_is_gone() {
    on_each_link(|settings| {
        let settings = with(settings, &[("unexpected_bytes", "1MiB"), ("peer_timeout", "2s")]);
        let mut receiver = Process::spawn(&settings, |stage| {
            let talker = Talker::start(&stage.settings);
            stage.line.say(talker.address().to_bytes());
            stage.line.hear();
        });
        let mut sender = Process::spawn(&settings, |stage| {
            let mut talker = Talker::start(&stage.settings);
            let address = spinwire::Address::from_bytes(&stage.line.hear()).unwrap();
            let peer = talker.peer(&address).unwrap();
            talker.send_tagged(peer, 1, bytes(0, 4 << 20)).unwrap();
            // Workers of one process do not wait for each other.
            let other = talker.node.worker().unwrap();
            let neighbour = talker.peer(&other.address()).unwrap();
            talker.send_tagged(neighbour, 1, bytes(0, 4 << 20)).unwrap();
            let _polled = Poller::spawn(other, None, |_| 0).unwrap();
            stage.line.say("exiting");
            exit(0);
        });
        sender.line.say(receiver.line.hear());
        sender.line.expect("exiting");
        std::thread::sleep(TIMEOUT / 3);
        assert!(sender.ended().is_none());
        receiver.kill();
        until(|| sender.ended().is_some_and(|status| status.success()));
    });
}
