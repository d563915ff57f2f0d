//! Making and closing connections in bad weather.

use super::*;
use crate::protocol::message::{Body, Sealed};

const STORM: Weather = Weather {
    loss: 0.25,
    duplication: 0.2,
    jitter: 30 * MILLISECOND,
    resolving: 20 * MILLISECOND,
    cut: [false; 2],
};

fn are_joined(one: &Handle, other: &Handle) -> bool {
    one.is_up() && other.is_up() && one.ids == other.ids.map(|(ours, theirs)| (theirs, ours))
}

#[test]
fn simultaneous_contact_makes_one_connection() {
    for_each_seed(300, |seed| {
        let mut sim = Simulation::new(seed, 2, 30 * SECOND);
        sim.weather = STORM;
        sim.machines[1].has_broken_verbs = seed % 3 == 0;
        sim.contact(0, 1);
        let head_start = sim.random.u64(..100 * MILLISECOND);
        sim.run(head_start);
        sim.contact(1, 0);
        sim.run(40 * SECOND);
        assert!(are_joined(sim.only(0), sim.only(1)));
    });
}

#[test]
fn when_hellos_cross_only_one_link_is_made() {
    for_each_seed(10, |seed| {
        let mut sim = Simulation::new(seed, 2, SECOND);
        sim.contact(0, 1);
        sim.contact(1, 0);
        sim.run(MILLISECOND);
        assert!(are_joined(sim.only(0), sim.only(1)));
        let secrets = [0, 1].map(|index| Secret::new(&sim.machines[index].address.secret()));
        let open = |sealed: Sealed| secrets.iter().find_map(|secret| sealed.open(secret)?);
        let bodies = sim.tape.iter().filter_map(|it| open(Sealed::parse(&it.bytes)?));
        assert_eq!(bodies.filter(|body| matches!(body, Body::Proposal(_))).count(), 1);
    });
}

#[test]
fn resolving_may_take_seconds_at_both_ends() {
    let mut sim = Simulation::new(1, 2, 10 * SECOND);
    sim.weather.resolving = 3 * SECOND;
    sim.dial(0, 1);
    sim.run(20 * SECOND);
    assert!(are_joined(sim.only(0), sim.only(1)));
}

#[test]
fn a_link_that_fails_at_either_end_gives_way_to_the_next_with_a_notice() {
    for (broken, words) in [(0, "its cable"), (1, "at the peer, its cable")] {
        let mut sim = Simulation::new(1, 2, SECOND);
        sim.machines[broken].has_broken_verbs = true;
        sim.contact(0, 1);
        sim.run(SECOND);
        assert!(are_joined(sim.only(0), sim.only(1)));
        let notice =
            format!("a peer is reached by udp, because verbs cannot be used: {words} is out");
        assert_eq!(sim.machines[0].engine.cx.host.notices, [notice]);
    }
}

#[test]
fn the_highest_common_version_is_used_or_both_ranges_are_shown() {
    let meet = |ours, theirs| {
        let mut sim = Simulation::new(1, 2, SECOND);
        sim.machines[0].engine.cx.profile.versions = ours;
        sim.machines[1].engine.cx.profile.versions = theirs;
        sim.contact(0, 1);
        sim.run(SECOND);
        sim
    };
    for (ours, theirs) in [(1..=5, 2..=3), (2..=3, 1..=5)] {
        let sim = meet(ours, theirs);
        assert!(are_joined(sim.only(0), sim.only(1)));
        let last = Sealed::parse(&sim.tape.last().unwrap().bytes).unwrap();
        assert_eq!((last.header.lowest_version, last.header.highest_version), (3, 3));
    }
    meet(1..=2, 3..=4).ended(0, Cause::Refused, "versions 3 to 4, and this end versions 1 to 2");
}

#[test]
fn another_version_is_refused_in_words_at_both_ends() {
    let to_the_older =
        "speaks protocol version 2, and this end version 1; upgrade Spinwire at this";
    let to_the_newer =
        "speaks protocol version 1, and this end version 2; upgrade Spinwire at that";
    for (older, error, notice) in [(0, to_the_older, to_the_newer), (1, to_the_newer, to_the_older)]
    {
        for call in [Simulation::dial, Simulation::contact] {
            let mut sim = Simulation::new(1, 2, SECOND);
            sim.machines[older].engine.cx.profile.versions = 1..=1;
            call(&mut sim, 0, 1);
            sim.run(SECOND / 10);
            sim.ended(0, Cause::Refused, error);
            let expected = format!("a caller at 10.0.0.0:7000 was refused: it {notice} end");
            assert_eq!(sim.machines[1].engine.cx.host.notices, [expected]);
        }
    }
}

#[test]
fn a_worker_that_is_yet_to_be_made_is_waited_for_until_the_timeout() {
    for is_made in [true, false] {
        let mut sim = Simulation::new(1, 2, SECOND);
        sim.machines[1].address = sim.machines[1].address.sibling(1);
        sim.contact(0, 1);
        sim.run(SECOND / 2);
        if is_made {
            let directory = sim.machines[1].directory.clone();
            sim.act(1, |engine| engine.attach(1, directory));
        }
        sim.run(SECOND);
        match is_made {
            true => assert!(are_joined(sim.only(0), sim.only(1))),
            false => _ = sim.ended(0, Cause::Dead, "no worker of that number"),
        }
    }
}

