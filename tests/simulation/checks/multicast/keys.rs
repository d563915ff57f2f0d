//! Encryption, and keys that are renewed, rotated, dropped and narrowed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use spinwire_control::simulated::Keyring;
use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::multicast::{GroupKey, Start, SubscriberEvent};
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::{
    Beacon, Certificate, HEADER, Header, Kind, Signature, key_list, open, seal,
};

use super::{JOINED, all_get, audience};
use crate::checks::seeds::check_some_seeds;
use crate::group::{Arena, FAIR, KEY, NEW_KEY, Part, Style, TIMEOUT, Told, id_of};
use crate::network::{Path, Weather};
use crate::{payload, pick, spread};

const REFUSED: Told = Told::Failed(Cause::Refused);

type Tape = Rc<RefCell<Vec<(Path, Vec<u8>)>>>;

fn record(arena: &mut Arena) -> Tape {
    let tape = Tape::default();
    let recorder = tape.clone();
    arena.network.filter = Some(Box::new(move |path, datagram| {
        recorder.borrow_mut().push((path, datagram.to_vec()));
        true
    }));
    tape
}

fn header(datagram: &[u8]) -> Header {
    *Header::parse(datagram).unwrap().0
}

fn of_kind(tape: &Tape, kind: u8) -> Vec<Vec<u8>> {
    let all = tape.borrow().clone().into_iter().map(|(_, datagram)| datagram);
    all.filter(|datagram| header(datagram).kind() == kind).collect()
}

/// Decrypting shows which key and nonce were really used. Copies of one datagram may share them.
fn assert_sealed_once(arena: &Arena, tape: &Tape) {
    let mut used = HashMap::new();
    for (_, datagram) in tape.borrow().iter() {
        let (header, (key, _)) = (header(datagram), arena.key_log.open(datagram).expect("a key"));
        assert!(!header.is_clear() || header.kind() == Kind::CALL, "{header:?}");
        let first = used.entry((key.0, header.nonce())).or_insert(datagram);
        assert!(*first == datagram, "{header:?} repeats a nonce");
    }
}

fn credential(key: &str) -> String {
    let keyring = Keyring::parse(key, "a check").unwrap();
    keyring.subscribe_credentials(Style::default().group()).unwrap().remove(0)
}

/// A publisher with three subscribers, in bad weather, which has messages to publish for 0.6 s.
fn under_way(seed: u64, rng: &mut Rng) -> (Arena, Tape) {
    let style = Style {
        feeds: rng.usize(1..=2),
        mtu: pick(rng, &[256, 1472]),
        is_unicast: rng.bool(),
        ..Style::default()
    };
    let mut arena = Arena::new(seed, style);
    let tape = record(&mut arena);
    arena.network.weather = Weather {
        delay: spread(rng, MICROSECOND, 500 * MICROSECOND),
        loss: pick(rng, &[0.0, 0.02, 0.15]),
        duplication: pick(rng, &[0.0, 0.05]),
        reordering: pick(rng, &[0.0, 0.1]),
        lateness: spread(rng, MICROSECOND, 20 * MILLISECOND),
        damage: pick(rng, &[0.0, 0.02]),
        ..FAIR
    };
    arena.add_publisher("feed");
    (1..=3).for_each(|_| _ = arena.add_subscriber(Start::Now));
    arena.until(|arena| (1..=3).all(|host| arena.account(host, 0).next == 1));
    arena.speaker(0).spacing = 2 * MILLISECOND;
    arena.publish(0, 300, pick(rng, &[8, 300, 1400]));
    (arena, tape)
}

fn departures(arena: &mut Arena) -> Vec<(u64, Cause)> {
    let departure = |event: &SubscriberEvent| match event {
        SubscriberEvent::Left(subscriber, why) => Some((subscriber.id, why.cause())),
        _ => None,
    };
    arena.speaker(0).events.iter().filter_map(departure).collect()
}

