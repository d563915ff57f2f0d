//! What the verbs link does when an adapter or its port fails or changes, under
//! `tests/lab/with-soft-mlx5`.

#[allow(dead_code, reason = "each test target uses a part")]
mod end;
#[path = "../../tests/support/soft_mlx5.rs"]
mod soft_mlx5;

use std::net::Ipv6Addr;
use std::sync::Arc;

use end::{End, await_readable, datagram, wait_until};
use soft_mlx5::Card;
use spinwire_dataplane::base::{Counter, Counters};
use spinwire_dataplane::link::Destination;
use spinwire_dataplane::link::verbs::{self, Adapter, Event, Handle, Options, Path};

/// A worker's port on a device of its own.
struct Host {
    end: End,
    handle: Handle,
    adapter: Arc<Adapter>,
    card: Card,
}

impl Host {
    fn new(keys: &str, options: &Options) -> Self {
        let card = Card::add(keys);
        let ports = verbs::survey().unwrap();
        let port = ports.iter().find(|port| port.device == card.name).unwrap();
        let adapter = Adapter::open(port, options).unwrap();
        let (end, handle) = open_port(&adapter);
        Self { end, handle, adapter, card }
    }

    fn to(&self, other: &Self, path: Path) -> Destination {
        Destination::Verbs(self.adapter.resolve(&other.handle.endpoint(), path).unwrap())
    }

    /// Makes a change, and takes events up to the `last`.
    fn change(&self, keys: &str, last: Event) -> Vec<Event> {
        self.card.set(keys);
        let mut events = Vec::new();
        while !events.contains(&last) {
            await_readable(&self.adapter);
            events.extend(self.adapter.events());
        }
        events
    }

    fn poll(&mut self) -> Vec<Vec<u8>> {
        self.end.reap();
        self.end.drain()
    }

    fn await_restarts(&mut self, count: u64) {
        wait_until("the queue pairs are restarted", || {
            self.end.port.transmitter.reap_now(&mut self.end.pool);
            self.poll();
            self.end.counters.get(Counter::VerbsQueueRestarts) >= count
        });
    }

    /// Writes over every buffer that the link has given back.
    fn reuse_buffers(&mut self) {
        let pool = &mut self.end.pool;
        for packet in std::iter::from_fn(|| pool.take()).collect::<Vec<_>>() {
            pool.bytes_mut(packet).fill(0xee);
            pool.release(packet);
        }
    }

    /// Datagrams of both kinds arrive, for more than a lap of every ring.
    #[track_caller]
    fn reaches(&mut self, to: &Destination, far: &mut Self) {
        for _ in 0..8 {
            let sent = self.end.burst(to, &[[40, 150, 1000]; 10].concat());
            wait_until("the backlog is sent", || !self.end.reap());
            assert_eq!(far.end.collect(sent.len()), sent);
        }
        assert!(self.end.held() < 16);
    }
}

fn open_port(adapter: &Arc<Adapter>) -> (End, Handle) {
    let (pool, counters) = (end::pool(), Counters::default());
    let (port, handle) = adapter.open_port(&pool, counters.clone()).unwrap();
    (End { port, pool, counters }, handle)
}

/// Runs `test` on the direct path and through libibverbs, with two hosts and the way from the first
/// to the second.
fn on_each_path(keys: [&str; 2], test: impl Fn(Host, Host, Destination)) {
    for direct in [true, false] {
        println!("direct: {direct}");
        let options = Options { send_depth: 32, receive_depth: 128, direct, ..Options::default() };
        let [near, far] = keys.map(|keys| Host::new(keys, &options));
        assert_eq!(near.handle.data_path == verbs::DataPath::Mlx5, direct);
        let to = near.to(&far, Path::default());
        test(near, far, to);
    }
}

const INFINIBAND: [&str; 2] = [""; 2];
const ROCE: [&str; 2] = ["link=roce"; 2];

#[test]
#[ignore = "needs the software adapter"]
fn the_entry_has_the_address_of_the_other_port_on_each_kind_of_network() {
    let path = Path { service_level: 5, traffic_class: 106, ..Path::default() };
    for (near, far, fields) in [
        ("lid=1000 pkeys=0,0x8012", "lid=1004 pkeys=0x12", "slid 1000 dlid 1004 pkey 0x8012"),
        ("needs_grh=1", "gids=fe80::77", "dgid fe80::77 sgid_index 0 class 106"),
        (
            "link=roce gids=,,192.0.2.1/v1,192.0.2.1",
            "link=roce gids=192.0.2.2",
            "sgid_index 3 dgid ::ffff:192.0.2.2 class 106 hops 64 mac 02:00:c0:00:02:02",
        ),
    ] {
        let [mut near, mut far] = [near, far].map(|keys| Host::new(keys, &Options::default()));
        near.end.send(&near.to(&far, path), &datagram(1, 300));
        assert_eq!(far.end.collect(1), [datagram(1, 300)]);
        let sent = near.card.trace().pop().unwrap();
        for (name, value) in &soft_mlx5::parse_trace(&format!("sl 5 {fields}\n"))[0] {
            assert_eq!(&sent[name], value, "{name}");
        }
    }
}

