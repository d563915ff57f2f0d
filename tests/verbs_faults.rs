//! Whole nodes whose adapters fail or change, under `tests/lab/with-soft-mlx5`.

#[path = "support/group.rs"]
mod group;
#[path = "support/process.rs"]
mod process;
#[path = "support/soft_mlx5.rs"]
mod soft_mlx5;
mod support;
#[path = "support/talker.rs"]
mod talker;

use std::time::Duration;

use group::{Hearer, JOINED, offer};
use soft_mlx5::Card;
use spinwire::{Cause, Group, Idle, Poller, Publisher, Settings, TimeSource, Worker};
use support::timing::{messages_arrive_meanwhile, publications_arrive_meanwhile, time_message};
use support::{PATIENCE, accepted, counter, until, with, worker};
use talker::{Talker, says};

const ROCE: &str = "link=roce";
/// Slow reads of the sender's buffers, loss, and failures of both kinds of queue.
const TROUBLED: &str = "late=200 loss=2 fail_one_in=300";

/// Runs `test` on the direct path and through libibverbs at once, with a device for each host.
fn on_each_path<const N: usize>(keys: [&str; N], test: impl Fn([Card; N], [Settings; N]) + Sync) {
    let run = |direct| {
        let small = [("send_buffers", "1024"), ("receive_depth", "256"), ("huge_pages", "false")];
        let common = with(support::settings("verbs"), &small).key(process::KEY).service_level(0);
        let common = common.peer_timeout(PATIENCE).mlx5_direct(direct);
        let cards = keys.map(Card::add);
        let settings = cards.each_ref().map(|card| common.clone().device([&card.name]));
        test(cards, settings);
    };
    std::thread::scope(|scope| {
        for (direct, path) in [(true, "mlx5"), (false, "libibverbs")] {
            let name = format!("{} on {path}", std::thread::current().name().unwrap());
            let thread = std::thread::Builder::new().name(name);
            thread.spawn_scoped(scope, move || run(direct)).unwrap();
        }
    });
}

fn await_notice(talker: &mut Talker, part: &str) {
    talker.until(|it| it.node.notices().concat().contains(part));
}

#[test]
#[ignore = "needs the software adapter"]
fn messages_arrive_intact_through_late_reads_loss_and_failed_queues() {
    for keys in ["", ROCE] {
        on_each_path([keys; 2], |cards, settings| {
            let [mut near, mut far] = settings.each_ref().map(Talker::start);
            cards.iter().for_each(|card| card.set(TROUBLED));
            // Resets are for failed receives, and the other restarts for failed sends.
            while cards[0].get("resets") < 2
                || near.count("verbs_queue_restarts") < u64::from(cards[0].get("resets")) + 2
            {
                near.converse(&mut far, 300);
            }
            assert_eq!(near.count("peers_connected"), 1);
        });
    }
}

