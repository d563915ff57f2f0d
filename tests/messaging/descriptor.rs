//! Sleeping on a worker's descriptor.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use spinwire::{Outcome, Worker};

use crate::every_path;
use crate::support::{PATIENCE, Pair, pattern, settings, until};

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
fn it_is_a_message_that_ends_the_sleep_of_an_idle_worker_and_not_a_timer() {
    // After this long, the worker looks of itself only every 100 ms.
    const IDLE: Duration = Duration::from_millis(500);
    const GLANCE: Duration = Duration::from_millis(20);
    for link in ["shm", "udp"] {
        let Pair { mut near, mut far, to_near, .. } = Pair::new(settings(link));
        // A busy host may spoil a try, but only a ring can make one succeed.
        until(|| {
            let (start, mut sleeps) = (Instant::now(), 0);
            while start.elapsed() < IDLE {
                let work = near.poll();
                sleeps += usize::from(turn(&mut near, work));
            }
            near.poll();
            let is_quiet = near.arm(0).unwrap() && !is_readable_within(&mut near, GLANCE);
            far.send_tagged(to_near, 1, b"wake up").unwrap();
            let is_woken = is_readable_within(&mut near, GLANCE);
            near.receive(1, vec![0; 8], PATIENCE).unwrap();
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
