//! Ends in processes of their own, which compute, sleep, stop and die.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use spinwire::{Cause, Event, Idle, LinkKind, Node, Policy, Publisher, Settings, Start, Worker};

use crate::group::{Hearer, JOINED, Told, Venue, Way, offer};
use crate::on_each_way;
use crate::process::{Process, Stage, drop_capabilities};
use crate::support::{PATIENCE, counter, until, with, worker};

/// A peer timeout that a busy machine does not reach by accident.
const TIMEOUT: Duration = Duration::from_secs(3);

fn spawn(venue: Venue, settings: Settings, role: fn(Stage)) -> Process {
    let child = Process::spawn(&settings.idle(Idle::Park), role);
    child.line.say(venue.to_bytes());
    child
}

/// Takes everything until the end, and says how far it came and what it was told.
fn subscribe(stage: Stage) {
    let venue = Venue::from_bytes(&stage.line.hear());
    let mut hearer = Hearer::new(worker(stage.settings), venue.subscribing());
    hearer.until(|hearer| hearer.next > 0);
    stage.line.say("joined");
    hearer.until_ended();
    let gaps = hearer.told.iter().filter(|told| matches!(told, Told::Gap(_))).count();
    stage.line.say(format!(
        "{} {}",
        hearer.next - 1,
        if gaps > 0 { "with a gap" } else { "in all" }
    ));
}

/// Publishes five messages, and then never polls.
fn publish_and_compute(stage: Stage) {
    let venue = Venue::from_bytes(&stage.line.hear());
    let mut near = worker(stage.settings);
    let publisher = near.publisher(venue.publishing().name("prices")).unwrap();
    offer(&mut near, publisher, 5);
    stage.line.say("published");
    stage.line.expect("end");
}

fn publish_all(near: &mut Worker, publisher: Publisher, total: u64) {
    until(|| {
        near.poll();
        offer(near, publisher, total) == total
    });
}

/// The next event that is not an arrival or a wait, as the subscriber's name and what became of it.
fn next_news(near: &mut Worker) -> (String, Option<Cause>) {
    match near.wait_event(PATIENCE).unwrap() {
        Event::Subscribed { .. } | Event::Held { .. } => next_news(near),
        Event::Overrun { subscriber, .. } => (subscriber.name.to_string(), None),
        Event::Unsubscribed { subscriber, failure, .. } => {
            (subscriber.name.to_string(), Some(failure.cause()))
        }
        other => panic!("{other:?}"),
    }
}

/// A publisher with a subscriber called "fast", and one called "slow" that has been stopped.
fn with_one_stopped(
    venue: Venue,
    settings: Settings,
    policy: Policy,
) -> (Worker, Publisher, [Process; 2]) {
    let mut near = worker(settings.idle(Idle::Park));
    let publisher = near.publisher(venue.publishing().policy(policy)).unwrap();
    // A stopped one's socket must not hold all that it misses.
    let theirs = venue.settings().socket_buffer(512 << 10).peer_timeout(PATIENCE);
    let children = ["fast", "slow"].map(|name| spawn(venue, theirs.clone().name(name), subscribe));
    children.iter().for_each(|child| child.line.expect("joined"));
    children[1].stop();
    (near, publisher, children)
}

#[test]
fn a_publisher_waits_for_a_stopped_subscriber_and_nobody_loses_anything() {
    on_each_way(|venue| {
        let settings = venue.settings().peer_timeout(PATIENCE);
        let (mut near, publisher, children) = with_one_stopped(venue, settings, Policy::Wait);
        let published = offer(&mut near, publisher, 2000);
        let error = near.flush_publisher(publisher, Duration::from_millis(150)).unwrap_err();
        assert!(error.to_string().contains(&format!("has yet to take {published}")), "{error}");
        assert!(offer(&mut near, publisher, 2000) < 300);
        let subscribers = near.publisher_info(publisher).unwrap().subscribers;
        assert!(subscribers.iter().any(|it| &*it.name == "slow" && it.lag >= published));

        children[1].resume();
        publish_all(&mut near, publisher, 2000);
        near.close_publisher(publisher, PATIENCE).unwrap();
        children.iter().for_each(|child| child.line.expect("2000 in all"));
    });
}

