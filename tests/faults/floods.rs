//! Many processes flood a receiver that posts no receives.

use spinwire::{Cause, Event, Outcome, Peer, Selector};

use crate::process::{Process, Stage, alone, memory};
use crate::support::{PATIENCE, accepted, with};
use crate::talker::{Talker, bytes, says};
use crate::{TIMEOUT, on_each_link};

const SENDERS: usize = 8;
const LEN: usize = 4000;
const LAST: u64 = u64::MAX;

/// Sends as many messages as it is told, and then one with the last tag.
fn flooder(stage: Stage) {
    let (mut talker, peer) = stage.join();
    let count = u64::from_le_bytes(stage.line.hear().try_into().unwrap());
    for tag in (0..count).chain([LAST]) {
        talker.until(|it| accepted(it.send_tagged(peer, tag, bytes(tag as usize, LEN))));
    }
    // A close would have the receiver take the bytes, up to the cap.
    talker.until(|_| stage.line.has_news());
    stage.line.expect("close");
    stage.line.say(talker.count("sends_refused").to_le_bytes());
    talker.close(peer, PATIENCE).unwrap();
}

fn meet_flooders(stage: &Stage) -> (Talker, [Process; SENDERS], [Peer; SENDERS]) {
    let parking = with(stage.settings.clone(), &[("idle", "park")]);
    let senders = [(); SENDERS].map(|()| Process::spawn(&parking, flooder));
    let mut receiver = Talker::start(&stage.settings);
    let peers = senders.each_ref().map(|sender| sender.line.meet(&mut receiver));
    (receiver, senders, peers)
}

fn drain(receiver: &mut Talker, peer: Peer, tags: impl Iterator<Item = u64>) {
    let tags: Vec<_> = tags.collect();
    for tags in tags.chunks(500) {
        let post = |_| receiver.post_receive(Selector::any().source(peer), vec![0; LEN]).unwrap();
        let receives: Vec<_> = tags.iter().map(post).collect();
        for (receive, &tag) in receives.into_iter().zip(tags) {
            let completion = receiver.end_of(receive);
            assert!(matches!(completion.outcome, Outcome::Received(status) if status.tag == tag));
            assert!(completion.data() == bytes(tag as usize, LEN));
        }
    }
}

#[test]
fn memory_stays_under_the_cap_and_a_message_behind_the_flood_is_received() {
    const CAP: usize = 32 << 20;
    const EACH: u64 = 3500;
    on_each_link(|settings| {
        alone(&with(settings, &[("unexpected_bytes", "32MiB"), ("mtu", "4KiB")]), |stage| {
            let (mut receiver, senders, peers) = meet_flooders(&stage);
            let before = memory("VmRSS");
            senders.iter().for_each(|sender| sender.line.say(EACH.to_le_bytes()));
            for peer in peers {
                let last = Selector::new(LAST).source(peer);
                let receive = receiver.post_receive(last, vec![0; LEN]).unwrap();
                assert!(receiver.end_of(receive).data() == bytes(LAST as usize, LEN));
            }
            assert_eq!(receiver.count("unexpected_messages"), SENDERS as u64 * EACH);
            assert!(SENDERS * EACH as usize * LEN > 3 * CAP);
            let grown = memory("VmHWM") - before;
            assert!(grown < CAP, "{grown}");
            peers.into_iter().for_each(|peer| drain(&mut receiver, peer, 0..EACH));
            senders.iter().for_each(|sender| sender.line.say("close"));
            senders.into_iter().for_each(Process::finish);
        });
    });
}

#[test]
fn at_the_cap_on_headers_the_heaviest_is_named_and_all_else_still_flows() {
    const COUNTS: [u64; SENDERS] = [700, 700, 700, 3000, 700, 700, 700, 700];
    const HEAVIEST: usize = 3;
    on_each_link(|settings| {
        let capped = [("unexpected_messages", "2000"), ("held_packets", "256")];
        alone(&with(settings, &capped), |stage| {
            let (mut receiver, senders, peers) = meet_flooders(&stage);
            senders[HEAVIEST].line.say(COUNTS[HEAVIEST].to_le_bytes());
            receiver.until(|it| it.count("unexpected_messages") > 1000);
            for (index, sender) in senders.iter().enumerate().filter(|&(it, _)| it != HEAVIEST) {
                sender.line.say(COUNTS[index].to_le_bytes());
            }
            let behind = Selector::new(LAST).source(peers[HEAVIEST]);
            let behind = receiver.post_receive(behind, vec![0; LEN]).unwrap();
            receiver.has_one_notice(&["unexpected_messages", "post receives"]);
            says(&receiver.notices()[0], &[&peers[HEAVIEST].to_string()]);
            assert_eq!(receiver.count("unexpected_heaviest_peer"), peers[HEAVIEST].index() as u64);

            receiver.turn_for(TIMEOUT / 3);
            receiver.converse(&mut Talker::start(&stage.settings), 100);
            let told = |event: &&Event| match event {
                Event::Down { failure, .. } => failure.cause() != Cause::Closed,
                _ => matches!(event, Event::UnexpectedFull { .. }),
            };
            let told: Vec<_> = receiver.events.iter().filter(told).collect();
            assert!(
                matches!(told[..], [Event::UnexpectedFull { heaviest, .. }] if *heaviest == peers[HEAVIEST])
            );
            // The last sixteenth is for senders that have few.
            assert!((1875..=2000).contains(&receiver.count("unexpected_messages")));
            says(receiver.wait(behind, TIMEOUT / 50).unwrap_err(), &["unexpected_messages"]);

            for (index, (peer, count)) in peers.into_iter().zip(COUNTS).enumerate() {
                drain(&mut receiver, peer, (0..count).chain((index != HEAVIEST).then_some(LAST)));
            }
            assert!(receiver.end_of(behind).data() == bytes(LAST as usize, LEN));
            senders.iter().for_each(|sender| sender.line.say("close"));
            assert_ne!(senders[HEAVIEST].line.hear(), 0u64.to_le_bytes());
            senders.into_iter().for_each(Process::finish);
        });
    });
}
