//! The verbs link against real libibverbs, from rxe1 to rxe0. The tests share the lab's one cable,
//! so they run one at a time.

mod end;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use end::{End, datagram, wait_until};
use rustix::process::{Resource, Rlimit, setrlimit};
use spinwire_dataplane::base::{Counter, Counters, MAX_PACKET};
use spinwire_dataplane::link::Destination;
use spinwire_dataplane::link::verbs::{self, Adapter, Endpoint, Event, Handle, Options, Path};

fn run(command: &str) {
    assert!(std::env::var_os("SOFT_ROCE_LAB").is_some(), "use tests/lab/run");
    end::run(command);
}

fn adapter(device: &str, options: &Options) -> Result<Arc<Adapter>, verbs::Error> {
    let ports = verbs::survey()?;
    let selection = verbs::Selection { include: vec![device.into()], ..Default::default() };
    Adapter::open(verbs::select(&ports, &selection)?[0], options)
}

fn port(adapter: &Arc<Adapter>) -> (End, Handle) {
    let (pool, counters) = (end::pool(), Counters::default());
    let (port, handle) = adapter.open_port(&pool, counters.clone()).unwrap();
    (End { port, pool, counters }, handle)
}

fn resolve(from: &Handle, to: &Endpoint) -> Destination {
    Destination::Verbs(from.adapter().resolve(to, Path::default()).unwrap())
}

struct Cable {
    sender: End,
    receiver: End,
    near: Handle,
    far: Handle,
    to: Destination,
}

impl Cable {
    fn new(options: &Options) -> Self {
        let (sender, near) = port(&adapter("rxe1", options).unwrap());
        let (receiver, far) = port(&adapter("rxe0", options).unwrap());
        Self { to: resolve(&near, &far.endpoint()), sender, receiver, near, far }
    }

    fn collect(&mut self, count: usize) -> Vec<Vec<u8>> {
        wait_until("the backlog is sent", || !self.sender.reap());
        self.receiver.collect(count)
    }

    /// Sends until something arrives, as the transport would, and then demands a burst without loss.
    fn expect_recovery(&mut self) {
        wait_until("a datagram gets through", || {
            self.sender.send(&self.to, &datagram(0, 50));
            std::thread::sleep(Duration::from_millis(20));
            while self.sender.reap() {}
            !self.receiver.drain().is_empty()
        });
        let sent = self.sender.burst(&self.to, &[1000; 100]);
        let mut arrived = Vec::new();
        while arrived.len() < sent.len() {
            arrived.extend(self.collect(1).into_iter().filter(|bytes| bytes.len() == 1000));
        }
        assert_eq!(arrived, sent);
        assert!(self.sender.held() < 16);
    }
}

