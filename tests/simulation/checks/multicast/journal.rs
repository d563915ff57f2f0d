//! Replay and takeover, with the real files.

use fastrand::Rng;
use spinwire_control::journal::JournalReader;
use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND, NEVER};
use spinwire_dataplane::multicast::{Bookmark, Policy, Start, SubscriberEvent};
use spinwire_dataplane::wire::group::Kind;

use super::{JOINED, lose};
use crate::checks::seeds::check_some_seeds;
use crate::group::{Arena, FAIR, Part, Style, TIMEOUT, Told, id_of};
use crate::network::Weather;
use crate::{payload, pick, spread};

fn with_journal<T>(
    arena: &mut Arena,
    folder: &'static str,
    add: impl FnOnce(&mut Arena) -> T,
) -> T {
    arena.style.journal = Some(folder);
    let added = add(arena);
    arena.style.journal = None;
    added
}

fn add_publisher(arena: &mut Arena, folder: &'static str) -> usize {
    with_journal(arena, folder, |arena| arena.add_publisher("feed"))
}

/// A publisher with a journal of so many messages, far more than its history holds.
fn morning(style: Style, count: usize) -> Arena {
    let mut arena = Arena::new(1, style);
    add_publisher(&mut arena, "primary");
    arena.publish(0, count, 500);
    arena.until(|arena| arena.speaker(0).queue.is_empty());
    arena.run_for(150 * MILLISECOND);
    arena
}

fn stored(arena: &mut Arena, folder: &str) -> Vec<Bookmark> {
    let (mut reader, mut all) = (JournalReader::open(arena.folder(folder), 0).unwrap(), Vec::new());
    while let Some(entry) = reader.read().unwrap() {
        assert!(entry.data == payload(entry.sequence as usize, entry.data.len()));
        all.push(Bookmark { sequence: entry.sequence, origin: entry.origin });
    }
    all
}

#[test]
fn a_replay_goes_to_its_subscriber_alone_and_holds_nobody() {
    let mut arena = morning(Style::default(), 2000);
    let live = arena.add_subscriber(Start::Now);
    arena.run_for(100 * MILLISECOND);
    lose(&mut arena, move |path, kind, _| {
        assert!(kind != Kind::REPLAY || path.to != live);
        false
    });
    let late = arena.add_subscriber(Start::Sequence(7));
    arena.speaker(0).spacing = 50 * MICROSECOND;
    arena.publish(0, 3000, 500);
    arena.finish(0);
    assert_eq!(
        arena.account(late, 0).told,
        [Told::Joined { next: 7, restarted: false }, Told::Ended]
    );
    assert_eq!([live, late].map(|it| arena.account(it, 0).messages), [3000, 4994]);
    assert_eq!(arena.count(live, Counter::GroupMessagesReplayed), 0);
    assert!((1994..4500).contains(&arena.count(late, Counter::GroupMessagesReplayed)));
    assert!(arena.speaker(0).publication.info().blocked.as_millis() < 1);
}

#[test]
fn a_publisher_that_winds_up_serves_a_replay_that_moves_and_gives_up_one_that_does_not() {
    for is_neighbour in [false, true] {
        let mut arena = morning(Style::default(), 5000);
        let [slow, asleep] = [(); 2].map(|()| match is_neighbour {
            true => arena.add_neighbour(0, Start::Oldest),
            false => arena.add_subscriber(Start::Oldest),
        });
        (arena.hearer(slow).busy_until, arena.hearer(asleep).busy_until) =
            (arena.now + TIMEOUT / 2, NEVER);
        arena.run_for(100 * MILLISECOND);
        arena.until(|arena| arena.speaker(0).publication.wind_up());
        arena.run_for(MILLISECOND);
        assert!(
            matches!(&arena.speaker(0).events[..], [_, _, SubscriberEvent::Left(it, _)] if it.id == id_of(asleep))
        );
        arena.kill(0);
        arena.run_for(100 * MILLISECOND);
        assert_eq!(arena.account(slow, 0).told, [JOINED, Told::Ended]);
    }
}

