//! A fork harms neither the parent nor its peers.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;

use spinwire::{Cause, Event, Node, Poller, Rights, SendError};

use crate::process::{KEY, Process, alone, die};
use crate::support::{PATIENCE, settings, until, with, worker};
use crate::talker::{Talker, says};
use crate::{TIMEOUT, on_each_link};

/// Runs `work` in a fork of this process, and returns that one's id.
fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child uses only the allocator, which survives a fork, and what is under test.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = catch_unwind(AssertUnwindSafe(work)).is_err();
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(failed.into()) };
    }
    child
}

fn status_of(child: libc::pid_t) -> i32 {
    let mut status = -1;
    // SAFETY: `status` outlives the call.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    status
}

#[test]
fn inherited_handles_give_errors_and_dropping_them_tears_nothing_down() {
    on_each_link(|settings| {
        alone(&settings, |stage| {
            let (mut near, mut far) =
                (Talker::start(&stage.settings), Talker::start(&stage.settings));
            let (peer, _) = near.converse(&mut far, 50);
            near.offer(peer, 100);
            let receive = near.post_receive(1, vec![0; 8]).unwrap();
            let parked = worker(with(stage.settings.clone(), &[("idle", "park")]));
            let (ring, _reader) = parked.ring_in::<u8>(1);
            let mut inherited = Some((near, Poller::spawn(parked, None, |_| 0).unwrap()));

            let child = fork(|| {
                let (mut near, poller) = inherited.take().unwrap();
                assert_eq!(near.send(peer, 0, b""), Err(SendError::Unusable));
                assert_eq!(near.post_send(peer, 1, vec![7]).unwrap_err().buffer, [7]);
                assert_eq!(
                    (near.poll(), near.next_event(), near.cancel(receive)),
                    (0, None, false)
                );
                (0..1000).for_each(|_| near.idle(0));
                near.counters();
                let errors = [
                    near.wait(receive, PATIENCE).err(),
                    near.flush(peer, PATIENCE).err(),
                    near.close(peer, PATIENCE).err(),
                    near.connect(&far.address()).err(),
                    near.pin(None).err(),
                    near.node.worker().err(),
                ];
                errors.into_iter().for_each(|error| says(error.unwrap(), &["fork", "new node"]));
                ring.push(0).unwrap();
                assert!(!poller.is_running());
                drop((near, poller));

                Talker::start(&stage.settings).converse(&mut Talker::start(&stage.settings), 50);
            });
            assert_eq!(status_of(child), 0);

            let (mut near, poller) = inherited.unwrap();
            assert_eq!(near.converse(&mut far, 200).0, peer);
            assert!(!far.events.iter().any(|event| matches!(event, Event::Down { .. })));
            assert!(near.cancel(receive) && poller.is_running());
        });
    });
}

#[test]
fn a_fork_that_outlives_its_parent_does_not_hide_the_parents_death() {
    on_each_link(|settings| {
        let parent = Process::spawn(&settings, |stage| {
            let _joined = stage.join();
            fork(|| drop(stage.line.hear()));
            die();
        });
        // Then only its closed sockets can show it.
        let mut talker = Talker::start(&settings.peer_timeout(TIMEOUT).fail_on_timeout(false));
        let peer = parent.line.meet(&mut talker);
        assert_eq!(talker.down(peer).cause(), Cause::Dead);
        parent.line.say("leave");
    });
}

#[test]
fn the_exit_of_a_fork_closes_nothing_of_its_parents() {
    on_each_link(|settings| {
        alone(&settings, |stage| {
            let [mut near, mut far] = [(); 2].map(|()| Talker::start(&stage.settings));
            let peers = near.converse(&mut far, 10);
            // SAFETY: it takes no pointers.
            assert_eq!(status_of(fork(|| unsafe { libc::exit(0) })), 0);
            assert_eq!(near.converse(&mut far, 50), peers);
        });
    });
}

#[test]
fn a_fork_does_not_keep_its_parents_listening_port() {
    alone(&settings("udp"), |stage| {
        let settings = stage.settings.key(KEY);
        // An address of its own, so that no other test takes the port in between.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let address = SocketAddr::from(([127, a | 0x80, b, c], 20_200));
        let listener = Talker::on(Node::listen(settings.clone(), address).unwrap());
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = fork(move || reader.read_exact(&mut [0]).unwrap());
        drop(listener);
        until(|| Node::listen(settings.clone(), address).is_ok());
        writer.write_all(&[0]).unwrap();
        assert_eq!(status_of(child), 0);
    });
}

#[test]
fn a_fork_shares_regions_but_neither_pools_nor_the_keys_to_come() {
    alone(&settings("shm"), |stage| {
        let mut talker = Talker::start(&stage.settings);
        let region = talker.allocate(16).unwrap();
        let mut pool = talker.shared_pool(64, 1).unwrap();
        for index in 0..2 {
            let child = fork(|| {
                assert!(pool.take().is_none());
                let mut own = Talker::start(&stage.settings);
                let mut granted = own.allocate(8).unwrap();
                let key = own.grant(&mut granted, Rights::ALL).unwrap();
                region.atomic_u64(8 * index).store(key.to_bits(), SeqCst);
            });
            assert_eq!(status_of(child), 0);
        }
        let [first, second] = [0, 8].map(|offset| region.atomic_u64(offset).load(SeqCst));
        assert!(first != 0 && second != 0 && first != second);
        assert!(pool.take().is_some());
    });
}
