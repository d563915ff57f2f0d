//! The time at which a message arrived, apart from when it was handed over.

use spinwire::{Node, TimeSource};

use crate::support::timing::{messages_arrive_meanwhile, time_message};
use crate::support::{Pair, pattern, settings, until, with, worker};

#[test]
fn a_busy_receiver_does_not_see_its_own_delay_as_time_on_the_wire() {
    for settings in [settings("shm"), with(settings("udp"), &[("mtu", "1472")]).timestamps(true)] {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        messages_arrive_meanwhile(&mut near, to_far, &mut far);
    }
}

#[test]
fn so_it_is_on_a_listening_port_and_with_the_setting_at_the_receiver_alone() {
    let keyed = settings("udp").key("a key of more than thirty-two characters");
    let node = Node::listen(keyed.clone().timestamps(true), "127.0.0.1:0").unwrap();
    let (mut near, mut far) = (worker(keyed), node.worker().unwrap());
    let to_far = near.dial(node.local_addr()).unwrap();
    messages_arrive_meanwhile(&mut near, to_far, &mut far);
}

#[test]
fn without_the_setting_a_network_gives_no_time_of_arrival() {
    let Pair { mut near, mut far, to_far, .. } = Pair::new(settings("udp"));
    let timing = time_message((&mut near, to_far, &mut far), 8, TimeSource::Monotonic, &mut || ());
    assert_eq!(timing.arrived_ns, None);
}

#[test]
fn datagrams_that_the_kernel_has_merged_are_taken_apart_and_each_has_a_time() {
    let settings = with(settings("udp"), &[("mtu", "1472")]).timestamps(true);
    let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
    let clock = TimeSource::Realtime;
    until(|| {
        time_message((&mut near, to_far, &mut far), 8, clock, &mut || ()).arrived_ns.is_some()
    });
    near.batch(|it| {
        (0..12).try_for_each(|seed| it.send_timed(to_far, 0, &pattern(seed, 1000), clock).map(drop))
    })
    .unwrap();
    let mut count = 0;
    until(|| {
        near.poll();
        far.poll_with(|_, message| {
            let timing = message.timing().unwrap();
            assert!(
                message.data() == pattern(count, 1000) && timing.arrived_ns > Some(timing.sent_ns)
            );
            count += 1;
        });
        count == 12
    });
    assert_eq!(far.counters().get("dropped_forged"), Some(0));
}
