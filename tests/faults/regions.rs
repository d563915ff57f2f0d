//! Regions and shared messages whose other end is stopped, killed or leaving.

use std::sync::atomic::Ordering::SeqCst;

use spinwire::{Atomic, Cause, Error, Outcome, Peer, RegionKey, Rights};

use crate::process::{Process, Stage, alone, open_to_children};
use crate::support::PATIENCE;
use crate::talker::{Talker, bytes};
use crate::{on_each_link, seccomp, settings};

const LARGE: usize = 16 << 20;
const KEY: RegionKey = RegionKey::from_bits(7);

fn mapped_files() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("spinwire-shared").count()
}

/// Serves a region in the library's memory, and deregisters it when it is told to.
fn target(stage: Stage) {
    let (mut talker, _) = stage.join();
    let mut region = talker.allocate(LARGE).unwrap();
    talker.grant_as(&mut region, Rights::ALL, KEY).unwrap();
    stage.line.say("granted");
    talker.until(|_| stage.line.has_news());
    stage.line.hear();
    talker.deregister(region).unwrap();
    talker.until(|_| stage.line.has_news());
}

fn meet_target(settings: &spinwire::Settings) -> (Talker, Process, Peer) {
    let (target, mut origin) = (Process::spawn(settings, target), Talker::start(settings));
    let peer = target.line.meet(&mut origin);
    target.line.expect("granted");
    (origin, target, peer)
}

fn map(origin: &mut Talker, peer: Peer) {
    origin.until(|it| {
        it.fetch_atomic(peer, KEY.at(0), Atomic::<u64>::load(), PATIENCE).unwrap();
        it.count("accesses_mapped") > 0
    });
}

#[test]
fn nothing_touches_a_region_that_was_deregistered_while_its_origin_was_stopped() {
    on_each_link(|settings| {
        open_to_children();
        let origin = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            stage.line.expect("granted");
            loop {
                let put = talker.post_put(peer, KEY.at(0), vec![1; LARGE]).unwrap();
                let get = talker.post_get(peer, KEY.at(0), vec![1; LARGE]).unwrap();
                let [_, get] = [put, get].map(|it| talker.end_of(it));
                assert!(!get.buffer.contains(&7));
                if matches!(get.outcome, Outcome::Denied(_)) {
                    break;
                }
            }
        });
        let mut target = Talker::start(&settings);
        let peer = origin.line.meet(&mut target);
        target.set_peer_timeout(peer, PATIENCE).unwrap();
        let mut region = target.register(vec![0; LARGE]).unwrap();
        target.grant_as(&mut region, Rights::ALL, KEY).unwrap();
        origin.line.say("granted");
        target.until(|_| region.atomic_u32(0).load(SeqCst) != 0);
        origin.stop();
        let mut bytes = target.deregister(region).unwrap();
        bytes.fill(7);
        origin.resume();
        assert_eq!(target.down(peer).cause(), Cause::Closed);
        origin.finish();
        assert!(std::hint::black_box(bytes) == vec![7; LARGE]);
    });
}

#[test]
fn every_access_to_a_target_that_is_killed_ends_and_gives_its_buffer_back() {
    on_each_link(|settings| {
        let (mut origin, mut target, peer) = meet_target(&settings.direct_copy(false));
        target.stop();
        origin.put(peer, KEY.at(0), b"unheard of").unwrap();
        let posted = [8, LARGE].map(|len| origin.post_get(peer, KEY.at(0), vec![0; len]).unwrap());
        target.kill();
        for (operation, len) in posted.into_iter().zip([8, LARGE]) {
            let completion = origin.end_of(operation);
            assert!(
                matches!(completion.outcome, Outcome::Failed(_)) && completion.buffer.len() == len
            );
        }
        assert!(matches!(origin.flush_remote(peer, PATIENCE), Err(Error::Failed(_))));
    });
}

#[test]
fn a_mapped_region_needs_no_running_target_but_notices_a_dead_one() {
    let (mut origin, mut target, peer) = meet_target(&settings("shm"));
    map(&mut origin, peer);
    target.stop();
    origin.put(peer, KEY.at(8), bytes(1, LARGE - 8)).unwrap();
    origin.flush_remote(peer, PATIENCE).unwrap();
    let mut got = vec![0; LARGE - 8];
    origin.get(peer, KEY.at(8), &mut got, PATIENCE).unwrap();
    assert!(got == bytes(1, LARGE - 8));
    target.kill();
    origin.until(|it| it.put(peer, KEY.at(0), b"x").is_err());
    assert_eq!(origin.down(peer).cause(), Cause::Dead);
}

