//! Pollers of several processes, on a host that has no others.
#![allow(unsafe_code)]

use spinwire::{Idle, Node, Poller, Settings, allowed_cores};

use crate::host::Host;
use crate::process::Process;
use crate::support::settings;

/// Processes that start their pollers at the same moment, and the core and notices of each.
fn start(count: usize, settings: &Settings) -> Vec<(Process, usize, String)> {
    let spawn = |_| {
        let child = Process::spawn(settings, |stage| {
            let node = Node::start(stage.settings).unwrap();
            let worker = node.worker().unwrap();
            stage.line.say("ready");
            stage.line.expect("go");
            let poller = Poller::spawn(worker, None, |_| 0).unwrap();
            // A child that outlives this process must not keep its core.
            // SAFETY: it only reads a descriptor, until the test closes the other end, and exits.
            unsafe {
                if libc::fork() == 0 {
                    libc::write(0, c"forked".as_ptr().cast(), 6);
                    libc::recv(0, [0_u8].as_mut_ptr().cast(), 1, 0);
                    libc::_exit(0);
                }
            }
            stage.line.say(format!("{} {:?}", poller.core(), node.notices()));
            std::thread::sleep(crate::support::PATIENCE);
        });
        child.line.expect("ready");
        child
    };
    let children = Vec::from_iter((0..count).map(spawn));
    children.iter().for_each(|child| child.line.say("go"));
    let report = |child: Process| {
        let heard = [child.line.hear(), child.line.hear()].into_iter().min().unwrap();
        let (core, notices) = str::from_utf8(&heard).unwrap().split_once(' ').unwrap();
        (child, core.parse().unwrap(), notices.into())
    };
    children.into_iter().map(report).collect()
}

#[test]
#[ignore = "needs root"]
fn processes_spread_over_the_cores_and_a_killed_one_leaves_its_core_free() {
    let host = Host::new();
    host.run("ip link set lo up");
    host.enter(|| {
        let (cores, parking) = (allowed_cores(), settings("shm").idle(Idle::Park));
        assert_eq!(Some(&start(1, &parking)[0].1), cores.last());

        let mut running = start(cores.len(), &parking);
        running.sort_by_key(|it| it.1);
        assert!(running.iter().map(|it| &it.1).eq(cores));

        running[0].0.kill();
        let spinning = settings("shm").idle(Idle::Spin);
        let successor = start(1, &spinning).remove(0);
        assert_eq!((successor.1, successor.2.contains("share core")), (cores[0], false));

        let (_one_too_many, core, notices) = start(1, &spinning.cores([cores[0]])).remove(0);
        assert_eq!((core, notices.contains("share core")), (cores[0], true));
    });
}
