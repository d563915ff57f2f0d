//! Recordings, forgeries and scribbles. Nothing may panic, and nobody without the key may be heard.

use std::cell::RefCell;
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND, SharedRegion};
use spinwire_dataplane::multicast::{Policy, Start};
use spinwire_dataplane::wire::group::{Beacon, Entry, FAR, HEADER, Header, Kind, seal};

use super::{JOINED, all_get, lose};
use crate::group::{Arena, Part, Style, TIMEOUT, Told, beacon_offset};
use crate::network::Path;
use crate::pick;

type Tape = Rc<RefCell<Vec<(Path, Vec<u8>)>>>;

/// A publisher and a subscriber, with all that has passed between them, repairs included.
fn recorded(seed: u64, style: Style) -> (Arena, Vec<(Path, Vec<u8>)>) {
    let (mut arena, tape) = (Arena::new(seed, style), Tape::default());
    let recorder = tape.clone();
    arena.network.filter = Some(Box::new(move |path, datagram| {
        recorder.borrow_mut().push((path, datagram.to_vec()));
        Header::parse(datagram).is_some_and(|(it, _)| it.kind != Kind::DATA || it.position != 0)
    }));
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    arena.publish(0, 10, 200);
    all_get(&mut arena, 1, 10);
    lose(&mut arena, |_, _, _| false);
    (arena, tape.take())
}

fn awkward(rng: &mut Rng) -> u64 {
    let (small, any) = (rng.u64(..1 << 17), rng.u64(..));
    pick(rng, &[0, 1, small, small & !7, FAR - 8, FAR - 1, FAR, u64::MAX, any, any >> 2 & !7])
}

fn mangle(rng: &mut Rng, datagram: &mut Vec<u8>) {
    let at = rng.usize(8..datagram.len());
    match rng.u8(..5) {
        0 => datagram.truncate(at),
        1 => datagram.extend(std::iter::repeat_with(|| rng.u8(..)).take(at.next_multiple_of(8))),
        2 => datagram[at] ^= 1 << rng.u8(..8),
        3 => datagram[9] = datagram[9] % 7 + 1,
        _ => {
            let word = (awkward(rng) ^ 8).to_le_bytes();
            datagram.iter_mut().skip(at.max(16) & !7).zip(word).for_each(|(to, from)| *to = from);
        }
    }
}

#[test]
fn a_listener_without_the_key_changes_nothing_by_replay_or_forgery() {
    let (mut arena, tape) = recorded(1, Style::default());
    let mut rng = Rng::with_seed(1);
    arena.speaker(0).spacing = 50 * MICROSECOND;
    arena.publish(0, 490, 200);
    for round in 0..2000 {
        let (path, mut datagram) = tape[rng.usize(..tape.len())].clone();
        if round % 4 != 0 {
            mangle(&mut rng, &mut datagram);
        }
        arena.network.inject(arena.now + round * 10 * MICROSECOND, path, datagram);
    }
    arena.finish(0);
    assert_eq!(arena.account(1, 0).told, [JOINED, Told::Ended]);
    assert_eq!((arena.account(1, 0).messages, arena.speaker(0).events.len()), (500, 1));
    assert_eq!(arena.count(0, Counter::GroupPacketsResent), 1);
    for counter in [Counter::GroupUnproven, Counter::GroupMalformed] {
        assert!(arena.count(0, counter) > 0 && arena.count(1, counter) > 0);
    }
}

#[test]
fn a_recording_keeps_neither_end_alive_and_fools_no_newcomer() {
    for dead in [0, 1] {
        let (mut arena, tape) = recorded(1, Style::default());
        arena.members[dead].part = Part::Gone;
        let newcomer = (dead == 0).then(|| arena.add_subscriber(Start::Oldest));
        for round in 0..3 * TIMEOUT / (50 * MILLISECOND) {
            for (path, datagram) in tape.iter().filter(|(path, _)| path.from == dead) {
                for to in newcomer.into_iter().chain([path.to]) {
                    let time = arena.now + round * 50 * MILLISECOND;
                    arena.network.inject(time, Path { to, ..*path }, datagram.clone());
                }
            }
        }
        arena.run_for(3 * TIMEOUT);
        match newcomer {
            Some(newcomer) => {
                assert_eq!(arena.account(1, 0).told, [JOINED, Told::Failed(Cause::Dead)]);
                assert!(arena.hearer(newcomer).accounts.is_empty());
            }
            None => {
                let speaker = arena.speaker(0);
                assert_eq!((speaker.publication.subscribers(), speaker.events.len()), (0, 2));
            }
        }
    }
}

