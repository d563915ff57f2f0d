//! Peers that are killed: one event, every operation ended once, and the others go on.

use std::collections::HashSet;

use spinwire::{
    Cause, DialOptions, Envelope, Event, Node, Operation, Outcome, Peer, Selector, SendError,
    Settings,
};

use crate::process::{Process, Stage, die};
use crate::support::{PATIENCE, accepted, until, with};
use crate::talker::{Talker, bytes, says};
use crate::{TIMEOUT, on_each_link};

const LARGE: usize = 16 << 20;

/// A survivor with a bystander, and a victim that plays `role`.
struct Scene {
    survivor: Talker,
    bystander: Talker,
    victim: Process,
    peer: Peer,
}

impl Scene {
    fn new(settings: &Settings, role: fn(Stage)) -> Self {
        let victim = Process::spawn(&settings.clone().name("victim"), role);
        let (mut survivor, mut bystander) = (Talker::start(settings), Talker::start(settings));
        survivor.converse(&mut bystander, 20);
        let peer = victim.line.meet(&mut survivor);
        survivor.set_peer_timeout(peer, TIMEOUT).unwrap();
        Self { survivor, bystander, victim, peer }
    }

    /// The victim is dead, and each of `operations` must fail once and return its buffer.
    #[track_caller]
    fn check_aftermath(&mut self, operations: &[Operation]) {
        self.survivor.converse(&mut self.bystander, 50);
        let failure = self.survivor.down(self.peer);
        assert_eq!(failure.cause(), Cause::Dead);
        says(&failure, &["victim", "is dead"]);
        for &operation in operations {
            let completion = self.survivor.end_of(operation);
            assert_eq!(completion.outcome, Outcome::Failed(failure.clone()));
            assert!(!completion.buffer.is_empty());
        }
        assert!(self.survivor.next_completion().is_none());
        assert_eq!(self.survivor.send(self.peer, 0, b""), Err(SendError::Failed(failure)));
        self.survivor.converse(&mut self.bystander, 200);
    }
}

#[test]
fn a_peer_killed_while_idle_fails_the_receives_that_name_it_and_no_others() {
    on_each_link(|settings| {
        let mut scene = Scene::new(&settings, |stage| {
            let _joined = stage.join();
            stage.line.hear();
        });
        let (survivor, peer) = (&mut scene.survivor, scene.peer);
        let open = survivor.post_receive(1, vec![0; 8]).unwrap();
        let operations = [
            survivor.post_receive(Selector::new(1).source(peer), vec![0; 8]).unwrap(),
            survivor.post_send(peer, Envelope::new(2).synchronous(), vec![0; 8]).unwrap(),
            survivor.post_send(peer, 3, vec![0; 1 << 20]).unwrap(),
            survivor.post_active(peer, 0, vec![0; 1 << 20]).unwrap(),
        ];
        scene.victim.kill();
        scene.check_aftermath(&operations);
        assert!(scene.survivor.cancel(open));
    });
}

#[test]
fn a_peer_killed_in_mid_stream_leaves_only_whole_messages_in_order() {
    on_each_link(|settings| {
        let mut scene = Scene::new(&settings, |stage| {
            let (mut talker, peer) = stage.join();
            talker.talk(peer, usize::MAX);
        });
        let peer = scene.peer;
        scene.survivor.until(|it| it.offer(peer, usize::MAX).is_some() && it.received(peer) > 500);
        scene.victim.kill();
        scene.check_aftermath(&[]);
    });
}

