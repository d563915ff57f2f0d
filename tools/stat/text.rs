//! Nodes for people to read: all of them in one table, or one in full.

use std::path::Path;

use itertools::Itertools;
use spinwire_control::record::{Duty, Life};

use super::Choice;
use super::feeds::{feed_table, subscriber_table};
use super::findings::LONG_NS;
use super::lines::{Column, Line, Tone, count, figure, or_dash, span, table, words};
use super::view::{Figures, Link, Node, Peer, Repeated, Worker};

/// More would push the living off the screen.
const MOST_DEAD: usize = 4;

pub fn no_nodes(folder: &Path, choice: &Choice) -> String {
    let process = choice.pid.map(|pid| format!(" of process {pid}")).unwrap_or_default();
    let job = choice.job.as_ref().map(|job| format!(" of job {job:?}")).unwrap_or_default();
    format!("no nodes{process}{job} in {}", folder.display())
}

/// The table of nodes, and then what is amiss with each. Unless they are `of_one_job`, only the
/// latest to die are among them.
pub fn overview(nodes: Vec<Node>, of_one_job: bool) -> Vec<Line> {
    let (mut dead, mut nodes): (Vec<_>, Vec<_>) =
        nodes.into_iter().partition(|node| node.state == Life::Dead && !of_one_job);
    dead.sort_by_key(|node| node.age_ns);
    nodes.extend(dead.drain(..MOST_DEAD.min(dead.len())));

    let mut lines = node_table(&nodes, usize::MAX);
    for node in &nodes {
        let remarks = remarks(node, false);
        if !remarks.is_empty() {
            lines.extend([Line::BLANK, Line(Tone::Heading, identity(node))]);
            lines.extend(remarks);
        }
    }
    if !dead.is_empty() {
        let text = format!(
            "older dead nodes left out: {}; a PID, --job or --json shows them, and --clear removes them",
            dead.len()
        );
        lines.extend([Line::BLANK, Line(Tone::Plain, text)]);
    }
    lines
}

pub fn node_table(nodes: &[Node], width: usize) -> Vec<Line> {
    let over_workers =
        |node: &Node, name| Vec::from_iter(node.workers.iter().map(|it| it.figures.get(name)));
    let mut columns = vec![
        figure("PID", 0, |node: &Node| node.pid.to_string()),
        words("NAME", 1, |node: &Node| node.name.into()),
        words("JOB", 6, |node: &Node| node.job.unwrap_or("-").into()),
        figure("RANK", 3, |node: &Node| or_dash(node.rank, |rank| rank.to_string())),
        words("STATE", 0, |node: &Node| node_state(node).into()),
        figure("PEERS", 7, |node| {
            count(over_workers(node, "peers").iter().fold(0.0, |sum, &it| sum + it as f64))
        }),
    ];
    columns.extend(traffic(|node: &Node| &node.figures));
    columns.push(figure("POLL GAP", 4, |node| {
        time(over_workers(node, "recent_poll_gap_ns").into_iter().max().unwrap_or(0))
    }));
    let mut lines = table(columns, nodes, width);
    for (line, _) in lines[1..].iter_mut().zip(nodes).filter(|(_, it)| !it.findings.is_empty()) {
        line.0 = Tone::Warning;
    }
    lines
}

pub fn details(node: &Node, width: usize) -> Vec<Line> {
    let Node { user, release, address, .. } = node;
    let (state, uptime) = (node_state(node), span(node.uptime_ns));
    let mut lines = vec![
        Line(Tone::Heading, identity(node)),
        Line(
            Tone::Plain,
            format!("  {state}, up {uptime}, user {user}, release {release}, at {address}"),
        ),
    ];
    lines.extend(remarks(node, true));
    let links = Vec::from_iter(
        node.workers.iter().flat_map(|it| it.links.iter().map(move |link| (it, link))),
    );
    let peers = Vec::from_iter(
        node.workers.iter().flat_map(|it| it.peers.iter().map(move |peer| (it, peer))),
    );
    let tables = [
        worker_table(&node.workers, width),
        link_table(&links, width),
        peer_table(&peers, width),
        feed_table(&node.workers, width),
        subscriber_table(&node.workers, width),
    ];
    for table in tables.into_iter().filter(|table| table.len() > 1) {
        lines.push(Line::BLANK);
        lines.extend(table);
    }
    let peers_left_out =
        node.workers.iter().fold(0, |sum, it| it.peers_left_out.saturating_add(sum));
    for (left_out, what) in [
        (peers_left_out, "peers left out, as less busy or waited on"),
        (node.workers_left_out, "workers left out, and still in the counters below"),
    ] {
        lines.extend((left_out > 0).then(|| Line(Tone::Plain, format!("{what}: {left_out}"))));
    }
    lines.push(Line::BLANK);
    lines.extend(counter_table(&node.figures, width));
    lines
}

