//! Sleeping on a worker's descriptor.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll, poll};
use spinwire::{Idle, Outcome, Worker};

use crate::every_path;
use crate::support::{PATIENCE, Pair, pattern, settings, until, worker};

fn is_readable_within(worker: &mut Worker, limit: Duration) -> bool {
    let descriptor = worker.descriptor().unwrap();
    let watched = &mut [PollFd::new(&descriptor, PollFlags::IN)];
    poll(watched, Some(&limit.try_into().unwrap())).unwrap() == 1
}

/// One turn of a program's own loop. Says whether it slept.
fn turn(worker: &mut Worker, work: usize) -> bool {
    let sleeps = worker.arm(work).unwrap();
    assert!(!sleeps || is_readable_within(worker, PATIENCE));
    sleeps
}

fn next_outcome(worker: &mut Worker) -> Outcome {
    turn(worker, 1);
    loop {
        let work = worker.poll();
        match worker.next_completion() {
            Some(completion) => return completion.outcome,
            None => _ = turn(worker, work),
        }
    }
}

#[test]
fn two_workers_that_only_sleep_on_their_descriptors_exchange_messages_of_any_size() {
    for settings in every_path() {
        let Pair { near, far, to_far, to_near } = Pair::new(settings);
        std::thread::scope(|scope| {
            for (side, mut worker, peer) in [(0, near, to_far), (1, far, to_near)] {
                scope.spawn(move || {
                    for (round, len) in [8, 8, 8, 2 << 20].repeat(2).into_iter().enumerate() {
                        if round % 3 % 2 == side {
                            worker.post_send(peer, 1, pattern(round, len)).unwrap();
                            assert!(matches!(next_outcome(&mut worker), Outcome::Sent));
                        } else {
                            worker.post_receive(1, vec![0; len]).unwrap();
                            let outcome = next_outcome(&mut worker);
                            assert!(matches!(outcome, Outcome::Received(it) if it.len == len));
                        }
                    }
                });
            }
        });
    }
}

#[test]
fn it_is_a_message_or_an_item_that_ends_the_sleep_of_an_idle_worker_and_not_a_timer() {
    // After this long, the worker looks of itself only every 100 ms.
    const IDLE: Duration = Duration::from_millis(500);
    const GLANCE: Duration = Duration::from_millis(20);
    for (link, is_item) in [("shm", false), ("udp", false), ("shm", true)] {
        let Pair { mut near, mut far, to_near, .. } = Pair::new(settings(link).idle(Idle::Spin));
        let (writer, mut reader) = near.ring_in(1);
        // A busy host may spoil a try, but only a ring can make one succeed.
        until(|| {
            let (start, mut sleeps) = (Instant::now(), 0);
            while start.elapsed() < IDLE {
                let work = near.poll();
                sleeps += usize::from(turn(&mut near, work));
            }
            near.poll();
            let is_quiet = near.arm(0).unwrap() && !is_readable_within(&mut near, GLANCE);
            if is_item {
                writer.push(()).unwrap();
            } else {
                far.send_tagged(to_near, 1, b"wake up").unwrap();
            }
            let is_woken = is_readable_within(&mut near, GLANCE);
            if reader.pop().is_none() {
                near.receive(1, vec![0; 8], PATIENCE).unwrap();
            }
            sleeps < 100 && is_quiet && is_woken
        });
    }
}

#[test]
fn what_a_rescue_has_completed_is_not_slept_on() {
    let Pair { mut near, mut far, to_near, .. } = Pair::new(settings("shm"));
    near.post_receive(1, vec![0; 8]).unwrap();
    near.poll();
    far.send_tagged(to_near, 1, b"early").unwrap();
    far.flush(to_near, PATIENCE).unwrap();
    assert!(!near.arm(0).unwrap());
    assert!(near.next_completion().is_some());
}

#[test]
fn an_item_or_an_interrupt_is_not_slept_on_though_a_poll_has_answered_its_call() {
    for idle in [Idle::Spin, Idle::Yield, Idle::Park] {
        let mut worker = worker(settings("shm").idle(idle));
        let ((writer, _reader), interrupter) = (worker.ring_in(2), worker.interrupter());
        let calls: [&dyn Fn(); 3] =
            [&|| writer.push(1).unwrap(), &|| writer.claim().unwrap().commit(), &|| {
                interrupter.interrupt()
            }];
        for call in calls {
            until(|| worker.arm(0).unwrap());
            assert!(is_readable_within(&mut worker, PATIENCE));
            call();
            (0..3).for_each(|_| _ = worker.poll());
            assert!(!worker.arm(0).unwrap());
        }
    }
}

#[test]
fn each_message_and_item_gives_an_edge_in_epoll_whenever_it_comes() {
    const ROUNDS: u32 = 300;
    for link in ["shm", "udp"] {
        let Pair { mut near, mut far, to_near, .. } = Pair::new(settings(link).idle(Idle::Spin));
        let (writer, mut reader) = near.ring_in(1);
        let (report, seen) = std::sync::mpsc::channel();
        let handled = report.clone();
        near.on_message(0, move |_, _| handled.send(()).unwrap());
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&set, near.descriptor().unwrap(), epoll::EventData::new_u64(0), edges).unwrap();
        let interrupter = near.interrupter();
        let sleeper = std::thread::spawn(move || {
            while near.check_interrupt().is_ok() {
                let work = reader.drain(|()| report.send(()).is_ok()) + near.poll();
                if near.arm(work).unwrap() {
                    let (mut room, limit) = ([MaybeUninit::uninit()], PATIENCE.try_into().unwrap());
                    assert_eq!(epoll::wait(&set, &mut room, Some(&limit)).unwrap().0.len(), 1);
                }
            }
        });
        for round in 0..ROUNDS {
            // Before, while and after it arms.
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(round.into()) {}
            match round % 2 {
                0 => until(|| writer.push(()).is_ok()),
                _ => _ = far.send(to_near, 0, b"").unwrap(),
            }
            seen.recv_timeout(PATIENCE).unwrap();
        }
        interrupter.interrupt();
        sleeper.join().unwrap();
    }
}
