//! Claiming a slot, writing, and then committing or aborting.

use std::time::Duration;

use spinwire::{Peer, SendError, Worker};

use crate::support::{PATIENCE, Pair, accepted, pattern, settings, until, with, worker};

const LINKS: [&str; 2] = ["shm", "udp"];

fn message(number: u64) -> Vec<u8> {
    pattern(number as usize, [0, 1, 8, 40, 56, 57, 1500, 5000][number as usize % 8])
}

/// Aborts one slot and shortens the next, both full of what would pass for headers.
fn offer(worker: &mut Worker, peer: Peer, number: u64) -> Result<(), SendError> {
    let data = message(number);
    worker.claim_slot(peer, 0, data.len() + 700)?.fill(0x11);
    let mut slot = worker.claim_slot(peer, 0, data.len() + number as usize % 3 * 100)?;
    slot.fill(0x11);
    slot[..data.len()].copy_from_slice(&data);
    slot.truncate(data.len());
    assert_eq!(slot.commit(), number);
    Ok(())
}

fn take(worker: &mut Worker, taken: &mut u64) {
    worker.poll_with(|_, arrived| {
        *taken += 1;
        assert!(arrived.data() == message(*taken), "message {taken}");
    });
}

#[test]
fn what_is_committed_arrives_in_order_with_other_sends_and_nothing_else_does() {
    for link in LINKS {
        let settings = with(settings(link), &[("mtu", "1472")]);
        let (mut near, mut far) = (worker(settings.clone()), worker(settings));
        // The first are claimed before there is a connection.
        let (to_far, mut sent, mut taken) = (near.peer(&far.address()).unwrap(), 0, 0);
        until(|| {
            for _ in 0..sent % 3 + 1 {
                sent += u64::from(match sent % 5 {
                    4 => accepted(near.send(to_far, 0, &message(sent + 1))),
                    _ => accepted(offer(&mut near, to_far, sent + 1)),
                });
                take(&mut far, &mut taken);
            }
            near.poll();
            taken > 2000
        });
    }
}

#[test]
fn back_pressure_refuses_the_claim_and_never_the_commit() {
    for link in LINKS {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings(link));
        let refused = (1..100_000).find(|&number| !accepted(offer(&mut near, to_far, number)));
        let (sent, mut taken) = (refused.unwrap() - 1, 0);
        until(|| (near.poll(), take(&mut far, &mut taken), taken == sent).2);
        until(|| (near.poll(), far.poll(), accepted(offer(&mut near, to_far, sent + 1))).2);
        until(|| (near.poll(), take(&mut far, &mut taken), taken > sent).2);
    }
}

#[test]
fn a_slot_that_is_held_for_long_is_unseen_until_its_commit() {
    for link in LINKS {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings(link));
        let (mut slot, mut taken) = (near.claim_slot(to_far, 0, 1).unwrap(), 0);
        slot.copy_from_slice(&message(1));
        // Time for a rescue.
        std::thread::sleep(Duration::from_millis(50));
        take(&mut far, &mut taken);
        assert_eq!((taken, slot.commit()), (0, 1));
        until(|| (take(&mut far, &mut taken), taken == 1).1);
    }
}

#[test]
fn a_handler_replies_through_slots_even_when_the_way_back_is_full() {
    for link in LINKS {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings(link));
        far.on_message(1, |sender, request| {
            for number in 1..=1000 {
                sender.claim_slot(request.peer(), 0, 99).unwrap().abort();
                let mut slot = sender.claim_slot(request.peer(), 0, message(number).len()).unwrap();
                slot.copy_from_slice(&message(number));
                assert_eq!(slot.commit(), number);
            }
        });
        near.send(to_far, 1, b"").unwrap();
        let mut taken = 0;
        until(|| (far.poll(), take(&mut near, &mut taken), taken == 1000).2);
    }
}

#[test]
fn a_claim_that_cannot_be_met_says_why() {
    let Pair { mut near, far, to_far, .. } =
        Pair::new(with(settings("shm"), &[("eager_limit", "1KiB")]));
    near.claim_slot(to_far, 0, 1024).unwrap().abort();
    for len in [1025, usize::MAX] {
        let refusal = near.claim_slot(to_far, 0, len).unwrap_err();
        assert!(refusal.to_string().contains("eager_limit"), "{refusal}");
    }
    drop(far);
    while !matches!(near.wait_event(PATIENCE).unwrap(), spinwire::Event::Down { .. }) {}
    assert!(matches!(near.claim_slot(to_far, 0, 8), Err(SendError::Failed(_))));
}
