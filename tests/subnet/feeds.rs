//! A publisher and subscribers on the subnet. The software adapter delivers by the group's LID.

use std::time::Duration;

use spinwire::{Group, Policy, PublisherOptions};

use crate::group::{Hearer, JOINED, Told, offer};
use crate::groups::is_member;
use crate::nodes::{Lab, settings};
use crate::process::{Process, Stage};
use crate::subnet::eventually;
use crate::support::{PATIENCE, worker};

const ROUND: u64 = 50;

fn group() -> Group {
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
