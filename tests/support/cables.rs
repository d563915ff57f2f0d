//! The cables of the Soft-RoCE lab, and their faults.
#![allow(dead_code, reason = "each test target uses a part")]

use std::process::Command;

use crate::support::until;

pub fn run(command: &str) -> String {
    assert!(std::env::var_os("SOFT_ROCE_LAB").is_some(), "use tests/lab/run");
    let mut words = command.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Mends the cable, even after a failed test.
pub struct Fault(pub Vec<String>);

impl Fault {
    pub fn netem(effect: &str) -> Self {
        let ends = ["veth0", "veth1"];
        ends.iter().for_each(|end| _ = run(&format!("tc qdisc add dev {end} root netem {effect}")));
        Self(ends.map(|end| format!("tc qdisc delete dev {end} root")).into())
    }

    /// From rxe3 to rxe2.
    pub fn second_cable() -> Self {
        run("ip link add veth2 mtu 4200 type veth peer name veth3 mtu 4200");
        for end in [2, 3] {
            run(&format!("ip address add 203.0.113.{end}/24 dev veth{end}"));
            run(&format!("ip link set veth{end} up"));
        }
        for end in [2, 3] {
            run(&format!("rdma link add rxe{end} type rxe netdev veth{end}"));
        }
        until(|| run("rdma link").matches("state ACTIVE").count() == 4);
        let undo = ["rdma link delete rxe2", "rdma link delete rxe3", "ip link delete veth2"];
        Self(undo.map(String::from).into())
    }

    pub fn down(end: &str) -> Self {
        run(&format!("ip link set {end} down"));
        Self(vec![format!("ip link set {end} up")])
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.0.iter().for_each(|command| _ = run(command));
    }
}

pub fn received_on(end: &str) -> usize {
    let bytes = std::fs::read_to_string(format!("/sys/class/net/{end}/statistics/rx_bytes"));
    bytes.unwrap().trim().parse().unwrap()
}
