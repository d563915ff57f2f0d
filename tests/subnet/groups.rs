//! Joining and leaving groups at the administrator, as `saquery` sees it.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use rustix::process::Uid;
use rustix::thread::set_thread_uid;
use spinwire_control::settings::Values;
use spinwire_control::subnet::{Client, Group, LocalPort, Options, Question};

use crate::process::{Process, Stage};
use crate::subnet::{Subnet, compile_guest, eventually};
use crate::support::command::run;
use crate::support::{PATIENCE, settings};

/// The group 239.1.2.3 in the default partition.
const GROUP_GID: &str = "ff12:4001:ffff::f01:203";

/// Joins, tells the record and each change of it, and leaves when told.
fn member(stage: Stage) {
    let (port, line) =
        (LocalPort::find(None, Values::of(&stage.settings)).unwrap(), Arc::new(stage.line));
    let group = Group { gid: port.group_gid(Ipv4Addr::new(239, 1, 2, 3)), service_level: 8 };
    let told = line.clone();
    let client = Arc::new(Client::new(
        port,
        Options::new(Values::of(&stage.settings)),
        move |_, outcome| {
            told.say(format!(
                "{:?}",
                outcome.as_ref().map(|it| (it.lid, it.service_level, it.mtu))
            ));
        },
    ));
    let memberships = [client.membership(group), client.membership(group)];
    client.wait_for(memberships[0].question()).unwrap();
    for membership in memberships {
        line.expect("leave");
        drop(membership);
        line.say("left");
    }
}

fn join(subnet: &Subnet, host: usize) -> (Process, String) {
    join_as(subnet, host, member)
}

fn join_as(subnet: &Subnet, host: usize, role: fn(Stage)) -> (Process, String) {
    let wrapper = subnet.on(&subnet.hosts[host]);
    let wrapper: Vec<_> = wrapper.iter().map(String::as_str).collect();
    let member = Process::spawn_under(&wrapper, &settings("udp").peer_timeout(PATIENCE), role);
    let record = String::from_utf8(member.line.hear()).unwrap();
    (member, record)
}

fn leave(member: &Process) {
    member.line.say("leave");
    member.line.expect("left");
}

/// What the administrator has on the port of `host` in the group.
pub fn record_of(subnet: &Subnet, host: usize) -> String {
    let mut query = subnet.command(&subnet.hosts[0], "/usr/sbin/saquery");
    let port = subnet.hosts[host].gid().to_string();
    query.args(["--smkey", "1", "MCMR", "--mgid", GROUP_GID, "--gid", &port]);
    run(&mut query).text()
}

pub fn is_member(subnet: &Subnet, host: usize) -> bool {
    record_of(subnet, host).contains(&subnet.hosts[host].gid().to_string())
}

#[test]
#[ignore = "needs opensm, ibsim-utils, libumad2sim0 and infiniband-diags"]
fn a_port_is_a_member_until_its_last_process_leaves() {
    let subnet = Subnet::start("ring-3");
    let [(first, record), (second, same), (mut crashed, _), (other, again)] =
        [1, 1, 1, 4].map(|host| join(&subnet, host));
    assert!(record.starts_with("Ok((4915") && record.ends_with(", 8, Some(2048)))"), "{record}");
    assert_eq!([&same, &again], [&record; 2]);
    assert_eq!([1, 2, 4].map(|host| is_member(&subnet, host)), [true, false, true]);

    crashed.kill();
    [&first, &first, &second].into_iter().for_each(leave);
    first.finish();
    assert!(is_member(&subnet, 1));
    leave(&second);
    second.finish();
    eventually(|| !is_member(&subnet, 1));
    assert!(is_member(&subnet, 4));
    [&other; 2].into_iter().for_each(leave);
    other.finish();
}

#[test]
#[ignore = "needs root, opensm, ibsim-utils, libumad2sim0 and infiniband-diags"]
fn one_user_does_not_leave_for_another() {
    let subnet = Subnet::start("ring-3");
    fs::set_permissions(&subnet.folder, Permissions::from_mode(0o755)).unwrap();
    let (ours, _) = join(&subnet, 1);
    let (theirs, _) = join_as(&subnet, 1, |stage| {
        LocalPort::find(None, Values::of(&stage.settings)).unwrap();
        set_thread_uid(Uid::from_raw(65_534)).unwrap();
        member(stage);
    });
    for (process, stays) in [(ours, true), (theirs, false)] {
        [&process; 2].into_iter().for_each(leave);
        process.finish();
        eventually(|| is_member(&subnet, 1) == stays);
    }
}

#[test]
#[ignore = "needs librdmacm-dev"]
fn rdma_cm_joins_on_the_terms_of_ipoib_unless_the_group_has_others() {
    let folder = tempfile::tempdir().unwrap();
    compile_guest(folder.path());
    let libraries = format!("LD_LIBRARY_PATH={}", folder.path().display());
    for (refused, lid) in [("GUEST_REFUSES=0", "0xc002"), ("GUEST_REFUSES=2", "0xc111")] {
        let settings = settings("udp").peer_timeout(PATIENCE);
        let member = Process::spawn_under(&[&libraries, refused], &settings, |stage| {
            let (device, gid) = ("absent0".into(), "fe80::1".parse().unwrap());
            let port = LocalPort { device, number: 1, lid: 1, path_bits: 0, gid, pkey: 0xffff };
            let client = Client::new(port, Options::new(Values::of(&stage.settings)), |_, _| {});
            let group = Group { gid: GROUP_GID.parse().unwrap(), service_level: 0 };
            stage.line.say(format!("{:#x}", client.wait_for(Question::Join(group)).unwrap().lid));
        });
        member.line.expect(lid);
        member.finish();
    }
}