#[test]
fn an_origin_unmaps_a_region_that_was_deregistered() {
    alone(&settings("shm"), |stage| {
        let (mut origin, target, peer) = meet_target(&stage.settings);
        map(&mut origin, peer);
        assert_eq!(mapped_files(), 1);
        target.line.say("deregister");
        origin.until(|_| mapped_files() == 0);
        assert!(matches!(origin.get(peer, KEY.at(0), &mut [0], PATIENCE), Err(Error::Denied(_))));
    });
}

#[test]
fn large_accesses_go_through_the_rings_where_direct_copies_are_forbidden() {
    open_to_children();
    let target = Process::spawn(&settings("shm"), |stage| {
        seccomp::forbid(libc::SYS_process_vm_readv);
        let (mut talker, peer) = stage.join();
        let mut region = talker.register(vec![0; LARGE]).unwrap();
        talker.grant_as(&mut region, Rights::ALL, KEY).unwrap();
        stage.line.say("granted");
        talker.down(peer);
    });
    let mut origin = Talker::start(&settings("shm"));
    let peer = target.line.meet(&mut origin);
    target.line.expect("granted");
    origin.put(peer, KEY.at(0), bytes(1, LARGE)).unwrap();
    let mut got = vec![0; LARGE];
    origin.get(peer, KEY.at(0), &mut got, PATIENCE).unwrap();
    assert!(got == bytes(1, LARGE));
    origin.finish().unwrap();
    target.finish();
}

#[test]
fn puts_are_delivered_by_a_process_that_exits_at_once() {
    on_each_link(|settings| {
        open_to_children();
        let origin = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            stage.line.expect("granted");
            talker.put(peer, KEY.at(0), bytes(1, 3 << 20)).unwrap();
            talker.atomic(peer, KEY.at(3 << 20), Atomic::add(5_u64)).unwrap();
            std::process::exit(0);
        });
        let mut target = Talker::start(&settings);
        let peer = origin.line.meet(&mut target);
        let mut region = target.register(vec![0; 4 << 20]).unwrap();
        target.grant_as(&mut region, Rights::ALL, KEY).unwrap();
        origin.line.say("granted");
        assert_eq!(target.down(peer).cause(), Cause::Closed);
        assert_eq!(region.atomic_u64(3 << 20).load(SeqCst), 5);
        assert!(target.deregister(region).unwrap()[..3 << 20] == *bytes(1, 3 << 20));
    });
}

#[test]
fn the_buffers_of_a_borrower_come_back_when_it_is_killed_and_not_while_it_is_stopped() {
    let mut borrower = Process::spawn(&settings("shm"), |stage| {
        let _connected = stage.join();
        stage.line.hear();
    });
    let mut lender = Talker::start(&settings("shm"));
    let peer = borrower.line.meet(&mut lender);
    let mut pool = lender.shared_pool(1 << 20, 4).unwrap();
    assert!(lender.share_pool(peer, &pool, PATIENCE).unwrap());
    std::iter::from_fn(|| pool.take()).for_each(|it| _ = lender.send_shared(peer, 9, it).unwrap());
    borrower.stop();
    lender.abort(peer);
    drop(lender);
    assert_eq!(pool.available(), 0);
    borrower.kill();
    assert_eq!(std::iter::from_fn(|| pool.take()).take(4).count(), 4);
}

#[test]
fn gets_and_flushes_that_were_given_up_cost_nothing_and_keep_no_worker() {
    let (mut origin, target, peer) = meet_target(&settings("shm"));
    target.stop();
    assert!(matches!(
        origin.get(peer, KEY.at(0), &mut [0], Default::default()),
        Err(Error::TimedOut(_))
    ));
    assert!(
        (0..17_000).all(|_| matches!(
            origin.flush_remote(peer, Default::default()),
            Err(Error::TimedOut(_))
        ))
    );
    origin.post_get(peer, KEY.at(0), vec![0]).unwrap();
    origin.finish().unwrap();
}

#[test]
fn regions_that_are_dropped_give_their_descriptors_back() {
    alone(&settings("shm"), |stage| {
        let mut talker = Talker::start(&stage.settings);
        for _ in 0..100 {
            let mut region = talker.allocate(8).unwrap();
            talker.grant(&mut region, Rights::ALL).unwrap();
            assert_eq!(mapped_files(), 1);
        }
    });
}

#[test]
fn a_receiver_unmaps_a_pool_that_was_dropped() {
    alone(&settings("shm"), |stage| {
        let [mut lender, mut borrower] = [(); 2].map(|()| Talker::start(&stage.settings));
        let peer = lender.connect(&borrower.address()).unwrap();
        let pool = lender.shared_pool(4096, 4).unwrap();
        assert!(lender.share_pool(peer, &pool, PATIENCE).unwrap());
        assert_eq!(mapped_files(), 2);
        drop(pool);
        borrower.until(|_| mapped_files() == 0);
    });
}