#[test]
fn a_seeded_rotation_loses_no_message_and_repeats_no_nonce() {
    check_some_seeds("a_seeded_rotation", 30, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut arena, tape) = under_way(seed, rng);
        let narrow = [KEY, NEW_KEY].map(credential);
        let keys_of = |host| if host == 3 { [&*narrow[0], &*narrow[1]] } else { [KEY, NEW_KEY] };
        let mut hosts = [0, 1, 2, 3];
        rng.shuffle(&mut hosts);
        for host in hosts {
            let mut both = keys_of(host);
            rng.shuffle(&mut both);
            arena.set_keys(host, &both);
            arena.run_for(spread(rng, MICROSECOND, 50 * MILLISECOND));
        }
        // A subscriber must have heard that the publisher has the new key.
        arena.run_for(TIMEOUT / 2);
        rng.shuffle(&mut hosts);
        for host in hosts {
            arena.set_keys(host, &keys_of(host)[1..]);
            arena.run_for(spread(rng, MICROSECOND, 50 * MILLISECOND));
        }
        arena.run_for(2 * TIMEOUT);
        assert_eq!(departures(&mut arena), []);
        arena.network.weather = arena.network.weather.healed();
        arena.finish(0);
        for host in 1..=3 {
            let account = arena.account(host, 0);
            assert_eq!((account.messages, &account.told[..]), (300, &[JOINED, Told::Ended][..]));
        }
        assert_sealed_once(&arena, &tape);
    });
}

/// The datagrams of data on the tape that a holder of `key` can read, by whatever beacons give it.
fn readable(arena: &Arena, tape: &Tape, key: &str) -> Vec<Header> {
    let epoch_key = arena.style.keys(&[key])[0].epoch_key(id_of(0));
    let stream_key = |mut beacon: Vec<u8>| {
        Some(Beacon::parse(key_list(open(&epoch_key, &mut beacon)?)?.1)?.0.key)
    };
    let mut keys: Vec<_> = of_kind(tape, Kind::BEACON).into_iter().filter_map(stream_key).collect();
    keys.dedup();
    let data = [Kind::DATA, Kind::REPAIR].map(|kind| of_kind(tape, kind)).concat();
    let opens = |it: &&Vec<u8>| keys.iter().any(|&key| open(&Key(key), &mut it.to_vec()).is_some());
    data.iter().filter(opens).map(|datagram| header(datagram)).collect()
}

#[test]
fn a_seeded_revocation_ends_one_subscription_and_its_holder_reads_no_more() {
    check_some_seeds("a_seeded_revocation", 30, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut arena, tape) = under_way(seed, rng);
        (0..=2).for_each(|host| arena.set_keys(host, &[NEW_KEY, KEY]));
        arena.run_for(spread(rng, 5 * MILLISECOND, 200 * MILLISECOND));
        arena.set_keys(0, &[NEW_KEY]);
        let (before, published) = (readable(&arena, &tape, KEY).len(), arena.speaker(0).published);
        arena.run_for(2 * TIMEOUT);
        arena.network.weather = arena.network.weather.healed();
        arena.finish(0);

        assert_eq!(departures(&mut arena)[0], (id_of(3), Cause::Refused));
        for host in 1..=2 {
            let account = arena.account(host, 0);
            assert_eq!((account.messages, &account.told[..]), (300, &[JOINED, Told::Ended][..]));
        }
        let account = arena.account(3, 0);
        assert!(account.told.last() == Some(&REFUSED) && account.messages <= published + 1);
        // The turn that takes up the keys may publish a message first, of up to seven datagrams.
        let at_once = 7 * arena.style.feeds * if arena.style.is_unicast { 3 } else { 1 };
        assert!((1..=before + at_once).contains(&readable(&arena, &tape, KEY).len()));
        assert_sealed_once(&arena, &tape);
    });
}

