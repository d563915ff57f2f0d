//! The key exchange, rotation, credentials, and messages without proof.

use super::*;
use crate::protocol::message::{Body, Header, Refusal, Sealed, encode, encode_refusal};

const NEW_KEY: &str = "the-key-that-the-fleet-is-moving-to";

impl Simulation {
    fn set_keys(&mut self, index: usize, lines: &[&str]) {
        self.act(index, |engine| engine.set_keys(keyring(lines)));
    }

    /// Answers a datagram as anyone could who has seen it.
    fn forge_refusal(&mut self, seen: &Datagram, refusal: Refusal, sender: Option<NodeId>) {
        let header = Sealed::parse(&seen.bytes).unwrap().header;
        let (sender, from_initiator) = (sender.unwrap_or(header.receiver), !header.from_initiator);
        let header = Header { sender, receiver: header.sender, from_initiator, ..header };
        self.inject(Datagram {
            from: seen.to,
            to: seen.from,
            bytes: encode_refusal(&header, refusal),
        });
    }
}

fn credential(key: &str, name: &str) -> String {
    keyring(&[key]).dial_credentials(name).unwrap().remove(0)
}

#[test]
fn each_connection_has_a_key_of_its_own_unless_neither_end_wants_one() {
    let mut keys = Vec::new();
    for wishes in [[true, true], [true, true], [true, false], [false, true], [false, false]] {
        // The same seed, so that only the exchange can make the keys differ.
        let mut sim = Simulation::new(1, 2, SECOND);
        sim.machines.iter_mut().zip(wishes).for_each(|(it, wish)| it.encryption = wish);
        sim.contact(0, 1);
        sim.run(SECOND / 10);
        let (key, (ours, theirs)) = (sim.only(0).key, sim.only(0).ids.unwrap());
        assert!(key == sim.only(1).key && key.is_some() == wishes.contains(&true));
        assert!(!keys.contains(&key) && ours >> 63 == 1 && theirs >> 63 == 0);
        assert!(!sim.tape.iter().any(|it| it.bytes.windows(7).any(|text| text == b"machine")));
        keys.push(key);
    }
}

#[test]
fn a_connection_outlives_its_key_if_both_ends_have_moved_on() {
    for_each_seed(30, |seed| {
        let mut sim = Simulation::new(seed, 2, SECOND);
        sim.weather = Weather { loss: 0.1, duplication: 0.1, jitter: MILLISECOND, ..sim.weather };
        let name = sim.random.bool().then_some("desk");
        let lines = |index, keys: &[&str]| match name.filter(|_| index == 0) {
            Some(name) => {
                keys.iter().map(|key| credential(key, name)).collect::<Vec<_>>().join("\n")
            }
            None => keys.join("\n"),
        };
        sim.set_keys(0, &[&lines(0, &[SHARED_KEY])]);
        sim.dial(0, 1);
        for keys in [&[NEW_KEY, SHARED_KEY][..], &[NEW_KEY]] {
            sim.run(SECOND);
            let first = sim.random.usize(..2);
            for index in [first, 1 - first] {
                sim.set_keys(index, &[&lines(index, keys)]);
                let pause = sim.random.u64(..2 * SECOND);
                sim.run(pause);
            }
        }
        sim.run(5 * SECOND);
        assert!(sim.only(0).is_up() && sim.only(1).is_up());
    });
}

#[test]
fn dropping_a_key_ends_the_connections_that_have_no_other() {
    let mut sim = Simulation::new(1, 4, SECOND);
    sim.set_keys(0, &[NEW_KEY, SHARED_KEY]);
    sim.set_keys(2, &[&credential(SHARED_KEY, "desk")]);
    sim.set_keys(3, &[&credential(NEW_KEY, "desk")]);
    (1..4).for_each(|from| _ = sim.dial(from, 0));
    sim.run(SECOND);
    let dropped_at = sim.now;
    sim.set_keys(0, &[NEW_KEY]);
    let ends = sim.machines[0].handles.values().filter_map(|it| it.end.as_ref());
    let ends: Vec<_> = ends.map(|(at, failure, _)| (*at, failure.cause())).collect();
    assert_eq!(ends, [(dropped_at, Cause::Refused); 2]);
    sim.run(5 * SECOND);
    for caller in [1, 2] {
        sim.ended(caller, Cause::Refused, "no longer accepts the key from the test's file");
    }
    assert!(sim.only(3).is_up());
}

#[test]
fn a_pong_may_be_longer_than_a_new_ping_but_not_than_a_replayed_one() {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.set_keys(1, &[NEW_KEY, SHARED_KEY]);
    sim.dial(0, 1);
    sim.run(SECOND);
    let last =
        |kind, to| sim.tape.iter().rfind(|it| it.bytes[33] == kind && it.to == endpoint(0, to));
    let (ping, pong) = (last(6, 1).unwrap().clone(), last(7, 0).unwrap());
    assert!(pong.bytes.len() > ping.bytes.len());
    sim.run(MILLISECOND);
    let engine = &mut sim.machines[1].engine;
    engine.receive(Some(ping.from), &ping.bytes, Enclosure::default());
    assert!(engine.cx.host.sent.is_empty());
}

