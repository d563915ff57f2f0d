//! Handles that belong to one worker, the words that come with operations, and events.

use spinwire::{Buffer, Cause, Error, Event, Outcome, SendError};

use crate::support::{PATIENCE, Pair, counter, settings, until, worker};

#[test]
fn the_handles_of_one_worker_do_nothing_on_another() {
    let (mut one, mut other) = (Pair::new(settings("shm")), Pair::new(settings("shm")));
    assert_eq!(one.to_far.index(), other.to_far.index());
    assert!(matches!(other.near.send(one.to_far, 0, b"astray"), Err(SendError::Failed(_))));
    assert!(other.near.flush(one.to_far, PATIENCE).is_err());
    other.near.abort(one.to_far);

    let [ours, theirs] =
        [&mut one.near, &mut other.near].map(|it| it.post_receive(1, vec![0; 8]).unwrap());
    assert_eq!(ours.index(), theirs.index());
    assert!(!other.near.cancel(ours) && !other.near.set_user_data(ours, 1));
    assert!(matches!(other.near.wait(ours, PATIENCE), Err(Error::UnknownOperation)));

    one.near.send_tagged(one.to_far, 2, b"claimed").unwrap();
    one.until(|pair| pair.far.probe(2).is_some());
    let rejected = other.far.post_claimed(one.far.claim(2).unwrap(), vec![0; 8]).unwrap_err();
    assert_eq!(rejected.buffer.len(), 8);

    other.far.send_tagged(other.to_near, 1, b"intact").unwrap();
    assert_eq!(other.near.wait(theirs, PATIENCE).unwrap().data(), b"intact");
}

#[test]
fn each_completion_brings_its_word_to_the_sink() {
    for link in ["shm", "udp"] {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings(link));
        let buffer = |len, word| Buffer::from(vec![1; len]).user_data(word);
        for (word, len) in [(10, 8), (20, 100_000)] {
            near.post_send(to_far, word, buffer(len, word)).unwrap();
            near.post_active(to_far, 0, buffer(len, word + 1)).unwrap();
            far.post_receive(word, buffer(len, word + 2)).unwrap();
        }
        let cancelled = far.post_receive(0, vec![]).unwrap();
        assert!(far.set_user_data(cancelled, 30) && far.cancel(cancelled));
        far.on_message(0, |_, _| {});
        let mut words = Vec::new();
        until(|| {
            for worker in [&mut near, &mut far] {
                let polled = worker.poll_completions(|completion| {
                    assert!(!matches!(completion.outcome, Outcome::Failed(_)));
                    words.push(completion.user_data);
                });
                polled.unwrap();
            }
            words.len() == 7
        });
        words.sort_unstable();
        assert_eq!(words, [10, 11, 12, 20, 21, 22, 30]);
        assert!(near.next_completion().is_none() && far.next_completion().is_none());
    }
}

#[test]
fn no_down_is_dropped_however_many_events_wait() {
    const PEERS: usize = 17_000;
    let (mut near, far) = (worker(settings("udp")), worker(settings("udp")));
    let abort = |_| {
        let peer = near.peer(&far.address()).unwrap();
        near.abort(peer);
        peer
    };
    let peers: Vec<_> = (0..PEERS).map(abort).collect();
    let downs = std::iter::from_fn(|| near.next_event()).map(|event| match event {
        Event::Down { peer, failure, .. } if failure.cause() == Cause::Aborted => peer,
        other => panic!("{other:?}"),
    });
    assert!(downs.eq(peers));
    assert_eq!(counter(&mut near, "events_dropped"), 0);
}