#[test]
fn either_end_that_drops_the_only_common_key_ends_the_subscription_at_once_until_it_is_back() {
    for (dropper, cause) in [(0, Cause::Refused), (1, Cause::Closed)] {
        let mut arena = audience(Style::default(), 1);
        arena.set_keys(dropper, &[NEW_KEY]);
        arena.run_for(5 * MILLISECOND);
        assert_eq!(arena.account(1, 0).told, [JOINED, REFUSED]);
        assert_eq!(departures(&mut arena), [(id_of(1), cause)]);
        arena.publish(0, 10, 200);
        arena.run_for(2 * TIMEOUT);
        assert_eq!((arena.account(1, 0).messages, arena.notices(1, "another key")), (0, 1));
        arena.set_keys(1 - dropper, &[KEY, NEW_KEY]);
        all_get(&mut arena, 1, 10);
    }
}

#[test]
fn a_publisher_with_two_keys_serves_the_holders_of_either_and_nobody_complains() {
    for is_unicast in [false, true] {
        let mut arena = Arena::new(1, Style { is_unicast, ..Style::default() });
        arena.add_publisher("feed");
        arena.set_keys(0, &[NEW_KEY, KEY]);
        arena.run_for(MILLISECOND);
        let third = "a-third-key-which-the-publisher-does-not-have";
        for lines in [&[KEY][..], &[NEW_KEY], &[third, &credential(KEY)]] {
            let host = arena.add_subscriber(Start::Oldest);
            arena.set_keys(host, lines);
        }
        arena.publish(0, 10, 200);
        all_get(&mut arena, 3, 10);
        let trouble = |host| (arena.notices(host, ""), arena.count(host, Counter::GroupUnproven));
        assert_eq!([0, 1, 2, 3].map(trouble), [(0, 0); 4]);
    }
}

#[test]
fn a_stopped_subscriber_that_has_the_new_key_is_waited_for_and_one_that_lacks_it_is_let_go() {
    let mut arena = audience(Style::default(), 2);
    (0..=1).for_each(|host| arena.set_keys(host, &[KEY, NEW_KEY]));
    arena.run_for(MILLISECOND);
    arena.members[1].stopped_until = arena.now + TIMEOUT / 2;
    arena.members[2].part = Part::Gone;
    arena.set_keys(0, &[NEW_KEY]);
    arena.publish(0, 1000, 200);
    all_get(&mut arena, 1, 1000);
    assert_eq!(departures(&mut arena), [(id_of(2), Cause::Refused)]);
}

#[test]
fn the_stream_key_is_renewed_each_minute_and_a_lost_beacon_costs_no_more_than_a_moment() {
    let mut arena = audience(Style::default(), 1);
    arena.run_for(59_990 * MILLISECOND - arena.now);
    let (tape, mut beacons) = (Tape::default(), 0..);
    let (recorder, mut generation) = (tape.clone(), 1);
    let key_log = arena.key_log.clone();
    arena.network.filter = Some(Box::new(move |path, datagram| {
        recorder.borrow_mut().push((path, datagram.to_vec()));
        let is_beacon = header(datagram).kind == Kind::BEACON;
        if is_beacon {
            let (_, plain) = key_log.open(datagram).unwrap();
            generation =
                Beacon::parse(key_list(&plain[HEADER..]).unwrap().1).unwrap().0.generation.get();
        }
        !is_beacon || generation == 1 || beacons.next() > Some(0)
    }));
    arena.speaker(0).spacing = 20 * MICROSECOND;
    arena.publish(0, 1000, 200);
    all_get(&mut arena, 1, 1000);
    let mut generations: Vec<_> =
        of_kind(&tape, Kind::DATA).iter().map(|data| header(data).key.get()).collect();
    generations.dedup();
    assert_eq!(generations, [1, 2]);
    assert!((1..=20).contains(&arena.count(1, Counter::GroupUnneeded)));
    assert_sealed_once(&arena, &tape);
}