#[test]
fn j4_what_retention_has_removed_is_a_gap_with_its_exact_range() {
    let mut arena = morning(Style { retain_bytes: 256 << 10, ..Style::default() }, 3000);
    let oldest = stored(&mut arena, "primary")[0].sequence;
    assert!((2300..2700).contains(&oldest) && arena.speaker(0).publication.info().oldest == oldest);
    let starts = [Start::Sequence(5), Start::Oldest];
    let [remote, local] =
        [starts.map(|it| arena.add_subscriber(it)), starts.map(|it| arena.add_neighbour(0, it))];
    arena.run_for(100 * MILLISECOND);
    arena.finish(0);
    for [numbered, from_oldest] in [remote, local] {
        let joined = |next| Told::Joined { next, restarted: false };
        assert_eq!(arena.account(numbered, 0).told, [joined(5), Told::Gap(5..oldest), Told::Ended]);
        assert_eq!(arena.account(from_oldest, 0).told, [joined(oldest), Told::Ended]);
    }
}

#[test]
fn j7_a_slow_disk_is_back_pressure_and_an_event_under_either_policy() {
    for (policy, releases_synced) in
        [(Policy::Wait, false), (Policy::NeverWait, false), (Policy::Wait, true)]
    {
        let mut arena = morning(Style { policy, releases_synced, ..Style::default() }, 0);
        let reader = arena.add_neighbour(0, Start::Now);
        arena.members[0].disk_busy_until = arena.now + 300 * MILLISECOND;
        arena.run_for(10 * MILLISECOND);
        arena.publish(0, 1000, 500);
        arena.run_for(200 * MILLISECOND);
        let published = arena.speaker(0).published;
        assert!((100..130).contains(&published));
        assert_eq!(arena.account(reader, 0).messages, if releases_synced { 0 } else { published });
        assert!(matches!(arena.speaker(0).events[..], [_, SubscriberEvent::JournalStalled(_)]));
        arena.finish(0);
        assert_eq!(arena.hearer(reader).messages.clone(), stored(&mut arena, "primary"));
        assert_eq!(arena.account(reader, 0).messages, 1000);
    }
}

#[test]
fn j2_a_replay_that_cannot_get_through_says_so_and_goes_on_when_it_can() {
    let mut arena = morning(Style::default(), 1000);
    lose(&mut arena, |_, kind, position| kind == Kind::REPLAY && position > 100_000);
    let late = arena.add_subscriber(Start::Oldest);
    arena.run_for(1500 * MILLISECOND);
    assert_eq!(arena.notices(late, "a replay has stalled"), 1);
    arena.network.filter = None;
    arena.finish(0);
    assert_eq!(arena.account(late, 0).told, [JOINED, Told::Ended]);
}

#[test]
fn a_subscriber_that_has_seen_a_lost_tail_is_told_and_gets_no_number_twice() {
    // The second comes back only once the numbers that it has seen stand for other messages.
    for restarts in [1, 2] {
        let mut arena = morning(Style::default(), 500);
        let [ahead, behind] = [(); 2].map(|()| arena.add_subscriber(Start::Oldest));
        arena.until(|arena| [ahead, behind].iter().all(|&it| arena.account(it, 0).messages == 500));
        (arena.members[0].disk_busy_until, arena.hearer(behind).busy_until) = (NEVER, NEVER);
        arena.publish(0, 20, 500);
        arena.until(|arena| arena.account(ahead, 0).messages == 520);
        arena.members[ahead].stopped_until = arena.now + (restarts - 1) * 2 * TIMEOUT;
        let mut publisher = 0;
        for _ in 0..restarts {
            arena.kill(publisher);
            publisher = add_publisher(&mut arena, "primary");
            arena.publish(publisher, 30, 100);
            arena.run_for(200 * MILLISECOND);
        }
        arena.hearer(behind).busy_until = 0;
        arena.run_for(3 * TIMEOUT);
        arena.finish(publisher);
        let joined = Told::Joined { next: 521, restarted: true };
        assert_eq!(arena.account(ahead, publisher).told, [joined, Told::Failed(Cause::Diverged)]);
        assert_eq!(arena.hearer(ahead).messages.len(), 520);
        assert_eq!(arena.hearer(behind).messages.clone(), stored(&mut arena, "primary"));
    }
}

