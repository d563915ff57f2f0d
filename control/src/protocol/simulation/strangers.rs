//! Replays, forgeries and junk.

use super::*;
use crate::limits::{LONGEST_NAME, MOST_RAILS};
use crate::protocol::message::{self, *};

/// A whole connection's life, from hello to goodbye.
fn recorded(seed: u64) -> Simulation {
    let mut sim = Simulation::new(seed, 2, SECOND);
    sim.machines[1].has_broken_verbs = true;
    let peer = sim.dial(0, 1);
    sim.run(SECOND / 4);
    sim.release(0, peer, Cause::Closed, 0);
    sim.run(SECOND);
    sim
}

#[test]
fn a_replayed_handshake_makes_no_connection() {
    let mut sim = recorded(1);
    sim.machines[1].has_broken_verbs = false;
    for datagram in sim.tape.clone() {
        sim.inject(datagram);
        sim.run(MILLISECOND);
    }
    sim.ended(1, Cause::Closed, "closed");
    assert!(sim.machines.iter().all(|machine| machine.engine.is_quiet()));
}

#[test]
fn a_late_hello_earns_no_cookie_for_a_connection_that_is_ending() {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.contact(0, 1);
    sim.run(MILLISECOND);
    let (hello, peer) = (sim.tape[0].clone(), *sim.machines[1].handles.keys().next().unwrap());
    sim.release(1, peer, Cause::Aborted, 0);
    let engine = &mut sim.machines[1].engine;
    engine.receive(Some(hello.from), &hello.bytes, Enclosure::default());
    assert!(engine.cx.host.sent.is_empty());
}

#[test]
fn replayed_heartbeats_do_not_keep_the_dead_alive() {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.dial(0, 1);
    sim.run(SECOND);
    sim.stop(1, 100 * SECOND);
    let tape = sim.tape.clone();
    for _ in 0..10 {
        tape.iter().for_each(|datagram| sim.inject(datagram.clone()));
        sim.run(SECOND / 10);
    }
    sim.ended(0, Cause::Dead, "nothing came");
}

#[test]
fn an_initiator_that_dies_before_the_welcome_leaves_no_ghost() {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.contact(0, 1);
    while sim.machines[1].handles.is_empty() {
        sim.run(1000);
    }
    sim.stop(0, 100 * SECOND);
    sim.run(SECOND);
    sim.ended(1, Cause::Dead, "machine0");
}

#[test]
fn damaged_messages_never_panic_connect_or_draw_a_larger_answer() {
    for_each_seed(20, |seed| {
        let mut sim = recorded(seed);
        let (tape, random) = (&sim.tape, &mut sim.random);
        let engine = &mut sim.machines[1].engine;
        for _ in 0..1000 {
            let Datagram { from, mut bytes, .. } = random.choice(tape).unwrap().clone();
            for _ in 0..random.u8(..4) {
                let place = random.usize(..bytes.len().min(160));
                bytes[place] = if random.bool() { random.u8(..9) } else { random.u8(..) };
            }
            if random.bool() {
                bytes.truncate(random.usize(..bytes.len()));
            }
            message::fuzz(&bytes);
            engine.receive(Some(from), &bytes, Enclosure::default());
            let answers = engine.cx.host.sent.drain(..).map(|(_, answer)| answer.len());
            assert!(answers.sum::<usize>() <= bytes.len());
        }
        assert!(engine.is_quiet() && engine.responder.is_empty());
    });
}

#[test]
fn strangers_of_every_version_cause_two_notices() {
    let mut sim = recorded(1);
    let mut hello = sim.tape[0].bytes.clone();
    let engine = &mut sim.machines[1].engine;
    for version in 0..=u8::MAX {
        hello[4..6].fill(version);
        engine.receive(Some(endpoint(0, version.into())), &hello, Enclosure::default());
    }
    assert_eq!(engine.cx.host.notices.len(), 2);
}

#[test]
fn a_message_cannot_be_carried_from_one_socket_to_the_other() {
    let mut sim = recorded(1);
    let hello = sim.tape[0].clone();
    let engine = &mut sim.machines[1].engine;
    engine.receive(None, &hello.bytes, Enclosure::default());
    assert_eq!(engine.cx.counters.get(spinwire_dataplane::base::Counter::ControlMalformed), 1);
}

#[test]
fn the_largest_answers_fit_within_a_padded_request() {
    let sim = recorded(1);
    let header = Sealed::parse(&sim.tape[0].bytes).unwrap().header;
    let offer = |len| Endpoint { link: LinkCode::UDP, address: vec![0; len] };
    let mut offers = vec![offer(LONGEST_ENDPOINT); MOST_RAILS];
    offers.extend(vec![offer(18); MOST_RAILS + 1]);
    let cookie = Cookie { issued: 0, tag: [0; 16] };
    for body in [
        Body::Challenge(Challenge { worker: 0, cookie, offers }),
        Body::Decline(Decline { code: DeclineCode::Link, reason: "x".repeat(LONGEST_REASON) }),
    ] {
        assert!(
            encode(&header, &"n".repeat(LONGEST_NAME), &body, &Secret::new(b"any")).len()
                <= PADDED_LEN
        );
    }
}

/// The layout that the manual gives, which other implementations depend on.
#[test]
fn the_wire_format_is_as_documented() {
    let header = Header {
        lowest_version: 1,
        highest_version: 1,
        from_initiator: true,
        by_key: false,
        local: false,
        connection: 0x11,
        sender: NodeId(0x22),
        receiver: NodeId(0x33),
    };
    let goodbye = Body::Goodbye(Goodbye { reason: CloseReason::Aborted, handled: Some(5) });
    let bytes = encode(&header, "ab", &goodbye, &Secret::new(b"0123456789abcdef"));
    let expected = [
        "53505743 01 01 01 00 00 1100000000000000 2200000000000000 3300000000000000",
        "08 02 6162 15a18d3f82332728bc75fb4b2c7e2bc9",
        "cc3fc195d0ab41c81014",
        "61107484520752eb1238ee4200d6c363",
    ];
    assert_eq!(hex::encode(bytes), expected.concat().replace(' ', ""));
}
