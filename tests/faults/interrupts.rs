//! A signal ends a wait if its handler says so, and not otherwise.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use spinwire::{Address, Cause, Error, Group, Idle, Job, RegionKey, Rights, Worker};

use crate::process::{KEY, Process, alone};
use crate::settings;
use crate::support::{PATIENCE, Pair, accepted, until, with, worker};
use crate::talker::{Talker, bytes};

/// Long enough for a parking thread to fall asleep.
const WHILE: Duration = Duration::from_millis(30);

/// Interrupts `call` from another thread, most likely once it is waiting.
fn interrupt<T>(worker: &mut Worker, call: impl FnOnce(&mut Worker) -> T) -> T {
    let interrupter = worker.interrupter();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(WHILE);
            interrupter.interrupt();
        });
        call(worker)
    })
}

#[track_caller]
fn is_ended<T: Debug>(worker: &mut Worker, call: impl FnOnce(&mut Worker) -> Result<T, Error>) {
    let outcome = interrupt(worker, call);
    assert!(matches!(outcome, Err(Error::Interrupted)), "{outcome:?}");
    worker.check_interrupt().expect("the wait has taken it");
}

#[test]
fn only_the_signal_whose_handler_interrupts_ends_a_wait_under_each_idle_policy() {
    for idle in [Idle::Spin, Idle::Yield, Idle::Park] {
        alone(&settings("shm").idle(idle), |stage| {
            let mut worker = worker(stage.settings);
            let (interrupter, waiter) = (worker.interrupter(), rustix::thread::gettid());
            // SAFETY: it takes no pointers.
            let raise = |signal: i32| unsafe {
                libc::syscall(libc::SYS_tgkill, libc::getpid(), waiter.as_raw_pid(), signal)
            };
            // SAFETY: both handlers are async-signal-safe.
            unsafe {
                signal_hook::low_level::register(libc::SIGINT, move || interrupter.interrupt())
                    .unwrap();
                signal_hook::low_level::register(libc::SIGPROF, || ()).unwrap();
            }
            let is_meant = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    for _ in 0..20 {
                        thread::sleep(WHILE / 10);
                        assert_eq!(raise(libc::SIGPROF), 0);
                    }
                    is_meant.store(true, Relaxed);
                    assert_eq!(raise(libc::SIGINT), 0);
                });
                assert!(matches!(worker.wait_event(PATIENCE), Err(Error::Interrupted)));
                assert!(is_meant.load(Relaxed));
            });
            assert!(matches!(worker.wait_event(WHILE), Err(Error::TimedOut(_))));
        });
    }
}

#[test]
fn an_early_interrupt_ends_one_wait_even_if_that_need_not_wait_and_loses_nothing() {
    let mut pair = Pair::new(settings("shm"));
    let operation = pair.far.post_receive(1, vec![0; 8]).unwrap();
    pair.near.send_tagged(pair.to_far, 1, b"kept").unwrap();
    pair.until(|pair| pair.near.is_handled(pair.to_far, 1).unwrap());
    (0..3).for_each(|_| pair.far.interrupter().interrupt());
    assert!(matches!(pair.far.wait(operation, PATIENCE), Err(Error::Interrupted)));
    assert_eq!(pair.far.wait(operation, PATIENCE).unwrap().data(), b"kept");

    let interrupter = pair.far.interrupter();
    drop(pair);
    interrupter.interrupt();
}

#[test]
fn the_waits_for_a_stopped_peer_end_and_the_connection_goes_on() {
    let settings = with(settings("udp"), &[("idle", "park")]).peer_timeout(PATIENCE);
    let child = Process::spawn(&settings, |stage| {
        let (mut talker, _) = stage.join();
        let mut region = talker.register(vec![7; 8]).unwrap();
        let key = talker.grant(&mut region, Rights::READ).unwrap();
        stage.line.say(key.to_bits().to_le_bytes());
        let second = talker.node.worker().unwrap();
        stage.line.say(second.address().to_bytes());
        talker.until(|_| stage.line.has_news());
    });
    let mut talker = Talker::start(&settings);
    let peer = child.line.meet(&mut talker);
    let key = u64::from_le_bytes(child.line.hear().try_into().unwrap());
    let at = RegionKey::from_bits(key).at(0);
    let second = Address::from_bytes(&child.line.hear()).unwrap();
    child.stop();

    let mut room = [0; 8];
    talker.send_tagged(peer, 1, b"").unwrap();
    is_ended(&mut talker, |it| it.flush(peer, PATIENCE));
    is_ended(&mut talker, |it| it.get(peer, at, &mut room, PATIENCE));
    talker.put(peer, at, &[]).unwrap();
    is_ended(&mut talker, |it| it.flush_remote(peer, PATIENCE));
    is_ended(&mut talker, |it| it.connect(&second));

    child.resume();
    talker.connect(&second).unwrap();
    talker.get(peer, at, &mut room, PATIENCE).unwrap();
    assert_eq!(room, [7; 8]);
    assert!(talker.next_completion().is_none());
}

