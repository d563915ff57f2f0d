//! A worker that leaves, or flushes and dies, while its peer's program is away.

use fastrand::Rng;
use spinwire_dataplane::base::{Cause, MICROSECOND, MILLISECOND, Nanos};
use spinwire_dataplane::protocol::{Envelope, Event, Outcome, Selector};
use spinwire_dataplane::wire::Drain;

use super::seeds::check_some_seeds;
use super::traffic::{SECOND, modest};
use crate::host::{Host, Setup};
use crate::network::Weather;
use crate::world::{Terms, World};
use crate::{payload, pick, spread};

/// Two hosts on any link, of which the network may be a bad one.
pub fn pair(rng: &mut Rng, setup: Setup) -> World {
    let (loss, reordering) = (pick(rng, &[0.0, 0.01, 0.1]), pick(rng, &[0.0, 0.1]));
    let weather = Weather { loss, reordering, lateness: 20 * MICROSECOND, ..Weather::FAIR };
    let mut world = World::new(rng.u64(..), &[setup; 2], weather);
    match rng.u8(..4) {
        0 => drop(world.connect_shm([0, 1], None)),
        1 => drop(world.connect_shm([0, 1], Some(std::process::id() as i32))),
        _ => world.connect([0, 1], Terms { mtu: pick(rng, &[1024, 4096]), ..Terms::default() }),
    }
    run(&mut world, MILLISECOND, |_, host| _ = host.poll(|_, _| {}));
    world
}

/// Runs `program` on each host at least every 50 µs, until the time is up or one has stopped.
pub fn run(world: &mut World, span: Nanos, mut program: impl FnMut(usize, &mut Host)) -> bool {
    let limit = world.now + span;
    while world.now < limit {
        let now = world.now;
        world.hosts.iter_mut().for_each(|host| host.wake_by(now + 50 * MICROSECOND));
        world.step(limit, &mut program);
        if world.hosts.iter_mut().any(|host| std::mem::take(&mut host.has_stopped)) {
            return true;
        }
    }
    false
}

/// Whether each accepted message is tagged, and its length. Without `lends` all are copies.
fn send_some(rng: &mut Rng, host: &mut Host, to: usize, lends: bool) -> Vec<(bool, usize)> {
    let (peer, mut sent) = (host.peer(to), Vec::new());
    for _ in 0..rng.usize(1..100) {
        let (is_tagged, len) = (rng.bool() || !lends, spread(rng, 0, 300_000) as usize);
        let data = payload(sent.len(), len);
        let is_accepted =
            host.sender(|it| match (is_tagged, rng.u8(..if lends { 3 } else { 1 })) {
                (true, 0) => it.send_tagged(peer, 1, data).is_ok(),
                (true, 1) => it.post_send(peer, 1, data.to_vec()).is_ok(),
                (true, _) => {
                    it.post_send(peer, Envelope::new(1).synchronous(), data.to_vec()).is_ok()
                }
                (false, 0) => it.send(peer, 0, data).is_ok(),
                (false, _) => it.post_active(peer, 0, data.to_vec()).is_ok(),
            });
        sent.extend(is_accepted.then_some((is_tagged, len)));
    }
    sent
}

/// Has host 1 receive exactly `sent`, while host 0 does `meanwhile`. Returns the cause of its `Down`.
fn receive_all(
    world: &mut World,
    sent: &[(bool, usize)],
    mut meanwhile: impl FnMut(&mut Host),
) -> Cause {
    let of_kind = |is_tagged| sent.iter().enumerate().filter(move |(_, it)| it.0 == is_tagged);
    let (mut active, mut cause) = (of_kind(false), None);
    let post = |(key, &(_, len))| {
        let posted =
            world.hosts[1].core(|it| it.post_receive(Selector::new(1), vec![0; len].into()));
        (posted.expect("room"), payload(key, len))
    };
    let receives: Vec<_> = of_kind(true).map(post).collect();
    world.pause(1, 0, false);
    let has_ended = run(world, 10 * SECOND, |index, host| {
        if index == 0 {
            return meanwhile(host);
        }
        host.poll(|_, message| {
            let (key, &(_, len)) = active.next().expect("no more than was sent");
            assert!(message.data() == payload(key, len));
        });
        if let Some(Event::Down { failure, .. }) = host.core(|it| it.next_event()) {
            (cause, host.has_stopped) = (Some(failure.cause()), true);
        }
    });
    assert!(has_ended && active.next().is_none());
    for (receive, data) in receives {
        let done = world.hosts[1].core(|it| it.completion_of(receive)).expect("a completion");
        assert!(matches!(done.outcome, Outcome::Received(_)) && done.data() == data, "{done:?}");
    }
    cause.expect("it has ended")
}

