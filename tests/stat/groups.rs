//! Publishers and subscribers.

use std::time::Duration;

use serde_json::{Value, json};
use spinwire::{Policy, Publisher, Start, Worker};

use crate::group::{Hearer, Venue, WAYS, Way, offer};
use crate::support::command::start;
use crate::support::{PATIENCE, until, with, worker};
use crate::{Folder, eventually, items, with_all};

fn feed_and_desk(folder: &Folder, way: Way, policy: Policy) -> (Worker, Publisher, Hearer) {
    let venue = Venue::new(way);
    // A burst from a publisher that never waits overflows so small a socket.
    let settings = venue.settings().stat_dir(folder.path()).socket_buffer(16 << 10);
    let [mut feed, desk] = ["feed", "desk"].map(|name| worker(settings.clone().name(name)));
    let publisher = feed.publisher(venue.publishing().policy(policy)).unwrap();
    let desk = Hearer::new(desk, venue.subscribing());
    feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
    (feed, publisher, desk)
}

#[test]
fn a_publisher_names_the_subscriber_that_holds_it_until_that_catches_up() {
    for way in WAYS {
        let folder = Folder::new();
        let (mut feed, publisher, mut desk) = feed_and_desk(&folder, way, Policy::Wait);
        until(|| offer(&mut feed, publisher, 20) == 20);
        folder.shows("stat --interval 0", &["waiting for subscriber desk", "to take 20 messages"]);
        desk.until(|it| it.next == 21);
        folder.node_when("feed", |node| items(&node["workers"][0]["waits"]).is_empty());
    }
}

#[test]
fn a_subscriber_that_was_overrun_says_what_it_missed() {
    let folder = Folder::new();
    let (mut feed, publisher, mut desk) = feed_and_desk(&folder, Way::Ring, Policy::NeverWait);
    until(|| offer(&mut feed, publisher, 2000) == 2000);
    desk.until(|it| it.next == 2001);
    let missed = desk.worker.counters().get("group_messages_missed").unwrap();
    folder.shows("stat --interval 0", &[&format!("  {missed} messages of groups were lost")]);
}

#[test]
fn a_publisher_says_that_it_has_to_repair() {
    let folder = Folder::new();
    let (mut feed, publisher, mut desk) = feed_and_desk(&folder, Way::Unicast, Policy::NeverWait);
    let mut published = 0;
    eventually(|| {
        published = offer(&mut feed, publisher, published + 100);
        until(|| {
            feed.poll();
            desk.turn();
            desk.next > published
        });
        with_all(folder.text("stat --interval 0"), &["% of the packets that it published"])
    });
}

#[test]
fn messages_of_a_group_count_in_the_tables_rates() {
    let folder = Folder::new();
    let (mut feed, publisher, mut desk) = feed_and_desk(&folder, Way::Ring, Policy::Wait);
    let mut published = 0;
    eventually(|| {
        let mut stat = start(&mut folder.command("stat"));
        while stat.child.try_wait().unwrap().is_none() {
            published = offer(&mut feed, publisher, published + 1);
            desk.turn();
            std::thread::sleep(Duration::from_millis(2));
        }
        let table = stat.end().text();
        // A figure ends where its title does.
        let has_rate = |name: &str, column: &str| {
            let end = table.find(column).unwrap() + column.len();
            let row = table.lines().find(|line| line.contains(name)).unwrap();
            row[..end].rsplit(' ').next().unwrap().parse().is_ok_and(|rate: u64| rate > 0)
        };
        if has_rate("feed", "SENT/s") && has_rate("desk", "RECV/s") { Ok(()) } else { Err(table) }
    });
}

#[test]
fn each_end_of_a_feed_shows_whether_its_data_is_encrypted() {
    for (way, wishes, shown) in [
        (Way::Multicast, ["auto", "auto"], Some(true)),
        (Way::Unicast, ["auto", "false"], Some(true)),
        (Way::Unicast, ["false", "auto"], Some(true)),
        (Way::Multicast, ["false", "false"], Some(false)),
        (Way::Ring, ["auto", "auto"], None),
    ] {
        let (folder, venue) = (Folder::new(), Venue::new(way));
        let [mut feed, desk] = [("publisher", wishes[0]), ("subscriber", wishes[1])].map(|end| {
            let settings = with(venue.settings(), &[("name", end.0), ("encryption", end.1)]);
            worker(settings.stat_dir(folder.path()))
        });
        let publisher = feed.publisher(venue.publishing()).unwrap();
        let mut desk = Hearer::new(desk, venue.subscribing());
        feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
        until(|| offer(&mut feed, publisher, 1) == 1);
        desk.until(|it| it.next == 2);
        let group = venue.group().to_string();
        for role in ["publisher", "subscriber"] {
            let is_it = |row: &Value| {
                json!([row["group"], row["role"], row["encrypted"]]) == json!([group, role, shown])
            };
            folder.node_when(
                role,
                |node| matches!(items(&node["workers"][0]["feeds"]), [row] if is_it(row)),
            );
        }
        let word = shown.map_or("-", |is_so| if is_so { "yes" } else { "no" });
        let pid = std::process::id();
        folder
            .shows(&format!("stat {pid} --interval 0"), &[&format!("{group}  subscriber  {word}")]);
        let series = format!("group=\"{group}\",role=\"publisher\"}} ");
        let metrics = folder.text("stat --prometheus");
        assert_eq!(metrics.split_once(&series).map(|it| it.1.starts_with('1')), shown);
    }
}

#[test]
fn each_group_and_subscriber_has_a_row_with_lag_replay_and_time_blocked() {
    let (folder, journal, venue) =
        (Folder::new(), tempfile::tempdir().unwrap(), Venue::new(Way::Multicast));
    let named = |name| worker(venue.settings().stat_dir(folder.path()).name(name));
    let mut feed = named("feed");
    let publisher =
        feed.publisher(venue.publishing().journal(&journal).wait_only_for("desk")).unwrap();
    until(|| offer(&mut feed, publisher, 1000) == 1000);
    let [mut desk, _late] =
        ["desk", "late"].map(|it| Hearer::new(named(it), venue.subscribing().start(Start::Oldest)));
    desk.until(|it| it.next == 1001);
    let row = |node: &Value, name| {
        items(&node["workers"][0]["feeds"][0]["subscribers"])
            .iter()
            .find(|it| it["name"] == name)
            .cloned()
            .unwrap_or_default()
    };
    folder.node_when("feed", |node| {
        row(node, "desk")["lag"] == 0 && row(node, "late")["lag"] == 1000
    });
    until(|| offer(&mut feed, publisher, 2000) > 1200);
    folder.node_when("feed", |node| {
        let (own, desk, late) =
            (&node["workers"][0]["feeds"][0], row(node, "desk"), row(node, "late"));
        let are_high =
            [&own["blocked_ns"], &desk["held_ns"]].iter().all(|it| it.as_u64() > Some(50_000_000));
        let is_late = late["replaying"] == true && late["observer"] == true && late["held_ns"] == 0;
        are_high
            && is_late
            && desk["replayed"].as_u64() > Some(700)
            && own["synced"].as_u64() > Some(1200)
    });
    folder
        .node_when("desk", |node| node["workers"][0]["feeds"][0]["replayed"].as_u64() > Some(700));
    folder.shows(
        &format!("stat {} --interval 0", std::process::id()),
        &["BLOCKED", "REPLAYED", "journal  yes"],
    );
    folder.shows(
        "stat --prometheus",
        &["spinwire_feed_blocked_seconds_total{", "subscriber_name=\"late\"} 1\n"],
    );
}