fn identity(node: &Node) -> String {
    let namespace = if node.foreign_pid { " of another PID namespace" } else { "" };
    let place = [
        node.job.map(|job| format!(", job {job}")),
        node.rank.map(|rank| format!(", rank {rank}")),
    ];
    format!("{}, pid {}{namespace}{}", node.name, node.pid, place.iter().flatten().join(""))
}

fn node_state(node: &Node) -> &'static str {
    let paused = node.workers.iter().find(|worker| worker.unpolled_ns >= LONG_NS);
    match node.state {
        Life::Running => paused.map_or("running", |worker| duty(worker.state)),
        Life::Frozen => "frozen",
        Life::Dead => "dead",
    }
}

fn duty(duty: Duty) -> &'static str {
    match duty {
        Duty::Polling => "polling",
        Duty::NotPolling => "not polling",
        Duty::InACall => "in a call",
        Duty::Unknown => "unknown",
    }
}

/// Findings, errors, notices and waits. In brief, only the waits of what has come to a stop.
fn remarks(node: &Node, in_full: bool) -> Vec<Line> {
    let mut lines = Vec::from_iter(
        node.findings.iter().map(|it| Line(Tone::Warning, format!("  {}", it.text))),
    );
    let repeated = |what, tone, line: &Repeated| {
        let ago = span(line.last_ago_ns);
        let when = if line.count == 1 { ago } else { format!("{} times, last {ago}", line.count) };
        Line(tone, format!("  {what} ({when} ago): {}", line.text))
    };
    lines.extend(node.errors.iter().map(|line| repeated("error", Tone::Warning, line)));
    lines.extend(node.notices.iter().map(|line| repeated("notice", Tone::Plain, line)));
    for worker in &node.workers {
        let shows_all = in_full || node.state != Life::Running || worker.survey_age_ns >= LONG_NS;
        let is_still = |peer: &Peer| peer.still_ns >= LONG_NS;
        let number = worker.worker;
        // A receive from any peer is no news while some peer moves.
        let shows_receives = shows_all || worker.peers.iter().all(is_still);
        let waits = worker.waits.iter().filter(|it| shows_receives || it.kind != "receive");
        lines.extend(waits.map(|it| Line(Tone::Plain, format!("  worker {number}: {}", it.text))));
        for peer in
            worker.peers.iter().filter(|it| !it.waits.is_empty() && (shows_all || is_still(it)))
        {
            let still =
                is_still(peer).then(|| format!(", nothing has moved for {}", span(peer.still_ns)));
            let (handle, name, still) = (peer.peer, peer.name, still.unwrap_or_default());
            lines.push(Line(
                Tone::Plain,
                format!("  worker {number}, peer {handle} ({name}){still}:"),
            ));
            lines.extend(peer.waits.iter().map(|it| Line(Tone::Plain, format!("    {}", it.text))));
        }
    }
    lines
}

pub fn time(nanos: u64) -> String {
    or_dash((nanos > 0).then_some(nanos), span)
}

/// How to reach the figures of a table's row.
type Reach<T> = for<'a> fn(&'a T) -> &'a Figures<'a>;

fn total<'a, T: 'a>(title: &'static str, order: u8, of: Reach<T>, name: &'a str) -> Column<'a, T> {
    figure(title, order, move |row| count(of(row).get(name) as f64))
}

/// Of messages to or from peers, and of groups where the row has them.
fn message_rate<'a, T: 'a>(
    title: &'static str,
    of: Reach<T>,
    names: [&'a str; 2],
) -> Column<'a, T> {
    figure(title, 2, move |row| {
        let [peers, groups] = names.map(|name| of(row).rate(name));
        or_dash(peers, |rate| count(rate + groups.unwrap_or(0.0)))
    })
}