#[test]
fn a_bookmark_is_checked_against_the_journal() {
    let mut arena = morning(Style::default(), 500);
    arena.kill(0);
    let second = add_publisher(&mut arena, "primary");
    arena.publish(second, 10, 100);
    arena.run_for(150 * MILLISECOND);
    let cases =
        [(300, 0, true), (500, 0, true), (505, second, true), (300, 9, false), (501, 0, false)];
    let hosts = cases.map(|(sequence, by, _)| {
        arena.add_subscriber(Start::After(Bookmark { sequence, origin: id_of(by) }))
    });
    arena.run_for(100 * MILLISECOND);
    for (host, (sequence, _, fits)) in hosts.into_iter().zip(cases) {
        let account = arena.account(host, second);
        assert_eq!(account.messages, if fits { 510 - sequence } else { 0 });
        assert_eq!(account.told.get(1), (!fits).then_some(&Told::Failed(Cause::Diverged)));
    }
}

#[test]
fn j9_a_primary_that_comes_back_or_restarts_is_not_heard_and_is_told() {
    for (is_neighbour, restarts) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut arena = morning(Style::default(), 300);
        let standby =
            with_journal(&mut arena, "standby", |arena| arena.add_subscriber(Start::Oldest));
        let reader = if is_neighbour {
            arena.add_neighbour(0, Start::Oldest)
        } else {
            arena.add_subscriber(Start::Oldest)
        };
        arena.run_for(200 * MILLISECOND);
        arena.members[0].stopped_until = arena.now + 200 * MILLISECOND;
        arena.publish(0, 50, 100);
        arena.kill(standby);
        let (mut old, new) = (0, add_publisher(&mut arena, "standby"));
        is_neighbour.then(|| arena.introduce(reader, new, Start::Oldest));
        arena.publish(new, 40, 100);
        arena.run_for(150 * MILLISECOND);
        // However often it restarts, it stays in the first term.
        for _ in 0..3 * usize::from(restarts) {
            arena.kill(old);
            old = add_publisher(&mut arena, "primary");
            arena.publish(old, 50, 100);
        }
        (is_neighbour && restarts).then(|| arena.introduce(reader, old, Start::Oldest));
        arena.run_for(300 * MILLISECOND);
        let Some(SubscriberEvent::Failed(why)) = arena.speaker(old).events.last() else {
            panic!("it is not told")
        };
        assert!(why.cause() == Cause::Superseded && why.to_string().contains("term 2"), "{why}");
        assert_eq!(arena.speaker(old).publication.limit(), None);
        arena.finish(new);
        assert_eq!(arena.account(reader, 0).told, [JOINED, Told::Failed(Cause::Superseded)]);
        assert_eq!(
            arena.account(reader, new).told,
            [Told::Joined { next: 301, restarted: true }, Told::Ended]
        );
        assert_eq!(arena.hearer(reader).messages.clone(), stored(&mut arena, "standby"));
    }
}