fn await_event(handle: &Handle, event: Event) {
    loop {
        end::await_readable(handle.adapter());
        if handle.adapter().events().contains(&event) {
            return;
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn datagrams_of_every_size_cross_while_the_rings_wrap() {
    // More inline room than the device has, so that it must be stepped down.
    let options = Options { send_depth: 32, receive_depth: 64, inline: 1000, ..Default::default() };
    let mut cable = Cable::new(&options);
    assert_eq!(cable.near.endpoint().reach(&cable.far.endpoint()), Ok(MAX_PACKET));
    for len in (48..=MAX_PACKET).step_by(23) {
        cable.sender.send(&cable.to, &datagram(len, len));
        assert_eq!(cable.collect(1), [datagram(len, len)]);
    }
    for len in [64, 600, MAX_PACKET].repeat(3) {
        let lengths = vec![len; cable.receiver.port.capabilities.capacity];
        let sent = cable.sender.burst(&cable.to, &lengths);
        assert_eq!(cable.collect(sent.len()), sent);
    }
    assert!(cable.sender.held() < 16);
    assert_eq!(cable.sender.counters.get(Counter::LinkSendErrors), 0);
}

#[test]
#[ignore = "needs the lab"]
fn a_backlog_keeps_order_when_slots_run_out() {
    let mut cable = Cable::new(&Options { send_depth: 32, ..Default::default() });
    let mut sent = cable.sender.burst(&cable.to, &[2000; 500]);
    for number in 0..100 {
        sent.push(datagram(number, 60));
        cable.sender.send(&cable.to, &datagram(number, 60));
    }
    assert!(cable.sender.counters.get(Counter::LinkBacklogs) > 0);
    assert_eq!(cable.collect(600), sent);
    assert!(cable.sender.held() < 16);
}

#[test]
#[ignore = "needs the lab"]
fn destinations_share_an_address_handle_and_spread_over_the_send_queues() {
    let options = Options { send_queues: 3, receive_depth: 64, ..Default::default() };
    let (near, far) = (adapter("rxe1", &options).unwrap(), adapter("rxe0", &options).unwrap());
    let (mut sender, handle) = port(&near);
    let mut receivers = [(); 3].map(|()| port(&far));
    let destinations = receivers.each_ref().map(|(_, far)| resolve(&handle, &far.endpoint()));
    assert_eq!(near.sweep(Instant::now()), 1);

    for number in 0..45 {
        sender.queue(&destinations[number % 3], &datagram(number, 2000));
    }
    sender.port.transmitter.flush(&mut sender.pool);
    for (first, (receiver, _)) in receivers.iter_mut().enumerate() {
        let numbers = (first..45).step_by(3);
        assert_eq!(receiver.collect(15), numbers.map(|n| datagram(n, 2000)).collect::<Vec<_>>());
    }
    // On one queue, two groups would have been signalled and their buffers freed.
    while sender.reap() {}
    assert_eq!(sender.held(), 45);

    drop(destinations);
    assert_eq!(near.sweep(Instant::now()), 1);
    assert_eq!(near.sweep(Instant::now() + Duration::from_secs(2)), 0);
}

#[test]
#[ignore = "needs the lab"]
fn an_armed_port_wakes_its_watcher_once() {
    let mut cable = Cable::new(&Options::default());
    for number in 0..3 {
        cable.receiver.port.receiver.arm();
        assert!(!end::is_readable_within(&cable.far, Duration::from_millis(10)));
        cable.sender.send(&cable.to, &datagram(number, 64));
        end::await_readable(&cable.far);
        assert_eq!(cable.receiver.drain(), [datagram(number, 64)]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn traffic_resumes_after_either_end_goes_down_and_up() {
    let mut cable = Cable::new(&Options { send_depth: 32, ..Default::default() });
    for interface in ["veth1", "veth0"] {
        run(&format!("ip link set {interface} down"));
        await_event(&cable.near, Event::Down);
        for _ in 0..5 {
            cable.sender.burst(&cable.to, &[2000; 20]);
            cable.sender.send(&cable.to, &datagram(0, 60));
        }
        run(&format!("ip link set {interface} up"));
        await_event(&cable.near, Event::Up);
        await_event(&cable.far, Event::Up);
        cable.expect_recovery();
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_send_queue_in_error_is_restarted_without_any_event() {
    let mut cable = Cable::new(&Options::default());
    // A buffer that was never registered fails its send, though that is not signalled.
    let registered = std::mem::replace(&mut cable.sender.pool, end::pool());
    cable.sender.send(&cable.to, &datagram(0, 2000));
    std::thread::sleep(Duration::from_millis(200));
    wait_until("the queue pair is restarted", || {
        while cable.sender.reap() {}
        let restarted = cable.sender.counters.get(Counter::VerbsQueueRestarts) > 0;
        cable.sender.send(&cable.to, &datagram(0, 50));
        restarted
    });
    assert_eq!(cable.sender.held(), 0);
    cable.sender.pool = registered;
    cable.expect_recovery();
}

#[test]
#[ignore = "needs the lab"]
fn the_smaller_mtu_is_agreed_and_enforced() {
    run("ip link set veth1 mtu 1500");
    let mut cable = Cable::new(&Options::default());
    run("ip link set veth1 mtu 4200");
    assert_eq!(cable.far.endpoint().reach(&cable.near.endpoint()), Ok(1024));
    cable.sender.send(&cable.to, &datagram(0, 1025));
    let sent = cable.sender.burst(&cable.to, &[1024, 1025]);
    assert_eq!(cable.collect(1), sent[..1]);
    assert_eq!(cable.sender.counters.get(Counter::LinkSendErrors), 2);
}

#[test]
#[ignore = "needs the lab"]
fn a_new_address_is_noticed() {
    let (_end, handle) = port(&adapter("rxe1", &Options::default()).unwrap());
    run("ip address add 198.51.100.2/24 dev veth1");
    run("ip address delete 192.0.2.2/24 dev veth1");
    await_event(&handle, Event::Readdressed);
    let moved = handle.endpoint().gid.to_canonical().to_string();
    run("ip address delete 198.51.100.2/24 dev veth1");
    run("ip address add 192.0.2.2/24 dev veth1");
    assert_eq!(moved, "198.51.100.2");
    wait_until("the first address is back", || {
        let gid = adapter("rxe1", &Options::default()).unwrap().gid().gid;
        gid.address.to_canonical().to_string() == "192.0.2.2"
    });
}

#[test]
#[ignore = "needs the lab"]
fn settings_that_do_not_fit_are_refused_with_what_would() {
    let choice = adapter("rxe0:1", &Options::default()).unwrap().gid().to_string();
    assert!(choice.starts_with("GID 1 (192.0.2.1, RoCE v2), because"), "{choice}");
    let base = Options::default;
    for (device, options, remedy) in [
        ("rxe0", Options { gid_index: Some(9), ..base() }, "1 (192.0.2.1, RoCE v2)"),
        ("rxe0", Options { pkey: Some(0x8123), ..base() }, "choose from 0xffff"),
        ("rxe0", Options { qkey: 1 << 31, ..base() }, "below 0x80000000"),
        ("rxe0", Options { receive_depth: 1 << 24, ..base() }, "choose from 64 to"),
        ("rxe0", Options { send_queues: 0, ..base() }, "choose from 1 to 64"),
        ("rxe0:2", base(), "rxe0:1 (active), rxe1:1 (active)"),
    ] {
        let error = adapter(device, &options).err().unwrap().to_string();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn an_absent_neighbour_is_named() {
    let (_end, handle) = port(&adapter("rxe1", &Options::default()).unwrap());
    let absent = Endpoint { gid: "::ffff:192.0.2.77".parse().unwrap(), ..handle.endpoint() };
    let error = handle.adapter().resolve(&absent, Path::default()).err().unwrap().to_string();
    assert!(error.contains("rxe1:1 finds no way to 192.0.2.77"), "{error}");
}

#[test]
#[ignore = "needs the lab"]
fn a_low_memlock_limit_is_explained() {
    const NOBODY: u32 = 65_534;
    // Root is exempt from the limit, so the test runs itself again as another user.
    if rustix::process::getuid().is_root() {
        // Unlike the real path, this one leads through no private directory.
        let status = Command::new("/proc/self/exe")
            .args(["--ignored", "--exact", "a_low_memlock_limit_is_explained"])
            .uid(NOBODY)
            .status();
        return assert!(status.unwrap().success());
    }
    for limit in [64 << 10, 0] {
        setrlimit(Resource::Memlock, Rlimit { current: Some(limit), maximum: Some(limit) })
            .unwrap();
        let (adapter, pool) = (adapter("rxe0", &Options::default()).unwrap(), end::pool());
        let error = adapter.open_port(&pool, Counters::default()).err().unwrap().to_string();
        let needed = 2 * pool.region().bytes().len();
        for part in [&format!("{needed} more bytes"), &format!("limit of {limit} "), "ulimit -l"] {
            assert!(error.contains(part), "{error}");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn reserved_huge_pages_are_used() {
    assert!(!Cable::new(&Options::default()).far.has_huge_pages);
    run("busybox sysctl -qw vm.nr_hugepages=8");
    let mut cable = Cable::new(&Options::default());
    run("busybox sysctl -qw vm.nr_hugepages=0");
    assert!(cable.far.has_huge_pages);
    cable.expect_recovery();
}

#[test]
#[ignore = "needs the lab"]
#[allow(unsafe_code)]
fn a_forked_child_tears_nothing_down_and_exec_keeps_no_descriptor() {
    let mut cable = Cable::new(&Options::default());
    // SAFETY: the child only drops its copy, while no other thread is at work, and exits.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            drop(cable);
            libc::_exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    cable.expect_recovery();
    let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    assert!(listing.contains("pipe") && !listing.contains("infiniband"), "{listing}");
}
