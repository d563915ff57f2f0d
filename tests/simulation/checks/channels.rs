//! A channel that is stuck holds up only itself.

use fastrand::Rng;
use spinwire_dataplane::base::MILLISECOND;
use spinwire_dataplane::protocol::{Event, Selector};

use super::endings::{pair, run};
use super::seeds::check_some_seeds;
use super::traffic::{SECOND, modest};
use crate::network::Weather;
use crate::world::{Terms, World};
use crate::{payload, pick};

#[test]
fn requests_on_one_channel_with_replies_on_another_never_deadlock() {
    check_some_seeds("requests_on_one_channel", 60, |seed| {
        let (rng, mut setup) = (&mut Rng::with_seed(seed), modest());
        setup.limits.copy_bytes = pick(rng, &[64 << 10, 1 << 20, 16 << 20]);
        let [request, reply] = [(); 2].map(|()| pick(rng, &[8, 3000, 32_000, 40_000, 300_000]));
        let (count, lends) = (((6 << 20) / request.max(reply)).min(3000), rng.bool());
        let (mut world, mut counts) = (pair(rng, setup), [[0; 3]; 2]);
        let has_finished = run(&mut world, 20 * SECOND, |index, host| {
            let ([sent, served, answered], peer) = (&mut counts[index], host.peer(1 - index));
            while *sent < count
                && host.sender(|it| it.send(peer, 0, payload(*sent, request))).is_ok()
            {
                *sent += 1;
            }
            host.poll(|sender, message| {
                if message.channel() == 1 {
                    assert!(message.data() == payload(*answered, reply));
                    return *answered += 1;
                }
                assert!(message.data() == payload(*served, request));
                let is_sent = match lends {
                    true => sender.post_active(peer, 1, payload(*served, reply).to_vec()).is_ok(),
                    false => sender.send(peer, 1, payload(*served, reply)).is_ok(),
                };
                if is_sent { *served += 1 } else { message.put_back() }
            });
            assert!(!matches!(host.core(|it| it.next_event()), Some(Event::Deadlock { .. })));
            host.has_stopped = counts == [[count; 3]; 2];
        });
        assert!(has_finished, "{counts:?} of {count}");
    });
}

#[test]
fn a_channel_that_is_not_taken_is_paused_and_lets_all_else_pass() {
    check_some_seeds("a_channel_that_is_not_taken", 20, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut world, len) = (pair(rng, modest()), pick(rng, &[8, 5000, 100_000]));
        let (mut sent, mut taken) = ([0; 2], [0; 2]);
        let mut flow = |world: &mut World, channels: [bool; 2], takes: [bool; 2]| {
            run(world, 40 * MILLISECOND, |index, host| {
                host.poll(|_, message| match usize::from(message.channel()) {
                    channel if takes[channel] => {
                        assert!(message.data() == payload(taken[channel], len));
                        taken[channel] += 1;
                    }
                    _ => message.put_back(),
                });
                for (channel, most) in [(0, usize::MAX), (1, 20)] {
                    while index == 0
                        && channels[channel]
                        && sent[channel] < most
                        && let (peer, data) = (host.peer(1), payload(sent[channel], len))
                        && host.sender(|it| it.send(peer, channel as u8, data)).is_ok()
                    {
                        sent[channel] += 1;
                    }
                }
            });
            (sent, taken)
        };
        flow(&mut world, [true, false], [false, true]);
        let (_, taken) = flow(&mut world, [true, true], [false, true]);
        assert_eq!(taken, [0, 20]);
        let peer = world.hosts[0].peer(1);
        world.hosts[0].sender(|it| it.send_tagged(peer, 7, b"passes")).expect("room");
        flow(&mut world, [false; 2], [false; 2]);
        assert!(world.hosts[1].core(|it| it.probe(Selector::new(7))).is_some());
        assert!(world.hosts[1].core(|it| it.cx.deferred_bytes) < 4 << 20);
        assert_eq!(world.hosts[0].core(|it| it.status(peer).progress.handled), 0);

        flow(&mut world, [false; 2], [true; 2]);
        let (sent, taken) = flow(&mut world, [false; 2], [true; 2]);
        assert_eq!(sent, taken);
        assert!(world.hosts[0].sender(|it| it.send(peer, 0, b"resumed")).is_ok());
    });
}

/// Each host passes every message on to the next, on the same channel, once all have sent what they could.
/// The last may instead take nothing. Returns the hosts that were told of a cycle.
fn relay(hosts: usize, is_closed: bool) -> Vec<usize> {
    let mut setup = modest();
    setup.limits.copy_bytes = 256 << 10;
    let mut world = World::new(1, &vec![setup; hosts], Weather::FAIR);
    (0..hosts - usize::from(hosts == 2))
        .for_each(|it| world.connect([it, (it + 1) % hosts], Terms::default()));
    let mut told = Vec::new();
    run(&mut world, SECOND, |index, host| {
        let (next, data) = (host.peer((index + 1) % hosts), payload(0, 100_000));
        while host.sender(|it| it.send(next, 3, data)).is_ok() {}
        let is_deaf = host.now < 50 * MILLISECOND || !is_closed && index == hosts - 1;
        host.poll(|sender, message| {
            if is_deaf || sender.send(next, 3, message.data()).is_err() {
                message.put_back();
            }
        });
        if let Some(Event::Deadlock { peer, channel, .. }) = host.core(|it| it.next_event()) {
            assert_eq!((peer.index(), channel), ((index + hosts - 1) % hosts, 3));
            told.push(index);
        }
    });
    told.sort_unstable();
    told
}

#[test]
fn a_cycle_of_handlers_is_named_once_to_each_and_a_chain_is_not() {
    assert_eq!(relay(2, true), [0, 1]);
    assert_eq!(relay(3, true), [0, 1, 2]);
    assert_eq!(relay(3, false), [0; 0]);
}
