//! Datagrams that are lost, reordered, duplicated, cut short, garbled or from another job.

use std::sync::mpsc;
use std::time::Duration;

use crate::relay::Relay;
use crate::support::PATIENCE;
use crate::talker::Talker;

fn ends(relay: &Relay, encryption: bool) -> [Talker; 2] {
    [0, 1].map(|end| Talker::start(&relay.settings(end).encryption(encryption)))
}

#[test]
fn every_kind_of_damage_is_counted_and_each_message_arrives_once_and_in_order() {
    damage_is_counted(true, "dropped_forged");
    damage_is_counted(false, "dropped_checksum");
}

fn damage_is_counted(encryption: bool, as_what: &str) {
    let (relay, other_job) = (Relay::new(), Relay::new());
    let (recorder, recorded) = mpsc::channel();
    other_job.set_rule(move |datagram| {
        recorder.send(datagram.clone()).unwrap();
        vec![datagram]
    });
    let [mut one, mut other] = ends(&other_job, encryption);
    one.converse(&mut other, 30);
    let foreign: Vec<_> = recorded.try_iter().collect();

    let (mut dice, mut late) = (fastrand::Rng::with_seed(12), Vec::new());
    relay.set_rule(move |mut datagram| {
        let place = dice.usize(..datagram.bytes.len());
        match dice.u8(..40) {
            0 => return vec![datagram.clone(), datagram],
            1 => datagram.bytes.truncate(place),
            2 => datagram.bytes[place] ^= 1 << dice.u8(..8),
            3 => dice.fill(&mut datagram.bytes[place..]),
            4 => datagram.bytes.extend([0; 4]),
            5 => return vec![foreign[dice.usize(..foreign.len())].clone(), datagram],
            6 | 7 => {
                late.push(datagram);
                return vec![];
            }
            8 | 9 if !late.is_empty() => {
                return vec![datagram, late.swap_remove(dice.usize(..late.len()))];
            }
            _ => {}
        }
        vec![datagram]
    });
    let [mut near, mut far] = ends(&relay, encryption);
    near.converse(&mut far, 100);
    for reason in ["dropped_duplicate", "dropped_malformed", as_what, "dropped_token"] {
        assert!(near.count(reason) > 0 && far.count(reason) > 0, "{reason}");
    }
}

#[test]
fn a_lost_message_is_repaired_and_acknowledged_while_neither_owner_polls() {
    let relay = Relay::new();
    // In the clear, so that the relay can pick the message out.
    let [mut near, mut far] = ends(&relay, false);
    let (to_far, _) = near.converse(&mut far, 1);
    let (witness, passed) = mpsc::channel();
    let mut losses = 0;
    relay.drop_if(move |datagram| {
        let is_the_order = datagram.bytes.windows(7).any(|bytes| bytes == b"buy 100");
        losses += usize::from(is_the_order);
        if is_the_order && losses > 3 {
            witness.send(()).unwrap();
        }
        is_the_order && losses <= 3
    });
    near.send(to_far, 1, b"buy 100").unwrap();
    passed.recv_timeout(PATIENCE).unwrap();
    std::thread::sleep(Duration::from_millis(200));

    // With the network gone, the message can only come from the far end's own hands.
    relay.drop_if(|datagram| datagram.is_data);
    assert!(near.count("packets_resent") >= 3 && far.count("rescues") > 0);
    let (handler, handled) = mpsc::channel();
    far.on_message(1, move |_, it| handler.send((it.data().to_vec(), it.was_resent())).unwrap());
    far.until(|_| handled.try_recv().is_ok_and(|order| order == (b"buy 100".to_vec(), true)));
}
