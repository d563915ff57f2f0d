//! The queue between threads, on real ones.

use std::sync::Arc;

use spinwire_dataplane::worker::handoff::{byte_handoff, handoff};

#[test]
fn it_holds_exactly_its_capacity_and_drops_what_is_left() {
    let item = Arc::new(());
    let (writer, mut reader) = handoff(3);
    for _ in 0..5 {
        while writer.push(item.clone()).is_ok() {}
        assert_eq!(Arc::strong_count(&item), 1 + 3);
        assert!(reader.peek().is_some() && reader.pop().is_some());
    }
    drop((writer, reader));
    assert_eq!(Arc::strong_count(&item), 1);
}

#[test]
fn the_items_of_each_writer_come_once_whole_and_in_order() {
    const EACH: usize = 5_000;
    let (writer, mut reader) = handoff::<(usize, [usize; 20])>(64);
    let mut next = [0; 3];
    std::thread::scope(|scope| {
        for source in 0..next.len() {
            let writer = writer.clone();
            scope.spawn(move || {
                for number in 0..EACH {
                    while writer.push((source, [number; 20])).is_err() {
                        std::thread::yield_now();
                    }
                }
            });
        }
        while next != [EACH; 3] {
            match reader.pop() {
                Some((source, item)) => {
                    assert_eq!(item, [next[source]; 20]);
                    next[source] += 1;
                }
                None => std::thread::yield_now(),
            }
        }
    });
    assert!(reader.pop().is_none());
}

#[test]
fn claims_are_read_in_their_order_and_an_aborted_one_is_dropped_and_passed_over() {
    let item = Arc::new(());
    let (writer, mut reader) = handoff::<(u8, Option<Arc<()>>)>(3);
    for _ in 0..5 {
        let [first, aborted, last] = [1, 2, 3].map(|number| {
            let mut claim = writer.claim().unwrap();
            *claim = (number, Some(item.clone()));
            claim
        });
        assert!(writer.claim().is_none());
        last.commit();
        drop(aborted);
        assert!(reader.pop().is_none() && Arc::strong_count(&item) == 1 + 2);
        first.commit();
        assert!(std::iter::from_fn(|| reader.pop()).map(|it| it.0).eq([1, 3]));
    }
    drop(writer.claim());
    writer.push((4, Some(item.clone()))).unwrap();
    drop((writer, reader));
    assert_eq!(Arc::strong_count(&item), 1);
}

#[test]
fn items_of_any_length_are_aligned_and_touch_neither_their_stamp_nor_each_other() {
    for len in [0, 1, 55, 56, 57, 64, 120, 121, 5000] {
        let (writer, mut reader) = byte_handoff(3, len);
        for lap in 0..4 {
            let bytes = [0xff, lap, 0x80];
            for byte in bytes {
                let mut claim = writer.claim().unwrap();
                assert_eq!((claim.len(), claim.as_ptr().addr() % 64), (len, 0));
                claim.fill(byte);
                claim.commit();
            }
            assert!(writer.claim().is_none());
            for byte in bytes {
                assert_eq!(reader.peek().unwrap(), vec![byte; len]);
                assert!(reader.release());
            }
            assert!(reader.peek().is_none() && !reader.release());
        }
    }
}
