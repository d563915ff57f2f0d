//! What a node's figures point to, each with the next step.

use serde::Serialize;
use spinwire_control::record::{Duty, Life};

use super::lines::span;
use super::view::{Figures, Link, Node, Worker};

/// A pause, or a wait in which nothing moves, is worth a word from this long.
pub const LONG_NS: u64 = 1_000_000_000;
const CORE_WAIT_SHARE: f64 = 0.05;
/// A link counts as lossy from both of these.
const LOSSY_PERCENT: f64 = 0.5;
const LOSSY_PACKETS: f64 = 10.0;

/// Counters that are zero on a sound host, and what to do if they are not.
const SYMPTOMS: [(&str, &str); 11] = [
    (
        "udp_kernel_drops",
        "arrivals were dropped by the kernel, for a full socket buffer; raise socket_buffer, and see \
         `spinwire doctor`",
    ),
    ("dropped_checksum", "datagrams came damaged; check cables, switches and checksum offload"),
    (
        "dropped_forged",
        "encrypted datagrams were damaged or forged, and dropped; check cables and switches, and who \
         can reach this host's ports",
    ),
    (
        "dropped_no_room",
        "datagrams found no room to be held, and were sent again; raise held_packets",
    ),
    (
        "link_send_errors",
        "datagrams could not be sent; check this host's routes, firewall and ports",
    ),
    (
        "udp_queue_drops",
        "datagrams were dropped on their way out of this host; see `tc -s qdisc`, and lengthen the \
         interface's queue",
    ),
    ("control_unproven", "attempts at contact had a wrong key or secret; give both ends one key"),
    ("events_dropped", "events were discarded; have the program call `next_event`"),
    (
        "group_messages_missed",
        "messages of groups were lost to gaps; take them sooner, or give the publisher more history",
    ),
    (
        "group_unproven",
        "datagrams of groups were damaged or had another key; give all of a group one key",
    ),
    (
        "verbs_queue_restarts",
        "queue pairs failed and were restarted; see `dmesg` and the port's errors",
    ),
];

#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub text: String,
}

pub fn of(node: &Node) -> Vec<Finding> {
    let ago = span(node.age_ns);
    let life = match node.state {
        Life::Running => None,
        Life::Frozen => Some(Finding {
            kind: "frozen",
            text: format!("no sign of life for {ago}: the process is stopped, or in a debugger"),
        }),
        Life::Dead => Some(Finding {
            kind: "dead",
            text: format!(
                "the process crashed, was killed or exited without closing the node, {ago} ago; \
                 this is its last state"
            ),
        }),
    };
    let workers = node.workers.iter().flat_map(|worker| {
        let losses = worker.links.iter().flat_map(|it| [loss(worker, it), resends(worker, it)]);
        pause(worker)
            .into_iter()
            .chain(shared_core(worker))
            .chain(losses.flatten())
            .chain(repairs(worker))
    });
    let symptoms = SYMPTOMS.into_iter().filter_map(|(kind, text)| {
        let count = node.figures.get(kind);
        (count > 0).then(|| Finding { kind, text: format!("{count} {text}") })
    });
    life.into_iter().chain(workers).chain(symptoms).collect()
}

fn pause(worker: &Worker) -> Option<Finding> {
    let (number, time) = (worker.worker, span(worker.unpolled_ns));
    match worker.state {
        _ if worker.unpolled_ns < LONG_NS => None,
        Duty::InACall => Some(Finding {
            kind: "in_a_call",
            text: format!(
                "worker {number} has been inside one handler or call for {time}, so it acknowledges \
                 nothing, and its peers are shown as they were before; see its thread's stack"
            ),
        }),
        _ => Some(Finding {
            kind: "not_polling",
            text: format!(
                "worker {number} has not been polled for {time}: its program is busy or blocked \
                 elsewhere, and no handler runs"
            ),
        }),
    }
}

fn shared_core(worker: &Worker) -> Option<Finding> {
    let share = worker.core_wait_share.filter(|share| *share >= CORE_WAIT_SHARE)?;
    let (number, core) = (worker.worker, worker.core?);
    let text = format!(
        "worker {number} waited for core {core} for {:.0}% of the time: another thread runs there, or \
         a CPU quota ran out; see `spinwire jitter --cores {core}`",
        100.0 * share
    );
    Some(Finding { kind: "shared_core", text })
}

/// Only the receiver can tell a packet that was lost from one that was answered late.
fn loss(worker: &Worker, link: &Link) -> Option<Finding> {
    let percent = percent_of(&link.figures, "packets_repaired", "packets_received")?;
    let explains = |drops: u64| drops >= link.figures.get("packets_repaired").div_ceil(2);
    let cause = if link.link == "udp" && explains(worker.figures.get("udp_kernel_drops")) {
        "this host's socket buffer overflows"
    } else if explains(link.figures.get("dropped_no_room")) {
        "it had no room to hold them"
    } else {
        "the path loses packets; check its cables, switch queues and firewalls"
    };
    let (number, worst) = (worker.worker, worst(worker, link, "packets_repaired", "from"));
    let text = format!(
        "worker {number} got {percent:.1}% of its packets on {} only as repairs{worst}: {cause}",
        link.link
    );
    Some(Finding { kind: "loss", text })
}

fn resends(worker: &Worker, link: &Link) -> Option<Finding> {
    let percent = percent_of(&link.figures, "packets_resent", "packets_sent")?;
    let (number, worst) = (worker.worker, worst(worker, link, "packets_resent", "to"));
    let text = format!(
        "worker {number} resent {percent:.1}% of its packets on {}{worst}: they were lost, or \
         answered late; `spinwire stat` at that end tells which",
        link.link
    );
    Some(Finding { kind: "resends", text })
}

fn repairs(worker: &Worker) -> Option<Finding> {
    let percent = percent_of(&worker.figures, "group_packets_resent", "group_packets_sent")?;
    let text = format!(
        "worker {} repaired {percent:.1}% of the packets that it published: subscribers lose them; \
         `group_requests` in their `spinwire stat PID` tells which",
        worker.worker
    );
    Some(Finding { kind: "group_repairs", text })
}

fn worst(worker: &Worker, link: &Link, counter: &str, direction: &str) -> String {
    let peers = worker.peers.iter().filter(|it| it.link == Some(link.link));
    let worst =
        peers.filter(|it| it.figures.get(counter) > 0).max_by_key(|it| it.figures.get(counter));
    worst.map(|it| format!(", most {direction} peer {} ({})", it.peer, it.name)).unwrap_or_default()
}

/// Nothing unless it is worth a word. It is taken over the whole run or over the interval,
/// whichever is worse, as fresh trouble hides in a long run.
fn percent_of(figures: &Figures, part: &str, whole: &str) -> Option<f64> {
    let ever = (figures.get(part) as f64, figures.get(whole) as f64);
    let spans = [Some(ever), figures.rate(part).zip(figures.rate(whole))].into_iter().flatten();
    let telling = spans.filter(|&(part, whole)| part >= LOSSY_PACKETS && whole > 0.0);
    let worst = telling.map(|(part, whole)| 100.0 * part / whole).reduce(f64::max);
    worst.filter(|&percent| percent >= LOSSY_PERCENT)
}
