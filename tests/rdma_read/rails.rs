//! Hosts with two ports.

use spinwire::{Outcome, Worker};

use crate::cables::{Fault, received_on};
use crate::support::{counter, pattern, until, worker};
use crate::{Source, TAG, Went, how, on, pinned};

/// More parts than both rails have under way at once.
const LONG: usize = 24 << 20;

fn send_until_both_read(source: &mut Source, receiver: &mut Worker) {
    const LEN: usize = 256 << 10;
    until(|| {
        let before = ["veth0", "veth2"].map(received_on);
        source.send(receiver, LEN) == Went::Read
            && received_on("veth0") >= before[0] + LEN / 2
            && received_on("veth2") >= before[1] + LEN / 2
    });
}

#[test]
#[ignore = "needs the lab"]
fn every_rail_reads_and_takes_over_the_parts_of_one_that_fails() {
    let _second = Fault::second_cable();
    let on_both = |devices: [&str; 2]| on(devices[0]).device(devices).read_queue_pairs(1);
    let mut receiver = worker(on_both(["rxe0", "rxe2"]));
    let mut source = Source::new(on_both(["rxe1", "rxe3"]), &receiver);
    let (at_rest, bytes) = (pinned(), pattern(1, LONG));
    let mut cut = |end| {
        send_until_both_read(&mut source, &mut receiver);
        let before = counter(&mut receiver, "read_failures");
        let arrived = || received_on("veth0") + received_on("veth2");
        let went = how(&mut receiver, |receiver| {
            let send = source.worker.post_send(source.peer, TAG, bytes.clone()).unwrap();
            let (receive, start) = (receiver.post_receive(TAG, vec![0; LONG]).unwrap(), arrived());
            // As soon as either rail reads: one may be far ahead by the time that the other begins.
            until(|| {
                source.worker.poll();
                receiver.poll();
                arrived() > start + (64 << 10)
            });
            let _cut = Fault::down(end);
            let [sent, received] = source.finish(receiver, [send, receive]);
            assert!(sent.outcome == Outcome::Sent && received.data() == bytes, "{end}");
        });
        assert_eq!(pinned(), at_rest, "{end}");
        let failures = counter(&mut receiver, "read_failures") - before;
        // A slow emulator can outlast the device's retries on the other rail as well.
        assert!(went == Went::Read || failures > 1, "chunks, though only {end} failed");
        // A cut that came between two parts has shown nothing.
        went == Went::Read && failures > 0
    };
    for end in ["veth1", "veth2"] {
        assert!((0..16).any(|_| cut(end)), "no round had one rail fail under a READ");
    }
    send_until_both_read(&mut source, &mut receiver);
}
