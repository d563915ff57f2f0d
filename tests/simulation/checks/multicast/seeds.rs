//! Groups whose every particular a seed chooses.

use fastrand::Rng;
use spinwire_dataplane::base::{Cause, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::{Policy, Start};

use crate::checks::seeds::check_some_seeds;
use crate::group::{Arena, FAIR, Part, Style, TIMEOUT, Told};
use crate::network::{Path, Weather};
use crate::{pick, spread};

/// The arena checks order, content and gaps throughout. Once the network has healed, everyone who
/// lives must come to the end of every publisher.
fn play(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let style = Style {
        feeds: rng.usize(1..=2),
        mtu: pick(rng, &[256, 1472, 4096]),
        port_room: pick(rng, &[8, 64, 512]),
        is_unicast: rng.u8(..4) == 0,
        policy: pick(rng, &[Policy::Wait, Policy::NeverWait]),
        repair_percent: pick(rng, &[0, 25, 100]),
        ..Style::default()
    };
    let mut arena = Arena::new(seed, style);
    arena.network.weather = Weather {
        delay: spread(rng, MICROSECOND, 500 * MICROSECOND),
        loss: pick(rng, &[0.0, 0.02, 0.2]),
        bursts: pick(rng, &[0.0, 0.002]),
        duplication: pick(rng, &[0.0, 0.05]),
        reordering: pick(rng, &[0.0, 0.1]),
        lateness: spread(rng, MICROSECOND, 20 * MILLISECOND),
        damage: pick(rng, &[0.0, 0.02]),
        strangers: pick(rng, &[0.0, 0.02]),
        ..FAIR
    };
    let publishers = if style.is_unicast { 1 } else { rng.usize(1..=2) };
    (0..publishers).for_each(|host| _ = arena.add_publisher(&format!("feed {host}")));
    let (mut neighbours, mut has_had_outage) = (Vec::new(), false);
    for _ in 0..12 {
        let (any, publisher) = (rng.usize(..arena.members.len()), rng.usize(..publishers));
        let (late, pause) =
            (Start::Sequence(rng.u64(..200)), spread(rng, MILLISECOND, 2 * TIMEOUT));
        let start = pick(rng, &[Start::Now, Start::Oldest, late]);
        let is_subscriber = matches!(arena.members[any].part, Part::Hearer(_));
        match rng.u8(..12) {
            0..3 => _ = arena.add_subscriber(start),
            3 => neighbours.push(arena.add_neighbour(0, start)),
            4 if is_subscriber => arena.hearer(any).busy_until = arena.now + pause,
            5 if is_subscriber => arena.members[any].part = Part::Gone,
            6 => {
                let until = &mut arena.members[any].stopped_until;
                *until = (arena.now + pause).max(*until);
                has_had_outage = true;
            }
            7 => {
                let (from, to) = pick(rng, &[(publisher, any), (any, publisher)]);
                arena.network.cuts.push(Path { from, to, rail: rng.usize(..style.feeds) });
                has_had_outage = true;
            }
            _ => {
                let len = spread(rng, 0, 16 << 10) as usize;
                arena.publish(publisher, rng.usize(1..=(40_000 / (len + 400))), len);
            }
        }
        arena.run_for(spread(rng, 10 * MICROSECOND, TIMEOUT / 4));
    }

    arena.network.weather = arena.network.weather.healed();
    arena.network.cuts.clear();
    let last_pause = arena.members.iter().map(|member| member.stopped_until).max().unwrap();
    arena.run_for(last_pause.saturating_sub(arena.now) + 200 * MILLISECOND);
    stop_one(&mut arena, rng.usize(..));
    (0..publishers).for_each(|publisher| arena.finish(publisher));
    for host in publishers..arena.members.len() {
        let Part::Hearer(hearer) = &arena.members[host].part else { continue };
        arena.run_for(hearer.busy_until.saturating_sub(arena.now) + MILLISECOND);
        let heard = if neighbours.contains(&host) { 1 } else { publishers };
        for publisher in 0..heard {
            let published = arena.speaker(publisher).published;
            let account = arena.account(host, publisher);
            assert!(account.next > published, "host {host} of {published}: {account:?}");
            let is_ahead = account.next > published + 1;
            let last = if is_ahead { Told::Failed(Cause::Refused) } else { Told::Ended };
            assert_eq!(account.told.last(), Some(&last), "host {host}");
            // Only a start that is no longer held makes a gap where the publisher waits.
            let has_gap = account.told.iter().skip(2).any(|told| matches!(told, Told::Gap(_)));
            assert!(!has_gap || style.policy == Policy::NeverWait || has_had_outage, "{account:?}");
        }
    }
}

/// While a subscriber is stopped, all the others must get whatever the first publisher accepts.
fn stop_one(arena: &mut Arena, choice: usize) {
    let is_subscriber = |&host: &usize| matches!(arena.members[host].part, Part::Hearer(_));
    let mut hosts: Vec<_> = (0..arena.members.len()).filter(is_subscriber).collect();
    let Some(busy_until) = hosts.iter().map(|&host| arena.hearer(host).busy_until).max() else {
        return;
    };
    arena.run_for(busy_until.saturating_sub(arena.now));
    let have_all = |arena: &mut Arena, hosts: &[usize]| {
        let published = arena.speaker(0).published;
        hosts.iter().all(|&host| arena.account(host, 0).next > published)
    };
    arena.until(|arena| arena.speaker(0).queue.is_empty() && have_all(arena, &hosts));
    let stopped = hosts.swap_remove(choice % hosts.len());
    arena.members[stopped].stopped_until = arena.now + TIMEOUT * 3 / 4;
    arena.publish(0, 400, 100);
    arena.run_for(TIMEOUT * 3 / 4 - MILLISECOND);
    assert!(have_all(arena, &hosts), "host {stopped} holds up the others");
    arena.run_for(2 * MILLISECOND);
}

#[test]
fn seeded_groups_keep_their_promises() {
    check_some_seeds("seeded_groups", 40, play);
}