/// Returns whether the host has left.
fn leave(host: &mut Host) -> bool {
    let work = host.driver.wind_up();
    if work > Some(0) {
        host.wake_in(0);
    }
    work.is_none()
}

#[test]
fn a_worker_that_leaves_delivers_all_and_waits_only_past_the_cap() {
    check_some_seeds("a_worker_that_leaves", 60, |seed| {
        let (rng, mut setup) = (&mut Rng::with_seed(seed), modest());
        let is_cramped = rng.u8(..3) == 0;
        if is_cramped {
            (setup.limits.unexpected_bytes, setup.limits.copy_bytes) = (64 << 10, 256 << 10);
        }
        let mut world = pair(rng, setup);
        world.pause(1, 100 * SECOND, true);
        let sent = send_some(rng, &mut world.hosts[0], 1, true);
        let has_left = run(&mut world, SECOND / if is_cramped { 20 } else { 1 }, |_, host| {
            host.has_stopped = leave(host);
        });
        assert!(has_left || is_cramped);
        assert_eq!(receive_all(&mut world, &sent, |host| _ = leave(host)), Cause::Closed);
    });
}

#[test]
fn what_a_flush_has_covered_outlives_its_sender() {
    check_some_seeds("what_a_flush", 40, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut world = pair(rng, modest());
        world.pause(1, 100 * SECOND, true);
        let sent = send_some(rng, &mut world.hosts[0], 1, false);
        assert!(run(&mut world, SECOND, |_, host| {
            let peer = host.peer(1);
            host.poll(|_, _| {});
            host.core(|it| it.inquire(peer, Drain::Copies));
            host.has_stopped = host.core(|it| it.status(peer).flushed) == sent.len() as u64;
        }));
        world.restart(0);
        assert_eq!(receive_all(&mut world, &sent, |_| {}), Cause::Restarted);
    });
}

#[test]
fn two_workers_that_leave_at_once_do_not_wait_for_each_other() {
    check_some_seeds("two_workers_that_leave", 60, |seed| {
        let (rng, mut setup) = (&mut Rng::with_seed(seed), modest());
        (setup.limits.unexpected_bytes, setup.limits.unexpected_messages) = (0, 2);
        let mut world = pair(rng, setup);
        (0..2).for_each(|index| _ = send_some(rng, &mut world.hosts[index], 1 - index, true));
        let (starts, mut gone) =
            ([0, spread(rng, 0, MILLISECOND)].map(|it| world.now + it), [false; 2]);
        assert!(run(&mut world, SECOND, |index, host| {
            match host.now >= starts[index] {
                true => gone[index] = leave(host),
                false => _ = host.poll(|_, message| message.put_back()),
            }
            host.has_stopped = gone == [true; 2];
        }));
        for host in &mut world.hosts {
            while host.core(|it| it.next_completion()).is_some() {}
        }
    });
}

#[test]
fn a_failure_is_made_known_though_its_messages_are_kept_until_taken() {
    check_some_seeds("a_failure_is_made_known", 8, |seed| {
        let mut world = pair(&mut Rng::with_seed(seed), modest());
        let (lens, peer) = ([8, 100_000, 5000, 8], world.hosts[0].peer(1));
        for (key, len) in lens.into_iter().enumerate() {
            world.hosts[0].sender(|it| it.send(peer, 0, payload(key, len))).expect("room");
        }
        let mut untaken_then = None;
        let mut refuse = |_, host: &mut Host| {
            host.poll(|_, message| message.put_back());
            if let Some(Event::Down { untaken, .. }) = host.core(|it| it.next_event()) {
                untaken_then = Some(untaken);
            }
        };
        run(&mut world, 50 * MILLISECOND, &mut refuse);
        world.restart(0);
        run(&mut world, 2 * SECOND, &mut refuse);
        assert_eq!(untaken_then, Some(4));
        let mut taken = 0;
        run(&mut world, MILLISECOND, |_, host| {
            host.poll(|_, message| {
                assert!(message.data() == payload(taken, lens[taken]));
                taken += 1;
            });
            assert_eq!(host.core(|it| it.next_event()), None);
        });
        assert!(taken == 4 && !world.are_joined(0, 1));
    });
}
