use spinwire::{SendError, SharedPool, Unsent};

use crate::every_path;
use crate::support::{PATIENCE, Pair, counter, pattern, settings, until};

/// False is back-pressure, of the pool or of the peer.
fn try_send(pair: &mut Pair, pool: &mut SharedPool, message: &[u8]) -> bool {
    let Some(mut buffer) = pool.take() else { return false };
    buffer.truncate(message.len());
    buffer.copy_from_slice(message);
    match pair.near.send_shared(pair.to_far, 0, buffer) {
        Err(Unsent { error: SendError::Busy, .. }) => false,
        sent => sent.map(|_| true).unwrap(),
    }
}

#[test]
fn shared_messages_keep_their_order_among_others_on_every_path() {
    let message = |index: usize| pattern(index, [0, 8, 5000, 300_000][index % 4]);
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let mut pool = pair.near.shared_pool(300_000, 3).unwrap();
        let (mut sent, mut received) = (0, 0);
        until(|| {
            sent += usize::from(match sent % 5 {
                _ if sent == 200 => false,
                0 => pair.near.send(pair.to_far, 0, &message(sent)).is_ok(),
                _ => try_send(&mut pair, &mut pool, &message(sent)),
            });
            pair.near.poll();
            pair.far.poll_with(|_, arrived| {
                assert!(arrived.data() == message(received), "message {received}");
                received += 1;
            });
            received == 200 && pool.available() == 3
        });
    }
}

#[test]
fn a_pool_is_mapped_only_on_one_host_and_where_direct_copies_are_allowed() {
    for (settings, expected) in every_path().into_iter().zip([true, false, false]) {
        let mut pair = Pair::new(settings);
        let mut pool = pair.near.shared_pool(64, 1).unwrap();
        assert_eq!(pair.near.share_pool(pair.to_far, &pool, PATIENCE).unwrap(), expected);
        assert!(try_send(&mut pair, &mut pool, b"first"));
        assert_eq!(counter(&mut pair.near, "messages_lent"), u64::from(expected));
    }
}

#[test]
fn lending_begins_by_itself() {
    let mut pair = Pair::new(settings("shm"));
    let mut pool = pair.near.shared_pool(64, 1).unwrap();
    pair.far.on_message(0, |_, message| assert_eq!(message.data(), b"tick"));
    pair.until(|pair| {
        try_send(pair, &mut pool, b"tick") && counter(&mut pair.near, "messages_lent") > 0
    });
}

#[test]
fn a_buffer_comes_back_only_when_its_message_is_taken_or_never_can_be() {
    for takes in [true, false] {
        let mut pair = Pair::new(settings("shm"));
        let mut pool = pair.near.shared_pool(64, 1).unwrap();
        assert!(pair.near.share_pool(pair.to_far, &pool, PATIENCE).unwrap());
        assert!(try_send(&mut pair, &mut pool, b"only"));
        // The receiver can still have the message after this.
        pair.near.abort(pair.to_far);
        let mut offers = 0;
        until(|| {
            pair.near.poll();
            pair.far.poll_with(|_, message| {
                offers += 1;
                message.put_back();
            });
            offers >= 1000
        });
        assert!(pool.take().is_none());
        let mut taken = Vec::new();
        match takes {
            true => _ = pair.far.poll_with(|_, message| message.move_into(&mut taken)),
            false => pair.far.abort(pair.to_near),
        }
        pair.until(|_| pool.available() == 1);
        assert_eq!(taken, if takes { &b"only"[..] } else { b"" });
    }
}

#[test]
fn a_message_outlives_its_pool_and_its_senders_worker() {
    let mut pair = Pair::new(settings("shm"));
    let mut pool = pair.near.shared_pool(1 << 20, 2).unwrap();
    assert!(pair.near.share_pool(pair.to_far, &pool, PATIENCE).unwrap());
    assert!(try_send(&mut pair, &mut pool, &pattern(1, 1 << 20)));
    let Pair { near, mut far, .. } = pair;
    drop((pool, near));
    // Time for the receiver to notice both.
    std::thread::sleep(std::time::Duration::from_millis(100));
    let mut taken = Vec::new();
    until(|| far.poll_with(|_, message| message.move_into(&mut taken)) > 0 && !taken.is_empty());
    assert!(taken == pattern(1, 1 << 20));
}

#[test]
fn a_handlers_message_that_finds_the_ring_full_outlives_its_pool() {
    let mut pair = Pair::new(settings("shm"));
    let mut pool = pair.near.shared_pool(4, 1).unwrap();
    assert!(pair.near.share_pool(pair.to_far, &pool, PATIENCE).unwrap());
    let mut buffer = pool.take();
    buffer.as_mut().unwrap().copy_from_slice(b"last");
    drop(pool);
    pair.far.send(pair.to_near, 0, b"").unwrap();
    until(|| {
        pair.near.poll_with(|sender, message| {
            (0..100).for_each(|_| _ = sender.send(message.peer(), 1, &[0; 8000]).unwrap());
            sender.send_shared(message.peer(), 0, buffer.take().unwrap()).unwrap();
        });
        buffer.is_none()
    });
    let mut last = Vec::new();
    until(|| {
        pair.near.poll();
        pair.far.poll_with(|_, message| message.move_into(&mut last));
        pair.far.counters();
        last == b"last"
    });
}
