//! The broadcast ring and its control block. Waking a reader that sleeps is left out: that rests on
//! a wait of 20 µs in place of a fence, and loom has no time.

use loom::thread;

use crate::base::{Mirror, SharedRegion};
use crate::broadcast::{BroadcastReader, BroadcastWriter, Read};
use crate::control_block::{ControlBlock, SlotField};
use crate::models::explore;
use crate::os::fd::OwnedFd;
use crate::sync::atomic::Ordering::{Acquire, Relaxed};
use crate::wire::group::Point;

/// Four messages make a lap.
const LEN: usize = 24;
const STRIDE: u64 = 32;

/// The writer's end and a reader's.
fn control_blocks() -> [ControlBlock; 2] {
    let (ours, file) = ControlBlock::create(false).expect("a control block");
    [ours, ControlBlock::open(&file, false).expect("a control block")]
}

/// As a publisher that never waits does it.
fn publish(ring: &mut BroadcastWriter, control: &ControlBlock, sequence: u8) {
    let end = ring.end_of(LEN);
    if end >= ring.zeroed() {
        let until = (end + 1).next_multiple_of(64);
        control.set_floor(until.saturating_sub(ring.size()));
        ring.zero(end, until);
    }
    ring.append(LEN, end, 0, |body| body.fill(sequence));
}

/// Reads the message `sequence`, which must be whole if it is there.
fn read(control: &ControlBlock, sequence: u8) -> Read {
    let (ring, mut body) = (BroadcastReader::open(&OwnedFd, false).expect("a ring"), [0; LEN]);
    let read = ring.read(control, u64::from(sequence - 1) * STRIDE, 0, |len| &mut body[..len]);
    assert!(!matches!(read, Read::Corrupt));
    assert!(!matches!(read, Read::Message(_)) || body == [sequence; LEN], "{body:?}");
    read
}

#[test]
fn a_message_is_read_whole_or_not_at_all_as_it_is_written_and_as_it_is_overwritten() {
    // The fourth is written during the read, and the fifth over the first.
    for sequence in [1, 4, 5] {
        explore(3, move || {
            let (_region, [ours, theirs]) = (SharedRegion::zeroed(), control_blocks());
            let (mut ring, _) = BroadcastWriter::create(Mirror::SIZE, false).expect("a ring");
            (1..=3).for_each(|sequence| publish(&mut ring, &ours, sequence));
            let writer =
                thread::spawn(move || (4..=5).for_each(|it| publish(&mut ring, &ours, it)));
            // A reader comes to a header only by the one before.
            if sequence < 5 || matches!(read(&theirs, 4), Read::Message(STRIDE)) {
                read(&theirs, sequence);
            }
            writer.join().expect("the writer");
            assert!(matches!(read(&theirs, 1), Read::Halted));
            assert!(matches!(read(&theirs, 5), Read::Message(STRIDE)));
        });
    }
}

#[test]
fn a_reader_that_learns_of_the_end_finds_the_last_message() {
    explore(3, || {
        let (_region, [ours, theirs]) = (SharedRegion::zeroed(), control_blocks());
        let (mut ring, _) = BroadcastWriter::create(Mirror::SIZE, false).expect("a ring");
        let writer = thread::spawn(move || {
            publish(&mut ring, &ours, 1);
            ours.set_last(2);
        });
        assert!(theirs.last() == 0 || matches!(read(&theirs, 1), Read::Message(STRIDE)));
        writer.join().expect("the writer");
    });
}

#[test]
fn a_resume_point_is_never_made_of_two() {
    explore(3, || {
        let (_region, [ours, theirs]) = (SharedRegion::zeroed(), control_blocks());
        let point = |sequence| Point { position: (sequence - 1) * STRIDE, sequence };
        let writer = thread::spawn(move || (2..=3).for_each(|it| ours.set_resume(point(it))));
        assert!(
            theirs.resume().is_none_or(|[position, sequence]| point(sequence).position == position)
        );
        writer.join().expect("the writer");
    });
}

#[test]
fn a_reader_that_finds_its_slot_finds_its_start_there() {
    explore(3, || {
        let (_region, [ours, theirs]) = (SharedRegion::zeroed(), control_blocks());
        let start = Point { position: STRIDE, sequence: 2 };
        let writer = thread::spawn(move || ours.admit(0, 7, start, 1, start.sequence));
        if theirs.slot(0, SlotField::Owner).load(Acquire) == 7 {
            let flags = theirs.slot(0, SlotField::Flags).load(Relaxed);
            assert_eq!((theirs.progress(0), flags), (Some(start), 1));
        }
        writer.join().expect("the writer");
    });
}
