//! The list of checks.

use spinwire_control::Node;

use super::{Finding, Patient, Status, attach, clocks, cores, encryption, memory, network};

pub struct Check {
    pub name: &'static str,
    pub examine: fn(&Patient) -> Finding,
    pub why: &'static str,
}

const fn check(name: &'static str, examine: fn(&Patient) -> Finding, why: &'static str) -> Check {
    Check { name, examine, why }
}

/// They run in this order, so those that wait on a device or another host are last.
pub const CHECKS: &[Check] = &[
    check(
        "hypervisor",
        clocks::hypervisor,
        "it can stop or move a core without the kernel knowing",
    ),
    check(
        "cores",
        cores::allowed,
        "each poller takes a whole core, and the control thread another",
    ),
    check("isolation", cores::isolation, "another program takes a poller's core for milliseconds"),
    check(
        "cpu_quota",
        cores::quota,
        "pollers use a quota up, and the kernel then stops every thread",
    ),
    check(
        "nohz_full",
        cores::tick,
        "each tick stops a poller for microseconds, which shows at p99.9",
    ),
    check("smt", cores::siblings, "threads of one core share its execution units and its caches"),
    check(
        "governor",
        clocks::governor,
        "a core that has slowed down takes milliseconds to speed up",
    ),
    check(
        "idle_states",
        clocks::idle_states,
        "a parked poller must wake its core for each message",
    ),
    check(
        "interrupts",
        cores::interrupts,
        "each one stops a poller and evicts its data from cache",
    ),
    check(
        "clock_source",
        clocks::source,
        "without a steady cycle counter, reading the time is slow",
    ),
    check("numa", network::numa, "each packet of a far device crosses the link between sockets"),
    check(
        "huge_pages",
        memory::huge_pages,
        "buffers in small pages miss the TLB, and the adapter's",
    ),
    check(
        "locked_memory",
        memory::locked,
        "a worker that cannot lock its buffers leaves RDMA unused, or does not start",
    ),
    check(
        "socket_buffers",
        memory::socket_buffers,
        "they bound a UDP sender's window and bandwidth",
    ),
    check(
        "cross_memory_attach",
        attach::check,
        "without it, large local messages are copied twice",
    ),
    check(
        "rdma_ports",
        network::rdma_ports,
        "without one, messages to other hosts go by the kernel",
    ),
    check("rdma_gids", network::gids, "RoCE reaches other subnets only from a routable v2 address"),
    check("mtu", network::mtu, "smaller packets mean more work for each byte of a large message"),
    check(
        "rp_filter",
        network::rp_filter,
        "a strict filter drops what arrives on another interface than the answer would leave by",
    ),
    check("encryption", encryption::cost, "it takes time for each byte, and rules out RDMA READ"),
    check("key_log", encryption::key_log, "whoever reads it can decrypt and forge the traffic"),
    check("start_up", start_up, "every program starts a node and a worker, as this check does"),
    check(
        "subnet_administrator",
        network::subnet_administrator,
        "it gives each path's service level, and a wrong one can deadlock a torus",
    ),
];

fn start_up(Patient { host, settings, .. }: &Patient) -> Finding {
    if !host.is_live() {
        return Finding::unknown(
            "no node can start on a recording",
            "run doctor on the host itself",
        );
    }
    let started =
        Node::start(settings.clone()).and_then(|node| node.attach().map(|_| node.notices()));
    // The library's messages give the cause, and after a semicolon the remedy.
    let split = |status, message: &str| {
        let (cause, remedy) = message.split_once("; ").unwrap_or((message, "see `spinwire info`"));
        Finding::new(status, cause, remedy)
    };
    match started {
        Err(error) => split(Status::Fail, &error.to_string()),
        Ok(notices) => {
            // The key log has a check of its own.
            let notices = notices.iter().filter(|notice| !notice.starts_with("key_log is set"));
            Finding::of_all(notices.map(|notice| split(Status::Warn, notice)))
                .unwrap_or(Finding::ok("a node and a worker start, with no notice"))
        }
    }
}
