//! Both queues against lists that are searched from the front.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::base::new_peer;
use crate::protocol::Operation;

/// The rule of matching, stated a second time and bit by bit.
fn fits(pattern: &Pattern, label: &Label) -> bool {
    let agrees =
        |bit: u32| pattern.ignore >> bit & 1 == 1 || pattern.tag >> bit & 1 == label.tag >> bit & 1;
    pattern.context == label.context
        && [Peer::NOBODY, label.source].contains(&pattern.source)
        && (0..64).all(agrees)
}

fn take_first<E>(list: &mut Vec<E>, wanted: impl Fn(&E) -> bool) -> Option<E> {
    list.iter().position(wanted).map(|place| list.remove(place))
}

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Receive(Pattern),
    Probe(Pattern),
    Cancel(usize),
    Discard(usize),
    Fail(Peer),
}

/// Two generations of a slot hash alike, so collisions are tested too.
fn peer() -> impl Strategy<Value = Peer> {
    (0..2u32, 1..3u32).prop_map(|(index, generation)| new_peer(index, generation))
}

fn tag() -> impl Strategy<Value = u64> {
    (0..8u64, 0..2u64).prop_map(|(low, high)| high << 63 | low)
}

fn pattern(masks: usize) -> impl Strategy<Value = Pattern> {
    let ignore = prop::sample::select(&[0, 1, u64::MAX, 1 << 63, 2, 6, 5][..masks]);
    (0..2u32, prop_oneof![4 => peer(), 1 => Just(Peer::NOBODY)], tag(), ignore)
        .prop_map(|(context, source, tag, ignore)| Pattern { context, source, tag, ignore })
}

/// A run of steps that leans towards messages or towards receives, so that queues fill and drain.
fn phase() -> impl Strategy<Value = Vec<Step>> {
    (1..40u32, 1..=7usize).prop_flat_map(|(arrivals, masks)| {
        let label = (0..2u32, peer(), tag()).prop_map(|(context, source, tag)| Label {
            context,
            source,
            tag,
        });
        let step = prop_oneof![
            4 * arrivals => label.prop_map(Step::Arrive),
            4 * (40 - arrivals) => pattern(masks).prop_map(Step::Receive),
            30 => pattern(masks).prop_map(Step::Probe),
            8 => any::<usize>().prop_map(Step::Cancel),
            8 => any::<usize>().prop_map(Step::Discard),
            1 => peer().prop_map(Step::Fail),
        ];
        prop::collection::vec(step, 0..200)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_queues_agree_with_linear_lists(phases in prop::collection::vec(phase(), 1..8)) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut receives: Vec<(Pattern, Operation)> = Vec::new();
        let mut messages: Vec<(Label, usize, Key)> = Vec::new();
        for (id, step) in phases.into_iter().flatten().enumerate() {
            match step {
                Step::Arrive(label) => {
                    let expected = take_first(&mut receives, |receive| fits(&receive.0, &label));
                    prop_assert_eq!(posted.take_match(&label), expected.map(|receive| receive.1));
                    if expected.is_none() {
                        messages.push((label, id, unexpected.insert(label, id)));
                    }
                }
                Step::Receive(pattern) => {
                    let expected = take_first(&mut messages, |message| fits(&pattern, &message.0));
                    let found = unexpected.try_take(&pattern, |_| id % 2 == 1).copied();
                    let found = found.or_else(|| unexpected.find(&pattern).map(|key| unexpected.remove(key)));
                    prop_assert_eq!(found, expected.map(|message| (message.0, message.1)));
                    if expected.is_none() {
                        // As in a worker, an index is used again once it is free.
                        let is_free = |&index: &usize| receives.iter().all(|it| it.1.index() != index);
                        let index = (0..).find(is_free).unwrap();
                        let operation = Operation::from_bits((id << 32 | index) as u64);
                        posted.insert(pattern, operation);
                        receives.push((pattern, operation));
                    }
                }
                Step::Probe(pattern) => {
                    let expected = messages.iter().find(|message| fits(&pattern, &message.0));
                    let found = unexpected.find(&pattern).map(|key| *unexpected.get(key));
                    prop_assert_eq!(found, expected.map(|message| (message.0, message.1)));
                }
                Step::Cancel(choice) if !receives.is_empty() => {
                    posted.remove(receives.remove(choice % receives.len()).1);
                }
                Step::Discard(choice) if !messages.is_empty() => {
                    let (label, id, key) = messages.remove(choice % messages.len());
                    prop_assert_eq!(unexpected.remove(key), (label, id));
                }
                Step::Fail(peer) => {
                    let directed = receives.extract_if(.., |receive| receive.0.source == peer);
                    let expected: Vec<_> = directed.map(|receive| receive.1).collect();
                    prop_assert_eq!(posted.take_from(peer), expected);
                }
                Step::Cancel(_) | Step::Discard(_) => {}
            }
            prop_assert_eq!((posted.len(), unexpected.len()), (receives.len(), messages.len()));
        }
        prop_assert!(posted.sources().eq(receives.iter().map(|it| it.0.source).filter(|&it| it != Peer::NOBODY)));
        prop_assert!(unexpected.iter().map(|(key, &(label, id))| (label, id, key)).eq(messages));
    }
}

#[test]
fn deep_queues_match_in_reverse_order() {
    let source = new_peer(3, 1);
    let label = |number: u64| Label { context: 0, source, tag: number << 8 | 0x55 };
    for (from, tag, ignore) in [(source, 0x55, 0), (Peer::NOBODY, 0x55, 0), (Peer::NOBODY, 0, 0xff)]
    {
        let pattern =
            |number: u64| Pattern { context: 0, source: from, tag: number << 8 | tag, ignore };
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        for number in 0..20_000 {
            posted.insert(pattern(number), Operation::from_bits(number));
            unexpected.insert(label(number), number);
        }
        for number in (0..20_000).rev() {
            assert_eq!(posted.take_match(&label(number)), Some(Operation::from_bits(number)));
            let key = unexpected.find(&pattern(number)).unwrap();
            assert_eq!(unexpected.remove(key).1, number);
        }
        assert!(posted.is_empty() && unexpected.is_empty());
    }
}