/// Publishers are killed or stopped, and restart or are replaced by their standby. In the end every reader
/// has just what the last journal has, unless it has had something else and was told so.
fn play(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let style = Style {
        feeds: rng.usize(1..=2),
        mtu: pick(rng, &[256, 1472, 4096]),
        port_room: pick(rng, &[8, 64, 512]),
        is_unicast: rng.u8(..5) == 0,
        policy: pick(rng, &[Policy::Wait, Policy::Wait, Policy::NeverWait]),
        releases_synced: rng.u8(..3) == 0,
        ..Style::default()
    };
    let mut arena = Arena::new(seed, style);
    arena.network.weather = Weather {
        delay: spread(rng, MICROSECOND, 500 * MICROSECOND),
        loss: pick(rng, &[0.0, 0.02, 0.2]),
        duplication: pick(rng, &[0.0, 0.05]),
        reordering: pick(rng, &[0.0, 0.1]),
        lateness: spread(rng, MICROSECOND, 20 * MILLISECOND),
        damage: pick(rng, &[0.0, 0.02]),
        ..FAIR
    };
    let (mut folders, mut is_safe) = (&["a", "b", "c", "d"][..], style.releases_synced);
    let add_standby = |arena: &mut Arena, folder| {
        with_journal(arena, folder, |it| it.add_subscriber(Start::Oldest))
    };
    let mut primary = add_publisher(&mut arena, folders[0]);
    let mut standby = add_standby(&mut arena, folders[1]);
    let (mut readers, mut neighbours) = (vec![arena.add_subscriber(Start::Oldest)], Vec::new());
    arena.until(|arena| arena.account(standby, 0).next > 0);
    arena.run_for(5 * MILLISECOND);
    for _ in 0..16 {
        let (any, pause) = (pick(rng, &readers), spread(rng, MILLISECOND, 2 * TIMEOUT));
        let earlier = primary;
        match rng.u8(..12) {
            0 => readers.push(arena.add_subscriber(Start::Oldest)),
            1 => {
                neighbours.push(arena.add_neighbour(primary, Start::Oldest));
                readers.extend(neighbours.last());
            }
            2 => arena.hearer(any).busy_until = arena.now + pause,
            3 => {
                arena.members[any].stopped_until =
                    arena.members[any].stopped_until.max(arena.now + pause)
            }
            4 => {
                arena.members[pick(rng, &[primary, standby])].disk_busy_until =
                    arena.now + pause / 4
            }
            // Without multicast, subscribers call the first host only.
            5 if !style.is_unicast => {
                arena.kill(primary);
                primary = add_publisher(&mut arena, folders[0]);
            }
            6 if !style.is_unicast
                && folders.len() > 2
                && JournalReader::open(arena.folder(folders[1]), 0)
                    .is_ok_and(|it| it.term() as usize == 5 - folders.len()) =>
            {
                arena.kill(standby);
                match rng.bool() {
                    true => arena.kill(primary),
                    false => arena.members[primary].stopped_until = arena.now + pause,
                }
                (folders, is_safe) = (&folders[1..], false);
                primary = add_publisher(&mut arena, folders[0]);
                standby = add_standby(&mut arena, folders[1]);
            }
            _ => {
                let len = spread(rng, 0, 16 << 10) as usize;
                arena.publish(primary, rng.usize(1..=(200_000 / (len + 400))), len);
            }
        }
        for &host in neighbours.iter().filter(|_| primary != earlier) {
            arena.introduce(host, primary, Start::Oldest);
        }
        arena.run_for(spread(rng, 10 * MICROSECOND, TIMEOUT / 4));
    }

    arena.network.weather = arena.network.weather.healed();
    arena.run_for(2 * TIMEOUT + 200 * MILLISECOND);
    arena.finish(primary);
    let truth = stored(&mut arena, folders[0]);
    assert!(truth.iter().map(|it| it.sequence).eq(1..=arena.speaker(primary).published));
    for host in readers.into_iter().chain([standby]) {
        let Part::Hearer(hearer) = &arena.members[host].part else { unreachable!() };
        let (had, told) = (&hearer.messages, &hearer.accounts[&id_of(primary)].told);
        assert!(
            had.iter().map(|it| it.sequence).eq(1..=had.len() as u64),
            "host {host}: {:?}",
            hearer.accounts
        );
        if truth.starts_with(had) {
            assert!(
                *had == truth && told.last() == Some(&Told::Ended),
                "host {host}: {:?}",
                hearer.accounts
            );
        } else {
            assert!(
                !is_safe && told[1..] == [Told::Failed(Cause::Diverged)],
                "host {host}: {told:?}"
            );
        }
    }
    assert_eq!(arena.hearer(standby).messages.clone(), stored(&mut arena, folders[1]));
}

#[test]
fn seeded_journals_keep_their_promises() {
    check_some_seeds("seeded_journals", 24, play);
}
