//! What a few threads do with each. Loom reports any two accesses to a cell that are not ordered.

use loom::cell::UnsafeCell;
use loom::thread;
use real::sync::Arc;
use real::vec::Vec;

use crate::base::SharedRegion;
use crate::claims::Claims;
use crate::gate::gate;
use crate::handoff::handoff;
use crate::ring::{Consumer, Place, Producer, footprint};

pub fn cells(count: usize) -> Arc<Vec<UnsafeCell<()>>> {
    Arc::new((0..count).map(|_| UnsafeCell::new(())).collect())
}

pub fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

#[test]
fn a_ring_gives_each_record_once_and_whole_as_it_wraps() {
    const CAPACITY: usize = 256;
    // The fifth lies where the first did, and a later header where a body was.
    const LENS: [usize; 6] = [56, 56, 56, 56, 8, 8];
    explore(3, || {
        let region = Arc::new(SharedRegion::zeroed());
        let words = footprint(CAPACITY);
        let place = Place { records: 0, capacity: CAPACITY, progress: words, signals: words + 16 };
        let (mut producer, mut consumer) =
            (Producer::new(&region, place), Consumer::new(&region, place));
        let (lines, start) = (cells(region.size() / 16), region.as_ptr().addr());
        let written = lines.clone();
        let writer = thread::spawn(move || {
            let fits = |&(label, &len): &(usize, &usize)| {
                producer.write(1, label as u32, len, |body| {
                    written[(body.as_ptr().addr() - start) / 16].with_mut(|_| body[..8].fill(0xff));
                    body[8..].chunks_mut(8).take(3).for_each(|word| word.fill(0xff));
                })
            };
            LENS.iter().enumerate().take_while(fits).count()
        });
        let mut next = 0;
        let mut read = || {
            let read = consumer.read(usize::MAX, |record| {
                lines[(record.body.as_ptr().addr() - start) / 16].with(|_| ());
                assert_eq!((record.header.label(), record.body.len()), (next as u32, LENS[next]));
                next += 1;
                true
            });
            read.expect("no old body is taken for a header");
        };
        read();
        read();
        let sent = writer.join().expect("the writer");
        // A read ends with the lap.
        read();
        read();
        // An old body would show only to a read that starts on it.
        read();
        assert!(sent >= 3 && next == sent);
    });
}

#[test]
fn a_buffer_is_given_back_only_when_the_sender_can_write_no_more() {
    const CHUNKS: u32 = 2;
    explore(4, || {
        let region = Arc::new(SharedRegion::zeroed());
        let (ours, theirs) = (Claims::new(&region, 0), Claims::new(&region, 0));
        let buffer = cells(CHUNKS as usize);
        let remote = buffer.clone();
        ours.open(1);
        let sender = thread::spawn(move || {
            while let Some(chunk) = theirs.claim(1, CHUNKS) {
                remote[chunk as usize].with_mut(|_| ());
                theirs.report(true);
            }
        });
        let mine = ours.claim(1, CHUNKS).inspect(|&chunk| buffer[chunk as usize].with_mut(|_| ()));
        let claimed = ours.close();
        let is_free = || u32::from(mine.is_some()) + ours.reports().0 == claimed;
        if is_free() {
            buffer.iter().for_each(|chunk| chunk.with_mut(|_| ()));
            ours.open(2);
            sender.join().expect("the sender");
            assert_eq!(ours.claim(2, CHUNKS), Some(0), "a late sender takes nothing of the next");
        } else {
            sender.join().expect("the sender");
            assert!(is_free());
        }
    });
}

#[test]
fn the_owner_and_a_rescuer_are_never_inside_together() {
    explore(3, || {
        let (mut owner, visitor) = gate(UnsafeCell::new(())).expect("a gate");
        let touch = |inside: &mut UnsafeCell<()>| inside.with_mut(|_| ());
        owner.run(touch).expect("the owner always gets in");
        let rescuer = thread::spawn(move || {
            visitor.visit(touch);
            visitor.visit(touch);
            visitor
        });
        owner.run(touch).expect("the owner always gets in");
        owner.run(touch).expect("the owner always gets in");
        let visitor = rescuer.join().expect("the rescuer");
        assert!(visitor.visit(touch).is_some(), "an idle owner does not keep a rescuer out");
    });
}

#[test]
fn an_exit_takes_the_value_only_from_an_owner_that_is_outside_and_stays_so() {
    explore(3, || {
        let (mut owner, visitor) = gate(Arc::new(UnsafeCell::new(()))).expect("a gate");
        let touch = |inside: &mut Arc<UnsafeCell<()>>| inside.with_mut(|_| ());
        owner.run(touch).expect("the owner always gets in");
        let exit = thread::spawn(move || {
            let mut seizure = visitor.seize()?;
            let real::task::Poll::Ready(Some(mut value)) = seizure.take() else { return None };
            touch(&mut value);
            Some(value)
        });
        owner.run(touch);
        owner.run(touch);
        let kept = owner.take();
        assert!(exit.join().expect("the exit").is_none() || kept.is_none());
    });
}

#[test]
fn two_writers_reuse_a_slot_only_after_the_reader_and_lose_no_item() {
    explore(2, || {
        let _region = SharedRegion::zeroed();
        let (writer, mut reader) = handoff(2);
        // Full, so that a writer learns of room from the reader or from the other writer.
        assert_eq!([0, 1].map(|item| writer.push(item)), [Ok(()); 2]);
        let writers = [2, 3].map(|item| {
            let writer = writer.clone();
            thread::spawn(move || writer.push(item).is_ok().then_some(item))
        });
        let mut items: Vec<_> = (0..4).filter_map(|_| reader.pop()).collect();
        let pushed = writers.map(|writer| writer.join().expect("a writer"));
        items.extend((0..4).filter_map(|_| reader.pop()));
        items[2..].sort_unstable();
        assert!(items.into_iter().eq((0..2).chain(pushed.into_iter().flatten())));
    });
}

#[test]
fn an_aborted_claim_hides_no_item_and_its_slot_is_reused_only_after_it() {
    explore(2, || {
        let _region = SharedRegion::zeroed();
        let (writer, mut reader) = handoff::<u8>(1);
        let other = writer.clone();
        let aborter = thread::spawn(move || other.claim().into_iter().for_each(|mut it| *it = 9));
        let pusher = thread::spawn(move || writer.push(1).is_ok().then_some(1));
        let mut items: Vec<_> = (0..2).filter_map(|_| reader.pop()).collect();
        aborter.join().expect("the aborter");
        let pushed = pusher.join().expect("the pusher");
        items.extend(reader.pop());
        assert!(items.into_iter().eq(pushed));
    });
}