#[test]
fn a_peer_killed_in_mid_rendezvous_fails_the_transfers_in_both_directions() {
    on_each_link(|settings| {
        for direct_copy in ["true", "false"] {
            let settings = with(settings.clone(), &[("direct_copy", direct_copy)]);
            let mut scene = Scene::new(&settings, |stage| {
                let (mut talker, peer) = stage.join();
                for tag in 0..4 {
                    talker.post_receive(tag, vec![0; LARGE]).unwrap();
                    talker.post_send(peer, tag, bytes(0, LARGE).to_vec()).unwrap();
                }
                talker.until(|_| false);
            });
            let (survivor, peer) = (&mut scene.survivor, scene.peer);
            survivor.until(|it| it.probe(3).is_some());
            let (rooms, loads) =
                ([(); 4].map(|()| vec![0; LARGE]), [(); 4].map(|()| vec![1; LARGE]));
            let mut operations = HashSet::new();
            for (tag, (room, load)) in (0..).zip(rooms.into_iter().zip(loads)) {
                operations.insert(survivor.post_receive(tag, room).unwrap());
                operations.insert(survivor.post_send(peer, tag, load).unwrap());
            }
            (0..4).for_each(|_| survivor.turn());
            // Inside a call, so that no rescue finishes the transfers meanwhile.
            survivor
                .batch(|_| {
                    scene.victim.kill();
                    Ok(())
                })
                .unwrap();

            let mut failed = 0;
            for operation in operations {
                let completion = survivor.end_of(operation);
                assert_eq!(completion.buffer.len(), LARGE);
                match completion.outcome {
                    Outcome::Failed(_) => failed += 1,
                    Outcome::Received(_) => assert!(completion.data() == bytes(0, LARGE)),
                    outcome => assert_eq!(outcome, Outcome::Sent),
                }
            }
            assert!(failed > 0);
            scene.check_aftermath(&[]);
            assert_eq!(scene.survivor.notices(), [""; 0]);
            assert_eq!(scene.survivor.count("direct_copy_refused"), 0);
        }
    });
}

#[test]
fn a_gateway_can_tell_handled_orders_from_those_in_doubt() {
    const FLUSHED: u64 = 300;
    const FATAL: u64 = 777;
    on_each_link(|settings| {
        let mut scene = Scene::new(&settings, |stage| {
            let (mut exchange, _) = stage.join();
            let mut booked = 0u64;
            exchange.on_message(1, move |_, order| {
                assert_eq!(order.data(), (booked + 1).to_le_bytes());
                if booked + 1 == FATAL {
                    stage.line.say(booked.to_le_bytes());
                    die();
                }
                booked += 1;
            });
            exchange.until(|_| false);
        });
        let (gateway, exchange) = (&mut scene.survivor, scene.peer);
        for order in 1..=FLUSHED {
            gateway.until(|it| accepted(it.send(exchange, 1, &order.to_le_bytes())));
        }
        gateway.flush(exchange, PATIENCE).unwrap();
        let mut last = FLUSHED;
        until(|| {
            gateway.poll();
            match gateway.send(exchange, 1, &(last + 1).to_le_bytes()) {
                Ok(number) => assert_eq!(number, last + 1),
                Err(error) => return error != SendError::Busy,
            }
            last += 1;
            false
        });
        gateway.down(exchange);
        let Some(&Event::Down { handled, sent, .. }) = gateway.events.last() else { panic!() };
        let booked = u64::from_le_bytes(scene.victim.line.hear().try_into().unwrap());
        assert!((FLUSHED..=booked).contains(&handled), "{handled} of {booked}");
        assert_eq!(sent, last);
        says(gateway.flush(exchange, PATIENCE).unwrap_err(), &["victim", "is dead"]);
    });
}

#[test]
fn a_dial_moves_to_the_standby_when_its_primary_is_killed() {
    on_each_link(|settings| {
        let [mut primary, standby] = [(); 2].map(|()| {
            Process::spawn(&settings, |stage| {
                let node = Node::listen(stage.settings, "127.0.0.1:0").unwrap();
                let mut worker = node.worker().unwrap();
                stage.line.say(node.local_addr().to_string());
                stage.line.say(worker.receive(1, vec![0; 8], PATIENCE).unwrap().data());
                stage.line.expect("end");
            })
        });
        let addresses = [&primary, &standby].map(|it| String::from_utf8(it.line.hear()).unwrap());
        let mut caller = Talker::start(&settings);
        let options = DialOptions::new(addresses).attempt_timeout(2 * TIMEOUT);
        caller.start_dial(options.redial(true)).unwrap();
        let order = |caller: &mut Talker, gateway: &Process| {
            let event = caller.wait_event(PATIENCE).unwrap();
            let Event::Up { peer, .. } = event else { panic!("{event:?}") };
            caller.send_tagged(peer, 1, b"order").unwrap();
            gateway.line.expect("order");
            peer
        };
        let peer = order(&mut caller, &primary);
        primary.kill();
        caller.set_peer_timeout(peer, TIMEOUT).unwrap();
        let event = caller.wait_event(PATIENCE).unwrap();
        assert!(matches!(event, Event::Down { peer: it, .. } if it == peer), "{event:?}");
        order(&mut caller, &standby);
    });
}