/// The columns that nodes, workers, links and peers all have.
fn traffic<'a, T: 'a>(of: Reach<T>) -> [Column<'a, T>; 6] {
    [
        message_rate("SENT/s", of, ["messages_sent", "group_messages_published"]),
        message_rate("RECV/s", of, ["messages_received", "group_messages_received"]),
        figure("RESENT", 3, move |row| {
            count(of(row).get("packets_resent") as f64 + of(row).get("group_packets_resent") as f64)
        }),
        figure("DROPS", 5, move |row| count(of(row).drops() as f64)),
        total("STALLS", 8, of, "credit_stalls"),
        total("UNEXP B", 9, of, "unexpected_bytes"),
    ]
}

/// The columns that links and peers both have.
fn queues<'a, T: 'a>(of: Reach<T>) -> [Column<'a, T>; 3] {
    [
        total("UNHANDLED", 4, of, "messages_unhandled"),
        total("IN FLIGHT", 9, of, "packets_in_flight"),
        figure("RTT", 4, move |row| time(of(row).get("round_trip_ns"))),
    ]
}

fn worker_table<'a>(workers: &[Worker<'a>], width: usize) -> Vec<Line> {
    let of: Reach<Worker<'a>> = |worker| &worker.figures;
    let mut columns = vec![
        figure("WORKER", 0, |it: &Worker| it.worker.to_string()),
        words("STATE", 1, |it: &Worker| duty(it.state).into()),
        figure("CORE", 6, |it: &Worker| or_dash(it.core, |core| core.to_string())),
        total("PEERS", 7, of, "peers"),
    ];
    columns.extend(traffic(of));
    columns.extend([
        total("POSTED", 9, of, "receives_posted"),
        figure("POLL GAP", 4, |it: &Worker| time(it.figures.get("recent_poll_gap_ns"))),
        figure("LONGEST", 5, |it: &Worker| time(it.figures.get("longest_poll_gap_ns"))),
    ]);
    table(columns, workers, width)
}

fn link_table<'a>(links: &[(&'a Worker, &'a Link)], width: usize) -> Vec<Line> {
    type Row<'a> = (&'a Worker<'a>, &'a Link<'a>);
    let of: Reach<Row<'a>> = |row| &row.1.figures;
    let mut columns = vec![
        figure("WORKER", 3, |row: &Row| row.0.worker.to_string()),
        words("LINK", 0, |row: &Row| row.1.link.into()),
        figure("PEERS", 7, |row: &Row| count(row.1.peers as f64)),
    ];
    columns.extend(traffic(of).into_iter().chain(queues(of)));
    table(columns, links, width)
}

fn peer_table<'a>(peers: &[(&'a Worker, &'a Peer)], width: usize) -> Vec<Line> {
    type Row<'a> = (&'a Worker<'a>, &'a Peer<'a>);
    let of: Reach<Row<'a>> = |row| &row.1.figures;
    let mut columns = vec![
        figure("WORKER", 6, |row: &Row| row.0.worker.to_string()),
        words("PEER", 0, |row: &Row| row.1.peer.into()),
        // The rest of the label says where the peer is.
        words("NAME", 1, |row: &Row| row.1.name.split(", worker ").next().unwrap_or("").into()),
        words("LINK", 5, |row: &Row| row.1.link.unwrap_or("-").into()),
        words("ENCRYPTED", 5, |row: &Row| yes_or_no(row.1.encrypted)),
        words("PROVEN AS", 7, |row: &Row| row.1.proven_name.unwrap_or("-").into()),
    ];
    columns.extend(traffic(of).into_iter().chain(queues(of)));
    table(columns, peers, width)
}

pub fn yes_or_no(answer: Option<bool>) -> String {
    or_dash(answer, |is_so| if is_so { "yes" } else { "no" }.into())
}

/// Those that are not zero.
fn counter_table(figures: &Figures, width: usize) -> Vec<Line> {
    let names = figures.columns.iter().map(|column| &*column.name);
    let columns = vec![
        words("COUNTER", 0, |name: &&str| name.to_string()),
        figure("VALUE", 0, |name: &&str| figures.get(name).to_string()),
        figure("PER SECOND", 1, |name: &&str| or_dash(figures.rate(name), count)),
    ];
    table(columns, &names.filter(|name| figures.get(name) > 0).collect_vec(), width.max(90))
}
