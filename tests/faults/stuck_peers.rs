//! A peer or a channel that is stuck holds up only itself.

use spinwire::{Event, Peer, SendError, Worker};

use crate::on_each_link;
use crate::support::{Pair, accepted, until, with, worker};
use crate::talker::{Talker, bytes};

#[test]
fn two_workers_that_ask_each_other_for_large_replies_both_get_them() {
    on_each_link(|settings| {
        for (request, reply, count) in
            [(8, 40_000, 300), (8, 1 << 20, 40), (1 << 20, 1 << 20, 40), (9000, 32_000, 2000)]
        {
            let Pair { near, far, to_far, to_near } = Pair::new(settings.clone());
            let mut ends = [(near, to_far, 0, 0), (far, to_near, 0, 0)];
            until(|| {
                for (worker, peer, sent, answered) in &mut ends {
                    while *sent < count && accepted(worker.send(*peer, 0, bytes(0, request))) {
                        *sent += 1;
                    }
                    worker.poll_with(|sender, message| match message.channel() {
                        0 if accepted(sender.send(*peer, 1, bytes(0, reply))) => {}
                        0 => message.put_back(),
                        _ => *answered += usize::from(message.data() == bytes(0, reply)),
                    });
                }
                ends.iter().all(|end| end.3 == count)
            });
        }
    });
}

#[test]
fn handlers_that_wait_for_each_other_are_told() {
    on_each_link(|settings| {
        let mut pair = Pair::new(settings);
        // Past the half of `copy_bytes` that lands, and the half that waits at the sender.
        let mut sent = [0; 2];
        pair.until(|Pair { near, far, to_far, to_near }| {
            sent[0] += usize::from(accepted(near.send(*to_far, 5, bytes(0, 1 << 20))));
            sent[1] += usize::from(accepted(far.send(*to_near, 5, bytes(0, 1 << 20))));
            sent == [32; 2]
        });
        for worker in [&mut pair.near, &mut pair.far] {
            worker.on_message(5, |sender, message| {
                if sender.send(message.peer(), 5, message.data()) == Err(SendError::Busy) {
                    message.put_back();
                }
            });
        }
        let mut told = None;
        pair.until(|Pair { near, .. }| {
            if let Some(Event::Deadlock { peer, channel, .. }) = near.next_event() {
                told = Some((peer, channel));
            }
            told.is_some()
        });
        assert_eq!(told, Some((pair.to_far, 5)));
    });
}

fn send(worker: &mut Worker, peer: Peer, is_tagged: bool, len: usize) -> bool {
    accepted(match is_tagged {
        true => worker.send_tagged(peer, 1, bytes(0, len)),
        false => worker.send(peer, 1, bytes(0, len)),
    })
}

#[test]
fn peers_that_take_nothing_leave_room_for_one_that_does() {
    on_each_link(|settings| {
        for (is_tagged, len) in [(false, 1 << 20), (true, 1 << 20), (true, 20 << 20)] {
            let (mut server, mut healthy) = (worker(settings.clone()), worker(settings.clone()));
            let small = with(settings.clone(), &[("copy_bytes", "64KiB")]);
            let sleepers = [(); 8].map(|()| worker(small.clone()));
            let peers = sleepers.each_ref().map(|it| server.connect(&it.address()).unwrap());
            for peer in peers {
                until(|| server.poll() == 0 && send(&mut server, peer, is_tagged, len));
                while send(&mut server, peer, is_tagged, len) {}
            }
            let (peer, mut sent, mut received) =
                (server.connect(&healthy.address()).unwrap(), 0, 0);
            until(|| {
                sent += usize::from(sent < 5 && send(&mut server, peer, is_tagged, len));
                server.poll();
                healthy.poll_with(|_, _| received += 1);
                if let Some(claim) = healthy.claim(1) {
                    healthy.post_claimed(claim, vec![0; len]).unwrap();
                }
                received += usize::from(healthy.next_completion().is_some());
                received == 5
            });
            peers.into_iter().for_each(|peer| server.abort(peer));
        }
    });
}

#[test]
fn a_flood_of_unexpected_messages_leaves_room_for_another_senders() {
    on_each_link(|settings| {
        let mut receiver =
            Talker::start(&with(settings.clone(), &[("unexpected_messages", "1024")]));
        let [mut flooder, mut other] = [(); 2].map(|()| worker(settings.clone()));
        let [flooded, peer] =
            [&mut flooder, &mut other].map(|it| it.connect(&receiver.address()).unwrap());
        receiver.until(|it| {
            while send(&mut flooder, flooded, true, 8) {}
            flooder.poll();
            it.events.iter().any(|event| matches!(event, Event::UnexpectedFull { .. }))
        });
        other.send_tagged(peer, 2, b"unexpected too").unwrap();
        receiver.until(|it| it.probe(2).is_some());
        flooder.abort(flooded);
    });
}
