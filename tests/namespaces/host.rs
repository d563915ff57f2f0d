//! A network namespace that plays a host, and the cables between such hosts.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use spinwire::Settings;

use crate::process::KEY;
use crate::support::{until, with};
use crate::talker::Talker;

/// The ports of a node that is started with [`Host::start`], and of its one worker.
pub const CONTROL_PORT: u16 = 7001;
pub const DATA_PORT: u16 = 7000;

pub struct Host(File);

impl Host {
    pub fn new() -> Self {
        let make = || {
            // SAFETY: this leaves the table of descriptors shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self(std::thread::spawn(make).join().unwrap())
    }

    /// Two hosts on one cable, as 10.9.0.1 and 10.9.0.2.
    pub fn pair() -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].cable(&hosts[1], "eth0", ["10.9.0.1/24", "10.9.0.2/24"]);
        hosts
    }

    /// Where other processes find the namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Joins two hosts by an interface called `name` at each.
    pub fn cable(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        let there = other.path();
        self.run(&format!("ip link add {name} type veth peer name {name} netns {there}"));
        for (host, address) in [self, other].into_iter().zip(addresses) {
            // Without the limit on segments, a filter would see a whole burst as one packet.
            host.run(&format!(
                "ip link set {name} gso_max_segs 1 addrgenmode none
                 ip link set {name} up
                 ip address add {address} dev {name} {}",
                if address.contains(':') { "nodad" } else { "" },
            ));
        }
    }

    /// The kernel may take a second to see that a new cable is up.
    pub fn await_carriers(&self) {
        until(|| self.run("ip -brief link show type veth").lines().all(|it| it.contains(" UP ")));
    }

    /// Sockets and threads that `work` makes stay on this host.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), None).unwrap();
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
        self.run(&format!(
            "nft 'table inet test; delete table inet test
                  table inet test {{ chain arriving {{ type filter hook prerouting priority 0; {rules}
                  }}; }}'"
        ));
    }

    pub fn start(&self, values: &[(&str, &str)]) -> Talker {
        let range = format!("{DATA_PORT}-{CONTROL_PORT}");
        let usual = [("link", "udp"), ("port_range", &range)];
        let settings = with(with(Settings::default().key(KEY), &usual), values);
        self.enter(|| Talker::start(&settings))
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