#[test]
fn no_datagram_made_with_the_key_causes_a_panic() {
    let (mut heard, mut unproven) = (0, 0);
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let policy = pick(&mut rng, &[Policy::Wait, Policy::NeverWait]);
        let style =
            Style { policy, is_unicast: rng.bool(), feeds: rng.usize(1..=2), ..Style::default() };
        let (mut arena, tape) = recorded(seed, style);
        arena.hearer(1).is_trusting = false;
        arena.speaker(0).spacing = 100 * MICROSECOND;
        arena.publish(0, 30, 1000);
        for round in 0..150 {
            let (path, datagram) = &tape[rng.usize(..tape.len())];
            let (key, mut datagram) = arena.key_log.open(datagram).unwrap();
            // A later count or age, without which it would be dropped as a repeat.
            let age = beacon_offset(&datagram).unwrap_or(HEADER + 8);
            datagram[age..][..8].copy_from_slice(&(1000 * MILLISECOND + round).to_le_bytes());
            mangle(&mut rng, &mut datagram);
            // A new publisher with a history of 1 GiB is sound, and would only take long.
            if let Some(beacon) = beacon_offset(&datagram)
                && let Some(history) = datagram.get_mut(beacon + offset_of!(Beacon, history))
            {
                *history = if (18..=30).contains(history) { 17 } else { *history };
            }
            seal(&key, &mut datagram);
            arena.network.inject(arena.now + round * 20 * MICROSECOND, *path, datagram);
        }
        arena.run_for(5 * MILLISECOND);
        unproven += arena.count(0, Counter::GroupUnproven) + arena.count(1, Counter::GroupUnproven);
        heard += arena.count(1, Counter::GroupGaps) + arena.count(0, Counter::GroupRequestsMerged);
    }
    assert!(heard > 0, "the forgeries reached nothing");
    // A change to the epoch, a key's id or the stream key leads to another key.
    assert!(unproven < 40 * 150 / 5, "{unproven} forgeries reached no parser");
}

/// A publisher whose neighbour has been given `ring` in place of the real one.
fn with_ring(policy: Policy, ring: Option<std::os::fd::OwnedFd>) -> (Arena, SharedRegion) {
    let mut arena = Arena::new(1, Style { policy, ..Style::default() });
    arena.add_publisher("feed");
    let files = &mut arena.speaker(0).files;
    ring.into_iter().for_each(|ring| files[0] = ring);
    let control = SharedRegion::open(&files[1], 1..=usize::MAX, false).unwrap();
    arena.add_neighbour(0, Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    (arena, control)
}

#[test]
fn a_ring_that_holds_no_message_fails_its_publisher() {
    for header in [Entry::header(8, 8), Entry::header(8, 20), Entry::header(20_000, 20_008), 1] {
        let (ring, file) = SharedRegion::create("scribbled", 64 << 10, false).unwrap();
        let (mut arena, _) = with_ring(Policy::Wait, Some(file));
        ring.word(0).store(header, Relaxed);
        arena.run_for(5 * MILLISECOND);
        assert_eq!(arena.account(1, 0).told, [JOINED, Told::Failed(Cause::Protocol)]);
    }
}

#[test]
fn a_subscriber_cannot_write_to_the_ring() {
    let (mut arena, _) = with_ring(Policy::Wait, None);
    assert!(SharedRegion::open(&arena.speaker(0).files[0], 1..=usize::MAX, false).is_err());
}

#[test]
fn no_scribble_on_the_ring_or_its_control_block_causes_a_panic() {
    let mut taken = 0;
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let (ring, file) = SharedRegion::create("scribbled", 64 << 10, false).unwrap();
        let policy = pick(&mut rng, &[Policy::Wait, Policy::NeverWait]);
        let (mut arena, control) = with_ring(policy, rng.bool().then_some(file));
        arena.hearer(1).is_trusting = false;
        arena.publish(0, 100, 1000);
        for _ in 0..40 {
            let len = rng.usize(..=16 << 10);
            let sound = Entry::header(len, (len as u64 + 8).next_multiple_of(8));
            let word = if rng.u8(..8) == 0 { awkward(&mut rng) } else { sound };
            (0..ring.size())
                .step_by(rng.usize(1..64) * 8)
                .for_each(|at| ring.word(at).store(word, Relaxed));
            // The writer's lines, and the slot.
            let line = pick(&mut rng, &[1536, 1664, 1792, 4096 + 128]);
            control.word(line + 8 * rng.usize(..8)).store(awkward(&mut rng), Relaxed);
            arena.speaker(0).publication.info();
            arena.run_for(200 * MICROSECOND);
        }
        taken += arena.count(1, Counter::GroupMessagesReceived);
    }
    assert!(taken > 0);
}

#[test]
fn a_recording_of_the_first_beacon_gives_a_newcomer_no_old_messages() {
    let (mut arena, tape) = recorded(1, Style::default());
    arena.run_for(2 * TIMEOUT);
    let (newcomer, (path, first)) = (arena.add_subscriber(Start::Now), tape[0].clone());
    arena.network.inject(arena.now, Path { to: newcomer, ..path }, first);
    arena.until(|arena| arena.account(newcomer, 0).next > 0);
    assert_eq!(arena.account(newcomer, 0).told, [Told::Joined { next: 11, restarted: false }]);
}
