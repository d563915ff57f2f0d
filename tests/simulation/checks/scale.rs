//! Whole clusters, at sizes that suit a test. `scale/` runs them at full size.

use spinwire_dataplane::base::{Cause, Counter, MILLISECOND, new_failure};
use spinwire_dataplane::protocol::{Event, Outcome, Selector};

use crate::cluster::{Cluster, PEER_TIMEOUT};
use crate::payload;

/// Rank 0 with ranks 1 and 2, one of which it has called and one of which has called it. Each of
/// the three has the others dormant.
fn dormant_trio() -> Cluster {
    let mut cluster = Cluster::new(3);
    cluster.rank(0).greet([1].into_iter(), 1);
    cluster.rank(2).greet([0].into_iter(), 1);
    cluster.settle();
    doze(&mut cluster);
    cluster
}

fn doze(cluster: &mut Cluster) {
    cluster.idle(PEER_TIMEOUT / 2);
    for rank in cluster.ranks.values_mut() {
        assert!(rank.host.core(|it| it.peers.awake().is_empty()) && rank.control.is_quiet());
    }
}

#[test]
fn all_contact_all_from_cold_without_a_failure_and_then_fall_silent() {
    const SIZE: usize = 64;
    for window in [4, SIZE] {
        let mut cluster = Cluster::new(SIZE);
        cluster.all_to_all(|_| window);
        let datagrams = cluster.datagrams;
        cluster.idle(3 * PEER_TIMEOUT);
        cluster.assert_no_failure();
        assert_eq!(cluster.datagrams, datagrams, "peers that do not talk send nothing");
        for rank in cluster.ranks.values() {
            assert_eq!(rank.control_counters.get(Counter::PeersConnected), SIZE as u64 - 1);
            assert_eq!(rank.host.count(Counter::PeersDormant), SIZE as u64 - 1);
        }
    }
}

#[test]
fn a_rank_that_all_call_at_once_overflows_and_still_hears_from_each() {
    let mut cluster = Cluster::new(300);
    cluster.storm(300);
    assert!(cluster.dropped > 0);
}

#[test]
fn a_dormant_peer_goes_on_from_either_end_without_a_handshake() {
    let mut cluster = dormant_trio();
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0)] {
        let (datagrams, greeted) = (cluster.datagrams, cluster.rank(to).greeted.0);
        cluster.rank(from).greet([to].into_iter(), 1);
        cluster.settle();
        doze(&mut cluster);
        assert_eq!(cluster.rank(to).greeted.0, greeted + 1);
        assert_eq!(cluster.datagrams, datagrams + 2, "a message and its acknowledgement");
    }
    let peer = cluster.rank(0).peer(1);
    let standing = cluster.rank(0).host.core(|it| it.status(peer));
    assert!(standing.link.is_some() && standing.progress.handled == 2);
}

#[test]
fn a_large_message_is_sent_to_a_dormant_peer_and_received_long_after() {
    let mut cluster = dormant_trio();
    let (peer, data) = (cluster.rank(0).peer(1), payload(0, 100_000));
    cluster.rank(0).host.sender(|it| it.send_tagged(peer, 7, data)).expect("room");
    cluster.idle(MILLISECOND * 10);
    // Its sender probes it all the while, and is answered by a control thread that had dozed off.
    cluster.idle(3 * PEER_TIMEOUT);
    let receiver = &mut cluster.rank(1).host;
    assert_eq!(receiver.count(Counter::PeersDormant), 1);
    receiver.core(|it| it.post_receive(Selector::new(7), vec![0; 1 << 17].into())).expect("room");
    cluster.idle(MILLISECOND * 10);
    let done = cluster.rank(1).host.core(|it| it.next_completion()).expect("a completion");
    assert!(matches!(done.outcome, Outcome::Received(_)) && done.data() == data);
    assert!(cluster.rank(0).control_counters.get(Counter::HeartbeatsSent) > 10);
}

#[test]
fn a_dormant_peer_that_closes_or_dies_is_reported_by_name() {
    for (other, dies) in [(1, false), (2, false), (1, true), (2, true)] {
        let mut cluster = dormant_trio();
        if dies {
            cluster.ranks.remove(&other);
            cluster.rank(0).greet([other].into_iter(), 1);
        } else {
            let peer = cluster.rank(other).peer(0);
            cluster.rank(other).host.driver.disconnect(peer, new_failure(Cause::Closed, "closed"));
        }
        cluster.idle(2 * PEER_TIMEOUT);
        let [Event::Down { failure, handled, .. }] = &cluster.rank(0).failures[..] else {
            panic!()
        };
        assert_eq!(failure.cause(), if dies { Cause::Dead } else { Cause::Closed });
        assert!(failure.to_string().contains(&format!("nid00000{other}")), "{failure}");
        assert_eq!(*handled, u64::from(other == 1));
    }
}

#[test]
fn a_peer_that_has_lost_a_dormant_connection_replaces_it() {
    let mut cluster = dormant_trio();
    // Rank 0 is away while rank 1 aborts, and so misses the goodbye.
    let away = cluster.ranks.remove(&0).expect("it is there");
    let peer = cluster.rank(1).peer(0);
    cluster.rank(1).host.driver.disconnect(peer, new_failure(Cause::Aborted, "aborted"));
    cluster.idle(PEER_TIMEOUT);
    cluster.ranks.insert(0, away);
    cluster.rank(1).greet([0].into_iter(), 1);
    cluster.idle(100 * MILLISECOND);
    let [Event::Down { failure, .. }] = &cluster.rank(0).failures[..] else { panic!() };
    assert_eq!(failure.cause(), Cause::Dropped);
    assert_eq!(cluster.rank(0).greeted, (2, 3));
}