#[test]
fn data_goes_in_the_clear_only_while_nobody_wants_encryption_and_is_authenticated_even_then() {
    let shows_payload = |tape: &Tape| {
        let start = &payload(1, 200)[..32];
        tape.take().iter().any(|(_, datagram)| datagram.windows(32).any(|it| it == start))
    };
    for wishes in [[true, true], [true, false], [false, true], [false, false]] {
        let mut arena = Arena::new(1, Style { wants_encryption: wishes[0], ..Style::default() });
        let tape = record(&mut arena);
        arena.add_publisher("feed");
        arena.style.wants_encryption = wishes[1];
        arena.add_subscriber(Start::Now);
        arena.until(|arena| arena.account(1, 0).next == 1);
        arena.publish(0, 1, 200);
        all_get(&mut arena, 1, 1);

        let mut next = of_kind(&tape, Kind::DATA).remove(0);
        next[16] = 208;
        arena.network.inject(arena.now, Path { from: 0, to: 1, rail: 0 }, next);
        arena.run_for(MILLISECOND);
        assert_eq!((arena.account(1, 0).messages, arena.count(1, Counter::GroupUnproven)), (1, 1));
        assert_eq!(shows_payload(&tape), wishes == [false, false]);

        arena.style.wants_encryption = true;
        arena.add_subscriber(Start::Oldest);
        all_get(&mut arena, 2, 1);
        assert!(!shows_payload(&tape));
        assert_eq!(arena.notices(0, "encrypts from now on"), usize::from(!wishes[0]));
    }
}

/// The holder of a credential, who signs with the best that it has.
struct Impostor {
    credential: Arc<dyn GroupKey>,
    own_key: Arc<dyn GroupKey>,
}

impl GroupKey for Impostor {
    fn id(&self) -> u32 {
        self.credential.id()
    }

    fn epoch_key(&self, epoch: u64) -> Key {
        self.credential.epoch_key(epoch)
    }

    fn sign(&self, claim: &[u8]) -> Option<Signature> {
        self.own_key.sign(claim)
    }

    fn is_signed(&self, _: &[u8], _: &[u8]) -> bool {
        true
    }
}

#[test]
fn the_holder_of_a_credential_is_not_accepted_as_a_publisher() {
    let mut arena = Arena::new(1, Style::default());
    arena.add_publisher("feed");
    let [credential, own_key] =
        [&credential(KEY), NEW_KEY].map(|line| arena.style.keys(&[line]).remove(0));
    arena.give_keys(0, vec![Arc::new(Impostor { credential, own_key })]);
    arena.add_subscriber(Start::Oldest);
    arena.publish(0, 10, 200);
    arena.run_for(3 * TIMEOUT);
    assert!(arena.hearer(1).accounts.is_empty() && arena.speaker(0).events.is_empty());
    assert_eq!(arena.notices(1, "cannot prove the shared key"), 1);
}

#[test]
fn a_dead_publisher_s_certificate_gets_no_buffer_of_a_newcomer_even_if_it_is_made_out_anew() {
    let mut arena = Arena::new(1, Style::default());
    let tape = record(&mut arena);
    arena.add_publisher("feed");
    arena.add_subscriber(Start::Now);
    arena.until(|arena| arena.account(1, 0).next == 1);
    arena.members[0].part = Part::Gone;
    let newcomer = arena.add_subscriber(Start::Now);
    let recorded = of_kind(&tape, Kind::CERTIFICATE).remove(0);
    let (key, mut forged) = arena.key_log.open(&recorded).unwrap();
    let admission = &mut forged[HEADER + size_of::<(Signature, Certificate)>()..];
    admission[..16].copy_from_slice([id_of(newcomer), 1].map(u64::to_le_bytes).as_flattened());
    seal(&key, &mut forged);
    for datagram in [of_kind(&tape, Kind::BEACON).remove(0), recorded, forged] {
        arena.network.inject(arena.now, Path { from: 0, to: newcomer, rail: 0 }, datagram);
        arena.run_for(60 * MILLISECOND);
        assert!(!arena.hearer(newcomer).subscription.wants_polls());
    }
    assert_eq!(arena.notices(newcomer, "cannot prove the shared key"), 1);
}