#[test]
fn a_caller_tries_each_of_its_keys_and_then_says_where_they_came_from() {
    let mut sim = Simulation::new(1, 3, SECOND);
    let others: Vec<_> = (0..7).map(|number| format!("{number:032}")).collect();
    sim.set_keys(1, &[&others.join("\n"), SHARED_KEY]);
    sim.set_keys(2, &[&others.join("\n"), NEW_KEY]);
    (1..3).for_each(|from| _ = sim.dial(from, 0));
    sim.run(SECOND / 10);
    assert!(sim.only(0).is_up() && sim.only(1).is_up());
    sim.ended(2, Cause::Refused, "refused this end's key, from the test's file");
}

#[test]
fn a_credential_proves_its_name_and_no_other() {
    let mut sim = Simulation::new(1, 3, SECOND);
    let line = credential(SHARED_KEY, "desk 7");
    sim.set_keys(1, &[&line]);
    // Its holder can work out the check for another name.
    let check = keyring(&[&line]).dials("desk 7")[0].short_tag::<4>(b"spinwire-dial::desk 8");
    sim.set_keys(2, &[&format!("{}{}:desk 8", &line[..14 + 64], hex::encode(check))]);
    (1..3).for_each(|from| _ = sim.dial(from, 0));
    sim.run(SECOND / 10);
    assert_eq!(sim.only(0).vitals.proven_name.as_deref(), Some("desk 7"));
    assert_eq!(sim.only(1).vitals.proven_name, None);
    sim.ended(2, Cause::Refused, "refused this end's key");

    // Nor is its holder believed as a listener.
    let peer = sim.dial(0, 1);
    sim.run(SECOND / 10);
    assert!(sim.handle(0, peer).ids.is_none() && sim.handle(0, peer).end.is_some());
}

#[test]
fn whoever_has_an_address_proves_no_name_with_it() {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.contact(0, 1);
    let (hello, secret) = (sim.tape[0].clone(), Secret::new(&sim.machines[1].address.secret()));
    let sealed = Sealed::parse(&hello.bytes).unwrap();
    let body: Body = sealed.open(&secret).unwrap().unwrap();
    let engine = &mut sim.machines[1].engine;
    let named = encode(&sealed.header, "desk", &body, &secret);
    engine.receive(Some(hello.from), &named, Enclosure::default());
    assert!(Sealed::parse(&engine.cx.host.sent[0].1).unwrap().is_refusal());
}

#[test]
fn a_ping_that_is_carried_to_another_listener_ends_nothing() {
    let mut sim = Simulation::new(1, 3, SECOND);
    sim.dial(0, 1);
    sim.run(SECOND);
    let ping =
        sim.tape.iter().rfind(|it| it.to == endpoint(0, 1) && it.bytes[33] == 6).unwrap().clone();
    let engine = &mut sim.machines[2].engine;
    engine.receive(Some(ping.from), &ping.bytes, Enclosure::default());
    let (to, bytes) = engine.cx.host.sent.pop().unwrap();
    assert!(Sealed::parse(&bytes).unwrap().is_reset());
    sim.stop(1, SECOND / 2);
    sim.inject(Datagram { from: ping.to, to, bytes });
    sim.run(2 * SECOND);
    assert!(sim.only(0).is_up());
}

#[test]
fn a_restart_that_cannot_be_proven_is_named_at_the_timeout() {
    let mut sim = Simulation::new(1, 2, SECOND);
    let peer = sim.contact(0, 1);
    sim.act(0, |engine| engine.connect(0, peer));
    sim.run(SECOND);
    sim.restart(1);
    sim.run(SECOND);
    sim.ended(0, Cause::Restarted, "another process");
}

#[test]
fn forged_refusals_end_nothing_even_while_the_peer_is_stopped() {
    for is_dialled in [false, true] {
        let mut sim = Simulation::new(1, 2, SECOND);
        let peer = if is_dialled { sim.dial(0, 1) } else { sim.contact(0, 1) };
        sim.act(0, |engine| engine.connect(0, peer));
        sim.run(SECOND);
        sim.stop(1, SECOND / 2);
        for _ in 0..200 {
            for seen in std::mem::take(&mut sim.tape) {
                sim.forge_refusal(&seen, Refusal::NoConnection, None);
                sim.forge_refusal(&seen, Refusal::WrongNode, Some(NodeId(7)));
            }
            sim.run(SECOND / 100);
        }
        assert!(sim.only(0).is_up() && sim.only(1).is_up());
    }
}