#[test]
fn a_stopped_subscriber_keeps_nothing_that_was_accepted_from_the_others() {
    on_each_way(|venue| {
        let mut near = worker(venue.settings().peer_timeout(10 * PATIENCE));
        let publisher = near.publisher(venue.publishing().history(4 << 20)).unwrap();
        let theirs = venue.settings().socket_buffer(64 << 10).peer_timeout(10 * PATIENCE);
        let stopped = spawn(venue, theirs.clone(), subscribe);
        let mut healthy = Hearer::new(worker(theirs), venue.subscribing());
        healthy.until(|hearer| hearer.next == 1);
        stopped.line.expect("joined");
        stopped.stop();
        assert_eq!(offer(&mut near, publisher, 2000), 2000);
        healthy.until(|hearer| {
            near.poll();
            hearer.next == 2001
        });
        drop(healthy);
        stopped.resume();
        near.close_publisher(publisher, PATIENCE).unwrap();
        stopped.line.expect("2000 in all");
    });
}

#[test]
fn finish_reports_a_subscriber_that_it_gives_up() {
    let venue = Venue::new(Way::Multicast);
    let mut near = worker(venue.settings().peer_timeout(TIMEOUT));
    let publisher = near.publisher(venue.publishing()).unwrap();
    let mut doomed = spawn(venue, venue.settings(), subscribe);
    near.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
    doomed.line.expect("joined");
    doomed.kill();
    offer(&mut near, publisher, 10);
    let loss = near.finish().unwrap_err().to_string();
    assert!(loss.contains("messages 1 to 10 may be lost"), "{loss}");
}

#[test]
fn subscribers_that_are_killed_or_stopped_are_given_up_and_the_stopped_one_later_gets_a_gap() {
    on_each_way(|venue| {
        let settings = venue.settings().peer_timeout(TIMEOUT);
        let (mut near, publisher, [fast, slow]) = with_one_stopped(venue, settings, Policy::Wait);
        let mut doomed = spawn(venue, venue.settings().name("doomed"), subscribe);
        doomed.line.expect("joined");
        doomed.kill();
        offer(&mut near, publisher, 1000);
        let mut news = [(); 2].map(|()| next_news(&mut near));
        news.sort_by(|a, b| a.0.cmp(&b.0));
        assert_eq!(news, ["doomed", "slow"].map(|name| (name.into(), Some(Cause::Dead))));
        publish_all(&mut near, publisher, 2000);

        slow.resume();
        near.wait_for_subscribers(publisher, 2, PATIENCE).unwrap();
        near.close_publisher(publisher, PATIENCE).unwrap();
        fast.line.expect("2000 in all");
        slow.line.expect("2000 with a gap");
    });
}

#[test]
fn a_publisher_that_never_waits_learns_who_fell_out() {
    on_each_way(|venue| {
        let settings = venue.settings().peer_timeout(PATIENCE);
        let (mut near, publisher, [fast, slow]) =
            with_one_stopped(venue, settings, Policy::NeverWait);
        for total in (100..=2000).step_by(100) {
            assert_eq!(offer(&mut near, publisher, total), total);
            until(|| {
                near.poll();
                near.publisher_info(publisher).unwrap().subscribers.iter().any(|it| it.lag <= 100)
            });
        }
        slow.resume();
        assert_eq!(next_news(&mut near), ("slow".into(), None));
        near.close_publisher(publisher, PATIENCE).unwrap();
        fast.line.expect("2000 in all");
        slow.line.expect("2000 with a gap");
    });
}

#[test]
fn a_subscriber_killed_on_the_ring_is_given_up_without_the_wait_for_a_timeout() {
    let venue = Venue::new(Way::Ring);
    let settings = venue.settings().peer_timeout(10 * PATIENCE);
    let (mut near, publisher, [fast, mut slow]) = with_one_stopped(venue, settings, Policy::Wait);
    slow.kill();
    assert_eq!(next_news(&mut near), ("slow".into(), Some(Cause::Dead)));
    publish_all(&mut near, publisher, 1000);
    near.close_publisher(publisher, PATIENCE).unwrap();
    fast.line.expect("1000 in all");
}

