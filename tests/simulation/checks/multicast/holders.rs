//! Who may hold a publisher up.

use spinwire_dataplane::base::{Cause, MILLISECOND, NEVER};
use spinwire_dataplane::multicast::{Start, SubscriberEvent};

use super::JOINED;
use crate::group::{Arena, Style, Told, id_of};

const SLEEPER: usize = 2;

/// Host 1 reads, and the sleeper does not, while several histories' worth are to be published.
fn with_sleeper(style: Style, is_observer: bool, is_neighbour: bool) -> Arena {
    let mut arena = Arena::new(1, style);
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    arena.style.is_observer = is_observer;
    match is_neighbour {
        true => arena.add_neighbour(0, Start::Now),
        false => arena.add_subscriber(Start::Now),
    };
    arena.run_for(150 * MILLISECOND);
    arena.hearer(SLEEPER).busy_until = NEVER;
    arena.speaker(0).events.clear();
    arena.publish(0, 1000, 500);
    arena
}

fn wake(arena: &mut Arena) -> Vec<Told> {
    arena.hearer(SLEEPER).busy_until = 0;
    arena.run_for(200 * MILLISECOND);
    arena.account(SLEEPER, 0).told.clone()
}

#[test]
fn an_observer_and_one_that_is_not_named_hold_up_neither_messages_nor_the_end() {
    for (awaited, is_observer) in [(None, true), (Some("host 1"), false)] {
        for (is_neighbour, is_stopped) in [(true, false), (false, false), (false, true)] {
            let mut arena =
                with_sleeper(Style { awaited, ..Style::default() }, is_observer, is_neighbour);
            let start = arena.now;
            arena.members[SLEEPER].stopped_until = if is_stopped { NEVER } else { 0 };
            arena.until(|arena| arena.account(1, 0).messages == 1000);
            assert_eq!(arena.speaker(0).publication.info().blocked.as_millis(), 0);
            arena.finish(0);
            assert!(arena.now - start < 250 * MILLISECOND, "{}", arena.now - start);
            assert_eq!(arena.account(1, 0).told, [JOINED, Told::Ended]);
        }
    }
}

#[test]
fn being_held_names_the_holder_once_a_second_and_counts_the_time() {
    for is_neighbour in [false, true] {
        let mut arena = with_sleeper(Style::default(), false, is_neighbour);
        arena.run_for(2500 * MILLISECOND);
        assert_eq!(arena.speaker(0).holders, [id_of(SLEEPER); 3]);
        let info = arena.speaker(0).publication.info();
        let held = [info.blocked, info.subscribers[0].held, info.subscribers[1].held];
        assert!(matches!(held.map(|it| it.as_millis()), [2400..2500, 0, 2400..2500]), "{held:?}");
        assert_eq!(wake(&mut arena), [JOINED]);
        assert_eq!(arena.account(SLEEPER, 0).messages, 1000);
    }
}

#[test]
fn a_holder_is_borne_for_max_wait_and_is_waited_for_again_once_it_has_caught_up() {
    for is_neighbour in [false, true] {
        let mut arena = with_sleeper(
            Style { max_wait: 30 * MILLISECOND, ..Style::default() },
            false,
            is_neighbour,
        );
        arena.until(|arena| arena.account(1, 0).messages == 1000);
        assert!((30..35).contains(&arena.speaker(0).publication.info().blocked.as_millis()));
        let [SubscriberEvent::Demoted(demoted), ..] = &arena.speaker(0).events[..] else {
            panic!()
        };
        assert_eq!(demoted.id, id_of(SLEEPER));
        assert!(matches!(wake(&mut arena)[..], [JOINED, Told::Gap(_), ..]));
        assert!(arena.speaker(0).publication.info().subscribers.iter().all(|it| !it.is_observer));
    }
}

#[test]
fn one_that_is_evicted_is_told_so_and_stays_away() {
    for (is_neighbour, is_unicast) in [(true, false), (false, false), (false, true)] {
        let mut arena = with_sleeper(Style { is_unicast, ..Style::default() }, false, is_neighbour);
        arena.run_for(50 * MILLISECOND);
        assert!(arena.speaker(0).publication.evict(id_of(SLEEPER)));
        assert!(!arena.speaker(0).publication.evict(id_of(SLEEPER)));
        arena.until(|arena| arena.account(1, 0).messages == 1000);
        arena.run_for(1000 * MILLISECOND);
        assert_eq!(wake(&mut arena), [JOINED, Told::Failed(Cause::Dropped)]);
        arena.run_for(1000 * MILLISECOND);
        assert_eq!(arena.speaker(0).publication.info().subscribers.len(), 1);
    }
}
