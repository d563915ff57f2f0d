//! A sender that is stopped between claiming a chunk of the receiver's buffer and writing it.
//!
//! To stop at just that point, this binary stands in for the C library's `process_vm_writev`.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use spinwire::{Buffer, Cause, Completion, Error, Outcome, Peer, Selector};

use crate::process::{Process, Stage, alone, open_to_children};
use crate::support::{PATIENCE, accepted};
use crate::talker::{Talker, bytes};
use crate::{TIMEOUT, seccomp, settings};

const LARGE: usize = 16 << 20;

static STOPS_BEFORE_WRITING: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_writev(
    pid: libc::pid_t,
    local: *const libc::iovec,
    locals: libc::c_ulong,
    remote: *const libc::iovec,
    remotes: libc::c_ulong,
    flags: libc::c_ulong,
) -> isize {
    // SAFETY: the arguments go on unchanged, and raising a signal takes no pointers.
    unsafe {
        if STOPS_BEFORE_WRITING.swap(false, Relaxed) {
            libc::raise(libc::SIGSTOP);
        }
        let call = libc::SYS_process_vm_writev;
        libc::syscall(call, pid, local, locals, remote, remotes, flags) as isize
    }
}

/// Sends large messages of the kind that it is told, until it stops and is told that it is dead.
fn sender(stage: Stage) {
    let (mut talker, peer) = stage.join();
    let is_active = stage.line.hear() == b"active";
    STOPS_BEFORE_WRITING.store(true, Relaxed);
    let mut load = vec![1; LARGE];
    while talker.failures(peer).is_empty() {
        let posted = match is_active {
            true => talker.post_active(peer, 1, load),
            false => talker.post_send(peer, 1, load),
        };
        let Ok(operation) = posted else { break };
        load = talker.end_of(operation).buffer;
    }
    assert!(matches!(talker.down(peer).cause(), Cause::Dropped | Cause::Closed));
}

fn meet_sender(kind: &str) -> (Talker, Process, Peer) {
    open_to_children();
    let sender = Process::spawn(&settings("shm"), sender);
    let mut receiver = Talker::start(&settings("shm"));
    let peer = sender.line.meet(&mut receiver);
    receiver.set_peer_timeout(peer, TIMEOUT).unwrap();
    sender.line.say(kind);
    (receiver, sender, peer)
}

/// Receives until a receive fails, and returns its buffer.
fn receive_until_dead(receiver: &mut Talker) -> Vec<u8> {
    let mut room = vec![0; LARGE];
    loop {
        let receive = receiver.post_receive(1, room).unwrap();
        let Completion { outcome, buffer, .. } = receiver.end_of(receive);
        match outcome {
            Outcome::Failed(failure) if failure.cause() == Cause::Dead => return buffer,
            _ => assert!(matches!(outcome, Outcome::Received(_)), "{outcome:?}"),
        }
        room = buffer;
    }
}

#[test]
fn the_buffer_comes_back_while_the_sender_is_stopped_and_never_changes_again() {
    let (mut receiver, sender, _) = meet_sender("tagged");
    let mut buffer = receive_until_dead(&mut receiver);
    buffer.fill(7);
    sender.resume();
    sender.finish();
    assert!(std::hint::black_box(buffer) == vec![7; LARGE]);
}

#[test]
fn a_lent_buffer_is_not_written_after_its_worker_is_dropped() {
    let (mut receiver, sender, peer) = meet_sender("tagged");
    receiver.set_peer_timeout(peer, PATIENCE).unwrap();
    let mut room = vec![0_u8; LARGE];
    // SAFETY: the room is left alone until a completion, or until the worker is dropped.
    let lend = |it: &mut Talker, room| it.post_receive(1, unsafe { Buffer::borrowed(room, LARGE) });
    lend(&mut receiver, room.as_mut_ptr()).unwrap();
    let stat = format!("/proc/{}/stat", sender.pid().as_raw_pid());
    receiver.until(|it| {
        if it.next_completion().is_some() {
            lend(it, room.as_mut_ptr()).unwrap();
        }
        std::fs::read_to_string(&stat).unwrap().contains(") T ")
    });
    drop(receiver);
    room.fill(7);
    sender.resume();
    sender.finish();
    assert!(std::hint::black_box(room) == vec![7; LARGE]);
}

#[test]
fn a_blocking_receive_reports_the_death_without_waiting_for_the_buffer() {
    let (mut receiver, sender, peer) = meet_sender("tagged");
    let (outcome, reported) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut receive = || receiver.receive(Selector::new(1), vec![0; LARGE], PATIENCE).err();
        let error = std::iter::repeat_with(&mut receive).flatten().next().unwrap();
        outcome.send((error, receiver)).ok();
    });
    let (error, mut receiver) = reported.recv_timeout(PATIENCE).unwrap();
    assert!(matches!(error, Error::Failed(failure) if failure.cause() == Cause::Dead));
    sender.resume();
    sender.finish();
    receiver.down(peer);
    receiver.turn_for(TIMEOUT / 5);
    assert!(receiver.next_completion().is_none());
}

#[test]
fn the_room_that_a_stopped_sender_holds_is_not_missed_by_others() {
    let (mut receiver, _sender, peer) = meet_sender("active");
    receiver.on_message(1, |_, _| {});
    assert_eq!(receiver.down(peer).cause(), Cause::Dead);
    receiver.converse(&mut Talker::start(&settings("shm")), 50);
}

/// Such a receiver could never find out that the sender has ended.
#[test]
fn a_receiver_that_may_not_read_the_sender_never_lets_it_write() {
    alone(&settings("shm"), |stage| {
        open_to_children();
        let sender = Process::spawn(&stage.settings, |stage| {
            let (mut talker, peer) = stage.join();
            STOPS_BEFORE_WRITING.store(true, Relaxed);
            assert!(accepted(talker.send_tagged(peer, 1, bytes(0, LARGE))));
            talker.until(|_| !STOPS_BEFORE_WRITING.load(Relaxed) || stage.line.has_news());
            assert!(STOPS_BEFORE_WRITING.load(Relaxed));
        });
        let mut receiver = Talker::start(&stage.settings);
        sender.line.meet(&mut receiver);
        seccomp::forbid(libc::SYS_process_vm_readv);
        let receive = receiver.post_receive(1, vec![0; LARGE]).unwrap();
        assert!(receiver.end_of(receive).data() == bytes(0, LARGE));
        sender.line.say("leave");
        sender.finish();
    });
}