#[test]
fn a_goodbye_and_its_count_get_through_loss() {
    for_each_seed(100, |seed| {
        let mut sim = Simulation::new(seed, 2, 10 * SECOND);
        let peer = sim.contact(0, 1);
        sim.run(2 * SECOND);
        sim.weather = STORM;
        sim.release(0, peer, Cause::Closed, 42);
        sim.run(400 * MILLISECOND);
        sim.ended(1, Cause::Closed, "machine0");
        assert_eq!(sim.only(1).end.as_ref().unwrap().2, Some(42));
        assert!(sim.machines.iter().all(|machine| machine.engine.is_quiet()));
    });
}

#[test]
fn a_peer_that_reconnects_ends_the_old_handle() {
    let mut sim = Simulation::new(1, 2, 10 * SECOND);
    let old = sim.contact(0, 1);
    sim.run(2 * SECOND);
    sim.weather.cut = [true; 2];
    sim.release(0, old, Cause::Aborted, 0);
    sim.run(SECOND);
    sim.weather.cut = [false; 2];
    let new = sim.contact(0, 1);
    sim.run(SECOND);
    let [old, fresh] = Vec::from_iter(sim.machines[1].handles.values())[..] else { panic!() };
    assert_eq!(old.end.as_ref().unwrap().1.cause(), Cause::Dropped);
    assert!(are_joined(sim.handle(0, new), fresh));
}

#[test]
fn handles_for_one_address_connect_in_the_order_they_were_made() {
    let mut sim = Simulation::new(1, 2, SECOND);
    let peers = [(); 4].map(|()| {
        let peer = sim.contact(0, 1);
        lock(&sim.machines[0].directory).forget(peer);
        peer
    });
    for turn in peers {
        sim.run(2 * SECOND);
        assert!(peers.iter().all(|&peer| sim.handle(0, peer).is_up() == (peer == turn)));
        sim.release(0, turn, Cause::Closed, 0);
    }
}

#[test]
fn an_old_address_meets_the_new_process_and_says_so() {
    let mut sim = Simulation::new(1, 2, 10 * SECOND);
    sim.contact(0, 1);
    sim.restart(1);
    sim.run(SECOND);
    sim.ended(0, Cause::Restarted, "another process");
}

/// One random thing that programs, operators and eavesdroppers do.
fn meddle(sim: &mut Simulation) {
    let count = sim.machines.len();
    let one = sim.random.usize(..count);
    let other = (one + sim.random.usize(1..count)) % count;
    if sim.machines[one].stopped_until > sim.now {
        return;
    }
    let held = sim.machines[one].handles.iter().filter(|(_, handle)| !handle.is_released);
    let held = sim.random.choice(held.map(|(peer, _)| *peer).collect::<Vec<_>>());
    match (sim.random.u8(..20), held) {
        (0..6, _) => _ = sim.contact(one, other),
        (6, _) => _ = sim.dial(one, other),
        (7..9, Some(peer)) => sim.act(one, |engine| engine.connect(0, peer)),
        (9..14, Some(peer)) => sim.release(one, peer, Cause::Aborted, 0),
        (14, _) => sim.stop(one, sim.timeout * 3 / 2),
        (15, _) if sim.random.bool() => sim.restart(one),
        (16, _) => sim.weather.cut = [sim.random.bool(), sim.random.bool()],
        (17, _) => sim.machines[one].has_broken_verbs ^= true,
        _ => {
            let replays = sim.random.choose_multiple(sim.tape.iter().cloned(), 20);
            replays.into_iter().for_each(|datagram| sim.inject(datagram));
        }
    }
}

fn release_all(sim: &mut Simulation, wanted: impl Fn(&Handle) -> bool) {
    for index in 0..sim.machines.len() {
        let handles = sim.machines[index].handles.iter();
        let chosen = handles.filter(|(_, handle)| !handle.is_released && wanted(handle));
        for peer in chosen.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            sim.release(index, peer, Cause::Closed, 0);
        }
    }
}

#[test]
fn after_any_meddling_every_pair_connects_and_nothing_is_left_behind() {
    for_each_seed(150, |seed| {
        let mut sim = Simulation::new(seed, 3, 500 * MILLISECOND);
        sim.weather = STORM;
        for _ in 0..120 {
            meddle(&mut sim);
            let span = sim.random.u64(..60 * MILLISECOND);
            sim.run(span);
        }

        sim.weather = Weather::default();
        sim.run(2 * SECOND);
        // Only a probe can show that an idle peer has gone.
        for index in 0..3 {
            for peer in Vec::from_iter(sim.machines[index].handles.keys().copied()) {
                sim.act(index, |engine| engine.connect(0, peer));
            }
        }
        sim.run(2 * SECOND);
        release_all(&mut sim, |handle| handle.end.is_some());
        for (one, other) in [(0, 1), (1, 2), (2, 0)] {
            let (ours, theirs) = (sim.contact(one, other), sim.contact(other, one));
            sim.run(SECOND);
            assert!(are_joined(sim.handle(one, ours), sim.handle(other, theirs)));
        }

        release_all(&mut sim, |_| true);
        sim.run(SECOND);
        for Machine { engine, directory, .. } in &sim.machines {
            assert!(engine.is_quiet() && engine.responder.is_empty());
            assert_eq!(lock(directory).admit(None, "").unwrap().index(), 0);
        }
    });
}
