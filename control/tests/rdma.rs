//! Setting verbs up, well and badly. The lab has two active ports, rxe0:1 and rxe1:1.

#[path = "nodes/stand_in.rs"]
#[allow(dead_code, reason = "the other target uses the rest")]
mod stand_in;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use spinwire_control::{Node, Settings};
use spinwire_dataplane::base::Cause;
use spinwire_dataplane::link::LinkKind::{self, Udp, Verbs};
use stand_in::{StandIn, eventually, settings, udp};

fn on(device: &str) -> Settings {
    settings().link(Verbs).device([device])
}

#[track_caller]
fn refused(settings: Settings, words: &[&str]) {
    let error = Node::start(settings).and_then(|node| node.attach()).err().unwrap().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

/// The links of a worker's ports, and its node's notices.
fn outcome(settings: Settings) -> (Vec<LinkKind>, Vec<String>) {
    let worker = StandIn::start(settings);
    let _second = StandIn::on(worker.node());
    (
        worker.parts.ports.iter().map(|port| port.capabilities.kind).collect(),
        worker.node().notices(),
    )
}

#[track_caller]
fn falls_back_to_udp(settings: Settings, why: &str) {
    let (links, notices) = outcome(settings);
    assert_eq!((links, notices.len()), (vec![Udp], 1), "{notices:?}");
    assert!(notices[0].contains("rxe0:1, rxe1:1") && notices[0].contains(why), "{notices:?}");
}

/// Runs the calling test again in a process that `prepare` sets up. Returns true in that process.
fn is_run_again(name: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    if std::env::var_os("RUN_AGAIN").is_some() {
        return true;
    }
    let mut again = Command::new("/proc/self/exe");
    let output =
        prepare(again.args(["--ignored", "--exact", name]).env("RUN_AGAIN", "1")).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    false
}

fn ip(arguments: &str) {
    assert!(std::env::var_os("SOFT_ROCE_LAB").is_some(), "use tests/lab/run");
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

#[test]
fn verbs_by_name_is_never_swapped_for_another_link() {
    refused(on("absent0"), &["the verbs link cannot be used"]);
}

#[test]
#[ignore = "needs the lab"]
fn the_lists_of_devices_decide_the_ports() {
    let quiet = || settings().huge_pages(false);
    for (settings, links) in [
        (quiet(), &[Verbs, Verbs, Udp][..]),
        (quiet().link(Verbs), &[Verbs, Verbs]),
        (quiet().device(["rxe1:1"]), &[Verbs]),
        (quiet().device(["lo", "rxe0"]), &[Verbs, Udp]),
        (quiet().device(["lo"]), &[Udp]),
        (quiet().exclude_device(["rxe0"]), &[Verbs, Udp]),
        (quiet().exclude_device(["rxe0", "rxe1:1"]), &[Udp]),
    ] {
        assert_eq!(outcome(settings), (links.into(), Vec::new()));
    }
    let (links, notices) = outcome(quiet().max_ports(1));
    assert_eq!((links, notices.len()), (vec![Verbs, Udp], 1));
    assert!(notices[0].contains("(rxe1:1)"), "{notices:?}");
    falls_back_to_udp(udp(), "link is set to udp");
}

#[test]
#[ignore = "needs the lab"]
fn the_gid_is_shown_with_its_reason_and_huge_pages_get_one_notice() {
    let worker = StandIn::start(on("rxe0"));
    let detail = &worker.node().inventory().unwrap().ports[0].detail;
    assert!(detail.contains("GID 1 (192.0.2.1, RoCE v2), because"), "{detail}");
    for settings in [settings(), settings().huge_pages(true)] {
        let (_, notices) = outcome(settings);
        assert!(notices.len() == 1 && notices[0].contains("vm.nr_hugepages"), "{notices:?}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn mistakes_in_the_settings_stop_the_node() {
    refused(settings().gid_index(9), &["index 9", "1 (192.0.2.1, RoCE v2)"]);
    refused(settings().pkey(0x8123), &["0x8123", "0xffff"]);
    refused(settings().service_level(9), &["service level 9", "0 to 7"]);
    refused(settings().device(["rxe0:2"]), &["\"rxe0:2\"", "rxe0:1", "veth0"]);
    refused(on("veth0"), &["\"veth0\"", "rxe0:1 (active)"]);
}

#[test]
#[ignore = "needs the lab"]
fn a_low_memlock_limit_is_an_error_or_else_a_notice() {
    const NOBODY: u32 = 65_534;
    // Root is exempt from the limit.
    if is_run_again("a_low_memlock_limit_is_an_error_or_else_a_notice", |it| it.uid(NOBODY)) {
        let limit = Some(64 << 10);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        refused(on("rxe0"), &["8519680 more bytes", "limit of 65536 bytes", "ulimit -l"]);
        falls_back_to_udp(settings(), "ulimit -l");
    }
}

#[test]
#[ignore = "needs the lab"]
fn without_the_library_a_node_still_starts() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    if is_run_again("without_the_library_a_node_still_starts", |it| {
        it.env("LD_LIBRARY_PATH", folder.path())
    }) {
        refused(settings().device(["rxe0"]), &["cannot load libibverbs", "install rdma-core"]);
        falls_back_to_udp(settings(), "cannot load libibverbs");
    }
}

#[test]
#[ignore = "needs the lab"]
fn routes_agree_on_the_smaller_mtu_and_carry_datagrams() {
    ip("link set veth1 mtu 1500");
    let (mut one, mut other) = (StandIn::start(on("rxe1").qkey(7)), StandIn::start(on("rxe0")));
    ip("link set veth1 mtu 4200");
    one.contact(&other);
    let ((_, here), (_, there)) = (one.connected_by_network(), other.connected_by_network());
    assert_eq!((here.mtu, there.mtu), (1024, 1024));
    assert!(matches!(here.protection, spinwire_dataplane::worker::Protection::Encryption(_)));
    one.send(&here, b"out");
    assert_eq!(other.receive(), b"out");
    other.send(&there, b"back");
    assert_eq!(one.receive(), b"back");
}

#[test]
#[ignore = "needs the lab"]
fn ports_that_cannot_meet_are_named() {
    let (one, other) = (StandIn::start(on("rxe1").gid_index(0)), StandIn::start(on("rxe0")));
    one.contact(&other);
    one.ended(Cause::Refused, &["fe80::", "192.0.2.1", "one is IPv4 and the other IPv6"]);
}

#[test]
#[ignore = "needs the lab"]
fn waiting_for_a_neighbour_holds_up_no_other_connection() {
    let (one, silent) = (StandIn::start(on("rxe1")), StandIn::start(on("rxe0")));
    let sibling = StandIn::start(on("rxe1"));
    ip("link set veth0 arp off");
    ip("neighbour flush all");
    one.contact(&silent);
    std::thread::sleep(Duration::from_millis(50));
    let near = one.contact(&sibling);
    let first = one.next();
    ip("link set veth0 arp on");
    assert!(
        matches!(first, spinwire_dataplane::worker::Command::Connected { peer, .. } if peer == near)
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_port_event_is_noticed_and_wakes_the_worker() {
    let worker = StandIn::start(on("rxe0").huge_pages(false));
    ip("link set veth0 down");
    let notices = eventually(|| Some(worker.node().notices()).filter(|all| !all.is_empty()));
    ip("link set veth0 up");
    assert!(notices[0].contains("rxe0:1 went down"), "{notices:?}");
    eventually(|| worker.parts.mailbox.doorbell().answer().port(0).then_some(()));
    eventually(|| Node::start(on("rxe0")).and(Node::start(on("rxe1"))).ok());
}

/// Soft-RoCE has no `AF_IB`, but the calls and structures are the same with IP addresses.
#[test]
#[ignore = "needs the lab"]
fn rdma_cm_gives_paths_and_joins_groups() {
    use spinwire_control::settings::Values;
    use spinwire_control::subnet::{
        Client, Group, LocalPort, Options, Origin, Port, Question, Record,
    };
    let gid = |ip: &str| format!("::ffff:{ip}").parse().unwrap();
    let port = LocalPort {
        device: "rxe0".into(),
        number: 1,
        lid: 0,
        path_bits: 0,
        gid: gid("192.0.2.1"),
        pkey: 0xffff,
    };
    let patience = std::time::Duration::from_secs(60);
    let options = Options { patience, ..Options::new(Values::of(&settings())) };
    let client = std::sync::Arc::new(Client::new(port, options, |_, _| {}));
    assert_eq!(client.origin().unwrap(), Origin::RdmaCm);

    // RoCE has no LIDs, so what stands in their place means nothing.
    let path = client.wait_for(Question::Path(Port {
        gid: Some(gid("192.0.2.1")),
        path_bits: 0,
        lid: None,
    }));
    let Record { service_level, mtu, pkey, .. } = path.unwrap();
    assert_eq!((service_level, mtu, pkey), (0, Some(4096), Some(0xffff)));
    let by_lid = client.wait_for(Question::Path(Port { gid: None, path_bits: 0, lid: Some(1) }));
    assert!(by_lid.unwrap_err().contains("cannot ask by LID"));

    let is_joined = || std::fs::read_to_string("/proc/net/igmp").unwrap().contains("030201EF");
    let membership = client.membership(Group { gid: gid("239.1.2.3"), service_level: 0 });
    assert!(!is_joined());
    client.ask(membership.question(), drop);
    let start = std::time::Instant::now();
    while !is_joined() {
        assert!(start.elapsed() < patience, "the group was not joined");
        std::thread::sleep(patience / 1000);
    }
    drop((membership, client));
    assert!(!is_joined());
}
