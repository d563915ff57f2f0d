//! The tables of a node's publishers and subscribers, and of those publishers' subscribers.

use itertools::Itertools;
use spinwire_control::record::{Feed, Subscriber};

use super::lines::{Line, count, figure, or_dash, table, words};
use super::text::{time, yes_or_no};
use super::view::Worker;

pub fn feed_table(workers: &[Worker], width: usize) -> Vec<Line> {
    type Row<'a> = (u32, &'a Feed);
    let columns = vec![
        figure("WORKER", 8, |row: &Row| row.0.to_string()),
        words("GROUP", 0, |row: &Row| row.1.group.clone()),
        words("ROLE", 1, |row: &Row| row.1.role.clone()),
        words("ENCRYPTED", 3, |row: &Row| yes_or_no(row.1.encrypted)),
        words("PUBLISHER", 7, |row: &Row| row.1.name.as_deref().unwrap_or("-").into()),
        figure("TERM", 9, |row: &Row| {
            or_dash((row.1.term > 0).then_some(row.1.term), |it| it.to_string())
        }),
        figure("NEXT", 6, |row: &Row| row.1.next.to_string()),
        figure("SYNCED", 6, |row: &Row| or_dash(row.1.synced, |it| it.to_string())),
        figure("LAG", 2, |row: &Row| count(row.1.lag as f64)),
        figure("REPAIRS", 5, |row: &Row| count(row.1.repairs as f64)),
        figure("REPLAYED", 5, |row: &Row| count(row.1.replayed as f64)),
        figure("BLOCKED", 4, |row: &Row| time(row.1.blocked_ns)),
    ];
    let rows = workers.iter().flat_map(|it| it.feeds.iter().map(|feed| (it.worker, feed)));
    table(columns, &rows.collect_vec(), width)
}

pub fn subscriber_table(workers: &[Worker], width: usize) -> Vec<Line> {
    type Row<'a> = (&'a Feed, &'a Subscriber);
    let columns = vec![
        words("GROUP", 2, |row: &Row| row.0.group.clone()),
        words("SUBSCRIBER", 0, |row: &Row| row.1.name.clone()),
        words("LINK", 7, |row: &Row| row.1.link.clone()),
        words("FROM", 3, |row: &Row| if row.1.replaying { "journal" } else { "live" }.into()),
        words("OBSERVER", 6, |row: &Row| yes_or_no(Some(row.1.observer))),
        figure("LAG", 1, |row: &Row| count(row.1.lag as f64)),
        figure("MISSED", 5, |row: &Row| count(row.1.missed as f64)),
        figure("REPAIRS", 5, |row: &Row| count(row.1.repairs as f64)),
        figure("REPLAYED", 5, |row: &Row| count(row.1.replayed as f64)),
        figure("HELD", 4, |row: &Row| time(row.1.held_ns)),
    ];
    let feeds = workers.iter().flat_map(|worker| worker.feeds);
    let rows = feeds.flat_map(|feed| feed.subscribers.iter().map(move |it| (feed, it)));
    table(columns, &rows.collect_vec(), width)
}
