//! A publisher and subscribers on the subnet. The software adapter delivers by the group's LID.

use std::fs;
use std::time::Duration;

use spinwire::{Group, Node, Policy, PublisherOptions};

use crate::group::{Hearer, JOINED, Told, offer};
use crate::groups::{is_member, record_of};
use crate::nodes::{Lab, settings};
use crate::process::{Process, Stage};
use crate::subnet::{Subnet, eventually};
use crate::support::{PATIENCE, with, worker};
use crate::talker::says;

const ROUND: u64 = 50;

pub fn group() -> Group {
    "239.1.2.3:7500".parse().unwrap()
}

/// Publishes steadily, and a round of messages for each `more`, which it answers once both
/// subscribers have them.
fn publish(stage: Stage) {
    let mut worker = worker(stage.settings);
    let options = PublisherOptions::new(group()).policy(Policy::NeverWait).history(64 << 20);
    let publisher = worker.publisher(options).unwrap();
    worker.wait_for_subscribers(publisher, 2, PATIENCE).unwrap();
    let mut total = 0;
    loop {
        while !stage.line.has_news() {
            total = offer(&mut worker, publisher, total + 1);
            worker.poll();
            std::thread::sleep(Duration::from_millis(2));
        }
        if stage.line.hear() != b"more" {
            break;
        }
        total = offer(&mut worker, publisher, total + ROUND);
        worker.flush_publisher(publisher, PATIENCE).unwrap();
        stage.line.say("delivered");
    }
    worker.close_publisher(publisher, PATIENCE).unwrap();
}

