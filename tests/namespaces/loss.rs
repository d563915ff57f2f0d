//! Random loss, of data and heartbeats alike.

use spinwire::Outcome;

use crate::host::{DATA_PORT, Host};
use crate::support::until;
use crate::talker::{Talker, as_long_as_it_moves, bytes};

fn lossy_pair(percent: u32) -> [Host; 2] {
    let hosts = Host::pair();
    let rule = format!("numgen random mod 100 < {percent} drop");
    hosts.iter().for_each(|host| host.filter(&rule));
    hosts
}

#[test]
#[ignore = "needs root"]
fn everything_arrives_once_and_in_order_at_1_and_20_percent_each_way() {
    for (percent, count) in [(1, 500), (20, 50)] {
        let hosts = lossy_pair(percent);
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
        near.converse(&mut far, count);
        let (sent, resent) = (near.count("packets_sent"), near.count("packets_resent"));
        assert!(resent * 100 > sent * u64::from(percent) / 2, "{resent} of {sent}");
    }
}

#[test]
#[ignore = "needs root"]
fn sixty_four_senders_share_one_small_queue_under_loss_and_resend_under_a_tenth() {
    const LARGE: usize = 512 << 10;
    let [hub, spokes] = lossy_pair(1);
    let mut receiver = hub.start(&[("socket_buffer", "208KiB")]);
    let small =
        [("link", "udp"), ("port_range", "auto"), ("send_buffers", "1024"), ("held_packets", "64")];
    let node = spokes.start(&small).node;
    let mut senders = [(); 64].map(|()| spokes.enter(|| Talker::on(node.clone())));
    let peers = senders.each_mut().map(|sender| sender.connect(&receiver.address()).unwrap());
    let mut left = 2 * senders.len();
    for (tag, (sender, peer)) in senders.iter_mut().zip(peers).enumerate() {
        receiver.post_receive(tag as u64, vec![0; LARGE]).unwrap();
        sender.post_send(peer, tag as u64, bytes(tag, LARGE).to_vec()).unwrap();
    }
    let mut sent_at_first_finish = None;
    as_long_as_it_moves(|| {
        // Every sender has its turn before the receiver, as when they all send at once.
        for sender in &mut senders {
            sender.poll();
            left -= sender
                .next_completion()
                .inspect(|it| assert_eq!(it.outcome, Outcome::Sent))
                .iter()
                .count();
        }
        while receiver.poll() > 0 {}
        while let Some(completion) = receiver.next_completion() {
            let Outcome::Received(status) = completion.outcome else { panic!("{completion:?}") };
            assert!(completion.data() == bytes(status.tag as usize, LARGE));
            left -= 1;
            sent_at_first_finish.get_or_insert_with(|| counts(&mut senders, "packets_sent"));
        }
        (left > 0).then(|| (left, receiver.count("packets_received") / 1000))
    });
    let [sent, resent] = ["packets_sent", "packets_resent"]
        .map(|name| counts(&mut senders, name).iter().sum::<u64>());
    let early = sent_at_first_finish.unwrap();
    assert!(resent * 10 < sent, "{resent} of {sent}");
    assert!(early.iter().all(|&packets| packets > 16), "one was starved: {early:?}");
}

fn counts(senders: &mut [Talker], name: &str) -> Vec<u64> {
    senders.iter_mut().map(|sender| sender.count(name)).collect()
}

#[test]
#[ignore = "needs root"]
fn drops_on_the_way_out_are_counted_again_after_an_icmp_error_by_sockets() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
    let peer = near.connect(&far.address()).unwrap();
    hosts[1].filter(&format!("udp dport {DATA_PORT} counter reject"));
    let mut send_and_poll = |near: &mut Talker| {
        _ = near.send(peer, 0, b"lost");
        near.poll();
        far.poll();
    };
    until(|| {
        send_and_poll(&mut near);
        !hosts[1].run("nft list ruleset").contains("packets 0 ")
    });
    hosts[0].run("tc qdisc add dev eth0 root pfifo limit 0");
    until(|| {
        send_and_poll(&mut near);
        near.count("udp_queue_drops") > 0
    });
    assert_eq!(near.count("link_send_errors"), 0);
}