#[test]
#[ignore = "needs the software adapter"]
fn no_buffer_is_reused_before_the_adapter_has_read_it() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        near.card.set("hold=1");
        let mut sent: Vec<_> = (0..20).map(|number| datagram(number, 180 + number)).collect();
        sent.iter().for_each(|bytes| near.end.send(&to, bytes));
        sent.extend(near.end.burst(&to, &[[60, 2000]; 30].concat()));
        (0..10).for_each(|_| assert_eq!(near.poll().len() + far.poll().len(), 0));
        near.reuse_buffers();
        near.card.set("late=2000 hold=0");
        wait_until("the backlog is sent", || {
            near.reuse_buffers();
            !near.end.reap()
        });
        assert_eq!(far.end.collect(sent.len()), sent);

        // The adapter aborts if it is left with a send whose memory is gone.
        near.card.set("hold=1");
        near.end.burst(&to, &[2000; 20]);
        drop(near.end);
        near.card.set("hold=0");
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_failed_send_costs_only_those_that_are_flushed_and_each_is_counted() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        for (round, failing) in [1, 5, 16, 32].into_iter().enumerate() {
            let before = near.end.counters.get(Counter::LinkSendErrors);
            near.card.set(&format!("fail_send={failing}"));
            let sent = near.end.burst(&to, &[[60, 2000]; 50].concat());
            near.await_restarts(round as u64 + 1);
            let (mut arrived, mut lost) = (Vec::new(), 0);
            wait_until("each has arrived or failed", || {
                near.end.port.transmitter.reap_now(&mut near.end.pool);
                arrived.extend(far.poll());
                lost = (near.end.counters.get(Counter::LinkSendErrors) - before) as usize;
                arrived.len() + lost >= sent.len()
            });
            assert_eq!(arrived, [&sent[..failing - 1], &sent[failing - 1 + lost..]].concat());
            near.reaches(&to, &mut far);
        }
        assert_eq!(near.card.get("resets"), 0);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn sends_that_were_not_yet_flushed_at_a_restart_keep_their_buffers_and_slots() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        near.card.set("fail_send=1");
        near.end.send(&to, &datagram(0, 60));
        wait_until("it has failed", || near.card.get("errors") == 1);
        near.card.set("hold=1");
        let mut sent: Vec<_> = (0..10).map(|number| datagram(number, 2000)).collect();
        sent.iter().for_each(|bytes| near.end.send(&to, bytes));
        near.await_restarts(1);
        near.reuse_buffers();
        sent.extend(near.end.burst(&to, &[188; 64]));
        near.card.set("hold=0");
        wait_until("the backlog is sent", || !near.end.reap());
        assert_eq!(far.end.collect(sent.len()), sent);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_failed_receive_wakes_the_worker_and_the_port_keeps_its_number() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        let address = far.handle.endpoint();
        for round in 1..=3 {
            far.card.set("fail_receive=1");
            far.end.port.receiver.arm();
            near.end.send(&to, &datagram(0, 60));
            await_readable(&far.handle);
            far.await_restarts(round);
            near.reaches(&to, &mut far);
        }
        assert_eq!(far.handle.endpoint(), address);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_worker_that_polls_seldom_does_not_repost_flushed_buffers_for_ever() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        far.change("break=all", Event::QueueFailed);
        for _ in 0..3 {
            std::thread::sleep(std::time::Duration::from_millis(10));
            far.end.port.receiver.receive(|_| {});
        }
        assert_eq!(far.end.counters.get(Counter::VerbsQueueRestarts), 1);
        near.reaches(&to, &mut far);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn queue_pairs_that_break_without_an_event_are_found_by_their_completions() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        near.reaches(&to, &mut far);
        near.card.set("hold=1 break_silently=all");
        near.await_restarts(1);
        near.end.burst(&to, &[2000; 20]);
        near.card.set("hold=0");
        near.await_restarts(2);
        near.reaches(&to, &mut far);
        far.reaches(&far.to(&near, Path::default()), &mut near);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn an_event_has_only_the_queue_pair_that_it_names_queried() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        let (mut other, _handle) = open_port(&near.adapter);
        let mut queries_after = |near: &mut Host, keys: &str, event| {
            near.change(keys, event);
            (0..10).for_each(|_| drop((near.poll(), other.reap(), other.drain())));
            near.card.get("queries")
        };
        for keys in ["event=reregister", "event=sm_change", "event=gid_change", "pkeys=0xffff,0x12"]
        {
            assert_eq!(queries_after(&mut near, keys, Event::SubnetChanged), 0);
        }
        near.reaches(&to, &mut far);
        let sender = format!("break={}", near.card.trace().pop().unwrap()["from"]);
        assert_eq!(queries_after(&mut near, &sender, Event::QueueFailed), 1);
        assert_eq!(near.end.counters.get(Counter::VerbsQueueRestarts), 1);
        near.reaches(&to, &mut far);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_port_goes_down_comes_back_under_another_lid_and_is_lost() {
    on_each_path(INFINIBAND, |mut near, mut far, to| {
        assert_eq!(far.change("state=down", Event::Down), [Event::Down]);
        // Some drivers stop the queue pairs of a port that is down, and say nothing.
        far.card.set("break_silently=all");
        let events = far.change("state=up", Event::Up);
        assert_eq!(events, [Event::Up, Event::SubnetChanged]);
        far.await_restarts(2);
        near.reaches(&to, &mut far);

        far.change("lid=2000", Event::Readdressed);
        assert_eq!(far.handle.endpoint().lid, 2000);
        near.adapter.redirect(far.handle.endpoint().gid, 2000, Path::default()).unwrap();
        near.reaches(&to, &mut far);
        assert_eq!(far.change("event=device_fatal", Event::Lost), [Event::Lost]);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn queue_pairs_follow_their_partition_to_another_index() {
    on_each_path(["pkeys=0x8012,0x8034", "pkeys=0x8012"], |mut near, mut far, to| {
        let back = far.to(&near, Path::default());
        near.reaches(&to, &mut far);
        let events = near.change("pkeys=0x8034,0,0x8012", Event::SubnetChanged);
        assert_eq!(
            (&events[..], near.handle.endpoint().pkey),
            (&[Event::SubnetChanged][..], 0x8012)
        );
        near.await_restarts(2);
        near.reaches(&to, &mut far);
        far.reaches(&back, &mut near);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn destinations_follow_their_source_gid_to_another_index() {
    let keys = ["link=roce gids=fe80::1,192.0.2.1", "link=roce gids=192.0.2.2"];
    on_each_path(keys, |mut near, mut far, to| {
        let address = near.handle.endpoint();
        // A restart of the network: the address goes, and comes back in another place.
        near.change("gids=fe80::1", Event::Readdressed);
        assert!(!near.adapter.has_stale_destinations());
        near.change("gids=fe80::1,,198.51.100.1,192.0.2.1/v1,192.0.2.1", Event::Readdressed);
        assert_eq!((near.handle.endpoint(), near.adapter.gid().gid.index), (address, 4));
        assert!(near.adapter.has_stale_destinations());
        near.adapter.renew_destinations();
        assert!(!near.adapter.has_stale_destinations());
        near.reaches(&to, &mut far);
        let sent = near.card.trace().pop().unwrap();
        assert_eq!([&sent["sgid_index"], &sent["sgid"]], ["4", "::ffff:192.0.2.1"]);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn where_a_reset_is_refused_the_queue_pairs_are_made_anew_and_stay_in_their_group() {
    let group: Ipv6Addr = "::ffff:239.0.0.10".parse().unwrap();
    on_each_path(ROCE, |mut near, mut far, _| {
        far.adapter.attach(&mut far.end.port, group, 0).unwrap();
        let to_group = near.adapter.resolve_group(group, 0, Path::default(), 1).unwrap();
        let (to_group, back) = (Destination::Verbs(to_group), far.to(&near, Path::default()));
        near.reaches(&to_group, &mut far);
        far.reaches(&back, &mut near);

        let before = far.handle.endpoint();
        far.change("refuse_reset=1 refuse_create=1 break=all", Event::QueueFailed);
        (0..10).for_each(|_| drop((far.end.burst(&back, &[2000; 5]), far.poll())));
        assert_eq!((far.handle.endpoint(), far.end.held()), (before, 0));
        far.card.set("refuse_create=0");
        far.await_restarts(2);

        assert_ne!(far.handle.endpoint().queue_pair, before.queue_pair);
        assert_eq!(far.card.get("attached"), 1);
        far.end.port.receiver.arm();
        near.end.send(&to_group, &datagram(0, 60));
        await_readable(&far.handle);
        far.end.collect(1);
        near.reaches(&to_group, &mut far);
        near.reaches(&near.to(&far, Path::default()), &mut far);
        far.reaches(&back, &mut near);
        drop(far.end);
        assert_eq!(far.card.get("attached"), 0);
    });
}

#[test]
#[ignore = "needs the software adapter"]
fn a_send_queue_too_deep_for_the_adapter_gives_up_depth_and_not_inline_room() {
    for (send_depth, direct) in [(10_000, true), (32_768, true), (32_768, false)] {
        let options = Options { send_depth, direct, ..Options::default() };
        let mut host = Host::new("", &options);
        assert_eq!(host.handle.data_path == verbs::DataPath::Mlx5, direct);
        let to = host.to(&host, Path::default());
        host.card.set("hold=1");
        // Beyond the 8,192 that fit they wait, and the adapter aborts if they do not.
        (0..8200).for_each(|number| host.end.send(&to, &datagram(number, 188)));
        assert_eq!(host.end.port.transmitter.backlog(), 8);
        host.card.set("hold=0");
        wait_until("the backlog is sent", || !host.end.reap());
    }
}
