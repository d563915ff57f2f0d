//! Nodes in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::Itertools;
use spinwire_control::record::{Duty, Feed, Life};

use super::view::{Figures, Node, Worker};

#[derive(Default)]
struct Metrics(BTreeMap<String, Family>);

struct Family {
    /// Its `HELP` and `TYPE` lines.
    head: String,
    /// By their labels, so that no series stands twice.
    samples: BTreeMap<String, String>,
}

pub fn text(nodes: &[Node]) -> String {
    let mut metrics = Metrics::default();
    nodes.iter().for_each(|node| metrics.node(node));
    let families = metrics.0.iter().flat_map(|(name, Family { head, samples })| {
        let samples =
            samples.iter().map(move |(labels, value)| format!("{name}{{{labels}}} {value}"));
        [head.clone()].into_iter().chain(samples)
    });
    families.format("\n").to_string()
}

/// Text from a record holds no line break.
fn with(labels: &str, name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', "\\\\").replace('"', "\\\"");
    format!("{labels}{}{name}=\"{value}\"", if labels.is_empty() { "" } else { "," })
}

impl Metrics {
    fn node(&mut self, node: &Node) {
        let labels = [
            ("node_id", Some(node.id.to_owned())),
            ("pid", Some(node.pid.to_string())),
            ("name", Some(node.name.into())),
            // Prometheus keeps `job` for itself.
            ("job_name", node.job.map(Into::into)),
            ("rank", node.rank.map(|rank| rank.to_string())),
        ];
        let labels = labels.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let labels = labels.fold(String::new(), |labels, (name, value)| with(&labels, name, value));
        let is_up = node.state == Life::Running;
        self.gauge("node_up", "Whether the node runs: 0 if frozen or dead.", &labels, is_up.into());
        self.gauge("node_age_ns", "How old the node's figures are.", &labels, node.age_ns);
        self.gauge("node_uptime_ns", "How long the node had run by then.", &labels, node.uptime_ns);
        self.gauge("node_notices", "Notices that stand.", &labels, node.notices.len() as u64);
        self.gauge(
            "node_workers_left_out",
            "Workers without series.",
            &labels,
            node.workers_left_out,
        );
        self.figures("node", &node.figures, &labels);
        node.workers.iter().for_each(|it| self.worker(it, &with(&labels, "worker", it.worker)));
    }

    fn worker(&mut self, worker: &Worker, labels: &str) {
        let is_polled = worker.state == Duty::Polling;
        self.gauge("worker_polling", "Whether its program polls it.", labels, is_polled.into());
        self.gauge("worker_unpolled_ns", "For how long it has not.", labels, worker.unpolled_ns);
        self.gauge("worker_peers_left_out", "Peers without series.", labels, worker.peers_left_out);
        if let Some(waited) = worker.core_wait_ns {
            let help = "Time for which its thread was ready to run, and had no core.";
            self.add("worker_core_wait_ns", true, help, labels, waited);
        }
        self.figures("worker", &worker.figures, labels);
        for link in &worker.links {
            let labels = with(labels, "link", link.link);
            self.gauge("link_peers", "Peers now on the link.", &labels, link.peers);
            self.figures("link", &link.figures, &labels);
        }
        // Of two in one group and role, the one in the clear comes last, and stands.
        for feed in worker.feeds.iter().sorted_by_key(|it| it.encrypted == Some(false)) {
            let labels = with(&with(labels, "group", &feed.group), "role", &feed.role);
            if let Some(is_so) = feed.encrypted {
                let help = "Whether its data on the network is encrypted.";
                self.gauge("feed_encrypted", help, &labels, is_so.into());
            }
            self.feed(feed, &with(&labels, "publisher", feed.name.as_deref().unwrap_or("")));
        }
        for peer in &worker.peers {
            let labels = with(&with(labels, "peer", peer.peer), "peer_name", peer.name);
            let labels = with(&labels, "link", peer.link.unwrap_or(""));
            let stuck = if peer.waits.is_empty() { 0 } else { peer.still_ns };
            self.gauge("peer_stuck_ns", "For how long a wait has not moved.", &labels, stuck);
            if let Some(is_so) = peer.encrypted {
                self.gauge(
                    "peer_encrypted",
                    "Whether its messages are encrypted.",
                    &labels,
                    is_so.into(),
                );
            }
            if let Some(name) = peer.proven_name {
                let labels = with(&labels, "proven_name", name);
                self.gauge(
                    "peer_proven",
                    "It dialled with a credential for this name.",
                    &labels,
                    1,
                );
            }
            self.figures("peer", &peer.figures, &labels);
        }
    }

    fn feed(&mut self, feed: &Feed, labels: &str) {
        self.gauge(
            "feed_term",
            "The publisher's term, or 0 without a journal.",
            labels,
            feed.term.into(),
        );
        self.gauge("feed_next", "The next message to publish or to take.", labels, feed.next);
        self.gauge("feed_lag", "The most messages that a subscriber is behind.", labels, feed.lag);
        self.gauge(
            "feed_replayed",
            "Messages that the present ends have had by replay.",
            labels,
            feed.replayed,
        );
        self.add("feed_repairs", true, "Repairs sent, or requests for them.", labels, feed.repairs);
        self.add(
            "feed_blocked_ns",
            true,
            "Time without room for a message.",
            labels,
            feed.blocked_ns,
        );
        if let Some(synced) = feed.synced {
            self.gauge(
                "feed_synced",
                "The last message that its journal has on disk.",
                labels,
                synced,
            );
        }
        for it in &feed.subscribers {
            let labels = &with(&with(labels, "subscriber", &it.id), "subscriber_name", &it.name);
            self.gauge("subscriber_lag", "Messages that it has yet to take.", labels, it.lag);
            self.gauge(
                "subscriber_replaying",
                "Whether it is served from the journal.",
                labels,
                it.replaying.into(),
            );
            self.gauge(
                "subscriber_observer",
                "Whether it is not waited for.",
                labels,
                it.observer.into(),
            );
            self.add("subscriber_missed", true, "Messages lost to gaps.", labels, it.missed);
            self.add(
                "subscriber_repairs",
                true,
                "Holes that it has asked for.",
                labels,
                it.repairs,
            );
            self.add(
                "subscriber_replayed",
                true,
                "Messages had from the journal.",
                labels,
                it.replayed,
            );
            self.add(
                "subscriber_held_ns",
                true,
                "Time that it has held the publisher up.",
                labels,
                it.held_ns,
            );
        }
    }

    fn figures(&mut self, scope: &str, figures: &Figures, labels: &str) {
        for column in figures.columns.iter().take(figures.counters.len()) {
            let name = format!("{scope}_{}", column.name);
            self.add(&name, column.rises, &column.meaning, labels, figures.get(&column.name));
        }
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &str, value: u64) {
        self.add(name, false, help, labels, value);
    }

    fn add(&mut self, name: &str, rises: bool, help: &str, labels: &str, value: u64) {
        let (name, value) = match name.strip_suffix("_ns") {
            Some(stem) => (format!("{stem}_seconds"), (value as f64 / 1e9).to_string()),
            None => (name.into(), value.to_string()),
        };
        let (suffix, kind) = if rises { ("_total", "counter") } else { ("", "gauge") };
        let family = self.0.entry(format!("spinwire_{name}{suffix}")).or_insert_with_key(|name| {
            let head =
                format!("# HELP {name} {}\n# TYPE {name} {kind}", help.replace('\\', "\\\\"));
            Family { head, samples: BTreeMap::new() }
        });
        family.samples.insert(labels.into(), value);
    }
}
