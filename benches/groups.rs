//! What many groups cost one worker: `cargo bench --bench groups`. Its datagrams stay on loopback.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
use nix::sys::time::TimeValLike;
use spinwire::{Group, Node, PublisherOptions, Settings, Worker};

const EACH: u32 = 1000;
const HISTORY_KIB: usize = 64;
const IDLE: Duration = Duration::from_secs(8);

fn group(number: u32) -> Group {
    SocketAddrV4::new(Ipv4Addr::from_bits(0xefc1_0000 + number), 7500).try_into().unwrap()
}

fn cpu_seconds() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn idle(worker: &mut Worker, span: Duration) {
    let start = Instant::now();
    while start.elapsed() < span {
        let work = worker.poll();
        worker.idle(work);
    }
}

/// Subscribes to the groups from `first` on, and publishes to those from 0 on.
fn measure(name: &str, link: &str, first: u32) {
    let mut settings = Settings::default().bind(Ipv4Addr::LOCALHOST).multicast_ttl(0);
    [("link", link), ("idle", "park")].iter().for_each(|it| settings.set(it.0, it.1).unwrap());
    let node = Node::start(settings.key("the key of the benchmark of many groups")).unwrap();
    let mut worker = node.worker().unwrap();
    let (start, cpu, before) = (Instant::now(), cpu_seconds(), resident_kib());
    let _subscribers: Vec<_> =
        (0..EACH).map(|it| worker.subscribe(group(first + it)).unwrap()).collect();
    let subscribed = resident_kib();
    for number in 0..EACH {
        worker.publisher(PublisherOptions::new(group(number)).history(HISTORY_KIB << 10)).unwrap();
    }
    let (opening, opening_cpu) = (start.elapsed().as_secs_f64(), cpu_seconds() - cpu);
    idle(&mut worker, IDLE);
    let cpu = cpu_seconds();
    idle(&mut worker, IDLE);
    println!(
        "{name:10} {opening:8.2} {opening_cpu:8.2} {:8.2} {:12} {:15} {:14}",
        100.0 * (cpu_seconds() - cpu) / IDLE.as_secs_f64(),
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        (subscribed - before) / EACH as usize,
        (resident_kib() - subscribed) / EACH as usize - HISTORY_KIB,
    );
}

fn main() {
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    // Each in a process of its own, so that none finds memory that another has freed.
    match std::env::args().nth(1).as_deref() {
        Some("apart") => measure("apart", "auto", EACH),
        Some("joined") => measure("joined", "udp", 0),
        _ => {
            println!(
                "{:10}   open s    CPU s   idle %  descriptors  KiB/subscriber  KiB/publisher",
                ""
            );
            for case in ["apart", "joined"] {
                let mut command = std::process::Command::new(std::env::current_exe().unwrap());
                assert!(command.arg(case).status().unwrap().success());
            }
        }
    }
}