#[test]
#[ignore = "needs the software adapter"]
fn a_connection_outlasts_a_port_that_goes_down_and_queue_pairs_that_break() {
    on_each_path([""; 2], |[card, _], settings| {
        let [mut near, mut far] = settings.each_ref().map(Talker::start);
        let (peer, _) = near.converse(&mut far, 50);
        for (fault, mend) in [("state=down", "state=up"), ("break=all", "event=reregister")] {
            card.set(fault);
            near.offer(peer, near.sent(peer) + 20);
            await_notice(&mut near, "went down");
            card.set(mend);
            assert_eq!(near.converse(&mut far, 100).0, peer);
        }
        assert_eq!(near.count("verbs_queue_restarts"), 2);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_connection_outlasts_a_restart_of_the_network_that_moves_its_gid() {
    let keys = ["link=roce gids=fe80::1,192.0.2.1", "link=roce gids=192.0.2.2"];
    on_each_path(keys, |[card, _], settings| {
        let [mut near, mut far] = settings.each_ref().map(Talker::start);
        let (peer, _) = near.converse(&mut far, 50);
        card.set("gids=fe80::1");
        near.offer(peer, 70);
        await_notice(&mut near, "has a new address");
        // The address is back before the neighbours answer.
        card.set("refuse_handles=3 gids=fe80::1,,192.0.2.1");
        assert_eq!(near.converse(&mut far, 100).0, peer);
        assert_eq!(card.get("refuse_handles"), 0);
        near.converse(&mut Talker::start(&settings[1]), 50);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn when_a_queue_pair_is_made_anew_its_peers_are_told_and_can_connect_again() {
    on_each_path([ROCE; 2], |[card, _], settings| {
        // The first to notice is in turn each end.
        for sender in [0, 1] {
            let mut ends = settings.each_ref().map(Talker::start);
            let [near, far] = &mut ends;
            let peers: [_; 2] = near.converse(far, 50).into();
            card.set("refuse_reset=1 break=all");
            await_notice(near, "has replaced a queue pair");
            ends[sender].set_peer_timeout(peers[sender], Duration::from_secs(2)).unwrap();
            ends[sender].offer(peers[sender], 55);
            until(|| {
                ends.iter_mut().for_each(Talker::turn);
                ends.iter().zip(peers).all(|(end, peer)| !end.failures(peer).is_empty())
            });
            let [near, far] = &mut ends;
            assert_eq!(
                [near.down(peers[0]).cause(), far.down(peers[1]).cause()],
                [Cause::Unreachable; 2]
            );
            near.converse(far, 100);
        }
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_parked_worker_repairs_its_queue_pairs_as_soon_as_the_device_lets_it() {
    on_each_path([""; 2], |[card, _], [parked, other]| {
        let (mut parked, mut other) = (worker(parked.idle(Idle::Park)), worker(other));
        parked.on_message(0, |_, _| {});
        let peer = other.connect(&parked.address()).unwrap();
        let _poller = Poller::spawn(parked, None, |_| 0).unwrap();
        let mut greet = || {
            assert!(accepted(other.send(peer, 0, b"hello")));
            other.flush(peer, PATIENCE).unwrap();
        };
        greet();
        card.set("break_silently=all");
        greet();
        let queries = card.get("queries");
        card.set("refuse_reset=1 refuse_create=1 break=all");
        until(|| card.get("queries") >= queries + 2);
        std::thread::sleep(Duration::from_millis(300));
        card.set("refuse_reset=0");
        greet();
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_device_that_is_lost_fails_its_peers_and_says_why() {
    on_each_path([""; 2], |[card, _], settings| {
        let [mut near, mut far] = settings.each_ref().map(Talker::start);
        let (peer, _) = near.converse(&mut far, 50);
        card.set("refuse_reset=1 refuse_create=1 break_silently=all event=device_fatal");
        await_notice(&mut near, "has failed for good");
        near.set_peer_timeout(peer, Duration::from_secs(2)).unwrap();
        near.offer(peer, 100);
        says(near.down(peer), &["unreachable over verbs"]);
    });
}

/// Sends numbered messages until every subscriber has them all, checked and in order.
fn carry(near: &mut Worker, publisher: Publisher, hearers: &mut [Hearer], count: u64) {
    let total = near.publisher_info(publisher).unwrap().next - 1 + count;
    until(|| {
        near.poll();
        hearers.iter_mut().for_each(|hearer| _ = hearer.turn());
        near.publisher_info(publisher).unwrap().subscribers.len() == hearers.len()
            && offer(near, publisher, total) == total
            && hearers.iter().all(|hearer| hearer.next > total)
    });
    hearers.iter().for_each(|hearer| assert_eq!(hearer.told, [JOINED]));
}

#[test]
#[ignore = "needs the software adapter"]
fn a_group_has_no_gap_through_loss_failed_queues_and_queue_pairs_made_anew() {
    on_each_path([ROCE; 3], |cards, [first, others @ ..]| {
        let group: Group = group::Venue::new(group::Way::Multicast).group();
        let mut near = worker(first);
        let options = spinwire::PublisherOptions::new(group).history(256 << 10);
        let publisher = near.publisher(options).unwrap();
        let mut hearers = others.map(|settings| Hearer::new(worker(settings), group.into()));
        carry(&mut near, publisher, &mut hearers, 50);

        cards.iter().for_each(|card| card.set(TROUBLED));
        while cards.iter().any(|card| card.get("errors") < 2) {
            carry(&mut near, publisher, &mut hearers, 500);
        }
        assert!(counter(&mut near, "group_packets_resent") > 0);

        // More than the history, so that the publisher must hear from both.
        for card in &cards[..2] {
            card.set("fail_one_in=0 refuse_reset=1 break=all");
            carry(&mut near, publisher, &mut hearers, 1000);
        }
        assert_eq!(cards.each_ref().map(|card| card.get("attached")), [0, 1, 1]);
        drop(hearers);
        until(|| cards.iter().all(|card| card.get("attached") == 0));
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn the_adapter_says_when_a_message_arrived() {
    on_each_path([ROCE; 2], |[_, card], settings| {
        let [mut near, mut far] =
            settings.each_ref().map(|it| Talker::start(&it.clone().timestamps(true)));
        let to_far = near.connect(&far.address()).unwrap();
        messages_arrive_meanwhile(&mut near, to_far, &mut far);
        let group = group::Venue::new(group::Way::Multicast).group();
        let (mut subscriber, publisher) =
            (far.subscribe(group).unwrap(), near.publisher(group).unwrap());
        publications_arrive_meanwhile((&mut near, publisher), (&mut far, &mut subscriber));

        card.set("no_clock=1");
        let mut blind = Talker::start(&settings[1].clone().timestamps(true));
        await_notice(&mut blind, "gives no timestamps");
        let to_blind = near.connect(&blind.address()).unwrap();
        let timing =
            time_message((&mut near, to_blind, &mut blind), 8, TimeSource::Realtime, &mut || ());
        assert_eq!(timing.arrived_ns, None);
    });
}
