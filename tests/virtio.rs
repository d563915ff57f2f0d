//! The xdp link on the lab's two virtio-net adapters, bare and under a VLAN.

#[path = "support/cables.rs"]
mod cables;
mod support;

use support::command::{program, start};

#[test]
#[ignore = "needs the lab"]
fn frames_pass_in_the_drivers_mode_with_a_tag_and_without_or_the_kernel_is_named_too_old() {
    for end in 0..2 {
        let within = format!("ip -n end{end}");
        for command in [
            format!("ip netns add end{end}"),
            format!("ip link set eth{end} netns end{end} name wire"),
            format!("{within} link add tagged link wire type vlan id 7"),
            format!("{within} address add 198.51.100.{}/25 dev wire", end + 1),
            format!("{within} address add 198.51.100.{}/25 dev tagged", end + 129),
            format!("{within} link set wire up"),
            format!("{within} link set tagged up"),
        ] {
            cables::run(&command);
        }
    }
    let command = |end: &str, words: String| {
        let mut command = program("ip");
        command.args(["netns", "exec", end, env!("CARGO_BIN_EXE_spinwire")]).args(words.split(' '));
        start(command.env_remove("SPINWIRE_BIND").env("SPINWIRE_IDLE", "yield"))
    };
    if std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.") {
        let info = command("end0", "info --link xdp --device wire".into());
        return info.end().assert_fails(1, "it takes Linux 6.4");
    }
    for (device, address) in [("wire", "198.51.100.1:7100"), ("tagged", "198.51.100.129:7100")] {
        let perf = format!("perf latency --link xdp --device {device} --peer-timeout 60s");
        let listener = command("end0", format!("{perf} --listen {address}"));
        let report = command("end1", format!("{perf} --connect {address} --duration 300ms --json"))
            .end()
            .json();
        for counters in report["counters"].as_array().unwrap() {
            assert!(counters["xdp_frames_sent"].as_u64() > Some(0), "{device}: {counters}");
            assert!(counters["xdp_frames_received"].as_u64() > Some(0), "{device}: {counters}");
        }
        listener.end().bytes();
    }
    assert!(
        command("end0", "info --link xdp --device wire".into())
            .end()
            .text()
            .contains("native mode")
    );
}
