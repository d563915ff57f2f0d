//! A network namespace that plays a host, and the cables between such hosts.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use spinwire::Settings;

use crate::process::KEY;
use crate::support::{until, with};
use crate::talker::Talker;

/// The ports of a node that is started with [`Host::start`], and of its one worker.
pub const CONTROL_PORT: u16 = 7001;
pub const DATA_PORT: u16 = 7000;

pub struct Host {
    namespace: File,
    /// How many more of its nodes use the xdp link, where [`XDP`] has some do. Each takes a queue.
    free_queues: AtomicUsize,
}

/// `SPINWIRE_TEST_XDP` puts tests on the xdp link: its mode, each cable's queues, and the link of every other host.
static XDP: LazyLock<Option<[String; 3]>> = LazyLock::new(|| {
    let setup = std::env::var("SPINWIRE_TEST_XDP").ok()?;
    Some(Vec::from_iter(setup.split(',').map(String::from)).try_into().unwrap())
});

impl Host {
    pub fn new() -> Self {
        let make = || {
            // SAFETY: this leaves the table of descriptors shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        thread_local!(static IS_SECOND: Cell<bool> = const { Cell::new(false) });
        let is_second = IS_SECOND.replace(!IS_SECOND.get());
        let setup = XDP.as_ref().filter(|[.., other]| !is_second || other == "xdp");
        let free_queues = setup.map_or(0, |[_, queues, _]| queues.parse().unwrap()).into();
        Self { namespace: std::thread::spawn(make).join().unwrap(), free_queues }
    }

    /// Two hosts on one cable, as 10.9.0.1 and 10.9.0.2.
    pub fn pair() -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].cable(&hosts[1], "eth0", ["10.9.0.1/24", "10.9.0.2/24"]);
        hosts
    }

    /// Where other processes find the namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    /// Joins two hosts by an interface called `name` at each.
    pub fn cable(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        let there = other.path();
        let wire = if XDP.is_some() { format!("to-{name}") } else { name.into() };
        self.run(&format!("ip link add {wire} type veth peer name {wire} netns {there}"));
        for (host, address) in [self, other].into_iter().zip(addresses) {
            // AF_XDP passes the host's filter by, so that moves to a bridge in front of the interface.
            if let Some([_, queues, _]) = &*XDP {
                let queues = format!("numrxqueues {queues} numtxqueues {queues}");
                host.run(&format!(
                    "ip link add {name} {queues} type veth peer name in-{name} {queues}
                     ip link add br-{name} type bridge mcast_snooping 0
                     ip link set br-{name} arp off addrgenmode none up
                     for port in in-{name} to-{name}; do ip link set $port mtu 9000 addrgenmode none master br-{name} up; done"
                ));
            }
            // Without the limit on segments, a filter would see a whole burst as one packet.
            host.run(&format!(
                "ip link set {name} gso_max_segs 1 addrgenmode none
                 ip link set {name} up
                 ip address add {address} dev {name} {}",
                if address.contains(':') { "nodad" } else { "" },
            ));
        }
        // A bridge forwards nothing until then.
        XDP.iter().flat_map(|_| [self, other]).for_each(Self::await_carriers);
    }

    /// The kernel may take a second to see that a new cable is up.
    pub fn await_carriers(&self) {
        until(|| self.run("ip -brief link show type veth").lines().all(|it| it.contains(" UP ")));
    }

    /// Sockets and threads that `work` makes stay on this host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.namespace.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Runs a shell script, and returns what it printed.
    pub fn run(&self, script: &str) -> String {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Replaces the rules for the packets that arrive.
    pub fn filter(&self, rules: &str) {
        let on_bridge = format!(
            r#"iifname "in-*" accept; ether type arp accept; {}"#,
            rules.replace("iifname ", "iifname to-")
        );
        let (family, rules) =
            if XDP.is_some() { ("bridge", on_bridge.as_str()) } else { ("inet", rules) };
        self.run(&format!(
            "nft 'table {family} test; delete table {family} test
                  table {family} test {{ chain arriving {{ type filter hook prerouting priority 0; {rules}
                  }}; }}'"
        ));
    }

    pub fn start(&self, values: &[(&str, &str)]) -> Talker {
        let range = format!("{DATA_PORT}-{CONTROL_PORT}");
        let usual = [("link", "udp"), ("port_range", &range)];
        let settings = with(with(with(Settings::default().key(KEY), &usual), &self.link()), values);
        self.enter(|| Talker::start(&settings))
    }

    /// The settings that put it on the xdp link, if it is to be.
    pub fn link(&self) -> Vec<(&str, &str)> {
        let settings = XDP.iter().filter(|_| {
            self.free_queues.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok()
        });
        settings
            .flat_map(|[mode, ..]| [("link", "xdp"), ("device", "eth0"), ("xdp_mode", mode)])
            .collect()
    }

    /// The IP fragments that this host has made, of either version.
    pub fn fragments_made(&self) -> u64 {
        let read = |file| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap();
        let (ipv4, ipv6) = self.enter(|| (read("snmp"), read("snmp6")));
        let mut lines = ipv4.lines().map(str::split_whitespace);
        let mut columns = lines.next().unwrap().zip(lines.next().unwrap());
        let (_, ipv4) = columns.find(|&(name, _)| name == "FragCreates").unwrap();
        let ipv6 = ipv6.lines().find_map(|line| line.strip_prefix("Ip6FragCreates")).unwrap();
        [ipv4, ipv6].iter().map(|count| count.trim().parse::<u64>().unwrap()).sum()
    }
}

/// Has this thread, and those that it starts, see `file` at `place`.
pub fn mount_privately(file: &std::path::Path, place: &str) {
    // SAFETY: this leaves the table of descriptors shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let script = r#"mount --make-rprivate / && mount --bind "$0" "$1""#;
    assert!(
        Command::new("sh").args(["-c", script]).arg(file).arg(place).status().unwrap().success()
    );
}