#[test]
fn a_neighbour_that_cannot_map_the_ring_says_why_and_is_served_by_the_network() {
    let venue = Venue::new(Way::Multicast);
    let auto = with(venue.settings(), &[("link", "auto"), ("send_buffers", "1024")]);
    let child = spawn(venue, auto.clone().lock_memory(true), |stage| {
        drop_capabilities();
        let venue = Venue::from_bytes(&stage.line.hear());
        let node = Node::start(stage.settings).unwrap();
        let mut hearer = Hearer::new(node.worker().unwrap(), venue.subscribing());
        setrlimit(Resource::Memlock, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
        stage.line.say("subscribed");
        hearer.until(|_| node.notices().iter().any(|notice| notice.contains("ring is not used")));
        stage.line.say("declined");
        hearer.until_ended();
        assert_eq!((hearer.next, hearer.told), (11, vec![JOINED, Told::Ended]));
    });
    child.line.expect("subscribed");
    let mut near = worker(auto.peer_timeout(10 * PATIENCE).idle(Idle::Park));
    let publisher = near.publisher(venue.publishing()).unwrap();
    child.line.expect("declined");
    while !matches!(
        near.wait_event(PATIENCE).unwrap(),
        Event::Subscribed { subscriber, .. } if subscriber.link == LinkKind::Udp
    ) {}
    publish_all(&mut near, publisher, 10);
    near.close_publisher(publisher, PATIENCE).unwrap();
    child.finish();
}

#[test]
fn a_publisher_that_computes_admits_repairs_and_lives_and_then_its_death_and_restart_are_told() {
    on_each_way(|venue| {
        let mut first = spawn(venue, venue.settings(), publish_and_compute);
        first.line.expect("published");
        let settings = venue.settings().peer_timeout(TIMEOUT).idle(Idle::Park);
        let mut hearer = Hearer::new(worker(settings), venue.subscribing().start(Start::Oldest));
        hearer.until(|hearer| hearer.next == 6);
        // Neither program polls for longer than the timeout.
        std::thread::sleep(TIMEOUT * 11 / 10);
        hearer.turn();
        assert!(hearer.told == [JOINED] && counter(&mut hearer.worker, "rescues") > 0);

        first.kill();
        hearer.until(|hearer| hearer.told.len() == 2);
        let second = spawn(venue, venue.settings(), publish_and_compute);
        second.line.expect("published");
        hearer.until(|hearer| hearer.told.len() == 3 && hearer.next == 6);
        second.line.say("end");
        hearer.until_ended();
        let restarted = Told::Joined { next: 1, restarted: true };
        assert_eq!(hearer.told, [JOINED, Told::Failed(Cause::Dead), restarted, Told::Ended]);
    });
}

#[test]
fn a_publisher_that_exits_has_ended_unless_its_status_is_a_failure() {
    on_each_way(|venue| {
        for (status, end) in [(0, Told::Ended), (1, Told::Failed(Cause::Dead))] {
            let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
            let child = spawn(venue, venue.settings(), |stage| {
                let venue = Venue::from_bytes(&stage.line.hear());
                let mut near = worker(stage.settings);
                let publisher = near.publisher(venue.publishing()).unwrap();
                near.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
                let status = stage.line.hear()[0];
                publish_all(&mut near, publisher, 100);
                std::process::exit(status.into());
            });
            hearer.until(|hearer| hearer.next > 0);
            child.line.say([status]);
            hearer.until(|hearer| hearer.told.last() == Some(&end));
            assert!(status != 0 || hearer.next == 101 && hearer.told.len() == 2);
        }
    });
}

#[test]
fn neither_end_is_taken_for_dead_while_it_is_inside_a_batch() {
    let linger = |worker: &mut Worker| {
        let batch = worker.batch(|_| {
            std::thread::sleep(TIMEOUT + TIMEOUT / 2);
            Ok(())
        });
        batch.unwrap();
    };
    // After a few other groups, ends share their sockets.
    let check = |venue: Venue, others: usize| {
        let [mut near, mut far] = [(); 2].map(|()| worker(venue.settings().peer_timeout(TIMEOUT)));
        let open = |other: Venue| {
            (
                near.publisher(other.publishing()).unwrap(),
                far.subscribe(other.subscribing()).unwrap(),
            )
        };
        let others = Vec::from_iter((0..others).map(|_| Venue::new(venue.way)).map(open));
        let mut hearer = Hearer::new(far, venue.subscribing());
        let publisher = near.publisher(venue.publishing()).unwrap();
        hearer.until(|hearer| hearer.next > 0);
        // Nobody joins while either end lingers, so all must have done so before.
        let mut events = Vec::new();
        until(|| {
            near.poll();
            hearer.worker.poll();
            events.extend(near.next_event());
            events.len() > others.len()
        });
        linger(&mut hearer.worker);
        publish_all(&mut near, publisher, 10);
        linger(&mut near);
        hearer.until(|hearer| hearer.next == 11);
        assert_eq!(hearer.told, [JOINED]);
        near.poll();
        events.extend(std::iter::from_fn(|| near.next_event()));
        let are_arrivals = events.iter().all(|it| matches!(it, Event::Subscribed { .. }));
        assert!(are_arrivals && events.len() == others.len() + 1, "{events:?}");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| check(Venue::new(Way::Multicast), 4));
        on_each_way(|venue| check(venue, 0));
    });
}
