//! Pollers in a process whose CPU set is narrow.

use std::fs;
use std::sync::mpsc;

use rustix::thread::{CpuSet, sched_getaffinity};
use spinwire::{Poller, allowed_cores};

use crate::process::{Process, Stage, alone};
use crate::support::{PATIENCE, until};
use crate::talker::{Talker, says};
use crate::{on_each_link, settings};

fn on_one_core(settings: &spinwire::Settings, test: fn(Stage)) {
    let core = allowed_cores()[0].to_string();
    Process::spawn_under(&["taskset", "--cpu-list", &core], settings, test).finish();
}

/// The cores on which the process's only thread of this name may run.
fn cores_of(name: &str) -> Vec<usize> {
    let mut thread = None;
    until(|| {
        let mut tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        thread = tasks.find(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
        });
        thread.is_some()
    });
    let id = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
    let set = sched_getaffinity(rustix::process::Pid::from_raw(id)).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

#[test]
fn a_core_outside_the_set_is_refused_and_automatic_placement_stays_inside() {
    on_one_core(&settings("shm"), |stage| {
        let &[core] = allowed_cores() else { panic!("{:?}", allowed_cores()) };
        let node = spinwire::Node::start(stage.settings).unwrap();
        let refused = Poller::spawn(node.worker().unwrap(), Some(core + 1), |_| 0).err().unwrap();
        says(refused, &[&format!("core {}", core + 1), &format!("[{core}]")]);
        let poller = Poller::spawn(node.worker().unwrap(), None, |_| 0).unwrap();
        assert_eq!((poller.core(), cores_of("spinwire-ctl")), (core, vec![core]));
    });
}

#[test]
fn pollers_take_the_cores_of_the_setting_first_and_pass_over_those_outside_the_set() {
    alone(&settings("shm").cores([1023, allowed_cores()[0]]), |stage| {
        let owner = Talker::start(&stage.settings);
        let poller = || Poller::spawn(owner.node.worker().unwrap(), None, |_| 0).unwrap();
        let first = poller();
        assert_eq!(first.core(), allowed_cores()[0]);
        // Which of the others it takes depends on the pollers of other tests.
        assert_eq!(poller().core() != first.core(), allowed_cores().len() > 1);
        says(&owner.node.notices()[0], &["[1023]", "taskset"]);
    });
}

#[test]
fn the_control_thread_leaves_a_pollers_core_if_there_is_another() {
    alone(&settings("shm"), |stage| {
        let poller = Poller::spawn(crate::support::worker(stage.settings), None, |_| 0).unwrap();
        assert_eq!(cores_of("spinwire-poller"), [poller.core()]);
        let has_another = allowed_cores().len() > 1;
        until(|| cores_of("spinwire-ctl").contains(&poller.core()) != has_another);
    });
}

#[test]
fn an_unpinned_poller_has_every_core_though_a_pinned_thread_starts_it() {
    alone(&settings("shm"), |stage| {
        let mut worker = crate::support::worker(stage.settings);
        worker.pin(None).unwrap();
        let (writer, mut reader) = worker.ring_out(1);
        let poller =
            Poller::spawn_unpinned(worker, move |_| writer.push(()).map_or(0, |()| 1)).unwrap();
        until(|| reader.pop().is_some());
        assert!(!poller.is_pinned());
        assert_eq!(cores_of("spinwire-poller"), allowed_cores());
        until(|| cores_of("spinwire-ctl") == allowed_cores());
    });
}

#[test]
fn four_yielding_pollers_on_one_core_get_one_warning_and_finish() {
    on_each_link(|settings| {
        on_one_core(&settings.idle(spinwire::Idle::Yield), |stage| {
            let mut owner = Talker::start(&stage.settings);
            let mut ring = [(); 4].map(|()| owner.node.worker().unwrap());
            let (finish, finished) = mpsc::channel();
            for place in 0..4 {
                let next = ring[(place + 1) % 4].address();
                let (next, finish) = (ring[place].connect(&next).unwrap(), finish.clone());
                ring[place].on_message(0, move |sender, baton| match baton.data()[0] {
                    0 => finish.send(()).unwrap(),
                    left => drop(sender.send(next, 0, &[left - 1]).unwrap()),
                });
                ring[place].send(next, 0, &[100]).unwrap();
            }
            let _pollers = ring.map(|worker| Poller::spawn(worker, None, |_| 0).unwrap());
            (0..4).for_each(|_| finished.recv_timeout(PATIENCE).unwrap());
            owner.has_one_notice(&["share core", "yield or park"]);
        });
    });
}