#[test]
fn an_interrupted_receive_takes_no_message_and_a_send_under_way_gives_its_operation() {
    let Pair { mut near, mut far, to_far, .. } = Pair::new(settings("shm").idle(Idle::Yield));
    is_ended(&mut far, |it| it.receive(1, vec![0; 8], PATIENCE));
    assert!(far.next_completion().is_none());

    let large = bytes(0, 1 << 20);
    near.interrupter().interrupt();
    let refused = near.send_blocking(to_far, 1, vec![9], PATIENCE);
    assert!(matches!(refused, Err(Error::Interrupted)), "{refused:?}");
    // The far end interrupts once the message has reached it.
    let interrupter = near.interrupter();
    let sent = thread::scope(|scope| {
        scope.spawn(|| {
            until(|| far.poll() == 0 && far.probe(1).is_some());
            interrupter.interrupt();
        });
        near.send_blocking(to_far, 1, large.into(), PATIENCE)
    });
    let Err(Error::Unfinished(operation)) = sent else { panic!("{:?}", sent.map(drop)) };
    assert!(matches!(near.wait(operation, PATIENCE), Err(Error::Interrupted)));
    thread::scope(|scope| {
        scope.spawn(|| near.wait(operation, PATIENCE).unwrap());
        assert!(far.receive(1, vec![0; large.len()], PATIENCE).unwrap().data() == large);
    });
}

#[test]
fn an_interrupted_receive_of_a_message_that_has_begun_gives_its_operation() {
    let settings = settings("udp").idle(Idle::Yield).peer_timeout(PATIENCE);
    let child = Process::spawn(&settings, |stage| {
        let (mut talker, peer) = stage.join();
        talker.send_blocking(peer, 1, bytes(0, 1 << 20).into(), PATIENCE).unwrap();
    });
    let mut talker = Talker::start(&settings);
    child.line.meet(&mut talker);
    talker.until(|it| it.probe(1).is_some());
    child.stop();
    let outcome = loop {
        // An interrupt that comes before the call leaves the message alone.
        match interrupt(&mut talker, |it| it.receive(1, vec![0; 1 << 20], PATIENCE)) {
            Err(Error::Interrupted) => {}
            outcome => break outcome.map(drop),
        }
    };
    let Err(Error::Unfinished(operation)) = outcome else { panic!("{outcome:?}") };
    assert!(talker.check_interrupt().is_err());
    child.resume();
    assert!(talker.wait(operation, PATIENCE).unwrap().data() == bytes(0, 1 << 20));
}

#[test]
fn an_interrupted_dial_leaves_no_peer_and_an_interrupted_close_aborts() {
    let settings = settings("udp").idle(Idle::Yield).peer_timeout(PATIENCE).key(KEY);
    let child = Process::spawn(&settings, |stage| {
        let (mut talker, peer) = stage.join();
        let cause = talker.down(peer).cause();
        stage.line.say(format!("{cause:?}"));
    });
    let mut talker = Talker::start(&settings);
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut dialler = talker.node.worker().unwrap();
    is_ended(&mut dialler, |it| it.dial(silent.local_addr().unwrap()));
    assert!(matches!(dialler.wait_event(WHILE), Err(Error::TimedOut(_))));
    dialler.finish().unwrap();

    let peer = child.line.meet(&mut talker);
    child.stop();
    talker.send_tagged(peer, 1, b"").unwrap();
    talker.put(peer, RegionKey::from_bits(1).at(0), b"x").unwrap();
    is_ended(&mut talker, |it| it.close(peer, PATIENCE));
    child.resume();
    child.line.expect(&format!("{:?}", Cause::Dropped));
}

#[test]
fn the_waits_of_a_feed_and_of_a_job_end() {
    let key = format!("the key of the interrupted feed of process {}", std::process::id());
    let settings = settings("shm").idle(Idle::Park).multicast_ttl(0).key(&key);
    let (mut near, mut far) = (worker(settings.clone()), worker(settings.clone()));
    let group: Group = "239.1.2.3:7511".parse().unwrap();
    let feed = near.publisher(group).unwrap();
    is_ended(&mut near, |it| it.wait_for_subscribers(feed, 1, PATIENCE));
    let mut prices = far.subscribe(group).unwrap();
    far.wait_delivery(&mut prices, PATIENCE).unwrap();
    near.wait_for_subscribers(feed, 1, PATIENCE).unwrap();
    is_ended(&mut far, |it| it.wait_delivery(&mut prices, PATIENCE).map(drop));
    near.publish(feed, b"never taken").unwrap();
    is_ended(&mut near, |it| it.flush_publisher(feed, PATIENCE));
    is_ended(&mut near, |it| it.close_publisher(feed, PATIENCE));

    alone(&settings, |stage| {
        let (job, mut worker) = Job::join(stage.settings).unwrap();
        worker.interrupter().interrupt();
        assert!(matches!(job.barrier(&mut worker, PATIENCE), Err(Error::Interrupted)));
        job.barrier(&mut worker, PATIENCE).unwrap();
    });
}

#[test]
fn an_interrupted_finish_gives_up_and_tells_the_peer_while_a_drop_still_delivers() {
    let settings = settings("shm").idle(Idle::Yield).peer_timeout(PATIENCE);
    for is_dropped in [false, true] {
        let child = Process::spawn(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            talker.on_message(1, |_, _| ());
            let cause = talker.down(peer).cause();
            stage.line.say(format!("{cause:?}"));
        });
        let mut near = worker(settings.clone());
        child.line.say(near.address().to_bytes());
        let peer = near.connect(&Address::from_bytes(&child.line.hear()).unwrap()).unwrap();
        child.line.say("connected");
        child.line.expect("connected");
        child.stop();
        while accepted(near.send(peer, 1, bytes(0, 1 << 20))) {}
        near.interrupter().interrupt();
        if is_dropped {
            let dropping = thread::spawn(|| drop(near));
            thread::sleep(WHILE);
            child.resume();
            dropping.join().unwrap();
        } else {
            assert!(matches!(near.finish(), Err(Error::Interrupted)));
            child.resume();
        }
        let cause = if is_dropped { Cause::Closed } else { Cause::Dropped };
        child.line.expect(&format!("{cause:?}"));
    }
}
