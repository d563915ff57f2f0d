//! The verbs link on the real mlx5 provider, under `tests/lab/with-soft-mlx5`.

#[allow(dead_code, reason = "each test target uses a part")]
mod end;

use end::{End, datagram, wait_until};
use spinwire_dataplane::base::{Counter, Counters, MAX_PACKET};
use spinwire_dataplane::link::Destination;
use spinwire_dataplane::link::verbs::{self, Adapter, DataPath, Handle, Options, Path};

/// A port that sends to itself.
fn looped(options: &Options) -> (End, Handle, Destination) {
    let adapter = Adapter::open(&verbs::survey().unwrap()[0], options).unwrap();
    let (pool, counters) = (end::pool(), Counters::default());
    let (port, handle) = adapter.open_port(&pool, counters.clone()).unwrap();
    let to = adapter.resolve(&handle.endpoint(), Path::default()).unwrap();
    (End { port, pool, counters }, handle, Destination::Verbs(to))
}

/// What the adapter has sent of this length. The tests share its trace.
fn traced(len: usize) -> Vec<String> {
    let trace = std::env::var("SOFT_MLX5_TRACE").expect("use tests/lab/run");
    let (trace, wanted) = (std::fs::read_to_string(trace).unwrap(), format!(" payload {len} "));
    let start = |line: &str| line.split(" device ").next().unwrap().to_string();
    trace.lines().filter(|line| line.contains(&wanted)).map(start).collect()
}

#[test]
#[ignore = "needs the software adapter"]
fn datagrams_cross_in_order_on_every_path() {
    for (direct, extensions) in [(true, true), (false, true), (false, false)] {
        let options = Options {
            send_depth: 32,
            receive_depth: 128,
            direct,
            extensions,
            ..Default::default()
        };
        let (mut end, handle, to) = looped(&options);
        assert_eq!(handle.data_path == DataPath::Mlx5, direct, "{:?}", handle.data_path);
        for len in [8, 100, 188, 189, MAX_PACKET] {
            let mut sent: Vec<_> = (0..50).map(|number| datagram(number, len)).collect();
            sent.iter().for_each(|bytes| end.send(&to, bytes));
            sent.extend(end.burst(&to, &[len; 50]));
            wait_until("the backlog is sent", || !end.reap());
            assert_eq!(end.collect(sent.len()), sent);
            assert!(end.held() < 16);
        }
        assert_eq!(end.counters.get(Counter::LinkSendErrors), 0);
    }
}

#[test]
#[ignore = "needs the software adapter"]
fn a_burst_after_lone_datagrams_is_soon_taken_in_batches() {
    let (mut end, _handle, to) = looped(&Options::default());
    // The last of these has buffers reposted, as the last of each burst of sixteen would.
    for _ in 0..16 {
        end.send(&to, &datagram(0, 20));
        end.collect(1);
    }
    end.burst(&to, &[21; 64]);
    wait_until("the burst is sent", || traced(21).len() == 64);
    // The adapter delivers all of one round before it starts the next.
    end.send(&to, &[0; 22]);
    wait_until("the next round has begun", || traced(22).len() == 1);
    let counts: Vec<_> = (0..10).map(|_| end.port.receiver.receive(|_| {})).collect();
    assert_eq!(counts, [&[2; 7][..], &[16; 3]].concat());
}

#[test]
#[ignore = "needs the software adapter"]
fn sixty_bytes_take_two_blocks_of_the_send_queue() {
    let (mut end, _handle, to) = looped(&Options::default());
    end.send(&to, &datagram(0, 60));
    end.burst(&to, &[60; 3]);
    end.collect(4);
    assert_eq!(traced(60), ["dlid 1 sl 0 payload 60 entry 128"; 4]);
}

#[test]
#[ignore = "needs the software adapter"]
fn the_very_next_send_takes_a_new_path() {
    let (mut end, handle, to) = looped(&Options::default());
    for service_level in [3, 5] {
        let path = Path { service_level, ..Path::default() };
        handle.adapter().redirect(handle.endpoint().gid, 7, path).unwrap();
        end.burst(&to, &[44; 2]);
    }
    wait_until("all are sent", || traced(44).len() == 4);
    assert_eq!(
        traced(44),
        [3, 3, 5, 5].map(|level| format!("dlid 7 sl {level} payload 44 entry 112"))
    );
}

#[test]
#[ignore = "needs the software adapter"]
fn a_group_crosses_between_the_two_paths() {
    let (gid, lid) = ("ff12:4001:ffff::77".parse().unwrap(), 0xc077);
    let mut ends = [true, false].map(|direct| {
        let (mut end, handle, _) = looped(&Options { direct, ..Options::default() });
        assert_eq!(handle.data_path == DataPath::Mlx5, direct);
        handle.adapter().attach(&mut end.port, gid, lid).unwrap();
        let group = handle.adapter().resolve_group(gid, lid, Path::default(), 1).unwrap();
        (end, Destination::Verbs(group))
    });
    for sender in 0..2 {
        let (end, group) = &mut ends[sender];
        let sent = end.burst(group, &[30, 150, 1000]);
        ends.iter_mut().for_each(|(end, _)| assert_eq!(end.collect(3), sent));
    }
}