fn subscribe(stage: Stage) {
    let mut hearer = Hearer::new(worker(stage.settings), group().into());
    hearer.until_ended();
    assert!(hearer.told == [JOINED, Told::Ended] && hearer.next > 2 * ROUND, "{:?}", hearer.told);
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils, libumad2sim0 and infiniband-diags"]
fn a_feed_goes_on_under_the_lid_that_a_new_manager_gives_its_group() {
    let mut lab = Lab::start("ring-3");
    // It takes the first LID, which the next manager, who never hears of it, gives to our group.
    let other = lab.spawn(2, settings(), |stage| {
        let _subscriber =
            Hearer::new(worker(stage.settings), "239.9.9.9:7500".parse::<Group>().unwrap().into());
        stage.line.say("joined");
        stage.line.hear();
    });
    other.line.expect("joined");
    let roles: [(_, fn(Stage)); 3] = [(1, publish), (3, subscribe), (5, subscribe)];
    let ends = roles.map(|(host, role)| {
        lab.spawn(host, settings().service_id(1).idle(spinwire::Idle::Park), role)
    });
    let paths = |lab: &Lab| -> Vec<_> {
        let to_group = lab.take_sent().into_iter().filter(|sent| sent.to >= 0xc000);
        to_group.map(|sent| (sent.to, sent.level, sent.is_global)).collect()
    };
    let round = |lab: &Lab| {
        ends[0].line.say("more");
        ends[0].line.expect("delivered");
        paths(lab)
    };
    let [(before, 8, true)] = round(&lab)[..] else { panic!("not one path on level 8") };

    lab.subnet.kill_manager();
    roles.iter().for_each(|&(host, _)| lab.announce_manager(host));
    assert_eq!(round(&lab), [(before, 8, true)]);
    lab.subnet.start_manager(8, &[]);
    eventually(|| paths(&lab).iter().any(|&(lid, ..)| lid != before));
    assert!(matches!(round(&lab)[..], [(lid, 8, true)] if lid != before));
    assert_eq!([3, 5].map(|host| lab.cards[host].get("attached")), [1, 1]);
    assert_eq!([1, 2, 3, 5].map(|host| is_member(&lab.subnet, host)), [true, false, true, true]);

    [&ends[0], &other].iter().for_each(|end| end.line.say("end"));
    ends.into_iter().chain([other]).for_each(Process::finish);
    eventually(|| [1, 3, 5].iter().all(|&host| !is_member(&lab.subnet, host)));
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn subscribers_follow_a_publisher_whose_lid_alone_changes() {
    let lab = Lab::start("ring-3");
    let roles: [(_, fn(Stage)); 3] = [(1, publish), (3, subscribe), (5, subscribe)];
    let settings = settings().service_level(0).idle(spinwire::Idle::Park);
    let ends = roles.map(|(host, role)| lab.spawn(host, settings.clone(), role));
    for lid in [lab.subnet.hosts[1].lid, 999] {
        lab.cards[1].set(&format!("lid={lid}"));
        ends[0].line.say("more");
        ends[0].line.expect("delivered");
        assert!(lab.take_sent().iter().any(|sent| sent.to == lid));
    }
    ends[0].line.say("end");
    ends.into_iter().for_each(Process::finish);
}

/// Subscribes, says how that went and with what notices, and stays until it is told to end.
fn try_to_subscribe(stage: Stage) {
    let node = Node::start(stage.settings).unwrap();
    let mut worker = node.worker().unwrap();
    let subscriber = worker.subscribe(group());
    let outcome = subscriber.as_ref().map(drop).map_err(ToString::to_string);
    stage.line.say(format!("{outcome:?} {:?}", node.notices()));
    stage.line.hear();
}

fn subscriber(lab: &Lab, host: usize, values: &[(&str, &str)]) -> (Process, String) {
    let process =
        lab.spawn(host, with(with(settings(), &[("link", "auto")]), values), try_to_subscribe);
    let outcome = String::from_utf8(process.line.hear()).unwrap();
    (process, outcome)
}

fn end(process: Process) {
    process.line.say("end");
    process.finish();
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils, libumad2sim0 and infiniband-diags"]
fn a_slower_port_can_join_a_group_or_is_told_why_not() {
    let lab = Lab::on(Subnet::start_with("ring-3", |folder| {
        let topology = fs::read_to_string(folder.join("fabric.net")).unwrap();
        let slowed = topology.lines().map(|line| match line.contains("00000091)") {
            true => line.replace("4xEDR", "4xQDR") + "\n",
            false => format!("{line}\n"),
        });
        fs::write(folder.join("fabric.net"), slowed.collect::<String>()).unwrap();
    }));
    let slow = lab.subnet.hosts.iter().position(|host| host.guid & 0xff == 0x91).unwrap();
    let terms = || record_of(&lab.subnet, 1);

    let ends = [1, slow].map(|host| subscriber(&lab, host, &[]));
    assert_eq!(ends.each_ref().map(|it| &*it.1), ["Ok(()) []"; 2]);
    says(terms(), &["0x84", "0x83"]);
    assert!(is_member(&lab.subnet, slow));
    ends.into_iter().for_each(|(process, _)| end(process));

    let (fast, _) = subscriber(&lab, 1, &[("multicast_rate", "110"), ("multicast_mtu", "1024")]);
    says(terms(), &["0x83", "0x90"]);
    let (refused, outcome) = subscriber(&lab, slow, &[]);
    says(outcome, &["Err(", "lower multicast_mtu and multicast_rate"]);
    [fast, refused].into_iter().for_each(end);
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils, libumad2sim0 and infiniband-diags"]
fn the_next_node_leaves_the_group_of_a_process_that_died() {
    let lab = Lab::start("ring-3");
    let pass_by = || lab.spawn(1, settings(), |stage| drop(worker(stage.settings))).finish();
    let (mut doomed, _) = subscriber(&lab, 1, &[]);
    pass_by();
    doomed.kill();
    assert!(is_member(&lab.subnet, 1));
    pass_by();
    eventually(|| !is_member(&lab.subnet, 1));
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn both_ends_of_a_feed_go_by_ip_where_adapters_have_no_multicast() {
    let lab = Lab::start("ring-3");
    lab.cards[1].set("no_multicast=1");
    let (refused, outcome) = subscriber(&lab, 1, &[("link", "verbs")]);
    says(outcome, &["Err(", "has no UD multicast"]);
    end(refused);
    let publisher = lab.spawn(1, with(settings(), &[("link", "auto")]), |stage| {
        let node = Node::start(stage.settings).unwrap();
        let mut worker = node.worker().unwrap();
        _ = (worker.publisher(group()).unwrap(), worker.subscribe(group()).unwrap());
        says(node.notices().concat(), &["has no UD multicast", "goes by IP multicast"]);
    });
    publisher.finish();
    assert!(lab.take_sent().is_empty());
}