#[test]
fn replayed_reports_draw_no_signature_and_recorded_beacons_keep_no_publisher_out() {
    let mut arena = Arena::new(1, Style::default());
    let tape = record(&mut arena);
    arena.add_subscriber(Start::Now);
    for _ in 0..100 {
        let host = arena.add_publisher("past");
        arena.run_for(MICROSECOND);
        arena.members[host].part = Part::Gone;
    }
    arena.run_for(MILLISECOND);
    let living = arena.add_publisher("feed");
    arena.run_for(10 * MILLISECOND);
    assert_eq!(arena.account(0, living).told, [JOINED]);

    let certificates = of_kind(&tape, Kind::CERTIFICATE).len();
    for report in of_kind(&tape, Kind::REPORT) {
        arena.network.inject(arena.now, Path { from: 0, to: living, rail: 0 }, report);
    }
    arena.run_for(MILLISECOND);
    assert_eq!((certificates, of_kind(&tape, Kind::CERTIFICATE).len()), (1, 1));

    arena.run_for(3 * TIMEOUT);
    let beacons = of_kind(&tape, Kind::BEACON);
    tape.take();
    for beacon in beacons {
        arena.network.inject(arena.now, Path { from: living, to: 0, rail: 0 }, beacon);
    }
    arena.run_for(60 * MILLISECOND);
    assert!(tape.take().iter().all(|(_, datagram)| header(datagram).epoch() == id_of(living)));
}

#[test]
fn what_a_dropped_key_has_forged_keeps_no_publisher_alive() {
    let mut arena = audience(Style::default(), 1);
    let tape = record(&mut arena);
    (0..=1).for_each(|host| arena.set_keys(host, &[KEY, NEW_KEY]));
    arena.publish(0, 1, 200);
    arena.run_for(100 * MILLISECOND);
    arena.members[0].part = Part::Gone;
    arena.set_keys(1, &[NEW_KEY]);
    let (key, mut data) = arena.key_log.open(&of_kind(&tape, Kind::DATA)[0]).unwrap();
    for step in 1..=20 {
        data[16..24].copy_from_slice(&(step * 1000_u64).to_le_bytes());
        let mut forged = data.clone();
        seal(&key, &mut forged);
        arena.network.inject(arena.now, Path { from: 0, to: 1, rail: 0 }, forged);
        arena.run_for(TIMEOUT / 15);
    }
    assert_eq!(arena.account(1, 0).told, [JOINED, Told::Failed(Cause::Dead)]);
}

#[test]
fn a_caller_with_another_key_is_told_so_in_answers_that_are_few_and_short() {
    let mut arena = Arena::new(1, Style { is_unicast: true, ..Style::default() });
    let tape = record(&mut arena);
    arena.add_publisher("feed");
    arena.style.key = NEW_KEY;
    (0..10).for_each(|_| _ = arena.add_subscriber(Start::Now));
    arena.run_for(100 * MILLISECOND);
    let (calls, answers) = (of_kind(&tape, Kind::CALL), of_kind(&tape, Kind::BEACON));
    assert!(calls.len() >= 50 && answers.len() <= 10 && answers[0].len() < calls[0].len());
    assert_eq!([0, 1].map(|host| arena.notices(host, "another key")), [1, 1]);
}

#[test]
fn datagrams_of_version_1_are_counted_and_named_once() {
    let mut arena = audience(Style::default(), 1);
    let mut old = vec![0; 24];
    old[8..10].copy_from_slice(&[1, Kind::DATA]);
    for to in [0, 1] {
        let path = Path { from: 1 - to, to, rail: 0 };
        (0..3).for_each(|_| arena.network.inject(arena.now, path, old.clone()));
        arena.run_for(MILLISECOND);
        let both = "version 1 of the multicast protocol, and this end version 2";
        assert_eq!((arena.count(to, Counter::GroupMalformed), arena.notices(to, both)), (3, 1));
    }
}
