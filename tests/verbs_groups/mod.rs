//! UD multicast through the public crate, from rxe1 to rxe0.

use spinwire::{Group, Publisher, PublisherOptions, Settings, Start, SubscriberOptions, Worker};

use crate::group::{Hearer, JOINED, offer};
use crate::process::KEY;
use crate::support::{counter, until, worker};
use crate::{Fault, on, run};

const ROUND: u64 = 28;

fn keyed(devices: &str) -> Settings {
    on("", &[("device", devices), ("send_buffers", "1024"), ("receive_depth", "64")]).key(KEY)
}

fn group(last: u8) -> Group {
    format!("239.1.2.{last}:7500").parse().unwrap()
}

/// Sends a round of numbered messages until every subscriber has them all, checked and in order.
fn carry(near: &mut Worker, publisher: Publisher, hearers: &mut [Hearer]) {
    let total = near.publisher_info(publisher).unwrap().next - 1 + ROUND;
    until(|| {
        near.poll();
        hearers.iter_mut().for_each(|hearer| _ = hearer.turn());
        let all_are_there =
            near.publisher_info(publisher).unwrap().subscribers.len() == hearers.len();
        all_are_there
            && offer(near, publisher, total) == total
            && hearers.iter().all(|hearer| hearer.next > total)
    });
    hearers.iter().for_each(|hearer| assert_eq!(hearer.told, [JOINED]));
}

#[test]
#[ignore = "needs the lab"]
fn a_group_reaches_two_subscribers_through_loss_and_is_left_again() {
    let is_joined = || run("ip maddr show dev veth0").contains("239.1.2.3");
    let mut near = worker(keyed("rxe1"));
    let publisher = near.publisher(group(3)).unwrap();
    let mut hearers = [(); 2].map(|()| Hearer::new(worker(keyed("rxe0")), group(3).into()));
    let fault = Fault::netem("loss 10%");
    until(|| {
        carry(&mut near, publisher, &mut hearers);
        counter(&mut near, "group_packets_resent") >= 3
    });
    drop(fault);
    assert!(is_joined());
    drop(hearers);
    until(|| !is_joined());
}

#[test]
#[ignore = "needs the lab"]
fn j3_a_replay_joins_the_live_feed_through_loss() {
    let (mut near, folder) = (worker(keyed("rxe1")), tempfile::tempdir().unwrap());
    let publisher =
        near.publisher(PublisherOptions::new(group(7)).history(64 << 10).journal(&folder)).unwrap();
    until(|| offer(&mut near, publisher, 200) == 200);
    let _fault = Fault::netem("loss 5%");
    let mut hearers =
        [Hearer::new(worker(keyed("rxe0")), SubscriberOptions::new(group(7)).start(Start::Oldest))];
    (0..2).for_each(|_| carry(&mut near, publisher, &mut hearers));
    assert!((100..=228).contains(&counter(&mut hearers[0].worker, "group_messages_replayed")));
}

/// The lab has one cable, so feed A crosses it one way and feed B the other.
#[test]
#[ignore = "needs the lab"]
fn either_of_two_feeds_on_two_devices_is_enough() {
    let mut near = worker(keyed("rxe1,rxe0"));
    let publisher = near.publisher(PublisherOptions::new(group(4)).feed_b(group(5))).unwrap();
    let options = SubscriberOptions::new(group(4)).feed_b(group(5));
    let mut hearers = [Hearer::new(worker(keyed("rxe0,rxe1")), options)];
    for dead in ["239.1.2.4", "239.1.2.5"] {
        run(&format!(
            "nft table ip feeds {{ chain in {{ type filter hook prerouting priority 0 ; \
             ip daddr {dead} counter drop ; }} ; }}"
        ));
        let _fault = Fault(vec!["nft delete table ip feeds".into()]);
        carry(&mut near, publisher, &mut hearers);
        assert!(!run("nft list table ip feeds").contains("packets 0 "));
    }
}

#[test]
#[ignore = "needs the lab"]
fn neither_end_is_taken_for_dead_while_it_is_inside_a_batch() {
    let timeout = std::time::Duration::from_secs(4);
    let [mut near, far] = ["rxe1", "rxe0"].map(|it| worker(keyed(it).peer_timeout(timeout)));
    let publisher = near.publisher(group(6)).unwrap();
    let mut hearers = [Hearer::new(far, group(6).into())];
    carry(&mut near, publisher, &mut hearers);
    for worker in [&mut near, &mut hearers[0].worker] {
        let batch = worker.batch(|_| {
            std::thread::sleep(timeout + timeout / 4);
            Ok(())
        });
        batch.unwrap();
    }
    carry(&mut near, publisher, &mut hearers);
    let has_left = |event| matches!(event, spinwire::Event::Unsubscribed { .. });
    assert!(!std::iter::from_fn(|| near.next_event()).any(has_left));
}
